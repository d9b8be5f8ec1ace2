//! The bytes of the tensors that are live while a schedule runs.

use std::collections::HashSet;

use zellige_data::Reduction;

use super::Move;
use super::chips::{Chips, Places};
use crate::{Graph, Node, NodeId, Op, Role};

/// What each node of a graph takes of memory.
pub struct Sizes<'g> {
    graph: &'g Graph,
    places: Places,
    /// It is a view, or its one reader computes it on the way. So it has no memory, and keeps its operands live.
    is_passing: Vec<bool>,
    /// What it needs only while it runs.
    transient: Vec<usize>,
}

fn is_elementwise(node: &Node) -> bool {
    matches!(
        node.op,
        Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast | Op::Iota | Op::Uniform(_)
    )
}

/// The sum that a node gives back to its own members, if they are fewer than its segments. It then needs no table.
fn spread_sum(graph: &Graph, node: &Node) -> Option<NodeId> {
    let (Op::Gather(by), &[table, _]) = (&node.op, &node.inputs[..]) else {
        return None;
    };
    let sum = &graph[table];
    let is_own_sum = matches!(sum.op, Op::Reduce(Reduction::Sum, _)) && sum.index() == node.index();
    (is_own_sum && sum.ty.dtype.is_float() && node.ty.shape[by.axis] < by.size).then_some(table)
}

impl<'g> Sizes<'g> {
    pub fn of(graph: &'g Graph, chips: Chips) -> Self {
        let uses = graph.uses();
        let mut is_computed_by_reader = vec![false; graph.nodes.len()];
        for (id, node) in graph.iter().rev() {
            let computes = is_elementwise(node)
                || matches!(node.op, Op::Reduce(..) | Op::Softmax(_) | Op::LogSoftmax(_))
                || node.op == Op::Reshape && is_computed_by_reader[id.index()];
            for input in &node.inputs {
                is_computed_by_reader[input.index()] = computes && uses[input.index()] == 1;
            }
        }
        let is_passing = |(node, is_computed): (&Node, bool)| {
            node.op.is_view() && graph.move_of(node).is_none() || is_computed && is_elementwise(node)
        };
        let mut is_passing: Vec<bool> = graph.nodes.iter().zip(is_computed_by_reader).map(is_passing).collect();
        for sum in graph.nodes.iter().filter_map(|node| spread_sum(graph, node)) {
            is_passing[sum.index()] = uses[sum.index()] == 1;
        }
        // A loop runs at the first of its results that is used.
        let mut started = HashSet::new();
        let transient = |node: &'g Node| match &node.op {
            Op::Loop(region) if started.insert((region, &node.inputs)) => {
                let outside = region
                    .body
                    .inputs
                    .iter()
                    .enumerate()
                    .filter(|(input, _)| !region.sliced_inputs().contains(input));
                peak_bytes(&region.body, Chips::ONE).saturating_sub(outside.map(|(_, ty)| ty.bytes()).sum())
            }
            _ => 0,
        };
        Self {
            graph,
            places: Places::of(graph, chips),
            is_passing,
            transient: graph.nodes.iter().map(transient).collect(),
        }
    }

    /// The most times that [`live`](Self::live) counts one tensor.
    pub fn most_copies(&self) -> usize {
        self.places.most_copies()
    }

    /// The bytes that are live at each position of a schedule. Within a stage, every chip counts as that stage's does.
    pub fn live(&self, schedule: &[NodeId]) -> Vec<usize> {
        let graph = self.graph;
        // For each node, the last position that needs the copy which comes before the position under review.
        let mut needed_until = vec![0; graph.nodes.len()];
        // A state's new value is taken to be written over the old one.
        for (_, id) in graph.outputs.iter().filter(|(role, _)| !matches!(role, Role::State(_))) {
            needed_until[id.index()] = schedule.len() - 1;
        }
        let places = &self.places;
        let turn = schedule.iter().position(|&id| graph.origins[graph[id].origin].backward);
        let delay =
            |position: usize| places.delay(schedule[position].index(), turn.is_some_and(|turn| position >= turn));
        // Each position has a column for each chip in use, and a last for what is spread over all chips.
        let spread = places.in_use();
        let mut changes = vec![0; (schedule.len() + 1) * (spread + 1)];
        for (position, &id) in schedule.iter().enumerate().rev() {
            let (node, is_passing) = (&graph[id], self.is_passing[id.index()]);
            let last = std::mem::take(&mut needed_until[id.index()]).max(position);
            for input in &node.inputs {
                let until = &mut needed_until[input.index()];
                *until = (*until).max(if is_passing { last } else { position });
            }
            let column = places.chip(id.index()).unwrap_or(spread);
            let mut add = |life: std::ops::Range<usize>, bytes: usize| {
                changes[life.start * (spread + 1) + column] += bytes as isize;
                changes[life.end * (spread + 1) + column] -= bytes as isize;
            };
            add(position..position + 1, self.transient[id.index()]);
            match node.op {
                Op::State(_) | Op::Constant(_) => add(0..schedule.len(), node.ty.bytes()),
                Op::Input(_) => add(0..last + 1, node.ty.bytes()),
                // It is written over its table.
                Op::Put => {}
                _ if is_passing || graph.move_of(node) == Some(Move::Out) => {}
                _ => {
                    add(position..last + 1, node.ty.bytes());
                    if let Some((made, read)) = delay(position).zip(delay(last)) {
                        add(0..schedule.len(), read.saturating_sub(made) * node.ty.bytes());
                    }
                }
            }
        }
        let mut live = vec![0; spread + 1];
        let total = |(id, changes): (&NodeId, &[isize])| {
            live.iter_mut().zip(changes).for_each(|(live, change)| *live += change);
            let own = match places.chip(id.index()) {
                Some(chip) => live[chip] as usize * places.chips.count,
                None => live[..spread].iter().sum::<isize>() as usize,
            };
            own + live[spread] as usize
        };
        schedule.iter().zip(changes.chunks(spread + 1)).map(total).collect()
    }
}

/// About the bytes of the tensors that are live while each node runs, if all chips were as full as that node's.
pub fn live_bytes(graph: &Graph, chips: Chips) -> Vec<usize> {
    Sizes::of(graph, chips).live(&graph.iter().map(|(id, _)| id).collect::<Vec<_>>())
}

/// The most of those.
pub fn peak_bytes(graph: &Graph, chips: Chips) -> usize {
    live_bytes(graph, chips).into_iter().max().unwrap_or(0)
}
