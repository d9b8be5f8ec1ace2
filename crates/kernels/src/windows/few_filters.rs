//! A convolution whose groups have few filters, such as a depthwise one or an average.
//!
//! Each source serves too few products to be worth unrolling. So the vectors run along the lines of a padded plane.

use std::ops::Range;

use zellige_data::vectorized;

use super::convolve::Convolution;
use super::{MOVE, Padded, Phase, Stretch, put_line};
use crate::fold::block;
use crate::{Real, Scratch};

/// The results in a vector. A padded plane may be read that far past its end.
const LANES: usize = MOVE;
/// The weights whose sums are in registers together.
const WEIGHTS_AT_ONCE: usize = 5;
/// The most sums in a [`Span`]. They stay in the nearest cache.
const SPAN: usize = 1024;

/// One product in each result of a phase.
#[derive(Clone, Copy)]
struct Term {
    /// Among those of a filter.
    weight: usize,
    /// Where in the padded planes of a group the first result has its source.
    source: usize,
}

/// Lines of results that are computed as one stretch of a padded plane, together with the short gaps between them.
struct Span {
    padded: Range<usize>,
    lines: Vec<Stretch>,
}

/// A phase's lines, in pieces of at most this length.
fn cut_lines(phase: &Phase, len: usize) -> impl Iterator<Item = Stretch> {
    phase.lines.iter().flat_map(move |line| {
        (0..line.len).step_by(len).map(move |done| Stretch {
            plain: line.plain + done * phase.result_step,
            padded: line.padded + done,
            len: len.min(line.len - done),
        })
    })
}

fn spans(phase: &Phase) -> Vec<Span> {
    let mut spans: Vec<Span> = Vec::new();
    for line in cut_lines(phase, SPAN) {
        let end = line.padded + line.len;
        match spans.last_mut() {
            Some(span) if line.padded <= span.padded.end + 2 * LANES && end - span.padded.start <= SPAN => {
                span.padded.end = end;
                span.lines.push(line);
            }
            _ => spans.push(Span {
                padded: line.padded..end,
                lines: vec![line],
            }),
        }
    }
    spans
}

/// A phase, for one group of one entry at a time.
struct Sweep<'a, T> {
    padded: Padded<'a, T>,
    terms: Vec<Term>,
    /// The terms that have a sum of their own.
    part_terms: usize,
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
        Self {
            padded: Padded::new(phase, 1, convolution.channels, T::ZERO),
            terms: (0..convolution.channels).flat_map(terms_of).collect(),
            part_terms: (convolution.part_channels * phase.taps.len()).max(1),
        }
    }
}

impl Convolution {
    pub(super) fn results_of_few<T: Real>(&self, sources: &[T], weights: &[T], out: &mut [T]) {
        let (filter_len, plane) = (self.channels * self.patch.windows.taps(), self.patch.result_len());
        let phases = self.patch.phases();
        let mut sweeps: Vec<_> = phases
            .iter()
            .map(|phase| (Sweep::new(self, phase), spans(phase)))
            .collect();
        let mut sums = Scratch::of::<T>(2 * SPAN);
        sums.elements().fill(T::ZERO);
        for (entry, out) in out.chunks_exact_mut(self.filters.len() * plane).enumerate() {
            for (group, filters) in self.groups().enumerate() {
                for (sweep, spans) in &mut sweeps {
                    self.load(&mut sweep.padded, sources, group, &(entry..entry + 1));
                    for filter in filters.clone() {
                        let out = &mut out[filter * plane..][..plane];
                        weigh(
                            sweep,
                            spans,
                            &weights[filter * filter_len..],
                            sums.elements(),
                            out,
                            self.accumulates,
                        );
                    }
                }
            }
        }
    }

    pub(super) fn weights_of_few<T: Real>(&self, sources: &[T], results: &[T], out: &mut [T]) {
        let (phase, plane) = (&self.patch.phases()[0], self.patch.result_len());
        let mut sweep = Sweep::new(self, phase);
        let (filter_len, vectors): (_, Vec<_>) = (sweep.terms.len(), cut_lines(phase, LANES).collect());
        let mut sums = vec![[T::ZERO; LANES]; self.group_filters * filter_len];
        for (group, filters) in self.groups().enumerate() {
            sums.fill([T::ZERO; LANES]);
            for entry in 0..self.entries {
                self.load(&mut sweep.padded, sources, group, &(entry..entry + 1));
                for (filter, sums) in filters.clone().zip(sums.chunks_exact_mut(filter_len)) {
                    correlate(
                        &sweep,
                        &vectors,
                        &results[(entry * self.filters.len() + filter) * plane..],
                        sums,
                    );
                }
            }
            let own = &mut out[filters.start * filter_len..filters.end * filter_len];
            add_lanes(&sums, own, self.accumulates);
        }
    }
}

/// Adds `N` terms to each sum in one pass, in their order. Returns the later terms.
#[inline(always)]
fn add_terms<'t, T: Real, const N: usize>(terms: &'t [Term], weights: &[T], seen: &[T], sums: &mut [T]) -> &'t [Term] {
    let (groups, later) = terms.as_chunks::<N>();
    for terms in groups {
        let (mut factors, mut sources) = ([T::ZERO; N], [seen; N]);
        for nth in 0..N {
            (factors[nth], sources[nth]) = (weights[terms[nth].weight], &seen[terms[nth].source..][..sums.len()]);
        }
        for at in 0..sums.len() {
            for nth in 0..N {
                sums[at] = factors[nth].mul_add(sources[nth][at], sums[at]);
            }
        }
    }
    later
}

vectorized! {
    wide:
    /// Computes one filter's results. `room` has two spans, of which the second is zero between calls.
    fn weigh<T: Real>(sweep: &Sweep<'_, T>, spans: &[Span], weights: &[T], room: &mut [T], out: &mut [T], adds: bool) {
        let (totals, part) = room.split_at_mut(SPAN);
        for Span { padded, lines } in spans {
            let (seen, len) = (&sweep.padded.planes()[padded.start..], padded.len().next_multiple_of(LANES));
            let (totals, part) = (&mut totals[..len], &mut part[..len]);
            totals.fill(T::ZERO);
            for (nth, terms) in sweep.terms.chunks(sweep.part_terms).enumerate() {
                let sums = if nth == 0 { &mut *totals } else { &mut *part };
                let later = add_terms::<T, 3>(terms, weights, seen, sums);
                add_terms::<T, 1>(later, weights, seen, sums);
                if nth > 0 {
                    for (total, sum) in totals.iter_mut().zip(&mut *part) {
                        *total = *total + std::mem::replace(sum, T::ZERO);
                    }
                }
            }
            for line in lines {
                let sums = &totals[line.padded - padded.start..][..line.len];
                put_line(sums, &mut out[line.plain..], sweep.padded.phase.result_step, adds);
            }
        }
    }

    /// Adds the products of one plane of results to the lanes of each of a filter's weights.
    fn correlate<T: Real>(sweep: &Sweep<'_, T>, vectors: &[Stretch], results: &[T], all_sums: &mut [[T; LANES]]) {
        let planes = sweep.padded.planes();
        let mut last = [T::ZERO; 2 * LANES];
        let tail = results.len().saturating_sub(LANES);
        if vectors.last().is_some_and(|vector| vector.plain > tail || results.len() < LANES) {
            last[..results.len() - tail].copy_from_slice(&results[tail..]);
        }
        for (terms, kept) in sweep.terms.chunks(WEIGHTS_AT_ONCE).zip(all_sums.chunks_mut(WEIGHTS_AT_ONCE)) {
            let mut starts = [0; WEIGHTS_AT_ONCE];
            let mut sums = [[T::ZERO; LANES]; WEIGHTS_AT_ONCE];
            for (start, term) in starts.iter_mut().zip(terms) {
                *start = term.source;
            }
            for vector in vectors {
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
