//! Dense layers.

use crate::{Parameter, Value, Weights, scope};

/// `x W' + b` along the last axis, with torch's first values.
#[derive(Clone, Debug)]
pub struct Linear {
    name: String,
    /// `[outputs, inputs]`
    pub weight: Parameter,
    /// `[outputs]`
    pub bias: Option<Parameter>,
}

impl Linear {
    /// A layer with a bias.
    pub fn new(weights: &Weights, name: &str, inputs: usize, outputs: usize) -> Self {
        let layer = Self::without_bias(weights, name, inputs, outputs);
        Self {
            bias: Some(weights.uniform(&format!("{name}.bias"), &[outputs], bound(inputs))),
            ..layer
        }
    }

    /// A layer without one.
    pub fn without_bias(weights: &Weights, name: &str, inputs: usize, outputs: usize) -> Self {
        Self {
            name: name.into(),
            weight: weights.uniform(&format!("{name}.weight"), &[outputs, inputs], bound(inputs)),
            bias: None,
        }
    }

    /// Applies the layer.
    #[track_caller]
    pub fn forward(&self, x: Value) -> Value {
        scope(&self.name, || {
            let product = x.matmul(self.weight.value().transpose(0, 1));
            self.bias.as_ref().map_or(product, |bias| product + bias)
        })
    }
}

fn bound(inputs: usize) -> f32 {
    (inputs.max(1) as f32).sqrt().recip()
}

/// Linear layers with a ReLU between each two.
#[derive(Clone, Debug)]
pub struct Mlp {
    /// The layers, in order.
    pub layers: Vec<Linear>,
}

impl Mlp {
    /// A layer from each of `sizes` to the next.
    pub fn new(weights: &Weights, name: &str, sizes: &[usize]) -> Self {
        Self {
            layers: sizes
                .windows(2)
                .enumerate()
                .map(|(nth, pair)| Linear::new(weights, &format!("{name}.{nth}"), pair[0], pair[1]))
                .collect(),
        }
    }

    /// Applies the layers.
    pub fn forward(&self, x: Value) -> Value {
        self.layers
            .iter()
            .enumerate()
            .fold(x, |x, (nth, layer)| layer.forward(if nth == 0 { x } else { x.relu() }))
    }
}
