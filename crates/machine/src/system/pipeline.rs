//! Stages: parts of a program that each have one chip, and that may overlap on successive micro-batches.
//!
//! A pipeline of N stages has 2N − 1 positions: each stage forwards, and then each backwards, where the last stage
//! does both at once. In each tick every micro-batch in flight moves on by one position, and the tick lasts as long
//! as its busiest chip. Overlapping changes no value, so the executors run one micro-batch after another.

use std::ops::RangeInclusive;

use crate::program::{Source, Variable};
use crate::set::{Access, Set};
use crate::shortcut::Effect;
use crate::{Mapping, Program, Report};

/// How stages share the time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Execution {
    /// They overlap on successive micro-batches.
    #[default]
    Pipelined,
    /// They run in turn.
    Sharded,
}

/// A part of a program that has one chip.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stage {
    /// The user's name for it.
    pub name: String,
    /// Its chip.
    pub chip: usize,
}

/// The pass of a stage that a step belongs to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Phase {
    /// An index into [`Program::stages`].
    pub stage: usize,
    /// The step is part of the gradient.
    pub is_backward: bool,
}

impl Phase {
    /// How many ticks after its micro-batch has entered a pipeline of `stages` it runs.
    pub fn position(self, stages: usize) -> usize {
        if self.is_backward {
            2 * (stages - 1) - self.stage
        } else {
            self.stage
        }
    }
}

impl Program {
    /// Declares the stages, in the order that a micro-batch passes them.
    pub fn set_stages(&mut self, stages: Vec<Stage>, execution: Execution) {
        self.stages = stages;
        self.execution = execution;
    }

    /// The stages, of which most programs have none.
    pub fn stages(&self) -> &[Stage] {
        &self.stages
    }

    /// Makes the next steps part of a declared stage.
    pub fn enter(&mut self, phase: Phase) {
        if phase.stage < self.stages.len() {
            self.current_phase = phase;
        }
    }

    fn overlaps_stages(&self) -> bool {
        self.execution == Execution::Pipelined && self.stages.len() > 1
    }

    /// Whether each variable depends on an input, or on state that a micro-batch changes. A copy of a weight does not.
    fn differing_between_micro_batches(&self) -> Vec<bool> {
        let is_input = |variable: &Variable| matches!(variable.source, Source::Input(_));
        let mut differs: Vec<bool> = self.variables.iter().map(is_input).collect();
        let sets = || self.sets.iter().take(self.output_step() + 1);
        let accessed = |set: &Set, spared: Access| -> Vec<usize> {
            let ports = set.routed().filter(|(_, port)| port.access != spared);
            ports.map(|(_, port)| port.route.var.id).collect()
        };
        for var in sets().flat_map(|set| accessed(set, Access::Read)) {
            differs[var] |= matches!(self.variables[var].source, Source::Resident(_));
        }
        // A loop carries values back to earlier steps.
        let mut has_spread = true;
        while std::mem::take(&mut has_spread) {
            for set in sets() {
                if accessed(set, Access::Write).into_iter().any(|var| differs[var]) {
                    for var in accessed(set, Access::Read) {
                        has_spread |= !std::mem::replace(&mut differs[var], true);
                    }
                }
            }
        }
        differs
    }

    /// A value that is read some ticks after it was written is in flight for as many other micro-batches. This sets
    /// memory aside for their copies.
    pub(crate) fn reserve_stashes(&mut self) {
        if !self.overlaps_stages() {
            return;
        }
        let mut positions: Vec<Option<RangeInclusive<usize>>> = vec![None; self.variables.len()];
        for set in self.sets.iter().take(self.output_step() + 1) {
            let now = set.phase.position(self.stages.len());
            for (_, port) in set.routed() {
                let known = positions[port.route.var.id].get_or_insert(now..=now);
                *known = now.min(*known.start())..=now.max(*known.end());
            }
        }
        let mut is_state = vec![false; self.variables.len()];
        for shortcut in &self.shortcuts {
            if let Effect::Assign { value, .. } = shortcut.effect {
                is_state[value.id] = true;
            }
        }
        let differs = self.differing_between_micro_batches();
        for (var, positions) in positions.into_iter().enumerate() {
            let variable = &self.variables[var];
            let copies = positions.map_or(0, |positions| positions.end() - positions.start());
            let is_in_flight = matches!(variable.source, Source::Vertices | Source::Input(_)) && !is_state[var];
            if copies > 0 && is_in_flight && differs[var] {
                let mapping = variable.mapping();
                let sizes = || mapping.shards().map(|shard| copies * shard.len());
                let mapping = match mapping.is_streamed() {
                    true => Mapping::streamed(copies * variable.handle.elements()),
                    false => Mapping::new(mapping.tiles().iter().copied().zip(sizes())),
                };
                let name = format!("{} for {copies} more in the pipeline", variable.name);
                let stash = self.mapped(&name, variable.handle.dtype(), mapping);
                self.stashes.push(stash);
            }
        }
    }
}

/// The time that successive runs of a program take on one replica's chips.
#[derive(Clone, Debug)]
pub struct Timeline {
    /// The phase of each step, if the program has stages.
    phases: Vec<Phase>,
    chip_of_stage: Vec<usize>,
    chips: usize,
    overlaps: bool,
    /// The work of each chip in each tick, since the pipeline was last empty.
    ticks: Vec<Vec<u64>>,
    entered: usize,
    /// The cycles that the ticks leave out.
    serial: u64,
    busy: Vec<u64>,
}

impl Timeline {
    /// The start of a call.
    pub fn new(program: &Program) -> Self {
        let staged = if program.stages.is_empty() {
            &[]
        } else {
            &program.sets[..]
        };
        Self {
            phases: staged.iter().map(|set| set.phase).collect(),
            chip_of_stage: program.stages.iter().map(|stage| stage.chip).collect(),
            chips: program.target.chips,
            overlaps: program.overlaps_stages(),
            ticks: Vec::new(),
            entered: 0,
            serial: 0,
            busy: vec![0; program.stages.len()],
        }
    }

    /// Adds a micro-batch, which enters one tick after the one before.
    pub fn add_micro_batch(&mut self, report: &Report) {
        let stages = self.busy.len();
        let entry = self.entered;
        self.add(report, |phase| entry + phase.position(stages));
        self.entered += 1;
    }

    /// Adds this many equal micro-batches, in a time that does not depend on how many. The pipeline must be empty.
    pub fn add_micro_batches(&mut self, report: &Report, count: usize) {
        // Once every position is taken, each further micro-batch adds one tick in which every step runs.
        let filling = count.min(2 * self.busy.len());
        (0..filling).for_each(|_| self.add_micro_batch(report));
        let further = report.times((count - filling) as u64);
        let tick = self.ticks.len();
        self.add(&further, |_| tick);
        self.entered = self.ticks.len();
    }

    /// Adds a run that starts once the pipeline is empty, and in which the chips work side by side.
    pub fn add_update(&mut self, report: &Report) {
        let tick = self.ticks.len();
        self.add(report, |_| tick);
        self.entered = self.ticks.len();
    }

    fn add(&mut self, report: &Report, tick_of: impl Fn(Phase) -> usize) {
        for (&phase, cost) in self.phases.iter().zip(&report.steps) {
            self.busy[phase.stage] += cost.cycles();
            if self.overlaps && cost.cycles() > 0 {
                let tick = tick_of(phase);
                self.ticks
                    .resize_with(self.ticks.len().max(tick + 1), || vec![0; self.chips]);
                self.ticks[tick][self.chip_of_stage[phase.stage]] += cost.cycles();
            }
        }
        if !self.overlaps {
            self.serial += report.cycles;
        }
    }

    /// Lets the pipeline run empty, and returns the cycles since it last did.
    pub fn drain(&mut self) -> u64 {
        self.entered = 0;
        let ticks = self.ticks.drain(..).filter_map(|chips| chips.into_iter().max());
        ticks.sum::<u64>() + std::mem::take(&mut self.serial)
    }

    /// The cycles in which each stage has worked.
    pub fn busy(&self) -> &[u64] {
        &self.busy
    }
}
