use zellige_data::DType;
use zellige_graph::{Result, Tensor};
use zellige_onnx::builder::Attribute::{self, Float, Int, Ints, Text};
use zellige_onnx::builder::ModelBuilder;

use crate::{floats, ints, list, load, run};

/// An op, its opset, its attributes and its inputs.
pub type Call = (&'static str, i64, Vec<(&'static str, Attribute)>, Vec<Tensor>);

pub fn call((op, opset, attributes, inputs): &Call, outputs: usize) -> Result<Vec<Tensor>> {
    let (names, outputs) = (&["a", "b", "c", "d", "e"][..inputs.len()], &["x", "y", "z"][..outputs]);
    let builder = ModelBuilder::new(*opset).node(op, names, outputs, attributes);
    let builder = names
        .iter()
        .zip(inputs)
        .fold(builder, |so_far, (name, x)| so_far.input(name, x.dtype(), x.shape()));
    run(
        &load(&outputs.iter().fold(builder, |so_far, name| so_far.output(name))),
        inputs,
    )
}

fn check(cases: impl IntoIterator<Item = (Call, Tensor)>) {
    for (case, expected) in cases {
        assert_eq!(call(&case, 1), Ok(vec![expected]), "{case:?}");
    }
}

fn matrix() -> Tensor {
    floats(&[2, 3], &[1, 2, 3, 4, 5, 6])
}

#[test]
#[rustfmt::skip]
fn arithmetic_follows_its_opset() {
    let (zeros, empty) = (|| floats(&[1, 2, 2], &[0; 4]), || ints(&[0], &[]));
    let gemm = vec![("transB", Int(1)), ("alpha", Float(2.0)), ("beta", Float(3.0))];
    check([
        (("Div", 14, vec![], vec![list(&[-7, 7]), list(&[2])]), list(&[-3, 3])),
        (("Pow", 15, vec![], vec![list(&[4, 9]), [0.5f32].into()]), list(&[2, 3])),
        (("Clip", 13, vec![], vec![list(&[0, 9]), ints(&[], &[5]), ints(&[], &[3])]), list(&[3, 3])),
        (("Max", 13, vec![], vec![list(&[1, 5]), list(&[2]), list(&[3, 0])]), list(&[3, 5])),
        (("Cast", 19, vec![("to", Int(7)), ("saturate", Int(1))], vec![[-1.9f32].into()]), list(&[-1])),
        (("LeakyRelu", 6, vec![("alpha", Float(2.0))], vec![floats(&[2], &[-1, 1])]), floats(&[2], &[-2, 1])),
        (("Gemm", 13, gemm, vec![matrix(), floats(&[1, 3], &[1, 0, 1]), floats(&[], &[1])]),
            floats(&[2, 1], &[11, 23])),
        (("Softmax", 11, vec![], vec![zeros()]), Tensor::new(&[1, 2, 2], &[0.25f32; 4]).unwrap()),
        (("Softmax", 13, vec![], vec![zeros()]), Tensor::new(&[1, 2, 2], &[0.5f32; 4]).unwrap()),
        (("ReduceSum", 11, vec![("axes", Ints(vec![-1]))], vec![matrix()]), floats(&[2, 1], &[6, 15])),
        (("ReduceSum", 13, vec![("keepdims", Int(0))], vec![matrix(), list(&[0])]), floats(&[3], &[5, 7, 9])),
        (("ReduceSum", 13, vec![], vec![matrix(), empty()]), floats(&[1, 1], &[21])),
        (("ReduceL2", 18, vec![("noop_with_empty_axes", Int(1))], vec![list(&[-3, 4])]), list(&[3, 4])),
        (("ReduceMean", 13, vec![], vec![list(&[-1, -2])]), list(&[-1])),
        (("ReduceMax", 18, vec![], vec![empty()]), list(&[i64::MIN])),
    ]);
}

#[test]
fn a_large_odd_exponent_keeps_the_sign() {
    let exponents = list(&[3, (1 << 24) + 1, (1 << 53) + 1, i64::MAX, -i64::MAX, 1 << 60, i64::MIN]);
    for dtype in [DType::F16, DType::F32, DType::F64] {
        let power = |base| {
            let inputs = vec![Tensor::full(dtype, &[], base), exponents.clone()];
            call(&("Pow", 15, vec![], inputs), 1).unwrap()[0].to_vec::<f64>()
        };
        assert_eq!(power(-1.0), [-1., -1., -1., -1., -1., 1., 1.]);
        assert_eq!(power(-2.0)[..2], [-8., f64::NEG_INFINITY]);
        assert_eq!(power(-0.0)[4], f64::NEG_INFINITY);
    }
}

#[test]
fn gemm_rounds_only_its_result() {
    let gemm = |alpha, beta, inputs| ("Gemm", 13, vec![("alpha", Float(alpha)), ("beta", Float(beta))], inputs);
    let int = |value| ints(&[1, 1], &[value]);
    let half = |value| Tensor::full(DType::F16, &[1, 1], value);
    check([
        (gemm(0.5, 0.5, vec![int(3), int(3), int(1)]), int(5)),
        (gemm(2.0, 1.0, vec![int((1 << 53) + 1), int(1)]), int((1 << 54) + 2)),
        (gemm(0.125, 1.0, vec![half(512.), half(512.)]), half(32768.)),
    ]);
}

#[test]
#[rustfmt::skip]
fn shapes_follow_their_opset() {
    let scalars = |values: [i64; 3]| values.map(Tensor::scalar).to_vec();
    let backwards = vec![matrix(), list(&[i64::MAX]), list(&[i64::MIN]), list(&[-1]), list(&[-2])];
    let exact = vec![("value", Attribute::Tensor(list(&[i64::MAX - 1])))];
    check([
        (("Reshape", 13, vec![], vec![matrix(), list(&[0, -1, 1])]), floats(&[2, 3, 1], &[1, 2, 3, 4, 5, 6])),
        (("Reshape", 14, vec![("allowzero", Int(1))], vec![ints(&[2, 0], &[]), list(&[0, 5])]), ints(&[0, 5], &[])),
        (("Flatten", 13, vec![("axis", Int(1))], vec![list(&[1, 2])]), ints(&[2, 1], &[1, 2])),
        (("Squeeze", 11, vec![], vec![ints(&[1, 2, 1], &[1, 2])]), list(&[1, 2])),
        (("Unsqueeze", 11, vec![("axes", Ints(vec![-1, 0]))], vec![list(&[1, 2])]), ints(&[1, 2, 1], &[1, 2])),
        (("Transpose", 13, vec![], vec![matrix()]), floats(&[3, 2], &[1, 4, 2, 5, 3, 6])),
        (("Expand", 13, vec![], vec![ints(&[2, 1], &[1, 2]), list(&[1, 2])]), ints(&[2, 2], &[1, 1, 2, 2])),
        (("Tile", 13, vec![], vec![ints(&[1, 2], &[1, 2]), list(&[2, 2])]), ints(&[2, 4], &[1, 2, 1, 2, 1, 2, 1, 2])),
        (("Slice", 13, vec![], backwards), floats(&[2, 2], &[3, 1, 6, 4])),
        (("Slice", 13, vec![], vec![matrix(), list(&[9]), list(&[1])]), floats(&[0, 3], &[])),
        (("Shape", 15, vec![("start", Int(-1))], vec![matrix()]), list(&[3])),
        (("Range", 11, vec![], scalars([10, 3, -3])), list(&[10, 7, 4])),
        (("Range", 11, vec![], scalars([0, 5, -1])), list(&[])),
        (("NonZero", 13, vec![], vec![floats(&[2, 2], &[0, 1, 1, 0])]), ints(&[2, 2], &[0, 1, 1, 0])),
        (("Constant", 13, vec![("value_ints", Ints(vec![7, 7]))], vec![]), list(&[7, 7])),
        (("ConstantOfShape", 9, exact, vec![list(&[2])]), list(&[i64::MAX - 1; 2])),
    ]);
    let uneven = call(&("Split", 18, vec![("num_outputs", Int(2))], vec![list(&[1, 2, 3])]), 2);
    assert_eq!(uneven, Ok(vec![list(&[1, 2]), list(&[3])]));
    let stated = call(&("Split", 11, vec![("split", Ints(vec![0, 3]))], vec![list(&[1, 2, 3])]), 2);
    assert_eq!(stated, Ok(vec![list(&[]), list(&[1, 2, 3])]));
}

#[test]
#[rustfmt::skip]
fn indices_wrap_and_updates_combine() {
    let scatter = |reduction| {
        let inputs = vec![list(&[2, 3, -4]), list(&[0, -3, 2]), list(&[5, 1, -1])];
        ("ScatterElements", 29, vec![("reduction", Text(reduction))], inputs)
    };
    let corner = vec![matrix(), ints(&[1, 2], &[-1, 0]), floats(&[1, 2], &[8, 9])];
    check([
        (("Gather", 13, vec![("axis", Int(1))], vec![matrix(), ints(&[1, 2], &[-1, 0])]),
            floats(&[2, 1, 2], &[3, 1, 6, 4])),
        (("Gather", 13, vec![], vec![matrix(), ints(&[], &[1])]), floats(&[3], &[4, 5, 6])),
        (("GatherElements", 13, vec![], vec![matrix(), ints(&[1, 2], &[-1, 0])]), floats(&[1, 2], &[4, 2])),
        (("ScatterElements", 11, vec![], corner), floats(&[2, 3], &[1, 9, 3, 8, 5, 6])),
        (scatter("none"), list(&[1, 3, -1])),
        (scatter("add"), list(&[8, 3, -5])),
        (scatter("mul"), list(&[10, 3, 4])),
        (scatter("max"), list(&[5, 3, -1])),
        (scatter("min"), list(&[1, 3, -4])),
        (scatter("mean"), list(&[2, 3, -3])),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_refusal_names_the_node_and_the_cause() {
    let cases = [
        (("Add", 14, vec![], vec![list(&[1, 2]), list(&[1, 2, 3])]), "do not broadcast"),
        (("Reshape", 14, vec![], vec![matrix(), list(&[4, -1])]), "cannot take the shape [4, -1]"),
        (("Reshape", 14, vec![], vec![matrix(), list(&[-1, -1])]), "cannot take the shape [-1, -1]"),
        (("Gather", 13, vec![("axis", Int(2))], vec![matrix(), list(&[0])]), "dim 2 is out of range"),
        (("Gather", 13, vec![], vec![matrix(), list(&[0, -3])]), "index[1] is -3"),
        (("Squeeze", 13, vec![], vec![matrix(), list(&[0])]), "not all of size 1"),
        (("ReduceSum", 13, vec![], vec![matrix(), list(&[1, -1])]), "repeat"),
        (("Expand", 13, vec![], vec![list(&[1]), list(&[1 << 40])]), "does not fit"),
        (("Range", 11, vec![], vec![Tensor::scalar(0i64); 3]), "has no end"),
        (("Gemm", 13, vec![], vec![floats(&[2], &[1, 2]), matrix()]), "must be matrices"),
        (("ScatterElements", 13, vec![], vec![matrix(), list(&[0]), floats(&[1], &[0])]), "cannot go into"),
    ];
    for (case, cause) in cases {
        let message = call(&case, 1).unwrap_err().to_string();
        assert!(message.contains(&format!("in {}_0: ", case.0)) && message.contains(cause), "{message}");
    }
}
