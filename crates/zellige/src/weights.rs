//! The parameters of a model.

use std::collections::HashMap;
use std::f32::consts::TAU;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use zellige_data::random;

use crate::{DType, Parameter, Tensor};

/// The named parameters that layers make, an optimiser trains and a checkpoint saves. Clones share them.
#[derive(Clone, Debug)]
pub struct Weights {
    seed: u64,
    dtype: DType,
    entries: Arc<Mutex<Entries>>,
}

#[derive(Debug, Default)]
struct Entries {
    all: Vec<Parameter>,
    trained: Vec<Parameter>,
    by_name: HashMap<String, Parameter>,
    /// For each name that was asked for more than once, the last number that it was given.
    repeats: HashMap<String, usize>,
}

impl Entries {
    fn push(&mut self, parameter: &Parameter, is_trained: bool) {
        self.all.push(parameter.clone());
        self.trained.extend(is_trained.then(|| parameter.clone()));
        self.by_name
            .entry(parameter.name().into())
            .or_insert_with(|| parameter.clone());
    }

    fn insert(&mut self, name: &str, value: Tensor, is_trained: bool) -> Parameter {
        let mut unique = name.to_owned();
        while self.by_name.contains_key(&unique) {
            let number = self.repeats.entry(name.into()).or_insert(1);
            *number += 1;
            unique = format!("{name}#{number}");
        }
        let parameter = Parameter::new(unique, value);
        self.push(&parameter, is_trained);
        parameter
    }
}

impl Weights {
    /// An empty set of f32 weights, whose random first values come from `seed`.
    pub fn seeded(seed: u64) -> Self {
        Self {
            seed,
            dtype: DType::F32,
            entries: Arc::default(),
        }
    }

    /// The same set, making new weights in another type.
    pub fn with_dtype(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    fn entries(&self) -> MutexGuard<'_, Entries> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds a trained weight. A name that is taken gets `#2`, `#3` and so on.
    pub fn add(&self, name: &str, value: Tensor) -> Parameter {
        self.entries().insert(name, value, true)
    }

    /// Adds a parameter that is saved but not trained, such as a running mean.
    pub fn buffer(&self, name: &str, value: Tensor) -> Parameter {
        self.entries().insert(name, value, false)
    }

    pub(crate) fn get_or_buffer(&self, name: &str, value: impl FnOnce() -> Tensor) -> Parameter {
        let mut entries = self.entries();
        let known = entries.by_name.get(name).cloned();
        known.unwrap_or_else(|| entries.insert(name, value(), false))
    }

    /// The type that new weights have.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Adds a weight of ones.
    pub fn ones(&self, name: &str, shape: &[usize]) -> Parameter {
        self.add(name, Tensor::full(self.dtype, shape, 1.0))
    }

    /// Adds a weight with values from the standard normal distribution.
    pub fn normal(&self, name: &str, shape: &[usize]) -> Parameter {
        let key = random::key(self.seed, self.entries().all.len() as u64);
        let draw = |stream, position| random::uniform(random::key(key, stream), position as u32);
        // The Box-Muller transform.
        let normal = |position| (-2.0 * (1.0 - draw(0, position)).ln()).sqrt() * (TAU * draw(1, position)).cos();
        self.add(name, Tensor::from_fn(shape, normal).cast(self.dtype))
    }

    /// Adds a weight of zeros.
    pub fn zeros(&self, name: &str, shape: &[usize]) -> Parameter {
        self.add(name, Tensor::zeros(self.dtype, shape))
    }

    /// Adds a weight with values in `-bound..bound`.
    pub fn uniform(&self, name: &str, shape: &[usize], bound: f32) -> Parameter {
        let seed = random::key(self.seed, self.entries().all.len() as u64);
        self.add(name, Tensor::uniform(shape, -bound, bound, seed).cast(self.dtype))
    }

    /// Adds a matrix with Glorot's first values.
    pub fn glorot(&self, name: &str, rows: usize, columns: usize) -> Parameter {
        self.uniform(name, &[rows, columns], (6.0 / (rows + columns).max(1) as f32).sqrt())
    }

    /// The parameter with this name.
    pub fn get(&self, name: &str) -> Option<Parameter> {
        self.entries().by_name.get(name).cloned()
    }

    /// Every parameter, in the order that they were added.
    pub fn all(&self) -> Vec<Parameter> {
        self.entries().all.clone()
    }

    /// The weights that are trained.
    pub fn trainable(&self) -> Vec<Parameter> {
        self.entries().trained.clone()
    }
}

/// Trains parameters that were made elsewhere, such as those of an ONNX model.
impl FromIterator<Parameter> for Weights {
    fn from_iter<I: IntoIterator<Item = Parameter>>(parameters: I) -> Self {
        let weights = Self::seeded(0);
        for parameter in parameters {
            weights.entries().push(&parameter, true);
        }
        weights
    }
}
