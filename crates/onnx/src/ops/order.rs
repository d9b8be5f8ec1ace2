//! Ops that depend on the order along an axis: picks, sorts and running sums.

use zellige_graph::{Value, ops};

use super::args::one_integer;
use super::{Built, ensure, single};
use crate::node::Node;

/// The rule of `ArgMax` and `ArgMin`, given the position of the first extreme.
pub fn arg(node: &mut Node<'_, '_>, first: fn(Value, isize) -> Value) -> Built {
    let dim = node.axis()?.unwrap_or(0);
    let keep_dims = node.flag("keepdims")?.unwrap_or(true);
    let picks_last = node.since(12, |node| node.flag("select_last_index"))?.unwrap_or(false);
    single(move |x| {
        let axis = x[0].axis(dim) as isize;
        let position = match picks_last {
            true => -first(x[0].flip(axis), axis) + (x[0].size(axis) as i64 - 1),
            false => first(x[0], axis),
        };
        if keep_dims { position.unsqueeze(axis) } else { position }
    })
}

pub fn top_k(node: &mut Node<'_, '_>) -> Built {
    let dim = node.axis()?.unwrap_or(-1);
    let largest = node.since(11, |node| node.flag("largest"))?.unwrap_or(true);
    // Without it any order is right.
    node.since(11, |node| node.flag("sorted"))?;
    Ok(Box::new(move |x| {
        let k = one_integer(x[1], "k");
        ensure!(k >= 0, "k is {k}, which is negative");
        let (values, positions) = x[0].topk(k as usize, x[0].axis(dim) as isize, largest);
        vec![values, positions]
    }))
}

pub fn cumulative_sum(node: &mut Node<'_, '_>) -> Built {
    let is_exclusive = node.flag("exclusive")?.unwrap_or(false);
    let is_reversed = node.flag("reverse")?.unwrap_or(false);
    single(move |x| {
        let axis = x[0].axis(one_integer(x[1], "the axis") as isize) as isize;
        let directed = |x: Value| if is_reversed { x.flip(axis) } else { x };
        let sums = directed(x[0]).cumsum(axis);
        directed(match sums.size(axis) {
            len @ 1.. if is_exclusive => {
                let zeros = sums.slice(axis, 0..1).full_like(0.0);
                ops::concat(&[zeros, sums.slice(axis, 0..len - 1)], axis)
            }
            _ => sums,
        })
    })
}
