//! ONNX's LogSoftmax, as PopART users call it: written in Rust, and imported from a model.

use zellige::Passes;
use zellige::onnx::OnnxModel;
use zellige::onnx::builder::{Attribute, ModelBuilder};
use zellige::prelude::*;

use crate::support::*;

/// `y = LogSoftmax(x * 1)` at opset 11, in both forms. The product gives in-placing something to reuse.
fn models(x: &Tensor, axis: isize, options: &Options) -> [Model<'static>; 2] {
    let builder = ModelBuilder::new(11)
        .input("x", DType::F32, x.shape())
        .initializer("one", Tensor::scalar(1f32))
        .node("Mul", &["x", "one"], &["scaled"], &[])
        .node(
            "LogSoftmax",
            &["scaled"],
            &["y"],
            &[("axis", Attribute::Int(axis as i64))],
        )
        .output("y");
    let written = inference_model(move |[x]| onnx_log_softmax(x.named("x") * 1.0, 11, Some(axis)).named("y"));
    [
        written,
        Model::from_onnx(OnnxModel::from_bytes(&builder.to_bytes()).unwrap()),
    ]
    .map(|model| model.with_options(options.clone()))
}

fn large_rows() -> Tensor {
    Tensor::from_rows(&[[0f32, 1., 2., 3.], [10000., 10001., 10002., 10003.]])
}

/// The values, and the gradient of their sum, with all axes from `axis` on as one group.
fn expected(x: &Tensor, axis: isize) -> (Vec<f64>, Vec<f64>) {
    let group: usize = x.shape()[axis.rem_euclid(x.shape().len() as isize) as usize..]
        .iter()
        .product();
    let normalized = |row: &[f64]| {
        let max = row.iter().copied().fold(f64::MIN, f64::max);
        let total = row.iter().map(|x| (x - max).exp()).sum::<f64>().ln();
        row.iter().map(|x| x - max - total).collect::<Vec<_>>()
    };
    let values: Vec<f64> = x.to_vec::<f64>().chunks(group).flat_map(normalized).collect();
    (
        values.clone(),
        values.iter().map(|y| 1.0 - y.exp() * group as f64).collect(),
    )
}

fn cube_on_each_axis() -> [(Tensor, isize); 3] {
    [0, 1, 2].map(|axis| (random(&[3, 4, 5], 1), axis))
}

#[test]
fn values() {
    let rows = [
        (random(&[1, 4], 1), 1),
        (random(&[1, 4], 1), -1),
        (Tensor::from_rows(&[[10f32, 100., 1000.]]), 1),
        (large_rows(), 1),
    ];
    for options in targets() {
        for (x, axis) in rows.iter().chain(&cube_on_each_axis()) {
            for mut model in models(x, *axis, &options) {
                assert_within(&model.check([x]).unwrap()[0], &expected(x, *axis).0, 1e-5, 1e-8);
            }
        }
    }
}

#[test]
fn gradients_of_any_named_tensor() {
    for options in targets().map(|options| options.gradient_of("x").gradient_of("y")) {
        for (x, axis) in [(random(&[1, 10], 1), 1), (large_rows(), 1)]
            .iter()
            .chain(&cube_on_each_axis())
        {
            for mut model in models(x, *axis, &options) {
                assert_within(
                    model.check([x]).unwrap().gradient("x").unwrap(),
                    &expected(x, *axis).1,
                    1e-4,
                    1e-7,
                );
                let upstream = random(x.shape(), 2);
                assert_eq!(
                    model
                        .check(Args::new([x]).upstream(&upstream))
                        .unwrap()
                        .gradient("y")
                        .unwrap(),
                    &upstream
                );
            }
        }
    }
}

#[test]
fn optional_passes_change_memory_but_no_result() {
    // Large enough that the steps share their tiles, so that the fullest holds both an operand and a result.
    let [x, upstream] = [1, 2].map(|seed| random(&[6000, 4, 5], seed));
    for options in targets() {
        let run = |passes| {
            let models = models(&x, 1, &options.clone().passes(passes).gradient_of("x"));
            models.map(|mut model| model.check(Args::new([&x]).upstream(&upstream)).unwrap())
        };
        // The product with one is the operand that can be overwritten, so it must stay.
        let unsimplified = Passes {
            simplify: false,
            ..Passes::all(true)
        };
        let [on, off, bare] = [
            unsimplified,
            Passes {
                in_place: false,
                ..unsimplified
            },
            Passes::all(false),
        ]
        .map(run);
        for ((on, off), bare) in on.iter().zip(&off).zip(&bare) {
            let results = |outputs: &zellige::Outputs| [outputs[0].clone(), outputs.gradient("x").unwrap().clone()];
            assert_eq!(results(on), results(off));
            assert_all_close(&results(on), &results(bare));
            assert!(
                on.stats.peak_tile_bytes < off.stats.peak_tile_bytes,
                "{:?} and {:?}",
                on.stats,
                off.stats
            );
        }
    }
}
