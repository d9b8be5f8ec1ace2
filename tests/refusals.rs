//! Bad input gets an error that names the cause, and changes nothing.

use zellige::Reduction::Sum;
use zellige::prelude::*;
use zellige::{Error, OpError};

use crate::support::*;

#[track_caller]
fn assert_refused<const N: usize>(forward: impl Fn([Value; N]) -> Value + Sync, inputs: [Tensor; N], parts: &[&str]) {
    let constants = (0..N).fold(Options::new(), Options::constant_input);
    for options in targets().chain([constants]) {
        assert_mentions(
            inference_model(&forward)
                .with_options(options)
                .call(&inputs[..])
                .unwrap_err(),
            parts,
        );
    }
}

#[test]
fn bad_indices_are_named_with_their_position_and_value() {
    let with = |entries: &[i64]| [floats(&[1., 2., 3.]), index(entries)];
    assert_refused(
        |[src, by]| scatter_sum(src, by, 0, None),
        with(&[0, -4, 1]),
        &["scatter_sum", "index[1] is -4", "negative"],
    );
    assert_refused(
        |[src, by]| scatter_mean(src, by, 0, 2),
        with(&[0, 1, 2]),
        &["scatter_mean", "index[2] is 2", "below 2"],
    );
    assert_refused(
        |[src, by]| index_select(src, 0, by),
        with(&[1 << 32]),
        &["index[0] is 4294967296"],
    );
    assert_refused(
        |[src, by]| index_select(src, 0, by * 2),
        with(&[1, 2]),
        &["index_select", "index[1] is 4"],
    );
    assert_refused(
        |[src, by]| segment_coo(src, by, None, Sum),
        with(&[0, 1, 0]),
        &["segment_coo", "index[2] is 0", "less than"],
    );
    assert_refused(
        |[src, ptr]| segment_csr(src, ptr, None, Sum),
        with(&[0, 2, 1]),
        &["ptr[2] is 1", "less than"],
    );
    assert_refused(
        |[src, ptr]| segment_csr(src, ptr, None, Sum),
        with(&[0, 4]),
        &["ptr[1] is 4"],
    );
}

#[test]
fn bad_shapes_and_types() {
    assert_refused(
        |[src, by]| scatter_sum(src, by, 0, None),
        [floats(&[1., 2., 3.]), index(&[0, 1])],
        &["[2]", "broadcast"],
    );
    assert_refused(
        |[src, by]| scatter_sum(src, by, 1, None),
        [floats(&[1.]), index(&[0])],
        &["dim 1", "f32[1]"],
    );
    assert_refused(
        |[src, by]| scatter_softmax(src, by, 0, None),
        [index(&[1]), index(&[0])],
        &["i64[1]", "float"],
    );
    let onto = |[src, by, out]: [Value; 3]| scatter_sum(src, by, 0, (out, 5));
    assert_refused(
        onto,
        [floats(&[1.]), index(&[0]), floats(&[0., 0.])],
        &["dim_size is 5", "2 segments"],
    );
    assert_refused(
        |[a, b]| a.matmul(b),
        [random(&[2, 3], 1), random(&[2, 3], 1)],
        &["matmul", "f32[2, 3]"],
    );
}

#[test]
fn bad_clouds() {
    let points = || random(&[4, 2], 1);
    assert_refused(
        |[src]| fps(src, Fps::ratio(1.5)),
        [points()],
        &["fps", "ratio[0] is 1.5"],
    );
    assert_refused(
        |[src]| fps(src, Fps::count(5)),
        [points()],
        &["count[0] is 5", "4 points"],
    );
    assert_refused(
        |[src]| fps(src, Fps::count(1)),
        [Tensor::from_rows(&[[0f32], [f32::INFINITY]])],
        &["src[1] is inf"],
    );
    assert_refused(
        |[src, by]| fps(src, Fps::count(1).batch(Batch::Index(by))),
        [points(), index(&[0, 1, 0, 1])],
        &["batch[2] is 0"],
    );
    assert_refused(
        |[x]| radius(x, x, -1.0, Batch::Single, Batch::Single, 2),
        [points()],
        &["radius", "r is -1"],
    );
}

#[test]
fn a_result_that_cannot_fit_is_refused_without_allocating_it() {
    let call =
        |last: i64| inference_model(|[src, by]| scatter_sum(src, by, 0, None)).call([&floats(&[1.]), &index(&[last])]);
    assert!(matches!(
        call(1 << 50),
        Err(Error::Op {
            error: OpError::TooLarge { .. },
            ..
        })
    ));
    assert!(matches!(call(2_000_000_000), Err(Error::OutOfMemory(_))));
}

#[test]
fn a_model_that_does_not_fit_names_the_tile_and_its_largest_tensors() {
    let options = Options::new().target(Target::default().with_tiles(4).with_tile_bytes(30_000));
    let mut model = inference_model(|[x]| x.named("features").matmul(x.transpose(0, 1))).with_options(options);
    let Err(Error::OutOfMemory(overflow)) = model.call([&random(&[200, 100], 1)]) else {
        panic!("it should not fit")
    };
    assert!(overflow.needed > overflow.capacity && overflow.capacity == 30_000);
    assert_mentions(
        overflow,
        &["tile ", "matmul f32[1, 200, 200]", "features f32[200, 100]"],
    );
}

#[test]
fn a_failed_call_changes_neither_out_nor_weights() {
    for options in targets() {
        let weights = Weights::seeded(0);
        let scale = weights.add("scale", floats(&[2.]));
        let forward = |[src, by, out]: [Value; 3]| scatter_sum(src * &scale, by, 0, out).sum(..);
        let mut model = training_model(forward, Optimizer::adam(&weights, 0.5)).with_options(options);
        let (src, mut out) = (floats(&[1., 2.]), floats(&[7., 8.]));
        assert!(model.call(Args::new([&src, &index(&[0, 2])]).out(&mut out)).is_err());
        assert_eq!((&out, scale.get()), (&floats(&[7., 8.]), floats(&[2.])));
        model.check(Args::new([&src, &index(&[0, 1])]).out(&mut out)).unwrap();
        assert_close(&out, &[9., 12.]);
        assert_close(&scale.get(), &[1.5]);
    }
}

#[test]
fn huge_constants_are_not_computed_on_the_host() {
    let scalar = [(zellige::Type::new(DType::F32, &[]), None)];
    let huge = || arange(DType::F32, 1_000_000_000) * 2.0;
    let stored = inference_model(|[x]| x + huge()).inspect(&scalar).unwrap();
    assert!(stored.overflow().is_some());
    let summed = inference_model(|[x]| x + huge().sum(..)).inspect(&scalar).unwrap();
    assert!(summed.program().steps().any(|step| step.name == "reduce axis"));
    let repeated =
        inference_model(|[src, ptr]| gather_csr(src, ptr)).call([&floats(&[1.]), &index(&[0, 2_000_000_000])]);
    assert!(matches!(repeated, Err(Error::OutOfMemory(_))));
}

#[test]
fn training_that_could_not_learn() {
    let (weights, x) = (Weights::seeded(0), floats(&[1.]));
    let weight = weights.add("weight", floats(&[1.]));
    let refusal = |forward: &(dyn Fn([Value; 1]) -> Value + Sync)| {
        training_model(forward, Optimizer::sgd(&weights, 0.1))
            .call([&x])
            .unwrap_err()
    };
    assert_mentions(
        refusal(&|[x]| (x * weight.value().detach()).sum(..)),
        &["no gradient for any"],
    );
    assert_mentions(
        refusal(&|[x]| nn::Linear::new(&weights, "late", 1, 1).forward(x).sum(..)),
        &["made inside the model"],
    );
}
