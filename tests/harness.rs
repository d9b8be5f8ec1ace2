//! What a pass of the harness means, at any depth and in every number format.

use std::sync::{Arc, Mutex};

use zellige::graph::{NodeId, Op, Role, Trace, output};
use zellige::machine::{self, Route, Var};
use zellige::prelude::*;
use zellige::train::TrainingStep;
use zellige::{CustomOp, Element, Error, Graph, Overflow, Parameter, Program, Type, custom, f16, gradients, scope};
use zellige_native::{Against, Evidence, Verdict};

use crate::networks::{KINDS, LAYERS, Network};
use crate::support::*;

const PLANTED: f64 = 1.001;
const FLOATS: [DType; 2] = [DType::F32, DType::F16];

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Forward,
    Backward,
    Update,
}

/// The layer and phase whose vertex is wrong, if any is.
type Planted = Arc<Mutex<Option<(usize, Phase)>>>;

/// The identity, whose vertex can be made to be 0.1% off.
#[derive(Clone)]
struct Probe {
    layer: usize,
    phase: Phase,
    planted: Planted,
}

impl Probe {
    fn copy<T: Element>(&self, program: &mut machine::Program, from: Var, to: Var) {
        let whole = |var: Var| Route::spans(var, std::iter::once(0..var.elements()));
        let probe = self.clone();
        let mut set = program.compute_set("probe", &[0]);
        let from = set.read::<T>(whole(from));
        let to = set.write::<T>(whole(to));
        set.run(move |tile| {
            let is_wrong = *probe.planted.lock().unwrap() == Some((probe.layer, probe.phase));
            for (to, from) in tile.write(to).iter_mut().zip(tile.read(from)) {
                *to = T::from_f64(from.to_f64() * if is_wrong { PLANTED } else { 1.0 });
            }
            Ok(())
        });
    }
}

impl CustomOp for Probe {
    fn name(&self) -> &'static str {
        "probe"
    }

    fn output(&self, inputs: &[Type]) -> Result<Type, String> {
        Ok(inputs[0].clone())
    }

    fn native(&self, inputs: &[&Tensor]) -> Result<Tensor, String> {
        Ok(inputs[0].clone())
    }

    fn lower(&self, program: &mut machine::Program, inputs: &[(Var, Type)], ty: &Type) -> Var {
        let result = program.variable("probed", ty.dtype, ty.elements());
        program.map(result, machine::Mapping::new([(0, ty.elements())]));
        match ty.dtype {
            DType::F16 => self.copy::<f16>(program, inputs[0].0, result),
            _ => self.copy::<f32>(program, inputs[0].0, result),
        }
        result
    }

    fn gradient(&self, _: &[Value], _: Value, upstream: Value, _: usize) -> Option<Value> {
        Some(custom(
            Self {
                phase: Phase::Backward,
                ..self.clone()
            },
            &[upstream],
        ))
    }
}

/// One step of SGD, with a probe after each layer and on the new value of each layer's first weight.
fn probed_step(network: &Network, options: &Options, planted: &Planted) -> Program {
    let probe = |layer: usize, phase, x| {
        let planted = planted.clone();
        scope(&format!("probe{layer}"), || {
            custom(Probe { layer, phase, planted }, &[x])
        })
    };
    let weights = network.weights.trainable();
    let mut trace = Trace::begin(options.tracing(true, &options.new_seed()));
    let inputs = network
        .inputs(0)
        .map(|input| trace.input(input.ty().clone(), None).unwrap());
    let backward = || {
        let loss = network.loss(inputs, |layer, x| probe(layer, Phase::Forward, x));
        output(Role::Loss, loss);
        gradients(
            loss,
            loss.full_like(1.0),
            &weights.iter().map(Parameter::value).collect::<Vec<_>>(),
        )
    };
    let gradients = trace.enter(backward).unwrap();
    let update = |gradients: &[Value]| {
        let for_each_layer = weights.len() / LAYERS;
        for (nth, (weight, &gradient)) in weights.iter().zip(gradients).enumerate() {
            let next = weight.value() - gradient * 1e-4;
            let is_first = nth % for_each_layer == 0;
            weight.assign(if is_first {
                probe(nth / for_each_layer, Phase::Update, next)
            } else {
                next
            });
        }
    };
    Program::compile(
        TrainingStep::new(options).finish(trace, &gradients, update).unwrap(),
        options,
    )
    .unwrap()
}

#[test]
fn an_error_of_a_thousandth_in_any_layer_and_phase_is_caught_and_named() {
    let options = Options::new().target(Target::default().with_tiles(4));
    for (kind, dtype) in KINDS.into_iter().flat_map(|kind| FLOATS.map(|dtype| (kind, dtype))) {
        let network = Network::new(kind, dtype);
        let planted = Planted::default();
        let mut program = probed_step(&network, &options, &planted);
        let inputs = network.inputs(0);
        program.check(&inputs.each_ref()).unwrap();
        for phase in [Phase::Forward, Phase::Backward, Phase::Update] {
            for layer in 0..LAYERS {
                *planted.lock().unwrap() = Some((layer, phase));
                let Err(Error::Mismatch(mismatch)) = program.check(&inputs.each_ref()) else {
                    panic!("{phase:?} of layer {layer} of {kind:?} in {dtype} passes")
                };
                let direction = if phase == Phase::Backward { " backward" } else { "" };
                assert_mentions(
                    mismatch.first_op.unwrap(),
                    &[&format!("probe{direction} in probe{layer} at tests/harness.rs")],
                );
            }
        }
    }
}

fn trainer<'a>(network: &'a Network, options: Options) -> Model<'a> {
    training_model(
        |inputs| network.loss(inputs, |_, x| x),
        Optimizer::adam(&network.weights, 0.01),
    )
    .with_options(options)
}

#[test]
fn deep_networks_pass_on_every_target() {
    let seeds: usize = std::env::var("HARNESS_SEEDS").map_or(3, |seeds| seeds.parse().unwrap());
    for (first_seed, target) in (0..).step_by(seeds).zip(Target::PRESETS) {
        for (kind, dtype) in KINDS.into_iter().flat_map(|kind| FLOATS.map(|dtype| (kind, dtype))) {
            let network = Network::new(kind, dtype);
            let mut model = trainer(&network, Options::new().target(Target::preset(target).unwrap()));
            for seed in first_seed..first_seed + seeds as u64 {
                let outputs = model.check(&network.inputs(seed)[..]);
                outputs.unwrap_or_else(|error| panic!("{kind:?} in {dtype} on {target}, seed {seed}: {error}"));
            }
        }
    }
}

#[test]
fn deep_networks_pass_in_each_of_the_chips_f16_modes() {
    let modes = [
        Options::new().stochastic_rounding(true).overflow(Overflow::Saturate),
        Options::new().half_partials(true).overflow(Overflow::Nan),
    ];
    for (kind, options) in KINDS
        .into_iter()
        .flat_map(|kind| modes.clone().map(|options| (kind, options)))
    {
        let network = Network::new(kind, DType::F16);
        let mut model = trainer(&network, options);
        for seed in 0..2 {
            model
                .check(&network.inputs(seed)[..])
                .unwrap_or_else(|error| panic!("{kind:?}: {error}"));
        }
    }
}

/// Audits a machine that stores every node, and passes each result through `tamper`.
fn audit(graph: &Graph, inputs: &[Tensor], tamper: impl Fn(NodeId, Tensor) -> Tensor) -> Verdict {
    let states = Parameter::get_all(&graph.states);
    let mut values: Vec<Tensor> = Vec::new();
    for (id, node) in graph.iter() {
        let operands: Vec<&Tensor> = node.inputs.iter().map(|input| &values[input.index()]).collect();
        values.push(match node.op {
            Op::Input(position) => inputs[position].clone(),
            Op::State(position) => states[position].clone(),
            _ => tamper(
                id,
                zellige_native::evaluate(&graph.origins[node.origin], node, &operands).unwrap(),
            ),
        });
    }
    let outputs: Vec<Tensor> = graph.outputs.iter().map(|(_, id)| values[id.index()].clone()).collect();
    let evidence = Evidence {
        graph,
        inputs: &inputs.iter().collect::<Vec<_>>(),
        states: &states,
        outputs: &outputs,
        stored: &|id| Some(values[id.index()].clone()),
    };
    evidence.audit().unwrap()
}

fn scaled(tensor: &Tensor, factor: f64) -> Tensor {
    let elements = tensor.to_vec::<f64>();
    Tensor::from_fn(tensor.shape(), |at| elements[at] * factor).cast(tensor.dtype())
}

fn graph_of(mut model: Model<'_>, inputs: &[Tensor]) -> Graph {
    model.compile(inputs).unwrap();
    model.traced_graph().unwrap().clone()
}

#[test]
fn an_error_of_a_thousandth_in_a_built_in_op_is_caught() {
    for (kind, dtype) in KINDS.into_iter().flat_map(|kind| FLOATS.map(|dtype| (kind, dtype))) {
        let network = Network::new(kind, dtype);
        let inputs = network.inputs(0);
        let graph = graph_of(trainer(&network, Options::new()), &inputs);
        let needed = graph.ancestors(graph.roots());
        let heavy = graph.iter().filter(|(id, node)| {
            let sums = matches!(node.op, Op::MatMul | Op::Reduce(Reduction::Sum, _) | Op::Softmax(_));
            sums && needed[id.index()] && node.ty.dtype.is_float() && node.ty.elements() > 8
        });
        for (wrong, node) in heavy.step_by(11) {
            let verdict = audit(&graph, &inputs, |id, value| {
                if id == wrong { scaled(&value, PLANTED) } else { value }
            });
            assert_eq!(
                verdict.mismatch().map(|mismatch| mismatch.node),
                Some(wrong),
                "{node} of {kind:?}"
            );
        }
    }
}

#[test]
fn a_sequential_sum_passes_and_a_lost_term_does_not() {
    let rows = 20_000;
    for x in [
        Tensor::full(DType::F32, &[rows], 0.1),
        Tensor::uniform(&[rows], 0.5, 1.5, 1),
    ] {
        let inputs = [x];
        let graph = graph_of(inference_model(|[x]| x.reshape(&[1, rows]).sum(1)), &inputs);
        let terms = inputs[0].as_slice::<f32>().unwrap();
        let verdict = |terms: &[f32]| {
            let sum = Tensor::from([terms.iter().sum::<f32>()]);
            audit(&graph, &inputs, |id, value| match graph[id].op {
                Op::Reduce(..) => sum.reshape(value.shape()).unwrap(),
                _ => value,
            })
        };
        assert!(verdict(terms).mismatch().is_none());
        // Equal terms drift by several of themselves in a sequential sum.
        let lost = if terms[0] == terms[1] { 40 } else { 2 };
        assert_eq!(verdict(&terms[lost..]).mismatch().unwrap().against, Against::Op);
    }
}

#[test]
fn a_bias_that_each_ops_bound_allows_fails_against_the_whole() {
    const LEVELS: u32 = 17;
    let inputs = [random(&[1 << LEVELS], 1)];
    let halved = |x: Value, level: u32| x.slice(0, 0..1 << level) + x.slice(0, 1 << level..2 << level);
    let graph = graph_of(inference_model(|[x]| (0..LEVELS).rev().fold(x.tanh(), halved)), &inputs);
    let verdict = |epsilons: f32| {
        audit(&graph, &inputs, |id, value| match graph[id].op {
            Op::Unary(_) => value
                .to_vec()
                .into_iter()
                .map(|y: f32| y + y.abs() * epsilons * f32::EPSILON)
                .collect::<Vec<_>>()
                .into(),
            _ => value,
        })
    };
    assert!(verdict(0.0).mismatch().is_none());
    assert_eq!(verdict(4.5).mismatch().unwrap().against, Against::Whole);
}

#[test]
fn one_long_segment_passes_on_few_tiles() {
    let rows = 30_000;
    let options = Options::new().target(Target::default().with_tiles(2));
    let inputs = [Tensor::full(DType::F32, &[rows], 0.1), index(&vec![0; rows])];
    let forward = |[src, by]: [Value; 2]| {
        [Reduction::Sum, Reduction::Mean, Reduction::LogSumExp].map(|reduction| scatter(src, by, 0, 1, reduction))
    };
    checked(&options, forward, &inputs[..]);
}

#[test]
fn a_pick_that_rounding_flips_is_a_near_tie() {
    let x = Tensor::from([1f32, 1.]);
    let nudge = Tensor::from([0f32, 1e-9]);
    let outputs = checked(&Options::new(), |[x, nudge]| (x + nudge).argmax(0), [&x, &nudge]);
    assert_eq!(outputs[0].to_vec::<i64>(), [0]);
    assert_mentions(&outputs.near_ties[0], &["1 of the picks of argmax at tests/harness.rs"]);
}
