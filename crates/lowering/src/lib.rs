//! Turns a tensor graph into a tile program.
//!
//! The walk turns each node into a formula: arithmetic on views of variables that has not been run yet. Elementwise
//! ops, views and gathers only extend formulas. An op that needs the elements offers its strategies to the planner, and
//! the chosen one emits its steps through the builder, evaluating the formula inside its own vertices.
//!
//! # Glossary
//!
//! | Word | Meaning |
//! |---|---|
//! | Node | One result of one op in a graph. It has an *origin*: a file, a line and a module path |
//! | Pass | A rewrite of a graph |
//! | Key | An entry of an index, as an i32. The key -1 names no row |
//! | Segment | The rows that have one key |
//! | Formula | A tensor that has not been computed yet: arithmetic on views and lookups of variables |
//! | Job | Something that lowering must compute, such as a scatter |
//! | Strategy | One algorithm for a kind of job |
//! | Plan | A strategy with its sizes |
//! | Variable | An array in tile memory. Its *mapping* gives each of some tiles a *shard* of it |
//! | Vertex | One call of a function on one tile |
//! | Step | One function and its operands, on some tiles. It is declared as a *compute set* |
//! | Superstep | An exchange, and then the vertices that run on it. Several steps may share one |
//! | Route | Which elements of a variable each vertex of a step gets |
//! | Grid | A step's work, cut into a box for each vertex. Along each axis, *lanes* run side by side and *trips* in turn |
//! | Fold | A result of which the lanes along a grid's first axis each compute a part |
//! | Halo | The rows beside its own that a vertex's windows reach |
//! | Gang | Vertices that the fast executor runs as one call |
//! | Network | Steps that sort or route by run-time keys on static exchanges. Each step is a *hop* |
//! | Run | An equal share of the sorted rows. Its *carries* are the states of its first and last segment |
//! | Band | A promise that entry `e` of an index names a row near `e × rows / entries` |
//! | Room | The bytes of a tile that the live tensors leave to one op |
//! | Section | A part of a program that is run alone, such as an update |
//!
//! # Strategies
//!
//! The planner weighs every strategy that applies, on every target. Host time has no say. All ops on one index share
//! its order and its routes.
//!
//! | Job | Strategy | Suits |
//! |---|---|---|
//! | Scatter, gather | The three-way split, by keys, table rows and columns. A tile skips keys outside its rows | Small tables |
//! | | The same within a band, so that a tile gets only the keys or rows near its own | Batches of small graphs, sorted indices |
//! | Reduction or softmax by an index | Scatters and gathers | Small tables, and bands |
//! | | Sorted runs. A network, a radix sort on an indexed exchange, or the compiler orders the keys. Each tile does one run, and the carries are merged in a fixed tree | Hubs, large tables, and ops that visit a row twice. Rows with a `ptr` or a sorted index stay where they are |
//! | fps, knn, radius | Buckets of 64 points across the tiles, in the order of a Hilbert curve where that pays. A box test skips most buckets | Large clouds |
//! | | Whole clouds on each tile | Many small clouds |
//! | Convolution, max pooling | Blocks of the batch, channels, filters and rows, each with a halo. One op computes any of a convolution's three tensors from the other two. An average is a convolution with ones | All sizes |
//! | Sort | Lines within tiles, or all elements across them | Short lines; long ones |
//!
//! A gather that feeds a reduction stores no row for each edge, if the index is constant, the exchange is indexed, or
//! each tile can hold the rows and columns of the table that it needs. Rows that a network must carry are stored first,
//! in up to 16 blocks of columns if memory is short.
//!
//! The two plans are two `Repertoire`s. `planning::Best` has all of the above, and `library` has what Graphcore's
//! library does. Nothing else tests which plan is in use.
//!
//! # Networks
//!
//! [`network`] builds them from ordinary steps, and declares the permutation that those compose to. The sort is
//! Rajasekaran's (l, m)-merge. In each hop a tile merges what it received and records where each item went. Any number
//! of matrices can then follow those tables. Results reach their rows through a butterfly. They are sorted by
//! destination, so each hop sends about as many rows each way, and small buffers of a fixed size are enough. Neither
//! network can overflow, whatever the keys hold.

mod builder;
mod fitting;
mod formula;
mod library;
pub mod network;
mod ops;
mod placement;
mod planning;
mod progress;
mod walk;

use zellige_data::Layout;
use zellige_graph::passes::{Context, Passes};
use zellige_graph::{Evaluator, Graph, NodeId, Parameter};
use zellige_machine::{Execution, Placed, Target, Var};

pub use fitting::Measure;
pub use ops::custom::{CustomOp, custom};
pub use progress::Progress;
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
    /// How often the first graph runs for each run of the others.
    pub micro_batches: usize,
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

    pub(crate) fn chips(&self) -> zellige_graph::fitting::Chips {
        zellige_graph::fitting::Chips {
            count: self.target.chips,
            are_pipelined: self.execution == Execution::Pipelined,
        }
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
    let _compiling = Progress::of_this_thread().start_compiling();
    let context = Context {
        passes: settings.plan.repertoire().passes(settings.passes),
        parts: settings.target.one_chip().tiles,
        evaluate,
    };
    fitting::fit(traced, settings, &context)
}
