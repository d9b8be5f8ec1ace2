//! Fit and time under both plans.

use serde::{Deserialize, Serialize};

use crate::units::{counted, duration, exact_bytes, fullness};
use crate::{Advice, Outcome, Profile};

/// What a call needs under each plan. One of them is the profile's own, and the other's cycles are an estimate.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Answers {
    /// What the chip could do, unless that plan refuses the model for another reason than memory.
    pub best: Option<Outcome>,
    /// Likewise what Graphcore's stack would do.
    pub poplibs: Option<Outcome>,
    /// If a profile under `best` fits and Graphcore's stack would not, the changes that were tried for that stack.
    pub poplibs_advice: Option<Advice>,
}

/// One plan's answer in words.
pub(crate) struct Answer {
    pub plan: &'static str,
    pub fits: bool,
    pub verdict: String,
}

impl Profile {
    /// The same profile, with what its call needs under each plan.
    pub fn with_answers(self, answers: Answers) -> Self {
        Self {
            answers: Some(answers),
            ..self
        }
    }

    /// The changes that were tried for Graphcore's stack, if only the default plan fits.
    pub fn poplibs_advice(&self) -> Option<&Advice> {
        self.answers.as_ref()?.poplibs_advice.as_ref()
    }

    pub(crate) fn worded_answers(&self) -> Vec<Answer> {
        let plans = self.answers.iter().flat_map(|answers| {
            [
                ("What the chip could do (best)", answers.best),
                ("What Graphcore's stack would do (poplibs)", answers.poplibs),
            ]
        });
        let worded = |(plan, outcome): (_, Option<Outcome>)| Answer {
            plan,
            fits: outcome.is_some_and(|outcome| outcome.fits),
            verdict: outcome.map_or("not known, since this plan refuses the model".into(), |own| {
                self.verdict_of(own)
            }),
        };
        plans.map(worded).collect()
    }

    fn verdict_of(&self, outcome: Outcome) -> String {
        let (needed, capacity) = (outcome.peak_tile_bytes, self.target.tile_bytes);
        if !outcome.fits {
            return format!("does not fit, by {}", exact_bytes(needed.saturating_sub(capacity)));
        }
        let time = outcome.cycles.map_or(String::new(), |cycles| {
            let seconds = duration(self.target.seconds(cycles));
            format!(", and takes {seconds} ({})", counted(cycles, "cycle"))
        });
        format!("fits with the fullest tile at {}{time}", fullness(needed, capacity))
    }
}
