//! Compiling, the cache, and the options of a call.

use zellige::log::LogChecker;
use zellige::prelude::*;
use zellige::{Error, OutputMode};

use crate::support::*;

fn summing() -> Model<'static> {
    inference_model(|[src, index]| scatter_sum(src, index, 0, None))
}

#[test]
fn a_new_shape_or_inferred_size_compiles_again_and_says_why() {
    let mut model = summing();
    let ((), log) = LogChecker::capture(|| {
        for by in [&[0, 1][..], &[1, 0], &[0, 2], &[0, 1, 2], &[1, 1]] {
            model.check([&random(&[by.len()], 1), &index(by)]).unwrap();
        }
    });
    assert_eq!(model.compilations(), 3);
    log.assert_contains(&[
        "compiling again",
        "size inferred from input 1",
        "compiling again",
        "was f32[2], and is f32[3]",
    ]);
}

#[test]
fn the_cache_is_bounded() {
    let mut model = summing();
    for size in (0..20).chain([19, 0]) {
        model.call([&floats(&[1.]), &index(&[size])]).unwrap();
    }
    assert_eq!(model.compilations(), 21);
}

#[test]
fn compiling_again_can_be_an_error() {
    let mut model = summing().with_options(Options::new().forbid_recompilation());
    model.call([&floats(&[1.]), &index(&[0])]).unwrap();
    assert!(matches!(
        model.call([&floats(&[1.]), &index(&[1])]),
        Err(Error::Recompile(_))
    ));
}

#[test]
fn a_constant_input_with_a_new_value_compiles_again() {
    let mut model = summing().with_options(Options::new().constant_input(1));
    assert_close(
        &model.call([&floats(&[1., 2.]), &index(&[0, 1])]).unwrap()[0],
        &[1., 2.],
    );
    assert_close(
        &model.call([&floats(&[1., 2.]), &index(&[1, 0])]).unwrap()[0],
        &[2., 1.],
    );
    assert_eq!(model.compilations(), 2);
}

#[test]
fn constants_fold_repeats_merge_and_dead_code_goes() {
    let mut model = inference_model(|[x]| {
        let _unused = x.tanh();
        x.exp() + x.exp() * constant([4f32]).sqrt()
    });
    assert_close(&model.check([&floats(&[0.])]).unwrap()[0], &[3.]);
    let graph = model.optimized_graph().unwrap().to_string();
    assert_eq!(
        ["= Tanh", "= Sqrt", "= Exp "].map(|op| graph.matches(op).count()),
        [0, 0, 1],
        "{graph}"
    );
}

#[test]
fn inputs_are_never_written() {
    let x = random(&[100_000], 1);
    let before = x.to_vec::<f32>();
    let outputs = inference_model(|[x]| x * 2.0).check([&x]).unwrap();
    assert_eq!(
        (x.to_vec::<f32>(), outputs[0].to_vec::<f32>()[9]),
        (before.clone(), 2.0 * before[9])
    );
}

#[test]
fn device_iterations_stream_parts_through_one_program() {
    let rows = floats(&[1., 2., 3., 4., 5., 6.]);
    for (mode, expected) in [
        (OutputMode::All, &[3., 7., 11.][..]),
        (OutputMode::Final, &[11.]),
        (OutputMode::EveryN(2), &[7., 11.]),
    ] {
        let mut model =
            inference_model(|[x]| x.sum(0)).with_options(Options::new().device_iterations(3).output_mode(mode));
        assert_close(&model.call([&rows]).unwrap()[0], expected);
        assert_close(&model.check([&rows]).unwrap()[0], expected);
        assert_mentions(
            model.call([&floats(&[1.; 4])]).unwrap_err(),
            &["f32[4]", "3 iterations"],
        );
    }
}

#[test]
fn a_log_checker_sees_only_its_own_thread_and_keeps_order() {
    let run = |forward: fn([Value; 1]) -> Value| {
        LogChecker::capture(|| inference_model(forward).call([&floats(&[1.])]).unwrap()).1
    };
    let (own, other) = std::thread::scope(|threads| {
        let other = threads.spawn(|| run(|[x]| x.tanh()));
        (run(|[x]| x.sqrt()), other.join().unwrap())
    });
    own.assert_contains(&["graph as traced", "Sqrt", "superstep 0"]);
    assert!(
        !own.contains(&["Tanh"]) && other.contains(&["Tanh"]) && !own.contains(&["superstep 0", "graph as traced"])
    );
}
