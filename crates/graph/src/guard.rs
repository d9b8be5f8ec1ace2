//! What a trace assumed about the values of its inputs.

use rayon::prelude::*;
use zellige_data::{Element, Layout, pool, vectorized, with_element};

use crate::{Graph, Tensor};

/// Fewer entries than this are not worth another thread.
const SHARE: usize = 1 << 16;

/// A fact about an input's values that a graph relies on. A call that breaks it needs another graph.
#[derive(Clone, Debug)]
pub enum Guard {
    /// The input at this position is a compile-time constant.
    Constant(usize, Tensor),
    /// This view of the input at this position implies this many segments.
    Segments(usize, Layout, usize),
}

impl Guard {
    /// Whether the fact holds for inputs of the traced types.
    pub fn holds(&self, inputs: &[&Tensor]) -> bool {
        match self {
            Self::Constant(input, value) => inputs[*input] == value,
            Self::Segments(input, view, segments) => implied_segments(inputs[*input], view) == *segments,
        }
    }

    /// Says what changed, for a call that breaks the fact.
    pub fn change(&self) -> String {
        match self {
            Self::Constant(input, _) => format!("constant input {input} has a new value"),
            Self::Segments(input, _, segments) => format!("the size inferred from input {input} is not {segments}"),
        }
    }
}

impl Graph {
    /// Why the graph does not serve these inputs, if it does not.
    pub fn objection(&self, inputs: &[&Tensor]) -> Option<String> {
        if inputs.len() != self.inputs.len() {
            return Some("the arguments differ in number".into());
        }
        if let Some(position) = (0..inputs.len()).find(|&position| *inputs[position].ty() != self.inputs[position]) {
            return Some(format!(
                "input {position} was {}, and is {}",
                self.inputs[position],
                inputs[position].ty()
            ));
        }
        self.guards.iter().find(|guard| !guard.holds(inputs)).map(Guard::change)
    }
}

/// `max(index) + 1` over a view of an integer tensor, and 0 if nothing is above -1.
pub(crate) fn implied_segments(index: &Tensor, view: &Layout) -> usize {
    let greatest = with_element!(index.dtype(), [I32 i32, I64 i64], T => {
        let elements = index.buffer().elements::<T>();
        let view = view.simplified();
        let runs = view.runs(0..view.len()).map(|run| match run.stride {
            0 => elements[run.start],
            1 => greatest_in_parallel(&elements[run.start..][..run.len]),
            _ => run.addresses().fold(-1, |most, address| most.max(elements[address])),
        });
        runs.fold(-1, Ord::max).to_i64()
    });
    usize::try_from(greatest).map_or(0, |greatest| greatest + 1)
}

fn greatest_in_parallel<T: Element + Ord + From<i8>>(elements: &[T]) -> T {
    let Some(pool) = (elements.len() > 2 * SHARE).then(pool::get).flatten() else {
        return greatest(elements);
    };
    pool.install(|| {
        elements
            .par_chunks(SHARE)
            .map(greatest)
            .reduce(|| T::from(-1), Ord::max)
    })
}

vectorized! {
    fn greatest<T: Ord + Copy + From<i8>>(elements: &[T]) -> T {
        elements.iter().copied().fold(T::from(-1), Ord::max)
    }
}
