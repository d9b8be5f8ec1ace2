//! Scatter and gather by a run-time index under static exchanges.
//!
//! The exchange cannot depend on a key, so a key goes to every tile that might own its row, and the tile skips those
//! outside its part of the table. The work is split by keys, by table rows and by columns. One side stays on each
//! tile, and the other is streamed through it in as many trips as memory needs. If the keys lie in a band, a tile
//! needs only those near its rows.

mod gang;
pub mod gather;
pub mod put;
pub mod scatter;
pub mod shares;

use zellige_data::{DType, Operation};
use zellige_machine::{Grid, Pattern, Route, Var};

use crate::builder::{Builder, Site};
use crate::planning::Chip;
use crate::planning::cuts::{halvings, ladder};
use crate::planning::exchange::{self, Exchange, Transfer};

/// The lanes that keys, table rows and columns are split into.
#[derive(Clone, Copy, Debug)]
pub struct Split {
    pub keys: usize,
    pub rows: usize,
    /// The positions along the first column axis in each lane.
    pub columns: usize,
}

impl Split {
    /// The splits that use up to `tiles` tiles.
    fn candidates(keys: usize, rows: usize, width: usize, tiles: usize) -> impl Iterator<Item = Self> {
        halvings(width).flat_map(move |columns| {
            let left = (tiles / width.div_ceil(columns)).max(1);
            ladder(left.min(keys))
                .flat_map(move |keys| ladder((left / keys).min(rows)).map(move |rows| Self { keys, rows, columns }))
        })
    }
}

/// How many of `keys` random keys the busiest of many tiles finds in its one of `parts` parts of the table.
pub fn most_hits(keys: usize, parts: f64) -> usize {
    const DEVIATIONS: f64 = 2.5;
    let mean = keys as f64 / parts;
    let elsewhere = 1.0 - 1.0 / parts;
    keys.min((mean + DEVIATIONS * (mean * elsewhere).sqrt()).ceil() as usize)
}

/// A grid without its first axis, which is how a fold's result sees it.
fn without_first_axis(grid: &Grid) -> Grid {
    let mut grid = *grid;
    grid.shape[0] = 1;
    grid.sizes[0] = 1;
    grid.lanes[0] = 1;
    grid
}

/// What it takes to merge the parts of a fold along a grid's first axis, and to send the result to its variable.
pub fn fold_estimate(chip: &Chip<'_>, grid: &Grid, result: &[Transfer; 1], dtype: DType) -> Exchange {
    let merged = without_first_axis(grid);
    let lanes = grid.lanes[0];
    let bytes = result[0].block_bytes(grid);
    if lanes == 1 {
        return exchange::estimate(chip.target, &merged, result);
    }
    let merging = chip.target.exchange_cycles(bytes, 0)
        + chip.compute_cycles(|meter| meter.charge(Operation::Accumulate, dtype, bytes / dtype.size()));
    let sending = chip.target.exchange_cycles(0, 0)
        + result[0]
            .holder_cycles(chip.target, &merged)
            .max(chip.target.transfer_cycles(bytes / lanes, 0));
    Exchange {
        cycles: merged.supersteps() as f64 * (merging + sending),
        bytes: 2 * bytes,
    }
}

/// A new variable for the result of such a fold.
pub fn folded_result(
    builder: &mut Builder<'_>,
    dtype: DType,
    elements: usize,
    pattern: Pattern,
    site: &Site,
) -> (Var, Route) {
    let grid = if site.grid.lanes[0] == 1 {
        without_first_axis(&site.grid)
    } else {
        site.grid
    };
    builder.result(
        &builder.name(),
        dtype,
        elements,
        pattern,
        &Site {
            grid,
            tiles: site.tiles.clone(),
        },
    )
}
