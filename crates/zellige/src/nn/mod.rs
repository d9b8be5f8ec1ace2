//! Layers and losses, written on the public ops alone. Their names and formulas follow torch and PyG.

mod conv;
mod embedding;
mod linear;
mod loss;
mod norm;
mod points;
pub(crate) mod state_dict;

pub use conv::{GatConv, GcnConv, GinConv, SageConv};
pub use embedding::Embedding;
pub use linear::{Linear, Mlp};
pub use loss::{cross_entropy, masked, mse_loss};
pub use norm::{BatchNorm, GroupNorm, LayerNorm};
pub use points::{PointBatch, SetAbstraction};

pub use crate::ops::dropout;
use crate::{OpError, fail};

/// Ends the trace unless a layer's argument is as it needs.
fn require(holds: bool, op: &str, reason: impl FnOnce() -> String) {
    if !holds {
        fail(OpError::BadArgument {
            op: op.into(),
            reason: reason(),
        });
    }
}
