//! Sorting, one line at a time.

use std::cmp::Ordering;

use zellige_data::{Element, with_element};
use zellige_graph::Tensor;

use crate::rearrange::take;

/// For each element of the result, its position along `axis` before the sort.
pub fn positions(x: &Tensor, axis: usize, descending: bool) -> Tensor {
    let [outer, len, inner] = x.ty().around(axis);
    let mut positions = vec![0; x.len()];
    with_element!(x.dtype(), T => {
        let elements = x.buffer().elements::<T>();
        for line in 0..outer * inner {
            let at = |position: usize| (line / inner * len + position) * inner + line % inner;
            let mut order: Vec<usize> = (0..len).collect();
            order.sort_by(|&a, &b| {
                let ascending = compare(elements[at(a)], elements[at(b)]);
                if descending { ascending.reverse() } else { ascending }
            });
            for (position, source) in order.into_iter().enumerate() {
                positions[at(position)] = source as i64;
            }
        }
    });
    Tensor::from_fn(x.shape(), |element| positions[element])
}

/// The elements of `x` at these positions along `axis`.
pub fn values(x: &Tensor, axis: usize, positions: &Tensor) -> Tensor {
    let [_, len, inner] = x.ty().around(axis);
    let source = |(element, position): (usize, i64)| {
        Some((element / (len * inner) * len + position as usize) * inner + element % inner)
    };
    take(x, x.shape(), positions.to_vec().into_iter().enumerate().map(source))
}

fn compare<T: Element>(a: T, b: T) -> Ordering {
    let by_nan = || a.to_f64().is_nan().cmp(&b.to_f64().is_nan());
    a.partial_cmp(&b).unwrap_or_else(by_nan)
}
