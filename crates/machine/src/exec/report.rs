//! What a run cost.

use serde::{Deserialize, Serialize};

/// The cycles of one step, over all the times that it ran.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepCost {
    /// The supersteps that it took.
    pub supersteps: u64,
    /// Launching, and the slowest vertex of each superstep.
    pub compute: u64,
    /// Synchronising before each exchange.
    pub sync: u64,
    /// Starting each exchange, and its busiest tile.
    pub exchange: u64,
    /// The part of those two that links between chips add.
    pub links: u64,
    /// The cycles of the slowest vertex of each superstep.
    pub slowest_vertex: u64,
    /// The cycles of all vertices.
    pub all_vertices: u64,
    /// The number of vertices that ran.
    pub vertices: u64,
    /// The bytes that vertices received and sent.
    pub bytes: u64,
}

impl StepCost {
    /// Compute, sync and exchange together.
    pub fn cycles(&self) -> u64 {
        self.compute + self.sync + self.exchange
    }

    pub(crate) fn times(self, times: u64) -> Self {
        Self {
            supersteps: self.supersteps * times,
            compute: self.compute * times,
            sync: self.sync * times,
            exchange: self.exchange * times,
            links: self.links * times,
            slowest_vertex: self.slowest_vertex * times,
            all_vertices: self.all_vertices * times,
            vertices: self.vertices * times,
            bytes: self.bytes * times,
        }
    }

    /// The slowest vertex against the mean one, which is 1 for even work.
    pub fn imbalance(&self) -> f64 {
        let slowest = self.slowest_vertex as f64 / self.supersteps as f64;
        if self.all_vertices == 0 {
            1.0
        } else {
            slowest / (self.all_vertices as f64 / self.vertices as f64)
        }
    }
}

impl std::ops::AddAssign for StepCost {
    fn add_assign(&mut self, other: Self) {
        self.supersteps += other.supersteps;
        self.compute += other.compute;
        self.sync += other.sync;
        self.exchange += other.exchange;
        self.links += other.links;
        self.slowest_vertex += other.slowest_vertex;
        self.all_vertices += other.all_vertices;
        self.vertices += other.vertices;
        self.bytes += other.bytes;
    }
}

/// What one tile did in a run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TileActivity {
    /// The cycles of its vertices.
    pub busy: u64,
    /// The bytes that it sent and received.
    pub bytes: u64,
}

/// What a run cost on the target.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// The cycles on the chip, without host transfer.
    pub cycles: u64,
    /// The supersteps that ran.
    pub supersteps: u64,
    /// The bytes of inputs and outputs over the host link.
    pub host_bytes: u64,
    /// Each step of the program.
    pub steps: Vec<StepCost>,
    /// Each tile of the target, if the run was profiled.
    pub tiles: Vec<TileActivity>,
}

impl Report {
    /// Adds another run of the same program.
    pub fn add(&mut self, other: &Self) {
        self.cycles += other.cycles;
        self.supersteps += other.supersteps;
        self.host_bytes += other.host_bytes;
        self.steps.resize(other.steps.len(), StepCost::default());
        self.steps
            .iter_mut()
            .zip(&other.steps)
            .for_each(|(total, &step)| *total += step);
        add_activity(&mut self.tiles, &other.tiles);
    }
}

pub fn add_activity(totals: &mut Vec<TileActivity>, more: &[TileActivity]) {
    totals.resize(more.len(), TileActivity::default());
    for (total, more) in totals.iter_mut().zip(more) {
        *total = TileActivity {
            busy: total.busy + more.busy,
            bytes: total.bytes + more.bytes,
        };
    }
}
