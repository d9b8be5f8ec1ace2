//! Functions of single elements, over whole slices. Arithmetic is on types of at least 32 bits.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::slice::HalfFloatSliceExt;
use zellige_data::{Binary, DType, Element, Unary, f16, random, vectorized, with_element};

use crate::number::{Number, Real};
use crate::{math, with_number, with_real, with_word};

/// Fills its first slice from as many of the others as it needs, which have as many elements.
pub type Kernel = fn(&mut [u8], [&[u8]; 3]);

vectorized! {
    wide:
    fn map<A: Pod, O: Pod, F: Fn(A) -> O>(out: &mut [u8], a: &[u8], function: F) {
        for (out, &a) in cast_slice_mut(out).iter_mut().zip(cast_slice(a)) {
            *out = function(a);
        }
    }

    fn zip<A: Pod, O: Pod, F: Fn(A, A) -> O>(out: &mut [u8], a: &[u8], b: &[u8], function: F) {
        for ((out, &a), &b) in cast_slice_mut(out).iter_mut().zip(cast_slice(a)).zip(cast_slice(b)) {
            *out = function(a, b);
        }
    }

    fn choose<T: Pod>(out: &mut [T], mask: &[u8], yes: &[T], no: &[T]) {
        for (((out, &mask), &yes), &no) in out.iter_mut().zip(mask).zip(yes).zip(no) {
            *out = std::hint::select_unpredictable(mask != 0, yes, no);
        }
    }

    fn random_floats(out: &mut [f32], key: u64, first: u32) {
        for (nth, out) in out.iter_mut().enumerate() {
            *out = random::uniform(key, first.wrapping_add(nth as u32));
        }
    }
}

vectorized! {
    fn any_beyond(values: &[f32], limit: f32) -> bool {
        values.iter().fold(false, |found, value| found | (value.abs() > limit))
    }

    fn repeat_words<T: Pod>(out: &mut [T], values: &[T], times: usize, skip: usize) {
        const SHORT: usize = 16;
        let (mut start, mut end, mut values) = (0, times - skip, values.iter());
        // Writing past a short run is cheaper than stopping exactly, and the next run covers it.
        while times <= SHORT
            && let Some(run) = out[start..].first_chunk_mut()
            && let Some(&value) = values.next()
        {
            *run = [value; SHORT];
            (start, end) = (end, end + times);
        }
        while start < out.len()
            && let Some(&value) = values.next()
        {
            let stop = end.min(out.len());
            out[start..stop].fill(value);
            (start, end) = (end, end + times);
        }
    }
}

macro_rules! kernel {
    (|$x:ident: $type:ty| $body:expr) => {
        |out, [a, ..]| {
            map(
                out,
                a,
                #[inline(always)]
                |$x: $type| $body,
            )
        }
    };
    (|$a:ident, $b:ident: $type:ty| $body:expr) => {
        |out, [a, b, _]| {
            zip(
                out,
                a,
                b,
                #[inline(always)]
                |$a: $type, $b: $type| $body,
            )
        }
    };
}

/// The kernel of a function that is too rare to vectorise.
macro_rules! from_library {
    ($type:ty, $function:ident) => {
        |out, [a, ..]| one_by_one::<$type>(out, a, libm::$function)
    };
}

/// The kernel of a function of one element.
pub fn unary(function: Unary, dtype: DType) -> Kernel {
    if dtype.is_float() {
        with_real!(dtype, T => real_unary::<T>(function))
    } else {
        with_element!(dtype, [I32 i32, I64 i64], T => exact_unary::<T>(function))
    }
}

fn exact_unary<T: Number>(function: Unary) -> Kernel {
    match function {
        Unary::Neg => kernel!(|x: T| T::ZERO.minus(x)),
        Unary::Abs => kernel!(|x: T| x.greatest(T::ZERO.minus(x))),
        Unary::Sign => kernel!(|x: T| if x > T::ZERO {
            T::ONE
        } else if x < T::ZERO {
            T::ZERO.minus(T::ONE)
        } else {
            x.plus(T::ZERO)
        }),
        Unary::Relu => kernel!(|x: T| T::ZERO.greatest(x)),
        Unary::Floor | Unary::Ceil | Unary::Round | Unary::Trunc => copy,
        _ => unreachable!("{function:?} takes only floats"),
    }
}

fn real_unary<T: Real>(function: Unary) -> Kernel {
    match function {
        Unary::Neg => kernel!(|x: T| -x),
        Unary::Abs => kernel!(|x: T| x.abs()),
        Unary::Sign | Unary::Relu => exact_unary::<T>(function),
        Unary::Floor => kernel!(|x: T| x.floor()),
        Unary::Ceil => kernel!(|x: T| x.ceil()),
        Unary::Round => kernel!(|x: T| T::from_f64(Element::to_f64(x).round_ties_even())),
        Unary::Trunc => kernel!(|x: T| x.trunc()),
        Unary::Exp => kernel!(|x: T| x.vector_exp()),
        Unary::Expm1 => kernel!(|x: T| x.vector_expm1().copysign(x)),
        Unary::Log => kernel!(|x: T| x.vector_ln()),
        Unary::Log1p => kernel!(|x: T| {
            // The second term restores what rounding 1 + x lost.
            let sum = T::ONE + x;
            let is_ordinary = sum > T::ZERO && sum < T::HIGHEST;
            let lost = if is_ordinary {
                (x - (sum - T::ONE)) / sum
            } else {
                T::ZERO
            };
            (sum.vector_ln() + lost).copysign(x)
        }),
        Unary::Sqrt => kernel!(|x: T| x.sqrt()),
        Unary::Tanh => kernel!(|x: T| {
            let shrunk = (-(x + x).abs()).vector_expm1();
            (shrunk / (shrunk + T::ONE + T::ONE)).copysign(x)
        }),
        Unary::Sigmoid => kernel!(|x: T| T::ONE / (T::ONE + (-x).vector_exp())),
        Unary::Sin if T::DTYPE == DType::F32 => |out, [a, ..]| periodic(out, a, math::periodic::sin, libm::sin),
        Unary::Cos if T::DTYPE == DType::F32 => |out, [a, ..]| periodic(out, a, math::periodic::cos, libm::cos),
        Unary::Sin => from_library!(T, sin),
        Unary::Cos => from_library!(T, cos),
        Unary::Tan => from_library!(T, tan),
        Unary::Asin => from_library!(T, asin),
        Unary::Acos => from_library!(T, acos),
        Unary::Atan => from_library!(T, atan),
        Unary::Sinh => from_library!(T, sinh),
        Unary::Cosh => from_library!(T, cosh),
        Unary::Asinh => from_library!(T, asinh),
        Unary::Acosh => from_library!(T, acosh),
        Unary::Atanh => from_library!(T, atanh),
        Unary::Erf if T::DTYPE == DType::F32 => kernel!(|x: f32| math::erf(x)),
        Unary::Erf => from_library!(T, erf),
        Unary::Erfc => from_library!(T, erfc),
        Unary::Log2 => from_library!(T, log2),
        Unary::Log10 => from_library!(T, log10),
    }
}

fn one_by_one<T: Element>(out: &mut [u8], a: &[u8], function: fn(f64) -> f64) {
    for (out, &a) in cast_slice_mut::<u8, T>(out).iter_mut().zip(cast_slice::<u8, T>(a)) {
        *out = T::from_f64(function(a.to_f64()));
    }
}

/// Applies `near` to every f32, and then `anywhere` to the rare ones that are beyond its reach.
fn periodic(out: &mut [u8], a: &[u8], near: impl Fn(f32) -> f32, anywhere: fn(f64) -> f64) {
    map(out, a, near);
    let a: &[f32] = cast_slice(a);
    if any_beyond(a, math::periodic::REACH) {
        for (out, &x) in cast_slice_mut::<u8, f32>(out).iter_mut().zip(a) {
            if x.abs() > math::periodic::REACH {
                *out = anywhere(x.into()) as f32;
            }
        }
    }
}

/// The kernel of a function of two elements.
pub fn binary(function: Binary, dtype: DType) -> Kernel {
    with_number!(dtype, T => match function {
        Binary::Add => kernel!(|a, b: T| a.plus(b)),
        Binary::Sub => kernel!(|a, b: T| a.minus(b)),
        Binary::Mul => kernel!(|a, b: T| a.times(b)),
        Binary::Div => kernel!(|a, b: T| a.over(b)),
        Binary::FloorDiv => kernel!(|a, b: T| a.floor_over(b)),
        Binary::Rem => kernel!(|a, b: T| a.rest(b)),
        Binary::Atan2 => with_real!(dtype, R => kernel!(|a, b: R| a.atan2(b))),
        Binary::CopySign => with_real!(dtype, R => kernel!(|a, b: R| a.copysign(b))),
        Binary::ShiftLeft => with_element!(dtype, [I32 i32, I64 i64], I => kernel!(|a, b: I| {
            u32::try_from(b).ok().and_then(|bits| a.checked_shl(bits)).unwrap_or(0)
        })),
        Binary::ShiftRight => with_element!(dtype, [I32 i32, I64 i64], I => kernel!(|a, b: I| {
            a >> u32::try_from(b).unwrap_or(u32::MAX).min(I::BITS - 1)
        })),
        Binary::BitAnd => |out, [a, b, _]| zip(out, a, b, |a: u32, b| a & b),
        Binary::BitOr => |out, [a, b, _]| zip(out, a, b, |a: u32, b| a | b),
        Binary::BitXor => |out, [a, b, _]| zip(out, a, b, |a: u32, b| a ^ b),
        Binary::Pow => kernel!(|a, b: T| a.power(b)),
        Binary::Min => kernel!(|a, b: T| a.least(b)),
        Binary::Max => kernel!(|a, b: T| a.greatest(b)),
        Binary::Eq => kernel!(|a, b: T| u8::from(a == b)),
        Binary::Ne => kernel!(|a, b: T| u8::from(a != b)),
        Binary::Lt => kernel!(|a, b: T| u8::from(a < b)),
        Binary::Le => kernel!(|a, b: T| u8::from(a <= b)),
    })
}

/// The kernel that takes its second operand where the first is true, and otherwise its third.
pub fn select(dtype: DType) -> Kernel {
    with_word!(dtype, T => |out, [mask, yes, no]| choose::<T>(cast_slice_mut(out), mask, cast_slice(yes), cast_slice(no)))
}

/// The kernel that converts elements. f16 converts only to and from f32.
pub fn cast(from: DType, to: DType) -> Kernel {
    match (from, to) {
        (DType::F16, _) => |out, [a, ..]| cast_slice::<u8, f16>(a).convert_to_f32_slice(cast_slice_mut(out)),
        (_, DType::F16) => |out, [a, ..]| cast_slice_mut::<u8, f16>(out).convert_from_f32_slice(cast_slice(a)),
        (DType::Bool, _) => with_number!(to, T => kernel!(|x: u8| T::from_i64((x != 0).into()))),
        (_, DType::Bool) => with_number!(from, T => kernel!(|x: T| u8::from(x != T::ZERO))),
        _ => with_number!(from, S => with_number!(to, T => kernel!(|x: S| {
            if S::DTYPE.is_float() { T::from_f64(x.to_f64()) } else { T::from_i64(x.to_i64()) }
        }))),
    }
}

/// The kernel that changes nothing.
pub fn copy(out: &mut [u8], [a, ..]: [&[u8]; 3]) {
    out.copy_from_slice(a);
}

/// Fills `out` with each of `values` repeated `times`, leaving out the first `skip` repeats.
pub fn repeat(dtype: DType, out: &mut [u8], values: &[u8], times: usize, skip: usize) {
    with_word!(dtype, T => repeat_words::<T>(cast_slice_mut(out), cast_slice(values), times, skip));
}

/// The numbers from `first` on.
pub fn count_from(out: &mut [i32], first: usize) {
    out.iter_mut()
        .enumerate()
        .for_each(|(nth, out)| *out = (first + nth) as i32);
}

/// The random numbers of a key, from position `first` on.
pub fn uniform(out: &mut [f32], key: u64, first: usize) {
    random_floats(out, key, first as u32);
}

/// Repeats one element.
pub fn fill(out: &mut [u8], element: &[u8]) {
    fn with<T: bytemuck::Pod>(out: &mut [u8], element: &[u8]) {
        bytemuck::cast_slice_mut::<u8, T>(out).fill(bytemuck::pod_read_unaligned(element));
    }
    match element.len() {
        _ if out.is_empty() => {}
        1 => out.fill(element[0]),
        2 => with::<u16>(out, element),
        4 => with::<u32>(out, element),
        _ => with::<u64>(out, element),
    }
}
