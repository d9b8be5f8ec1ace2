//! A product in which one operand is nearly all zeros, as bag-of-words features are. Only the host gains from this:
//! the chip's matrix unit multiplies zeros like anything else.

use zellige_data::vectorized;

use super::Matrix;
use crate::index::all_finite;
use crate::lanes::lanes_where;
use crate::{Real, Scratch};

/// At most one element in this many may be other than zero.
const SPARSITY: usize = 16;
/// The lines that are looked at to decide, and the most elements of each.
const PROBED_LINES: usize = 4;
const PROBED_ELEMENTS: usize = 128;
const LANES: usize = 64;
/// Rows of the dense operand and of the sums are padded to this.
const GRAIN: usize = 16;

/// Computes the product and returns true, if that is quicker than a dense product.
pub fn multiply<T: Real>(a: Matrix<'_, T>, b: Matrix<'_, T>, out: &mut [T], accumulates: bool) -> bool {
    let [m, n] = [a.shape[0], b.shape[1]];
    is_sparse(a) && sparse_times(a, b, out, [n, 1], accumulates)
        || m >= GRAIN / 2 && is_sparse(b) && sparse_times(b.transposed(), a.transposed(), out, [1, n], accumulates)
}

/// The matrix with its neighbouring elements along the rows, if it has any, and whether that turned it.
fn in_lines<T: Real>(matrix: Matrix<'_, T>) -> Option<(Matrix<'_, T>, bool)> {
    let is_line = |axis: usize| matrix.strides[axis] == 1 && matrix.shape[axis] >= LANES;
    (is_line(1) || is_line(0)).then(|| {
        if is_line(1) {
            (matrix, false)
        } else {
            (matrix.transposed(), true)
        }
    })
}

fn is_sparse<T: Real>(matrix: Matrix<'_, T>) -> bool {
    let Some((lines, _)) = in_lines(matrix) else {
        return false;
    };
    let len = lines.shape[1].min(PROBED_ELEMENTS);
    let mut found = 0;
    (0..PROBED_LINES).all(|nth| {
        let line = &lines.elements[lines.offset + nth * lines.shape[0] / PROBED_LINES * lines.strides[0]..][..len];
        found += line.iter().filter(|&&element| element != T::ZERO).count();
        found * SPARSITY <= PROBED_LINES * len
    })
}

/// `strides` are those of the result in `out`.
fn sparse_times<T: Real>(
    sparse: Matrix<'_, T>,
    dense: Matrix<'_, T>,
    out: &mut [T],
    strides: [usize; 2],
    accumulates: bool,
) -> bool {
    let Some((lines, is_turned)) = in_lines(sparse) else {
        return false;
    };
    let shape = [sparse.shape[0], dense.shape[1]];
    let pitch = shape[1].next_multiple_of(GRAIN);
    let mut factors = Scratch::of::<T>(dense.shape[0] * pitch);
    let factors: &mut [T] = factors.elements();
    dense.pack(pitch, factors);
    // Zero times an infinity is NaN, so zeros can only be skipped beside finite values.
    if !all_finite(factors) {
        return false;
    }
    let mut sums = Scratch::of::<T>(shape[0] * pitch);
    let sums: &mut [T] = sums.elements();
    if accumulates {
        Matrix {
            elements: out,
            offset: 0,
            shape,
            strides,
        }
        .pack(pitch, sums);
    } else {
        sums.fill(T::ZERO);
    }
    add_rows(lines, is_turned, factors, pitch, sums);
    let sums = Matrix {
        elements: sums,
        offset: 0,
        shape,
        strides: [pitch, 1],
    };
    let sums = if strides[1] == 1 && strides[0] == shape[1] {
        sums
    } else {
        sums.transposed()
    };
    sums.pack(sums.shape[1], out);
    true
}

vectorized! {
    /// For each element that is not zero, adds a multiple of a row of `factors` to a row of `sums`.
    fn add_rows<T: Real>(lines: Matrix<'_, T>, is_turned: bool, factors: &[T], pitch: usize, sums: &mut [T]) {
        let len = lines.shape[1];
        for nth in 0..lines.shape[0] {
            let line = &lines.elements[lines.offset + nth * lines.strides[0]..][..len];
            for next in (0..len).step_by(LANES) {
                // The last stretch overlaps the one before.
                let first = next.min(len - LANES);
                let values: &[T; LANES] = crate::fold::block(line, first);
                for lane in lanes_where::<LANES>(#[inline(always)] |lane| values[lane] != T::ZERO) {
                    let along = first + lane;
                    if along < next {
                        continue;
                    }
                    let (row, inner) = if is_turned { (along, nth) } else { (nth, along) };
                    let factors = factors[inner * pitch..][..pitch].as_chunks::<GRAIN>().0;
                    for (sums, factors) in sums[row * pitch..][..pitch].as_chunks_mut::<GRAIN>().0.iter_mut().zip(factors) {
                        for column in 0..GRAIN {
                            sums[column] = values[lane].mul_add(factors[column], sums[column]);
                        }
                    }
                }
            }
        }
        for sum in sums {
            *sum = *sum + T::ZERO;
        }
    }
}
