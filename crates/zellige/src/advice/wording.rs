//! What a remedy is called, and what to write for it in each language.

use super::change::Change;
use super::{Adviser, Retrace};
use crate::Locations;
use crate::profile::Language::{Command, Python, Rust};

pub struct Wording {
    pub name: String,
    pub line: String,
    pub caveat: String,
}

impl Adviser<'_> {
    /// Nothing, if the user's language has no way to ask for one of the changes.
    pub(super) fn wording(&self, changes: &[Change]) -> Option<Wording> {
        let names: Vec<String> = changes.iter().map(|change| self.name(change)).collect();
        let lines: Option<Vec<String>> = changes.iter().map(|change| self.line(change)).collect();
        let caveats: Vec<&str> = changes.iter().map(|change| self.caveat(change)).collect();
        Some(Wording {
            name: names.join(" + "),
            line: lines?.join("\n"),
            caveat: caveats.join(" ").split_whitespace().collect::<Vec<_>>().join(" "),
        })
    }

    fn arguments(&self, inputs: &[usize]) -> Vec<String> {
        let mut names: Vec<String> = inputs
            .iter()
            .filter_map(|&input| self.subject.argument(input))
            .collect();
        names.dedup();
        names
    }

    fn name(&self, change: &Change) -> String {
        match *change {
            Change::Traced(Retrace::Constants(_)) => "Make the index a constant".into(),
            Change::Traced(Retrace::BoundSizes) => "Keep room for the sizes that change".into(),
            Change::Traced(Retrace::Half) => "Use f16".into(),
            Change::Traced(Retrace::DeviceIterations(parts) | Retrace::GradientAccumulation(parts)) => {
                format!(
                    "Use a micro-batch of {}",
                    self.graph().inputs[0].shape[0] * self.parts() / parts
                )
            }
            Change::Traced(Retrace::Plan(plan)) => format!("Use the plan {plan:?}"),
            Change::Traced(Retrace::Checkpoints) => "Recompute the layers from checkpoints".into(),
            Change::MemoryProportion { percent } => format!("Give each op {percent}% of a tile"),
            Change::StreamedOptimizer => "Keep the optimiser's state in streaming memory".into(),
            Change::SortedIndex(_) => "Sort the index".into(),
            Change::HalfPartials => "Keep partial sums in f16".into(),
            Change::Tiles(tiles) => format!("Use {tiles} tiles"),
            Change::Chips(chips) => format!("Use {chips} chips"),
            Change::Pipeline => "Pipeline the stages".into(),
        }
    }

    fn caveat(&self, change: &Change) -> &'static str {
        match change {
            Change::Traced(Retrace::Constants(_)) => "A call with another index compiles again.",
            Change::Traced(Retrace::BoundSizes) => "Every call then costs what the room does.",
            Change::Traced(Retrace::Half) => "Results are rounded to f16.",
            Change::Traced(Retrace::DeviceIterations(_) | Retrace::GradientAccumulation(_)) => {
                "Whatever is computed across rows, such as a loss or a batch norm, is then that of one micro-batch."
            }
            Change::SortedIndex(_) => "The host must sort the index, and put the rows of src in the same order.",
            Change::HalfPartials => "Long sums lose accuracy.",
            Change::Chips(_) => "The figures of the links are estimates.",
            Change::StreamedOptimizer => "The speed of streaming memory is assumed.",
            Change::Traced(Retrace::Plan(_) | Retrace::Checkpoints)
            | Change::Tiles(_)
            | Change::Pipeline
            | Change::MemoryProportion { .. } => "",
        }
    }

    fn line(&self, change: &Change) -> Option<String> {
        let language = self.subject.language();
        Some(match (change, language) {
            (Change::Traced(Retrace::Constants(inputs)), _) => {
                let names = self.arguments(inputs).into_iter();
                match language {
                    Rust => names.fold("options".into(), |line: String, name| {
                        format!("{line}.constant_input({name})")
                    }),
                    Python => names.fold("options".into(), |line: String, name| {
                        format!("{line}.constantInput({name:?})")
                    }),
                    Command => names
                        .map(|name| format!("--const {name}"))
                        .collect::<Vec<_>>()
                        .join(" "),
                }
            }
            (Change::Traced(Retrace::BoundSizes), Python) => "options.boundSizes()".into(),
            (Change::Traced(Retrace::Half), _) => self.half_line().into(),
            (Change::Traced(Retrace::DeviceIterations(parts)), Rust) => format!("options.device_iterations({parts})"),
            (Change::Traced(Retrace::DeviceIterations(parts)), Python) => format!("options.deviceIterations({parts})"),
            (Change::Traced(Retrace::GradientAccumulation(parts)), Rust) => {
                format!("options.gradient_accumulation({parts})")
            }
            (Change::Traced(Retrace::GradientAccumulation(parts)), Python) => {
                format!("options.Training.gradientAccumulation({parts})")
            }
            (Change::SortedIndex(sorting), Rust) => {
                format!(
                    "segment_coo(src, index, size, reduction) // for the scatter at {}",
                    sorting.source
                )
            }
            (Change::SortedIndex(_), Command) => "zellige op segment_coo".into(),
            (Change::HalfPartials, Rust) => "options.half_partials(true)".into(),
            (Change::HalfPartials, Python) => "options.Precision.setPartialsType(torch.float16)".into(),
            (Change::Tiles(tiles), Rust) => format!("options.target(target.with_tiles({tiles}))"),
            (Change::Tiles(tiles), Python) => format!("options.tiles({tiles})"),
            (Change::Tiles(tiles), Command) => format!("--tiles {tiles}"),
            (Change::Chips(chips), Rust | Python) => format!("options.chips({chips})"),
            (Change::Chips(chips), Command) => format!("--chips {chips}"),
            (Change::Pipeline, Rust) => "options.execution(Execution::Pipelined)".into(),
            (Change::Pipeline, Python) => "options.setExecutionStrategy(zellige.PipelinedExecution())".into(),
            // On one chip, PopTorch only recomputes if it is told to.
            (Change::Traced(Retrace::Checkpoints), Python) => format!(
                "for layer in {}: layer.register_forward_hook(lambda _, x, y: poptorch.recomputationCheckpoint(y)){}",
                self.subject.layers()?,
                match self.graph().stages().len() {
                    0 | 1 => "\noptions._Popart.set(\"autoRecomputation\", 4)  # RecomputeAll",
                    _ => "",
                }
            ),
            (&Change::MemoryProportion { percent }, Rust | Python) => self.proportion_line(percent as f64 / 100.0),
            (Change::StreamedOptimizer, Rust) => format!(
                "options.locations({:?})",
                Locations {
                    optimizer: Some(0),
                    ..self.trial.options.locations
                }
            ),
            (Change::StreamedOptimizer, Python) => format!(
                "options.TensorLocations.setOptimizerLocation(poptorch.TensorLocationSettings().useOnChipStorage(False){})",
                self.trial
                    .options
                    .locations
                    .sharded_optimizer
                    .map_or(String::new(), |least| {
                        format!(".useReplicatedTensorSharding(True).minElementsForReplicatedTensorSharding({least})")
                    })
            ),
            (Change::Traced(Retrace::Plan(_)), _)
            | (Change::SortedIndex(_), Python)
            | (Change::Traced(Retrace::BoundSizes | Retrace::Checkpoints), Rust | Command)
            | (
                Change::Traced(Retrace::DeviceIterations(_) | Retrace::GradientAccumulation(_))
                | Change::HalfPartials
                | Change::Pipeline
                | Change::MemoryProportion { .. }
                | Change::StreamedOptimizer,
                Command,
            ) => return None,
        })
    }

    fn proportion_line(&self, share: f64) -> String {
        let chips = 0..self.chips_in_use();
        if self.subject.language() == Rust {
            return chips.fold("options".into(), |line, chip| {
                format!("{line}.memory_proportion({chip}, {share})")
            });
        }
        let shares: Vec<String> = chips.map(|chip| format!("\"IPU{chip}\": {share}")).collect();
        format!("options.setAvailableMemoryProportion({{{}}})", shares.join(", "))
    }

    fn half_line(&self) -> &'static str {
        match (self.subject.language(), self.trains()) {
            (Rust, false) => "weights.with_dtype(DType::F16) // and x.cast(DType::F16) for each f32 input",
            (Rust, true) => {
                "weights.with_dtype(DType::F16) // and x.cast(DType::F16) for each f32 input\n\
                 options.loss_scaling(LossScaling::Automatic)"
            }
            (Python, false) => "model.half()  # and x.half() for each float32 argument",
            (Python, true) => {
                "model.half()  # and x.half() for each float32 argument\n\
                 options.Training.setAutomaticLossScaling(True)"
            }
            (Command, false) => "x.astype(\"float16\")  # in NumPy, for each float32 input",
            (Command, true) => "--dtype f16",
        }
    }
}
