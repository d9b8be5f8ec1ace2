//! Removes nodes that repeat others or that nothing needs.

use std::collections::HashMap;
use std::mem::discriminant;

use super::{Context, copy, rewrite};
use crate::{Graph, Node, NodeId, Op, Result, Value};

pub fn common_subexpressions(graph: &Graph, context: &Context) -> Result<Graph> {
    let mut seen: HashMap<_, Vec<(Op, Value)>> = HashMap::new();
    rewrite(graph, context, |node, inputs| {
        let ids: Vec<NodeId> = inputs.iter().map(|input| input.id()).collect();
        let alike = seen.entry((discriminant(&node.op), ids, node.ty.clone())).or_default();
        alike
            .iter()
            .find(|(op, _)| *op == node.op)
            .map(|&(_, value)| value)
            .or_else(|| {
                let value = copy(node, inputs);
                alike.push((node.op.clone(), value));
                Some(value)
            })
    })
}

/// Checks stay, so that bad input is refused whether or not its result is used.
pub fn dead_code(graph: &Graph, _: &Context) -> Result<Graph> {
    let checks = graph
        .iter()
        .filter(|(_, node)| matches!(node.op, Op::Check(..)))
        .map(|(id, _)| id);
    let live = graph.ancestors(graph.outputs.iter().map(|&(_, id)| id).chain(checks));
    let mut renumbered = Vec::new();
    let mut nodes = Vec::new();
    for (node, live) in graph.nodes.iter().zip(live) {
        renumbered.push(NodeId(nodes.len() as u32));
        if live {
            nodes.push(Node {
                inputs: node.inputs.iter().map(|input| renumbered[input.index()]).collect(),
                ..node.clone()
            });
        }
    }
    let outputs = graph
        .outputs
        .iter()
        .map(|(role, id)| (role.clone(), renumbered[id.index()]))
        .collect();
    Ok(Graph {
        nodes,
        outputs,
        ..graph.clone()
    })
}
