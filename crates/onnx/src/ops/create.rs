//! Ops whose results are known at compile time.

use zellige_data::{Buffer, DType};
use zellige_graph::{Tensor, Type, Value, ops};

use super::args::{integers, sizes};
use super::{Args, Built, ensure, single};
use crate::error::Problem;
use crate::node::Node;

/// A tensor from the file. Exporters write a scatter's zeros out in full, and those need no memory on the device.
pub fn literal(tensor: &Tensor) -> Value {
    let (bytes, size) = (tensor.buffer(), tensor.dtype().size());
    let is_splat = tensor.len() > 1 && bytes[size..] == bytes[..bytes.len() - size];
    if is_splat {
        splat(tensor, tensor.shape())
    } else {
        ops::constant(tensor.clone())
    }
}

/// `ops::full` with the first element of a tensor, whose bits are kept.
fn splat(tensor: &Tensor, shape: &[usize]) -> Value {
    let first = Buffer::from_slice(&tensor.buffer()[..tensor.dtype().size()]);
    let scalar = Tensor::from_buffer(Type::new(tensor.dtype(), &[]), first).expect("one element fills a scalar");
    ops::constant(scalar).expand(shape)
}

pub fn constant(node: &mut Node<'_, '_>) -> Built {
    let forms = [
        node.tensor("value")?,
        node.since(12, |node| node.int("value_int"))?.map(Tensor::scalar),
        node.since(12, |node| node.ints("value_ints"))?.map(Tensor::from),
        node.since(12, |node| node.float("value_float"))?
            .map(|value| Tensor::scalar(value as f32)),
        node.since(12, |node| node.floats("value_floats"))?.map(Tensor::from),
    ];
    let mut given = forms.into_iter().flatten();
    match (given.next(), given.next(), node.left.first()) {
        (Some(tensor), None, _) => single(move |_| literal(&tensor)),
        (None, _, Some(other)) => Err(Problem::Unsupported(format!(
            "the attribute {} of Constant",
            other.name
        ))),
        _ => Err(node.invalid("needs exactly one value")),
    }
}

pub fn constant_of_shape(node: &mut Node<'_, '_>) -> Built {
    let value = node.tensor("value")?.unwrap_or_else(|| Tensor::scalar(0f32));
    if value.len() != 1 {
        return Err(node.invalid("needs a value of one element"));
    }
    single(move |x| splat(&value, &sizes(&integers(x[0], "the shape"), "the shape")))
}

pub fn shape(node: &mut Node<'_, '_>) -> Built {
    let start = node.since(15, |node| node.int("start"))?.unwrap_or(0);
    let end = node.since(15, |node| node.int("end"))?.unwrap_or(i64::MAX);
    single(move |x| {
        let rank = x[0].rank() as i64;
        let [start, end] = [start, end].map(|at| if at < 0 { at + rank } else { at }.clamp(0, rank) as usize);
        ops::constant(
            x[0].shape()[start..end.max(start)]
                .iter()
                .map(|&size| size as i64)
                .collect::<Vec<_>>(),
        )
    })
}

pub fn size(x: &Args) -> Value {
    ops::constant(Tensor::scalar(x[0].ty().elements() as i64))
}

pub fn range(node: &mut Node<'_, '_>) -> Built {
    let stash = node
        .since(27, |node| node.int("stash_type"))?
        .map_or(Ok(DType::F32), crate::weights::dtype)?;
    if !stash.is_float() {
        return Err(node.invalid("needs stash_type to be a float"));
    }
    single(move |x| {
        let dtype = x[0].dtype();
        let [start, limit, delta] = [x[0], x[1], x[2]].map(|bound| {
            let fits = bound.dtype() == dtype && bound.ty().elements() == 1;
            ensure!(
                fits,
                "start, limit and delta must each be one {dtype}, not {}",
                bound.ty()
            );
            bound.reshape(&[]).to_constant()
        });
        let len = range_len([&start, &limit, &delta]);
        let wide = if dtype == DType::F16 { stash } else { dtype };
        let [start, delta] = [start, delta].map(|bound| ops::constant(bound.cast(wide)));
        (ops::arange(wide, len) * delta + start).cast(dtype)
    })
}

/// Saturates, and leaves the limit on elements to the graph.
fn range_len(bounds: [&Tensor; 3]) -> usize {
    let [start, limit, delta] = bounds.map(|bound| bound.to_vec::<f64>()[0]);
    let steps = (limit - start) / delta;
    ensure!(
        steps.is_finite(),
        "a range from {start} to {limit} in steps of {delta} has no end"
    );
    if bounds[0].dtype().is_float() {
        return steps.ceil() as usize;
    }
    let [start, limit, delta] = bounds.map(|bound| i128::from(bound.to_vec::<i64>()[0]));
    let distance = ((limit - start) * delta.signum()).max(0).unsigned_abs();
    distance.div_ceil(delta.unsigned_abs()).try_into().unwrap_or(usize::MAX)
}

/// The values decide the result's shape, so they must be known now.
pub fn non_zero(x: Value) -> Value {
    let mask = x.to_constant().cast(DType::Bool);
    let found: Vec<usize> = (0..mask.len())
        .filter(|&position| mask.buffer()[position] != 0)
        .collect();
    let coordinates = (0..mask.shape().len()).flat_map(|axis| {
        let [_, size, stride] = mask.ty().around(axis);
        found.iter().map(move |position| (position / stride % size) as i64)
    });
    ops::constant(coordinates.collect::<Vec<_>>()).reshape(&[mask.shape().len(), found.len()])
}
