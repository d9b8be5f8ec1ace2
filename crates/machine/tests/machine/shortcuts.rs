//! The fast executor's shortcuts give the bits and cycles of the whole program. Each test counts the calls of its
//! vertex, to show that the shortcut was really taken.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::{cast_slice, cast_slice_mut};
use proptest::prelude::*;
use zellige_data::{DType, Operation, random};
use zellige_machine::{Fold, Follow, Grid, Grouping, Mapping, Pattern, Program, Route, Target, Var};

use crate::{both_executors, seeded};

const TILES: usize = 24;

fn with_input(dtype: DType, elements: usize) -> (Program, Var) {
    let mut program = Program::new(Target::bow().with_tiles(TILES));
    let input = program.input("input", dtype, elements);
    program.map(input, Mapping::even(elements, 1, TILES));
    (program, input)
}

/// The bits of floats of many sizes, whose sum depends on its order.
fn floats(seed: u64, count: usize) -> Vec<i32> {
    let draw = |at: usize| random::uniform(seed, at as u32);
    (0..count)
        .map(|at| ((draw(2 * at) - 0.5) * 1e4f32.powf(draw(2 * at + 1))).to_bits() as i32)
        .collect()
}

fn tiles(grid: &Grid) -> Arc<[usize]> {
    (0..grid.tiles()).collect()
}

/// Sums the rows of a matrix into a table by keys. The first axis of the grid is folded.
fn scatter(grid: Grid, keys: &[i32], calls: Arc<AtomicUsize>) -> Program {
    let [count, rows, _, width] = grid.shape;
    let (mut program, input) = with_input(DType::F32, count * width);
    let keys = program.constant("keys", DType::I32, zellige_data::Buffer::from_slice(keys).into());
    program.map(keys, Mapping::even(count, 1, 3));
    let table = program.mapped("table", DType::F32, Mapping::even(rows * width, 1, TILES));
    let matrix = |axis: usize| Pattern::dense([(Follow::Axis(axis), grid.shape[axis]), (Follow::Axis(3), width)]);
    let mut set = program.grid_set("scatter", grid, tiles(&grid));
    let members = set.read::<f32>(Route::pattern(input, matrix(0)));
    let keys = set.read::<i32>(Route::pattern(keys, Pattern::dense([(Follow::Axis(0), count)])));
    let merge = |totals: &mut [u8], part: &[u8]| {
        for (total, own) in cast_slice_mut::<u8, f32>(totals)
            .iter_mut()
            .zip(cast_slice::<u8, f32>(part))
        {
            *total += own;
        }
    };
    let fold = Fold {
        merge: Arc::new(merge),
        price: Operation::Accumulate,
        grouping: Grouping::Fixed,
    };
    let out = set.fold(Route::pattern(table, matrix(1)), fold);
    set.priced_by_count(|meter, work| meter.instructions(work.sizes[0] + 7 * work.count * work.sizes[3]));
    set.gangs([true; 4]);
    set.run(move |tile| {
        calls.fetch_add(1, Relaxed);
        let [_, rows, _, columns] = tile.positions();
        let totals: &mut [f32] = cast_slice_mut(tile.write(out));
        if tile.is_first() {
            totals.fill(0.0);
        }
        let keys = tile.read(keys);
        for (&key, member) in keys.iter().zip(tile.read(members).chunks(columns.len())) {
            if rows.contains(&(key as usize)) {
                let row = &mut totals[(key as usize - rows.start) * columns.len()..];
                row.iter_mut().zip(member).for_each(|(total, member)| *total += member);
            }
        }
        for (key_piece, keys) in tile.pieces()[0].clone().zip(keys.chunks(grid.sizes[0])) {
            for row_piece in tile.pieces()[1].clone() {
                let hits = keys.iter().filter(|&&key| key as usize / grid.sizes[1] == row_piece);
                tile.count([key_piece, row_piece], hits.count());
            }
        }
        Ok(())
    });
    program.output(table);
    program
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn a_gang_gives_what_its_vertices_would(
        shape in [8..40usize, 1..4, 1..5, 4..30],
        sizes in [1..4usize, 1..4, 1..5, 1..9],
        seed: u64,
    ) {
        let grid = Grid::new(shape, sizes, TILES);
        let elements = shape.iter().product();
        let (mut program, input) = with_input(DType::I32, elements);
        let result = program.mapped("result", DType::I32, Mapping::even(elements, 1, 5));
        let backwards = Pattern::dense([3, 2, 1, 0].map(|axis| (Follow::Axis(axis), shape[axis])));
        let mut transposed = Pattern::own_box(shape);
        transposed.strides = std::array::from_fn(|axis| backwards.strides[3 - axis]);
        let calls = Arc::new(AtomicUsize::new(0));
        let counted = calls.clone();
        let mut set = program.grid_set("transpose", grid, tiles(&grid));
        let from = set.read::<i32>(Route::pattern(input, transposed));
        let to = set.write::<i32>(Route::pattern(result, Pattern::own_box(shape)));
        set.priced(|meter, work| meter.instructions(work.sizes.iter().product()));
        set.gangs([true; 4]);
        set.run(move |tile| {
            counted.fetch_add(1, Relaxed);
            tile.write(to).iter_mut().zip(tile.read(from)).for_each(|(to, from)| *to = from.wrapping_mul(3));
            Ok(())
        });
        program.output(result);
        both_executors(&program, &floats(seed, elements));
        prop_assert!(calls.load(Relaxed) < 2 * grid.vertices());
    }

    #[test]
    fn parts_that_are_folded_as_they_appear_round_as_the_program_does(
        count in 4..60usize,
        rows in 4..200usize,
        width in 1..6usize,
        lanes in 1..5usize,
        trips in 1..3usize,
        seed: u64,
    ) {
        let shape = [count, rows, 1, width];
        let sizes = [count.div_ceil(lanes * trips), rows.div_ceil(3), 1, width.div_ceil(2)];
        let grid = Grid::new(shape, sizes, TILES).with_lanes(0, lanes);
        let keys: Vec<i32> = (0..count as u64).map(|at| (random::key(seed, at) % rows as u64) as i32).collect();
        let calls = Arc::new(AtomicUsize::new(0));
        let members = floats(seed, count * width);
        let outputs = both_executors(&scatter(grid, &keys, calls.clone()), &members);
        prop_assert!(calls.load(Relaxed) < 2 * grid.vertices());
        let mut exact = vec![0.0; rows * width];
        for (at, &member) in members.iter().enumerate() {
            exact[keys[at / width] as usize * width + at % width] += f64::from(f32::from_bits(member as u32));
        }
        for (&got, exact) in outputs[0].iter().zip(exact) {
            prop_assert!((f64::from(f32::from_bits(got as u32)) - exact).abs() < 0.01);
        }
    }

    /// Each pair of tiles swaps and mixes its elements in every trip, and no two pairs meet.
    #[test]
    fn groups_that_run_a_loop_apart_give_what_supersteps_would(pairs in 2..12usize, trips in 2..40usize, seed: u64) {
        let elements = 2 * pairs;
        let (mut program, input) = with_input(DType::I32, elements);
        let state = program.mapped("state", DType::I32, Mapping::even(elements, 1, elements));
        let tiles = Vec::from_iter(0..elements);
        let own = program.shards(state);
        let mut set = program.compute_set("start", &tiles);
        set.fetch(Route::spans(input, tiles.iter().map(|&tile| tile..tile + 1)), own.clone());
        set.exchange();
        let order = Arc::new(std::sync::Mutex::new(Vec::new()));
        let seen = order.clone();
        program.repeat(trips, |program| {
            let mut set = program.compute_set("mix", &tiles);
            let other = set.read::<i32>(Route::spans(state, tiles.iter().map(|tile| tile ^ 1..(tile ^ 1) + 1)));
            let own = set.update::<i32>(own);
            set.run(move |tile| {
                seen.lock().unwrap().push(tile.index());
                let own = &mut tile.write(own)[0];
                *own = own.wrapping_mul(31).wrapping_add(tile.read(other)[0]);
                tile.meter.instructions(*own as usize % 500);
                Ok(())
            });
        });
        program.output(state);
        both_executors(&program, &floats(seed, elements));
        let order = order.lock().unwrap();
        let (fast, checked) = order.split_at(order.len() / 2);
        prop_assert_ne!(fast, checked);
    }
}
