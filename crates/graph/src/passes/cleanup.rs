//! Removes nodes that repeat others or that nothing needs.

use std::collections::HashMap;

use super::{Context, Optimized, copy, rewrite};
use crate::{Check, Graph, Node, NodeId, Op, Result, Type, Value};

/// All that decides a node's elements.
#[derive(PartialEq, Eq, Hash)]
struct Computation {
    op: Op,
    result: usize,
    inputs: Vec<NodeId>,
    ty: Type,
}

impl Computation {
    /// Layers give one index many shapes, so shapes count only where they decide the elements.
    fn of(node: &Node, inputs: &[Value], across_shapes: bool) -> Self {
        let ignores_shape = match node.op {
            _ if !across_shapes => false,
            Op::Check(rule, _) => !matches!(rule, Check::Index { sorted: true, .. }),
            Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast => true,
            Op::Expand => inputs[0].ty().elements() == 1,
            _ => false,
        };
        let source = |input: &Value| if ignores_shape { input.unreshaped() } else { *input };
        let flat = [node.ty.elements()];
        if ignores_shape
            && node.op == Op::Expand
            && let Op::Constant(number) = inputs[0].unreshaped().node().op
        {
            return Self {
                op: Op::Constant(number.reshape(&[]).expect("it has one element")),
                result: 0,
                inputs: Vec::new(),
                ty: Type::new(node.ty.dtype, &flat),
            };
        }
        Self {
            op: match node.op {
                // Only the first of two such checks can fail, whatever each calls the value.
                Op::Check(rule, _) if across_shapes => Op::Check(rule, ""),
                _ => node.op.clone(),
            },
            result: node.result,
            inputs: inputs.iter().map(|input| source(input).id()).collect(),
            ty: Type::new(node.ty.dtype, if ignores_shape { &flat } else { &node.ty.shape }),
        }
    }
}

pub fn common_subexpressions(graph: &Graph, context: &Context) -> Result<Optimized> {
    let across_shapes = context.passes.simplify;
    let mut seen: HashMap<Computation, Value> = HashMap::with_capacity(graph.nodes.len());
    let mut reshapes: HashMap<(NodeId, Vec<usize>), Value> = HashMap::new();
    rewrite(graph, context, |node, inputs| {
        let elements = match node.op {
            Op::Reshape if across_shapes => inputs[0].unreshaped(),
            _ => *seen
                .entry(Computation::of(node, inputs, across_shapes))
                .or_insert_with(|| copy(node, inputs)),
        };
        if elements.ty().shape == node.ty.shape {
            return Some(elements);
        }
        let shaped = reshapes.entry((elements.id(), node.ty.shape.clone()));
        Some(*shaped.or_insert_with(|| elements.reshape(&node.ty.shape)))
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
