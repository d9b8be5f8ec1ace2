//! Activations that are more than one of the graph's ops.

use zellige_graph::Value;
use zellige_graph::ops::where_;

use super::{Args, Built, ensure, single};
use crate::error::Problem;
use crate::node::Node;

/// ONNX's defaults, which it states as f32.
const SELU_ALPHA: f32 = 1.673_263_2;
const SELU_GAMMA: f32 = 1.050_701;

pub fn with_alpha(node: &mut Node<'_, '_>, default_alpha: f64, function: fn(Value, f64) -> Value) -> Built {
    let alpha = node.float("alpha")?.unwrap_or(default_alpha);
    single(move |x| function(x[0], alpha))
}

pub fn celu(x: Value, alpha: f64) -> Value {
    x.widened(|x| where_(x.gt(0.0), x, (x.minimum(0.0) / alpha).expm1() * alpha))
}

pub fn swish(x: Value, alpha: f64) -> Value {
    x.widened(|x| x * (x * alpha).sigmoid())
}

pub fn thresholded_relu(x: Value, alpha: f64) -> Value {
    where_(x.gt(alpha), x, 0.0)
}

pub fn selu(node: &mut Node<'_, '_>) -> Built {
    let alpha = node.float("alpha")?.unwrap_or(SELU_ALPHA.into());
    let gamma = node.float("gamma")?.unwrap_or(SELU_GAMMA.into());
    single(move |x| x[0].widened(|x| x.elu(alpha) * gamma))
}

pub fn gelu(node: &mut Node<'_, '_>) -> Built {
    match node.string("approximate")?.as_deref() {
        None | Some("none") => single(|x| x[0].gelu()),
        Some("tanh") => single(|x| x[0].gelu_tanh()),
        Some(other) => Err(Problem::Unsupported(format!("the approximation {other:?} of Gelu"))),
    }
}

fn ramp(x: Value, slope: f64, offset: f64) -> Value {
    (x * slope + offset).clamp(0.0, 1.0)
}

pub fn hard_sigmoid(node: &mut Node<'_, '_>) -> Built {
    let alpha = node.float("alpha")?.unwrap_or(0.2);
    let beta = node.float("beta")?.unwrap_or(0.5);
    single(move |x| x[0].widened(|x| ramp(x, alpha, beta)))
}

pub fn hard_swish(x: &Args) -> Value {
    x[0].widened(|x| x * ramp(x, 1.0 / 6.0, 0.5))
}

pub fn mish(x: &Args) -> Value {
    x[0].widened(|x| x * x.softplus().tanh())
}

pub fn prelu(x: &Args) -> Value {
    where_(x[0].lt(0), x[0] * x[1].expand(&x[0].shape()), x[0])
}

/// Outside training mode it drops nothing.
pub fn dropout(node: &mut Node<'_, '_>) -> Built {
    if node.opset < 12 {
        node.float("ratio")?;
    }
    node.since(12, |node| node.int("seed"))?;
    let outputs = node.proto.output.len();
    Ok(Box::new(move |x| {
        let is_on = |mode: Value| mode.to_constant().to_vec::<f64>().iter().any(|&flag| flag != 0.0);
        ensure!(
            !x.optional(2).is_some_and(is_on),
            "it is in training mode; export the model after eval()"
        );
        let kept = zellige_graph::ops::ones(zellige_data::DType::Bool, &x[0].shape());
        [x[0], kept].into_iter().take(outputs).collect()
    }))
}
