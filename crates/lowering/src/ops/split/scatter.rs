//! Each tile reduces the rows whose keys fall in its part of the table. Tiles that share a part fold theirs.

use std::sync::Arc;

use zellige_data::{AXES, DType, Operation, Reduction};
use zellige_kernels::table;
use zellige_machine::{Band, Fold, Follow, Grid, Grouping, Meter, Pattern, Var, Work};

use super::gang::Gang;
use super::shares::{Hits, Shares, Windows};
use super::{Split, fold_estimate, folded_result, most_hits};
use crate::builder::{Builder, Site};
use crate::formula::domain::{Frame, Shaped};
use crate::formula::evaluator::Routed;
use crate::formula::inputs::{Lookups, Prices, key_pattern};
use crate::formula::{Formula, StoredKeys};
use crate::ops::elementwise::{lookup_cost, resolve_lookups, shaped};
use crate::planning::cuts::even_size;
use crate::planning::exchange::{self, Picking, Transfer};
use crate::planning::{Candidate, Chip, Cost, Job, Need, Planner, Strategy};

/// The axes of the grid. The columns take the last two.
pub const KEYS: usize = 0;
pub const ROWS: usize = 1;
pub const COLUMNS: usize = 2;

/// The instructions of a worker, from the library's estimate: to start, and to pass over a key of another tile's.
pub const FIXED: usize = 32;
pub const MISS: usize = 5;
/// Those that note where a key of this tile's is: two stores and a count.
const NOTE: usize = 3;
/// Those that find whose row it names: a multiplication, a mask, another multiplication and a shift.
const ASSIGN: usize = 4;

/// Those that add one row of this many vectors to the table.
pub fn hit_steps(vectors: usize) -> usize {
    const FIRST_VECTOR: usize = 11;
    const FURTHER_VECTOR: usize = 3;
    FIRST_VECTOR + FURTHER_VECTOR * (vectors - 1)
}

/// What a vertex does besides evaluating its rows.
pub type Vertex = fn(&mut Meter, DType, Work);

/// Two keys might name one row, and its members must be added in order. So the workers first share the keys out, and
/// note those that are the tile's own in a list for each worker, who has every so many rows. Then each adds its own
/// rows, unless those are so uneven that it is quicker for each to take some columns of every row.
pub fn work(meter: &mut Meter, dtype: DType, own: Work) {
    let [keys, rows, outer, inner] = own.sizes;
    if own.is_first {
        meter.charge(Operation::Copy, dtype, rows * outer * inner);
    }
    let (hits, vectors) = (Hits::of(own.count), meter.vectors(dtype, outer * inner));
    let by_columns = hits.all * hit_steps(vectors.div_ceil(meter.workers()));
    meter.instructions(keys * MISS + hits.all * (NOTE + ASSIGN));
    meter.serial_instructions(FIXED + by_columns.min(hits.busiest * hit_steps(vectors)));
}

/// Only the rows of a vertex's own keys are evaluated.
fn charge(meter: &mut Meter, prices: &Prices, dtype: DType, work: Vertex, own: Work) {
    let [_, rows, outer, inner] = own.sizes;
    prices.charge(meter, [Hits::of(own.count).all, rows, outer, inner]);
    work(meter, dtype, own);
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
    Frame::matrix(keys, width, (builder.chip().buffer() / 256).clamp(1, MOST_UNCUT))
}

pub fn scatter(builder: &mut Builder<'_>, src: Formula, keys: StoredKeys, rows: usize, reduction: Reduction) -> Var {
    Scatter::new(builder, src, keys, rows, reduction)
        .planner(builder)
        .emit(builder)
}

impl Scatter {
    pub fn new(builder: &mut Builder<'_>, src: Formula, keys: StoredKeys, rows: usize, reduction: Reduction) -> Self {
        let frame = frame(builder, keys.rows, src.elements / keys.rows);
        Self {
            src: shaped(builder, src, &frame),
            keys: Some(keys),
            rows,
            reduction,
        }
    }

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

    pub fn operands(&self, builder: &Builder<'_>, lookups: Lookups) -> Vec<Transfer> {
        let count = self.src.shape[KEYS];
        let mut operands = self.src.transfers(builder, lookups);
        operands.push(match self.keys {
            Some(keys) => builder.reading(keys.var, key_pattern(keys)),
            None => builder.writing(DType::I32, count, Pattern::dense([(Follow::Axis(KEYS), count)])),
        });
        operands
    }

    fn band(&self, builder: &Builder<'_>) -> Option<Band> {
        builder.band_of(self.keys?, self.rows)
    }

    /// What the busiest vertex is expected to find.
    fn expected_hits(&self, chip: &Chip<'_>, grid: &Grid, band: Option<&Band>) -> Hits {
        let [keys, rows, ..] = grid.sizes;
        let workers = chip.target.workers.min(rows) as f64;
        let Some(band) = band else {
            let all = most_hits(keys, grid.pieces(ROWS) as f64);
            let busiest = most_hits(keys, grid.pieces(ROWS) as f64 * workers);
            return Hits { all, busiest };
        };
        let pieces = grid.pieces(KEYS);
        let all = Windows { band, rows, pieces }.most_hits();
        // In a narrow band, a row's members may come together.
        let together = if band.is_narrow() {
            self.src.shape[KEYS] / self.rows / 2
        } else {
            0
        };
        let busiest = all.min(most_hits(all, workers) + together);
        Hits { all, busiest }
    }

    /// The grid of a split. With a band, its first axis is one piece of rows' window of the keys.
    fn grid(&self, chip: &Chip<'_>, split: Split, bytes_each: usize, band: Option<&Band>) -> Grid {
        let mut shape = self.shape();
        let columns = split.columns * shape[COLUMNS + 1];
        let row_bytes = columns * self.src.formula.dtype().size();
        // Parts that are merged need an inbox of their own size.
        let most_table = chip.table_buffer().min(chip.room / split.keys.min(2));
        let own_rows = even_size(shape[ROWS], split.rows, most_table / row_bytes);
        let most_keys = Hits::MOST.min(chip.buffer() / (columns * bytes_each + size_of::<i32>() + size_of::<u16>()));
        let mut own_keys = even_size(shape[KEYS], split.keys, most_keys);
        if let Some(band) = band {
            let mut cut = Windows {
                band,
                rows: own_rows,
                pieces: band.0.len().next_multiple_of(split.keys),
            };
            while cut.most_keys() > most_keys.max(1) {
                cut.pieces = (cut.pieces + cut.pieces / 4 + 1).next_multiple_of(split.keys);
            }
            own_keys = cut.most_keys();
            shape[KEYS] = own_keys * cut.pieces;
        }
        let sizes = [own_keys, own_rows, split.columns, shape[COLUMNS + 1]];
        let others = Grid::new([1, shape[1], shape[2], shape[3]], sizes, chip.tiles() / split.keys);
        let lanes = others.with_lanes(ROWS, split.rows).lanes;
        Grid { shape, sizes, lanes }.with_lanes(KEYS, split.keys)
    }

    /// The splits that are worth weighing, or the one that is `given`, each with what its vertices take.
    pub fn splits(
        &self,
        builder: &Builder<'_>,
        lookups: Lookups,
        work: Vertex,
        given: Option<Split>,
    ) -> Vec<Candidate<Grid>> {
        let chip = builder.chip();
        let (shape, dtype, band) = (self.shape(), self.src.formula.dtype(), self.band(builder));
        let prices = self.src.prices(chip, lookups);
        let operands = self.src.transfers(builder, lookups);
        let grows_with_keys = |operand: &&Transfer| match &operand.picking {
            Picking::Near(band) => 2 * band.rows() > shape[KEYS],
            _ => operand.pattern.follows[0] == Follow::Axis(KEYS),
        };
        let streamed = operands.iter().filter(grows_with_keys);
        let bytes_each: usize = streamed.map(|operand| operand.element_size).sum();
        let candidate = |split: Split| {
            let grid = self.grid(chip, split, bytes_each, band.as_ref());
            let (sizes, count) = (grid.sizes, self.expected_hits(chip, &grid, band.as_ref()).count());
            let [first, later] = [true, false].map(|is_first| {
                chip.compute_cycles(|meter| charge(meter, &prices, dtype, work, Work { sizes, is_first, count }))
            });
            Cost::of_grid(&grid, later + (first - later) / grid.trips(KEYS) as f64).with(grid)
        };
        if let Some(split) = given {
            let columns = split.columns.div_ceil(shape[COLUMNS + 1]);
            return vec![candidate(Split { columns, ..split })];
        }
        Split::candidates(shape[KEYS], shape[ROWS], shape[COLUMNS], chip.tiles())
            .map(candidate)
            .collect()
    }

    pub fn emit(mut self, builder: &mut Builder<'_>, lookups: Lookups, shares: Shares, work: Vertex) -> Var {
        let (grid, band) = (shares.grid, self.band(builder));
        let [keys, rows, columns, _] = grid.lanes;
        builder.note_plan(format!(
            "{} scatter: split into {keys} by keys, {rows} by rows, {columns} by columns and {} by time",
            if band.is_some() { "banded" } else { "static" },
            grid.supersteps()
        ));
        resolve_lookups(builder, &mut self.src.formula, lookups);
        let (dtype, reduction) = (self.src.formula.dtype(), self.reduction);
        let keys = self.keys.expect("a scatter that is emitted has keys");
        let reading = as_operands_see(grid, band.as_ref());
        let tiles = builder.site(reading, &self.operands(builder, lookups)).tiles;
        let site = Site { grid, tiles };
        let routed = Routed::new(builder, &self.src, lookups, &site);
        let own_keys = builder.route(keys.var, key_pattern(keys), &site);
        let prices = self.src.prices(builder.chip(), lookups);
        let (elements, pattern) = self.result();
        let (result, route) = folded_result(builder, dtype, elements, pattern, &site);
        let expected = self.expected_hits(builder.chip(), &grid, band.as_ref());
        let workers = builder.chip().target.workers;

        let mut set = match shares.windows.clone() {
            Some(windows) => builder.windowed_step("scatter in range", &site, windows),
            None => builder.step("scatter in range", &site),
        };
        set.reserve(grid.sizes[KEYS] * size_of::<u16>());
        let members = routed.connect(&mut set);
        let own_keys = set.read::<i32>(own_keys);
        let rounds = dtype.is_float() && matches!(reduction, Reduction::Sum | Reduction::Mul);
        let fold = Fold {
            merge: Arc::new(move |totals, part| table::merge(reduction, dtype, totals, part)),
            price: Operation::Accumulate,
            grouping: if rounds || band.is_some() {
                Grouping::Lanewise
            } else {
                Grouping::Associative
            },
        };
        let out = set.fold(route, fold);
        set.priced_by_count(move |meter, own| charge(meter, &prices, dtype, work, own));
        set.expects_count(expected.count());
        let foreseen = shares.clone();
        set.foresees(keys.var, move |all| {
            foreseen.foresee(&all[keys.offset..][..keys.rows], workers)
        });
        set.gangs([true; AXES]);
        let gang = Gang {
            shares,
            reduction,
            dtype,
            rounds,
            workers,
            members,
            keys: own_keys,
            out,
        };
        set.run(move |tile| {
            gang.run(tile);
            Ok(())
        });
        result
    }
}

/// In a narrow band, each piece of rows has keys of its own.
fn as_operands_see(mut grid: Grid, band: Option<&Band>) -> Grid {
    if !band.is_some_and(Band::is_narrow) {
        return grid;
    }
    grid.shape[KEYS] *= grid.pieces(ROWS);
    grid.lanes[KEYS] *= grid.lanes[ROWS];
    (grid.shape[ROWS], grid.sizes[ROWS], grid.lanes[ROWS]) = (1, 1, 1);
    grid
}

struct ThreeWaySplit(Lookups);

impl Strategy<Scatter> for ThreeWaySplit {
    type Plan = Grid;

    fn needs(&self) -> Vec<Need> {
        self.0.needs()
    }

    fn estimate(&self, builder: &Builder<'_>, job: &Scatter) -> Vec<Candidate<Grid>> {
        let (chip, dtype) = (builder.chip(), job.src.formula.dtype());
        let operands = job.operands(builder, self.0);
        let (elements, pattern) = job.result();
        let result = [builder.writing(dtype, elements, pattern)];
        let before = lookup_cost(builder, &job.src.formula, self.0);
        let band = job.band(builder);
        let with_exchanges = |Candidate { plan: grid, cost }: Candidate<Grid>| {
            let reading = as_operands_see(grid, band.as_ref());
            let fetch = exchange::estimate(chip.target, &reading, &operands);
            let merging = fold_estimate(chip, &grid, &result, dtype);
            let bytes = merging
                .bytes
                .max(fetch.bytes + result[0].block_bytes(&grid) + grid.sizes[KEYS] * size_of::<u16>());
            (before + cost + Cost::on(grid.tiles(), fetch.cycles + merging.cycles).needing(bytes)).with(grid)
        };
        job.splits(builder, self.0, work, None)
            .into_iter()
            .map(with_exchanges)
            .collect()
    }

    fn emit(&self, builder: &mut Builder<'_>, job: Scatter, grid: Grid) -> Var {
        let shares = match job.band(builder) {
            Some(band) => Shares::near(grid, &band),
            None => Shares::of_all(grid, job.src.bounds(&grid, self.0).as_deref()),
        };
        job.emit(builder, self.0, shares, work)
    }
}
