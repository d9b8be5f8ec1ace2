//! The bounds of ops on segments. They hold whether an op runs as one, or as sums, maxima and elementwise ops.

use zellige_data::{DType, Reduction};
use zellige_graph::{Grouping, Tensor};

use super::format::{greatest, least_normal, ulp};
use super::sums::{drift, scatter};
use super::{Bounded, Interval, Intervals, floats, widened};
use crate::scan::running;
use crate::segments::Slots;

/// The relative error of an exponential, a logarithm and the arithmetic around them, in epsilons.
const EXP_EPSILONS: f64 = 8.0;

enum Grouped {
    Segments(Slots),
    /// Each element with those before it, along the middle of these three axes.
    Prefixes([usize; 3]),
}

/// The members of each element of a reduction's result.
pub struct Terms {
    grouped: Grouped,
    members: Intervals,
    /// One more member for each segment.
    out: Option<Intervals>,
    /// The type that the machine works in.
    dtype: DType,
    allows_drift: bool,
}

impl Terms {
    pub fn of_segments(by: &Grouping, inputs: &[&Bounded], dtype: DType, allows_drift: bool) -> Self {
        let index = inputs.get(1).map(|index| &index.value);
        Self {
            grouped: Grouped::Segments(Slots::new(by, inputs[0].value.shape(), index)),
            members: inputs[0].intervals(),
            out: inputs.get(2).map(|out| out.intervals()),
            dtype: dtype.widened(),
            allows_drift,
        }
    }

    pub fn of_prefixes(axis: usize, src: &Bounded, dtype: DType, allows_drift: bool) -> Self {
        Self {
            grouped: Grouped::Prefixes(src.value.ty().around(axis)),
            members: src.intervals(),
            out: None,
            dtype: dtype.widened(),
            allows_drift,
        }
    }

    fn slots(&self) -> &Slots {
        let Grouped::Segments(slots) = &self.grouped else {
            unreachable!("only sums, products and extremes run")
        };
        slots
    }

    /// Combines a function of each member and its segment.
    fn fold(&self, empty: f64, term: impl Fn(Interval, usize) -> f64, combine: impl Fn(f64, f64) -> f64) -> Vec<f64> {
        match &self.grouped {
            Grouped::Prefixes(around) => {
                let terms = (0..self.members.len()).map(|at| term(self.members.at(at), at));
                running(terms.collect(), *around, combine)
            }
            Grouped::Segments(slots) => {
                let totals = slots.fold(|at, slot| term(self.members.at(at), slot), &combine);
                let with_out = |(slot, total): (usize, Option<f64>)| {
                    let total = total.unwrap_or(empty);
                    self.out
                        .as_ref()
                        .map_or(total, |out| combine(total, term(out.at(slot), slot)))
                };
                totals.into_iter().enumerate().map(with_out).collect()
            }
        }
    }

    fn sum(&self, term: impl Fn(Interval, usize) -> f64) -> Vec<f64> {
        self.fold(0.0, term, |a, b| a + b)
    }

    fn product(&self, term: impl Fn(Interval) -> f64) -> Vec<f64> {
        self.fold(1.0, |x, _| term(x), |a, b| a * b)
    }

    fn max(&self, term: impl Fn(Interval) -> f64) -> Vec<f64> {
        self.fold(f64::NEG_INFINITY, |x, _| term(x), f64::max)
    }

    fn counts(&self) -> Vec<f64> {
        self.sum(|_, _| 1.0)
    }

    fn worst_slack(&self) -> Vec<f64> {
        self.fold(0.0, |x, _| x.slack, f64::max)
    }

    /// The rounding of the sum of a function of the members.
    fn sum_error(&self, term: impl Fn(Interval, usize) -> f64) -> Vec<f64> {
        let counts = self.counts();
        let magnitudes = self.sum(|x, slot| Some(term(x, slot).abs()).filter(|size| size.is_finite()).unwrap_or(0.0));
        let drifts: Vec<f64> = match &self.grouped {
            _ if !self.allows_drift => vec![0.0; counts.len()],
            Grouped::Prefixes(_) => counts
                .iter()
                .zip(&magnitudes)
                .map(|(count, &sum)| count * ulp(self.dtype, sum))
                .collect(),
            Grouped::Segments(slots) => {
                let mut lists = vec![Vec::new(); counts.len()];
                for (at, slot) in slots.members() {
                    lists[slot].push(term(self.members.at(at), slot));
                }
                for (slot, list) in lists.iter_mut().enumerate() {
                    list.extend(self.out.as_ref().map(|out| term(out.at(slot), slot)));
                }
                lists.iter().map(|terms| drift(self.dtype, terms)).collect()
            }
        };
        (0..counts.len())
            .map(|slot| scatter(self.dtype, counts[slot], magnitudes[slot]) + drifts[slot])
            .collect()
    }

    pub fn reduction(&self, reduction: Reduction, result: &Tensor) -> Vec<f64> {
        if !self.dtype.is_float() {
            return self.fold(0.0, |x, _| if x.slack > 0.0 { f64::INFINITY } else { 0.0 }, f64::max);
        }
        match reduction {
            Reduction::Min | Reduction::Max => self.worst_slack(),
            Reduction::Sum => self.total(),
            Reduction::Mean => {
                let of_out = f64::from(self.out.is_some());
                zip(self.total(), self.counts(), |total, count| {
                    total / (count - of_out).max(1.0)
                })
            }
            Reduction::Mul => self.multiplied(floats(result)),
            Reduction::LogSumExp => {
                let shifts = self.max(|x| x.centre);
                let cancelled = |shift: f64| {
                    if shift.is_finite() {
                        self.dtype.epsilon() * shift.abs()
                    } else {
                        0.0
                    }
                };
                zip(self.log_normalizer(&shifts), shifts, |slack, shift| {
                    slack + cancelled(shift)
                })
            }
            Reduction::Std { .. } => self.deviation(floats(result)),
        }
    }

    fn total(&self) -> Vec<f64> {
        let rounding = self.sum_error(|x, _| x.centre);
        if self.members.slack.is_none() && self.out.is_none() {
            return rounding;
        }
        zip(rounding, self.sum(|x, _| x.slack), |rounding, carried| {
            rounding + carried
        })
    }

    fn multiplied(&self, result: &[f64]) -> Vec<f64> {
        let counts = self.counts();
        let has_slack = self.worst_slack();
        let plain = self.product(Interval::magnitude);
        let stretched = self.product(|x| x.magnitude() + x.slack);
        // Some order multiplies all the large factors first, and another all the small ones.
        let large = self.product(|x| x.magnitude().max(1.0));
        let small = self.product(|x| {
            if x.magnitude() > 0.0 {
                x.magnitude().min(1.0)
            } else {
                1.0
            }
        });
        let zeros = self.sum(|x, _| f64::from(x.centre == 0.0));
        let element = |at: usize| {
            let carried = if has_slack[at] > 0.0 {
                stretched[at] - plain[at]
            } else {
                0.0
            };
            let overflows = large[at] > greatest(self.dtype);
            let underflows = small[at] < least_normal(self.dtype);
            let is_zero = zeros[at] > 0.0 && matches!(self.grouped, Grouped::Segments(_));
            let range = match (overflows, underflows) {
                _ if is_zero => 0.0,
                (true, _) if small[at] < 1.0 || zeros[at] > 0.0 => f64::INFINITY,
                (_, true) if result[at].is_infinite() => f64::INFINITY,
                (_, true) => counts[at] * ulp(self.dtype, 0.0) * large[at],
                (_, false) => 0.0,
            };
            let rounding = if result[at].is_finite() {
                result[at].abs() * counts[at] * self.dtype.epsilon()
            } else {
                0.0
            };
            carried + range + rounding
        };
        (0..result.len()).map(element).collect()
    }

    fn deviation(&self, result: &[f64]) -> Vec<f64> {
        let counts = self.counts();
        let slack = self.worst_slack();
        let highs = self.max(|x| x.centre);
        let lows = self.max(|x| -x.centre);
        let shifted_sums = self.sum_error(|x, slot| x.centre - highs[slot]);
        let means = zip(self.sum(|x, _| x.centre), counts.clone(), |sum, count| sum / count);
        let squares = self.sum_error(|x, slot| (x.centre - means[slot]).powi(2));
        let element = |at: usize| {
            let range = highs[at] + lows[at];
            if !result[at].is_finite() || result[at] == 0.0 {
                return 2.0 * slack[at];
            }
            let of_members = slack[at] + 2.0 * self.dtype.epsilon() * range + shifted_sums[at] / counts[at];
            let underflow = range.min(ulp(self.dtype, 0.0).sqrt());
            2.0 * (of_members + underflow) + squares[at] / (counts[at] * result[at])
        };
        (0..result.len()).map(element).collect()
    }

    /// The slack of the logarithm of each segment's sum of `exp(x - shift)`.
    fn log_normalizer(&self, shifts: &[f64]) -> Vec<f64> {
        let weight = |x: Interval, slot: usize| (x.centre - shifts[slot]).exp();
        let sums = self.sum(weight);
        let rounding = self.sum_error(weight);
        let counts = self.counts();
        let slack = self.worst_slack();
        let element = |slot: usize| {
            if !shifts[slot].is_finite() {
                return slack[slot];
            }
            // The subtraction rounds, and so does each rescaling of a partial sum to a greater shift.
            let epsilons = EXP_EPSILONS + 2.0 * counts[slot].log2();
            slack[slot] + rounding[slot] / sums[slot] + epsilons * self.dtype.epsilon()
        };
        (0..sums.len()).map(element).collect()
    }

    pub fn log_softmax(&self) -> Vec<f64> {
        let shifts = self.max(|x| x.centre);
        let normalizer = self.log_normalizer(&shifts);
        self.slots().map(|at, slot| {
            let x = self.members.at(at);
            let gap = Some(shifts[slot] - x.centre)
                .filter(|gap| gap.is_finite())
                .unwrap_or(0.0);
            x.slack + normalizer[slot] + 2.0 * self.dtype.epsilon() * gap
        })
    }

    pub fn softmax(&self, result: &[f64]) -> Vec<f64> {
        let relative = |(slack, &y): (f64, &f64)| match slack {
            _ if slack.is_infinite() => slack,
            _ if y > 0.0 => (y * slack.exp_m1()).min(1.0),
            _ => 0.0,
        };
        self.log_softmax().into_iter().zip(result).map(relative).collect()
    }

    /// A position is in doubt if the intervals of several members reach that of the winner.
    pub fn arg(&self, reduction: Reduction) -> Vec<f64> {
        let sign = if reduction == Reduction::Max { 1.0 } else { -1.0 };
        let floors = self.max(|x| sign * x.centre - x.slack);
        let may_win = |x: Interval, slot: usize| sign * x.centre + x.slack >= floors[slot];
        let rivals = self.sum(|x, slot| f64::from(may_win(x, slot)));
        let inexact = self.sum(|x, slot| f64::from(may_win(x, slot) && x.slack > 0.0));
        zip(rivals, inexact, |rivals, inexact| {
            if rivals > 1.0 && inexact > 0.0 {
                f64::INFINITY
            } else {
                0.0
            }
        })
    }
}

/// A sorted value moves by at most its line's worst slack, and a position is in doubt if a neighbour is that near.
pub fn sort(src: &Bounded, axis: usize, descending: bool, result: usize) -> Vec<f64> {
    let whole = Grouping {
        axis,
        size: 1,
        sorted: true,
        partial: false,
    };
    let lines = Terms::of_segments(&whole, &[src], DType::F64, false);
    let worst = lines.worst_slack();
    let slack = lines.slots().map(|_, line| worst[line]);
    if result == 0 {
        return slack;
    }
    let unsorted = widened(&src.value);
    let sorted =
        crate::sort::values(&unsorted, axis, &crate::sort::positions(&unsorted, axis, descending)).to_vec::<f64>();
    let [_, len, inner] = src.value.ty().around(axis);
    let element = |at: usize| {
        let position = at / inner % len;
        let is_near = |other: usize| slack[at] > 0.0 && (sorted[at] - sorted[other]).abs() <= 2.0 * slack[at];
        let is_doubtful = position > 0 && is_near(at - inner) || position + 1 < len && is_near(at + inner);
        if is_doubtful { f64::INFINITY } else { 0.0 }
    };
    (0..sorted.len()).map(element).collect()
}

fn zip(a: Vec<f64>, b: Vec<f64>, function: impl Fn(f64, f64) -> f64) -> Vec<f64> {
    a.into_iter().zip(b).map(|(a, b)| function(a, b)).collect()
}
