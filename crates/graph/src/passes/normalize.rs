//! Writes `out`, `arg`, narrow types and integer means in terms of plain reductions.

use zellige_data::{DType, Reduction};

use super::{Context, Optimized, rewrite};
use crate::ops::groups::Groups;
use crate::ops::{inverse, positions, where_};
use crate::{Graph, Grouping, Op, Result, Value};

pub fn run(graph: &Graph, context: &Context) -> Result<Optimized> {
    rewrite(graph, context, |node, inputs| {
        let wide = |value: Value| value.cast(value.dtype().widened());
        let groups = |by| Groups::of(by, inputs, inputs[0]);
        let out = inputs.get(2).copied();
        let plain = match node.op {
            // Naming an expansion adds this, for the sake of gradients, which have been traced by now.
            Op::Reshape if inputs[0].ty() == node.ty => inputs[0],
            Op::Reduce(reduction, by) => reduce(&groups(by), reduction, wide(inputs[0]), out),
            Op::Arg(reduction, by) => arg(&groups(by), reduction, wide(inputs[0]), out.map(wide)),
            Op::Scan(reduction, axis) => wide(inputs[0]).scan(reduction, axis as isize),
            Op::Softmax(by) => groups(by).softmax(Op::Softmax, wide(inputs[0])),
            Op::LogSoftmax(by) => groups(by).softmax(Op::LogSoftmax, wide(inputs[0])),
            _ => return None,
        };
        Some(plain.cast(node.ty.dtype))
    })
}

fn reduce(groups: &Groups, reduction: Reduction, src: Value, out: Option<Value>) -> Value {
    let is_integer_mean = reduction == Reduction::Mean && src.dtype().is_integer();
    let src = if is_integer_mean { src.cast(DType::I64) } else { src };
    match out {
        Some(out) => {
            let merged = merge(groups, reduction, src, out.cast(src.dtype()));
            where_(groups.count().eq(0), out, merged.cast(out.dtype()))
        }
        None if is_integer_mean => mean(groups, groups.reduce(Reduction::Sum, src)),
        None => groups.reduce(reduction, src),
    }
}

fn mean(groups: &Groups, sum: Value) -> Value {
    let count = groups.count().maximum(1).cast(sum.dtype());
    if sum.dtype().is_integer() {
        sum.floor_div(count)
    } else {
        sum / count
    }
}

/// The reduction of each segment together with its element of `out`.
fn merge(groups: &Groups, reduction: Reduction, src: Value, out: Value) -> Value {
    let own = || groups.reduce(reduction, src);
    match reduction {
        Reduction::Sum => out + own(),
        Reduction::Mean => mean(groups, out + groups.reduce(Reduction::Sum, src)),
        Reduction::Mul if src.dtype().is_float() => {
            // A product of finite members may overflow, which a zero must survive.
            let own = own();
            let are_finite = groups.reduce(Reduction::Sum, src * 0.0).eq(0.0);
            where_(out.eq(0.0) & own.abs().eq(f64::INFINITY) & are_finite, out, out * own)
        }
        Reduction::Mul => out * own(),
        Reduction::Min => out.minimum(own()),
        Reduction::Max => out.maximum(own()),
        Reduction::LogSumExp => {
            let own = own();
            let larger = out.maximum(own);
            let joined = larger + (out.minimum(own) - larger).exp().log1p();
            where_(larger.is_finite(), joined, larger)
        }
        Reduction::Std { .. } => unreachable!("tracing refuses a standard deviation with out"),
    }
}

/// The first winner is the one farthest from the end. A distance of 0 stands for no winner.
fn arg(groups: &Groups, reduction: Reduction, src: Value, out: Option<Value>) -> Value {
    let axis = groups.by.axis;
    if let Some(index) = groups
        .index
        .filter(|index| axis > 0 && index.ty().elements() == index.shape()[axis])
    {
        // Rows are moved with the indexed axis first. Working in that order throughout saves turning back and forth.
        let order: Vec<usize> = std::iter::once(axis)
            .chain((0..src.rank()).filter(|&other| other != axis))
            .collect();
        let src = src.permute(&order);
        let turned = Groups {
            by: Grouping { axis: 0, ..groups.by },
            index: Some(index.permute(&order)),
            shape: src.shape(),
        };
        return arg(&turned, reduction, src, out.map(|out| out.permute(&order))).permute(&inverse(&order));
    }
    let len = groups.shape[axis] as f64;
    let best = groups.reduce(reduction, src);
    let wins = src.eq(groups.spread(best)) | src.is_nan();
    let from_end = len - positions(&groups.shape, axis);
    let distance = groups.reduce(Reduction::Max, where_(wins, from_end, 0));
    let Some(out) = out else { return len - distance };
    let is_as_good = if reduction == Reduction::Max {
        out.ge(best)
    } else {
        out.le(best)
    };
    len - where_(out.is_nan() | is_as_good, 0, distance)
}
