//! Traces: a whole model at once, or op by op for an importer that another language drives.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use zellige_data::Numerics;

use crate::ops::advancing_seed;
use crate::tracer::{TRACERS, Tracer, attempt, call, emit, with_tracer};
use crate::{Graph, Node, Op, Origin, Parameter, Result, Tensor, Type, Value};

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
    /// The most bytes that a composite may give to one of its own tensors, if it can work in blocks. Without a limit,
    /// it never does.
    pub scratch_bytes: Option<usize>,
    /// A recurrent layer multiplies the inputs of all its steps before its loop, and not one step's in each trip.
    pub hoists_products: bool,
}

/// A graph that is being recorded. Between uses it belongs to no thread, and its [`Value`]s stay valid.
pub struct Trace {
    /// The thread has it while the trace is entered.
    tracer: Option<Tracer>,
}

impl Trace {
    /// An empty trace.
    pub fn begin(options: TraceOptions) -> Self {
        Self::resume(Graph::default(), options)
    }

    /// A trace that adds to a finished graph, whose results [`outputs`](crate::outputs) gives.
    pub fn resume(mut graph: Graph, options: TraceOptions) -> Self {
        graph.seed = graph.seed.or_else(|| options.seed.clone());
        Self {
            tracer: Some(Tracer::new(graph, options)),
        }
    }

    /// Adds an input. Its value is only read where it decides a shape, and the graph's guards record that.
    #[track_caller]
    pub fn input(&mut self, ty: Type, host_value: Option<Tensor>) -> Result<Value> {
        self.enter(|| input(ty, host_value))
    }

    /// Runs `part`, which may call ops. After a refusal the trace goes on, with the nodes made before it.
    pub fn enter<R>(&mut self, part: impl FnOnce() -> R) -> Result<R> {
        TRACERS.with_borrow_mut(|tracers| tracers.extend(self.tracer.take()));
        let outcome = catch_unwind(AssertUnwindSafe(|| attempt(part)));
        self.tracer = TRACERS.with_borrow_mut(Vec::pop);
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Sets the graph's f16 modes. Stochastic rounding draws from the trace's seed.
    pub fn set_numerics(&mut self, numerics: Numerics) -> Result<()> {
        self.enter(|| {
            let seed = numerics
                .stochastic_rounding
                .then(|| call("stochastic_rounding", advancing_seed));
            let rounding_seed = seed.and_then(Value::state);
            with_tracer(|tracer| {
                tracer.graph.numerics = numerics;
                tracer.graph.rounding_seed = rounding_seed;
            });
        })
    }

    /// The graph of what was called, with the results that [`output`](crate::output) marked.
    pub fn finish(self) -> Graph {
        self.tracer.expect("a trace that is entered is borrowed").graph
    }
}

/// As [`Trace::input`], inside the trace.
#[track_caller]
pub fn input(ty: Type, host_value: Option<Tensor>) -> Value {
    call("input", || {
        if let Some(value) = &host_value {
            crate::ensure!(*value.ty() == ty, "the value is {}, not {ty}", value.ty());
        }
        let position = with_tracer(|tracer| tracer.graph.inputs.len());
        let value = emit(Op::Input(position), &[], ty.clone());
        with_tracer(|tracer| {
            tracer.graph.inputs.push(ty);
            tracer.host.push(host_value);
        });
        value
    })
}

/// Runs `model` on symbolic inputs and returns the graph of what it called.
pub fn trace(inputs: &[(Type, Option<Tensor>)], options: TraceOptions, model: impl FnOnce(&[Value])) -> Result<Graph> {
    let mut trace = Trace::begin(options);
    let inputs = inputs.iter().map(|(ty, value)| trace.input(ty.clone(), value.clone()));
    let inputs = inputs.collect::<Result<Vec<_>>>()?;
    trace.enter(|| model(&inputs))?;
    let graph = trace.finish();
    graph.verify("tracing")?;
    Ok(graph)
}
