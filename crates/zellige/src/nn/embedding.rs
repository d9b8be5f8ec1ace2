//! Tables of learnt rows.

use crate::ops::Keys;
use crate::{Parameter, Value, Weights, scope};

/// A row for each id, with first values from the standard normal distribution.
#[derive(Clone, Debug)]
pub struct Embedding {
    name: String,
    /// `[ids, features]`
    pub weight: Parameter,
}

impl Embedding {
    /// A table for the ids below `ids`.
    pub fn new(weights: &Weights, name: &str, ids: usize, features: usize) -> Self {
        Self {
            name: name.into(),
            weight: weights.normal(&format!("{name}.weight"), &[ids, features]),
        }
    }

    /// The row of each id, along a new last axis.
    #[track_caller]
    pub fn forward(&self, ids: Value) -> Value {
        scope(&self.name, || {
            let table = self.weight.value();
            let rows = Keys::new(ids.reshape(&[ids.ty().elements()]))
                .called("ids")
                .index_select(table, 0);
            rows.reshape(&[ids.shape(), vec![table.size(1)]].concat())
        })
    }
}
