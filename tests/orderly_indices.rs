//! Indices that are sorted, or that stay near a diagonal as those of a batch of small graphs do.

use zellige::prelude::*;
use zellige::{Executor, Passes, Plan};

use crate::support::*;

const NODES: usize = 1200;

fn options() -> Options {
    Options::new().target(Target::bow().with_tiles(96))
}

/// Edges of which each stays within a graph of `size` nodes.
fn batch(size: usize, degree: usize, seed: u64) -> [Tensor; 3] {
    let [from, to] = [seed, seed + 1].map(|seed| {
        let within = Tensor::random_index(&[NODES * degree], size, seed).to_vec::<i64>();
        let in_its_graph = |(edge, node): (usize, i64)| (edge / degree / size * size) as i64 + node;
        Tensor::from(within.into_iter().enumerate().map(in_its_graph).collect::<Vec<_>>())
    });
    [random(&[NODES, 12], seed), from, to]
}

fn aggregate([x, from, to]: [Value; 3]) -> Value {
    scatter_sum(index_select(x, 0, from), to, 0, NODES)
}

fn attend([x, from, to]: [Value; 3]) -> Value {
    let scores = index_select(x, 0, from) * index_select(x, 0, to);
    scatter_max(
        scatter_softmax(scores, to, 0, NODES) * index_select(x, 0, from),
        to,
        0,
        NODES,
    )
    .0
}

fn with_self_loops([x, from, to]: [Value; 3]) -> Value {
    let [from, to] = [from, to].map(|ends| concat(&[ends, arange(DType::I64, NODES)], 0));
    scatter_mean(index_select(x, 0, from).tanh(), to, 0, NODES) + attend([x, from, to])
}

#[test]
fn both_executors_agree_with_the_oracle_and_each_other() {
    for layer in [aggregate, attend, with_self_loops] {
        for (size, degree) in [(10, 1), (24, 3), (12, 9)] {
            let [x, from, to] = batch(size, degree, 1);
            let anywhere = Tensor::random_index(to.shape(), NODES, 5);
            for inputs in [[&x, &from, &to], [&x, &from, &anywhere]] {
                let [fast, checked] = [Executor::Fast, Executor::Checked].map(|executor| options().executor(executor));
                assert_eq!(
                    with_gradient(&fast, layer, inputs),
                    with_gradient(&checked, layer, inputs)
                );
            }
        }
    }
}

#[test]
fn small_graphs_take_fewer_cycles_in_one_program() {
    let mut model = inference_model(aggregate).with_options(options());
    let cycles = [1, 3, 5].map(|seed| model.check(&batch(12, 4, seed)[..]).unwrap().stats.cycles);
    assert_eq!(model.wrong_guesses(), 0);
    let scattered = model.check(&batch(NODES, 4, 1)[..]).unwrap().stats.cycles;
    assert_eq!(model.wrong_guesses(), 1);
    assert!(
        cycles.iter().all(|&cycles| 3 * cycles < 2 * scattered),
        "{cycles:?}, {scattered}"
    );
}

#[test]
fn one_stray_edge_plans_again_and_changes_no_weight_twice() {
    let [x, from, to] = batch(12, 4, 1);
    let mut stray = to.to_vec::<i64>();
    stray[3] = NODES as i64 - 1;
    let stray = Tensor::from(stray);
    let trained = |plan| {
        let weights = Weights::seeded(0);
        let layer = nn::Linear::new(&weights, "layer", 12, 12);
        let loss = move |[x, from, to]: [Value; 3]| aggregate([layer.forward(x), from, to]).sin().mean(..);
        let mut model = training_model(loss, Optimizer::sgd(&weights, 0.5)).with_options(options().plan(plan));
        [&to, &stray, &to]
            .iter()
            .for_each(|to| drop(model.call([&x, &from, to]).unwrap()));
        (model.wrong_guesses(), crate::systems::values(&weights))
    };
    let [(guessing, ours), (plain, library)] = [Plan::Best, Plan::Poplibs].map(trained);
    assert_eq!((guessing, plain), (1, 0));
    assert_all_close(&ours, &library);
}

#[test]
fn a_sorted_index_is_found_and_guarded() {
    let sorted: Vec<i64> = (0..40_000).map(|row| (f64::from(row).sqrt() * 6.0) as i64).collect();
    let src = random(&[sorted.len(), 8], 1);
    let mut model = inference_model(|[src, by]| scatter_softmax(src, by, 0, NODES)).with_options(options());
    let quick = model.check([&src, &Tensor::from(sorted.clone())]).unwrap().stats.cycles;
    let mut swapped = sorted;
    swapped.swap(10_000, 30_000);
    let slow = model.check([&src, &Tensor::from(swapped)]).unwrap().stats.cycles;
    assert!(model.wrong_guesses() == 1 && 2 * quick < slow, "{quick}, {slow}");
}

#[test]
fn a_later_iteration_may_break_the_guess() {
    let [x, from, to] = [0, 1, 2].map(|nth| {
        let [first, second] = [batch(12, 2, 1), batch(600, 2, 3)].map(|batch| batch[nth].clone());
        inference_model(|[a, b]| concat(&[a, b], 0))
            .native([&first, &second])
            .unwrap()
            .remove(0)
    });
    let mut model = inference_model(aggregate).with_options(options().device_iterations(2));
    model.check([&x, &from, &to]).unwrap();
    assert_eq!(model.wrong_guesses(), 1);
}

#[test]
fn nothing_is_guessed_if_compiling_again_is_an_error() {
    let mut model = inference_model(aggregate).with_options(options().forbid_recompilation());
    for size in [12, NODES] {
        model.check(&batch(size, 2, 1)[..]).unwrap();
    }
    assert_eq!(model.wrong_guesses(), 0);
}

/// The edges of [`batch`], under other numbers for the nodes.
fn renumbered(ends: &Tensor) -> Tensor {
    const STRIDE: i64 = 517;
    let ends = ends.to_vec::<i64>();
    Tensor::from_fn(&[ends.len()], |edge| ends[edge] * STRIDE % NODES as i64)
}

#[test]
fn a_constant_graph_is_partitioned_whatever_its_numbering() {
    let [x, from, to] = batch(12, 8, 1);
    let [from, to] = [&from, &to].map(renumbered);
    let weights = Weights::seeded(0);
    let linear = nn::Linear::new(&weights, "linear", 12, 12);
    for layer in [aggregate, attend, with_self_loops] {
        let layers = |[x]: [Value; 1]| {
            let [from, to] = [&from, &to].map(|ends| constant(ends.clone()));
            let result = (0..3).fold(x, |x, _| layer([linear.forward(x).tanh(), from, to]) + x);
            (result, result.sin().mean(..))
        };
        let cycles = |partition_graphs: bool, executor: Executor| {
            let passes = Passes {
                partition_graphs,
                ..Passes::default()
            };
            let options = options().passes(passes).executor(executor);
            let mut model = training_model(layers, Optimizer::sgd(&weights, 0.0)).with_options(options);
            model.check([&x]).unwrap().stats.cycles
        };
        let [partitioned, as_numbered] = [true, false].map(|is_on| cycles(is_on, Executor::Fast));
        assert_eq!(partitioned, cycles(true, Executor::Checked));
        assert!(partitioned < as_numbered, "{partitioned}, {as_numbered}");
    }
}
