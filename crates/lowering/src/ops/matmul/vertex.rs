//! The vertex of a product. The host has no f16 arithmetic, so it works on f32 copies that the chip would not need.

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use zellige_data::{DType, Operation, Overflow, Reduction, Region, View};
use zellige_kernels::elementwise::cast;
use zellige_kernels::matmul::{Chain, Matrix, multiply, multiply_in_halves};
use zellige_kernels::{Real, Scratch, narrow, table, with_real};
use zellige_machine::{Fold, Grouping};

#[derive(Clone, Copy)]
pub struct Product {
    /// The type of the operands, and of the sums that the vertex leaves.
    pub dtype: DType,
    pub written: DType,
    /// For each operand, its last two axes are swapped.
    pub transposed: [bool; 2],
    pub has_half_partials: bool,
    pub overflow: Overflow,
    /// The terms of one lane, if a gang may have several lanes and must add up their parts.
    pub lane_terms: Option<usize>,
}

pub fn widened(half: &[u8]) -> Scratch {
    let mut wide = Scratch::new(2 * half.len());
    cast(DType::F16, DType::F32)(&mut wide, [half, &[], &[]]);
    wide
}

fn chain(accumulates: bool) -> Chain {
    if accumulates { Chain::Continued } else { Chain::New }
}

impl Product {
    pub fn fold(self) -> Fold {
        let merge = move |totals: &mut [u8], others: &[u8]| {
            if self.written != DType::F16 {
                return table::merge(Reduction::Sum, self.written, totals, others);
            }
            let mut wide = widened(totals);
            table::merge(Reduction::Sum, DType::F32, &mut wide, &widened(others));
            self.narrow(&wide, totals);
        };
        Fold {
            merge: Arc::new(merge),
            price: Operation::Accumulate,
            grouping: match self.lane_terms {
                None => Grouping::Fixed,
                Some(_) => Grouping::Stepwise,
            },
        }
    }

    fn narrow(self, wide: &[u8], out: &mut [u8]) {
        narrow::kernel(self.overflow, false)(out, [wide, &[], &[]]);
    }

    pub fn run(self, factors: [View<'_>; 2], out: &mut [u8], accumulates: bool) {
        if self.dtype != DType::F16 {
            return with_real!(self.dtype, T => self.each_entry::<T>(factors, cast_slice_mut(out), accumulates));
        }
        let copies = factors.map(|view| {
            let mut packed = Scratch::new(view.region.len() * view.element_size);
            view.copy_to(&mut packed);
            widened(&packed)
        });
        let wide = |nth: usize| View {
            bytes: &copies[nth],
            element_size: size_of::<f32>(),
            region: Region::dense(factors[nth].shape()),
            picks: None,
        };
        if self.written != DType::F16 {
            return self.each_entry::<f32>([wide(0), wide(1)], cast_slice_mut(out), accumulates);
        }
        let mut sums = if accumulates {
            widened(out)
        } else {
            Scratch::new(2 * out.len())
        };
        self.each_entry::<f32>([wide(0), wide(1)], sums.elements(), accumulates);
        self.narrow(&sums, out);
    }

    fn each_entry<T: Real>(self, factors: [View<'_>; 2], out: &mut [T], accumulates: bool) {
        let matrix = |nth: usize, entry: usize| {
            let Region { offset, shape, strides } = factors[nth].region;
            // One matrix may serve the whole batch.
            let offset = offset + entry.min(shape[1] - 1) * strides[1] as usize;
            let matrix = Matrix {
                elements: cast_slice(factors[nth].bytes),
                offset,
                shape: [shape[2], shape[3]],
                strides: [strides[2] as usize, strides[3] as usize],
            };
            if self.transposed[nth] {
                matrix.transposed()
            } else {
                matrix
            }
        };
        let each = matrix(0, 0).shape[0] * matrix(1, 0).shape[1];
        for (entry, sums) in out.chunks_exact_mut(each).enumerate() {
            let (a, b) = (matrix(0, entry), matrix(1, entry));
            if self.has_half_partials {
                multiply_in_halves(a, b, sums, chain(accumulates), self.overflow);
            } else {
                multiply(a, b, sums, self.lane_terms.map_or(chain(accumulates), Chain::Parts));
            }
        }
    }
}
