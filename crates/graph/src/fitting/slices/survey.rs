//! Finds the tensors that have a row for each edge, and the nodes that their chains end in.

use std::collections::{HashMap, HashSet};

use zellige_data::Reduction;

use crate::{Graph, Node, NodeId, Op, Type};

/// A tensor that is this many times smaller than the largest with a row for each edge stays whole. The steps of its
/// slices would take more memory than they save.
const NARROW: usize = 8;

/// How a node takes part in the slices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    /// It never exists whole. Each loop that needs it computes its slices along this axis.
    Link(usize),
    /// It is its slices along this axis, joined.
    Joined(usize),
    /// It reduces the edges, so each slice gives a share of every element.
    Folded(Reduction),
}

#[derive(Clone, Debug)]
pub struct Sliced {
    pub part: Part,
    /// The number of edges.
    pub edges: usize,
    /// For each input, the axis that it is sliced along, unless every slice reads it whole.
    pub operand_axes: Vec<Option<usize>>,
}

impl Sliced {
    pub fn is_link(&self) -> bool {
        matches!(self.part, Part::Link(_))
    }

    /// The axis that its own result is sliced along.
    pub fn axis(&self) -> Option<usize> {
        match self.part {
            Part::Link(axis) | Part::Joined(axis) => Some(axis),
            Part::Folded(_) => None,
        }
    }
}

/// The axis along which a tensor's rows follow the edges.
#[derive(Clone, Copy)]
struct Rows {
    axis: usize,
    edges: usize,
}

/// For each node, its part in the slices, if it has one.
pub fn survey(graph: &Graph) -> Vec<Option<Sliced>> {
    let large = large_tensors(graph);
    let may_link = |(node, rows): (&Node, &Option<Rows>)| {
        let rows = (*rows)?;
        // Random numbers depend on their position in the whole, and the mask that they give is smaller than they are.
        let draws = node
            .inputs
            .iter()
            .any(|&input| matches!(graph[input].op, Op::Uniform(_)));
        let operand_axes = operand_axes(graph, node, rows.axis).filter(|_| !draws)?;
        Some(Sliced {
            part: Part::Link(rows.axis),
            edges: rows.edges,
            operand_axes,
        })
    };
    let mut parts: Vec<Option<Sliced>> = graph.nodes.iter().zip(&large).map(may_link).collect();
    graph.roots().for_each(|root| parts[root.index()] = None);
    let is_link = |parts: &[Option<Sliced>], id: NodeId| parts[id.index()].as_ref().is_some_and(Sliced::is_link);
    // A scatter copies its rows to sort them, so it gains from slices even if they exist whole.
    let cause = |parts: &[Option<Sliced>], node: &Node| {
        let is_scatter = matches!(node.op, Op::Reduce(..)) && node.index().is_some();
        let is_cause = |&input: &NodeId| is_link(parts, input) || is_scatter && large[input.index()].is_some();
        node.inputs.iter().position(is_cause)
    };
    for (id, node) in graph.iter().rev() {
        if let (None, Some(position)) = (&parts[id.index()], cause(&parts, node)) {
            let rows = large[node.inputs[position].index()];
            parts[id.index()] = rows.and_then(|rows| end_of_chain(graph, node, position, rows));
        }
        for (position, input) in node.inputs.iter().enumerate() {
            let wanted = parts[id.index()]
                .as_ref()
                .and_then(|own| Some((own.operand_axes[position]?, own.edges)));
            parts[input.index()].take_if(|link| link.axis().map(|axis| (axis, link.edges)) != wanted);
        }
    }
    for (id, node) in graph.iter() {
        if !is_link(&parts, id) && cause(&parts, node).is_none() {
            parts[id.index()] = None;
        }
    }
    parts
}

/// The lengths of the indices that have more rows than their tables, and that are not the nodes of a longer one.
fn edge_counts(graph: &Graph) -> Vec<usize> {
    let length = |node: &Node| node.index().map(|(index, by)| (graph[index].ty.elements(), by.size));
    let indices: HashSet<(usize, usize)> = graph
        .nodes
        .iter()
        .filter_map(length)
        .filter(|(rows, size)| rows > size)
        .collect();
    let mut counts: Vec<usize> = indices.iter().map(|&(rows, _)| rows).collect();
    counts.retain(|&rows| indices.iter().all(|&(_, size)| size != rows));
    counts.sort_unstable_by(|a, b| b.cmp(a));
    counts
}

/// For each node, its rows, if it has one for each edge and is not narrow.
fn large_tensors(graph: &Graph) -> Vec<Option<Rows>> {
    let edge_counts = edge_counts(graph);
    let rows_of = |node: &Node| {
        edge_counts.iter().find_map(|&edges| {
            Some(Rows {
                axis: row_axis(&node.ty, edges)?,
                edges,
            })
        })
    };
    let rows: Vec<Option<Rows>> = graph.nodes.iter().map(rows_of).collect();
    let sizes = || graph.nodes.iter().map(|node| node.ty.elements()).zip(&rows);
    let largest = sizes()
        .filter_map(|(elements, rows)| rows.map(|_| elements))
        .max()
        .unwrap_or(0);
    sizes()
        .map(|(elements, rows)| rows.filter(|_| NARROW * elements > largest))
        .collect()
}

/// An axis of `edges` positions, or the first of some that have as many together, such as points and their neighbours.
fn row_axis(ty: &Type, edges: usize) -> Option<usize> {
    let spans_edges = |&axis: &usize| {
        let mut rows = 1;
        let is_reached = |&size: &usize| {
            rows *= size;
            rows == edges
        };
        ty.shape[axis] > 1 && ty.shape[axis..].iter().any(is_reached)
    };
    (0..ty.shape.len()).find(spans_edges)
}

/// How a node that must exist whole is made from slices of its input at `position`, if it can be.
fn end_of_chain(graph: &Graph, node: &Node, position: usize, rows: Rows) -> Option<Sliced> {
    let folded = match node.op {
        Op::MatMul => Some((Part::Folded(Reduction::Sum), vec![Some(2), Some(1)])),
        Op::Reduce(reduction @ (Reduction::Sum | Reduction::Mean | Reduction::Min | Reduction::Max), by) => {
            Some((Part::Folded(reduction), vec![Some(by.axis); node.inputs.len()]))
        }
        _ => None,
    };
    let joined =
        (0..node.ty.shape.len()).filter_map(|axis| Some((Part::Joined(axis), operand_axes(graph, node, axis)?)));
    let (part, operand_axes) = joined
        .chain(folded)
        .find(|(_, axes)| axes[position] == Some(rows.axis))?;
    Some(Sliced {
        part,
        edges: rows.edges,
        operand_axes,
    })
}

/// If a slice of a node along `axis` needs only the same slice of some inputs, the axis of each of those.
fn operand_axes(graph: &Graph, node: &Node, axis: usize) -> Option<Vec<Option<usize>>> {
    let first = &graph[*node.inputs.first()?].ty;
    let alike = Some(vec![Some(axis); node.inputs.len()]);
    match &node.op {
        Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast | Op::Detach => alike,
        &(Op::Slice(along, ..) | Op::Unslice(along, ..) | Op::Concat(along) | Op::Scan(_, along)) => {
            alike.filter(|_| along != axis)
        }
        Op::Reduce(_, by) | Op::Softmax(by) | Op::LogSoftmax(by) => {
            alike.filter(|_| by.axis != axis && node.index().is_none())
        }
        Op::Gather(by) => (by.axis == axis).then(|| vec![None, Some(axis)]),
        Op::Permute(order) => Some(vec![Some(order[axis])]),
        Op::Expand => Some(vec![Some(axis).filter(|&axis| first.shape[axis] > 1)]),
        Op::Reshape => {
            let [outer, len, _] = node.ty.around(axis);
            let matches = |&other: &usize| {
                let [other_outer, other_len, _] = first.around(other);
                other_outer == outer && other_len > 1 && len.max(other_len).is_multiple_of(len.min(other_len))
            };
            Some(vec![Some((0..first.shape.len()).find(matches).filter(|_| len > 1)?)])
        }
        Op::MatMul => Some(vec![
            Some(axis).filter(|&axis| axis != 2),
            Some(axis).filter(|&axis| axis != 1),
        ]),
        Op::Input(_)
        | Op::State(_)
        | Op::Constant(_)
        | Op::Iota
        | Op::Uniform(_)
        | Op::Convolve(_)
        | Op::MaxPool(_)
        | Op::Unpool(_)
        | Op::Check(..)
        | Op::PtrToIndex
        | Op::Put
        | Op::Arg(..)
        | Op::Sort { .. }
        | Op::Fps(..)
        | Op::Neighbors(_)
        | Op::Loop(_)
        | Op::Pinned(_)
        | Op::Placeholder
        | Op::Custom(_) => None,
    }
}

/// For each number of edges, the most equal units that every axis which follows them divides into.
pub fn units(graph: &Graph, parts: &[Option<Sliced>]) -> HashMap<usize, usize> {
    let mut units = HashMap::new();
    for (node, sliced) in graph
        .nodes
        .iter()
        .zip(parts)
        .filter_map(|(node, own)| Some((node, own.as_ref()?)))
    {
        let operands = node.inputs.iter().zip(&sliced.operand_axes);
        let lengths = operands.filter_map(|(&input, axis)| Some(graph[input].ty.shape[(*axis)?]));
        let common = units.entry(sliced.edges).or_insert(sliced.edges);
        *common = lengths
            .chain(sliced.axis().map(|axis| node.ty.shape[axis]))
            .fold(*common, common_divisor);
    }
    units
}

fn common_divisor(a: usize, b: usize) -> usize {
    if b == 0 { a } else { common_divisor(b, a % b) }
}
