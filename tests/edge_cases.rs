//! The right value where libraries differ or are wrong.

use zellige::Reduction::{LogSumExp, Max, Mean, Min, Mul, Std, Sum};
use zellige::prelude::*;

use crate::support::*;

const INF: f64 = f64::INFINITY;
const NAN: f64 = f64::NAN;
const STD: Reduction = Std { unbiased: true };

/// The first output, and then each input's gradient under `upstream`, on every target.
#[track_caller]
fn assert_gives<const N: usize>(
    forward: impl Fn([Value; N]) -> Value + Sync,
    inputs: [Tensor; N],
    upstream: &[f64],
    want: &[&[f64]],
) {
    let differentiated = |inputs: [Value; N]| {
        let before = inputs.map(Value::snapshot);
        let result = forward(before);
        let sources: Vec<Value> = before.into_iter().filter(|input| input.dtype().is_float()).collect();
        let gradients = match upstream {
            [] => Vec::new(),
            _ => zellige::gradients(result, constant(upstream).cast(result.dtype()), &sources),
        };
        (result, gradients)
    };
    for options in targets() {
        let outputs = checked(&options, differentiated, &inputs[..]);
        assert_eq!(outputs.len(), want.len());
        outputs.iter().zip(want).for_each(|(got, want)| assert_close(got, want));
    }
}

fn reduce(reduction: Reduction) -> impl Fn([Value; 2]) -> Value {
    move |[src, index]| scatter(src, index, 0, None, reduction)
}

#[test]
fn infinities_and_nan_are_ordinary_members() {
    let inputs = || {
        [
            floats(&[-INF, -INF, INF, 7., NAN, 3., -INF, 2.]),
            index(&[0, 0, 1, 1, 2, 2, 4, 4]),
        ]
    };
    assert_gives(reduce(Max), inputs(), &[], &[&[-INF, INF, NAN, 0., 2.]]);
    assert_gives(reduce(Min), inputs(), &[], &[&[-INF, 7., NAN, 0., -INF]]);
    assert_gives(reduce(LogSumExp), inputs(), &[], &[&[-INF, INF, NAN, 0., 2.]]);
    assert_gives(
        |[src, index]| scatter_max(src, index, 0, None).1,
        inputs(),
        &[],
        &[&[0., 2., 4., 8., 7.]],
    );
    assert_gives(
        |[src, index]| scatter_softmax(src, index, 0, None),
        inputs(),
        &[],
        &[&[NAN, NAN, NAN, NAN, NAN, NAN, 0., 1.]],
    );
    let logs: &[f64] = &[NAN, NAN, NAN, NAN, NAN, NAN, -INF, 0.];
    assert_gives(
        |[src, index]| scatter_log_softmax(src, index, 0, None),
        inputs(),
        &[],
        &[logs],
    );
}

#[test]
fn the_first_winner_takes_the_whole_gradient() {
    assert_gives(
        reduce(Min),
        [floats(&[4., 0., 0., 9.]), index(&[0; 4])],
        &[5.],
        &[&[0.], &[0., 5., 0., 0.]],
    );
    let inputs = [floats(&[6., 8.]), index(&[0, 1]), floats(&[6., 7., -0.5])];
    let onto = |[src, index, out]: [Value; 3]| scatter(src, index, 0, out, Max);
    assert_gives(
        onto,
        inputs,
        &[2., 3., 4.],
        &[&[6., 8., -0.5], &[0., 3.], &[2., 0., 4.]],
    );
}

#[test]
fn a_product_has_its_gradient_at_zeros() {
    let inputs = [floats(&[2., 0., 7., 0., 0., 3.]), index(&[0, 0, 0, 2, 2, 2])];
    assert_gives(
        reduce(Mul),
        inputs,
        &[1., 1., 1.],
        &[&[0., 1., 0.], &[0., 14., 0., 0., 0., 0.]],
    );
}

#[test]
fn means() {
    let onto = |[src, index, out]: [Value; 3]| scatter_mean(src, index, 0, out);
    assert_gives(
        onto,
        [floats(&[1., 2.]), index(&[1, 1]), floats(&[9., 5.])],
        &[1., 4.],
        &[&[9., 4.], &[2., 2.], &[1., 2.]],
    );
    assert_gives(reduce(Mean), [floats(&[1., 2., 6.]), index(&[1])], &[], &[&[0., 3.]]);
    assert_gives(
        reduce(Mean),
        [Tensor::from([-1, -2, 1, 2]), index(&[0, 0, 1, 1])],
        &[],
        &[&[-2., 1.]],
    );
    assert_gives(
        reduce(Mean),
        [Tensor::full(DType::F16, &[5000], 300.0), index(&[0; 5000])],
        &[],
        &[&[300.]],
    );
}

#[test]
fn integers_wrap_and_their_extremes_are_members() {
    let inputs = || [Tensor::from([i32::MAX, 1, i32::MIN]), index(&[0, 0, 2])];
    assert_gives(reduce(Sum), inputs(), &[], &[&[i32::MIN.into(), 0., i32::MIN.into()]]);
    assert_gives(reduce(Max), inputs(), &[], &[&[i32::MAX.into(), 0., i32::MIN.into()]]);
}

#[test]
fn std_is_stable_far_from_zero_and_has_no_epsilon() {
    let inputs = [
        floats(&[1e7, 1e7 + 1., 1e7 + 2., 0.1, 0.1, 0.1, 8.]),
        index(&[0, 0, 0, 1, 1, 1, 2]),
    ];
    assert_gives(
        reduce(STD),
        inputs,
        &[2., 1., 1.],
        &[&[1., 0., 0.], &[-1., 0., 1., 0., 0., 0., 0.]],
    );
}

#[test]
fn rows_outside_ptr_get_zeros() {
    let inputs = || [floats(&[9., 1., 1., 9.]), index(&[1, 3, 3])];
    assert_gives(
        |[src, ptr]| segment_csr(src, ptr, None, Sum),
        inputs(),
        &[3., 4.],
        &[&[2., 0.], &[0., 3., 3., 0.]],
    );
    let by_ptr = |[src, ptr]: [Value; 2]| softmax(src, Segments::Ptr(ptr), 0);
    assert_gives(
        by_ptr,
        inputs(),
        &[7., 4., 0., 7.],
        &[&[0., 0.5, 0.5, 0.], &[0., 1., -1., 0.]],
    );
    assert_gives(
        |[src, ptr]| gather_csr(src, ptr),
        [floats(&[5., 6.]), index(&[1, 2, 4])],
        &[],
        &[&[0., 5., 6., 6.]],
    );
    assert_gives(
        |[src, ptr]| segment_csr(src, ptr, None, Max),
        [floats(&[1.]), index(&[0])],
        &[],
        &[&[]],
    );
}

#[test]
fn nothing_in_gives_nothing_or_empty_segments() {
    for reduction in [Sum, Mean, Mul, Min, Max, LogSumExp, STD] {
        assert_gives(reduce(reduction), [floats(&[]), index(&[])], &[], &[&[]]);
        let sized = |[src, index]: [Value; 2]| scatter(src, index, 0, 2, reduction);
        assert_gives(
            sized,
            [floats(&[]), index(&[])],
            &[1., 1.],
            &[&[reduction.empty_value(); 2], &[]],
        );
    }
}

#[test]
fn each_segment_is_shifted_by_its_own_maximum() {
    let inputs = [floats(&[-3e38, -3e38, 3e38, 500., 500.]), index(&[0, 0, 1, 2, 2])];
    assert_gives(
        |[src, index]| scatter_softmax(src, index, 0, None),
        inputs,
        &[],
        &[&[0.5, 0.5, 1., 0.5, 0.5]],
    );
}

#[test]
fn the_axis_of_an_onnx_softmax_follows_its_opset() {
    let zeros = || [Tensor::zeros(DType::F32, &[1, 2, 4])];
    assert_gives(|[x]| onnx_softmax(x, 12, None), zeros(), &[], &[&[0.125; 8]]);
    assert_gives(|[x]| onnx_softmax(x, 13, None), zeros(), &[], &[&[0.25; 8]]);
    assert_gives(|[x]| onnx_softmax(x, 13, Some(1)), zeros(), &[], &[&[0.5; 8]]);
}

#[test]
fn fps_counts_exactly_and_never_repeats() {
    let line = |points: usize| Tensor::from_fn(&[points, 1], |point| point as f32);
    assert_eq!(
        checked(&Options::new(), |[src]| fps(src, Fps::ratio(0.07)), [&line(100)])[0].len(),
        7
    );
    assert_gives(
        |[src]| fps(src, Fps::ratio(1.0)),
        [Tensor::zeros(DType::F32, &[4, 3])],
        &[],
        &[&[0., 1., 2., 3.]],
    );
    let each = |[src, ptr]: [Value; 2]| fps(src, Fps::counts(&[2, 0, 1]).batch(Batch::Ptr(ptr)));
    assert_gives(each, [line(5), index(&[0, 3, 3, 5])], &[], &[&[0., 2., 3.]]);
    let far = Tensor::from_rows(&[[0f32], [4e4], [6e4]]).cast(DType::F16);
    assert_gives(|[src]| fps(src, Fps::count(2)), [far], &[], &[&[0., 2.]]);
}

#[test]
fn rows_and_segments_may_be_larger_than_a_tile() {
    for target in [Target::default(), Target::mk2()] {
        let options = Options::new().target(target.with_tiles(400).with_tile_bytes(16_384));
        for shape in [[3, 20_000], [20_000, 3]] {
            let (src, by) = (random(&shape, 1), Tensor::random_index(&shape[..1], 2, 2));
            let forward = |[src, index]: [Value; 2]| {
                (
                    scatter_softmax(src, index, 0, 2),
                    scatter_std(src, index, 0, 2, true),
                    src.logsumexp(..),
                )
            };
            assert_eq!(checked(&options, forward, [&src, &by])[1].shape(), [2, shape[1]]);
        }
    }
}

#[test]
fn a_zero_survives_factors_that_overflow() {
    let factors = |special: f64| {
        floats(
            &(0..900)
                .map(|at| {
                    [(450, 0.0), (7, special)]
                        .iter()
                        .find(|own| own.0 == at)
                        .map_or(10.0, |own| own.1)
                })
                .collect::<Vec<_>>(),
        )
    };
    for dtype in [DType::F16, DType::F32, DType::F64] {
        assert_gives(
            reduce(Mul),
            [factors(10.0).cast(dtype), index(&[0; 900])],
            &[],
            &[&[0.]],
        );
        assert_gives(|[src]| src.prod(0), [factors(10.0).cast(dtype)], &[], &[&[0.]]);
        assert_gives(
            reduce(Mul),
            [factors(INF).cast(dtype), index(&[0; 900])],
            &[],
            &[&[NAN]],
        );
    }
    assert_gives(
        reduce(Mul),
        [factors(0.0), index(&[0; 900])],
        &[1.],
        &[&[0.], &[0.; 900]],
    );
    let onto = |[src, index, out]: [Value; 3]| scatter_mul(src, index, 0, out);
    assert_gives(
        onto,
        [floats(&[1e30, 1e30]), index(&[0, 0]), floats(&[0.])],
        &[],
        &[&[0.]],
    );
}

#[test]
fn f16_meets_plain_numbers_in_f32() {
    let x = || [floats(&[1024.]).cast(DType::F16)];
    assert_gives(|[x]| x / 131_072.0, x(), &[], &[&[1. / 128.]]);
    assert_gives(|[x]| 131_072.0 / x, x(), &[], &[&[128.]]);
    assert_gives(|[x]| x.lt(1024.25), x(), &[], &[&[1.]]);
    assert_gives(|[x]| x.gelu_tanh(), x(), &[1.], &[&[1024.], &[1.]]);
}

#[test]
fn a_scalar_is_a_vector_of_one_along_a_dim() {
    let inputs = || [Tensor::scalar(3f32), Tensor::scalar(0)];
    let forward = |[x, at]: [Value; 2]| {
        [
            x.log_softmax(-1),
            x.sum(0),
            index_select(x, 0, at),
            gather(x, 0, at),
            scatter_softmax(x, at, 0, None),
        ]
    };
    assert_eq!(
        checked(&Options::new(), forward, &inputs()[..])[..],
        [0f32, 3., 3., 3., 1.].map(Tensor::scalar)
    );
    assert_gives(|[x, at]| scatter_sum(x, at + 1, 0, 2), inputs(), &[], &[&[0., 3.]]);
}

#[test]
fn wide_points_are_not_limited_by_one_tile() {
    for target in [Target::default(), Target::mk2()] {
        let options = Options::new().target(target.with_tile_bytes(64_000));
        let forward = |[x]: [Value; 1]| {
            (
                fps(x, Fps::count(9)),
                knn(x, x.slice(0, 0..3), 1, Batch::Single, Batch::Single),
            )
        };
        assert_eq!(
            checked(&options, forward, [&random(&[600, 500], 1)])[1].to_vec::<i64>(),
            [0, 1, 2]
        );
    }
}
