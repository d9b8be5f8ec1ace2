//! Decides, once, what the fast executor does for one section of a program, and where each variable lies on the host.

use std::collections::HashMap;

use zellige_data::CACHE_LINE;

use super::calls::Calls;
use super::forward;
use super::groups::Groups;
use crate::allocate::{Life, Request, allocate};
use crate::liveness::through_loops;
use crate::program::Source;
use crate::set::Access;
use crate::shortcut::{Effect, Shortcut};
use crate::{Permutation, Placed, Program, Step, Var};

/// Where a variable lies once it is written.
#[derive(Clone, Copy, PartialEq)]
pub enum Home {
    /// It is never written, so the host's buffer serves, or it is not used.
    Borrowed,
    Arena(usize),
    /// In a new buffer, which the host is given afterwards.
    Handed,
}

pub enum Action {
    Step(usize),
    /// The shortcut at this position stands in for its steps.
    Shortcut(usize),
    /// The same, but nothing on the host needs what it writes.
    Book(usize),
    /// The same, but it is a copy whose two variables never change again. They share one array.
    Share {
        nth: usize,
        from: Var,
        to: Var,
    },
    Repeat(usize, Vec<Action>),
    /// A loop of one step, whose groups of vertices never meet.
    Apart {
        times: usize,
        step: usize,
        groups: Groups,
    },
}

/// An action outside any loop.
pub struct Stage {
    /// Variables that a user's vertex is the first to write. They must not show what an earlier run left.
    pub cleared: Vec<Var>,
    pub action: Action,
    /// The position after its last step.
    pub end: usize,
}

pub struct Schedule {
    pub homes: Vec<Home>,
    /// The variables that have a first value, or a home.
    pub used: Vec<Var>,
    pub stages: Vec<Stage>,
    /// For each step that no shortcut stands in for.
    pub steps: Vec<Option<Calls>>,
    pub forwards: HashMap<Var, Permutation>,
    pub arena_bytes: usize,
    pub staging_bytes: usize,
    /// Room for the snapshots of one step, or for the second half of its fold.
    pub spare_bytes: usize,
}

/// The reads of a step that must see a variable as it was before the step.
pub fn snapshots(set: &crate::set::Set) -> impl Iterator<Item = (usize, Var)> {
    let copied = set
        .routed()
        .filter(|(_, port)| port.access == Access::Read && !port.route.must_be_local && set.writes(port.route.var));
    copied.map(|(position, port)| (position, port.route.var))
}

impl Schedule {
    pub fn new(placed: &Placed, section: usize, only: Option<&[bool]>, threads: usize) -> Self {
        let program = &placed.program;
        let mut shortcut_of = vec![None; program.sets.len()];
        for (nth, shortcut) in program.shortcuts.iter().enumerate() {
            shortcut_of[shortcut.steps.clone()].fill(Some(nth));
        }
        let is_in_shortcut: Vec<bool> = shortcut_of.iter().map(Option::is_some).collect();
        let forwards = forward::find(program, &is_in_shortcut);
        let is_needed = needed_shortcuts(program, &shortcut_of, &forwards, only);
        let written_until = written_until(program);
        let is_wanted = |step: usize| {
            let steps = shortcut_of[step].map_or(step..step + 1, |nth| program.shortcuts[nth].steps.clone());
            only.is_none_or(|only| only[steps].contains(&true))
        };
        let mut schedule = Self {
            homes: vec![Home::Borrowed; program.variables.len()],
            used: Vec::new(),
            stages: Vec::new(),
            steps: program.sets.iter().map(|_| None).collect(),
            forwards,
            arena_bytes: 0,
            staging_bytes: 0,
            spare_bytes: 0,
        };
        let mut uses = Uses {
            lives: vec![None; program.variables.len()],
            is_written: vec![false; program.variables.len()],
        };
        for step in program
            .section(section)
            .iter()
            .filter(|step| is_wanted(step.sets().start))
        {
            let Some(mut action) = schedule.action(placed, step, &shortcut_of, threads) else {
                continue;
            };
            let mut end = step.sets().end;
            if let Action::Shortcut(nth) = action {
                end = program.shortcuts[nth].steps.end;
                action = match program.shortcuts[nth].effect {
                    _ if !is_needed[nth] => Action::Book(nth),
                    Effect::Copy { from, to } if written_until[from.id] < end && written_until[to.id] == end => {
                        Action::Share { nth, from, to }
                    }
                    _ => action,
                };
            }
            let mut stage = Stage {
                cleared: Vec::new(),
                action,
                end,
            };
            uses.add(program, &schedule.forwards, &stage.action, &mut stage.cleared);
            schedule.stages.push(stage);
        }
        for stage in schedule.stages.iter().rev() {
            if let Action::Share { from, to, .. } = stage.action {
                uses.lives[to.id].inspect(|&life| uses.touch(from, life));
            }
        }
        schedule.find_homes(program, uses, section);
        schedule
    }

    fn action(
        &mut self,
        placed: &Placed,
        step: &Step,
        shortcut_of: &[Option<usize>],
        threads: usize,
    ) -> Option<Action> {
        let program = &placed.program;
        match *step {
            Step::Once(step) => {
                if let Some(nth) = shortcut_of[step] {
                    return (program.shortcuts[nth].steps.start == step).then_some(Action::Shortcut(nth));
                }
                let set = &program.sets[step];
                let calls = Calls::new(set, &placed.fixed_costs[step], &self.forwards, threads);
                let second_half = set
                    .fold
                    .iter()
                    .filter(|_| calls.has_second_half())
                    .map(|&(port, _)| set.port(port).route.var);
                let spare = snapshots(set).map(|(_, var)| var).chain(second_half);
                self.spare_bytes = self
                    .spare_bytes
                    .max(spare.map(|var| var.bytes().next_multiple_of(CACHE_LINE)).sum());
                self.staging_bytes = self.staging_bytes.max(calls.staging_bytes);
                self.steps[step] = Some(calls);
                Some(Action::Step(step))
            }
            Step::Repeat(times, ref body) => {
                let body: Vec<Action> = body
                    .iter()
                    .filter_map(|step| self.action(placed, step, shortcut_of, threads))
                    .collect();
                if let [Action::Step(step)] = body[..]
                    && let Some(groups) = self.steps[step]
                        .as_ref()
                        .and_then(|calls| Groups::of(&program.sets[step], calls))
                {
                    return Some(Action::Apart { times, step, groups });
                }
                Some(Action::Repeat(times, body))
            }
        }
    }

    fn find_homes(&mut self, program: &Program, uses: Uses, section: usize) {
        let outputs = program.outputs.iter().copied().filter(|_| section == 0);
        for var in outputs.chain(handed(program)).filter(|var| uses.is_written[var.id]) {
            self.homes[var.id] = Home::Handed;
        }
        let steps_of = |sets: &std::ops::Range<usize>| Life {
            first: sets.start,
            last: sets.end - 1,
        };
        let loops: Vec<Life> = program.loops.iter().map(steps_of).collect();
        let is_made_anew = program.made_anew();
        let mut in_arena = Vec::new();
        for (id, variable) in program.variables.iter().enumerate() {
            let Some(life) = uses.lives[id] else { continue };
            self.used.push(variable.handle);
            if uses.is_written[id] && self.homes[id] == Home::Borrowed {
                let has_first_value = !matches!(variable.source, Source::Vertices);
                let life = if has_first_value { life.with(Life::at(0)) } else { life };
                let life = through_loops(life, &loops, is_made_anew[id]);
                in_arena.push((
                    id,
                    Request {
                        bytes: variable.handle.bytes().next_multiple_of(CACHE_LINE),
                        life,
                    },
                ));
            }
        }
        in_arena.sort_by_key(|(_, request)| request.life.order());
        let requests: Vec<Request> = in_arena.iter().map(|&(_, request)| request).collect();
        let addresses = allocate(&requests, |most_live| most_live + most_live / 4);
        in_arena
            .iter()
            .zip(addresses.starts)
            .for_each(|(&(id, _), offset)| self.homes[id] = Home::Arena(offset));
        self.arena_bytes = addresses.end;
    }
}

/// For each variable, the position after the last step that writes it. One that the host is handed has no end.
fn written_until(program: &Program) -> Vec<usize> {
    let mut ends = vec![0; program.variables.len()];
    for (step, set) in program.sets.iter().enumerate() {
        let written = set.routed().filter(|(_, port)| port.access != Access::Read);
        written.for_each(|(_, port)| ends[port.route.var.id] = step + 1);
    }
    handed(program).for_each(|var| ends[var.id] = usize::MAX);
    program.outputs.iter().for_each(|var| ends[var.id] = usize::MAX);
    ends
}

/// The resident variables, and their next values.
fn handed(program: &Program) -> impl Iterator<Item = Var> {
    let assigned = program.shortcuts.iter().filter_map(|shortcut| match shortcut.effect {
        Effect::Assign { value, .. } => Some(value),
        _ => None,
    });
    program.residents.iter().copied().chain(assigned)
}

/// For each shortcut, whether it can fault or count, or anything on the host reads what it writes.
fn needed_shortcuts(
    program: &Program,
    shortcut_of: &[Option<usize>],
    forwards: &HashMap<Var, Permutation>,
    only: Option<&[bool]>,
) -> Vec<bool> {
    let mut is_read = vec![only.is_some(); program.variables.len()];
    program.outputs.iter().for_each(|var| is_read[var.id] = true);
    let mut is_needed = vec![true; program.shortcuts.len()];
    for (step, set) in program.sets.iter().enumerate().rev() {
        let Some(nth) = shortcut_of[step] else {
            for (_, port) in set.routed() {
                is_read[port.route.var.id] = true;
                forwards
                    .get(&port.route.var)
                    .inspect(|rows| is_read[rows.positions.id] = true);
            }
            continue;
        };
        let Shortcut { steps, effect } = &program.shortcuts[nth];
        if step + 1 == steps.end {
            let writes = effect.writes();
            let counts = program.sets[steps.clone()].iter().any(|set| set.counts);
            is_needed[nth] = counts || writes.is_empty() || writes.iter().any(|var| is_read[var.id]);
            effect.reads().iter().for_each(|var| is_read[var.id] |= is_needed[nth]);
        }
    }
    is_needed
}

/// What the actions do with each variable on the host.
struct Uses {
    lives: Vec<Option<Life>>,
    is_written: Vec<bool>,
}

impl Uses {
    fn touch(&mut self, var: Var, life: Life) {
        self.lives[var.id] = Some(self.lives[var.id].map_or(life, |own| own.with(life)));
    }

    fn add(
        &mut self,
        program: &Program,
        forwards: &HashMap<Var, Permutation>,
        action: &Action,
        cleared: &mut Vec<Var>,
    ) {
        match *action {
            Action::Step(step) | Action::Apart { step, .. } => {
                let (set, life) = (&program.sets[step], Life::at(step));
                for (_, port) in set.routed() {
                    let forward = forwards.get(&port.route.var);
                    let var = forward.map_or(port.route.var, |forward| forward.home);
                    if let Some(forward) = forward {
                        self.touch(forward.positions, life);
                    }
                    self.touch(var, life);
                    let is_new = port.access != Access::Read && !std::mem::replace(&mut self.is_written[var.id], true);
                    if is_new && !set.is_audited && matches!(program.variables[var.id].source, Source::Vertices) {
                        cleared.push(var);
                    }
                }
            }
            Action::Shortcut(nth) => {
                let Shortcut { steps, effect } = &program.shortcuts[nth];
                let life = Life::at(steps.start).with(Life::at(steps.end - 1));
                let is_on_host = |var: &Var| !forwards.contains_key(var);
                effect
                    .reads()
                    .into_iter()
                    .filter(is_on_host)
                    .for_each(|var| self.touch(var, life));
                for var in effect.writes().into_iter().filter(is_on_host) {
                    self.touch(var, life);
                    self.is_written[var.id] = true;
                }
            }
            Action::Book(_) => {}
            Action::Share { nth, from, to } => {
                let life = Life::at(program.shortcuts[nth].steps.start);
                [from, to].into_iter().for_each(|var| self.touch(var, life));
            }
            Action::Repeat(_, ref body) => body
                .iter()
                .for_each(|action| self.add(program, forwards, action, cleared)),
        }
    }
}
