//! Linear maps of a matrix's rows, which treat every column alike.

use zellige_data::{DType, Reduction};

use crate::ops::groups::Groups;
use crate::ops::{ones, where_};
use crate::tracer::moved_from;
use crate::{Grouping, NodeId, Value};

/// Moving an element by an index costs about this many multiply-adds. It is less than on any target, so a product is
/// moved only where that clearly pays.
const MOVE: f64 = 64.0;

/// An index and what it groups.
#[derive(Clone, Copy)]
pub struct Rows {
    pub index: NodeId,
    pub by: Grouping,
    pub members: usize,
    /// Of the op that uses it, for the profile.
    pub origin: usize,
}

impl PartialEq for Rows {
    fn eq(&self, other: &Self) -> bool {
        (self.index, self.by) == (other.index, other.by)
    }
}

impl Rows {
    fn groups(self, width: usize, values: &[Value]) -> Groups {
        Groups {
            by: self.by,
            index: Some(values[self.index.index()]),
            shape: vec![self.members, width],
        }
    }
}

/// One number for each row: a node, stretched to a shape.
#[derive(Clone, PartialEq)]
pub struct Column {
    pub narrow: NodeId,
    pub shape: Vec<usize>,
}

impl Column {
    fn value(&self, values: &[Value]) -> Value {
        let stretched = values[self.narrow.index()].expand(&self.shape);
        stretched.reshape(&[stretched.ty().elements(), 1])
    }
}

#[derive(Clone, PartialEq)]
pub enum Step {
    Gather(Rows),
    Sum(Rows),
    Mean(Rows),
    Times(Column),
    Over(Column),
    /// Zeros where the column is false.
    Mask(Column),
}

impl Step {
    fn rows(&self) -> Option<Rows> {
        match *self {
            Self::Gather(rows) | Self::Sum(rows) | Self::Mean(rows) => Some(rows),
            Self::Times(_) | Self::Over(_) | Self::Mask(_) => None,
        }
    }

    fn apply(&self, x: Value, values: &[Value]) -> Value {
        let width = x.size(1);
        match self {
            Self::Gather(rows) => rows.groups(width, values).spread(x),
            Self::Sum(rows) => rows.groups(width, values).reduce(Reduction::Sum, x),
            Self::Mean(rows) => rows.groups(width, values).reduce(Reduction::Mean, x),
            Self::Times(column) => x * column.value(values),
            Self::Over(column) => x / column.value(values),
            Self::Mask(column) => where_(column.value(values), x, 0),
        }
    }

    fn apply_transposed(&self, x: Value, values: &[Value]) -> Value {
        match *self {
            Self::Gather(rows) => Self::Sum(rows).apply(x, values),
            Self::Sum(rows) => Self::Gather(rows).apply(x, values),
            Self::Mean(rows) => {
                let count = rows.groups(1, values).count().cast(x.dtype());
                Self::Gather(rows).apply(x / count.maximum(1), values)
            }
            Self::Times(_) | Self::Over(_) | Self::Mask(_) => self.apply(x, values),
        }
    }

    /// The column of the operand's rows that are read, given that of the result's. None stands for all rows.
    fn reads(&self, is_read: Option<Value>, values: &[Value]) -> Option<Value> {
        match (self, is_read) {
            (Self::Gather(rows), _) => {
                let readers = is_read.map_or_else(|| ones(DType::I32, &[rows.members, 1]), |is| is.cast(DType::I32));
                Some(Self::Sum(*rows).apply(readers, values).gt(0))
            }
            (Self::Sum(rows) | Self::Mean(rows), Some(is_read)) => Some(Self::Gather(*rows).apply(is_read, values)),
            (Self::Sum(rows) | Self::Mean(rows), None) => rows.by.partial.then(|| values[rows.index.index()].ge(0)),
            (Self::Mask(column), Some(is_read)) => Some(is_read & column.value(values)),
            (Self::Mask(column), None) => Some(column.value(values)),
            (Self::Times(_) | Self::Over(_), _) => is_read,
        }
    }
}

/// Steps in the order that they are applied: at most one gather, and after it at most one sum or mean.
#[derive(Clone, Default, PartialEq)]
pub struct Steps(Vec<Step>);

impl Steps {
    pub fn push(&mut self, step: Step) {
        self.0.push(step);
    }

    pub fn moves_rows(&self) -> bool {
        self.0.iter().any(|step| step.rows().is_some())
    }

    pub fn reduces(&self) -> bool {
        self.0.iter().any(|step| matches!(step, Step::Sum(_) | Step::Mean(_)))
    }

    /// The work on a matrix of this width, either way round.
    pub fn cost(&self, width: usize) -> f64 {
        let moved: usize = self.0.iter().filter_map(Step::rows).map(|rows| rows.members).sum();
        MOVE * moved as f64 * width as f64
    }

    pub fn apply(&self, x: Value, values: &[Value]) -> Value {
        self.0.iter().fold(x, |x, step| match step.rows() {
            Some(rows) => moved_from(rows.origin, || step.apply(x, values)),
            None => step.apply(x, values),
        })
    }

    pub fn apply_transposed(&self, mut x: Value, values: &[Value]) -> Value {
        // A member that a later step drops comes back as zero, which a factor that is not finite would spoil.
        let mut is_live: Option<Value> = None;
        for step in self.0.iter().rev() {
            x = step.apply_transposed(x, values);
            match step {
                Step::Times(_) | Step::Over(_) => x = is_live.map_or(x, |is_live| where_(is_live, x, 0)),
                Step::Sum(_) | Step::Mean(_) | Step::Mask(_) => is_live = step.reads(is_live, values),
                Step::Gather(_) => is_live = None,
            }
        }
        x
    }

    /// `x`, with zeros in the rows that the steps never read.
    pub fn without_unread_rows(&self, x: Value, values: &[Value]) -> Value {
        let is_read = self.0.iter().rfold(None, |is_read, step| step.reads(is_read, values));
        is_read.map_or(x, |is_read| where_(is_read, x, 0))
    }
}
