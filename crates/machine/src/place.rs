//! Decides where every shard and every operand lies in tile memory.

use std::collections::HashMap;
use std::sync::Arc;

use crate::allocate::{Life, Request, allocate};
use crate::grid::Cell;
use crate::liveness::Liveness;
use crate::route::Part;
use crate::set::{Access, Port, Routed, Set};
use crate::shortcut::Effect;
use crate::survey::{CountedRound, PerTile, Survey};
use crate::timetable::Timetable;
use crate::{Error, Program, Result, StepCost, TileMemory, verify};

const BYTES_IN_A_GIB: f64 = (1u64 << 30) as f64;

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
    pub(crate) timetable: Timetable,
    pub(crate) liveness: Liveness,
    /// For each step, when it needs its buffers.
    buffer_lives: Vec<Life>,
    pub(crate) counted_rounds: HashMap<usize, CountedRound>,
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
        self.reserve_stashes();
        self.find_what_moves();
        let timetable = Timetable::of(&self);
        let mut liveness = Liveness::of(&self, &timetable);
        self.drop_copies_in_place(&liveness);
        for step in 0..self.sets.len() {
            self.sets[step].arrives_in_result = liveness.let_arrive_in_result(&self, &timetable, step);
        }
        let mut tiles = vec![TileMemory::default(); self.tiles_reached(&liveness)];
        self.count_code_and_state(&mut tiles);
        let survey = Survey::of(&self, &timetable, tiles.len());
        for (tile, &bytes) in tiles.iter_mut().zip(&survey.table_bytes) {
            tile.exchange = bytes;
        }
        let buffering = self
            .sets
            .iter()
            .zip(&timetable.steps)
            .map(|(set, timing)| timing.buffering(set));
        let mut placed = Placed {
            buffer_lives: buffering.collect(),
            program: self,
            timetable,
            liveness,
            counted_rounds: survey.counted_rounds,
            fixed_costs: survey.costs,
            allocations: Vec::new(),
            tiles,
        };
        placed.check_streaming_memory()?;
        placed.give_addresses(placed.allocations_by_birth(&survey.buffers));
        Ok(placed)
    }

    fn find_what_moves(&mut self) {
        for step in 0..self.sets.len() {
            for position in 0..self.sets[step].ports.len() {
                let set = &self.sets[step];
                let Port::Routed(port) = &set.ports[position] else {
                    continue;
                };
                let is_copied = Self::is_copied(set, position, port);
                let is_brought = |cell| {
                    self.place_of(port, is_copied, &set.part(port, cell), set.tile(cell), Place::Buffer) != Place::Local
                };
                let stays = port.through.is_none()
                    && (port.route.must_be_local || !is_copied && self.takes_own_shards(set, port));
                let moves = !stays && set.vertices().any(is_brought);
                if let Port::Routed(port) = &mut self.sets[step].ports[position] {
                    port.moves = moves;
                }
            }
        }
    }

    /// Whether a port is seen at a glance to give each vertex the shard on its tile.
    pub(crate) fn takes_own_shards(&self, set: &Set, port: &Routed) -> bool {
        let (route, grid) = (&port.route, &set.cells.grid);
        let mapping = self.variables[route.var.id].mapping();
        let is_regular = route.is_plain() && set.cells.is_even() && route.band.is_none() && grid.supersteps() == 1;
        let cut = route
            .as_pattern()
            .and_then(|pattern| pattern.cut(grid, route.var.elements()));
        is_regular && cut.is_some() && cut == mapping.cut() && mapping.tiles() == &set.tiles[..]
    }

    /// A copy is no work if its result has the memory of its source.
    fn drop_copies_in_place(&mut self, liveness: &Liveness) {
        for shortcut in &self.shortcuts {
            let is_streamed = |var: crate::Var| self.variables[var.id].mapping().is_streamed();
            let is_free = match shortcut.effect {
                Effect::Assign { resident, value } => {
                    liveness.home[value.id] == resident.id || is_streamed(resident) && is_streamed(value)
                }
                Effect::Copy { from, to } => liveness.home[from.id] == liveness.home[to.id],
                Effect::Order(_) | Effect::Restore(_) | Effect::Computed { .. } => false,
            };
            if is_free {
                self.sets[shortcut.steps.start].waves.clear();
            }
        }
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
            None if !is_copied && port.route.region(part).is_some_and(|own| mapping.holds(tile, &own)) => Place::Local,
            None => arrival,
        }
    }

    /// The place of each of a vertex's operands.
    pub(crate) fn places(&self, set: &Set, cell: Cell) -> Vec<Place> {
        let place = |(position, port): (usize, &Port)| match port {
            Port::Scratch(_) => Place::Buffer,
            Port::Routed(port) if !port.moves => Place::Local,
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
            Owner::StepBuffer(step) => self.buffer_lives[step as usize],
        }
    }

    /// The bytes of the variables in streaming memory.
    pub fn streamed_bytes(&self) -> usize {
        let variables = self.program.variables.iter().zip(&self.liveness.of_memory);
        let streamed = variables.filter(|(variable, life)| life.is_some() && variable.mapping().is_streamed());
        streamed.map(|(variable, _)| variable.handle.bytes()).sum()
    }

    fn check_streaming_memory(&self) -> Result<()> {
        let target = &self.program.target;
        let (needed, capacity) = (
            self.streamed_bytes(),
            (target.streaming.gib * BYTES_IN_A_GIB) as usize * target.chips,
        );
        if needed > capacity {
            Err(Error::OutOfStreamingMemory { needed, capacity })
        } else {
            Ok(())
        }
    }

    /// What each tile holds, with no addresses yet.
    fn allocations_by_birth(&self, buffers: &[Vec<(u32, usize)>]) -> Vec<Vec<Allocation>> {
        let variables = (0..self.program.variables.len()).filter(|&var| self.liveness.of_memory[var].is_some());
        let mut owners: Vec<Owner> = variables.map(|var| Owner::Variable(var as u32)).collect();
        owners.extend((0..buffers.len() as u32).map(Owner::StepBuffer));
        owners.sort_by_key(|&owner| self.life(owner).order());
        let alignment = self.program.target.alignment();
        let mut lists = vec![Vec::new(); self.tiles.len()];
        let mut shard_bytes = PerTile::new(self.tiles.len());
        for owner in owners {
            let mut add = |tile: usize, bytes| {
                lists[tile].push(Allocation {
                    owner,
                    bytes,
                    address: 0,
                })
            };
            match owner {
                Owner::StepBuffer(step) => buffers[step as usize]
                    .iter()
                    .for_each(|&(tile, bytes)| add(tile as usize, bytes)),
                Owner::Variable(var) => {
                    let variable = &self.program.variables[var as usize];
                    let size = variable.handle.dtype().size();
                    for (&tile, shard) in variable.mapping().tiles().iter().zip(variable.mapping().shards()) {
                        shard_bytes.add(tile, (shard.len() * size).next_multiple_of(alignment));
                    }
                    shard_bytes.drain(add);
                }
            }
        }
        lists
    }

    fn give_addresses(&mut self, lists: Vec<Vec<Allocation>>) {
        // More than this between the buffers would mislead whoever reads the tile's figure, even if the program fits.
        let most_gaps = self.program.target.tile_bytes / 16;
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
            let addresses = allocate(&requests, |most_live| room.min(most_live + most_gaps));
            list.iter_mut()
                .zip(addresses.starts)
                .for_each(|(allocation, start)| allocation.address = start);
            self.tiles[tile].data = addresses.end;
            self.allocations.push(list.into());
        }
    }
}
