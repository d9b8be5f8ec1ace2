//! Models: compiled on the first call, and run again without compiling.

use std::sync::Arc;

use zellige_data::{Buffer, random};
use zellige_graph::Role;
use zellige_machine::{Paused, Placed, Report, Run, RunOptions};

use crate::compile::{Arity, Program, with_values};
use crate::iterations::{Parts, join};
use crate::{
    Args, Error, Graph, IntoOutputs, Optimizer, Options, OutputMode, Outputs, Parameter, Result, Tensor, Type, Value,
    harness,
};

pub(crate) const RANDOM_STATE: &str = "random_state";

type Forward<'f> = Box<dyn Fn(&[Value]) -> Vec<Value> + Send + 'f>;

/// A function of tensors that runs on the emulated device.
pub struct Model<'f> {
    pub(crate) forward: Forward<'f>,
    /// The number of inputs, if the function fixes it.
    pub(crate) arity: Option<usize>,
    pub(crate) optimizer: Option<Optimizer>,
    pub(crate) options: Options,
    pub(crate) seed: Parameter,
    /// The one used last comes first.
    pub(crate) programs: Vec<Program>,
    pub(crate) compilations: usize,
    report: Option<Report>,
}

/// A model of a function from symbolic tensors to symbolic tensors, such as `|[src, index]| ...`.
pub fn inference_model<'f, const N: usize, O: IntoOutputs>(forward: impl Fn([Value; N]) -> O + Send + 'f) -> Model<'f> {
    let mut model = Model::variadic(move |inputs| forward(std::array::from_fn(|position| inputs[position])));
    model.arity = Some(N);
    model
}

/// A model whose every call is a forward pass, a backward pass and an update. The function returns its loss last.
pub fn training_model<'f, const N: usize, O: IntoOutputs>(
    forward: impl Fn([Value; N]) -> O + Send + 'f,
    optimizer: Optimizer,
) -> Model<'f> {
    inference_model(forward).trained_by(optimizer)
}

fn seed_tensor(seed: u64) -> Tensor {
    Tensor::scalar(random::key(seed, 0) as i64)
}

impl<'f> Model<'f> {
    /// An inference model of a function that takes any number of inputs.
    pub fn variadic<O: IntoOutputs>(forward: impl Fn(&[Value]) -> O + Send + 'f) -> Self {
        let (forward, options) = (
            Box::new(move |inputs: &[Value]| forward(inputs).into_outputs()),
            Options::default(),
        );
        let seed = Parameter::new(RANDOM_STATE, seed_tensor(options.seed));
        Self {
            forward,
            arity: None,
            optimizer: None,
            options,
            seed,
            programs: Vec::new(),
            compilations: 0,
            report: None,
        }
    }

    /// An inference model of an imported ONNX graph. Its inputs and outputs are in the graph's order.
    pub fn from_onnx(onnx: crate::onnx::OnnxModel) -> Self {
        Self::variadic(move |inputs| onnx.forward(inputs))
    }

    /// Makes this a training model, whose last output is the loss.
    pub fn trained_by(mut self, optimizer: Optimizer) -> Self {
        self.optimizer = Some(optimizer);
        self.forget_programs();
        self
    }

    /// Replaces the options, and starts the random numbers again from their seed.
    pub fn with_options(mut self, options: Options) -> Self {
        (self.seed, self.options) = (Parameter::new(RANDOM_STATE, seed_tensor(options.seed)), options);
        self.forget_programs();
        self
    }

    /// The optimiser of a training model.
    pub fn optimizer(&self) -> Option<&Optimizer> {
        self.optimizer.as_ref()
    }

    /// Runs the model, compiling it first if these arguments need that.
    pub fn call<'a>(&mut self, args: impl Into<Args<'a>>) -> Result<Outputs> {
        self.execute(args.into(), self.options.run, false)
    }

    /// As [`call`](Self::call), through the [harness]: outputs, `out` tensors, gradients and updates must match a
    /// native evaluation of the graph as it was traced, or the call fails with [`Error::Mismatch`].
    pub fn check<'a>(&mut self, args: impl Into<Args<'a>>) -> Result<Outputs> {
        self.execute(args.into(), self.options.run, true)
    }

    /// Compiles for these arguments without running.
    pub fn compile<'a>(&mut self, args: impl Into<Args<'a>>) -> Result<()> {
        let args = args.into();
        self.select_program(Arity::of(&args), &self.parts(&args)?.first())
    }

    /// What the native evaluator returns for these inputs. It changes no state.
    pub fn native<'a>(&self, args: impl Into<Args<'a>>) -> Result<Vec<Tensor>> {
        let args = args.into();
        let graph = self.trace(Arity::of(&args), &with_values(&args.tensors()))?;
        let results: Vec<_> = graph
            .outputs
            .iter()
            .filter(|(role, _)| matches!(role, Role::Result(_) | Role::Loss))
            .map(|&(_, id)| id)
            .collect();
        Ok(zellige_native::run(&graph, &args.tensors(), &states(&graph), &results)?)
    }

    /// Plans the model and allocates its memory, whether or not it fits. An input needs a value only if that
    /// decides a shape.
    pub fn inspect(&self, inputs: &[(Type, Option<Tensor>)]) -> Result<Placed> {
        self.place(
            Arity {
                inputs: inputs.len(),
                outs: 0,
                has_upstream: false,
            },
            inputs,
        )
    }

    pub(crate) fn place(&self, arity: Arity, tensors: &[(Type, Option<Tensor>)]) -> Result<Placed> {
        Ok(zellige_lowering::compile(
            &self.trace(arity, tensors)?,
            &self.options.effective_settings(),
            zellige_native::evaluate,
        )?
        .placed)
    }

    /// Runs this many supersteps of a call and stops, so that the tiles' memory can be read. It changes no state.
    pub fn pause<'a>(&mut self, args: impl Into<Args<'a>>, supersteps: u64) -> Result<Paused<'_>> {
        let args = args.into();
        let parts = self.parts(&args)?;
        self.select_program(Arity::of(&args), &parts.first())?;
        let program = &self.programs[0];
        Ok(program
            .executable
            .run_until(&buffers(parts.first()), &buffers(&states(&program.traced)), supersteps)?)
    }

    /// The graph of the latest call as it was traced, with its gradients.
    pub fn traced_graph(&self) -> Option<&Graph> {
        Some(&self.programs.first()?.traced)
    }

    /// The graph of the latest call after the passes.
    pub fn optimized_graph(&self) -> Option<&Graph> {
        Some(&self.programs.first()?.lowered)
    }

    /// The tile program of the latest call, and its memory.
    pub fn placed(&self) -> Option<&Placed> {
        Some(self.programs.first()?.executable.placed())
    }

    /// The cycles of each step of the latest call that succeeded.
    pub fn report(&self) -> Option<&Report> {
        self.report.as_ref()
    }

    /// How many times the model has compiled.
    pub fn compilations(&self) -> usize {
        self.compilations
    }

    /// Frees the device, as dropping the model does.
    pub fn destroy(self) {}

    fn forget_programs(&mut self) {
        (self.programs, self.report) = (Vec::new(), None);
    }

    pub(crate) fn parts<'a>(&self, args: &'a Args<'_>) -> Result<Parts<'a>> {
        let accumulation = self.options.gradient_accumulation;
        if accumulation != 1 && self.optimizer.is_none() {
            return Err(Error::BadCall("only a training model accumulates gradients".into()));
        }
        if self.options.output_mode == Some(OutputMode::EveryN(0)) {
            return Err(Error::BadCall(
                "the period of OutputMode::EveryN must be at least 1".into(),
            ));
        }
        Parts::new(
            args.tensors(),
            self.options.device_iterations.saturating_mul(accumulation),
        )
    }

    pub(crate) fn execute(&mut self, mut args: Args<'_>, run_options: RunOptions, checked: bool) -> Result<Outputs> {
        let (arity, parts) = (Arity::of(&args), self.parts(&args)?);
        self.select_program(arity, &parts.first())?;
        let program = &mut self.programs[0];
        let run_options = program.vetting(run_options, checked);
        let (mut residents, mut worst) = (buffers(&states(&program.traced)), None);
        let (runs, report) = if checked {
            let (mut runs, mut total) = (Vec::new(), Report::default());
            for part in 0..parts.count() {
                let inputs = parts.part_for(program, arity, part)?;
                let run = program.executable.run(&buffers(&inputs), &residents, run_options)?;
                worst = harness::worse(
                    worst,
                    harness::compare(program, &self.options, &inputs, &residents, &run)?,
                );
                total.add(&run.report);
                residents = run.residents;
                runs.push(run.outputs);
            }
            (runs, total)
        } else {
            let (
                runs,
                Run {
                    residents: updated,
                    report,
                    ..
                },
            ) = parts.run(program, &residents, run_options)?;
            residents = updated;
            (runs, report)
        };

        let mode = self.options.output_mode.unwrap_or(if self.optimizer.is_some() {
            OutputMode::Final
        } else {
            OutputMode::All
        });
        let mut outputs = Outputs {
            results: Vec::new(),
            others: Vec::new(),
            stats: program.stats(&report),
            worst,
        };
        let returned = program
            .traced
            .outputs
            .iter()
            .filter(|(role, _)| !matches!(role, Role::State(_)));
        let mut outs = Vec::new();
        for (position, (role, id)) in returned.enumerate() {
            let tensor = join(
                &program.traced[*id].ty,
                &runs,
                position,
                if let Role::Out(_) = role { OutputMode::All } else { mode },
            )?;
            match role {
                Role::Result(_) => outputs.results.push(tensor),
                &Role::Out(input) => outs.push((input - arity.inputs, tensor)),
                other => outputs.others.push((other.clone(), tensor)),
            }
        }
        // Nothing can fail from here on.
        for (role, id) in &program.traced.outputs {
            if let &Role::State(state) = role {
                program.traced.states[state].set(Tensor::from_buffer(
                    program.traced[*id].ty.clone(),
                    residents[state].clone(),
                )?)?;
            }
        }
        program.has_run = true;
        outs.into_iter()
            .for_each(|(position, tensor)| *args.outs[position] = tensor);
        self.report = Some(report);
        Ok(outputs)
    }
}

impl Drop for Model<'_> {
    fn drop(&mut self) {
        self.forget_programs();
        Buffer::release_spares();
    }
}

pub(crate) fn states(graph: &Graph) -> Vec<Tensor> {
    graph.states.iter().map(Parameter::get).collect()
}

pub(crate) fn buffers<'a>(tensors: impl IntoIterator<Item = &'a Tensor>) -> Vec<Arc<Buffer>> {
    tensors.into_iter().map(|tensor| tensor.buffer().clone()).collect()
}
