//! Ops that take evenly spaced parts of a tensor.

use zellige_graph::Value;

use super::args::{MovedList, axes, integers, sizes};
use super::{Args, Built, ensure};
use crate::node::Node;

/// `Value::strided` for positions that are known to be in range, with an expansion kept outermost.
pub fn strided(x: Value, axis: usize, start: usize, step: isize, len: usize) -> Value {
    let (mut shape, narrow) = (x.shape(), x.unexpanded());
    if (start, step, len) == (0, 1, shape[axis]) {
        return x;
    }
    let is_stretched = narrow.shape()[axis] != shape[axis];
    shape[axis] = len;
    if is_stretched {
        narrow
    } else {
        narrow.strided(axis as isize, start, step, len)
    }
    .expand(&shape)
}

pub fn slice(x: &Args) -> Value {
    let (starts, ends) = (integers(x[1], "starts"), integers(x[2], "ends"));
    let count = starts.len();
    let listed = x
        .optional(3)
        .map_or_else(|| (0..count as i64).collect(), |list| integers(list, "axes"));
    let steps = x
        .optional(4)
        .map_or_else(|| vec![1; count], |list| integers(list, "steps"));
    ensure!(
        [ends.len(), listed.len(), steps.len()] == [count; 3],
        "starts, ends, axes and steps differ in length"
    );
    ensure!(!steps.contains(&0), "steps is {steps:?}, which has a 0");
    axes(&listed, x[0].rank())
        .into_iter()
        .enumerate()
        .fold(x[0], |sliced, (entry, axis)| {
            let (start, len) = span(sliced.shape()[axis] as i64, starts[entry], ends[entry], steps[entry]);
            strided(sliced, axis, start, steps[entry] as isize, len)
        })
}

/// The first position and the number of positions, once the bounds are wrapped and clamped.
fn span(size: i64, start: i64, end: i64, step: i64) -> (usize, usize) {
    let [start, end] = [start, end].map(|at| if at < 0 { at + size } else { at });
    let (start, distance) = if step > 0 || size == 0 {
        let start = start.clamp(0, size);
        (start, end.clamp(0, size) - start)
    } else {
        let start = start.clamp(0, size - 1);
        (start, start - end.clamp(-1, size - 1))
    };
    (
        start as usize,
        distance.max(0).unsigned_abs().div_ceil(step.unsigned_abs()) as usize,
    )
}

pub fn split(node: &mut Node<'_, '_>) -> Built {
    let (dim, listed) = (node.axis()?.unwrap_or(0), MovedList::new(node, "split", 13)?);
    let parts = node.proto.output.len();
    let stated = node.since(18, |node| node.int("num_outputs"))?;
    if parts == 0 || stated.is_some_and(|stated| stated != parts as i64) {
        return Err(node.invalid("needs at least one output, and as many as num_outputs says"));
    }
    Ok(Box::new(move |x| {
        let (axis, size) = (x[0].axis(dim), x[0].size(dim));
        let lens = match listed.get(x) {
            Some(list) => sizes(&list, "split"),
            None if stated.is_none() => vec![size / parts; parts],
            None => {
                let most = size.div_ceil(parts);
                (0..parts)
                    .map(|part| most.min(size.saturating_sub(part * most)))
                    .collect()
            }
        };
        let total = lens.iter().fold(0, |total: usize, &len| total.saturating_add(len));
        ensure!(
            total == size,
            "parts of {lens:?} do not make up axis {axis} of {}",
            x[0].ty()
        );
        let mut end = 0;
        let part = |len| {
            end += len;
            strided(x[0], axis, end - len, 1, len)
        };
        lens.into_iter().map(part).collect()
    }))
}
