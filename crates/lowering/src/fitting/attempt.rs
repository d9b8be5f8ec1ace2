//! One plan of some graphs, under some measures.

use zellige_graph::fitting::{ordered, peak_bytes, recomputed, sliced};
use zellige_graph::passes::{Context, Optimized, optimize};
use zellige_graph::{Graph, NodeId, Op};
use zellige_machine::{Mapping, Program, Target};

use crate::planning::Chip;
use crate::{Compiled, Error, Section, Settings, walk};

/// How far each measure is taken.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Recipe {
    pub is_ordered: bool,
    /// One vertex's buffers may take this part of a tile. Smaller ones split work over more supersteps.
    pub buffer_share: usize,
    pub slices: usize,
    /// The live bytes that recomputation aims for.
    pub goal: Option<usize>,
}

/// The graphs of a program after their passes, and after any measures.
#[derive(Clone)]
pub struct Graphs {
    sections: Vec<Optimized>,
    /// The nodes of the first graph, as it was traced, that may not be recomputed.
    checkpoints: Vec<NodeId>,
    pub is_sliced: bool,
    pub recomputed: usize,
}

impl Graphs {
    pub fn optimize(traced: &[&Graph], context: &Context) -> Result<Self, Error> {
        let sections = traced.iter().map(|graph| optimize(graph, context));
        Ok(Self {
            sections: sections.collect::<Result<_, _>>()?,
            checkpoints: traced[0].checkpoints().collect(),
            is_sliced: false,
            recomputed: 0,
        })
    }

    /// Only the first graph has activations.
    pub fn rewritten(&self, recipe: Recipe, context: &Context) -> Result<Self, Error> {
        let mut graphs = self.clone();
        if recipe.is_ordered {
            graphs
                .sections
                .iter_mut()
                .for_each(|section| section.then(ordered(&section.graph)));
        }
        let first = &mut graphs.sections[0];
        if recipe.slices > 1
            && let Some(sliced) = sliced(&first.graph, recipe.slices, context)?
        {
            first.then(sliced);
            graphs.is_sliced = true;
        }
        let pinned: Vec<NodeId> = self
            .checkpoints
            .iter()
            .filter_map(|id| first.node_of[id.index()])
            .collect();
        if let Some(recomputed) = recipe.goal.and_then(|goal| recomputed(&first.graph, &pinned, goal)) {
            first.then(recomputed.optimized);
            graphs.recomputed = recomputed.activations;
        }
        Ok(graphs)
    }

    /// An estimate that needs no plan.
    pub fn peak_bytes(&self) -> usize {
        peak_bytes(&self.sections[0].graph)
    }
}

pub struct Attempt {
    pub recipe: Recipe,
    pub compiled: Compiled,
    /// The cycles that the planner expects, unless the graphs were too large to plan.
    pub cycles: Option<f64>,
}

impl Attempt {
    pub fn new(graphs: Graphs, recipe: Recipe, settings: &Settings) -> Result<Self, Error> {
        let target = &settings.target;
        let sections = graphs.sections;
        let (lowered, is_planned) = match sections.iter().find_map(|section| hopeless(&section.graph, target)) {
            Some(program) => (walk::Lowered::unplanned(program, sections.len()), false),
            None => {
                let chip = Chip::new(settings, target.tile_bytes / recipe.buffer_share, recipe.is_ordered);
                (walk::lower(sections.iter().map(|section| &section.graph), chip)?, true)
            }
        };
        let placed = lowered.program.place()?;
        let section = |(Optimized { graph, node_of }, stored)| Section { graph, node_of, stored };
        Ok(Self {
            recipe,
            cycles: is_planned.then(|| lowered.estimates.cycles(&placed)),
            compiled: Compiled {
                sections: sections.into_iter().zip(lowered.stored).map(section).collect(),
                states: lowered.states,
                placed,
                measures: Vec::new(),
            },
        })
    }

    /// The bytes of its fullest tile.
    pub fn needed(&self) -> usize {
        self.compiled.placed.peak_tile_bytes()
    }

    pub fn peak_bytes(&self) -> usize {
        peak_bytes(&self.compiled.sections[0].graph)
    }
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
