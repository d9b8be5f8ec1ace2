//! Segments along an axis. Dense and scattered ops are both written on these, and so share their gradient rules.

use zellige_data::{DType, Reduction};

use crate::gradient::Backward;
use crate::ops::create::positions;
use crate::ops::elementwise::ensure_taken;
use crate::ops::shape::with_size;
use crate::ops::{ones, where_};
use crate::tracer::{emit, ensure};
use crate::{Grouping, Op, Type, Value};

/// The segments of tensors of one shape.
#[derive(Clone)]
pub(crate) struct Groups {
    pub by: Grouping,
    pub index: Option<Value>,
    /// The shape of the members.
    pub shape: Vec<usize>,
}

impl Groups {
    /// One segment for each line along `axis`.
    pub fn whole(axis: usize, shape: Vec<usize>) -> Self {
        Self {
            by: Grouping {
                axis,
                size: 1,
                sorted: true,
                partial: false,
            },
            index: None,
            shape,
        }
    }

    /// The segments of positions along `axis` that an op has computed, and that therefore need no check.
    pub fn of_positions(axis: usize, positions: Value) -> Self {
        let shape = positions.shape();
        Self {
            by: Grouping {
                axis,
                size: shape[axis],
                sorted: false,
                partial: false,
            },
            index: Some(positions.cast(DType::I32)),
            shape,
        }
    }

    /// The groups of a node that has these inputs and members.
    pub fn of(by: Grouping, inputs: &[Value], members: Value) -> Self {
        Self {
            by,
            index: inputs.get(1).copied(),
            shape: members.shape(),
        }
    }

    pub fn reduced_shape(&self) -> Vec<usize> {
        with_size(self.shape.clone(), self.by.axis, self.by.size)
    }

    fn operands(&self, src: Value, out: Option<Value>) -> Vec<Value> {
        [Some(src.expand(&self.shape)), self.index, out]
            .into_iter()
            .flatten()
            .collect()
    }

    pub fn reduce(&self, reduction: Reduction, src: Value) -> Value {
        self.reduce_onto(reduction, src, None)
    }

    pub fn reduce_onto(&self, reduction: Reduction, src: Value, out: Option<Value>) -> Value {
        ensure_taken(|dtype| reduction.takes(dtype), src);
        emit(
            Op::Reduce(reduction, self.by),
            &self.operands(src, out),
            Type::new(src.dtype(), &self.reduced_shape()),
        )
    }

    pub fn arg(&self, reduction: Reduction, src: Value, out: Option<Value>) -> Value {
        emit(
            Op::Arg(reduction, self.by),
            &self.operands(src, out),
            Type::new(DType::I64, &self.reduced_shape()),
        )
    }

    /// `op` is [`Op::Softmax`] or [`Op::LogSoftmax`].
    pub fn softmax(&self, op: fn(Grouping) -> Op, src: Value) -> Value {
        ensure!(src.dtype().is_float(), "src is {}, but must be a float", src.ty());
        emit(op(self.by), &self.operands(src, None), src.ty())
    }

    /// Gives each member its segment's value.
    pub fn spread(&self, values: Value) -> Value {
        let Some(index) = self.index else {
            return values.expand(&self.shape);
        };
        // Axes that neither the values nor the index vary along are stretched afterwards.
        let varies = |axis: usize| axis == self.by.axis || values.shape()[axis] != 1 || index.shape()[axis] != 1;
        let shape: Vec<usize> = (0..self.shape.len())
            .map(|axis| if varies(axis) { self.shape[axis] } else { 1 })
            .collect();
        let values = values.expand(&with_size(shape.clone(), self.by.axis, self.by.size));
        emit(Op::Gather(self.by), &[values, index], Type::new(values.dtype(), &shape)).expand(&self.shape)
    }

    /// The size of each segment, in a tensor that stretches to the reduced shape.
    pub fn count(&self) -> Value {
        let varying = self.index.map_or(vec![1; self.shape.len()], Value::shape);
        let narrow = Self {
            shape: with_size(varying, self.by.axis, self.shape[self.by.axis]),
            ..self.clone()
        };
        narrow.reduce(Reduction::Sum, ones(DType::I32, &narrow.shape))
    }

    /// Zeroes the members that are in no segment.
    pub fn covered(&self, members: Value) -> Value {
        match self.index {
            Some(index) if self.by.partial => where_(index.ge(0), members, 0),
            _ => members,
        }
    }

    /// Each member less its segment's mean. Shifting by a member first keeps this exact for equal members.
    pub fn deviations(&self, src: Value, mean: impl Fn(Value) -> Value) -> Value {
        let shifted = src - self.spread(self.reduce(Reduction::Max, src));
        shifted - self.spread(mean(shifted))
    }

    /// What the sum of squared deviations is divided by.
    pub fn degrees_of_freedom(&self, unbiased: bool, dtype: DType) -> Value {
        (self.count() - i64::from(unbiased)).maximum(1).cast(dtype)
    }
}

pub(super) fn gradient(node: &Backward<'_>, position: usize) -> Value {
    let (Op::Gather(by) | Op::Reduce(_, by) | Op::Softmax(by) | Op::LogSoftmax(by)) = *node.op else {
        unreachable!("{} has no segments", node.op)
    };
    let dtype = node.output.dtype();
    let [src, y, g] = [node.inputs[0], node.output, node.upstream].map(|value| value.cast(dtype.widened()));
    let mut groups = Groups::of(by, node.inputs, if matches!(node.op, Op::Gather(_)) { y } else { src });
    groups.index = groups.index.map(Value::unexpanded);
    let gradient = match *node.op {
        Op::Reduce(reduction, _) => {
            let out = node.inputs.get(2).map(|out| out.cast(src.dtype()));
            let (of_src, of_out) = reduction_gradients(&groups, reduction, src, out, y, g);
            if position == 0 { groups.covered(of_src) } else { of_out }
        }
        Op::Softmax(_) => groups.covered(y * (g - groups.spread(groups.reduce(Reduction::Sum, y * g)))),
        Op::LogSoftmax(_) => groups.covered(g - y.exp() * groups.spread(groups.reduce(Reduction::Sum, g))),
        _ => groups.reduce(Reduction::Sum, g),
    };
    gradient.cast(dtype)
}

/// The gradients of `src` and `out`. The second means nothing without an `out`.
fn reduction_gradients(
    groups: &Groups,
    reduction: Reduction,
    src: Value,
    out: Option<Value>,
    y: Value,
    g: Value,
) -> (Value, Value) {
    match reduction {
        Reduction::Sum => (groups.spread(g), g),
        Reduction::Mean => {
            let share = g / groups.count().cast(g.dtype()).maximum(1);
            (groups.spread(share), share)
        }
        Reduction::Min | Reduction::Max => {
            let arg = groups.arg(reduction, src, out).cast(DType::I32);
            let won = groups.spread(arg).eq(positions(&groups.shape, groups.by.axis));
            (
                where_(won, groups.spread(g), 0.0),
                where_(arg.eq(groups.shape[groups.by.axis] as i64), g, 0.0),
            )
        }
        Reduction::Mul => {
            let others = product_of_others(groups, src.cast(DType::F64));
            let scale = out.map_or(g, |out| g * out).cast(DType::F64);
            (
                (others * groups.spread(scale)).cast(g.dtype()),
                g * groups.reduce(reduction, src),
            )
        }
        Reduction::LogSumExp => match out {
            // The softmax keeps its digits far from zero, where `src - y` would lose them.
            None => (groups.softmax(Op::Softmax, src) * groups.spread(g), g),
            Some(out) => (
                (src - groups.spread(y)).exp() * groups.spread(g),
                where_(groups.count().eq(0), g, g * (out - y).exp()),
            ),
        },
        Reduction::Std { unbiased } => {
            let scale = where_(y.eq(0.0), 0.0, g / (y * groups.degrees_of_freedom(unbiased, g.dtype())));
            (
                groups.deviations(src, |shifted| groups.reduce(Reduction::Mean, shifted)) * groups.spread(scale),
                g,
            )
        }
    }
}

/// Zeros, infinities and NaNs cannot be divided out of a product, so each member counts those among the others.
fn product_of_others(groups: &Groups, src: Value) -> Value {
    let total = |reduction, members| groups.spread(groups.reduce(reduction, members));
    let among_others = |holds: Value| {
        let own = holds.cast(DType::I32);
        total(Reduction::Sum, own).gt(own)
    };
    let is_infinite = src.abs().eq(f64::INFINITY);
    let has_zero = among_others(src.eq(0.0));
    let has_infinity = among_others(is_infinite);
    let is_nan = among_others(src.is_nan()) | (has_zero & has_infinity);

    let factor = where_(is_infinite, src.sign(), where_(src.is_nan() | src.eq(0.0), 1.0, src));
    let ordinary = total(Reduction::Mul, factor) / factor;
    let infinite = where_(has_infinity, ordinary * f64::INFINITY, ordinary);
    where_(is_nan, f64::NAN, where_(has_zero, 0.0, infinite))
}
