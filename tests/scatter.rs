//! Scatter, as PopTorch users call it.

use zellige::Passes;
use zellige::Reduction::{Max, Mean, Min, Mul, Sum};
use zellige::log::LogChecker;
use zellige::prelude::*;

use crate::support::*;

fn v() -> Tensor {
    floats(&[1., 3., 2., 4., 5., 6.])
}

#[test]
fn reductions_with_an_empty_segment() {
    let cases = [
        (Sum, [3., 12., 0., 6.]),
        (Mean, [1.5, 4., 0., 6.]),
        (Max, [2., 5., 0., 6.]),
        (Min, [1., 3., 0., 6.]),
        (Mul, [2., 60., 1., 6.]),
    ];
    for options in targets() {
        for (reduction, expected) in cases {
            let forward = |[src, index]: [Value; 2]| scatter(src, index, -1, None, reduction);
            assert_close(
                &with_gradient(&options, forward, [&v(), &index(&[0, 1, 0, 1, 1, 3])])[0],
                &expected,
            );
        }
    }
}

#[test]
fn composite_reductions() {
    let (high, pair) = (1.0 / (1.0 + (-1f64).exp()), (-1f64).exp().ln_1p());
    let (low, spread) = (1.0 - high, 0.5f64.sqrt());
    type Case<'a> = (fn([Value; 2]) -> Value, &'a [f64]);
    let cases: [Case; 4] = [
        (
            |[src, index]| scatter_softmax(src, index, -1, None),
            &[low, low, high, high, 1., 1.],
        ),
        (
            |[src, index]| scatter_log_softmax(src, index, -1, None),
            &[low.ln(), low.ln(), -pair, -pair, 0., 0.],
        ),
        (
            |[src, index]| scatter_logsumexp(src, index, -1, None),
            &[2. + pair, 4. + pair, 0., 6., 0., 5.],
        ),
        (
            |[src, index]| scatter_std(src, index, -1, None, true),
            &[spread, spread, 0., 0., 0., 0.],
        ),
    ];
    for options in targets() {
        for (forward, expected) in cases {
            assert_close(
                &with_gradient(&options, forward, [&v(), &index(&[0, 1, 0, 1, 5, 3])])[0],
                expected,
            );
        }
    }
}

#[test]
fn out_takes_part_and_changes_in_place() {
    type Case<'a> = (fn([Value; 3]) -> Vec<Value>, [f64; 6], &'a [i64]);
    let cases: [Case; 3] = [
        (
            |[src, index, out]| <[_; 2]>::from(scatter_max(src, index, -1, (out, 6))).into(),
            [10., 3., 11., 5., 23., 6.],
            &[6, 1, 6, 4, 6, 5],
        ),
        (
            |[src, index, out]| <[_; 2]>::from(scatter_min(src, index, -1, (out, 6))).into(),
            [1., 1., 4., 1., 2., 1.],
            &[0, 6, 3, 6, 2, 6],
        ),
        (
            |[src, index, out]| vec![scatter_mul(src, index, -1, (out, 6))],
            [10., 3., 44., 5., 46., 6.],
            &[],
        ),
    ];
    for options in targets() {
        for (forward, expected, args) in cases {
            let mut out = floats(&[10., 1., 11., 1., 23., 1.]);
            let outputs = checked(
                &options,
                forward,
                Args::new([&v(), &index(&[0, 1, 4, 2, 3, 5])]).out(&mut out),
            );
            assert_close(&outputs[0], &expected);
            assert_close(&out, &expected);
            assert_eq!(outputs.get(1).map_or(Vec::new(), Tensor::to_vec::<i64>), args);
        }
    }
}

#[test]
fn the_zeros_of_scatter_add_leave_the_graph_and_tile_memory() {
    const LINE: &str = "Removing zeros output to scatter_add";
    let (src, by) = (random(&[6, 64], 1), index(&[0, 1, 0, 1, 1, 300]));
    for options in targets() {
        let run = |remove_zeros_output| {
            let options = options.clone().passes(Passes {
                remove_zeros_output,
                ..Passes::default()
            });
            let mut model = inference_model(|[src, index]| scatter_add(src, index, 0, None)).with_options(options);
            let (outputs, log) = LogChecker::capture(|| model.check([&src, &by]).unwrap());
            let has_zeros = |graph: &zellige::Graph| graph.to_string().contains("Constant(f32");
            assert!(has_zeros(model.traced_graph().unwrap()));
            assert_eq!(has_zeros(model.optimized_graph().unwrap()), !remove_zeros_output);
            assert_eq!(log.contains(&[LINE]), remove_zeros_output);
            outputs
        };
        let (with, without) = (run(true), run(false));
        assert_eq!(with[0], without[0]);
        assert!(with.stats.peak_tile_bytes < without.stats.peak_tile_bytes);

        let mut zeros = Tensor::zeros(DType::F32, &[301, 64]);
        let into_out = |[src, index, out]: [Value; 3]| scatter_add(src, index, 0, out);
        let (_, log) = LogChecker::capture(|| checked(&options, into_out, Args::new([&src, &by]).out(&mut zeros)));
        assert!(!log.contains(&[LINE]));
        assert_eq!(zeros, with[0]);
    }
}

#[test]
fn an_expanded_index_moves_whole_rows() {
    const LINE: &str = "Removing index expansion node:";
    let (src, by) = (random(&[10, 6, 16], 1), index(&[0, 1, 0, 1, 1, 3]));
    let plain = |[src, index]: [Value; 2]| scatter_add(src, index, 1, None);
    let by_hand = |[src, index]: [Value; 2]| scatter_add(src, index.reshape(&[1, 6, 1]).expand(&[10, 6, 16]), 1, None);
    for options in targets() {
        for forward in [plain, by_hand] {
            let mut model = inference_model(forward).with_options(options.clone());
            let (_, log) = LogChecker::capture(|| model.check([&src, &by]).unwrap());
            log.assert_contains(&[LINE, "Expand", "i32[10, 6, 16]"]);
            assert!(!model.optimized_graph().unwrap().to_string().contains("i32[10, 6, 16]"));
        }
        let differing = Tensor::random_index(&[10, 6, 16], 4, 2);
        assert!(
            !LogChecker::capture(|| checked(&options, plain, [&src, &differing]))
                .1
                .contains(&[LINE])
        );
    }
}

#[test]
fn an_index_of_the_full_shape() {
    for options in targets() {
        for shape in [&[5][..], &[2, 5], &[2, 5, 5]] {
            let (src, by) = (random(shape, 1), Tensor::random_index(shape, 3, 2));
            for reduction in [Max, Min, Mul] {
                let [out, _] = with_gradient(
                    &options,
                    |[src, index]| scatter(src, index, -1, None, reduction),
                    [&src, &by],
                );
                assert_eq!(
                    out.shape().last(),
                    Some(&(by.to_vec::<i64>().into_iter().max().unwrap() as usize + 1))
                );
            }
        }
    }
}

#[test]
fn models_can_be_destroyed_and_made_again() {
    for options in targets().flat_map(|options| std::iter::repeat_n(options, 20)) {
        let mut model = inference_model(|[src, index]| scatter_sum(src, index, 0, None)).with_options(options);
        assert_close(
            &model.call([&v(), &index(&[0, 1, 0, 1, 1, 3])]).unwrap()[0],
            &[3., 12., 0., 6.],
        );
        model.destroy();
    }
}

#[test]
fn a_hub_larger_than_a_tile_is_shared_evenly() {
    let edges = 400_000;
    let (src, by) = (
        random(&[edges, 4], 1),
        Tensor::from_fn(&[edges], |edge| if edge % 8 == 0 { edge as i64 % 1000 } else { 7 }),
    );
    let mut model = inference_model(|[src, index]| scatter_sum(src, index, 0, None));
    model.check([&src, &by]).unwrap();
    let (program, report) = (model.placed().unwrap().program(), model.report().unwrap());
    let (step, cost) = program
        .steps()
        .zip(&report.steps)
        .max_by_key(|(_, cost)| cost.all_vertices)
        .unwrap();
    assert!(
        step.tiles.len() >= 500 && cost.imbalance() < 1.5,
        "{} tiles, {}",
        step.tiles.len(),
        cost.imbalance()
    );
}
