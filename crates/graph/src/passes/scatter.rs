//! Two rewrites that undo how scatters are traced.

use zellige_data::Reduction;

use super::{Context, Optimized, copy, rewrite};
use crate::{Graph, Op, Result, Value};

/// A sum into constant zeros needs no `out`.
pub fn remove_zeros_output(graph: &Graph, context: &Context) -> Result<Optimized> {
    rewrite(graph, context, |node, inputs| match (&node.op, inputs) {
        (Op::Reduce(Reduction::Sum, _), &[src, index, out]) if is_zeros(out) => {
            tracing::trace!("Removing zeros output to scatter_add: {node}");
            Some(copy(node, &[src, index]))
        }
        _ => None,
    })
}

fn is_zeros(value: Value) -> bool {
    let node = value.node();
    match node.op {
        Op::Constant(tensor) => tensor.buffer().iter().all(|&byte| byte == 0),
        Op::Expand | Op::Reshape => is_zeros(Value::of(node.inputs[0])),
        _ => false,
    }
}

/// An index stretches by itself, and whole rows move along the axes where it does.
pub fn remove_index_expansion(graph: &Graph, context: &Context) -> Result<Optimized> {
    rewrite(graph, context, |node, inputs| {
        let (Op::Gather(_) | Op::Reduce(..) | Op::Arg(..) | Op::Softmax(_) | Op::LogSoftmax(_)) = node.op else {
            return None;
        };
        let expansion = Some(inputs.get(1)?.node()).filter(|index| index.op == Op::Expand)?;
        tracing::trace!("Removing index expansion node: {expansion}");
        let mut inputs = inputs.to_vec();
        inputs[1] = inputs[1].unexpanded();
        Some(copy(node, &inputs))
    })
}
