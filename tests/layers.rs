//! Norms and embeddings, against figures from torch.

use zellige::prelude::*;

use crate::support::*;

fn samples() -> Tensor {
    Tensor::from_rows(&[[1f32, 2., 4., 8.], [0., -1., 3., 3.], [2., 2., 5., -7.]])
}

#[test]
fn layer_and_group_norms() {
    let expected = [
        -1.025755, -0.652753, 0.09325, 1.585257, -0.700139, -1.26025, 0.980194, 0.980194,
    ];
    let weights = Weights::seeded(0);
    let layer = nn::LayerNorm::new(&weights, "layer", 4);
    let group = nn::GroupNorm::new(&weights, "group", 2, 4);
    let forward = |[x]: [Value; 1]| {
        [
            layer.forward(x.slice(0, 0..2)),
            group.forward(x.slice(0, 0..2).reshape(&[1, 4, 2])),
        ]
    };
    for result in checked(&Options::new(), forward, [&samples()]).iter() {
        assert_close(result, &expected);
    }
    let refusal = inference_model(|[x]| layer.forward(x))
        .call([&floats(&[1.])])
        .unwrap_err();
    assert_mentions(refusal, &["layer_norm in layer", "must have 4 channels"]);
}

#[test]
fn a_batch_norm_tracks_the_samples_that_count() {
    let weights = Weights::seeded(0);
    let norm = nn::BatchNorm::new(&weights, "norm", 4);
    let padded = Tensor::concat(&[samples(), Tensor::full(DType::F32, &[1, 4], f64::NAN)]).unwrap();
    let forward = |[x, mask]: [Value; 2]| {
        let y = norm.forward(x, mask);
        (y.slice(0, 0..1), y.sum(..))
    };
    let mut trainer = training_model(forward, Optimizer::sgd(&weights, 0.0));
    let outputs = trainer.check([&padded, &Tensor::from([1u8, 1, 1, 0])]).unwrap();
    assert_close(&outputs[0], &[0.0, 0.707105, 0.0, 1.069045]);
    assert_close(&norm.running_var.get(), &[1.0, 1.2, 1.0, 6.733333]);
    let outputs = checked(&Options::new(), |[x]| norm.forward(x, None).select(0, 0), [&samples()]);
    assert_close(&outputs[0], &[0.899996, 1.734448, 3.599982, 3.031624]);
}

#[test]
fn an_embedding_trains_the_rows_that_it_looks_up() {
    let weights = Weights::seeded(0);
    let embedding = nn::Embedding::new(&weights, "table", 3, 1);
    embedding.weight.set(Tensor::from_rows(&[[1f32], [2.], [3.]])).unwrap();
    let forward = |[ids]: [Value; 1]| (embedding.forward(ids), embedding.forward(ids).sum(..));
    let mut model = training_model(forward, Optimizer::sgd(&weights, 0.5));
    let outputs = model.check([&Tensor::from_rows(&[[2, 0], [2, 2]])]).unwrap();
    assert_eq!(outputs[0], Tensor::new(&[2, 2, 1], &[3f32, 1., 3., 3.]).unwrap());
    assert_close(&embedding.weight.get(), &[0.5, 2., 1.5]);
}
