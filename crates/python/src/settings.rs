//! The one place where Python's `Options` become zellige's.

use std::sync::Arc;

use pyo3::prelude::*;
use zellige::{Execution, Executor, GradientReduction, Locations, LossScaling, Options, OutputMode, Plan, Target};

use crate::error::{Error, raised};
use crate::target::Wanted;
use crate::transport::Processes;

/// The fields of `zellige._options.Choices`.
#[derive(FromPyObject)]
struct Choices {
    target: Option<Wanted>,
    tiles: Option<usize>,
    chips: Option<usize>,
    replicas: usize,
    is_sharded: bool,
    processes: Option<Processes>,
    plan: String,
    checked: bool,
    device_iterations: usize,
    gradient_accumulation: usize,
    output_mode: String,
    output_period: usize,
    loss_scale: Option<f64>,
    automatic_loss_scaling: bool,
    half_partials: bool,
    half_gradient_sums: bool,
    sums_gradients: bool,
    divides_gradients_early: bool,
    memory_proportions: Vec<(usize, f64)>,
    io_tiles: usize,
    streamed_weights: Option<usize>,
    streamed_optimizer: Option<usize>,
    streamed_gradient_sums: Option<usize>,
    streamed_activations: Option<usize>,
    sharded_optimizer: Option<usize>,
    stochastic_rounding: bool,
}

impl Choices {
    fn target(&self) -> PyResult<Target> {
        let target = self
            .target
            .as_ref()
            .map_or_else(|| Ok(Target::default()), Wanted::load)?;
        let tiles = self.tiles.unwrap_or(target.tiles).saturating_sub(self.io_tiles);
        let target = target.with_tiles(tiles);
        target.validate().map_err(raised)?;
        Ok(target)
    }

    fn options(mut self) -> PyResult<Options> {
        let plan = match &self.plan[..] {
            "best" => Plan::Best,
            "poplibs" => Plan::Poplibs,
            other => {
                return Err(Error::new_err(format!(
                    "the plan is {other:?}, but must be \"best\" or \"poplibs\""
                )));
            }
        };
        let output_mode = match &self.output_mode[..] {
            "All" => OutputMode::All,
            "Sum" => OutputMode::Sum,
            "Final" => OutputMode::Final,
            "EveryN" => OutputMode::EveryN(self.output_period),
            other => return Err(Error::new_err(format!("{other:?} is not an output mode"))),
        };
        let loss_scaling = match self.automatic_loss_scaling {
            true => LossScaling::Automatic,
            false => self.loss_scale.map_or(LossScaling::Off, LossScaling::Fixed),
        };
        let reduction = match (self.sums_gradients, self.divides_gradients_early) {
            (true, _) => GradientReduction::Sum,
            (false, true) => GradientReduction::EarlyMean,
            (false, false) => GradientReduction::Mean,
        };
        let locations = Locations {
            weights: self.streamed_weights,
            optimizer: self.streamed_optimizer,
            gradient_sums: self.streamed_gradient_sums,
            activations: self.streamed_activations,
            sharded_optimizer: self.sharded_optimizer,
        };
        let options = self.chips.into_iter().fold(Options::new(), Options::chips);
        let proportions = self.memory_proportions.iter();
        let options = proportions.fold(options, |options, &(chip, share)| {
            options.memory_proportion(chip, share)
        });
        let options = self
            .processes
            .take()
            .into_iter()
            .fold(options, |options, processes| options.transport(Arc::new(processes)));
        Ok(options
            .replicas(self.replicas)
            .execution(if self.is_sharded {
                Execution::Sharded
            } else {
                Execution::Pipelined
            })
            .target(self.target()?)
            .plan(plan)
            .executor(if self.checked {
                Executor::Checked
            } else {
                Executor::Fast
            })
            .device_iterations(self.device_iterations)
            .gradient_accumulation(self.gradient_accumulation)
            .output_mode(output_mode)
            .loss_scaling(loss_scaling)
            .half_gradient_sums(self.half_gradient_sums)
            .gradient_reduction(reduction)
            .locations(locations)
            .half_partials(self.half_partials)
            .stochastic_rounding(self.stochastic_rounding))
    }
}

/// What a model is compiled for.
#[pyclass(frozen, module = "zellige._native")]
pub struct Settings {
    pub options: Options,
    pub host_bytes_per_second: f64,
    /// What it was made from.
    #[pyo3(get)]
    choices: Py<PyAny>,
}

#[pymethods]
impl Settings {
    #[new]
    fn new(choices: Bound<'_, PyAny>) -> PyResult<Self> {
        const BYTES_IN_A_GB: f64 = 1e9;
        let options = choices.extract::<Choices>()?.options()?;
        let host_bytes_per_second = options.system().chip.host_gb_per_second * BYTES_IN_A_GB;
        Ok(Self {
            options,
            host_bytes_per_second,
            choices: choices.unbind(),
        })
    }

    #[getter]
    fn tile_bytes(&self) -> usize {
        self.options.system().chip.tile_bytes
    }
}
