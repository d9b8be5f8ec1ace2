//! The library's scatter. Its vertex has one worker, since two keys might name one row.

use zellige_data::{DType, Layout, Reduction};
use zellige_machine::{Grid, Meter, Pattern, Route, Var, Work};

use super::elementwise::copy;
use crate::builder::Builder;
use crate::formula::domain::Shaped;
use crate::formula::inputs::Lookups;
use crate::formula::{Formula, Operand, StoredKeys};
use crate::ops::elementwise::contiguous;
use crate::ops::split::scatter::{COLUMNS, FIXED, KEYS, MISS, ROWS, Scatter, hit_steps};
use crate::ops::split::shares::{Hits, Shares};
use crate::planning::cuts::stretches;
use crate::planning::{Candidate, Cost, exchange};

/// A table that is merged leaves its vertex, is swapped among the tiles that sum it, and goes to its place.
const MOVES_OF_A_MERGED_TABLE: f64 = 3.0;

fn work(meter: &mut Meter, dtype: DType, own: Work) {
    let [keys, rows, outer, inner] = own.sizes;
    let clearing = if own.is_first {
        meter.vectors(dtype, rows * outer * inner)
    } else {
        0
    };
    let hits = Hits::of(own.count).all;
    let adding = hits * hit_steps(meter.vectors(dtype, outer * inner));
    meter.serial_instructions(clearing + FIXED + adding + keys.saturating_sub(hits) * MISS);
}

pub fn multi_update(
    builder: &mut Builder<'_>,
    src: Formula,
    keys: StoredKeys,
    rows: usize,
    reduction: Reduction,
) -> Var {
    let planned = builder.table_plan([keys.rows, rows, src.elements / keys.rows]);
    let mut job = Scatter::new(builder, src, keys, rows, reduction);
    let (chip, size) = (builder.chip(), job.src.formula.dtype().size());
    let operands = job.operands(builder, Lookups::Stored);
    // Its planner reckons with the vertices' own bytes alone.
    let with_exchanges = |Candidate { plan: grid, cost }: Candidate<Grid>| {
        let brought = exchange::estimate(chip.target, &grid, &operands).bytes;
        let table = grid.sizes[ROWS..].iter().product::<usize>() * size;
        let (moves, copies) = if grid.lanes[KEYS] > 1 {
            (MOVES_OF_A_MERGED_TABLE, 2)
        } else {
            (1.0, 1)
        };
        let each_trip = chip.target.exchange_cycles(brought, 0)
            + moves * chip.target.exchange_cycles(table, 0) / grid.trips(KEYS) as f64;
        (cost + Cost::of_grid(&grid, each_trip).needing((brought + table).max(copies * table))).with(grid)
    };
    let grid = chip
        .choose(
            job.splits(builder, Lookups::Stored, work, planned)
                .into_iter()
                .map(with_exchanges),
        )
        .plan;
    let grid = lay_out_updates(builder, &mut job, grid);
    let table = job.emit(builder, Lookups::Stored, Shares::of_all(grid, None), work);
    copy_back(builder, table)
}

/// Copies the rows into the library's layout: one block of columns after another. Returns the grid that reads that.
fn lay_out_updates(builder: &mut Builder<'_>, job: &mut Scatter, mut grid: Grid) -> Grid {
    let [keys, _, outer, inner] = grid.shape;
    let columns = grid.sizes[COLUMNS] * inner;
    if !(outer * inner).is_multiple_of(columns) {
        return grid;
    }
    let blocks = outer * inner / columns;
    let dtype = job.src.formula.dtype();
    let src = contiguous(builder, job.src.formula.clone());
    let rows = grid.sizes[KEYS].div_ceil(grid.lanes[ROWS]);
    let copying = Grid::new(
        [blocks, keys, 1, columns],
        [1, rows, 1, columns],
        builder.chip().tiles(),
    );
    let site = builder.site(copying, &[]);
    let strides = [columns as isize, (blocks * columns) as isize, 0, 1];
    let from = builder.route(
        src.var,
        Pattern {
            offset: src.view.offset,
            strides,
            ..Pattern::own_box(copying.shape)
        },
        &site,
    );
    let (updates, to) = builder.result(
        "updates",
        dtype,
        keys * blocks * columns,
        Pattern::own_box(copying.shape),
        &site,
    );
    copy(builder, "lay out updates", &site, from, to);

    let view = Layout::dense(&[blocks, keys, columns]).permuted(&[1, 0, 2]);
    job.src = Shaped {
        formula: Operand {
            var: updates,
            view,
            lookup: None,
        }
        .into(),
        shape: [keys, 1, blocks, columns],
    };
    grid.shape[COLUMNS..].copy_from_slice(&[blocks, columns]);
    grid.sizes[COLUMNS..].copy_from_slice(&[1, columns]);
    grid
}

fn copy_back(builder: &mut Builder<'_>, table: Var) -> Var {
    let shape = [table.elements(), 1, 1, 1];
    let own = Pattern::own_box(shape);
    let from = builder.reading(table, own);
    let sizes = from.lying(shape).unwrap_or(stretches(shape, from.holder_count));
    let site = builder.site(Grid::new(shape, sizes, builder.chip().tiles()), &[from]);
    let (result, to) = builder.result(&builder.name(), table.dtype(), table.elements(), own, &site);
    copy(builder, "copy table", &site, Route::pattern(table, own), to);
    result
}
