//! Models: compiled on the first call, and run again without compiling.

use std::time::Instant;

use zellige_graph::Role;
use zellige_machine::{Paused, Placed, Report};

use crate::iterations::Parts;
use crate::profile::Profile;
use crate::program::Watch;
use crate::recording::{Arity, with_values};
use crate::train::TrainingStep;
use crate::{
    Args, Buffer, Error, Graph, IntoOutputs, Optimizer, Options, Outputs, Parameter, Planned, Program, Result, Stats,
    Tensor, Type, Value,
};

/// The most programs that a model keeps. The one used longest ago goes first.
const CACHED_PROGRAMS: usize = 8;

struct Cached {
    arity: Arity,
    program: Program,
}

impl Cached {
    fn objection(&self, arity: Arity, tensors: &[&Tensor]) -> Option<String> {
        let has_other_roles = || (arity != self.arity).then(|| "the arguments differ in number".into());
        self.program.objection(tensors).or_else(has_other_roles)
    }
}

type Forward<'f> = Box<dyn Fn(&[Value]) -> Vec<Value> + Send + 'f>;

/// A function of tensors that runs on the emulated device.
pub struct Model<'f> {
    pub(crate) forward: Forward<'f>,
    /// The number of inputs, if the function fixes it.
    pub(crate) arity: Option<usize>,
    pub(crate) optimizer: Option<Optimizer>,
    pub(crate) options: Options,
    pub(crate) seed: Parameter,
    pub(crate) step: TrainingStep,
    /// The one used last comes first.
    programs: Vec<Cached>,
    compilations: usize,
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

impl<'f> Model<'f> {
    /// An inference model of a function that takes any number of inputs.
    pub fn variadic<O: IntoOutputs>(forward: impl Fn(&[Value]) -> O + Send + 'f) -> Self {
        let options = Options::default();
        Self {
            forward: Box::new(move |inputs| forward(inputs).into_outputs()),
            arity: None,
            optimizer: None,
            seed: options.new_seed(),
            step: TrainingStep::new(&options),
            options,
            programs: Vec::new(),
            compilations: 0,
        }
    }

    /// An inference model of an imported ONNX graph. Its inputs and outputs are in the graph's order.
    pub fn from_onnx(onnx: crate::onnx::OnnxModel) -> Self {
        Self::variadic(move |inputs| onnx.forward(inputs))
    }

    /// Makes this a training model, whose last output is the loss.
    pub fn trained_by(mut self, optimizer: Optimizer) -> Self {
        self.optimizer = Some(optimizer);
        self.programs.clear();
        self
    }

    /// Replaces the options, and starts the random numbers again from their seed.
    pub fn with_options(mut self, options: Options) -> Self {
        self.seed = options.new_seed();
        self.step = TrainingStep::new(&options);
        self.options = options;
        self.programs.clear();
        self
    }

    /// The optimiser of a training model.
    pub fn optimizer(&self) -> Option<&Optimizer> {
        self.optimizer.as_ref()
    }

    /// The factor that [`LossScaling::Automatic`](crate::LossScaling::Automatic) has reached.
    pub fn loss_scale(&self) -> Option<f64> {
        self.step.automatic_scale()?.get().item().ok()
    }

    /// Runs the model, compiling it first if these arguments need that.
    pub fn call<'a>(&mut self, args: impl Into<Args<'a>>) -> Result<Outputs> {
        self.execute(args.into(), Watch::Nothing)
    }

    /// As [`call`](Self::call), through the [harness](crate::harness): outputs, `out` tensors, gradients and updates
    /// must match a native evaluation of the graph as it was traced, or the call fails with [`Error::Mismatch`].
    pub fn check<'a>(&mut self, args: impl Into<Args<'a>>) -> Result<Outputs> {
        self.execute(args.into(), Watch::Harness)
    }

    /// Makes a [`call`](Self::call), with all its effects, and returns its profile too.
    pub fn call_profiled<'a>(&mut self, args: impl Into<Args<'a>>) -> Result<(Outputs, Profile)> {
        let outputs = self.execute(args.into(), Watch::Tiles)?;
        Ok((outputs, self.programs[0].program.latest_profile()?))
    }

    /// Compiles for these arguments without running.
    pub fn compile<'a>(&mut self, args: impl Into<Args<'a>>) -> Result<()> {
        let args = args.into();
        self.program_for(&args)
            .map(drop)
            .map_err(|error| self.explained(&args, error))
    }

    /// Where the cycles and the memory of the next call would go, with [advice](crate::advice). It changes no `out`,
    /// weight, optimiser state or random state. A model that does not fit is no error here: it gets a profile of its
    /// memory.
    pub fn profile<'a>(&mut self, args: impl Into<Args<'a>>) -> Result<Profile> {
        let args = args.into();
        let profile = match self.program_for(&args) {
            Err(Error::OutOfMemory(_)) => self.memory_of(&args),
            program => program?.profile(&args.tensors()),
        };
        self.advise(args, profile?)
    }

    /// Where the memory of a call would go, whether or not it fits. Nothing runs.
    pub fn profile_memory<'a>(&self, args: impl Into<Args<'a>>) -> Result<Profile> {
        self.memory_of(&args.into())
    }

    fn memory_of(&self, args: &Args<'_>) -> Result<Profile> {
        let tensors = args.tensors();
        let first = with_values(&self.parts(&tensors)?.first());
        Program::profile_memory(self.trace(Arity::of(args), &first)?, &self.options_for(&first))
    }

    /// What the native evaluator returns for these inputs. It changes no state.
    pub fn native<'a>(&self, args: impl Into<Args<'a>>) -> Result<Vec<Tensor>> {
        let args = args.into();
        let graph = self.trace(Arity::of(&args), &with_values(&args.tensors()))?.graph;
        let results = graph
            .outputs
            .iter()
            .filter(|(role, _)| matches!(role, Role::Result(_) | Role::Loss));
        let wanted: Vec<_> = results.map(|&(_, id)| id).collect();
        Ok(zellige_native::run(
            &graph,
            &args.tensors(),
            &Parameter::get_all(&graph.states),
            &wanted,
        )?)
    }

    /// Plans the model and allocates its memory, whether or not it fits. An input needs a value only if that
    /// decides a shape.
    pub fn inspect(&self, inputs: &[(Type, Option<Tensor>)]) -> Result<Placed> {
        Ok(self.plan(inputs)?.into_placed())
    }

    /// As [`inspect`](Self::inspect), with an [estimate](Planned::estimate) to be had. The inputs are those of one part.
    pub fn plan(&self, inputs: &[(Type, Option<Tensor>)]) -> Result<Planned> {
        Planned::new(
            self.trace(Arity::of_inputs(inputs.len()), inputs)?,
            &self.options_for(inputs),
        )
    }

    /// The figures that a call would have, or the reason that it does not fit. Nothing runs, and no state changes.
    pub fn estimate<'a>(&self, args: impl Into<Args<'a>>) -> Result<Stats> {
        let args = args.into();
        let tensors = args.tensors();
        let first = with_values(&self.parts(&tensors)?.first());
        let planned = Planned::new(self.trace(Arity::of(&args), &first)?, &self.options_for(&first))?;
        let values: Vec<_> = first.into_iter().map(|(_, value)| value).collect();
        planned.estimate(&values).map_err(|error| self.explained(&args, error))
    }

    /// Runs this many supersteps of a call and stops, so that the tiles' memory can be read. It changes no state.
    ///
    /// Fused values never reach tile memory, and a result that is written in place keeps the name of the variable that
    /// it replaces. `Options::passes(Passes::all(false))` gives every op a variable of its own.
    ///
    /// ```
    /// use zellige::prelude::*;
    ///
    /// let forward = |[x]: [Value; 1]| (x - 2.0).named("shifted").sqrt().sum(..);
    /// let x = Tensor::from([6f32, 1.]);
    ///
    /// // Fetch a named tensor.
    /// let outputs = inference_model(forward).with_options(Options::new().fetch("shifted")).call([&x])?;
    /// assert_eq!(outputs.named("shifted")?.to_vec::<f32>(), [4., -1.]);
    ///
    /// // Stop at the first NaN or infinity, with the op, the source line and the tile.
    /// let trapped = inference_model(forward).with_options(Options::new().trap_non_finite(true)).call([&x]);
    /// assert!(trapped.unwrap_err().to_string().starts_with("sqrt at "));
    ///
    /// // Stop after one superstep, and read tile 0.
    /// let mut model = inference_model(forward);
    /// for (variable, elements) in model.pause([&x], 1)?.tile(0) {
    ///     println!("{variable}: {elements:?}");
    /// }
    /// # Ok::<(), zellige::Error>(())
    /// ```
    pub fn pause<'a>(&mut self, args: impl Into<Args<'a>>, supersteps: u64) -> Result<Paused<'_>> {
        let args = args.into();
        self.program_for(&args)?.pause(&args.tensors(), supersteps)
    }

    /// The graph of the latest call as it was traced, with its gradients.
    pub fn traced_graph(&self) -> Option<&Graph> {
        Some(&self.latest()?.traced().graph)
    }

    /// The graph of the latest call after the passes.
    pub fn optimized_graph(&self) -> Option<&Graph> {
        Some(self.latest()?.optimized_graph())
    }

    /// The tile program of the latest call, and its memory.
    pub fn placed(&self) -> Option<&Placed> {
        Some(self.latest()?.placed())
    }

    /// The cycles of each step of that program's latest call that succeeded.
    pub fn report(&self) -> Option<&Report> {
        self.latest()?.report()
    }

    /// How many times the model has compiled.
    pub fn compilations(&self) -> usize {
        self.compilations
    }

    /// How often the latest call's program has been [planned again](Program::wrong_guesses) for a less orderly index.
    pub fn wrong_guesses(&self) -> usize {
        self.latest().map_or(0, Program::wrong_guesses)
    }

    /// Frees the device, as dropping the model does.
    pub fn destroy(self) {}

    fn options_for(&self, inputs: &[(Type, Option<Tensor>)]) -> Options {
        let values: Vec<_> = inputs.iter().map(|(_, value)| value.clone()).collect();
        self.options.clone().for_inputs_like(&values)
    }

    fn latest(&self) -> Option<&Program> {
        self.programs.first().map(|cached| &cached.program)
    }

    fn parts<'a>(&self, tensors: &'a [&'a Tensor]) -> Result<Parts<'a>> {
        Parts::new(tensors, self.options.parts()?)
    }

    fn program_for(&mut self, args: &Args<'_>) -> Result<&mut Program> {
        let tensors = args.tensors();
        self.select(Arity::of(args), &self.parts(&tensors)?.first())
    }

    /// Makes the program for these tensors the first in the cache, compiling it if it is not there.
    fn select(&mut self, arity: Arity, tensors: &[&Tensor]) -> Result<&mut Program> {
        match self
            .programs
            .iter()
            .position(|cached| cached.objection(arity, tensors).is_none())
        {
            Some(found) => self.programs[..=found].rotate_right(1),
            None => self.compile_another(arity, tensors)?,
        }
        Ok(&mut self.programs[0].program)
    }

    fn compile_another(&mut self, arity: Arity, tensors: &[&Tensor]) -> Result<()> {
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
        let inputs = with_values(tensors);
        let program = Program::compile_since(started, self.trace(arity, &inputs)?, &self.options_for(&inputs))?;
        self.programs.truncate(CACHED_PROGRAMS - 1);
        self.compilations += 1;
        self.programs.insert(0, Cached { arity, program });
        Ok(())
    }

    fn execute(&mut self, mut args: Args<'_>, watch: Watch) -> Result<Outputs> {
        let arity = Arity::of(&args);
        let tensors = args.tensors();
        let hosts = self.options.hosts.clone();
        let announced = |error| hosts.announce(error);
        let parts = self.parts(&tensors).map_err(announced)?;
        let mut outputs = match self.select(arity, &parts.first()) {
            Ok(program) => program.call_parts(&parts, watch)?,
            Err(error) => return Err(announced(self.explained(&args, error))),
        };
        for (position, tensor) in outputs.outs() {
            *args.outs[position - arity.inputs] = tensor.clone();
        }
        // A second owner would make the caller's next write to an `out` copy it.
        outputs.others.retain(|(role, _)| !matches!(role, Role::Out(_)));
        Ok(outputs)
    }
}

impl Drop for Model<'_> {
    fn drop(&mut self) {
        self.programs.clear();
        Buffer::release_spares();
    }
}
