//! A checked ONNX graph, and how it is traced.

use std::collections::HashMap;

use zellige_data::DType;
use zellige_graph::{Error, Parameter, Tensor, Value, attempt, fail, scope};

use crate::ops::{Args, Kernel, ensure, literal};

/// The value of each ONNX name so far.
pub type Values<'a> = HashMap<&'a str, Value>;

/// A model's graph, or a branch of an `If`. Every name in it is given before it is used.
#[derive(Default)]
pub struct Program {
    pub initializers: Vec<(String, Tensor)>,
    pub steps: Vec<Step>,
    pub outputs: Vec<String>,
}

/// One node. An empty name stands for an input or output that is left out.
pub struct Step {
    pub name: String,
    pub op: String,
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    pub action: Action,
}

pub enum Action {
    Apply(Kernel),
    If { then: Program, otherwise: Program },
}

impl Program {
    /// Traces the steps. Given `values` and `parameters` take the place of the initialisers with their names.
    pub fn trace<'a>(&'a self, mut values: Values<'a>, parameters: &[Parameter]) -> Vec<Value> {
        for (name, tensor) in &self.initializers {
            if values.contains_key(&**name) {
                continue;
            }
            let parameter = parameters.iter().find(|parameter| parameter.name() == name);
            let value = scope(name, || parameter.map_or_else(|| literal(tensor), Parameter::value));
            bind(&mut values, name, value);
        }
        for step in &self.steps {
            let results = scope(&step.name, || step.trace(&values));
            for (name, value) in step.outputs.iter().zip(results).filter(|(name, _)| !name.is_empty()) {
                bind(&mut values, name, value);
            }
        }
        self.outputs.iter().map(|name| values[&**name]).collect()
    }
}

/// A model that is called twice in one trace leaves its names with the first call.
fn bind<'a>(values: &mut Values<'a>, name: &'a str, value: Value) {
    values.insert(
        name,
        if Value::find(name).is_none() {
            value.alias(name)
        } else {
            value
        },
    );
}

impl Step {
    fn trace<'a>(&'a self, values: &Values<'a>) -> Vec<Value> {
        let args = Args(
            self.inputs
                .iter()
                .map(|name| (!name.is_empty()).then(|| values[&**name]))
                .collect(),
        );
        match &self.action {
            Action::Apply(kernel) => self.blamed(|| {
                let results = kernel(&args);
                ensure!(
                    results.len() == self.outputs.len(),
                    "it gives {} outputs, not {}",
                    results.len(),
                    self.outputs.len()
                );
                results
            }),
            Action::If { then, otherwise } => {
                let branch = if self.blamed(|| is_true(args[0])) {
                    then
                } else {
                    otherwise
                };
                branch.trace(values.clone(), &[])
            }
        }
    }

    /// Puts this node's name on a refusal, in place of the graph op that it happens to be written with.
    fn blamed<R>(&self, part: impl FnOnce() -> R) -> R {
        attempt(part).unwrap_or_else(|mut error| {
            if let Error::BadArgument { op, .. } | Error::TooLarge { op, .. } = &mut error {
                *op = format!("{} in {}", self.op, self.name);
            }
            fail(error)
        })
    }
}

fn is_true(condition: Value) -> bool {
    let ty = condition.ty();
    ensure!(
        ty.dtype == DType::Bool && ty.elements() == 1,
        "the condition is {ty}, but must be one bool"
    );
    condition.to_constant().buffer()[0] != 0
}
