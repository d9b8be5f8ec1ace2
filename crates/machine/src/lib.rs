//! An emulated tile processor. It knows no tensor op.
//!
//! A [`Program`] has variables that are mapped to tiles, and a sequence of compute sets. A compute set runs one
//! vertex on each of some tiles, and its [`Route`]s say what the exchanges before and after it carry.
//! [`Program::place`] gives everything an address, and [`Executable::new`] verifies the result and can run it.

mod allocate;
mod band;
mod bits;
mod cut;
mod error;
mod estimate;
mod exec;
mod fold;
mod grid;
mod interconnect;
mod liveness;
mod mapping;
mod memory;
mod meter;
mod place;
mod pricing;
mod program;
mod route;
mod set;
mod shortcut;
mod survey;
mod system;
mod target;
mod timetable;
mod verify;

pub use band::{Band, Diagonal, hull};
pub use cut::Cut;
pub use error::{Error, Fault, OutOfMemory, Result, Rule, Site};
pub use estimate::{Estimate, Foreseen};
pub use exec::{
    Activity, Executable, Executor, Hooks, Paused, Report, Run, RunOptions, StepCost, Tile, TileActivity, Whole,
};
pub use fold::{Fold, Grouping, Merge};
pub use grid::{Cell, Grid, Ranges, cells_in};
pub use interconnect::{Load, Packing, Streaming};
pub use mapping::Mapping;
pub use memory::{LiveStep, Memory, TileMemory};
pub use meter::Meter;
pub use place::Placed;
pub use program::{OpInfo, OpenLoop, Program, Step, StepInfo, Var};
pub use route::{Block, Follow, Halo, Pattern, Route, SKIP, Table};
pub use set::{ComputeSet, In, Out, Viewed, Work};
pub use shortcut::{Declaration, Permutation};
pub use system::{Collective, Execution, Footprint, Links, Phase, Stage, System, Timeline};
pub use target::{Area, Compute, Energy, Exchange, MatrixUnit, Overheads, Part, Prices, Software, Target};
pub use zellige_data::{Operation, Picks, Region, View};
