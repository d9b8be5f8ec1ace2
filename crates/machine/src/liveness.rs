//! When each variable is needed, and which results can take an operand's memory.

use std::collections::HashMap;

use crate::allocate::Life;
use crate::program::Source;
use crate::set::Set;
use crate::shortcut::Effect;
use crate::{Cell, Program, Var};

#[derive(Clone)]
pub struct Liveness {
    /// For each variable that is used, the steps in which it holds a value.
    pub of_value: Vec<Option<Life>>,
    /// For each variable, the one whose memory it has, which is itself unless it was written over another.
    pub home: Vec<usize>,
    /// For each variable with memory of its own, the steps in which that is taken.
    pub of_memory: Vec<Option<Life>>,
    /// For each step, the read port that its result is written over.
    pub overwritten: Vec<Option<usize>>,
}

impl Program {
    /// For each step, the steps that what it touches must survive: those of the outermost loop around it.
    pub(crate) fn surroundings(&self) -> Vec<Life> {
        let mut around: Vec<Life> = (0..self.sets.len()).map(Life::at).collect();
        // The outermost loop comes last.
        for sets in &self.loops {
            around[sets.clone()].fill(Life {
                first: sets.start,
                last: sets.end - 1,
            });
        }
        around
    }

    /// The last step of the first section, after which the host reads the outputs.
    pub(crate) fn output_step(&self) -> usize {
        self.section(0).last().map_or(0, |last| last.sets().end - 1)
    }
}

impl Liveness {
    pub fn of(program: &Program) -> Self {
        let of_value = lives(program);
        let home = (0..of_value.len()).collect();
        let overwritten = vec![None; program.sets.len()];
        let mut liveness = Self {
            of_memory: of_value.clone(),
            of_value,
            home,
            overwritten,
        };
        let assignments = Assignments::of(program);
        let around = program.surroundings();
        for (step, set) in program
            .sets
            .iter()
            .enumerate()
            .filter(|&(step, _)| around[step] == Life::at(step))
        {
            liveness.overwrite(program, step, set, &assignments);
        }
        liveness
    }

    fn overwrite(&mut self, program: &Program, step: usize, set: &Set, assignments: &Assignments) {
        let Some((out, inputs)) = &set.overwrites else { return };
        let result = set.port(*out).route.var;
        let is_new = matches!(program.variables[result.id].source, Source::Vertices);
        let Some(life) = self.of_value[result.id].filter(|life| is_new && life.first == step) else {
            return;
        };
        let dies = |var: Var| match program.variables[var.id].source {
            Source::Vertices | Source::Input(_) => {
                let is_resident = matches!(program.variables[self.home[var.id]].source, Source::Resident(_));
                !is_resident
                    && self.of_value[var.id].is_some_and(|life| life.last == step)
                    && !assignments.is_output[var.id]
            }
            Source::Resident(_) => assignments.last_read_before.get(&(var, result)) == Some(&step),
            Source::Constant(_) => false,
        };
        let candidates = inputs.iter().copied().filter(|&input| dies(set.port(input).route.var));
        let is_resident = |input: usize| {
            matches!(
                program.variables[set.port(input).route.var.id].source,
                Source::Resident(_)
            )
        };
        let alike = candidates.filter(|&input| lie_alike(program, set, *out, input));
        let Some(input) = alike.min_by_key(|&input| !is_resident(input)) else {
            return;
        };
        tracing::trace!("In-placing {}", program.variables[result.id].name);
        let home = self.home[set.port(input).route.var.id];
        self.home[result.id] = home;
        self.of_memory[result.id] = None;
        self.of_memory[home] = self.of_memory[home].map(|own| own.with(life));
        self.overwritten[step] = Some(input);
    }
}

/// Whether two ports are the same local elements of two variables with one mapping, which no other port touches.
pub(crate) fn lie_alike(program: &Program, set: &Set, out: usize, input: usize) -> bool {
    let ports = [set.port(out), set.port(input)];
    let [result, operand] = ports.map(|port| &program.variables[port.route.var.id]);
    let is_alone = |var: Var| set.routed().filter(|(_, port)| port.route.var == var).count() == 1;
    result.handle.dtype().size() == operand.handle.dtype().size()
        && result.mapping == operand.mapping
        && is_alone(result.handle)
        && is_alone(operand.handle)
        && set.fold.is_none()
        && set.vertices().all(|cell| {
            let [written, read] = ports.map(|port| port.route.span(&set.part(port, cell)));
            written == read && written.is_some_and(|span| result.mapping().holds(set.tile(cell), span))
        })
}

/// An operand that the result may overwrite, that an exchange brings, and that has the size of a result that is local.
pub(crate) fn could_arrive_in_result(program: &Program, set: &Set) -> Option<usize> {
    let (out, inputs) = set.overwrites.as_ref()?;
    let is_local = |position: usize, cell: Cell| {
        let port = set.port(position);
        let mapping = program.variables[port.route.var.id].mapping();
        port.route
            .span(&set.part(port, cell))
            .is_some_and(|span| mapping.holds(set.tile(cell), span))
    };
    let result = set.port(*out).route.var;
    let is_alone = set.routed().filter(|(_, port)| port.route.var == result).count() == 1;
    let last = set
        .vertices()
        .last()
        .filter(|_| is_alone && set.waves.len() == 1 && set.fold.is_none())?;
    inputs.iter().copied().find(|&input| {
        let has_room = |cell: Cell| set.bytes(input, cell) == set.bytes(*out, cell) && is_local(*out, cell);
        !is_local(input, last) && set.vertices().all(has_room)
    })
}

fn lives(program: &Program) -> Vec<Option<Life>> {
    let whole = Life {
        first: 0,
        last: program.sets.len().saturating_sub(1),
    };
    let mut lives: Vec<Option<Life>> = vec![None; program.variables.len()];
    let mut include = |var: Var, life: Life| lives[var.id] = Some(lives[var.id].map_or(life, |own| own.with(life)));
    for (set, around) in program.sets.iter().zip(program.surroundings()) {
        set.routed().for_each(|(_, port)| include(port.route.var, around));
    }
    let output_step = program.output_step();
    program
        .outputs
        .iter()
        .for_each(|&var| include(var, Life::at(output_step)));
    program.residents.iter().for_each(|&var| include(var, whole));
    for (life, variable) in lives.iter_mut().zip(&program.variables) {
        *life = life.map(|life| match variable.source {
            Source::Vertices => life,
            Source::Input(_) => life.with(Life::at(0)),
            Source::Resident(_) | Source::Constant(_) => whole,
        });
    }
    lives
}

struct Assignments {
    /// For a resident variable and the value that it is assigned, the last step that reads the old value.
    last_read_before: HashMap<(Var, Var), usize>,
    is_output: Vec<bool>,
}

impl Assignments {
    fn of(program: &Program) -> Self {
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
            set.routed()
                .for_each(|(_, port)| last_use[port.route.var.id] = Some(step));
        }
        let mut is_output = vec![false; program.variables.len()];
        program.outputs.iter().for_each(|var| is_output[var.id] = true);
        Self {
            last_read_before,
            is_output,
        }
    }
}
