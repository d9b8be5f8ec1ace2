//! Remedies for Graphcore's stack, which takes no measures by itself: only what a PopTorch program can ask for.

use super::change::Change;
use super::{Adviser, Retrace, WITHIN_REACH_OF_F16};
use crate::profile::Remedy;
use crate::train::OPTIMIZER_PREFIX;

/// The share of a tile that is tried for an op's buffers, in percent. Graphcore's own large models use about this.
const MEMORY_PERCENT: usize = 15;

impl Adviser<'_> {
    /// Each change alone. If none is enough, those that save memory and keep the arithmetic are made together, and then
    /// with a smaller micro-batch or else in f16.
    pub(super) fn for_the_library(&self) -> Vec<Remedy> {
        let exact = [self.checkpoints(), self.memory_proportion(), self.streamed_optimizer()];
        let mut remedies = Vec::new();
        let mut savings = Vec::new();
        let mut reached = self.before;
        for change in exact.into_iter().flatten() {
            let Some(remedy) = self.tried(std::slice::from_ref(&change)) else {
                continue;
            };
            if remedy.after.peak_tile_bytes < self.before.peak_tile_bytes {
                savings.push(change);
                reached = remedy.after;
            }
            remedies.push(remedy);
        }
        if savings.len() > 1
            && !remedies.iter().any(Remedy::helps)
            && let Some(together) = self.tried(&savings)
        {
            reached = together.after;
            remedies.push(together);
        }
        let in_half = |taken: &[Change], reached| {
            let half = self.half().filter(|_| self.fullness(reached) <= WITHIN_REACH_OF_F16)?;
            self.tried(&[taken, &[half]].concat())
        };
        remedies.extend(self.batch_that_fits(&[], self.before));
        remedies.extend(in_half(&[], self.before));
        if !savings.is_empty() && !remedies.iter().any(Remedy::helps) {
            let smaller = self.batch_that_fits(&savings, reached).filter(Remedy::helps);
            remedies.extend(smaller.or_else(|| in_half(&savings, reached)));
        }
        remedies
    }

    fn checkpoints(&self) -> Option<Change> {
        let applies = self.trains() && self.graph().checkpoints().next().is_none() && self.subject.layers().is_some();
        applies.then_some(Change::Traced(Retrace::Checkpoints))
    }

    /// A share that the user has chosen is halved, if that is less.
    fn memory_proportion(&self) -> Option<Change> {
        let asked = self.trial.options.settings.memory_proportions.values();
        let halves = asked.map(|share| (100.0 * share / 2.0) as usize);
        let percent = halves.fold(MEMORY_PERCENT, usize::min);
        (percent > 0).then_some(Change::MemoryProportion { percent })
    }

    fn streamed_optimizer(&self) -> Option<Change> {
        let mut states = self.trial.traced.sections().into_iter().flat_map(|graph| &graph.states);
        let has_state = states.any(|state| state.name().starts_with(OPTIMIZER_PREFIX) && state.ty().elements() > 1);
        (has_state && self.trial.options.locations.optimizer.is_none()).then_some(Change::StreamedOptimizer)
    }

    /// The chips of one replica.
    pub(super) fn chips_in_use(&self) -> usize {
        let named = self.graph().stages().into_iter().map(|block| block.chip + 1);
        named.fold(self.trial.options.system().chips, usize::max)
    }
}
