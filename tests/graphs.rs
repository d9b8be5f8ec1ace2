//! Graph networks of any size, for the tests of fitting and of advice.

use zellige::prelude::*;

use crate::support::random;

const CLASSES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Network {
    Gcn,
    Gat,
    Sage,
    /// A filter that is an MLP of each edge's length.
    SchNet,
}

#[derive(Clone, Copy, Debug)]
pub struct Sizes {
    pub nodes: usize,
    pub edges: usize,
    pub features: usize,
    pub width: usize,
}

impl Sizes {
    /// The features, the edges and the labels.
    pub fn inputs(self, dtype: DType) -> [Tensor; 3] {
        [
            random(&[self.nodes, self.features], 1).cast(dtype),
            Tensor::random_index(&[2, self.edges], self.nodes, 2),
            Tensor::random_index(&[self.nodes], CLASSES, 3),
        ]
    }
}

type Layer = Box<dyn Fn(Value, Value) -> Value + Send>;

impl Network {
    fn layer(self, weights: &Weights, inputs: usize, outputs: usize) -> Layer {
        match self {
            Self::Gcn => {
                let conv = nn::GcnConv::new(weights, "conv", inputs, outputs);
                Box::new(move |x, edges| conv.forward(x, edges))
            }
            Self::Gat => {
                let conv = nn::GatConv::new(weights, "conv", inputs, outputs / CLASSES, CLASSES);
                Box::new(move |x, edges| conv.forward(x, edges))
            }
            Self::Sage => {
                let conv = nn::SageConv::new(weights, "conv", inputs, outputs);
                Box::new(move |x, edges| conv.forward(x, edges))
            }
            Self::SchNet => {
                let filter = nn::Mlp::new(weights, "filter", &[1, outputs, outputs]);
                let linear = nn::Linear::new(weights, "linear", inputs, outputs);
                Box::new(move |x, edges| {
                    let [from, to] = [0, 1].map(|row| edges.select(0, row));
                    let place = x.slice(1, 0..1).detach();
                    let length = (index_select(place, 0, from) - index_select(place, 0, to)).abs();
                    let messages = index_select(linear.forward(x), 0, from) * filter.forward(length);
                    scatter_mean(messages, to, 0, x.size(0))
                })
            }
        }
    }

    /// Two layers that classify the nodes.
    pub fn trainer(self, sizes: Sizes, dtype: DType, options: Options) -> Model<'static> {
        let weights = Weights::seeded(0).with_dtype(dtype);
        let first = self.layer(&weights, sizes.features, sizes.width);
        let last = self.layer(&weights, sizes.width, CLASSES);
        let loss = move |[x, edges, y]: [Value; 3]| nn::cross_entropy(last(first(x, edges).relu(), edges), y, None);
        training_model(loss, Optimizer::adam(&weights, 0.01)).with_options(options)
    }
}

/// A chip with few tiles, so that small models fill it.
pub fn tiles(count: usize) -> Options {
    Options::new().target(Target::default().with_tiles(count))
}
