//! How a model is compiled and run.

use zellige_data::random;
use zellige_graph::TraceOptions;
use zellige_lowering::Settings;
use zellige_machine::RunOptions;

use crate::iterations::Parts;
use crate::profile::Language;
use crate::system::Hosts;
use crate::{
    Error, Executor, GradientReduction, Locations, LossScaling, Numerics, Overflow, Parameter, Passes, Plan, Result,
    Target, Tensor,
};

/// The name of the parameter that random numbers are drawn from.
pub(crate) const RANDOM_STATE: &str = "random_state";

/// Which device iterations a call returns the outputs of. Several are joined along their first axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutputMode {
    /// Every iteration. This is the default for inference.
    All,
    /// The last one. This is the default for training.
    Final,
    /// Every n-th one, and the last.
    EveryN(usize),
    /// The sum of all, which the device adds up. For a bool that is whether any is true.
    Sum,
}

/// How a model is compiled and run. Pass it to [`Model::with_options`](crate::Model::with_options).
#[derive(Clone, Debug)]
pub struct Options {
    pub(crate) settings: Settings,
    pub(crate) run: RunOptions,
    pub(crate) numerics: Numerics,
    pub(crate) loss_scaling: LossScaling,
    pub(crate) half_gradient_sums: bool,
    pub(crate) gradient_reduction: GradientReduction,
    pub(crate) locations: Locations,
    pub(crate) seed: u64,
    pub(crate) may_recompile: bool,
    pub(crate) device_iterations: usize,
    pub(crate) gradient_accumulation: usize,
    pub(crate) chips: Option<usize>,
    pub(crate) replicas: usize,
    pub(crate) hosts: Hosts,
    pub(crate) output_mode: Option<OutputMode>,
    pub(crate) constants: Vec<usize>,
    pub(crate) fetched: Vec<String>,
    pub(crate) gradients: Vec<String>,
    pub(crate) language: Language,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            settings: Settings::default(),
            run: RunOptions::default(),
            numerics: Numerics::default(),
            loss_scaling: LossScaling::Off,
            half_gradient_sums: false,
            gradient_reduction: GradientReduction::Mean,
            locations: Locations::default(),
            seed: 0,
            may_recompile: true,
            device_iterations: 1,
            gradient_accumulation: 1,
            chips: None,
            replicas: 1,
            hosts: Hosts::default(),
            output_mode: None,
            constants: Vec::new(),
            fetched: Vec::new(),
            gradients: Vec::new(),
            language: Language::Rust,
        }
    }
}

impl Options {
    /// The defaults: the `bow` target, the best plans, every pass and the fast executor.
    pub fn new() -> Self {
        Self::default()
    }

    /// The machine to compile for.
    pub fn target(mut self, target: Target) -> Self {
        self.settings.target = target;
        self
    }

    /// The plans that the planner may use.
    pub fn plan(mut self, plan: Plan) -> Self {
        self.settings.plan = plan;
        self
    }

    /// The optional passes that are on.
    pub fn passes(mut self, passes: Passes) -> Self {
        self.settings.passes = passes;
        self
    }

    /// The executor.
    pub fn executor(mut self, executor: Executor) -> Self {
        self.run.executor = executor;
        self
    }

    /// Stops a call at the first NaN or infinity that an op produces. Elementwise ops are then not fused, so that
    /// the error names the right one.
    pub fn trap_non_finite(mut self, trap: bool) -> Self {
        self.run.trap_non_finite = trap;
        self
    }

    /// Rounds to f16 upwards with a probability equal to the remainder, instead of to the nearest value.
    pub fn stochastic_rounding(mut self, on: bool) -> Self {
        self.numerics.stochastic_rounding = on;
        self
    }

    /// Keeps the partial sums of f16 matrix products in f16, instead of f32.
    pub fn half_partials(mut self, on: bool) -> Self {
        self.numerics.half_partials = on;
        self
    }

    /// Accumulates f16 gradients over micro-batches and replicas in f16, instead of f32.
    pub fn half_gradient_sums(mut self, on: bool) -> Self {
        self.half_gradient_sums = on;
        self
    }

    /// How the gradients of micro-batches and replicas become one.
    pub fn gradient_reduction(mut self, reduction: GradientReduction) -> Self {
        self.gradient_reduction = reduction;
        self
    }

    /// Lets the buffers of an op on this chip take at most this share of a tile, under [`Plan::Poplibs`]. The default
    /// plan weighs memory itself.
    pub fn memory_proportion(mut self, chip: usize, share: f64) -> Self {
        self.settings.memory_proportions.insert(chip, share);
        self
    }

    /// What an f16 overflow gives.
    pub fn overflow(mut self, overflow: Overflow) -> Self {
        self.numerics.overflow = overflow;
        self
    }

    /// Scales the loss for the backward pass.
    pub fn loss_scaling(self, loss_scaling: LossScaling) -> Self {
        Self { loss_scaling, ..self }
    }

    /// The seed of dropout, random starts and stochastic rounding.
    pub fn random_seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Makes a call that would compile a second time an error.
    pub fn forbid_recompilation(self) -> Self {
        Self {
            may_recompile: false,
            ..self
        }
    }

    /// Runs the model this many times in each call. Every argument is cut into equal parts along its first axis.
    pub fn device_iterations(self, device_iterations: usize) -> Self {
        Self {
            device_iterations,
            ..self
        }
    }

    /// Updates the weights with the mean gradient of this many parts, which multiplies the parts in each call.
    pub fn gradient_accumulation(self, gradient_accumulation: usize) -> Self {
        Self {
            gradient_accumulation,
            ..self
        }
    }

    /// Which parts' outputs a call returns.
    pub fn output_mode(self, mode: OutputMode) -> Self {
        Self {
            output_mode: Some(mode),
            ..self
        }
    }

    /// Makes the input at this position a compile-time constant. A new value compiles again.
    pub fn constant_input(mut self, position: usize) -> Self {
        self.constants.push(position);
        self
    }

    /// Also returns the tensor with this name, from [`Outputs::named`](crate::Outputs::named).
    pub fn fetch(mut self, name: impl Into<String>) -> Self {
        self.fetched.push(name.into());
        self
    }

    /// Also returns the gradient of the tensor or weight with this name, from
    /// [`Outputs::gradient`](crate::Outputs::gradient). It is that of the loss, or else of the first output.
    ///
    /// ```
    /// use zellige::prelude::*;
    ///
    /// let mut model = inference_model(|[src, index]| scatter_mul(src.named("src"), index, 0, None))
    ///     .with_options(Options::new().gradient_of("src"));
    /// let (src, index, upstream) = (Tensor::from([0f32, 3., 5.]), Tensor::from([0, 0, 0]), Tensor::from([2f32]));
    /// let outputs = model.call(Args::new([&src, &index]).upstream(&upstream))?;
    /// assert_eq!(outputs.gradient("src")?.to_vec::<f32>(), [30., 0., 0.]);
    /// # Ok::<(), zellige::Error>(())
    /// ```
    pub fn gradient_of(mut self, name: impl Into<String>) -> Self {
        self.gradients.push(name.into());
        self
    }

    /// For a front end that is built on [`Model`](crate::Model), the language that advice gives its lines in.
    pub fn advice_language(self, language: Language) -> Self {
        Self { language, ..self }
    }

    /// The parts that each argument of a call is cut into: iterations × accumulation × this process's replicas.
    pub fn parts(&self) -> Result<usize> {
        if self.output_mode == Some(OutputMode::EveryN(0)) {
            return Err(Error::BadCall(
                "the period of OutputMode::EveryN must be at least 1".into(),
            ));
        }
        match self.device_iterations.saturating_mul(self.gradient_accumulation) {
            0 => Err(Error::BadCall(
                "device iterations and gradient accumulation must be at least 1".into(),
            )),
            parts => Ok(parts.saturating_mul(self.own_replicas()?)),
        }
    }

    /// The first part of each of a call's arguments, which is what a [`Program`](crate::Program) is traced for.
    pub fn first_part(&self, inputs: &[&Tensor]) -> Result<Vec<Tensor>> {
        Ok(Parts::new(inputs, self.parts()?)?
            .first()
            .into_iter()
            .cloned()
            .collect())
    }

    /// The random state at its start. All of a model's traces share one.
    pub fn new_seed(&self) -> Parameter {
        Parameter::new(RANDOM_STATE, Tensor::scalar(random::key(self.seed, 0) as i64))
    }

    /// What a trace for a [`Program`](crate::Program) begins with.
    pub fn tracing(&self, training: bool, seed: &Parameter) -> TraceOptions {
        TraceOptions {
            evaluate: zellige_native::evaluate,
            training,
            seed: Some(seed.clone()),
            scratch_bytes: self.settings.scratch_bytes(),
            hoists_products: self.settings.hoists_products(),
        }
    }

    pub(crate) fn effective_settings(&self) -> Settings {
        let mut settings = self.settings.clone();
        settings.target = self.system().replica();
        settings.passes.fuse_elementwise &= !self.run.trap_non_finite;
        // A wrong guess compiles again, which processes could not agree on.
        if !self.may_recompile || self.hosts.processes() > 1 {
            settings.sample.calls.clear();
        }
        settings
    }

    /// Plans for calls whose indices are as orderly as those among these inputs of one part: sorted, or each entry near
    /// a diagonal. A call with other indices compiles again. A [`Model`](crate::Model) does this by itself.
    pub fn for_inputs_like(mut self, inputs: &[Option<Tensor>]) -> Self {
        let integers = |input: &Option<Tensor>| input.clone().filter(|input| !input.dtype().is_float());
        self.settings.sample.calls = vec![inputs.iter().map(integers).collect()];
        self
    }
}
