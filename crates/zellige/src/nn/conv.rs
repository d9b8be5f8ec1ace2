//! Graph convolutions. `edge_index` is `[2, edges]`, and messages go from its first row to its second.

use super::{Linear, Mlp, dropout, require};
use crate::ops::{arange, concat, index_select, ones, scatter_mean, scatter_softmax, scatter_sum, where_};
use crate::{DType, Parameter, Tensor, Value, Weights, scope};

/// The sources and the destinations.
fn ends(x: Value, edge_index: Value) -> [Value; 2] {
    let fits = x.rank() == 2 && edge_index.rank() == 2 && edge_index.size(0) == 2;
    require(fits, "convolution", || {
        format!(
            "x is {} and edge_index is {}, not [nodes, features] and [2, edges]",
            x.ty(),
            edge_index.ty()
        )
    });
    [0, 1].map(|row| edge_index.select(0, row))
}

/// The ends with a loop added for each node, and which edges count: a loop that was there already does not.
fn with_self_loops(x: Value, edge_index: Value) -> ([Value; 2], Value) {
    let [src, dst] = ends(x, edge_index);
    let loops = arange(src.dtype(), x.size(0));
    (
        [src, dst].map(|end| concat(&[end, loops], 0)),
        concat(&[src.ne(dst), ones(DType::Bool, &[x.size(0)])], 0),
    )
}

/// Kipf and Welling's convolution, with self loops and symmetric normalisation.
#[derive(Clone, Debug)]
pub struct GcnConv {
    name: String,
    /// `[outputs, inputs]`
    pub weight: Parameter,
    /// `[outputs]`
    pub bias: Parameter,
}

impl GcnConv {
    /// A layer with Glorot's first values.
    pub fn new(weights: &Weights, name: &str, inputs: usize, outputs: usize) -> Self {
        let weight = weights.glorot(&format!("{name}.weight"), outputs, inputs);
        Self {
            name: name.into(),
            weight,
            bias: weights.zeros(&format!("{name}.bias"), &[outputs]),
        }
    }

    /// Applies the layer.
    #[track_caller]
    pub fn forward(&self, x: Value, edge_index: Value) -> Value {
        scope(&self.name, || {
            let (([src, dst], counts), nodes) = (with_self_loops(x, edge_index), x.size(0));
            let counts = counts.cast(x.dtype().widened());
            let scale = scatter_sum(counts, dst, 0, nodes).sqrt().reciprocal();
            let norm = (index_select(scale, 0, src) * index_select(scale, 0, dst) * counts).cast(x.dtype());
            let h = x.matmul(self.weight.value().transpose(0, 1));
            scatter_sum(index_select(h, 0, src) * norm.unsqueeze(1), dst, 0, nodes) + &self.bias
        })
    }
}

/// Graph attention, with self loops and the heads side by side.
#[derive(Clone, Debug)]
pub struct GatConv {
    name: String,
    /// `[heads * outputs, inputs]`
    pub weight: Parameter,
    /// `[heads, outputs]`, for the source of an edge.
    pub attention_src: Parameter,
    /// `[heads, outputs]`, for its destination.
    pub attention_dst: Parameter,
    /// `[heads * outputs]`
    pub bias: Parameter,
    dropout: f64,
}

impl GatConv {
    /// A layer with Glorot's first values, and `outputs` features for each head.
    pub fn new(weights: &Weights, name: &str, inputs: usize, outputs: usize, heads: usize) -> Self {
        Self {
            name: name.into(),
            weight: weights.glorot(&format!("{name}.weight"), heads * outputs, inputs),
            attention_src: weights.glorot(&format!("{name}.attention_src"), heads, outputs),
            attention_dst: weights.glorot(&format!("{name}.attention_dst"), heads, outputs),
            bias: weights.zeros(&format!("{name}.bias"), &[heads * outputs]),
            dropout: 0.0,
        }
    }

    /// In training, drops each attention coefficient with this probability.
    pub fn dropout(self, dropout: f64) -> Self {
        Self { dropout, ..self }
    }

    /// Applies the layer.
    #[track_caller]
    pub fn forward(&self, x: Value, edge_index: Value) -> Value {
        scope(&self.name, || {
            let (([src, dst], counts), nodes) = (with_self_loops(x, edge_index), x.size(0));
            let per_head = [&[nodes], self.attention_src.get().shape()].concat();
            let h = x.matmul(self.weight.value().transpose(0, 1)).reshape(&per_head);
            let score = |attention: &Parameter, end| index_select((h * attention).sum(-1), 0, end);
            let logits = (score(&self.attention_src, src) + score(&self.attention_dst, dst)).leaky_relu(0.2);
            // Finite, so that it cannot set off the trap for infinities.
            let never = if x.dtype() == DType::F16 { -6e4 } else { -1e30 };
            let attention = dropout(
                scatter_softmax(where_(counts.unsqueeze(1), logits, never), dst, 0, nodes),
                self.dropout,
            );
            scatter_sum(index_select(h, 0, src) * attention.unsqueeze(-1), dst, 0, nodes).flatten(1) + &self.bias
        })
    }
}

/// GraphSAGE with mean aggregation.
#[derive(Clone, Debug)]
pub struct SageConv {
    name: String,
    /// The layer on the mean of a node's neighbours.
    pub neighbors: Linear,
    /// The layer on the node itself.
    pub root: Linear,
}

impl SageConv {
    /// A layer with torch's first values.
    pub fn new(weights: &Weights, name: &str, inputs: usize, outputs: usize) -> Self {
        let neighbors = Linear::new(weights, &format!("{name}.neighbors"), inputs, outputs);
        Self {
            name: name.into(),
            neighbors,
            root: Linear::without_bias(weights, &format!("{name}.root"), inputs, outputs),
        }
    }

    /// Applies the layer.
    #[track_caller]
    pub fn forward(&self, x: Value, edge_index: Value) -> Value {
        let [src, dst] = ends(x, edge_index);
        let mean = scope(&self.name, || scatter_mean(index_select(x, 0, src), dst, 0, x.size(0)));
        self.neighbors.forward(mean) + self.root.forward(x)
    }
}

/// The graph isomorphism network's layer: an MLP on `1 + eps` times a node plus the sum of its neighbours.
#[derive(Clone, Debug)]
pub struct GinConv {
    name: String,
    /// The layers on the sum.
    pub mlp: Mlp,
    /// `[1]`. It starts at 0, and is saved and loaded but not trained.
    pub eps: Parameter,
}

impl GinConv {
    /// A layer whose MLP has these `sizes`, from the inputs on.
    pub fn new(weights: &Weights, name: &str, sizes: &[usize]) -> Self {
        Self {
            name: name.into(),
            mlp: Mlp::new(weights, &format!("{name}.nn"), sizes),
            eps: weights.buffer(&format!("{name}.eps"), Tensor::from([0f32])),
        }
    }

    /// Applies the layer.
    #[track_caller]
    pub fn forward(&self, x: Value, edge_index: Value) -> Value {
        let [src, dst] = ends(x, edge_index);
        let sum = scope(&self.name, || {
            let own = x * (self.eps.value() + 1.0).cast(x.dtype());
            own + scatter_sum(index_select(x, 0, src), dst, 0, x.size(0))
        });
        self.mlp.forward(sum)
    }
}
