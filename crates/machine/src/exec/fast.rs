//! The fast executor: the verified program, without the copies that nobody could observe.
//!
//! A worker runs a vertex's exchanges as part of that vertex: it pulls the operands, runs it, and pushes the results.
//! That is sound because the verifier proves that no superstep writes what another of its vertices touches, apart
//! from reads that the exchange copies first, which use a snapshot here.
#![allow(unsafe_code)]

use std::ops::{Deref, DerefMut, Range};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use crossbeam::utils::CachePadded;
use zellige_data::Buffer;

use super::crew::with_crew;
use super::indexed::IndexedPort;
use super::ledger::{Ledger, Tally};
use super::schedule::{Home, STAGED, Schedule, Scheduled};
use super::tile::{Slot, Tile, guarded};
use super::transfer::{transfer, transfer_rows};
use super::{Host, Run, follow};
use crate::set::{MAX_PORTS, Port, Set};
use crate::{Fault, Placed, Result, Step};

/// Rough host nanoseconds below which a run is not worth a trip to the pool, and a superstep not worth sharing.
const RUN_WORTH_HELP: usize = 100_000;
const SUPERSTEP_WORTH_SHARING: usize = 4_000;

fn host_nanoseconds(vertices: usize, cycles: usize) -> usize {
    40 * vertices + cycles / 10
}

struct Worker {
    staging: Buffer,
    tally: Tally,
}

struct Locked<'a>(MutexGuard<'a, Worker>);

impl Deref for Locked<'_> {
    type Target = Tally;

    fn deref(&self) -> &Tally {
        &self.0.tally
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut Tally {
        &mut self.0.tally
    }
}

fn lock(worker: &Mutex<Worker>) -> Locked<'_> {
    Locked(worker.lock().unwrap_or_else(PoisonError::into_inner))
}

pub struct Fast {
    schedule: Schedule,
    arena: Buffer,
    snapshots: Buffer,
    workers: Vec<CachePadded<Mutex<Worker>>>,
    /// The host time of each step, estimated from the work that it last did. It only decides who runs it.
    effort: Vec<usize>,
}

impl Fast {
    pub fn new(placed: &Placed) -> Self {
        let schedule = Schedule::new(placed);
        let steps = schedule.steps.iter().zip(&placed.program.sets);
        let effort = steps
            .map(|(step, set)| host_nanoseconds(set.tiles.len(), step.bytes / 4))
            .collect();
        let (arena, snapshots) = (
            zellige_data::recycle(schedule.arena_bytes),
            zellige_data::recycle(schedule.snapshot_bytes),
        );
        Self {
            schedule,
            arena,
            snapshots,
            workers: Vec::new(),
            effort,
        }
    }

    fn total_effort(&self, flow: &[Step]) -> usize {
        let effort = |step: &Step| match step {
            &Step::Once(step) => self.effort[step],
            Step::Repeat(times, body) => times.saturating_mul(self.total_effort(body)),
        };
        flow.iter().map(effort).fold(0, usize::saturating_add)
    }

    pub fn run(&mut self, placed: &Placed, host: Host<'_>, mut ledger: Ledger<'_>) -> Result<Run> {
        let program = &placed.program;
        let crew_size = if self.total_effort(&program.flow) < RUN_WORTH_HELP {
            1
        } else {
            rayon::current_num_threads()
        };
        while self.workers.len() < crew_size {
            let worker = Worker {
                staging: zellige_data::recycle(self.schedule.staging_bytes),
                tally: Tally::new(placed),
            };
            self.workers.push(CachePadded::new(Mutex::new(worker)));
        }
        let (schedule, workers) = (&self.schedule, &self.workers[..crew_size]);
        workers.iter().for_each(|worker| ledger.open(&mut lock(worker)));

        let (arena, snapshots) = (self.arena.as_mut_ptr(), self.snapshots.as_mut_ptr());
        let mut handed: Vec<(usize, Buffer)> = Vec::new();
        // Where each variable is now, and where it lies once it is written.
        let mut pointers: Vec<(*mut u8, *mut u8)> = Vec::with_capacity(program.variables.len());
        for (var, (variable, home)) in program.variables.iter().zip(&schedule.homes).enumerate() {
            let home = match *home {
                Home::Borrowed => std::ptr::dangling_mut::<u64>().cast(),
                Home::Arena(offset) => arena.wrapping_add(offset),
                Home::Handed => {
                    handed.push((var, zellige_data::recycle(variable.handle.bytes())));
                    handed.last_mut().map_or(arena, |(_, buffer)| buffer.as_mut_ptr())
                }
            };
            pointers.push((
                host.first_value(variable)
                    .map_or(home, |buffer| buffer.as_ptr().cast_mut()),
                home,
            ));
        }

        let (effort, is_timed) = (&mut self.effort, tracing::enabled!(tracing::Level::TRACE));
        let mut bases = [std::ptr::null_mut(); MAX_PORTS];
        with_crew(crew_size, |crew| {
            follow(&program.flow, &mut |step| {
                let started = is_timed.then(Instant::now);
                let (set, scheduled, indexed) = (&program.sets[step], &schedule.steps[step], &ledger.indexed[step][..]);
                // SAFETY: `pointers` holds whole variables, and the schedule made room for the step's snapshots.
                let borrowed = unsafe { prepare(set, scheduled, &mut pointers, snapshots, &mut bases) };
                let work = Work {
                    placed,
                    set,
                    scheduled,
                    indexed,
                    bases: &bases[..set.ports.len()],
                    borrowed: &borrowed,
                };
                let mut cycles = if set.vertex.is_some() { 0 } else { scheduled.bytes / 4 };
                for wave in &set.waves {
                    let shared = crew.has_helpers() && wave.len() > 1 && effort[step] >= SUPERSTEP_WORTH_SHARING;
                    if shared {
                        crew.share(wave.clone(), |worker, claims| {
                            work.run(&mut lock(&workers[worker]).0, claims)
                        });
                    }
                    let mut own = lock(&workers[0]);
                    if shared {
                        workers[1..]
                            .iter()
                            .for_each(|other| own.absorb(&mut lock(other), indexed));
                    } else {
                        work.run(&mut own.0, &mut std::iter::once(wave.clone()));
                    }
                    cycles += ledger.close(step, wave, &mut own)? as usize;
                }
                effort[step] = host_nanoseconds(set.tiles.len(), cycles);
                if let Some(nanoseconds) = started.map(|started| started.elapsed().as_nanos()) {
                    let (op, vertices) = (&program.ops[set.op].name, set.tiles.len());
                    tracing::trace!(
                        "step {step}, {vertices} of {} for {op}, took {nanoseconds} ns on the host",
                        set.name
                    );
                }
                Ok(())
            })
        })?;

        let handed: Vec<(usize, Arc<Buffer>)> = handed
            .into_iter()
            .map(|(var, buffer)| (var, Arc::new(buffer)))
            .collect();
        let last_value = |var: &crate::Var| {
            let written = handed
                .iter()
                .find(|(other, _)| *other == var.id)
                .map(|(_, buffer)| buffer);
            written
                .or(host.first_value(&program.variables[var.id]))
                .cloned()
                .unwrap_or_else(|| Arc::new(Buffer::zeroed(0)))
        };
        let (outputs, residents) = (
            program.outputs.iter().map(last_value).collect(),
            program.residents.iter().map(last_value).collect(),
        );
        Ok(Run {
            outputs,
            residents,
            report: ledger.finish(workers.iter().map(|worker| lock(worker))),
        })
    }
}

/// Moves borrowed variables home, takes snapshots, and finds each port's variable. Returns the ports whose vertices
/// each move their own part home, with where it is now.
unsafe fn prepare(
    set: &Set,
    scheduled: &Scheduled,
    pointers: &mut [(*mut u8, *mut u8)],
    snapshots: *mut u8,
    bases: &mut [*mut u8],
) -> Vec<(usize, *mut u8)> {
    let mut borrowed = Vec::new();
    for &(var, by_vertex) in &scheduled.takeovers {
        let (now, home) = pointers[var.id];
        match by_vertex {
            _ if now == home => {}
            Some(port) => borrowed.push((port, now)),
            // SAFETY: both are the whole variable, in different buffers.
            None => unsafe { home.copy_from_nonoverlapping(now, var.bytes()) },
        }
        pointers[var.id].0 = home;
    }
    set.routed()
        .for_each(|(position, port)| bases[position] = pointers[port.route.var.id].0);
    for &(port, var, offset) in &scheduled.snapshots {
        // SAFETY: the caller guarantees room for the variable at this offset.
        unsafe { snapshots.add(offset).copy_from_nonoverlapping(bases[port], var.bytes()) };
        bases[port] = snapshots.wrapping_add(offset);
    }
    borrowed
}

/// One step, ready for workers.
struct Work<'a> {
    placed: &'a Placed,
    set: &'a Set,
    scheduled: &'a Scheduled,
    indexed: &'a [IndexedPort],
    bases: &'a [*mut u8],
    borrowed: &'a [(usize, *mut u8)],
}

// SAFETY: workers run different vertices, which the verifier proves not to race.
unsafe impl Sync for Work<'_> {}

impl Work<'_> {
    fn run(&self, worker: &mut Worker, claims: &mut dyn Iterator<Item = Range<usize>>) {
        let Worker { staging, tally } = worker;
        let staging = staging.as_mut_ptr();
        let mut slots = [const { Slot::new(std::ptr::null_mut(), 0) }; MAX_PORTS];
        let slots = &mut slots[..self.bases.len()];
        for claim in claims {
            // A claim stops at its first fault, which is the only one of it that could be the step's first.
            let mut current = claim.start;
            let outcome = guarded(|| {
                claim.into_iter().try_for_each(|vertex| {
                    current = vertex;
                    self.run_vertex(vertex, slots, staging, tally)
                })
            });
            outcome.unwrap_or_else(|fault| tally.fail(current, fault));
        }
    }

    #[inline]
    fn run_vertex(&self, vertex: usize, slots: &mut [Slot], staging: *mut u8, tally: &mut Tally) -> Result<(), Fault> {
        let operands = &self.scheduled.operands[vertex * slots.len()..][..slots.len()];
        for (slot, operand) in slots.iter_mut().zip(operands) {
            let base = self.bases.get(operand.base as usize).copied().unwrap_or(staging);
            *slot = Slot::new(base.wrapping_add(operand.offset), operand.bytes as usize);
        }
        for &(port, old) in self.borrowed {
            // SAFETY: the operand is this stretch of the variable, of which `old` is the borrowed copy.
            unsafe {
                slots[port]
                    .start
                    .copy_from_nonoverlapping(old.add(operands[port].offset), operands[port].bytes as usize)
            };
        }
        self.exchange::<false>(&self.scheduled.pulls, vertex, slots, tally)?;
        if let Some(function) = &self.set.vertex {
            // SAFETY: the verifier proves that operands are in bounds and that written ones are this vertex's alone.
            // Staged ones are disjoint parts of this worker's buffer, and borrowed variables moved before any write.
            function(&mut unsafe { Tile::new(slots, self.scheduled.rights, vertex, &mut tally.meter) })?;
        }
        self.exchange::<true>(&self.scheduled.pushes, vertex, slots, tally)?;
        tally.end_vertex(self.set.tiles[vertex], self.set.vertex.is_some());
        Ok(())
    }

    /// Static exchanges come first, since one may bring the table of an indexed one.
    #[inline]
    fn exchange<const PUT: bool>(
        &self,
        ports: &[usize],
        vertex: usize,
        slots: &[Slot],
        tally: &mut Tally,
    ) -> Result<(), Fault> {
        for &port in ports {
            let operand = &self.scheduled.operands[vertex * slots.len() + port];
            if let Port::Routed(routed) = &self.set.ports[port]
                && (operand.base == STAGED || routed.through.is_some())
            {
                // SAFETY: the route is verified, and the slot is its packed block.
                unsafe { transfer::<PUT>(&routed.route, vertex, self.bases[port], slots[port].start) };
            }
        }
        for (nth, indexed) in self.indexed.iter().enumerate().filter(|(_, port)| port.is_put == PUT) {
            let (table, port) = (&slots[indexed.table.port], indexed.port);
            // SAFETY: the verifier proves that the table is an aligned i32 operand, and no vertex holds it now.
            let table = unsafe { std::slice::from_raw_parts(table.start.cast::<i32>(), table.bytes.get() / 4) };
            let entries = indexed.entries(&self.placed.program, vertex, table)?;
            let marker = tally.name_rows(nth, indexed, (vertex, self.set.tiles[vertex]), entries);
            // SAFETY: as above, and the entries have just been checked.
            unsafe {
                transfer_rows::<PUT>(
                    &indexed.route,
                    vertex,
                    entries,
                    marker,
                    self.bases[port],
                    slots[port].start,
                )
            };
            if !PUT {
                let (slot, got) = (
                    &slots[port],
                    entries.count * indexed.lanes[indexed.lane_of(vertex)].row_bytes,
                );
                if indexed.table.trims {
                    slot.bytes.set(got);
                } else if got < slot.bytes.get() {
                    // SAFETY: this is the rest of the slot.
                    unsafe { slot.start.add(got).write_bytes(0, slot.bytes.get() - got) };
                }
            }
        }
        Ok(())
    }
}
