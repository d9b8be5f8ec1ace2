//! The cost of a step's static exchanges, which is known at compile time.
//!
//! An exchange takes as long as its busiest tile, sending or receiving. Data that several tiles read is sent once.

use std::collections::HashSet;
use std::ops::Range;

use crate::bits::Bits;
use crate::place::Place;
use crate::route::Rows;
use crate::set::{Access, Routed, Set};
use crate::{Program, TileMemory};

#[derive(Clone, Debug, Default)]
pub struct Traffic {
    /// How many exchanges there are, over all of the step's supersteps.
    pub exchanges: u64,
    /// The cycles of their busiest tiles.
    pub cycles: u64,
    /// The bytes that vertices receive and send.
    pub bytes: u64,
    /// The bytes through each tile, at either end.
    pub tile_bytes: Vec<u64>,
}

/// One exchange's cycles on each tile, at the vertex's end and at the variable's.
struct Loads {
    near: Vec<f64>,
    far: Vec<f64>,
}

/// Also adds the tables that describe the exchanges to `tiles`.
pub fn traffic(program: &Program, set: &Set, places: &[Place], tiles: &mut [TileMemory]) -> Traffic {
    let mut traffic = Traffic::default();
    for wave in &set.waves {
        for idle in [Access::Write, Access::Read] {
            let mut loads = None;
            for (position, port) in set
                .routed()
                .filter(|(_, port)| port.access != idle && port.route.table().is_none())
            {
                let moves = |&vertex: &usize| {
                    places[vertex * set.ports.len() + position] != Place::Local && port.bytes(vertex) > 0
                };
                let movers: Vec<usize> = wave.clone().filter(moves).collect();
                if !movers.is_empty() {
                    let loads = loads.get_or_insert_with(|| Loads {
                        near: vec![0.0; tiles.len()],
                        far: vec![0.0; tiles.len()],
                    });
                    traffic.tile_bytes.resize(tiles.len(), 0);
                    add_port(program, set, port, &movers, loads, &mut traffic, tiles);
                }
            }
            if let Some(Loads { near, far }) = loads {
                traffic.exchanges += 1;
                traffic.cycles += near.into_iter().chain(far).fold(0.0, f64::max).ceil() as u64;
            }
        }
    }
    traffic
}

fn add_port(
    program: &Program,
    set: &Set,
    port: &Routed,
    movers: &[usize],
    loads: &mut Loads,
    traffic: &mut Traffic,
    tiles: &mut [TileMemory],
) {
    let (target, route) = (&program.target, &port.route);
    let (mapping, size) = (program.variables[route.var.id].mapping(), route.var.dtype().size());
    let row_table = if matches!(route.rows, Rows::Listed(_)) {
        target.overheads.listed_row
    } else {
        0
    };
    // The bytes and separate pieces that each shard sends or receives.
    let mut shards = vec![(0, 0); mapping.tiles().len()];
    let mut sent = Bits::new(route.var.elements());
    let mut seen = HashSet::new();
    for &vertex in movers {
        let (tile, block, bytes) = (set.tiles[vertex], &route.blocks[vertex], port.bytes(vertex));
        let neighbour = if tile % 2 == 0 {
            vertex + 1
        } else {
            vertex.wrapping_sub(1)
        };
        let shares_link = set.tiles.get(neighbour) == Some(&(tile ^ 1)) && route.blocks[neighbour] == *block;
        loads.near[tile] += target.transfer_cycles(if shares_link { bytes / 2 } else { bytes }, 0);
        traffic.bytes += bytes as u64;
        traffic.tile_bytes[tile] += bytes as u64;
        tiles[tile].exchange += target.overheads.message + row_table * block.rows.len();
        if !seen.insert(block) {
            continue;
        }
        let pieces = usize::from(route.span(vertex).is_none());
        route.for_each_span(vertex, &[], |_, span: Range<usize>| {
            for (shard, part) in mapping.split(span) {
                let new = sent.insert(part);
                shards[shard] = (
                    shards[shard].0 + new * size,
                    shards[shard].1 + if new > 0 { pieces } else { 0 },
                );
            }
        });
    }
    for (&tile, &(bytes, pieces)) in mapping.tiles().iter().zip(&shards).filter(|(_, shard)| shard.0 > 0) {
        loads.far[tile] += target.transfer_cycles(bytes, pieces);
        traffic.tile_bytes[tile] += bytes as u64;
        tiles[tile].exchange += target.overheads.message + row_table * pieces;
    }
}
