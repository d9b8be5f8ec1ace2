//! The cycles that a program is expected to take, before it has run.

use std::ops::Range;

use zellige_machine::{Placed, StepCost};

use super::Cost;

/// What the planner expected of each job, with the steps that the job became.
#[derive(Default)]
pub struct Estimates(Vec<(Range<usize>, f64)>);

impl Estimates {
    /// A job's estimate includes the jobs within it, which have been noted before it.
    pub fn note(&mut self, steps: Range<usize>, cost: Cost) {
        while self.0.pop_if(|(inner, _)| inner.start >= steps.start).is_some() {}
        self.0.push((steps, cost.uncrowded_cycles()));
    }

    /// For one run of each step. One that belongs to no job counts with its fixed cost.
    pub fn cycles(&self, placed: &Placed) -> f64 {
        let fixed = |costs: &[StepCost]| costs.iter().map(StepCost::cycles).sum::<u64>() as f64;
        let costs = placed.fixed_costs();
        let unfixed = self
            .0
            .iter()
            .map(|(steps, cycles)| cycles - fixed(&costs[steps.clone()]));
        fixed(costs) + unfixed.sum::<f64>()
    }
}
