//! Compares the device with the native evaluator. [`Model::check`](crate::Model::check) is the way in.
//!
//! The native side runs the graph as it was traced, before any pass, and computes each op in f64. An element matches
//! if it is within torch's tolerance for its type, widened by a bound on the rounding of the ops that led to it.
//! For a sum of `n` terms that bound is `eps * (log2(n) * sum(|x|) + sqrt(n) * |sum(x)|)`.

use std::fmt;
use std::sync::Arc;
use std::time::Instant;

use approx::abs_diff_eq;
use zellige_graph::{NodeId, Op, Role};
use zellige_machine::Run;
use zellige_native::{Bounded, run_bounded};

use crate::compile::{Arity, Program};
use crate::model::buffers;
use crate::{Buffer, DType, Error, Graph, Options, Result, Tensor};

/// How many nodes are fetched at a time in the search for the first that differs.
const NODES_AT_ONCE: usize = 16;

/// The element that is farthest from its native value, for its tolerance.
#[derive(Clone, Debug, PartialEq)]
pub struct Worst {
    /// The tensor that it is in.
    pub tensor: String,
    /// Its coordinates.
    pub position: Vec<usize>,
    /// What the device gave.
    pub device: f64,
    /// What the native evaluator gave.
    pub native: f64,
    /// The difference that was allowed.
    pub tolerance: f64,
    /// The difference as a share of that. Above 1 is a mismatch.
    pub share: f64,
}

impl fmt::Display for Worst {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            tensor,
            position,
            device,
            native,
            tolerance,
            ..
        } = self;
        write!(
            f,
            "{tensor} at {position:?} is {device} on the device and {native} natively, with a tolerance of {tolerance:.2e}"
        )
    }
}

/// A difference between the device and the native evaluator.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{worst}{}", first_op.as_ref().map_or(String::new(), |op| format!("; the first op that differs is {op}")))]
pub struct Mismatch {
    /// The worst element.
    pub worst: Worst,
    /// The first op whose result differs, with its source line. There is none if the difference goes away when
    /// every result is stored.
    pub first_op: Option<String>,
}

/// torch's (rtol, atol).
fn tolerances(dtype: DType) -> (f64, f64) {
    match dtype {
        DType::F16 => (1e-3, 1e-5),
        DType::F32 => (1.3e-6, 1e-5),
        DType::F64 => (1e-7, 1e-7),
        _ => (0.0, 0.0),
    }
}

pub(crate) fn worse(a: Option<Worst>, b: Option<Worst>) -> Option<Worst> {
    a.into_iter().chain(b).max_by(|a, b| a.share.total_cmp(&b.share))
}

fn worst_element(name: String, device: &Tensor, native: &Bounded) -> Option<Worst> {
    let (rtol, atol) = tolerances(device.dtype());
    let (got, want) = (device.to_vec::<f64>(), native.value.to_vec::<f64>());
    // Large integers can differ and still round to one float.
    let integers = (device.dtype() == DType::I64).then(|| (device.to_vec::<i64>(), native.value.to_vec::<i64>()));
    let slack = native.slack.as_ref().and_then(|slack| slack.as_slice::<f64>().ok());
    let tolerance = |at: usize| atol + rtol * want[at].abs() + slack.map_or(0.0, |slack| slack[at]);
    let share = |at: usize| match &integers {
        Some((got, want)) if got[at] == want[at] => 0.0,
        Some((got, want)) => got[at].abs_diff(want[at]) as f64 / tolerance(at),
        None if got[at] == want[at] || got[at].is_nan() && want[at].is_nan() => 0.0,
        None if abs_diff_eq!(got[at], want[at], epsilon = f64::MAX) => (got[at] - want[at]).abs() / tolerance(at),
        None => f64::INFINITY,
    };
    let (at, share) = (0..got.len())
        .map(|at| (at, share(at)))
        .rev()
        .max_by(|a, b| a.1.total_cmp(&b.1))?;
    let position = crate::Layout::dense(device.shape())
        .axes
        .iter()
        .map(|&(size, stride)| at / stride as usize % size)
        .collect();
    Some(Worst {
        tensor: name,
        position,
        device: got[at],
        native: want[at],
        tolerance: tolerance(at),
        share,
    })
}

/// The worst element of each of a graph's outputs in one run.
fn worst_elements(graph: &Graph, inputs: &[Tensor], states: &[Tensor], run: &Run) -> Result<Vec<Option<Worst>>> {
    let wanted: Vec<NodeId> = graph.outputs.iter().map(|&(_, id)| id).collect();
    let native = run_bounded(graph, &inputs.iter().collect::<Vec<_>>(), states, &wanted)?;
    let mut returned = run.outputs.iter();
    let compare = |((role, id), native): (&(Role, NodeId), &Bounded)| {
        let (name, data) = match role {
            &Role::State(state) => (
                format!("the new {}", graph.states[state].name()),
                run.residents.get(state),
            ),
            Role::Result(position) => (format!("output {position}"), returned.next()),
            Role::Loss => ("the loss".into(), returned.next()),
            Role::Named(name) => (name.clone(), returned.next()),
            Role::Gradient(name) => (format!("the gradient of {name}"), returned.next()),
            Role::Out(position) => (format!("out (input {position})"), returned.next()),
        };
        let device = data
            .map(|data| Tensor::from_buffer(graph[*id].ty.clone(), data.clone()))
            .transpose()?;
        Ok(device.and_then(|device| worst_element(name, &device, native)))
    };
    graph.outputs.iter().zip(&native).map(compare).collect()
}

/// The worst element of a run that matches, or else the mismatch.
pub(crate) fn compare(
    program: &Program,
    options: &Options,
    inputs: &[Tensor],
    residents: &[Arc<Buffer>],
    run: &Run,
) -> Result<Option<Worst>> {
    let graph = &program.traced;
    let before = graph
        .states
        .iter()
        .zip(residents)
        .map(|(state, data)| Tensor::from_buffer(state.get().ty().clone(), data.clone()));
    let states = before.collect::<Result<Vec<_>, _>>()?;
    match worst_elements(graph, inputs, &states, run)?
        .into_iter()
        .fold(None, worse)
    {
        Some(worst) if worst.share > 1.0 => Err(Error::Mismatch(Box::new(Mismatch {
            worst,
            first_op: first_op(graph, options, inputs, &states),
        }))),
        worst => Ok(worst),
    }
}

/// Runs the graph again with its nodes as outputs, a few at a time so that they fit.
fn first_op(graph: &Graph, options: &Options, inputs: &[Tensor], states: &[Tensor]) -> Option<String> {
    let computed: Vec<NodeId> = graph
        .iter()
        .filter(|(_, node)| !node.inputs.is_empty() && node.op != Op::Expand)
        .map(|(id, _)| id)
        .collect();
    let differing = |nodes: &[NodeId]| -> Result<Option<NodeId>> {
        let probe = Graph {
            outputs: nodes
                .iter()
                .enumerate()
                .map(|(position, &id)| (Role::Result(position), id))
                .collect(),
            ..graph.clone()
        };
        let arity = Arity {
            inputs: inputs.len(),
            outs: 0,
            has_upstream: false,
        };
        let mut program = Program::new(probe, arity, &options.effective_settings(), Instant::now())?;
        let run = program
            .executable
            .run(&buffers(inputs), &buffers(states), options.run)?;
        let worst = worst_elements(&program.traced, inputs, states, &run)?;
        Ok(worst
            .iter()
            .position(|worst| worst.as_ref().is_some_and(|worst| worst.share > 1.0))
            .map(|position| nodes[position]))
    };
    let one_by_one = |nodes: &[NodeId]| nodes.chunks(1).find_map(|node| differing(node).ok()?);
    let first = computed
        .chunks(NODES_AT_ONCE)
        .find_map(|nodes| differing(nodes).unwrap_or_else(|_| one_by_one(nodes)))?;
    let origin = &graph.origins[graph[first].origin];
    Some(format!("{origin} at {}", origin.source))
}
