//! Farthest point sampling and neighbours.

use zellige::prelude::*;

use crate::support::*;

fn by_ptr(ratio: f64) -> impl Fn([Value; 2]) -> Value {
    move |[src, ptr]| fps(src, Fps::ratio(ratio).batch(Batch::Ptr(ptr)))
}

#[test]
fn one_cloud() {
    for options in targets() {
        for shape in [[1, 2], [2, 19], [3, 10], [19, 3]] {
            for ratio in [0.3, 0.5, 1.0] {
                let picks =
                    checked(&options, |[src]| fps(src, Fps::ratio(ratio)), [&random(&shape, 1)])[0].to_vec::<i64>();
                assert_eq!((picks[0], picks.len()), (0, (shape[0] as f64 * ratio).ceil() as usize));
            }
        }
        let line = Tensor::from_rows(&[[0f32], [1.], [10.], [4.], [7.]]);
        assert_eq!(
            checked(&options, |[src]| fps(src, Fps::count(4)), [&line])[0],
            index(&[0, 2, 3, 4])
        );
    }
}

#[test]
fn several_clouds_by_ptr_or_batch() {
    let points = random(&[19, 3], 1);
    for options in targets() {
        for ptr in [&[0, 13, 19][..], &[0, 2, 3, 4, 9, 11, 19], &[0, 1, 3, 4, 9, 18, 19]] {
            let batch = Tensor::from_fn(&[19], |point| {
                ptr.partition_point(|&start| start <= point as i64) as i64 - 1
            });
            for ratio in [0.4, 0.6, 1.0] {
                let by_batch = |[src, batch]: [Value; 2]| fps(src, Fps::ratio(ratio).batch(Batch::Index(batch)));
                assert_eq!(
                    checked(&options, by_ptr(ratio), [&points, &index(ptr)])[0],
                    checked(&options, by_batch, [&points, &batch])[0]
                );
            }
        }
    }
}

const CLOUDS: [&[i64]; 2] = [&[0, 29], &[0, 2, 6, 11, 28, 29]];

#[test]
fn random_starts_follow_the_seed() {
    let points = random(&[29, 3], 1);
    for (options, ptr) in targets().flat_map(|options| CLOUDS.map(|ptr| (options.clone(), ptr))) {
        let calls = |seed| {
            let forward = |[src, ptr]: [Value; 2]| fps(src, Fps::ratio(1.0).batch(Batch::Ptr(ptr)).random_start(true));
            let mut model = inference_model(forward).with_options(options.clone().random_seed(seed));
            [(); 3].map(|()| model.check([&points, &index(ptr)]).unwrap()[0].to_vec::<i64>())
        };
        let all = calls(5);
        assert_eq!(all, calls(5));
        assert_ne!(all, calls(6));
        assert!(all[0] != all[1] && all[1] != all[2]);
        for mut picks in all {
            ptr.windows(2)
                .for_each(|cloud| picks[cloud[0] as usize..cloud[1] as usize].sort_unstable());
            assert_eq!(picks, (0..29).collect::<Vec<_>>());
        }
    }
}

#[test]
fn fps_inside_a_training_model() {
    let points = random(&[29, 3], 1);
    for (options, ptr) in targets().flat_map(|options| CLOUDS.map(|ptr| (options.clone(), index(ptr)))) {
        for ratio in [0.15, 0.7, 1.0] {
            let picks = checked(&options, by_ptr(ratio), [&points, &ptr])[0].len();
            let weights = Weights::seeded(1);
            let layer = nn::Linear::new(&weights, "linear", picks, picks);
            let forward = |inputs| {
                let result = layer.forward(by_ptr(ratio)(inputs).cast(DType::F32));
                (result, nn::mse_loss(result, result.full_like(1.0), None))
            };
            let mut model = training_model(forward, Optimizer::sgd(&weights, 1e-4)).with_options(options.clone());
            let native = model.native([&points, &ptr]).unwrap();
            let first = model.check([&points, &ptr]).unwrap();
            assert_within(&first[0], &native[0].to_vec(), 1e-5, 1e-5);
            assert_within(first.loss().unwrap(), &native[1].to_vec(), 1e-5, 1e-6);
            let later = (0..4).map(|_| model.check([&points, &ptr]).unwrap()).last().unwrap();
            assert!(later.loss().unwrap().item().unwrap() <= first.loss().unwrap().item().unwrap());
        }
    }
}

#[test]
fn memory_is_linear_in_the_points_and_the_program_does_not_grow_with_the_picks() {
    let needs = |points: usize, picks| {
        let model = inference_model(|[src]| fps(src, Fps::count(picks)));
        let placed = model
            .inspect(&[(zellige::Type::new(DType::F32, &[points, 3]), None)])
            .unwrap();
        (
            placed.memory().steps.iter().map(|step| step.chip_bytes).max().unwrap() / points,
            placed.program().steps().len(),
        )
    };
    let (small, large) = (needs(20_000, 5_000), needs(200_000, 50_000));
    assert!(small.0 < 200 && large.0 < 200 && large.1 < 50, "{small:?}, {large:?}");
}

#[test]
fn neighbours_are_sorted_by_distance_and_then_index() {
    let (x, y) = (
        Tensor::from_rows(&[[0f32], [2.], [4.], [5.]]),
        Tensor::from_rows(&[[3f32], [-9.]]),
    );
    for options in targets() {
        let search = |[x, y]: [Value; 2]| {
            (
                knn(x, y, 5, Batch::Single, Batch::Single),
                radius(x, y, 2.0, Batch::Single, Batch::Single, 3),
            )
        };
        let outputs = checked(&options, search, [&x, &y]);
        assert_eq!(outputs[0].to_vec::<i64>(), [1, 2, 3, 0, -1, 0, 1, 2, 3, -1]);
        assert_eq!(outputs[1].to_vec::<i64>(), [1, 2, -1, -1, -1, -1]);
    }
}

#[test]
fn a_cloud_that_fills_many_tiles_fits() {
    let options = Options::new().target(Target::bow().with_tiles(128).with_tile_bytes(64_000));
    let model = inference_model(|[points]: [Value; 1]| fps(points, Fps::ratio(0.25))).with_options(options);
    let profile = model.profile_memory([&random(&[30_000, 3], 1)]).unwrap();
    assert!(profile.fits(), "{profile}");
}
