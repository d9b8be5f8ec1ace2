//! Fit and time under both plans. The model is traced again for the other plan, and estimated.

use super::{Adviser, Effort, Retrace, Subject, Trial};
use crate::Plan;
use crate::profile::{Advice, Answers, Outcome};

/// `own` is what the trial needs under its own plan.
pub(super) fn of_both_plans(own: Outcome, trial: &Trial, subject: &dyn Subject) -> Answers {
    let estimate = |trial: &Trial| {
        let outcome = trial.clone().outcome(Effort::Estimate);
        outcome
            .inspect_err(|error| tracing::info!("{:?} has no answer: {error}", trial.plan()))
            .ok()
    };
    let lacks_cycles = own.fits && own.cycles.is_none();
    let own = lacks_cycles.then(|| estimate(trial)).flatten().unwrap_or(own);
    if trial.plan() == Plan::Poplibs {
        return Answers {
            best: subject
                .retraced(&[Retrace::Plan(Plan::Best)])
                .as_ref()
                .and_then(estimate),
            poplibs: Some(own),
            poplibs_advice: None,
        };
    }
    let library = subject.retraced(&[Retrace::Plan(Plan::Poplibs)]);
    let poplibs = library.as_ref().and_then(estimate);
    let missing = library.zip(poplibs).filter(|(_, outcome)| own.fits && !outcome.fits);
    let advice = |(library, before): (Trial, Outcome)| {
        let tried = Adviser::new(&library, subject, before, Effort::Estimate).for_the_library();
        Advice::new(subject.language(), tried)
    };
    Answers {
        best: Some(own),
        poplibs,
        poplibs_advice: missing.map(advice),
    }
}
