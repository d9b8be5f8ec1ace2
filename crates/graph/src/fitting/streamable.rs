//! The states that can lie off the chip at little cost.

use std::cmp::Reverse;
use std::collections::HashSet;

use super::bases;
use crate::{Graph, Op, Parameter};

/// A smaller state is not worth a transfer of its own.
const LEAST_BYTES: usize = 8 << 10;

/// Those that are only looked up, or only updated element by element, as an optimiser's are. The largest come first.
pub fn streamable(sections: &[&Graph]) -> Vec<Parameter> {
    let mut is_used_whole = HashSet::new();
    for graph in sections {
        let bases = bases(graph);
        // A node leads to work if a product, a reduction or the like needs it.
        let mut leads_to_work = vec![false; graph.nodes.len()];
        for (id, node) in graph.iter().rev() {
            for (position, input) in node.inputs.iter().enumerate() {
                let is_table = matches!((&node.op, position), (Op::Gather(_), 0) | (Op::Put, 2))
                    && matches!(graph[bases[input.index()]].op, Op::State(_));
                let passes_on =
                    node.op.is_view() || matches!(node.op, Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast);
                leads_to_work[input.index()] |= !is_table && (!passes_on || leads_to_work[id.index()]);
            }
            if let Op::State(state) = node.op {
                is_used_whole.extend(leads_to_work[id.index()].then_some(&graph.states[state]));
            }
        }
    }
    let all = sections.iter().flat_map(|graph| &graph.states);
    let mut found: Vec<Parameter> = all
        .filter(|state| state.ty().bytes() >= LEAST_BYTES && is_used_whole.insert(state))
        .cloned()
        .collect();
    found.sort_by_key(|state| Reverse(state.ty().bytes()));
    found
}
