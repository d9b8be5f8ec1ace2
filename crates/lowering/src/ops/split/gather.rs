//! Each tile copies the rows that fall in its part of the table, and leaves zeros for the others.

use std::sync::Arc;

use zellige_data::{AXES, DType, Operation, Picks};
use zellige_kernels::{Scratch, table};
use zellige_machine::{Fold, Follow, Grid, Grouping, Meter, Pattern, Route, Var};

use super::{Split, count_hits, fold_estimate, folded_result, most_hits, vectors};
use crate::builder::{Builder, Site};
use crate::formula::{Operand, StoredKeys};
use crate::ops::elementwise::strided;
use crate::planning::cuts::even_size;
use crate::planning::exchange;
use crate::planning::{Candidate, Cost};

/// The axes of the grid.
const ROWS: usize = 0;
const KEYS: usize = 1;
const COLUMNS: usize = 3;

pub type Plan = Grid;

/// The library's estimate. The workers share the keys.
fn work(meter: &mut Meter, keys: usize, hits: usize, vectors: usize) {
    const FIXED: usize = 30;
    const HIT: usize = 19;
    const MISS: usize = 8;
    meter.serial_instructions(FIXED);
    meter.instructions(hits * (HIT + 2 * vectors) + (keys - hits) * MISS);
}

pub struct Gather {
    /// The table and the keys, unless the gather is only asked for its cost.
    operands: Option<(Operand, StoredKeys)>,
    dtype: DType,
    keys: usize,
    rows: usize,
    width: usize,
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
    pub fn cost(builder: &Builder<'_>, dtype: DType, [keys, rows, width]: [usize; 3], is_constant: bool) -> Cost {
        let chip = builder.chip();
        if !chip.follows_library() && (is_constant || chip.target.is_indexed()) {
            let each = keys.div_ceil(chip.tiles());
            return Cost::on(
                chip.tiles().min(keys),
                chip.target.exchange_cycles(each * width * dtype.size(), each),
            );
        }
        chip.choose(
            Self {
                operands: None,
                dtype,
                keys,
                rows,
                width,
            }
            .estimate(builder),
        )
        .cost
    }

    fn key_pattern(&self) -> Pattern {
        Pattern::dense([(Follow::Axis(KEYS), self.keys)]).at(self.operands.as_ref().map_or(0, |(_, keys)| keys.offset))
    }

    fn matrix(&self, axis: usize, rows: usize) -> Pattern {
        Pattern::dense([(Follow::Axis(axis), rows), (Follow::Axis(COLUMNS), self.width)])
    }

    /// The library keeps every part's candidates, and chooses among them in a step of its own.
    fn has_second_stage(builder: &Builder<'_>, grid: &Grid) -> bool {
        builder.chip().follows_library() && grid.lanes[ROWS] > 1 && grid.trips(ROWS) == 1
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
        let candidate = |split: Split| {
            let row_bytes = split.columns * dtype.size();
            let own_keys = even_size(keys, split.keys, chip.budget / (row_bytes + size_of::<i32>()));
            let own_rows = even_size(self.rows, split.rows, chip.budget / row_bytes);
            let sizes = [own_rows, own_keys, 1, split.columns];
            let lanes = Grid::new([1, keys, 1, self.width], sizes, chip.tiles() / split.rows)
                .with_lanes(KEYS, split.keys)
                .lanes;
            let grid = Grid {
                shape: [self.rows, keys, 1, self.width],
                sizes,
                lanes,
            }
            .with_lanes(ROWS, split.rows);
            let hits = most_hits(own_keys, grid.pieces(ROWS));
            let compute = grid.supersteps() as f64
                * chip.compute_cycles(|meter| work(meter, own_keys, hits, vectors(dtype, split.columns)));
            let picked = own_keys * row_bytes;
            let cycles = if chip.follows_library() {
                // The library reckons with the vertices' own bytes alone.
                let parts = grid.lanes[ROWS];
                let choosing = if parts > 1 {
                    target.transfer_cycles(parts * (keys * self.width * dtype.size()).div_ceil(chip.tiles()), parts)
                } else {
                    0.0
                };
                grid.supersteps() as f64 * target.exchange_cycles(own_rows * row_bytes + size_of::<i32>() * own_keys, 0)
                    + grid.trips(KEYS) as f64 * target.exchange_cycles(picked, 0)
                    + choosing
            } else {
                exchange::estimate(target, &grid, &operands).cycles + fold_estimate(chip, &grid, &result, dtype).cycles
            };
            Cost::on(grid.tiles(), compute + cycles)
                .crowded(picked * grid.lanes[ROWS].min(2) + own_rows * row_bytes, 2 * chip.budget)
                .with(grid)
        };
        Split::candidates(keys, self.rows, self.width, chip.tiles())
            .map(candidate)
            .collect()
    }

    pub fn emit(self, builder: &mut Builder<'_>, grid: Grid) -> Var {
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
        let site = builder.site(grid, &[builder.reading(stored_keys.var, self.key_pattern())]);
        let table = builder.route(
            table.var,
            Pattern {
                offset: table.view.offset,
                strides,
                ..self.matrix(ROWS, self.rows)
            },
            &site,
        );
        let own_keys = builder.route(stored_keys.var, self.key_pattern(), &site);
        let has_second_stage = Self::has_second_stage(builder, &grid);
        let (picked, route) = if has_second_stage {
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
            touched: None,
        };
        let out = if has_second_stage || grid.pieces(ROWS) == 1 {
            set.write_bytes(route)
        } else {
            set.fold(route, merge)
        };
        set.priced_by_count(move |meter, own| {
            let [_, keys, _, columns] = own.sizes;
            // Rows are cleared first, and the library copies candidates to a buffer that it sends from.
            meter.charge(
                Operation::Copy,
                dtype,
                keys * columns * (usize::from(own.is_first) + usize::from(has_second_stage)),
            );
            work(meter, keys, own.count, vectors(dtype, columns));
        });
        set.gangs([!has_second_stage, true, true, true]);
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
            count_hits(tile, &grid, [KEYS, ROWS], keys, &rows);
            Ok(())
        });
        if has_second_stage {
            self.choose_candidates(builder, picked, stored_keys, &grid)
        } else {
            picked
        }
    }

    /// Each part of the table left a candidate for each key. This keeps that of the part that holds the key's row.
    fn choose_candidates(
        &self,
        builder: &mut Builder<'_>,
        candidates: Var,
        stored_keys: StoredKeys,
        split: &Grid,
    ) -> Var {
        let (dtype, keys, width, parts) = (self.dtype, self.keys, self.width, split.lanes[ROWS]);
        let part_of_key = self.divide_keys(builder, stored_keys, split.sizes[ROWS]);
        let chip = builder.chip();
        let size = (keys * width)
            .div_ceil(chip.tiles())
            .min(chip.budget / (parts * dtype.size()))
            .max(1);
        let grid = Grid::new([1, keys, 1, width], [1, size.div_ceil(width), 1, size], chip.tiles());
        let site = builder.site(grid, &[]);
        let own_parts = builder.route(part_of_key, self.key_pattern().at(0), &site);
        let all = Pattern::dense([
            (Follow::Whole(parts), parts),
            (Follow::Axis(KEYS), keys),
            (Follow::Axis(COLUMNS), width),
        ]);
        let (chosen, route) = builder.result(&builder.name(), dtype, keys * width, self.matrix(KEYS, keys), &site);
        let mut set = builder.step("choose candidates", &site);
        let own_parts = set.read::<i32>(own_parts);
        let all = set.view(Route::pattern(candidates, all));
        let out = set.write_bytes(route);
        set.priced(move |meter, own| {
            work(
                meter,
                own.sizes[KEYS],
                own.sizes[KEYS],
                vectors(dtype, own.sizes[COLUMNS]),
            )
        });
        set.gangs([true; AXES]);
        set.run(move |tile| {
            let all = tile.view(all);
            let columns = all.shape()[2];
            for (nth, (&part, out)) in tile
                .read(own_parts)
                .iter()
                .zip(tile.write(out).chunks_exact_mut(columns * dtype.size()))
                .enumerate()
            {
                let part = part.max(0) as usize;
                all.part(&[part..part + 1, nth..nth + 1, 0..columns, 0..1]).copy_to(out);
            }
            Ok(())
        });
        chosen
    }

    /// The part of the table that each key is in.
    fn divide_keys(&self, builder: &mut Builder<'_>, stored_keys: StoredKeys, rows_each: usize) -> Var {
        let chip = builder.chip();
        let size = even_size(self.keys, chip.tiles(), chip.budget / size_of::<u64>());
        let grid = Grid::new([1, self.keys, 1, 1], [1, size, 1, 1], chip.tiles());
        let site: Site = builder.site(grid, &[builder.reading(stored_keys.var, self.key_pattern())]);
        let keys = builder.route(stored_keys.var, self.key_pattern(), &site);
        let (parts, route) = builder.result("table parts", DType::I32, self.keys, self.key_pattern().at(0), &site);
        let mut set = builder.step("divide keys", &site);
        let keys = set.read::<i32>(keys);
        let out = set.write::<i32>(route);
        set.priced(|meter, own| meter.integer_divisions(own.sizes[KEYS]));
        set.gangs([true; AXES]);
        set.run(move |tile| {
            tile.write(out)
                .iter_mut()
                .zip(tile.read(keys))
                .for_each(|(part, key)| *part = key / rows_each as i32);
            Ok(())
        });
        parts
    }
}
