//! Keeps the gradient of a large table small: it has a row for each lookup until the update needs the whole.

use zellige_data::{Binary, Reduction};

use super::{Context, Optimized, rewrite};
use crate::ops::concat;
use crate::tracer::emit;
use crate::{Graph, Grouping, Op, Result, Value};

/// A sum is worth keeping as rows if the table has this many times as many.
pub const SPARSITY: usize = 4;

/// A sum of few rows into a table of many.
struct Rows {
    rows: Value,
    keys: Value,
    by: Grouping,
}

impl Rows {
    fn of(table: Value) -> Option<Self> {
        let node = table.unreshaped().node();
        let (Op::Reduce(Reduction::Sum, by), &[rows, keys]) = (node.op, &node.inputs[..]) else {
            return None;
        };
        let [rows, keys] = [rows, keys].map(Value::of);
        (rows.size(0) * SPARSITY <= by.size).then_some(Self { rows, keys, by })
    }
}

/// A table that is looked up several times gets one sum of all the rows, and not a table of sums for each.
pub fn join_row_sums(graph: &Graph, context: &Context) -> Result<Optimized> {
    let uses = graph.uses();
    rewrite(graph, context, |node, inputs| {
        let is_only_added = |&input| [input, graph.unreshaped(input)].iter().all(|id| uses[id.index()] == 1);
        if node.op != Op::Binary(Binary::Add) || !node.inputs.iter().all(is_only_added) {
            return None;
        }
        let [first, second] = [Rows::of(inputs[0])?, Rows::of(inputs[1])?];
        // Keys that are known now have plans of their own.
        if first.by.size != second.by.size || first.keys.is_constant() != second.keys.is_constant() {
            return None;
        }
        tracing::trace!("Joining sums of rows: {node}");
        let by = Grouping {
            sorted: false,
            partial: first.by.partial || second.by.partial,
            ..first.by
        };
        let joined = [[first.rows, second.rows], [first.keys, second.keys]].map(|parts| concat(&parts, 0));
        let table = inputs[0].unreshaped().ty();
        Some(emit(Op::Reduce(Reduction::Sum, by), &joined, table).reshape(&node.ty.shape))
    })
}
