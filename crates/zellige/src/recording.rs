//! Traces a model for some arguments: its function, its outputs, its gradients and its update.

use std::collections::HashMap;

use zellige_graph::{Role, Trace, output, overwritten, refuse, scope_at};

use crate::train::TrainingStep;
use crate::{Args, Error, Model, Optimizer, Options, Parameter, Result, Tensor, Traced, Type, Value, gradients};

/// How a call's tensors divide into inputs, `out` tensors and an upstream gradient.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Arity {
    pub inputs: usize,
    pub outs: usize,
    pub has_upstream: bool,
}

impl Arity {
    pub fn of(args: &Args<'_>) -> Self {
        Self {
            inputs: args.inputs.len(),
            outs: args.outs.len(),
            has_upstream: args.upstream.is_some(),
        }
    }

    /// Inputs, and nothing else.
    pub fn of_inputs(inputs: usize) -> Self {
        Self {
            inputs,
            outs: 0,
            has_upstream: false,
        }
    }

    /// The tensors that the model's function takes.
    fn given(self) -> usize {
        self.inputs + self.outs
    }
}

/// The weights that a loss depends on, and their gradients.
#[derive(Default)]
struct Trained {
    weights: Vec<Parameter>,
    gradients: Vec<Value>,
}

fn find(name: &str) -> Value {
    Value::find(name).unwrap_or_else(|| refuse(format!("no tensor is named {name:?}; name it with Value::named")))
}

/// All of a model that decides its graphs. Advice changes a copy.
#[derive(Clone)]
pub(crate) struct Tracing<'m> {
    forward: &'m dyn Fn(&[Value]) -> Vec<Value>,
    arity: Option<usize>,
    seed: &'m Parameter,
    pub optimizer: Option<Optimizer>,
    pub options: Options,
    pub step: TrainingStep,
    /// For some weights, another that the function gets in its place.
    pub stand_ins: HashMap<Parameter, Parameter>,
}

impl Model<'_> {
    pub(crate) fn tracing(&self) -> Tracing<'_> {
        Tracing {
            forward: &self.forward,
            arity: self.arity,
            seed: &self.seed,
            optimizer: self.optimizer.clone(),
            options: self.options.clone(),
            step: self.step.clone(),
            stand_ins: HashMap::new(),
        }
    }

    pub(crate) fn trace(&self, arity: Arity, tensors: &[(Type, Option<Tensor>)]) -> Result<Traced> {
        self.tracing().trace(arity, tensors)
    }
}

impl Tracing<'_> {
    pub fn trace(&self, arity: Arity, tensors: &[(Type, Option<Tensor>)]) -> Result<Traced> {
        self.accept(arity)?;
        let mut trace = Trace::begin(self.options.tracing(self.optimizer.is_some(), self.seed));
        let inputs = tensors.iter().map(|(ty, value)| trace.input(ty.clone(), value.clone()));
        let inputs = inputs.collect::<Result<Vec<_>, _>>()?;
        let trained = trace.enter(|| {
            self.stand_ins
                .iter()
                .for_each(|(weight, stand_in)| weight.replace_by(stand_in));
            let (given, upstream) = inputs.split_at(arity.given());
            let root = self.record_forward(arity, given);
            self.record_backward(root, upstream.first().copied())
        })?;
        let Some(optimizer) = &self.optimizer else {
            return Ok(trace.finish().into());
        };
        self.step.finish(trace, &trained.gradients, |gradients| {
            scope_at(optimizer.source.clone(), "optimizer", || {
                optimizer.step(&trained.weights, gradients)
            });
        })
    }

    fn accept(&self, arity: Arity) -> Result<()> {
        let given = arity.given();
        if let Some(expected) = self.arity.filter(|&expected| expected != given) {
            return Err(Error::BadCall(format!(
                "the model takes {expected} inputs, but got {given}"
            )));
        }
        match self.options.constants.iter().find(|&&position| position >= given) {
            Some(position) => Err(Error::BadCall(format!(
                "input {position} cannot be a constant: there are only {given}"
            ))),
            None => Ok(()),
        }
    }

    /// Marks the outputs, and returns the one that gradients start from.
    fn record_forward(&self, arity: Arity, inputs: &[Value]) -> Option<Value> {
        for &position in &self.options.constants {
            inputs[position].to_constant();
        }
        let count_weights = || self.optimizer.as_ref().map(|optimizer| optimizer.weights().all().len());
        let weights_before = count_weights();
        let mut results = (self.forward)(inputs);
        if count_weights() != weights_before {
            refuse(
                "a weight is made inside the model, so each compilation would start it again; make it outside".into(),
            );
        }
        for (position, &input) in inputs.iter().enumerate().filter(|(_, input)| overwritten(**input)) {
            if position < arity.inputs {
                refuse(format!(
                    "input {position} is used as out, so it must be passed with Args::out"
                ));
            }
            output(Role::Out(position), input);
        }
        let take_loss = |_| {
            results
                .pop()
                .unwrap_or_else(|| refuse("a training model must return its loss last".into()))
        };
        let loss = self.optimizer.as_ref().map(take_loss);
        for (position, &result) in results.iter().enumerate() {
            output(Role::Result(position), result);
        }
        if let Some(loss) = loss {
            output(Role::Loss, loss);
        }
        for name in &self.options.fetched {
            output(Role::Named(name.clone()), find(name));
        }
        loss.or(results.first().copied())
    }

    fn record_backward(&self, root: Option<Value>, upstream: Option<Value>) -> Trained {
        let names = &self.options.gradients;
        if self.optimizer.is_none() && names.is_empty() {
            if upstream.is_some() {
                refuse("an upstream gradient is given, but no gradient is asked for".into());
            }
            return Trained::default();
        }
        let root = root.unwrap_or_else(|| refuse("a gradient is asked for, but the model returns nothing".into()));
        if self.optimizer.is_some() && upstream.is_none() && root.ty().elements() != 1 {
            refuse(format!(
                "the last output is the loss, and must be one number, not {}",
                root.ty()
            ));
        }
        let weights = self.weights_reached_by(root);
        let named = names.iter().map(|name| find(name));
        let sources: Vec<Value> = weights.iter().map(Parameter::value).chain(named).collect();
        let upstream = self.step.scaled(upstream.unwrap_or_else(|| root.full_like(1.0)));
        let mut gradients = gradients(root, upstream, &sources);
        for (name, gradient) in names.iter().zip(gradients.split_off(weights.len())) {
            output(
                Role::Gradient(name.clone()),
                self.step.unscaled(gradient).cast(gradient.dtype()),
            );
        }
        Trained { weights, gradients }
    }

    fn weights_reached_by(&self, loss: Value) -> Vec<Parameter> {
        let Some(optimizer) = &self.optimizer else {
            return Vec::new();
        };
        let mut weights = optimizer.weights().trainable();
        weights.retain(|weight| weight.traced().is_some_and(|value| loss.has_gradient_for(value)));
        if weights.is_empty() {
            refuse("the loss has no gradient for any of the optimiser's weights".into());
        }
        weights
    }
}

pub(crate) fn with_values(tensors: &[&Tensor]) -> Vec<(Type, Option<Tensor>)> {
    tensors
        .iter()
        .map(|&tensor| (tensor.ty().clone(), Some(tensor.clone())))
        .collect()
}
