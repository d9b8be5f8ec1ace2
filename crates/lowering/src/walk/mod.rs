//! The walk over some graphs, which gives each node a formula and decides when one is stored.

mod loops;
mod moves;
mod nodes;
mod outputs;
mod readers;
mod sample;
mod stages;

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use zellige_graph::fitting::live_bytes;
use zellige_graph::{Evaluator, Graph, Grouping, NodeId, Op, Origin, Parameter, Role, Type};
use zellige_machine::{Mapping, OpInfo, Program, Var};

pub use readers::Readers;
pub use sample::Sample;
use sample::Sampler;
use stages::{Phases, Stages};

use crate::builder::{Builder, Ceilings, Need};
use crate::formula::{Action, Formula, Operand, Owner, Random, StoredKeys};
use crate::library::whole_ops::{self, Part};
use crate::ops::elementwise::store;
use crate::ops::index::{Bounds, Index, to_keys};
use crate::planning::Chip;
use crate::{Error, Settings, Stored};

/// A formula is stored once it has this many terms, which bounds its operands and registers.
const MOST_TERMS: usize = 20;
/// However full the tiles are expected to be, a step may plan for this part of one, or of what they would have to hold.
const LEAST_ROOM: usize = 32;
/// The part of a tile that is left for tables, vertex state and tensors that lie unevenly.
const RESERVE: usize = 8;

/// How a walk treats memory.
pub struct Memory<'a> {
    /// Variables are spread evenly, and memory comes before fusion.
    pub is_tight: bool,
    /// For the ops in which an earlier plan overflowed, the most that they may need now.
    pub ceilings: &'a Ceilings,
    /// The states that lie in streaming memory.
    pub streamed: &'a HashSet<Parameter>,
}

pub struct Lowered {
    pub program: Program,
    pub states: Vec<Parameter>,
    /// For each graph and each of its nodes.
    pub stored: Vec<Vec<Option<Stored>>>,
    /// Some step would have been quicker with more room.
    pub is_cramped: bool,
    /// Some step has no plan that could fit beside the live tensors.
    pub is_overdrawn: bool,
    pub needs: Vec<Need>,
    pub is_planned: bool,
}

impl Lowered {
    /// A program that only stands for this many graphs.
    pub fn unplanned(program: Program, graphs: usize) -> Self {
        Self {
            program,
            states: Vec::new(),
            stored: vec![Vec::new(); graphs],
            is_cramped: true,
            is_overdrawn: true,
            needs: Vec::new(),
            is_planned: false,
        }
    }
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

pub fn lower(
    graphs: &[&Graph],
    settings: &Settings,
    memory: &Memory<'_>,
    evaluate: Evaluator,
    after_node: &dyn Fn() -> Result<(), Error>,
) -> Result<Lowered, Error> {
    let mut program = Program::new(settings.target.clone());
    let mut stages = Stages::declare(graphs.first().copied(), &mut program, settings.execution)?;
    let target = if program.stages().is_empty() {
        settings.target.clone()
    } else {
        settings.target.one_chip()
    };
    let mut builder = Builder::new(
        Chip::new(&target, settings, memory.is_tight),
        program,
        memory.ceilings.clone(),
    );
    let on_tiles = |states: &mut dyn Iterator<Item = &Parameter>| -> usize {
        states
            .filter(|state| !memory.streamed.contains(state))
            .map(|state| state.ty().bytes())
            .sum()
    };
    let all_states = on_tiles(
        &mut graphs
            .iter()
            .flat_map(|graph| &graph.states)
            .collect::<HashSet<_>>()
            .into_iter(),
    );
    let mut residents: HashMap<Parameter, Var> = HashMap::new();
    let mut states = Vec::new();
    let mut stored = Vec::new();
    for (nth, graph) in graphs.iter().enumerate() {
        if nth > 0 {
            builder.program().start_section();
        }
        let resident = |state: &Parameter| {
            *residents.entry(state.clone()).or_insert_with(|| {
                states.push(state.clone());
                let ty = state.ty();
                let var = builder
                    .program()
                    .resident(&format!("{} {ty}", state.name()), ty.dtype, ty.elements());
                if settings.passing.contains(state) {
                    builder.program().lend_to_first_section(var);
                }
                if memory.streamed.contains(state) {
                    builder.program().map(var, Mapping::streamed(ty.elements()));
                }
                var
            })
        };
        let own_states: Vec<Var> = graph.states.iter().map(resident).collect();
        let counted: usize = graph
            .nodes
            .iter()
            .filter(|node| matches!(node.op, Op::State(_)))
            .map(|node| node.ty.bytes())
            .sum();
        let phases = stages.phases(graph);
        let fits_by_itself = settings.plan.repertoire().habits().fits_by_itself;
        let room = |(node, live): (usize, usize)| {
            let asked = settings.memory_proportions.get(&stages.chip_of(&phases, node));
            if let Some(share) = asked.filter(|_| !fits_by_itself) {
                return (share * target.tile_bytes as f64) as usize;
            }
            let taken = (live + all_states).saturating_sub(counted) / settings.target.tiles;
            let least = taken.max(target.tile_bytes) / LEAST_ROOM;
            (target.tile_bytes - target.tile_bytes / RESERVE)
                .saturating_sub(taken)
                .max(least)
        };
        builder.start_graph(graph.numerics);
        let scope = Scope {
            inputs: declare_inputs(&mut builder, graph),
            rounding_seed: graph.rounding_seed.map(|state| own_states[state]),
            states: own_states,
            rooms: live_bytes(graph, settings.chips())
                .into_iter()
                .enumerate()
                .map(room)
                .collect(),
            phases,
            fuses: builder.chip().passes.fuse_elementwise,
        };
        let guesses = nth == 0 && builder.chip().habits.guesses_at_indices;
        let mut walk = Walk::new(&mut builder, graph, scope);
        walk.sampler = Sampler::new(graph, &settings.sample, evaluate).filter(|_| guesses);
        stored.push(walk.run(after_node)?);
    }
    states.iter().for_each(|state| builder.spread(residents[state], 1));
    let is_cramped = builder.chip().is_cramped();
    let is_overdrawn = builder.overdrawn() > target.tile_bytes / RESERVE;
    let (program, needs) = builder.finish();
    Ok(Lowered {
        is_cramped,
        is_overdrawn,
        needs,
        is_planned: true,
        program,
        states,
        stored,
    })
}

fn declare_inputs(builder: &mut Builder<'_>, graph: &Graph) -> Vec<Formula> {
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
    let declare = |(ty, label): (&Type, String)| {
        builder
            .program()
            .input(&format!("{label} {ty}"), ty.dtype, ty.elements())
            .into()
    };
    graph.inputs.iter().zip(labels).map(declare).collect()
}

/// Whether storing it could free memory.
fn is_smaller_than_its_operands(formula: &Formula) -> bool {
    let bytes = |operand: &Operand| operand.var.elements().min(operand.view.len()) * operand.var.dtype().size();
    let held = formula.operands().filter(|operand| operand.lookup.is_none()).map(bytes);
    2 * held.sum::<usize>() > 3 * formula.elements * formula.dtype().size()
}

/// What a node is, before anything has needed its elements.
#[derive(Clone)]
enum Value {
    Formula(Formula),
    /// The index that some bounds stand for.
    Bounds(Bounds),
    /// The rows of a sum whose one user gives it back to those rows.
    Members(Formula),
    /// An activation that has a copy in streaming memory. Its one user fetches that.
    Away {
        was: Operand,
        copy: Var,
    },
}

/// What a graph is given: a whole one by the program, or a body by its loop.
struct Scope {
    inputs: Vec<Formula>,
    states: Vec<Var>,
    rounding_seed: Option<Var>,
    phases: Phases,
    /// For each node, the bytes of a tile that the live tensors leave free.
    rooms: Vec<usize>,
    /// Elementwise ops run inside the vertex that needs their result.
    fuses: bool,
}

struct Walk<'w, 'a> {
    builder: &'w mut Builder<'a>,
    graph: &'w Graph,
    readers: Readers,
    /// For each node, its place in an op that the plan has whole. It is empty if the plan has none.
    parts: Vec<Option<Part>>,
    uses_left: Vec<usize>,
    values: Vec<Option<Value>>,
    scope: Scope,
    /// For the nodes that are a state's next value, that state.
    homes: HashMap<NodeId, Var>,
    /// For each stage, the indices that its chip has prepared.
    indices: HashMap<(usize, NodeId, Grouping), Rc<Index>>,
    /// Nothing in a loop, whose indices differ from trip to trip.
    sampler: Option<Sampler<'w>>,
    /// For each stage, index and number of rows: the keys that have been checked, and whether they are sorted.
    guessed: HashMap<(usize, NodeId, usize), (StoredKeys, bool)>,
    /// The results of each op that has several.
    siblings: HashMap<(Op, Vec<NodeId>), Vec<Formula>>,
    stored: Vec<Option<Stored>>,
}

impl<'w, 'a> Walk<'w, 'a> {
    fn new(builder: &'w mut Builder<'a>, graph: &'w Graph, scope: Scope) -> Self {
        let home = |(role, id): &(Role, NodeId)| {
            if let &Role::State(state) = role {
                Some((*id, scope.states[state]))
            } else {
                None
            }
        };
        let readers = Readers::of(graph);
        let has_whole_ops = builder.chip().habits.has_whole_ops;
        Self {
            parts: if has_whole_ops {
                whole_ops::parts(graph)
            } else {
                Vec::new()
            },
            builder,
            graph,
            uses_left: readers.uses(),
            readers,
            values: vec![None; graph.nodes.len()],
            homes: graph.outputs.iter().filter_map(home).collect(),
            scope,
            indices: HashMap::new(),
            sampler: None,
            guessed: HashMap::new(),
            siblings: HashMap::new(),
            stored: vec![None; graph.nodes.len()],
        }
    }

    fn visit_nodes(&mut self, after_node: &dyn Fn() -> Result<(), Error>) -> Result<(), Error> {
        let graph = self.graph;
        let mut ops = HashMap::new();
        for (id, node) in graph.iter() {
            let origin = &graph.origins[node.origin];
            let op = *ops
                .entry(node.origin)
                .or_insert_with(|| self.builder.op_for(describe(origin)));
            self.builder.set_room(self.scope.rooms[id.index()]);
            let owner = Owner {
                node: id,
                name: format!("{origin} {}", node.ty).into(),
                op,
            };
            self.builder.work_for(Some(owner.clone()));
            self.enter_phase_of(id);
            let mut value = self.node(id, node)?;
            if let Value::Formula(formula) = value {
                value = Value::Formula(self.settle(formula, owner));
            }
            for input in &node.inputs {
                self.uses_left[input.index()] -= 1;
                self.values[input.index()].take_if(|_| self.uses_left[input.index()] == 0);
            }
            self.values[id.index()] = Some(value).filter(|_| self.uses_left[id.index()] > 0);
            after_node()?;
        }
        Ok(())
    }

    fn run(mut self, after_node: &dyn Fn() -> Result<(), Error>) -> Result<Vec<Option<Stored>>, Error> {
        self.visit_nodes(after_node)?;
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
        if let Some(seed) = self.scope.rounding_seed {
            // The streams of the model's own random numbers count up from 1.
            formula = formula.rounded_by(Random {
                seed,
                offset: 0,
                stream: !(id.index() as u64),
            });
        }
        formula.owner.get_or_insert(owner);
        self.part(id).inspect(|part| part.price(&mut formula));
        let chip = self.builder.chip();
        let fuses = self.scope.fuses;
        let is_free = match formula.as_action() {
            Some(Action::Splat(_)) => true,
            Some(Action::Load(operand)) if operand.lookup.is_some() => fuses,
            // A state's next value is stored in any case, and this frees what it repeats.
            Some(Action::Load(operand))
                if self.homes.contains_key(&id) && operand.elements() > operand.var.elements() =>
            {
                false
            }
            // A transposition costs a piece for each element, which is worth paying only once.
            Some(Action::Load(operand)) => !operand.is_transposed() || !self.readers.is_read_often(id),
            Some(Action::Positions(_, None)) => fuses,
            Some(Action::Positions(_, Some(_)) | Action::Apply(..)) | None => false,
        };
        let hoards = chip.is_tight && self.readers.is_read_late(id) && is_smaller_than_its_operands(&formula);
        let fuses = fuses
            || chip.habits.has_scaled_add && self.readers.is_within_scaled_add(id)
            || chip.habits.has_whole_ops && whole_ops::is_of_an_optimizer(self.graph, id);
        let is_left_to_reader = fuses && !hoards && formula.terms.len() < MOST_TERMS && self.readers.has_one_user(id);
        let is_inner = self.is_inner(id) && formula.terms.len() < MOST_TERMS;
        if !is_free && !is_left_to_reader && !is_inner {
            self.builder.set_home(self.homes.get(&id).copied());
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

    fn part(&self, id: NodeId) -> Option<Part> {
        self.parts.get(id.index()).copied().flatten()
    }

    /// Whether each of its readers evaluates it, however many they are.
    fn is_inner(&self, id: NodeId) -> bool {
        self.part(id).is_some_and(|part| part.is_inner)
    }

    fn formula(&mut self, id: NodeId) -> Formula {
        let formula = self.formula_where_it_is(id);
        self.brought_here(id, formula)
    }

    fn formula_where_it_is(&mut self, id: NodeId) -> Formula {
        match self.values[id.index()]
            .clone()
            .expect("a node is kept until its last use")
        {
            Value::Formula(formula) | Value::Members(formula) => formula,
            Value::Away { .. } => unreachable!("it is fetched first"),
            Value::Bounds(bounds) => {
                let keys = to_keys(self.builder, &bounds);
                let keys = Formula::from(store(self.builder, keys));
                self.values[id.index()] = Some(Value::Formula(keys.clone()));
                keys
            }
        }
    }
}
