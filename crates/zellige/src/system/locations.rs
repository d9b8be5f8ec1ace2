//! Which of a model's state its user has put in streaming memory, or shared out among the replicas.

use std::collections::HashSet;

use zellige_graph::TraceOptions;
use zellige_graph::sharding::{BOARD_PREFIX, Sharded, sharded};

use crate::train::{GRADIENT_SUM_PREFIX, OPTIMIZER_PREFIX};
use crate::{Graph, Parameter, Result, Traced};

/// For each kind of tensor, the fewest elements of one that lies in streaming memory, if any does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Locations {
    /// Weights and buffers.
    pub weights: Option<usize>,
    /// Moments, momenta and the f32 copies of f16 weights.
    pub optimizer: Option<usize>,
    /// The sums of gradients over micro-batches and replicas.
    pub gradient_sums: Option<usize>,
    /// The floats and masks that the backward pass reads of the forward pass.
    pub activations: Option<usize>,
    /// Likewise for the optimiser's tensors of which each replica only keeps and updates its share.
    pub sharded_optimizer: Option<usize>,
}

impl Locations {
    pub(crate) fn sharded(self, traced: &Traced, replicas: usize, tracing: &TraceOptions) -> Result<Option<Sharded>> {
        let (Some(least), Some(reduce), Some(update)) = (self.sharded_optimizer, &traced.reduce, &traced.update) else {
            return Ok(None);
        };
        let wanted =
            |state: &Parameter| state.name().starts_with(OPTIMIZER_PREFIX) && state.ty().elements() >= least.max(2);
        let sums: Vec<Parameter> = reduce.assigned().cloned().collect();
        Ok(sharded(update, wanted, &sums, replicas, tracing)?)
    }

    /// A scalar, such as a learning rate or a seed, always stays on the tiles.
    pub(crate) fn streamed(self, sections: &[&Graph]) -> HashSet<Parameter> {
        let is_streamed = |state: &&Parameter| {
            let least = match state.name() {
                name if name.starts_with(OPTIMIZER_PREFIX) || name.starts_with(BOARD_PREFIX) => self.optimizer,
                name if name.starts_with(GRADIENT_SUM_PREFIX) => self.gradient_sums,
                _ => self.weights,
            };
            least.is_some_and(|least| state.ty().elements() >= least.max(2))
        };
        let states = sections.iter().flat_map(|graph| &graph.states);
        states.filter(is_streamed).cloned().collect()
    }
}
