//! Each tile copies the rows that fall in its part of the table, and leaves zeros for the others.

use std::ops::Range;
use std::sync::Arc;

use zellige_data::{DType, Operation, Picks};
use zellige_kernels::{Scratch, table};
use zellige_machine::{Band, Fold, Follow, Grid, Grouping, Meter, Pattern, Route, Var};

use super::{Split, fold_estimate, folded_result, most_hits};
use crate::builder::Builder;
use crate::formula::{Operand, StoredKeys};
use crate::ops::elementwise::{Store, strided};
use crate::ops::index::Index;
use crate::planning::cuts::{even_size, halvings};
use crate::planning::exchange::{self, Transfer};
use crate::planning::{Candidate, Chip, Cost, Strategy};

/// The axes of the grid.
pub const ROWS: usize = 0;
pub const KEYS: usize = 1;
pub const COLUMNS: usize = 3;

/// What becomes of the rows that each part of the table gives.
#[derive(Clone, Copy, PartialEq)]
pub enum Parts {
    Merged,
    /// The result has a matrix for each part.
    Kept,
}

/// The library's estimate. The workers share the keys.
pub fn work(meter: &mut Meter, dtype: DType, keys: usize, hits: usize, columns: usize) {
    const FIXED: usize = 30;
    const HIT: usize = 19;
    const MISS: usize = 8;
    meter.serial_instructions(FIXED);
    meter.instructions(hits * (HIT + 2 * meter.vectors(dtype, columns)) + keys.saturating_sub(hits) * MISS);
}

/// Reports the keys that each piece of some keys has in each piece of some rows.
pub(super) fn count_hits(grid: &Grid, keys: &[i32], rows: &Range<usize>, mut report: impl FnMut([usize; 2], u32)) {
    let mut counts = Scratch::of::<u32>(rows.len().div_ceil(grid.sizes[ROWS]));
    for (key_piece, keys) in keys.chunks(grid.sizes[KEYS]).enumerate() {
        table::count_hits(keys, rows, grid.sizes[ROWS], 1, counts.elements());
        let each = counts.elements::<u32>().iter().enumerate();
        each.for_each(|(row_piece, &count)| report([row_piece, key_piece], count));
    }
}

pub struct Gather {
    /// The table and the keys, unless the gather is only asked for its cost.
    operands: Option<(Operand, StoredKeys)>,
    pub dtype: DType,
    pub keys: usize,
    pub rows: usize,
    pub width: usize,
}

impl Gather {
    /// For a lookup by run-time keys.
    pub fn of(operand: &Operand) -> Self {
        let (keys, lookup) = operand
            .run_time_keys()
            .zip(operand.lookup.as_ref())
            .expect("the operand is such a lookup");
        let table = Operand {
            lookup: None,
            ..operand.clone()
        };
        let rows = table.elements() / lookup.width;
        Self {
            dtype: table.var.dtype(),
            keys: keys.rows,
            rows,
            width: lookup.width,
            operands: Some((table, keys)),
        }
    }

    /// What the best way to look rows up would take.
    pub fn cost(builder: &Builder<'_>, dtype: DType, [keys, rows, width]: [usize; 3], index: &Index) -> Cost {
        let chip = builder.chip();
        if index.is_constant() || chip.target.is_indexed() {
            let each = keys.div_ceil(chip.tiles());
            return Cost::on(
                chip.tiles().min(keys),
                chip.target.exchange_cycles(each * width * dtype.size(), each),
            );
        }
        let gather = Self {
            operands: None,
            dtype,
            keys,
            rows,
            width,
        };
        let band = index.keys_so_far().and_then(|keys| builder.band_of(keys, rows));
        gather.least_cost(builder, band.filter(Band::is_narrow).as_ref())
    }

    /// About what it takes, by a split or by giving each tile all the rows that its keys may name.
    pub fn least_cost(&self, builder: &Builder<'_>, band: Option<&Band>) -> Cost {
        let chip = builder.chip();
        let local = |columns: usize| {
            let lanes = self.width.div_ceil(columns);
            let keys = self.keys.div_ceil((chip.tiles() / lanes).max(1));
            let rows = band.map_or(self.rows, |band| band.most_rows(keys));
            let bytes = rows * columns * self.dtype.size() + keys * size_of::<i32>();
            let cycles = chip.target.exchange_cycles(bytes, 0)
                + chip.compute_cycles(|meter| work(meter, self.dtype, keys, keys, columns));
            let vertices = lanes * self.keys.div_ceil(keys);
            Cost::of(vertices, chip.tiles(), cycles).needing(bytes).with(())
        };
        let splits = self.estimate(builder).into_iter().map(|split| split.cost.with(()));
        chip.choose(halvings(self.width).map(local).chain(splits)).cost
    }

    pub fn key_pattern(&self) -> Pattern {
        Pattern::dense([(Follow::Axis(KEYS), self.keys)]).at(self.operands.as_ref().map_or(0, |(_, keys)| keys.offset))
    }

    pub fn matrix(&self, axis: usize, rows: usize) -> Pattern {
        Pattern::dense([(Follow::Axis(axis), rows), (Follow::Axis(COLUMNS), self.width)])
    }

    /// The splits that are worth weighing, each with what its vertices take.
    pub fn splits(&self, chip: &Chip<'_>) -> impl Iterator<Item = Candidate<Grid>> {
        Split::candidates(self.keys, self.rows, self.width, chip.tiles()).map(move |split| self.split(chip, split))
    }

    pub fn split(&self, chip: &Chip<'_>, split: Split) -> Candidate<Grid> {
        let Self {
            dtype,
            keys,
            rows,
            width,
            ..
        } = *self;
        let row_bytes = split.columns * dtype.size();
        let own_rows = even_size(rows, split.rows, chip.table_buffer() / row_bytes);
        // More keys at a time would only save the start of a trip, and a full chip has better uses for the bytes.
        let spare = chip.buffer() / if chip.is_tight { 2 } else { 1 };
        let own_keys = even_size(keys, split.keys, spare / (2 * row_bytes + size_of::<i32>()));
        let sizes = [own_rows, own_keys, 1, split.columns];
        let lanes = Grid::new([1, keys, 1, width], sizes, chip.tiles() / split.rows)
            .with_lanes(KEYS, split.keys)
            .lanes;
        let shape = [rows, keys, 1, width];
        let grid = Grid { shape, sizes, lanes }.with_lanes(ROWS, split.rows);
        self.vertices(chip, grid, own_rows)
    }

    /// What a grid's vertices take, if each needs a buffer for this many rows of the table.
    fn vertices(&self, chip: &Chip<'_>, grid: Grid, brought_rows: usize) -> Candidate<Grid> {
        let [_, keys, _, columns] = grid.sizes;
        let hits = most_hits(keys, grid.pieces(ROWS) as f64);
        let cycles = chip.compute_cycles(|meter| work(meter, self.dtype, keys, hits, columns));
        let rows = keys * grid.lanes[ROWS].min(2) + brought_rows;
        Cost::of_grid(&grid, cycles)
            .needing(rows * columns * self.dtype.size() + keys * size_of::<i32>())
            .with(grid)
    }

    pub fn estimate(&self, builder: &Builder<'_>) -> Vec<Candidate<Grid>> {
        let chip = builder.chip();
        let target = chip.target;
        let Self { dtype, keys, .. } = *self;
        let table = self.matrix(ROWS, self.rows);
        let operands = match &self.operands {
            Some((own, keys)) if own.is_contiguous() => [
                builder.reading(own.var, table.at(own.view.offset)),
                builder.reading(keys.var, self.key_pattern()),
            ],
            _ => [
                builder.writing(dtype, self.rows * self.width, table),
                builder.writing(DType::I32, keys, self.key_pattern()),
            ],
        };
        let result = [builder.writing(dtype, keys * self.width, self.matrix(KEYS, keys))];
        let with_exchanges = |Candidate { plan: grid, cost }| {
            let cycles =
                exchange::estimate(target, &grid, &operands).cycles + fold_estimate(chip, &grid, &result, dtype).cycles;
            (cost + Cost::on(grid.tiles(), cycles)).with(grid)
        };
        let in_place = self.splits_in_place(chip, &operands[0]);
        self.splits(chip).chain(in_place).map(with_exchanges).collect()
    }

    /// The splits of a table that no buffer could hold, in which each vertex has its part already.
    fn splits_in_place(&self, chip: &Chip<'_>, table: &Transfer) -> Vec<Candidate<Grid>> {
        let bytes = self.rows * self.width * self.dtype.size();
        let with_columns = |columns: usize| {
            let lanes = (chip.tiles() / self.width.div_ceil(columns)).max(1);
            let sizes = [self.rows.div_ceil(lanes), self.keys, 1, columns];
            let grid = Grid::new([self.rows, self.keys, 1, self.width], sizes, chip.tiles());
            let is_in_place = table.own_cut(&grid).is_some() || table.anchor(&grid).is_some();
            is_in_place.then(|| self.vertices(chip, grid, 0))
        };
        let is_large = bytes > chip.tiles() * chip.table_buffer() / 2;
        halvings(self.width)
            .filter(|_| is_large)
            .filter_map(with_columns)
            .collect()
    }

    pub fn emit(&self, builder: &mut Builder<'_>, grid: Grid, parts: Parts) -> Var {
        let [rows, keys, _, columns] = grid.lanes;
        builder.note_plan(format!(
            "static gather: split into {keys} by keys, {rows} by rows, {columns} by columns and {} by time",
            grid.supersteps()
        ));
        let dtype = self.dtype;
        let elements = self.keys * self.width;
        let (table, stored_keys) = self.operands.clone().expect("a gather that is emitted has operands");
        let table = strided(builder, table.into(), &[self.rows, self.width], &[]);
        let strides = [table.view.axes[0].1, table.view.axes[1].1, 0, 0];
        let rows_of_table = Pattern {
            offset: table.view.offset,
            strides,
            ..self.matrix(ROWS, self.rows)
        };
        let mut operands = vec![builder.reading(stored_keys.var, self.key_pattern())];
        operands.extend((builder.chip().habits.lays_out_in_boxes).then(|| builder.reading(table.var, rows_of_table)));
        let site = builder.site(grid, &operands);
        let table = builder.route(table.var, rows_of_table, &site);
        let own_keys = builder.route(stored_keys.var, self.key_pattern(), &site);
        let keeps_parts = parts == Parts::Kept;
        let (picked, route) = if keeps_parts {
            let each_part = [
                (Follow::Piece(ROWS), rows),
                (Follow::Axis(KEYS), self.keys),
                (Follow::Axis(COLUMNS), self.width),
            ];
            let candidates = builder.variable("candidates", dtype, rows * elements, self.width);
            (candidates, Route::pattern(candidates, Pattern::dense(each_part)))
        } else {
            folded_result(builder, dtype, elements, self.matrix(KEYS, self.keys), &site)
        };

        let mut set = builder.step("gather in range", &site);
        let table = set.view(table);
        let own_keys = set.read::<i32>(own_keys);
        let merge = Fold {
            merge: Arc::new(table::merge_bits),
            price: Operation::Accumulate,
            grouping: Grouping::Free,
        };
        let out = if keeps_parts || grid.pieces(ROWS) == 1 {
            set.write_bytes(route)
        } else {
            set.fold(route, merge)
        };
        set.priced_by_count(move |meter, own| {
            let [_, keys, _, columns] = own.sizes;
            // Rows are cleared first, and parts that are kept are copied to a buffer that they are sent from.
            meter.charge(
                Operation::Copy,
                dtype,
                keys * columns * (usize::from(own.is_first) + usize::from(keeps_parts)),
            );
            work(meter, dtype, keys, own.count, columns);
        });
        set.expects_count(most_hits(grid.sizes[KEYS], grid.pieces(ROWS) as f64));
        set.foresees(stored_keys.var, move |all| {
            let mut counts = vec![0; grid.pieces(ROWS) * grid.pieces(KEYS)];
            let keys = &all[stored_keys.offset..][..stored_keys.rows];
            count_hits(&grid, keys, &(0..grid.shape[ROWS]), |[rows, keys], count| {
                counts[rows * grid.pieces(KEYS) + keys] = count;
            });
            counts
        });
        set.gangs([!keeps_parts, true, true, true]);
        set.run(move |tile| {
            let (keys, mut table, out) = (tile.read(own_keys), tile.view(table), tile.write(out));
            let [rows, ..] = tile.positions();
            if tile.is_first() {
                table.picks = Some(Picks {
                    keys,
                    first: rows.start as i32,
                });
                table.copy_to(out);
            } else {
                let mut packed = Scratch::new(table.region.len() * dtype.size());
                table.copy_to(&mut packed);
                table::gather(keys, &rows, &packed, out);
            }
            // Other columns have the same keys.
            if let [first_rows, first_keys, 0, 0] = tile.pieces().each_ref().map(|own| own.start) {
                count_hits(&grid, keys, &rows, |[rows, keys], count| {
                    tile.count([first_rows + rows, first_keys + keys], count as usize);
                });
            }
            Ok(())
        });
        picked
    }
}

/// The three-way split, as a way to store a lookup.
pub struct SplitGather;

impl Strategy<Store> for SplitGather {
    type Plan = Grid;

    fn estimate(&self, builder: &Builder<'_>, job: &Store) -> Vec<Candidate<Grid>> {
        Gather::of(job.lookup()).estimate(builder)
    }

    fn emit(&self, builder: &mut Builder<'_>, job: Store, grid: Grid) -> Var {
        Gather::of(job.lookup()).emit(builder, grid, Parts::Merged)
    }
}
