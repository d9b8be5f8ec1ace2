//! Makes a program fit: takes one measure after another, the cheapest first, and plans again after each.

mod attempt;

use std::ops::RangeInclusive;

use zellige_graph::Graph;
use zellige_graph::passes::Context;

use crate::{Compiled, Error, Settings};
use attempt::{Attempt, Graphs, Recipe};

const UNCHANGED: Recipe = Recipe {
    is_ordered: false,
    buffer_share: 4,
    slices: 1,
    goal: None,
};
/// Each slice has steps of its own, which take tile memory too, so more would lose more than they save.
const MOST_SLICES: usize = 32;
/// Smaller buffers would save next to nothing.
const MOST_BUFFER_SHARE: usize = 48;
/// The share of the chip that tensors should take, beside buffers, tables and vertex state.
const TENSOR_SHARE: f64 = 0.5;
/// More slices are not worth their cycles once the tensors are within this factor of the least that slices can give.
const NEAR_THE_LEAST: f64 = 1.08;
/// A measure aims to free this many times the bytes that are missing, since it works from an estimate.
const OVERSHOOT: f64 = 1.25;
/// A measure that frees one peak may leave another as it was. It is kept unless the tile needs this factor more.
const NO_WORSE: f64 = 1.01;
/// How often each measure may be taken further.
const ROUNDS: usize = 4;
/// Once each measure has been taken, more of them cannot save a tile that needs this many times its size.
const WITHIN_REACH: f64 = 1.5;
/// The hungriest steps take this many times a vertex's usual buffers.
const BUFFERS_IN_A_STEP: f64 = 3.0;
/// One round divides the buffers by a factor in this range. Small buffers cost far more cycles than recomputation.
const BUFFER_CUTS: RangeInclusive<f64> = 1.5..=2.5;

/// Something that the compiler did to make a program fit.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Measure {
    /// What it did.
    pub name: String,
    /// The cycles that the planner expects it to add to one run, unless the program was too large to plan without it.
    pub cycles: Option<i64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Order,
    Buffers,
    Slices,
    Recomputation,
}

pub fn fit(traced: &[&Graph], settings: &Settings, context: &Context) -> Result<Compiled, Error> {
    let graphs = Graphs::optimize(traced, context)?;
    let mut search = Search {
        best: Attempt::new(graphs.clone(), UNCHANGED, settings)?,
        graphs,
        settings,
        context,
        tried: vec![UNCHANGED],
        taken: Vec::new(),
    };
    search.take(Kind::Order)?;
    for _ in 0..ROUNDS {
        for kind in [Kind::Slices, Kind::Buffers, Kind::Recomputation] {
            search.take(kind)?;
        }
        if search.fullness() > WITHIN_REACH {
            break;
        }
    }
    Ok(Compiled {
        measures: search.taken.into_iter().map(|(_, measure)| measure).collect(),
        ..search.best.compiled
    })
}

struct Search<'a> {
    graphs: Graphs,
    settings: &'a Settings,
    context: &'a Context,
    best: Attempt,
    tried: Vec<Recipe>,
    taken: Vec<(Kind, Measure)>,
}

impl Search<'_> {
    /// The fullest tile's need against its size.
    fn fullness(&self) -> f64 {
        self.best.needed() as f64 / self.settings.target.tile_bytes as f64
    }

    fn chip_bytes(&self) -> f64 {
        self.settings.target.tiles as f64 * self.settings.target.tile_bytes as f64
    }

    /// Takes a measure further, unless the program fits or that is no help.
    fn take(&mut self, kind: Kind) -> Result<(), Error> {
        if self.fullness() <= 1.0 {
            return Ok(());
        }
        let recipe = self.further(kind)?;
        if self.tried.contains(&recipe) {
            return Ok(());
        }
        self.tried.push(recipe);
        let graphs = self.graphs.rewritten(recipe, self.context)?;
        let name = match kind {
            Kind::Order => "Balanced the tiles, and ordered the ops for least memory".into(),
            Kind::Buffers => format!("Held each vertex's buffers to 1/{} of a tile", recipe.buffer_share),
            Kind::Slices if graphs.is_sliced => format!("Ran the chains over edges in {} slices", recipe.slices),
            Kind::Recomputation if graphs.peak_bytes() < self.best.peak_bytes() => match graphs.recomputed {
                1 => "Recomputed 1 activation".into(),
                count => format!("Recomputed {count} activations"),
            },
            Kind::Slices | Kind::Recomputation => return Ok(()),
        };
        let attempt = Attempt::new(graphs, recipe, self.settings)?;
        tracing::debug!(
            "{name}: the fullest tile goes from {} to {} bytes",
            self.best.needed(),
            attempt.needed()
        );
        // The later measures rely on the first. And any plan is better than the one tensor that was too large to plan.
        let is_needed = kind == Kind::Order || self.best.cycles.is_none();
        if is_needed || attempt.needed() as f64 <= NO_WORSE * self.best.needed() as f64 {
            let cycles = attempt
                .cycles
                .zip(self.best.cycles)
                .map(|(after, before)| (after - before) as i64);
            self.note(kind, Measure { name, cycles });
            self.best = attempt;
        }
        Ok(())
    }

    /// A measure that is taken further stays one measure.
    fn note(&mut self, kind: Kind, mut measure: Measure) {
        match self.taken.iter_mut().find(|(taken, _)| *taken == kind) {
            Some((_, earlier)) => {
                measure.cycles = measure.cycles.zip(earlier.cycles).map(|(more, before)| more + before);
                *earlier = measure;
            }
            None => self.taken.push((kind, measure)),
        }
    }

    /// The best recipe so far, with more of one measure if there is more to be had.
    fn further(&self, kind: Kind) -> Result<Recipe, Error> {
        let mut recipe = self.best.recipe;
        let missing = OVERSHOOT * (self.fullness() - 1.0);
        match kind {
            Kind::Order => recipe.is_ordered = true,
            Kind::Buffers if self.best.cycles.is_none() => {}
            Kind::Buffers => {
                let share = self.most_tried(|tried| tried.buffer_share) as f64;
                let buffers = BUFFERS_IN_A_STEP / share;
                let cut = buffers / (buffers - missing).max(0.0);
                let cut = cut.clamp(*BUFFER_CUTS.start(), *BUFFER_CUTS.end());
                recipe.buffer_share = MOST_BUFFER_SHARE.min((share * cut).ceil() as usize);
            }
            Kind::Slices => {
                recipe.slices = match self.most_tried(|tried| tried.slices) {
                    1 => self.enough_slices()?,
                    slices => MOST_SLICES.min(2 * slices),
                }
            }
            Kind::Recomputation => {
                recipe.goal = Some((self.best.peak_bytes() as f64 - missing * self.chip_bytes()) as usize)
            }
        }
        Ok(recipe)
    }

    /// A step that was no help may still lead to one that is.
    fn most_tried(&self, extent: impl Fn(&Recipe) -> usize) -> usize {
        self.tried.iter().map(extent).fold(1, usize::max)
    }

    /// The fewest slices with which the tensors are expected to fit, or to take about as little as they can. It leaves
    /// the last doubling to a plan, since the estimate does not know what the steps take.
    fn enough_slices(&self) -> Result<usize, Error> {
        let bytes_with = |slices: usize| -> Result<f64, Error> {
            let recipe = Recipe {
                slices,
                goal: None,
                ..self.best.recipe
            };
            Ok(self.graphs.rewritten(recipe, self.context)?.peak_bytes() as f64)
        };
        let enough = (NEAR_THE_LEAST * bytes_with(MOST_SLICES)?).max(TENSOR_SHARE * self.chip_bytes());
        let mut slices = 2;
        while slices < MOST_SLICES / 2 && bytes_with(slices)? > enough {
            slices *= 2;
        }
        Ok(slices)
    }
}
