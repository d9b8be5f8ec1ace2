//! Decides where every shard and every operand lies in tile memory.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use crate::allocate::{Request, allocate};
use crate::program::Source;
use crate::set::{Access, Port, Routed, Set};
use crate::traffic::{Traffic, traffic};
use crate::{Program, Result, TileMemory, verify};

/// Vectors are 64 bits wide.
const ALIGNMENT: usize = 8;

/// Where a vertex finds one operand.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Place {
    /// In its variable, which is on the vertex's tile.
    Local,
    /// At this offset in the step's buffer on the tile, which exchanges fill and drain.
    Buffer(usize),
    /// In another operand.
    Through(usize),
}

/// What a piece of tile memory holds.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Owner {
    Shard { var: usize, shard: usize },
    StepBuffer { step: usize },
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Allocation {
    pub owner: Owner,
    pub request: Request,
    pub address: usize,
}

/// A program with an address for everything. It may not fit: [`Placed::memory`] says where the memory goes.
#[derive(Clone)]
pub struct Placed {
    pub(crate) program: Program,
    /// For each step, the places of the first vertex's operands, then those of the second, and so on.
    pub(crate) places: Vec<Vec<Place>>,
    pub(crate) traffic: Vec<Traffic>,
    /// For each variable that takes memory, the steps in which it does.
    pub(crate) live: Vec<Option<RangeInclusive<usize>>>,
    /// For each tile up to the last in use.
    pub(crate) allocations: Vec<Vec<Allocation>>,
    pub(crate) tiles: Vec<TileMemory>,
}

impl Program {
    /// Checks that the program is well formed, and allocates tile memory by liveness.
    pub fn place(self) -> Result<Placed> {
        verify::structure(&self)?;
        let places: Vec<Vec<Place>> = self.sets.iter().map(|set| self.places(set)).collect();
        let live = self.liveness();
        let mapped = self.variables.iter().zip(&live).filter(|(_, live)| live.is_some());
        let used = mapped
            .flat_map(|(variable, _)| variable.mapping().tiles())
            .chain(self.sets.iter().flat_map(|set| &set.tiles));
        let mut tiles = vec![TileMemory::default(); used.max().map_or(0, |last| last + 1)];

        let traffic = self
            .sets
            .iter()
            .zip(&places)
            .map(|(set, places)| traffic(&self, set, places, &mut tiles))
            .collect();
        self.count_code_and_state(&mut tiles);
        let mut allocations = self.requests(&places, &live, tiles.len());
        let mut previous = (Vec::new(), (Vec::new(), 0));
        for (allocations, tile) in allocations.iter_mut().zip(&mut tiles) {
            // Neighbouring tiles mostly hold the same sizes.
            let requests: Vec<Request> = allocations
                .iter()
                .map(|allocation| allocation.request.clone())
                .collect();
            if requests != previous.0 {
                previous = (requests.clone(), allocate(&requests, ALIGNMENT));
            }
            let (addresses, end) = &previous.1;
            allocations
                .iter_mut()
                .zip(addresses)
                .for_each(|(allocation, &address)| allocation.address = address);
            tile.data = *end;
        }
        Ok(Placed {
            program: self,
            places,
            traffic,
            live,
            allocations,
            tiles,
        })
    }

    fn places(&self, set: &Set) -> Vec<Place> {
        // A vertex must not see what its own superstep writes, so such a read is copied by the exchange.
        let needs_copy = |port: &Routed| port.access == Access::Read && set.writes(port.route.var);
        let copied: Vec<bool> = set
            .ports
            .iter()
            .map(|port| matches!(port, Port::Routed(port) if needs_copy(port)))
            .collect();
        let mut places = Vec::with_capacity(set.tiles.len() * set.ports.len());
        for (vertex, &tile) in set.tiles.iter().enumerate() {
            let mut end = 0;
            let mut buffer = |bytes: usize| {
                let offset = end;
                end += bytes.next_multiple_of(ALIGNMENT);
                Place::Buffer(offset)
            };
            places.extend(set.ports.iter().zip(&copied).map(|(port, &copied)| match port {
                &Port::Scratch(bytes) => buffer(bytes),
                &Port::Routed(Routed {
                    through: Some(local), ..
                }) => Place::Through(local),
                Port::Routed(port) if port.route.must_be_local || !copied && self.is_on_tile(port, vertex, tile) => {
                    Place::Local
                }
                Port::Routed(port) => buffer(port.bytes(vertex)),
            }));
        }
        places
    }

    fn is_on_tile(&self, port: &Routed, vertex: usize, tile: usize) -> bool {
        let mapping = self.variables[port.route.var.id].mapping();
        port.route.span(vertex).is_some_and(|span| {
            mapping
                .split(span.clone())
                .next()
                .is_none_or(|(shard, part)| part == span && mapping.tiles()[shard] == tile)
        })
    }

    fn liveness(&self) -> Vec<Option<RangeInclusive<usize>>> {
        let last_step = self.sets.len().saturating_sub(1);
        let mut live: Vec<Option<RangeInclusive<usize>>> = vec![None; self.variables.len()];
        let mut include = |var: usize, first: usize, last: usize| {
            let (start, end) = live[var].clone().map_or((first, last), RangeInclusive::into_inner);
            live[var] = Some(start.min(first)..=end.max(last));
        };
        for (step, set) in self.sets.iter().enumerate() {
            // The outermost loop comes last. What it touches must survive all its iterations.
            let around = self
                .loops
                .iter()
                .rfind(|sets| sets.contains(&step))
                .cloned()
                .unwrap_or(step..step + 1);
            set.routed()
                .for_each(|(_, port)| include(port.route.var.id, around.start, around.end - 1));
        }
        self.outputs
            .iter()
            .for_each(|var| include(var.id, last_step, last_step));
        self.residents.iter().for_each(|var| include(var.id, 0, last_step));
        let with_source =
            |(variable, live): (&crate::program::Variable, Option<RangeInclusive<usize>>)| match variable.source {
                Source::Vertices => live,
                Source::Input(_) => live.map(|live| 0..=*live.end()),
                Source::Resident(_) | Source::Constant(_) => live.map(|_| 0..=last_step),
            };
        self.variables.iter().zip(live).map(with_source).collect()
    }

    fn requests(
        &self,
        places: &[Vec<Place>],
        live: &[Option<RangeInclusive<usize>>],
        tiles: usize,
    ) -> Vec<Vec<Allocation>> {
        let mut allocations: Vec<Vec<Allocation>> = vec![Vec::new(); tiles];
        for (var, (variable, live)) in self.variables.iter().zip(live).enumerate() {
            let Some(live) = live else { continue };
            for (shard, (&tile, span)) in variable
                .mapping()
                .tiles()
                .iter()
                .zip(variable.mapping().shards())
                .enumerate()
            {
                let request = Request {
                    bytes: span.len() * variable.handle.dtype().size(),
                    live: live.clone(),
                };
                allocations[tile].push(Allocation {
                    owner: Owner::Shard { var, shard },
                    request,
                    address: 0,
                });
            }
        }
        for (step, (set, places)) in self.sets.iter().zip(places).enumerate() {
            let owner = Owner::StepBuffer { step };
            for (vertex, &tile) in set.tiles.iter().enumerate() {
                let ends = set
                    .ports
                    .iter()
                    .zip(&places[vertex * set.ports.len()..])
                    .map(|(port, place)| match place {
                        Place::Buffer(offset) => offset + port.bytes(vertex),
                        _ => 0,
                    });
                let bytes = ends.max().unwrap_or(0);
                match allocations[tile].last_mut() {
                    Some(shared) if shared.owner == owner => shared.request.bytes = shared.request.bytes.max(bytes),
                    _ if bytes == 0 => {}
                    _ => allocations[tile].push(Allocation {
                        owner,
                        request: Request {
                            bytes,
                            live: step..=step,
                        },
                        address: 0,
                    }),
                }
            }
        }
        allocations
    }

    fn count_code_and_state(&self, tiles: &mut [TileMemory]) {
        let overheads = &self.target.overheads;
        let mut loaded: HashMap<&str, Vec<bool>> = HashMap::new();
        for set in self.sets.iter().filter(|set| set.vertex.is_some()) {
            let loaded = loaded.entry(&set.name).or_insert_with(|| vec![false; tiles.len()]);
            for &tile in &set.tiles {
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

    /// The places of one vertex's operands.
    pub(crate) fn places(&self, step: usize, vertex: usize) -> &[Place] {
        let ports = self.program.sets[step].ports.len();
        &self.places[step][vertex * ports..][..ports]
    }
}
