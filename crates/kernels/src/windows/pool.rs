//! The maximum of each window, and the way back. Operands are row-major planes of a patch.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use zellige_data::{DType, WINDOW_AXES, vectorized};

use super::{MOVE, Padded, Patch, put};
use crate::{Number, Scratch, with_number};

/// The results in a block.
const BLOCK: usize = 512;
/// The place of the padding, and of the maximum of a window that has only padding.
const NOWHERE: i32 = -1;

/// The row-major number of each place of a box within its whole plane.
fn numbers(patch: &Patch, [planes, lines, columns]: &[Range<usize>; WINDOW_AXES]) -> Vec<i32> {
    let [_, height, width] = patch.windows.0.map(|slide| slide.places);
    let rows = (planes.clone()).flat_map(|plane| lines.clone().map(move |line| plane * height + line));
    rows.flat_map(|row| columns.clone().map(move |column| (row * width + column) as i32))
        .collect()
}

/// Writes each window's maximum, and if asked its place: the first among ties, and the last among NaNs.
pub fn maxima(dtype: DType, patch: &Patch, sources: &[u8], out: &mut [u8], places: Option<&mut [i32]>) {
    with_number!(dtype, T => maxima_of::<T>(patch, cast_slice(sources), cast_slice_mut(out), places));
}

fn maxima_of<T: Number>(patch: &Patch, sources: &[T], out: &mut [T], mut places: Option<&mut [i32]>) {
    let (phase, plane) = (&patch.phases()[0], patch.result_len());
    let batches = phase.batches(out.len() / plane, BLOCK);
    let mut padded = Padded::new(phase, batches[0].entries.len(), 1, T::LOWEST);
    let mut padded_places = Padded::new(phase, batches[0].entries.len(), 1, NOWHERE);
    padded_places.load(0, &batches[0].entries, &numbers(patch, &patch.sources), 0);
    let [mut seen, mut best] = [(); 2].map(|()| Scratch::of::<T>(BLOCK + MOVE));
    let [mut seen_places, mut best_places] = [[NOWHERE; BLOCK + MOVE]; 2];
    for batch in &batches {
        padded.load(0, &batch.entries, sources, patch.source_len());
        for block in &batch.blocks {
            let (best, best_places) = (&mut best.elements()[..block.len], &mut best_places[..block.len]);
            best.fill(T::LOWEST);
            best_places.fill(NOWHERE);
            for tap in phase.taps.chunks(1) {
                padded.unroll(0..1, tap, block, seen.elements());
                padded_places.unroll(0..1, tap, block, &mut seen_places);
                keep_greater(seen.elements(), &seen_places, best, best_places);
            }
            put(phase, block, best, out, plane, false);
            if let Some(places) = &mut places {
                put(phase, block, best_places, places, plane, false);
            }
        }
    }
}

/// Gives each place the sum of the values of its windows that name it. The patch is transposed.
pub fn unpool(dtype: DType, patch: &Patch, values: &[u8], places: &[i32], out: &mut [u8]) {
    with_number!(dtype, T => unpool_of::<T>(patch, cast_slice(values), places, cast_slice_mut(out)));
}

fn unpool_of<T: Number>(patch: &Patch, values: &[T], places: &[i32], out: &mut [T]) {
    let own = numbers(patch, &patch.results);
    // For each place from the box's first to its last, its position in the box, or one past the box.
    let mut positions = vec![own.len(); (own[own.len() - 1] - own[0]) as usize + 1];
    (own.iter().enumerate()).for_each(|(position, place)| positions[(place - own[0]) as usize] = position);
    let windows = patch.source_len();
    for (nth, out) in out.chunks_exact_mut(own.len()).enumerate() {
        out.fill(T::ZERO);
        for (&value, place) in values[nth * windows..][..windows].iter().zip(&places[nth * windows..]) {
            let position = positions.get(place.wrapping_sub(own[0]) as usize);
            if let Some(sum) = position.and_then(|&position| out.get_mut(position)) {
                *sum = sum.plus(value);
            }
        }
    }
}

vectorized! {
    fn keep_greater<T: Number>(values: &[T], places: &[i32], best: &mut [T], best_places: &mut [i32]) {
        for ((&value, &place), (best, best_place)) in values.iter().zip(places).zip(best.iter_mut().zip(best_places)) {
            let wins = (value > *best) | value.unordered() | (*best_place == NOWHERE);
            *best = if wins { value } else { *best };
            *best_place = if wins { place } else { *best_place };
        }
    }
}
