//! Running sums, products, minima and maxima.

use bytemuck::{cast_slice, cast_slice_mut};
use zellige_data::{DType, Reduction};

use crate::summary::with_plain;
use crate::{Number, with_number};

/// A scan down the rows of a matrix.
#[derive(Clone, Copy, Debug)]
pub struct Scan {
    /// The function.
    pub reduction: Reduction,
    /// The type of every operand, of at least 32 bits.
    pub dtype: DType,
    /// A row's result includes the row.
    pub is_inclusive: bool,
}

impl Scan {
    /// Goes on from `totals`, which is one row, and leaves the totals of all rows there.
    pub fn run(self, rows: &[u8], totals: &mut [u8], out: &mut [u8]) {
        with_number!(self.dtype, T => with_plain!(self.reduction, T, |combine, _identity| {
            let totals: &mut [T] = cast_slice_mut(totals);
            let rows = cast_slice::<u8, T>(rows).chunks_exact(totals.len());
            for (row, out) in rows.zip(cast_slice_mut::<u8, T>(out).chunks_exact_mut(totals.len())) {
                for ((total, &member), out) in totals.iter_mut().zip(row).zip(out) {
                    let before = std::mem::replace(total, combine(*total, member));
                    *out = if self.is_inclusive { *total } else { before };
                }
            }
        }));
    }

    /// Fills `totals` with those of no rows.
    pub fn clear(self, totals: &mut [u8]) {
        with_number!(self.dtype, T => with_plain!(self.reduction, T, |_combine, identity| cast_slice_mut::<u8, T>(totals).fill(identity)));
    }
}
