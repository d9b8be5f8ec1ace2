//! Gathers from part of a table, merges tables, and counts the keys that name their rows. A key outside the part is skipped.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use zellige_data::{DType, Reduction, vectorized};

use crate::found::Found;
use crate::number::Number;
use crate::summary::with_plain;
use crate::with_number;

/// The rows that some keys stand for.
#[derive(Clone, Copy)]
struct Part {
    first: i32,
    rows: usize,
}

impl Part {
    fn of(rows: &Range<usize>) -> Self {
        Self {
            first: rows.start as i32,
            rows: rows.len(),
        }
    }

    /// Past the last row, if the key is outside.
    #[inline(always)]
    fn row(self, key: i32) -> usize {
        key.wrapping_sub(self.first) as u32 as usize
    }
}

vectorized! {
    fn combine_all<T: Number, F: Fn(T, T) -> T>(totals: &mut [T], others: &[T], combine: F) {
        for (total, &other) in totals.iter_mut().zip(others) {
            *total = combine(*total, other);
        }
    }

    /// Each bit that either has.
    pub fn merge_bits(totals: &mut [u8], others: &[u8]) {
        for (total, other) in totals.iter_mut().zip(others) {
            *total |= other;
        }
    }
}

vectorized! {
    wide:

    /// A key's worker is the key modulo `workers`, as near as a multiplication in 16 bits gives that.
    fn count_buckets(keys: &[i32], part: Part, size: usize, workers: u32, counts: &mut [u32]) {
        const BLOCK: usize = 64;
        // Exact for every row below 2³¹, after Granlund and Montgomery.
        let shift = 31 + size.next_power_of_two().ilog2();
        let reciprocal = (1u64 << shift).div_ceil(size as u64) as u32;
        let turn = (1u32 << 16).div_ceil(workers);
        let outside = counts.len() as u32;
        let bucket = |key: i32| {
            let row = part.row(key) as u32;
            let piece = ((u64::from(row) * u64::from(reciprocal)) >> shift) as u32;
            let worker = (((key as u32).wrapping_mul(turn) & 0xffff) * workers) >> 16;
            if row < part.rows as u32 { piece.wrapping_mul(workers).wrapping_add(worker) } else { outside }
        };
        let mut buckets = [0; BLOCK];
        for block in keys.chunks(BLOCK) {
            buckets.iter_mut().zip(block).for_each(|(own, &key)| *own = bucket(key));
            for &own in &buckets[..block.len()] {
                if let Some(count) = counts.get_mut(own as usize) {
                    *count += 1;
                }
            }
        }
    }
}

/// Combines each element of `others` into that of `totals`.
pub fn merge(reduction: Reduction, dtype: DType, totals: &mut [u8], others: &[u8]) {
    with_number!(dtype, T => with_plain!(reduction, T, |combine, _identity| combine_all::<T, _>(cast_slice_mut(totals), cast_slice(others), combine)));
}

/// Copies a row of the table of `part` for each key in it, and leaves the other rows.
pub fn gather(keys: &[i32], part: &Range<usize>, table: &[u8], rows: &mut [u8]) {
    let bytes = table.len() / part.len();
    let mut found = Found::default();
    found.search(keys, 0..keys.len(), part);
    for (&key, &position) in found.keys().iter().zip(found.positions()) {
        let row = key as usize - part.start;
        rows[position as usize * bytes..][..bytes].copy_from_slice(&table[row * bytes..][..bytes]);
    }
}

/// Copies each key's row into the table of `part`, if the key is in it.
pub fn put(keys: &[i32], part: &Range<usize>, rows: &[u8], table: &mut [u8]) {
    let bytes = table.len() / part.len();
    let mut found = Found::default();
    found.search(keys, 0..keys.len(), part);
    for (&key, &position) in found.keys().iter().zip(found.positions()) {
        let row = key as usize - part.start;
        table[row * bytes..][..bytes].copy_from_slice(&rows[position as usize * bytes..][..bytes]);
    }
}

/// Counts the keys in each stretch of `size` rows of a part, for each of the workers that take its rows in turn.
pub fn count_hits(keys: &[i32], part: &Range<usize>, size: usize, workers: usize, counts: &mut [u32]) {
    counts.fill(0);
    count_buckets(keys, Part::of(part), size, workers as u32, counts);
}
