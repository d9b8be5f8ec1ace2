//! The library's gather. If the table is split, it keeps every part's candidates, and chooses in a second stage.

use zellige_data::{AXES, DType};
use zellige_machine::{Follow, Grid, Pattern, Route, Var};

use super::embedding;
use crate::builder::{Builder, Site};
use crate::formula::{Operand, StoredKeys};
use crate::ops::split::gather::{COLUMNS, Gather, KEYS, Parts, ROWS, work};
use crate::planning::cuts::even_size;
use crate::planning::{Candidate, Chip, Cost};

pub fn multi_slice(builder: &mut Builder<'_>, lookup: &Operand) -> Var {
    let gather = Gather::of(lookup);
    if builder.program().is_resident(lookup.var) {
        let sizes = [gather.keys, gather.rows, gather.width];
        let split = embedding::plan(builder.chip().tiles(), gather.dtype, sizes);
        builder.keep_table_plan(sizes, split);
        let grid = gather.split(builder.chip(), split).plan;
        return builder.in_boxes(|builder| emit(&gather, builder, lookup, grid));
    }
    let chip = builder.chip();
    let with_exchanges = |Candidate { plan: grid, cost }| (cost + exchanges(chip, &gather, &grid)).with(grid);
    let grid = chip.choose(gather.splits(chip).map(with_exchanges)).plan;
    emit(&gather, builder, lookup, grid)
}

fn emit(gather: &Gather, builder: &mut Builder<'_>, lookup: &Operand, grid: Grid) -> Var {
    if grid.lanes[ROWS] == 1 || grid.trips(ROWS) > 1 {
        return gather.emit(builder, grid, Parts::Merged);
    }
    let candidates = gather.emit(builder, grid, Parts::Kept);
    let keys = lookup.run_time_keys().expect("the library knows no constant index");
    choose_candidates(gather, builder, candidates, keys, &grid)
}

/// The library's planner reckons with the vertices' own bytes alone.
fn exchanges(chip: &Chip<'_>, gather: &Gather, grid: &Grid) -> Cost {
    let target = chip.target;
    let [rows, keys, _, columns] = grid.sizes;
    let row_bytes = columns * gather.dtype.size();
    let each_candidate = (gather.keys * gather.width * gather.dtype.size()).div_ceil(chip.tiles());
    let choosing = match grid.lanes[ROWS] {
        1 => 0.0,
        parts => target.transfer_cycles(parts * each_candidate, parts),
    };
    let bringing = grid.supersteps() as f64 * target.exchange_cycles(rows * row_bytes + size_of::<i32>() * keys, 0);
    let sending = grid.trips(KEYS) as f64 * target.exchange_cycles(keys * row_bytes, 0);
    Cost::on(grid.tiles(), bringing + sending + choosing)
}

/// Each part of the table left a candidate for each key. This keeps that of the part that holds the key's row.
fn choose_candidates(
    gather: &Gather,
    builder: &mut Builder<'_>,
    candidates: Var,
    stored_keys: StoredKeys,
    split: &Grid,
) -> Var {
    let (dtype, keys, width, parts) = (gather.dtype, gather.keys, gather.width, split.lanes[ROWS]);
    let part_of_key = divide_keys(gather, builder, stored_keys, split.sizes[ROWS]);
    let chip = builder.chip();
    let size = (keys * width)
        .div_ceil(chip.tiles())
        .min(chip.buffer() / (parts * dtype.size()))
        .max(1);
    let grid = Grid::new([1, keys, 1, width], [1, size.div_ceil(width), 1, size], chip.tiles());
    let site = builder.site(grid, &[]);
    let own_parts = builder.route(part_of_key, gather.key_pattern().at(0), &site);
    let all = Pattern::dense([
        (Follow::Whole(parts), parts),
        (Follow::Axis(KEYS), keys),
        (Follow::Axis(COLUMNS), width),
    ]);
    let (chosen, route) = builder.result(&builder.name(), dtype, keys * width, gather.matrix(KEYS, keys), &site);
    let mut set = builder.step("choose candidates", &site);
    let own_parts = set.read::<i32>(own_parts);
    let all = set.view(Route::pattern(candidates, all));
    let out = set.write_bytes(route);
    set.priced(move |meter, own| work(meter, dtype, own.sizes[KEYS], own.sizes[KEYS], own.sizes[COLUMNS]));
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
fn divide_keys(gather: &Gather, builder: &mut Builder<'_>, stored_keys: StoredKeys, rows_each: usize) -> Var {
    let chip = builder.chip();
    let size = even_size(gather.keys, chip.tiles(), chip.buffer() / size_of::<u64>());
    let grid = Grid::new([1, gather.keys, 1, 1], [1, size, 1, 1], chip.tiles());
    let site: Site = builder.site(grid, &[builder.reading(stored_keys.var, gather.key_pattern())]);
    let keys = builder.route(stored_keys.var, gather.key_pattern(), &site);
    let (parts, route) = builder.result(
        "table parts",
        DType::I32,
        gather.keys,
        gather.key_pattern().at(0),
        &site,
    );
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
