//! The data of a profile. These types are the JSON format, so they share none with the machine.

use std::fmt;
use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};

use crate::{Advice, Answers, Cost, Measure, System};

/// Where a program's memory goes and, if it ran, its cycles.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Profile {
    /// The heading of the page.
    pub title: String,
    /// Fit and time under both plans, if both were made.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub answers: Option<Answers>,
    /// The machine.
    pub target: Chip,
    /// The memory of the fullest tile.
    pub memory: Memory,
    /// The totals of the run, or nothing in a profile of memory alone.
    pub run: Option<Run>,
    /// The ops that have steps, in the order of their first.
    pub ops: Vec<Op>,
    /// The steps in program order. One within a loop is listed once.
    pub steps: Vec<Step>,
    /// The loops, each before those within it.
    pub loops: Vec<Loop>,
    /// Every tile of the target.
    pub tiles: Vec<Tile>,
    /// The chips that the tiles are on.
    #[serde(default)]
    pub system: System,
    /// What the compiler did to make the model fit, in the order that it did so.
    #[serde(default)]
    pub fitting: Vec<Measure>,
    /// The remedies that were tried, if any were.
    #[serde(default)]
    pub advice: Option<Advice>,
    /// The places where the model's own code took values to the host and worked on them there.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub host_work: Vec<HostWork>,
    /// The energy of the run on all chips, if the target prices it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub joules: Option<f64>,
    /// The area of all chips, if the target prices it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub square_millimetres: Option<f64>,
}

impl Profile {
    /// The same profile under another heading.
    pub fn titled(self, title: impl Into<String>) -> Self {
        Self {
            title: title.into(),
            ..self
        }
    }

    /// The same profile, of a report that adds up this many runs of the program, such as device iterations.
    pub fn with_iterations(mut self, iterations: usize) -> Self {
        if let Some(run) = &mut self.run {
            run.iterations = NonZeroU64::new(iterations as u64);
        }
        self
    }

    /// The same profile, with the energy of the run and the area of the chips.
    pub fn with_physical(self, joules: Option<f64>, square_millimetres: Option<f64>) -> Self {
        Self {
            joules,
            square_millimetres,
            ..self
        }
    }

    /// Whether every tile has the memory that it needs.
    pub fn fits(&self) -> bool {
        self.memory.peak_tile_bytes <= self.target.tile_bytes
    }

    /// The bytes that the fullest tile lacks, which are 0 if the program fits.
    pub fn missing_bytes(&self) -> usize {
        self.memory.peak_tile_bytes.saturating_sub(self.target.tile_bytes)
    }

    /// The modelled cycles from the start of the run to its end, if the program ran.
    pub fn cycles(&self) -> Option<u64> {
        self.run.map(|run| self.system.elapsed(run.cost.cycles()))
    }

    /// The cycles of all steps together, which shares are taken of. On one chip they are [`Self::cycles`].
    pub(crate) fn step_cycles(&self) -> u64 {
        self.run.map_or(0, |run| run.cost.cycles())
    }

    /// Whether a run passed over the step or op with this cost, so that reports leave it out.
    pub(crate) fn skips(&self, cost: &Cost) -> bool {
        // A step that shares another's superstep has none of its own.
        self.run.is_some() && *cost == Cost::default()
    }
}

/// What a profile keeps of its target.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Chip {
    /// The target's name.
    pub name: String,
    /// Whether it has indexed exchanges, which no real chip has.
    pub what_if: bool,
    /// The number of tiles, on all the chips of one replica.
    pub tiles: usize,
    /// The memory of each.
    pub tile_bytes: usize,
    /// The clock, in GHz.
    pub clock_ghz: f64,
    /// The link to the host, in GB/s.
    pub host_gb_per_second: f64,
}

impl Chip {
    /// The time that some cycles take.
    pub fn seconds(&self, cycles: u64) -> f64 {
        cycles as f64 / (self.clock_ghz * 1e9)
    }

    /// The time that some bytes take on the host link.
    pub fn transfer_seconds(&self, bytes: u64) -> f64 {
        bytes as f64 / (self.host_gb_per_second * 1e9)
    }

    /// What every report must say about its figures.
    pub fn caveat(&self) -> String {
        let modelled = "Cycles are modelled, not measured on hardware.";
        match self.what_if {
            true => format!(
                "{} is a what-if machine, whose exchange can follow an index. {modelled}",
                self.name
            ),
            false => modelled.into(),
        }
    }
}

/// A place where a model reads the values of tensors on the host. No cycles count what it does with them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostWork {
    /// The module's path, which may be empty.
    pub label: String,
    /// The `file:line` that led to the reads.
    pub source: String,
    /// How many values were read.
    pub values: u64,
}

/// The tile that needs most memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    /// The bytes that it needs.
    pub peak_tile_bytes: usize,
    /// Its index.
    pub fullest_tile: usize,
    /// The step in which most is live on it, unless the program has no steps.
    pub peak_step: Option<usize>,
    /// The largest buffers on it then.
    pub largest: Vec<Buffer>,
    /// How many tiles hold data or run a vertex.
    pub tiles_used: usize,
}

/// The totals of a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Run {
    /// All steps together.
    pub cost: Cost,
    /// The bytes of inputs and outputs over the host link, which the cycles leave out.
    pub host_bytes: u64,
    /// How many runs of the program are added up here, if that is known.
    #[serde(default)]
    pub iterations: Option<NonZeroU64>,
}

/// One use of an op, with the ops that were fused into it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Op {
    /// The op's name.
    pub name: String,
    /// The user's name for this use of it, which may be empty.
    pub label: String,
    /// The `file:line` that called it.
    pub source: Option<String>,
    /// Its stage and chip in words, if the model has blocks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stage: Option<String>,
    /// What the planner chose for it.
    pub plan: Vec<String>,
    /// The most tiles that one of its steps runs on.
    pub tiles: usize,
    /// The most bytes that are live on the fullest tile in one of its steps.
    pub live_bytes: usize,
    /// Its steps together, or zeros if the program did not run.
    pub cost: Cost,
}

impl fmt::Display for Op {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.label.is_empty() {
            f.write_str(&self.name)
        } else {
            write!(f, "{} in {}", self.name, self.label)
        }
    }
}

/// A compute set or an exchange.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    /// Its name.
    pub name: String,
    /// An index into [`Profile::ops`].
    pub op: usize,
    /// How many tiles it runs on.
    pub tiles: usize,
    /// All the times that it ran, or zeros if the program did not run.
    pub cost: Cost,
    /// The data that is live in it.
    pub live: Live,
}

/// The data that is live in one step.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Live {
    /// The bytes on the fullest tile.
    pub tile_bytes: usize,
    /// The bytes on all tiles.
    pub chip_bytes: usize,
    /// The largest buffers on the fullest tile.
    pub largest: Vec<Buffer>,
}

/// One tile's part of a tensor, or the working memory of a step.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Buffer {
    /// What it holds.
    pub name: String,
    /// Its size on the tile.
    pub bytes: usize,
}

/// Steps that repeat.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Loop {
    /// A range of [`Profile::steps`].
    pub steps: std::ops::Range<usize>,
    /// The trip count.
    pub times: usize,
    /// How many loops it lies within.
    pub depth: usize,
}

/// The bytes that one tile needs, and what it did.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tile {
    /// Tensors and buffers, up to the highest address in use.
    pub data: usize,
    /// The code of vertices.
    pub code: usize,
    /// The operand lists of vertices.
    pub state: usize,
    /// The tables of static exchanges.
    pub exchange: usize,
    /// What it did, if the run recorded that.
    pub activity: Option<Activity>,
}

impl Tile {
    /// All the bytes that it needs.
    pub fn bytes(&self) -> usize {
        [self.code, self.state, self.exchange]
            .into_iter()
            .fold(self.data, usize::saturating_add)
    }
}

/// What one tile did in a run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Activity {
    /// The cycles of its vertices.
    pub busy: u64,
    /// The bytes that it sent and received.
    pub traffic: u64,
}
