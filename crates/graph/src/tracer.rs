//! Records the ops that a model calls.
//!
//! The trace in progress belongs to the thread. A refusal unwinds to [`trace`] without running the panic hook,
//! and comes out of it as an ordinary error.

use std::cell::RefCell;
use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, Location, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicU32, Ordering};

use zellige_data::MAX_ELEMENTS;

use crate::{Error, Graph, Node, NodeId, Op, Origin, Parameter, Result, Role, Tensor, Type, Value};

/// Computes one node of a graph on the host, to fold constants.
pub type Evaluator = fn(&Origin, &Node, &[&Tensor]) -> Result<Tensor>;

/// What a trace needs besides the model.
#[derive(Clone)]
pub struct TraceOptions {
    /// Computes values that are known at compile time.
    pub evaluate: Evaluator,
    /// Whether layers such as dropout act as in training.
    pub training: bool,
    /// The i64 scalar that random ops draw from, and advance on each call.
    pub seed: Option<Parameter>,
}

pub(crate) struct Tracer {
    pub id: u32,
    pub graph: Graph,
    pub options: TraceOptions,
    /// The inputs' values, where the caller has them.
    pub host: Vec<Option<Tensor>>,
    /// The call that new nodes belong to.
    pub origin: Option<usize>,
    /// For each tensor that was passed as `out`, the result that took its place.
    pub overwritten: HashMap<NodeId, NodeId>,
    pub names: Vec<(String, NodeId)>,
    pub random_streams: u64,
    scopes: Vec<(String, &'static Location<'static>)>,
}

thread_local! {
    static TRACERS: RefCell<Vec<Tracer>> = const { RefCell::new(Vec::new()) };
}

pub(crate) fn with_tracer<R>(action: impl FnOnce(&mut Tracer) -> R) -> R {
    TRACERS.with_borrow_mut(|tracers| action(tracers.last_mut().expect("ops can only be called inside a model")))
}

/// Runs `model` on symbolic inputs and returns the graph of what it called. It marks results with [`output`].
///
/// An input's value is only read where it decides a shape, and the graph's guards record that.
pub fn trace(inputs: &[(Type, Option<Tensor>)], options: TraceOptions, model: impl FnOnce(&[Value])) -> Result<Graph> {
    let (types, host): (Vec<_>, _) = inputs.iter().cloned().unzip();
    let graph = record(
        Graph {
            inputs: types.clone(),
            ..Graph::default()
        },
        options,
        host,
        || {
            let input = |(position, ty)| call("input", || emit(Op::Input(position), &[], ty));
            model(&types.into_iter().enumerate().map(input).collect::<Vec<_>>());
        },
    )?;
    graph.verify("tracing").map(|()| graph)
}

/// Adds to `graph` the nodes that `build` emits.
pub(crate) fn record(
    graph: Graph,
    options: TraceOptions,
    host: Vec<Option<Tensor>>,
    build: impl FnOnce(),
) -> Result<Graph> {
    static NEXT_ID: AtomicU32 = AtomicU32::new(0);
    let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
    let (overwritten, names, scopes) = Default::default();
    let tracer = Tracer {
        id,
        graph,
        options,
        host,
        origin: None,
        overwritten,
        names,
        random_streams: 0,
        scopes,
    };
    TRACERS.with_borrow_mut(|tracers| tracers.push(tracer));
    let outcome = catch_unwind(AssertUnwindSafe(|| attempt(build)));
    let graph = TRACERS
        .with_borrow_mut(Vec::pop)
        .map(|tracer| tracer.graph)
        .unwrap_or_default();
    outcome.unwrap_or_else(|panic| resume_unwind(panic)).map(|()| graph)
}

/// Ends the trace with an error.
pub fn fail(error: Error) -> ! {
    resume_unwind(Box::new(error))
}

/// Runs part of a model, and returns an op's refusal instead of ending the trace with it.
pub fn attempt<R>(part: impl FnOnce() -> R) -> Result<R> {
    let (origin, depth) = with_tracer(|tracer| (tracer.origin, tracer.scopes.len()));
    catch_unwind(AssertUnwindSafe(part)).map_err(|payload| {
        with_tracer(|tracer| {
            tracer.origin = origin;
            tracer.scopes.truncate(depth);
        });
        *payload.downcast::<Error>().unwrap_or_else(|panic| resume_unwind(panic))
    })
}

/// Names the ops that `part` calls, for errors and profiles. Scopes nest.
#[track_caller]
pub fn scope<R>(name: &str, part: impl FnOnce() -> R) -> R {
    scope_at(Location::caller(), name, part)
}

/// As [`scope`], for ops that another line of the user's asked for.
pub fn scope_at<R>(source: &'static Location<'static>, name: &str, part: impl FnOnce() -> R) -> R {
    with_tracer(|tracer| tracer.scopes.push((name.into(), source)));
    let result = part();
    with_tracer(|tracer| tracer.scopes.pop());
    result
}

/// Whether the model that is being traced is a training model.
pub fn is_training() -> bool {
    with_tracer(|tracer| tracer.options.training)
}

/// Makes a value an output of the graph, in place of any other with that role.
pub fn output(role: Role, value: Value) {
    let id = value.id();
    with_tracer(|tracer| {
        tracer.graph.outputs.retain(|(other, _)| *other != role);
        tracer.graph.outputs.push((role, id));
    });
}

/// Whether a value has been passed to an op as `out`.
pub fn overwritten(value: Value) -> bool {
    value.id() != value.first_id()
}

/// Attributes the nodes that `build` emits to the caller's line, unless this is part of another op.
#[track_caller]
pub(crate) fn call<R>(op: &'static str, build: impl FnOnce() -> R) -> R {
    let source = Location::caller();
    let origin = with_tracer(|tracer| {
        tracer.origin.unwrap_or_else(|| {
            let label = tracer
                .scopes
                .iter()
                .map(|scope| &scope.0[..])
                .collect::<Vec<_>>()
                .join("/");
            // A layer's ops are put down to the line that called the layer, unless they are in that same file.
            let source = tracer
                .scopes
                .first()
                .map(|scope| scope.1)
                .filter(|outer| outer.file() != source.file())
                .unwrap_or(source);
            tracer.graph.origins.push(Origin {
                op,
                label,
                source,
                backward: false,
            });
            tracer.graph.origins.len() - 1
        })
    });
    on_behalf_of(origin, build)
}

pub(crate) fn on_behalf_of<R>(origin: usize, build: impl FnOnce() -> R) -> R {
    let outer = with_tracer(|tracer| tracer.origin.replace(origin));
    let result = build();
    with_tracer(|tracer| tracer.origin = outer);
    result
}

pub(crate) fn current_op() -> String {
    with_tracer(|tracer| {
        tracer
            .origin
            .map_or("model".into(), |origin| tracer.graph.origins[origin].to_string())
    })
}

pub(crate) fn emit(op: Op, inputs: &[Value], ty: Type) -> Value {
    // An empty tensor is held to the limit too, so that its strides cannot overflow.
    if ty
        .shape
        .iter()
        .fold(1, |count: usize, &size| count.saturating_mul(size.max(1)))
        > MAX_ELEMENTS
    {
        fail(Error::TooLarge {
            op: current_op(),
            result: ty,
        });
    }
    let inputs = inputs.iter().map(|input| input.id()).collect();
    with_tracer(|tracer| {
        let origin = tracer.origin.expect("every op is inside a call");
        tracer.graph.nodes.push(Node { op, inputs, ty, origin });
        tracer.value(NodeId(tracer.graph.nodes.len() as u32 - 1))
    })
}

pub(crate) fn refuse(reason: String) -> ! {
    fail(Error::BadArgument {
        op: current_op(),
        reason,
    })
}

/// Refuses the current op unless a condition holds.
macro_rules! ensure {
    ($condition:expr, $($reason:tt)*) => {
        let holds: bool = $condition;
        if !holds {
            $crate::tracer::refuse(format!($($reason)*));
        }
    };
}
pub(crate) use ensure;
