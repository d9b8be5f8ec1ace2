//! Reductions that can be done in parts: rows become states, states merge, and a state gives the result.
//!
//! A state has up to [`MAX_PLANES`] planes, each a matrix with one row for each segment. Results replace the first.

use bytemuck::{cast_slice, cast_slice_mut};
use zellige_data::{DType, Reduction, vectorized};

use crate::fold::{Fold, Segments, fold};
use crate::number::{Number, Real};
use crate::{with_number, with_real};

/// The most planes in a state.
pub const MAX_PLANES: usize = 4;

/// The planes of some states. Those that a summary does not have are empty, but aligned all the same.
pub type Planes<'a> = [&'a mut [u8]; MAX_PLANES];

/// What is wanted of each segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Statistic {
    /// One value.
    Reduced(Reduction),
    /// The maximum, and the sum of `exp(x - max)`, which is NaN unless the maximum is finite.
    Softmax,
}

/// A statistic of elements of one type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Summary {
    /// What is computed.
    pub statistic: Statistic,
    /// The type of rows and planes. Only sums, products, minima and maxima take integers.
    pub dtype: DType,
}

/// What the planes hold.
#[derive(Clone, Copy)]
enum State {
    /// The result so far.
    Plain(Reduction),
    /// The product of floats, and the number of zeros, which is NaN after a member that is not finite. Without that,
    /// a part that overflowed would turn a zero into NaN.
    Product,
    /// The sum and the count.
    Mean,
    /// The maximum, and the sum of exponentials shifted by it.
    Exponentials,
    /// The sum of squared deviations, the count, a member, and the mean's distance from it.
    Moments,
}

/// Evaluates an expression with names bound to a plain reduction's function and its identity.
macro_rules! with_plain {
    ($reduction:expr, $T:ident, |$combine:ident, $identity:ident| $body:expr) => {
        match $reduction {
            Reduction::Mul => with_plain!(@ $T::times, $T::ONE, $combine, $identity, $body),
            Reduction::Min => with_plain!(@ $T::least, $T::HIGHEST, $combine, $identity, $body),
            Reduction::Max => with_plain!(@ $T::greatest, $T::LOWEST, $combine, $identity, $body),
            _ => with_plain!(@ $T::plus, $T::ZERO, $combine, $identity, $body),
        }
    };
    (@ $function:expr, $value:expr, $combine:ident, $identity:ident, $body:expr) => {{
        let ($combine, $identity) = ($function, $value);
        $body
    }};
}
pub(crate) use with_plain;

impl Summary {
    fn state(self) -> State {
        match self.statistic {
            Statistic::Reduced(Reduction::Mean) => State::Mean,
            Statistic::Reduced(Reduction::Mul) if self.dtype.is_float() => State::Product,
            Statistic::Reduced(Reduction::LogSumExp) | Statistic::Softmax => State::Exponentials,
            Statistic::Reduced(Reduction::Std { .. }) => State::Moments,
            Statistic::Reduced(reduction) => State::Plain(reduction),
        }
    }

    /// The number of planes in a state.
    pub fn planes(self) -> usize {
        match self.state() {
            State::Plain(_) => 1,
            State::Product | State::Mean | State::Exponentials => 2,
            State::Moments => 4,
        }
    }

    /// The number of planes that hold results.
    pub fn results(self) -> usize {
        if self.statistic == Statistic::Softmax { 2 } else { 1 }
    }

    /// Fills one plane with the state of no members.
    pub fn clear(self, plane: usize, elements: &mut [u8]) {
        with_number!(self.dtype, T => {
            let neutral = match (self.state(), plane) {
                (State::Plain(reduction), _) => with_plain!(reduction, T, |_combine, identity| identity),
                (State::Product, 0) => T::ONE,
                (State::Exponentials, 0) => T::LOWEST,
                _ => T::ZERO,
            };
            cast_slice_mut(elements).fill(neutral);
        });
    }

    /// The state of each segment of `rows`.
    pub fn summarize(self, rows: &[u8], segments: Segments<'_>, states: &mut Planes<'_>) {
        match self.state() {
            State::Plain(reduction) => plain(reduction, self.dtype, rows, segments, states[0]),
            state => with_real!(self.dtype, T => composite::<T>(state, rows, segments, states)),
        }
    }

    /// The state of each segment of some states.
    pub fn merge(self, parts: [&[u8]; MAX_PLANES], segments: Segments<'_>, states: &mut Planes<'_>) {
        match self.state() {
            State::Plain(reduction) => plain(reduction, self.dtype, parts[0], segments, states[0]),
            State::Product => {
                plain(Reduction::Mul, self.dtype, parts[0], segments, states[0]);
                plain(Reduction::Sum, self.dtype, parts[1], segments, states[1]);
            }
            State::Mean => {
                (0..2).for_each(|plane| plain(Reduction::Sum, self.dtype, parts[plane], segments, states[plane]))
            }
            State::Exponentials => with_real!(self.dtype, T => merge(parts, segments, states, merge_exponentials::<T>)),
            State::Moments => with_real!(self.dtype, T => merge(parts, segments, states, merge_moments::<T>)),
        }
    }

    /// Turns the first `elements` of some states into results.
    pub fn finish(self, elements: usize, states: &mut Planes<'_>) {
        if self.planes() > 1 {
            let [first, second, ..] = states;
            with_real!(self.dtype, T => finish::<T>(self.statistic, &mut cast_slice_mut(first)[..elements], cast_slice_mut(second)));
        }
    }
}

/// The sum, product, minimum or maximum of each segment.
pub fn plain(reduction: Reduction, dtype: DType, rows: &[u8], segments: Segments<'_>, out: &mut [u8]) {
    with_number!(dtype, T => with_plain!(reduction, T, |combine, identity| {
        fold(Fold { centers: [], term: |x, []: [T; 0]| x, combine, identity }, cast_slice(rows), segments, cast_slice_mut(out));
    }));
}

fn sum<T: Real, const N: usize>(
    centers: [&[T]; N],
    term: impl Fn(T, [T; N]) -> T + Copy,
    rows: &[T],
    segments: Segments<'_>,
    out: &mut [T],
) {
    fold(
        Fold {
            centers,
            term,
            combine: T::plus,
            identity: T::ZERO,
        },
        rows,
        segments,
        out,
    );
}

/// An infinite maximum shifts nothing, so that a part that is all -inf sums to 0. After +inf or NaN, the
/// sum is not used.
#[inline(always)]
fn shifted_exp<T: Real>(x: T, max: T) -> T {
    (x - if max.is_finite() { max } else { T::ZERO }).vector_decay()
}

fn composite<T: Real>(state: State, bytes: &[u8], segments: Segments<'_>, states: &mut Planes<'_>) {
    let (rows, width): (&[T], _) = (cast_slice(bytes), segments.width);
    let [first, second, third, fourth] = states.each_mut().map(|plane| cast_slice_mut::<u8, T>(plane));
    let count = |counts: &mut [T]| {
        counts
            .chunks_mut(width)
            .zip(segments.rows())
            .for_each(|(row, members)| row.fill(T::from_i64(members.len() as i64)))
    };
    match state {
        State::Product => {
            plain(Reduction::Mul, T::DTYPE, bytes, segments, cast_slice_mut(first));
            // A part whose product is finite and not zero has neither.
            if first[..segments.elements()]
                .iter()
                .fold(true, |all, product| all & product.is_finite() & (*product != T::ZERO))
            {
                return second[..segments.elements()].fill(T::ZERO);
            }
            sum(
                [],
                |x, []| if x == T::ZERO { T::ONE } else { x * T::ZERO },
                rows,
                segments,
                second,
            );
        }
        State::Mean => {
            plain(Reduction::Sum, T::DTYPE, bytes, segments, cast_slice_mut(first));
            count(second);
        }
        State::Exponentials => {
            plain(Reduction::Max, T::DTYPE, bytes, segments, cast_slice_mut(first));
            sum(
                [first],
                #[inline(always)]
                |x, [max]| shifted_exp(x, max),
                rows,
                segments,
                second,
            );
        }
        _ => {
            count(second);
            third
                .chunks_mut(width)
                .zip(segments.rows())
                .for_each(|(row, members)| row.copy_from_slice(&rows[members.start * width..][..width]));
            sum([third], |x, [member]| x - member, rows, segments, fourth);
            finish(
                Statistic::Reduced(Reduction::Mean),
                &mut fourth[..segments.elements()],
                second,
            );
            sum(
                [third, fourth],
                |x, [member, mean]| (x - member - mean) * (x - member - mean),
                rows,
                segments,
                first,
            );
        }
    }
}

#[inline(always)]
fn merge_exponentials<T: Real>([max_a, sum_a]: [T; 2], [max_b, sum_b]: [T; 2]) -> [T; 2] {
    let max = max_a.greatest(max_b);
    [max, sum_a * shifted_exp(max_a, max) + sum_b * shifted_exp(max_b, max)]
}

/// Chan's formula. The first part always has members.
#[inline(always)]
fn merge_moments<T: Real>(a: [T; 4], [squares, count, member, mean]: [T; 4]) -> [T; 4] {
    let gap = if count > T::ZERO {
        (member - a[2]) + (mean - a[3])
    } else {
        T::ZERO
    };
    let step = gap * (count / (a[1] + count));
    [a[0] + squares + step * gap * a[1], a[1] + count, a[2], a[3] + step]
}

vectorized! {
    fn merge<T: Real, F: Fn([T; N], [T; N]) -> [T; N], const N: usize>(
        parts: [&[u8]; MAX_PLANES],
        segments: Segments<'_>,
        states: &mut Planes<'_>,
        combine: F,
    ) {
        let width = segments.width;
        for (segment, members) in segments.rows().enumerate() {
            let mut planes = states.iter_mut();
            let totals: [&mut [T]; N] = std::array::from_fn(|_| {
                planes.next().map_or(&mut [][..], |plane| {
                    &mut cast_slice_mut(plane)[segment * width..][..width]
                })
            });
            for row in members.clone() {
                let part: [&[T]; N] = std::array::from_fn(|plane| &cast_slice(parts[plane])[row * width..][..width]);
                for column in 0..width {
                    let own = std::array::from_fn(
                        #[inline(always)]
                        |plane| part[plane][column],
                    );
                    let merged = if row == members.start {
                        own
                    } else {
                        combine(
                            std::array::from_fn(
                                #[inline(always)]
                                |plane| totals[plane][column],
                            ),
                            own,
                        )
                    };
                    for plane in 0..N {
                        totals[plane][column] = merged[plane];
                    }
                }
            }
        }
    }

    fn finish<T: Real>(statistic: Statistic, first: &mut [T], second: &mut [T]) {
        let pairs = first.iter_mut().zip(second);
        match statistic {
            Statistic::Softmax => {
                for (max, sum) in pairs {
                    *sum = if max.is_finite() { *sum } else { T::nan() };
                }
            }
            Statistic::Reduced(Reduction::LogSumExp) => {
                for (max, sum) in pairs {
                    *max = std::hint::select_unpredictable(max.abs() < T::HIGHEST, *max + sum.vector_ln(), *max);
                }
            }
            Statistic::Reduced(Reduction::Std { unbiased }) => {
                for (squares, count) in pairs {
                    *squares = (*squares / (*count - T::from_i64(unbiased.into())).greatest(T::ONE)).sqrt();
                }
            }
            Statistic::Reduced(Reduction::Mul) => {
                for (product, zeros) in pairs {
                    *product = if *zeros > T::ZERO && product.is_nan() {
                        T::ZERO
                    } else {
                        *product
                    };
                }
            }
            Statistic::Reduced(_) => {
                for (sum, count) in pairs {
                    *sum = *sum / *count;
                }
            }
        }
    }
}
