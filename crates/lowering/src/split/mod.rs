//! Scatter and gather by a run-time index under static exchanges, split as Graphcore's library splits them.
//!
//! The exchange cannot depend on a key, so a key goes to every tile that might own its row, and the tile skips those
//! outside its part of the table. The work is split by keys, by table rows and by columns. One side stays on each
//! tile, and the other is streamed through it in as many steps as memory needs.
//!
//! Under [`Plan::Poplibs`] the op wants its data in a layout of its own, so that copies come before and after it,
//! and the split is the one that is fastest without those copies.

mod gather;
mod scatter;

use std::ops::Range;

use zellige_data::DType;
use zellige_machine::{Block, Operation, Route, Var};

use crate::Plan;
use crate::lowering::Lowering;
use crate::operands::spread;
use crate::plan::{Allowance, Cost, choose_with, grid, halvings, ladder, pieces};

/// The most keys, table rows and columns on one tile.
#[derive(Clone, Copy, Debug)]
struct Split {
    keys: usize,
    rows: usize,
    columns: usize,
}

impl Split {
    fn counts(self, whole: Self) -> [usize; 3] {
        [
            whole.keys.div_ceil(self.keys),
            whole.rows.div_ceil(self.rows),
            whole.columns.div_ceil(self.columns),
        ]
    }

    /// For each vertex, its keys and its block of the table.
    fn vertices(self, whole: Self) -> Vec<(Range<usize>, Block)> {
        let table = grid(pieces(0..whole.rows, self.rows), whole.columns, self.columns);
        pieces(0..whole.keys, self.keys)
            .flat_map(|keys| table.iter().map(move |block| (keys.clone(), block.clone())))
            .collect()
    }

    /// The splits that use up to `tiles` tiles.
    fn candidates(self, tiles: usize) -> impl Iterator<Item = Self> {
        halvings(self.columns).flat_map(move |columns| {
            let left = (tiles / self.columns.div_ceil(columns)).max(1);
            ladder(left.min(self.keys)).flat_map(move |key_parts| {
                ladder((left / key_parts).min(self.rows)).map(move |row_parts| Self {
                    keys: self.keys.div_ceil(key_parts),
                    rows: self.rows.div_ceil(row_parts),
                    columns,
                })
            })
        })
    }

    fn describe(self, whole: Self, steps: usize) -> String {
        let [keys, rows, columns] = self.counts(whole);
        format!("split {keys} ways by keys, {rows} by rows, {columns} by columns and {steps} by time")
    }
}

/// The 64-bit vectors that hold some elements.
fn vectors(dtype: DType, elements: usize) -> usize {
    (elements * dtype.size()).div_ceil(8)
}

/// How many of `keys` random keys the busiest of many tiles finds in its one of `parts` parts of the table.
fn most_hits(keys: usize, parts: usize) -> usize {
    const DEVIATIONS: f64 = 2.5;
    let (mean, elsewhere) = (keys as f64 / parts as f64, 1.0 - 1.0 / parts as f64);
    keys.min((mean + DEVIATIONS * (mean * elsewhere).sqrt()).ceil() as usize)
}

/// The part of `range` that one of several steps takes.
fn streamed_part(range: &Range<usize>, step: usize, size: usize) -> Range<usize> {
    let first = range.end.min(range.start + step * size);
    first..range.end.min(first + size)
}

/// A block for each vertex, packed in its own tile's memory.
struct Packed {
    tiles: Vec<usize>,
    var: Var,
    route: Route,
}

impl Lowering<'_> {
    fn follows_library(&self) -> bool {
        self.settings.plan == Plan::Poplibs
    }

    fn choose_split<P>(&self, candidates: impl Iterator<Item = (P, Cost)>) -> P {
        choose_with(
            if self.follows_library() {
                Allowance::Cycles(0.0)
            } else {
                Allowance::Own
            },
            candidates,
        )
        .0
    }

    /// The separate pieces that the planner reckons with, when a block of some rows is part of a wider matrix.
    fn planned_pieces(&self, rows: usize, column_parts: usize) -> usize {
        if column_parts > 1 && !self.follows_library() {
            rows
        } else {
            0
        }
    }

    fn packed(&mut self, name: &str, dtype: DType, blocks: &[Block]) -> Packed {
        let tiles = self.tiles(blocks.len());
        let shards = tiles.iter().copied().zip(blocks.iter().map(Block::elements));
        let var = self.program.mapped(name, dtype, zellige_machine::Mapping::new(shards));
        Packed {
            tiles,
            var,
            route: self.program.shards(var),
        }
    }

    /// Sends each packed block to its place in a new matrix. With `staged`, a vertex copies it to a buffer first.
    fn unpack(&mut self, packed: Packed, width: usize, blocks: Vec<Block>, staged: bool) -> Var {
        let dtype = packed.var.dtype();
        let matrix = self.program.variable(&self.name, dtype, packed.var.elements());
        self.program
            .map(matrix, spread(self.target(), matrix, width, usize::MAX));
        let mut set = self.program.compute_set("rearrange", &packed.tiles);
        let places = Route::blocks(matrix, width, blocks);
        if staged {
            let (from, to) = (set.read_bytes(packed.route), set.write_bytes(places));
            set.run(move |tile| {
                tile.write(to).copy_from_slice(tile.read(from));
                tile.meter
                    .charge(Operation::Copy, dtype, tile.read(from).len() / dtype.size());
                Ok(())
            });
        } else {
            set.send(packed.route, places);
            set.exchange();
        }
        matrix
    }
}
