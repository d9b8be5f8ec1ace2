//! Runs each chain over edges, such as gather, MLP and scatter, on one slice of the edges after another.
//!
//! A *link* is a large tensor with a row for each edge, and an *end* is a node that must exist whole and reads one.
//! A *loop* computes some ends: for each slice it computes all the links that they need, from tensors that are whole.
//! No link outlives its slice, so the loops of a backward pass compute those of the forward pass again.

mod survey;
mod total;

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use super::reached;
use crate::ops::constant;
use crate::passes::{Context, Optimized};
use crate::tracer::{emit, emit_result, on_behalf_of};
use crate::{Graph, NodeId, Op, Result, Trace, TraceOptions, Value, output};
use survey::{Part, Sliced, survey, units};
use total::Total;

/// The graph with its chains over edges in `count` slices, if it has any.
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
        indices: HashMap::new(),
    };
    let options = TraceOptions {
        evaluate: context.evaluate,
        training: false,
        seed: None,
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
    Ok(Some(Optimized { graph, node_of }))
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

/// Some of the equal units that the edges divide into.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Slice {
    own: Range<usize>,
    units: usize,
}

impl Slice {
    /// Its positions along an axis of this length.
    fn along(&self, len: usize) -> Range<usize> {
        let each = len / self.units;
        self.own.start * each..self.own.end * each
    }
}

struct Slicer<'g> {
    graph: &'g Graph,
    count: usize,
    parts: Vec<Option<Sliced>>,
    units: HashMap<usize, usize>,
    /// The ends that no loop has taken yet.
    waiting: Vec<End>,
    wholes: Vec<Option<Value>>,
    /// Loops share the slices of an index, and so its sorted order.
    indices: HashMap<(NodeId, usize, Slice), Value>,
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
        let each = units.div_ceil(self.count);
        let mut totals: Vec<Total> = members.iter().map(|_| Total::default()).collect();
        for start in (0..units).step_by(each) {
            let slice = Slice {
                own: start..units.min(start + each),
                units,
            };
            let mut links = HashMap::new();
            for (&id, total) in members.iter().zip(&mut totals) {
                on_behalf_of(graph[id].origin, || self.emit_slice(id, &slice, &mut links, total));
            }
        }
        for (id, total) in members.into_iter().zip(totals) {
            if !is_link(&self.parts, id) {
                let part = self.sliced(id).part;
                self.wholes[id.index()] = Some(on_behalf_of(graph[id].origin, || total.finish(&graph[id], part)));
            }
        }
    }

    fn emit_slice(&mut self, id: NodeId, slice: &Slice, links: &mut HashMap<NodeId, Value>, total: &mut Total) {
        let node = &self.graph[id];
        let Sliced { part, operand_axes, .. } = self.sliced(id);
        let operand = |(&input, axis): (&NodeId, Option<usize>)| match (links.get(&input), axis) {
            (Some(&link), _) => link,
            (None, Some(axis)) => self.slice_of_whole(input, axis, slice),
            (None, None) => self.whole(input),
        };
        let inputs: Vec<Value> = node.inputs.iter().zip(operand_axes).map(operand).collect();
        let own_slice = |axis: usize| {
            let mut ty = node.ty.clone();
            ty.shape[axis] = slice.along(ty.shape[axis]).len();
            emit(node.op.clone(), &inputs, ty)
        };
        match part {
            Part::Link(axis) => drop(links.insert(id, own_slice(axis))),
            Part::Joined(axis) => total.join(own_slice(axis)),
            Part::Folded(reduction) => total.fold(node, reduction, &inputs),
        }
    }

    fn slice_of_whole(&mut self, id: NodeId, axis: usize, slice: &Slice) -> Value {
        let node = &self.graph[id];
        let whole = self.whole(id);
        let cut = || whole.slice(axis as isize, slice.along(node.ty.shape[axis]));
        if !node.ty.dtype.is_integer() {
            return cut();
        }
        // Lowering knows an index at compile time only if it is itself a constant.
        let is_constant = matches!(node.op, Op::Constant(_));
        let index = || {
            if is_constant {
                constant(cut().to_constant())
            } else {
                cut()
            }
        };
        *self.indices.entry((id, axis, slice.clone())).or_insert_with(index)
    }
}
