//! The changes that can be tried, and when each applies.

use super::sorted::Sorting;
use super::{Adviser, MOST_CHIPS, MOST_TILES, Trial, reading};
use crate::machine::Execution;
use crate::{DType, Graph, Locations, Options, Plan, Target};

/// A change that needs the model to be traced again.
#[derive(Clone, Debug, PartialEq)]
pub enum Retrace {
    /// These inputs of the graph are constants.
    Constants(Vec<usize>),
    /// The sizes that keep changing between calls have room, so that one program serves them.
    BoundSizes,
    /// The f32 weights and inputs are f16, and a training model scales its loss automatically.
    Half,
    /// The same call is cut into this many device iterations.
    DeviceIterations(usize),
    /// The same call accumulates the gradients of this many parts.
    GradientAccumulation(usize),
    /// The model is traced for this plan.
    Plan(Plan),
    /// The output of each of its [layers](super::Subject::layers) is a recomputation checkpoint.
    Checkpoints,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Change {
    Traced(Retrace),
    SortedIndex(Sorting),
    HalfPartials,
    Tiles(usize),
    Chips(usize),
    Pipeline,
    MemoryProportion { percent: usize },
    StreamedOptimizer,
}

impl Adviser<'_> {
    pub(super) fn graph(&self) -> &Graph {
        &self.trial.traced.graph
    }

    pub(super) fn trains(&self) -> bool {
        reading::trains(&self.trial.traced)
    }

    /// The subject's own plan may be the other one.
    pub(super) fn changed(&self, changes: &[Change]) -> Option<Trial> {
        let retraces = changes.iter().filter_map(|change| match change {
            Change::Traced(retrace) => Some(retrace.clone()),
            _ => None,
        });
        let retraces: Vec<Retrace> = retraces.collect();
        let trial = match retraces.is_empty() {
            true => self.trial.clone(),
            false => (self.subject).retraced(&[&[Retrace::Plan(self.trial.plan())], &retraces[..]].concat())?,
        };
        changes
            .iter()
            .try_fold(trial, |trial, change| self.with_options_for(change, trial))
    }

    fn with_options_for(&self, change: &Change, trial: Trial) -> Option<Trial> {
        let options = trial.options.clone();
        let options = match *change {
            Change::Traced(_) => options,
            Change::SortedIndex(ref sorting) => return sorting.applied(&trial),
            Change::HalfPartials => options.half_partials(true),
            Change::Tiles(tiles) => {
                let chip = options.system().chip;
                options.target(chip.with_tiles(tiles))
            }
            Change::Chips(chips) => options.chips(chips),
            Change::Pipeline => options.execution(Execution::Pipelined),
            Change::MemoryProportion { percent } => {
                let on_chip = |options: Options, chip| options.memory_proportion(chip, percent as f64 / 100.0);
                (0..self.chips_in_use()).fold(options, on_chip)
            }
            Change::StreamedOptimizer => {
                let locations = Locations {
                    optimizer: Some(0),
                    ..options.locations
                };
                options.locations(locations)
            }
        };
        Some(Trial { options, ..trial })
    }

    /// How many times the memory a change gives to each row of the batch, as far as its numbers tell.
    pub(super) fn factor_of(&self, change: &Change) -> f64 {
        let options = &self.trial.options;
        let (after, before) = match *change {
            Change::Tiles(tiles) => (tiles, options.system().chip.tiles),
            Change::Chips(chips) => (chips, options.system().chips),
            Change::Traced(Retrace::DeviceIterations(parts) | Retrace::GradientAccumulation(parts)) => {
                (parts, self.parts())
            }
            _ => (1, 1),
        };
        after as f64 / before as f64
    }

    /// The parts of a call have different indices, so none can be a constant.
    pub(super) fn constant_index(&self) -> Option<Change> {
        let mut inputs = reading::index_inputs(self.graph());
        inputs.retain(|&input| self.subject.argument(input).is_some());
        let applies = !inputs.is_empty() && self.trial.options.parts().ok()? == 1;
        applies.then_some(Change::Traced(Retrace::Constants(inputs)))
    }

    pub(super) fn sorted_index(&self) -> Option<Change> {
        Sorting::find(self.graph())
            .filter(|_| self.trial.options.parts().ok() == Some(1))
            .map(Change::SortedIndex)
    }

    pub(super) fn half(&self) -> Option<Change> {
        let graph = self.graph();
        let weights = graph.states.iter().map(|state| state.ty());
        let bytes_in = |dtype: DType| -> usize {
            graph
                .inputs
                .iter()
                .chain(weights.clone())
                .filter(|ty| ty.dtype == dtype)
                .map(|ty| ty.bytes())
                .sum()
        };
        let is_half_already = graph
            .inputs
            .iter()
            .chain(weights.clone())
            .any(|ty| ty.dtype == DType::F16);
        (bytes_in(DType::F32) > 0 && !is_half_already).then_some(Change::Traced(Retrace::Half))
    }

    pub(super) fn half_partials(&self) -> Option<Change> {
        let applies = !self.trial.options.numerics.half_partials && reading::multiplies_halves(self.graph());
        applies.then_some(Change::HalfPartials)
    }

    /// The count that sets the micro-batch without changing what a call computes.
    pub(super) fn parts(&self) -> usize {
        let options = &self.trial.options;
        if self.trains() {
            options.gradient_accumulation
        } else {
            options.device_iterations
        }
    }

    fn in_parts(&self, parts: usize) -> Change {
        Change::Traced(if self.trains() {
            Retrace::GradientAccumulation(parts)
        } else {
            Retrace::DeviceIterations(parts)
        })
    }

    pub(super) fn larger_batch(&self) -> Option<Change> {
        reading::batch_rows(self.graph())?;
        self.parts().is_multiple_of(2).then(|| self.in_parts(self.parts() / 2))
    }

    /// A micro-batch that is at least this many times smaller, and divides the present one.
    pub(super) fn smaller_batch(&self, least: usize) -> Option<Change> {
        let rows = reading::batch_rows(self.graph())?;
        let cuts = (least..=rows).find(|&cuts| rows.is_multiple_of(cuts))?;
        Some(self.in_parts(self.parts() * cuts))
    }

    /// A chip that exists has no more tiles than its preset.
    pub(super) fn tiles(&self, factor: f64) -> Option<Change> {
        let chip = self.trial.options.system().chip;
        let most = Target::preset(&chip.name).map_or(chip.tiles, |preset| preset.tiles);
        let wanted = (chip.tiles as f64 * factor).ceil() as usize;
        (chip.tiles < most && wanted < 2 * most).then_some(Change::Tiles(wanted.min(most)))
    }

    /// Stages have the chips that the model gave them, and Graphcore's stack cannot spread a model.
    pub(super) fn chips(&self, factor: f64) -> Option<Change> {
        let system = self.trial.options.system();
        let chips = ((system.chips as f64 * factor).ceil() as usize).checked_next_power_of_two()?;
        let is_in_reach = chips <= MOST_CHIPS && chips * system.chip.tiles <= MOST_TILES;
        let may_spread = self.graph().stages().is_empty() && self.trial.plan() == Plan::Best;
        (is_in_reach && may_spread).then_some(Change::Chips(chips))
    }

    pub(super) fn pipeline(&self) -> Option<Change> {
        let is_in_turn = self.trial.options.settings.execution == Execution::Sharded;
        (is_in_turn && self.graph().stages().len() > 1).then_some(Change::Pipeline)
    }
}
