//! The parameters of a model.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use zellige_data::random;

use crate::{DType, Parameter, Tensor};

/// The named parameters that layers make, an optimiser trains and a checkpoint saves. Clones share them.
#[derive(Clone, Debug)]
pub struct Weights {
    seed: u64,
    dtype: DType,
    /// Each parameter, and whether it is trained.
    entries: Arc<Mutex<Vec<(Parameter, bool)>>>,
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

    fn entries(&self) -> MutexGuard<'_, Vec<(Parameter, bool)>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn insert(&self, name: &str, value: Tensor, trained: bool) -> Parameter {
        let mut entries = self.entries();
        let is_free = |name: &String| entries.iter().all(|(other, _)| other.name() != name);
        let unique = std::iter::once(name.into())
            .chain((2..).map(|number| format!("{name}#{number}")))
            .find(is_free);
        let parameter = Parameter::new(unique.unwrap_or_default(), value);
        entries.push((parameter.clone(), trained));
        parameter
    }

    /// Adds a trained weight. A name that is taken gets `#2`, `#3` and so on.
    pub fn add(&self, name: &str, value: Tensor) -> Parameter {
        self.insert(name, value, true)
    }

    /// Adds a parameter that is saved but not trained, such as a running mean.
    pub fn buffer(&self, name: &str, value: Tensor) -> Parameter {
        self.insert(name, value, false)
    }

    /// Adds a weight of zeros.
    pub fn zeros(&self, name: &str, shape: &[usize]) -> Parameter {
        self.add(name, Tensor::zeros(self.dtype, shape))
    }

    /// Adds a weight with values in `-bound..bound`.
    pub fn uniform(&self, name: &str, shape: &[usize], bound: f32) -> Parameter {
        let seed = random::key(self.seed, self.entries().len() as u64);
        self.add(name, Tensor::uniform(shape, -bound, bound, seed).cast(self.dtype))
    }

    /// Adds a matrix with Glorot's first values.
    pub fn glorot(&self, name: &str, rows: usize, columns: usize) -> Parameter {
        self.uniform(name, &[rows, columns], (6.0 / (rows + columns).max(1) as f32).sqrt())
    }

    /// The parameter with this name.
    pub fn get(&self, name: &str) -> Option<Parameter> {
        self.entries()
            .iter()
            .map(|(parameter, _)| parameter)
            .find(|parameter| parameter.name() == name)
            .cloned()
    }

    /// Every parameter, in the order that they were added.
    pub fn all(&self) -> Vec<Parameter> {
        self.entries().iter().map(|(parameter, _)| parameter.clone()).collect()
    }

    /// The weights that are trained.
    pub fn trainable(&self) -> Vec<Parameter> {
        self.entries()
            .iter()
            .filter(|(_, trained)| *trained)
            .map(|(parameter, _)| parameter.clone())
            .collect()
    }
}

/// Trains parameters that were made elsewhere, such as those of an ONNX model.
impl FromIterator<Parameter> for Weights {
    fn from_iter<I: IntoIterator<Item = Parameter>>(parameters: I) -> Self {
        let weights = Self::seeded(0);
        weights
            .entries()
            .extend(parameters.into_iter().map(|parameter| (parameter, true)));
        weights
    }
}
