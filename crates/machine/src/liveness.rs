//! When each variable is needed, and which results can take an operand's memory.

use std::collections::{HashMap, HashSet};

use crate::allocate::Life;
use crate::program::Source;
use crate::set::{Access, Set};
use crate::shortcut::Effect;
use crate::timetable::{Leg, Timetable};
use crate::{Program, Var};

/// Lives are counted in the moments of a [`Timetable`].
#[derive(Clone)]
pub struct Liveness {
    /// For each variable that is used, when it holds a value.
    pub of_value: Vec<Option<Life>>,
    /// For each variable, the one whose memory it has, which is itself unless it was written over another.
    pub home: Vec<usize>,
    /// For each variable with memory of its own, when that is taken.
    pub of_memory: Vec<Option<Life>>,
    /// For each step, the read port that its result is written over.
    pub overwritten: Vec<Option<usize>>,
}

/// A life that lasts through every trip of the loops that it reaches into. A value that each trip makes anew needs no
/// more within a loop that holds all of it.
pub fn through_loops(life: Life, loops: &[Life], is_made_anew: bool) -> Life {
    let is_local = |around: &Life| is_made_anew && around.contains(life.first) && around.contains(life.last);
    let crossed = loops.iter().filter(|around| around.meets(life) && !is_local(around));
    crossed.copied().fold(life, Life::with)
}

impl Program {
    /// The last step of the first section, after which the host reads the outputs.
    pub(crate) fn output_step(&self) -> usize {
        self.section(0).last().map_or(0, |last| last.sets().end - 1)
    }

    /// For each variable, whether the first step that uses it is one of zellige's own, and only writes it.
    pub(crate) fn made_anew(&self) -> Vec<bool> {
        let mut is_made_anew = vec![false; self.variables.len()];
        for set in self.sets.iter().rev() {
            for (_, port) in set.routed() {
                let id = port.route.var.id;
                is_made_anew[id] = set.is_audited
                    && port.access == Access::Write
                    && port.route.table().is_none()
                    && matches!(self.variables[id].source, Source::Vertices);
            }
        }
        is_made_anew
    }
}

impl Liveness {
    pub fn of(program: &Program, timetable: &Timetable) -> Self {
        let of_value = lives(program, timetable);
        let mut liveness = Self {
            of_memory: of_value.clone(),
            home: (0..of_value.len()).collect(),
            overwritten: vec![None; program.sets.len()],
            of_value,
        };
        let mut endings = Endings::of(program, timetable);
        let mut copies = HashMap::new();
        for shortcut in &program.shortcuts {
            if let Effect::Copy { from, to } = shortcut.effect {
                copies.insert(shortcut.steps.start, (from, to));
            }
        }
        for (step, set) in program.sets.iter().enumerate() {
            endings.step = step;
            match copies.get(&step) {
                Some(&(from, to)) => liveness.drop_copy(&endings, from, to),
                None => liveness.overwrite(&endings, set),
            }
        }
        liveness.make_in_residents(&endings);
        liveness
    }

    /// A resident variable's next value is made in its memory, if that is after the last read of the old one.
    fn make_in_residents(&mut self, endings: &Endings<'_>) {
        let program = endings.program;
        let mut moved = HashMap::new();
        for shortcut in &program.shortcuts {
            let Effect::Assign { resident, value } = shortcut.effect else {
                continue;
            };
            let home = self.home[value.id];
            let [old, new] = [resident.id, home].map(|var| &program.variables[var]);
            let last_read = endings.last_read_before.get(&(resident, value));
            let is_free = |life: &mut Life| last_read.is_none_or(|&last| last < life.first);
            let may_move =
                matches!(new.source, Source::Vertices) && old.mapping == new.mapping && !old.mapping().is_streamed();
            if may_move && self.of_memory[home].take_if(is_free).is_some() {
                moved.insert(home, resident.id);
            }
        }
        for home in &mut self.home {
            *home = moved.get(home).copied().unwrap_or(*home);
        }
    }

    /// Whether a section runs without a resident variable in memory.
    pub fn is_lent(&self, resident: Var, section: usize) -> bool {
        section == 0 && self.of_value[resident.id].is_some_and(|life| life.first > 0)
    }

    fn take_over(&mut self, program: &Program, from: Var, to: Var) {
        tracing::trace!("In-placing {}", program.variables[to.id].name);
        let home = self.home[from.id];
        self.home[to.id] = home;
        let life = self.of_memory[to.id].take();
        self.of_memory[home] = self.of_memory[home].zip(life).map(|(own, more)| own.with(more));
    }

    fn drop_copy(&mut self, endings: &Endings<'_>, from: Var, to: Var) {
        let variables = &endings.program.variables;
        if variables[from.id].mapping == variables[to.id].mapping && endings.passes(self, from, to) {
            self.take_over(endings.program, from, to);
        }
    }

    fn overwrite(&mut self, endings: &Endings<'_>, set: &Set) {
        let program = endings.program;
        let Some((out, inputs)) = &set.overwrites else { return };
        let var_of = |position: usize| set.port(position).route.var;
        let is_resident = |input: usize| matches!(program.variables[var_of(input).id].source, Source::Resident(_));
        let may_give =
            |&input: &usize| lie_alike(program, set, *out, input) && endings.passes(self, var_of(input), var_of(*out));
        let Some(input) = inputs
            .iter()
            .copied()
            .filter(may_give)
            .min_by_key(|&input| !is_resident(input))
        else {
            return;
        };
        self.take_over(program, var_of(input), var_of(*out));
        self.overwritten[endings.step] = Some(input);
    }

    /// An operand that the result may overwrite, that an exchange brings, and that has the size of a new local result.
    /// That result then lives from the exchange on.
    pub fn let_arrive_in_result(&mut self, program: &Program, timetable: &Timetable, step: usize) -> Option<usize> {
        let (set, timing) = (&program.sets[step], &timetable.steps[step]);
        let (out, inputs) = set.overwrites.as_ref().filter(|_| self.overwritten[step].is_none())?;
        let result = set.port(*out).route.var;
        let is_simple = set.waves.len() == 1 && set.fold.is_none() && !set.port(*out).moves && set.has_alone(result);
        let life = self.of_memory[result.id]
            .as_mut()
            .filter(|life| life.first == timing.at(Leg::Compute))?;
        let has_room = |&input: &usize| {
            is_simple
                && set.port(input).moves
                && set
                    .vertices()
                    .all(|cell| set.bytes(input, cell) == set.bytes(*out, cell))
        };
        let input = inputs.iter().copied().find(has_room)?;
        life.first = timing.at(Leg::Fetch);
        Some(input)
    }
}

/// Whether two ports are the same local elements of two variables with one mapping, which no other port touches.
fn lie_alike(program: &Program, set: &Set, out: usize, input: usize) -> bool {
    let ports = [set.port(out), set.port(input)];
    let [result, operand] = ports.map(|port| &program.variables[port.route.var.id]);
    let are_the_same = |cell| {
        let [written, read] = ports.map(|port| port.route.region(&set.part(port, cell)).map(|own| own.simplified()));
        written == read
    };
    result.handle.dtype().size() == operand.handle.dtype().size()
        && ports.iter().all(|port| !port.moves && set.has_alone(port.route.var))
        && result.mapping == operand.mapping
        && set.fold.is_none()
        && (ports.iter().all(|port| program.takes_own_shards(set, port)) || set.vertices().all(are_the_same))
}

fn lives(program: &Program, timetable: &Timetable) -> Vec<Option<Life>> {
    let whole = Life {
        first: 0,
        last: timetable.moments - 1,
    };
    let mut lives: Vec<Option<Life>> = vec![None; program.variables.len()];
    let mut include = |var: Var, life: Life| lives[var.id] = Some(lives[var.id].map_or(life, |own| own.with(life)));
    for (set, timing) in program.sets.iter().zip(&timetable.steps) {
        set.routed()
            .for_each(|(_, port)| include(port.route.var, timing.touching(port)));
    }
    let first_section = timetable.spanning(0..program.sets.len().min(program.output_step() + 1));
    let output_moment = first_section.map_or(0, |life| life.last);
    program
        .outputs
        .iter()
        .for_each(|&var| include(var, Life::at(output_moment)));
    // A pipeline is empty while the later sections run.
    let in_flight = Life {
        last: output_moment,
        ..whole
    };
    program.stashes.iter().for_each(|&var| include(var, in_flight));
    let later_sections = Life {
        first: output_moment + 1,
        ..whole
    };
    let is_lent = |var: &&Var| lives[var.id].is_some_and(|life| life.first > output_moment);
    let lent: HashSet<&Var> = program.passing.iter().filter(is_lent).collect();
    for var in &program.residents {
        lives[var.id] = Some(if lent.contains(var) { later_sections } else { whole });
    }
    let loops: Vec<Life> = program
        .loops
        .iter()
        .filter_map(|sets| timetable.spanning(sets.clone()))
        .collect();
    for ((life, variable), is_made_anew) in lives.iter_mut().zip(&program.variables).zip(program.made_anew()) {
        *life = life.map(|life| match variable.source {
            Source::Vertices => through_loops(life, &loops, is_made_anew),
            Source::Input(_) => through_loops(life.with(Life::at(0)), &loops, false),
            Source::Resident(_) => life,
            Source::Constant(_) => whole,
        });
    }
    lives
}

/// Where values end, as one step sees it.
struct Endings<'a> {
    program: &'a Program,
    timetable: &'a Timetable,
    step: usize,
    /// For a resident variable and the value that it is assigned, the last moment that reads the old value.
    last_read_before: HashMap<(Var, Var), usize>,
    is_output: Vec<bool>,
    /// For each step, the first moment of the innermost loop around it.
    loop_start: Vec<Option<usize>>,
    is_made_anew: Vec<bool>,
}

impl<'a> Endings<'a> {
    fn of(program: &'a Program, timetable: &'a Timetable) -> Self {
        let mut assigned_in = vec![None; program.sets.len()];
        for shortcut in &program.shortcuts {
            if let Effect::Assign { resident, value } = shortcut.effect {
                assigned_in[shortcut.steps.start] = Some((resident, value));
            }
        }
        let mut last_use = vec![None; program.variables.len()];
        let mut last_read_before = HashMap::new();
        for (step, set) in program.sets.iter().enumerate() {
            if let Some((resident, value)) = assigned_in[step]
                && let Some(last) = last_use[resident.id]
            {
                last_read_before.insert((resident, value), last);
            }
            for (_, port) in set.routed() {
                let last = &mut last_use[port.route.var.id];
                *last = (*last).max(Some(timetable.steps[step].touching(port).last));
            }
        }
        let mut is_output = vec![false; program.variables.len()];
        program.outputs.iter().for_each(|var| is_output[var.id] = true);
        let mut loop_start = vec![None; program.sets.len()];
        // An outer loop comes after those within it.
        for sets in program.loops.iter().rev() {
            loop_start[sets.clone()].fill(timetable.spanning(sets.clone()).map(|life| life.first));
        }
        Self {
            program,
            timetable,
            step: 0,
            last_read_before,
            is_output,
            loop_start,
            is_made_anew: program.made_anew(),
        }
    }

    /// Whether this step is the last to read `from`, and makes `to`.
    fn passes(&self, liveness: &Liveness, from: Var, to: Var) -> bool {
        let variables = &self.program.variables;
        let now = self.timetable.steps[self.step].at(Leg::Compute);
        let is_new = matches!(variables[to.id].source, Source::Vertices)
            && liveness.of_value[to.id].is_some_and(|life| life.first == now);
        let Some(life) = liveness.of_value[from.id].filter(|_| is_new) else {
            return false;
        };
        // In a loop, the next trip needs whatever it does not make anew.
        if self.loop_start[self.step]
            .is_some_and(|start| life.first < start || !self.is_made_anew[from.id] || !self.is_made_anew[to.id])
        {
            return false;
        }
        match variables[from.id].source {
            Source::Vertices | Source::Input(_) => {
                let is_resident = matches!(variables[liveness.home[from.id]].source, Source::Resident(_));
                !is_resident && life.last == now && !self.is_output[from.id]
            }
            Source::Resident(_) => self.last_read_before.get(&(from, to)) == Some(&now),
            Source::Constant(_) => false,
        }
    }
}
