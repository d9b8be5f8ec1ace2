//! Removes work that changes no value, and writes equal values in one way, so that they can be merged.

use zellige_data::{Binary, DType, Reduction, Unary};

use super::{Context, Optimized, copy, rewrite};
use crate::ops::concat;
use crate::ops::groups::Groups;
use crate::{Check, Graph, Node, Op, Result, Value};

/// Searching a longer join for each of its slices would take quadratic time.
const MOST_PARTS: usize = 16;

pub fn run(graph: &Graph, context: &Context) -> Result<Optimized> {
    rewrite(graph, context, |node, inputs| {
        let simpler = simplified(node, inputs)?;
        tracing::trace!("Simplifying node: {node}");
        Some(simpler)
    })
}

fn simplified(node: &Node, inputs: &[Value]) -> Option<Value> {
    match (&node.op, inputs) {
        // Gradients have been traced by now.
        (Op::Detach, &[x]) => Some(x),
        (Op::Permute(outer), &[x]) => {
            let inner = x.node();
            let Op::Permute(order) = inner.op else { return None };
            let composed: Vec<usize> = outer.iter().map(|&axis| order[axis]).collect();
            Some(Value::of(inner.inputs[0]).permute(&composed))
        }
        (&Op::Slice(axis, start, step), &[x]) if node.ty.elements() > 0 => {
            slice(x, axis, start, step, node.ty.shape[axis])
        }
        (Op::Cast, &[x]) => Some(before_widening(x)?.cast(node.ty.dtype)),
        (Op::Check(Check::Index { .. }, _), &[x]) => Some(copy(node, &[before_widening(x)?])),
        (&Op::Binary(function), &[a, b]) => binary(function, a, b),
        (Op::Select, &[mask, yes, no]) => Some(if mask.filling()? == 0.0 { no } else { yes }),
        // A degree is counted once, whatever type each layer wants it in.
        (&Op::Reduce(Reduction::Sum, by), &[src, _]) if src.dtype() != DType::I32 && src.filling() == Some(1.0) => {
            let count = Groups::of(by, inputs, src).count();
            Some(count.cast(node.ty.dtype).expand(&node.ty.shape))
        }
        _ => None,
    }
}

/// Looks through slices and joins, as when a row is taken from an edge index that was stacked and flipped.
fn slice(x: Value, axis: usize, start: usize, step: isize, len: usize) -> Option<Value> {
    let inner = x.node();
    let (source, start, step) = match inner.op {
        Op::Slice(along, first, stride) if along == axis => {
            let start = first.checked_add_signed(start as isize * stride)?;
            (Value::of(inner.inputs[0]), start, step * stride)
        }
        Op::Concat(along) if along == axis && inner.inputs.len() <= MOST_PARTS => {
            let last = start.checked_add_signed((len as isize - 1) * step)?;
            let mut end = 0;
            inner.inputs.iter().map(|&part| Value::of(part)).find_map(|part| {
                let own = end..end + part.shape()[axis];
                end = own.end;
                (own.contains(&start) && own.contains(&last)).then(|| (part, start - own.start, step))
            })?
        }
        _ => return None,
    };
    slice(source, axis, start, step, len).or_else(|| Some(source.strided(axis as isize, start, step, len)))
}

/// The i32 value that an i64 was made from.
fn before_widening(wide: Value) -> Option<Value> {
    let [narrow] = wide.operands(&Op::Cast)?;
    ([narrow.dtype(), wide.dtype()] == [DType::I32, DType::I64]).then_some(narrow)
}

fn binary(function: Binary, a: Value, b: Value) -> Option<Value> {
    // Adding a float's zero turns -0 into 0.
    let is_nothing = |term: Value| term.dtype().is_integer() && term.filling() == Some(0.0);
    match function {
        Binary::Mul | Binary::Div if b.filling() == Some(1.0) => Some(a),
        Binary::Mul if a.filling() == Some(1.0) => Some(b),
        Binary::Add | Binary::Sub if is_nothing(b) => Some(a),
        Binary::Add if is_nothing(a) => Some(b),
        Binary::Add => joined(a, b).or_else(|| b.operands(&Op::Unary(Unary::Neg)).map(|[b]| a - b)),
        Binary::Div if a.dtype().is_float() => Some(a * exact_reciprocal(b.filling()?)?),
        _ => None,
    }
}

/// A sum of slices among zeros that fill an axis between them, as the gradient of a tensor's chunks does.
fn joined(a: Value, b: Value) -> Option<Value> {
    let (mut terms, mut parts) = (vec![a, b], Vec::new());
    while let Some(term) = terms.pop().map(Value::node) {
        match term.op {
            _ if terms.len() + parts.len() >= MOST_PARTS => return None,
            Op::Binary(Binary::Add) => terms.extend(term.inputs.iter().copied().map(Value::of)),
            Op::Unslice(axis, start, 1) => parts.push((axis, start, Value::of(term.inputs[0]))),
            _ => return None,
        }
    }
    parts.sort_by_key(|&(_, start, _)| start);
    let (axis, mut end) = (parts[0].0, 0);
    for &(along, start, part) in &parts {
        if (along, start) != (axis, end) {
            return None;
        }
        end += part.shape()[axis];
    }
    let with_zero = |&(_, _, part): &(_, _, Value)| part + part.full_like(0.0);
    (end == a.shape()[axis]).then(|| concat(&parts.iter().map(with_zero).collect::<Vec<_>>(), axis as isize))
}

/// The reciprocal of a power of two, if every float type holds it.
fn exact_reciprocal(divisor: f64) -> Option<f64> {
    /// The powers of two whose reciprocals are normal f16 numbers too.
    const EXPONENTS: std::ops::RangeInclusive<i32> = -14..=14;
    let mut powers = EXPONENTS.map(|exponent| 2.0_f64.powi(exponent));
    powers.any(|power| power == divisor.abs()).then(|| divisor.recip())
}
