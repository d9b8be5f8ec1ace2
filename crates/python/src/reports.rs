//! What a call cost.

use std::path::PathBuf;

use pyo3::prelude::*;
use zellige::profile::Format;

use crate::advice::Remedy;
use crate::error::raised;

/// What a call cost on its target.
#[pyclass(frozen, get_all, module = "zellige")]
#[derive(Clone, Debug)]
pub struct Stats {
    target: String,
    chips: usize,
    cycles: u64,
    supersteps: u64,
    tiles_used: usize,
    peak_tile_bytes: usize,
    chip_seconds: f64,
    transfer_seconds: f64,
    compile_seconds: f64,
    run_seconds: Vec<f64>,
}

impl Stats {
    pub fn new(stats: &zellige::Stats, run_seconds: f64) -> Self {
        Self {
            target: stats.target.to_string(),
            chips: stats.chips,
            cycles: stats.cycles,
            supersteps: stats.supersteps,
            tiles_used: stats.tiles_used,
            peak_tile_bytes: stats.peak_tile_bytes,
            chip_seconds: stats.chip_seconds,
            transfer_seconds: stats.transfer_seconds,
            compile_seconds: stats.compile_time.as_secs_f64(),
            run_seconds: vec![run_seconds],
        }
    }
}

#[pymethods]
impl Stats {
    fn __repr__(&self) -> String {
        format!("{self:?}")
    }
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

    /// The remedies that were tried and found to help, the best first.
    #[getter]
    fn advice(&self) -> Vec<Remedy> {
        self.0
            .advice
            .iter()
            .flat_map(|advice| &advice.remedies)
            .map(Remedy::from)
            .collect()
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

    /// Writes a page (`.html`), all the data (`.json`) or a Chrome trace (`.trace.json`).
    fn save(&self, path: PathBuf) -> PyResult<()> {
        self.0.save(path).map_err(raised)
    }

    /// All the data, as `save` writes it to a `.json` file.
    fn json(&self) -> PyResult<String> {
        self.written(Format::Json)
    }

    /// The page, in a frame that keeps its styles and scripts apart from the notebook's.
    fn _repr_html_(&self, py: Python<'_>) -> PyResult<String> {
        let page = py
            .import("html")?
            .call_method1("escape", (self.written(Format::Page)?,))?;
        Ok(format!(
            r#"<iframe sandbox="allow-scripts" width="100%" height="900" style="border:0" srcdoc="{page}"></iframe>"#
        ))
    }

    fn __repr__(&self) -> String {
        self.0.to_string()
    }
}
