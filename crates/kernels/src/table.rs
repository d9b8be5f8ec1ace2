//! Scatter and gather on part of a table. A key outside the part is skipped.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use zellige_data::{DType, Reduction, vectorized};

use crate::lanes::lanes_where;
use crate::number::Number;
use crate::summary::with_plain;
use crate::{with_number, with_word};

const LANES: usize = 64;

/// Visits the position and the local row of each key within `part`, and returns how many there are.
#[inline(always)]
fn for_each_hit(keys: &[i32], part: &Range<usize>, mut visit: impl FnMut(usize, usize)) -> usize {
    let local = |key: i32| key.wrapping_sub(part.start as i32) as u32;
    let (mut count, (whole, rest)) = (0, keys.as_chunks::<LANES>());
    let mut last = [-1; LANES];
    last[..rest.len()].copy_from_slice(rest);
    for (chunk, keys) in whole.iter().chain([&last]).enumerate() {
        for lane in lanes_where::<LANES>(
            #[inline(always)]
            |lane| local(keys[lane]) < part.len() as u32,
        ) {
            visit(chunk * LANES + lane, local(keys[lane]) as usize);
            count += 1;
        }
    }
    count
}

vectorized! {
    fn combine_rows<T: Number, F: Fn(T, T) -> T>(keys: &[i32], part: Range<usize>, rows: &[T], table: &mut [T], combine: F) -> usize {
        let width = table.len() / part.len();
        for_each_hit(keys, &part, #[inline(always)] |position, row| {
            for (total, &member) in table[row * width..][..width].iter_mut().zip(&rows[position * width..][..width]) {
                *total = combine(*total, member);
            }
        })
    }

    fn copy_rows<T: Pod>(keys: &[i32], part: Range<usize>, table: &[T], rows: &mut [T]) -> usize {
        let width = table.len() / part.len();
        for_each_hit(keys, &part, #[inline(always)] |position, row| match width {
            1 => rows[position] = table[row],
            _ => rows[position * width..][..width].copy_from_slice(&table[row * width..][..width]),
        })
    }
}

/// Combines each row whose key is in `part` into the table of that part. Returns how many were.
pub fn scatter(
    reduction: Reduction,
    dtype: DType,
    keys: &[i32],
    part: Range<usize>,
    rows: &[u8],
    table: &mut [u8],
) -> usize {
    with_number!(dtype, T => with_plain!(reduction, T, |combine, _identity| combine_rows(keys, part, cast_slice(rows), cast_slice_mut(table), combine)))
}

/// Copies a row of the table of `part` for each key in it, and leaves the other rows. Returns how many were copied.
pub fn gather(dtype: DType, keys: &[i32], part: Range<usize>, table: &[u8], rows: &mut [u8]) -> usize {
    with_word!(dtype, T => copy_rows::<T>(keys, part, cast_slice(table), cast_slice_mut(rows)))
}
