//! Makes every indexed op move whole rows of a matrix by a column of keys.
//!
//! The axes that the index varies along become the rows, and those it stretches over become the columns. A row's
//! key is its own position, with the index in place of its position along the grouped axis.

use super::{Context, Optimized, rewrite};
use crate::ops::{inverse, positions};
use crate::tracer::emit;
use crate::{Graph, Grouping, Op, Result, Type, Value, ops::where_};

pub fn run(graph: &Graph, context: &Context) -> Result<Optimized> {
    rewrite(graph, context, |node, inputs| {
        let mut op = node.op.clone();
        let (Op::Gather(by) | Op::Reduce(_, by) | Op::Softmax(by) | Op::LogSoftmax(by)) = &mut op else {
            return None;
        };
        let &[src, index] = inputs else { return None };
        let members = if matches!(node.op, Op::Gather(_)) {
            node.ty.shape.clone()
        } else {
            src.shape()
        };
        let (row_axes, column_axes): (Vec<_>, Vec<_>) =
            (0..members.len()).partition(|&axis| axis == by.axis || index.shape()[axis] != 1);
        let order = [&row_axes[..], &column_axes].concat();
        let matrix =
            |shape: &[usize]| [&row_axes, &column_axes].map(|axes| axes.iter().map(|&axis| shape[axis]).product());

        let (keys, size) = keys(index, by, &members, &row_axes);
        let sorted = by.sorted && row_axes.last() == Some(&by.axis);
        *by = Grouping {
            axis: 0,
            size,
            sorted,
            ..*by
        };
        let src = src.permute(&order).reshape(&matrix(&src.shape()));
        let result = emit(op, &[src, keys], Type::new(node.ty.dtype, &matrix(&node.ty.shape)));
        Some(
            result
                .reshape(&order.iter().map(|&axis| node.ty.shape[axis]).collect::<Vec<_>>())
                .permute(&inverse(&order)),
        )
    })
}

/// The column of keys, and the number of segments that they name.
fn keys(index: Value, by: &Grouping, members: &[usize], row_axes: &[usize]) -> (Value, usize) {
    let mut shape = index.shape();
    shape[by.axis] = members[by.axis];
    let mut terms = Vec::new();
    let mut stride = 1;
    for &axis in row_axes.iter().rev() {
        let (coordinate, size) = if axis == by.axis {
            (index, by.size)
        } else {
            (positions(&shape, axis), shape[axis])
        };
        terms.push(if stride == 1 {
            coordinate
        } else {
            coordinate * stride as i64
        });
        stride *= size;
    }
    let keys = terms.into_iter().reduce(|sum, term| sum + term).unwrap_or(index);
    let keys = if by.partial && row_axes.len() > 1 {
        where_(index.lt(0), index, keys)
    } else {
        keys
    };
    (keys.expand(&shape).reshape(&[shape.iter().product(), 1]), stride)
}
