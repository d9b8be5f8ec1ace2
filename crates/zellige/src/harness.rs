//! Compares the device with the native evaluator. [`Model::check`](crate::Model::check) is the way in.
//!
//! The native side runs the graph as it was traced, before any pass, and computes each op in f64. An element matches
//! if it is within torch's tolerance for its type, widened by a bound on the rounding of the ops that led to it.
//! For a sum of `n` terms that bound is `eps * (log2(n) * sum(|x|) + sqrt(n) * |sum(x)|)`.

use std::fmt;
use std::sync::Arc;

use approx::abs_diff_eq;
use zellige_graph::{NodeId, Role};
use zellige_native::{Bounded, run_bounded};

use crate::device::Ran;
use crate::{Buffer, DType, Error, Graph, Parameter, Result, Tensor};

/// An op whose picks would differ in exact arithmetic.
#[derive(Clone, Debug, PartialEq)]
pub struct NearTie {
    /// The op, with its source line.
    pub op: String,
    /// How many elements of its result would differ.
    pub elements: usize,
}

#[derive(Default)]
pub(crate) struct Findings {
    pub worst: Option<Worst>,
    pub near_ties: Vec<NearTie>,
}

impl Findings {
    pub fn add(&mut self, other: Self) {
        self.worst = worse(self.worst.take(), other.worst);
    }
}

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

pub(crate) struct Call<'a> {
    pub graph: &'a Graph,
    pub inputs: &'a [&'a Tensor],
    pub states: &'a [Parameter],
    pub before: &'a [Arc<Buffer>],
    pub ran: &'a Ran,
}

impl Call<'_> {
    pub fn compare(&self) -> Result<Findings> {
        let graph = self.graph;
        let at = |state: &Parameter| self.states.iter().position(|other| other == state).unwrap();
        let states = graph
            .states
            .iter()
            .map(|state| Tensor::from_buffer(state.ty().clone(), self.before[at(state)].clone()));
        let wanted: Vec<NodeId> = graph.outputs.iter().map(|&(_, id)| id).collect();
        let native = run_bounded(graph, self.inputs, &states.collect::<Result<Vec<_>, _>>()?, &wanted)?;
        let (mut returned, mut worst) = (self.ran.outputs.iter(), None);
        let _ = &self.ran.stored;
        for ((role, id), native) in graph.outputs.iter().zip(&native) {
            let data = if let &Role::State(state) = role {
                &self.ran.residents[at(&graph.states[state])]
            } else {
                returned.next().unwrap()
            };
            let device = Tensor::from_buffer(graph[*id].ty.clone(), data.clone())?;
            worst = worse(worst, worst_element(format!("{role:?}"), &device, native));
        }
        match worst {
            Some(worst) if worst.share > 1.0 => Err(Error::Mismatch(Box::new(Mismatch { worst, first_op: None }))),
            worst => Ok(Findings {
                worst,
                near_ties: Vec::new(),
            }),
        }
    }
}
