//! Updates a large table only in the rows that its gradient names.
//!
//! The new value of a state is followed through its arithmetic, to see what it is in the rows that no key names. If it
//! is the old value there, as under plain SGD, Adagrad and SparseAdam, the same arithmetic is done on a row for each
//! key, and those rows are put back.

use std::collections::HashMap;

use zellige_data::{Binary, Reduction, Unary};

use super::tables::SPARSITY;
use super::{Context, Optimized, copy, inputs_of, rewrite_by_id};
use crate::tracer::emit;
use crate::{Graph, Grouping, Node, NodeId, Op, Result, Role, Type, Value};

/// The lookups cost about as much for each key as passing over this many elements of the table does.
const ELEMENTS_FOR_EACH_KEY: usize = 2048;
/// And their supersteps as much as passing over this many.
const LEAST_ELEMENTS: usize = 1 << 20;

/// The rows of a table that a column of keys names.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Named {
    keys: NodeId,
    by: Grouping,
}

/// What a node holds outside some named rows.
#[derive(Clone, Copy)]
enum Elsewhere {
    Zero(Named),
    /// The value of this state's node. Without named rows, it has that everywhere.
    Kept(NodeId, Option<Named>),
    Unknown,
}

/// The one element that a node repeats, if it does.
fn scalar(graph: &Graph, id: NodeId) -> Option<NodeId> {
    match graph[id].op {
        Op::Expand | Op::Reshape => scalar(graph, graph[id].inputs[0]),
        _ => (graph[id].ty.elements() == 1).then_some(id),
    }
}

fn is_zero(graph: &Graph, id: NodeId) -> bool {
    let source = scalar(graph, id).map(|id| &graph[id].op);
    matches!(source, Some(Op::Constant(tensor)) if tensor.buffer().iter().all(|&byte| byte == 0))
}

/// Whether a node repeats each element of a column along its row.
fn stretches_rows(graph: &Graph, node: &Node, named: Named) -> bool {
    let from = &graph[node.inputs[0]].ty;
    node.op == Op::Expand
        && from.elements() == named.by.size
        && [from, &node.ty].map(|ty| ty.shape[0]) == [named.by.size; 2]
}

fn elsewhere(graph: &Graph, id: NodeId, earlier: &[Elsewhere]) -> Elsewhere {
    use Binary::{Add, Div, Mul, Ne, Sub};
    use Elsewhere::{Kept, Unknown, Zero};
    let node = &graph[id];
    let inputs: Vec<Elsewhere> = node.inputs.iter().map(|input| earlier[input.index()]).collect();
    let is_scalar = |id: NodeId| scalar(graph, id).is_some();
    // A scalar, or a root with an epsilon.
    let is_divisor = |id: NodeId| is_scalar(id) || graph[id].op == Op::Binary(Add) && is_scalar(graph[id].inputs[1]);
    let is_exact = |state: NodeId| node.ty.dtype.is_float() && node.ty.dtype.size() >= graph[state].ty.dtype.size();
    match (&node.op, &inputs[..]) {
        (Op::State(_), _) if node.ty.dtype.is_float() => Kept(id, None),
        (&Op::Reduce(Reduction::Sum, by), [_, _]) if graph[node.inputs[1]].ty.elements() * SPARSITY <= by.size => {
            Zero(Named {
                keys: node.inputs[1],
                by,
            })
        }
        (Op::Reshape, &[same]) => same,
        (Op::Cast, &[Kept(state, named)]) if is_exact(state) => Kept(state, named),
        (Op::Cast | Op::Unary(Unary::Neg), &[Zero(named)]) => Zero(named),
        (Op::Expand, &[Zero(named)]) if stretches_rows(graph, node, named) => Zero(named),
        (Op::Binary(Add | Sub | Mul), &[Zero(named), Zero(other)]) if named == other => Zero(named),
        (Op::Binary(Mul), &[Zero(named), _]) if is_scalar(node.inputs[1]) => Zero(named),
        (Op::Binary(Mul), &[_, Zero(named)]) if is_scalar(node.inputs[0]) => Zero(named),
        (Op::Binary(Div), &[Zero(named), _]) if is_divisor(node.inputs[1]) => Zero(named),
        (Op::Binary(Ne), &[Zero(named), _]) if is_zero(graph, node.inputs[1]) => Zero(named),
        (Op::Binary(Add | Sub), &[Kept(state, changed), Zero(named)])
        | (Op::Select, &[Zero(named), _, Kept(state, changed)])
            if changed.is_none_or(|changed| changed == named) =>
        {
            Kept(state, Some(named))
        }
        _ => Unknown,
    }
}

/// For each node that is a large state's new value and changes few rows, the state's node and those rows.
fn updates(graph: &Graph) -> HashMap<NodeId, (NodeId, Named)> {
    let mut all = Vec::with_capacity(graph.nodes.len());
    for (id, _) in graph.iter() {
        all.push(elsewhere(graph, id, &all));
    }
    let update = |(role, id): &(Role, NodeId)| {
        let (&Role::State(position), Elsewhere::Kept(state, Some(named))) = (role, all[id.index()]) else {
            return None;
        };
        let least = LEAST_ELEMENTS.max(ELEMENTS_FOR_EACH_KEY * graph[named.keys].ty.elements());
        let is_worthwhile = graph[state].ty.elements() >= least && graph[named.keys].ty.elements() > 0;
        (graph[state].op == Op::State(position) && is_worthwhile).then_some((*id, (state, named)))
    };
    graph.outputs.iter().filter_map(update).collect()
}

pub fn may_apply(graph: &Graph) -> bool {
    graph.assigned().any(|state| state.ty().elements() >= LEAST_ELEMENTS)
}

/// The matrices that have, for each key, a node's row.
struct RowsOfKeys<'g> {
    graph: &'g Graph,
    known: HashMap<(NodeId, Named), Value>,
}

fn as_table(value: Value, named: Named) -> Value {
    value.reshape(&[named.by.size, value.ty().elements() / named.by.size])
}

fn look_up(value: Value, named: Named, values: &[Value]) -> Value {
    let (table, keys) = (as_table(value, named), values[named.keys.index()]);
    let ty = Type::new(table.dtype(), &[keys.size(0), table.size(1)]);
    emit(Op::Gather(named.by), &[table, keys], ty)
}

impl RowsOfKeys<'_> {
    fn of(&mut self, id: NodeId, named: Named, values: &[Value]) -> Value {
        if let Some(&known) = self.known.get(&(id, named)) {
            return known;
        }
        let (graph, node) = (self.graph, &self.graph[id]);
        let shape = [graph[named.keys].ty.elements(), node.ty.elements() / named.by.size];
        let mut rows_of = |input: NodeId| self.of(input, named, values);
        let rows = match (&node.op, scalar(graph, id)) {
            (_, Some(scalar)) => values[scalar.index()].reshape(&[1, 1]).expand(&shape),
            (Op::Reshape, _) => rows_of(node.inputs[0]),
            (Op::Expand, _) if stretches_rows(graph, node, named) => rows_of(node.inputs[0]).expand(&shape),
            (Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast, _) => {
                let inputs: Vec<Value> = node.inputs.iter().map(|&input| rows_of(input)).collect();
                emit(node.op.clone(), &inputs, Type::new(node.ty.dtype, &shape))
            }
            _ => look_up(values[id.index()], named, values),
        };
        self.known.insert((id, named), rows);
        rows
    }
}

pub fn run(graph: &Graph, context: &Context) -> Result<Optimized> {
    let updates = updates(graph);
    let mut rows = RowsOfKeys {
        graph,
        known: HashMap::new(),
    };
    rewrite_by_id(graph, context, |id, values| {
        let node = &graph[id];
        // The totals are taken where the gradient was, before any other table that it reads has changed.
        if let (Op::Reduce(Reduction::Sum, _), Some((keys, by))) = (&node.op, node.index())
            && updates.values().any(|&(_, named)| named == Named { keys, by })
        {
            let (sum, named) = (copy(node, &inputs_of(node, values)), Named { keys, by });
            rows.known.insert((id, named), look_up(sum, named, values));
            return Some(sum);
        }
        let &(state, named) = updates.get(&id)?;
        tracing::trace!("Updating only the named rows: {node}");
        let table = as_table(values[state.index()], named);
        let inputs = [rows.of(id, named, values), values[named.keys.index()], table];
        Some(emit(Op::Put, &inputs, table.ty()).reshape(&node.ty.shape))
    })
}
