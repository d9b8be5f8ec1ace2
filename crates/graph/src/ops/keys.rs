//! An index that sorts positions into segments. The scatters and gathers of every library are written on it.

use zellige_data::{DType, MAX_ELEMENTS, Reduction};

use crate::ops::groups::Groups;
use crate::ops::shape::with_size;
use crate::ops::{Destination, zeros};
use crate::tracer::{call, current_op, emit, ensure, fail};
use crate::{Check, Error, Grouping, Op, Type, Value};

/// An i32 or i64 index, each entry of which is checked on the device.
#[derive(Clone, Copy, Debug)]
pub struct Keys {
    index: Value,
    argument: &'static str,
    allows_skip: bool,
}

impl Keys {
    /// An index whose every entry names a segment.
    pub fn new(index: Value) -> Self {
        Self {
            index,
            argument: "index",
            allows_skip: false,
        }
    }

    /// An index in which -1 means no segment. A reduction leaves such a position out, even if it holds NaN, and a
    /// softmax or gather gives it 0.
    pub fn skipping(index: Value) -> Self {
        Self {
            allows_skip: true,
            ..Self::new(index)
        }
    }

    /// The name that errors give the index.
    pub fn called(self, argument: &'static str) -> Self {
        Self { argument, ..self }
    }

    /// Reduces the positions of `src` along `dim` that have the same key.
    ///
    /// A 1-D index lies along `dim`, and any other lines up with the leading axes.
    #[track_caller]
    pub fn scatter(self, src: Value, dim: isize, to: impl Into<Destination>, reduction: Reduction) -> Value {
        call("scatter", || {
            let src = src.as_vector();
            let to = to.into();
            reduce_into(&self.groups(src, dim, to), reduction, src, to.out)
        })
    }

    /// Each segment's minimum or maximum, and its first position, which is `src`'s length where the segment is empty
    /// or `out` wins.
    #[track_caller]
    pub fn scatter_with_arg(
        self,
        src: Value,
        dim: isize,
        to: impl Into<Destination>,
        reduction: Reduction,
    ) -> (Value, Value) {
        call("scatter", || {
            ensure!(
                matches!(reduction, Reduction::Min | Reduction::Max),
                "{reduction:?} picks no position"
            );
            let src = src.as_vector();
            let to = to.into();
            let groups = self.groups(src, dim, to);
            let arg = groups.arg(reduction, src, to.out);
            (reduce_into(&groups, reduction, src, to.out), arg)
        })
    }

    /// The softmax within each segment.
    #[track_caller]
    pub fn softmax(self, src: Value, dim: isize, dim_size: impl Into<Option<usize>>) -> Value {
        call("scatter_softmax", || {
            self.normalize(Op::Softmax, src, dim, dim_size.into())
        })
    }

    /// The logarithm of the softmax within each segment.
    #[track_caller]
    pub fn log_softmax(self, src: Value, dim: isize, dim_size: impl Into<Option<usize>>) -> Value {
        call("scatter_log_softmax", || {
            self.normalize(Op::LogSoftmax, src, dim, dim_size.into())
        })
    }

    /// The positions of `src` along `dim` that a 1-D index lists.
    #[track_caller]
    pub fn index_select(self, src: Value, dim: isize) -> Value {
        call("index_select", || {
            ensure!(
                self.index.rank() <= 1,
                "index is {}, but must have one axis",
                self.index.ty()
            );
            src.as_vector_if_scalar(|src| {
                let axis = src.axis(dim);
                let list = self.as_vector();
                let shape = with_size(src.shape(), axis, list.index.size(0));
                list.along(axis, src.shape()[axis], axis, shape).spread(src)
            })
        })
    }

    /// A tensor of the index's shape, in which the key replaces each element's position along `dim` of `src`.
    #[track_caller]
    pub fn gather(self, src: Value, dim: isize) -> Value {
        call("gather", || {
            let shape = self.index.shape();
            if src.rank() == 0 || shape.is_empty() {
                return self.as_vector().gather(src.as_vector(), dim).reshape(&shape);
            }
            let axis = src.axis(dim);
            let others = (0..shape.len()).filter(|&other| other != axis);
            let fits = shape.len() == src.rank() && others.clone().all(|other| shape[other] <= src.shape()[other]);
            ensure!(
                fits,
                "index is {}, which does not lie within src, {}",
                self.index.ty(),
                src.ty()
            );
            let src = others.fold(src, |src, other| src.slice(other as isize, 0..shape[other]));
            self.along(axis, src.shape()[axis], 0, shape).spread(src)
        })
    }

    /// The index as i32. A call fails unless every key is below `limit`, whether or not the result is used.
    #[track_caller]
    pub fn below(self, limit: usize) -> Value {
        call("check", || self.checked(limit, false))
    }

    fn as_vector(self) -> Self {
        Self {
            index: self.index.as_vector(),
            ..self
        }
    }

    fn normalize(self, op: fn(Grouping) -> Op, src: Value, dim: isize, dim_size: Option<usize>) -> Value {
        src.as_vector_if_scalar(|src| self.groups(src, dim, dim_size.into()).softmax(op, src))
    }

    pub(super) fn ensure_integer(self) {
        ensure!(
            self.index.dtype().is_integer(),
            "{} is {}, but must be i32 or i64",
            self.argument,
            self.index.ty()
        );
    }

    pub(super) fn checked(self, limit: usize, sorted: bool) -> Value {
        self.ensure_integer();
        let is_empty = self.index.ty().elements() == 0;
        let narrow = if is_empty { self.index } else { self.index.unexpanded() };
        let rule = Check::Index {
            limit,
            sorted,
            allows_skip: self.allows_skip,
        };
        let ty = Type::new(DType::I32, &narrow.shape());
        emit(Op::Check(rule, self.argument), &[narrow], ty).expand(&self.index.shape())
    }

    /// The number of segments that `to` states, or else that the index implies.
    pub(super) fn segment_count(self, src: Value, axis: usize, to: Destination) -> usize {
        self.ensure_integer();
        let reduced = |size| Type::new(src.dtype(), &with_size(src.shape(), axis, size));
        let size = match to.out {
            Some(out) => {
                let size = out.shape().get(axis).copied().unwrap_or(0);
                let fits = out.ty() == reduced(size);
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
            None => to.dim_size.unwrap_or_else(|| self.index.implied_segments()),
        };
        if size > MAX_ELEMENTS {
            fail(Error::TooLarge {
                op: current_op(),
                result: reduced(size),
            });
        }
        size
    }

    fn groups(self, src: Value, dim: isize, to: Destination) -> Groups {
        let axis = src.axis(dim);
        let first = if self.index.rank() == 1 { axis } else { 0 };
        self.along(axis, self.segment_count(src, axis, to), first, src.shape())
    }

    /// `size` segments along `axis` of `shape`, with the index's axes from `first` on.
    fn along(self, axis: usize, size: usize, first: usize, shape: Vec<usize>) -> Groups {
        Groups {
            by: Grouping {
                axis,
                size,
                sorted: false,
                partial: self.allows_skip,
            },
            index: Some(lined_up(self.checked(size, false), first, &shape)),
            shape,
        }
    }
}

/// Puts the axes of an index from `first` on, and stretches it to `shape`.
pub(super) fn lined_up(index: Value, first: usize, shape: &[usize]) -> Value {
    let own = index.shape();
    let stretches = |(own, to): (&usize, &usize)| own == to || *own == 1;
    let fits = first + own.len() <= shape.len() && own.iter().zip(&shape[first..]).all(stretches);
    ensure!(
        fits,
        "an index of shape {own:?} does not broadcast to {shape:?} from axis {first}"
    );
    let leading = (0..first).fold(index, |index, _| index.unsqueeze(0));
    let padded = (leading.rank()..shape.len()).fold(leading, |index, _| index.unsqueeze(-1));
    padded.expand(shape)
}

pub(super) fn reduce_into(groups: &Groups, reduction: Reduction, src: Value, out: Option<Value>) -> Value {
    ensure!(
        out.is_none() || !matches!(reduction, Reduction::Std { .. }),
        "a standard deviation takes no out"
    );
    let fresh = || (reduction == Reduction::Sum).then(|| zeros(src.dtype(), &groups.reduced_shape()));
    let result = groups.reduce_onto(reduction, src, out.or_else(fresh));
    if let Some(out) = out {
        out.overwrite(result);
    }
    result
}

/// Makes a call fail at the first false element of `condition`, with an [`Error::BadValue`] that names `argument`.
#[track_caller]
pub fn require(condition: Value, argument: &'static str) -> Value {
    call("require", || {
        ensure!(
            condition.dtype() == DType::Bool,
            "the condition is {}, not bool",
            condition.ty()
        );
        emit(Op::Check(Check::True, argument), &[condition], condition.ty())
    })
}
