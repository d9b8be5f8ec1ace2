//! How far rounding may move each result on a machine that computes in the graph's own types.
//!
//! A sum of `n` terms gets `eps * (log2(n) * sum(|x|) + sqrt(n) * |sum(x)|)`, which allows any order of adding
//! and is far below one term. Every other op gets a few units in its last place, plus the effect of its inputs'
//! slack, so that cancellation later in a model is allowed for.

use zellige_data::{Binary, DType, Reduction};
use zellige_graph::{Grouping, Node, Op, Origin, Result, Tensor, Type};

use crate::elementwise::{float_binary, float_unary};
use crate::segments::Slots;

/// A value, and how far from it a correct machine may be.
#[derive(Clone, Debug)]
pub struct Bounded {
    /// The value.
    pub value: Tensor,
    /// An f64 allowance for each element, or nothing if the value is exact.
    pub slack: Option<Tensor>,
}

impl Bounded {
    /// A value that no rounding has touched.
    pub fn exact(value: Tensor) -> Self {
        Self { value, slack: None }
    }

    fn slack(&self) -> Tensor {
        self.slack
            .clone()
            .unwrap_or_else(|| Tensor::zeros(DType::F64, self.value.shape()))
    }

    fn parts(&self) -> (Vec<f64>, Vec<f64>) {
        (self.value.to_vec(), self.slack().to_vec())
    }
}

pub fn evaluate(origin: &Origin, node: &Node, inputs: &[&Bounded]) -> Result<Bounded> {
    let values: Vec<&Tensor> = inputs.iter().map(|input| &input.value).collect();
    let value = crate::evaluate(origin, node, &values)?;
    let all_exact = inputs.iter().all(|input| input.slack.is_none());
    let moved = |operands: &[Tensor]| {
        let node = Node {
            ty: Type::new(DType::F64, &node.ty.shape),
            ..node.clone()
        };
        crate::evaluate(origin, &node, &operands.iter().collect::<Vec<_>>())
    };
    let rounds = matches!(
        node.op,
        Op::Unary(_) | Op::Binary(_) | Op::Cast | Op::MatMul | Op::Reduce(..) | Op::Softmax(_) | Op::LogSoftmax(_)
    );
    if all_exact && !(rounds && node.ty.dtype.is_float()) {
        return Ok(Bounded::exact(value));
    }
    let eps = node.ty.dtype.widened().epsilon();
    let carried = match &node.op {
        Op::Reshape | Op::Detach | Op::Permute(_) | Op::Expand | Op::Slice(..) | Op::Unslice(..) | Op::Concat(_) => {
            moved(&inputs.iter().map(|input| input.slack()).collect::<Vec<_>>())?.to_vec()
        }
        Op::Gather(_) => moved(&[inputs[0].slack(), values[1].clone()])?.to_vec(),
        Op::Cast | Op::Check(..) => inputs[0].parts().1,
        &Op::Unary(function) => perturbed(inputs, |x| float_unary(function, x[0])),
        &Op::Binary(function) => perturbed(inputs, |x| float_binary(function, x[0], x[1])),
        Op::Select => select(inputs),
        Op::MatMul => {
            let magnitude = |input: &Bounded| map(&input.value, f64::abs);
            let terms = moved(&[magnitude(inputs[0]), magnitude(inputs[1])])?.to_vec::<f64>();
            let from_a = moved(&[inputs[0].slack(), magnitude(inputs[1])])?.to_vec::<f64>();
            let from_b = moved(&[magnitude(inputs[0]), inputs[1].slack()])?.to_vec::<f64>();
            let (sums, k) = (value.to_vec::<f64>(), values[0].shape()[2] as f64);
            (0..sums.len())
                .map(|i| from_a[i] + from_b[i] + eps * sum_error(k, terms[i], sums[i]))
                .collect()
        }
        &Op::Reduce(reduction, ref by) => reduce(reduction, by, inputs, &value.to_vec(), eps),
        Op::Softmax(by) | Op::LogSoftmax(by) => {
            let slots = slots(by, inputs);
            let ((src, slack), y) = (inputs[0].parts(), value.to_vec::<f64>());
            let (shifts, counts, max) = (slots.max(&slack), slots.sum(|_, _| 1.0), slots.max(&src));
            slots.map(|i, slot| {
                let of_log = slack[i] + shifts[slot] + eps * (max[slot] - src[i] + sum_error(counts[slot], 1.0, 1.0));
                if matches!(node.op, Op::Softmax(_)) {
                    y[i] * of_log
                } else {
                    of_log
                }
            })
        }
        // A user's op is taken to pass on no more than its inputs' worst slack.
        Op::Custom(_) => vec![inputs.iter().flat_map(|input| input.parts().1).fold(0.0, f64::max); value.len()],
        _ => return Ok(Bounded::exact(value)),
    };
    let last_place = if rounds { 2.0 * node.ty.dtype.epsilon() } else { 0.0 };
    let elements = value.to_vec::<f64>();
    let slack = Tensor::from_fn(value.shape(), |i| {
        finite_or_zero(carried[i]) + finite_or_zero(last_place * elements[i].abs())
    });
    Ok(Bounded {
        value,
        slack: Some(slack),
    })
}

/// An infinite or NaN element must match exactly, and must not excuse any other.
fn finite_or_zero(slack: f64) -> f64 {
    if slack.is_finite() { slack } else { 0.0 }
}

fn map(tensor: &Tensor, function: fn(f64) -> f64) -> Tensor {
    let elements = tensor.to_vec::<f64>();
    Tensor::from_fn(tensor.shape(), |i| function(elements[i]))
}

fn slots(by: &Grouping, inputs: &[&Bounded]) -> Slots {
    Slots::new(by, inputs[0].value.shape(), inputs.get(1).map(|index| &index.value))
}

/// In units of epsilon.
fn sum_error(count: f64, magnitudes: f64, sum: f64) -> f64 {
    count.max(1.0).log2() * magnitudes + count.sqrt() * sum.abs()
}

/// How far a function of up to two elements moves when each moves by its slack.
fn perturbed(inputs: &[&Bounded], function: impl Fn([f64; 2]) -> f64) -> Vec<f64> {
    let parts: Vec<_> = inputs.iter().map(|input| input.parts()).collect();
    let element = |i: usize| {
        let at = [parts[0].0[i], parts[parts.len() - 1].0[i]];
        let shift = |input: usize, by: f64| {
            let mut moved = at;
            moved[input] += by;
            finite_or_zero((function(moved) - function(at)).abs())
        };
        let moving = parts.iter().enumerate().filter(|(_, part)| part.1[i] > 0.0);
        moving
            .map(|(input, part)| shift(input, part.1[i]).max(shift(input, -part.1[i])))
            .sum()
    };
    (0..parts[0].0.len()).map(element).collect()
}

/// A condition with slack may go either way.
fn select(inputs: &[&Bounded]) -> Vec<f64> {
    let [mask, yes, no] = [0, 1, 2].map(|input| inputs[input].parts());
    let element = |i: usize| match (mask.1[i] > 0.0, mask.0[i] != 0.0) {
        (true, _) => (yes.0[i] - no.0[i]).abs() + yes.1[i] + no.1[i],
        (false, true) => yes.1[i],
        (false, false) => no.1[i],
    };
    (0..mask.0.len()).map(element).collect()
}

fn reduce(reduction: Reduction, by: &Grouping, inputs: &[&Bounded], result: &[f64], eps: f64) -> Vec<f64> {
    let slots = slots(by, inputs);
    let (src, slack) = inputs[0].parts();
    let counts = slots.sum(|_, _| 1.0);
    let (out, out_slack) = inputs
        .get(2)
        .map_or_else(|| (vec![0.0; counts.len()], vec![0.0; counts.len()]), |out| out.parts());
    let per_slot = |slot_slack: &dyn Fn(usize) -> f64| (0..counts.len()).map(slot_slack).collect();
    match reduction {
        Reduction::Sum | Reduction::Mean => {
            let (magnitudes, sums, carried) = (
                slots.sum(|i, _| src[i].abs()),
                slots.sum(|i, _| src[i]),
                slots.sum(|i, _| slack[i]),
            );
            per_slot(&|slot| {
                let error = eps * (sum_error(counts[slot], magnitudes[slot], sums[slot]) + out[slot].abs());
                (carried[slot] + out_slack[slot] + error)
                    / if reduction == Reduction::Mean {
                        counts[slot].max(1.0)
                    } else {
                        1.0
                    }
            })
        }
        Reduction::Mul => {
            let relative = slots.sum(|i, _| finite_or_zero(slack[i] / src[i].abs()));
            let of_out = |slot: usize| finite_or_zero(out_slack[slot] / out[slot].abs());
            per_slot(&|slot| {
                result[slot].abs() * (relative[slot] + of_out(slot) + eps * sum_error(counts[slot], 1.0, 1.0))
            })
        }
        _ => {
            let worst = slots.max(&slack);
            let scale = |slot: usize| match reduction {
                Reduction::LogSumExp => 1.0,
                Reduction::Std { .. } => result[slot],
                _ => 0.0,
            };
            let spread = if matches!(reduction, Reduction::Std { .. }) {
                2.0
            } else {
                1.0
            };
            per_slot(&|slot| {
                float_binary(Binary::Max, spread * worst[slot], out_slack[slot])
                    + eps * scale(slot) * sum_error(counts[slot], 1.0, 1.0)
            })
        }
    }
}
