//! The pieces of a training step, on symbolic values. [`Optimizer`] is made of them, and an importer that keeps its
//! own optimiser's state calls them directly.
//!
//! [`gradients`](crate::gradients) gives ordinary values, which have gradients in their turn:
//!
//! ```
//! use zellige::gradients;
//! use zellige::prelude::*;
//!
//! let slope = |y: Value, x: Value| gradients(y, y.full_like(1.0), &[x])[0];
//! let mut model = inference_model(|[x]| {
//!     let first = slope(x.pow(3.0), x);
//!     (first, slope(first, x))
//! });
//! let outputs = model.call([&Tensor::from([5f32])])?;
//! assert_eq!([outputs[0].item()?, outputs[1].item()?], [75., 30.]);
//! # Ok::<(), zellige::Error>(())
//! ```

mod group;
mod master;
mod optimizer;
mod rules;
mod step;
mod sum;

pub use group::Group;
pub use master::{MasterWeight, precise_weight};
pub use optimizer::Optimizer;
pub use rules::{Hyper, Rule, Slot, Update, clip_by_norm};
pub use step::{GradientReduction, LossScaling, PendingUpdate, TrainingStep};

/// How the name of everything that an optimiser keeps starts.
pub(crate) const OPTIMIZER_PREFIX: &str = "optimizer.";
/// How the name of a sum of gradients starts.
pub(crate) const GRADIENT_SUM_PREFIX: &str = "accumulated gradient ";
