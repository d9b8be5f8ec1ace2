//! Advice for a Rust [`Model`].

use std::collections::{HashMap, HashSet};
use std::panic::{AssertUnwindSafe, catch_unwind};

use zellige_graph::Op;

use super::{Retrace, Subject, Trial, advised, remedies};
use crate::profile::{Language, Profile};
use crate::recording::{Arity, Tracing, with_values};
use crate::train::TrainingStep;
use crate::{Args, DType, Error, LossScaling, Model, Parameter, Program, Result, Tensor, Type};

/// The type of each of a call's tensors, and its value if that is known.
type Described = Vec<(Type, Option<Tensor>)>;

/// A model with the arguments of a call.
struct Called<'m> {
    tracing: Tracing<'m>,
    arity: Arity,
    tensors: Described,
    trial: Trial,
}

impl Model<'_> {
    /// A profile of this model on these arguments, with [advice](crate::advice). [`profile`](Self::profile) has it
    /// already.
    pub fn advise<'a>(&self, args: impl Into<Args<'a>>, profile: Profile) -> Result<Profile> {
        let called = self.called(&args.into())?;
        Ok(advised(profile, &called.trial, &called))
    }

    /// What [`inspect`](Self::inspect) plans, as a profile. If it does not fit, that has the remedies that would.
    pub fn profile_types(&self, inputs: &[(Type, Option<Tensor>)]) -> Result<Profile> {
        let arity = Arity::of_inputs(inputs.len());
        let trial = Trial {
            traced: self.trace(arity, inputs)?,
            options: self.options.clone(),
            inputs: None,
        };
        let profile = Program::profile_memory(trial.traced.clone(), &self.options)?;
        let called = Called {
            tracing: self.tracing(),
            arity,
            tensors: inputs.to_vec(),
            trial,
        };
        Ok(advised(profile, &called.trial, &called))
    }

    /// Adds remedies to a refusal for want of memory.
    pub(crate) fn explained(&self, args: &Args<'_>, mut error: Error) -> Error {
        if let Error::OutOfMemory(overflow) = &mut error
            && let Ok(called) = self.called(args)
        {
            overflow.advice = remedies(overflow.needed, &called.trial, &called);
        }
        error
    }

    fn called(&self, args: &Args<'_>) -> Result<Called<'_>> {
        let arity = Arity::of(args);
        let tensors = with_values(&args.tensors());
        let tracing = self.tracing();
        Ok(Called {
            trial: trial(&tracing, arity, &tensors)?,
            tracing,
            arity,
            tensors,
        })
    }
}

/// Without the values, the types are taken to be those of one part.
fn trial(tracing: &Tracing<'_>, arity: Arity, tensors: &Described) -> Result<Trial> {
    let inputs: Option<Vec<Tensor>> = tensors.iter().map(|(_, value)| value.clone()).collect();
    let traced = match &inputs {
        Some(inputs) => {
            let first = tracing.options.first_part(&inputs.iter().collect::<Vec<_>>())?;
            tracing.trace(arity, &with_values(&first.iter().collect::<Vec<_>>()))?
        }
        None => tracing.trace(arity, tensors)?,
    };
    Ok(Trial {
        traced,
        options: tracing.options.clone(),
        inputs,
    })
}

fn halved(tensor: &Tensor) -> Tensor {
    if tensor.dtype() == DType::F32 {
        tensor.cast(DType::F16)
    } else {
        tensor.clone()
    }
}

impl Called<'_> {
    /// An f16 copy of each f32 parameter that is trained, or that the model only reads.
    fn half_weights(&self) -> HashMap<Parameter, Parameter> {
        let graph = &self.trial.traced.graph;
        let assigned: HashSet<&Parameter> = graph.assigned().collect();
        let read = graph
            .states
            .iter()
            .filter(|state| !assigned.contains(state) && !state.ty().shape.is_empty());
        let trained = self
            .tracing
            .optimizer
            .iter()
            .flat_map(|optimizer| optimizer.weights().trainable());
        let weights = read
            .cloned()
            .chain(trained)
            .filter(|weight| weight.ty().dtype == DType::F32);
        weights
            .map(|weight| (weight.clone(), Parameter::new(weight.name(), halved(&weight.get()))))
            .collect()
    }
}

impl Subject for Called<'_> {
    fn language(&self) -> Language {
        self.tracing.options.language
    }

    /// The command names its inputs.
    fn argument(&self, input: usize) -> Option<String> {
        let graph = &self.trial.traced.graph;
        let node = graph
            .nodes
            .iter()
            .find(|node| node.op == Op::Input(input) && input < self.arity.inputs)?;
        match self.language() {
            Language::Command => Some(graph.origins[node.origin].label.clone()).filter(|name| !name.is_empty()),
            Language::Rust | Language::Python => Some(input.to_string()),
        }
    }

    fn retraced(&self, changes: &[Retrace]) -> Option<Trial> {
        let mut tracing = self.tracing.clone();
        let mut tensors = self.tensors.clone();
        for change in changes {
            let options = &mut tracing.options;
            match *change {
                Retrace::Plan(plan) => options.settings.plan = plan,
                Retrace::Constants(ref inputs) => options.constants.extend(inputs),
                Retrace::BoundSizes | Retrace::Checkpoints => return None,
                // Types alone are those of one part, and would not be cut again.
                Retrace::DeviceIterations(_) | Retrace::GradientAccumulation(_) if self.trial.inputs.is_none() => {
                    return None;
                }
                Retrace::DeviceIterations(parts) => options.device_iterations = parts,
                Retrace::GradientAccumulation(parts) => options.gradient_accumulation = parts,
                Retrace::Half => {
                    for (ty, value) in tensors.iter_mut().filter(|(ty, _)| ty.dtype == DType::F32) {
                        ty.dtype = DType::F16;
                        *value = value.as_ref().map(halved);
                    }
                    tracing.stand_ins = self.half_weights();
                    if let Some(optimizer) = &mut tracing.optimizer {
                        *optimizer = optimizer.for_stand_ins(&tracing.stand_ins);
                        options.loss_scaling = LossScaling::Automatic;
                    }
                }
            }
        }
        tracing.step = TrainingStep::new(&tracing.options);
        // The user's function was not written for these types and shapes, and may assert others.
        catch_unwind(AssertUnwindSafe(|| trial(&tracing, self.arity, &tensors)))
            .ok()?
            .ok()
    }
}
