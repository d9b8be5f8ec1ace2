//! Ops that rearrange elements. They keep an expansion outermost where they can, since that is where the passes look
//! for splats and for indices that move whole rows.

use zellige_graph::{Value, ops};

use super::args::{MovedList, axes, integers, sizes};
use super::{Args, Built, ensure, refuse, single};
use crate::node::Node;

/// `Value::reshape`, through an expansion if it is of one element or only axes of size 1 come and go.
pub fn reshaped(x: Value, shape: &[usize]) -> Value {
    let (whole, narrow) = (x.reshape(shape), x.unexpanded());
    let long_axes = |shape: &[usize]| shape.iter().copied().filter(|&size| size != 1).collect::<Vec<_>>();
    if shape == x.shape() || narrow.shape() == x.shape() {
        whole
    } else if narrow.ty().elements() == 1 {
        narrow.reshape(&[]).expand(shape)
    } else if long_axes(shape) == long_axes(&x.shape()) {
        let mut kept = narrow
            .shape()
            .into_iter()
            .zip(x.shape())
            .filter(|&(_, size)| size != 1)
            .map(|(own, _)| own);
        let narrow_size = |&size: &usize| if size == 1 { 1 } else { kept.next().unwrap_or(size) };
        narrow
            .reshape(&shape.iter().map(narrow_size).collect::<Vec<_>>())
            .expand(shape)
    } else {
        whole
    }
}

pub fn reshape(node: &mut Node<'_, '_>) -> Built {
    let zero_is_a_size = node.since(14, |node| node.flag("allowzero"))?.unwrap_or(false);
    single(move |x| {
        let (asked, ty) = (integers(x[1], "the shape"), x[0].ty());
        let impossible = || -> ! { refuse(format!("{ty} cannot take the shape {asked:?}")) };
        let open = asked.iter().position(|&size| size == -1);
        let size = |(axis, &size): (usize, &i64)| match size {
            0 if !zero_is_a_size => ty.shape.get(axis).copied(),
            _ if open == Some(axis) => Some(1),
            _ => usize::try_from(size).ok(),
        };
        let Some(mut shape) = asked.iter().enumerate().map(size).collect::<Option<Vec<_>>>() else {
            impossible()
        };
        if let Some(open) = open {
            let rest = shape.iter().fold(1, |count: usize, &size| count.saturating_mul(size));
            if rest == 0 || !ty.elements().is_multiple_of(rest) {
                impossible();
            }
            shape[open] = ty.elements() / rest;
        }
        reshaped(x[0], &shape)
    })
}

pub fn flatten(node: &mut Node<'_, '_>) -> Built {
    let axis = node.axis()?.unwrap_or(1);
    single(move |x| {
        let shape = x[0].shape();
        let (before, after) = shape.split_at(if axis == shape.len() as isize {
            shape.len()
        } else {
            x[0].axis(axis)
        });
        reshaped(x[0], &[before.iter().product(), after.iter().product()])
    })
}

pub fn squeeze(node: &mut Node<'_, '_>) -> Built {
    let listed = MovedList::new(node, "axes", 13)?;
    single(move |x| {
        let shape = x[0].shape();
        let dropped = match listed.get(x) {
            Some(list) => axes(&list, shape.len()),
            None => (0..shape.len()).filter(|&axis| shape[axis] == 1).collect(),
        };
        ensure!(
            dropped.iter().all(|&axis| shape[axis] == 1),
            "the axes {dropped:?} of {} are not all of size 1",
            x[0].ty()
        );
        let kept = (0..shape.len()).filter(|axis| !dropped.contains(axis));
        reshaped(x[0], &kept.map(|axis| shape[axis]).collect::<Vec<_>>())
    })
}

pub fn unsqueeze(node: &mut Node<'_, '_>) -> Built {
    let listed = MovedList::new(node, "axes", 13)?;
    single(move |x| {
        let list = listed.get(x).unwrap_or_else(|| refuse("the axes are missing".into()));
        let mut shape = x[0].shape();
        let mut added = axes(&list, shape.len() + list.len());
        added.sort_unstable();
        added.into_iter().for_each(|axis| shape.insert(axis, 1));
        reshaped(x[0], &shape)
    })
}

pub fn transpose(node: &mut Node<'_, '_>) -> Built {
    let perm = node.ints("perm")?;
    single(move |x| {
        let shape = x[0].shape();
        let order = perm
            .as_ref()
            .map_or_else(|| (0..shape.len()).rev().collect(), |perm| sizes(perm, "perm"));
        ensure!(
            order.len() == shape.len(),
            "perm is {order:?}, which does not suit {}",
            x[0].ty()
        );
        x[0].unexpanded()
            .permute(&order)
            .expand(&order.iter().map(|&axis| shape[axis]).collect::<Vec<_>>())
    })
}

/// Unlike torch's, it broadcasts both ways: a 1 in the shape keeps the tensor's size.
pub fn expand(x: &Args) -> Value {
    let (own, asked) = (x[0].shape(), sizes(&integers(x[1], "the shape"), "the shape"));
    let mut shape = [vec![1; own.len().saturating_sub(asked.len())], asked].concat();
    shape
        .iter_mut()
        .rev()
        .zip(own.iter().rev())
        .filter(|(size, _)| **size == 1)
        .for_each(|(size, own)| *size = *own);
    x[0].expand(&shape)
}

pub fn tile(x: &Args) -> Value {
    let repeats = sizes(&integers(x[1], "repeats"), "repeats");
    ensure!(
        repeats.len() == x[0].rank(),
        "repeats is {repeats:?}, which does not suit {}",
        x[0].ty()
    );
    repeats
        .into_iter()
        .enumerate()
        .filter(|&(_, times)| times != 1)
        .fold(x[0], |tiled, (axis, times)| {
            let mut shape = tiled.shape();
            let copies = tiled
                .unsqueeze(axis as isize)
                .expand(&[&shape[..axis], &[times], &shape[axis..]].concat());
            shape[axis] *= times;
            reshaped(copies, &shape)
        })
}

pub fn concat(node: &mut Node<'_, '_>) -> Built {
    let axis = node.required("axis", Node::int)? as isize;
    single(move |x| ops::concat(&x.all().collect::<Vec<_>>(), axis))
}
