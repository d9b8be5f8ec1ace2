//! Reverse-mode differentiation. Each op's rule stands beside the op.

use std::cell::OnceCell;
use std::collections::HashMap;

use crate::tracer::{call, ensure, on_behalf_of, with_tracer};
use crate::{Graph, Node, NodeId, Op, Origin, Value, ops};

/// A node as its gradient rule sees it.
pub(crate) struct Backward<'a> {
    pub op: &'a Op,
    pub inputs: &'a [Value],
    pub output: Value,
    /// The gradient of the output.
    pub upstream: Value,
    /// Where each part of a concatenation starts, worked out once for all of them.
    pub starts: OnceCell<Vec<usize>>,
}

/// Adds the nodes that carry `upstream`, the gradient of `output`, back to each of `sources`.
///
/// A source that the output does not depend on gets zeros. The results are ordinary values, which have gradients
/// in their turn.
#[track_caller]
pub fn gradients(output: Value, upstream: Value, sources: &[Value]) -> Vec<Value> {
    call("gradient", || {
        for value in sources.iter().chain([&output]) {
            ensure!(value.dtype().is_float(), "{} has no gradient", value.ty());
        }
        ensure!(
            output.ty() == upstream.ty(),
            "the upstream gradient is {}, but the output is {}",
            upstream.ty(),
            output.ty()
        );
        let source_ids: Vec<NodeId> = sources.iter().map(|source| source.id()).collect();
        let wanted = with_tracer(|tracer| leading_to(&tracer.graph, &source_ids));

        let mut totals: Vec<Option<Value>> = vec![None; wanted.len()];
        totals[output.id().index()] = Some(upstream.snapshot());
        let mut backward_origins = HashMap::new();
        for id in (0..=output.id().0).rev().map(NodeId) {
            let Some(upstream) = totals[id.index()] else { continue };
            let node = Value::of(id).node();
            if !passes_gradient(&node) {
                continue;
            }
            let origin = *backward_origins
                .entry(node.origin)
                .or_insert_with(|| backward_of(node.origin));
            let inputs: Vec<Value> = node.inputs.iter().copied().map(Value::of).collect();
            let backward = Backward {
                op: &node.op,
                inputs: &inputs,
                output: Value::of(id),
                upstream,
                starts: OnceCell::new(),
            };
            for (position, input) in node.inputs.iter().enumerate() {
                if wanted[input.index()] {
                    on_behalf_of(origin, || {
                        let part = ops::gradient(&backward, position);
                        let total = &mut totals[input.index()];
                        *total = Some(total.map_or(part, |total| total + part).snapshot());
                    });
                }
            }
        }
        let total = |source: &Value| totals[source.id().index()].unwrap_or_else(|| source.full_like(0.0));
        sources.iter().map(total).collect()
    })
}

impl Value {
    /// Whether a gradient of this value reaches another.
    pub fn has_gradient_for(self, other: Self) -> bool {
        let root = self.id();
        let other = other.id();
        with_tracer(|tracer| {
            let known = tracer.gradient_reach.take().filter(|(asked, _)| *asked == root);
            let reach = known.unwrap_or_else(|| (root, reached_from(&tracer.graph, root)));
            let (_, reached) = tracer.gradient_reach.insert(reach);
            reached.get(other.index()) == Some(&true)
        })
    }
}

fn passes_gradient(node: &Node) -> bool {
    node.ty.dtype.is_float() && node.op != Op::Detach
}

/// For each node, whether a gradient passes through it to one of `sources`.
fn leading_to(graph: &Graph, sources: &[NodeId]) -> Vec<bool> {
    let mut leads = vec![false; graph.nodes.len()];
    for source in sources {
        leads[source.index()] = true;
    }
    for (id, node) in graph.iter().filter(|(_, node)| passes_gradient(node)) {
        leads[id.index()] |= node.inputs.iter().any(|input| leads[input.index()]);
    }
    leads
}

/// For each node up to `root`, whether the gradient of `root` reaches it.
fn reached_from(graph: &Graph, root: NodeId) -> Vec<bool> {
    let mut reached = vec![false; root.index() + 1];
    reached[root.index()] = true;
    for (index, node) in graph.nodes[..=root.index()].iter().enumerate().rev() {
        if reached[index] && passes_gradient(node) {
            for input in &node.inputs {
                reached[input.index()] = true;
            }
        }
    }
    reached
}

fn backward_of(forward: usize) -> usize {
    with_tracer(|tracer| {
        tracer.add_origin(Origin {
            backward: true,
            ..tracer.graph.origins[forward].clone()
        })
    })
}
