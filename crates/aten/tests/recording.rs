//! The recorder without Python. The package's tests compare every op with eager torch.

use zellige_aten::{Argument, GUARD, Recorder, Recording, Relation, ScalarType, Slot, TensorType};
use zellige_graph::{Error, Graph, Origin, Result, Tensor, Trace, TraceOptions};

fn ty(dtype: ScalarType, shape: &[usize]) -> TensorType {
    TensorType {
        dtype,
        shape: shape.to_vec(),
    }
}

fn int(value: i64) -> Argument<Slot> {
    Argument::Int(value.into())
}

fn call<const N: usize>(
    recording: &mut Recording,
    op: &str,
    arguments: [(&str, Argument<Slot>); N],
    result: TensorType,
) -> Slot {
    recording.call(
        op,
        &arguments.map(|(name, value)| (name.into(), value)).into(),
        &[result],
    )[0]
}

fn record(steps: impl FnOnce(&mut Recording)) -> Graph {
    let origin = || Origin::new("test", "", zellige_data::Source::caller());
    let options = TraceOptions {
        evaluate: zellige_native::evaluate,
        training: false,
        seed: None,
        scratch_bytes: None,
        hoists_products: true,
    };
    let mut recorder = Recorder::new(Trace::begin(options));
    recorder.step(origin(), steps).unwrap().unwrap();
    recorder.finish(origin()).unwrap().unwrap().finish()
}

fn run(graph: &Graph, inputs: &[&Tensor]) -> Result<Vec<Vec<f64>>> {
    let roots: Vec<_> = graph.roots().collect();
    let values = zellige_native::run(graph, inputs, &[], &roots)?;
    Ok(values[..graph.outputs.len()].iter().map(Tensor::to_vec).collect())
}

/// `x[mask]` for three floats, captured with two rows alive.
fn masked(recording: &mut Recording) -> Slot {
    let x = Argument::Tensor(recording.input(&ty(ScalarType::Float32, &[3]), None));
    let mask = Argument::Tensor(recording.input(&ty(ScalarType::Bool, &[3]), Some(Tensor::from([1u8, 0, 1]))));
    let column = Argument::Tensor(call(
        recording,
        "nonzero",
        [("self", mask)],
        ty(ScalarType::Int64, &[2, 1]),
    ));
    let rows = call(
        recording,
        "select",
        [("self", column), ("dim", int(1)), ("index", int(0))],
        ty(ScalarType::Int64, &[2]),
    );
    let arguments = [("self", x), ("dim", int(0)), ("index", Argument::Tensor(rows))];
    call(recording, "index_select", arguments, ty(ScalarType::Float32, &[2]))
}

#[test]
fn a_dead_row_is_neutral_even_if_it_holds_nan() {
    let graph = record(|recording| {
        let rows = Argument::Tensor(masked(recording));
        let mean = call(recording, "mean", [("self", rows)], ty(ScalarType::Float32, &[]));
        recording.result(mean);
    });
    let x = Tensor::from([1.0, f32::NAN, 4.0]);
    assert_eq!(run(&graph, &[&x, &Tensor::from([1u8, 0, 1])]).unwrap(), [[2.5]]);
    assert_eq!(run(&graph, &[&x, &Tensor::from([0u8, 0, 1])]).unwrap(), [[4.0]]);
}

#[test]
fn a_bounded_result_has_its_live_rows_first_and_then_their_number() {
    let graph = record(|recording| {
        let rows = masked(recording);
        assert_eq!(recording.result(rows), [0]);
    });
    let results = run(&graph, &[&Tensor::from([1f32, 2.0, 4.0]), &Tensor::from([0u8, 0, 1])]).unwrap();
    assert_eq!(results, [vec![4.0, 0.0, 0.0], vec![1.0]]);
}

#[test]
fn a_decision_on_a_size_is_guarded() {
    let graph = record(|recording| {
        let rows = masked(recording);
        let size = recording.shape(rows).remove(0);
        assert!(recording.decide(Relation::Less, &1i64.into(), &size));
    });
    let x = Tensor::from([1f32, 2.0, 4.0]);
    assert!(run(&graph, &[&x, &Tensor::from([1u8, 1, 1])]).is_ok());
    let miss = run(&graph, &[&x, &Tensor::from([0u8, 1, 0])]);
    assert!(matches!(miss, Err(Error::BadValue { argument: GUARD, .. })));
}

#[test]
fn a_write_through_a_view_wraps_and_reaches_the_input() {
    let graph = record(|recording| {
        let bytes = |len| ty(ScalarType::UInt8, &[len]);
        let x = Argument::Tensor(recording.input(&bytes(4), None));
        let odd = call(
            recording,
            "slice",
            [("self", x), ("dim", int(0)), ("start", int(1)), ("step", int(2))],
            bytes(2),
        );
        let sum = call(
            recording,
            "add",
            [("self", Argument::Tensor(odd)), ("other", int(200))],
            bytes(2),
        );
        recording.copy(odd, sum);
    });
    assert_eq!(
        run(&graph, &[&Tensor::from([1, 2, 3, 100])]).unwrap(),
        [[1.0, 202.0, 3.0, 44.0]]
    );
}
