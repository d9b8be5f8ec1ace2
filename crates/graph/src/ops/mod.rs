//! The ops that models call. Those on one tensor are methods of [`Value`].

mod create;
mod custom;
mod dense;
mod elementwise;
pub(crate) mod groups;
mod keys;
mod matmul;
mod points;
mod resample;
mod scan;
mod scatter;
mod shape;
mod sort;
mod windows;

pub use crate::fitting::recomputation_checkpoint;
pub use crate::loops::repeat;
pub use create::{arange, constant, dropout, full, ones, uniform, uniform_from, zeros};
pub use custom::{Custom, Definition, custom};
pub use dense::Dims;
pub use elementwise::where_;
pub use keys::{Keys, require};
pub use points::{Batch, Fps, fps, knn, radius};
pub use resample::{Curve, Interpolation, Mixing, adaptive_avg_pool, adaptive_max_pool, interpolate, resample};
pub use scatter::{
    Destination, Segments, gather, gather_coo, gather_csr, index_select, scatter, scatter_add, scatter_log_softmax,
    scatter_logsumexp, scatter_max, scatter_mean, scatter_min, scatter_mul, scatter_softmax, scatter_std, scatter_sum,
    segment_coo, segment_csr, softmax,
};
pub use shape::concat;
pub use windows::{
    Divisor, Sliding, avg_pool, conv, conv_transpose, conv_weight_gradient, max_pool, max_pool_gradient,
};
pub(crate) use {create::advancing_seed, create::positions, shape::inverse};

use crate::gradient::Backward;
use crate::{Op, Value};

/// The gradient of the input at `position`, which is a float.
pub(crate) fn gradient(node: &Backward<'_>, position: usize) -> Value {
    match node.op {
        Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast => elementwise::gradient(node, position),
        Op::Reshape | Op::Permute(_) | Op::Expand | Op::Slice(..) | Op::Unslice(..) | Op::Concat(_) => {
            shape::gradient(node, position)
        }
        Op::MatMul => matmul::gradient(node, position),
        Op::Convolve(convolution) => windows::convolution_gradient(node, convolution, position),
        Op::MaxPool(_) | Op::Unpool(_) => windows::pool_gradient(node),
        Op::Gather(_) | Op::Reduce(..) | Op::Softmax(_) | Op::LogSoftmax(_) => groups::gradient(node, position),
        &Op::Scan(reduction, axis) => scan::gradient(node, reduction, axis),
        &Op::Sort { axis, .. } => sort::gradient(node, axis),
        Op::Custom(op) => op.gradient(node, position),
        Op::Pinned(_) => crate::refuse("a step of a tile program has no gradient rule".into()),
        Op::Check(..) => node.upstream,
        Op::Loop(_) => unreachable!("a loop gives the gradients of all its inputs at once"),
        Op::Input(_)
        | Op::State(_)
        | Op::Constant(_)
        | Op::Placeholder
        | Op::Iota
        | Op::Uniform(_)
        | Op::Detach
        | Op::PtrToIndex
        | Op::Put
        | Op::Arg(..)
        | Op::Fps(..)
        | Op::Neighbors(_) => unreachable!("no gradient passes through {}", node.op),
    }
}
