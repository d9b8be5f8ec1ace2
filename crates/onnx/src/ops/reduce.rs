//! Reductions and softmax along whole axes.

use zellige_data::DType;
use zellige_graph::{Value, ops};

use super::args::{MovedList, axes};
use super::{Built, single};
use crate::node::Node;

pub fn softmax(node: &mut Node<'_, '_>, function: fn(Value, i64, Option<isize>) -> Value) -> Built {
    let (opset, axis) = (node.opset, node.axis()?);
    single(move |x| function(x[0], opset, axis))
}

/// The rule of every `Reduce` op. From `input_since` on, the axes are an input.
pub fn along_axes(node: &mut Node<'_, '_>, input_since: i64, reduce: fn(Value, Vec<isize>) -> Value) -> Built {
    let listed = MovedList::new(node, "axes", input_since)?;
    let keep_dims = node.flag("keepdims")?.unwrap_or(true);
    let empty_means_none = node
        .since(input_since, |node| node.flag("noop_with_empty_axes"))?
        .unwrap_or(false);
    single(move |x| {
        let mut shape = x[0].shape();
        let axes = match listed.get(x).unwrap_or_default() {
            list if list.is_empty() && !empty_means_none => (0..shape.len()).collect(),
            list => axes(&list, shape.len()),
        };
        axes.iter().for_each(|&axis| shape[axis] = 1);
        let reduced = reduce(x[0], axes.iter().map(|&axis| axis as isize).collect());
        if keep_dims { reduced.reshape(&shape) } else { reduced }
    })
}

fn members(x: Value, dims: &[isize]) -> usize {
    dims.iter().map(|&dim| x.size(dim)).product()
}

/// The graph gives 0 for no members, where ONNX gives a value of its own. Infinities saturate for integers.
fn or_if_empty(reduced: Value, members: usize, empty: f64) -> Value {
    if members == 0 {
        ops::full(reduced.dtype(), &reduced.shape(), empty)
    } else {
        reduced
    }
}

pub fn max(x: Value, dims: Vec<isize>) -> Value {
    let least = if x.dtype() == DType::Bool {
        0.0
    } else {
        f64::NEG_INFINITY
    };
    or_if_empty(x.max(dims.clone()), members(x, &dims), least)
}

pub fn min(x: Value, dims: Vec<isize>) -> Value {
    or_if_empty(x.min(dims.clone()), members(x, &dims), f64::INFINITY)
}

/// An integer mean rounds towards zero, where the graph's rounds down.
pub fn mean(x: Value, dims: Vec<isize>) -> Value {
    let members = members(x, &dims);
    if x.dtype().is_integer() {
        (x.cast(DType::I64).sum(dims) / members as i64).cast(x.dtype())
    } else {
        or_if_empty(x.mean(dims), members, f64::NAN)
    }
}

/// Applies a function that needs floats, and that could overflow f16 on the way.
fn in_wide_floats(x: Value, function: impl FnOnce(Value) -> Value) -> Value {
    let wide = if x.dtype().is_float() {
        x.dtype().widened()
    } else {
        DType::F64
    };
    function(x.cast(wide)).cast(x.dtype())
}

pub fn l1(x: Value, dims: Vec<isize>) -> Value {
    x.abs().sum(dims)
}

pub fn l2(x: Value, dims: Vec<isize>) -> Value {
    in_wide_floats(x, |x| x.square().sum(dims).sqrt())
}

pub fn sum_square(x: Value, dims: Vec<isize>) -> Value {
    x.widened(|x| x.square().sum(dims))
}

pub fn log_sum(x: Value, dims: Vec<isize>) -> Value {
    in_wide_floats(x, |x| x.sum(dims).log())
}

pub fn log_sum_exp(x: Value, dims: Vec<isize>) -> Value {
    let members = members(x, &dims);
    or_if_empty(in_wide_floats(x, |x| x.logsumexp(dims)), members, f64::NEG_INFINITY)
}
