//! Softmax, whose axes depend on the opset.

use zellige_graph::{Value, call, ensure};

/// ONNX's `Softmax`. Before opset 13 the default axis is 1, and all axes from it on form one group.
#[track_caller]
pub fn onnx_softmax(src: Value, opset: i64, axis: Option<isize>) -> Value {
    call("onnx_softmax", || by_opset(src, opset, axis, Value::softmax))
}

/// ONNX's `LogSoftmax`, with the axes of [`onnx_softmax`].
#[track_caller]
pub fn onnx_log_softmax(src: Value, opset: i64, axis: Option<isize>) -> Value {
    call("onnx_log_softmax", || by_opset(src, opset, axis, Value::log_softmax))
}

fn by_opset(src: Value, opset: i64, axis: Option<isize>, normalize: fn(Value, isize) -> Value) -> Value {
    ensure!(opset >= 1, "opset is {opset}, which is not positive");
    if opset >= 13 {
        normalize(src, axis.unwrap_or(-1))
    } else {
        normalize(src.flatten(axis.unwrap_or(1)), -1).reshape(&src.shape())
    }
}
