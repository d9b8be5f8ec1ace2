//! Computes at compile time what depends on constants alone.

use super::{Context, rewrite};
use crate::ops::constant;
use crate::{Graph, Op, Result};

/// A result may be this large even if it comes from smaller constants.
const FREE_ELEMENTS: usize = 16;
/// Nothing is folded through a larger tensor than this, unless it was given as a constant.
const MOST_ELEMENTS: usize = 1 << 24;

/// A result that is larger than the constants behind it is left to the device, which can often avoid storing it.
pub fn run(graph: &Graph, context: &Context) -> Result<Graph> {
    // For each node that depends on constants alone, the elements of the largest.
    let mut largest_source: Vec<Option<usize>> = Vec::new();
    rewrite(graph, context, |node, inputs| {
        let own = match node.op {
            Op::Input(_) | Op::State(_) | Op::Custom(_) => None,
            Op::Constant(_) => Some(node.ty.elements()),
            _ => Some(0),
        };
        let sources = node.inputs.iter().map(|input| largest_source[input.index()]);
        let grows = matches!(node.op, Op::Concat(_) | Op::PtrToIndex);
        let largest = sources.fold(own, |largest, source| Some(largest?.max(source?)));
        let largest = largest.filter(|&largest| node.ty.elements() <= largest.max(MOST_ELEMENTS));
        largest_source.push(largest.map(|largest| {
            if grows {
                node.ty.elements().max(largest)
            } else {
                largest
            }
        }));

        let allowed = largest_source.last().copied().flatten()?.max(FREE_ELEMENTS);
        if inputs.is_empty() || node.op == Op::Expand || node.ty.elements() > allowed {
            return None;
        }
        tracing::trace!("Folding constant node: {node}");
        let values: Vec<_> = inputs.iter().map(|input| input.to_constant()).collect();
        let folded = (context.evaluate)(&graph.origins[node.origin], node, &values.iter().collect::<Vec<_>>());
        Some(constant(folded.unwrap_or_else(|error| crate::fail(error))))
    })
}
