//! Sorting along an axis.

use zellige_data::{DType, Reduction};

use crate::gradient::Backward;
use crate::ops::groups::Groups;
use crate::tracer::{call, emit_result, ensure};
use crate::{Op, Type, Value};

impl Value {
    /// The elements in order along `dim`, and the i64 position that each came from.
    ///
    /// Equal elements keep their order, NaN is the greatest, and -0 equals 0.
    #[track_caller]
    pub fn sort(self, dim: isize, descending: bool) -> (Self, Self) {
        call("sort", || {
            let lines = self.as_vector();
            let op = Op::Sort {
                axis: lines.axis(dim),
                descending,
            };
            let values = emit_result(op.clone(), 0, &[lines], lines.ty());
            (
                values.reshape(&self.shape()),
                positions(op, lines).reshape(&self.shape()),
            )
        })
    }

    /// The positions that [`sort`](Self::sort) gives.
    #[track_caller]
    pub fn argsort(self, dim: isize, descending: bool) -> Self {
        call("argsort", || self.sort(dim, descending).1)
    }

    /// The `k` largest or smallest elements along `dim`, in order, and their positions.
    #[track_caller]
    pub fn topk(self, k: usize, dim: isize, largest: bool) -> (Self, Self) {
        call("topk", || {
            let len = self.as_vector().size(dim);
            ensure!(
                k <= len,
                "k is {k}, but dim {dim} of {} has only {len} elements",
                self.ty()
            );
            let first = |sorted: Self| sorted.as_vector_if_scalar(|sorted| sorted.slice(dim, 0..k));
            let (values, positions) = self.sort(dim, largest);
            (first(values), first(positions))
        })
    }
}

fn positions(op: Op, lines: Value) -> Value {
    emit_result(op, 1, &[lines], Type::new(DType::I64, &lines.shape()))
}

pub(super) fn gradient(node: &Backward<'_>, axis: usize) -> Value {
    let sources = positions(node.op.clone(), node.inputs[0]);
    Groups::of_positions(axis, sources).reduce(Reduction::Sum, node.upstream)
}
