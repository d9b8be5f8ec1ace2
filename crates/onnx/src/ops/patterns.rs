//! Ops that fill a tensor by position: diagonals, triangles, one-hot lines and padding.

use zellige_data::DType;
use zellige_graph::Value;
use zellige_graph::ops::{self, arange, where_};

use super::args::{axes, integers, one_integer};
use super::slice::strided;
use super::{Built, ensure, single};
use crate::error::Problem;
use crate::node::Node;

/// For each element of the last two axes, how far it lies above the main diagonal.
fn diagonals(x: Value) -> Value {
    ensure!(x.rank() >= 2, "the input is {}, but must have two axes", x.ty());
    arange(DType::I64, x.size(-1)) - arange(DType::I64, x.size(-2)).unsqueeze(1)
}

pub fn eye_like(node: &mut Node<'_, '_>) -> Built {
    let dtype = node.int("dtype")?.map(crate::weights::dtype).transpose()?;
    let diagonal = node.int("k")?.unwrap_or(0);
    single(move |x| {
        ensure!(x[0].rank() == 2, "the input is {}, but must be a matrix", x[0].ty());
        diagonals(x[0]).eq(diagonal).cast(dtype.unwrap_or(x[0].dtype()))
    })
}

pub fn triangle(node: &mut Node<'_, '_>) -> Built {
    let is_upper = node.flag("upper")?.unwrap_or(true);
    single(move |x| {
        let edge = x.optional(1).map_or(0, |k| one_integer(k, "k"));
        let above = diagonals(x[0]);
        where_(if is_upper { above.ge(edge) } else { above.le(edge) }, x[0], 0)
    })
}

/// A class that is out of range gives a line without a mark.
pub fn one_hot(node: &mut Node<'_, '_>) -> Built {
    let dim = node.axis()?.unwrap_or(-1);
    single(move |x| {
        let depth = one_integer(x[1].cast(DType::I64), "the depth");
        ensure!(depth >= 0, "the depth is {depth}, which is negative");
        ensure!(x[2].shape() == [2], "the values are {}, but must be two", x[2].ty());
        let classes = x[0].cast(DType::I64).unsqueeze(dim);
        let mut line = vec![1; classes.rank()];
        line[classes.axis(dim)] = depth as usize;
        let positions = arange(DType::I64, depth as usize).reshape(&line);
        let is_marked = where_(classes.lt(0), classes + depth, classes).eq(positions);
        where_(is_marked, x[2].select(0, 1), x[2].select(0, 0))
    })
}

#[derive(Clone, Copy)]
enum Padding {
    Constant,
    Edge,
    Reflect,
    Wrap,
}

pub fn pad(node: &mut Node<'_, '_>) -> Built {
    let padding = match node.string("mode")?.as_deref() {
        None | Some("constant") => Padding::Constant,
        Some("edge") => Padding::Edge,
        Some("reflect") => Padding::Reflect,
        Some("wrap") if node.opset >= 19 => Padding::Wrap,
        Some(other) => return Err(Problem::Unsupported(format!("the mode {other:?} of Pad"))),
    };
    single(move |x| {
        let rank = x[0].rank();
        let listed = x.optional(3).map(|list| axes(&integers(list, "axes"), rank));
        let listed = listed.unwrap_or_else(|| (0..rank).collect());
        let pads = integers(x[1], "pads");
        ensure!(
            pads.len() == 2 * listed.len(),
            "pads is {pads:?}, but must have two entries for each of {} axes",
            listed.len()
        );
        let filler = x.optional(2).map(|filler| filler.reshape(&[]));
        let filler = filler.unwrap_or_else(|| ops::zeros(x[0].dtype(), &[]));
        listed.iter().enumerate().fold(x[0], |x, (nth, &axis)| {
            padding.along(x, axis, [pads[nth], pads[listed.len() + nth]], filler)
        })
    })
}

impl Padding {
    /// A negative amount cuts positions off. It may reach into a constant margin, but what is cut is never repeated.
    fn along(self, x: Value, axis: usize, amounts: [i64; 2], filler: Value) -> Value {
        let [before, after] = amounts.map(|amount| amount.max(0) as usize);
        let repeated = |source: fn(Value, i64) -> Value| {
            let kept = cut(x, axis, amounts);
            let len = kept.shape()[axis];
            if before == 0 && after == 0 {
                return kept;
            }
            ensure!(len > 0, "axis {axis} of {} has nothing to repeat", kept.ty());
            let positions = arange(DType::I64, len.saturating_add(before).saturating_add(after)) - before as i64;
            let sources = source(positions, len as i64 - 1).to_constant();
            ops::index_select(kept, axis as isize, ops::constant(sources))
        };
        let margin = |size| {
            let mut shape = x.shape();
            shape[axis] = size;
            filler.expand(&shape)
        };
        match self {
            Self::Constant if before == 0 && after == 0 => cut(x, axis, amounts),
            Self::Constant => {
                let padded = ops::concat(&[margin(before), x, margin(after)], axis as isize);
                cut(padded, axis, amounts)
            }
            Self::Edge => repeated(|positions, last| positions.clamp(0, last)),
            Self::Reflect => repeated(|positions, last| -(positions.remainder((2 * last).max(1)) - last).abs() + last),
            Self::Wrap => repeated(|positions, last| positions.remainder(last + 1)),
        }
    }
}

/// `x` without as many positions at each end as the negative amounts say.
fn cut(x: Value, axis: usize, amounts: [i64; 2]) -> Value {
    let [before, after] = amounts.map(|amount| amount.min(0).unsigned_abs() as usize);
    let size = x.shape()[axis];
    ensure!(
        before.saturating_add(after) <= size,
        "pads of {amounts:?} cut more than axis {axis} of {} has",
        x.ty()
    );
    strided(x, axis, before, 1, size - before - after)
}
