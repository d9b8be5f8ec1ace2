//! Turns segment bounds into a key for each position: the number of bounds up to it, less one.

use std::sync::Arc;

use zellige_data::{Binary, DType, Operation, Reduction};
use zellige_kernels::table;
use zellige_machine::{Fold, Follow, Grid, Grouping, Meter, Pattern, SKIP};

use crate::builder::Builder;
use crate::formula::{Formula, StoredKeys};
use crate::ops::split::{fold_estimate, folded_result};
use crate::planning::cuts::{even_size, ladder};
use crate::planning::{Candidate, Cost, exchange};

/// The instructions for each step of a binary search, and for each bound that ends a stretch of positions.
pub const SEARCH_STEP: usize = 4;
pub const BOUND_STEP: usize = 6;

/// Checked bounds, for some lines of `len` positions.
#[derive(Clone, Copy)]
pub struct Bounds {
    pub entries: StoredKeys,
    pub lines: usize,
    pub len: usize,
}

impl Bounds {
    fn per_line(&self) -> usize {
        self.entries.rows / self.lines
    }

    fn patterns(&self) -> [Pattern; 2] {
        let lines = (Follow::Axis(1), self.lines);
        [
            Pattern::dense([lines, (Follow::Axis(0), self.per_line())]).at(self.entries.offset),
            Pattern::dense([lines, (Follow::Axis(2), self.len)]),
        ]
    }

    /// The grid has the bounds, the lines and the positions.
    pub fn plan_keys(&self, builder: &Builder<'_>) -> Candidate<Grid> {
        let chip = builder.chip();
        let [entries, positions] = self.patterns();
        let operands = [builder.reading(self.entries.var, entries)];
        let result = [builder.writing(DType::I32, self.lines * self.len, positions)];
        let most = chip.buffer() / size_of::<i32>();
        let candidates = ladder(chip.tiles().min(self.lines * self.len)).map(|tiles| {
            let lines = even_size(self.lines, tiles, most / self.len.max(self.per_line()));
            let sizes = [
                even_size(self.per_line(), 1, most),
                lines,
                even_size(self.len, (tiles / self.lines).max(1), most),
                1,
            ];
            let grid = Grid::new([self.per_line(), self.lines, self.len, 1], sizes, tiles).with_lanes(0, 1);
            let compute = grid.supersteps() as f64 * chip.compute_cycles(|meter| work(meter, sizes));
            let exchanges = exchange::estimate(chip.target, &grid, &operands).cycles
                + fold_estimate(chip, &grid, &result, DType::I32).cycles;
            Cost::on(grid.tiles(), compute + exchanges).with(grid)
        });
        chip.choose(candidates)
    }
}

/// Each position takes a comparison with the next bound and an add.
fn work(meter: &mut Meter, [entries, lines, positions, _]: [usize; 4]) {
    meter.instructions(lines * (SEARCH_STEP * entries.next_power_of_two().ilog2() as usize + BOUND_STEP * positions));
}

/// -1 for a position that no segment covers.
pub fn to_keys(builder: &mut Builder<'_>, bounds: &Bounds) -> Formula {
    let [entries, positions] = bounds.patterns();
    let grid = bounds.plan_keys(builder).plan;
    let site = builder.site(grid, &[]);
    let entries = builder.route(bounds.entries.var, entries, &site);
    let (counts, route) = folded_result(builder, DType::I32, bounds.lines * bounds.len, positions, &site);
    let mut set = builder.step("count bounds", &site);
    let entries = set.read::<i32>(entries);
    let merge = Arc::new(|totals: &mut [u8], part: &[u8]| table::merge(Reduction::Sum, DType::I32, totals, part));
    let out = set.fold(
        route,
        Fold {
            merge,
            price: Operation::Accumulate,
            grouping: Grouping::Free,
        },
    );
    set.priced(|meter, own| work(meter, own.sizes));
    set.gangs([true; 4]);
    set.run(move |tile| {
        let [own_entries, _, positions, _] = tile.positions();
        let counts: &mut [i32] = bytemuck::cast_slice_mut(tile.write(out));
        if tile.is_first() {
            counts.fill(0);
        }
        for (entries, counts) in tile
            .read(entries)
            .chunks_exact(own_entries.len())
            .zip(counts.chunks_exact_mut(positions.len()))
        {
            let mut passed = entries.partition_point(|&bound| bound as usize <= positions.start);
            let mut done = 0;
            while done < counts.len() {
                let end = entries.get(passed).map_or(counts.len(), |&bound| {
                    counts.len().min(bound as usize - positions.start)
                });
                counts[done..end].iter_mut().for_each(|count| *count += passed as i32);
                done = end;
                passed += 1;
            }
        }
        Ok(())
    });
    let counts = Formula::from(counts);
    let is_covered = counts.clone().with(Binary::Lt, bounds.per_line() as f64);
    let outside = counts.like(SKIP.into());
    counts.with(Binary::Sub, 1.0).select(is_covered, outside)
}
