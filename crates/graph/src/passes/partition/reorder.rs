//! Computes values with their rows in another order, for as long as the ops allow.
//!
//! Each such value is also brought back into its own order. Where nothing needs that, it is dropped as dead code.

use std::collections::HashMap;

use zellige_data::Reduction;

use super::constant_keys;
use crate::ops::constant;
use crate::passes::copy;
use crate::tracer::emit;
use crate::{Graph, Grouping, Node, NodeId, Op, Tensor, Type, Value};

/// A permutation of rows.
pub struct Order {
    /// The row in each place.
    rows: Vec<i32>,
    /// The place of each row.
    places: Vec<i32>,
}

impl Order {
    pub fn new(rows: Vec<u32>) -> Self {
        let mut places = vec![0; rows.len()];
        rows.iter()
            .zip(0..)
            .for_each(|(&row, place)| places[row as usize] = place);
        let rows = bytemuck::cast_slice(&rows).to_vec();
        Self { rows, places }
    }

    pub fn len(&self) -> usize {
        self.rows.len()
    }

    /// A key that names no row stays as it is.
    pub fn place_of(&self, key: i32) -> i32 {
        self.places.get(key as usize).copied().unwrap_or(key)
    }
}

/// The position of the nodes' order among all.
const NODES: usize = 0;

/// The rows of a tensor that are in an order. A reshape does not change them.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Rows {
    order: usize,
    /// The elements in each.
    pitch: usize,
}

pub struct Reordering<'g> {
    graph: &'g Graph,
    orders: Vec<Order>,
    /// The rows that each node was computed with.
    computed: HashMap<NodeId, Rows>,
    ordered: HashMap<(NodeId, Rows), Value>,
}

fn column(keys: impl Iterator<Item = i32>) -> Value {
    let keys: Vec<i32> = keys.collect();
    constant(Tensor::from_fn(&[keys.len(), 1], |position| keys[position]))
}

/// A tensor whose row `i` is row `picks[i]` of another.
fn picked(value: Value, picks: &[i32], pitch: usize) -> Value {
    let len = picks.len();
    let planes = value.ty().elements() / (len * pitch);
    let table = value
        .reshape(&[planes, len, pitch])
        .permute(&[1, 0, 2])
        .reshape(&[len, planes * pitch]);
    let by = Grouping {
        axis: 0,
        size: len,
        sorted: false,
        partial: false,
    };
    let rows = emit(Op::Gather(by), &[table, column(picks.iter().copied())], table.ty());
    rows.reshape(&[len, planes, pitch])
        .permute(&[1, 0, 2])
        .reshape(&value.shape())
}

impl<'g> Reordering<'g> {
    /// `edges` have different lengths.
    pub fn new(graph: &'g Graph, nodes: Order, edges: Vec<Order>) -> Self {
        Self {
            graph,
            orders: std::iter::once(nodes).chain(edges).collect(),
            computed: HashMap::new(),
            ordered: HashMap::new(),
        }
    }

    /// What takes a node's place, if it is computed from rows in an order.
    pub fn replace(&mut self, id: NodeId, values: &[Value]) -> Option<Value> {
        let node = &self.graph[id];
        if node.ty.elements() == 0 {
            return None;
        }
        let (value, rows) = match node.index() {
            Some(_) => self.indexed(node, values)?,
            None => self.following(node, values)?,
        };
        let Some(rows) = rows else { return Some(value) };
        self.computed.insert(id, rows);
        self.ordered.insert((id, rows), value);
        Some(picked(value, &self.orders[rows.order].places, rows.pitch))
    }

    /// An op by constant keys into the nodes.
    fn indexed(&mut self, node: &Node, values: &[Value]) -> Option<(Value, Option<Rows>)> {
        let (keys, _) = constant_keys(self.graph, node).filter(|&(_, rows)| rows == self.orders[NODES].len())?;
        let rows = |order| Rows {
            order,
            pitch: node.ty.shape[1],
        };
        let edges = (1..self.orders.len()).find(|&order| self.orders[order].len() == keys.len());
        let mut op = node.op.clone();
        let (by, given, result) = match &mut op {
            Op::Gather(by) if edges.is_some() || self.computed.contains_key(&node.inputs[0]) => (by, NODES, edges),
            Op::Reduce(_, by) => (by, edges?, Some(NODES)),
            Op::Softmax(by) | Op::LogSoftmax(by) => (by, edges?, edges),
            _ => return None,
        };
        by.sorted = false;
        let position = |place: usize| edges.map_or(place, |edges| self.orders[edges].rows[place] as usize);
        let keys = column((0..keys.len()).map(|place| self.orders[NODES].place_of(keys[position(place)])));
        let operand = self.arranged(node.inputs[0], rows(given), values);
        Some((emit(op, &[operand, keys], node.ty.clone()), result.map(rows)))
    }

    /// Any other op follows an operand that is in an order, unless more elements would have to move for that.
    fn following(&mut self, node: &Node, values: &[Value]) -> Option<(Value, Option<Rows>)> {
        let (leader, rows) = (node.inputs.iter().enumerate())
            .find_map(|(position, input)| Some((position, *self.computed.get(input)?)))?;
        let (operands, result) = self.rule(node, leader, rows)?;
        let mut balance = 0isize;
        for (&input, rows) in node.inputs.iter().zip(&operands) {
            let value = values[input.index()];
            let elements = value.unexpanded().ty().elements() as isize;
            match rows {
                Some(rows) if self.ordered.contains_key(&(input, *rows)) => balance += elements,
                Some(_) if !value.is_constant() => balance -= elements,
                _ => {}
            }
        }
        if balance < 0 {
            return None;
        }
        let operand = |(&input, rows): (&NodeId, Option<Rows>)| match rows {
            Some(rows) => self.arranged(input, rows, values),
            None => values[input.index()],
        };
        let operands: Vec<Value> = node.inputs.iter().zip(operands).map(operand).collect();
        Some((copy(node, &operands), result))
    }

    /// The axis that has these rows, if one has just them.
    fn axis_of(&self, rows: Rows, ty: &Type) -> Option<usize> {
        (0..ty.shape.len()).find(|&axis| ty.around(axis)[1..] == [self.orders[rows.order].len(), rows.pitch])
    }

    /// The rows of each operand and of the result, given those of the operand `leader`.
    fn rule(&self, node: &Node, leader: usize, rows: Rows) -> Option<(Vec<Option<Rows>>, Option<Rows>)> {
        if let Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast | Op::Reshape | Op::Detach = node.op {
            return Some((vec![Some(rows); node.inputs.len()], Some(rows)));
        }
        let type_of = |position: usize| &self.graph[node.inputs[position]].ty;
        let axis = self.axis_of(rows, type_of(leader))?;
        let along = |ty: &Type, axis: usize| {
            let pitch = ty.around(axis)[2];
            (ty.elements() > 0).then_some(Rows { pitch, ..rows })
        };
        let of_all = |axis: usize| (0..node.inputs.len()).map(|nth| along(type_of(nth), axis)).collect();
        let kept = |own: usize| (of_all(axis), along(&node.ty, own));
        Some(match node.op {
            Op::Permute(ref order) => kept(order.iter().position(|&from| from == axis)?),
            Op::Expand => kept(axis),
            Op::Slice(other, ..) | Op::Unslice(other, ..) | Op::Concat(other) if other != axis => kept(axis),
            Op::Reduce(_, by) | Op::Softmax(by) | Op::LogSoftmax(by) if by.axis != axis => kept(axis),
            Op::Reduce(Reduction::Sum | Reduction::Mean | Reduction::Min | Reduction::Max, _) => (of_all(axis), None),
            Op::MatMul => match [leader, axis] {
                [_, 0] => kept(0),
                [0, 1] => (vec![Some(rows), None], along(&node.ty, 1)),
                [1, 2] => (vec![None, Some(rows)], along(&node.ty, 2)),
                _ => (vec![along(type_of(0), 2), along(type_of(1), 1)], None),
            },
            _ => return None,
        })
    }

    /// A node's value with its rows in an order. Behind a view, it is the view's operand that moves.
    fn arranged(&mut self, id: NodeId, rows: Rows, values: &[Value]) -> Value {
        if let Some(&value) = self.ordered.get(&(id, rows)) {
            return value;
        }
        let node = &self.graph[id];
        let behind = |axis: usize| Rows {
            pitch: self.graph[node.inputs[0]].ty.around(axis)[2],
            ..rows
        };
        let operand_rows = match (&node.op, self.axis_of(rows, &node.ty)) {
            (Op::Reshape, _) => Some(rows),
            (Op::Permute(order), Some(axis)) => Some(behind(order[axis])),
            (Op::Expand, _) if self.graph[node.inputs[0]].ty.elements() == 1 => return values[id.index()],
            (Op::Expand, Some(axis)) if self.graph[node.inputs[0]].ty.shape[axis] == 1 => return values[id.index()],
            (Op::Expand, Some(axis)) => Some(behind(axis)),
            _ => None,
        };
        let value = match operand_rows {
            Some(own) => copy(node, &[self.arranged(node.inputs[0], own, values)]),
            None => picked(values[id.index()], &self.orders[rows.order].rows, rows.pitch),
        };
        self.ordered.insert((id, rows), value);
        value
    }
}
