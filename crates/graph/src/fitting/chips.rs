//! Where the tensors of a graph in stages lie. A stage has only its own chip, and in a pipeline it keeps what later
//! stages or the backward pass will read for every micro-batch in flight.

use crate::{Graph, Op};

/// The chips that a graph runs on.
#[derive(Clone, Copy, Debug)]
pub struct Chips {
    /// How many they are.
    pub count: usize,
    /// Stages work on successive micro-batches at once.
    pub are_pipelined: bool,
}

impl Chips {
    /// For a graph that lies within one stage.
    pub const ONE: Self = Self {
        count: 1,
        are_pipelined: false,
    };
}

/// The stage of each node, roughly as lowering will find it.
pub(super) struct Places {
    /// A node without one is spread over all chips.
    stage_of: Vec<Option<usize>>,
    chip_of_stage: Vec<usize>,
    pub chips: Chips,
}

impl Places {
    pub fn of(graph: &Graph, chips: Chips) -> Self {
        let stages = if chips.count > 1 { graph.stages() } else { Vec::new() };
        let mut stage_of: Vec<Option<usize>> = Vec::with_capacity(graph.nodes.len());
        for node in &graph.nodes {
            let block = graph.origins[node.origin].block.as_ref();
            let own = stages.iter().position(|&stage| Some(stage) == block);
            let inherited = || node.inputs.iter().find_map(|input| stage_of[input.index()]);
            stage_of.push(own.filter(|_| !node.inputs.is_empty()).or_else(inherited));
        }
        // A weight or an input lies where it is first needed.
        for (id, node) in graph.iter().rev() {
            let is_given = |op: &Op| matches!(op, Op::State(_) | Op::Input(_));
            for input in node.inputs.iter().filter(|&&input| is_given(&graph[input].op)) {
                stage_of[input.index()] = stage_of[id.index()].or(stage_of[input.index()]);
            }
        }
        Self {
            stage_of,
            chip_of_stage: stages.iter().map(|stage| stage.chip.min(chips.count - 1)).collect(),
            chips,
        }
    }

    /// The chips that nodes can have.
    pub fn in_use(&self) -> usize {
        self.chip_of_stage.iter().max().map_or(0, |last| last + 1)
    }

    /// A tensor of the first stage stands for one on each chip, and has a copy for each micro-batch in flight.
    pub fn most_copies(&self) -> usize {
        match self.chip_of_stage.len() {
            0 => 1,
            stages if self.chips.are_pipelined => self.chips.count * (2 * stages - 1),
            _ => self.chips.count,
        }
    }

    pub fn chip(&self, node: usize) -> Option<usize> {
        Some(self.chip_of_stage[self.stage_of[node]?])
    }

    /// How many micro-batches have entered a pipeline since the one that runs a node.
    pub fn delay(&self, node: usize, is_backward: bool) -> Option<usize> {
        let stage = self.stage_of[node].filter(|_| self.chips.are_pipelined)?;
        Some(match is_backward {
            true => 2 * (self.chip_of_stage.len() - 1) - stage,
            false => stage,
        })
    }
}
