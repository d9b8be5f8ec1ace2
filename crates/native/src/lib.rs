//! Plain evaluation of a graph on the CPU: the oracle that the device is checked against.
//!
//! It is written to be obviously right, and shares no arithmetic with the device. Each op computes in f64, or in
//! i64 for integers, and rounds once to its own type.

mod audit;
mod bounds;
mod elementwise;
mod jitter;
mod loops;
mod matmul;
mod points;
mod rearrange;
mod scan;
mod segments;
mod sort;
mod tiles;
mod windows;

use zellige_data::{DType, Element, random, with_element};
use zellige_graph::{Check, Error, Graph, Node, NodeId, Op, Origin, Result, Tensor, Type};

pub use audit::{Against, Comparison, Evidence, Verdict};

/// Computes one node from its inputs. Inputs and states have none, and are refused.
pub fn evaluate(origin: &Origin, node: &Node, inputs: &[&Tensor]) -> Result<Tensor> {
    let ty = &node.ty;
    let refuse = |reason| Error::BadArgument {
        op: origin.to_string(),
        reason,
    };
    Ok(match &node.op {
        Op::Input(_) | Op::State(_) => return Err(refuse("the value is only known when the model runs".into())),
        Op::Constant(tensor) => tensor.clone(),
        Op::Iota => Tensor::from_fn(&ty.shape, |position| position as i32),
        &Op::Uniform(stream) => {
            let key = random::key(inputs[0].to_vec::<i64>()[0] as u64, stream);
            Tensor::from_fn(&ty.shape, |position| random::uniform(key, position as u32)).cast(ty.dtype)
        }
        &Op::Unary(function) => elementwise::unary(function, inputs[0]),
        &Op::Binary(function) => elementwise::binary(function, inputs[0], inputs[1], ty),
        Op::Select => rearrange::select(inputs[0], inputs[1], inputs[2]),
        Op::Cast => inputs[0].cast(ty.dtype),
        Op::Reshape | Op::Detach => inputs[0].reshape(&ty.shape)?,
        Op::Permute(_) | Op::Expand | Op::Slice(..) => rearrange::view(&node.op, inputs[0], &ty.shape),
        &Op::Unslice(axis, start, step) => rearrange::unslice(inputs[0], axis, start, step, &ty.shape),
        &Op::Concat(axis) => rearrange::concat(inputs, axis, ty),
        Op::MatMul => matmul::matmul(inputs[0], inputs[1], ty),
        Op::Convolve(convolution) => windows::convolve(convolution, inputs[0], inputs[1], ty),
        Op::MaxPool(windows) => windows::max_pool(windows, inputs[0], node.result, ty),
        Op::Unpool(windows) => rounded(&windows::unpooled(windows, &inputs[0].to_vec(), inputs[1]), ty),
        &Op::Check(rule, argument) => check(origin, rule, argument, inputs[0])?.cast(ty.dtype),
        Op::PtrToIndex => segments::ptr_to_index(inputs[0], &ty.shape),
        Op::Gather(by) => segments::gather(by, inputs[0], inputs[1], &ty.shape),
        Op::Put => rearrange::put(inputs[0], inputs[1], inputs[2]),
        Op::Reduce(reduction, by) => segments::reduce(*reduction, by, inputs, ty),
        Op::Arg(reduction, by) => segments::arg(*reduction, by, inputs, ty),
        Op::Softmax(by) => segments::softmax(by, inputs, false),
        Op::LogSoftmax(by) => segments::softmax(by, inputs, true),
        &Op::Scan(reduction, axis) => scan::scan(reduction, axis, inputs[0]),
        &Op::Sort { axis, descending } => match sort::positions(inputs[0], axis, descending) {
            positions if node.result == 0 => sort::values(inputs[0], axis, &positions),
            positions => positions,
        },
        Op::Fps(clouds, counts) => points::fps(inputs[0], clouds, counts, inputs[1]),
        Op::Neighbors(search) => points::neighbors(inputs[0], inputs[1], search, ty.shape[1]),
        Op::Loop(region) => loops::result(region, node.result, inputs, ty)?,
        Op::Pinned(step) => tiles::result(step, node.result, inputs, ty)?,
        Op::Placeholder => Tensor::zeros(ty.dtype, &ty.shape),
        Op::Custom(op) => match op.0.native(inputs).map_err(refuse)? {
            result if result.ty() == ty => result,
            result => return Err(refuse(format!("the native twin gave {}, not {ty}", result.ty()))),
        },
    })
}

/// Computes the nodes in `wanted`, given a call's inputs and the values of the graph's states.
pub fn run(graph: &Graph, inputs: &[&Tensor], states: &[Tensor], wanted: &[NodeId]) -> Result<Vec<Tensor>> {
    walk(graph, graph.checks(), wanted, |id, operands| match graph[id].op {
        Op::Input(position) => Ok(inputs[position].clone()),
        Op::State(position) => Ok(states[position].clone()),
        _ => evaluate(&graph.origins[graph[id].origin], &graph[id], operands),
    })
}

/// Visits `roots`, `wanted` and what they depend on. It drops each result after its last use, and returns `wanted`.
fn walk<T: Clone>(
    graph: &Graph,
    roots: impl Iterator<Item = NodeId>,
    wanted: &[NodeId],
    mut visit: impl FnMut(NodeId, &[&T]) -> Result<T>,
) -> Result<Vec<T>> {
    let needed = graph.ancestors(roots.chain(wanted.iter().copied()));
    let nodes = || graph.iter().filter(|(id, _)| needed[id.index()]);
    let mut uses = vec![0; graph.nodes.len()];
    for id in nodes().flat_map(|(_, node)| &node.inputs).chain(wanted) {
        uses[id.index()] += 1;
    }

    let mut results: Vec<Option<T>> = vec![None; graph.nodes.len()];
    for (id, node) in nodes() {
        let operands: Vec<&T> = node
            .inputs
            .iter()
            .filter_map(|input| results[input.index()].as_ref())
            .collect();
        results[id.index()] = Some(visit(id, &operands)?).filter(|_| uses[id.index()] > 0);
        for input in &node.inputs {
            uses[input.index()] -= 1;
            results[input.index()].take_if(|_| uses[input.index()] == 0);
        }
    }
    Ok(wanted.iter().filter_map(|id| results[id.index()].clone()).collect())
}

/// Rounds computed values to a tensor of type `ty`.
fn rounded<S: Element>(values: &[S], ty: &Type) -> Tensor {
    with_element!(ty.dtype, T => Tensor::from_fn(&ty.shape, |position| match S::DTYPE {
        DType::F64 => T::from_f64(values[position].to_f64()),
        _ => T::from_i64(values[position].to_i64()),
    }))
}

fn check<'a>(origin: &Origin, rule: Check, argument: &'static str, tensor: &'a Tensor) -> Result<&'a Tensor> {
    let values = tensor.to_vec::<f64>();
    let line = tensor.shape().last().copied().unwrap_or(1);
    let broken = (0..values.len()).find(|&position| match rule {
        Check::Finite => !values[position].is_finite(),
        Check::True => values[position] == 0.0,
        Check::Index {
            limit,
            sorted,
            allows_skip,
        } => {
            !(-f64::from(allows_skip)..limit as f64).contains(&values[position])
                || sorted && position % line > 0 && values[position] < values[position - 1]
        }
    });
    let Some(position) = broken else { return Ok(tensor) };
    let value = with_element!(tensor.dtype(), T => tensor.buffer().elements::<T>()[position].to_string());
    Err(Error::BadValue {
        op: origin.to_string(),
        argument,
        position,
        value,
        reason: rule.complaint(values[position]),
    })
}
