//! Turns a tensor graph into a tile program. Each op family has its plans and its vertices here.
//!
//! A node becomes a formula: arithmetic on views of variables that has not been run yet. Elementwise ops, views and
//! gathers only extend formulas. The op that needs the elements evaluates the formula inside its own vertices.

mod carries;
mod cloud;
mod custom;
mod dense;
mod evaluator;
mod formula;
mod fps;
mod index;
mod lowering;
mod map;
mod matmul;
mod neighbors;
mod nodes;
mod operands;
mod plan;
mod reducer;
mod runs;
mod segment;
mod softmax;
mod sort;
mod split;

use zellige_graph::passes::{Context, Passes, optimize};
use zellige_graph::{Evaluator, Graph, Op, Type};
use zellige_machine::{Mapping, Placed, Program, Target};

pub use custom::{CustomOp, custom};
use lowering::Lowering;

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

impl Settings {
    fn uses_indexed_exchange(&self) -> bool {
        self.target.is_indexed() && self.plan == Plan::Best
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

/// A graph after its passes, and its program.
pub struct Compiled {
    /// The graph that was lowered.
    pub graph: Graph,
    /// The program. Its inputs and resident variables are the graph's inputs and states, and its outputs are the
    /// graph's other outputs, in order. It may not fit.
    pub placed: Placed,
}

/// The parts of a tile that one vertex's buffers may take. Smaller ones split work over more supersteps, and are
/// only tried if the program does not fit.
const BUFFER_SHARES: [usize; 3] = [4, 12, 48];

/// Smaller buffers cannot save a tile that needs more than this many times its size.
const WORTH_ANOTHER_PLAN: usize = 3;

/// Runs the passes, plans each op, and allocates tile memory.
pub fn compile(traced: &Graph, settings: &Settings, evaluate: Evaluator) -> Result<Compiled, Error> {
    let target = &settings.target;
    target.validate()?;
    let context = Context {
        passes: settings.passes,
        sorts_at_run_time: settings.uses_indexed_exchange(),
        evaluate,
    };
    let graph = optimize(traced, &context)?.graph;
    if let Some(program) = hopeless(&graph, target) {
        return Ok(Compiled {
            placed: program.place()?,
            graph,
        });
    }
    let attempt = |share: usize| {
        Ok::<_, Error>(
            Lowering::new(&graph, settings, target.tile_bytes / share)
                .run()?
                .place()?,
        )
    };
    let mut placed = attempt(BUFFER_SHARES[0])?;
    for share in &BUFFER_SHARES[1..] {
        if (target.tile_bytes + 1..=WORTH_ANOTHER_PLAN * target.tile_bytes).contains(&placed.peak_tile_bytes()) {
            tracing::debug!(
                "a tile needs {} bytes; planning again with smaller buffers",
                placed.peak_tile_bytes()
            );
            placed = std::cmp::min_by_key(placed, attempt(*share)?, Placed::peak_tile_bytes);
        }
    }
    Ok(Compiled { graph, placed })
}

/// If one tensor that must be stored is twice the chip, a program with that alone, to report without planning.
fn hopeless(graph: &Graph, target: &Target) -> Option<Program> {
    let stored = graph.iter().filter_map(|(id, node)| match node.op {
        Op::Softmax(by) | Op::LogSoftmax(by) => {
            Some((node, Type::new(node.ty.dtype, &[by.size, node.ty.around(by.axis)[2]])))
        }
        Op::Input(_) | Op::Reduce(..) | Op::MatMul | Op::Neighbors(_) | Op::PtrToIndex => Some((node, node.ty.clone())),
        _ => graph
            .outputs
            .iter()
            .any(|&(_, output)| output == id)
            .then(|| (node, node.ty.clone())),
    });
    let (node, ty) = stored
        .max_by_key(|(_, ty)| ty.bytes())
        .filter(|(_, ty)| ty.bytes() / 2 > target.tiles * target.tile_bytes)?;
    let (mut program, origin) = (Program::new(target.clone()), &graph.origins[node.origin]);
    let op = program.add_op(lowering::describe(origin));
    program.attribute_to(op);
    let elements = ty.elements().min(zellige_data::MAX_ELEMENTS);
    let var = program.mapped(
        &format!("{origin} {ty}"),
        ty.dtype,
        Mapping::even(elements, 1, target.tiles),
    );
    let (tiles, shards) = (program.mapping(var)?.tiles().to_vec(), program.shards(var));
    let mut set = program.compute_set("store", &tiles);
    set.write_bytes(shards);
    set.exchange();
    Some(program)
}
