//! The ops that models call. Those on one tensor are methods of [`Value`](crate::Value).

mod dgl;

pub use dgl::{EdgeType, HeteroGraph, HomoGraph, NormBy, Relation, edge_softmax};
pub use zellige_graph::ops::*;
pub use zellige_onnx::{onnx_log_softmax, onnx_softmax};
