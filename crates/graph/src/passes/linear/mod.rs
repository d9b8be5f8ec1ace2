//! Moves matrix products across gathers and sums, to the side where they cost less.
//!
//! Gathering, summing and scaling rows is a matrix `R` on the left, and a linear layer is a matrix `W` on the right.
//! So `(R X) W` is `R (X W)`, and the gradient `Bᵀ (R X)` is `(Rᵀ B)ᵀ X`. Gradients have been traced by now, and the
//! same rules rewrite both passes.
//!
//! Results change as by another order of summing. A row that `R` never reads has no effect, whatever it holds. If
//! `W` is not finite, an empty segment is 0 in one order and NaN in the other. f16 is left alone, since its products
//! could overflow in one order and not in the other.

mod earlier;
mod later;
mod matrices;
mod steps;

pub use earlier::multiply_earlier;
pub use later::multiply_later;

use crate::Value;

/// A value that is added or subtracted.
#[derive(Clone, Copy)]
struct Signed<T> {
    value: T,
    is_negated: bool,
}

fn total(terms: impl IntoIterator<Item = Signed<Value>>) -> Value {
    let mut terms = terms.into_iter();
    let first = terms.next().expect("a sum has a term");
    let start = if first.is_negated { -first.value } else { first.value };
    terms.fold(start, |sum, term| match term.is_negated {
        true => sum - term.value,
        false => sum + term.value,
    })
}

/// The items with each key, in order of first appearance.
fn grouped<T, K: PartialEq>(items: impl IntoIterator<Item = T>, key: impl Fn(&T) -> K) -> Vec<Vec<T>> {
    let mut groups: Vec<Vec<T>> = Vec::new();
    for item in items {
        match groups.iter_mut().find(|group| key(&group[0]) == key(&item)) {
            Some(group) => group.push(item),
            None => groups.push(vec![item]),
        }
    }
    groups
}

/// The work of a product, which is the unit of all costs here.
fn multiply_adds(sizes: [usize; 3]) -> f64 {
    sizes.iter().map(|&size| size as f64).product()
}
