//! Loops: a graph that runs many times, with values that it carries from trip to trip.
//!
//! A body is traced like any other part of a model, on placeholders. What depends on those is then lifted into a graph
//! of its own. Everything else stays outside, and is computed once.

mod gradient;
mod outline;
mod prune;
mod retrace;

use std::fmt;
use std::hash::{Hash, Hasher};
use std::ops::{Deref, Range};
use std::sync::Arc;

pub(crate) use gradient::gradients;
pub(crate) use prune::prune;
pub use retrace::retraced;

use crate::tracer::{call, emit, ensure, with_tracer};
use crate::{Graph, Node, NodeId, Op, Type, Value};

/// How a loop runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct Trips {
    /// The number of trips.
    pub count: usize,
    /// The trips take the slices from the last to the first.
    pub is_reversed: bool,
    /// The first carried value is one bool, and the loop ends before a trip that finds it false. The slices of trips
    /// that do not run are zero.
    pub ends_early: bool,
    /// The gradient computes all of each trip again, and keeps only the carried values from the forward pass.
    pub is_recomputed: bool,
    /// Each trip is a step of a recurrent layer, or of its gradient. Only the plans depend on that.
    #[serde(default)]
    pub is_cell: bool,
}

/// The body of a loop, and what its inputs and outputs are for.
///
/// The op and its body have the same inputs: first the carried values, then the sliced ones, and then those that are
/// the same in each trip. The op's sliced inputs have one more axis in front, with a position for each trip.
///
/// The body's outputs are the next carried values, and then those that are stacked along such an axis. The op has a
/// result for each. Until the passes have run, it has one more for each node of the body, which stacks that node.
#[derive(Debug, serde::Serialize, serde::Deserialize)]
pub struct Region {
    /// What one trip computes.
    pub body: Graph,
    /// How it runs.
    pub trips: Trips,
    /// The number of carried inputs.
    pub carried: usize,
    /// The number of sliced inputs.
    pub sliced: usize,
}

/// A [`Region`] as an op. Only its clones are equal to it.
#[derive(Clone, serde::Serialize, serde::Deserialize)]
pub struct Loop(#[serde(with = "crate::portable::shared")] Arc<Region>);

impl Region {
    /// The positions of the sliced inputs.
    pub fn sliced_inputs(&self) -> Range<usize> {
        self.carried..self.carried + self.sliced
    }

    /// The node of the body that gives a result, if there is such a result.
    pub fn source(&self, result: usize) -> Option<NodeId> {
        let outputs = &self.body.outputs;
        let node = result
            .checked_sub(outputs.len())
            .filter(|&node| node < self.body.nodes.len());
        outputs
            .get(result)
            .map(|&(_, id)| id)
            .or(node.map(|node| NodeId(node as u32)))
    }

    /// A type with a position for each trip in front.
    pub fn stack_of(&self, ty: &Type) -> Type {
        Type::new(ty.dtype, &[&[self.trips.count], &ty.shape[..]].concat())
    }

    pub(crate) fn result_type(&self, result: usize) -> Option<Type> {
        let own = &self.body[self.source(result)?].ty;
        Some(if result < self.carried {
            own.clone()
        } else {
            self.stack_of(own)
        })
    }

    pub(crate) fn takes(&self, inputs: &[&Type]) -> bool {
        let expected = |(position, own): (usize, &Type)| match self.sliced_inputs().contains(&position) {
            true => self.stack_of(own),
            false => own.clone(),
        };
        self.body
            .inputs
            .iter()
            .enumerate()
            .map(expected)
            .eq(inputs.iter().copied().cloned())
    }
}

impl Graph {
    /// Whether another graph has the same nodes. Loops that were traced apart are compared by their bodies.
    pub fn has_the_nodes_of(&self, other: &Self) -> bool {
        let is_same = |(a, b): (&Node, &Node)| {
            let (Op::Loop(first), Op::Loop(second)) = (&a.op, &b.op) else {
                return a == b;
            };
            (a.result, &a.inputs, &a.ty, a.origin) == (b.result, &b.inputs, &b.ty, b.origin)
                && (first.trips, first.carried, first.sliced) == (second.trips, second.carried, second.sliced)
                && first.body.outputs == second.body.outputs
                && first.body.has_the_nodes_of(&second.body)
        };
        self.nodes.len() == other.nodes.len() && self.nodes.iter().zip(&other.nodes).all(is_same)
    }
}

impl Deref for Loop {
    type Target = Region;

    fn deref(&self) -> &Region {
        &self.0
    }
}

impl From<Region> for Loop {
    fn from(region: Region) -> Self {
        Self(Arc::new(region))
    }
}

impl PartialEq for Loop {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Loop {}

impl Hash for Loop {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl fmt::Debug for Loop {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} trips of {} nodes", self.trips.count, self.body.nodes.len())
    }
}

/// A value outside a loop, and the node that stands for it within.
#[derive(Clone, Copy)]
struct Passed {
    outside: Value,
    inside: NodeId,
}

/// A loop whose body is being traced, from [`repeat`].
#[must_use = "the loop only exists once it is finished"]
pub struct Body {
    trips: Trips,
    /// The first node that may belong to it.
    first: usize,
    carried: Vec<Passed>,
    sliced: Vec<Passed>,
    pinned: Vec<Passed>,
}

/// What a loop gives.
pub struct Looped {
    /// The carried values after the last trip.
    pub carried: Vec<Value>,
    /// Each stacked value of all trips, along a new first axis.
    pub stacked: Vec<Value>,
}

/// Starts a loop. The ops that are called on its values, up to [`Body::finish`], run in each trip. The program's size
/// does not depend on the number of trips.
pub fn repeat(trips: impl Into<Trips>) -> Body {
    Body {
        trips: trips.into(),
        first: with_tracer(|tracer| tracer.graph.nodes.len()),
        carried: Vec::new(),
        sliced: Vec::new(),
        pinned: Vec::new(),
    }
}

impl From<usize> for Trips {
    fn from(count: usize) -> Self {
        Self {
            count,
            ..Self::default()
        }
    }
}

fn placeholder(ty: Type) -> Value {
    emit(Op::Placeholder, &[], ty).snapshot()
}

impl Body {
    /// A value that starts as `first`, and that each trip hands to the next.
    #[track_caller]
    pub fn carry(&mut self, first: Value) -> Value {
        let inside = call("repeat", || placeholder(first.ty()));
        self.carried.push(Passed {
            outside: first.snapshot(),
            inside: inside.id(),
        });
        inside
    }

    /// The trip's own position along the first axis of `stack`.
    #[track_caller]
    pub fn slice(&mut self, stack: Value) -> Value {
        let inside = call("repeat", || {
            let (ty, count) = (stack.ty(), self.trips.count);
            ensure!(
                ty.shape.first() == Some(&count),
                "{ty} has no slice for each of {count} trips"
            );
            placeholder(Type::new(ty.dtype, &ty.shape[1..]))
        });
        self.sliced.push(Passed {
            outside: stack.snapshot(),
            inside: inside.id(),
        });
        inside
    }

    /// A value that is the same in each trip. The ops on it stay within the loop, so they only run if a trip does.
    #[track_caller]
    pub fn pin(&mut self, value: Value) -> Value {
        let inside = call("repeat", || placeholder(value.ty()));
        self.pinned.push(Passed {
            outside: value.snapshot(),
            inside: inside.id(),
        });
        inside
    }

    /// Ends the body. `next` has the new value of each that is carried, in order.
    #[track_caller]
    pub fn finish(self, next: &[Value], stacked: &[Value]) -> Looped {
        call("repeat", || {
            let types = |values: &mut dyn Iterator<Item = Value>| {
                values.map(|value| value.ty().to_string()).collect::<Vec<_>>()
            };
            let [taken, given] = [
                types(&mut self.carried.iter().map(|own| own.outside)),
                types(&mut next.iter().copied()),
            ];
            ensure!(taken == given, "the loop carries {taken:?}, but a trip gives {given:?}");
            let is_flag = |flag: &Value| flag.dtype() == zellige_data::DType::Bool && flag.ty().elements() == 1;
            ensure!(
                !self.trips.ends_early || next.first().is_some_and(is_flag),
                "a loop that ends early must carry one bool first"
            );
            let mut carried = self.outline(&[next, stacked].concat());
            Looped {
                stacked: carried.split_off(next.len()),
                carried,
            }
        })
    }
}
