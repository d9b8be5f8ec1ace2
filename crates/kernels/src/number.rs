//! What kernels need of an element type.

use bytemuck::Pod;
use num_traits::Float;
use zellige_data::Element;

use crate::math;

/// Arithmetic that never traps: integers wrap, and NaN wins a minimum or maximum.
#[allow(missing_docs)]
pub trait Number: Element {
    const ZERO: Self;
    const ONE: Self;
    const LOWEST: Self;
    const HIGHEST: Self;

    fn plus(self, other: Self) -> Self;
    fn minus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn over(self, other: Self) -> Self;
    fn floor_over(self, other: Self) -> Self;
    /// The remainder, with the sign of `self`.
    fn rest(self, other: Self) -> Self;
    fn power(self, exponent: Self) -> Self;

    #[inline(always)]
    fn unordered(self) -> bool {
        self.partial_cmp(&self).is_none()
    }

    #[inline(always)]
    fn least(self, other: Self) -> Self {
        if (self < other) | self.unordered() { self } else { other }
    }

    #[inline(always)]
    fn greatest(self, other: Self) -> Self {
        if (self > other) | self.unordered() { self } else { other }
    }
}

macro_rules! integers {
    ($($type:ty)*) => {$(
        impl Number for $type {
            const ZERO: Self = 0;
            const ONE: Self = 1;
            const LOWEST: Self = Self::MIN;
            const HIGHEST: Self = Self::MAX;

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self.wrapping_add(other)
            }
            #[inline(always)]
            fn minus(self, other: Self) -> Self {
                self.wrapping_sub(other)
            }
            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self.wrapping_mul(other)
            }
            #[inline(always)]
            fn over(self, other: Self) -> Self {
                if other == 0 { 0 } else { self.wrapping_div(other) }
            }
            #[inline(always)]
            fn floor_over(self, other: Self) -> Self {
                let rounded_up = other != 0 && self.wrapping_rem(other) != 0 && (self < 0) != (other < 0);
                self.over(other) - Self::from(rounded_up)
            }
            #[inline(always)]
            fn rest(self, other: Self) -> Self {
                if other == 0 { 0 } else { self.wrapping_rem(other) }
            }
            fn power(self, exponent: Self) -> Self {
                let (mut result, mut square, mut bits): (Self, _, _) = (1, self, exponent.unsigned_abs());
                while bits > 0 {
                    result = result.times(if bits & 1 == 1 { square } else { 1 });
                    (square, bits) = (square.times(square), bits >> 1);
                }
                if exponent < 0 && self.unsigned_abs() != 1 { 0 } else { result }
            }
        }
    )*};
}
integers!(i32 i64);

/// f32 or f64.
pub trait Real: Number + Float {
    /// The bits as a signed integer, which orders like the value for values from 0 up, with negative ones below.
    type Order: Ord + Pod + num_traits::Bounded;
    /// A distance and an index that sort together.
    type Ranked: Ord + Pod;

    /// See [`Real::Order`].
    #[inline(always)]
    fn order(self) -> Self::Order {
        bytemuck::cast(self)
    }
    /// Pairs a distance, which is not negative, with an index.
    fn ranked(self, index: u32) -> Self::Ranked;
    /// Undoes [`Real::ranked`].
    fn unranked(ranked: Self::Ranked) -> (Self, u32);
    /// A float whose bits only carry an integer.
    fn holding(integer: i32) -> Self;
    /// Undoes [`Real::holding`].
    fn held(self) -> i32;
    /// `e^x`, without branches.
    fn vector_exp(self) -> Self;
    /// `e^x` for x of at most 0, which is quicker.
    fn vector_decay(self) -> Self;
    /// `e^x - 1`, without branches.
    fn vector_expm1(self) -> Self;
    /// `log(x)`, without branches.
    fn vector_ln(self) -> Self;
}

macro_rules! reals {
    ($($type:ident $math:ident $order:ty, $ranked:ty, $pack:expr, $unpack:expr;)*) => {$(
        impl Number for $type {
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;
            const LOWEST: Self = Self::NEG_INFINITY;
            const HIGHEST: Self = Self::INFINITY;

            #[inline(always)]
            fn plus(self, other: Self) -> Self {
                self + other
            }
            #[inline(always)]
            fn minus(self, other: Self) -> Self {
                self - other
            }
            #[inline(always)]
            fn times(self, other: Self) -> Self {
                self * other
            }
            #[inline(always)]
            fn over(self, other: Self) -> Self {
                self / other
            }
            #[inline(always)]
            fn floor_over(self, other: Self) -> Self {
                if other == 0.0 {
                    return self / other;
                }
                // The quotient itself may round up to an integer that it is below.
                let rest = self % other;
                let rounded_up = rest != 0.0 && (rest < 0.0) != (other < 0.0);
                let quotient = ((self - rest) / other).round() - Self::from(u8::from(rounded_up));
                if quotient == 0.0 { quotient.copysign(self / other) } else { quotient }
            }
            #[inline(always)]
            fn rest(self, other: Self) -> Self {
                self % other
            }
            #[inline(always)]
            fn power(self, exponent: Self) -> Self {
                if exponent == 2.0 { self * self } else { self.powf(exponent) }
            }
        }

        impl Real for $type {
            type Order = $order;
            type Ranked = $ranked;

            #[inline(always)]
            fn ranked(self, index: u32) -> $ranked {
                $pack(u64::from(self.to_bits()), u64::from(index))
            }
            #[inline(always)]
            fn unranked(ranked: $ranked) -> (Self, u32) {
                let (bits, index): (u64, u64) = $unpack(ranked);
                (Self::from_bits(bits as _), index as u32)
            }
            #[inline(always)]
            fn holding(integer: i32) -> Self {
                Self::from_bits(integer as _)
            }
            #[inline(always)]
            fn held(self) -> i32 {
                self.to_bits() as i32
            }
            #[inline(always)]
            fn vector_exp(self) -> Self {
                math::$math::exp(self)
            }
            #[inline(always)]
            fn vector_decay(self) -> Self {
                math::$math::decay(self)
            }
            #[inline(always)]
            fn vector_expm1(self) -> Self {
                math::$math::expm1(self)
            }
            #[inline(always)]
            fn vector_ln(self) -> Self {
                math::$math::ln(self)
            }
        }
    )*};
}
reals! {
    f32 single i32, u64, |bits, index| bits << 32 | index, |ranked| (ranked >> 32, ranked);
    f64 double i64, [u64; 2], |bits, index| [bits, index], |[bits, index]: [u64; 2]| (bits, index);
}
