//! The walk over some graphs, which gives each node a formula and decides when one is stored.

mod nodes;
mod readers;

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use zellige_graph::{Graph, Grouping, NodeId, Op, Origin, Parameter, Role};
use zellige_machine::{OpInfo, Program, Var};

pub use readers::Readers;

use crate::builder::Builder;
use crate::formula::{Action, Formula, Owner, Random};
use crate::ops::elementwise::{store, whole};
use crate::ops::index::{Bounds, Index, to_keys};
use crate::planning::Chip;
use crate::{Error, Stored};

/// A formula is stored once it has this many terms, which bounds its operands and registers.
const MOST_TERMS: usize = 20;

pub struct Lowered {
    pub program: Program,
    pub states: Vec<Parameter>,
    /// For each graph and each of its nodes.
    pub stored: Vec<Vec<Option<Stored>>>,
}

pub fn describe(origin: &Origin) -> OpInfo {
    let name = format!("{}{}", origin.op, if origin.backward { " backward" } else { "" });
    OpInfo {
        name,
        label: origin.label.clone(),
        source: Some(origin.source.clone()),
        plan: Vec::new(),
    }
}

pub fn lower<'g>(graphs: impl Iterator<Item = &'g Graph>, chip: Chip<'_>) -> Result<Lowered, Error> {
    let mut builder = Builder::new(chip);
    let mut residents: HashMap<Parameter, Var> = HashMap::new();
    let mut states = Vec::new();
    let mut stored = Vec::new();
    for (nth, graph) in graphs.enumerate() {
        if nth > 0 {
            builder.program().start_section();
        }
        let resident = |state: &Parameter| {
            *residents.entry(state.clone()).or_insert_with(|| {
                states.push(state.clone());
                let ty = state.ty();
                builder
                    .program()
                    .resident(&format!("{} {ty}", state.name()), ty.dtype, ty.elements())
            })
        };
        let own_states = graph.states.iter().map(resident).collect();
        stored.push(Walk::new(&mut builder, graph, own_states).run()?);
    }
    states.iter().for_each(|state| builder.spread(residents[state], 1));
    Ok(Lowered {
        program: builder.finish(),
        states,
        stored,
    })
}

/// What a node is, before anything has needed its elements.
#[derive(Clone)]
enum Value {
    Formula(Formula),
    /// The index that some bounds stand for.
    Bounds(Bounds),
    /// The rows of a sum whose one user gives it back to those rows.
    Members(Formula),
}

struct Walk<'w, 'a> {
    builder: &'w mut Builder<'a>,
    graph: &'w Graph,
    readers: Readers,
    uses_left: Vec<usize>,
    values: Vec<Option<Value>>,
    inputs: Vec<Var>,
    states: Vec<Var>,

    indices: HashMap<(NodeId, Grouping), Rc<Index>>,
    /// The results of each op that has several.
    siblings: HashMap<(Op, Vec<NodeId>), Vec<Formula>>,
    stored: Vec<Option<Stored>>,
}

impl<'w, 'a> Walk<'w, 'a> {
    fn new(builder: &'w mut Builder<'a>, graph: &'w Graph, states: Vec<Var>) -> Self {
        builder.start_graph(graph.numerics);
        let mut labels: Vec<String> = (0..graph.inputs.len())
            .map(|position| format!("input {position}"))
            .collect();
        for node in &graph.nodes {
            if let (&Op::Input(position), label) = (&node.op, &graph.origins[node.origin].label)
                && !label.is_empty()
            {
                labels[position].clone_from(label);
            }
        }
        let inputs: Vec<Var> = graph
            .inputs
            .iter()
            .zip(labels)
            .map(|(ty, label)| {
                builder
                    .program()
                    .input(&format!("{label} {ty}"), ty.dtype, ty.elements())
            })
            .collect();
        let readers = Readers::of(graph);
        Self {
            builder,
            graph,
            uses_left: readers.uses(),
            readers,
            values: vec![None; graph.nodes.len()],

            inputs,
            states,
            indices: HashMap::new(),
            siblings: HashMap::new(),
            stored: vec![None; graph.nodes.len()],
        }
    }

    fn run(mut self) -> Result<Vec<Option<Stored>>, Error> {
        let graph = self.graph;
        let mut ops = vec![None; graph.origins.len()];
        for (id, node) in graph.iter() {
            let origin = &graph.origins[node.origin];
            let op = *ops[node.origin].get_or_insert_with(|| self.builder.program().add_op(describe(origin)));
            let owner = Owner {
                node: id,
                name: format!("{origin} {}", node.ty).into(),
                op,
            };
            self.builder.work_for(Some(owner.clone()));
            let mut value = self.node(id, node)?;
            if let Value::Formula(formula) = value {
                value = Value::Formula(self.settle(formula, owner));
            }
            for input in &node.inputs {
                self.uses_left[input.index()] -= 1;
                self.values[input.index()].take_if(|_| self.uses_left[input.index()] == 0);
            }
            self.values[id.index()] = Some(value).filter(|_| self.uses_left[id.index()] > 0);
        }
        self.finish();
        for (owner, var) in self
            .builder
            .take_stored()
            .into_iter()
            .filter(|(_, var)| var.elements() > 0)
        {
            self.stored[owner.node.index()].get_or_insert(Stored {
                var,
                view: zellige_data::Layout::dense(&[var.elements()]),
            });
        }
        Ok(self.stored)
    }

    /// Stores a node's formula, unless its reader should evaluate it.
    fn settle(&mut self, mut formula: Formula, owner: Owner) -> Formula {
        let id = owner.node;
        if let Some(state) = self.graph.rounding_seed {
            // The streams of the model's own random numbers count up from 1.
            formula = formula.rounded_by(Random {
                seed: self.states[state],
                offset: 0,
                stream: !(id.index() as u64),
            });
        }
        formula.owner.get_or_insert(owner);
        let chip = self.builder.chip();
        let fuses = chip.passes.fuse_elementwise && !chip.follows_library();
        let is_free = match formula.as_action() {
            Some(Action::Splat(_)) => true,
            Some(Action::Load(operand)) if operand.lookup.is_some() => fuses,
            // A transposition costs a piece for each element, which is worth paying only once.
            Some(Action::Load(operand)) => !operand.is_transposed() || !self.readers.is_read_often(id),
            Some(Action::Positions(_, None)) => fuses,
            Some(Action::Positions(_, Some(_)) | Action::Apply(..)) | None => false,
        };
        let is_left_to_reader = fuses && formula.terms.len() < MOST_TERMS && self.readers.has_one_user(id);
        if !is_free && !is_left_to_reader {
            formula = store(self.builder, formula).into();
        }
        if let Some(operand) = formula
            .as_operand()
            .filter(|operand| operand.lookup.is_none() && self.builder.program().is_computed(operand.var))
        {
            // A view that repeats its elements would be larger on the host than it is here.
            let is_small = (1..=operand.var.elements()).contains(&operand.view.len());
            self.stored[id.index()] = is_small.then(|| Stored {
                var: operand.var,
                view: operand.view.clone(),
            });
        }
        formula
    }

    fn formula(&mut self, id: NodeId) -> Formula {
        match self.values[id.index()]
            .clone()
            .expect("a node is kept until its last use")
        {
            Value::Formula(formula) | Value::Members(formula) => formula,
            Value::Bounds(bounds) => {
                let keys = to_keys(self.builder, &bounds);
                let keys = Formula::from(store(self.builder, keys));
                self.values[id.index()] = Some(Value::Formula(keys.clone()));
                keys
            }
        }
    }

    /// Stores the outputs, and only then gives the states their new values.
    fn finish(&mut self) {
        let mut updates = Vec::new();
        let mut is_taken = HashSet::new();
        for (role, id) in &self.graph.outputs {
            let value = self.formula(*id);
            let mut var = whole(self.builder, value);
            let home = if let &Role::State(state) = role {
                Some(self.states[state])
            } else {
                None
            };
            if home == Some(var) || home.is_some() && var.elements() == 0 {
                continue;
            }
            // A state's value is a variable of its own, and an output must not change with a state.
            let is_given = !self.builder.program().is_computed(var);
            let is_state = is_given && self.states.contains(&var);
            if is_state || home.is_some() && (is_given || !is_taken.insert(var)) {
                var = store(self.builder, var.into());
            }
            self.builder.spread(var, 1);
            match home {
                Some(home) => updates.push((home, var)),
                None => self.builder.program().output(var),
            }
        }
        for (home, value) in updates {
            let program = self.builder.program();
            if let (None, Some(mapping)) = (program.mapping(home), program.mapping(value).cloned()) {
                program.map(home, mapping);
            }
            program.assign(home, value);
        }
        self.builder.work_for(None);
    }
}
