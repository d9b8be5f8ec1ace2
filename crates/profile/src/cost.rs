//! What some supersteps cost, and how far that is from the best that the chip could do.

use std::fmt;

use serde::{Deserialize, Serialize};

/// Cycles and traffic, summed over some supersteps.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Cost {
    /// The number of supersteps.
    pub supersteps: u64,
    /// The cycles of launching, and of the slowest vertex of each superstep.
    pub compute: u64,
    /// The cycles of synchronising.
    pub sync: u64,
    /// The cycles of exchanges.
    pub exchange: u64,
    /// The part of `compute` in which vertices ran.
    pub slowest_vertex: u64,
    /// What that would be, were each step's work spread evenly over its vertices.
    pub mean_vertex: u64,
    /// The bytes that vertices received and sent.
    pub bytes: u64,
    /// The cycles that the work of the vertices would take, spread evenly over every tile.
    #[serde(default)]
    pub least_compute: u64,
    /// The cycles that the bytes would take, were every tile to move them at its full rate.
    #[serde(default)]
    pub least_exchange: u64,
}

impl Cost {
    /// Compute, sync and exchange together.
    pub fn cycles(&self) -> u64 {
        self.compute.saturating_add(self.sync).saturating_add(self.exchange)
    }

    /// The cycles that even work would save.
    pub fn waiting(&self) -> u64 {
        self.slowest_vertex.saturating_sub(self.mean_vertex)
    }

    /// The slowest vertex against the mean one, which is 1 for even work.
    pub fn imbalance(&self) -> f64 {
        self.slowest_vertex.max(1) as f64 / self.mean_vertex.max(1) as f64
    }

    /// The chip's limit for this work. There is none without work, or in a profile from zellige 0.1.
    pub fn limit(&self) -> Option<Limit> {
        let cycles = self.least_compute.max(self.least_exchange);
        let resource = if cycles == self.least_compute {
            Resource::Arithmetic
        } else {
            Resource::Exchange
        };
        (cycles > 0).then_some(Limit { resource, cycles })
    }
}

impl std::iter::Sum for Cost {
    /// Saturates, since the figures may come from a damaged file.
    fn sum<I: Iterator<Item = Self>>(costs: I) -> Self {
        costs.fold(Self::default(), |total, cost| Self {
            supersteps: total.supersteps.saturating_add(cost.supersteps),
            compute: total.compute.saturating_add(cost.compute),
            sync: total.sync.saturating_add(cost.sync),
            exchange: total.exchange.saturating_add(cost.exchange),
            slowest_vertex: total.slowest_vertex.saturating_add(cost.slowest_vertex),
            mean_vertex: total.mean_vertex.saturating_add(cost.mean_vertex),
            bytes: total.bytes.saturating_add(cost.bytes),
            least_compute: total.least_compute.saturating_add(cost.least_compute),
            least_exchange: total.least_exchange.saturating_add(cost.least_exchange),
        })
    }
}

/// What bounds the speed of some work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resource {
    /// The work of vertices.
    Arithmetic,
    /// Moving bytes between tiles.
    Exchange,
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Arithmetic => "arithmetic",
            Self::Exchange => "exchange",
        })
    }
}

/// The fewest cycles in which the whole chip could do the same work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limit {
    /// The resource that needs longer.
    pub resource: Resource,
    /// The cycles that it needs.
    pub cycles: u64,
}
