//! Reverse-mode differentiation. Each op's rule stands beside the op.

use crate::tracer::{call, ensure, on_behalf_of, with_tracer};
use crate::{Graph, NodeId, Op, Origin, Value, ops};

/// A node as its gradient rule sees it.
pub(crate) struct Backward<'a> {
    pub op: &'a Op,
    pub inputs: &'a [Value],
    pub output: Value,
    /// The gradient of the output.
    pub upstream: Value,
}

/// Adds the nodes that carry `upstream`, the gradient of `output`, back to each of `sources`.
///
/// A source that the output does not depend on gets zeros.
#[track_caller]
pub fn gradients(output: Value, upstream: Value, sources: &[Value]) -> Vec<Value> {
    call("gradient", || {
        ensure!(output.dtype().is_float(), "{} has no gradient", output.ty());
        ensure!(
            output.ty() == upstream.ty(),
            "the upstream gradient is {}, but the output is {}",
            upstream.ty(),
            output.ty()
        );
        let graph = with_tracer(|tracer| tracer.graph.clone());
        sources.iter().for_each(|source| {
            ensure!(source.dtype().is_float(), "{} has no gradient", source.ty());
        });
        let wanted = carrying(&graph, sources.iter().map(|source| source.id()));

        let mut totals: Vec<Option<Value>> = vec![None; graph.nodes.len()];
        totals[output.id().index()] = Some(upstream.snapshot());
        let mut backward_origins = vec![None; graph.origins.len()];
        for (id, node) in graph.iter().rev().filter(|(_, node)| node.op != Op::Detach) {
            let Some(upstream) = totals[id.index()] else { continue };
            let origin = *backward_origins[node.origin].get_or_insert_with(|| backward_of(&graph.origins[node.origin]));
            let inputs: Vec<Value> = node.inputs.iter().copied().map(Value::of).collect();
            let backward = Backward {
                op: &node.op,
                inputs: &inputs,
                output: Value::of(id),
                upstream,
            };
            for (position, input) in node
                .inputs
                .iter()
                .enumerate()
                .filter(|(_, input)| wanted[input.index()])
            {
                on_behalf_of(origin, || {
                    let part = ops::gradient(&backward, position);
                    let total = &mut totals[input.index()];
                    *total = Some(total.map_or(part, |total| total + part).snapshot());
                });
            }
        }
        sources
            .iter()
            .map(|source| totals[source.id().index()].unwrap_or_else(|| source.full_like(0.0)))
            .collect()
    })
}

/// For each node, whether a gradient passes through it to one of `sources`.
pub(crate) fn carrying(graph: &Graph, sources: impl IntoIterator<Item = NodeId>) -> Vec<bool> {
    let mut carries = vec![false; graph.nodes.len()];
    sources.into_iter().for_each(|source| carries[source.index()] = true);
    for (id, node) in graph
        .iter()
        .filter(|(_, node)| node.ty.dtype.is_float() && node.op != Op::Detach)
    {
        carries[id.index()] |= node.inputs.iter().any(|input| carries[input.index()]);
    }
    carries
}

fn backward_of(forward: &Origin) -> usize {
    with_tracer(|tracer| {
        tracer.graph.origins.push(Origin {
            backward: true,
            ..forward.clone()
        });
        tracer.graph.origins.len() - 1
    })
}
