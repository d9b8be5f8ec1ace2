//! Cuts an update in two, so that each replica only keeps and updates its own row of some states.
//!
//! Each such state is taken as a matrix with a row for each replica. The first graph does all the element-by-element
//! work that follows from them, on one row. What the rest needs of its results, it leaves on *boards*, whose rows the
//! replicas then give each other. The second graph is that rest.

use std::collections::{HashMap, HashSet};

use zellige_data::DType;

use crate::ops::{concat, index_select, zeros};
use crate::tracer::{attributed, emit, emit_result};
use crate::{Graph, NodeId, Op, Parameter, Result, Role, TraceOptions, Type, Value, trace};

/// How the name of a board starts, unless it has the memory of another matrix.
pub const BOARD_PREFIX: &str = "the replicas' results ";

/// An update in two graphs.
#[derive(Clone, Debug)]
pub struct Sharded {
    /// What each replica runs on its own rows. It gives every row of a board the same elements.
    pub own: Graph,
    /// What follows once row `r` of each board is that of replica `r`.
    pub rest: Graph,
    /// For each parameter that is one replica's row, the state that it is a row of.
    pub wholes: HashMap<Parameter, Parameter>,
    /// The matrices whose rows the replicas give each other.
    pub boards: HashSet<Parameter>,
    /// The replica's number, as an i32 vector of one element.
    pub replica: Parameter,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Place {
    /// It does not depend on a sharded state, so either graph can compute it.
    Anywhere,
    Own,
    Rest,
}

/// The elements as a matrix of this many rows, padded with zeros.
pub fn in_rows(value: Value, rows: usize) -> Value {
    let elements = value.ty().elements();
    let columns = elements.div_ceil(rows);
    let padded = match rows * columns - elements {
        0 => value,
        padding => concat(&[value.reshape(&[elements]), zeros(value.dtype(), &[padding])], 0),
    };
    padded.reshape(&[rows, columns])
}

/// Undoes [`in_rows`].
pub fn from_rows(rows: Value, shape: &[usize]) -> Value {
    if rows.shape() == shape {
        return rows;
    }
    let line = rows.reshape(&[rows.ty().elements()]);
    line.slice(0, 0..shape.iter().product()).reshape(shape)
}

fn is_elementwise(op: &Op) -> bool {
    matches!(
        op,
        Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast | Op::Detach | Op::Reshape
    )
}

fn next_values(graph: &Graph) -> impl Iterator<Item = (&Parameter, NodeId)> {
    graph.outputs.iter().filter_map(|(role, id)| match *role {
        Role::State(state) => Some((&graph.states[state], *id)),
        _ => None,
    })
}

struct Split<'g> {
    update: &'g Graph,
    replicas: usize,
    sharded: HashSet<Parameter>,
    /// The values that go from the first graph to the second, in the graph's order.
    handed: Vec<NodeId>,
}

impl<'g> Split<'g> {
    /// A state whose next value needs another replica's rows stays whole.
    fn new(update: &'g Graph, mut sharded: HashSet<Parameter>, replicas: usize) -> Self {
        let places = loop {
            let places = Self::places(update, &sharded);
            let late = next_values(update).filter(|&(_, id)| places[id.index()] == Place::Rest);
            if late.filter(|&(state, _)| sharded.remove(state)).count() == 0 {
                break places;
            }
        };
        let rest = update.iter().filter(|(id, _)| places[id.index()] == Place::Rest);
        let unsharded = next_values(update).filter(|(state, _)| !sharded.contains(state));
        let needed = rest.flat_map(|(_, node)| node.inputs.iter().copied());
        let needed = needed.chain(unsharded.map(|(_, id)| id));
        let needed: HashSet<NodeId> = needed.filter(|id| places[id.index()] == Place::Own).collect();
        // What follows from values that are handed on anyway is computed again.
        let follows = |inputs: &[NodeId]| !inputs.is_empty() && inputs.iter().all(|input| needed.contains(input));
        let handed = update
            .iter()
            .filter(|(id, node)| needed.contains(id) && !follows(&node.inputs));
        Self {
            handed: handed.map(|(id, _)| id).collect(),
            update,
            replicas,
            sharded,
        }
    }

    fn places(update: &Graph, sharded: &HashSet<Parameter>) -> Vec<Place> {
        let mut places: Vec<Place> = Vec::with_capacity(update.nodes.len());
        for node in &update.nodes {
            let latest = node.inputs.iter().map(|input| places[input.index()]).max();
            places.push(match (&node.op, latest) {
                (&Op::State(state), _) if sharded.contains(&update.states[state]) => Place::Own,
                (op, Some(Place::Own)) if !is_elementwise(op) => Place::Rest,
                (_, latest) => latest.unwrap_or(Place::Anywhere),
            });
        }
        places
    }

    fn row_type(&self, ty: &Type, rows: usize) -> Type {
        Type::new(ty.dtype, &[rows, ty.elements().div_ceil(self.replicas)])
    }

    /// The nodes that these depend on, as far back as `stops` allows.
    fn reach(&self, roots: impl IntoIterator<Item = NodeId>, stops: impl Fn(NodeId) -> bool) -> Vec<bool> {
        let mut is_reached = vec![false; self.update.nodes.len()];
        roots.into_iter().for_each(|id| is_reached[id.index()] = true);
        for (id, node) in self.update.iter().rev() {
            if is_reached[id.index()] && !stops(id) {
                node.inputs.iter().for_each(|input| is_reached[input.index()] = true);
            }
        }
        is_reached
    }

    fn assigned(&self, is_sharded: bool) -> impl Iterator<Item = (&Parameter, NodeId)> {
        next_values(self.update).filter(move |(state, _)| self.sharded.contains(state) == is_sharded)
    }

    fn needed_by_rest(&self) -> Vec<bool> {
        let roots = self.assigned(false).map(|(_, id)| id).chain(self.update.checks());
        self.reach(roots, |id| self.handed.binary_search(&id).is_ok())
    }

    /// A board takes the memory of a matrix among `spare` that the second graph does not read, if one has its type.
    fn boards(&self, spare: &[Parameter]) -> Vec<Parameter> {
        let is_needed = self.needed_by_rest();
        let read = self.update.iter().filter_map(|(id, node)| match node.op {
            Op::State(state) if is_needed[id.index()] => Some(&self.update.states[state]),
            _ => None,
        });
        let read: HashSet<&Parameter> = read.collect();
        let mut spare: Vec<&Parameter> = spare.iter().filter(|state| !read.contains(state)).collect();
        let board = |(nth, &id): (usize, &NodeId)| {
            let ty = self.row_type(&self.update[id].ty, self.replicas);
            match spare.iter().position(|state| *state.ty() == ty) {
                Some(found) => spare.remove(found).clone(),
                None => Parameter::declared(format!("{BOARD_PREFIX}{nth}"), ty),
            }
        };
        self.handed.iter().enumerate().map(board).collect()
    }

    /// Inside a trace, the whole value of each needed node. `given` may supply one.
    fn copy(&self, is_needed: &[bool], given: impl Fn(NodeId) -> Option<Value>) -> HashMap<NodeId, Value> {
        let mut values = HashMap::new();
        for (id, node) in self.update.iter().filter(|(id, _)| is_needed[id.index()]) {
            let copied = || match node.op {
                Op::State(state) => self.update.states[state].value(),
                _ => {
                    let inputs: Vec<Value> = node.inputs.iter().map(|input| values[input]).collect();
                    emit_result(node.op.clone(), node.result, &inputs, node.ty.clone())
                }
            };
            let value = self.on_behalf_of(id, || given(id).unwrap_or_else(copied));
            values.insert(id, value);
        }
        values
    }

    fn on_behalf_of<R>(&self, id: NodeId, build: impl FnOnce() -> R) -> R {
        attributed(self.update.origins[self.update[id].origin].clone(), build)
    }

    fn trace_own(&self, rows_of: &HashMap<&Parameter, Parameter>, boards: &[Parameter], replica: &Parameter) {
        let update = self.update;
        let own_row = |id: NodeId| match update[id].op {
            Op::State(state) => rows_of.get(&update.states[state]),
            _ => None,
        };
        let roots = self.assigned(true).map(|(_, id)| id).chain(self.handed.iter().copied());
        let has_row = self.reach(roots, |id| !is_elementwise(&update[id].op));
        let with_row = || update.iter().filter(|(id, _)| has_row[id.index()]);
        let sources = with_row().filter(|&(id, node)| !is_elementwise(&node.op) && own_row(id).is_none());
        let wholes = self.copy(&self.reach(sources.map(|(id, _)| id), |_| false), |_| None);
        let mut rows: HashMap<NodeId, Value> = HashMap::new();
        for (id, node) in with_row() {
            let ty = self.row_type(&node.ty, 1);
            let row = self.on_behalf_of(id, || match own_row(id) {
                Some(row) => row.value(),
                None if is_elementwise(&node.op) => {
                    let inputs: Vec<Value> = node.inputs.iter().map(|input| rows[input]).collect();
                    emit(node.op.clone(), &inputs, ty)
                }
                None if wholes[&id].unexpanded().ty().elements() == 1 => {
                    wholes[&id].unexpanded().reshape(&[1, 1]).expand(&ty.shape)
                }
                None => index_select(in_rows(wholes[&id], self.replicas), 0, replica.value()),
            });
            rows.insert(id, row);
        }
        for (state, id) in self.assigned(true) {
            rows_of[state].assign(rows[&id]);
        }
        for (board, &id) in boards.iter().zip(&self.handed) {
            self.on_behalf_of(id, || board.assign(rows[&id].expand(&board.ty().shape)));
        }
    }

    fn trace_rest(&self, boards: &[Parameter]) {
        let from_board = |id: NodeId| {
            let board = &boards[self.handed.binary_search(&id).ok()?];
            Some(from_rows(board.value(), &self.update[id].ty.shape))
        };
        let values = self.copy(&self.needed_by_rest(), from_board);
        self.assigned(false).for_each(|(state, id)| state.assign(values[&id]));
    }
}

/// The update with those of its states sharded that `wanted` picks, unless there is none. `spare` has matrices that it
/// starts again from zero.
pub fn sharded(
    update: &Graph,
    wanted: impl Fn(&Parameter) -> bool,
    spare: &[Parameter],
    replicas: usize,
    options: &TraceOptions,
) -> Result<Option<Sharded>> {
    let split = Split::new(
        update,
        update.assigned().filter(|state| wanted(state)).cloned().collect(),
        replicas,
    );
    if split.sharded.is_empty() {
        return Ok(None);
    }
    let row_of = |state: &Parameter| Parameter::declared(state.name(), split.row_type(state.ty(), 1));
    let rows_of: HashMap<_, _> = split.sharded.iter().map(|state| (state, row_of(state))).collect();
    let boards = split.boards(spare);
    let replica = Parameter::declared("the replica's number", Type::new(DType::I32, &[1]));
    Ok(Some(Sharded {
        own: trace(&[], options.clone(), |_| split.trace_own(&rows_of, &boards, &replica))?,
        rest: trace(&[], options.clone(), |_| split.trace_rest(&boards))?,
        wholes: rows_of.into_iter().map(|(state, row)| (row, state.clone())).collect(),
        boards: boards.into_iter().collect(),
        replica,
    }))
}
