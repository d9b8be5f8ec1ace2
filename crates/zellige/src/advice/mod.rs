//! Advice that was tried: the model is compiled again under each remedy, and run if it is being profiled.
//!
//! [`Model::profile`](crate::Model::profile) and a [`Model`](crate::Model)'s refusals use this by themselves. An
//! importer that makes its own [`Program`]s gets the same by implementing [`Subject`].

mod answers;
mod change;
mod drift;
mod library;
mod model;
mod reading;
mod sorted;
mod wording;

pub use change::Retrace;

use std::cell::OnceCell;

use crate::profile::{Advice, Language, Outcome, Profile, Remedy};
use crate::{Error, Executor, Options, Plan, Planned, Program, Tensor, Traced};
use change::Change;

/// A remedy that needs more chips than this is not tried.
const MOST_CHIPS: usize = 64;
/// Nor is one that needs more tiles than this, since a refusal should not be long in coming.
const MOST_TILES: usize = 12_000;
/// A model that does not fit, and that may need more host memory than this, is planned and not run.
const MOST_RUN_BYTES: usize = 2 << 30;
/// The sizes of machine, or of micro-batch, that are tried before giving up.
const MOST_GUESSES: usize = 3;
/// Not everything on a tile shrinks as the tiles grow in number, so a guess has this margin.
const MARGIN: f64 = 1.05;
/// Half the bytes cannot save a tile that needs more than this many times its size.
const WITHIN_REACH_OF_F16: f64 = 2.5;

/// A model that is ready to compile.
#[derive(Clone)]
pub struct Trial {
    /// Its graphs.
    pub traced: Traced,
    /// Its options.
    pub options: Options,
    /// The inputs of a whole call. Without them it is planned, and not run.
    pub inputs: Option<Vec<Tensor>>,
}

/// A model that can be traced again.
pub trait Subject {
    /// What the user calls zellige from.
    fn language(&self) -> Language;

    /// What the user writes to make this input of the graph a constant, if it can be one.
    fn argument(&self, input: usize) -> Option<String>;

    /// What the user writes for the layers whose outputs [`Retrace::Checkpoints`] would pin, if there are such layers.
    fn layers(&self) -> Option<String> {
        None
    }

    /// The model as it would be after some changes, if it allows them. Nothing of the user's may change.
    fn retraced(&self, changes: &[Retrace]) -> Option<Trial>;
}

/// Whether the model of a profile is small enough for [`advised`] to run its remedies.
pub fn may_run(profile: &Profile) -> bool {
    profile.fits() || profile.memory.peak_tile_bytes.saturating_mul(profile.target.tiles) <= MOST_RUN_BYTES
}

/// The profile of a trial, with fit and time under both plans, and with the remedies that make it faster, or else
/// those that make it fit.
pub fn advised(profile: Profile, trial: &Trial, subject: &dyn Subject) -> Profile {
    // A trial run would wait for the other processes of a job.
    let runs = may_run(&profile) && trial.inputs.is_some() && trial.options.hosts.processes() == 1;
    let before = profile.outcome();
    let profile = profile.with_answers(answers::of_both_plans(before, trial, subject));
    let adviser = Adviser::new(trial, subject, before, if runs { Effort::Run } else { Effort::Memory });
    let tried = match (before.fits, runs) {
        (true, false) => return profile,
        (true, true) => adviser.for_speed(),
        (false, _) => adviser.for_memory(),
    };
    profile.with_advice(subject.language(), tried)
}

/// For a trial whose fullest tile needs this many bytes, the text that ends its refusal.
pub fn remedies(needed: usize, trial: &Trial, subject: &dyn Subject) -> String {
    let before = Outcome {
        cycles: None,
        peak_tile_bytes: needed,
        fits: false,
    };
    let tried = Adviser::new(trial, subject, before, Effort::Memory).for_memory();
    Advice::new(subject.language(), tried.into_iter().filter(Remedy::helps)).to_string()
}

/// How far a trial that fits is taken.
#[derive(Clone, Copy, PartialEq)]
enum Effort {
    Memory,
    Estimate,
    Run,
}

impl Trial {
    fn plan(&self) -> Plan {
        self.options.settings.plan
    }

    fn outcome(self, effort: Effort) -> Result<Outcome, Error> {
        let inputs: Vec<&Tensor> = self.inputs.iter().flatten().collect();
        let mut first: Vec<_> = match self.inputs {
            Some(_) => self.options.first_part(&inputs)?.into_iter().map(Some).collect(),
            None => Vec::new(),
        };
        first.resize(self.traced.graph.inputs.len(), None);
        let options = self.options.executor(Executor::Fast).for_inputs_like(&first);
        if effort != Effort::Run || self.inputs.is_none() {
            let planned = Planned::new(self.traced, &options)?;
            let peak_tile_bytes = planned.placed().peak_tile_bytes();
            let fits = peak_tile_bytes <= options.settings.target.tile_bytes;
            let estimate = (fits && effort == Effort::Estimate).then(|| planned.estimate(&first));
            return Ok(Outcome {
                cycles: estimate.transpose()?.map(|stats| stats.cycles),
                peak_tile_bytes,
                fits,
            });
        }
        match Program::compile(self.traced, &options) {
            Err(Error::OutOfMemory(overflow)) => Ok(Outcome {
                cycles: None,
                peak_tile_bytes: overflow.needed,
                fits: false,
            }),
            program => Ok(program?.profile(&inputs)?.outcome()),
        }
    }
}

struct Adviser<'a> {
    trial: &'a Trial,
    subject: &'a dyn Subject,
    before: Outcome,
    effort: Effort,
    /// What the model gives without any remedy, if it can be run.
    results: OnceCell<Option<Vec<Tensor>>>,
}

impl<'a> Adviser<'a> {
    fn new(trial: &'a Trial, subject: &'a dyn Subject, before: Outcome, effort: Effort) -> Self {
        Self {
            trial,
            subject,
            before,
            effort,
            results: OnceCell::new(),
        }
    }

    fn for_speed(&self) -> Vec<Remedy> {
        let changes = [
            Some(Change::Traced(Retrace::BoundSizes)),
            self.constant_index(),
            self.sorted_index(),
            self.half(),
            self.half_partials(),
            self.larger_batch(),
            self.smaller_batch(2),
            self.chips(2.0),
            self.pipeline(),
        ];
        changes
            .iter()
            .flatten()
            .filter_map(|change| self.tried(std::slice::from_ref(change)))
            .collect()
    }

    fn for_memory(&self) -> Vec<Remedy> {
        let more_tiles = self.first_to_fit(&[], self.before, |factor| self.tiles(factor));
        if self.trial.plan() == Plan::Poplibs {
            return more_tiles.into_iter().chain(self.for_the_library()).collect();
        }
        let half = self
            .half()
            .filter(|_| self.fullness(self.before) <= WITHIN_REACH_OF_F16);
        let remedies = [
            more_tiles,
            self.first_to_fit(&[], self.before, |factor| self.chips(factor)),
            self.batch_that_fits(&[], self.before),
            half.and_then(|change| self.tried(&[change])),
        ];
        remedies.into_iter().flatten().collect()
    }

    fn batch_that_fits(&self, taken: &[Change], reached: Outcome) -> Option<Remedy> {
        self.first_to_fit(taken, reached, |factor| self.smaller_batch(factor.ceil() as usize))
    }

    fn fullness(&self, outcome: Outcome) -> f64 {
        outcome.peak_tile_bytes as f64 / self.trial.options.settings.target.tile_bytes as f64
    }

    /// Scales something by the factor that the model is too large by, and further for as long as it still is.
    /// That comes on top of the changes that are `taken`, with which the model has `reached` an outcome.
    fn first_to_fit(
        &self,
        taken: &[Change],
        reached: Outcome,
        scaled: impl Fn(f64) -> Option<Change>,
    ) -> Option<Remedy> {
        let mut factor = MARGIN * self.fullness(reached);
        let mut latest: Option<(Change, Remedy)> = None;
        for _ in 0..MOST_GUESSES {
            let is_new = |change: &Change| latest.as_ref().is_none_or(|(tried, _)| tried != change);
            let Some(change) = scaled(factor).filter(is_new) else {
                break;
            };
            let remedy = self.tried(&[taken, std::slice::from_ref(&change)].concat())?;
            if remedy.after.fits {
                return Some(remedy);
            }
            factor = self.factor_of(&change) * MARGIN * MARGIN * self.fullness(remedy.after);
            latest = Some((change, remedy));
        }
        latest.map(|(_, remedy)| remedy)
    }

    /// One remedy that makes all these changes. Nothing, if the model does not allow them.
    fn tried(&self, changes: &[Change]) -> Option<Remedy> {
        let mut wording = self.wording(changes)?;
        let trial = self.changed(changes)?;
        let no_remedy = |error: &Error| tracing::debug!("{} is no remedy: {error}", wording.name);
        let after = trial.clone().outcome(self.effort).inspect_err(no_remedy).ok()?;
        let rounds = |change: &Change| matches!(change, Change::Traced(Retrace::Half) | Change::HalfPartials);
        if changes.iter().any(rounds) && after.fits {
            let drift = match self.effort {
                Effort::Run => self.drift(trial).inspect_err(no_remedy).ok()?,
                Effort::Memory | Effort::Estimate => "It was not run, so compare the results yourself.".into(),
            };
            wording.caveat = format!("{} {drift}", wording.caveat);
        }
        Some(Remedy {
            name: wording.name,
            line: wording.line,
            caveat: wording.caveat,
            compiles_less: changes.contains(&Change::Traced(Retrace::BoundSizes)),
            before: self.before,
            after,
        })
    }
}
