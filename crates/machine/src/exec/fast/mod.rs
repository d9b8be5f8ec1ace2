//! The fast executor: the verified program, without the work that nobody could observe.
//!
//! It borrows operands where they lie, runs gangs as one call, merges the parts of a fold as they appear, and takes the
//! shortcuts that the program declares. Its cycles are those of the whole program all the same.
#![allow(unsafe_code)]

mod calls;
mod forward;
mod groups;
mod runner;
mod schedule;
mod transfer;
mod whole;
mod work;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crossbeam::utils::CachePadded;
use zellige_data::{Buffer, Crew, recycle};

use super::ledger::{Ledger, Reports, Tally};
use super::{Hooks, Host, Run, Taps};
use crate::shortcut::Effect;
use crate::{Placed, Program, Result, Var};
use runner::Runner;
use schedule::{Action, Home, Schedule};
use transfer::Array;
pub use whole::Whole;
use work::Worker;

/// Rough host nanoseconds below which a run is not worth a trip to the pool.
const RUN_WORTH_HELP: usize = 60_000;

const NOWHERE: Array = Array {
    start: std::ptr::dangling_mut::<u64>().cast(),
    bytes: 0,
};

fn lock(worker: &Mutex<Worker>) -> MutexGuard<'_, Worker> {
    worker.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One section of a program, with the host memory that runs it.
pub struct Fast {
    schedule: Schedule,
    threads: usize,
    arena: Buffer,
    spare: Buffer,
    workers: Vec<CachePadded<Mutex<Worker>>>,
    reports: Vec<Option<Reports>>,
    /// The host time of the latest run, or a guess at the first.
    effort: usize,
}

impl Fast {
    /// With `only`, it runs just the steps that are marked there.
    pub fn new(placed: &Placed, section: usize, only: Option<&[bool]>) -> Self {
        let threads = Crew::most();
        let schedule = Schedule::new(placed, section, only, threads);
        let effort = schedule
            .stages
            .iter()
            .map(|stage| guess(&placed.program, &schedule, &stage.action))
            .fold(0, usize::saturating_add);
        let reports = placed.program.sets.iter().map(|_| None).collect();
        Self {
            schedule,
            threads,
            arena: Buffer::zeroed(0),
            spare: Buffer::zeroed(0),
            workers: Vec::new(),
            reports,
            effort,
        }
    }

    pub fn run(&mut self, host: Host<'_>, ledger: Ledger<'_>, hooks: Hooks<'_>) -> Result<Run> {
        let placed = ledger.placed;
        let program = &placed.program;
        let crew = Crew::call(if self.effort < RUN_WORTH_HELP { 1 } else { self.threads });
        let schedule = &mut self.schedule;
        if self.workers.is_empty() {
            self.arena = recycle(schedule.arena_bytes);
            self.spare = recycle(schedule.spare_bytes);
        }
        while self.workers.len() < crew.size() {
            let worker = Worker {
                staging: recycle(schedule.staging_bytes),
                tally: Tally::new(placed),
            };
            self.workers.push(CachePadded::new(Mutex::new(worker)));
        }
        let workers = &self.workers[..crew.size()];
        workers.iter().for_each(|worker| ledger.open(&mut lock(worker).tally));

        let mut arrays = vec![NOWHERE; program.variables.len()];
        let mut handed: Vec<(Var, Buffer)> = Vec::new();
        let arena = self.arena.as_mut_ptr();
        for &var in &schedule.used {
            let first_value = host.first_value(&program.variables[var.id]);
            let start = match schedule.homes[var.id] {
                Home::Borrowed => {
                    arrays[var.id] = first_value.map_or(NOWHERE, |buffer| Array {
                        start: buffer.as_ptr().cast_mut(),
                        bytes: buffer.len(),
                    });
                    continue;
                }
                Home::Arena(offset) => arena.wrapping_add(offset),
                Home::Handed => {
                    handed.push((var, recycle(var.bytes())));
                    handed.last_mut().map_or(arena, |(_, buffer)| buffer.as_mut_ptr())
                }
            };
            arrays[var.id] = Array {
                start,
                bytes: var.bytes(),
            };
            if let Some(first_value) = first_value {
                // SAFETY: the variable's home is its own from the start of the run.
                unsafe { arrays[var.id].part(0..var.bytes()) }.copy_from_slice(first_value);
            }
        }
        let spare = Array {
            start: self.spare.as_mut_ptr(),
            bytes: self.spare.len(),
        };
        let Schedule {
            steps,
            forwards,
            stages,
            ..
        } = schedule;
        let reports = &mut self.reports;
        let mut runner = Runner {
            program,
            steps,
            forwards,
            reports,
            workers,
            crew,
            ledger,
            hooks,
            arrays,
            spare,
            assigned: Vec::new(),
            effort: 0,
        };
        let mut taps = Taps::new(program, &hooks, |step, _| step);
        let tap = |runner: &Runner<'_>, nth: usize| {
            let var = hooks.taps[nth];
            // SAFETY: no step is running, and the variable has just been written.
            let copy = || Arc::new(Buffer::from_slice::<u8>(unsafe { runner.arrays[var.id].elements() }));
            Ok(host
                .first_value(&program.variables[var.id])
                .cloned()
                .unwrap_or_else(copy))
        };
        taps.read(0, |nth| tap(&runner, nth))?;
        for stage in stages.iter() {
            // SAFETY: no step is running, and the schedule gave these variables a home from this stage on.
            stage
                .cleared
                .iter()
                .for_each(|var| unsafe { runner.arrays[var.id].part(0..var.bytes()) }.fill(0));
            _ = runner.perform(&stage.action)?;
            taps.read(stage.end, |nth| tap(&runner, nth))?;
        }

        let Runner {
            mut ledger,
            assigned,
            effort,
            crew,
            ..
        } = runner;
        drop(crew);
        self.effort = effort;
        workers
            .iter()
            .for_each(|worker| ledger.add_activity(&lock(worker).tally));
        let mut last_values = vec![None; if handed.is_empty() { 0 } else { program.variables.len() }];
        handed
            .into_iter()
            .for_each(|(var, buffer)| last_values[var.id] = Some(Arc::new(buffer)));
        assigned
            .into_iter()
            .for_each(|(resident, value)| last_values[resident.id] = last_values[value.id].clone());
        let last_value = |var: &Var| {
            let written = last_values.get(var.id).and_then(Option::as_ref);
            written
                .or(host.first_value(&program.variables[var.id]))
                .cloned()
                .unwrap_or_else(|| Arc::new(Buffer::zeroed(0)))
        };
        Ok(Run {
            outputs: program
                .outputs
                .iter()
                .filter(|_| hooks.section == 0)
                .map(last_value)
                .collect(),
            residents: program.residents.iter().map(last_value).collect(),
            tapped: taps.finish(),
            report: ledger.finish(),
        })
    }
}

/// The host time of an action that has not run yet.
fn guess(program: &Program, schedule: &Schedule, action: &Action) -> usize {
    let of_step = |step: usize| schedule.steps[step].as_ref().map_or(0, |calls| calls.effort);
    match *action {
        Action::Step(step) => of_step(step),
        Action::Apart { times, step, .. } => times.saturating_mul(of_step(step)),
        Action::Shortcut(nth) => effort_of(&program.shortcuts[nth].effect),
        Action::Book(_) | Action::Share { .. } => 0,
        Action::Repeat(times, ref body) => times.saturating_mul(
            body.iter()
                .map(|action| guess(program, schedule, action))
                .fold(0, usize::saturating_add),
        ),
    }
}

fn effort_of(effect: &Effect) -> usize {
    effect
        .writes()
        .iter()
        .chain(&effect.reads())
        .map(|var| var.bytes() / 8)
        .sum()
}
