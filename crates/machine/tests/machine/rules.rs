//! A failing program for each rule of the verifier.

use zellige_data::DType;
use zellige_machine::{Block, ComputeSet, Error, Executor, Program, Route, Rule, Target, Var};

use crate::{like_input, run, with_input};

fn broken_rule(target: Target, connect: impl FnOnce(&mut ComputeSet<'_>, Var, Var)) -> (Rule, usize) {
    let (mut program, input) = with_input(target);
    let result = like_input(&mut program);
    let mut set = program.compute_set("faulty", &[0, 1]);
    connect(&mut set, input, result);
    set.run(|_| Ok(()));
    refusal(&program)
}

fn refusal(program: &Program) -> (Rule, usize) {
    match run(program, &[0; 4], Executor::Fast) {
        Err(Error::Invalid { site, rule, .. }) => (rule, site.tile),
        other => panic!("{other:?}"),
    }
}

#[test]
fn operands_are_mapped() {
    let rule = broken_rule(Target::mk2(), |set, _, _| {
        let unmapped = set.program().variable("unmapped", DType::I32, 2);
        set.write::<i32>(Route::spans(unmapped, [0..1, 1..2]));
    });
    assert_eq!(rule, (Rule::Unmapped, 0));
}

#[test]
fn tiles_exist() {
    let (mut program, _) = with_input(Target::mk2());
    program.compute_set("faulty", &[0, 2]).run(|_| Ok(()));
    assert_eq!(refusal(&program), (Rule::NoSuchTile, 2));
}

#[test]
fn operands_have_the_expected_type_and_a_block_for_each_vertex() {
    let mistyped = broken_rule(Target::mk2(), |set, input, _| {
        _ = set.read::<f32>(Route::spans(input, [0..2, 2..4]))
    });
    let miscounted = broken_rule(Target::mk2(), |set, input, _| {
        _ = set.read::<i32>(Route::spans(input, [0..1, 1..2, 2..3]))
    });
    assert!(matches!(
        [mistyped.0, miscounted.0],
        [Rule::Malformed(_), Rule::Malformed(_)]
    ));
}

#[test]
fn operands_are_in_bounds() {
    assert_eq!(
        broken_rule(Target::mk2(), |set, input, _| _ =
            set.read::<i32>(Route::spans(input, [0..2, 2..5]))),
        (Rule::OutOfBounds, 1)
    );
    let listed = |set: &mut ComputeSet<'_>, input, _| {
        _ = set.read::<i32>(Route::spans(input, [0..1, 1..2]).listed([0, 4].into()))
    };
    assert_eq!(broken_rule(Target::mk2(), listed).0, Rule::OutOfBounds);
}

#[test]
fn local_operands_are_on_their_tile() {
    let rule = broken_rule(Target::mk2(), |set, input, _| {
        _ = set.read::<i32>(Route::spans(input, [0..2, 1..3]).local())
    });
    assert_eq!(rule, (Rule::NotLocal, 1));
}

#[test]
fn real_chips_have_no_indexed_exchange() {
    for target in [Target::mk1(), Target::mk2(), Target::bow()] {
        let rule = broken_rule(target, |set, input, _| {
            let table = set.read::<i32>(Route::spans(input, [0..2, 2..4])).table();
            set.read::<i32>(
                Route::blocks(
                    input,
                    1,
                    vec![
                        Block {
                            rows: 0..2,
                            columns: 0..1
                        };
                        2
                    ],
                )
                .indexed(table),
            );
        });
        assert_eq!(rule.0, Rule::IndexedExchange);
    }
}

#[test]
fn nothing_races() {
    let two_writes = broken_rule(Target::mk2(), |set, _, result| {
        _ = set.write::<i32>(Route::spans(result, [0..3, 2..4]))
    });
    assert_eq!(two_writes, (Rule::Race, 1));
    let read_while_written = broken_rule(Target::mk2(), |set, input, _| {
        set.read::<i32>(Route::spans(input, [0..2, 2..4]).local());
        set.write::<i32>(Route::spans(input, [0..1, 2..3]));
    });
    assert_eq!(read_while_written, (Rule::Race, 0));
}

#[test]
fn memory_is_written_before_it_is_read() {
    assert_eq!(
        broken_rule(Target::mk2(), |set, _, result| _ =
            set.read::<i32>(Route::spans(result, [0..0, 2..4]))),
        (Rule::Unwritten, 1)
    );
}

#[test]
fn capacity_holds_and_dead_buffers_are_reused() {
    let needs = |steps: usize| {
        let (mut program, _) = with_input(Target::mk2().with_tile_bytes(4096));
        for _ in 0..steps {
            let mut set = program.compute_set("fill", &[1]);
            let (_, route) = set.own("large", DType::I32, [1024]);
            set.write::<i32>(route);
            set.run(|_| Ok(()));
        }
        let Err(Error::OutOfMemory(overflow)) = run(&program, &[0; 4], Executor::Fast) else {
            panic!("it should not fit")
        };
        assert_eq!((overflow.tile, &overflow.largest[0]), (1, &("large".into(), 4096)));
        overflow.needed
    };
    assert!(needs(5) < needs(1) + 100);
}
