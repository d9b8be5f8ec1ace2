//! Reads the nodes of a graph as matrices.

use zellige_data::{Binary, DType, Reduction, Unary};

use super::Signed;
use super::steps::{Column, Rows, Step};
use crate::{Graph, Node, NodeId, Op, Value};

/// The search for a matrix's terms looks through this many ops, which bounds their number.
pub const MOST_DEPTH: usize = 6;

/// A node that is no reshape, with its elements taken as rows.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Matrix {
    pub node: NodeId,
    pub rows: usize,
    pub width: usize,
}

impl Matrix {
    pub fn value(self, values: &[Value]) -> Value {
        values[self.node.index()].reshape(&[self.rows, self.width])
    }
}

/// How a matrix is made from others.
pub enum Form {
    Stepped(Step, Matrix),
    Sum(Vec<Signed<Matrix>>),
    /// Matrices side by side.
    Joined(Vec<Matrix>),
    /// Columns of a wider matrix, from this one on.
    Columns(usize, Matrix),
    Product([Matrix; 2]),
    Opaque,
}

pub struct Matrices<'g> {
    graph: &'g Graph,
    /// For each node, the operands and outputs that are it, reshaped or transposed.
    reads: Vec<usize>,
}

impl<'g> Matrices<'g> {
    pub fn of(graph: &'g Graph) -> Self {
        let mut reads = graph.uses();
        for (id, node) in graph.iter().rev() {
            if matches!(node.op, Op::Reshape | Op::Permute(_)) {
                let source = node.inputs[0].index();
                reads[source] = reads[source] - 1 + reads[id.index()];
            }
        }
        Self { graph, reads }
    }

    pub fn reads(&self, matrix: Matrix) -> usize {
        self.reads[matrix.node.index()]
    }

    /// Whether it costs nothing for other readers to go on using it: each does a gather anew, and a slice is a view.
    pub fn is_view(&self, matrix: Matrix) -> bool {
        matches!(self.graph[matrix.node].op, Op::Gather(_) | Op::Slice(..))
    }

    pub fn matrix(&self, id: NodeId, rows: usize, width: usize) -> Matrix {
        Matrix {
            node: self.graph.unreshaped(id),
            rows,
            width,
        }
    }

    /// The factors of a single product that may be reordered.
    pub fn factors(&self, node: &Node) -> Option<[Matrix; 2]> {
        let (Op::MatMul, &[1, rows, columns], &[left, right]) = (&node.op, &node.ty.shape[..], &node.inputs[..]) else {
            return None;
        };
        let shared = self.graph[left].ty.shape[2];
        let qualifies = node.ty.dtype != DType::F16 && ![rows, shared, columns].contains(&0);
        qualifies.then(|| [self.matrix(left, rows, shared), self.matrix(right, shared, columns)])
    }

    /// The matrix that this is the transpose of, if the graph has it.
    pub fn transposed(&self, matrix: Matrix) -> Option<Matrix> {
        let node = &self.graph[matrix.node];
        let long_axes = node.ty.shape.iter().filter(|&&size| size != 1);
        let swaps = matches!(node.op, Op::Permute(_)) && long_axes.eq(&[matrix.rows, matrix.width]);
        swaps.then(|| self.matrix(node.inputs[0], matrix.width, matrix.rows))
    }

    pub fn form(&self, matrix: Matrix) -> Form {
        self.known_form(matrix).unwrap_or(Form::Opaque)
    }

    fn known_form(&self, matrix: Matrix) -> Option<Form> {
        let Matrix { rows, width, .. } = matrix;
        let node = &self.graph[matrix.node];
        let alike = |id| self.matrix(id, rows, width);
        let signed = |id, is_negated| Signed {
            value: alike(id),
            is_negated,
        };
        let is_as_shaped = node.ty.shape == [rows, width];
        let is_along_rows = |axis| node.ty.around(axis) == [rows, width, 1];
        let beside = |id: NodeId, axis: usize| self.matrix(id, rows, self.graph[id].ty.shape[axis]);
        let indexed = |index: NodeId, by| Rows {
            index,
            by,
            members: self.graph[index].ty.elements(),
            origin: node.origin,
        };
        Some(match (&node.op, &node.inputs[..]) {
            (&Op::Gather(by), &[table, index]) if is_as_shaped => {
                Form::Stepped(Step::Gather(indexed(index, by)), self.matrix(table, by.size, width))
            }
            (&Op::Reduce(reduction @ (Reduction::Sum | Reduction::Mean), by), &[src, index]) if is_as_shaped => {
                let rows = indexed(index, by);
                let step = if reduction == Reduction::Sum {
                    Step::Sum
                } else {
                    Step::Mean
                };
                Form::Stepped(step(rows), self.matrix(src, rows.members, width))
            }
            (Op::Binary(Binary::Mul), &[a, b]) => {
                let scaled = |x, factor| Some(Form::Stepped(Step::Times(self.column(factor, matrix)?), alike(x)));
                scaled(a, b).or_else(|| scaled(b, a))?
            }
            (Op::Binary(Binary::Div), &[a, b]) => Form::Stepped(Step::Over(self.column(b, matrix)?), alike(a)),
            (Op::Select, &[mask, x, zero]) if self.graph.filling(zero) == Some(0.0) => {
                Form::Stepped(Step::Mask(self.column(mask, matrix)?), alike(x))
            }
            (Op::Binary(Binary::Add), &[a, b]) => Form::Sum(vec![signed(a, false), signed(b, false)]),
            (Op::Binary(Binary::Sub), &[a, b]) => Form::Sum(vec![signed(a, false), signed(b, true)]),
            (Op::Unary(Unary::Neg), &[a]) => Form::Sum(vec![signed(a, true)]),
            (&Op::Concat(axis), parts) if is_along_rows(axis) => {
                Form::Joined(parts.iter().map(|&part| beside(part, axis)).collect())
            }
            (&Op::Slice(axis, start, 1), &[whole]) if is_along_rows(axis) => Form::Columns(start, beside(whole, axis)),
            (Op::MatMul, _) if node.ty.shape == [1, rows, width] => Form::Product(self.factors(node)?),
            _ => return None,
        })
    }

    /// A node as a column, if it repeats along the rows of a matrix.
    fn column(&self, id: NodeId, Matrix { rows, width, .. }: Matrix) -> Option<Column> {
        let expansion = Some(&self.graph[self.graph.unreshaped(id)]).filter(|node| node.op == Op::Expand)?;
        let narrow = expansion.inputs[0];
        let mut shape = expansion.ty.shape.clone();
        if self.graph[narrow].ty.elements() == 1 {
            shape.fill(1);
            shape.push(rows);
            return Some(Column { narrow, shape });
        }
        let mut repeats = 1;
        for (size, &own) in shape.iter_mut().zip(&self.graph[narrow].ty.shape).rev() {
            if repeats >= width || own != 1 {
                break;
            }
            repeats *= std::mem::replace(size, 1);
        }
        (repeats == width).then_some(Column { narrow, shape })
    }
}
