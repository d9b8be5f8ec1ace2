//! Rewrites that turn a traced graph into the form that lowering takes. The graph is verified after each.

mod cleanup;
mod fold;
mod labels;
mod linear;
mod normalize;
mod partition;
mod patterns;
mod row_updates;
mod rows;
mod scatter;
mod simplify;
mod softmax;
mod tables;
mod wrapping;

use std::borrow::Cow;

use cleanup::{common_subexpressions, dead_code};
use labels::{compare_labels, skip_one_hot_sums};
use linear::{multiply_earlier, multiply_later};
use scatter::{remove_index_expansion, remove_zeros_output};
use wrapping::remove_index_wrapping;

use crate::tracer::{emit_result, on_behalf_of};
use crate::{Error, Evaluator, Graph, Node, NodeId, Op, Result, Trace, TraceOptions, Value, output};

/// The optional passes. Turning one off changes cycles and memory, and results only by rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Passes {
    /// Drop the zeros that a `scatter_add` without `out` is traced with.
    pub remove_zeros_output: bool,
    /// Move whole rows by an index that was expanded over them.
    pub remove_index_expansion: bool,
    /// Compute what depends on constants alone at compile time.
    pub fold_constants: bool,
    /// Compute equal nodes once.
    pub common_subexpressions: bool,
    /// Drop work that changes no value, such as multiplying by one, or wrapping an index that cannot be negative.
    pub simplify: bool,
    /// Find each line's label by a comparison and not by an index, which makes `cross_entropy` cheap.
    pub compare_labels: bool,
    /// Move a linear layer across a gather, sum or mean, to the side where it costs less.
    pub move_products: bool,
    /// Number the nodes of a constant graph so that neighbours share a tile.
    pub partition_graphs: bool,
    /// Drop nodes that no output needs.
    pub dead_code: bool,
    /// Run a softmax, mean, logsumexp or std as one reduction, not as several primitives, and find a softmax that is
    /// spelled out.
    pub fuse_composites: bool,
    /// Run chains of elementwise ops, and the gathers that feed them, inside the vertex that needs their result.
    pub fuse_elementwise: bool,
    /// Write an elementwise result over an operand that is not needed again.
    pub in_place: bool,
}

impl Passes {
    /// Every optional pass on, or every one off.
    pub const fn all(on: bool) -> Self {
        Self {
            remove_zeros_output: on,
            remove_index_expansion: on,
            fold_constants: on,
            common_subexpressions: on,
            simplify: on,
            compare_labels: on,
            move_products: on,
            partition_graphs: on,
            dead_code: on,
            fuse_composites: on,
            fuse_elementwise: on,
            in_place: on,
        }
    }
}

impl Default for Passes {
    fn default() -> Self {
        Self::all(true)
    }
}

/// What a pass may ask about its surroundings.
#[derive(Clone, Copy)]
pub struct Context {
    /// The optional passes that are on.
    pub passes: Passes,
    /// The memories that the rows of a tensor are spread over.
    pub parts: usize,
    /// Computes constants.
    pub evaluate: Evaluator,
}

/// A graph after some passes.
#[derive(Clone, Debug)]
pub struct Optimized {
    /// The graph.
    pub graph: Graph,
    /// For each node before the passes, the node that has the same type and value, if any.
    pub node_of: Vec<Option<NodeId>>,
}

impl Optimized {
    /// Takes the result of one more rewrite of its graph.
    pub fn then(&mut self, next: Self) {
        for id in &mut self.node_of {
            *id = id.and_then(|id| next.node_of[id.index()]);
        }
        self.graph = next.graph;
    }
}

type Pass = fn(&Graph, &Context) -> Result<Optimized>;

/// Runs the passes. Afterwards every indexed op moves whole rows of a matrix by a column of keys, reductions are
/// in a type of at least 32 bits, and there is no `out` and no [`Op::Arg`].
pub fn optimize(traced: &Graph, context: &Context) -> Result<Optimized> {
    let on = context.passes;
    let step = |name, is_on: bool, pass: Pass| is_on.then_some((name, pass));
    let merge = step("common_subexpressions", on.common_subexpressions, common_subexpressions);
    let simplify = step("simplify", on.simplify, simplify::run);
    let prune = step("dead_code", on.dead_code, dead_code);
    let fold = step("fold_constants", on.fold_constants, fold::run);
    let has_loops = traced.nodes.iter().any(|node| matches!(node.op, Op::Loop(_)));
    let loops = step("loops", has_loops, crate::loops::prune);
    let seeks_softmax = on.fuse_composites && softmax::may_apply(traced);
    let has_pinned = traced.nodes.iter().any(|node| matches!(node.op, Op::Pinned(_)));
    let updates_rows = on.simplify && row_updates::may_apply(traced);
    if let Some(id) = escaped(traced) {
        return Err(Error::BadArgument {
            op: traced.origins[traced[id].origin].to_string(),
            reason: "a value from within a loop or a vertex is used outside it; carry, stack or return it".into(),
        });
    }
    let pipeline = [
        loops,
        // A backward loop has now let go of the stacks that it does not read.
        loops,
        step("vertices", has_pinned, crate::tiles::optimize_vertices),
        step("remove_zeros_output", on.remove_zeros_output, remove_zeros_output),
        step(
            "remove_index_expansion",
            on.remove_index_expansion,
            remove_index_expansion,
        ),
        prune,
        step("normalize", true, normalize::run),
        merge.filter(|_| seeks_softmax),
        step("recognise_softmax", seeks_softmax, softmax::run),
        step("compare_labels", on.compare_labels, compare_labels),
        step("rows", true, rows::run),
        merge,
        simplify,
        fold,
        simplify,
        merge,
        step("remove_index_wrapping", on.simplify, remove_index_wrapping),
        step("skip_one_hot_sums", on.compare_labels, skip_one_hot_sums),
        merge,
        prune,
        step("join_row_sums", on.simplify, tables::join_row_sums),
        prune,
        step("multiply_earlier", on.move_products, multiply_earlier),
        prune,
        step("multiply_later", on.move_products, multiply_later),
        merge,
        prune,
        step("update_rows", updates_rows, row_updates::run),
        prune.filter(|_| updates_rows),
    ];
    let mut graph = Cow::Borrowed(traced);
    let mut node_of: Vec<_> = traced.iter().map(|(id, _)| Some(id)).collect();
    run_all(&pipeline, &mut graph, &mut node_of, context)?;
    if partition::may_apply(&graph, context) {
        let partition = step("partition_graphs", true, partition::run);
        run_all(
            &[partition, prune, simplify, fold, merge, prune],
            &mut graph,
            &mut node_of,
            context,
        )?;
    }
    Ok(Optimized {
        graph: graph.into_owned(),
        node_of,
    })
}

fn run_all(
    passes: &[Option<(&'static str, Pass)>],
    graph: &mut Cow<'_, Graph>,
    node_of: &mut [Option<NodeId>],
    context: &Context,
) -> Result<()> {
    for &(name, pass) in passes.iter().flatten() {
        let next = pass(graph, context)?;
        next.graph.verify(name)?;
        tracing::trace!("pass {name}: {} nodes to {}", graph.nodes.len(), next.graph.nodes.len());
        for id in &mut *node_of {
            *id = id.and_then(|id| next.node_of[id.index()]);
        }
        *graph = Cow::Owned(next.graph);
    }
    Ok(())
}

/// A value of a loop's body that the graph around it needs.
fn escaped(graph: &Graph) -> Option<NodeId> {
    let is_live = graph.ancestors(graph.roots());
    let mut live = graph.iter().filter(|(id, _)| is_live[id.index()]);
    live.find(|(_, node)| node.op == Op::Placeholder).map(|(id, _)| id)
}

/// Builds a new graph, node by node. `replace` gets each node with its inputs in the new graph, and returns what
/// takes its place, or nothing to keep it.
fn rewrite(
    graph: &Graph,
    context: &Context,
    mut replace: impl FnMut(&Node, &[Value]) -> Option<Value>,
) -> Result<Optimized> {
    rewrite_by_id(graph, context, |id, values| {
        replace(&graph[id], &inputs_of(&graph[id], values))
    })
}

/// As [`rewrite`], for a pass that reaches past a node's inputs. `replace` gets the new values of all earlier nodes.
pub(crate) fn rewrite_by_id(
    graph: &Graph,
    context: &Context,
    mut replace: impl FnMut(NodeId, &[Value]) -> Option<Value>,
) -> Result<Optimized> {
    let options = TraceOptions {
        evaluate: context.evaluate,
        training: false,
        seed: None,
        scratch_bytes: None,
        hoists_products: true,
    };
    let mut trace = Trace::resume(graph.without_nodes(), options);
    let node_of = trace.enter(|| {
        let mut values: Vec<Value> = Vec::with_capacity(graph.nodes.len());
        for (id, node) in graph.iter() {
            let rewritten = || replace(id, &values).unwrap_or_else(|| copy(node, &inputs_of(node, &values)));
            values.push(on_behalf_of(node.origin, rewritten));
        }
        for (role, id) in &graph.outputs {
            output(role.clone(), values[id.index()]);
        }
        values.iter().map(|value| Some(value.id())).collect()
    })?;
    Ok(Optimized {
        graph: trace.finish(),
        node_of,
    })
}

pub(crate) fn inputs_of(node: &Node, values: &[Value]) -> Vec<Value> {
    node.inputs.iter().map(|input| values[input.index()]).collect()
}

/// The node with other inputs.
fn copy(node: &Node, inputs: &[Value]) -> Value {
    emit_result(node.op.clone(), node.result, inputs, node.ty.clone())
}

impl Graph {
    pub(crate) fn without_nodes(&self) -> Self {
        Self {
            nodes: Vec::with_capacity(self.nodes.len()),
            outputs: Vec::new(),
            inputs: self.inputs.clone(),
            states: self.states.clone(),
            origins: self.origins.clone(),
            guards: self.guards.clone(),
            seed: self.seed.clone(),
            numerics: self.numerics,
            rounding_seed: self.rounding_seed,
        }
    }
}
