//! Safe code that misuses the machine can neither corrupt memory nor read what an earlier run left.

use std::sync::{Arc, Mutex};

use zellige_data::{Buffer, DType};
use zellige_machine::{Block, Error, Executable, Executor, Fault, Mapping, Program, Route, RunOptions, Target};

use crate::{like_input, run, with_input};

const EXECUTORS: [Executor; 2] = [Executor::Fast, Executor::Checked];

#[test]
fn an_output_that_a_vertex_leaves_unwritten_does_not_show_the_run_before() {
    let (mut program, input) = with_input(Target::bow());
    let kept = like_input(&mut program);
    let result = like_input(&mut program);
    for (from, to) in [(input, kept), (kept, result)] {
        let from = program.shards(from);
        let to = program.shards(to);
        let mut set = program.compute_set("copy unless negative", &[0, 1]);
        let from = set.read::<i32>(from);
        let to = set.write::<i32>(to);
        set.run(move |tile| {
            if tile.read(from)[0] > 0 {
                tile.write(to).copy_from_slice(tile.read(from));
            }
            Ok(())
        });
    }
    program.output(result);
    let mut executable = Executable::new(program.place().unwrap()).unwrap();
    let mut output = |input: [i32; 4]| {
        let inputs = [Arc::new(Buffer::from_slice(&input))];
        let run = executable.run(&inputs, &[], RunOptions::default()).unwrap();
        run.outputs[0].elements::<i32>().to_vec()
    };
    assert_eq!(output([5, 6, 7, 8]), [5, 6, 7, 8]);
    assert_eq!(output([-1; 4]), [0; 4]);
}

#[test]
fn a_handle_of_another_compute_set_is_a_fault() {
    let (mut program, input) = with_input(Target::bow());
    let result = like_input(&mut program);
    let own_input = program.shards(input);
    let own_result = program.shards(result);
    let mut first = program.compute_set("first", &[0, 1]);
    let foreign = first.write::<i32>(own_result);
    first.run(move |tile| {
        tile.write(foreign).fill(0);
        Ok(())
    });
    // In this set the same position is the caller's input, which must never be written.
    let mut second = program.compute_set("second", &[0, 1]);
    second.read::<i32>(own_input);
    second.run(move |tile| {
        tile.write(foreign).fill(9);
        Ok(())
    });
    for executor in EXECUTORS {
        let error = run(&program, &[0; 4], executor).unwrap_err().to_string();
        assert!(error.contains("belongs to another compute set"), "{error}");
    }
}

#[test]
fn a_table_of_another_compute_set_is_refused() {
    let (mut program, input) = with_input(Target::mk2_indexed());
    let own = program.shards(input);
    let mut first = program.compute_set("first", &[0, 1]);
    let foreign = first.read::<i32>(own.clone()).table();
    first.exchange();
    let mut second = program.compute_set("second", &[0, 1]);
    second.read::<i32>(own.clone());
    second.read::<i32>(own.indexed(foreign));
    second.exchange();
    assert!(program.place().is_err());
}

/// Enough work for the threads to share, in which the first and the last vertex put one row.
#[test]
fn a_double_put_from_two_threads_is_found() {
    const TILES: usize = 64;
    const ROWS_EACH: usize = 4096;
    let rows = TILES * ROWS_EACH;
    let mut program = Program::new(Target::mk2_indexed().with_tiles(TILES));
    let input = program.input("input", DType::I32, rows);
    program.map(input, Mapping::even(rows, 1, TILES));
    let result = program.mapped("result", DType::I32, Mapping::even(rows, 1, TILES));
    let own = program.shards(input);
    let mut set = program.compute_set("put", &Vec::from_iter(0..TILES));
    let table = set.read::<i32>(own);
    let block = Block {
        rows: 0..ROWS_EACH,
        columns: 0..1,
    };
    let out = set.write::<i32>(Route::blocks(result, 1, vec![block; TILES]).indexed(table.table()));
    set.run(move |tile| {
        tile.write(out).fill(1);
        Ok(())
    });
    program.output(result);
    let mut places = Vec::from_iter(0..rows as i32);
    places[rows - 1] = 0;
    for executor in EXECUTORS {
        let error = run(&program, &places, executor).unwrap_err();
        assert!(
            matches!(
                error,
                Error::Fault {
                    fault: Fault::DoublePut { row: 0, .. },
                    ..
                }
            ),
            "{error}"
        );
    }
}

#[test]
fn vertices_run_on_the_caller_or_on_zelliges_own_threads() {
    const TILES: usize = 64;
    let mut program = Program::new(Target::bow().with_tiles(TILES));
    let input = program.input("input", DType::I32, TILES << 14);
    program.map(input, Mapping::even(TILES << 14, 1, TILES));
    let own = program.shards(input);
    let threads = Arc::new(Mutex::new(Vec::new()));
    let seen = threads.clone();
    program.repeat(20, |program| {
        let mut set = program.compute_set("note thread", &Vec::from_iter(0..TILES));
        set.read::<i32>(own);
        set.run(move |tile| {
            tile.meter.instructions(1 << 20);
            seen.lock().unwrap().push(std::thread::current());
            Ok(())
        });
    });
    run(&program, &vec![0; TILES << 14], Executor::Fast).unwrap();
    let caller = std::thread::current().id();
    for thread in threads.lock().unwrap().iter() {
        let is_own = thread.name().is_some_and(|name| name.starts_with("zellige"));
        assert!(thread.id() == caller || is_own, "{thread:?}");
    }
}
