//! Which steps share a superstep.
//!
//! The machine alternates between two kinds of *slot*: an exchange, and a compute phase in which each tile runs its
//! vertices one after another. A step fetches in one slot, computes in the next, and puts in the one after that. Each
//! step takes the earliest slots that its operands allow. So independent steps share their syncs and their launch, and
//! so does a chain of steps whose data never leaves its tiles.
//!
//! Memory is reckoned in *moments*: one for each exchange, and one for each step of a compute phase.

use std::collections::HashSet;
use std::ops::RangeInclusive;

use crate::allocate::Life;
use crate::program::Source;
use crate::set::{Access, Routed, Set};
use crate::{Program, Step, Target};

/// One of the three parts of a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Leg {
    Fetch,
    Compute,
    Put,
}

/// When one step runs.
#[derive(Clone, Copy, Debug)]
pub struct Timing {
    /// Its vertices run in slot `2 * round + 1`.
    pub round: usize,
    /// It does everything in that slot, in supersteps of its own.
    pub is_alone: bool,
    /// The moment of each leg.
    pub moments: [usize; 3],
}

impl Timing {
    pub fn at(&self, leg: Leg) -> usize {
        self.moments[leg as usize]
    }

    /// The moments in which a step touches the variable of one port.
    pub fn touching(&self, port: &Routed) -> Life {
        let legs = legs_of(port);
        Life {
            first: self.at(*legs.start()),
            last: self.at(*legs.end()),
        }
    }

    /// The moments in which it needs its buffers.
    pub fn buffering(&self, set: &Set) -> Life {
        let ports = set.routed().map(|(_, port)| self.touching(port));
        ports.fold(Life::at(self.at(Leg::Compute)), Life::with)
    }
}

/// Some of a port's vertices may find their operand in place, so its legs always include the compute phase.
fn legs_of(port: &Routed) -> RangeInclusive<Leg> {
    let leg = |idle: Access, moving: Leg| {
        if port.moves && port.access != idle {
            moving
        } else {
            Leg::Compute
        }
    };
    leg(Access::Write, Leg::Fetch)..=leg(Access::Read, Leg::Put)
}

/// How many slots after the first of its round a step's leg is. The parts of a fold take one more round to merge.
pub fn slot_offset(set: &Set, leg: Leg) -> usize {
    match leg {
        _ if set.vertex.is_none() => 0,
        Leg::Fetch => 0,
        Leg::Compute => 1,
        Leg::Put if set.folded_lanes() > 1 => 4,
        Leg::Put => 2,
    }
}

/// Only a step of one superstep can share it, and only if each tile's part of its cost can be told.
fn can_share(set: &Set) -> bool {
    let through = || set.routed().filter(|(_, port)| port.through.is_some());
    let is_simple = match set.vertex {
        Some(_) => set.price.is_some() && through().next().is_none(),
        None => through().count() == 1 && set.exit.is_none(),
    };
    is_simple && set.is_audited && set.waves.len() == 1 && set.routed().all(|(_, port)| port.route.table().is_none())
}

/// Whether a step brings much to most tiles. Two such steps would save little by sharing a round, and would need their
/// buffers at once.
fn is_bulky(set: &Set, target: &Target) -> bool {
    const PART_OF_A_TILE: usize = 16;
    let fetched = set
        .routed()
        .filter(|(_, port)| port.moves && port.access == Access::Read);
    let bytes = fetched.map(|(_, port)| port.bytes(&set.part(port, Default::default())));
    set.vertex.is_some()
        && 2 * set.tiles.len() > target.tiles
        && bytes.sum::<usize>() > target.tile_bytes / PART_OF_A_TILE
}

#[derive(Clone)]
pub struct Timetable {
    pub steps: Vec<Timing>,
    pub moments: usize,
}

/// The first slot in which a variable may be read, and the first in which it may be written.
#[derive(Clone, Copy, Default)]
struct Free {
    to_read: usize,
    to_write: usize,
}

/// Two vertices of one compute phase touch the same memory only on one tile, where they run in order.
fn slot_after(slot: usize) -> usize {
    slot | 1
}

struct Scheduler<'a> {
    program: &'a Program,
    free: Vec<Free>,
    /// For each variable, the last step that reads it for its own use.
    last_reader: Vec<usize>,
    /// For each round so far, whether a step has it alone.
    is_taken: Vec<bool>,
    /// The rounds in which a bulky step has its buffers.
    bulky: HashSet<usize>,
    /// No later step may go before this round.
    floor: usize,
    steps: Vec<Timing>,
}

impl Timetable {
    pub fn of(program: &Program) -> Self {
        let mut last_reader = vec![0; program.variables.len()];
        for (step, set) in program.sets.iter().enumerate() {
            for (_, port) in set.routed().filter(|(_, port)| port.access == Access::Read) {
                last_reader[port.route.var.id] = step;
            }
        }
        let mut scheduler = Scheduler {
            program,
            free: vec![Free::default(); program.variables.len()],
            last_reader,
            is_taken: Vec::new(),
            bulky: HashSet::new(),
            floor: 0,
            steps: Vec::with_capacity(program.sets.len()),
        };
        (0..program.sections.len()).for_each(|section| scheduler.add_flow(program.section(section)));
        Self::with_moments(program, scheduler.steps)
    }

    fn with_moments(program: &Program, mut steps: Vec<Timing>) -> Self {
        let mut legs = Vec::with_capacity(3 * steps.len());
        for (step, (timing, set)) in steps.iter().zip(&program.sets).enumerate() {
            for leg in [Leg::Fetch, Leg::Compute, Leg::Put] {
                let slot = 2 * timing.round + if timing.is_alone { 1 } else { slot_offset(set, leg) };
                let turn = if slot % 2 == 1 { step } else { 0 };
                legs.push(((slot, turn), step, leg));
            }
        }
        legs.sort_unstable();
        let mut moments = 0;
        for together in legs.chunk_by(|a, b| a.0 == b.0) {
            together
                .iter()
                .for_each(|&(_, step, leg)| steps[step].moments[leg as usize] = moments);
            moments += 1;
        }
        Self {
            steps,
            moments: moments.max(1),
        }
    }

    /// From the first moment of some steps to their last.
    pub fn spanning(&self, steps: std::ops::Range<usize>) -> Option<Life> {
        let life = |timing: &Timing| Life {
            first: timing.at(Leg::Fetch),
            last: timing.at(Leg::Put),
        };
        self.steps[steps].iter().map(life).reduce(Life::with)
    }

    /// The legs of some steps outside any loop, in the order that the machine takes them.
    pub fn legs(&self, steps: impl Iterator<Item = usize>) -> Vec<(usize, Leg)> {
        let mut legs: Vec<(usize, Leg)> = steps
            .flat_map(|step| [Leg::Fetch, Leg::Compute, Leg::Put].map(|leg| (step, leg)))
            .collect();
        legs.sort_by_key(|&(step, leg)| self.steps[step].at(leg));
        legs
    }
}

impl Scheduler<'_> {
    /// No step crosses the edge of a loop, a section or a stage.
    fn add_flow(&mut self, flow: &[Step]) {
        self.add_barrier();
        for step in flow {
            match *step {
                Step::Once(step) => self.add_step(step),
                Step::Repeat(_, ref body) => self.add_flow(body),
            }
        }
        self.add_barrier();
    }

    /// An empty round keeps the puts before it apart from the fetches after it.
    fn add_barrier(&mut self) {
        self.is_taken.push(false);
        self.floor = self.is_taken.len();
    }

    fn add_step(&mut self, step: usize) {
        let sets = &self.program.sets;
        let set = &sets[step];
        let follows_edge = step > 0 && (sets[step - 1].phase != set.phase || sets[step - 1].exit.is_some());
        if follows_edge || set.exit.is_some() {
            self.add_barrier();
        }
        let reach = self.program.reach.filter(|_| can_share(set));
        let rounds = if reach.is_some() {
            slot_offset(set, Leg::Put).div_ceil(2).max(1)
        } else {
            1
        };
        let mut round = reach.map_or(self.is_taken.len(), |reach| self.earliest_round(step, reach));
        // A step's buffers last until it has put its results.
        let is_bulky = reach.is_some() && is_bulky(set, &self.program.target);
        let buffered = |round: usize| round..round + if is_bulky { rounds + 1 } else { 0 };
        while self.is_taken.iter().skip(round).take(rounds).any(|&is_taken| is_taken)
            || buffered(round).any(|round| self.bulky.contains(&round))
        {
            round += 1;
        }
        self.bulky.extend(buffered(round));
        self.is_taken.resize(self.is_taken.len().max(round + rounds), false);
        self.is_taken[round] = reach.is_none();
        for (_, port) in set.routed() {
            let offset = reach.map_or(1, |_| slot_offset(set, *legs_of(port).end()));
            let next = slot_after(2 * round + offset);
            let free = &mut self.free[port.route.var.id];
            free.to_write = free.to_write.max(next);
            if port.access != Access::Read {
                free.to_read = free.to_read.max(next);
            }
        }
        self.steps.push(Timing {
            round,
            is_alone: reach.is_none(),
            moments: [0; 3],
        });
    }

    fn earliest_round(&self, step: usize, reach: usize) -> usize {
        let set = &self.program.sets[step];
        let latest = self.is_taken.len().saturating_sub(1);
        let allowed = set.routed().map(|(position, port)| {
            let var = port.route.var;
            // A weight's new value can only take its memory once everything else has read it.
            let replaces = matches!(self.program.variables[var.id].source, Source::Resident(_))
                && self.last_reader[var.id] == step
                && set
                    .overwrites
                    .as_ref()
                    .is_some_and(|(_, inputs)| inputs.contains(&position));
            let Free { to_read, to_write } = self.free[var.id];
            let slot = if port.access != Access::Read || replaces {
                to_write
            } else {
                to_read
            };
            slot.saturating_sub(slot_offset(set, *legs_of(port).start()))
                .div_ceil(2)
        });
        allowed.fold(self.floor.max(latest.saturating_sub(reach)), usize::max)
    }
}
