//! How a strategy is chosen. Each says what it needs, estimates its plans, and emits the one that is picked.

pub mod cost;
pub mod cuts;
mod estimates;
pub mod exchange;

use std::cell::RefCell;

use zellige_graph::passes::Passes;
use zellige_machine::{Execution, Meter, Target};

pub use cost::{Candidate, Cost, choose};
pub use estimates::Estimates;

use crate::builder::Builder;
use crate::{Plan, Settings};

/// What plans are made for.
pub struct Chip<'a> {
    pub target: &'a Target,
    pub plan: Plan,
    pub passes: Passes,
    pub execution: Execution,
    /// The bytes that one vertex's buffers may take.
    pub budget: usize,
    /// Variables are spread evenly, and memory comes before fusion.
    pub is_tight: bool,
    meter: RefCell<Meter>,
}

impl<'a> Chip<'a> {
    pub fn new(settings: &'a Settings, budget: usize, is_tight: bool) -> Self {
        let Settings {
            target,
            plan,
            passes,
            execution,
        } = settings;
        Self {
            target,
            plan: *plan,
            passes: *passes,
            execution: *execution,
            budget,
            is_tight,
            meter: Meter::new(target).into(),
        }
    }

    /// The same plans, for a part of the machine.
    pub fn within(self, part: &'a Target) -> Self {
        Self { target: part, ..self }
    }

    pub fn tiles(&self) -> usize {
        self.target.tiles
    }

    pub fn follows_library(&self) -> bool {
        self.plan == Plan::Poplibs
    }

    /// The cycles of some work within a vertex.
    pub fn work_cycles(&self, work: impl FnOnce(&mut Meter)) -> f64 {
        self.meter.borrow_mut().cycles_of(work)
    }

    /// The cycles of a compute set whose slowest vertex does this work.
    pub fn compute_cycles(&self, work: impl FnOnce(&mut Meter)) -> f64 {
        self.target.compute.launch + self.target.compute.vertex + self.work_cycles(work)
    }

    /// Zellige's planner trades a few cycles for much less work. The library's takes the fewest cycles.
    pub fn choose<P>(&self, candidates: impl IntoIterator<Item = Candidate<P>>) -> Candidate<P> {
        if self.follows_library() {
            cost::fastest(candidates)
        } else {
            choose(candidates)
        }
    }
}

/// What a strategy cannot do without.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Need {
    ConstantIndex,
    RunTimeIndex,
    IndexedExchange,
    /// Graphcore's library has no such plan.
    FreePlanner,
}

/// Something to be computed.
pub trait Job {
    type Output;

    /// Whether the job's index is known at compile time, if it has one.
    fn has_constant_index(&self) -> bool {
        false
    }
}

/// One way to do a kind of job.
pub trait Strategy<J: Job> {
    /// The sizes that the strategy is free to pick.
    type Plan;

    fn needs(&self) -> Vec<Need>;

    /// Its plans for this job, of which there may be none.
    fn estimate(&self, builder: &Builder<'_>, job: &J) -> Vec<Candidate<Self::Plan>>;

    fn emit(&self, builder: &mut Builder<'_>, job: J, plan: Self::Plan) -> J::Output;
}

type Emit<'s, J> = Box<dyn FnOnce(&mut Builder<'_>, J) -> <J as Job>::Output + 's>;

struct Offer<'s, J: Job> {
    emit: Emit<'s, J>,
    /// No real chip could run it.
    is_what_if: bool,
}

/// Weighs every strategy that applies to one job.
pub struct Planner<'s, J: Job> {
    job: J,
    offers: Vec<Candidate<Offer<'s, J>>>,
}

impl<'s, J: Job> Planner<'s, J> {
    pub fn new(job: J) -> Self {
        Self {
            job,
            offers: Vec::new(),
        }
    }

    pub fn weigh<S>(mut self, builder: &Builder<'_>, strategies: impl IntoIterator<Item = S>) -> Self
    where
        S: Strategy<J> + Copy + 's,
        S::Plan: 's,
    {
        let chip = builder.chip();
        for strategy in strategies {
            let needs = strategy.needs();
            let is_met = |need: &Need| match need {
                Need::ConstantIndex => self.job.has_constant_index(),
                Need::RunTimeIndex => !self.job.has_constant_index(),
                Need::IndexedExchange => chip.target.is_indexed() && !chip.follows_library(),
                Need::FreePlanner => !chip.follows_library(),
            };
            if !needs.iter().all(is_met) {
                continue;
            }
            let is_what_if = needs.contains(&Need::IndexedExchange);
            for Candidate { plan, cost } in cost::unbeaten(strategy.estimate(builder, &self.job)) {
                let emit: Emit<'s, J> = Box::new(move |builder, job| strategy.emit(builder, job, plan));
                self.offers.push(Candidate {
                    plan: Offer { emit, is_what_if },
                    cost,
                });
            }
        }
        self
    }

    /// A what-if machine can run every plan of the real one, so it never takes a slower one to save work.
    fn best(&self, chip: &Chip<'_>) -> Candidate<usize> {
        let offers = || {
            self.offers.iter().enumerate().map(|(nth, offer)| Candidate {
                plan: nth,
                cost: offer.cost,
            })
        };
        let is_real = |offer: &Candidate<usize>| !self.offers[offer.plan].plan.is_what_if;
        let limit = if offers().any(|offer| is_real(&offer)) {
            chip.choose(offers().filter(is_real)).cost.cycles
        } else {
            f64::INFINITY
        };
        chip.choose(offers().filter(|offer| offer.cost.cycles <= limit))
    }

    pub fn cost(&self, builder: &Builder<'_>) -> Cost {
        self.best(builder.chip()).cost
    }

    pub fn emit(mut self, builder: &mut Builder<'_>) -> J::Output {
        let best = self.best(builder.chip());
        let emit = self.offers.swap_remove(best.plan).plan.emit;
        builder.expecting(best.cost, |builder| emit(builder, self.job))
    }
}
