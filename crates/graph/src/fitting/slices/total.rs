//! A node that is put together from the slices of a loop.

use zellige_data::{DType, Reduction};

use super::survey::Part;
use crate::ops::{concat, full, ones, where_};
use crate::tracer::emit;
use crate::{Node, Op, Type, Value};

/// What the slices so far have given.
#[derive(Default)]
pub struct Total {
    /// Each slice of a joined node, or the one running result of a folded one.
    values: Vec<Value>,
    /// For a mean, a minimum or a maximum, the members of each segment.
    members: Option<Value>,
}

impl Total {
    pub fn join(&mut self, slice: Value) {
        self.values.push(slice);
    }

    /// Adds the share of one slice, given that slice of the node's inputs. Sums are at least f32 until the end.
    pub fn fold(&mut self, node: &Node, reduction: Reduction, inputs: &[Value]) {
        let wide = Type::new(node.ty.dtype.widened(), &node.ty.shape);
        let op = match node.op {
            Op::Reduce(Reduction::Mean, by) => Op::Reduce(Reduction::Sum, by),
            ref op => op.clone(),
        };
        let operands: Vec<Value> = inputs.iter().map(|input| input.cast(input.dtype().widened())).collect();
        let share = emit(op, &operands, wide);
        let members = (reduction != Reduction::Sum).then(|| members(node, inputs));
        let total = match (self.values.pop(), self.members.zip(members)) {
            (None, _) => share,
            (Some(total), Some((before, now))) if reduction != Reduction::Mean => {
                // A segment with no members holds 0, which must not win.
                let best = if reduction == Reduction::Min {
                    total.minimum(share)
                } else {
                    total.maximum(share)
                };
                where_(now.eq(0), total, where_(before.eq(0), share, best))
            }
            (Some(total), _) => total + share,
        };
        self.values.push(total);
        self.members = members.map(|now| self.members.map_or(now, |before| before + now));
    }

    pub fn finish(self, node: &Node, part: Part) -> Value {
        let first = self.values[0];
        match (part, self.members) {
            (Part::Link(axis) | Part::Joined(axis), _) => concat(&self.values, axis as isize),
            (Part::Folded(Reduction::Mean), Some(members)) => first / members.maximum(1).cast(first.dtype()),
            (Part::Folded(_), _) => first,
        }
        .cast(node.ty.dtype)
    }
}

/// How many members each segment of a reduction has among these inputs, in a shape that stretches to its result.
fn members(node: &Node, inputs: &[Value]) -> Value {
    match node.index() {
        Some((_, by)) => {
            let ones = ones(DType::I32, &inputs[1].shape());
            emit(
                Op::Reduce(Reduction::Sum, by),
                &[ones, inputs[1]],
                Type::new(DType::I32, &[by.size, 1]),
            )
        }
        None => {
            let len = inputs[0].ty().elements() / node.ty.elements();
            full(DType::I32, &[], len as f64)
        }
    }
}
