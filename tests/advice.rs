//! Each remedy is applied as its line says, and must give what it promised.

use zellige::machine::Execution;
use zellige::prelude::*;
use zellige::profile::{Profile, Remedy};
use zellige::{LossScaling, Plan, begin_block};

use crate::graphs::{Network, Sizes, tiles};
use crate::support::random;

/// What a user's program has that a remedy may change.
#[derive(Clone)]
struct Setup {
    options: Options,
    dtype: DType,
    is_sorted: bool,
}

impl Setup {
    fn new(options: Options) -> Self {
        Self {
            options,
            dtype: DType::F32,
            is_sorted: false,
        }
    }

    fn after(mut self, line: &str) -> Self {
        let (call, rest) = line
            .rsplit_once(['('])
            .filter(|_| !line.contains("//"))
            .or(line.split_once('('))
            .unwrap();
        let number = || rest.trim_end_matches(')').parse().unwrap();
        let options = self.options.clone();
        match call {
            "weights.with_dtype" => self.dtype = DType::F16,
            "segment_coo" => self.is_sorted = true,
            "options.constant_input" => self.options = options.constant_input(number()),
            "options.loss_scaling" => self.options = options.loss_scaling(LossScaling::Automatic),
            "options.half_partials" => self.options = options.half_partials(true),
            "options.device_iterations" => self.options = options.device_iterations(number()),
            "options.gradient_accumulation" => self.options = options.gradient_accumulation(number()),
            "options.target(target.with_tiles" => self.options = options.target(Target::default().with_tiles(number())),
            "options.execution" => self.options = options.execution(Execution::Pipelined),
            "options.chips" => self.options = options.chips(number()),
            "options.memory_proportion" => {
                let share = rest.trim_start_matches("0, ").trim_end_matches(')');
                self.options = options.memory_proportion(0, share.parse().unwrap());
            }
            _ => panic!("{line} is not known"),
        }
        self
    }
}

type Program<'p> = &'p dyn Fn(&Setup) -> (Model<'static>, Vec<Tensor>);

/// The profile of a program, and the real cycles after each of its remedies.
fn followed(setup: &Setup, program: Program<'_>) -> (Profile, Vec<u64>) {
    let (mut model, inputs) = program(setup);
    let profile = model.profile(&inputs[..]).unwrap();
    let follow = |remedy: &Remedy| {
        let (mut model, inputs) = program(&remedy.line.lines().fold(setup.clone(), Setup::after));
        let real = model
            .call(&inputs[..])
            .unwrap_or_else(|error| panic!("{}: {error}", remedy.name))
            .stats
            .cycles;
        let promised = remedy.after.cycles.unwrap();
        assert!(
            (real as f64 / promised as f64 - 1.0).abs() <= 0.05,
            "{}: {real} cycles, not {promised}",
            remedy.name
        );
        real
    };
    let cycles = remedies(&profile).iter().map(follow).collect();
    (profile, cycles)
}

fn remedies(profile: &Profile) -> &[Remedy] {
    &profile.advice.as_ref().unwrap().remedies
}

#[track_caller]
fn assert_offers(profile: &Profile, words: &[&str]) {
    let is_offered = |word: &&str| remedies(profile).iter().any(|remedy| remedy.name.contains(word));
    assert!(words.iter().all(is_offered), "{profile}\nlacks one of {words:?}");
}

fn graph_program(network: Network, sizes: Sizes) -> impl Fn(&Setup) -> (Model<'static>, Vec<Tensor>) {
    move |setup| {
        let mut inputs = sizes.inputs(setup.dtype);
        if setup.is_sorted {
            let ends = inputs[1].to_vec::<i64>();
            let mut order: Vec<usize> = (0..sizes.edges).collect();
            order.sort_by_key(|&edge| ends[sizes.edges + edge]);
            inputs[1] = Tensor::from_fn(&[2, sizes.edges], |at| {
                ends[at - at % sizes.edges + order[at % sizes.edges]]
            });
        }
        (
            network.trainer(sizes, setup.dtype, setup.options.clone()),
            inputs.into(),
        )
    }
}

#[test]
fn advice_for_graph_networks_is_kept_and_ranked_by_real_gain() {
    let like_cora = Sizes {
        nodes: 2708,
        edges: 10_556,
        features: 96,
        width: 16,
    };
    for network in [Network::Gcn, Network::Gat, Network::SchNet] {
        let (profile, cycles) = followed(&Setup::new(Options::new()), &graph_program(network, like_cora));
        assert_eq!(
            remedies(&profile)[0].line,
            "options.constant_input(1)",
            "{network:?}: {profile}"
        );
        assert!(cycles.is_sorted(), "{network:?}: {cycles:?}");
        assert!(cycles.iter().all(|&after| after < profile.cycles().unwrap()));
    }
}

#[test]
fn each_remedy_for_a_graph_that_does_not_fit_fits() {
    let sizes = Sizes {
        nodes: 4000,
        edges: 16_000,
        features: 256,
        width: 32,
    };
    let (profile, _) = followed(&Setup::new(tiles(8)), &graph_program(Network::Sage, sizes));
    assert!(!profile.fits());
    assert_offers(&profile, &["tiles", "chips"]);
    assert!(
        !profile.to_string().contains("micro-batch"),
        "a graph cannot be cut into rows"
    );
}

fn perceptron(rows: usize, trains: bool) -> impl Fn(&Setup) -> (Model<'static>, Vec<Tensor>) {
    move |setup| {
        let weights = Weights::seeded(0).with_dtype(setup.dtype);
        let mlp = nn::Mlp::new(&weights, "mlp", &[128, 128, 8]);
        let model = match trains {
            true => training_model(move |[x]| mlp.forward(x).sin().mean(..), Optimizer::sgd(&weights, 0.1)),
            false => inference_model(move |[x]| mlp.forward(x)),
        };
        (
            model.with_options(setup.options.clone()),
            vec![random(&[rows, 128], 1).cast(setup.dtype)],
        )
    }
}

#[test]
fn a_batch_that_does_not_fit_is_cut_or_halved() {
    for (rows, trains) in [(2560, false), (1536, true)] {
        let (profile, _) = followed(&Setup::new(tiles(4)), &perceptron(rows, trains));
        assert!(!profile.fits());
        assert_offers(&profile, &["micro-batch", "f16", "tiles"]);
    }
}

#[test]
fn tiny_micro_batches_are_advised_to_grow() {
    let (profile, _) = followed(
        &Setup::new(Options::new().gradient_accumulation(8)),
        &perceptron(64, true),
    );
    assert_eq!(remedies(&profile)[0].line, "options.gradient_accumulation(4)");
    assert!(
        profile
            .advice
            .unwrap()
            .rejected
            .contains(&"Use a micro-batch of 4".into())
    );
}

#[test]
fn stages_that_run_in_turn_are_advised_to_overlap() {
    let program = |setup: &Setup| {
        let weights = Weights::seeded(0).with_dtype(setup.dtype);
        let [first, last] = ["first", "last"].map(|name| nn::Mlp::new(&weights, name, &[64, 64, 64]));
        let model = inference_model(move |[x]| {
            begin_block("first", 0);
            let hidden = first.forward(x);
            begin_block("last", 1);
            last.forward(hidden)
        });
        (
            model.with_options(setup.options.clone()),
            vec![random(&[512, 64], 1).cast(setup.dtype)],
        )
    };
    let in_turn = tiles(4).device_iterations(8).execution(Execution::Sharded);
    assert_offers(&followed(&Setup::new(in_turn), &program).0, &["Pipeline"]);
}

#[test]
fn half_partial_sums_are_tried_for_products_of_halves() {
    let setup = Setup {
        dtype: DType::F16,
        ..Setup::new(Options::new())
    };
    let profile = followed(&setup, &perceptron(4096, true)).0;
    assert!(profile.to_string().contains("Keep partial sums in f16"), "{profile}");
}

#[test]
fn a_scatter_is_advised_to_sort_its_index() {
    let program = |setup: &Setup| {
        let mut index = Tensor::random_index(&[100_000], 20_000, 2);
        let is_sorted = setup.is_sorted;
        if is_sorted {
            index.as_mut_slice::<i64>().unwrap().sort_unstable();
        }
        let model = inference_model(move |[src, index]| match is_sorted {
            true => segment_coo(src, index, 20_000, Reduction::Sum),
            false => scatter_sum(src, index, 0, 20_000),
        });
        (
            model.with_options(setup.options.clone()),
            vec![random(&[100_000, 16], 1).cast(setup.dtype), index],
        )
    };
    assert_offers(
        &followed(&Setup::new(Options::new()), &program).0,
        &["Sort", "constant"],
    );
}

#[test]
fn advice_changes_nothing_and_a_call_gives_none() {
    let sizes = Sizes {
        nodes: 50,
        edges: 200,
        features: 8,
        width: 8,
    };
    let inputs = sizes.inputs(DType::F32);
    let [mut advised, mut plain] = [(); 2].map(|()| Network::Gcn.trainer(sizes, DType::F32, tiles(8)));
    assert!(advised.profile(&inputs[..]).unwrap().advice.is_some());
    for _ in 0..2 {
        let (outputs, profile) = advised.call_profiled(&inputs[..]).unwrap();
        assert_eq!(
            outputs.loss().unwrap(),
            plain.call(&inputs[..]).unwrap().loss().unwrap()
        );
        assert!(profile.advice.is_none());
    }
    assert_eq!(advised.compilations(), 1);
}

#[test]
fn a_profile_answers_for_both_plans_and_says_what_would_make_the_library_fit() {
    let program = perceptron(1024, true);
    let (mut model, inputs) = program(&Setup::new(tiles(4)));
    let profile = model.profile(&inputs[..]).unwrap();
    let answers = profile.answers.clone().unwrap();
    assert_eq!(answers.best, Some(profile.outcome()));
    assert!(profile.fits() && !answers.poplibs.unwrap().fits, "{profile}");
    let remedies = answers.poplibs_advice.unwrap().remedies;
    assert!(!remedies.is_empty(), "{profile}");
    for remedy in remedies {
        let library = Setup::new(tiles(4).plan(Plan::Poplibs));
        let (mut model, inputs) = program(&remedy.line.lines().fold(library, Setup::after));
        let stats = model.call(&inputs[..]).unwrap().stats;
        assert_eq!(Some(stats.cycles), remedy.after.cycles, "{}", remedy.name);
    }
}
