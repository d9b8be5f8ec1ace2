//! The end of a graph: its outputs, and the new values of its states.

use std::collections::{HashMap, HashSet};

use zellige_graph::{NodeId, Role};
use zellige_machine::Var;

use super::{Value, Walk};
use crate::ops::elementwise::{store, whole};

impl Walk<'_, '_> {
    /// The stored tensors of floats that a node's formula reads.
    fn floats_read_by(&self, id: NodeId) -> Vec<Var> {
        match &self.values[id.index()] {
            Some(Value::Formula(formula) | Value::Members(formula)) => {
                let read = formula.operands().map(|operand| operand.var);
                read.filter(|var| var.dtype().is_float()).collect()
            }
            Some(Value::Bounds(_) | Value::Away { .. }) | None => Vec::new(),
        }
    }

    fn assign(&mut self, home: Var, value: Var) {
        let program = self.builder.program();
        if let (None, Some(mapping)) = (program.mapping(home), program.mapping(value).cloned()) {
            program.map(home, mapping);
        }
        program.assign(home, value);
    }

    /// Stores the outputs, and gives each state its new value once none of them needs the old one.
    pub(super) fn finish(&mut self) {
        let mut updates = Vec::new();
        let mut is_taken = HashSet::new();
        // A state that starts again from one number is last, when nothing needs its old value.
        let is_reset = |(role, id): &&(Role, NodeId)| match (role, &self.values[id.index()]) {
            (Role::State(_), Some(Value::Formula(value))) => value.is_splat(),
            _ => false,
        };
        let (resets, others): (Vec<_>, Vec<_>) = self.graph.outputs.iter().partition(is_reset);
        let mut last_reader = HashMap::new();
        for (nth, (_, id)) in others.iter().enumerate() {
            last_reader.extend(self.floats_read_by(*id).into_iter().map(|var| (var, nth)));
        }
        for (nth, (role, id)) in others.into_iter().chain(resets).enumerate() {
            self.enter_phase_of_output(role, *id);
            let value = self.formula(*id);
            let home = if let &Role::State(state) = role {
                Some(self.scope.states[state])
            } else {
                None
            };
            self.builder.set_home(home);
            let mut var = whole(self.builder, value);
            self.builder.set_home(None);
            if home == Some(var) || home.is_some() && var.elements() == 0 {
                continue;
            }
            // A state's value is a variable of its own, and an output must not change with a state.
            let is_given = !self.builder.program().is_computed(var);
            let is_state = is_given && self.scope.states.contains(&var);
            if is_state || home.is_some() && (is_given || !is_taken.insert(var)) {
                self.builder.set_home(home);
                var = store(self.builder, var.into());
            }
            self.builder.spread(var, 1);
            // A value that lies otherwise than its state cannot be made in the state's memory, so it should not wait.
            let is_due = |home: Var| {
                let lies_otherwise =
                    (self.builder.mapping(home)).is_some_and(|own| Some(own) != self.builder.mapping(var));
                lies_otherwise && home.dtype().is_float() && last_reader.get(&home).is_none_or(|&last| last <= nth)
            };
            match home {
                Some(home) if is_due(home) => self.assign(home, var),
                Some(home) => updates.push((home, var, self.scope.phases.current)),
                None => self.builder.program().output(var),
            }
        }
        for (home, value, phase) in updates {
            self.builder.program().enter(phase);
            self.assign(home, value);
        }
        self.builder.work_for(None);
    }
}
