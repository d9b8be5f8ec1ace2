//! Models that are built in memory, traced, and evaluated natively.

mod control;
mod graphs;
mod initializers;
mod loading;
mod ops;
mod random;
mod windows;

use zellige_graph::passes::{Context, Passes, optimize};
use zellige_graph::{Graph, Result, Role, Tensor, TraceOptions, output, trace};
use zellige_native::evaluate;
use zellige_onnx::OnnxModel;
use zellige_onnx::builder::ModelBuilder;

const OPTIONS: TraceOptions = TraceOptions {
    evaluate,
    training: false,
    seed: None,
    scratch_bytes: None,
    hoists_products: true,
};

fn load(builder: &ModelBuilder) -> OnnxModel {
    OnnxModel::from_bytes(&builder.to_bytes()).unwrap()
}

fn traced(model: &OnnxModel, inputs: &[Tensor]) -> Result<Graph> {
    let inputs: Vec<_> = inputs
        .iter()
        .map(|input| (input.ty().clone(), Some(input.clone())))
        .collect();
    trace(&inputs, OPTIONS, |inputs| {
        model
            .forward(inputs)
            .into_iter()
            .enumerate()
            .for_each(|(position, value)| output(Role::Result(position), value));
    })
}

fn optimized(graph: &Graph) -> Result<Graph> {
    optimize(
        graph,
        &Context {
            passes: Passes::default(),
            parts: 1,
            evaluate,
        },
    )
    .map(|optimized| optimized.graph)
}

fn results(graph: &Graph, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let states: Vec<_> = graph.states.iter().map(|state| state.get()).collect();
    let wanted: Vec<_> = graph.outputs.iter().map(|&(_, id)| id).collect();
    zellige_native::run(graph, &inputs.iter().collect::<Vec<_>>(), &states, &wanted)
}

/// The outputs, which must be the same before and after the passes.
fn run(model: &OnnxModel, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    let graph = traced(model, inputs)?;
    let outputs = results(&graph, inputs)?;
    assert_eq!(results(&optimized(&graph)?, inputs)?, outputs);
    Ok(outputs)
}

fn floats(shape: &[usize], elements: &[i32]) -> Tensor {
    Tensor::new(shape, elements).unwrap().cast(zellige_data::DType::F32)
}

fn ints(shape: &[usize], elements: &[i64]) -> Tensor {
    Tensor::new(shape, elements).unwrap()
}

fn list(elements: &[i64]) -> Tensor {
    elements.into()
}
