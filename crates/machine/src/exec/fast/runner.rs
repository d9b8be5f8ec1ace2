//! Carries out the actions of a schedule, and books their supersteps.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use crossbeam::utils::CachePadded;
use zellige_data::{CACHE_LINE, Crew};

use super::calls::{Calls, WORTH_SHARING, host_nanoseconds};
use super::groups::Groups;
use super::schedule::{Action, snapshots};
use super::transfer::Array;
use super::work::{Work, Worker};
use super::{NOWHERE, Whole, effort_of, lock};
use crate::exec::Hooks;
use crate::exec::ledger::{Ledger, Reports, Share};
use crate::exec::tile::guarded;
use crate::set::{MAX_PORTS, Port};
use crate::shortcut::{Effect, Shortcut};
use crate::{Error, Permutation, Program, Result, Var};

/// The groups of a loop meet after this many trips, so that their records stay small and the run can be interrupted.
const TRIPS_APART: usize = 1024;
/// The bytes that one task copies or merges.
const TASK_BYTES: usize = 128 << 10;

/// One run.
pub struct Runner<'a> {
    pub program: &'a Program,
    pub steps: &'a mut [Option<Calls>],
    pub forwards: &'a HashMap<Var, Permutation>,
    pub reports: &'a mut [Option<Reports>],
    pub workers: &'a [CachePadded<Mutex<Worker>>],
    pub crew: Crew,
    pub ledger: Ledger<'a>,
    pub hooks: Hooks<'a>,
    pub arrays: Vec<Array>,
    pub spare: Array,
    /// For each resident variable that was assigned, its value.
    pub assigned: Vec<(Var, Var)>,
    pub effort: usize,
}

impl Runner<'_> {
    /// Breaks if the loop around the action is over.
    pub fn perform(&mut self, action: &Action) -> Result<ControlFlow<()>> {
        self.hooks.poll()?;
        let started = tracing::enabled!(tracing::Level::TRACE).then(Instant::now);
        let step = match *action {
            Action::Repeat(times, ref body) => {
                for action in (0..times).flat_map(|_| body) {
                    if self.perform(action)?.is_break() {
                        break;
                    }
                }
                return Ok(ControlFlow::Continue(()));
            }
            Action::Step(step) => self.step(step).map(|()| step),
            Action::Apart {
                times,
                step,
                ref groups,
            } => self.apart(times, step, groups).map(|()| step),
            Action::Shortcut(nth) => self.shortcut(nth).map(|()| self.program.shortcuts[nth].steps.start),
            Action::Book(nth) => Ok(self.book(nth, &mut [])),
            Action::Share { nth, from, to } => {
                self.arrays[to.id] = self.arrays[from.id];
                Ok(self.book(nth, &mut []))
            }
        }?;
        if let Some(nanoseconds) = started.map(|started| started.elapsed().as_nanos()) {
            let set = &self.program.sets[step];
            let calls = self.steps[step].as_ref().map_or(0, |calls| calls.calls.len());
            let (op, vertices) = (&self.program.ops[set.op].name, set.cells.grid.vertices());
            tracing::trace!(
                "step {step}, {vertices} of {} for {op} in {calls} calls, took {nanoseconds} ns on the host",
                set.name
            );
        }
        // SAFETY: no step is running, and the verifier proves that the flag is one bool that has been written.
        let is_false = |flag: Var| unsafe { self.arrays[flag.id].elements::<u8>() }[0] == 0;
        let exits = self.program.sets[step].exit.is_some_and(is_false);
        Ok(if exits {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        })
    }

    /// Where each port of a step finds its variable. Returns the ports that read a snapshot, with their variables.
    fn bases(&self, step: usize, bases: &mut [Array]) -> Vec<(usize, Array)> {
        let set = &self.program.sets[step];
        let Some(calls) = &self.steps[step] else {
            return Vec::new();
        };
        for ((base, port), forward) in bases.iter_mut().zip(&set.ports).zip(&calls.forwards) {
            if let Port::Routed(port) = port {
                *base = self.arrays[forward.map_or(port.route.var, |forward| forward.home).id];
            }
        }
        let mut next = self.spare.start;
        let snapshot = |(position, var): (usize, Var)| {
            let original = std::mem::replace(
                &mut bases[position],
                Array {
                    start: next,
                    bytes: var.bytes(),
                },
            );
            next = next.wrapping_add(var.bytes().next_multiple_of(CACHE_LINE));
            (position, original)
        };
        if calls.has_snapshots {
            snapshots(set).map(snapshot).collect()
        } else {
            Vec::new()
        }
    }

    fn step(&mut self, step: usize) -> Result<()> {
        let (program, set) = (self.program, &self.program.sets[step]);
        let mut bases = [NOWHERE; MAX_PORTS];
        let bases = &mut bases[..set.ports.len()];
        for (position, original) in self.bases(step, bases) {
            // SAFETY: no step is running, and the schedule made room for the snapshot.
            unsafe {
                bases[position]
                    .part(0..original.bytes)
                    .copy_from_slice(original.elements())
            };
        }
        let Some(calls) = &mut self.steps[step] else {
            return Ok(());
        };
        let indexed = &self.ledger.accounts.indexed[step][..];
        let reports = self.reports[step].get_or_insert_with(|| Reports::new(set, indexed));
        let second_half = Array {
            bytes: set.fold.as_ref().map_or(0, |&(port, _)| bases[port].bytes),
            ..self.spare
        };
        let workers = self.workers;
        let mut metered = 0;
        for phase in &calls.phases {
            let work = Work {
                program,
                set,
                calls,
                indexed,
                reports,
                arrays: &self.arrays,
                bases,
                second_half,
            };
            let is_shared =
                self.crew.size() > 1 && phase.len() > 1 && calls.effort >= WORTH_SHARING * calls.phases.len();
            if is_shared {
                self.crew.share(phase.clone(), |worker, claims| {
                    work.run(&mut lock(&workers[worker]), claims)
                });
            }
            let mut own = lock(&workers[0]);
            if is_shared {
                workers[1..]
                    .iter()
                    .for_each(|other| own.tally.absorb(&mut lock(other).tally));
            } else {
                work.run(&mut own, &mut std::iter::once(phase.clone()));
            }
            self.ledger.check(step, &mut own.tally)?;
            metered += self
                .ledger
                .close_superstep(step, std::mem::take(&mut own.tally.share), reports)?;
        }
        self.ledger.close_step(step, &mut reports.counts);
        if metered > 0 {
            calls.effort = host_nanoseconds(calls.calls.len(), metered as usize);
        }
        self.effort += calls.effort;
        match &set.fold {
            Some((port, _)) if calls.has_second_half() => self.merge_halves(step, bases[*port], second_half),
            _ => Ok(()),
        }
    }

    fn merge_halves(&mut self, step: usize, total: Array, second: Array) -> Result<()> {
        let set = &self.program.sets[step];
        let Some((_, fold)) = &set.fold else { return Ok(()) };
        let fault = Mutex::new(None);
        self.crew.each(total.bytes.div_ceil(TASK_BYTES), |nth| {
            let bytes = nth * TASK_BYTES..total.bytes.min((nth + 1) * TASK_BYTES);
            let merged = guarded(|| {
                // SAFETY: the tasks have different bytes, and the step's vertices have returned.
                unsafe { (fold.merge)(total.part(bytes.clone()), second.part(bytes)) };
                Ok(())
            });
            merged.unwrap_or_else(|panic| *fault.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic));
        });
        let fault = fault.into_inner().unwrap_or_else(PoisonError::into_inner);
        fault.map_or(Ok(()), |fault| {
            Err(Error::Fault {
                site: self.program.site(step, set.tiles[0]),
                fault,
            })
        })
    }

    /// Runs each group's trips alone, and then books the supersteps from what each recorded.
    fn apart(&mut self, times: usize, step: usize, groups: &Groups) -> Result<()> {
        if groups.0.len() == 1 {
            return (0..times).try_for_each(|trip| {
                if trip % TRIPS_APART == 0 {
                    self.hooks.poll()?;
                }
                self.step(step)
            });
        }
        let (program, set) = (self.program, &self.program.sets[step]);
        let mut bases = [NOWHERE; MAX_PORTS];
        let bases = &mut bases[..set.ports.len()];
        let originals = self.bases(step, bases);
        let Some(calls) = &self.steps[step] else { return Ok(()) };
        let mut reports = Reports::default();
        let workers = self.workers;
        for first in (0..times).step_by(TRIPS_APART) {
            self.hooks.poll()?;
            let trips = TRIPS_APART.min(times - first);
            let shares = Mutex::new(vec![Share::default(); trips]);
            let work = Work {
                program,
                set,
                calls,
                indexed: &[],
                reports: &reports,
                arrays: &self.arrays,
                bases,
                second_half: NOWHERE,
            };
            self.crew.share(0..groups.0.len(), |worker, claims| {
                let mut worker = lock(&workers[worker]);
                let mut own = vec![Share::default(); trips];
                for group in claims.flatten().map(|nth| &groups.0[nth]) {
                    for share in &mut own {
                        for &(position, original) in &originals {
                            let bytes = group.bytes[position].clone();
                            // SAFETY: no other group touches these bytes of the variable or of its snapshot.
                            unsafe {
                                work.bases[position]
                                    .part(bytes.clone())
                                    .copy_from_slice(original.part(bytes))
                            };
                        }
                        work.run(&mut worker, &mut std::iter::once(group.tasks.clone()));
                        share.add(std::mem::take(&mut worker.tally.share));
                        if worker.tally.has_failed() {
                            break;
                        }
                    }
                }
                let mut shares = shares.lock().unwrap_or_else(PoisonError::into_inner);
                shares.iter_mut().zip(own).for_each(|(share, own)| share.add(own));
            });
            let mut own = lock(&workers[0]);
            workers[1..]
                .iter()
                .for_each(|other| own.tally.absorb(&mut lock(other).tally));
            self.ledger.check(step, &mut own.tally)?;
            for share in shares.into_inner().unwrap_or_else(PoisonError::into_inner) {
                let cycles = self.ledger.close_superstep(step, share, &mut reports)?;
                self.ledger.close_step(step, &mut []);
                self.effort += host_nanoseconds(calls.calls.len(), cycles as usize);
            }
        }
        Ok(())
    }

    fn shortcut(&mut self, nth: usize) -> Result<()> {
        let program = self.program;
        let Shortcut { steps, effect } = &program.shortcuts[nth];
        let counting = program.sets[steps.clone()].iter().filter(|set| set.counts);
        let mut reports: Vec<Reports> = counting.map(|set| Reports::new(set, &[])).collect();
        let crew = &mut self.crew;
        match *effect {
            Effect::Assign { resident, value } => {
                self.arrays[resident.id] = self.arrays[value.id];
                self.assigned.push((resident, value));
            }
            Effect::Order(rows) | Effect::Restore(rows) if self.forwards.contains_key(&rows.ordered) => {}
            // SAFETY: no step is running, the verifier checked the sizes at both ends, and the schedule gave the
            // written variable a home apart from those that are read.
            Effect::Order(rows) => unsafe { rows.carry_out::<false>(crew, &self.arrays) },
            // SAFETY: as above.
            Effect::Restore(rows) => unsafe { rows.carry_out::<true>(crew, &self.arrays) },
            Effect::Copy { from, to } => {
                // SAFETY: as above.
                let (from, to) = unsafe {
                    (
                        self.arrays[from.id].elements::<u8>(),
                        self.arrays[to.id].part(0..to.bytes()),
                    )
                };
                crew.each_of(to.chunks_mut(TASK_BYTES).zip(from.chunks(TASK_BYTES)), |(to, from)| {
                    to.copy_from_slice(from)
                });
            }
            Effect::Computed {
                ref reads,
                ref writes,
                ref function,
            } => {
                let mut whole = Whole {
                    arrays: &self.arrays,
                    reads,
                    writes: writes.clone(),
                    reports: &reports,
                    crew,
                };
                guarded(|| function(&mut whole)).map_err(|fault| Error::Fault {
                    site: program.site(steps.start, program.sets[steps.start].tiles[0]),
                    fault,
                })?;
            }
        }
        self.effort += effort_of(effect);
        self.book(nth, &mut reports);
        Ok(())
    }

    /// Books the steps of a shortcut, and returns the first. `reports` has one for each that counts.
    fn book(&mut self, nth: usize, reports: &mut [Reports]) -> usize {
        let steps = self.program.shortcuts[nth].steps.clone();
        let mut reports = reports.iter_mut();
        for step in steps.clone() {
            let report = self.program.sets[step].counts.then(|| reports.next()).flatten();
            self.ledger
                .close_step(step, report.map_or(&mut [], |report| &mut report.counts));
        }
        steps.start
    }
}
