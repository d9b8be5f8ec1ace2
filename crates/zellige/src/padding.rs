//! Mini-batches of graphs, padded to one size so that an epoch compiles once.

use crate::{Error, Result, Tensor};

/// The size that every mini-batch is padded to. The last node and the last graph are kept for padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FixedSize {
    /// The rows of `x`.
    pub nodes: usize,
    /// The columns of `edge_index`.
    pub edges: usize,
    /// The segments of `batch`.
    pub graphs: usize,
}

/// Several graphs as one. Padding edges join only padding nodes, which belong to the last graph, so that padding
/// changes no result of a real node or graph, even if it holds NaN. [`masked`](crate::nn::masked) keeps such rows out
/// of the weights' gradients too.
#[derive(Clone, Debug)]
pub struct PaddedBatch {
    /// The node features, and zeros.
    pub x: Tensor,
    /// The i64 edges, `[2, edges]`.
    pub edge_index: Tensor,
    /// The graph of each node, sorted.
    pub batch: Tensor,
    /// Which nodes are real.
    pub node_mask: Tensor,
    /// Which edges are real.
    pub edge_mask: Tensor,
    /// Which graphs are real.
    pub graph_mask: Tensor,
}

impl FixedSize {
    /// A size that holds any `batch_size` of some graphs, each given as (`x`, `edge_index`).
    pub fn for_batches<'a>(graphs: impl IntoIterator<Item = (&'a Tensor, &'a Tensor)>, batch_size: usize) -> Self {
        let (nodes, edges): (Vec<_>, Vec<_>) = graphs
            .into_iter()
            .map(|(x, edges)| (x.shape().first().copied().unwrap_or(0), edges.len() / 2))
            .unzip();
        let largest = |mut sizes: Vec<usize>| {
            sizes.sort_unstable();
            sizes.iter().rev().take(batch_size).sum::<usize>()
        };
        Self {
            nodes: largest(nodes) + 1,
            edges: largest(edges),
            graphs: batch_size + 1,
        }
    }

    /// Joins graphs, each given as (`x`, `edge_index`), and pads them.
    pub fn pad<'a>(self, graphs: impl IntoIterator<Item = (&'a Tensor, &'a Tensor)>) -> Result<PaddedBatch> {
        let (mut features, mut batch, mut ends) = (Vec::new(), Vec::new(), [Vec::new(), Vec::new()]);
        for (graph, (x, edge_index)) in graphs.into_iter().enumerate() {
            let (&[nodes, ..], &[2, edges], true) = (x.shape(), edge_index.shape(), edge_index.dtype().is_integer())
            else {
                return Err(Error::BadCall(format!(
                    "graph {graph} has x of {} and edge_index of {}",
                    x.ty(),
                    edge_index.ty()
                )));
            };
            for (position, node) in edge_index.to_vec::<i64>().into_iter().enumerate() {
                if !(0..nodes as i64).contains(&node) {
                    return Err(Error::BadCall(format!(
                        "graph {graph} has {nodes} nodes, but edge {} names node {node}",
                        position % edges
                    )));
                }
                ends[position / edges].push(batch.len() as i64 + node);
            }
            batch.resize(batch.len() + nodes, graph as i64);
            features.push(x.clone());
        }
        let (nodes, edges, graphs) = (batch.len(), ends[0].len(), features.len());
        if graphs == 0 || nodes >= self.nodes || edges > self.edges || graphs >= self.graphs {
            return Err(Error::BadCall(format!(
                "{graphs} graphs of {nodes} nodes and {edges} edges, and a padding node and graph, cannot fill {self:?}"
            )));
        }
        features.push(Tensor::zeros(
            features[0].dtype(),
            &[&[self.nodes - nodes], &features[0].shape()[1..]].concat(),
        ));
        batch.resize(self.nodes, self.graphs as i64 - 1);
        ends.iter_mut()
            .for_each(|ends| ends.resize(self.edges, self.nodes as i64 - 1));
        let mask = |real: usize, len: usize| Tensor::from_fn(&[len], |position| u8::from(position < real));
        Ok(PaddedBatch {
            x: Tensor::concat(&features)?,
            edge_index: Tensor::new(&[2, self.edges], &ends.concat())?,
            batch: batch.into(),
            node_mask: mask(nodes, self.nodes),
            edge_mask: mask(edges, self.edges),
            graph_mask: mask(graphs, self.graphs),
        })
    }
}
