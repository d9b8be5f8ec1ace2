//! Progress on a terminal. Nothing is drawn if stderr goes elsewhere.

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressState, ProgressStyle};
use zellige::Progress;

/// A line that clears itself when it is dropped. It has a bar if there are several steps, and says how far this
/// thread has got with a compilation.
pub fn progress(message: &'static str, steps: usize) -> Result<ProgressBar> {
    let template = if steps > 1 {
        "{spinner} {elapsed} {bar:30} {pos}/{len} {msg}{compiler}"
    } else {
        "{spinner} {elapsed} {msg}{compiler}"
    };
    let compiler = Progress::of_this_thread();
    let write_stage = move |_: &ProgressState, line: &mut dyn fmt::Write| {
        let stage = compiler.to_string();
        if !stage.is_empty() {
            write!(line, ": {stage}").ok();
        }
    };
    let style = ProgressStyle::with_template(template)?.with_key("compiler", write_stage);
    let bar = ProgressBar::new(steps as u64).with_style(style);
    if !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(100));
    }
    Ok(bar.with_message(message).with_finish(ProgressFinish::AndClear))
}
