//! Ops that users define.

use std::any::Any;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::Arc;

use crate::gradient::Backward;
use crate::tracer::{call, emit, ensure, refuse};
use crate::{Op, Tensor, Type, Value};

/// What the graph needs to know about a user's op. The back end finds its tile program through [`Any`].
pub trait Definition: Any + Send + Sync {
    /// The op's name.
    fn name(&self) -> &'static str;
    /// The type of the result, or why the inputs are refused.
    fn output(&self, inputs: &[Type]) -> Result<Type, String>;
    /// The result, computed on the host.
    fn native(&self, inputs: &[&Tensor]) -> Result<Tensor, String>;
    /// The gradient of the input at `position`, if the op has one.
    fn gradient(&self, inputs: &[Value], output: Value, upstream: Value, position: usize) -> Option<Value>;
}

/// A user's op in a graph.
#[derive(Clone)]
pub struct Custom(pub Arc<dyn Definition>);

impl Custom {
    pub(super) fn gradient(&self, node: &Backward<'_>, position: usize) -> Value {
        let gradient = self.0.gradient(node.inputs, node.output, node.upstream, position);
        let gradient = gradient.unwrap_or_else(|| refuse(format!("input {position} has no gradient rule; detach it")));
        let expected = node.inputs[position].ty();
        ensure!(
            gradient.ty() == expected,
            "the gradient of input {position} is {}, not {expected}",
            gradient.ty()
        );
        gradient
    }
}

impl PartialEq for Custom {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Custom {}

impl Hash for Custom {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).cast::<()>().hash(state);
    }
}

impl fmt::Debug for Custom {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.name())
    }
}

/// Calls a user's op.
#[track_caller]
pub fn custom(op: Custom, inputs: &[Value]) -> Value {
    call(op.0.name(), || {
        let types: Vec<Type> = inputs.iter().map(|input| input.ty()).collect();
        let ty = op.0.output(&types).unwrap_or_else(|reason| refuse(reason));
        emit(Op::Custom(op), inputs, ty)
    })
}
