//! The product through its public API. One binary links faster than many.

mod checkpoints;
mod cycles;
mod debugging;
mod edge_cases;
mod edge_softmax;
mod fps;
mod gradients;
mod log_softmax;
mod models;
mod properties;
mod refusals;
mod scatter;
mod softmax;
mod support;
mod training;
