//! How far one op's result may lie from its exact value, on a correct machine that computes in the op's own type.
//!
//! A value is an interval: an unrounded centre, and a slack on either side. Each op passes on its inputs' slack and
//! adds its own rounding. No bound has an absolute part above the type's smallest numbers, so a check is as strict
//! at any scale. An infinite slack means that a correct machine may give anything, as when a divisor may be zero.

mod format;
mod pointwise;
mod reductions;
mod sums;
mod windows;

use zellige_data::{DType, Numerics, Reduction};
use zellige_graph::{Check, Graph, Node, Op, Result, Tensor, Type};

pub use format::Format;
use format::{Accuracy, ulp};
use reductions::Terms;

/// A user's op may be off by this share of its result's largest magnitude, since its order of work is unknown.
const CUSTOM_SHARE: f64 = 1e-5;
/// A user's op is taken to move by at most this many times what it does when all its inputs move one way.
const CUSTOM_SENSITIVITY: f64 = 4.0;
/// An op of many steps may stray this many times as far from f64 as it does natively in its own types.
const OPAQUE_MARGIN: f64 = 8.0;

/// One element, and how far from it a correct machine may be.
#[derive(Clone, Copy, Debug)]
pub struct Interval {
    pub centre: f64,
    pub slack: f64,
}

impl Interval {
    /// The size of a finite centre. Infinities and NaNs pass through arithmetic without rounding.
    fn magnitude(self) -> f64 {
        if self.centre.is_finite() {
            self.centre.abs()
        } else {
            0.0
        }
    }
}

/// A tensor of intervals.
#[derive(Clone, Debug)]
pub struct Bounded {
    /// The centres. They are f64 if they are floats with slack, and otherwise have the node's type.
    pub value: Tensor,
    /// An f64 allowance for each element, or nothing if the value is exact.
    pub slack: Option<Tensor>,
}

/// A [`Bounded`] that is ready to be read.
pub struct Intervals {
    centres: Tensor,
    slack: Option<Tensor>,
}

impl Intervals {
    pub fn len(&self) -> usize {
        self.centres.len()
    }

    pub fn at(&self, position: usize) -> Interval {
        Interval {
            centre: floats(&self.centres)[position],
            slack: self.slack.as_ref().map_or(0.0, |slack| floats(slack)[position]),
        }
    }

    fn map(&self, function: impl Fn(Interval) -> f64) -> Vec<f64> {
        (0..self.len()).map(|position| function(self.at(position))).collect()
    }
}

/// The elements of an f64 tensor.
pub fn floats(tensor: &Tensor) -> &[f64] {
    tensor.buffer().elements()
}

impl Bounded {
    pub fn exact(value: Tensor) -> Self {
        Self { value, slack: None }
    }

    fn new(value: Tensor, slack: &[f64]) -> Self {
        // NaN comes from no slack times an unbounded one.
        let allowance = |at: usize| if slack[at].is_nan() { f64::INFINITY } else { slack[at] };
        Self {
            slack: Some(Tensor::from_fn(value.shape(), allowance)),
            value: widened(&value),
        }
    }

    pub fn intervals(&self) -> Intervals {
        Intervals {
            centres: self.value.cast(DType::F64),
            slack: self.slack.clone(),
        }
    }

    fn has_slack(&self) -> bool {
        self.slack
            .as_ref()
            .is_some_and(|slack| floats(slack).iter().any(|&slack| slack > 0.0))
    }
}

/// Floats as f64, and any other tensor as it is.
pub fn widened(tensor: &Tensor) -> Tensor {
    if tensor.dtype().is_float() {
        tensor.cast(DType::F64)
    } else {
        tensor.clone()
    }
}

/// The rules for the nodes of one graph.
#[derive(Clone, Copy)]
pub struct Bounds<'a> {
    pub graph: &'a Graph,
    /// Sums also allow for terms that all round one way, which takes several times as long to work out.
    pub allows_drift: bool,
}

impl Bounds<'_> {
    pub fn format(&self, dtype: DType) -> Format {
        let numerics = if dtype == DType::F16 {
            self.graph.numerics
        } else {
            Numerics::default()
        };
        Format { dtype, numerics }
    }

    /// A node's result with f64 in place of every float type. A user's op knows only its own types.
    pub fn unrounded(&self, node: &Node, inputs: &[&Tensor]) -> Result<Tensor> {
        if has_custom_op(node) {
            return Ok(widened(&self.in_own_types(node, inputs)?));
        }
        let dtype = if node.ty.dtype.is_float() {
            DType::F64
        } else {
            node.ty.dtype
        };
        self.evaluate_as(dtype, node, inputs.iter().map(|input| widened(input)))
    }

    fn in_own_types(&self, node: &Node, inputs: &[&Tensor]) -> Result<Tensor> {
        let narrowed = inputs
            .iter()
            .zip(&node.inputs)
            .map(|(input, &id)| input.cast(self.graph[id].ty.dtype));
        self.evaluate_as(node.ty.dtype, node, narrowed)
    }

    fn evaluate_as(&self, dtype: DType, node: &Node, inputs: impl Iterator<Item = Tensor>) -> Result<Tensor> {
        let inputs: Vec<Tensor> = inputs.collect();
        let retyped = Node {
            ty: Type::new(dtype, &node.ty.shape),
            ..node.clone()
        };
        crate::evaluate(
            &self.graph.origins[node.origin],
            &retyped,
            &inputs.iter().collect::<Vec<_>>(),
        )
    }

    /// A node's result and its bound, from those of its inputs.
    pub fn evaluate(&self, node: &Node, inputs: &[&Bounded]) -> Result<Bounded> {
        let values: Vec<&Tensor> = inputs.iter().map(|input| &input.value).collect();
        let accuracy = self.accuracy(node);
        let is_opaque = matches!(node.op, Op::Custom(_) | Op::Loop(_) | Op::Pinned(_));
        if accuracy.is_none() && !is_opaque && !inputs.iter().any(|input| input.has_slack()) {
            return self.in_own_types(node, &values).map(Bounded::exact);
        }
        let value = match node.op {
            Op::Check(Check::True, _) => values[0].clone(),
            Op::Fps(..) | Op::Neighbors(_) => self.in_own_types(node, &values)?,
            _ => self.unrounded(node, &values)?,
        };
        let slack = self.carried(node, inputs, &value)?;
        Ok(match accuracy {
            Some(accuracy) => self.format(node.ty.dtype).round(&value, &slack, accuracy),
            None => Bounded::new(value, &slack),
        })
    }

    /// How well an op rounds its result, or nothing if it does not round.
    fn accuracy(&self, node: &Node) -> Option<Accuracy> {
        if !node.ty.dtype.is_float() {
            return None;
        }
        match node.op {
            Op::Unary(function) => pointwise::unary_accuracy(function),
            Op::Binary(function) => pointwise::binary_accuracy(function),
            Op::Cast => {
                let from = self.graph[node.inputs[0]].ty.dtype;
                let is_exact = from == DType::Bool || from.size() < node.ty.dtype.size();
                (!is_exact).then_some(Accuracy::Nearest)
            }
            Op::Reduce(Reduction::Min | Reduction::Max, _) | Op::Scan(Reduction::Min | Reduction::Max, _) => None,
            Op::MatMul | Op::Reduce(..) | Op::Scan(..) => Some(Accuracy::Arithmetic),
            Op::Convolve(_) | Op::Unpool(_) => Some(Accuracy::Arithmetic),
            Op::MaxPool(_) => None,
            Op::Softmax(_) | Op::LogSoftmax(_) => Some(Accuracy::Library),
            Op::Input(_)
            | Op::State(_)
            | Op::Constant(_)
            | Op::Iota
            | Op::Uniform(_)
            | Op::Select
            | Op::Reshape
            | Op::Detach
            | Op::Permute(_)
            | Op::Expand
            | Op::Slice(..)
            | Op::Unslice(..)
            | Op::Concat(_)
            | Op::Check(..)
            | Op::PtrToIndex
            | Op::Gather(_)
            | Op::Put
            | Op::Arg(..)
            | Op::Sort { .. }
            | Op::Fps(..)
            | Op::Neighbors(_)
            | Op::Loop(_)
            | Op::Pinned(_)
            | Op::Placeholder
            | Op::Custom(_) => None,
        }
    }

    /// The slack of each element of `value` before its last rounding.
    fn carried(&self, node: &Node, inputs: &[&Bounded], value: &Tensor) -> Result<Vec<f64>> {
        let slack_of = |input: &&Bounded| {
            input
                .slack
                .clone()
                .unwrap_or_else(|| Tensor::zeros(DType::F64, input.value.shape()))
        };
        let operand = |position: usize| inputs[position].intervals();
        let format = self.format(node.ty.dtype);
        let terms = |by| Terms::of_segments(by, inputs, node.ty.dtype, self.allows_drift);
        let is_grouped = matches!(
            node.op,
            Op::Gather(_) | Op::Put | Op::Reduce(..) | Op::Arg(..) | Op::Softmax(_) | Op::LogSoftmax(_)
        );
        let anything = || vec![f64::INFINITY; value.len()];
        if is_grouped && inputs.get(1).is_some_and(|index| index.has_slack()) {
            return Ok(anything());
        }
        Ok(match &node.op {
            Op::Reshape
            | Op::Detach
            | Op::Permute(_)
            | Op::Expand
            | Op::Slice(..)
            | Op::Unslice(..)
            | Op::Concat(_) => self
                .evaluate_as(DType::F64, node, inputs.iter().map(slack_of))?
                .to_vec(),
            Op::Gather(_) => {
                let operands = [slack_of(&inputs[0]), inputs[1].value.clone()];
                self.evaluate_as(DType::F64, node, operands.into_iter())?.to_vec()
            }
            Op::Put => {
                let operands = [slack_of(&inputs[0]), inputs[1].value.clone(), slack_of(&inputs[2])];
                self.evaluate_as(DType::F64, node, operands.into_iter())?.to_vec()
            }
            Op::Check(..) => slack_of(&inputs[0]).to_vec(),
            Op::Cast => pointwise::cast(&operand(0), inputs[0].value.dtype(), node.ty.dtype),
            Op::Unary(_) | Op::Binary(_) if !inputs[0].value.dtype().is_float() => pointwise::tainted(inputs),
            &Op::Unary(function) => pointwise::unary(function, &operand(0)),
            &Op::Binary(function) if function.is_comparison() && node.inputs[0] == node.inputs[1] => {
                operand(0).map(|x| f64::from(x.slack.is_infinite()))
            }
            &Op::Binary(function) => pointwise::binary(function, &operand(0), &operand(1)),
            Op::Select => pointwise::select(&operand(0), &operand(1), &operand(2)),
            Op::MatMul => sums::matmul(inputs[0], inputs[1], format, self.allows_drift),
            Op::Convolve(convolution) => windows::convolve(convolution, inputs, &node.ty, format, self.allows_drift),
            Op::MaxPool(windows) => windows::max_pool(windows, inputs[0], node.result),
            Op::Unpool(windows) => windows::unpool(windows, inputs[0], inputs[1], format),
            Op::Reduce(reduction, by) => terms(by).reduction(*reduction, value),
            &Op::Scan(reduction, axis) => {
                Terms::of_prefixes(axis, inputs[0], node.ty.dtype, self.allows_drift).reduction(reduction, value)
            }
            Op::Arg(reduction, by) => terms(by).arg(*reduction),
            Op::Softmax(by) => terms(by).softmax(floats(value)),
            Op::LogSoftmax(by) => terms(by).log_softmax(),
            &Op::Sort { axis, descending } => reductions::sort(inputs[0], axis, descending, node.result),
            Op::Custom(_) | Op::Loop(_) | Op::Pinned(_) => self.opaque(node, inputs, value)?,
            Op::PtrToIndex | Op::Fps(..) | Op::Neighbors(_) | Op::Uniform(_) => anything(),
            Op::Input(_) | Op::State(_) | Op::Constant(_) | Op::Iota | Op::Placeholder => {
                unreachable!("{} is exact", node.op)
            }
        })
    }

    /// For an op of many steps, whose roundings are not followed one by one.
    fn opaque(&self, node: &Node, inputs: &[&Bounded], value: &Tensor) -> Result<Vec<f64>> {
        let result = Bounded::exact(value.clone()).intervals();
        let moved = |direction: f64| {
            let shift = |input: &&Bounded| {
                if input.slack.is_none() {
                    return input.value.clone();
                }
                let shifted = input.intervals().map(|x| x.centre + direction * x.slack);
                Tensor::from_fn(input.value.shape(), |at| shifted[at])
            };
            let shifted: Vec<Tensor> = inputs.iter().map(shift).collect();
            let Ok(other) = self.unrounded(node, &shifted.iter().collect::<Vec<_>>()) else {
                return f64::INFINITY;
            };
            let distances = other
                .to_vec()
                .into_iter()
                .zip(0..)
                .map(|(other, at)| distance(other, result.at(at).centre));
            distances.fold(0.0, f64::max)
        };
        let has_slack = inputs.iter().any(|input| input.has_slack());
        let carried = if has_slack {
            CUSTOM_SENSITIVITY * moved(1.0).max(moved(-1.0))
        } else {
            0.0
        };
        let narrow = self.in_own_types(node, &inputs.iter().map(|input| &input.value).collect::<Vec<_>>())?;
        let strays = narrow
            .to_vec()
            .into_iter()
            .zip(0..)
            .map(|(own, at)| distance(own, result.at(at).centre));
        let carried = carried + OPAQUE_MARGIN * strays.fold(0.0, f64::max);
        let dtype = node.ty.dtype;
        if !dtype.is_float() {
            return Ok(vec![carried; value.len()]);
        }
        let largest = result.map(Interval::magnitude).into_iter().fold(0.0, f64::max);
        let share = CUSTOM_SHARE
            * if dtype == DType::F64 && !has_custom_op(node) {
                f64::from(f32::EPSILON)
            } else {
                1.0
            };
        Ok(result.map(|y| carried + ulp(dtype, y.magnitude()) + share * largest))
    }
}

fn has_custom_op(node: &Node) -> bool {
    match &node.op {
        Op::Loop(region) => region.body.nodes.iter().any(has_custom_op),
        op => matches!(op, Op::Custom(_)),
    }
}

/// How far apart two numbers are. An infinity or NaN is at no distance from itself, and infinitely far from others.
pub fn distance(a: f64, b: f64) -> f64 {
    match (a - b).abs() {
        _ if a == b || a.is_nan() && b.is_nan() => 0.0,
        gap if gap.is_nan() => f64::INFINITY,
        gap => gap,
    }
}
