//! Deep graph networks, with a hook after each layer.

use zellige::prelude::*;

pub const LAYERS: usize = 8;
const NODES: usize = 24;
const EDGES: usize = 72;
const WIDTH: usize = 8;

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Gcn,
    Gat,
    Gin,
    SchNet,
}

pub const KINDS: [Kind; 4] = [Kind::Gcn, Kind::Gat, Kind::Gin, Kind::SchNet];

/// From the features, the edges and the positions to new features.
type Layer = Box<dyn Fn([Value; 3]) -> Value + Send + Sync>;

pub struct Network {
    pub weights: Weights,
    layers: Vec<Layer>,
}

fn schnet(weights: &Weights, name: &str) -> Layer {
    const CUTOFF: f64 = 4.0;
    let linear = |part: &str| nn::Linear::new(weights, &format!("{name}.{part}"), WIDTH, WIDTH);
    let [filter, before, after] = ["filter", "before", "after"].map(linear);
    let shifted_softplus = |x: Value| x.softplus() - 2f64.ln();
    Box::new(move |[x, edges, positions]| {
        let [src, dst] = [0, 1].map(|row| edges.select(0, row));
        let offsets = index_select(positions, 0, src) - index_select(positions, 0, dst);
        let lengths = offsets.square().sum(1).sqrt().unsqueeze(1);
        let gaussians = (-(lengths - arange(x.dtype(), WIDTH) * 0.5).square()).exp();
        let envelope = ((lengths * (std::f64::consts::PI / CUTOFF)).cos() + 1.0) * 0.5;
        let messages = index_select(before.forward(x), 0, src) * shifted_softplus(filter.forward(gaussians)) * envelope;
        x + after.forward(shifted_softplus(scatter_sum(messages, dst, 0, NODES)))
    })
}

impl Kind {
    fn layer(self, weights: &Weights, name: &str) -> Layer {
        match self {
            Self::Gcn => {
                let conv = nn::GcnConv::new(weights, name, WIDTH, WIDTH);
                Box::new(move |[x, edges, _]| conv.forward(x, edges).relu() + x)
            }
            Self::Gat => {
                let conv = nn::GatConv::new(weights, name, WIDTH, WIDTH / 2, 2);
                Box::new(move |[x, edges, _]| conv.forward(x, edges).elu(1.0))
            }
            Self::Gin => {
                let conv = nn::GinConv::new(weights, name, &[WIDTH; 3]);
                Box::new(move |[x, edges, _]| conv.forward(x, edges).tanh())
            }
            Self::SchNet => schnet(weights, name),
        }
    }
}

impl Network {
    pub fn new(kind: Kind, dtype: DType) -> Self {
        let weights = Weights::seeded(1).with_dtype(dtype);
        let layers = (0..LAYERS)
            .map(|nth| kind.layer(&weights, &format!("layer{nth}")))
            .collect();
        Self { weights, layers }
    }

    pub fn inputs(&self, seed: u64) -> [Tensor; 3] {
        let floats =
            |shape: &[usize], stream| Tensor::uniform(shape, -1.0, 1.0, 3 * seed + stream).cast(self.weights.dtype());
        [
            floats(&[NODES, WIDTH], 0),
            Tensor::random_index(&[2, EDGES], NODES, 3 * seed + 1),
            floats(&[NODES, 3], 2),
        ]
    }

    pub fn loss(&self, [x, edges, positions]: [Value; 3], after_layer: impl Fn(usize, Value) -> Value) -> Value {
        let apply = |x, (nth, layer): (usize, &Layer)| after_layer(nth, layer([x, edges, positions]));
        (self.layers.iter().enumerate().fold(x, apply).tanh() - x)
            .square()
            .sum(..)
    }
}
