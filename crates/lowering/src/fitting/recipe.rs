//! The rewrites that save memory, and the order in which they are taken further.

use std::collections::{HashSet, VecDeque};

use zellige_graph::fitting::{Chips, checkpointed, offloaded, ordered, peak_bytes, recomputed, sliced};
use zellige_graph::passes::{Context, Optimized, optimize};
use zellige_graph::{Graph, NodeId, Op, Parameter};
use zellige_machine::Execution;

use crate::{Error, Settings};

/// Each rung aims for this share of the live bytes of the one before.
const RUNG: f64 = 0.8;
/// A measure is only taken if it leaves at most this share.
const WORTHWHILE: f64 = 0.97;
const MOST_SLICES: usize = 1024;
/// Slices are thin enough at this part of the live bytes.
const THIN: usize = 32;

/// The graphs of a program after their passes, and after any measures.
#[derive(Clone)]
pub struct Graphs {
    pub sections: Vec<Optimized>,
    chips: Chips,
    /// The nodes of the first graph, as it was traced, that may not be recomputed.
    checkpoints: Vec<NodeId>,
    /// The ops are in the order that keeps least live, and the tiles are to be filled evenly.
    pub is_ordered: bool,
    pub slices: usize,
    pub recomputed: usize,
    /// The states that lie in streaming memory, and how many of them the user did not put there.
    pub streamed: HashSet<Parameter>,
    pub moved_off: usize,
}

impl Graphs {
    pub fn optimize(traced: &[&Graph], settings: &Settings, context: &Context) -> Result<Self, Error> {
        let sections = traced.iter().map(|graph| optimize(graph, context));
        let mut graphs = Self {
            sections: sections.collect::<Result<_, _>>()?,
            chips: settings.chips(),
            checkpoints: traced[0].checkpoints().collect(),
            is_ordered: false,
            slices: 1,
            recomputed: 0,
            streamed: settings.streamed.clone(),
            moved_off: 0,
        };
        if !settings.plan.repertoire().habits().fits_by_itself {
            graphs
                .sections
                .iter_mut()
                .for_each(|section| section.then(ordered(&section.graph)));
            // The library's pipelines recompute every stage but the last from its inputs.
            let recomputes = !graphs.checkpoints.is_empty() || settings.execution == Execution::Pipelined;
            if let Some(again) = checkpointed(graphs.first(), &graphs.pinned()).filter(|_| recomputes) {
                graphs.sections[0].then(again.optimized);
                graphs.recomputed = again.activations;
            }
        }
        Ok(graphs)
    }

    /// Only the first graph has activations.
    fn first(&self) -> &Graph {
        &self.sections[0].graph
    }

    /// Recomputation stays within a stage.
    fn pinned(&self) -> Vec<NodeId> {
        let node_of = &self.sections[0].node_of;
        let checkpoints = self.checkpoints.iter().filter_map(|id| node_of[id.index()]);
        checkpoints.chain(self.first().handed_on()).collect()
    }

    pub fn is_unaided(&self) -> bool {
        !self.is_ordered
    }

    pub fn is_only_ordered(&self) -> bool {
        self.is_ordered && self.slices == 1 && self.recomputed + self.moved_off == 0
    }

    fn states(&self) -> HashSet<&Parameter> {
        self.sections.iter().flat_map(|section| &section.graph.states).collect()
    }

    /// About the most bytes on the tiles at once. It needs no plan.
    pub fn peak_bytes(&self) -> usize {
        let on_tiles = self.states().into_iter().filter(|state| !self.streamed.contains(state));
        let beside_states =
            |section: &Optimized| peak_bytes(&section.graph, self.chips).saturating_sub(state_bytes(&section.graph));
        on_tiles.map(|state| state.ty().bytes()).sum::<usize>()
            + self.sections.iter().map(beside_states).max().unwrap_or(0)
    }

    /// Whether a loop gathers so much in a trip that thinner slices would leave it more room, wherever the peak lies.
    fn has_thick_slices(&self) -> bool {
        let bodies = self.first().nodes.iter().filter_map(|node| match &node.op {
            Op::Loop(region) if self.slices > 1 => Some(&region.body),
            _ => None,
        });
        let gathers = bodies
            .flat_map(|body| &body.nodes)
            .filter(|node| matches!(node.op, Op::Gather(_)));
        gathers.map(|node| node.ty.bytes()).max() > Some(self.peak_bytes() / THIN)
    }

    fn in_order(mut self) -> Self {
        self.sections
            .iter_mut()
            .for_each(|section| section.then(ordered(&section.graph)));
        self.is_ordered = true;
        self
    }

    /// It is the last rewrite, since the others take a move for a view.
    pub fn offloading(mut self, least: Option<usize>) -> Self {
        if let Some(moved) = least.and_then(|least| offloaded(self.first(), least)) {
            self.sections[0].then(moved);
        }
        self
    }

    fn in_slices(&self, slices: usize, context: &Context) -> Result<Option<Self>, Error> {
        Ok(sliced(self.first(), slices, context)?.map(|sliced| {
            let mut graphs = self.clone();
            graphs.sections[0].then(sliced);
            Self { slices, ..graphs }
        }))
    }

    fn recomputing(&self, goal: usize) -> Option<Self> {
        let own_goal = (goal + peak_bytes(self.first(), self.chips)).saturating_sub(self.peak_bytes());
        let again = recomputed(self.first(), self.chips, &self.pinned(), own_goal)?;
        let mut graphs = self.clone();
        graphs.sections[0].then(again.optimized);
        graphs.recomputed = again.activations;
        Some(graphs)
    }

    /// Moves the largest states that can lie in streaming memory there, until the goal is reached.
    fn streaming(&self, goal: usize) -> Self {
        let mut graphs = self.clone();
        let mut missing = self.peak_bytes().saturating_sub(goal);
        let sections: Vec<&Graph> = self.sections.iter().map(|section| &section.graph).collect();
        for state in zellige_graph::fitting::streamable(&sections) {
            if missing > 0 && graphs.streamed.insert(state.clone()) {
                missing = missing.saturating_sub(state.ty().bytes());
                graphs.moved_off += 1;
            }
        }
        graphs
    }
}

fn state_bytes(graph: &Graph) -> usize {
    let states = graph.nodes.iter().filter(|node| matches!(node.op, Op::State(_)));
    states.map(|node| node.ty.bytes()).sum()
}

/// The rungs, from the graphs as they are to those that need the least memory.
pub struct Ladder<'a> {
    context: &'a Context,
    /// Rungs that have been made, and not yet taken.
    ready: VecDeque<Graphs>,
    /// The graphs in order, and the same in as many slices as the latest rung has. Nothing, once no measure helps.
    bases: Option<[Graphs; 2]>,
    /// The bytes of the latest rung.
    reached: usize,
    unordered: Option<Graphs>,
}

impl<'a> Ladder<'a> {
    pub fn new(graphs: Graphs, settings: &Settings, context: &'a Context) -> Self {
        Self {
            context,
            reached: 0,
            unordered: settings
                .plan
                .repertoire()
                .habits()
                .fits_by_itself
                .then(|| graphs.clone()),
            ready: [graphs].into(),
            bases: None,
        }
    }

    pub fn next(&mut self) -> Result<Option<Graphs>, Error> {
        self.is_at_end()?;
        Ok(self.ready.pop_front())
    }

    pub fn is_at_end(&mut self) -> Result<bool, Error> {
        if self.ready.is_empty() {
            let rung = match self.unordered.take().map(Graphs::in_order) {
                Some(ordered) => Some(self.bases.insert([ordered.clone(), ordered])[0].clone()),
                None => self.descend()?,
            };
            self.reached = rung.as_ref().map_or(0, Graphs::peak_bytes);
            self.ready.extend(rung);
        }
        Ok(self.ready.is_empty())
    }

    /// Slices cost the fewest cycles for what they save, then recomputation, and streaming memory the most.
    fn descend(&mut self) -> Result<Option<Graphs>, Error> {
        let Some([ordered, mut base]) = self.bases.take() else {
            return Ok(None);
        };
        let goal = (RUNG * self.reached as f64) as usize;
        let saves = |after: &Graphs, before: usize| (after.peak_bytes() as f64) < WORTHWHILE * before as f64;
        let slices_before = base.slices;
        let mut slices = base.slices;
        while base.peak_bytes() > goal && slices < MOST_SLICES.min(4 * base.slices) {
            slices *= 2;
            base = ordered
                .in_slices(slices, self.context)?
                .filter(|more| saves(more, base.peak_bytes()))
                .unwrap_or(base);
        }
        let recomputing = |base: &Graphs| {
            let again = (base.peak_bytes() > goal).then(|| base.recomputing(goal)).flatten();
            again
                .filter(|again| saves(again, base.peak_bytes()))
                .unwrap_or_else(|| base.clone())
        };
        let mut rung = recomputing(&base);
        if !saves(&rung, self.reached) && base.slices < MOST_SLICES && base.has_thick_slices() {
            base = ordered.in_slices(2 * base.slices, self.context)?.unwrap_or(base);
            rung = recomputing(&base);
        }
        let frees_loops = base.slices > slices_before;
        if !saves(&rung, self.reached) && !frees_loops {
            rung = rung.streaming(goal);
        }
        let helps = frees_loops || saves(&rung, self.reached);
        self.bases = helps.then_some([ordered, base]);
        Ok(helps.then_some(rung))
    }
}
