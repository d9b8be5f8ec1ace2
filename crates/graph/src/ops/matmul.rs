//! Matrix products.

use crate::gradient::Backward;
use crate::ops::shape::common_shape;
use crate::tracer::{call, emit, ensure};
use crate::{Op, Operand, Type, Value};

impl Value {
    /// The matrix product, with NumPy's rules for vectors and batches.
    #[track_caller]
    pub fn matmul(self, other: impl Operand) -> Self {
        call("matmul", || {
            let (a, b) = (self, other.beside(self.dtype()));
            let matches = a.rank() > 0 && b.rank() > 0 && a.size(-1) == b.size(if b.rank() == 1 { 0 } else { -2 });
            ensure!(
                matches && a.dtype() == b.dtype(),
                "{} and {} cannot be multiplied",
                a.ty(),
                b.ty()
            );
            match (a.rank(), b.rank()) {
                (_, 1) => a.matmul(b.unsqueeze(1)).squeeze(-1),
                (1, _) => a.unsqueeze(0).matmul(b).squeeze(-2),
                _ if !a.dtype().is_float() => (a.unsqueeze(-1) * b.unsqueeze(-3)).sum(-2),
                _ => batched(a, b),
            }
        })
    }
}

fn batched(a: Value, b: Value) -> Value {
    let (m, k, n) = (a.size(-2), a.size(-1), b.size(-1));
    let batch = common_shape(&[a, b].map(|side| side.shape()[..side.rank() - 2].to_vec()));
    let count: usize = batch.iter().product();
    let stack = |side: Value, rows, columns| {
        side.expand(&[&batch[..], &[rows, columns]].concat())
            .reshape(&[count, rows, columns])
    };
    // One matrix on the right serves the whole batch, as one tall product.
    let [a, b] = if b.rank() == 2 {
        [a.reshape(&[1, count * m, k]), b.reshape(&[1, k, n])]
    } else {
        [stack(a, m, k), stack(b, k, n)]
    };
    emit(Op::MatMul, &[a, b], Type::new(a.dtype(), &[a.size(0), a.size(1), n])).reshape(&[&batch[..], &[m, n]].concat())
}

pub(super) fn gradient(node: &Backward<'_>, position: usize) -> Value {
    let other = node.inputs[1 - position].transpose(1, 2);
    if position == 0 {
        node.upstream.matmul(other)
    } else {
        other.matmul(node.upstream)
    }
}
