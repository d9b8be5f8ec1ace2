//! What a graph, as it was traced, says about the remedies that could apply to it.

use zellige_graph::{Node, NodeId, Op};

use crate::{DType, Graph, Traced};

/// An input is worth making a constant if it decides where this share of all indexed elements go.
const LEAST_SHARE: f64 = 0.05;

pub fn trains(traced: &Traced) -> bool {
    let graph = &traced.graph;
    let has_gradients = graph.nodes.iter().any(|node| graph.origins[node.origin].backward);
    traced.update.is_some() || has_gradients && graph.assigned().any(|state| state.ty().dtype.is_float())
}

pub fn multiplies_halves(graph: &Graph) -> bool {
    graph
        .nodes
        .iter()
        .any(|node| node.op == Op::MatMul && node.ty.dtype == DType::F16)
}

/// The elements that an op with an index moves.
pub fn moved(graph: &Graph, node: &Node) -> usize {
    let members = if matches!(node.op, Op::Gather(_)) {
        node
    } else {
        &graph[node.inputs[0]]
    };
    members.ty.elements()
}

/// The inputs that the graph's larger indices are computed from. An index that depends on floats is left out.
pub fn index_inputs(graph: &Graph) -> Vec<usize> {
    let mut is_exact: Vec<bool> = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        let is_data = matches!(node.op, Op::State(_)) || matches!(node.op, Op::Input(_)) && node.ty.dtype.is_float();
        is_exact.push(!is_data && node.inputs.iter().all(|input| is_exact[input.index()]));
    }
    let indexed = || {
        graph
            .nodes
            .iter()
            .filter_map(|node| Some((node.index()?.0, moved(graph, node))))
    };
    let all: usize = indexed().map(|(_, elements)| elements).sum();
    let share_of = |input: NodeId| {
        let depends = descendants(graph, input);
        let own = indexed().filter(|(index, _)| is_exact[index.index()] && depends[index.index()]);
        own.map(|(_, elements)| elements).sum::<usize>() as f64 / all as f64
    };
    let worthwhile = |(id, node): (NodeId, &Node)| match node.op {
        Op::Input(position) if is_exact[id.index()] && share_of(id) >= LEAST_SHARE => Some(position),
        _ => None,
    };
    graph.iter().filter_map(worthwhile).collect()
}

fn descendants(graph: &Graph, root: NodeId) -> Vec<bool> {
    let mut depends: Vec<bool> = Vec::with_capacity(graph.nodes.len());
    for (id, node) in graph.iter() {
        depends.push(id == root || node.inputs.iter().any(|input| depends[input.index()]));
    }
    depends
}

/// The rows of one part of a call, if every input has as many, and no index joins one row to another.
pub fn batch_rows(graph: &Graph) -> Option<usize> {
    let rows = *graph.inputs.first()?.shape.first()?;
    let are_alike = graph.inputs.iter().all(|ty| ty.shape.first() == Some(&rows));
    let mut has_input: Vec<bool> = Vec::with_capacity(graph.nodes.len());
    for node in &graph.nodes {
        has_input.push(matches!(node.op, Op::Input(_)) || node.inputs.iter().any(|input| has_input[input.index()]));
    }
    // Looking up a weight's rows joins none, and neither does the gradient of that.
    let joins_rows = |node: &Node| {
        let is_along_rows = node.index().is_some_and(|(_, by)| by.axis == 0);
        let is_lookup = matches!(node.op, Op::Gather(_)) && !has_input[node.inputs[0].index()];
        let is_search = matches!(node.op, Op::Neighbors(_) | Op::Fps(..));
        is_search || is_along_rows && !is_lookup && !graph.origins[node.origin].backward
    };
    (are_alike && !graph.nodes.iter().any(joins_rows)).then_some(rows)
}
