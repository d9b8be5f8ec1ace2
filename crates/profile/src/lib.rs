//! Where the cycles and the memory of a tile program go.
//!
//! A [`Profile`] is plain data, made from a placed program and the report of a run. [`Profile::save`] writes it as a
//! page that works offline, as versioned JSON, or as a Chrome trace. [`Profile::findings`] says what to fix, and a
//! [`Comparison`] what changed between two profiles.

mod collect;
mod compare;
mod error;
mod file;
mod findings;
mod page;
mod profile;
mod trace;
mod units;

pub use compare::{Comparison, OpChange};
pub use error::{Error, Result};
pub use file::{Format, VERSION};
pub use findings::{Finding, Topic};
pub use profile::{Activity, Buffer, Chip, Cost, Live, Loop, Memory, Op, Profile, Run, Step, Tile};
