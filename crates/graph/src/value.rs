//! Symbolic tensors.

use std::collections::HashMap;

use zellige_data::{DType, Element, Layout, with_element};

use crate::gradient::carrying;
use crate::guard::implied_segments;
use crate::ops::constant;
use crate::tracer::{Tracer, call, emit, ensure, fail, on_behalf_of, refuse, with_tracer};
use crate::{Guard, Node, NodeId, Op, Parameter, Tensor, Type};

/// A tensor inside a model: its type is known, and its elements exist only when the model runs.
#[derive(Clone, Copy, Debug)]
pub struct Value {
    trace: u32,
    id: NodeId,
    /// The value stays as it is when it is passed as `out`.
    frozen: bool,
}

impl Tracer {
    pub(crate) fn value(&self, id: NodeId) -> Value {
        Value {
            trace: self.id,
            id,
            frozen: false,
        }
    }
}

impl Value {
    pub(crate) fn id(self) -> NodeId {
        let latest = with_tracer(|tracer| {
            let mut id = self.id;
            while let Some(&next) = tracer.overwritten.get(&id).filter(|_| !self.frozen) {
                id = next;
            }
            (tracer.id == self.trace).then_some(id)
        });
        latest.unwrap_or_else(|| refuse("a value comes from another model or an earlier compilation".into()))
    }

    pub(crate) fn first_id(self) -> NodeId {
        self.id
    }

    pub(crate) fn of(id: NodeId) -> Self {
        Self {
            frozen: true,
            ..with_tracer(|tracer| tracer.value(id))
        }
    }

    pub(crate) fn node(self) -> Node {
        let id = self.id();
        with_tracer(|tracer| tracer.graph[id].clone())
    }

    pub(crate) fn overwrite(self, result: Self) {
        let (old, new) = (self.id(), result.id());
        if !self.frozen && old != new {
            with_tracer(|tracer| tracer.overwritten.insert(old, new));
        }
    }

    /// The value as it is now, like torch's `clone`: an op that takes the copy as `out` changes neither.
    pub fn snapshot(self) -> Self {
        Self::of(self.id())
    }

    /// The element type and shape.
    pub fn ty(self) -> Type {
        self.node().ty
    }

    /// The element type.
    pub fn dtype(self) -> DType {
        self.ty().dtype
    }

    /// The size of each axis.
    pub fn shape(self) -> Vec<usize> {
        self.ty().shape
    }

    /// The number of axes.
    pub fn rank(self) -> usize {
        self.shape().len()
    }

    /// The size of one axis, counted from the end if `dim` is negative.
    pub fn size(self, dim: isize) -> usize {
        self.shape()[self.axis(dim)]
    }

    /// The axis that `dim` means.
    pub fn axis(self, dim: isize) -> usize {
        let rank = self.rank() as isize;
        ensure!(
            (-rank..rank).contains(&dim),
            "dim {dim} is out of range for {}",
            self.ty()
        );
        dim.rem_euclid(rank) as usize
    }

    /// Gives the value a name, by which it or its gradient can be fetched, and which profiles show.
    pub fn named(self, name: &str) -> Self {
        let value = self.alias(name);
        let id = value.id();
        with_tracer(|tracer| {
            let origin = tracer.graph[id].origin;
            let label = &mut tracer.graph.origins[origin].label;
            *label = if label.is_empty() {
                name.into()
            } else {
                format!("{label}/{name}")
            };
        });
        value
    }

    /// As [`named`](Self::named), for a name that errors and profiles should not show.
    pub fn alias(self, name: &str) -> Self {
        ensure!(Self::find(name).is_none(), "two tensors are named {name:?}");
        // Later ops look through an expansion, which would leave them out of its gradient.
        let value = match self.node() {
            Node {
                op: Op::Expand,
                ty,
                origin,
                ..
            } if ty.dtype.is_float() => on_behalf_of(origin, || emit(Op::Reshape, &[self], ty)),
            _ => self,
        };
        let id = value.id();
        with_tracer(|tracer| tracer.names.push((name.into(), id)));
        value
    }

    /// The value or parameter with this name, as it was when it was named.
    pub fn find(name: &str) -> Option<Self> {
        let (named, parameter) = with_tracer(|tracer| {
            let named = tracer.names.iter().find(|(other, _)| other == name).map(|&(_, id)| id);
            (
                named,
                tracer.graph.states.iter().find(|state| state.name() == name).cloned(),
            )
        });
        named.map(Self::of).or_else(|| parameter?.traced())
    }

    /// The elements, now. Every input that they depend on becomes a compile-time constant, and a call that gives
    /// it a new value compiles again. Weights and random numbers cannot be read.
    #[track_caller]
    pub fn to_constant(self) -> Tensor {
        call("to_constant", || {
            let mut known = HashMap::new();
            let mut pending = vec![self.id()];
            while let Some(&id) = pending.last() {
                let node = Self::of(id).node();
                if let Some(&missing) = node.inputs.iter().find(|input| !known.contains_key(*input)) {
                    pending.push(missing);
                    continue;
                }
                let inputs: Vec<&Tensor> = node.inputs.iter().map(|input| &known[input]).collect();
                known.insert(id, evaluate_now(id, &node, &inputs));
                pending.pop();
            }
            known[&self.id()].clone()
        })
    }

    /// Whether a gradient of this value reaches another.
    pub fn has_gradient_for(self, other: Self) -> bool {
        let (id, other) = (self.id(), other.id());
        with_tracer(|tracer| carrying(&tracer.graph, [other])[id.index()])
    }

    /// Whether the value depends on constants alone.
    pub fn is_constant(self) -> bool {
        let id = self.id();
        with_tracer(|tracer| {
            let ancestors = tracer.graph.ancestors([id]);
            let varies = |node: &Node| matches!(node.op, Op::Input(_) | Op::State(_));
            !tracer
                .graph
                .iter()
                .any(|(id, node)| ancestors[id.index()] && varies(node))
        })
    }

    /// The value before it was expanded, which has the same rank and stretches to the same elements.
    pub fn unexpanded(self) -> Self {
        let node = self.node();
        if node.op == Op::Expand {
            Self::of(node.inputs[0]).unexpanded()
        } else {
            self
        }
    }

    /// `max(index) + 1`, for an index that is a constant or a view of an input.
    pub(crate) fn implied_segments(self) -> usize {
        if self.is_constant() {
            let index = self.to_constant();
            return implied_segments(&index, &Layout::dense(index.shape()));
        }
        let Some((input, view)) = self.view_of_input() else {
            refuse("the index is computed on the device, so the number of segments must be stated".into())
        };
        let segments = implied_segments(&host_input(input), &view);
        with_tracer(|tracer| tracer.graph.guards.push(Guard::Segments(input, view, segments)));
        segments
    }

    fn view_of_input(self) -> Option<(usize, Layout)> {
        let node = self.node();
        if let Op::Input(position) = node.op {
            return Some((position, Layout::dense(&node.ty.shape)));
        }
        let (input, view) = Self::of(*node.inputs.first()?).view_of_input()?;
        Some((input, node.op.view(&view, &node.ty.shape)?))
    }
}

fn host_input(position: usize) -> Tensor {
    let value = with_tracer(|tracer| tracer.host[position].clone());
    value.unwrap_or_else(|| {
        refuse(format!(
            "the values of input {position} decide a shape, so its type is not enough"
        ))
    })
}

fn evaluate_now(id: NodeId, node: &Node, inputs: &[&Tensor]) -> Tensor {
    let (evaluate, origin) = with_tracer(|tracer| (tracer.options.evaluate, tracer.graph.origins[node.origin].clone()));
    match node.op {
        Op::Input(position) => {
            let value = host_input(position);
            tracing::info!("input {position} ({origin}) becomes a compile-time constant");
            with_tracer(|tracer| {
                tracer.graph.guards.push(Guard::Constant(position, value.clone()));
                tracer.graph.nodes[id.index()].op = Op::Constant(value.clone());
            });
            value
        }
        Op::State(_) => refuse("a value that decides a shape depends on a weight or a random number".into()),
        _ => evaluate(&origin, node, inputs).unwrap_or_else(|error| fail(error)),
    }
}

/// What an elementwise op takes: a value, a parameter, or a number, which takes the other operand's type.
pub trait Operand {
    /// The operand as a value, beside an operand of type `other`.
    fn beside(self, other: DType) -> Value;

    /// The operand's own type, which a number lacks.
    fn own_dtype(&self) -> Option<DType> {
        None
    }
}

impl Operand for Value {
    fn beside(self, _: DType) -> Value {
        self
    }

    fn own_dtype(&self) -> Option<DType> {
        Some(self.dtype())
    }
}

impl Operand for &Parameter {
    fn beside(self, _: DType) -> Value {
        self.value()
    }

    fn own_dtype(&self) -> Option<DType> {
        Some(self.get().dtype())
    }
}

impl Operand for f64 {
    fn beside(self, other: DType) -> Value {
        let number = Tensor::full(other, &[], self);
        ensure!(
            other.is_float() || number.item() == Ok(self),
            "{self} is not a value of {other}; cast the tensor first"
        );
        constant(number)
    }
}

impl Operand for i64 {
    fn beside(self, other: DType) -> Value {
        let number = with_element!(other, T => Tensor::scalar(T::from_i64(self)));
        ensure!(
            other.is_float() || number.to_vec::<i64>() == [self],
            "{self} is not a value of {other}"
        );
        constant(number)
    }
}
