//! Reductions and softmax along whole axes.

use std::ops::RangeFull;

use zellige_data::Reduction;

use crate::ops::groups::Groups;
use crate::tracer::{call, ensure};
use crate::{Op, Value};

/// A first stage that shrinks a tensor less than this is not worth a step of its own.
const SHORTEST_STAGE: usize = 8;

/// The axes to reduce: one `dim`, an array or vector of them, or `..` for all. They leave the result's shape.
pub struct Dims(Option<Vec<isize>>);

impl From<isize> for Dims {
    fn from(dim: isize) -> Self {
        Self(Some(vec![dim]))
    }
}

impl From<Vec<isize>> for Dims {
    fn from(dims: Vec<isize>) -> Self {
        Self(Some(dims))
    }
}

impl<const N: usize> From<[isize; N]> for Dims {
    fn from(dims: [isize; N]) -> Self {
        Self(Some(dims.to_vec()))
    }
}

impl From<RangeFull> for Dims {
    fn from(_: RangeFull) -> Self {
        Self(None)
    }
}

macro_rules! reduction_methods {
    ($($name:ident $reduction:ident $doc:literal)*) => {$(
        #[doc = $doc]
        #[track_caller]
        pub fn $name(self, dims: impl Into<Dims>) -> Self {
            call(stringify!($name), || self.reduce(Reduction::$reduction, dims))
        }
    )*};
}

impl Value {
    /// Reduces along some axes. An empty axis gives what an empty segment gives.
    #[track_caller]
    pub fn reduce(self, reduction: Reduction, dims: impl Into<Dims>) -> Self {
        call("reduce", || {
            self.as_vector_if_scalar(|x| x.reduce_axes(reduction, dims.into()))
        })
    }

    fn reduce_axes(self, reduction: Reduction, dims: Dims) -> Self {
        let shape = self.shape();
        let all = || (0..shape.len()).collect();
        let mut axes: Vec<usize> = dims
            .0
            .map_or_else(all, |dims| dims.iter().map(|&dim| self.axis(dim)).collect());
        axes.sort_unstable();
        ensure!(
            axes.windows(2).all(|pair| pair[0] != pair[1]),
            "the axes {axes:?} repeat"
        );
        // A sum over axes that lie apart, as in a batch norm, takes the last neighbours first, and transposes nothing.
        let gap = axes.windows(2).rposition(|pair| pair[0] + 1 != pair[1]);
        if let Some((earlier, last)) = gap.map(|gap| axes.split_at(gap + 1))
            && matches!(reduction, Reduction::Sum | Reduction::Mean)
            && self.dtype().is_float()
            && last.iter().map(|&axis| shape[axis]).product::<usize>() >= SHORTEST_STAGE
        {
            let stage = |x: Self, axes: &[usize]| {
                x.reduce_axes(reduction, Dims(Some(axes.iter().map(|&axis| axis as isize).collect())))
            };
            return self.widened(|x| stage(stage(x, last), earlier));
        }
        // The reduced axes come together where the first one is, so neighbours need no exchange.
        let first = axes.first().copied().unwrap_or(0);
        let (before, after): (Vec<_>, Vec<_>) = all()
            .into_iter()
            .filter(|axis| !axes.contains(axis))
            .partition(|&axis| axis < first);
        let sizes = |axes: &[usize]| axes.iter().map(|&axis| shape[axis]).collect::<Vec<_>>();
        let merged = [sizes(&before), vec![sizes(&axes).iter().product()], sizes(&after)].concat();
        let members = self.permute(&[&before[..], &axes, &after].concat()).reshape(&merged);
        Groups::whole(before.len(), merged)
            .reduce(reduction, members)
            .squeeze(before.len() as isize)
    }

    reduction_methods! {
        sum Sum "The sum along some axes."
        mean Mean "The mean along some axes."
        prod Mul "The product along some axes."
        min Min "The minimum along some axes. The first among ties gets the gradient."
        max Max "The maximum along some axes. The first among ties gets the gradient."
        logsumexp LogSumExp "`log(sum(exp(x)))` along some axes."
    }

    /// A scalar as a vector of one element, and any other value as it is.
    pub(super) fn as_vector(self) -> Self {
        if self.rank() == 0 { self.reshape(&[1]) } else { self }
    }

    /// As in torch, an op along `dim` takes a scalar as a vector of one element.
    pub(super) fn as_vector_if_scalar(self, op: impl FnOnce(Self) -> Self) -> Self {
        if self.rank() > 0 {
            return op(self);
        }
        let result = op(self.reshape(&[1]));
        if result.shape() == [1] {
            result.reshape(&[])
        } else {
            result
        }
    }

    fn position_of(self, reduction: Reduction, dim: isize) -> Self {
        self.as_vector_if_scalar(|x| {
            ensure!(x.size(dim) > 0, "dim {dim} of {} is empty", x.ty());
            x.along(dim).arg(reduction, x, None).squeeze(dim)
        })
    }

    fn along(self, dim: isize) -> Groups {
        Groups::whole(self.axis(dim), self.shape())
    }

    /// The position of the first maximum along `dim`, as i64.
    #[track_caller]
    pub fn argmax(self, dim: isize) -> Self {
        call("argmax", || self.position_of(Reduction::Max, dim))
    }

    /// The position of the first minimum along `dim`, as i64.
    #[track_caller]
    pub fn argmin(self, dim: isize) -> Self {
        call("argmin", || self.position_of(Reduction::Min, dim))
    }

    /// The softmax along `dim`.
    #[track_caller]
    pub fn softmax(self, dim: isize) -> Self {
        call("softmax", || {
            self.as_vector_if_scalar(|x| x.along(dim).softmax(Op::Softmax, x))
        })
    }

    /// The logarithm of the softmax along `dim`.
    #[track_caller]
    pub fn log_softmax(self, dim: isize) -> Self {
        call("log_softmax", || {
            self.as_vector_if_scalar(|x| x.along(dim).softmax(Op::LogSoftmax, x))
        })
    }
}
