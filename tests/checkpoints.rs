//! Saving and resuming.

use zellige::prelude::*;

use crate::support::*;

fn trainer(seed: u64, hidden: usize, optimizer: fn(&Weights, f64) -> Optimizer) -> (Model<'static>, Weights) {
    let weights = Weights::seeded(seed);
    let mlp = nn::Mlp::new(&weights, "mlp", &[4, hidden, 1]);
    let model = training_model(
        move |[x]| mlp.forward(dropout(x, 0.5)).square().mean(..),
        optimizer(&weights, 0.01),
    );
    (model.with_options(Options::new().random_seed(seed)), weights)
}

fn values(weights: &Weights) -> Vec<Tensor> {
    weights.all().iter().map(zellige::Parameter::get).collect()
}

fn train(model: &mut Model<'_>, steps: u64) {
    (0..steps).for_each(|step| drop(model.call([&random(&[16, 4], step)]).unwrap()));
}

#[test]
fn a_resumed_run_equals_an_uninterrupted_one() {
    let folder = tempfile::tempdir().unwrap();
    let (path, (mut model, weights)) = (folder.path().join("run.safetensors"), trainer(1, 8, Optimizer::adam));
    train(&mut model, 3);
    model.optimizer().unwrap().set_learning_rate(0.003).unwrap();
    model.save_checkpoint(&path).unwrap();
    let halfway = values(&weights);
    train(&mut model, 3);

    let (mut resumed, other) = trainer(2, 8, Optimizer::adam);
    other.load(&path).unwrap();
    assert_eq!(values(&other), halfway);
    resumed.load_checkpoint(&path).unwrap();
    train(&mut resumed, 3);
    assert_eq!(values(&other), values(&weights));
}

#[test]
fn a_damaged_or_mismatched_file_changes_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.safetensors");
    trainer(1, 8, Optimizer::adam).0.save_checkpoint(&path).unwrap();
    let refusal = |(mut model, weights): (Model<'_>, Weights)| {
        let (before, error) = (values(&weights), model.load_checkpoint(&path).unwrap_err());
        assert_eq!(values(&weights), before);
        error
    };
    assert_mentions(
        refusal(trainer(2, 9, Optimizer::adam)),
        &["mlp.0.weight", "f32[8, 4]", "f32[9, 4]"],
    );
    assert_mentions(refusal(trainer(2, 8, Optimizer::sgd)), &["Adam", "Sgd"]);

    let mut bytes = std::fs::read(&path).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    std::fs::write(&path, &bytes).unwrap();
    assert_mentions(refusal(trainer(2, 8, Optimizer::adam)), &["damaged"]);
    std::fs::write(&path, &bytes[..bytes.len() / 2]).unwrap();
    assert_mentions(refusal(trainer(2, 8, Optimizer::adam)), &["run.safetensors"]);
}
