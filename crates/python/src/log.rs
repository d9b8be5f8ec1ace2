//! The compiler's log, on stderr.

use std::sync::LazyLock;

use pyo3::prelude::*;
use tracing_subscriber::filter::LevelFilter;
use tracing_subscriber::prelude::*;
use tracing_subscriber::{Registry, reload};

use crate::error::Error;

static LEVEL: LazyLock<reload::Handle<LevelFilter, Registry>> = LazyLock::new(|| {
    let (filter, handle) = reload::Layer::new(LevelFilter::OFF);
    let lines = tracing_subscriber::fmt::layer()
        .without_time()
        .with_writer(std::io::stderr)
        .log_internal_errors(false);
    let _zellige_log_came_first = tracing_subscriber::registry().with(filter).with(lines).try_init();
    handle
});

#[pyfunction]
pub fn set_log_level(level: &str) -> PyResult<()> {
    let filter: LevelFilter = level
        .parse()
        .map_err(|_| Error::new_err(format!("{level:?} is not a log level")))?;
    LEVEL
        .reload(filter)
        .map_err(|_| Error::new_err("ZELLIGE_LOG has set the log level already"))
}

#[pyfunction]
pub fn log(message: &str) {
    tracing::info!("{message}");
}
