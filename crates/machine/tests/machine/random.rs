//! Both executors give the same bits and costs on random programs.

use proptest::prelude::*;

use zellige_data::{DType, Layout, random};
use zellige_machine::{Block, Mapping, Program, Route, SKIP, Target, Var};

use crate::{both_executors, seeded};

/// Every variable is a square matrix.
const SIDE: usize = 12;

#[derive(Clone, Debug)]
struct Step {
    /// Positions among the variables so far. The result is new if it is past them.
    source: usize,
    result: usize,
    /// How the source is read, and how the result is written.
    get: u8,
    put: u8,
    block: [usize; 2],
    tiles: usize,
    times: usize,
    seed: u64,
}

fn steps() -> impl Strategy<Value = Step> {
    (
        0..9usize,
        0..9usize,
        0..4u8,
        0..3u8,
        [1..=SIDE, 1..=SIDE],
        1..150usize,
        1..3usize,
        any::<u64>(),
    )
        .prop_map(|(source, result, get, put, block, tiles, times, seed)| Step {
            source,
            result,
            get,
            put,
            block,
            tiles,
            times,
            seed,
        })
}

fn add(program: &mut Program, vars: &mut Vec<Var>, step: &Step) {
    let cuts = |size: usize| (0..SIDE).step_by(size).map(move |start| start..SIDE.min(start + size));
    let blocks: Vec<Block> = cuts(step.block[0])
        .flat_map(|rows| {
            cuts(step.block[1]).map(move |columns| Block {
                rows: rows.clone(),
                columns,
            })
        })
        .collect();
    let (source, is_new) = (vars[step.source % vars.len()], step.result >= vars.len());
    if is_new {
        vars.push(program.mapped("matrix", DType::I32, Mapping::even(SIDE * SIDE, 1, step.tiles)));
    }
    let result = vars[step.result.min(vars.len() - 1)];
    // Several supersteps of one step cannot read what they write.
    let tiles = if source == result { blocks.len() } else { step.tiles };
    let draw = |row: usize| (random::key(step.seed, row as u64) % (SIDE as u64 + 1)) as i32 + SKIP;
    let gets: Vec<i32> = (0..SIDE).map(draw).collect();
    let puts: Vec<i32> = (0..SIDE)
        .map(|row| {
            if draw(row) == SKIP && !is_new {
                SKIP
            } else {
                (row * 5 % SIDE) as i32
            }
        })
        .collect();
    let [get_table, put_table] = [&gets, &puts].map(|rows| {
        let table = program.constant("table", DType::I32, zellige_data::Buffer::from_slice(rows).into());
        program.map(table, Mapping::even(SIDE, 1, 3));
        Route::spans(table, blocks.iter().map(|_| 0..SIDE))
    });
    program.repeat(step.times, |program| {
        let mut set = program.compute_set(
            "mix",
            &(0..blocks.len()).map(|vertex| vertex % tiles).collect::<Vec<_>>(),
        );
        let [from, to] = [source, result].map(|var| Route::blocks(var, SIDE, blocks.clone()));
        let from = match step.get {
            0 => from,
            1 => from.of_view(&Layout::dense(&[SIDE, SIDE]).permuted(&[1, 0])),
            2 => from.listed(gets.into()),
            _ => from.indexed(set.read::<i32>(get_table).table()),
        };
        let (from, updates) = (set.read::<i32>(from), step.put == 0 && !is_new);
        let to = match step.put {
            0 if updates => set.update::<i32>(to),
            0 | 1 => set.write(to.listed(puts.into())),
            _ => {
                let table = set.read::<i32>(put_table).table();
                set.write(to.indexed(table))
            }
        };
        set.run(move |tile| {
            for (out, value) in tile.write(to).iter_mut().zip(tile.read(from)) {
                *out = value.wrapping_mul(31).wrapping_add(if updates { *out } else { 1 });
                tile.meter.instructions(*out as usize % 2000);
            }
            Ok(())
        });
    });
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn fast_equals_checked(steps in prop::collection::vec(steps(), 1..8)) {
        let mut program = Program::new(Target::mk2_indexed().with_tile_bytes(16_384));
        let mut vars = vec![program.input("input", DType::I32, SIDE * SIDE)];
        program.map(vars[0], Mapping::even(SIDE * SIDE, 1, 7));
        steps.iter().for_each(|step| add(&mut program, &mut vars, step));
        vars.iter().rev().step_by(2).for_each(|&var| program.output(var));
        both_executors(&program, &Vec::from_iter(0..(SIDE * SIDE) as i32));
    }
}
