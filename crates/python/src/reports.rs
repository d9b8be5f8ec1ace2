//! What a call cost.

use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use zellige::profile::{Advice, Format, HostWork, Outcome, Remedy};

use crate::error::raised;

/// One of the dataclasses in `zellige._reports`.
fn record<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    py.import("zellige._reports")?.getattr(name)
}

fn activity<'py>(py: Python<'py>, stats: &zellige::Stats) -> PyResult<Bound<'py, PyAny>> {
    let fields = stats
        .activity
        .counts()
        .into_iter()
        .chain([("host_bytes", stats.host_bytes)]);
    record(py, "Activity")?.call((), Some(&fields.into_py_dict(py)?))
}

pub fn stats<'py>(py: Python<'py>, stats: &zellige::Stats, run_seconds: &[f64]) -> PyResult<Bound<'py, PyAny>> {
    let fields = PyDict::new(py);
    fields.set_item("target", &*stats.target)?;
    fields.set_item("chips", stats.chips)?;
    fields.set_item("cycles", stats.cycles)?;
    fields.set_item("supersteps", stats.supersteps)?;
    fields.set_item("tiles_used", stats.tiles_used)?;
    fields.set_item("peak_tile_bytes", stats.peak_tile_bytes)?;
    fields.set_item("chip_seconds", stats.chip_seconds)?;
    fields.set_item("transfer_seconds", stats.transfer_seconds)?;
    fields.set_item("compile_seconds", stats.compile_time.as_secs_f64())?;
    fields.set_item("run_seconds", run_seconds)?;
    fields.set_item("activity", activity(py, stats)?)?;
    fields.set_item("joules", stats.joules)?;
    fields.set_item("square_millimetres", stats.square_millimetres)?;
    fields.set_item("assumed", &stats.assumed)?;
    record(py, "Stats")?.call((), Some(&fields))
}

fn outcome<'py>(py: Python<'py>, outcome: Outcome) -> PyResult<Bound<'py, PyAny>> {
    record(py, "Outcome")?.call1((outcome.cycles, outcome.peak_tile_bytes, outcome.fits))
}

fn remedies<'py>(py: Python<'py>, advice: Option<&Advice>) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let remedy = |remedy: &Remedy| {
        let [before, after] = [outcome(py, remedy.before)?, outcome(py, remedy.after)?];
        record(py, "Remedy")?.call1((&remedy.name, &remedy.line, &remedy.caveat, before, after))
    };
    advice.iter().flat_map(|advice| &advice.remedies).map(remedy).collect()
}

/// Where a call's cycles and memory go. `print` gives a summary, and a notebook shows the whole page.
#[pyclass(frozen, module = "zellige")]
pub struct Profile(pub zellige::profile::Profile);

impl Profile {
    fn written(&self, format: Format) -> PyResult<String> {
        let mut bytes = Vec::new();
        self.0.write(format, &mut bytes)?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

#[pymethods]
impl Profile {
    /// A profile from the text that `json` gives.
    #[new]
    fn new(json: &str) -> PyResult<Self> {
        zellige::profile::Profile::parse(json.as_bytes(), "the profile".as_ref())
            .map(Self)
            .map_err(raised)
    }

    fn __getnewargs__(&self) -> PyResult<(String,)> {
        Ok((self.json()?,))
    }

    /// Whether the model fits in tile memory.
    #[getter]
    fn fits(&self) -> bool {
        self.0.fits()
    }

    /// The cycles of the call, if it ran.
    #[getter]
    fn cycles(&self) -> Option<u64> {
        self.0.cycles()
    }

    /// The energy of the call, if it ran and the target prices it.
    #[getter]
    fn joules(&self) -> Option<f64> {
        self.0.joules
    }

    /// The area of all the chips, if the target prices it.
    #[getter]
    fn square_millimetres(&self) -> Option<f64> {
        self.0.square_millimetres
    }

    /// The remedies that were tried and found to help, the best first.
    #[getter]
    fn advice<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        remedies(py, self.0.advice.as_ref())
    }

    /// If only the default plan fits, the remedies that would make Graphcore's stack fit.
    #[getter]
    fn poplibs_advice<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        remedies(py, self.0.poplibs_advice())
    }

    /// Fit and time under `"best"` and `"poplibs"`. A plan that refuses the model is left out.
    #[getter]
    fn answers<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let plans = PyDict::new(py);
        let answers = self.0.answers.iter();
        for (plan, own) in answers.flat_map(|answers| [("best", answers.best), ("poplibs", answers.poplibs)]) {
            if let Some(own) = own {
                plans.set_item(plan, outcome(py, own)?)?;
            }
        }
        Ok(plans)
    }

    /// What the compiler did to make the model fit, each with the cycles that it added if they are known.
    #[getter]
    fn fitting(&self) -> Vec<(String, Option<i64>)> {
        self.0
            .fitting
            .iter()
            .map(|measure| (measure.name.clone(), measure.cycles))
            .collect()
    }

    /// The places where Python reads the values of tensors. No cycles count what it does with them.
    #[getter]
    fn host_work<'py>(&self, py: Python<'py>) -> PyResult<Vec<Bound<'py, PyAny>>> {
        let place = |work: &HostWork| record(py, "HostWork")?.call1((&work.label, &work.source, work.values));
        self.0.host_work.iter().map(place).collect()
    }

    /// The same profile, with the places that a recording has found.
    fn with_host_work(&self, host_work: Vec<(String, String, u64)>) -> Self {
        let place = |(label, source, values)| HostWork { label, source, values };
        Self(zellige::profile::Profile {
            host_work: host_work.into_iter().map(place).collect(),
            ..self.0.clone()
        })
    }

    /// Writes a page (`.html`), all the data (`.json`) or a Chrome trace (`.trace.json`).
    fn save(&self, path: PathBuf) -> PyResult<()> {
        self.0.save(path).map_err(raised)
    }

    /// This profile and a later one on one page, which has `save` and shows itself in a notebook.
    fn beside(&self, after: &Self) -> SideBySide {
        SideBySide([self.0.clone(), after.0.clone()])
    }

    /// All the data, as `save` writes it to a `.json` file.
    fn json(&self) -> PyResult<String> {
        self.written(Format::Json)
    }

    /// The page, in a frame that keeps its styles and scripts apart from the notebook's.
    fn _repr_html_(&self) -> String {
        self.0.notebook_html()
    }

    fn __repr__(&self) -> String {
        self.0.to_string()
    }
}

/// Two profiles on one page.
#[pyclass(frozen, module = "zellige._native")]
pub struct SideBySide([zellige::profile::Profile; 2]);

impl SideBySide {
    fn page(&self) -> zellige::profile::SideBySide<'_> {
        zellige::profile::SideBySide::new(&self.0[0], &self.0[1])
    }
}

#[pymethods]
impl SideBySide {
    /// Writes the page, whose name must end in `.html`.
    fn save(&self, path: PathBuf) -> PyResult<()> {
        self.page().save(path).map_err(raised)
    }

    fn _repr_html_(&self) -> String {
        self.page().notebook_html()
    }
}
