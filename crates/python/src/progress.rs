//! What the compiler is doing, for `zellige._progress` to show.

use pyo3::prelude::*;

/// A view of the compilations of the thread that made it. Its text is empty between them.
#[pyclass(frozen, module = "zellige._native")]
pub struct Progress(zellige::Progress);

#[pymethods]
impl Progress {
    #[new]
    fn new() -> Self {
        Self(zellige::Progress::of_this_thread())
    }

    fn __str__(&self) -> String {
        self.0.to_string()
    }
}
