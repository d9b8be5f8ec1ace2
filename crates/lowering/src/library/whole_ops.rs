//! Ops that the library has whole, and that a graph spells out.
//!
//! A graph computes an f16 norm, softmax or activation in f32 and rounds the result. The library stays in f16, so it
//! has no f32 tensor of that size. Each reader of such a node therefore evaluates it again, at the prices of f16.

use zellige_data::{DType, Operation};
use zellige_graph::{Graph, Node, NodeId, Op};

use crate::formula::{Action, Formula, Function};

/// Each stands for one instruction on a vector.
const INSTRUCTIONS: [Operation; 16] = [Operation::Copy; 16];

/// A node of such an op.
#[derive(Clone, Copy)]
pub struct Part {
    /// It is not the op's result, and has no memory.
    pub is_inner: bool,
    /// The instructions for each vector of f16 and of f32, if the op has a vertex of its own.
    vertex: Option<[usize; 2]>,
}

/// These are the counts of the library's estimators. PopTorch has one GELU, whichever form is asked for.
fn vertex_of(graph: &Graph, node: &Node) -> Option<[usize; 2]> {
    let origin = &graph.origins[node.origin];
    let is_repeat = origin.op.starts_with("recomputed ");
    match origin
        .op
        .trim_start_matches("recomputed ")
        .split(' ')
        .next()?
        .trim_end_matches('_')
    {
        "gelu" | "gelu_tanh" | "gelu_backward" => Some([5, 10]),
        "silu" if is_repeat || !origin.backward => Some([5, 11]),
        "silu" | "silu_backward" => Some([9, 15]),
        _ => None,
    }
}

/// Whether a node adds a gradient to its sum or updates a weight. PopART makes each step of those one expression.
pub fn is_of_an_optimizer(graph: &Graph, id: NodeId) -> bool {
    let op = graph.origins[graph[id].origin].op.split(' ').next();
    matches!(op, Some("accumulate" | "mean_gradient" | "loss_scaling" | "update"))
}

pub fn parts(graph: &Graph) -> Vec<Option<Part>> {
    let mut is_read_by_its_op = vec![false; graph.nodes.len()];
    for node in &graph.nodes {
        for input in &node.inputs {
            is_read_by_its_op[input.index()] |= graph.origins[graph[*input].origin] == graph.origins[node.origin];
        }
    }
    graph.roots().for_each(|id| is_read_by_its_op[id.index()] = false);
    let mut parts: Vec<Option<Part>> = Vec::with_capacity(graph.nodes.len());
    for (id, node) in graph.iter() {
        let is_elementwise = matches!(node.op, Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast);
        let keeps_elements = is_elementwise
            || matches!(node.op, Op::Reshape | Op::Detach) && graph.move_of(node).is_none()
            || matches!(node.op, Op::Softmax(_) | Op::LogSoftmax(_)) && node.index().is_none();
        let is_inner = |input: &NodeId| parts[input.index()].is_some_and(|part| part.is_inner);
        let widens = node.op == Op::Cast && graph[node.inputs[0]].ty.dtype == DType::F16 && node.ty.dtype == DType::F32;
        let is_read_by_its_op = is_read_by_its_op[id.index()];
        let vertex = vertex_of(graph, node).filter(|_| is_elementwise);
        let is_part = vertex.is_some() || widens && is_read_by_its_op || node.inputs.iter().any(is_inner);
        parts.push((is_part && keeps_elements).then_some(Part {
            is_inner: is_read_by_its_op && (vertex.is_some() || node.ty.dtype == DType::F32),
            vertex,
        }));
    }
    parts
}

impl Part {
    pub fn price(self, formula: &mut Formula) {
        let dtype = formula.dtype();
        for term in &mut formula.terms {
            match (&term.action, self.vertex) {
                (Action::Apply(Function::Cast, _), _) | (_, Some(_)) => term.price.0 = &[],
                _ if term.price.1 == DType::F32 => term.price.1 = DType::F16,
                _ => {}
            }
        }
        if let Some(counts) = self.vertex.filter(|_| !self.is_inner) {
            formula.terms[0].price = (&INSTRUCTIONS[..counts[usize::from(dtype != DType::F16)]], dtype);
        }
    }
}
