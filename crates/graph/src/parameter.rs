//! Tensors that outlive a call.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::tracer::{call, emit, with_tracer};
use crate::{Error, Op, Result, Role, Tensor, Value};

/// A named tensor that stays on the device between calls, such as a weight. Clones are the same parameter.
#[derive(Clone, Debug)]
pub struct Parameter(Arc<(String, Mutex<Tensor>)>);

impl Parameter {
    /// A parameter with its first value, which fixes its type.
    pub fn new(name: impl Into<String>, value: Tensor) -> Self {
        Self(Arc::new((name.into(), Mutex::new(value))))
    }

    /// The name that checkpoints and reports use.
    pub fn name(&self) -> &str {
        &self.0.0
    }

    fn lock(&self) -> MutexGuard<'_, Tensor> {
        self.0.1.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Reads the current value.
    pub fn get(&self) -> Tensor {
        self.lock().clone()
    }

    /// Replaces the value with another of the same type.
    pub fn set(&self, value: Tensor) -> Result<()> {
        let mut current = self.lock();
        if current.ty() != value.ty() {
            let reason = format!("the parameter is {}, and cannot be set to {}", current.ty(), value.ty());
            return Err(Error::BadArgument {
                op: self.name().into(),
                reason,
            });
        }
        *current = value;
        Ok(())
    }

    /// The parameter inside a model, as it is when a call starts.
    #[track_caller]
    pub fn value(&self) -> Value {
        self.traced().unwrap_or_else(|| {
            let position = with_tracer(|tracer| {
                tracer.graph.states.push(self.clone());
                tracer.graph.states.len() - 1
            });
            call("parameter", || emit(Op::State(position), &[], self.get().ty().clone()))
        })
    }

    /// The parameter inside a model, if the model has used it.
    pub fn traced(&self) -> Option<Value> {
        with_tracer(|tracer| {
            let op = Op::State(self.position(&tracer.graph.states)?);
            tracer
                .graph
                .iter()
                .find(|(_, node)| node.op == op)
                .map(|(id, _)| tracer.value(id))
        })
    }

    /// Inside a model, gives the parameter the value that it has once the call has succeeded.
    #[track_caller]
    pub fn assign(&self, next: Value) {
        let current = self.value();
        call("assign", || {
            crate::tracer::ensure!(
                current.ty() == next.ty(),
                "{} is {}, not {}",
                self.name(),
                current.ty(),
                next.ty()
            );
        });
        if let Op::State(position) = current.node().op {
            crate::output(Role::State(position), next);
        }
    }

    fn position(&self, among: &[Self]) -> Option<usize> {
        among.iter().position(|other| Arc::ptr_eq(&self.0, &other.0))
    }
}
