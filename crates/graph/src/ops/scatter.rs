//! Scatter, segment and gather ops, as torch_scatter, torch and PyG name them.

use zellige_data::{DType, MAX_ELEMENTS, Reduction};

use crate::ops::groups::Groups;
use crate::ops::shape::with_size;
use crate::ops::zeros;
use crate::tracer::{call, current_op, emit, ensure, fail, refuse};
use crate::{Check, Error, Grouping, Op, Type, Value};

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

fn ensure_integer(index: Value, argument: &str) {
    ensure!(
        index.dtype().is_integer(),
        "{argument} is {}, but must be i32 or i64",
        index.ty()
    );
}

/// The index as i32, once each entry is known to be in range.
fn checked(index: Value, argument: &'static str, limit: usize, sorted: bool) -> Value {
    ensure_integer(index, argument);
    let narrow = if index.ty().elements() == 0 {
        index
    } else {
        index.unexpanded()
    };
    let check = Op::Check(Check::Index { limit, sorted }, argument);
    emit(check, &[narrow], Type::new(DType::I32, &narrow.shape())).expand(&index.shape())
}

/// Puts the axes of an index from `first` on, and stretches it to `shape`.
fn lined_up(index: Value, first: usize, shape: &[usize]) -> Value {
    let own = index.shape();
    let fits =
        first + own.len() <= shape.len() && own.iter().zip(&shape[first..]).all(|(own, to)| own == to || *own == 1);
    ensure!(
        fits,
        "an index of shape {own:?} does not broadcast to {shape:?} from axis {first}"
    );
    let leading = (0..first).fold(index, |index, _| index.unsqueeze(0));
    (leading.rank()..shape.len())
        .fold(leading, |index, _| index.unsqueeze(-1))
        .expand(shape)
}

/// The number of segments that `to` states, or else that the index implies.
fn segment_count(src: Value, index: Value, axis: usize, to: Destination) -> usize {
    ensure_integer(index, "index");
    let size = match to.out {
        Some(out) => {
            let size = out.shape().get(axis).copied().unwrap_or(0);
            let fits = out.ty() == Type::new(src.dtype(), &with_size(src.shape(), axis, size));
            ensure!(
                fits,
                "out is {}, but must match src, {}, on every axis but {axis}",
                out.ty(),
                src.ty()
            );
            let stated = to.dim_size.unwrap_or(size);
            ensure!(stated == size, "dim_size is {stated}, but out has {size} segments");
            size
        }
        None => to.dim_size.unwrap_or_else(|| index.implied_segments()),
    };
    if size > MAX_ELEMENTS {
        fail(Error::TooLarge {
            op: current_op(),
            result: Type::new(src.dtype(), &with_size(src.shape(), axis, size)),
        });
    }
    size
}

/// torch_scatter's rule: a 1-D index lies along `dim`, and any other lines up with the leading axes.
pub(super) fn scattered(src: Value, index: Value, argument: &'static str, dim: isize, to: Destination) -> Groups {
    let (axis, shape) = (src.axis(dim), src.shape());
    let size = segment_count(src, index, axis, to);
    let index = lined_up(
        checked(index, argument, size, false),
        if index.rank() == 1 { axis } else { 0 },
        &shape,
    );
    Groups {
        by: Grouping {
            axis,
            size,
            sorted: false,
            partial: false,
        },
        index: Some(index),
        shape,
    }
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
        index: Some(lined_up(checked(index, "index", size, true), 0, &shape)),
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
    let index = emit(Op::PtrToIndex, &[checked(ptr, "ptr", shape[axis] + 1, true)], ty);
    Groups {
        by,
        index: Some(lined_up(index, first, &shape)),
        shape,
    }
}

/// A scalar is one member.
fn members(src: Value) -> Value {
    if src.rank() == 0 { src.reshape(&[1]) } else { src }
}

fn reduce_into(groups: &Groups, reduction: Reduction, src: Value, out: Option<Value>) -> Value {
    ensure!(
        out.is_none() || !matches!(reduction, Reduction::Std { .. }),
        "a standard deviation takes no out"
    );
    let fresh = || (reduction == Reduction::Sum).then(|| zeros(src.dtype(), &groups.reduced_shape()));
    let result = groups.reduce_onto(reduction, src, out.or_else(fresh));
    out.inspect(|out| out.overwrite(result));
    result
}

/// Reduces the positions of `src` along `dim` that have the same `index`.
#[track_caller]
pub fn scatter(src: Value, index: Value, dim: isize, to: impl Into<Destination>, reduce: Reduction) -> Value {
    let to = to.into();
    call("scatter", || {
        let src = members(src);
        reduce_into(&scattered(src, index, "index", dim, to), reduce, src, to.out)
    })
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

fn scatter_with_arg(src: Value, index: Value, dim: isize, to: Destination, reduction: Reduction) -> (Value, Value) {
    let src = members(src);
    let groups = scattered(src, index, "index", dim, to);
    let arg = groups.arg(reduction, src, to.out);
    (reduce_into(&groups, reduction, src, to.out), arg)
}

/// Each segment's maximum and its first position, which is `src`'s length where the segment is empty or `out` wins.
#[track_caller]
pub fn scatter_max(src: Value, index: Value, dim: isize, to: impl Into<Destination>) -> (Value, Value) {
    call("scatter_max", || {
        scatter_with_arg(src, index, dim, to.into(), Reduction::Max)
    })
}

/// Each segment's minimum and its position, as for [`scatter_max`].
#[track_caller]
pub fn scatter_min(src: Value, index: Value, dim: isize, to: impl Into<Destination>) -> (Value, Value) {
    call("scatter_min", || {
        scatter_with_arg(src, index, dim, to.into(), Reduction::Min)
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
    call("scatter_softmax", || {
        src.as_vector_if_scalar(|src| {
            scattered(src, index, "index", dim, dim_size.into().into()).softmax(Op::Softmax, src)
        })
    })
}

/// The logarithm of the softmax within each segment.
#[track_caller]
pub fn scatter_log_softmax(src: Value, index: Value, dim: isize, dim_size: impl Into<Option<usize>>) -> Value {
    call("scatter_log_softmax", || {
        src.as_vector_if_scalar(|src| {
            scattered(src, index, "index", dim, dim_size.into().into()).softmax(Op::LogSoftmax, src)
        })
    })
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
        let size = segment_count(src, index, last_axis(src, index, "index"), to);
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
        ensure_integer(ptr, "ptr");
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

fn picked(src: Value, axis: usize, index: Value, first: usize, shape: Vec<usize>) -> Value {
    let by = Grouping {
        axis,
        size: src.shape()[axis],
        sorted: false,
        partial: false,
    };
    Groups {
        by,
        index: Some(lined_up(checked(index, "index", by.size, false), first, &shape)),
        shape,
    }
    .spread(src)
}

/// The positions of `src` along `dim` that a 1-D `index` lists.
#[track_caller]
pub fn index_select(src: Value, dim: isize, index: Value) -> Value {
    call("index_select", || {
        ensure!(index.rank() <= 1, "index is {}, but must have one axis", index.ty());
        src.as_vector_if_scalar(|src| {
            let (axis, len) = (src.axis(dim), index.ty().elements());
            picked(
                src,
                axis,
                index.reshape(&[len]),
                axis,
                with_size(src.shape(), axis, len),
            )
        })
    })
}

/// torch's `gather`: the result has the index's shape, and the index replaces each element's position along `dim`.
#[track_caller]
pub fn gather(src: Value, dim: isize, index: Value) -> Value {
    call("gather", || {
        if src.rank() == 0 || index.rank() == 0 {
            return gather(members(src), dim, members(index)).reshape(&index.shape());
        }
        let (axis, shape) = (src.axis(dim), index.shape());
        let others = (0..shape.len()).filter(|&other| other != axis);
        if shape.len() != src.rank() || others.clone().any(|other| shape[other] > src.shape()[other]) {
            refuse(format!(
                "index is {}, which does not lie within src, {}",
                index.ty(),
                src.ty()
            ));
        }
        let src = others.fold(src, |src, other| src.slice(other as isize, 0..shape[other]));
        picked(src, axis, index, 0, shape)
    })
}
