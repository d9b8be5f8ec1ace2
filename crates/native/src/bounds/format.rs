//! The last rounding of a result to its float type.

use zellige_data::{DType, Numerics, Overflow, f16};
use zellige_graph::Tensor;

use super::{Bounded, Interval, floats};

/// How near to the exact result an op comes in f32 or f64.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Accuracy {
    /// It gives the nearest number.
    Nearest,
    /// It rounds a few times.
    Arithmetic,
    /// It is an approximation, and may flush a subnormal result to zero.
    Library,
}

impl Accuracy {
    /// The relative error, in epsilons.
    fn epsilons(self) -> f64 {
        match self {
            Self::Nearest => 1.0,
            Self::Arithmetic => 2.0,
            Self::Library => 6.0,
        }
    }
}

/// The greatest finite number of a type.
pub fn greatest(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => f16::MAX.into(),
        DType::F32 => f32::MAX.into(),
        DType::F64 | DType::Bool | DType::I32 | DType::I64 => f64::MAX,
    }
}

/// The least positive number of a type that has all its digits.
pub fn least_normal(dtype: DType) -> f64 {
    match dtype {
        DType::F16 => f16::MIN_POSITIVE.into(),
        DType::F32 => f32::MIN_POSITIVE.into(),
        DType::F64 | DType::Bool | DType::I32 | DType::I64 => f64::MIN_POSITIVE,
    }
}

/// The gap between a type's numbers of this magnitude.
pub fn ulp(dtype: DType, magnitude: f64) -> f64 {
    let power_of_two = f64::from_bits(magnitude.to_bits() & f64::INFINITY.to_bits());
    power_of_two.max(least_normal(dtype)) * dtype.epsilon()
}

/// A float type, with the modes that the chip rounds to it in.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    pub dtype: DType,
    pub numerics: Numerics,
}

impl Format {
    /// The most that rounding to this type moves a number, in ULPs.
    pub(super) fn step(self) -> f64 {
        if self.numerics.stochastic_rounding { 1.0 } else { 0.5 }
    }

    pub(super) fn round(self, centres: &Tensor, carried: &[f64], accuracy: Accuracy) -> Bounded {
        let mut value = centres.clone();
        let mut slack = carried.to_vec();
        let rounded = value.as_mut_slice().expect("unrounded floats are f64");
        for ((centre, slack), &exact) in rounded.iter_mut().zip(&mut slack).zip(floats(centres)) {
            let result = self.round_one(
                Interval {
                    centre: exact,
                    slack: *slack,
                },
                accuracy,
            );
            *centre = result.centre;
            *slack = result.slack;
        }
        Bounded::new(value, &slack)
    }

    fn round_one(self, x: Interval, accuracy: Accuracy) -> Interval {
        let with_slack = |slack| Interval { slack, ..x };
        // What overflows the type that it is computed in is an infinity by the time that it is rounded.
        let is_beyond = x.centre.is_finite() && x.centre.abs() + x.slack >= greatest(self.dtype.widened());
        if is_beyond && self.numerics.overflow != Overflow::Infinity {
            return with_slack(f64::INFINITY);
        }
        if !x.centre.is_finite()
            || !x.slack.is_finite()
            || x.slack == 0.0 && accuracy == Accuracy::Nearest && self.holds(x.centre)
        {
            return x;
        }
        let magnitude = x.centre.abs();
        let wide = self.dtype.widened();
        let underflow = match accuracy {
            Accuracy::Library => least_normal(wide),
            Accuracy::Nearest | Accuracy::Arithmetic => (magnitude + x.slack).min(ulp(wide, 0.0)),
        };
        let error = x.slack + accuracy.epsilons() * wide.epsilon() * magnitude + underflow;
        let reach = magnitude + error;
        let narrowing = match self.step() * ulp(self.dtype, reach) {
            _ if self.dtype == wide || reach == 0.0 => 0.0,
            step if self.numerics.stochastic_rounding => step,
            step => step.min(reach),
        };

        let greatest = greatest(self.dtype);
        let last_gap = ulp(self.dtype, greatest);
        if magnitude - error >= greatest + self.step() * last_gap {
            return Interval {
                centre: self.overflowed(x.centre),
                slack: 0.0,
            };
        }
        let may_overflow = reach > greatest + (1.0 - self.step()) * last_gap;
        if may_overflow && self.numerics.overflow != Overflow::Saturate {
            return with_slack(f64::INFINITY);
        }
        Interval {
            centre: x.centre.clamp(-greatest, greatest),
            slack: error + narrowing,
        }
    }

    /// Whether rounding leaves a number alone. An f64 has been rounded already, by the native evaluator.
    fn holds(self, number: f64) -> bool {
        self.dtype == DType::F32 && f64::from(number as f32) == number
            || self.dtype == DType::F16 && f16::from_f64(number).to_f64() == number
    }

    fn overflowed(self, number: f64) -> f64 {
        match self.numerics.overflow {
            Overflow::Infinity => f64::INFINITY.copysign(number),
            Overflow::Saturate => greatest(self.dtype).copysign(number),
            Overflow::Nan => f64::NAN,
        }
    }

    /// Whether a result may have overflowed.
    pub fn is_at_limit(self, number: f64) -> bool {
        number.is_nan() || number.abs() >= greatest(self.dtype)
    }
}
