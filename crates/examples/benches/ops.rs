//! Host time of whole calls on the default target.

use criterion::{Criterion, criterion_group, criterion_main};
use zellige::Passes;
use zellige::prelude::*;

const EDGES: usize = 200_000;
const NODES: usize = 10_000;

fn messages(edges: usize, width: usize, nodes: usize) -> [Tensor; 2] {
    [
        Tensor::uniform(&[edges, width], -1.0, 1.0, 1),
        Tensor::random_index(&[edges], nodes, 2),
    ]
}

fn time(criterion: &mut Criterion, name: &str, mut model: Model<'_>, inputs: &[Tensor], upstream: Option<&Tensor>) {
    let args = || upstream.into_iter().fold(Args::new(inputs), Args::upstream);
    criterion.bench_function(name, |bencher| {
        model.compile(args()).unwrap();
        bencher.iter(|| model.call(args()).unwrap());
    });
}

fn scatters(criterion: &mut Criterion) {
    let sizes = [
        ("six", messages(6, 1, 4)),
        ("wide", messages(EDGES, 64, NODES)),
        ("narrow", messages(2_000_000, 1, 100_000)),
    ];
    for (size, inputs) in sizes {
        for reduction in [Reduction::Sum, Reduction::Max] {
            let model = inference_model(|[src, index]| scatter(src, index, 0, None, reduction));
            time(
                criterion,
                &format!("scatter/{reduction:?}/{size}"),
                model,
                &inputs,
                None,
            );
        }
    }
}

fn softmaxes(criterion: &mut Criterion) {
    let (inputs, upstream) = (messages(EDGES, 64, NODES), Tensor::uniform(&[EDGES, 64], -1.0, 1.0, 3));
    let dense: fn([Value; 2]) -> Value = |[src, _]| {
        src.named("src")
            .reshape(&[NODES, EDGES / NODES, 64])
            .softmax(1)
            .reshape(&[EDGES, 64])
    };
    let segments: fn([Value; 2]) -> Value = |[src, index]| scatter_softmax(src.named("src"), index, 0, NODES);
    for (name, forward, fuse_composites) in [
        ("dense", dense, true),
        ("unfused", segments, false),
        ("fused", segments, true),
    ] {
        let options = Options::new().passes(Passes {
            fuse_composites,
            ..Passes::default()
        });
        let model = |options: Options| inference_model(forward).with_options(options);
        time(
            criterion,
            &format!("softmax/{name}/forward"),
            model(options.clone()),
            &inputs,
            None,
        );
        time(
            criterion,
            &format!("softmax/{name}/backward"),
            model(options.gradient_of("src")),
            &inputs,
            Some(&upstream),
        );
    }
}

fn clouds(criterion: &mut Criterion) {
    let points = [Tensor::uniform(&[40_000, 3], 0.0, 1.0, 1)];
    time(
        criterion,
        "fps",
        inference_model(|[src]| fps(src, Fps::ratio(0.25))),
        &points,
        None,
    );
    time(
        criterion,
        "knn",
        inference_model(|[x]| knn(x, x.slice(0, 0..10_000), 16, Batch::Single, Batch::Single)),
        &points,
        None,
    );
}

criterion_group! {
    name = benches;
    config = Criterion::default().sample_size(10);
    targets = scatters, softmaxes, clouds
}
criterion_main!(benches);
