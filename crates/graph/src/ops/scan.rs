//! Running sums, products and extremes along an axis.

use zellige_data::{DType, Reduction};

use crate::gradient::Backward;
use crate::ops::elementwise::ensure_taken;
use crate::ops::groups::Groups;
use crate::ops::{positions, where_};
use crate::tracer::{call, emit, ensure};
use crate::{Op, Value};

impl Value {
    /// For each element, the sum, product, minimum or maximum of it and those before it along `dim`.
    #[track_caller]
    pub fn scan(self, reduction: Reduction, dim: isize) -> Self {
        call("scan", || {
            let runs = matches!(
                reduction,
                Reduction::Sum | Reduction::Mul | Reduction::Min | Reduction::Max
            );
            ensure!(runs, "{reduction:?} has no running form");
            ensure_taken(|dtype| reduction.takes(dtype), self);
            self.as_vector_if_scalar(|x| emit(Op::Scan(reduction, x.axis(dim)), &[x], x.ty()))
        })
    }

    /// The running sum along `dim`.
    #[track_caller]
    pub fn cumsum(self, dim: isize) -> Self {
        call("cumsum", || self.scan(Reduction::Sum, dim))
    }

    /// The running product along `dim`.
    #[track_caller]
    pub fn cumprod(self, dim: isize) -> Self {
        call("cumprod", || self.scan(Reduction::Mul, dim))
    }

    /// The running minimum along `dim`, and the i64 position of the latest element that reached it.
    #[track_caller]
    pub fn cummin(self, dim: isize) -> (Self, Self) {
        call("cummin", || self.running_extreme(Reduction::Min, dim))
    }

    /// The running maximum along `dim`, and the i64 position of the latest element that reached it.
    #[track_caller]
    pub fn cummax(self, dim: isize) -> (Self, Self) {
        call("cummax", || self.running_extreme(Reduction::Max, dim))
    }

    fn running_extreme(self, reduction: Reduction, dim: isize) -> (Self, Self) {
        let extremes = self.scan(reduction, dim);
        let leaders = self.as_vector_if_scalar(|x| leaders(x, extremes, x.axis(dim)));
        (extremes, leaders.cast(DType::I64))
    }
}

fn leaders(x: Value, extremes: Value, axis: usize) -> Value {
    let leads = x.eq(extremes) | x.is_nan();
    where_(leads, positions(&x.shape(), axis), 0).scan(Reduction::Max, axis as isize)
}

pub(super) fn gradient(node: &Backward<'_>, reduction: Reduction, axis: usize) -> Value {
    let dtype = node.output.dtype();
    let dim = axis as isize;
    let [x, g] = [node.inputs[0], node.upstream].map(|value| value.cast(dtype.widened()));
    let sum_from_here = |terms: Value| terms.flip(dim).cumsum(dim).flip(dim);
    let gradient = match reduction {
        Reduction::Sum => sum_from_here(g),
        Reduction::Mul => {
            // The first zero cannot be divided out, and no factor after it has any effect.
            let is_zero = x.eq(0.0);
            let zeros = is_zero.cast(DType::I32).cumsum(dim);
            let is_first_zero = is_zero & zeros.eq(1);
            let before = sum_from_here(g * x.cumprod(dim)) / x;
            let at_first_zero = sum_from_here(g * where_(is_first_zero, 1.0, x).cumprod(dim));
            where_(zeros.eq(0), before, where_(is_first_zero, at_first_zero, 0.0))
        }
        Reduction::Min | Reduction::Max => {
            Groups::of_positions(axis, leaders(node.inputs[0], node.output, axis)).reduce(Reduction::Sum, g)
        }
        Reduction::Mean | Reduction::LogSumExp | Reduction::Std { .. } => unreachable!("tracing refuses it"),
    };
    gradient.cast(dtype)
}
