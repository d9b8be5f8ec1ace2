//! Several chips: which tile is on which, and what their links and a pipeline's bubbles cost.

use serde::{Deserialize, Serialize};

use crate::file::first_broken;
use crate::units::{count, counted, percent};
use crate::{Error, Profile, Result, Tile};

/// The chips that a program runs on. The default is one chip.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct System {
    /// The chips of one replica, which share the profile's tiles equally and in order.
    pub chips: usize,
    /// How many copies of those chips run the program. The profile shows one.
    pub replicas: usize,
    /// The part of the steps' sync and exchange cycles that is spent on links between chips.
    pub link_cycles: u64,
    /// The cycles on links that combine the replicas' results outside any step. They add to the run.
    pub replica_cycles: u64,
    /// The stages of a pipeline, if there is one. They overlap, so the run lasts as long as the longest.
    pub stages: Vec<Stage>,
}

impl Default for System {
    fn default() -> Self {
        Self {
            chips: 1,
            replicas: 1,
            link_cycles: 0,
            replica_cycles: 0,
            stages: Vec::new(),
        }
    }
}

/// One stage of a pipeline, over the whole run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stage {
    /// The user's name for it.
    pub name: String,
    /// The chip that it runs on.
    pub chip: usize,
    /// The cycles in which it works.
    pub busy: u64,
    /// The cycles in which it waits for other stages: its bubbles.
    pub idle: u64,
}

impl Stage {
    /// Busy and idle cycles together.
    pub fn cycles(&self) -> u64 {
        self.busy.saturating_add(self.idle)
    }

    pub(crate) fn figures(&self) -> String {
        let busy = counted(self.busy, "cycle");
        format!(
            "busy for {busy}, idle for {} ({})",
            count(self.idle),
            percent(self.idle, self.cycles())
        )
    }
}

impl System {
    /// The length of a run whose steps add up to these cycles.
    pub(crate) fn elapsed(&self, step_cycles: u64) -> u64 {
        let longest_stage = self.stages.iter().map(Stage::cycles).max();
        longest_stage.unwrap_or(step_cycles).saturating_add(self.replica_cycles)
    }

    pub(crate) fn is_one_chip(&self) -> bool {
        *self == Self::default()
    }

    pub(crate) fn contradiction(&self, profile: &Profile) -> Option<&'static str> {
        let cost = profile.run.map(|run| run.cost).unwrap_or_default();
        first_broken([
            (self.chips > 0 && self.replicas > 0, "there are no chips"),
            (
                profile.tiles.len().is_multiple_of(self.chips),
                "the chips cannot share the tiles equally",
            ),
            (
                self.stages.iter().all(|stage| stage.chip < self.chips),
                "a stage is on no chip",
            ),
            (
                self.link_cycles <= cost.sync.saturating_add(cost.exchange),
                "links take more cycles than sync and exchange do",
            ),
        ])
    }
}

impl Profile {
    /// The same profile on several chips.
    pub fn with_system(self, system: System) -> Result<Self> {
        match system.contradiction(&self) {
            Some(reason) => Err(Error::ForeignSystem(reason)),
            None => Ok(Self { system, ..self }),
        }
    }

    /// Tile `t` is on chip `t / tiles_per_chip()`.
    pub fn tiles_per_chip(&self) -> usize {
        (self.target.tiles / self.system.chips.max(1)).max(1)
    }

    /// For each chip, the bytes that its fullest tile needs.
    pub fn peak_tile_bytes_by_chip(&self) -> Vec<usize> {
        let peak = |tiles: &[Tile]| tiles.iter().map(Tile::bytes).max().unwrap_or(0);
        self.tiles.chunks(self.tiles_per_chip()).map(peak).collect()
    }

    /// A tile's name within a sentence.
    pub(crate) fn tile_name(&self, tile: usize) -> String {
        match self.system.chips {
            1 => format!("tile {tile}"),
            _ => format!(
                "tile {} of chip {}",
                tile % self.tiles_per_chip(),
                tile / self.tiles_per_chip()
            ),
        }
    }
}
