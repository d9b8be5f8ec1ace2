//! Running reductions, one element after another.

use zellige_data::Reduction;
use zellige_graph::Tensor;

use crate::elementwise::{float_binary, integer_binary};
use crate::rounded;
use crate::segments::combiner;

pub fn scan(reduction: Reduction, axis: usize, x: &Tensor) -> Tensor {
    let function = combiner(reduction);
    let around = x.ty().around(axis);
    if x.dtype().is_float() {
        rounded(
            &running(x.to_vec(), around, |a, b| float_binary(function, a, b)),
            x.ty(),
        )
    } else {
        rounded(
            &running(x.to_vec(), around, |a, b| integer_binary(function, a, b)),
            x.ty(),
        )
    }
}

/// Combines each element with the result before it along the middle axis.
pub fn running<T: Copy>(mut elements: Vec<T>, [_, len, inner]: [usize; 3], combine: impl Fn(T, T) -> T) -> Vec<T> {
    for at in (0..elements.len()).filter(|at| at / inner % len > 0) {
        elements[at] = combine(elements[at - inner], elements[at]);
    }
    elements
}
