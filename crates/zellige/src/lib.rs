//! An emulator and compiler for IPU-style tile processors, for graph and point-cloud models.
//!
//! A model is ordinary Rust on symbolic [`Value`]s. [`inference_model`] and [`training_model`] trace it, compile it
//! to vertex programs, and run those on emulated tiles. [`Model::check`] compares a call with a native evaluation.
//!
//! ```
//! use zellige::prelude::*;
//!
//! let mut model = inference_model(|[src, index]| scatter_mean(src, index, 0, None));
//! let outputs = model.check([&Tensor::from([1f32, 3., 5.]), &Tensor::from([0, 1, 0])])?;
//! assert_eq!(outputs[0].to_vec::<f32>(), [3., 3.]);
//! # Ok::<(), zellige::Error>(())
//! ```

pub mod advice;
mod call;
mod checkpoint;
mod device;
mod error;
pub mod harness;
mod iterations;
pub mod log;
mod model;
pub mod nn;
pub mod ops;
mod options;
mod padding;
mod planned;
mod program;
mod recording;
mod stats;
mod study;
mod system;
pub mod train;
mod weights;

pub use call::{Args, IntoOutputs, Outputs};
pub use error::{Error, Result};
pub use model::{Model, inference_model, training_model};
pub use options::{Options, OutputMode};
pub use padding::{FixedSize, PaddedBatch};
pub use planned::Planned;
pub use program::{Program, Traced};
pub use stats::Stats;
pub use study::Study;
#[cfg(feature = "mpi")]
pub use system::Mpi;
pub use system::{Locations, Transport, TransportError};
pub use train::{GradientReduction, Group, LossScaling, Optimizer};
pub use weights::Weights;
pub use zellige_data::{Buffer, DType, Element, Layout, Numerics, Overflow, Reduction, f16};
pub use zellige_graph::passes::Passes;
pub use zellige_graph::{
    Error as OpError, Graph, Operand, Parameter, Tensor, Type, Value, attempt, begin_block, fail, gradients,
    is_training, scope,
};
pub use zellige_lowering::{CustomOp, Plan, Progress, custom};
pub use zellige_machine::{Execution, Executor, System, Target};
pub use {zellige_files as files, zellige_graph as graph, zellige_onnx as onnx, zellige_profile as profile};

/// The emulated machine, for programs and ops with vertices of their own.
///
/// | To | Use |
/// |---|---|
/// | Declare operands | `read`, `write`, `update`, `scratch` |
/// | Give each vertex its own shard | `program.shards(var)` |
/// | Take rows and columns, or a strided view | `Route::blocks`, `.of_view` |
/// | Take rows from a list known at compile time | `.listed` |
/// | Take rows from a table in tile memory, on `mk2-indexed` | `.indexed(operand.table())`; `SKIP` skips a row |
/// | Only move data | `fetch` or `send`, then `exchange` in place of `run` |
/// | Loop | `program.repeat` |
/// | Use more vertices than tiles | Name a tile again; the step takes more supersteps |
/// | State the cost | `tile.meter`, with the target's prices |
/// | Refuse a value | Return a `Fault` |
///
/// A vertex must compute from its operands alone. It may read what its own superstep writes on other tiles, and sees
/// the values from before it.
///
/// # Many vertices, by one rule
///
/// A `Grid` cuts a box of work into vertices, and a `Pattern` gives each its operand. With `Follow::Halo`, neighbours
/// read overlapping rows. If the step is `priced`, and says that it `gangs`, the fast executor makes one call for many
/// vertices. The cycles are those of each vertex alone.
///
/// ```
/// use zellige::machine::{Executable, Grid, Mapping, Operation, Pattern, Program, Route, RunOptions};
/// use zellige::{DType, Target, Tensor};
///
/// let mut program = Program::new(Target::bow());
/// let x = program.input("x", DType::F32, 4096);
/// program.map(x, Mapping::even(4096, 1, 64));
/// let squares = program.mapped("squares", DType::F32, Mapping::even(4096, 1, 64));
///
/// let grid = Grid::new([4096, 1, 1, 1], [64, 1, 1, 1], 64); // 64 elements on each of 64 tiles
/// let own = Pattern::own_box(grid.shape);
/// let mut set = program.grid_set("square", grid, (0..64).collect());
/// let from = set.read::<f32>(Route::pattern(x, own));
/// let to = set.write::<f32>(Route::pattern(squares, own));
/// set.priced(|meter, work| meter.charge(Operation::Arithmetic, DType::F32, work.sizes[0]));
/// set.gangs([true; 4]);
/// set.run(move |tile| {
///     tile.write(to).iter_mut().zip(tile.read(from)).for_each(|(to, from)| *to = from * from);
///     Ok(())
/// });
/// program.output(squares);
///
/// let input = Tensor::from(vec![3f32; 4096]);
/// let run = Executable::new(program.place()?)?.run(&[input.buffer().clone()], &[], RunOptions::default())?;
/// assert_eq!(run.outputs[0].elements::<f32>(), [9.0; 4096]);
/// # Ok::<(), zellige::Error>(())
/// ```
///
/// | To | Use |
/// |---|---|
/// | Price work that depends on the data | `priced_by_count`, and `tile.count` in the vertex |
/// | Give each vertex an overlapping window of rows | `Route::near` with a `Band`, or `program.windowed_set` |
/// | Combine the parts that several vertices compute | `fold` |
/// | Sort by run-time keys on a static target, and have rows follow | `Order::sort`, `deal` and `collect` |
/// | Send rows to run-time destinations that are sorted | `Delivery::route` and `deliver` |
///
/// # Mistakes
///
/// Each is an error that names the vertex, the tile and the step, and the process goes on.
///
/// | Found | Mistake |
/// |---|---|
/// | Before the run | An unmapped variable, an operand out of bounds or of another type, a race, a read of what no step writes, an indexed exchange on a static target, a table of another compute set |
/// | In the run | A panic, a table entry out of range, two puts to one place, an operand of another compute set |
/// | By the checked executor | A read of an element that a vertex declared but did not write. The fast executor gives zeros |
///
/// A model with a custom op uses the checked executor in its first call and under `check`. A bare program needs
/// `Executor::Checked` in its `RunOptions`.
pub mod machine {
    pub use zellige_lowering::network::{Dealt, Delivery, DeliveryPlan, Order, SortPlan};
    pub use zellige_machine::*;
}

/// The names that most models need.
pub mod prelude {
    pub use crate::ops::*;
    pub use crate::{
        Args, DType, Model, Optimizer, Options, Reduction, Target, Tensor, Value, Weights, inference_model, nn,
        training_model,
    };
}
