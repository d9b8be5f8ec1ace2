//! Training and computing in f16.

use zellige::prelude::*;
use zellige::{LossScaling, Overflow};

use crate::support::*;

fn halves(values: &[f64]) -> Tensor {
    Tensor::from(values).cast(DType::F16)
}

#[test]
fn master_weights_keep_updates_that_f16_rounds_away() {
    let trained = |keeps_masters| {
        let weights = Weights::seeded(0);
        let w = weights.add("w", halves(&[1.]));
        let optimizer = Optimizer::adam(&weights, 1e-4).master_weights(keeps_masters);
        let mut model = training_model(|[x]| (x * &w).sum(..), optimizer);
        for _ in 0..50 {
            model.check([&halves(&[1.])]).unwrap();
        }
        let trained = w.get();
        w.set(halves(&[-2.])).unwrap();
        model.check([&halves(&[1.])]).unwrap();
        assert_eq!(w.get(), halves(&[-2.]), "a weight that is set replaces its master");
        trained
    };
    assert_eq!(trained(true), halves(&[0.995]));
    assert_eq!(trained(false), halves(&[1.]));
}

#[test]
fn a_checkpoint_holds_the_masters_and_one_without_them_loads() {
    let folder = tempfile::tempdir().unwrap();
    let run = |keeps_masters: bool, load: Option<&str>, steps: usize, save: &str| {
        let weights = Weights::seeded(0);
        let w = weights.add("w", halves(&[1.]));
        let optimizer = Optimizer::sgd(&weights, 1e-4).master_weights(keeps_masters);
        let mut model = training_model(|[x]| (x * &w).sum(..), optimizer);
        if let Some(name) = load {
            model.load_checkpoint(folder.path().join(name)).unwrap();
        }
        for _ in 0..steps {
            model.call([&halves(&[1.])]).unwrap();
        }
        model.save_checkpoint(folder.path().join(save)).unwrap();
        w.get()
    };
    assert_eq!(run(true, None, 2, "with"), halves(&[1.]));
    assert_eq!(run(true, Some("with"), 2, "next"), halves(&[0.9996]));
    run(false, None, 2, "without");
    assert_eq!(run(true, Some("without"), 2, "next"), halves(&[1.]));
}

#[test]
fn loss_scaling_saves_a_gradient_that_would_vanish() {
    let change = |scaling| {
        let weights = Weights::seeded(0);
        let w = weights.add("w", halves(&[0.]));
        let loss = |[x]: [Value; 1]| (x * (x * &w)).sum(..);
        let mut model = training_model(loss, Optimizer::sgd(&weights, 2f64.powi(28)))
            .with_options(Options::new().loss_scaling(scaling));
        model.check([&halves(&[2f64.powi(-14)])]).unwrap();
        w.get().item().unwrap()
    };
    assert_eq!(change(LossScaling::Off), 0.0);
    assert_eq!(change(LossScaling::Fixed(1024.0)), -1.0);
}

#[test]
fn an_automatic_scale_grows_shrinks_and_skips_an_overflow() {
    for parts in [1, 2] {
        let weights = Weights::seeded(0);
        let w = weights.add("w", halves(&[0.]));
        let options = Options::new()
            .loss_scaling(LossScaling::Automatic)
            .gradient_accumulation(parts);
        let mut model =
            training_model(|[x]| (x * &w).sum(..), Optimizer::sgd(&weights, 1.0 / 1024.0)).with_options(options);
        let steps = [
            (1024., 2., -1.),
            (2048., 4., -3.),
            (4096., 2., -7.),
            (40_000., 1., -7.),
            (1024., 2., -8.),
        ];
        for (gradient, scale, weight) in steps {
            model.check([&halves(&vec![gradient; parts])]).unwrap();
            assert_eq!((model.loss_scale(), w.get().item().unwrap()), (Some(scale), weight));
        }
    }
}

#[test]
fn an_overflow_follows_the_mode() {
    let modes = [
        (Overflow::Infinity, f64::INFINITY),
        (Overflow::Saturate, 65_504.),
        (Overflow::Nan, f64::NAN),
    ];
    for (overflow, large) in modes {
        let forward = |[x]: [Value; 1]| [x * 2.0, x.unsqueeze(1).matmul(full(DType::F16, &[1, 1], 2.0))];
        for result in checked(&Options::new().overflow(overflow), forward, [&halves(&[4e4, -4e4, 3.])]).iter() {
            assert_close(result, &[large, -large, 6.]);
        }
    }
}

#[test]
fn stochastic_rounding_is_unbiased_and_follows_the_seed_and_not_the_tiling() {
    let ulp = 2f64.powi(-10);
    let x = Tensor::full(DType::F32, &[40_000], 1.0 + ulp / 4.0);
    let rounded = |options: Options| {
        let mut model = inference_model(|[x]| x.cast(DType::F16)).with_options(options.stochastic_rounding(true));
        [(); 2].map(|()| model.check([&x]).unwrap()[0].clone())
    };
    let first = rounded(Options::new());
    let went_up = first[0]
        .to_vec::<f64>()
        .iter()
        .filter(|&&value| value == 1.0 + ulp)
        .count();
    // Four standard deviations around a quarter.
    assert!((9650..10_350).contains(&went_up), "{went_up}");
    assert!(first[0] != first[1] && rounded(Options::new().random_seed(1)) != first);
    targets().for_each(|options| assert_eq!(rounded(options), first));
}

#[test]
fn stochastic_rounding_keeps_small_terms_that_nearest_rounding_loses() {
    let (terms, lanes) = (200, 256);
    let mean_total = |is_stochastic| {
        let total = zellige::Parameter::new("total", Tensor::full(DType::F16, &[lanes], 1.0));
        let options = Options::new()
            .stochastic_rounding(is_stochastic)
            .device_iterations(terms);
        let mut model = inference_model(|[term]| total.assign(total.value() + term)).with_options(options);
        model.call([&Tensor::full(DType::F16, &[terms], 1e-4)]).unwrap();
        total.get().to_vec::<f64>().iter().sum::<f64>() / lanes as f64
    };
    assert_eq!(mean_total(false), 1.0);
    assert!((mean_total(true) - 1.02).abs() < 1e-3);
}

#[test]
fn half_partials_lose_what_f32_partials_keep() {
    let a = Tensor::from_fn(&[1, 64], |at| if at == 0 { 2048.0 } else { 1.0 / 32.0 }).cast(DType::F16);
    let b = Tensor::full(DType::F16, &[64, 1], 1.0);
    let product = |half_partials| {
        let options = Options::new()
            .target(Target::default().with_tiles(1))
            .half_partials(half_partials);
        checked(&options, |[a, b]| a.matmul(b), [&a, &b])[0].item().unwrap()
    };
    assert_eq!([product(false), product(true)], [2050.0, 2048.0]);
}
