//! Decides where every shard and every operand lies in tile memory.

use std::collections::HashMap;
use std::sync::Arc;

use crate::allocate::{Life, Request, allocate};
use crate::grid::Cell;
use crate::liveness::{Liveness, could_arrive_in_result};
use crate::route::Part;
use crate::set::{Access, Port, Routed, Set};
use crate::shortcut::Effect;
use crate::traffic::{PerTile, Surveyor};
use crate::{Program, Result, StepCost, TileMemory, verify};

/// Vectors are 64 bits wide.
pub(crate) const ALIGNMENT: usize = 8;

/// Where a vertex finds one operand.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Place {
    /// In its variable, which is on the vertex's tile.
    Local,
    /// In the step's buffer on the tile, which exchanges fill and drain.
    Buffer,
    /// In another operand.
    Through(usize),
}

/// What a piece of tile memory holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Owner {
    /// The shards of a variable that are on the tile, one after another.
    Variable(u32),
    StepBuffer(u32),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Allocation {
    pub owner: Owner,
    pub bytes: usize,
    pub address: usize,
}

/// A program with an address for everything. It may not fit: [`Placed::memory`] says where the memory goes.
#[derive(Clone)]
pub struct Placed {
    pub(crate) program: Program,
    pub(crate) liveness: Liveness,
    /// For each step, all of its cost that does not depend on run-time values.
    pub(crate) fixed_costs: Vec<StepCost>,
    /// For each tile up to the last in use, in order of birth.
    pub(crate) allocations: Vec<Arc<[Allocation]>>,
    pub(crate) tiles: Vec<TileMemory>,
}

impl Program {
    /// Checks that the program is well formed, and allocates tile memory by liveness.
    pub fn place(mut self) -> Result<Placed> {
        verify::structure(&self)?;
        let liveness = Liveness::of(&self);
        for shortcut in &self.shortcuts {
            if let Effect::Assign { resident, value } = shortcut.effect
                && liveness.home[value.id] == resident.id
            {
                self.sets[shortcut.steps.start].waves.clear();
            }
        }
        for step in (0..self.sets.len()).filter(|&step| liveness.overwritten[step].is_none()) {
            self.sets[step].arrives_in_result = could_arrive_in_result(&self, &self.sets[step]);
        }
        let mut tiles = vec![TileMemory::default(); self.tiles_reached(&liveness)];
        self.count_code_and_state(&mut tiles);
        let mut lists = vec![Vec::new(); tiles.len()];
        let mut fixed_costs = Vec::with_capacity(self.sets.len());
        let mut surveyor = Surveyor::new(&self, tiles.len());
        let mut shard_bytes = PerTile::new(tiles.len());

        let mut births: Vec<(Life, usize)> = liveness
            .of_memory
            .iter()
            .enumerate()
            .filter_map(|(var, life)| Some(((*life)?, var)))
            .collect();
        births.sort_by_key(|(life, _)| life.order());
        let mut births = births.into_iter().peekable();
        for step in 0..self.sets.len().max(1) {
            while let Some((_, var)) = births.next_if(|(life, _)| life.first == step) {
                let variable = &self.variables[var];
                let size = variable.handle.dtype().size();
                for (&tile, shard) in variable.mapping().tiles().iter().zip(variable.mapping().shards()) {
                    shard_bytes.add(tile, (shard.len() * size).next_multiple_of(ALIGNMENT));
                }
                let owner = Owner::Variable(var as u32);
                shard_bytes.drain(|tile, bytes| {
                    lists[tile].push(Allocation {
                        owner,
                        bytes,
                        address: 0,
                    })
                });
            }
            let Some(set) = self.sets.get(step) else { break };
            fixed_costs.push(surveyor.survey(set));
            let owner = Owner::StepBuffer(step as u32);
            surveyor.buffers.drain(|tile, bytes| {
                lists[tile].push(Allocation {
                    owner,
                    bytes,
                    address: 0,
                })
            });
        }
        tiles
            .iter_mut()
            .zip(&surveyor.table_bytes)
            .for_each(|(tile, &bytes)| tile.exchange = bytes);

        let mut placed = Placed {
            program: self,
            liveness,
            fixed_costs,
            allocations: Vec::new(),
            tiles,
        };
        placed.give_addresses(lists);
        Ok(placed)
    }

    /// One more than the last tile that holds data or runs a vertex.
    fn tiles_reached(&self, liveness: &Liveness) -> usize {
        let used = self
            .variables
            .iter()
            .zip(&liveness.of_value)
            .filter(|(_, life)| life.is_some());
        let holding = used.flat_map(|(variable, _)| variable.mapping().tiles());
        holding
            .chain(self.sets.iter().flat_map(|set| &set.tiles[..]))
            .max()
            .map_or(0, |last| last + 1)
    }

    /// Whether the exchange must copy an operand even on its own tile, since a vertex must not see what its own
    /// superstep writes, and the parts of a fold are not its result.
    pub(crate) fn is_copied(set: &Set, position: usize, port: &Routed) -> bool {
        port.access == Access::Read && set.writes(port.route.var) || set.is_folded(position) && set.folded_lanes() > 1
    }

    #[inline]
    pub(crate) fn place_of(&self, port: &Routed, is_copied: bool, part: &Part, tile: usize, arrival: Place) -> Place {
        let mapping = self.variables[port.route.var.id].mapping();
        match port.through {
            Some(local) => Place::Through(local),
            None if port.route.must_be_local => Place::Local,
            None if !is_copied && port.route.span(part).is_some_and(|span| mapping.holds(tile, span)) => Place::Local,
            None => arrival,
        }
    }

    /// The place of each of a vertex's operands.
    pub(crate) fn places(&self, set: &Set, cell: Cell) -> Vec<Place> {
        let place = |(position, port): (usize, &Port)| match port {
            Port::Scratch(_) => Place::Buffer,
            Port::Routed(port) => self.place_of(
                port,
                Self::is_copied(set, position, port),
                &set.part(port, cell),
                set.tile(cell),
                set.arrival(position),
            ),
        };
        set.ports.iter().enumerate().map(place).collect()
    }

    fn count_code_and_state(&self, tiles: &mut [TileMemory]) {
        let overheads = &self.target.overheads;
        let mut loaded: HashMap<&str, Vec<bool>> = HashMap::new();
        for set in self.sets.iter().filter(|set| set.vertex.is_some()) {
            let loaded = loaded.entry(&set.name).or_insert_with(|| vec![false; tiles.len()]);
            for &tile in set.tiles.iter() {
                tiles[tile].state += set.ports.len() * overheads.operand_state;
                if !std::mem::replace(&mut loaded[tile], true) {
                    tiles[tile].code += overheads.vertex_code;
                }
            }
        }
    }
}

impl Placed {
    /// The program that was placed.
    pub fn program(&self) -> &Program {
        &self.program
    }

    /// The cycles that one run of each step takes whatever its inputs hold. Vertices that meter or count their own
    /// work, and indexed exchanges, add to them.
    pub fn fixed_costs(&self) -> &[StepCost] {
        &self.fixed_costs
    }

    pub(crate) fn life(&self, owner: Owner) -> Life {
        match owner {
            Owner::Variable(var) => self.liveness.of_memory[var as usize].expect("only what is used is allocated"),
            Owner::StepBuffer(step) => Life::at(step as usize),
        }
    }

    fn give_addresses(&mut self, lists: Vec<Vec<Allocation>>) {
        let mut requests = Vec::new();
        for (tile, mut list) in lists.into_iter().enumerate() {
            // Neighbouring tiles mostly hold the same sizes.
            let is_like = |other: &&Arc<[Allocation]>| {
                other.len() == list.len()
                    && other
                        .iter()
                        .zip(&list)
                        .all(|(a, b)| (a.owner, a.bytes) == (b.owner, b.bytes))
            };
            if let Some(before) = self.allocations.last().filter(is_like).cloned() {
                self.tiles[tile].data = self.tiles[tile - 1].data;
                self.allocations.push(before);
                continue;
            }
            requests.clear();
            requests.extend(list.iter().map(|own| Request {
                bytes: own.bytes,
                life: self.life(own.owner),
            }));
            let room = self.program.target.tile_bytes.saturating_sub(self.tiles[tile].total());
            let addresses = allocate(&requests, |_| room);
            list.iter_mut()
                .zip(addresses.starts)
                .for_each(|(allocation, start)| allocation.address = start);
            self.tiles[tile].data = addresses.end;
            self.allocations.push(list.into());
        }
    }
}
