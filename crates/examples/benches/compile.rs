//! Compile time against the size of a graph. Ten times the nodes should take about ten times as long.

use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput, criterion_group, criterion_main};
use zellige::prelude::*;

const SIZES: [usize; 2] = [300, 3000];
const WIDTH: usize = 16;

fn chain(size: usize) -> Model<'static> {
    inference_model(move |[x]| (0..size).fold(x, |x, _| (x * 0.5).tanh() + x.sum(..)))
}

fn fan(size: usize) -> Model<'static> {
    let branch = |x: Value, nth: usize| (x * (nth + 1) as f64).tanh();
    let forward = move |[x]: [Value; 1]| {
        let x = x.named("x");
        concat(&(0..size).map(|nth| branch(x, nth)).collect::<Vec<_>>(), 0)
    };
    inference_model(forward).with_options(Options::new().gradient_of("x"))
}

fn constants(size: usize) -> Model<'static> {
    let folded = |nth: usize| constant(Tensor::uniform(&[WIDTH], 0.0, 1.0, nth as u64)).exp();
    inference_model(move |[x]| (0..size).fold(x, |x, nth| x + folded(nth)))
}

fn weights(size: usize) -> Model<'static> {
    let weights = Weights::seeded(0);
    let biases: Vec<_> = (0..size).map(|_| weights.zeros("bias", &[WIDTH])).collect();
    let loss = move |[x]: [Value; 1]| biases.iter().fold(x, |x, bias| (x + bias).tanh()).sum(..);
    training_model(loss, Optimizer::sgd(&weights, 0.1))
}

fn compile(criterion: &mut Criterion) {
    type Shape = fn(usize) -> Model<'static>;
    let shapes: [(&str, Shape); 4] = [
        ("chain", chain),
        ("fan", fan),
        ("constants", constants),
        ("weights", weights),
    ];
    let x = Tensor::uniform(&[WIDTH], -1.0, 1.0, 0);
    for (name, model) in shapes {
        let mut group = criterion.benchmark_group(name);
        group.sample_size(10).sampling_mode(SamplingMode::Flat);
        for size in SIZES {
            group.throughput(Throughput::Elements(size as u64));
            group.bench_function(BenchmarkId::from_parameter(size), |bencher| {
                bencher.iter(|| model(size).compile([&x]).expect("the model fits"));
            });
        }
        group.finish();
    }
}

criterion_group!(benches, compile);
criterion_main!(benches);
