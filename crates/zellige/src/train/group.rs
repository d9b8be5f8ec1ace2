//! Parameter groups.

use std::fmt;
use std::sync::Arc;

use crate::{Parameter, Tensor};

/// Weights that have their own learning rate or weight decay. See [`Optimizer::group`](super::Optimizer::group).
///
/// ```
/// use zellige::Group;
/// use zellige::prelude::*;
///
/// let weights = Weights::seeded(0);
/// let biases = Group::new("biases", |name| name.ends_with(".bias")).learning_rate(0.1).weight_decay(0.0);
/// let optimizer = Optimizer::adamw(&weights, 0.01).max_grad_norm(1.0).group(biases);
/// optimizer.set_group_learning_rate("biases", 0.05)?;
/// # Ok::<(), zellige::Error>(())
/// ```
#[derive(Clone)]
pub struct Group {
    pub(super) name: String,
    pub(super) contains: Arc<dyn Fn(&str) -> bool + Send + Sync>,
    pub(super) learning_rate: Option<Parameter>,
    pub(super) weight_decay: Option<f64>,
}

impl Group {
    /// The weights whose names `contains` accepts, with the optimiser's settings.
    pub fn new(name: &str, contains: impl Fn(&str) -> bool + Send + Sync + 'static) -> Self {
        Self {
            name: name.into(),
            contains: Arc::new(contains),
            learning_rate: None,
            weight_decay: None,
        }
    }

    /// The group's own learning rate.
    pub fn learning_rate(mut self, learning_rate: f64) -> Self {
        let name = format!("optimizer.learning_rate.{}", self.name);
        self.learning_rate = Some(Parameter::new(name, Tensor::scalar(learning_rate)));
        self
    }

    /// The group's own weight decay.
    pub fn weight_decay(mut self, weight_decay: f64) -> Self {
        self.weight_decay = Some(weight_decay);
        self
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Group").field(&self.name).finish()
    }
}
