//! Advice for a Python model, which is captured again for each remedy that needs it.

use std::sync::OnceLock;

use pyo3::prelude::*;
use pyo3::types::PyDict;
use zellige::Plan;
use zellige::advice::{self, Retrace, Subject};
use zellige::profile::Language;

use crate::error::raised;
use crate::executable::Graph;
use crate::interrupt::interruptibly;
use crate::reports::Profile;
use crate::settings::Settings;

/// The fields of `zellige._advice.Trial`.
#[derive(FromPyObject)]
pub struct Trial<'py> {
    graph: Bound<'py, Graph>,
    settings: Bound<'py, Settings>,
    inputs: Vec<Bound<'py, PyAny>>,
    fill: Bound<'py, PyAny>,
}

impl Trial<'_> {
    fn ready(self, may_run: bool) -> PyResult<advice::Trial> {
        if may_run {
            self.fill.call0()?;
        }
        self.lent()
    }

    fn lent(self) -> PyResult<advice::Trial> {
        let graph = self.graph.get();
        let options = self.settings.get().options.clone();
        let inputs = graph.lent(self.inputs, options.parts().map_err(raised)?)?;
        Ok(advice::Trial {
            traced: graph.traced.clone(),
            options,
            inputs: inputs.into_iter().collect(),
        })
    }
}

/// A `zellige._advice.Subject`.
struct Model {
    subject: Py<PyAny>,
    /// For each input of the graph, the argument of `forward` that it is in.
    arguments: Vec<Option<String>>,
    layers: Option<String>,
    may_run: bool,
    /// What a capture raised other than a refusal, such as Ctrl-C.
    raised: OnceLock<PyErr>,
}

impl Model {
    fn new(subject: &Bound<'_, PyAny>, may_run: bool) -> PyResult<(Self, advice::Trial)> {
        let model = Self {
            subject: subject.clone().unbind(),
            arguments: subject.getattr("arguments")?.extract()?,
            layers: subject.getattr("layers")?.extract()?,
            may_run,
            raised: OnceLock::new(),
        };
        Ok((model, subject.getattr("trial")?.extract::<Trial<'_>>()?.ready(may_run)?))
    }

    fn captured(&self, py: Python<'_>, changes: &[Retrace]) -> PyResult<Option<advice::Trial>> {
        let named = PyDict::new(py);
        for change in changes {
            match change {
                Retrace::Constants(inputs) => named.set_item("constants", inputs),
                Retrace::BoundSizes => named.set_item("bound_sizes", true),
                Retrace::Half => named.set_item("half", true),
                Retrace::Checkpoints => named.set_item("checkpoints", true),
                Retrace::DeviceIterations(parts) => named.set_item("device_iterations", parts),
                Retrace::GradientAccumulation(parts) => named.set_item("gradient_accumulation", parts),
                Retrace::Plan(Plan::Best) => named.set_item("plan", "best"),
                Retrace::Plan(Plan::Poplibs) => named.set_item("plan", "poplibs"),
            }?;
        }
        self.subject
            .bind(py)
            .call_method("changed", (), Some(&named))?
            .extract::<Option<Trial<'_>>>()?
            .map(|trial| trial.ready(self.may_run))
            .transpose()
    }
}

impl Subject for Model {
    fn language(&self) -> Language {
        Language::Python
    }

    fn argument(&self, input: usize) -> Option<String> {
        self.arguments.get(input)?.clone()
    }

    fn layers(&self) -> Option<String> {
        self.layers.clone()
    }

    fn retraced(&self, changes: &[Retrace]) -> Option<advice::Trial> {
        if self.raised.get().is_some() {
            return None;
        }
        Python::attach(|py| self.captured(py, changes))
            .map_err(|error| self.raised.set(error))
            .ok()?
    }
}

/// The profile with its advice.
#[pyfunction]
pub fn advised(py: Python<'_>, profile: &Profile, subject: &Bound<'_, PyAny>) -> PyResult<Profile> {
    let (model, trial) = Model::new(subject, advice::may_run(&profile.0))?;
    let advised = interruptibly(py, || Ok(advice::advised(profile.0.clone(), &trial, &model)))?;
    model.raised.into_inner().map_or(Ok(Profile(advised)), Err)
}

/// The text that ends a refusal.
#[pyfunction]
pub fn remedies(py: Python<'_>, needed: usize, subject: &Bound<'_, PyAny>) -> PyResult<String> {
    let (model, trial) = Model::new(subject, false)?;
    let text = interruptibly(py, || Ok(advice::remedies(needed, &trial, &model)))?;
    model.raised.into_inner().map_or(Ok(text), Err)
}
