//! The interface of importers: a trace made op by op, and a program compiled from its graph.

use zellige::graph::{Origin, Role, Source, Trace, attributed, output};
use zellige::prelude::*;
use zellige::{Error, OutputMode, Parameter, Program};

use crate::support::*;

#[test]
fn a_trace_survives_a_refusal_and_its_program_runs_on_another_thread() {
    let options = Options::new();
    let x = Tensor::borrowing(&[3], vec![1f32, 4., 9.]).unwrap();
    let at_line = |op: &str, line| {
        Origin::new(
            op,
            "net.head",
            Source {
                file: "model.py".into(),
                line,
            },
        )
    };
    let mut trace = Trace::begin(options.tracing(false, &options.new_seed()));
    let input = trace.input(x.ty().clone(), None).unwrap();
    let refusal = trace.enter(|| attributed(at_line("aten.view", 7), || input.reshape(&[2])));
    assert_mentions(refusal.unwrap_err(), &["aten.view in net.head: f32[3] cannot take"]);
    let root = trace
        .enter(|| attributed(at_line("aten.sqrt", 8), || input.sqrt()))
        .unwrap();
    let late = trace.input(x.ty().clone(), None).unwrap();
    trace.enter(|| output(Role::Result(0), root + late)).unwrap();

    let mut program = Program::compile(trace.finish(), &options).unwrap();
    assert!(matches!(program.call(&[&x, &floats(&[1.])]), Err(Error::Recompile(_))));
    let outputs = std::thread::spawn(move || program.check(&[&x, &x]).unwrap())
        .join()
        .unwrap();
    assert_close(&outputs[0], &[2., 6., 12.]);
}

#[test]
fn a_key_of_minus_one_is_in_no_segment() {
    let src = floats(&[1., f64::NAN, 3., 5.]);
    let forward = |[src, by]: [Value; 2]| {
        let keys = Keys::skipping(by);
        let means = keys.scatter(src.named("src"), 0, 3, Reduction::Mean);
        let (maxima, args) = keys.scatter_with_arg(src, 0, 3, Reduction::Max);
        [
            means,
            maxima,
            args,
            keys.softmax(src * 0.0, 0, 3),
            keys.index_select(means, 0),
        ]
    };
    for options in targets() {
        let mut model = inference_model(forward).with_options(options.gradient_of("src"));
        let outputs = model.check([&src, &index(&[0, -1, 0, 2])]).unwrap();
        let expected: [&[f64]; 5] = [
            &[2., 0., 5.],
            &[3., 0., 5.],
            &[2., 4., 3.],
            &[0.5, 0., 0.5, 1.],
            &[2., 0., 2., 5.],
        ];
        outputs
            .iter()
            .zip(expected)
            .for_each(|(got, want)| assert_close(got, want));
        assert_close(outputs.gradient("src").unwrap(), &[0.5, 0., 0.5, 1.]);
        assert_mentions(
            model.call([&src, &index(&[0, -2, 0, 2])]).unwrap_err(),
            &["index[1] is -2, which is below -1"],
        );
        assert_mentions(
            model.call([&src, &index(&[0, -1, 3, 2])]).unwrap_err(),
            &["index[2] is 3, which is not below 3"],
        );
    }
}

#[test]
fn the_device_checks_a_guard_whose_result_is_unused() {
    let mut model = inference_model(|[x]| {
        require(x.gt(0.0), "positive");
        x
    });
    model.check([&floats(&[1., 2., 3.])]).unwrap();
    assert_mentions(
        model.call([&floats(&[1., -2., -3.])]).unwrap_err(),
        &["positive[1]", "is false", "on tile"],
    );
}

#[test]
fn host_transfer_follows_the_output_mode() {
    let x = floats(&[1., 2., 3., 4., 5., 6., 7., 8.]);
    let link = Target::default().host_gb_per_second * 1e9;
    let modes: [(OutputMode, &[f64]); 4] = [
        (OutputMode::All, &[2., 4., 6., 8., 10., 12., 14., 16.]),
        (OutputMode::EveryN(3), &[10., 12., 14., 16.]),
        (OutputMode::Final, &[14., 16.]),
        (OutputMode::Sum, &[32., 40.]),
    ];
    for (mode, expected) in modes {
        let mut model =
            inference_model(|[x]| x * 2.0).with_options(Options::new().device_iterations(4).output_mode(mode));
        for _ in 0..2 {
            let outputs = model.check([&x]).unwrap();
            assert_close(&outputs[0], expected);
            assert_eq!(
                (outputs.stats.transfer_seconds * link).round() as usize,
                size_of::<f32>() * (x.len() + expected.len())
            );
        }
    }
}

#[test]
fn an_accumulated_update_is_charged_once() {
    let cycles = |parts: usize| {
        let weights = Weights::seeded(0);
        let w = weights.zeros("w", &[64]);
        let options = Options::new().gradient_accumulation(parts);
        let mut model = training_model(|[x]| (x * &w).sum(..), Optimizer::adam(&weights, 0.1)).with_options(options);
        model.check([&random(&[parts, 64], 1)]).unwrap().stats.cycles
    };
    // None is a power of two, which the gradient is cheaper to divide by.
    let [five, six, seven] = [5, 6, 7].map(cycles);
    let part = six - five;
    assert_eq!(seven - six, part);
    assert!(
        five > 5 * part,
        "what is left of {five} cycles after five parts of {part} is the update"
    );
}

#[test]
fn models_that_share_weights_lose_no_update_and_see_none_half_done() {
    const STEPS: usize = 200;
    let weights = Weights::seeded(0);
    let all: Vec<Parameter> = (0..16).map(|_| weights.zeros("w", &[1])).collect();
    let joined = || concat(&all.iter().map(Parameter::value).collect::<Vec<_>>(), 0);
    let train = || {
        let mut model = training_model(|[]| joined().sum(..), Optimizer::sgd(&weights, 1.0));
        (0..STEPS).for_each(|_| drop(model.call([]).unwrap()));
    };
    std::thread::scope(|threads| {
        let trainers = [threads.spawn(train), threads.spawn(train)];
        let mut reader = inference_model(|[]| joined());
        while !trainers.iter().all(|trainer| trainer.is_finished()) {
            let seen = reader.call([]).unwrap()[0].to_vec::<f64>();
            assert!(seen.iter().all(|&weight| weight == seen[0]), "{seen:?}");
        }
    });
    assert_close(&all[0].get(), &[-2.0 * STEPS as f64]);
}

#[test]
fn what_the_host_cannot_hold_is_refused_at_once() {
    let mut folding = inference_model(|[]| constant(ones(DType::F32, &[1_000_000_000]).to_constant()));
    assert_mentions(
        folding.call([]).unwrap_err(),
        &["f32[1000000000] is too large to compute while compiling"],
    );
    let nowhere = Tensor::zeros(DType::F32, &[2_000_000_000, 0]);
    let mut sampling = inference_model(|[points]| fps(points, Fps::count(1)));
    assert_mentions(sampling.call([&nowhere]).unwrap_err(), &["without coordinates"]);
}
