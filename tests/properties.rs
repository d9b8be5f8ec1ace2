//! Random ops on random shapes, indices and machines.

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use zellige::Reduction::{LogSumExp, Max, Mean, Min, Mul, Std, Sum};
use zellige::prelude::*;
use zellige::{Error, Executor, Outputs, Passes, Plan};

use crate::support::random;

fn config() -> Config {
    let cases = std::env::var("PROPTEST_CASES").map_or(150, |cases| cases.parse().unwrap());
    Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        max_shrink_iters: 200,
        ..Config::default()
    }
}

fn machines() -> impl Strategy<Value = Options> {
    let sizes = (
        select(&[1, 2, 3, 7, 31, 200, 1472][..]),
        prop_oneof![1 => select(&[600, 4096][..]), 6 => select(&[24_000, 64_000, 638_976][..])],
    );
    let passes = prop_oneof![3 => Just([true; 12]), 1 => any::<[bool; 12]>()];
    (sizes, 0..5, passes).prop_map(|((tiles, bytes), kind, on)| {
        let (target, plan) = match kind {
            0 | 2 => (Target::mk2_indexed(), Plan::Best),
            1 => (Target::bow(), Plan::Poplibs),
            _ => (Target::default(), Plan::Best),
        };
        let passes = Passes {
            remove_zeros_output: on[0],
            remove_index_expansion: on[1],
            fold_constants: on[2],
            common_subexpressions: on[3],
            dead_code: on[4],
            fuse_composites: on[5],
            fuse_elementwise: on[6],
            in_place: on[7],
            simplify: on[8],
            compare_labels: on[9],
            move_products: on[10],
            partition_graphs: on[11],
        };
        Options::new()
            .target(target.with_tiles(tiles).with_tile_bytes(bytes))
            .plan(plan)
            .passes(passes)
    })
}

/// The device equals native, and both executors give the same bits and costs.
/// A float result also gives the gradient of a float first input.
fn assert_sound(
    options: Options,
    forward: impl Fn(&[Value]) -> Vec<Value> + Sync,
    inputs: &[Tensor],
) -> Result<(), TestCaseError> {
    let with_gradient = |inputs: &[Value]| {
        let (first, mut results) = (inputs[0].snapshot(), forward(inputs));
        if first.dtype().is_float() && results[0].dtype().is_float() {
            let upstream = constant(random(&results[0].shape(), 7).cast(results[0].dtype()));
            results.extend(zellige::gradients(results[0], upstream, &[first]));
        }
        results
    };
    let model = |options: Options| Model::variadic(with_gradient).with_options(options);
    let failed = |error: Error| TestCaseError::fail(error.to_string());
    // A refusal would also plan each of its remedies.
    prop_assume!(model(options.clone()).profile_memory(inputs).map_err(failed)?.fits());
    let expected = model(options.clone()).check(inputs).map_err(failed)?;
    let runs =
        [Executor::Checked, Executor::Fast].map(|executor| model(options.clone().executor(executor)).call(inputs));
    let observed = |outputs: &Outputs| {
        (
            outputs.to_vec(),
            outputs.stats.cycles,
            outputs.stats.supersteps,
            outputs.stats.peak_tile_bytes,
        )
    };
    for run in runs {
        prop_assert_eq!(
            observed(&run.map_err(|error| TestCaseError::fail(error.to_string()))?),
            observed(&expected)
        );
    }
    Ok(())
}

/// A shape with one axis that may be long.
fn shapes() -> impl Strategy<Value = (Vec<usize>, usize)> {
    let short = prop_oneof![1 => Just(0), 30 => 1..6usize, 8 => select(&[8, 16, 33, 70][..])];
    let long = prop_oneof![0..9usize, 9..300usize, 300..9000usize];
    (prop::collection::vec(short, 1..4), long, any::<usize>()).prop_map(|(mut shape, long, axis)| {
        let axis = axis % shape.len();
        shape[axis] = 1;
        shape[axis] = long.min(40_000 / shape.iter().product::<usize>().max(1));
        (shape, axis)
    })
}

fn float_types() -> impl Strategy<Value = DType> {
    select(&[DType::F32, DType::F32, DType::F32, DType::F64, DType::F16][..])
}

fn number_types() -> impl Strategy<Value = DType> {
    prop_oneof![3 => float_types(), 1 => select(&[DType::I32, DType::I64][..])]
}

fn reductions() -> impl Strategy<Value = Reduction> {
    select(
        &[
            Sum,
            Mean,
            Mul,
            Min,
            Max,
            LogSumExp,
            Std { unbiased: true },
            Std { unbiased: false },
        ][..],
    )
}

/// Values for a reduction. A long product needs factors near 1, and only plain reductions take integers.
fn members(shape: &[usize], dtype: DType, reduction: Reduction, seed: u64) -> Tensor {
    match reduction {
        LogSumExp | Std { .. } if dtype.is_integer() => random(shape, seed),
        Mul if dtype.is_float() => Tensor::uniform(shape, 0.99, 1.01, seed).cast(dtype),
        _ => Tensor::uniform(shape, -9.0, 9.0, seed).cast(dtype),
    }
}

#[derive(Clone, Debug)]
struct Index {
    segments: usize,
    /// Higher powers make hubs.
    skew: i32,
    dtype: DType,
    is_constant: bool,
    seed: u64,
}

impl Index {
    fn entries(&self, shape: &[usize]) -> Vec<i64> {
        let draws = Tensor::uniform(shape, 0.0, 1.0, self.seed).to_vec::<f64>();
        draws
            .iter()
            .map(|draw| (draw.powi(self.skew) * self.segments as f64) as i64)
            .collect()
    }

    fn unsorted(&self, shape: &[usize]) -> Tensor {
        Tensor::new(shape, &self.entries(shape)).unwrap().cast(self.dtype)
    }

    /// Each line along the last axis is in order.
    fn sorted(&self, shape: &[usize]) -> Tensor {
        let mut entries = self.entries(shape);
        entries
            .chunks_mut(shape[shape.len() - 1].max(1))
            .for_each(<[i64]>::sort_unstable);
        Tensor::new(shape, &entries).unwrap().cast(self.dtype)
    }

    fn ptr(&self, leading: &[usize], rows: usize) -> Tensor {
        Self {
            segments: rows + 1,
            ..self.clone()
        }
        .sorted(&[leading, &[self.segments.min(200) + 1]].concat())
    }

    fn options(&self, options: Options) -> Options {
        if self.is_constant {
            options.constant_input(1)
        } else {
            options
        }
    }
}

fn indices() -> impl Strategy<Value = Index> {
    let segments = prop_oneof![1..4usize, 4..100usize, 100..1500usize];
    (
        segments,
        select(&[1, 1, 6][..]),
        select(&[DType::I32, DType::I64][..]),
        prop::bool::weighted(0.25),
        any::<u64>(),
    )
        .prop_map(|(segments, skew, dtype, is_constant, seed)| Index {
            segments,
            skew,
            dtype,
            is_constant,
            seed,
        })
}

/// Along the axis alone, the leading axes, or every axis.
fn index_shape(shape: &[usize], axis: usize, kind: usize) -> Vec<usize> {
    [&shape[axis..=axis], &shape[..=axis], shape][kind].to_vec()
}

/// Clouds on a coarse grid, so that there are many ties, with their `ptr`.
fn clouds(dims: usize) -> impl Strategy<Value = (Tensor, Tensor)> {
    (
        prop::collection::vec(prop_oneof![0..20usize, 20..900usize], 3),
        select(&[3.0, 1e3][..]),
        any::<u64>(),
    )
        .prop_map(move |(sizes, side, seed)| {
            let ptr = Tensor::from_fn(&[sizes.len() + 1], |cloud| sizes[..cloud].iter().sum::<usize>() as i64);
            (
                Tensor::uniform(&[sizes.iter().sum(), dims], -side, side, seed)
                    .cast(DType::I32)
                    .cast(DType::F32),
                ptr,
            )
        })
}

proptest! {
    #![proptest_config(config())]

    #[test]
    fn scatters(options in machines(), (shape, axis) in shapes(), dtype in number_types(), reduction in reductions(), by in indices(), kind in 0..3usize, has_out: bool) {
        let src = members(&shape, dtype, reduction, by.seed);
        let mut reduced = shape.clone();
        reduced[axis] = by.segments;
        let out = (has_out && !matches!(reduction, Std { .. })).then(|| members(&reduced, dtype, reduction, 3));
        let inputs: Vec<Tensor> = [src, by.unsorted(&index_shape(&shape, axis, kind))].into_iter().chain(out).collect();
        assert_sound(by.options(options), |inputs| {
            let to = Destination { out: inputs.get(2).map(|out| out.snapshot()), dim_size: Some(by.segments) };
            match reduction {
                Max => <[_; 2]>::from(scatter_max(inputs[0], inputs[1], axis as isize, to)).into(),
                _ => vec![scatter(inputs[0], inputs[1], axis as isize, to, reduction)],
            }
        }, &inputs)?;
    }

    #[test]
    fn softmaxes(options in machines(), (shape, axis) in shapes(), dtype in float_types(), by in indices(), kind in 0..3usize, op in 0..5) {
        let groups = if op == 2 { by.ptr(&[], shape[axis]) } else { by.unsorted(&index_shape(&shape, axis, kind)) };
        assert_sound(by.options(options), |inputs| vec![match (op, axis as isize) {
            (0, dim) => scatter_softmax(inputs[0], inputs[1], dim, None),
            (1, dim) => scatter_log_softmax(inputs[0], inputs[1], dim, by.segments),
            (2, dim) => softmax(inputs[0], Segments::Ptr(inputs[1]), dim),
            (3, dim) => inputs[0].softmax(dim),
            (_, dim) => inputs[0].log_softmax(dim),
        }], &[members(&shape, dtype, Sum, by.seed), groups])?;
    }

    #[test]
    fn segment_reductions(options in machines(), (shape, axis) in shapes(), dtype in number_types(), reduction in reductions(), by in indices(), op in 0..3) {
        let groups = if op == 0 { by.ptr(&shape[..axis], shape[axis]) } else { by.sorted(&shape[..=axis]) };
        assert_sound(by.options(options), |inputs| vec![match op {
            0 => segment_csr(inputs[0], inputs[1], None, reduction),
            1 => segment_coo(inputs[0], inputs[1], None, reduction),
            _ => inputs[0].reduce(reduction, axis as isize),
        }], &[members(&shape, dtype, reduction, by.seed), groups])?;
    }

    #[test]
    fn gathers(options in machines(), (shape, axis) in shapes(), dtype in number_types(), by in indices(), op in 0..4) {
        let mut table = shape.clone();
        table[axis] = by.segments.min(200);
        let by = Index { segments: table[axis], ..by };
        let groups = match op {
            0 => by.unsorted(&shape[axis..=axis]),
            1 => by.unsorted(&shape),
            2 => by.sorted(&shape[..=axis]),
            _ => by.ptr(&shape[..axis], shape[axis]),
        };
        assert_sound(by.options(options), |inputs| vec![match op {
            0 => index_select(inputs[0], axis as isize, inputs[1]),
            1 => gather(inputs[0], axis as isize, inputs[1]),
            2 => gather_coo(inputs[0], inputs[1]),
            _ => gather_csr(inputs[0], inputs[1]),
        }], &[members(&table, dtype, Sum, by.seed), groups])?;
    }

    #[test]
    fn message_passing(options in machines(), edges in 0..3000usize, heads in 1..4usize, width in 1..20usize, by in indices(), reduction in select(&[Sum, Mean, LogSumExp][..])) {
        let inputs = [random(&[by.segments, heads, width], by.seed), by.unsorted(&[2, edges])];
        assert_sound(by.options(options), |inputs| {
            let (x, [src, dst]) = (inputs[0], [0, 1].map(|end| inputs[1].select(0, end)));
            let attention = edge_softmax(inputs[1], index_select(x.sum(-1), 0, src).tanh(), NormBy::Dst, by.segments);
            vec![scatter(index_select(x, 0, src) * attention.unsqueeze(-1), dst, 0, by.segments, reduction)]
        }, &inputs)?;
    }

    #[test]
    fn chains_of_ordinary_ops(options in machines(), (shape, _) in shapes(), dtype in float_types(), steps in prop::collection::vec((0..12, 0..3isize), 1..9), seed: u64) {
        assert_sound(options, |inputs| {
            let apply = |x: Value, &(op, dim): &(i32, isize)| {
                let dim = dim % x.rank() as isize;
                let (len, may_grow) = (x.size(dim), x.ty().elements() < 30_000);
                match op {
                    0 => x.tanh(),
                    1 => x * x.sigmoid() + 1.0,
                    2 => x.transpose(0, dim),
                    3 if len > 0 => x.strided(dim, len - 1, -2, len.div_ceil(2)),
                    4 if may_grow => concat(&[x, -x], dim),
                    5 => x - x.mean(dim).unsqueeze(dim),
                    6 if len > 0 => x * x.slice(dim, 0..1).cos(),
                    7 if may_grow => x.unsqueeze(-1).expand(&[x.shape(), vec![3]].concat()).flatten(dim),
                    8 => x.cast(DType::F64).sin().cast(x.dtype()),
                    9 => where_(uniform(&x.shape()).lt(0.5), x, 0.25),
                    10 => x + arange(x.dtype(), x.size(-1)).cos(),
                    _ => x.slice(dim, len / 3..len),
                }
            };
            vec![steps.iter().fold(inputs[0], apply)]
        }, &[random(&shape, seed).cast(dtype)])?;
    }

    #[test]
    fn matmuls(options in machines(), batch in 1..4usize, [m, k, n] in [0..150usize, 0..300usize, 1..70usize], dtype in float_types(), flipped: bool) {
        let b = if flipped { [batch, n, k] } else { [batch, k, n] };
        let inputs = [random(&[batch, m, k], 1).cast(dtype), random(&b, 2).cast(dtype)];
        assert_sound(options, |inputs| vec![inputs[0].matmul(if flipped { inputs[1].transpose(1, 2) } else { inputs[1] })], &inputs)?;
    }

    #[test]
    fn sampling(options in machines(), (points, ptr) in select(&[1, 2, 3, 3, 9][..]).prop_flat_map(clouds), dtype in float_types(), ratio in 0.01..1.0, random_start: bool) {
        let forward = |inputs: &[Value]| vec![fps(inputs[0], Fps::ratio(ratio).batch(Batch::Ptr(inputs[1])))];
        let inputs = [points.cast(dtype), ptr];
        assert_sound(options.clone(), forward, &inputs)?;
        let started = |[src, ptr]: [Value; 2]| fps(src, Fps::ratio(ratio).batch(Batch::Ptr(ptr)).random_start(random_start));
        prop_assert!(!matches!(inference_model(started).with_options(options).check(&inputs[..]), Err(Error::Mismatch(_))));
    }

    #[test]
    fn searches(options in machines(), (x, y) in select(&[1, 2, 3, 3, 9][..]).prop_flat_map(|dims| (clouds(dims), clouds(dims))), dtype in float_types(), k in 0..20usize, r in select(&[None, Some(2.0), Some(400.0)][..])) {
        assert_sound(options, |inputs| {
            let (of_x, of_y) = (Batch::Ptr(inputs[2]), Batch::Ptr(inputs[3]));
            vec![r.map_or_else(|| knn(inputs[0], inputs[1], k, of_x, of_y), |r| radius(inputs[0], inputs[1], r, of_x, of_y, k))]
        }, &[x.0.cast(dtype), y.0.cast(dtype), x.1, y.1])?;
    }
}
