//! The walk over a graph, and what every op family shares.

use std::collections::HashSet;
use std::rc::Rc;

use zellige_graph::{Graph, Node, NodeId, Op, Origin, Role};
use zellige_machine::{OpInfo, Program, Route, Target, Var};

use crate::formula::{Formula, Keys, Operand};
use crate::operands::{blocks_of, spread};
use crate::sort::Sorted;
use crate::{Error, Settings};

/// A formula is stored once it has this many terms, which bounds its operands and registers.
const MOST_TERMS: usize = 14;

pub struct Lowering<'a> {
    pub graph: &'a Graph,
    pub settings: &'a Settings,
    pub program: Program,
    /// The bytes that one vertex's buffers may take.
    pub budget: usize,
    /// The name of the tensor that is being computed.
    pub name: Rc<str>,
    pub inputs: Vec<Var>,
    pub states: Vec<Var>,
    /// Constants and states, which in-placing must leave alone.
    pub protected: HashSet<Var>,
    /// The keys of each constant index, so that its users can tell that they share it.
    pub listed: Vec<(NodeId, Keys)>,
    /// Ops on one index share its sort.
    pub sorts: Vec<(Keys, Sorted)>,
    /// (keys, order, the keys in that order)
    pub reordered: Vec<(Keys, Keys, Keys)>,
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

impl<'a> Lowering<'a> {
    pub fn new(graph: &'a Graph, settings: &'a Settings, budget: usize) -> Self {
        let mut program = Program::new(settings.target.clone());
        let label = |position| {
            let origin = graph
                .nodes
                .iter()
                .find(|node| node.op == Op::Input(position))
                .map(|node| &graph.origins[node.origin]);
            origin
                .filter(|origin| !origin.label.is_empty())
                .map_or(format!("input {position}"), |origin| origin.label.clone())
        };
        let inputs = graph
            .inputs
            .iter()
            .enumerate()
            .map(|(position, ty)| program.input(&format!("{} {ty}", label(position)), ty.dtype, ty.elements()))
            .collect();
        let states: Vec<Var> = (graph.states.iter().map(|state| (state.name(), state.get())))
            .map(|(name, value)| program.resident(&format!("{name} {}", value.ty()), value.dtype(), value.len()))
            .collect();
        let (protected, name) = (states.iter().copied().collect(), "".into());
        Self {
            graph,
            settings,
            program,
            budget,
            name,
            inputs,
            states,
            protected,
            listed: Vec::new(),
            sorts: Vec::new(),
            reordered: Vec::new(),
        }
    }

    pub fn target(&self) -> &'a Target {
        &self.settings.target
    }

    /// The tile of each of some vertices. Past the last tile they start again, in another superstep.
    pub fn tiles(&self, vertices: usize) -> Vec<usize> {
        (0..vertices).map(|vertex| vertex % self.target().tiles).collect()
    }

    pub fn run(mut self) -> Result<Program, Error> {
        let graph = self.graph;
        let mut uses = graph.uses();
        let mut values: Vec<Option<Formula>> = vec![None; graph.nodes.len()];
        let mut ops = vec![None; graph.origins.len()];
        for (id, node) in graph.iter() {
            let origin = &graph.origins[node.origin];
            let op = *ops[node.origin].get_or_insert_with(|| self.program.add_op(describe(origin)));
            self.program.attribute_to(op);
            self.name = format!("{origin} {}", node.ty).into();
            let mut take = |input: &NodeId| {
                uses[input.index()] -= 1;
                if uses[input.index()] == 0 {
                    values[input.index()].take()
                } else {
                    values[input.index()].clone()
                }
            };
            let inputs = node.inputs.iter().filter_map(&mut take).collect();
            let mut value = self.node(node, inputs)?;
            value.owner.get_or_insert((self.name.clone(), op));

            let role = graph
                .outputs
                .iter()
                .find(|(_, output)| *output == id)
                .map(|(role, _)| role);
            let fuses = self.settings.passes.fuse_elementwise;
            let is_free = value.is_splat()
                || value.as_operand().is_some_and(|operand| match operand.lookup {
                    Some(_) => fuses,
                    // A transposition costs a piece for each element, which is worth paying only once.
                    None => !operand.is_transposed() || !is_read_often(graph, id),
                });
            let has_one_use = uses[id.index()] <= 1 || has_one_user(graph, id);
            let may_wait = fuses && role.is_none() && value.terms.len() < MOST_TERMS && has_one_use;
            if !is_free && !may_wait {
                let home = if let Some(&Role::State(state)) = role {
                    Some(self.states[state])
                } else {
                    None
                };
                value = Operand::whole(self.compute(value, home)).into();
            }
            values[id.index()] = Some(value).filter(|_| uses[id.index()] > 0);
        }
        self.finish(&values);
        Ok(self.program)
    }

    /// Stores the outputs, and only then gives the states their new values.
    fn finish(&mut self, values: &[Option<Formula>]) {
        let mut updates = Vec::new();
        for (role, value) in self
            .graph
            .outputs
            .iter()
            .filter_map(|(role, id)| Some((role, values[id.index()].clone()?)))
        {
            let mut var = self.whole(value);
            let home = if let &Role::State(state) = role {
                Some(self.states[state])
            } else {
                None
            };
            if self.states.contains(&var) && home != Some(*var) {
                var = self.compute(Operand::whole(var).into(), None);
            }
            self.map_if_unmapped(*var);
            match home {
                Some(home) => updates.push((var, home)),
                None => self.program.output(*var),
            }
        }
        self.states
            .clone()
            .into_iter()
            .for_each(|state| self.map_if_unmapped(state));
        for (value, home) in updates.into_iter().filter(|(value, home)| **value != *home) {
            let (tiles, spans) = self
                .program
                .mapping(home)
                .map(|mapping| (mapping.tiles().to_vec(), mapping.shards().collect::<Vec<_>>()))
                .unwrap_or_default();
            let mut set = self.program.compute_set("update state", &tiles);
            set.fetch(Route::spans(*value, spans.clone()), Route::spans(home, spans));
            set.exchange();
        }
    }

    pub fn map_if_unmapped(&mut self, var: Var) {
        if self.program.mapping(var).is_none() {
            self.program.map(var, spread(self.target(), var, 1, usize::MAX));
        }
    }

    /// The formula as a view of a variable, computed now if it has to be.
    pub fn stored(&mut self, formula: Formula) -> Operand {
        self.stored_if(formula, |operand| operand.lookup.is_none())
    }

    pub fn contiguous(&mut self, formula: Formula) -> Operand {
        self.stored_if(formula, |operand| {
            operand.lookup.is_none() && operand.view.is_contiguous()
        })
    }

    pub fn whole(&mut self, formula: Formula) -> Rc<Var> {
        self.stored_if(formula, Operand::is_whole).var
    }

    fn stored_if(&mut self, formula: Formula, is_ready: impl Fn(&Operand) -> bool) -> Operand {
        match formula.as_operand() {
            Some(operand) if is_ready(operand) => operand.clone(),
            _ => Operand::whole(self.compute(formula, None)),
        }
    }

    /// Stores the operands that cannot be brought in blocks of a matrix with `width` columns.
    pub fn fit(&mut self, mut formula: Formula, width: usize) -> Formula {
        for operand in formula
            .operands_mut()
            .filter(|operand| operand.lookup.as_ref().is_some_and(|lookup| lookup.1 != width))
        {
            *operand = self.stored(operand.clone().into());
        }
        formula
    }

    /// As [`Self::fit`], for blocks that are not in order.
    pub fn fit_out_of_order(&mut self, formula: Formula, width: usize) -> Formula {
        if formula.is_positional() {
            self.stored(formula).into()
        } else {
            self.fit(formula, width)
        }
    }

    /// The route to spans of an operand.
    pub fn spans(&mut self, operand: &Operand, spans: impl IntoIterator<Item = std::ops::Range<usize>>) -> Route {
        blocks_of(&mut self.program, operand, 1, crate::plan::grid(spans, 1, 1))
    }
}

/// Whether one node makes every use of this one, as in `x * x`.
fn has_one_user(graph: &Graph, id: NodeId) -> bool {
    graph.nodes[id.index()..]
        .iter()
        .filter(|node| node.inputs.contains(&id))
        .count()
        <= 1
}

/// Whether several nodes use this one, and none is a product, which takes either orientation.
fn is_read_often(graph: &Graph, id: NodeId) -> bool {
    let turns = |node: &Node| matches!(node.op, Op::MatMul | Op::Permute(_)) && node.inputs.contains(&id);
    !has_one_user(graph, id) && !graph.nodes.iter().any(turns)
}
