//! Softmax over segments, as PyG users call it.

use zellige::prelude::*;

use crate::support::*;

fn by_index(dim: isize) -> impl Fn([Value; 2]) -> Value {
    move |[src, index]| softmax(src, Segments::Index(index, None), dim)
}

fn by_ptr(dim: isize) -> impl Fn([Value; 2]) -> Value {
    move |[src, ptr]| softmax(src, Segments::Ptr(ptr), dim)
}

#[test]
fn equal_logits_are_exact() {
    for options in targets() {
        for shape in [&[4][..], &[4, 1]] {
            let (ones, expected) = (
                Tensor::full(DType::F32, shape, 1.0),
                floats(&[0.5, 0.5, 1., 1.]).reshape(shape).unwrap(),
            );
            for (model, groups) in [
                (inference_model(by_index(0)), [0, 0, 1, 2]),
                (inference_model(by_ptr(0)), [0, 2, 3, 4]),
            ] {
                let mut model = model.with_options(options.clone());
                (0..2).for_each(|_| assert_eq!(model.check([&ones, &index(&groups)]).unwrap()[0], expected));
                assert_eq!(model.compilations(), 1);
            }
        }
    }
}

#[test]
fn equal_segments_are_a_dense_softmax() {
    let src = random(&[4, 8], 1);
    for options in targets() {
        let dense = with_gradient(&options, |[src]| src.reshape(&[2, 2, 8]).softmax(1), [&src]);
        assert_all_close(
            &with_gradient(&options, by_index(0), [&src, &index(&[0, 0, 1, 1])]),
            &dense,
        );
    }
}

#[test]
fn one_segment_is_a_dense_softmax() {
    for options in targets() {
        for (shape, dim) in [(&[4][..], 0), (&[4, 16], 0), (&[4, 4], -1), (&[4, 4, 16], 1)] {
            let src = random(shape, 1);
            let dense = with_gradient(&options, |[src]| src.softmax(dim), [&src]);
            assert_all_close(&with_gradient(&options, by_index(dim), [&src, &index(&[0; 4])]), &dense);
            assert_all_close(&with_gradient(&options, by_ptr(dim), [&src, &index(&[0, 4])]), &dense);
        }
    }
}

fn steps_named(model: &Model<'_>, name: &str) -> usize {
    model
        .placed()
        .unwrap()
        .program()
        .steps()
        .filter(|step| step.name == name)
        .count()
}

#[test]
fn ops_on_one_index_share_its_sort_and_a_constant_needs_none() {
    // With ids this sparse, sorting is the best plan.
    let ids = Tensor::random_index(&[5000], 300, 2).to_vec::<i64>();
    let inputs = [random(&[5000, 8], 1), Tensor::from_fn(&[5000], |row| ids[row] * 1000)];
    let sorts = |forward: fn([Value; 2]) -> Value, options: Options| {
        let mut model = inference_model(forward).with_options(options);
        model.check(&inputs[..]).unwrap();
        steps_named(&model, "rank keys") + steps_named(&model, "merge keys")
    };
    let alone: fn([Value; 2]) -> Value = |[src, index]| by_index(0)([src, index]);
    let several: fn([Value; 2]) -> Value =
        |[src, index]| scatter_log_softmax(by_index(0)([src.named("src"), index]) * src, index, 0, None);
    assert!(sorts(alone, Options::new()) > 0);
    assert_eq!(
        sorts(several, Options::new().gradient_of("src")),
        sorts(alone, Options::new())
    );
    assert_eq!(sorts(several, Options::new().constant_input(1)), 0);
}

#[test]
fn a_chain_of_elementwise_ops_is_one_vertex() {
    let mut model = inference_model(|[x, y]| where_(x.gt(y), (x * y + 1.0).tanh(), y.exp() / 2.0));
    model.check([&random(&[300, 7], 1), &random(&[300, 7], 2)]).unwrap();
    assert_eq!(steps_named(&model, "elementwise"), 1);
}
