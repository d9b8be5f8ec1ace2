//! Arithmetic that is more than one of the graph's ops.

use zellige_data::DType;
use zellige_graph::Value;
use zellige_graph::ops::where_;

use super::{Args, Built, ensure, single};
use crate::node::Node;

pub fn activation(node: &mut Node<'_, '_>, default_alpha: f64, function: fn(Value, f64) -> Value) -> Built {
    let alpha = node.float("alpha")?.unwrap_or(default_alpha);
    single(move |x| function(x[0], alpha))
}

pub fn cast(node: &mut Node<'_, '_>) -> Built {
    // These two only bear on casts to 8-bit floats, which `dtype` refuses.
    node.since(19, |node| node.int("saturate"))?;
    node.since(24, |node| node.string("round_mode"))?;
    let to = crate::weights::dtype(node.required("to", Node::int)?)?;
    single(move |x| x[0].cast(to))
}

/// The upper bound wins where the two cross, and NaN passes through.
pub fn clip(x: &Args) -> Value {
    let raised = x.optional(1).map_or(x[0], |low| where_(x[0].lt(low), low, x[0]));
    x.optional(2)
        .map_or(raised, |high| where_(raised.gt(high), high, raised))
}

/// The result has the base's type, and is computed in one that holds both operands.
pub fn pow(x: &Args) -> Value {
    let (base, exponent) = (x[0].dtype(), x[1].dtype());
    let common = match (base.is_float(), exponent.is_float()) {
        _ if base == exponent => base,
        (false, false) => DType::I64,
        (true, _) if exponent != DType::F64 => base.widened(),
        _ => DType::F64,
    };
    x[0].cast(common).pow(x[1].cast(common)).cast(base)
}

pub fn gemm(node: &mut Node<'_, '_>) -> Built {
    let (alpha, beta) = (node.float("alpha")?.unwrap_or(1.0), node.float("beta")?.unwrap_or(1.0));
    let (flip_a, flip_b) = (
        node.flag("transA")?.unwrap_or(false),
        node.flag("transB")?.unwrap_or(false),
    );
    let any_rank = node.opset >= 29;
    single(move |x| {
        let are_matrices = x[1].rank() == 2 && (any_rank || x[0].rank() == 2);
        ensure!(are_matrices, "{} and {} must be matrices", x[0].ty(), x[1].ty());
        let oriented = |side: Value, flip| {
            if flip && side.rank() > 1 {
                side.transpose(-2, -1)
            } else {
                side
            }
        };
        let scaled = |term: Value, factor: f64| if factor == 1.0 { term } else { term * factor };
        let product = scaled(oriented(x[0], flip_a).matmul(oriented(x[1], flip_b)), alpha);
        match x.optional(2) {
            Some(bias) if beta != 0.0 => product + scaled(bias, beta).expand(&product.shape()),
            _ => product,
        }
    })
}
