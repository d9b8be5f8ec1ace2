//! Arithmetic that is more than one of the graph's ops.

use zellige_data::DType;
use zellige_graph::Value;
use zellige_graph::ops::where_;

use super::{Args, Built, ensure, single};
use crate::error::Problem;
use crate::node::Node;

/// Takes the attributes that only bear on casts to 8-bit floats, which are refused.
fn ignore_rounding(node: &mut Node<'_, '_>) -> Result<(), Problem> {
    node.since(19, |node| node.int("saturate"))?;
    node.since(24, |node| node.string("round_mode"))?;
    Ok(())
}

pub fn cast_like(node: &mut Node<'_, '_>) -> Built {
    ignore_rounding(node)?;
    single(|x| x[0].cast(x[1].dtype()))
}

pub fn cast(node: &mut Node<'_, '_>) -> Built {
    ignore_rounding(node)?;
    let to = crate::weights::dtype(node.required("to", Node::int)?)?;
    single(move |x| x[0].cast(to))
}

pub fn modulo(node: &mut Node<'_, '_>) -> Built {
    match node.flag("fmod")? {
        Some(true) => single(|x| x[0].fmod(x[1])),
        Some(false) | None => single(|x| x[0].remainder(x[1])),
    }
}

pub fn is_infinite(node: &mut Node<'_, '_>) -> Built {
    let detects_negative = node.flag("detect_negative")?.unwrap_or(true);
    let detects_positive = node.flag("detect_positive")?.unwrap_or(true);
    single(move |x| match (detects_negative, detects_positive) {
        (true, true) => x[0].abs().eq(f64::INFINITY),
        (true, false) => x[0].eq(f64::NEG_INFINITY),
        (false, true) => x[0].eq(f64::INFINITY),
        (false, false) => zellige_graph::ops::zeros(DType::Bool, &x[0].shape()),
    })
}

pub fn sum(x: &Args) -> Value {
    x.all().skip(1).fold(x[0], Value::plus)
}

pub fn mean(x: &Args) -> Value {
    sum(x) / x.all().count() as i64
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
    if base.is_float() && exponent.is_integer() {
        return whole_power(x[0].cast(common), x[1]).cast(base);
    }
    x[0].cast(common).pow(x[1].cast(common)).cast(base)
}

/// A large integer is even once it is a float, so there the sign comes from the integer itself.
fn whole_power(base: Value, exponent: Value) -> Value {
    let digits = match base.dtype() {
        DType::F64 => f64::MANTISSA_DIGITS,
        _ => f32::MANTISSA_DIGITS,
    };
    let exact_below = (1u64 << digits) as f64;
    let rounded = exponent.cast(base.dtype());
    let is_small = |exponent: &f64| exponent.abs() < exact_below;
    if exponent.is_constant() && exponent.unexpanded().to_constant().to_vec().iter().all(is_small) {
        return base.pow(rounded);
    }
    let affected = where_(rounded.abs().ge(exact_below), base, 1.0).detach();
    // The reciprocal tells -0 from 0.
    let is_negative = affected.lt(0.0) | affected.reciprocal().lt(0.0);
    let is_odd = (exponent.floor_div(2) * 2).ne(exponent);
    let power = where_(is_negative, -base, base).pow(rounded);
    where_(is_negative & is_odd, -power, power)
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
        let dtype = x[0].dtype();
        let bias = x.optional(2).filter(|_| beta != 0.0);
        for other in bias.into_iter().chain([x[1]]) {
            ensure!(
                other.dtype() == dtype,
                "{} and {} differ in type",
                x[0].ty(),
                other.ty()
            );
        }
        // Only the result is rounded: a product past f16's range may be scaled back, and integers by a fraction.
        let sum_type = match dtype {
            _ if alpha == 1.0 && beta == 1.0 => dtype,
            _ if dtype.is_float() => dtype.widened(),
            _ if alpha.fract() == 0.0 && beta.fract() == 0.0 => dtype,
            _ => DType::F64,
        };
        let scaled = |term: Value, factor: f64| match term.cast(sum_type) {
            term if factor == 1.0 => term,
            term => term * factor,
        };
        let product_type = if dtype.is_float() { sum_type } else { dtype };
        let left = oriented(x[0].cast(product_type), flip_a);
        let right = oriented(x[1].cast(product_type), flip_b);
        let product = scaled(left.matmul(right), alpha);
        let sum = bias.map_or(product, |bias| product + scaled(bias, beta).expand(&product.shape()));
        sum.cast(dtype)
    })
}
