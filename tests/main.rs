//! The product through its public API. One binary links faster than many.

mod checkpoints;
mod cycles;
mod debugging;
mod edge_cases;
mod edge_softmax;
mod fps;
mod functions;
mod gradients;
mod harness;
mod layers;
mod log_softmax;
mod masks;
mod models;
mod networks;
mod numerics;
mod passes;
mod programs;
mod properties;
mod refusals;
mod released_files;
mod scatter;
mod softmax;
mod state_dict;
mod support;
mod training;
