//! Where tile memory goes.

use serde::{Deserialize, Serialize};

use crate::place::{Allocation, Owner};
use crate::{OutOfMemory, Placed};

/// How many buffers a report lists for one step.
const LARGEST: usize = 5;

/// The bytes that a program needs on one tile.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TileMemory {
    /// Variables and buffers, up to the highest address in use.
    pub data: usize,
    /// The code of vertices.
    pub code: usize,
    /// The operand lists of vertices.
    pub state: usize,
    /// The tables of static exchanges.
    pub exchange: usize,
}

impl TileMemory {
    /// All four together.
    pub fn total(&self) -> usize {
        self.data + self.code + self.state + self.exchange
    }
}

/// The data that is live in one step.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LiveStep {
    /// The bytes on the fullest tile.
    pub tile_bytes: usize,
    /// The bytes on all tiles.
    pub chip_bytes: usize,
    /// The largest buffers on the fullest tile, with their bytes there.
    pub largest: Vec<(String, usize)>,
}

/// A program's memory, by tile and by step.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memory {
    /// Each tile of the target.
    pub tiles: Vec<TileMemory>,
    /// The tile that needs most.
    pub fullest_tile: usize,
    /// Each step of the program.
    pub steps: Vec<LiveStep>,
}

impl Placed {
    /// The bytes that the fullest tile needs.
    pub fn peak_tile_bytes(&self) -> usize {
        self.tiles.iter().map(TileMemory::total).max().unwrap_or(0)
    }

    /// How many tiles hold data or run a vertex.
    pub fn tiles_used(&self) -> usize {
        self.tiles.iter().filter(|tile| tile.total() > 0).count()
    }

    /// Where the memory goes.
    pub fn memory(&self) -> Memory {
        let peak = self.peak_tile_bytes();
        let fullest_tile = self.tiles.iter().position(|tile| tile.total() == peak).unwrap_or(0);
        let mut steps = vec![LiveStep::default(); self.program.sets.len().max(1)];
        let mut changes = vec![0isize; steps.len() + 1];
        for Allocation { request, .. } in self.allocations.iter().flatten() {
            changes[*request.live.start()] += request.bytes as isize;
            changes[request.live.end() + 1] -= request.bytes as isize;
        }
        let mut chip_bytes = 0;
        for (index, step) in steps.iter_mut().enumerate() {
            chip_bytes += changes[index];
            let on_tile = self.allocations.get(fullest_tile).into_iter().flatten();
            // A variable may have several shards on one tile.
            let mut live: Vec<(Owner, usize)> = Vec::new();
            for Allocation { owner, request, .. } in
                on_tile.filter(|allocation| allocation.request.live.contains(&index))
            {
                match (live.last_mut(), *owner) {
                    (Some((Owner::Shard { var: last, .. }, bytes)), Owner::Shard { var, .. }) if *last == var => {
                        *bytes += request.bytes
                    }
                    _ => live.push((*owner, request.bytes)),
                }
            }
            live.sort_by_key(|&(_, bytes)| std::cmp::Reverse(bytes));
            step.chip_bytes = chip_bytes as usize;
            step.tile_bytes = live.iter().map(|(_, bytes)| bytes).sum();
            step.largest = live
                .iter()
                .take(LARGEST)
                .map(|&(owner, bytes)| (self.name(owner), bytes))
                .collect();
        }
        let mut tiles = self.tiles.clone();
        tiles.resize(self.program.target.tiles, TileMemory::default());
        Memory {
            tiles,
            fullest_tile,
            steps,
        }
    }

    /// What overflows, if the program does not fit.
    pub fn overflow(&self) -> Option<OutOfMemory> {
        let (needed, capacity) = (self.peak_tile_bytes(), self.program.target.tile_bytes);
        if needed <= capacity {
            return None;
        }
        let memory = self.memory();
        let (step, live) = memory
            .steps
            .into_iter()
            .enumerate()
            .rev()
            .max_by_key(|(_, step)| step.tile_bytes)?;
        let (tile, op) = (memory.fullest_tile, self.program.site(step, 0).op);
        Some(OutOfMemory {
            tile,
            needed,
            capacity,
            step,
            op,
            largest: live.largest,
        })
    }

    pub(crate) fn name(&self, owner: Owner) -> String {
        match owner {
            Owner::Shard { var, .. } => self.program.variables[var].name.clone(),
            Owner::StepBuffer { step } => format!("buffers of {}", self.program.sets[step].name),
        }
    }
}
