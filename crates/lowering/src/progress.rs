//! How far a compilation has got, for another thread to show, and a way to stop it.

use std::cell::Cell;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::Error;

thread_local! {
    static OWN: Progress = Progress(Arc::default());
    static IS_INTERRUPTED: Cell<fn() -> bool> = const { Cell::new(|| false) };
}

/// A view of what one thread is compiling. It prints as a few words, and as nothing between compilations.
#[derive(Clone, Debug)]
pub struct Progress(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    is_compiling: bool,
    /// The plans that have been started. A model that is short of memory takes several.
    plans: usize,
    nodes: usize,
    planned_nodes: usize,
}

impl Progress {
    /// The view of the calling thread's compilations.
    pub fn of_this_thread() -> Self {
        OWN.with(Self::clone)
    }

    /// Calls `work`. Its compilations on this thread end with `Interrupted` once `is_interrupted` gives true, which is
    /// asked after each op.
    pub fn interruptibly<R>(is_interrupted: fn() -> bool, work: impl FnOnce() -> R) -> R {
        let outer = IS_INTERRUPTED.replace(is_interrupted);
        let result = work();
        IS_INTERRUPTED.set(outer);
        result
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn start_compiling(self) -> Compiling {
        self.state().is_compiling = true;
        Compiling(self)
    }

    pub(crate) fn start_plan(&self, nodes: usize) {
        let mut state = self.state();
        state.plans += 1;
        state.nodes = nodes;
        state.planned_nodes = 0;
    }

    pub(crate) fn finish_node(&self) -> Result<(), Error> {
        self.state().planned_nodes += 1;
        match IS_INTERRUPTED.get()() {
            true => Err(zellige_machine::Error::Interrupted.into()),
            false => Ok(()),
        }
    }
}

/// Clears the view when a compilation ends, also by an error.
pub(crate) struct Compiling(Progress);

impl Drop for Compiling {
    fn drop(&mut self) {
        *self.0.state() = State::default();
    }
}

impl fmt::Display for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = self.state();
        if !state.is_compiling {
            return Ok(());
        }
        if state.plans == 0 {
            return f.write_str("rewriting the graph");
        }
        if state.plans > 1 {
            write!(f, "attempt {} to fit, ", state.plans)?;
        }
        if state.planned_nodes < state.nodes {
            write!(f, "planning op {} of {}", state.planned_nodes + 1, state.nodes)
        } else {
            f.write_str("laying out memory")
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_thread_sees_each_stage() {
        let progress = Progress::of_this_thread();
        let seen = || std::thread::scope(|scope| scope.spawn(|| progress.to_string()).join().unwrap());
        let compiling = Progress::of_this_thread().start_compiling();
        assert_eq!(seen(), "rewriting the graph");
        progress.start_plan(1);
        assert_eq!(seen(), "planning op 1 of 1");
        progress.finish_node().unwrap();
        assert_eq!(seen(), "laying out memory");
        progress.start_plan(2);
        assert_eq!(seen(), "attempt 2 to fit, planning op 1 of 2");
        drop(compiling);
        assert_eq!(seen(), "");
    }
}
