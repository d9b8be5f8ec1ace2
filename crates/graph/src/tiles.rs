//! Tile programs: steps whose author has chosen the tiles.
//!
//! A sharded value has a position along its first axis for each of its tiles. A vertex is traced like any other part of
//! a model, on placeholders for one tile's shards, and then lifted into a graph of its own. These ops have no gradient
//! rule: an importer traces the gradient as one more vertex.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use zellige_data::DType;

use crate::passes::{Context, Optimized, inputs_of, optimize, rewrite_by_id};
use crate::tracer::{call, emit, emit_result, ensure, fail, on_behalf_of, refuse, with_tracer};
use crate::{Graph, Node, NodeId, Op, Result, Role, Trace, Type, Value, input, output};

/// One step on some tiles.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Pinned {
    /// The tile of each shard of its results, counted within the chips that the step runs on.
    pub tiles: Arc<[usize]>,
    /// What each does.
    pub task: Task,
}

/// What the tiles of a [`Pinned`] step do.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Task {
    /// Each gets this position along the first axis of the input.
    Fetch(Arc<[usize]>),
    /// Each runs a vertex on its own shard of every input. The op has a result for each of the vertex's.
    Run(#[serde(with = "crate::portable::shared")] Arc<Vertex>),
}

/// A function of one tile's shards.
#[derive(Serialize, Deserialize)]
pub struct Vertex {
    /// The name that profiles show.
    pub name: String,
    /// What it computes.
    pub body: Graph,
}

impl PartialEq for Vertex {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name && self.body.nodes == other.body.nodes && self.body.outputs == other.body.outputs
    }
}

impl Eq for Vertex {}

impl Hash for Vertex {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (&self.name, self.body.nodes.len()).hash(state);
    }
}

impl fmt::Debug for Pinned {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.vertex().map_or("fetch", |vertex| &vertex.name);
        write!(f, "{name} on {} tiles", self.tiles.len())
    }
}

impl Pinned {
    /// The vertex, unless the step only moves data.
    pub fn vertex(&self) -> Option<&Vertex> {
        match &self.task {
            Task::Fetch(_) => None,
            Task::Run(vertex) => Some(vertex),
        }
    }

    fn sharded(&self, dtype: DType, shape: &[usize]) -> Type {
        Type::new(dtype, &[&[self.tiles.len()], shape].concat())
    }

    /// The type of one result, if the step takes these inputs.
    pub(crate) fn result_type(&self, inputs: &[&Type], result: usize) -> Option<Type> {
        match (&self.task, inputs) {
            (Task::Fetch(sources), [whole]) => {
                let (&rows, row) = whole.shape.split_first()?;
                let has_sources = sources.len() == self.tiles.len() && sources.iter().all(|&source| source < rows);
                has_sources.then(|| self.sharded(whole.dtype, row))
            }
            (Task::Fetch(_), _) => None,
            (Task::Run(vertex), _) => {
                let body = &vertex.body;
                let taken = body.inputs.iter().map(|own| self.sharded(own.dtype, &own.shape));
                let own = &body[body.outputs.get(result)?.1].ty;
                (taken.eq(inputs.iter().copied().cloned())).then(|| self.sharded(own.dtype, &own.shape))
            }
        }
    }

    fn emit(&self, result: usize, inputs: &[Value]) -> Value {
        let types: Vec<Type> = inputs.iter().map(|input| input.ty()).collect();
        let ty = self.result_type(&types.iter().collect::<Vec<_>>(), result);
        let ty = ty.unwrap_or_else(|| refuse("some tile has no shard to take".into()));
        emit_result(Op::Pinned(self.clone()), result, inputs, ty)
    }
}

/// Puts position `sources[i]` of the first axis on `tiles[i]`.
#[track_caller]
pub fn fetch(whole: Value, sources: &[usize], tiles: &[usize]) -> Value {
    let step = Pinned {
        tiles: tiles.into(),
        task: Task::Fetch(sources.into()),
    };
    call("fetch", || step.emit(0, &[whole]))
}

/// The tiles of a sharded value. A view of one is sharded too, if each of its shards comes from one of that value's.
pub fn tiles_of(value: Value) -> Option<Vec<usize>> {
    let node = value.node();
    if let Op::Pinned(step) = &node.op {
        return Some(step.tiles.to_vec());
    }
    let count = *node.ty.shape.first().filter(|_| node.op.is_view())?;
    let tiles = tiles_of(Value::of(node.inputs[0]))?;
    match &node.op {
        &Op::Slice(0, start, step) => {
            let positions = (0..count as isize).map(|nth| start.wrapping_add_signed(nth * step));
            Some(positions.map(|position| tiles[position]).collect())
        }
        Op::Permute(order) if order[0] != 0 => None,
        _ => (count == tiles.len()).then_some(tiles),
    }
}

/// A vertex that is being traced. It can be opened again once it is closed, for another vertex that needs some of the
/// first one's values, as a gradient does. That one computes them again.
pub struct Tracing {
    tiles: Arc<[usize]>,
    /// The first node since it was opened.
    first: usize,
    /// For each placeholder, the sharded value that it stands for.
    shards: HashMap<NodeId, Value>,
    /// The nodes that were called while it was open.
    nodes: BTreeMap<NodeId, Node>,
    /// Those that differ from tile to tile. They mean nothing in the trace around it.
    varying: HashSet<NodeId>,
}

impl Tracing {
    /// A vertex for the tiles that all these values lie on.
    #[track_caller]
    pub fn on_tiles_of(shards: &[Value]) -> Self {
        call("map", || {
            let of_argument = |(position, &shards): (usize, &Value)| {
                let advice = "shard it, or slice a sharded tensor without joining its first axis to another";
                tiles_of(shards).unwrap_or_else(|| refuse(format!("argument {position} is not on tiles; {advice}")))
            };
            let all: Vec<Vec<usize>> = shards.iter().enumerate().map(of_argument).collect();
            let first = all.first().unwrap_or_else(|| refuse("there are no shards".into()));
            for (position, own) in all.iter().enumerate() {
                if let Some((nth, (tile, wanted))) = own.iter().zip(first).enumerate().find(|(_, (a, b))| a != b) {
                    refuse(format!(
                        "shard {nth} of argument {position} is on tile {tile}, but that of argument 0 is on tile \
                         {wanted}; gather it there first"
                    ));
                }
            }
            Self {
                tiles: first[..].into(),
                first: 0,
                shards: HashMap::new(),
                nodes: BTreeMap::new(),
                varying: HashSet::new(),
            }
        })
    }

    /// The tiles that it runs on.
    pub fn tiles(&self) -> &[usize] {
        &self.tiles
    }

    /// One tile's shard of each value. The ops that are called up to [`close`](Self::close) are the vertex's.
    #[track_caller]
    pub fn open(&mut self, shards: &[Value]) -> Vec<Value> {
        self.first = with_tracer(|tracer| tracer.graph.nodes.len());
        let own = |&shards: &Value| {
            let ty = shards.ty();
            ensure!(
                ty.shape.first() == Some(&self.tiles.len()),
                "{ty} has no shard for each of {} tiles",
                self.tiles.len()
            );
            let own = emit(Op::Placeholder, &[], Type::new(ty.dtype, &ty.shape[1..])).snapshot();
            self.shards.insert(own.id(), shards.snapshot());
            self.varying.insert(own.id());
            own
        };
        call("map", || shards.iter().map(own).collect())
    }

    /// Gives each result of all tiles. Any other value that the vertex reads is sent to every tile.
    #[track_caller]
    pub fn close(&mut self, name: &str, results: &[Value]) -> Vec<Value> {
        call("map", || {
            let results: Vec<NodeId> = results.iter().map(|result| result.id()).collect();
            let checks = self.take_nodes();
            let (needed, taken) = self.needed_for(results.iter().copied().chain(checks));
            let everywhere = |id| fetch(Value::of(id).unsqueeze(0), &vec![0; self.tiles.len()], &self.tiles);
            let sharded = |&id: &NodeId| self.shards.get(&id).copied().unwrap_or_else(|| everywhere(id));
            let inputs: Vec<Value> = taken.iter().map(sharded).collect();
            let vertex = Vertex {
                name: name.into(),
                body: self.lifted(&needed, &taken, &results),
            };
            let step = Pinned {
                tiles: self.tiles.clone(),
                task: Task::Run(vertex.into()),
            };
            (0..results.len()).map(|result| step.emit(result, &inputs)).collect()
        })
    }

    /// Takes over the nodes since it was opened, and returns those that can fail.
    fn take_nodes(&mut self) -> Vec<NodeId> {
        let mut checks = Vec::new();
        with_tracer(|tracer| {
            for (index, node) in tracer.graph.nodes.iter_mut().enumerate().skip(self.first) {
                let id = NodeId(index as u32);
                if matches!(node.op, Op::Input(_) | Op::State(_)) || self.shards.contains_key(&id) {
                    continue;
                }
                self.nodes.insert(id, node.clone());
                if node.inputs.iter().any(|input| self.varying.contains(input)) {
                    checks.extend(node.op.can_fail().then_some(id));
                    self.varying.insert(id);
                    node.op = Op::Placeholder;
                    node.inputs.clear();
                }
            }
        });
        checks
    }

    /// Its own nodes that some others need, and the values that those read.
    fn needed_for(&self, roots: impl Iterator<Item = NodeId>) -> (BTreeSet<NodeId>, BTreeSet<NodeId>) {
        let mut needed = BTreeSet::new();
        let mut taken = BTreeSet::new();
        let mut pending: Vec<NodeId> = roots.collect();
        while let Some(id) = pending.pop() {
            let Some(node) = self.nodes.get(&id) else {
                taken.insert(id);
                continue;
            };
            ensure!(
                !matches!(node.op, Op::Uniform(_)),
                "a vertex would draw the same random numbers on every tile; draw them outside it, and shard them"
            );
            ensure!(
                !matches!(node.op, Op::Pinned(_)),
                "a vertex sees only its own tile, so it cannot shard, gather or map"
            );
            if needed.insert(id) {
                pending.extend(&node.inputs);
            }
        }
        (needed, taken)
    }

    fn lifted(&self, needed: &BTreeSet<NodeId>, taken: &BTreeSet<NodeId>, results: &[NodeId]) -> Graph {
        let types: Vec<Type> = taken.iter().map(|&id| Value::of(id).ty()).collect();
        let (mut trace, origin) = with_tracer(|tracer| {
            let empty = Graph {
                origins: tracer.graph.origins.clone(),
                ..Graph::default()
            };
            let origin = tracer.origin.expect("the vertex is closed inside a call");
            (Trace::resume(empty, tracer.options.clone()), origin)
        });
        let traced = trace.enter(|| {
            let inputs = types.into_iter().map(|ty| on_behalf_of(origin, || input(ty, None)));
            let mut values: HashMap<NodeId, Value> = taken.iter().copied().zip(inputs).collect();
            for (id, node) in needed.iter().map(|id| (*id, &self.nodes[id])) {
                let inputs: Vec<Value> = node.inputs.iter().map(|input| values[input]).collect();
                let copy = || emit_result(node.op.clone(), node.result, &inputs, node.ty.clone());
                values.insert(id, on_behalf_of(node.origin, copy));
            }
            for (position, id) in results.iter().enumerate() {
                output(Role::Result(position), values[id]);
            }
        });
        traced.unwrap_or_else(|error| fail(error));
        trace.finish()
    }
}

/// Runs the passes on each vertex.
pub(crate) fn optimize_vertices(graph: &Graph, context: &Context) -> Result<Optimized> {
    let mut optimized: HashMap<&Pinned, Pinned> = HashMap::new();
    rewrite_by_id(graph, context, |id, values| {
        let node = &graph[id];
        let Op::Pinned(step) = &node.op else { return None };
        let vertex = step.vertex()?;
        let after_passes = || {
            let mut body = vertex.body.clone();
            body.numerics = graph.numerics;
            ensure!(
                !body.numerics.stochastic_rounding || body.nodes.iter().all(|node| node.ty.dtype != DType::F16),
                "a vertex cannot round to f16 stochastically"
            );
            let vertex = Vertex {
                name: vertex.name.clone(),
                body: optimize(&body, &Context { parts: 1, ..*context })
                    .unwrap_or_else(|error| fail(error))
                    .graph,
            };
            Pinned {
                tiles: step.tiles.clone(),
                task: Task::Run(vertex.into()),
            }
        };
        let step = optimized.entry(step).or_insert_with(after_passes);
        Some(step.emit(node.result, &inputs_of(node, values)))
    })
}
