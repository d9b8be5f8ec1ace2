//! The trace log, and a checker for tests.
//!
//! zellige logs through `tracing`. At trace level each rewrite, plan and superstep shows.

use std::io::{self, Write};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, Level};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::{Error, Result};

const VARIABLE: &str = "ZELLIGE_LOG";

/// Writes the log to stderr, as far as the environment variable `ZELLIGE_LOG` asks: `info`, `debug`, `trace`, or a
/// list such as `zellige_lowering=trace,info`.
///
/// It installs the process's `tracing` subscriber, unless there is one already, which then gets the log.
pub fn init() -> Result<()> {
    let Some(filter) = std::env::var(VARIABLE).ok().filter(|filter| !filter.is_empty()) else {
        return Ok(());
    };
    let filter: Targets = filter
        .parse()
        .map_err(|error| Error::BadCall(format!("{VARIABLE}: {error}")))?;
    let lines = tracing_subscriber::fmt::layer()
        .without_time()
        .with_writer(io::stderr)
        .log_internal_errors(false);
    let _already_has_one = tracing_subscriber::registry().with(lines).with(filter).try_init();
    Ok(())
}

/// The lines that zellige logged during some work.
///
/// ```
/// use zellige::log::LogChecker;
/// use zellige::prelude::*;
///
/// let mut model = inference_model(|[src, index]| scatter_add(src, index, 0, None));
/// let (outputs, log) = LogChecker::capture(|| model.call([&Tensor::from([1f32, 2.]), &Tensor::from([0, 0])]));
/// log.assert_contains(&["Removing zeros output to scatter_add", "plan for scatter_add", "superstep 0"]);
/// # outputs.unwrap();
/// ```
#[derive(Clone, Debug)]
pub struct LogChecker {
    text: String,
}

#[derive(Clone, Default)]
struct Sink(Arc<Mutex<Vec<u8>>>);

impl Write for Sink {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl LogChecker {
    /// Runs `work` and captures what it logs at every level. Other threads' lines are left out.
    pub fn capture<R>(work: impl FnOnce() -> R) -> (R, Self) {
        // With only one subscriber alive, `tracing` lets whichever thread meets a log line first switch it off.
        static SECOND_SUBSCRIBER: LazyLock<Dispatch> = LazyLock::new(|| Dispatch::new(NoSubscriber::new()));
        LazyLock::force(&SECOND_SUBSCRIBER);
        let sink = Sink::default();
        let writer = sink.clone();
        let subscriber = tracing_subscriber::fmt()
            .with_max_level(Level::TRACE)
            .without_time()
            .with_writer(move || writer.clone())
            .finish();
        let result = tracing::subscriber::with_default(subscriber, work);
        let bytes = sink.0.lock().unwrap_or_else(PoisonError::into_inner);
        (
            result,
            Self {
                text: String::from_utf8_lossy(&bytes).into_owned(),
            },
        )
    }

    /// Everything that was logged.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The lines that contain `part`.
    pub fn lines_with<'a>(&'a self, part: &'a str) -> impl Iterator<Item = &'a str> {
        self.text.lines().filter(move |line| line.contains(part))
    }

    /// Whether each of `parts` was logged, each after the one before.
    pub fn contains(&self, parts: &[&str]) -> bool {
        parts
            .iter()
            .try_fold(&self.text[..], |rest, part| Some(rest.split_once(part)?.1))
            .is_some()
    }

    /// Panics, and shows the log, unless it [`contains`](Self::contains) the parts.
    #[track_caller]
    pub fn assert_contains(&self, parts: &[&str]) {
        assert!(
            self.contains(parts),
            "the log does not have {parts:?} in that order:\n{}",
            self.text
        );
    }
}
