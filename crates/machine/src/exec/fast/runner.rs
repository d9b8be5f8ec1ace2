//! Carries out the actions of a schedule, and books their supersteps.

use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};
use std::time::Instant;

use crossbeam::utils::CachePadded;
use zellige_data::CACHE_LINE;

use super::calls::{Calls, WORTH_SHARING, host_nanoseconds};
use super::crew::Crew;
use super::forward::Forward;
use super::groups::Groups;
use super::schedule::{Action, snapshots};
use super::transfer::Array;
use super::work::{Work, Worker};
use super::{NOWHERE, compose, effort_of, lock, sort};
use crate::exec::Hooks;
use crate::exec::destinations::check_rising;
use crate::exec::ledger::{Ledger, Reports, Share};
use crate::exec::tile::guarded;
use crate::set::{MAX_PORTS, Port};
use crate::shortcut::Effect;
use crate::{Dealt, Error, Program, Result, Var};

/// The groups of a loop meet after this many trips, so that their records stay small and the run can be interrupted.
const TRIPS_APART: usize = 1024;

/// One run.
pub struct Runner<'a> {
    pub program: &'a Program,
    pub steps: &'a mut [Option<Calls>],
    pub forwards: &'a HashMap<Var, Forward>,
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
    pub fn perform(&mut self, action: &Action) -> Result<()> {
        self.hooks.poll()?;
        let started = tracing::enabled!(tracing::Level::TRACE).then(Instant::now);
        let step = match *action {
            Action::Repeat(times, ref body) => {
                return (0..times).try_for_each(|_| body.iter().try_for_each(|action| self.perform(action)));
            }
            Action::Step(step) => self.step(step).map(|()| step),
            Action::Apart {
                times,
                step,
                ref groups,
            } => self.apart(times, step, groups).map(|()| step),
            Action::Shortcut(nth) => self.shortcut(nth).map(|()| self.program.shortcuts[nth].steps.start),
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
        Ok(())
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
        const BYTES_EACH: usize = 128 << 10;
        let set = &self.program.sets[step];
        let Some((_, fold)) = &set.fold else { return Ok(()) };
        let fault = Mutex::new(None);
        self.crew.each(total.bytes.div_ceil(BYTES_EACH), |nth| {
            let bytes = nth * BYTES_EACH..total.bytes.min((nth + 1) * BYTES_EACH);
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
        let shortcut = &self.program.shortcuts[nth];
        let array = |var: Var| self.arrays[var.id];
        let crew = &mut self.crew;
        // SAFETY: no step is running, the verifier checked the sizes at both ends, and the schedule gave each written
        // variable a home apart from those that are read.
        unsafe {
            match shortcut.effect {
                Effect::Assign { resident, value } => {
                    self.arrays[resident.id] = self.arrays[value.id];
                    self.assigned.push((resident, value));
                }
                Effect::Sort {
                    keys,
                    ref stretch,
                    sorted,
                    positions,
                } => {
                    sort::sort(
                        crew,
                        &array(keys).elements()[stretch.clone()],
                        array(sorted),
                        array(positions),
                    );
                }
                Effect::Deal { to: dealt, .. } | Effect::Collect { from: dealt, .. }
                    if self.forwards.contains_key(&dealt.var) => {}
                Effect::Deal {
                    from,
                    offset,
                    positions,
                    to,
                } => {
                    let forward = Forward {
                        dealt: to,
                        home: from,
                        offset,
                        positions: Some(positions),
                    };
                    compose::move_rows::<false>(crew, &forward, [to.var, from, positions].map(array));
                }
                Effect::Collect { from, positions, to } => {
                    let forward = Forward {
                        dealt: from,
                        home: to,
                        offset: 0,
                        positions: Some(positions),
                    };
                    compose::move_rows::<true>(crew, &forward, [from.var, to, positions].map(array));
                }
                Effect::Route { destinations, rows } => {
                    check_rising(
                        self.program,
                        shortcut.steps.start,
                        destinations,
                        array(destinations).elements(),
                        rows,
                    )?;
                }
                Effect::Deliver {
                    from,
                    destinations,
                    filler,
                    to,
                } => {
                    let columns = if self.forwards.contains_key(&from.var) {
                        from.width
                    } else {
                        from.columns
                    };
                    compose::deliver(
                        crew,
                        &Dealt { columns, ..from },
                        array(from.var).elements(),
                        array(destinations).elements(),
                        filler,
                        array(to),
                    );
                }
                Effect::Nothing => {}
            }
        }
        shortcut
            .steps
            .clone()
            .for_each(|step| self.ledger.close_step(step, &mut []));
        self.effort += effort_of(&shortcut.effect);
        Ok(())
    }
}
