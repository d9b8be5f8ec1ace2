//! Chooses a plan for the whole program that fits in tile memory.
//!
//! The recipes that rewrite the graphs form a ladder, on which each rung needs a little less memory than the one
//! before. The rungs do not depend on the target's memory. The search starts at the first whose tensors could fit,
//! plans each node for the room that the live tensors leave it, and goes on down while that gives fewer cycles.

mod attempt;
mod measures;
mod recipe;

use zellige_graph::Graph;
use zellige_graph::passes::Context;

use crate::{Compiled, Error, Settings};
use attempt::Attempt;
pub use measures::Measure;
use recipe::{Graphs, Ladder};

/// A program is as good as it gets if it has twice the memory that it needs.
const ROOMY: usize = 2;
/// The search ends after this many rungs that were no help: to the cycles once one fits, and until then to the bytes.
const PATIENCE: usize = 2;
/// Once a plan fits, no more near misses than this are squeezed.
const RIVALS: usize = 2;
/// The gathers and scatters of slices are hopeless without this part of a tile.
const ROOM_FOR_SLICES: usize = 4;
/// Graphs that need more than this many chips are not planned only to say what fitting has cost.
const WORTH_COMPARING: usize = 16;

pub fn fit(traced: &[&Graph], settings: &Settings, context: &Context) -> Result<Compiled, Error> {
    let graphs = Graphs::optimize(traced, settings, context)?;
    let capacity = settings.target.tile_bytes;
    let chip_bytes = capacity * settings.target.tiles;
    // What the latest plan that missed suggests that the next needs on a tile, besides the tensors.
    let mut overhead = 0;
    let mut ladder = Ladder::new(graphs, settings, context);
    let mut attempts: Vec<Attempt> = Vec::new();
    let mut unaided_cycles = None;
    let mut too_large = None;
    let mut in_vain = 0;
    while in_vain < PATIENCE
        && let Some(graphs) = ladder.next()?
    {
        let graphs = graphs.offloading(settings.streamed_activations);
        let (is_unaided, is_only_ordered) = (graphs.is_unaided(), graphs.is_only_ordered());
        let attempt = |is_wanted| Attempt::of(graphs.clone(), settings, context.evaluate, is_wanted);
        let spare = overhead.max(if graphs.slices > 1 {
            capacity / ROOM_FOR_SLICES
        } else {
            0
        });
        let could_fit = graphs.peak_bytes() + spare * settings.target.tiles <= chip_bytes;
        let mut tried = if could_fit { attempt(false)? } else { None };
        if tried.is_none() && !attempts.iter().any(Attempt::fits) && ladder.is_at_end()? {
            tried = attempt(true)?;
        }
        let Some(attempt) = tried else {
            too_large = too_large.or(is_unaided.then_some(graphs));
            continue;
        };
        unaided_cycles = unaided_cycles.or(attempt.cycles.filter(|_| is_unaided));
        let is_roomy = attempt.needed() <= capacity / ROOMY || attempt.fits() && is_unaided && !attempt.is_cramped;
        overhead = if attempt.fits() || is_unaided {
            0
        } else {
            attempt.overhead().min(capacity) / 2
        };
        // Order alone saves little, and says nothing of what the other measures would.
        in_vain += usize::from(!is_only_ordered);
        if attempts.iter().all(|other| attempt.rank() < other.rank()) {
            in_vain = usize::from(attempt.fits());
        }
        attempts.push(attempt);
        if is_roomy {
            break;
        }
    }
    let best = best_of(attempts, settings, context)?;
    // What the measures cost is told against a chip with room for the graphs as they are.
    if let Some(graphs) = too_large.filter(|graphs| best.fits() && graphs.peak_bytes() <= WORTH_COMPARING * chip_bytes)
    {
        let mut roomy = settings.clone();
        roomy.target.tile_bytes = ROOMY * graphs.peak_bytes().div_ceil(settings.target.tiles);
        unaided_cycles = Attempt::of(graphs, &roomy, context.evaluate, true)?.and_then(|attempt| attempt.cycles);
    }
    Ok(best.finish(unaided_cycles))
}

/// Near misses are squeezed first, the nearest first, as long as one could be quicker than all that fit.
fn best_of(mut attempts: Vec<Attempt>, settings: &Settings, context: &Context) -> Result<Attempt, Error> {
    attempts.sort_by_key(Attempt::rank);
    let mut quickest = attempts
        .iter()
        .find(|attempt| attempt.fits())
        .and_then(|attempt| attempt.step_cycles);
    let mut rivals_left = RIVALS;
    let mut results = Vec::new();
    for mut attempt in attempts {
        if attempt.is_near_miss() && rivals_left > 0 && quickest.is_none_or(|cycles| attempt.step_cycles < Some(cycles))
        {
            attempt = attempt.squeezed(settings, context.evaluate)?;
            quickest = quickest
                .into_iter()
                .chain(attempt.step_cycles.filter(|_| attempt.fits()))
                .min();
            rivals_left -= usize::from(quickest.is_some());
        }
        results.push(attempt);
    }
    Ok(results
        .into_iter()
        .min_by_key(Attempt::rank)
        .expect("the last rung is always tried"))
}
