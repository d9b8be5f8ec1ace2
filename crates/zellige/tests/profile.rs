//! Profiles of models agree with their calls, and change nothing.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use zellige::prelude::*;
use zellige::profile::{Cost, Format, Profile};
use zellige::{Error, Executor};

type Forward = fn([Value; 2]) -> Value;

const SEGMENTS: usize = 13;
const MODELS: [Forward; 5] = [
    |[x, index]| scatter_sum(x, index, 0, SEGMENTS),
    |[x, index]| scatter_mean(x.relu(), index, 0, SEGMENTS).sum(1),
    |[x, _]| fps(x, Fps::ratio(0.3)),
    |[x, _]| x.matmul(constant(Tensor::uniform(&[3, 20], -1.0, 1.0, 7))).relu(),
    |[x, _]| x,
];

fn inputs(rows: usize, seed: u64) -> [Tensor; 2] {
    [
        Tensor::uniform(&[rows, 3], -1.0, 1.0, seed),
        Tensor::random_index(&[rows], SEGMENTS, seed),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn totals_equal_those_of_the_call(
        forward in prop::sample::select(&MODELS[..]),
        target in prop::sample::select(&Target::PRESETS[..]),
        executor in prop::sample::select(&[Executor::Fast, Executor::Checked][..]),
        (tiles, rows, iterations, seed) in (1..24usize, 1..600usize, 1..3usize, any::<u64>()),
    ) {
        let target = Target::preset(target).unwrap().with_tiles(tiles);
        let options = Options::new().target(target).executor(executor).device_iterations(iterations);
        let (mut model, inputs) = (inference_model(forward).with_options(options), inputs(rows * iterations, seed));
        let profile = model.profile(&inputs[..])?;
        let stats = model.call(&inputs[..])?.stats;

        prop_assert_eq!(profile.run.unwrap().iterations.map(u64::from), Some(iterations as u64));
        let total = profile.run.unwrap().cost;
        prop_assert_eq!((total.cycles(), total.supersteps), (stats.cycles, stats.supersteps));
        prop_assert_eq!(profile.ops.iter().map(|op| op.cost).sum::<Cost>(), total);
        prop_assert_eq!(profile.steps.iter().map(|step| step.cost).sum::<Cost>(), total);
        prop_assert_eq!(profile.memory.peak_tile_bytes, stats.peak_tile_bytes);
        prop_assert_eq!(profile.tiles.iter().map(|tile| tile.bytes()).max(), Some(stats.peak_tile_bytes));
        let busy: u64 = profile.tiles.iter().map(|tile| tile.activity.unwrap().busy).sum();
        prop_assert_eq!(busy, model.report().unwrap().steps.iter().map(|step| step.all_vertices).sum::<u64>());
        prop_assert_eq!(&model.profile_memory(&inputs[..])?.memory, &profile.memory);
        prop_assert_eq!(model.call_profiled(&inputs[..])?.1, Profile { advice: None, answers: None, ..profile });
    }
}

#[test]
fn a_profile_leaves_weights_optimiser_and_random_numbers_alone() {
    let [x, _] = inputs(50, 0);
    let losses = |profiled: bool| {
        let weights = Weights::seeded(0);
        let layer = nn::Linear::new(&weights, "layer", 3, 4);
        let loss = |[x]: [Value; 1]| layer.forward(dropout(x, 0.5)).abs().sum(..);
        let mut model = training_model(loss, Optimizer::adam(&weights, 0.1));
        [(); 3].map(|()| {
            if profiled {
                assert!(
                    model
                        .profile([&x])
                        .unwrap()
                        .ops
                        .iter()
                        .any(|op| op.label == "optimizer")
                );
            }
            model.call([&x]).unwrap().loss().unwrap().clone()
        })
    };
    assert_eq!(losses(true), losses(false));
}

#[test]
fn only_a_profiled_call_changes_out() {
    let ([x, index], zeros) = (inputs(50, 0), Tensor::zeros(DType::F32, &[SEGMENTS, 3]));
    let mut model = inference_model(|[x, index, out]| scatter_sum(x, index, 0, out));
    let mut out = zeros.clone();
    model.profile(Args::new([&x, &index]).out(&mut out)).unwrap();
    assert_eq!(out, zeros);
    let (outputs, _) = model.call_profiled(Args::new([&x, &index]).out(&mut out)).unwrap();
    assert!(out == outputs[0] && out != zeros);
}

#[test]
fn an_op_has_its_name_and_its_line() {
    let (forward, line) = (|[x, _]: [Value; 2]| zellige::scope("pool", || x.sum(0)), line!());
    let profile = inference_model(forward).profile(&inputs(50, 0)[..]).unwrap();
    let op = profile.ops.last().unwrap();
    assert_eq!(
        (op.to_string(), &op.source),
        ("sum in pool".into(), &Some(format!("{}:{line}", file!())))
    );
}

#[test]
fn a_model_that_does_not_fit_gets_its_memory() {
    for rows in [1500, 100_000] {
        let options = Options::new().target(Target::default().with_tiles(4).with_tile_bytes(4096));
        let (mut model, inputs) = (inference_model(MODELS[0]).with_options(options), inputs(rows, 0));
        let Err(Error::OutOfMemory(refusal)) = model.call(&inputs[..]) else {
            panic!("{rows} rows must not fit")
        };
        let profile = model.profile(&inputs[..]).unwrap();
        assert_eq!(
            (profile.fits(), profile.run, profile.memory.peak_tile_bytes),
            (false, None, refusal.needed)
        );
    }
}

#[test]
fn ten_thousand_picks_make_small_files() {
    let mut model = inference_model(|[x, _]| fps(x, Fps::count(10_000)));
    let profile: Profile = model.profile(&inputs(12_000, 0)[..]).unwrap();
    assert!(profile.run.unwrap().cost.supersteps >= 10_000);
    for format in [Format::Page, Format::Json, Format::Trace] {
        let mut file = Vec::new();
        profile.write(format, &mut file).unwrap();
        assert!(file.len() < 500_000, "{format:?} takes {} bytes", file.len());
    }
}
