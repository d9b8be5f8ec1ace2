//! What the tests share.

use approx::relative_eq;
use zellige::prelude::*;
use zellige::{IntoOutputs, Outputs};

/// Every scenario runs on the default target, on four tiles, and with an indexed exchange.
pub fn targets() -> impl Iterator<Item = Options> {
    [
        Target::default(),
        Target::default().with_tiles(4),
        Target::mk2_indexed(),
    ]
    .into_iter()
    .map(|target| Options::new().target(target))
}

/// Runs a model through the harness.
#[track_caller]
pub fn checked<'a, const N: usize, O: IntoOutputs>(
    options: &Options,
    forward: impl Fn([Value; N]) -> O + Send,
    args: impl Into<Args<'a>>,
) -> Outputs {
    inference_model(forward)
        .with_options(options.clone())
        .check(args)
        .unwrap()
}

/// The first output, and the gradient of the first input under an uneven upstream gradient.
#[track_caller]
pub fn with_gradient<const N: usize>(
    options: &Options,
    forward: impl Fn([Value; N]) -> Value + Sync,
    inputs: [&Tensor; N],
) -> [Tensor; 2] {
    let named = |inputs: [Value; N]| {
        inputs[0].named("first");
        forward(inputs)
    };
    let result = inference_model(named).native(inputs).unwrap().remove(0);
    let upstream = random(result.shape(), 99).cast(result.dtype());
    let outputs = checked(
        &options.clone().gradient_of("first"),
        named,
        Args::new(inputs).upstream(&upstream),
    );
    [outputs[0].clone(), outputs.gradient("first").unwrap().clone()]
}

pub fn random(shape: &[usize], seed: u64) -> Tensor {
    Tensor::uniform(shape, -2.0, 2.0, seed)
}

pub fn floats(values: &[f64]) -> Tensor {
    Tensor::from(values).cast(DType::F32)
}

pub fn index(values: &[i64]) -> Tensor {
    values.into()
}

#[track_caller]
pub fn assert_within(got: &Tensor, want: &[f64], rtol: f64, atol: f64) {
    let got = got.to_vec::<f64>();
    let near =
        |(a, b): (&f64, &f64)| relative_eq!(a, b, epsilon = atol, max_relative = rtol) || a.is_nan() && b.is_nan();
    assert!(
        got.len() == want.len() && got.iter().zip(want).all(near),
        "{got:?} is not {want:?}"
    );
}

#[track_caller]
pub fn assert_close(got: &Tensor, want: &[f64]) {
    assert_within(got, want, 1.3e-6, 1e-5);
}

#[track_caller]
pub fn assert_all_close(got: &[Tensor], want: &[Tensor]) {
    assert_eq!(got.len(), want.len());
    got.iter()
        .zip(want)
        .for_each(|(got, want)| assert_close(got, &want.to_vec()));
}

#[track_caller]
pub fn assert_mentions(error: impl ToString, parts: &[&str]) {
    let text = error.to_string();
    assert!(
        parts.iter().all(|part| text.contains(part)),
        "{text:?} lacks one of {parts:?}"
    );
}
