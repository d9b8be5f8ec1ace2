//! Elementwise functions, sorts and scans.

use zellige::prelude::*;

use crate::support::*;

const INF: f64 = f64::INFINITY;
const NAN: f64 = f64::NAN;

macro_rules! apply_unary {
    (|$($name:ident),*| $($variant:ident $method:ident $types:ident $prices:tt $doc:literal => $gradient:expr;)*) => {
        |[x]: [Value; 1]| vec![$(x.$method()),*]
    };
}

macro_rules! apply_binary {
    (|$($name:ident),*| $($variant:ident $method:ident $types:ident $prices:tt $doc:literal => $($gradient:expr),*;)*) => {
        |[a, b]: [Value; 2]| {
            let results = [$(zellige_data::Binary::$variant.takes(a.dtype()).then(|| a.$method(b))),*];
            results.into_iter().flatten().collect::<Vec<_>>()
        }
    };
}

fn arguments() -> Vec<f64> {
    let magnitudes = (-40..40)
        .map(|step| 1.37f64.powi(step))
        .chain([0.0, 0.5, 1.0, 2.5, 3.0, 88.0, 2e9, 1e22, 3e38, INF]);
    magnitudes.flat_map(|x| [x, -x]).chain([NAN]).collect()
}

#[test]
fn every_function_in_the_tables_matches_its_native_twin() {
    let x = Tensor::from(arguments());
    for dtype in [DType::F16, DType::F32, DType::F64] {
        checked(
            &Options::new(),
            zellige_data::unary_functions!(apply_unary),
            [&x.cast(dtype)],
        );
    }
    for dtype in [DType::F16, DType::F32, DType::F64, DType::I32, DType::I64] {
        let column = x.reshape(&[x.len(), 1]).unwrap();
        checked(
            &Options::new(),
            zellige_data::binary_functions!(apply_binary),
            [&column.cast(dtype), &x.cast(dtype)],
        );
    }
}

#[test]
fn floor_division_and_remainders_are_torchs() {
    let forward = |[a, b]: [Value; 2]| [a.floor_div(b), a.remainder(b), a.fmod(b)];
    let outputs = checked(
        &Options::new(),
        forward,
        [&floats(&[1., -7., 7., 5.]), &floats(&[0.1, 2., -2., INF])],
    );
    assert_close(&outputs[0], &[9., -4., -4., 0.]);
    assert_close(&outputs[1], &[0.099999987, 1., -1., 5.]);
    assert_close(&outputs[2], &[0.099999987, -1., 1., 5.]);
    let outputs = checked(&Options::new(), forward, [&index(&[-7, 7, 3]), &index(&[2, -2, 0])]);
    assert_eq!(
        outputs[..],
        [index(&[-4, -4, 0]), index(&[1, -1, 0]), index(&[-1, 1, 0])]
    );
}

#[test]
fn the_gradient_of_a_product_with_an_infinity_beside_a_zero() {
    let src = floats(&[INF, 0., -2., INF, 3., NAN, 0.]);
    let by = index(&[0, 0, 0, 1, 1, 2, 2]);
    let mut model = inference_model(|[src, by]| scatter_mul(src.named("src"), by, 0, 3))
        .with_options(Options::new().gradient_of("src"));
    let outputs = model.check([&src, &by]).unwrap();
    assert_close(outputs.gradient("src").unwrap(), &[0., -INF, NAN, 3., INF, 0., NAN]);
}

#[test]
fn a_sort_is_stable_with_nan_greatest() {
    let x = floats(&[2., NAN, 0., -0., -INF, 2.]);
    for options in targets() {
        let outputs = checked(
            &options,
            |[x]| (x.sort(0, false), x.argsort(0, true), x.topk(2, 0, false)),
            [&x],
        );
        assert_close(&outputs[0], &[-INF, 0., 0., 2., 2., NAN]);
        assert_eq!(outputs[1], index(&[4, 2, 3, 0, 5, 1]));
        assert_eq!(outputs[2], index(&[1, 0, 5, 2, 3, 4]));
        assert_eq!(outputs[4], index(&[4, 2]));
    }
}

#[test]
fn scans_by_hand() {
    let x = floats(&[2., 3., 0., 3., 0., 5.]);
    for options in targets() {
        let outputs = checked(
            &options.gradient_of("x"),
            |[x]| (x.named("x").cumprod(0), x.cumsum(0), x.cummax(0)),
            [&x],
        );
        assert_close(&outputs[0], &[2., 6., 0., 0., 0., 0.]);
        assert_close(&outputs[1], &[2., 5., 5., 8., 8., 13.]);
        assert_eq!(outputs[3], index(&[0, 1, 1, 3, 3, 5]));
        assert_close(outputs.gradient("x").unwrap(), &[4., 2., 24., 0., 0., 0.]);
    }
}

#[test]
fn sorts_and_scans_match_their_native_twins_along_any_axis() {
    for (dtype, dim) in [(DType::F32, 0), (DType::F16, 1), (DType::I64, 2), (DType::F64, 1)] {
        let x = Tensor::uniform(&[7, 300, 5], -3.0, 3.0, 1).cast(dtype);
        for options in targets() {
            checked(
                &options,
                |[x]| ((x * 3).sort(dim, true), x.cumsum(dim), x.cummin(dim)),
                [&x],
            );
        }
    }
}
