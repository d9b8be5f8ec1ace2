use zellige_data::DType::{Bool, F32, I64};
use zellige_graph::{Guard, Op, Role, Tensor, Value, gradients, output, trace};
use zellige_onnx::builder::Attribute::{Graph, Int, Text};
use zellige_onnx::builder::ModelBuilder;

use crate::{OPTIONS, floats, ints, list, load, optimized, results, run, traced};

/// The sum of each node's neighbours as torch exports it, into zeros that are `written_out` or made from a shape.
pub fn neighbour_sum(written_out: bool) -> ModelBuilder {
    let builder = ModelBuilder::new(18)
        .input("x", F32, &["nodes", "2"])
        .input("edge_index", I64, &["2", "edges"])
        .initializer("first", Tensor::scalar(0i64))
        .initializer("second", Tensor::scalar(1i64))
        .initializer("column", list(&[-1, 1]))
        .node("Gather", &["edge_index", "first"], &["source"], &[])
        .node("Gather", &["edge_index", "second"], &["target"], &[])
        .node("Gather", &["x", "source"], &["messages"], &[])
        .node("Reshape", &["target", "column"], &["narrow"], &[])
        .node("Shape", &["messages"], &["wide"], &[])
        .node("Expand", &["narrow", "wide"], &["index"], &[]);
    let builder = if written_out {
        builder.initializer("zeros", Tensor::zeros(F32, &[3, 2]))
    } else {
        builder
            .node("Shape", &["x"], &["shape"], &[])
            .node("ConstantOfShape", &["shape"], &["zeros"], &[])
    };
    builder
        .node(
            "ScatterElements",
            &["zeros", "index", "messages"],
            &["sum"],
            &[("reduction", Text("add"))],
        )
        .output("sum")
}

pub fn small_graph() -> [Tensor; 2] {
    [
        floats(&[3, 2], &[1, 2, 3, 4, 5, 6]),
        ints(&[2, 4], &[0, 1, -1, 2, 1, 0, 1, -3]),
    ]
}

#[test]
fn an_exported_scatter_moves_whole_rows_by_a_run_time_index() {
    for written_out in [false, true] {
        let model = load(&neighbour_sum(written_out).output("zeros"));
        let expected = vec![floats(&[3, 2], &[8, 10, 6, 8, 0, 0]), Tensor::zeros(F32, &[3, 2])];
        assert_eq!(run(&model, &small_graph()), Ok(expected));

        let graph = optimized(&traced(&model, &small_graph()).unwrap()).unwrap();
        let reductions: Vec<_> = graph
            .nodes
            .iter()
            .filter(|node| matches!(node.op, Op::Reduce(..)))
            .collect();
        let operands: Vec<_> = reductions[0]
            .inputs
            .iter()
            .map(|&input| &graph[input].ty.shape[..])
            .collect();
        assert_eq!(
            (reductions.len(), &operands[..]),
            (1, &[&[4, 2][..], &[4, 1]][..]),
            "{graph}"
        );
        assert!(graph.guards.is_empty());
        assert!(
            !graph
                .nodes
                .iter()
                .any(|node| matches!(&node.op, Op::Constant(tensor) if tensor.len() > 1)),
            "{graph}"
        );
    }
}

#[test]
fn scatters_by_one_index_share_its_keys_whatever_its_shape() {
    let builder = neighbour_sum(false)
        .initializer("none", floats(&[3], &[0; 3]))
        .initializer("ones", floats(&[4], &[1; 4]))
        .node(
            "ScatterElements",
            &["none", "target", "ones"],
            &["degree"],
            &[("reduction", Text("add"))],
        )
        .output("degree");
    let graph = optimized(&traced(&load(&builder), &small_graph()).unwrap()).unwrap();
    let keys: Vec<_> = graph
        .nodes
        .iter()
        .filter(|node| matches!(node.op, Op::Reduce(..)))
        .map(|node| node.inputs[1])
        .collect();
    assert_eq!(keys, [keys[0]; 2], "{graph}");
}

#[test]
fn only_inputs_that_decide_a_shape_become_constants() {
    let builder = ModelBuilder::new(13)
        .input("x", F32, &[3])
        .input("mask", Bool, &[3])
        .node("NonZero", &["mask"], &["kept"], &[])
        .node("Gather", &["x", "kept"], &["y"], &[])
        .output("y");
    let inputs = [floats(&[3], &[7, 8, 9]), [1u8, 0, 1].into()];
    let graph = traced(&load(&builder), &inputs).unwrap();
    assert!(
        matches!(graph.guards[..], [Guard::Constant(1, _)]),
        "{:?}",
        graph.guards
    );
    assert_eq!(results(&graph, &inputs), Ok(vec![floats(&[1, 2], &[7, 9])]));
}

pub fn branching() -> ModelBuilder {
    let branch = |op| Graph(ModelBuilder::new(13).node(op, &["x"], &["inner"], &[]).output("inner"));
    ModelBuilder::new(13)
        .input("x", F32, &["n", "m"])
        .initializer("six", Tensor::scalar(6i64))
        .node("Size", &["x"], &["size"], &[])
        .node("Equal", &["size", "six"], &["is_six"], &[])
        .node(
            "If",
            &["is_six"],
            &["y"],
            &[("then_branch", branch("Neg")), ("else_branch", branch("Abs"))],
        )
        .node("Concat", &["y", "y"], &["z"], &[("axis", Int(0))])
        .output("y")
}

#[test]
fn if_traces_the_branch_that_is_taken() {
    let model = load(&branching());
    assert_eq!(
        run(&model, &[floats(&[1, 6], &[2; 6])]),
        Ok(vec![floats(&[1, 6], &[-2; 6])])
    );
    assert_eq!(
        run(&model, &[floats(&[1, 2], &[2, -3])]),
        Ok(vec![floats(&[1, 2], &[2, 3])])
    );
}

#[test]
fn tensors_are_found_by_name_and_weights_can_be_trained() {
    let builder = ModelBuilder::new(13)
        .input("x", F32, &[2])
        .input("w", F32, &[2])
        .initializer("w", floats(&[2], &[3, 4]))
        .initializer("axes", list(&[0]))
        .node("Mul", &["x", "w"], &["product"], &[])
        .node("ReduceSum", &["product", "axes"], &["y"], &[("keepdims", Int(0))])
        .output("y");
    let (fixed, x) = (load(&builder), floats(&[2], &[1, 2]));
    assert!(fixed.parameters().is_empty() && traced(&fixed, std::slice::from_ref(&x)).unwrap().states.is_empty());
    assert!(
        fixed
            .clone()
            .trainable_where(|name| name != "w")
            .parameters()
            .is_empty()
    );

    let model = fixed.trainable();
    let [weight] = model.parameters() else {
        panic!("{:?}", model.parameters())
    };
    weight.set(floats(&[2], &[5, 6])).unwrap();
    let graph = trace(&[(x.ty().clone(), None)], OPTIONS, |inputs| {
        let y = model.forward(inputs)[0] + model.forward(inputs)[0];
        let wanted = ["x", "w", "product"].map(|name| Value::find(name).unwrap());
        for (position, gradient) in gradients(y, y.full_like(1.0), &wanted).into_iter().enumerate() {
            output(Role::Result(position), gradient);
        }
    });
    let expected = [[10, 12], [2, 4], [1, 1]].map(|gradient| floats(&[2], &gradient));
    assert_eq!(results(&graph.unwrap(), &[x]).unwrap(), expected);
}
