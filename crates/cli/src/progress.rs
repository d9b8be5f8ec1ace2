//! Progress on a terminal. Nothing is drawn if stderr goes elsewhere.

use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A line that clears itself when it is dropped. It has a bar if there are several steps.
pub fn progress(message: &'static str, steps: usize) -> Result<ProgressBar> {
    let template = if steps > 1 {
        "{spinner} {elapsed} {bar:30} {pos}/{len} {msg}"
    } else {
        "{spinner} {elapsed} {msg}"
    };
    let bar = ProgressBar::new(steps as u64).with_style(ProgressStyle::with_template(template)?);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(100));
    }
    Ok(bar.with_message(message).with_finish(ProgressFinish::AndClear))
}
