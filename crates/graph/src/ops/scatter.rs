//! Scatter, segment and gather ops, as torch_scatter, torch and PyG name them.

use zellige_data::{DType, Reduction};

use crate::ops::groups::Groups;
use crate::ops::keys::{Keys, lined_up, reduce_into};
use crate::ops::shape::with_size;
use crate::tracer::{call, emit, ensure};
use crate::{Grouping, Op, Type, Value};

/// Where a reduction goes: `None` for `max(index) + 1` segments, a `dim_size`, an `out` value that takes part and
/// is changed in place, or `(out, dim_size)`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Destination {
    /// The tensor to reduce into.
    pub out: Option<Value>,
    /// The number of segments.
    pub dim_size: Option<usize>,
}

impl From<Option<usize>> for Destination {
    fn from(dim_size: Option<usize>) -> Self {
        Self { out: None, dim_size }
    }
}

impl From<usize> for Destination {
    fn from(dim_size: usize) -> Self {
        Some(dim_size).into()
    }
}

impl From<Value> for Destination {
    fn from(out: Value) -> Self {
        Self {
            out: Some(out),
            dim_size: None,
        }
    }
}

impl From<(Value, usize)> for Destination {
    fn from((out, dim_size): (Value, usize)) -> Self {
        Self {
            out: Some(out),
            dim_size: Some(dim_size),
        }
    }
}

/// The segments of PyG's [`softmax`].
#[derive(Clone, Copy, Debug)]
pub enum Segments {
    /// The segment of each position, and `num_nodes` if it is not `max(index) + 1`.
    Index(Value, Option<usize>),
    /// The bounds of consecutive segments.
    Ptr(Value),
}

/// The axis that the segment ops work along: the last of `index`.
fn last_axis(src: Value, index: Value, argument: &str) -> usize {
    ensure!(
        (1..=src.rank()).contains(&index.rank()),
        "{argument} is {}, which does not line up with {}",
        index.ty(),
        src.ty()
    );
    index.rank() - 1
}

fn sorted(index: Value, size: usize, shape: Vec<usize>) -> Groups {
    let by = Grouping {
        axis: index.rank() - 1,
        size,
        sorted: true,
        partial: false,
    };
    Groups {
        by,
        index: Some(lined_up(Keys::new(index).checked(size, true), 0, &shape)),
        shape,
    }
}

/// The segments that `ptr` bounds, with its first axis at `first`.
fn bounded(ptr: Value, first: usize, shape: Vec<usize>) -> Groups {
    ensure!(ptr.size(-1) > 0, "ptr is empty, but must have at least one entry");
    let axis = first + ptr.rank() - 1;
    let by = Grouping {
        axis,
        size: ptr.size(-1) - 1,
        sorted: true,
        partial: true,
    };
    let ty = Type::new(DType::I32, &with_size(ptr.shape(), ptr.rank() - 1, shape[axis]));
    let index = emit(
        Op::PtrToIndex,
        &[Keys::new(ptr).called("ptr").checked(shape[axis] + 1, true)],
        ty,
    );
    Groups {
        by,
        index: Some(lined_up(index, first, &shape)),
        shape,
    }
}

/// Reduces the positions of `src` along `dim` that have the same `index`.
#[track_caller]
pub fn scatter(src: Value, index: Value, dim: isize, to: impl Into<Destination>, reduce: Reduction) -> Value {
    Keys::new(index).scatter(src, dim, to, reduce)
}

macro_rules! named_scatters {
    ($($name:ident $reduction:ident)*) => {$(
        #[doc = concat!("[`scatter`] with [`Reduction::", stringify!($reduction), "`].")]
        #[track_caller]
        pub fn $name(src: Value, index: Value, dim: isize, to: impl Into<Destination>) -> Value {
            call(stringify!($name), || scatter(src, index, dim, to, Reduction::$reduction))
        }
    )*};
}
named_scatters!(scatter_add Sum scatter_sum Sum scatter_mean Mean scatter_mul Mul scatter_logsumexp LogSumExp);

/// Each segment's maximum and its first position, which is `src`'s length where the segment is empty or `out` wins.
#[track_caller]
pub fn scatter_max(src: Value, index: Value, dim: isize, to: impl Into<Destination>) -> (Value, Value) {
    call("scatter_max", || {
        Keys::new(index).scatter_with_arg(src, dim, to, Reduction::Max)
    })
}

/// Each segment's minimum and its position, as for [`scatter_max`].
#[track_caller]
pub fn scatter_min(src: Value, index: Value, dim: isize, to: impl Into<Destination>) -> (Value, Value) {
    call("scatter_min", || {
        Keys::new(index).scatter_with_arg(src, dim, to, Reduction::Min)
    })
}

/// Each segment's standard deviation.
#[track_caller]
pub fn scatter_std(src: Value, index: Value, dim: isize, dim_size: impl Into<Option<usize>>, unbiased: bool) -> Value {
    call("scatter_std", || {
        scatter(src, index, dim, dim_size.into(), Reduction::Std { unbiased })
    })
}

/// The softmax within each segment.
#[track_caller]
pub fn scatter_softmax(src: Value, index: Value, dim: isize, dim_size: impl Into<Option<usize>>) -> Value {
    Keys::new(index).softmax(src, dim, dim_size)
}

/// The logarithm of the softmax within each segment.
#[track_caller]
pub fn scatter_log_softmax(src: Value, index: Value, dim: isize, dim_size: impl Into<Option<usize>>) -> Value {
    Keys::new(index).log_softmax(src, dim, dim_size)
}

/// PyG's softmax within segments along `dim`. Rows that a `ptr` does not cover give 0.
#[track_caller]
pub fn softmax(src: Value, segments: Segments, dim: isize) -> Value {
    call("softmax", || match segments {
        Segments::Index(index, num_nodes) => scatter_softmax(src, index, dim, num_nodes),
        Segments::Ptr(ptr) => {
            ensure!(ptr.rank() == 1, "ptr is {}, but must have one axis", ptr.ty());
            bounded(ptr, src.axis(dim), src.shape()).softmax(Op::Softmax, src)
        }
    })
}

/// [`scatter`] along the last axis of an `index` that is sorted along it, with no sort.
#[track_caller]
pub fn segment_coo(src: Value, index: Value, to: impl Into<Destination>, reduce: Reduction) -> Value {
    let to = to.into();
    call("segment_coo", || {
        let size = Keys::new(index).segment_count(src, last_axis(src, index, "index"), to);
        reduce_into(&sorted(index, size, src.shape()), reduce, src, to.out)
    })
}

/// Reduces the rows between consecutive entries of `ptr`, along its last axis. An `out` is overwritten.
#[track_caller]
pub fn segment_csr(src: Value, ptr: Value, out: impl Into<Option<Value>>, reduce: Reduction) -> Value {
    call("segment_csr", || {
        last_axis(src, ptr, "ptr");
        let result = bounded(ptr, 0, src.shape()).reduce(reduce, src);
        if let Some(out) = out.into() {
            ensure!(
                out.ty() == result.ty(),
                "out is {}, but the result is {}",
                out.ty(),
                result.ty()
            );
            out.overwrite(result);
        }
        result
    })
}

/// Gives each position of a sorted `index` its segment's row of `src`.
#[track_caller]
pub fn gather_coo(src: Value, index: Value) -> Value {
    call("gather_coo", || {
        let axis = last_axis(src, index, "index");
        sorted(index, src.shape()[axis], with_size(src.shape(), axis, index.size(-1))).spread(src)
    })
}

/// Repeats each row of `src` over its segment of `ptr`, whose end is a compile-time constant.
#[track_caller]
pub fn gather_csr(src: Value, ptr: Value) -> Value {
    call("gather_csr", || {
        let axis = last_axis(src, ptr, "ptr");
        Keys::new(ptr).called("ptr").ensure_integer();
        let entries = src.shape()[axis] + 1;
        ensure!(
            ptr.size(-1) == entries,
            "ptr is {}, but {} needs {entries} entries",
            ptr.ty(),
            src.ty()
        );
        let end = ptr.to_constant().to_vec::<i64>().into_iter().fold(0, i64::max) as usize;
        bounded(ptr, 0, with_size(src.shape(), axis, end)).spread(src)
    })
}

/// The positions of `src` along `dim` that a 1-D `index` lists.
#[track_caller]
pub fn index_select(src: Value, dim: isize, index: Value) -> Value {
    Keys::new(index).index_select(src, dim)
}

/// torch's `gather`: the result has the index's shape, and the index replaces each element's position along `dim`.
#[track_caller]
pub fn gather(src: Value, dim: isize, index: Value) -> Value {
    Keys::new(index).gather(src, dim)
}
