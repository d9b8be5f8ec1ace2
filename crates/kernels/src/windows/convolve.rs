//! A convolution, and the gradient of its weights.
//!
//! The order of each element's terms does not depend on which other filters, entries or results a call has. The one
//! exception is the weights' gradient, whose terms are the entries and results.

use std::borrow::Cow;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use zellige_data::{DType, Numerics, Overflow, Reduction, Slide, transpose};

use super::{Block, MOVE, Padded, Patch, Phase, put};
use crate::matmul::{Chain, Matrix, multiply, multiply_in_halves};
use crate::{Real, Scratch, table, with_real};

/// The results in a block. The product takes rows of this length without packing them.
const BLOCK: usize = 128;
/// A group with fewer filters than this would leave most of a vector of them empty.
const FEW_FILTERS: usize = 4;
/// About how many rows are unrolled at a time.
const ROWS: usize = 256;
/// A smaller plane makes too narrow a product by itself.
const LEAST_PLANE: usize = 48;

/// A part of a convolution, whose operands are row-major.
///
/// The sources are `[entries, groups, channels, patch]`, for the groups that have the filters. The weights are
/// `[filters, channels, taps]`, and the results `[entries, filters, patch]`.
pub struct Convolution {
    /// The part of each plane.
    pub patch: Patch,
    /// The entries of the batch.
    pub entries: usize,
    /// The channels that each filter reads.
    pub channels: usize,
    /// Each so many channels have a sum of their own, and those sums are added in order.
    pub part_channels: usize,
    /// The filters, counted through all groups.
    pub filters: Range<usize>,
    /// The filters that a whole group has.
    pub group_filters: usize,
    /// What is computed is added to what is there.
    pub accumulates: bool,
    /// Partial sums are rounded to f16, and overflow in this way.
    pub half_partials: Option<Overflow>,
}

fn row_major<T>(elements: &[T], shape: [usize; 2], pitch: usize) -> Matrix<'_, T> {
    Matrix {
        elements,
        offset: 0,
        shape,
        strides: [pitch, 1],
    }
}

/// The weights of a phase's taps.
fn some_taps<T: Real>(weights: &[T], all_taps: usize, phase: &Phase) -> Vec<T> {
    let mut own = Vec::with_capacity(weights.len() / all_taps * phase.taps.len());
    for all in weights.chunks_exact(all_taps) {
        own.extend(phase.taps.iter().map(|&(tap, _)| all[tap]));
    }
    own
}

impl Convolution {
    /// Computes the results, in f32 or f64.
    pub fn results(&self, dtype: DType, sources: &[u8], weights: &[u8], out: &mut [u8]) {
        with_real!(dtype, T => self.results_of::<T>(cast_slice(sources), cast_slice(weights), cast_slice_mut(out)));
    }

    /// Computes the weights' gradient from that of the results. The patch is not transposed.
    pub fn weights(&self, dtype: DType, sources: &[u8], results: &[u8], out: &mut [u8]) {
        with_real!(dtype, T => self.weights_of::<T>(cast_slice(sources), cast_slice(results), cast_slice_mut(out)));
    }

    fn multiply<T: Real>(&self, a: Matrix<'_, T>, b: Matrix<'_, T>, sums: &mut [T], chain: Chain) {
        match self.half_partials {
            Some(overflow) => multiply_in_halves(a, b, sums, chain, overflow),
            None => multiply(a, b, sums, chain),
        }
    }

    /// The filters of each group, counted from the first of all.
    pub(super) fn groups(&self) -> impl ExactSizeIterator<Item = Range<usize>> {
        let (Range { start, end }, each) = (self.filters.clone(), self.group_filters);
        let own = move |group: usize| (group * each).max(start) - start..((group + 1) * each).min(end) - start;
        (start / each..end.div_ceil(each)).map(own)
    }

    /// The channels that are unrolled at a time. Their terms fill whole partial sums.
    fn channels_at_once(&self, phase: &Phase) -> usize {
        let channels = ROWS.div_ceil(phase.taps.len().max(1));
        self.channels
            .min(channels.next_multiple_of(Numerics::HALF_PARTIAL_TERMS))
    }

    pub(super) fn load<T: Real>(
        &self,
        padded: &mut Padded<'_, T>,
        sources: &[T],
        group: usize,
        entries: &Range<usize>,
    ) {
        let plane = self.patch.source_len();
        for channel in 0..self.channels {
            let planes = &sources[(group * self.channels + channel) * plane..];
            padded.load(channel, entries, planes, self.groups().len() * self.channels * plane);
        }
    }

    /// Whether each result has only the sources at its own place.
    fn is_pointwise(&self) -> bool {
        let is_plain = |slide: &Slide| (slide.taps, slide.stride, slide.padding) == (1, 1, 0);
        self.patch.windows.0.iter().all(is_plain) && self.patch.sources == self.patch.results
    }

    /// The planes of the sources are then the rows of a product as they lie.
    fn pointwise_results<T: Real>(&self, sources: &[T], weights: &[T], out: &mut [T]) {
        let (channels, plane) = (self.channels, self.patch.result_len());
        let chain = match self.part_channels {
            terms if terms < channels => Chain::Parts(terms),
            _ => Chain::New,
        };
        let mut sources = sources.chunks_exact(channels * plane);
        for out in out.chunks_exact_mut(self.filters.len() * plane) {
            for (filters, sources) in self.groups().zip(&mut sources) {
                self.multiply(
                    row_major(
                        &weights[filters.start * channels..],
                        [filters.len(), channels],
                        channels,
                    ),
                    row_major(sources, [channels, plane], plane),
                    &mut out[filters.start * plane..filters.end * plane],
                    chain,
                );
            }
        }
    }

    fn results_of<T: Real>(&self, sources: &[T], weights: &[T], out: &mut [T]) {
        let (all_taps, plane) = (self.patch.windows.taps(), self.patch.result_len());
        if self.group_filters < FEW_FILTERS && self.half_partials.is_none() {
            return self.results_of_few(sources, weights, out);
        }
        if self.is_pointwise() && plane >= LEAST_PLANE && !self.accumulates {
            return self.pointwise_results(sources, weights, out);
        }
        for phase in self.patch.phases() {
            let taps = phase.taps.len();
            let weights: Cow<'_, [T]> = match taps == all_taps {
                true => weights.into(),
                false => some_taps(weights, all_taps, &phase).into(),
            };
            let batches = phase.batches(self.entries, BLOCK);
            let mut padded = Padded::new(&phase, batches[0].entries.len(), self.channels, T::ZERO);
            let at_once = self.channels_at_once(&phase);
            let mut rows = Scratch::of::<T>(at_once * taps * BLOCK + MOVE);
            let most_sums = self.filters.len().min(self.group_filters) * BLOCK;
            let [mut sums, mut part] = [(); 2].map(|()| Scratch::of::<T>(most_sums));
            sums.elements().fill(T::ZERO);
            for batch in &batches {
                for (group, filters) in self.groups().enumerate() {
                    self.load(&mut padded, sources, group, &batch.entries);
                    for block in &batch.blocks {
                        let sums = &mut sums.elements()[..filters.len() * block.len];
                        let part = &mut part.elements()[..sums.len()];
                        let mut sum_over = |all: Range<usize>, sums: &mut [T]| {
                            for first in all.clone().step_by(at_once) {
                                let channels = first..all.end.min(first + at_once);
                                let terms = channels.len() * taps;
                                padded.unroll(channels, &phase.taps, block, rows.elements());
                                let own = &weights[(filters.start * self.channels + first) * taps..];
                                self.multiply(
                                    row_major(own, [filters.len(), terms], self.channels * taps),
                                    row_major(rows.elements(), [terms, block.len], block.len),
                                    sums,
                                    if first > all.start {
                                        Chain::Continued
                                    } else {
                                        Chain::New
                                    },
                                );
                            }
                        };
                        for first in (0..self.channels).step_by(self.part_channels).filter(|_| taps > 0) {
                            let channels = first..self.channels.min(first + self.part_channels);
                            if first == 0 {
                                sum_over(channels, sums);
                            } else {
                                sum_over(channels, part);
                                table::merge(Reduction::Sum, T::DTYPE, cast_slice_mut(sums), cast_slice(part));
                            }
                        }
                        for (filter, sums) in filters.clone().zip(sums.chunks_exact(block.len)) {
                            let (out, pitch) = (&mut out[filter * plane..], self.filters.len() * plane);
                            put(&phase, block, sums, out, pitch, self.accumulates);
                        }
                    }
                }
            }
        }
    }

    fn weights_of<T: Real>(&self, sources: &[T], results: &[T], out: &mut [T]) {
        if self.group_filters < FEW_FILTERS {
            return self.weights_of_few(sources, results, out);
        }
        let phase = &self.patch.phases()[0];
        let taps = phase.taps.len();
        let batches = phase.batches(self.entries, BLOCK);
        let mut padded = Padded::new(phase, batches[0].entries.len(), self.channels, T::ZERO);
        let (at_once, filter_len) = (self.channels_at_once(phase), self.channels * taps);
        let most_filters = self.filters.len().min(self.group_filters);
        let mut rows = Scratch::of::<T>(at_once * taps * BLOCK + MOVE);
        let mut factors = Scratch::of::<T>(BLOCK * most_filters);
        let mut sums = Scratch::of::<T>(filter_len * most_filters);
        for (group, filters) in self.groups().enumerate() {
            // A column for each filter, since the results are less to transpose than the unrolled rows.
            let sums = &mut sums.elements()[..filter_len * filters.len()];
            sums.fill(T::ZERO);
            for batch in &batches {
                self.load(&mut padded, sources, group, &batch.entries);
                for block in &batch.blocks {
                    let factors = self.factors(results, &filters, block, factors.elements());
                    for (nth, sums) in sums.chunks_mut(at_once * taps * filters.len()).enumerate() {
                        let channels = nth * at_once..self.channels.min((nth + 1) * at_once);
                        let shape = [channels.len() * taps, block.len];
                        padded.unroll(channels, &phase.taps, block, rows.elements());
                        let rows = row_major(rows.elements(), shape, block.len);
                        self.multiply(rows, factors, sums, Chain::Continued);
                    }
                }
            }
            let own = &mut out[filters.start * filter_len..filters.end * filter_len];
            if self.accumulates {
                let mut turned = Scratch::of::<T>(own.len());
                transpose(sums, filter_len, filters.len(), turned.elements());
                table::merge(Reduction::Sum, T::DTYPE, cast_slice_mut(own), &turned);
            } else {
                transpose(sums, filter_len, filters.len(), own);
            }
        }
    }

    /// A block of the results, with a column for each filter.
    fn factors<'r, T: Real>(
        &self,
        results: &[T],
        filters: &Range<usize>,
        block: &Block,
        room: &'r mut [T],
    ) -> Matrix<'r, T> {
        let (plane, columns) = (self.patch.result_len(), filters.len());
        let mut row = 0;
        for (entry, run) in &block.runs {
            let own = &results[(entry * self.filters.len() + filters.start) * plane + run.plain..];
            transpose(own, columns, plane, &mut room[row * columns..][..run.len * columns]);
            row += run.len;
        }
        row_major(room, [block.len, columns], columns)
    }
}
