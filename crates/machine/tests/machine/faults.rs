//! What only a run can find, in both executors.

use zellige_machine::{Block, Error, Executor, Fault, Program, Route, SKIP, Target};

use crate::{like_input, run, with_input};

/// Each tile moves its two elements of the input by using them as a table too.
fn indexed(put: bool) -> Program {
    let (mut program, input) = with_input(Target::mk2_indexed());
    let result = like_input(&mut program);
    let (own, own_result) = (program.shards(input), program.shards(result));
    let mut set = program.compute_set("clear", &[0, 1]);
    let out = set.write::<i32>(own_result.clone());
    set.run(move |tile| {
        tile.write(out).fill(7);
        Ok(())
    });
    let mut set = program.compute_set("move", &[0, 1]);
    let table = set.read::<i32>(own);
    let by_table = |var| {
        Route::blocks(
            var,
            1,
            vec![
                Block {
                    rows: 0..2,
                    columns: 0..1
                };
                2
            ],
        )
        .indexed(table.table())
    };
    let (from, to) = if put {
        (table, set.write(by_table(result)))
    } else {
        (set.read(by_table(input)), set.write(own_result))
    };
    set.run(move |tile| {
        tile.write(to).copy_from_slice(tile.read(from));
        Ok(())
    });
    program.output(result);
    program
}

fn outcome(program: &Program, input: [i32; 4]) -> Result<Vec<i32>, (usize, Fault)> {
    let [fast, checked] = [Executor::Fast, Executor::Checked].map(|executor| match run(program, &input, executor) {
        Ok(run) => Ok(run.outputs[0].elements().to_vec()),
        Err(Error::Fault { site, fault }) => Err((site.tile, fault)),
        Err(other) => panic!("{other}"),
    });
    assert_eq!(fast, checked);
    fast
}

#[test]
fn tables_get_put_and_skip() {
    assert_eq!(outcome(&indexed(false), [3, SKIP, 3, 2]), Ok(vec![2, 0, 2, 3]));
    assert_eq!(outcome(&indexed(true), [3, SKIP, 0, 2]), Ok(vec![0, 7, 2, 3]));
}

#[test]
fn an_entry_out_of_range_is_a_fault() {
    for (put, variable) in [(false, "input"), (true, "result")] {
        for row in [4, -2, i32::MIN] {
            assert_eq!(
                outcome(&indexed(put), [0, 1, row, 2]),
                Err((
                    1,
                    Fault::RowOutOfRange {
                        variable: variable.into(),
                        row,
                        rows: 4
                    }
                ))
            );
        }
    }
}

#[test]
fn two_puts_to_one_place_are_a_fault() {
    for table in [[3, 3, 0, 1], [3, 0, 1, 3]] {
        assert_eq!(
            outcome(&indexed(true), table),
            Err((
                1,
                Fault::DoublePut {
                    variable: "result".into(),
                    row: 3
                }
            ))
        );
    }
}

#[test]
fn a_panic_is_a_fault_of_the_first_vertex_that_has_one() {
    let (mut program, _) = with_input(Target::mk2());
    program
        .compute_set("buggy", &[1, 0])
        .run(|tile| panic!("vertex {}", tile.index()));
    assert_eq!(outcome(&program, [0; 4]), Err((1, Fault::Panic("vertex 0".into()))));
}

#[test]
fn a_superstep_costs_its_slowest_vertex_and_loops_multiply_it() {
    let (mut program, _) = with_input(Target::mk2());
    program.repeat(1000, |program| {
        program.compute_set("work", &[0, 1]).run(|tile| {
            tile.meter.instructions(100 + 400 * tile.index());
            Ok(())
        });
    });
    let (report, compute) = (
        run(&program, &[0; 4], Executor::Fast).unwrap().report,
        Target::mk2().compute,
    );
    assert_eq!((program.steps().len(), report.supersteps), (1, 1000));
    assert_eq!(report.cycles, 1000 * (500 + (compute.launch + compute.vertex) as u64));
}
