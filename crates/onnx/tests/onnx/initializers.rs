use zellige_data::DType;
use zellige_onnx::OnnxModel;
use zellige_onnx::builder::ModelBuilder;

use crate::{floats, load, run};

#[test]
fn an_initializer_is_only_the_default_of_an_input() {
    let builder = ModelBuilder::new(18)
        .input("w", DType::F32, &[1])
        .input("x", DType::F32, &[1])
        .initializer("w", [100f32])
        .node("Sub", &["x", "w"], &["y"], &[])
        .output("y");
    let one = |value| floats(&[1], &[value]);
    let model = load(&builder);
    assert_eq!(model.optional_inputs()[0].name, "w");
    assert_eq!(run(&model, &[one(5)]), Ok(vec![one(-95)]));

    let given = |name: &str| name == "w";
    for model in [
        model.clone().trainable().overriding(given),
        model.overriding(given).trainable(),
    ] {
        assert_eq!(run(&model, &[one(5), one(2)]), Ok(vec![one(3)]));
        assert!(model.parameters().is_empty() && model.optional_inputs().is_empty());
    }
}

#[test]
fn an_initializer_may_have_any_type_until_it_is_used() {
    // Protobuf's field `data_type`, with the numbers of bool and of string.
    const BOOL: [u8; 2] = [0x10, 9];
    const STRING: [u8; 2] = [0x10, 8];
    let with_strings = |used| {
        let mut bytes = ModelBuilder::new(18)
            .input("x", DType::F32, &[1])
            .initializer("names", [1u8])
            .node("Identity", &[used], &["y"], &[])
            .output("y")
            .to_bytes();
        let place = bytes.windows(2).position(|field| field == BOOL).unwrap();
        bytes[place..][..2].copy_from_slice(&STRING);
        OnnxModel::from_bytes(&bytes)
    };
    let x = vec![floats(&[1], &[7])];
    assert_eq!(run(&with_strings("x").unwrap(), &x).unwrap(), x);
    let refusal = with_strings("names").unwrap_err().to_string();
    assert!(refusal.contains("the element type string, in names"), "{refusal}");
}
