use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;
use zellige_data::DType::{Bool, F16, I64};
use zellige_graph::{Error, Tensor};
use zellige_onnx::NEWEST_OPSET;
use zellige_onnx::builder::Attribute::{Int, Ints, Text};

use crate::ops::{Call, call};

/// The ops that compute with sizes, each with its number of inputs and an attribute that holds an integer.
const OPS: [(&str, usize, Option<&str>); 33] = [
    ("ArgMax", 1, Some("axis")),
    ("Compress", 2, Some("axis")),
    ("Concat", 2, Some("axis")),
    ("ConstantOfShape", 1, None),
    ("CumSum", 2, Some("exclusive")),
    ("Expand", 2, None),
    ("EyeLike", 1, Some("k")),
    ("Flatten", 1, Some("axis")),
    ("Gather", 2, Some("axis")),
    ("GatherElements", 2, Some("axis")),
    ("GatherND", 2, Some("batch_dims")),
    ("Gemm", 3, Some("transA")),
    ("InstanceNormalization", 3, None),
    ("LayerNormalization", 2, Some("axis")),
    ("NonZero", 1, None),
    ("OneHot", 3, Some("axis")),
    ("Pad", 2, None),
    ("Range", 3, None),
    ("ReduceMax", 2, Some("keepdims")),
    ("ReduceMean", 2, Some("noop_with_empty_axes")),
    ("Reshape", 2, Some("allowzero")),
    ("ScatterElements", 3, Some("axis")),
    ("ScatterND", 3, None),
    ("Shape", 1, Some("start")),
    ("Slice", 5, None),
    ("Softmax", 1, Some("axis")),
    ("Split", 2, Some("axis")),
    ("Squeeze", 2, None),
    ("Tile", 2, None),
    ("TopK", 2, Some("axis")),
    ("Transpose", 1, None),
    ("Trilu", 2, Some("upper")),
    ("Unsqueeze", 2, None),
];

/// Small, or so large that any result is refused rather than computed.
fn integer() -> impl Strategy<Value = i64> {
    prop_oneof![8 => -2..4i64, 1 => select(&[i64::MIN, i64::MAX, 1 << 56])]
}

fn tensor() -> impl Strategy<Value = Tensor> {
    let shape = prop_oneof![Just(vec![1]), Just(vec![2]), vec(0..3usize, 0..4)];
    (shape, vec(integer(), 8), select(&[I64, I64, I64, I64, F16, Bool]))
        .prop_map(|(shape, elements, dtype)| Tensor::from_fn(&shape, |position| elements[position]).cast(dtype))
}

fn any_call() -> impl Strategy<Value = Call> {
    let reduction = select(&["none", "add", "mul", "max", "mean"]);
    (
        select(&OPS),
        vec(tensor(), 5),
        integer(),
        vec(integer(), 0..3),
        reduction,
    )
        .prop_map(|((op, count, setting), tensors, number, list, reduction)| {
            let special = match op {
                "Transpose" => Some(("perm", Ints(list))),
                "ScatterElements" => Some(("reduction", Text(reduction))),
                _ => None,
            };
            let attributes = setting
                .map(|name| (name, Int(number)))
                .into_iter()
                .chain(special)
                .collect();
            (op, NEWEST_OPSET, attributes, tensors[..count].to_vec())
        })
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 20_000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_arguments_give_a_result_or_a_refusal_that_names_the_node(case in any_call()) {
        if let Err(error) = call(&case, 1) {
            let is_refusal = !matches!(error, Error::InvalidGraph { .. });
            prop_assert!(is_refusal && error.to_string().contains(&format!("in {}_0", case.0)), "{error}");
        }
    }
}
