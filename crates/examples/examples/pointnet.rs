//! PointNet++ classifies generated shapes, each turned, scaled and jittered at random.

use std::f32::consts::TAU;

use zellige::prelude::*;

const SHAPES: usize = 5;
const POINTS: usize = 128;
const BATCH: usize = 20;
const STEPS: u64 = 250;

/// A point on a sphere, cube, cylinder, cone or torus, from three numbers in 0..1.
fn on_surface(shape: usize, [u, v, w]: [f32; 3]) -> [f32; 3] {
    let around = |radius: f32, z: f32| [radius * (TAU * u).cos(), radius * (TAU * u).sin(), z];
    let height = 2.0 * v - 1.0;
    match shape {
        0 => around((1.0 - height * height).sqrt(), height),
        1 => {
            let (face, mut point) = ((6.0 * w) as usize, [2.0 * u - 1.0, height, 1.0]);
            point[2] = if face < 3 { 1.0 } else { -1.0 };
            point.rotate_left(face % 3);
            point.map(|x| 0.75 * x)
        }
        2 => around(0.7, height),
        3 => around(v.sqrt(), 1.0 - 2.0 * v.sqrt()),
        _ => around(0.75 + 0.25 * (TAU * v).cos(), 0.25 * (TAU * v).sin()),
    }
}

/// The points of [`BATCH`] clouds, and their shapes.
fn batch(seed: u64) -> zellige::Result<[Tensor; 2]> {
    let draws = Tensor::uniform(&[BATCH, POINTS + 1, 6], 0.0, 1.0, seed).to_vec::<f32>();
    let mut points = Vec::new();
    for (cloud, draws) in draws.as_chunks::<6>().0.chunks(POINTS + 1).enumerate() {
        let ((sin, cos), scale) = ((TAU * draws[0][0]).sin_cos(), 0.8 + 0.4 * draws[0][1]);
        for &[u, v, w, a, b, c] in &draws[1..] {
            let [x, y, z] = on_surface(cloud % SHAPES, [u, v, w]);
            points.extend(
                [(x * cos - y * sin, a), (x * sin + y * cos, b), (z, c)]
                    .map(|(x, jitter)| scale * x + 0.06 * (jitter - 0.5)),
            );
        }
    }
    Ok([
        Tensor::new(&[BATCH * POINTS, 3], &points)?,
        Tensor::from_fn(&[BATCH], |cloud| (cloud % SHAPES) as i64),
    ])
}

fn train() -> zellige::Result<f64> {
    let weights = Weights::seeded(0);
    let near = nn::SetAbstraction::new(&weights, "near", 0.25, 0.5, 8, &[3, 16, 32]);
    let far = nn::SetAbstraction::new(&weights, "far", 0.25, 1.0, 8, &[32 + 3, 32]);
    let (whole, head) = (
        nn::Mlp::new(&weights, "whole", &[32 + 3, 64, 64]),
        nn::Mlp::new(&weights, "head", &[64, 32, SHAPES]),
    );
    let logits = |positions| {
        let centers = far.forward(&near.forward(&nn::PointBatch {
            positions,
            features: None,
            sizes: vec![POINTS; BATCH],
        }));
        head.forward(centers.max_pool(whole.forward(centers.joined())))
    };

    let optimizer = Optimizer::adam(&weights, 0.01);
    let mut trainer = training_model(
        |[points, shapes]| nn::cross_entropy(logits(points), shapes, None),
        optimizer.clone(),
    );
    for step in 0..STEPS {
        optimizer.set_learning_rate(0.01 * (1.0 - step as f64 / STEPS as f64))?;
        let outputs = trainer.call(&batch(step)?[..])?;
        if step % 50 == 0 {
            println!("step {step}: loss {:.3}", outputs.loss()?.item()?);
        }
    }

    let mut judge = inference_model(|[points, shapes]| logits(points).argmax(1).eq(shapes).cast(DType::F32).mean(..));
    let scores = (STEPS..STEPS + 25).map(|unseen| Ok(judge.call(&batch(unseen)?[..])?[0].item()?));
    Ok(scores.sum::<zellige::Result<f64>>()? / 25.0)
}

fn main() -> zellige::Result<()> {
    println!("accuracy on 500 shapes that it has not seen: {:.1}%", 100.0 * train()?);
    Ok(())
}

#[test]
fn it_reaches_95_percent() {
    assert!(train().unwrap() >= 0.95);
}
