//! Rewrites that turn a traced graph into the form that lowering takes. The graph is verified after each.

mod cleanup;
mod decompose;
mod fold;
mod normalize;
mod rows;
mod scatter;

use crate::tracer::{emit, on_behalf_of, record};
use crate::{Evaluator, Graph, Node, Result, TraceOptions, Value, output};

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
    /// Drop nodes that no output needs.
    pub dead_code: bool,
    /// Run a softmax, mean, logsumexp or std as one reduction, not as several primitives.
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
    /// The back end can bring the members of a segment together by an index that is only known at run time.
    pub sorts_at_run_time: bool,
    /// Computes constants.
    pub evaluate: Evaluator,
}

type Pass = fn(&Graph, &Context) -> Result<Graph>;

/// Runs the passes. Afterwards every indexed op moves whole rows of a matrix by a column of keys, reductions are
/// in a type of at least 32 bits, and there is no `out` and no [`Op::Arg`](crate::Op::Arg).
pub fn optimize(traced: &Graph, context: &Context) -> Result<Graph> {
    let on = context.passes;
    let pipeline: [(&'static str, bool, Pass); 10] = [
        (
            "remove_zeros_output",
            on.remove_zeros_output,
            scatter::remove_zeros_output,
        ),
        (
            "remove_index_expansion",
            on.remove_index_expansion,
            scatter::remove_index_expansion,
        ),
        ("dead_code", on.dead_code, cleanup::dead_code),
        ("normalize", true, normalize::run),
        ("rows", true, rows::run),
        (
            "common_subexpressions",
            on.common_subexpressions,
            cleanup::common_subexpressions,
        ),
        ("fold_constants", on.fold_constants, fold::run),
        ("decompose", true, decompose::run),
        (
            "common_subexpressions",
            on.common_subexpressions,
            cleanup::common_subexpressions,
        ),
        ("dead_code", on.dead_code, cleanup::dead_code),
    ];
    let mut graph = traced.clone();
    for (name, _, pass) in pipeline.into_iter().filter(|pass| pass.1) {
        let before = graph.nodes.len();
        graph = pass(&graph, context)?;
        graph.verify(name)?;
        tracing::trace!("pass {name}: {before} nodes to {}", graph.nodes.len());
    }
    Ok(graph)
}

/// Builds a new graph, node by node. `replace` gets each node with its inputs in the new graph, and returns what
/// takes its place, or nothing to keep it.
fn rewrite(
    graph: &Graph,
    context: &Context,
    mut replace: impl FnMut(&Node, &[Value]) -> Option<Value>,
) -> Result<Graph> {
    let empty = Graph {
        nodes: Vec::new(),
        outputs: Vec::new(),
        ..graph.clone()
    };
    record(
        empty,
        TraceOptions {
            evaluate: context.evaluate,
            training: false,
            seed: None,
        },
        Vec::new(),
        || {
            let mut values: Vec<Value> = Vec::with_capacity(graph.nodes.len());
            for node in &graph.nodes {
                let inputs: Vec<Value> = node.inputs.iter().map(|input| values[input.index()]).collect();
                values.push(on_behalf_of(node.origin, || {
                    replace(node, &inputs).unwrap_or_else(|| copy(node, &inputs))
                }));
            }
            graph
                .outputs
                .iter()
                .for_each(|(role, id)| output(role.clone(), values[id.index()]));
        },
    )
}

/// The node with other inputs.
fn copy(node: &Node, inputs: &[Value]) -> Value {
    emit(node.op.clone(), inputs, node.ty.clone())
}
