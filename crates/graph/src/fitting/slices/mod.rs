//! Runs each chain over edges, such as gather, MLP and scatter, on one slice of the edges after another.
//!
//! A *link* is a large tensor with a row for each edge, and an *end* is a node that must exist whole and reads one.
//! A *loop* computes some ends: for each slice it computes all the links that they need, from tensors that are whole.
//! No link outlives its slice, so the loops of a backward pass compute those of the forward pass again.

mod survey;
mod total;

use std::collections::{HashMap, HashSet};

use super::reached;
use crate::ops::concat;
use crate::passes::{Context, Optimized};
use crate::tracer::{emit, emit_result, on_behalf_of};
use crate::{Graph, Node, NodeId, Op, Result, Trace, TraceOptions, Value, output, repeat};
use survey::{Part, Sliced, survey, units};
use total::Total;

/// The graph with its chains over edges in `count` slices, if it has any and each stays within one stage.
pub fn sliced(graph: &Graph, count: usize, context: &Context) -> Result<Option<Optimized>> {
    let parts = survey(graph);
    if parts.iter().all(Option::is_none) {
        return Ok(None);
    }
    let mut slicer = Slicer {
        graph,
        count,
        units: units(graph, &parts),
        waiting: ends(graph, &parts),
        parts,
        wholes: vec![None; graph.nodes.len()],
    };
    let options = TraceOptions {
        evaluate: context.evaluate,
        training: false,
        seed: None,
        scratch_bytes: None,
        hoists_products: true,
    };
    let mut trace = Trace::resume(graph.without_nodes(), options);
    let node_of = trace.enter(|| {
        graph.iter().for_each(|(id, _)| slicer.emit_whole(id));
        for (role, id) in &graph.outputs {
            output(role.clone(), slicer.whole(*id));
        }
        slicer.wholes.iter().map(|value| value.map(Value::id)).collect()
    })?;
    let graph = trace.finish();
    graph.verify("slices")?;
    Ok((!graph.nodes.iter().any(joins_stages)).then_some(Optimized { graph, node_of }))
}

/// A loop runs on one chip, which would then need the weights and activations of several.
fn joins_stages(node: &Node) -> bool {
    let Op::Loop(region) = &node.op else { return false };
    let body = &region.body;
    let mut blocks = body
        .nodes
        .iter()
        .filter_map(|node| body.origins[node.origin].block.as_ref());
    blocks.next().is_some_and(|first| blocks.any(|other| other != first))
}

struct End {
    id: NodeId,
    /// The most ends on a path to it. Ends of one level do not depend on each other, so they can share a loop.
    level: usize,
    links: Vec<NodeId>,
}

fn is_link(parts: &[Option<Sliced>], id: NodeId) -> bool {
    parts[id.index()].as_ref().is_some_and(Sliced::is_link)
}

fn ends(graph: &Graph, parts: &[Option<Sliced>]) -> Vec<End> {
    let mut levels_after: Vec<usize> = Vec::with_capacity(graph.nodes.len());
    let mut ends = Vec::new();
    for (id, node) in graph.iter() {
        let level = node
            .inputs
            .iter()
            .map(|input| levels_after[input.index()])
            .max()
            .unwrap_or(0);
        let is_end = parts[id.index()].is_some() && !is_link(parts, id);
        levels_after.push(level + usize::from(is_end));
        if is_end {
            let mut seen = HashSet::new();
            let links = reached(graph, &node.inputs, |id| is_link(parts, id) && seen.insert(id));
            ends.push(End { id, level, links });
        }
    }
    ends
}

/// How the edges of one loop are cut, in the equal units that they divide into.
#[derive(Clone, Copy)]
struct Slices {
    units: usize,
    /// The units of each trip. Any that are left over are one more slice after the loop.
    each: usize,
}

impl Slices {
    fn trips(self) -> usize {
        self.units / self.each
    }

    /// The positions that one trip takes of an axis of this length.
    fn len_in(self, len: usize) -> usize {
        len / self.units * self.each
    }

    /// The slices of the trips, along a new first axis.
    fn stack(self, whole: Value, axis: usize) -> Value {
        let (mut shape, trips) = (whole.shape(), self.trips());
        let each = self.len_in(shape[axis]);
        shape.splice(axis..=axis, [trips, each]);
        let others = (0..shape.len()).filter(|&other| other != axis);
        let order: Vec<usize> = std::iter::once(axis).chain(others).collect();
        whole
            .slice(axis as isize, 0..trips * each)
            .reshape(&shape)
            .permute(&order)
    }

    fn rest(self, whole: Value, axis: usize) -> Value {
        let len = whole.shape()[axis];
        whole.slice(axis as isize, self.trips() * self.len_in(len)..len)
    }
}

/// Undoes [`Slices::stack`].
fn unstacked(stack: Value, axis: usize) -> Value {
    let mut order: Vec<usize> = (1..stack.rank()).collect();
    order.insert(axis, 0);
    let mut shape = stack.shape().split_off(1);
    shape[axis] *= stack.size(0);
    stack.permute(&order).reshape(&shape)
}

/// What one slice gives.
#[derive(Default)]
struct Shares {
    totals: Vec<Total>,
    joined: Vec<Value>,
}

struct Slicer<'g> {
    graph: &'g Graph,
    count: usize,
    parts: Vec<Option<Sliced>>,
    units: HashMap<usize, usize>,
    /// The ends that no loop has taken yet.
    waiting: Vec<End>,
    wholes: Vec<Option<Value>>,
}

impl Slicer<'_> {
    fn whole(&self, id: NodeId) -> Value {
        self.wholes[id.index()].expect("a node follows its inputs")
    }

    fn sliced(&self, id: NodeId) -> Sliced {
        self.parts[id.index()].clone().expect("a loop has only links and ends")
    }

    /// Emits a node whose inputs are there, unless it is a link or is there already.
    fn emit_whole(&mut self, id: NodeId) {
        let node = &self.graph[id];
        match &self.parts[id.index()] {
            _ if self.wholes[id.index()].is_some() => {}
            Some(sliced) if sliced.is_link() => {}
            Some(_) => self.emit_loop(id),
            None => {
                let inputs: Vec<Value> = node.inputs.iter().map(|&input| self.whole(input)).collect();
                let copy = || emit_result(node.op.clone(), node.result, &inputs, node.ty.clone());
                self.wholes[id.index()] = Some(on_behalf_of(node.origin, copy));
            }
        }
    }

    /// The nodes of an end's loop, in order: it, the other ends of its level that share its links, and all their links.
    fn take_loop(&mut self, first: NodeId) -> Vec<NodeId> {
        let level = self.waiting.iter().find(|end| end.id == first).map(|end| end.level);
        let mut members = HashSet::new();
        while let Some(position) = self.waiting.iter().position(|end| {
            end.id == first || Some(end.level) == level && end.links.iter().any(|link| members.contains(link))
        }) {
            let End { id, links, .. } = self.waiting.remove(position);
            members.extend(links.into_iter().chain([id]));
        }
        let mut members: Vec<NodeId> = members.into_iter().collect();
        members.sort_unstable();
        members
    }

    fn emit_loop(&mut self, first: NodeId) {
        let graph = self.graph;
        let members = self.take_loop(first);
        let read: Vec<NodeId> = members
            .iter()
            .flat_map(|&id| graph[id].inputs.iter().copied())
            .collect();
        let mut seen = HashSet::new();
        for id in reached(graph, &read, |id| self.wholes[id.index()].is_none() && seen.insert(id)) {
            self.emit_whole(id);
        }

        let units = self.units[&self.sliced(first).edges];
        let slices = Slices {
            units,
            // Rounding down leaves only a few units over, whose steps need next to no memory.
            each: (units / self.count).max(1),
        };
        let folded = members.iter().filter_map(|&id| match self.sliced(id).part {
            Part::Folded(reduction) => Some((id, reduction)),
            Part::Link(_) | Part::Joined(_) => None,
        });
        let folded: Vec<_> = folded.collect();
        let (looped, totals) = on_behalf_of(graph[first].origin, || {
            let mut body = repeat(slices.trips());
            let start =
                |&(id, reduction): &(NodeId, _)| Total::new(&graph[id], reduction).map(|first| body.carry(first));
            let totals: Vec<Total> = folded.iter().map(start).collect();
            let shares = self.emit_slice(
                &members,
                &totals,
                |len| slices.len_in(len),
                |whole, axis| body.slice(slices.stack(whole, axis)),
            );
            let next: Vec<Value> = shares.totals.into_iter().flat_map(Total::values).collect();
            (body.finish(&next, &shares.joined), totals)
        });
        let mut carried = looped.carried.into_iter();
        let totals = totals
            .into_iter()
            .map(|total| total.map(|_| carried.next().expect("each was carried")));
        let mut last = Shares {
            totals: totals.collect(),
            joined: Vec::new(),
        };
        if !units.is_multiple_of(slices.each) {
            let len_in = |len| len - slices.trips() * slices.len_in(len);
            last = self.emit_slice(&members, &last.totals, len_in, |whole, axis| slices.rest(whole, axis));
        }

        for ((id, reduction), total) in folded.into_iter().zip(last.totals) {
            self.wholes[id.index()] = Some(on_behalf_of(graph[id].origin, || total.finish(&graph[id], reduction)));
        }
        let (mut stacks, mut rests) = (looped.stacked.into_iter(), last.joined.into_iter());
        for id in members {
            if let Part::Joined(axis) = self.sliced(id).part {
                self.wholes[id.index()] = Some(on_behalf_of(graph[id].origin, || {
                    let parts: Vec<Value> = stacks
                        .next()
                        .map(|stack| unstacked(stack, axis))
                        .into_iter()
                        .chain(rests.next())
                        .collect();
                    concat(&parts, axis as isize)
                }));
            }
        }
    }

    /// `len_in` gives the slice's share of an axis, and `cut` the slice of a whole tensor along one.
    fn emit_slice(
        &self,
        members: &[NodeId],
        totals: &[Total],
        len_in: impl Fn(usize) -> usize,
        mut cut: impl FnMut(Value, usize) -> Value,
    ) -> Shares {
        let mut shares = Shares::default();
        let mut slices: HashMap<(NodeId, usize), Value> = HashMap::new();
        for &id in members {
            let node = &self.graph[id];
            let Sliced { part, operand_axes, .. } = self.sliced(id);
            on_behalf_of(node.origin, || {
                let mut operand = |(&input, axis): (&NodeId, Option<usize>)| match axis {
                    Some(axis) => *slices
                        .entry((input, axis))
                        .or_insert_with(|| cut(self.whole(input), axis)),
                    None => self.whole(input),
                };
                let inputs: Vec<Value> = node.inputs.iter().zip(operand_axes).map(&mut operand).collect();
                let own_slice = |axis: usize| {
                    let mut ty = node.ty.clone();
                    ty.shape[axis] = len_in(ty.shape[axis]);
                    emit(node.op.clone(), &inputs, ty)
                };
                match part {
                    Part::Link(axis) => drop(slices.insert((id, axis), own_slice(axis))),
                    Part::Joined(axis) => shares.joined.push(own_slice(axis)),
                    Part::Folded(reduction) => shares
                        .totals
                        .push(totals[shares.totals.len()].with(node, reduction, &inputs)),
                }
            });
        }
        shares
    }
}
