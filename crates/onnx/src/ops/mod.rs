//! The supported ops. Each has a rule, which reads a node's attributes at load and returns a kernel that traces it.

mod args;
mod create;
mod index;
mod math;
mod reduce;
mod shape;
mod slice;

use zellige_graph::Value;
use zellige_graph::ops::where_;

pub(crate) use args::ensure;
pub use args::{Args, refuse};
pub use create::literal;

use crate::error::Problem;
use crate::node::Node;
use crate::{onnx_log_softmax, onnx_softmax};

/// Traces one node.
pub type Kernel = Box<dyn Fn(&Args) -> Vec<Value> + Send + Sync>;

/// What a rule returns.
type Built = Result<Kernel, Problem>;

type Rule = fn(&mut Node<'_, '_>) -> Built;

/// Any number of inputs, none of which may be left out.
const MANY: usize = usize::MAX;

/// Each op with the oldest opset whose rules still hold in opset 11, the least and most inputs, and its rule.
const OPS: &[(&str, i64, [usize; 2], Rule)] = &[
    ("Abs", 6, [1, 1], |_| single(|x| x[0].abs())),
    ("Add", 7, [2, 2], |_| single(|x| x[0] + x[1])),
    ("Cast", 6, [1, 1], math::cast),
    ("Clip", 11, [1, 3], |_| single(math::clip)),
    ("Concat", 4, [1, MANY], shape::concat),
    ("Constant", 1, [0, 0], create::constant),
    ("ConstantOfShape", 9, [1, 1], create::constant_of_shape),
    ("Div", 7, [2, 2], |_| single(|x| x[0] / x[1])),
    ("Elu", 6, [1, 1], |node| math::activation(node, 1.0, Value::elu)),
    ("Equal", 7, [2, 2], |_| single(|x| x[0].eq(x[1]))),
    ("Exp", 6, [1, 1], |_| single(|x| x[0].exp())),
    ("Expand", 8, [2, 2], |_| single(shape::expand)),
    ("Flatten", 1, [1, 1], shape::flatten),
    ("Gather", 1, [2, 2], index::gather),
    ("GatherElements", 11, [2, 2], index::gather_elements),
    ("Gemm", 7, [2, 3], math::gemm),
    ("Greater", 7, [2, 2], |_| single(|x| x[0].gt(x[1]))),
    ("Identity", 1, [1, 1], |_| single(|x| x[0])),
    ("LeakyRelu", 6, [1, 1], |node| {
        math::activation(node, 0.01, Value::leaky_relu)
    }),
    ("Less", 7, [2, 2], |_| single(|x| x[0].lt(x[1]))),
    ("Log", 6, [1, 1], |_| single(|x| x[0].log())),
    ("LogSoftmax", 1, [1, 1], |node| reduce::softmax(node, onnx_log_softmax)),
    ("MatMul", 1, [2, 2], |_| single(|x| x[0].matmul(x[1]))),
    ("Max", 6, [1, MANY], |_| {
        single(|x| x.all().skip(1).fold(x[0], Value::maximum))
    }),
    ("Min", 6, [1, MANY], |_| {
        single(|x| x.all().skip(1).fold(x[0], Value::minimum))
    }),
    ("Mul", 7, [2, 2], |_| single(|x| x[0] * x[1])),
    ("Neg", 6, [1, 1], |_| single(|x| -x[0])),
    ("NonZero", 9, [1, 1], |_| single(create::non_zero)),
    ("Not", 1, [1, 1], |_| single(|x| !x[0])),
    ("Pow", 7, [2, 2], |_| single(math::pow)),
    ("Range", 11, [3, 3], create::range),
    ("Reciprocal", 6, [1, 1], |_| single(|x| x[0].reciprocal())),
    ("ReduceL2", 1, [1, 2], |node| reduce::along_axes(node, 18, reduce::l2)),
    ("ReduceMax", 1, [1, 2], |node| reduce::along_axes(node, 18, reduce::max)),
    ("ReduceMean", 1, [1, 2], |node| {
        reduce::along_axes(node, 18, reduce::mean)
    }),
    ("ReduceMin", 1, [1, 2], |node| reduce::along_axes(node, 18, reduce::min)),
    ("ReduceSum", 1, [1, 2], |node| reduce::along_axes(node, 13, Value::sum)),
    ("Relu", 6, [1, 1], |_| single(|x| x[0].relu())),
    ("Reshape", 5, [2, 2], shape::reshape),
    ("ScatterElements", 11, [3, 3], index::scatter_elements),
    ("Shape", 1, [1, 1], create::shape),
    ("Sigmoid", 6, [1, 1], |_| single(|x| x[0].sigmoid())),
    ("Size", 1, [1, 1], |_| single(create::size)),
    ("Slice", 10, [3, 5], |_| single(slice::slice)),
    ("Softmax", 1, [1, 1], |node| reduce::softmax(node, onnx_softmax)),
    ("Split", 2, [1, 2], slice::split),
    ("Sqrt", 6, [1, 1], |_| single(|x| x[0].sqrt())),
    ("Squeeze", 1, [1, 2], shape::squeeze),
    ("Sub", 7, [2, 2], |_| single(|x| x[0] - x[1])),
    ("Tanh", 6, [1, 1], |_| single(|x| x[0].tanh())),
    ("Cos", 7, [1, 1], |_| single(|x| x[0].cos())),
    ("Tile", 6, [2, 2], |_| single(shape::tile)),
    ("Transpose", 1, [1, 1], shape::transpose),
    ("Unsqueeze", 1, [1, 2], shape::unsqueeze),
    ("Where", 9, [3, 3], |_| single(|x| where_(x[0], x[1], x[2]))),
];

/// Applies the rule for a node's op.
pub fn kernel(node: &mut Node<'_, '_>) -> Built {
    let op = &node.proto.op_type;
    match OPS.iter().find(|known| known.0 == op) {
        None => Err(Problem::Unsupported(format!("the op {op}"))),
        Some(&(_, oldest, ..)) if node.opset < oldest => {
            Err(Problem::Unsupported(format!("the op {op} before opset {oldest}")))
        }
        Some(&(.., [least, most], rule)) => {
            node.check_inputs(
                if most == MANY {
                    least.max(node.proto.input.len())
                } else {
                    least
                },
                most,
            )?;
            rule(node)
        }
    }
}

/// The kernel of an op with one output.
fn single(trace: impl Fn(&Args) -> Value + Send + Sync + 'static) -> Built {
    Ok(Box::new(move |args| vec![trace(args)]))
}
