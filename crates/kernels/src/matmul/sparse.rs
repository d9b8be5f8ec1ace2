//! A product in which one operand is nearly all zeros, as bag-of-words features are. Only the host gains from this:
//! the chip's matrix unit multiplies zeros like anything else.

use zellige_data::{CACHE_LINE, prefetch, vectorized};

use super::{Chain, Matrix};
use crate::fold::block;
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
pub fn multiply<T: Real>(a: Matrix<'_, T>, b: Matrix<'_, T>, out: &mut [T], chain: Chain) -> bool {
    let [m, n] = [a.shape[0], b.shape[1]];
    is_sparse(a) && sparse_times(a, b, out, [n, 1], chain)
        || m >= GRAIN / 2 && is_sparse(b) && sparse_times(b.transposed(), a.transposed(), out, [1, n], chain)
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
    chain: Chain,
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
    if chain == Chain::Continued {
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
    let terms = if let Chain::Parts(terms) = chain {
        Some(terms)
    } else {
        None
    };
    let mut parts = Scratch::of::<T>(terms.map_or(0, |_| if is_turned { sums.len() } else { pitch }));
    parts.fill(0);
    let summing = Summing {
        factors,
        pitch,
        sums,
        terms,
        parts: parts.elements(),
        touched: Vec::new(),
    };
    if is_turned {
        add_columns(lines, summing)
    } else {
        add_rows(lines, summing)
    }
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

/// The sums of a product, with rows of `pitch`.
struct Summing<'a, T> {
    factors: &'a [T],
    pitch: usize,
    sums: &'a mut [T],
    /// The terms in a chain, if there are several. `parts` then has the current chains, and is zero elsewhere.
    terms: Option<usize>,
    parts: &'a mut [T],
    /// The rows of the sums whose chains have terms.
    touched: Vec<usize>,
}

impl<T: Real> Summing<'_, T> {
    /// Adds a multiple of a row of the factors to the chain of a row, which is this row of the parts.
    #[inline(always)]
    fn add(&mut self, row: usize, part: usize, value: T, inner: usize) {
        let chain = match self.terms {
            Some(_) => {
                self.touched.push(row);
                &mut self.parts[part * self.pitch..]
            }
            None => &mut self.sums[row * self.pitch..],
        };
        let factors = self.factors[inner * self.pitch..][..self.pitch].as_chunks::<GRAIN>().0;
        for (sums, factors) in chain.as_chunks_mut::<GRAIN>().0.iter_mut().zip(factors) {
            *sums = std::array::from_fn(
                #[inline(always)]
                |column| value.mul_add(factors[column], sums[column]),
            );
        }
    }

    /// Ends the current chains. `part_of` gives a row's place among the parts.
    #[inline(always)]
    fn end_chains(&mut self, part_of: impl Fn(usize) -> usize) {
        self.touched.dedup();
        for row in self.touched.drain(..) {
            let parts = self.parts[part_of(row) * self.pitch..][..self.pitch]
                .as_chunks_mut::<GRAIN>()
                .0;
            for (sums, part) in self.sums[row * self.pitch..]
                .as_chunks_mut::<GRAIN>()
                .0
                .iter_mut()
                .zip(parts)
            {
                let part = std::mem::replace(part, [T::ZERO; GRAIN]);
                *sums = std::array::from_fn(
                    #[inline(always)]
                    |column| sums[column] + part[column],
                );
            }
        }
    }

    #[inline(always)]
    fn clear_signs_of_zeros(self) {
        for sum in self.sums {
            *sum = *sum + T::ZERO;
        }
    }
}

/// Visits the position and the value of each element of a line that is not zero.
#[inline(always)]
fn for_each_entry<T: Real>(lines: &Matrix<'_, T>, nth: usize, mut visit: impl FnMut(usize, T)) {
    let len = lines.shape[1];
    let line = &lines.elements[lines.offset + nth * lines.strides[0]..][..len];
    for next in (0..len).step_by(LANES) {
        // The last stretch overlaps the one before.
        let first = next.min(len - LANES);
        let values: &[T; LANES] = block(line, first);
        for offset in (0..size_of_val(values)).step_by(CACHE_LINE) {
            prefetch(
                values
                    .as_ptr()
                    .wrapping_add(2 * lines.strides[0])
                    .cast::<u8>()
                    .wrapping_add(offset),
            );
        }
        for lane in lanes_where::<LANES>(
            #[inline(always)]
            |lane| values[lane] != T::ZERO,
        ) {
            if first + lane >= next {
                visit(first + lane, values[lane]);
            }
        }
    }
}

vectorized! {
    wide:
    /// Each line is a row of the sparse operand.
    fn add_rows<T: Real>(lines: Matrix<'_, T>, mut summing: Summing<'_, T>) {
        let terms = summing.terms.unwrap_or(lines.shape[1]) as u32;
        for row in 0..lines.shape[0] {
            let mut chain_end = 0;
            for_each_entry(
                &lines,
                row,
                #[inline(always)]
                |inner, value| {
                    if inner >= chain_end {
                        summing.end_chains(|_| 0);
                        chain_end = ((inner as u32 / terms + 1) * terms) as usize;
                    }
                    summing.add(row, 0, value, inner);
                },
            );
        }
        summing.end_chains(|_| 0);
        summing.clear_signs_of_zeros();
    }

    /// Each line is a column of the sparse operand.
    fn add_columns<T: Real>(lines: Matrix<'_, T>, mut summing: Summing<'_, T>) {
        for inner in 0..lines.shape[0] {
            if summing.terms.is_some_and(|terms| inner.is_multiple_of(terms)) {
                summing.end_chains(|row| row);
            }
            for_each_entry(
                &lines,
                inner,
                #[inline(always)]
                |row, value| summing.add(row, row, value, inner),
            );
        }
        summing.end_chains(|row| row);
        summing.clear_signs_of_zeros();
    }
}
