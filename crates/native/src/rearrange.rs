//! Ops that move elements and keep their bits.

use zellige_data::{Element, Layout, with_element};
use zellige_graph::{Op, Tensor, Type};

/// For each element of the result, the element of `source` at a position, or zero.
pub fn take(source: &Tensor, shape: &[usize], mut positions: impl Iterator<Item = Option<usize>>) -> Tensor {
    with_element!(source.dtype(), T => {
        let elements = source.buffer().elements::<T>();
        Tensor::from_fn(shape, |_| positions.next().flatten().map_or(T::from_i64(0), |position| elements[position]))
    })
}

pub fn view(op: &Op, x: &Tensor, shape: &[usize]) -> Tensor {
    let layout = op
        .view(&Layout::dense(x.shape()), shape)
        .expect("the op is a view")
        .simplified();
    take(x, shape, layout.addresses().map(Some))
}

pub fn unslice(x: &Tensor, axis: usize, start: usize, step: isize, shape: &[usize]) -> Tensor {
    let mut sources = vec![None; shape.iter().product()];
    let slots = Layout::dense(shape).sliced(axis, start, step, x.shape()[axis]);
    slots
        .addresses()
        .enumerate()
        .for_each(|(source, slot)| sources[slot] = Some(source));
    take(x, shape, sources.into_iter())
}

pub fn put(rows: &Tensor, keys: &Tensor, table: &Tensor) -> Tensor {
    let width = table.shape()[1];
    let mut sources = vec![None; table.shape()[0]];
    for (source, key) in keys
        .to_vec::<i32>()
        .into_iter()
        .enumerate()
        .filter(|&(_, key)| key >= 0)
    {
        sources[key as usize] = Some(source);
    }
    with_element!(table.dtype(), T => Tensor::from_fn(table.shape(), |position| match sources[position / width] {
        Some(source) => rows.buffer().elements::<T>()[source * width + position % width],
        None => table.buffer().elements::<T>()[position],
    }))
}

pub fn select(mask: &Tensor, yes: &Tensor, no: &Tensor) -> Tensor {
    with_element!(yes.dtype(), T => Tensor::from_fn(yes.shape(), |position| {
        if mask.buffer()[position] != 0 { yes } else { no }.buffer().elements::<T>()[position]
    }))
}

pub fn concat(parts: &[&Tensor], axis: usize, ty: &Type) -> Tensor {
    with_element!(ty.dtype, T => {
        let mut joined: Vec<T> = Vec::new();
        for outer in 0..ty.around(axis)[0] {
            for part in parts {
                let [_, size, inner] = part.ty().around(axis);
                joined.extend(&part.buffer().elements::<T>()[outer * size * inner..][..size * inner]);
            }
        }
        Tensor::from_fn(&ty.shape, |position| joined[position])
    })
}
