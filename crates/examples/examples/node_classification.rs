//! A GCN finds the communities of a generated graph from noisy features and a few labels.

use zellige::prelude::*;

const NODES: usize = 1200;
const EDGES: usize = 8 * NODES;
const CLASSES: usize = 4;
const FEATURES: usize = 16;

/// A node's community is its number modulo [`CLASSES`]. Four edges in five stay inside one.
fn edges() -> Tensor {
    let draws = Tensor::random_index(&[2, EDGES], NODES, 1).to_vec::<i64>();
    let classes = CLASSES as i64;
    Tensor::from_fn(&[2, EDGES], |at| match at.checked_sub(EDGES) {
        Some(edge) if edge % 5 > 0 => draws[at] - draws[at] % classes + draws[edge] % classes,
        _ => draws[at],
    })
}

fn train() -> zellige::Result<f64> {
    let noise = Tensor::uniform(&[NODES, FEATURES], -1.0, 1.0, 2).to_vec::<f32>();
    let x = Tensor::from_fn(&[NODES, FEATURES], |at| {
        noise[at] + 0.5 * f32::from(at % CLASSES == at / FEATURES % CLASSES)
    });
    let (y, labelled) = (
        Tensor::from_fn(&[NODES], |node| (node % CLASSES) as i64),
        Tensor::from_fn(&[NODES], |node| u8::from(node < 120)),
    );
    let inputs = [x, edges(), y, labelled];

    let weights = Weights::seeded(0);
    let (first, last) = (
        nn::GcnConv::new(&weights, "conv1", FEATURES, 16),
        nn::GcnConv::new(&weights, "conv2", 16, CLASSES),
    );
    let logits = |x, edges| last.forward(dropout(first.forward(x, edges).relu(), 0.5), edges);

    // The graph never changes, so as a constant it needs no sort on the device.
    let loss = |[x, edges, y, labelled]: [Value; 4]| nn::cross_entropy(logits(x, edges), y, labelled);
    let mut trainer =
        training_model(loss, Optimizer::adam(&weights, 0.02)).with_options(Options::new().constant_input(1));
    for epoch in 1..=60 {
        let outputs = trainer.call(&inputs[..])?;
        if epoch % 20 == 0 {
            println!(
                "epoch {epoch}: loss {:.3}, {} cycles on {}",
                outputs.loss()?.item()?,
                outputs.stats.cycles,
                outputs.stats.target
            );
        }
    }

    let count = |nodes: Value| nodes.cast(DType::F32).sum(..);
    let mut judge = inference_model(|[x, edges, y, labelled]| {
        count(logits(x, edges).argmax(1).eq(y) & !labelled) / count(!labelled)
    });
    Ok(judge.check(&inputs[..])?[0].item()?)
}

fn main() -> zellige::Result<()> {
    println!("accuracy on the unlabelled nodes: {:.1}%", 100.0 * train()?);
    Ok(())
}

#[test]
fn it_learns() {
    assert!(train().unwrap() > 0.85);
}
