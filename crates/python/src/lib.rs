//! The native half of the Python package: the recorder that a capture feeds, and everything that a compiled call does.
//!
//! It does not link to torch. It reaches tensors through their Python attributes, and returns them by DLPack.

mod admission;
mod advice;
mod dlpack;
mod error;
mod executable;
mod interrupt;
mod log;
mod pattern;
mod program;
mod progress;
mod recorder;
mod reports;
mod room;
mod settings;
mod sweep;
mod target;
mod tiles;
mod torch;
mod transport;
mod update;
mod watch;

use std::ffi::OsString;

use pyo3::prelude::*;
use zellige::Tensor;
use zellige::graph::Trace;
use zellige::graph::composites::Dropout;
use zellige_data::random;

/// Runs the `zellige` command, and returns its exit status.
#[pyfunction]
fn command(py: Python<'_>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| zellige_cli::run(arguments))
}

/// The numbers that the device draws for one random op of a call.
#[pyfunction]
fn uniform(py: Python<'_>, seed: i64, stream: u64, shape: Vec<usize>) -> PyResult<Bound<'_, PyAny>> {
    let key = random::key(seed as u64, stream);
    dlpack::export(
        py,
        Tensor::from_fn(&shape, |position| random::uniform(key, position as u32)),
    )
}

/// As `uniform`, for the dropout of attention with scores of this shape.
#[pyfunction]
fn attention_draws<'py>(
    py: Python<'py>,
    seed: i64,
    stream: u64,
    shape: Vec<usize>,
    settings: &settings::Settings,
) -> PyResult<Bound<'py, PyAny>> {
    let options = &settings.options;
    let numbers = Trace::begin(options.tracing(false, &options.new_seed())).enter(|| {
        let dropout = Dropout {
            probability: 0.0,
            seed: Some(zellige::ops::constant(Tensor::scalar(seed))),
            stream,
        };
        dropout.numbers(&shape).peek().expect("they depend on constants alone")
    });
    dlpack::export(py, numbers.map_err(error::raised)?)
}

/// The seed of a replica other than the first, given the first's.
#[pyfunction]
fn replica_seed(seed: i64, replica: u64) -> i64 {
    random::key(seed as u64, replica) as i64
}

/// Returns the memory that is kept for later calls to the system.
#[pyfunction]
fn release_memory() {
    zellige::Buffer::release_spares();
}

#[pymodule(name = "_native")]
fn native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    zellige::log::init().map_err(error::raised)?;
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add("OPS", pyo3::types::PyFrozenSet::new(py, zellige_aten::ops())?)?;
    module.add("Error", py.get_type::<error::Error>())?;
    module.add("BadValue", py.get_type::<error::BadValue>())?;
    module.add("Miss", py.get_type::<error::Miss>())?;
    module.add("OutOfMemory", py.get_type::<error::OutOfMemory>())?;
    module.add_class::<executable::Corrections>()?;
    module.add_class::<executable::Executable>()?;
    module.add_class::<executable::Graph>()?;
    module.add_class::<program::Program>()?;
    module.add_class::<progress::Progress>()?;
    module.add_class::<recorder::Recorder>()?;
    module.add_class::<recorder::Size>()?;
    module.add_class::<recorder::Slot>()?;
    module.add_class::<reports::Profile>()?;
    module.add_class::<reports::SideBySide>()?;
    module.add_class::<room::CountRules>()?;
    module.add_class::<settings::Settings>()?;
    module.add_class::<sweep::Study>()?;
    module.add_class::<sweep::Sweep>()?;
    module.add_class::<tiles::Vertex>()?;
    module.add_function(wrap_pyfunction!(tiles::fetch, module)?)?;
    module.add_function(wrap_pyfunction!(tiles::tiles_of, module)?)?;
    module.add_function(wrap_pyfunction!(target::changed_target, module)?)?;
    module.add_function(wrap_pyfunction!(target::load_target, module)?)?;
    module.add_function(wrap_pyfunction!(target::target_keys, module)?)?;
    module.add_function(wrap_pyfunction!(advice::advised, module)?)?;
    module.add_function(wrap_pyfunction!(advice::remedies, module)?)?;
    module.add_function(wrap_pyfunction!(attention_draws, module)?)?;
    module.add_function(wrap_pyfunction!(release_memory, module)?)?;
    module.add_function(wrap_pyfunction!(replica_seed, module)?)?;
    module.add_function(wrap_pyfunction!(command, module)?)?;
    module.add_function(wrap_pyfunction!(log::log, module)?)?;
    module.add_function(wrap_pyfunction!(log::set_log_level, module)?)?;
    module.add_function(wrap_pyfunction!(uniform, module)?)
}
