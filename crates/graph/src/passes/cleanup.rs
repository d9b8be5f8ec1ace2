//! Removes nodes that repeat others or that nothing needs.

use std::collections::HashMap;

use super::{Context, Optimized, copy, rewrite};
use crate::{Graph, Node, NodeId, Op, Result, Type, Value};

/// All that decides a node's value.
#[derive(PartialEq, Eq, Hash)]
struct Computation {
    op: Op,
    result: usize,
    inputs: Vec<NodeId>,
    ty: Type,
}

pub fn common_subexpressions(graph: &Graph, context: &Context) -> Result<Optimized> {
    let mut seen: HashMap<Computation, Value> = HashMap::with_capacity(graph.nodes.len());
    rewrite(graph, context, |node, inputs| {
        let computation = Computation {
            op: node.op.clone(),
            result: node.result,
            inputs: inputs.iter().map(|input| input.id()).collect(),
            ty: node.ty.clone(),
        };
        Some(*seen.entry(computation).or_insert_with(|| copy(node, inputs)))
    })
}

pub fn dead_code(traced: &Graph, _: &Context) -> Result<Optimized> {
    let mut graph = traced.without_nodes();
    let mut node_of: Vec<Option<NodeId>> = Vec::with_capacity(traced.nodes.len());
    for (node, is_live) in traced.nodes.iter().zip(traced.ancestors(traced.roots())) {
        node_of.push(is_live.then_some(NodeId(graph.nodes.len() as u32)));
        if is_live {
            let inputs = node.inputs.iter().filter_map(|input| node_of[input.index()]).collect();
            graph.nodes.push(Node { inputs, ..node.clone() });
        }
    }
    let renumbered = |(role, id): &(crate::Role, NodeId)| Some((role.clone(), node_of[id.index()]?));
    graph.outputs = traced.outputs.iter().filter_map(renumbered).collect();
    Ok(Optimized { graph, node_of })
}
