//! Compares the device with the native evaluator. [`Model::check`](crate::Model::check) is the way in.
//!
//! The native side runs the graph as it was traced, before any pass. Each op, or fused group of ops, is checked on the
//! inputs that the device really had, within the rounding of that op alone. The outputs are then checked against a
//! run of the whole graph in f64, within what arithmetic in the model's own types strays from it.
//!
//! That last tolerance is 8 times the distance of a run in which each result is moved by its op's bound. A failure is
//! tried again with other and larger moves. No tolerance is absolute, so a check is as strict at any scale.
//!
//! | Op | Its bound, where `eps` is that of f32 or f64 |
//! |---|---|
//! | Moves, comparisons, minima, maxima, integers | Exact |
//! | Arithmetic | 1 to 2 `eps` of the result |
//! | `exp`, `sin` and the other functions | 6 `eps` of the result |
//! | A sum of `n` terms, in any order; a matrix product | `eps × (2 + sqrt(n)) × sum(abs(x))`, and what the terms lose if they all round the same way |
//! | Mean, std, softmax, logsumexp | Those of the sums and functions that they are made of |
//! | A result in f16 | Half an ULP more, or one under stochastic rounding. f16 partial sums and the overflow modes are allowed for |
//! | A custom op | One ULP, and 1e-5 of its result's largest magnitude |
//!
//! A comparison, `argmax`, sort, `fps` or `knn` may pick differently in f64 where two values are nearly equal. That is
//! no fault: the whole run follows the device's picks, and `Outputs::near_ties` lists the ops. An element is not
//! checked where a right machine could give anything, as when a fused divisor is within rounding of zero, or a partial
//! sum may overflow.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use zellige_graph::{NodeId, Role};
use zellige_native::{Against, Comparison, Evidence};

use crate::device::Ran;
use crate::{Buffer, Error, Graph, Layout, Parameter, Result, Tensor};

/// An op whose picks would differ in exact arithmetic. That is no fault.
#[derive(Clone, Debug, PartialEq)]
pub struct NearTie {
    /// The op, with its source line.
    pub op: String,
    /// How many elements of its result would differ.
    pub elements: usize,
}

impl fmt::Display for NearTie {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rounding decides {} of the picks of {}", self.elements, self.op)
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
    /// The first op whose result differs, with its source line. There is none if each op is right, and only
    /// the whole is off.
    pub first_op: Option<String>,
}

/// What the harness has found in the runs of one call.
#[derive(Default)]
pub(crate) struct Findings {
    pub worst: Option<Worst>,
    pub near_ties: Vec<NearTie>,
}

impl Findings {
    pub fn add(&mut self, other: Self) {
        self.worst = self
            .worst
            .take()
            .into_iter()
            .chain(other.worst)
            .max_by(|a, b| a.share.total_cmp(&b.share));
        self.near_ties.extend(other.near_ties);
    }
}

/// One run of one of a program's graphs.
pub(crate) struct Call<'a> {
    pub graph: &'a Graph,
    pub inputs: &'a [&'a Tensor],
    /// The parameters of the whole program.
    pub states: &'a [Parameter],
    /// Their values before the run.
    pub before: &'a [Arc<Buffer>],
    pub ran: &'a Ran<'a>,
}

impl Call<'_> {
    /// What a run that matches shows, or else the mismatch.
    pub fn compare(&self) -> Result<Findings> {
        let positions: HashMap<&Parameter, usize> = self.states.iter().zip(0..).collect();
        let resident = |residents: &[Arc<Buffer>], state: &Parameter| {
            Tensor::from_buffer(state.ty().clone(), residents[positions[state]].clone())
        };
        let mut returned = self.ran.outputs.iter().cloned();
        let outputs = self.graph.outputs.iter().map(|(role, id)| match *role {
            Role::State(state) => resident(&self.ran.residents, &self.graph.states[state]),
            _ => Tensor::from_buffer(
                self.graph[*id].ty.clone(),
                returned.next().expect("the run has each output"),
            ),
        });
        let states = self.graph.states.iter().map(|state| resident(self.before, state));
        let evidence = Evidence {
            graph: self.graph,
            inputs: self.inputs,
            states: &states.collect::<Result<Vec<_>, _>>()?,
            outputs: &outputs.collect::<Result<Vec<_>, _>>()?,
            stored: &|id| self.ran.stored(id),
        };
        let verdict = evidence.audit()?;
        if let Some(mismatch) = verdict.mismatch() {
            return Err(Error::Mismatch(Box::new(Mismatch {
                worst: self.describe(mismatch),
                first_op: (mismatch.against == Against::Op).then(|| self.op_of(mismatch.node)),
            })));
        }
        let near_tie = |&(node, elements): &(NodeId, usize)| NearTie {
            op: self.op_of(node),
            elements,
        };
        Ok(Findings {
            worst: verdict.worst.map(|worst| self.describe(worst)),
            near_ties: verdict.near_ties.iter().map(near_tie).collect(),
        })
    }

    fn op_of(&self, node: NodeId) -> String {
        let origin = &self.graph.origins[self.graph[node].origin];
        format!("{origin} at {}", origin.source)
    }

    fn name_of(&self, node: NodeId) -> String {
        match self
            .graph
            .outputs
            .iter()
            .find(|(_, id)| *id == node)
            .map(|(role, _)| role)
        {
            Some(&Role::State(state)) => format!("the new {}", self.graph.states[state].name()),
            Some(Role::Result(position)) => format!("output {position}"),
            Some(Role::Loss) => "the loss".into(),
            Some(Role::Named(name)) => name.clone(),
            Some(Role::Gradient(name)) => format!("the gradient of {name}"),
            Some(Role::Out(position)) => format!("out (input {position})"),
            None => format!("the result of {}", self.graph.origins[self.graph[node].origin]),
        }
    }

    fn describe(&self, comparison: Comparison) -> Worst {
        let layout = Layout::dense(&self.graph[comparison.node].ty.shape);
        let coordinate = |&(size, stride): &(usize, isize)| comparison.element / stride as usize % size;
        Worst {
            tensor: self.name_of(comparison.node),
            position: layout.axes.iter().map(coordinate).collect(),
            device: comparison.device,
            native: comparison.native,
            tolerance: comparison.tolerance,
            share: comparison.share,
        }
    }
}
