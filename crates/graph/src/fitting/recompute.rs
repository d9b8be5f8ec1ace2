//! Frees activations after the forward pass, and computes them again where the backward pass needs them.
//!
//! A *turn* divides the graph. An activation is *saved* if it is made before the turn and read after it. The search
//! drops and restores one saved activation at a time, the cheapest to recompute first, for as long as that brings the
//! live bytes nearer to their goal.

use std::cmp::Reverse;

use super::live::Sizes;
use super::{Chips, bases, live_bytes, reached, replayed};
use crate::passes::Optimized;
use crate::tracer::{attributed, emit};
use crate::{Graph, Node, NodeId, Op, Origin, Source, Unknown, Value};

/// The op that pins a tensor.
const CHECKPOINT: &str = "recomputation_checkpoint";
/// A tensor below this part of the goal is kept, whatever it saves to drop it.
const NEGLIGIBLE: usize = 2048;
/// Each is tried with a walk over the whole graph.
const MOST_CANDIDATES: usize = 256;
const MOST_SWEEPS: usize = 4;
/// The multiply-adds that take as long as one elementwise result, roughly. It only ranks the candidates.
const MULTIPLY_ADDS: usize = 8;
/// The elementwise results that take as long as moving one element by an index, likewise.
const INDEXED_MOVE: usize = 32;

/// The same tensor. If the model must recompute activations to fit, this one is kept, and others are made from it.
#[track_caller]
pub fn recomputation_checkpoint(x: Value) -> Value {
    attributed(Origin::new(CHECKPOINT, "", Source::caller()), || {
        emit(Op::Reshape, &[x], x.ty())
    })
}

impl Graph {
    /// In a graph as it was traced, the results of [`recomputation_checkpoint`].
    pub fn checkpoints(&self) -> impl Iterator<Item = NodeId> {
        let is_checkpoint = |origin: &Origin| &*origin.op == CHECKPOINT && !origin.backward;
        self.iter()
            .filter(move |(_, node)| is_checkpoint(&self.origins[node.origin]))
            .map(|(id, _)| id)
    }
}

/// A graph that computes some activations twice.
pub struct Recomputed {
    /// The graph.
    pub optimized: Optimized,
    /// The activations that it no longer saves.
    pub activations: usize,
}

/// The graph with about the least recomputation that brings its [`peak_bytes`](super::peak_bytes) down to `goal`, or
/// else as near as it gets. There is none if no activation is worth dropping.
pub fn recomputed(graph: &Graph, chips: Chips, pinned: &[NodeId], goal: usize) -> Option<Recomputed> {
    let live = live_bytes(graph, chips);
    let backward = graph.nodes.iter().position(|node| graph.origins[node.origin].backward);
    let fullest = (0..live.len()).max_by_key(|&position| live[position]);
    let from_all_kept = backward.into_iter().chain(fullest);
    let from_all_kept = from_all_kept.map(|turn| Search::new(graph, chips, pinned, goal, turn));
    // A deep model has too many activations to try each, but few need to be restored.
    let from_pinned = Search::keeping_only(graph, chips, pinned, goal);
    let searches = from_all_kept.chain(from_pinned).map(Search::run);
    searches.min_by(|a, b| a.excess().total_cmp(&b.excess()))?.finish()
}

/// The graph that saves only what its user pinned, if any is, and computes everything else again after the turn.
pub fn checkpointed(graph: &Graph, pinned: &[NodeId]) -> Option<Recomputed> {
    Search::keeping_only(graph, Chips::ONE, pinned, 0)?.finish()
}

struct Search<'g> {
    graph: &'g Graph,
    sizes: Sizes<'g>,
    bases: Vec<NodeId>,
    goal: usize,
    /// The first node after the turn.
    turn: usize,
    /// For each node before the turn that is no view, whether those after it read it as it is.
    is_kept: Vec<bool>,
    /// The saved activations that may be dropped, the largest first.
    candidates: Vec<NodeId>,
}

impl<'g> Search<'g> {
    fn new(graph: &'g Graph, chips: Chips, pinned: &[NodeId], goal: usize, turn: usize) -> Self {
        let bases = bases(graph);
        let sizes = Sizes::of(graph, chips);
        let least = goal / NEGLIGIBLE / sizes.most_copies();
        let is_worthwhile = |node: &Node| may_repeat(node) && node.ty.bytes() > least;
        let mut is_kept: Vec<bool> = graph.nodes.iter().map(|node| !is_worthwhile(node)).collect();
        for id in graph.roots().chain(pinned.iter().copied()) {
            is_kept[bases[id.index()].index()] = true;
        }
        let read_later = graph.nodes[turn..].iter().flat_map(|node| &node.inputs);
        let mut candidates: Vec<NodeId> = read_later.map(|input| bases[input.index()]).collect();
        candidates.retain(|id| id.index() < turn && !std::mem::replace(&mut is_kept[id.index()], true));
        candidates.sort_by_key(|&id| Reverse(graph[id].ty.bytes()));
        Self {
            graph,
            sizes,
            bases,
            goal,
            turn,
            is_kept,
            candidates,
        }
    }

    /// Starts with only the pinned activations kept, if there are any.
    fn keeping_only(graph: &'g Graph, chips: Chips, pinned: &[NodeId], goal: usize) -> Option<Self> {
        let turn = graph
            .nodes
            .iter()
            .position(|node| graph.origins[node.origin].backward)?;
        let last = pinned.iter().max()?;
        let mut search = Self::new(graph, chips, pinned, goal, turn);
        // The backward pass starts with what follows the last checkpoint, so that is never dropped.
        search.candidates.retain(|id| id < last);
        (search.candidates.iter()).for_each(|id| search.is_kept[id.index()] = false);
        Some(search)
    }

    fn run(mut self) -> Self {
        let mut candidates = self.candidates.clone();
        candidates.truncate(MOST_CANDIDATES);
        candidates.sort_by_cached_key(|&id| (self.work_for_each_byte(id), id));
        let mut excess = self.excess();
        for _ in 0..MOST_SWEEPS {
            let before = excess;
            for &id in &candidates {
                self.toggle(id);
                let changed = self.excess();
                if changed < excess || changed == excess && self.is_kept[id.index()] {
                    excess = changed;
                } else {
                    self.toggle(id);
                }
            }
            if excess == before {
                break;
            }
        }
        self
    }

    fn finish(self) -> Option<Recomputed> {
        let activations = self.candidates.iter().filter(|id| !self.is_kept[id.index()]).count();
        (activations > 0).then(|| Recomputed {
            optimized: replayed(self.graph, &self.schedule()),
            activations,
        })
    }

    fn toggle(&mut self, id: NodeId) {
        self.is_kept[id.index()] ^= true;
    }

    /// What it takes to recompute a saved activation while all others are kept.
    fn work_for_each_byte(&mut self, id: NodeId) -> usize {
        self.toggle(id);
        let repeated = self.repeated_for(&[id], &mut vec![false; self.turn]);
        self.toggle(id);
        let work: usize = repeated.iter().map(|&id| work(self.graph, &self.graph[id])).sum();
        work * size_of::<f64>() / self.graph[id].ty.bytes()
    }

    /// The nodes from before the turn that must run again to give these, unless they have already.
    fn repeated_for(&self, wanted: &[NodeId], has_repeated: &mut [bool]) -> Vec<NodeId> {
        reached(self.graph, wanted, |id| {
            let is_gone = id.index() < self.turn && !self.is_kept[self.bases[id.index()].index()];
            is_gone && !std::mem::replace(&mut has_repeated[id.index()], true)
        })
    }

    fn schedule(&self) -> Vec<NodeId> {
        let mut has_repeated = vec![false; self.turn];
        let mut schedule = Vec::with_capacity(self.graph.nodes.len());
        for (id, node) in self.graph.iter() {
            if id.index() >= self.turn {
                schedule.extend(self.repeated_for(&node.inputs, &mut has_repeated));
            }
            schedule.push(id);
        }
        schedule
    }

    /// How far the schedule is above the goal. The high power lets its peak count most, and the sum lets a drop count
    /// that lowers only one of two equal peaks.
    fn excess(&self) -> f64 {
        const POWER: i32 = 8;
        let live = self.sizes.live(&self.schedule());
        live.iter()
            .map(|bytes| (bytes.saturating_sub(self.goal) as f64).powi(POWER))
            .sum()
    }
}

/// An i32 tensor is most often an index, whose sorted order would be lost with it.
fn may_repeat(node: &Node) -> bool {
    let is_given = matches!(node.op, Op::Input(_) | Op::State(_) | Op::Constant(_));
    let runs_once = matches!(node.op, Op::Check(..) | Op::Custom(_)) || node.op.has_siblings();
    !is_given && !runs_once && !node.ty.dtype.is_integer()
}

/// Roughly, in elementwise results.
fn work(graph: &Graph, node: &Node) -> usize {
    let operands = node.inputs.iter().map(|&input| graph[input].ty.elements());
    let elements = operands.fold(node.ty.elements(), usize::max);
    match node.op {
        Op::MatMul => node.ty.elements() * graph[node.inputs[0]].ty.shape[2].div_ceil(MULTIPLY_ADDS),
        Op::Convolve(ref convolution) => {
            let (first, second) = (&graph[node.inputs[0]].ty, &graph[node.inputs[1]].ty);
            let weights = if convolution.unknown == Unknown::Weights {
                &node.ty
            } else {
                second
            };
            elements.max(first.shape[0] * convolution.windows.count() * weights.elements().div_ceil(MULTIPLY_ADDS))
        }
        _ if node.index().is_some() => elements * INDEXED_MOVE,
        _ if node.op.is_view() => 0,
        _ => elements,
    }
}
