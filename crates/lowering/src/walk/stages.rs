//! Which stage computes each node, and how a value gets from one stage's chip to another's.
//!
//! A node is in the block that it was called in. One in no block, such as an optimiser's, goes where its largest
//! operand is, or else where it is first needed.

use std::collections::HashMap;

use zellige_graph::{Block, Graph, NodeId, Op, Parameter, Role};
use zellige_machine::{Execution, Phase, Program, Stage};

use super::{Value, Walk};
use crate::Error;
use crate::formula::Formula;
use crate::ops::elementwise::store;

/// What the graphs of one program share.
pub struct Stages {
    blocks: Vec<Block>,
    /// The phase that first reads each parameter.
    homes: HashMap<Parameter, Phase>,
}

/// The phases of one graph. Without stages there are none.
#[derive(Default)]
pub struct Phases {
    of_nodes: Vec<Phase>,
    of_states: Vec<Phase>,
    pub current: Phase,
}

impl Stages {
    /// Gives a program the stages of its first graph.
    pub fn declare(graph: Option<&Graph>, program: &mut Program, execution: Execution) -> Result<Self, Error> {
        let blocks: Vec<Block> = graph.into_iter().flat_map(Graph::stages).cloned().collect();
        let chips = program.target().chips;
        if let Some(Block { name, chip }) = blocks.iter().find(|block| block.chip >= chips) {
            let reason = format!("block {name:?} is on chip {chip}, but the last chip is {}", chips - 1);
            return Err(zellige_machine::Error::BadTarget(reason).into());
        }
        let stages = blocks.iter().map(|block| Stage {
            name: block.name.to_string(),
            chip: block.chip,
        });
        program.set_stages(stages.collect(), execution);
        Ok(Self {
            blocks,
            homes: HashMap::new(),
        })
    }

    pub fn phases(&mut self, graph: &Graph) -> Phases {
        if self.blocks.is_empty() {
            return Phases::default();
        }
        let mut phases = self.following_operands(graph);
        for (role, id) in &graph.outputs {
            if let &Role::State(state) = role {
                let home = self.homes.get(&graph.states[state]).copied();
                phases[id.index()] = phases[id.index()].or(home);
            }
        }
        let is_settled: Vec<bool> = phases.iter().map(Option::is_some).collect();
        for (id, node) in graph.iter().rev() {
            for input in node.inputs.iter().filter(|input| !is_settled[input.index()]) {
                phases[input.index()] = phases[id.index()].or(phases[input.index()]);
            }
        }
        let of_nodes: Vec<Phase> = phases.into_iter().map(Option::unwrap_or_default).collect();
        for (node, &phase) in graph.nodes.iter().zip(&of_nodes) {
            if let Op::State(state) = node.op {
                self.homes.entry(graph.states[state].clone()).or_insert(phase);
            }
        }
        let mut of_states = vec![Phase::default(); graph.states.len()];
        for (role, id) in &graph.outputs {
            if let &Role::State(state) = role {
                of_states[state] = *self
                    .homes
                    .entry(graph.states[state].clone())
                    .or_insert(of_nodes[id.index()]);
            }
        }
        Phases {
            of_nodes,
            of_states,
            current: Phase::default(),
        }
    }

    /// The chip of the node at this position, which is the first if there are no stages.
    pub fn chip_of(&self, phases: &Phases, node: usize) -> usize {
        phases
            .of_nodes
            .get(node)
            .map_or(0, |phase| self.blocks[phase.stage].chip)
    }

    /// The phase of each node that has a block, or whose largest operand has a phase.
    fn following_operands(&self, graph: &Graph) -> Vec<Option<Phase>> {
        let mut phases: Vec<Option<Phase>> = Vec::with_capacity(graph.nodes.len());
        // A tensor that only repeats a small one counts as small.
        let mut sizes: Vec<usize> = Vec::with_capacity(graph.nodes.len());
        for node in &graph.nodes {
            let origin = &graph.origins[node.origin];
            let position = |input: &NodeId| phases[input.index()].map(|phase| phase.position(self.blocks.len()));
            let largest = node
                .inputs
                .iter()
                .max_by_key(|input| (sizes[input.index()], position(input)));
            let stage = self
                .blocks
                .iter()
                .position(|block| Some(block) == origin.block.as_ref());
            let is_backward = origin.backward;
            phases.push(match (largest, &node.op) {
                (Some(largest), _) => stage
                    .map(|stage| Phase { stage, is_backward })
                    .or(phases[largest.index()]),
                (None, &Op::State(state)) => self.homes.get(&graph.states[state]).copied(),
                (None, _) => None,
            });
            let elements = node.ty.elements();
            sizes.push(largest.map_or(elements, |largest| sizes[largest.index()].min(elements)));
        }
        phases
    }
}

impl Walk<'_, '_> {
    fn enter(&mut self, phase: Option<Phase>) {
        if let Some(phase) = phase {
            self.scope.phases.current = phase;
            self.builder.enter(phase);
        }
    }

    pub(super) fn enter_phase_of(&mut self, id: NodeId) {
        self.enter(self.scope.phases.of_nodes.get(id.index()).copied());
    }

    /// A state's next value is stored on the state's chip.
    pub(super) fn enter_phase_of_output(&mut self, role: &Role, id: NodeId) {
        self.enter_phase_of(id);
        if let &Role::State(state) = role {
            let stage = self.scope.phases.current.stage;
            self.enter(
                self.scope
                    .phases
                    .of_states
                    .get(state)
                    .copied()
                    .filter(|home| home.stage != stage),
            );
        }
    }

    /// A node's formula for the current phase: computed in its own, and with its operands on this chip.
    pub(super) fn brought_here(&mut self, id: NodeId, mut formula: Formula) -> Formula {
        let Some(&own) = self.scope.phases.of_nodes.get(id.index()) else {
            return formula;
        };
        let here = self.scope.phases.current;
        let is_stored = formula.as_operand().is_some_and(|operand| operand.lookup.is_none());
        if own != here && !is_stored && !self.is_inner(id) && formula.operands().next().is_some() {
            self.enter(Some(own));
            formula = store(self.builder, formula).into();
            if let Some(Value::Formula(kept)) = &mut self.values[id.index()] {
                *kept = formula.clone();
            }
            self.enter(Some(here));
        }
        for operand in formula.operands_mut() {
            operand.var = self.builder.on_this_chip(operand.var);
        }
        formula
    }
}
