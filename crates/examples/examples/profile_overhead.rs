//! Measures what profiling adds to a call, and the size of the page.

use std::time::{Duration, Instant};

use zellige::prelude::*;
use zellige::profile::Format;

const ROUNDS: usize = 41;
const NODES: usize = 10_000;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

fn timed<T>(work: impl FnOnce() -> Result<T>) -> Result<Duration> {
    let started = Instant::now();
    work().map(|_| started.elapsed())
}

fn measure(name: &str, mut model: Model<'_>, inputs: &[Tensor]) -> Result {
    let (profile, mut page, mut rounds) = (model.profile(inputs)?, Vec::new(), Vec::new());
    // The two kinds of call take turns, so that a busy host slows both.
    for _ in 0..ROUNDS {
        page.clear();
        rounds.push([
            timed(|| Ok(model.call(inputs)?))?,
            timed(|| Ok(model.call_profiled(inputs)?))?,
            timed(|| Ok(profile.write(Format::Page, &mut page)?))?,
        ]);
    }
    let [off, on, writing] = [0, 1, 2].map(|kind| {
        rounds.sort_by_key(|round| round[kind]);
        rounds[ROUNDS / 2][kind]
    });
    let (overhead, size) = (100.0 * (on.div_duration_f64(off) - 1.0), page.len() / 1000);
    println!("{name}: {off:.2?} off, {on:.2?} on ({overhead:+.1}%); a page of {size} kB in {writing:.2?}");
    Ok(())
}

fn main() -> Result {
    let cloud = Tensor::uniform(&[40_000, 3], 0.0, 1.0, 1);
    measure("fps", inference_model(|[src]| fps(src, Fps::count(10_000))), &[cloud])?;

    let messages = [
        Tensor::uniform(&[200_000, 64], -1.0, 1.0, 2),
        Tensor::random_index(&[200_000], NODES, 3),
    ];
    measure(
        "scatter_sum",
        inference_model(|[src, index]| scatter_sum(src, index, 0, NODES)),
        &messages,
    )?;

    let few = [
        Tensor::uniform(&[100, 4], -1.0, 1.0, 2),
        Tensor::random_index(&[100], 10, 3),
    ];
    measure(
        "tiny scatter_sum",
        inference_model(|[src, index]| scatter_sum(src, index, 0, 10)),
        &few,
    )?;

    let (weights, edges) = (Weights::seeded(0), Tensor::random_index(&[2, 50_000], NODES, 4));
    let layer = nn::GatConv::new(&weights, "conv", 64, 8, 8);
    let loss = |[x]: [Value; 1]| layer.forward(x, constant(edges.clone())).abs().sum(..);
    let features = Tensor::uniform(&[NODES, 64], -1.0, 1.0, 5);
    measure(
        "GAT layer",
        training_model(loss, Optimizer::adam(&weights, 0.01)),
        &[features],
    )
}
