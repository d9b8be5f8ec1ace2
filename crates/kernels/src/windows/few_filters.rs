//! A convolution whose groups have few filters, such as a depthwise one or an average.
//!
//! Each source serves too few products to be worth unrolling. So the vectors run along the lines of a padded plane.

use zellige_data::vectorized;

use super::convolve::Convolution;
use super::{MOVE, Padded, Phase, Stretch, put_line};
use crate::Real;
use crate::fold::block;

/// The results in a vector. A padded plane may be read that far past its end.
const LANES: usize = MOVE;
/// The vectors of results, and the weights, whose sums are in registers together.
const VECTORS_AT_ONCE: usize = 4;
const WEIGHTS_AT_ONCE: usize = 5;

/// One product in each result of a phase.
#[derive(Clone, Copy)]
struct Term {
    /// Among those of a filter.
    weight: usize,
    /// Where in the padded planes of a group the first result has its source.
    source: usize,
}

/// A phase, for one group of one entry at a time.
struct Sweep<'a, T> {
    padded: Padded<'a, T>,
    terms: Vec<Term>,
    /// The terms that have a sum of their own.
    part_terms: usize,
    /// The lines of results, cut into vectors.
    vectors: Vec<Stretch>,
}

impl<'a, T: Real> Sweep<'a, T> {
    fn new(convolution: &Convolution, phase: &'a Phase) -> Self {
        let all_taps = convolution.patch.windows.taps();
        let terms_of = |channel: usize| {
            phase.taps.iter().map(move |&(tap, offset)| Term {
                weight: channel * all_taps + tap,
                source: channel * phase.padded_len + offset,
            })
        };
        let vectors_of = |&line: &Stretch| {
            (0..line.len).step_by(LANES).map(move |done| Stretch {
                plain: line.plain + done * phase.result_step,
                padded: line.padded + done,
                len: LANES.min(line.len - done),
            })
        };
        Self {
            padded: Padded::new(phase, 1, convolution.channels, T::ZERO),
            terms: (0..convolution.channels).flat_map(terms_of).collect(),
            part_terms: (convolution.part_channels * phase.taps.len()).max(1),
            vectors: phase.lines.iter().flat_map(vectors_of).collect(),
        }
    }
}

impl Convolution {
    pub(super) fn results_of_few<T: Real>(&self, sources: &[T], weights: &[T], out: &mut [T]) {
        let (filter_len, plane) = (self.channels * self.patch.windows.taps(), self.patch.result_len());
        let phases = self.patch.phases();
        let mut sweeps: Vec<Sweep<'_, T>> = phases.iter().map(|phase| Sweep::new(self, phase)).collect();
        for (entry, out) in out.chunks_exact_mut(self.filters.len() * plane).enumerate() {
            for (group, filters) in self.groups().enumerate() {
                for sweep in &mut sweeps {
                    self.load(&mut sweep.padded, sources, group, &(entry..entry + 1));
                    for filter in filters.clone() {
                        let out = &mut out[filter * plane..][..plane];
                        weigh(sweep, &weights[filter * filter_len..], out, self.accumulates);
                    }
                }
            }
        }
    }

    pub(super) fn weights_of_few<T: Real>(&self, sources: &[T], results: &[T], out: &mut [T]) {
        let (phase, plane) = (&self.patch.phases()[0], self.patch.result_len());
        let mut sweep = Sweep::new(self, phase);
        let filter_len = sweep.terms.len();
        let mut sums = vec![[T::ZERO; LANES]; self.group_filters * filter_len];
        for (group, filters) in self.groups().enumerate() {
            sums.fill([T::ZERO; LANES]);
            for entry in 0..self.entries {
                self.load(&mut sweep.padded, sources, group, &(entry..entry + 1));
                for (filter, sums) in filters.clone().zip(sums.chunks_exact_mut(filter_len)) {
                    correlate(&sweep, &results[(entry * self.filters.len() + filter) * plane..], sums);
                }
            }
            let own = &mut out[filters.start * filter_len..filters.end * filter_len];
            add_lanes(&sums, own, self.accumulates);
        }
    }
}

vectorized! {
    wide:
    /// Computes one filter's results.
    fn weigh<T: Real>(sweep: &Sweep<'_, T>, weights: &[T], out: &mut [T], accumulates: bool) {
        let (planes, step) = (sweep.padded.planes(), sweep.padded.phase.result_step);
        for vectors in sweep.vectors.chunks(VECTORS_AT_ONCE) {
            let mut starts = [vectors[0].padded; VECTORS_AT_ONCE];
            for (start, vector) in starts.iter_mut().zip(vectors) {
                *start = vector.padded;
            }
            let mut totals = [[T::ZERO; LANES]; VECTORS_AT_ONCE];
            for terms in sweep.terms.chunks(sweep.part_terms) {
                let mut sums = [[T::ZERO; LANES]; VECTORS_AT_ONCE];
                for term in terms {
                    let weight = weights[term.weight];
                    for nth in 0..VECTORS_AT_ONCE {
                        let seen: &[T; LANES] = block(planes, starts[nth] + term.source);
                        for lane in 0..LANES {
                            sums[nth][lane] = weight.mul_add(seen[lane], sums[nth][lane]);
                        }
                    }
                }
                for (total, &sum) in totals.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
                    *total = *total + sum;
                }
            }
            // Hiding the totals keeps the optimiser from splitting their vectors to suit the stores.
            let totals = std::hint::black_box(totals);
            for (vector, sums) in vectors.iter().zip(&totals) {
                put_line(&sums[..vector.len], &mut out[vector.plain..], step, accumulates);
            }
        }
    }

    /// Adds the products of one plane of results to the lanes of each of a filter's weights.
    fn correlate<T: Real>(sweep: &Sweep<'_, T>, results: &[T], all_sums: &mut [[T; LANES]]) {
        let planes = sweep.padded.planes();
        let mut last = [T::ZERO; 2 * LANES];
        let tail = results.len().saturating_sub(LANES);
        if sweep.vectors.last().is_some_and(|vector| vector.plain > tail || results.len() < LANES) {
            last[..results.len() - tail].copy_from_slice(&results[tail..]);
        }
        for (terms, kept) in sweep.terms.chunks(WEIGHTS_AT_ONCE).zip(all_sums.chunks_mut(WEIGHTS_AT_ONCE)) {
            let mut starts = [0; WEIGHTS_AT_ONCE];
            let mut sums = [[T::ZERO; LANES]; WEIGHTS_AT_ONCE];
            for (start, term) in starts.iter_mut().zip(terms) {
                *start = term.source;
            }
            for vector in &sweep.vectors {
                let factors: &[T; LANES] = match results[vector.plain..].first_chunk() {
                    Some(factors) => factors,
                    None => block(&last, vector.plain - tail),
                };
                for nth in 0..WEIGHTS_AT_ONCE {
                    let seen: &[T; LANES] = block(planes, starts[nth] + vector.padded);
                    // What lies past the end of a line may be infinite, so a factor of zero would not hide it.
                    for lane in 0..LANES {
                        let sum = factors[lane].mul_add(seen[lane], sums[nth][lane]);
                        let is_own = (lane as i32) < vector.len as i32;
                        sums[nth][lane] = std::hint::select_unpredictable(is_own, sum, sums[nth][lane]);
                    }
                }
            }
            for (kept, sums) in kept.iter_mut().zip(&std::hint::black_box(sums)) {
                for lane in 0..LANES {
                    kept[lane] = kept[lane] + sums[lane];
                }
            }
        }
    }
}

vectorized! {
    fn add_lanes<T: Real>(sums: &[[T; LANES]], out: &mut [T], accumulates: bool) {
        for (out, &(mut lanes)) in out.iter_mut().zip(sums) {
            for half in [LANES / 2, LANES / 4, LANES / 8, 1] {
                for lane in 0..half {
                    lanes[lane] = lanes[lane] + lanes[lane + half];
                }
            }
            *out = if accumulates { *out + lanes[0] } else { lanes[0] };
        }
    }
}
