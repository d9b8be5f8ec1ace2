//! Each tile writes the rows whose keys fall in its part of a table, over that part where it can.

use zellige_data::{AXES, Operation};
use zellige_kernels::table;
use zellige_machine::{Follow, Grid, Mapping, Meter, Pattern, Route, Var};

use super::gather::{COLUMNS, KEYS, ROWS, count_hits, work};
use super::most_hits;
use crate::builder::{Builder, Site};
use crate::formula::StoredKeys;
use crate::planning::cuts::{even_size, halvings, pieces};
use crate::planning::exchange::{self, Transfer};
use crate::planning::{Candidate, Cost};

pub struct Put {
    pub table: Var,
    /// A row for each key.
    pub rows: Var,
    pub keys: StoredKeys,
    /// Nothing reads the table afterwards, so the result can take its memory.
    pub is_last_reader: bool,
}

impl Put {
    pub fn lower(self, builder: &mut Builder<'_>) -> Var {
        let best = builder.chip().choose(self.plans(builder));
        builder.expecting(best.cost, |builder| self.emit(builder, best.plan))
    }

    fn width(&self) -> usize {
        self.rows.elements() / self.keys.rows
    }

    fn shape(&self) -> [usize; AXES] {
        [self.table.elements() / self.width(), self.keys.rows, 1, self.width()]
    }

    fn matrix(&self, axis: usize) -> Pattern {
        Pattern::dense([axis, COLUMNS].map(|axis| (Follow::Axis(axis), self.shape()[axis])))
    }

    /// The table, the rows and the keys.
    fn operands(&self, builder: &Builder<'_>, first_key: usize) -> [Transfer; 3] {
        let keys = Pattern::dense([(Follow::Axis(KEYS), self.keys.rows)]);
        [
            builder.reading(self.table, self.matrix(ROWS)),
            builder.reading(self.rows, self.matrix(KEYS).at(first_key * self.width())),
            builder.reading(self.keys.var, keys.at(self.keys.offset + first_key)),
        ]
    }

    /// The grids of a first step. A tile gets its columns of every key's row, so many keys take several steps.
    fn plans(&self, builder: &Builder<'_>) -> Vec<Candidate<Grid>> {
        let (chip, dtype, operands) = (builder.chip(), self.table.dtype(), self.operands(builder, 0));
        let [rows, keys, _, width] = self.shape();
        let moved = halvings(width).map(|columns| {
            let lanes = (chip.tiles() / width.div_ceil(columns)).max(1);
            let most_rows = chip.buffer() / 2 / (columns * dtype.size());
            [even_size(rows, lanes, most_rows), keys, 1, columns]
        });
        let candidate = |mut sizes: [usize; AXES]| {
            sizes[KEYS] = even_size(
                keys,
                1,
                chip.buffer() / (sizes[COLUMNS] * dtype.size() + size_of::<i32>()),
            );
            let grid = Grid::new([rows, sizes[KEYS], 1, width], sizes, chip.tiles());
            let fetch = exchange::estimate(chip.target, &grid, &operands);
            let hits = most_hits(sizes[KEYS], grid.pieces(ROWS) as f64);
            let step = chip.step(&grid, fetch, |meter| {
                work(meter, dtype, sizes[KEYS], hits, sizes[COLUMNS])
            });
            let back = exchange::estimate(chip.target, &grid, &operands[..1]);
            let cost = (step + Cost::on(grid.tiles(), back.cycles)).times(keys.div_ceil(sizes[KEYS]));
            cost.needing(fetch.bytes + back.bytes).with(grid)
        };
        let lying = operands[0].lying(self.shape());
        lying.into_iter().chain(moved).map(candidate).collect()
    }

    fn emit(&self, builder: &mut Builder<'_>, grid: Grid) -> Var {
        let (dtype, elements, name) = (self.table.dtype(), self.table.elements(), builder.name());
        builder.note_plan(format!(
            "put: split into {} by rows, {} by columns and {} by time",
            grid.lanes[ROWS],
            grid.lanes[COLUMNS],
            grid.supersteps() * self.keys.rows.div_ceil(grid.sizes[KEYS])
        ));
        let tiles = builder.site(grid, &self.operands(builder, 0)).tiles;
        let mut site = Site { grid, tiles };
        builder.route(self.table, self.matrix(ROWS), &site);
        let result = match builder.mapping(self.table).is_some_and(Mapping::is_streamed) {
            true => builder.streamed(&name, dtype, elements),
            false => {
                let result = builder.program().variable(&name, dtype, elements);
                builder.map_like(result, self.table);
                result
            }
        };
        for keys in pieces(0..self.keys.rows, grid.sizes[KEYS]) {
            (site.grid.shape[KEYS], site.grid.sizes[KEYS]) = (keys.len(), keys.len());
            self.add_step(builder, &site, keys.start, result);
        }
        builder.watch(result);
        result
    }

    /// The first step makes the result of the table, and the others change that.
    fn add_step(&self, builder: &mut Builder<'_>, site: &Site, first_key: usize, result: Var) {
        let (grid, dtype) = (site.grid, self.table.dtype());
        let [table, rows, keys] = self.operands(builder, first_key).map(|operand| operand.pattern);
        let (rows, keys) = (
            builder.route(self.rows, rows, site),
            builder.route(self.keys.var, keys, site),
        );
        let in_place = builder.chip().passes.in_place;
        let copies = first_key == 0 && !(in_place && self.is_last_reader);

        let mut set = builder.step("put rows", site);
        let old = (first_key == 0).then(|| set.view(Route::pattern(self.table, table)));
        let (rows, keys) = (set.read_bytes(rows), set.read::<i32>(keys));
        let out = match old {
            Some(_) => set.write_bytes(Route::pattern(result, table)),
            None => set.update_bytes(Route::pattern(result, table)),
        };
        if let Some(old) = old.filter(|_| in_place) {
            set.may_overwrite(out, &[old]);
        }
        set.priced_by_count(move |meter: &mut Meter, own| {
            let [rows, keys, _, columns] = own.sizes;
            meter.charge(Operation::Copy, dtype, usize::from(copies) * rows * columns);
            work(meter, dtype, keys, own.count, columns);
        });
        set.expects_count(most_hits(grid.sizes[KEYS], grid.pieces(ROWS) as f64));
        let own_keys = self.keys.offset + first_key..self.keys.offset + first_key + grid.shape[KEYS];
        set.foresees(self.keys.var, move |all| {
            let mut counts = vec![0; grid.pieces(ROWS)];
            let all_rows = 0..grid.shape[ROWS];
            count_hits(&grid, &all[own_keys.clone()], &all_rows, |[rows, _], count| {
                counts[rows] = count
            });
            counts
        });
        set.gangs([true; AXES]);
        set.run(move |tile| {
            let (keys, out, [own_rows, ..]) = (tile.read(keys), tile.write(out), tile.positions());
            old.into_iter().for_each(|old| tile.view(old).copy_to(out));
            table::put(keys, &own_rows, tile.read(rows), out);
            // Other columns have the same keys.
            if let [first_rows, _, _, 0] = tile.pieces().each_ref().map(|own| own.start) {
                count_hits(&grid, keys, &own_rows, |[rows, _], count| {
                    tile.count([first_rows + rows, 0], count as usize);
                });
            }
            Ok(())
        });
    }
}
