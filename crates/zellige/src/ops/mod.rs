//! The ops that models call. Those on one tensor are methods of [`Value`](crate::Value).
//!
//! Convolution and pooling take `[batch, channels, ...]`:
//!
//! ```
//! use zellige::prelude::*;
//!
//! let images = Tensor::uniform(&[2, 3, 32, 32], 0.0, 1.0, 1);
//! let weight = Tensor::uniform(&[8, 3, 3, 3], -1.0, 1.0, 2);
//! let mut model = inference_model(|[x, weight]| {
//!     let features = conv(x, weight, &Sliding::new(1, 1), 1).relu();
//!     let (maxima, _places) = max_pool(features, &[2, 2], &Sliding::new(2, 0));
//!     adaptive_avg_pool(maxima, &[1, 1])
//! });
//! assert_eq!(model.check([&images, &weight])?[0].shape(), [2, 8, 1, 1]);
//! # Ok::<(), zellige::Error>(())
//! ```

mod dgl;

pub use dgl::{EdgeType, HeteroGraph, HomoGraph, NormBy, Relation, edge_softmax};
pub use zellige_graph::ops::*;
pub use zellige_onnx::{onnx_log_softmax, onnx_softmax};
