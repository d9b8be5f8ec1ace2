//! Rounding from f32 to f16, in the chip's modes.

use bytemuck::{cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use zellige_data::{Overflow, f16};

use crate::elementwise::Kernel;

/// The kernel that rounds its first operand. If it is `stochastic`, its second has a number in [0, 1) for each element.
pub fn kernel(overflow: Overflow, stochastic: bool) -> Kernel {
    match (overflow, stochastic) {
        (Overflow::Infinity, false) => |out, [wide, ..]| narrow(Overflow::Infinity, wide, None, out),
        (Overflow::Saturate, false) => |out, [wide, ..]| narrow(Overflow::Saturate, wide, None, out),
        (Overflow::Nan, false) => |out, [wide, ..]| narrow(Overflow::Nan, wide, None, out),
        (Overflow::Infinity, true) => |out, [wide, draws, _]| narrow(Overflow::Infinity, wide, Some(draws), out),
        (Overflow::Saturate, true) => |out, [wide, draws, _]| narrow(Overflow::Saturate, wide, Some(draws), out),
        (Overflow::Nan, true) => |out, [wide, draws, _]| narrow(Overflow::Nan, wide, Some(draws), out),
    }
}

fn narrow(overflow: Overflow, wide: &[u8], draws: Option<&[u8]>, out: &mut [u8]) {
    let (wide, out): (&[f32], &mut [f16]) = (cast_slice(wide), cast_slice_mut(out));
    out.convert_from_f32_slice(wide);
    for ((out, &exact), &draw) in out
        .iter_mut()
        .zip(wide)
        .zip(draws.map_or(&[][..], cast_slice::<u8, f32>))
    {
        *out = at_random(*out, exact, draw);
    }
    if overflow == Overflow::Infinity {
        return;
    }
    // An infinity that was there already is no overflow.
    for (out, exact) in out
        .iter_mut()
        .zip(wide)
        .filter(|(out, exact)| out.is_infinite() && exact.is_finite())
    {
        *out = if overflow == Overflow::Nan {
            f16::NAN
        } else {
            f16::from_f32(f16::MAX.to_f32().copysign(*exact))
        };
    }
}

/// The neighbour that is farther from zero, with a probability equal to the remainder, and otherwise the nearer one.
fn at_random(nearest: f16, exact: f32, draw: f32) -> f16 {
    if !nearest.is_finite() || nearest.to_f32() == exact {
        return nearest;
    }
    let inner = nearest.to_bits() - u16::from(nearest.to_f32().abs() > exact.abs());
    let [low, high] = [inner, inner + 1].map(|bits| f16::from_bits(bits).to_f32().abs());
    f16::from_bits(inner + u16::from(draw < (exact.abs() - low) / (high - low)))
}
