//! Turns a tensor graph into a tile program.
//!
//! The walk turns each node into a formula: arithmetic on views of variables that has not been run yet. Elementwise
//! ops, views and gathers only extend formulas. An op that needs the elements offers its strategies to the planner, and
//! the chosen one emits its steps through the builder, evaluating the formula inside its own vertices.

mod builder;
mod formula;
mod ops;
mod placement;
mod planning;
mod walk;

use zellige_data::Layout;
use zellige_graph::passes::{Context, Optimized, Passes, optimize};
use zellige_graph::{Evaluator, Graph, NodeId, Op, Parameter};
use zellige_machine::{Mapping, Placed, Program, Target, Var};

pub use ops::custom::{CustomOp, custom};
use planning::Chip;

/// Which plans the planner may use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Plan {
    /// Whichever takes the fewest modelled cycles.
    #[default]
    Best,
    /// Those of Graphcore's library, with its data layouts, to predict what that library would take.
    Poplibs,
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
}

/// The parts of a tile that one vertex's buffers may take. Smaller ones split work over more supersteps, and are
/// only tried if the program does not fit.
const BUFFER_SHARES: [usize; 3] = [4, 12, 48];
/// Smaller buffers cannot save a tile that needs more than this many times its size.
const WORTH_ANOTHER_PLAN: usize = 3;

/// Runs the passes, plans each op, and allocates tile memory. The graphs share their states, and only the first may
/// have inputs or other outputs.
pub fn compile(traced: &[&Graph], settings: &Settings, evaluate: Evaluator) -> Result<Compiled, Error> {
    let target = &settings.target;
    target.validate()?;
    let context = Context {
        passes: match settings.plan {
            Plan::Best => settings.passes,
            Plan::Poplibs => settings.passes.within_library(),
        },
        evaluate,
    };
    let graphs: Vec<Optimized> = traced
        .iter()
        .map(|graph| optimize(graph, &context))
        .collect::<Result<_, _>>()?;
    let attempt = |share: usize| {
        let chip = Chip::new(settings, target.tile_bytes / share, share == BUFFER_SHARES[0]);
        let lowered = walk::lower(graphs.iter().map(|optimized| &optimized.graph), chip)?;
        Ok::<_, Error>((lowered.program.place()?, lowered.states, lowered.stored))
    };
    let (placed, states, stored) = match graphs.iter().find_map(|optimized| hopeless(&optimized.graph, target)) {
        Some(program) => (program.place()?, Vec::new(), vec![Vec::new(); graphs.len()]),
        None => {
            let mut best = attempt(BUFFER_SHARES[0])?;
            for &share in &BUFFER_SHARES[1..] {
                let needed = best.0.peak_tile_bytes();
                if (target.tile_bytes + 1..=WORTH_ANOTHER_PLAN * target.tile_bytes).contains(&needed) {
                    tracing::debug!("a tile needs {needed} bytes; planning again with smaller buffers");
                    best = std::cmp::min_by_key(best, attempt(share)?, |(placed, ..)| placed.peak_tile_bytes());
                }
            }
            best
        }
    };
    let section = |(Optimized { graph, node_of }, stored)| Section { graph, node_of, stored };
    Ok(Compiled {
        sections: graphs.into_iter().zip(stored).map(section).collect(),
        states,
        placed,
    })
}

/// If one tensor that must be stored is twice the chip, a program with that alone, to report without planning.
fn hopeless(graph: &Graph, target: &Target) -> Option<Program> {
    let is_stored = |op: &Op| {
        matches!(
            op,
            Op::Input(_) | Op::MatMul | Op::Neighbors(_) | Op::Check(..) | Op::Sort { .. }
        )
    };
    let outputs = graph.outputs.iter().map(|&(_, id)| &graph[id]);
    let readers = walk::Readers::of(graph);
    let reductions = graph
        .iter()
        .filter(|&(id, node)| matches!(node.op, Op::Reduce(..)) && !readers.is_only_spread(id));
    let stored = graph
        .nodes
        .iter()
        .filter(|node| is_stored(&node.op))
        .chain(outputs)
        .chain(reductions.map(|(_, node)| node));
    let node = stored
        .max_by_key(|node| node.ty.bytes())
        .filter(|node| node.ty.bytes() / 2 > target.tiles * target.tile_bytes)?;

    let mut program = Program::new(target.clone());
    let origin = &graph.origins[node.origin];
    let op = program.add_op(walk::describe(origin));
    program.attribute_to(op);
    let mapping = Mapping::even(node.ty.elements(), 1, target.tiles);
    let var = program.mapped(&format!("{origin} {}", node.ty), node.ty.dtype, mapping.clone());
    let shards = program.shards(var);
    let mut set = program.compute_set("store", mapping.tiles());
    set.write_bytes(shards);
    set.exchange();
    Some(program)
}
