//! The tables of indexed exchanges: checks their entries, and finds which tiles they keep busy.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use crate::set::{Access, Routed, Set};
use crate::{Fault, Program, SKIP, Var};

/// An operand that an indexed exchange gets or puts. Its parts cut the columns into lanes, and each row of each
/// lane is a place that a table can name.
pub struct IndexedPort {
    pub port: usize,
    pub table: usize,
    pub is_put: bool,
    pub var: Var,
    pub rows: usize,
    lanes: Vec<Lane>,
    lane_of_vertex: Vec<u32>,
    /// The places, in order, by the tile that holds their first element.
    holders: Vec<Holder>,
}

#[derive(Clone, Copy)]
pub struct Lane {
    pub row_bytes: usize,
    pub row_cycles: f64,
}

struct Holder {
    /// The place after its last.
    end: usize,
    /// Nothing, for streaming memory.
    tile: Option<usize>,
    lane: usize,
}

/// The places that the tables of one superstep have named. A put claims its place here before it is copied.
pub struct Claims {
    named: Vec<AtomicBool>,
    /// The least place that was put to twice.
    double_put: AtomicUsize,
}

impl Claims {
    pub fn new(port: &IndexedPort) -> Self {
        let named = std::iter::repeat_with(AtomicBool::default)
            .take(port.rows * port.lanes.len())
            .collect();
        Self {
            named,
            double_put: AtomicUsize::new(usize::MAX),
        }
    }

    pub fn double_put(&self) -> Option<usize> {
        Some(self.double_put.load(Relaxed)).filter(|&place| place != usize::MAX)
    }
}

/// What one vertex's table asks for.
pub struct Asked {
    pub lane: Lane,
    pub rows: usize,
    /// No other put has claimed any of its places, so that it may be copied.
    pub is_alone: bool,
}

impl IndexedPort {
    pub fn all(program: &Program, set: &Set) -> Vec<Self> {
        let indexed = set
            .routed()
            .filter_map(|(position, port)| Some((position, port, port.route.table()?.port)));
        indexed
            .map(|(position, port, table)| Self::new(program, set, (position, port), table))
            .collect()
    }

    fn new(program: &Program, set: &Set, (position, port): (usize, &Routed), table: usize) -> Self {
        let (var, rows) = (port.route.var, port.route.row_count);
        let mapping = program.variables[var.id].mapping();
        let mut lane_of_vertex = vec![0; set.cells.grid.vertices()];
        let mut known = HashMap::new();
        let mut lanes = Vec::new();
        let mut holders: Vec<Holder> = Vec::new();
        for cell in set.vertices() {
            let row = set.part(port, cell).row;
            lane_of_vertex[set.cells.number(cell)] = *known.entry(row).or_insert_with(|| {
                let lane = lanes.len();
                let mut next = 0;
                while next < rows {
                    let pitch = row.strides[0];
                    let held = (!mapping.is_streamed() && !row.is_empty())
                        .then(|| mapping.stretch_from(row.offset.wrapping_add_signed(next as isize * pitch)));
                    next = match &held {
                        Some(held) if pitch > 0 => (held.elements.end - row.offset).div_ceil(pitch as usize).min(rows),
                        Some(_) if pitch < 0 => next + 1,
                        _ => rows,
                    };
                    let tile = held.map(|held| mapping.tiles()[held.shard]);
                    holders.pop_if(|last| (last.tile, last.lane) == (tile, lane));
                    holders.push(Holder {
                        end: lane * rows + next,
                        tile,
                        lane,
                    });
                }
                let row_bytes = row.len() * var.dtype().size();
                lanes.push(Lane {
                    row_bytes,
                    row_cycles: program.target.indexed_row_cycles(row_bytes),
                });
                lane as u32
            });
        }
        Self {
            port: position,
            table,
            is_put: port.access == Access::Write,
            var,
            rows,
            lanes,
            lane_of_vertex,
            holders,
        }
    }

    /// Checks a vertex's entries, and marks the places that they name.
    pub fn claim(&self, program: &Program, claims: &Claims, vertex: usize, entries: &[i32]) -> Result<Asked, Fault> {
        let lane = self.lane_of_vertex[vertex] as usize;
        let named = &claims.named[lane * self.rows..][..self.rows];
        let mut asked = Asked {
            lane: self.lanes[lane],
            rows: 0,
            is_alone: true,
        };
        for &row in entries.iter().filter(|&&row| row != SKIP) {
            let Some(place) = named.get(row as usize) else {
                let variable = program.variables[self.var.id].name.clone();
                return Err(Fault::RowOutOfRange {
                    variable,
                    row,
                    rows: self.rows,
                });
            };
            asked.rows += 1;
            if !self.is_put {
                place.store(true, Relaxed);
            } else if place.swap(true, Relaxed) {
                claims.double_put.fetch_min(lane * self.rows + row as usize, Relaxed);
                asked.is_alone = false;
            }
        }
        Ok(asked)
    }

    pub fn tile_of(&self, place: usize) -> Option<usize> {
        self.holders[self.holders.partition_point(|holder| holder.end <= place)].tile
    }

    /// Empties the claims, and reports how many places each tile holds in each lane.
    pub fn drain(&self, claims: &mut Claims, mut visit: impl FnMut(Option<usize>, Lane, usize)) {
        let mut start = 0;
        for holder in &self.holders {
            let places = claims.named[std::mem::replace(&mut start, holder.end)..holder.end].iter_mut();
            let count: u32 = places.map(|place| u32::from(std::mem::take(place.get_mut()))).sum();
            visit(holder.tile, self.lanes[holder.lane], count as usize);
        }
    }
}
