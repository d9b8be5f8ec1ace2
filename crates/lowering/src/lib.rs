//! Turns a tensor graph into a tile program.
//!
//! The walk turns each node into a formula: arithmetic on views of variables that has not been run yet. Elementwise
//! ops, views and gathers only extend formulas. An op that needs the elements offers its strategies to the planner, and
//! the chosen one emits its steps through the builder, evaluating the formula inside its own vertices.

mod builder;
mod fitting;
mod formula;
mod library;
pub mod network;
mod ops;
mod placement;
mod planning;
mod walk;

use zellige_data::Layout;
use zellige_graph::passes::{Context, Passes};
use zellige_graph::{Evaluator, Graph, NodeId, Parameter};
use zellige_machine::{Execution, Placed, Target, Var};

pub use fitting::Measure;
pub use ops::custom::{CustomOp, custom};
pub use walk::Sample;

/// Which plans the planner may use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Plan {
    /// Whichever takes the fewest modelled cycles.
    #[default]
    Best,
    /// Those of Graphcore's library, with its data layouts, to predict what that library would take.
    Poplibs,
}

impl Plan {
    fn repertoire(self) -> &'static dyn planning::Repertoire {
        match self {
            Self::Best => &planning::Best,
            Self::Poplibs => &library::Library,
        }
    }
}

/// What to compile for, and how.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Settings {
    /// The machine.
    pub target: Target,
    /// The plans that may be used.
    pub plan: Plan,
    /// The optional passes that are on.
    pub passes: Passes,
    /// How the blocks of a graph share the time, if it has any.
    pub execution: Execution,
    /// The states that the user has put in streaming memory.
    pub streamed: std::collections::HashSet<Parameter>,
    /// The states that only carry values from one later graph to another.
    pub passing: std::collections::HashSet<Parameter>,
    /// The fewest elements of an activation that waits in streaming memory for the backward pass, if any does.
    pub streamed_activations: Option<usize>,
    /// For some chips, the share of a tile that an op's buffers may take, if the plan does not weigh memory itself.
    pub memory_proportions: std::collections::BTreeMap<usize, f64>,
    /// What the indices are expected to be like.
    pub sample: Sample,
}

impl Settings {
    /// The bytes of one block, for a composite that can work in blocks. There are none if the plan keeps tensors whole.
    pub fn scratch_bytes(&self) -> Option<usize> {
        /// A block's gradient has several such tensors live, beside the rest of the model.
        const PART_OF_A_CHIP: usize = 16;
        let chip = self.target.one_chip();
        let fits_by_itself = self.plan.repertoire().habits().fits_by_itself;
        fits_by_itself.then(|| chip.tiles.saturating_mul(chip.tile_bytes) / PART_OF_A_CHIP)
    }

    /// Whether a recurrent layer multiplies the inputs of all its steps at once.
    pub fn hoists_products(&self) -> bool {
        !self.plan.repertoire().habits().has_cell_routines
    }
}

/// Why a graph could not be turned into a program.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// A pass or an op refused the graph.
    #[error(transparent)]
    Graph(#[from] zellige_graph::Error),
    /// The machine refused the target or the program.
    #[error(transparent)]
    Machine(#[from] zellige_machine::Error),
}

/// Where a node's value lies in tile memory.
#[derive(Clone, Debug)]
pub struct Stored {
    /// The variable.
    pub var: Var,
    /// The node's elements in it, in row-major order.
    pub view: Layout,
}

/// One graph of a program.
pub struct Section {
    /// The graph after its passes.
    pub graph: Graph,
    /// For each node as it was traced, the node of `graph` that has its value, if any.
    pub node_of: Vec<Option<NodeId>>,
    /// For each node of `graph`, where vertices leave its value, unless it is fused into others.
    pub stored: Vec<Option<Stored>>,
}

/// Some graphs after their passes, and their program.
pub struct Compiled {
    /// The graphs, each of which is a section of the program.
    pub sections: Vec<Section>,
    /// The program's resident variables: the states of the first graph in order, and then any others.
    pub states: Vec<Parameter>,
    /// The program. Its inputs and outputs are those of the first graph, in order. It may not fit.
    pub placed: Placed,
    /// What was done to make it fit, in order.
    pub measures: Vec<Measure>,
}

/// Runs the passes, plans each op, and allocates tile memory. If the program does not fit, it takes measures until it
/// does. The graphs share their states, and only the first may have inputs or other outputs.
pub fn compile(traced: &[&Graph], settings: &Settings, evaluate: Evaluator) -> Result<Compiled, Error> {
    settings.target.validate()?;
    let context = Context {
        passes: settings.plan.repertoire().passes(settings.passes),
        parts: settings.target.one_chip().tiles,
        evaluate,
    };
    fitting::fit(traced, settings, &context)
}
