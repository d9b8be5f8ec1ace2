//! Lets Ctrl-C stop a run or a compilation that does not hold the GIL.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use pyo3::prelude::*;

/// Taking the GIL may mean waiting for another thread, so it is done no more often than this.
const PATIENCE: Duration = Duration::from_millis(100);

thread_local! {
    static NEXT_POLL: Cell<Option<Instant>> = const { Cell::new(None) };
    static RAISED: RefCell<Option<PyErr>> = const { RefCell::new(None) };
}

/// Whether a signal's handler has raised an exception. The device asks this between steps.
pub fn poll() -> bool {
    let now = Instant::now();
    match NEXT_POLL.get() {
        _ if RAISED.with_borrow(Option::is_some) => return true,
        Some(due) if now < due => return false,
        Some(_) => RAISED.set(Python::attach(|py| py.check_signals().err())),
        None => {}
    }
    NEXT_POLL.set(Some(now + PATIENCE));
    RAISED.with_borrow(Option::is_some)
}

/// Compiles or runs without the GIL. If that is interrupted, the error is the handler's exception.
pub fn interruptibly<T: Send>(py: Python<'_>, run: impl FnOnce() -> zellige::Result<T> + Send) -> PyResult<T> {
    NEXT_POLL.set(None);
    let result = py.detach(|| zellige::Progress::interruptibly(poll, run));
    RAISED.take().map_or_else(|| result.map_err(crate::error::raised), Err)
}
