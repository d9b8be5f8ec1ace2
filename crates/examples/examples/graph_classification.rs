//! GraphSAGE tells rings, paths and stars apart. The mini-batches are padded to one size, so it compiles once.

use zellige::prelude::*;
use zellige::{FixedSize, PaddedBatch};

const CLASSES: usize = 3;
const BATCH: usize = 16;

struct Example {
    x: Tensor,
    edge_index: Tensor,
    class: usize,
}

fn example(number: usize) -> zellige::Result<Example> {
    let (class, nodes) = (number % CLASSES, 5 + number * 7 % 11);
    let pairs: Vec<[usize; 2]> = match class {
        0 => (0..nodes).map(|node| [node, (node + 1) % nodes]).collect(),
        1 => (1..nodes).map(|node| [node - 1, node]).collect(),
        _ => (1..nodes).map(|node| [0, node]).collect(),
    };
    let ends = |end: usize| {
        pairs
            .iter()
            .flat_map(move |pair| [pair[end] as i64, pair[1 - end] as i64])
    };
    let degree = |node: usize| ends(0).filter(|&end| end == node as i64).count();
    let noise = Tensor::uniform(&[nodes, 2], -0.2, 0.2, number as u64).to_vec::<f32>();
    Ok(Example {
        x: Tensor::from_fn(&[nodes, 2], |at| {
            noise[at] + if at % 2 == 0 { (degree(at / 2) as f32).ln() } else { 0.0 }
        }),
        edge_index: Tensor::new(&[2, 2 * pairs.len()], &ends(0).chain(ends(1)).collect::<Vec<_>>())?,
        class,
    })
}

fn graphs(examples: &[Example]) -> impl Iterator<Item = (&Tensor, &Tensor)> {
    examples.iter().map(|example| (&example.x, &example.edge_index))
}

fn batch(size: FixedSize, examples: &[Example]) -> zellige::Result<[Tensor; 5]> {
    let PaddedBatch {
        x,
        edge_index,
        batch,
        graph_mask,
        ..
    } = size.pad(graphs(examples))?;
    let y = Tensor::from_fn(&[size.graphs], |graph| {
        examples.get(graph).map_or(0, |example| example.class as i64)
    });
    Ok([x, edge_index, batch, y, graph_mask])
}

/// The accuracy on other graphs, and how many times training compiled.
fn train() -> zellige::Result<(f64, usize)> {
    let examples = (0..200).map(example).collect::<zellige::Result<Vec<_>>>()?;
    let ((training, test), size) = (examples.split_at(150), FixedSize::for_batches(graphs(&examples), BATCH));

    let weights = Weights::seeded(0);
    let (conv, head) = (
        nn::SageConv::new(&weights, "conv", 2, 32),
        nn::Linear::new(&weights, "head", 32, CLASSES),
    );
    let logits = |x, edges, batch| {
        head.forward(segment_coo(
            conv.forward(x, edges).relu(),
            batch,
            size.graphs,
            Reduction::Max,
        ))
    };

    let loss = |[x, edges, batch, y, real]: [Value; 5]| nn::cross_entropy(logits(x, edges, batch), y, real);
    let mut trainer = training_model(loss, Optimizer::adamw(&weights, 0.02));
    for examples in (0..20).flat_map(|_| training.chunks(BATCH)) {
        trainer.call(&batch(size, examples)?[..])?;
    }

    let mut judge = inference_model(|[x, edges, batch, y, real]| {
        (logits(x, edges, batch).argmax(1).eq(y) & real)
            .cast(DType::I32)
            .sum(..)
    });
    let mut right = 0.0;
    for examples in test.chunks(BATCH) {
        right += judge.check(&batch(size, examples)?[..])?[0].item()?;
    }
    Ok((right / test.len() as f64, trainer.compilations()))
}

fn main() -> zellige::Result<()> {
    let (accuracy, compilations) = train()?;
    println!(
        "accuracy on graphs that it has not seen: {:.1}%; compilations: {compilations}",
        100.0 * accuracy
    );
    Ok(())
}

#[test]
fn it_learns_and_compiles_once() {
    assert!(matches!(train().unwrap(), (0.95.., 1)));
}
