//! Each tile reduces the rows whose keys fall in its part of the table. Tiles that share a part fold theirs.

use std::sync::Arc;

use zellige_data::{AXES, DType, Layout, Operation, Reduction};
use zellige_kernels::table;
use zellige_machine::{Drain, Fold, Follow, Grid, Grouping, Meter, Pattern, Route, Var};

use super::{Split, copy, count_hits, fold_estimate, folded_result, most_hits, vectors};
use crate::builder::Builder;
use crate::formula::domain::{Frame, Shaped};
use crate::formula::evaluator::Routed;
use crate::formula::inputs::{Lookups, key_pattern};
use crate::formula::{Formula, Operand, StoredKeys};
use crate::ops::elementwise::{contiguous, lookup_cost, resolve_lookups, shaped};
use crate::ops::reducer::summary_of;
use crate::planning::cuts::{even_size, pieces, stretches};
use crate::planning::exchange::{self, Transfer};
use crate::planning::{Candidate, Cost, Job, Need, Planner, Strategy};

/// The axes of the grid. The columns take the last two.
const KEYS: usize = 0;
const ROWS: usize = 1;
const COLUMNS: usize = 2;

/// A vertex evaluates about this many elements at a time.
const CHUNK: usize = 4096;
/// A table, the inbox of its fold and the tables of local lookups may together take this many times the usual memory.
const ROOM: usize = 3;

/// The library's estimate. One worker takes the keys in turn, since two might name one row.
fn work(meter: &mut Meter, keys: usize, hits: usize, vectors: usize) {
    const FIXED: usize = 32;
    const HIT: usize = 11;
    const FURTHER_VECTOR: usize = 3;
    const MISS: usize = 5;
    meter.serial_instructions(FIXED + hits * (HIT + FURTHER_VECTOR * (vectors - 1)) + (keys - hits) * MISS);
}

/// The library's vertex has one worker, which stores a vector on each of its turns.
fn clear_work(meter: &mut Meter, dtype: DType, elements: usize, follows_library: bool) {
    match follows_library {
        true => meter.serial_instructions(vectors(dtype, elements)),
        false => meter.charge(Operation::Copy, dtype, elements),
    }
}

/// A sum, product, minimum or maximum into `rows` rows. One with no members holds the reduction's identity.
pub struct Scatter {
    pub src: Shaped,
    pub keys: Option<StoredKeys>,
    pub rows: usize,
    pub reduction: Reduction,
}

impl Job for Scatter {
    type Output = Var;
}

pub fn frame(builder: &Builder<'_>, keys: usize, width: usize) -> Frame {
    const MOST_UNCUT: usize = 64;
    Frame::matrix(keys, width, (builder.chip().budget / 256).clamp(1, MOST_UNCUT))
}

pub fn scatter(builder: &mut Builder<'_>, src: Formula, keys: StoredKeys, rows: usize, reduction: Reduction) -> Var {
    let frame = frame(builder, keys.rows, src.elements / keys.rows);
    let src = shaped(builder, src, &frame, None);
    Scatter {
        src,
        keys: Some(keys),
        rows,
        reduction,
    }
    .planner(builder)
    .emit(builder)
}

impl Scatter {
    /// The keys may be left out if it is only asked for its cost.
    pub fn planner(self, builder: &Builder<'_>) -> Planner<'static, Self> {
        // A fold takes only static exchanges.
        let choices = Lookups::choices(&self.src)
            .iter()
            .filter(|&&lookups| lookups != Lookups::Indexed);
        let strategies = choices.copied().map(ThreeWaySplit);
        Planner::new(self).weigh(builder, strategies)
    }

    fn shape(&self) -> [usize; AXES] {
        let mut shape = self.src.shape;
        shape[ROWS] = self.rows;
        shape
    }

    fn result(&self) -> (usize, Pattern) {
        let shape = self.shape();
        (
            shape[ROWS..].iter().product(),
            Pattern::dense([1, 2, 3].map(|axis| (Follow::Axis(axis), shape[axis]))),
        )
    }

    fn operands(&self, builder: &Builder<'_>, lookups: Lookups) -> Vec<Transfer> {
        let count = self.src.shape[KEYS];
        let mut operands = self.src.transfers(builder, lookups);
        operands.push(match self.keys {
            Some(keys) => builder.reading(keys.var, key_pattern(keys)),
            None => builder.writing(DType::I32, count, Pattern::dense([(Follow::Axis(KEYS), count)])),
        });
        operands
    }
}

#[derive(Clone, Copy)]
struct ThreeWaySplit(Lookups);

impl Strategy<Scatter> for ThreeWaySplit {
    type Plan = Grid;

    fn needs(&self) -> Vec<Need> {
        self.0.needs()
    }

    fn estimate(&self, builder: &Builder<'_>, job: &Scatter) -> Vec<Candidate<Grid>> {
        let Self(lookups) = *self;
        let chip = builder.chip();
        let target = chip.target;
        let (shape, dtype) = (job.shape(), job.src.formula.dtype());
        let operands = job.operands(builder, lookups);
        let prices = job.src.prices(chip, lookups);
        let (elements, pattern) = job.result();
        let result = [builder.writing(dtype, elements, pattern)];
        let before = lookup_cost(builder, &job.src.formula, lookups);
        let streamed = operands
            .iter()
            .filter(|operand| operand.pattern.follows[0] == Follow::Axis(KEYS));
        let bytes_each = streamed
            .map(|operand| operand.element_size)
            .sum::<usize>()
            .saturating_sub(size_of::<i32>());
        let candidate = |split: Split| {
            let columns = split.columns * shape[COLUMNS + 1];
            let own_keys = even_size(
                shape[KEYS],
                split.keys,
                chip.budget / (columns * bytes_each + size_of::<i32>()),
            );
            let own_rows = even_size(shape[ROWS], split.rows, chip.budget / (columns * dtype.size()));
            let sizes = [own_keys, own_rows, split.columns, shape[COLUMNS + 1]];
            let lanes = Grid::new([1, shape[1], shape[2], shape[3]], sizes, chip.tiles() / split.keys)
                .with_lanes(ROWS, split.rows)
                .lanes;
            let grid = Grid { shape, sizes, lanes }.with_lanes(KEYS, split.keys);
            let each_trip = chip.compute_cycles(|meter| {
                prices.charge(meter, sizes);
                work(
                    meter,
                    own_keys,
                    most_hits(own_keys, grid.pieces(ROWS)),
                    vectors(dtype, columns),
                );
            });
            let table = own_rows * columns;
            let clearing = chip.work_cycles(|meter| clear_work(meter, dtype, table, chip.follows_library()));
            let compute = grid.supersteps() as f64 * (each_trip + clearing / grid.trips(KEYS) as f64);
            let fetch = exchange::estimate(target, &grid, &operands);
            let merging = fold_estimate(chip, &grid, &result, dtype);
            let exchanges = if chip.follows_library() {
                // The library reckons with the vertices' own bytes alone.
                let each_table =
                    target.exchange_cycles(table * dtype.size(), 0) * if grid.lanes[KEYS] > 1 { 3.0 } else { 1.0 };
                grid.supersteps() as f64
                    * (target.exchange_cycles(fetch.bytes, 0) + each_table / grid.trips(KEYS) as f64)
            } else {
                fetch.cycles + merging.cycles
            };
            let bytes = merging.bytes.max(fetch.bytes + table * dtype.size());
            (before + Cost::on(grid.tiles(), compute + exchanges).crowded(bytes, ROOM * chip.budget)).with(grid)
        };
        Split::candidates(shape[KEYS], shape[ROWS], shape[COLUMNS], chip.tiles())
            .map(candidate)
            .collect()
    }

    fn emit(&self, builder: &mut Builder<'_>, mut job: Scatter, grid: Grid) -> Var {
        let Self(lookups) = *self;
        let [keys, rows, columns, _] = grid.lanes;
        builder.note_plan(format!(
            "static scatter: split into {keys} by keys, {rows} by rows, {columns} by columns and {} by time",
            grid.supersteps()
        ));
        resolve_lookups(builder, &mut job.src.formula, lookups);
        let follows_library = builder.chip().follows_library();
        let grid = if follows_library {
            lay_out_updates(builder, &mut job, grid)
        } else {
            grid
        };
        let (dtype, reduction) = (job.src.formula.dtype(), job.reduction);
        let keys = job.keys.expect("a scatter that is emitted has keys");
        let site = builder.site(grid, &job.operands(builder, lookups));
        let routed = Routed::new(builder, &job.src, lookups, &site);
        let own_keys = builder.route(keys.var, key_pattern(keys), &site);
        let prices = job.src.prices(builder.chip(), lookups);
        let (elements, pattern) = job.result();
        let (result, route) = folded_result(builder, dtype, elements, pattern, &site);

        let mut set = builder.step("scatter in range", &site);
        let members = routed.connect(&mut set);
        let own_keys = set.read::<i32>(own_keys);
        let rounds = dtype.is_float() && matches!(reduction, Reduction::Sum | Reduction::Mul);
        let drain: Drain =
            Arc::new(move |totals, part, keys, rows| table::drain(reduction, dtype, keys, &rows, part, totals));
        let fold = Fold {
            merge: Arc::new(move |totals, part| table::merge(reduction, dtype, totals, part)),
            price: Operation::Accumulate,
            grouping: if rounds { Grouping::Fixed } else { Grouping::Associative },
            touched: rounds.then_some((own_keys, drain)),
        };
        let out = set.fold(route, fold);
        set.priced_by_count(move |meter, own| {
            let [keys, rows, outer, inner] = own.sizes;
            if own.is_first {
                clear_work(meter, dtype, rows * outer * inner, follows_library);
            }
            prices.charge(meter, own.sizes);
            work(meter, keys, own.count, vectors(dtype, outer * inner));
        });
        set.gangs([true; AXES]);
        set.run(move |tile| {
            let (keys, totals) = (tile.read(own_keys), tile.write(out));
            let [_, rows, outer, inner] = tile.positions();
            if tile.is_first() {
                summary_of(reduction, dtype).clear(0, totals);
            }
            let mut reader = members.open(tile);
            let size = if reader.borrow(&reader.whole()).is_some() {
                keys.len()
            } else {
                CHUNK.div_ceil(outer.len() * inner.len())
            };
            for chunk in pieces(0..keys.len(), size) {
                table::scatter(
                    reduction,
                    dtype,
                    &keys[chunk.clone()],
                    &rows,
                    reader.get(&reader.rows(chunk)),
                    totals,
                );
            }
            count_hits(tile, &grid, [KEYS, ROWS], keys, &rows);
            Ok(())
        });
        if follows_library {
            copy_back(builder, result)
        } else {
            result
        }
    }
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
    copy(builder, "lay out updates", &site, from, to, dtype);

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
    let sizes = from
        .holders
        .even
        .as_ref()
        .map_or(stretches(shape, from.holders.count), |&(_, shard)| [shard, 1, 1, 1]);
    let site = builder.site(Grid::new(shape, sizes, builder.chip().tiles()), &[from]);
    let (result, to) = builder.result(&builder.name(), table.dtype(), table.elements(), own, &site);
    copy(
        builder,
        "copy table",
        &site,
        Route::pattern(table, own),
        to,
        table.dtype(),
    );
    result
}
