//! The product of two matrices on one thread.
//!
//! Every element is a [`Chain`] of fused multiply-adds in the order of the shared axis. So its bits do not depend on how
//! the rows and columns are blocked, nor on the processor, and a gang of vertices gives what each would alone.

mod dense;
mod sparse;

use zellige_data::{DType, Numerics, Overflow, Reduction, Region, View, transpose, vectorized};

use crate::elementwise::cast;
use crate::{Real, Scratch, narrow, table};

/// A product of fewer rows than this is not worth packing for.
const FEW_ROWS: usize = 3;
/// Fewer rows than this would leave much of a vector empty, if they became the columns.
const LEAST_TURNED: usize = 12;

/// How the terms of each element are summed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Chain {
    /// In one chain, from zero.
    New,
    /// In one chain, from what the result holds.
    Continued,
    /// In a new chain for each this many terms. The chains are then added in order.
    Parts(usize),
}

/// A strided matrix.
#[derive(Clone, Copy, Debug)]
pub struct Matrix<'a, T> {
    /// The array that the addresses count in.
    pub elements: &'a [T],
    /// The address of the first element.
    pub offset: usize,
    /// The rows and the columns.
    pub shape: [usize; 2],
    /// The distance between rows, and between columns.
    pub strides: [usize; 2],
}

impl<T: Real> Matrix<'_, T> {
    /// The same elements with rows and columns swapped.
    pub fn transposed(mut self) -> Self {
        self.shape.reverse();
        self.strides.reverse();
        self
    }

    /// Some positions along one axis.
    pub fn narrowed(mut self, axis: usize, positions: std::ops::Range<usize>) -> Self {
        self.offset += positions.start * self.strides[axis];
        self.shape[axis] = positions.len();
        self
    }

    #[inline(always)]
    fn at(&self, row: usize, column: usize) -> T {
        self.elements[self.offset + row * self.strides[0] + column * self.strides[1]]
    }

    /// Copies it into rows of `pitch`, whose other columns become zero.
    fn pack(&self, pitch: usize, out: &mut [T]) {
        let [rows, columns] = self.shape;
        if pitch == columns {
            let region = Region {
                offset: self.offset,
                shape: [1, 1, rows, columns],
                strides: [0, 0, self.strides[0] as isize, self.strides[1] as isize],
            };
            let view = View {
                bytes: bytemuck::cast_slice(self.elements),
                element_size: size_of::<T>(),
                region,
                picks: None,
            };
            return view.copy_to(bytemuck::cast_slice_mut(&mut out[..rows * columns]));
        }
        out[..rows * pitch].fill(T::ZERO);
        for (row, out) in out.chunks_exact_mut(pitch).take(rows).enumerate() {
            if self.strides[1] == 1 {
                out[..columns].copy_from_slice(&self.elements[self.offset + row * self.strides[0]..][..columns]);
                continue;
            }
            for (column, out) in out[..columns].iter_mut().enumerate() {
                *out = self.at(row, column);
            }
        }
    }
}

/// Writes `a` times `b` to the row-major `out`. No size is 0.
pub fn multiply<T: Real>(a: Matrix<'_, T>, b: Matrix<'_, T>, out: &mut [T], chain: Chain) {
    match chain {
        Chain::Parts(terms) if terms >= a.shape[1] => multiply(a, b, out, Chain::New),
        Chain::Parts(terms) if terms > dense::SHARED_BLOCK => part_by_part(a, b, out, terms),
        Chain::New | Chain::Continued if a.shape[0] < FEW_ROWS && b.strides[1] == 1 => {
            row_by_row(a, b, out, chain == Chain::Continued)
        }
        Chain::New | Chain::Parts(_) if is_quicker_turned(&a, &b) => {
            let mut turned = Scratch::of::<T>(out.len());
            multiply(b.transposed(), a.transposed(), turned.elements(), chain);
            transpose(turned.elements(), b.shape[1], a.shape[0], out);
        }
        Chain::New | Chain::Continued | Chain::Parts(_) => {
            if !sparse::multiply(a, b, out, chain) {
                dense::multiply(a, b, out, chain);
            }
        }
    }
}

/// Whether `b` would have to be transposed, and `a` and the result together are far smaller.
fn is_quicker_turned<T>(a: &Matrix<'_, T>, b: &Matrix<'_, T>) -> bool {
    let ([rows, shared], columns) = (a.shape, b.shape[1]);
    b.strides[1] > 1 && rows >= LEAST_TURNED && 4 * rows * (shared + columns) < shared * columns
}

/// The same for f32 copies of f16 operands, with the sums rounded to f16 as the matrix unit's partial sums are.
pub fn multiply_in_halves<T: Real>(
    a: Matrix<'_, T>,
    b: Matrix<'_, T>,
    out: &mut [T],
    chain: Chain,
    overflow: Overflow,
) {
    let shared = a.shape[1];
    let mut half = Scratch::new(size_of_val(out) / 2);
    for first in (0..shared).step_by(Numerics::HALF_PARTIAL_TERMS) {
        let terms = first..shared.min(first + Numerics::HALF_PARTIAL_TERMS);
        let chain = if first > 0 { Chain::Continued } else { chain };
        multiply(a.narrowed(1, terms.clone()), b.narrowed(0, terms), out, chain);
        narrow::kernel(overflow, false)(&mut half, [bytemuck::cast_slice(out), &[], &[]]);
        cast(DType::F16, DType::F32)(bytemuck::cast_slice_mut(out), [&half, &[], &[]]);
    }
}

fn part_by_part<T: Real>(a: Matrix<'_, T>, b: Matrix<'_, T>, out: &mut [T], terms: usize) {
    let shared = a.shape[1];
    let mut part = Scratch::of::<T>(out.len());
    for first in (0..shared).step_by(terms) {
        let own = first..shared.min(first + terms);
        let (a, b) = (a.narrowed(1, own.clone()), b.narrowed(0, own));
        if first == 0 {
            multiply(a, b, out, Chain::New);
        } else {
            multiply(a, b, part.elements(), Chain::New);
            table::merge(Reduction::Sum, T::DTYPE, bytemuck::cast_slice_mut(out), &part);
        }
    }
}

vectorized! {
    fn row_by_row<T: Real>(a: Matrix<'_, T>, b: Matrix<'_, T>, out: &mut [T], accumulates: bool) {
        let [shared, columns] = b.shape;
        if !accumulates {
            out.fill(T::ZERO);
        }
        for (row, sums) in out.chunks_exact_mut(columns).enumerate() {
            for inner in 0..shared {
                let factor = a.at(row, inner);
                for (sum, &other) in sums
                    .iter_mut()
                    .zip(&b.elements[b.offset + inner * b.strides[0]..][..columns])
                {
                    *sum = factor.mul_add(other, *sum);
                }
            }
        }
        // A zero that underflowed has a sign that depends on the zeros that were skipped.
        for sum in out {
            *sum = *sum + T::ZERO;
        }
    }
}

#[cfg(test)]
mod tests {
    use zellige_data::random;

    use super::*;

    #[test]
    fn every_path_gives_the_bits_of_its_chains() {
        for seed in 0..300 {
            let draw = |stream: u64, limit: u64| (random::key(seed, stream) % limit) as usize;
            let [m, k, n] = [0, 1, 2].map(|axis| [1, 2, 7, 16, 33, 70, 300][draw(axis, 7)]);
            let values = |stream: u64, len: usize| -> Vec<f32> {
                let share = [1.0, 1.0, 0.02][draw(stream, 3)];
                let value = |at: u32| random::uniform(random::key(seed, stream), at);
                (0..len as u32)
                    .map(|at| {
                        if value(2 * at) < share {
                            value(2 * at + 1) - 0.5
                        } else {
                            0.0
                        }
                    })
                    .collect()
            };
            let [left, right, start] = [values(3, m * k), values(4, k * n), values(5, m * n)];
            let matrix = |elements, [rows, columns]: [usize; 2], stream| Matrix {
                elements,
                offset: 0,
                shape: [rows, columns],
                strides: [[columns, 1], [1, rows]][draw(stream, 2)],
            };
            let (a, b) = (matrix(&left[..], [m, k], 6), matrix(&right[..], [k, n], 7));
            let chain = [
                Chain::New,
                Chain::Continued,
                Chain::Parts(5),
                Chain::Parts(70),
                Chain::Parts(260),
            ][draw(8, 5)];
            let mut product = start.clone();
            multiply(a, b, &mut product, chain);
            for (at, got) in product.into_iter().enumerate() {
                let first = if chain == Chain::Continued { start[at] } else { 0.0 };
                let terms = if let Chain::Parts(terms) = chain { terms } else { k };
                let part = |from: usize| {
                    (from..k.min(from + terms)).fold(first, |sum, inner| {
                        a.at(at / n, inner).mul_add(b.at(inner, at % n), sum)
                    })
                };
                let sum = (0..k).step_by(terms).map(part).fold(0.0, |sum, part| sum + part);
                assert_eq!(got.to_bits(), sum.to_bits(), "{m} by {k} by {n}, seed {seed}");
            }
        }
    }
}
