//! Where the cycles and the memory of a tile program go.
//!
//! A [`Profile`] is plain data, made from a placed program and the report of a run. Whoever compiled the program adds
//! what only it knows: the [`System`] of chips, each [`Measure`] that it took to fit, the [`Advice`] that it tried,
//! and the [`Answers`] of both plans.
//!
//! A profile prints as text. [`Profile::save`] writes it as a page that works offline, as versioned JSON, or as a
//! Chrome trace, and [`Profile::notebook_html`] gives the page for a notebook's cell. A [`Comparison`] says what
//! changed between two profiles, and a [`Sweep`] what one model needs on each of many targets.

mod advice;
mod answers;
mod chart;
mod collect;
mod compare;
mod cost;
mod error;
mod file;
mod findings;
mod leaders;
mod page;
mod profile;
mod roofline;
mod scale;
mod side_by_side;
mod summary;
mod sweep;
mod system;
mod totals;
mod trace;
mod units;

pub use advice::{Advice, Language, Measure, Outcome, Remedy};
pub use answers::Answers;
pub use compare::{Comparison, OpChange};
pub use cost::{Cost, Limit, Resource};
pub use error::{Error, Result};
pub use file::{Format, VERSION};
pub use findings::{Finding, Topic};
pub use profile::{Activity, Buffer, Chip, HostWork, Live, Loop, Memory, Op, Profile, Run, Step, Tile};
pub use side_by_side::SideBySide;
pub use sweep::{Call, Cell, Gain, Point, Sweep, SweepFormat};
pub use system::{Stage, System};
pub use totals::Total;
