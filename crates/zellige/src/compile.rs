//! Traces a model for some arguments, and keeps its compiled programs.

use std::sync::Arc;
use std::time::{Duration, Instant};

use zellige_graph::{Role, TraceOptions, output, overwritten, scope_at, trace};
use zellige_lowering::{Compiled, Settings};
use zellige_machine::{Executable, Executor, Report, RunOptions};

use crate::{Args, Error, Graph, Model, OpError, Result, Stats, Tensor, Type, Value, fail, gradients};

/// The most programs that a model keeps. The one used longest ago goes first.
const CACHED_PROGRAMS: usize = 8;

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
}

/// A model, compiled for arguments of certain types.
pub(crate) struct Program {
    arity: Arity,
    pub traced: Graph,
    pub lowered: Graph,
    pub executable: Executable,
    /// Those figures of a call that do not depend on its values.
    stats: Stats,
    pub has_run: bool,
}

impl Program {
    pub fn new(traced: Graph, arity: Arity, settings: &Settings, started: Instant) -> Result<Self> {
        let Compiled { graph: lowered, placed } =
            zellige_lowering::compile(&traced, settings, zellige_native::evaluate)?;
        tracing::trace!("graph after the passes:\n{lowered}");
        let mut stats = Stats {
            target: Arc::from(&settings.target.name[..]),
            cycles: 0,
            chip_seconds: 0.0,
            transfer_seconds: 0.0,
            supersteps: 0,
            tiles_used: placed.tiles_used(),
            peak_tile_bytes: placed.peak_tile_bytes(),
            compile_time: Duration::ZERO,
        };
        let executable = Executable::new(placed)?;
        stats.compile_time = started.elapsed();
        Ok(Self {
            arity,
            traced,
            lowered,
            executable,
            stats,
            has_run: false,
        })
    }

    /// Only the checked executor sees that a vertex left its output unwritten. So a user's vertices run there in
    /// their first call, and in the harness.
    pub fn vetting(&self, options: RunOptions, in_harness: bool) -> RunOptions {
        let is_custom = |node: &zellige_graph::Node| matches!(node.op, zellige_graph::Op::Custom(_));
        match (in_harness || !self.has_run) && self.lowered.nodes.iter().any(is_custom) {
            true => RunOptions {
                executor: Executor::Checked,
                ..options
            },
            false => options,
        }
    }

    pub fn stats(&self, report: &Report) -> Stats {
        let target = self.executable.placed().program().target();
        Stats {
            cycles: report.cycles,
            chip_seconds: target.seconds(report.cycles),
            transfer_seconds: report.host_bytes as f64 / (target.host_gb_per_second * 1e9),
            supersteps: report.supersteps,
            ..self.stats.clone()
        }
    }

    fn has_types(&self, arity: Arity, tensors: &[&Tensor]) -> bool {
        self.arity == arity && self.traced.inputs.iter().eq(tensors.iter().map(|tensor| tensor.ty()))
    }

    /// Why the program does not serve these arguments, if it does not.
    pub fn objection(&self, arity: Arity, tensors: &[&Tensor]) -> Option<String> {
        if self.has_types(arity, tensors) {
            return self
                .traced
                .guards
                .iter()
                .find(|guard| !guard.holds(tensors))
                .map(|guard| guard.change());
        }
        let changed = self
            .traced
            .inputs
            .iter()
            .zip(tensors)
            .enumerate()
            .find(|(_, (old, new))| *old != new.ty());
        Some(
            changed.map_or("the arguments differ in number".into(), |(position, (old, new))| {
                format!("input {position} was {old}, and is {}", new.ty())
            }),
        )
    }
}

fn refuse(reason: String) -> ! {
    fail(OpError::BadArgument {
        op: "model".into(),
        reason,
    })
}

fn find(name: &str) -> Value {
    Value::find(name).unwrap_or_else(|| refuse(format!("no tensor is named {name:?}; name it with Value::named")))
}

impl Model<'_> {
    /// Makes the program for these arguments the first in the cache, compiling it if it is not there.
    pub(crate) fn select_program(&mut self, arity: Arity, tensors: &[&Tensor]) -> Result<()> {
        let serves = |program: &Program| {
            program.has_types(arity, tensors) && program.traced.guards.iter().all(|guard| guard.holds(tensors))
        };
        if let Some(found) = self.programs.iter().position(serves) {
            self.programs[..=found].rotate_right(1);
            return Ok(());
        }
        if let Some(reason) = self
            .programs
            .first()
            .and_then(|latest| latest.objection(arity, tensors))
        {
            if !self.options.may_recompile {
                return Err(Error::Recompile(reason));
            }
            tracing::info!("compiling again, because {reason}");
        }
        let started = Instant::now();
        let traced = self.trace(arity, &with_values(tensors))?;
        let program = Program::new(traced, arity, &self.options.effective_settings(), started)?;
        self.programs.truncate(CACHED_PROGRAMS - 1);
        self.programs.insert(0, program);
        self.compilations += 1;
        Ok(())
    }

    pub(crate) fn trace(&self, arity: Arity, tensors: &[(Type, Option<Tensor>)]) -> Result<Graph> {
        let given = arity.inputs + arity.outs;
        if let Some(expected) = self.arity.filter(|&expected| expected != given) {
            return Err(Error::BadCall(format!(
                "the model takes {expected} inputs, but got {given}"
            )));
        }
        if let Some(position) = self.options.constants.iter().find(|&&position| position >= given) {
            return Err(Error::BadCall(format!(
                "input {position} cannot be a constant: there are only {given}"
            )));
        }
        let options = TraceOptions {
            evaluate: zellige_native::evaluate,
            training: self.optimizer.is_some(),
            seed: Some(self.seed.clone()),
        };
        let graph = trace(tensors, options, |values| {
            self.options
                .constants
                .iter()
                .for_each(|&position| drop(values[position].to_constant()));
            let weights = || self.optimizer.as_ref().map(|optimizer| optimizer.weights().all().len());
            let (weights_before, mut results) = (weights(), (self.forward)(&values[..given]));
            if weights() != weights_before {
                refuse(
                    "a weight is made inside the model, so each compilation would start it again; make it outside"
                        .into(),
                );
            }
            for (position, &input) in values[..given]
                .iter()
                .enumerate()
                .filter(|(_, input)| overwritten(**input))
            {
                if position < arity.inputs {
                    refuse(format!(
                        "input {position} is used as out, so it must be passed with Args::out"
                    ));
                }
                output(Role::Out(position), input);
            }
            let loss = self.optimizer.as_ref().map(|_| {
                results
                    .pop()
                    .unwrap_or_else(|| refuse("a training model must return its loss last".into()))
            });
            results
                .iter()
                .enumerate()
                .for_each(|(position, &result)| output(Role::Result(position), result));
            loss.into_iter().for_each(|loss| output(Role::Loss, loss));
            self.options
                .fetched
                .iter()
                .for_each(|name| output(Role::Named(name.clone()), find(name)));
            if loss.is_some() || !self.options.gradients.is_empty() {
                self.differentiate(loss.or(results.first().copied()), values.get(given).copied());
            } else if arity.has_upstream {
                refuse("an upstream gradient is given, but no gradient is asked for".into());
            }
        })?;
        tracing::trace!("graph as traced:\n{graph}");
        Ok(graph)
    }

    fn differentiate(&self, output_value: Option<Value>, upstream: Option<Value>) {
        let root =
            output_value.unwrap_or_else(|| refuse("a gradient is asked for, but the model returns nothing".into()));
        if self.optimizer.is_some() && upstream.is_none() && root.ty().elements() != 1 {
            refuse(format!(
                "the last output is the loss, and must be one number, not {}",
                root.ty()
            ));
        }
        let trained = self
            .optimizer
            .iter()
            .flat_map(|optimizer| optimizer.weights().trainable());
        let (weights, values): (Vec<_>, Vec<_>) = trained
            .filter_map(|weight| {
                Some((
                    weight.clone(),
                    weight.traced().filter(|&value| root.has_gradient_for(value))?,
                ))
            })
            .unzip();
        if self.optimizer.is_some() && weights.is_empty() {
            refuse("the loss has no gradient for any of the optimiser's weights".into());
        }
        let named = self.options.gradients.iter().map(|name| find(name));
        let all = gradients(
            root,
            upstream.unwrap_or_else(|| root.full_like(1.0)),
            &values.into_iter().chain(named).collect::<Vec<_>>(),
        );
        let (of_weights, of_named) = all.split_at(weights.len());
        self.options
            .gradients
            .iter()
            .zip(of_named)
            .for_each(|(name, &gradient)| output(Role::Gradient(name.clone()), gradient));
        if let Some(optimizer) = &self.optimizer {
            scope_at(optimizer.source, "optimizer", || {
                optimizer.step(&weights, of_weights, self.options.gradient_accumulation)
            });
        }
    }
}

pub(crate) fn with_values(tensors: &[&Tensor]) -> Vec<(Type, Option<Tensor>)> {
    tensors
        .iter()
        .map(|&tensor| (tensor.ty().clone(), Some(tensor.clone())))
        .collect()
}
