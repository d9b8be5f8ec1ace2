//! The page. Its summary is written here, and its scripts draw the rest from the embedded profile.
//!
//! Users' names reach the page in two ways, and stay text in both: the template escapes them, in the JSON too, and
//! the scripts only ever put them in text nodes or on a canvas.

use std::io::{self, Write};

use askama::Template;

use crate::units::{bytes, count, counted, duration, percent};
use crate::{Finding, Profile, Run};

const STYLE: &str = include_str!("../page/style.css");

/// One module, in which each file uses only those before it.
const SCRIPT: &str = concat!(
    include_str!("../page/data.js"),
    include_str!("../page/units.js"),
    include_str!("../page/dom.js"),
    include_str!("../page/chart.js"),
    include_str!("../page/ops.js"),
    include_str!("../page/timeline.js"),
    include_str!("../page/heatmap.js"),
    include_str!("../page/memory.js"),
);

#[derive(Template)]
#[template(path = "page.html")]
struct Page<'a> {
    profile: &'a Profile,
    findings: Vec<Finding>,
}

impl Page<'_> {
    fn chip(&self) -> String {
        let target = &self.profile.target;
        let tiles = counted(target.tiles as u64, "tile");
        format!(
            "{}: {tiles} of {} at {} GHz",
            target.name,
            bytes(target.tile_bytes as u64),
            target.clock_ghz
        )
    }

    fn fullness(&self) -> String {
        percent(
            self.profile.memory.peak_tile_bytes as u64,
            self.profile.target.tile_bytes as u64,
        )
    }

    fn memory_figures(&self) -> String {
        let Profile {
            memory, target, tiles, ..
        } = self.profile;
        let (needed, capacity) = (count(memory.peak_tile_bytes as u64), count(target.tile_bytes as u64));
        let (number, state) = match tiles.iter().filter(|tile| tile.bytes() > target.tile_bytes).count() {
            0 => (memory.tiles_used, "in use"),
            overfull => (overfull, "over the limit"),
        };
        format!(
            "The fullest tile needs {needed} of {capacity} bytes. {} {state}.",
            counted(number as u64, "tile")
        )
    }

    fn chip_time(&self, run: &Run) -> String {
        duration(self.profile.target.seconds(run.cost.cycles()))
    }

    fn time_figures(&self, run: &Run) -> String {
        let transfer = duration(self.profile.target.transfer_seconds(run.host_bytes));
        let (cycles, supersteps) = (
            counted(run.cost.cycles(), "cycle"),
            counted(run.cost.supersteps, "superstep"),
        );
        format!("{cycles} in {supersteps}. Host transfer takes another {transfer}.")
    }

    /// Each phase, with its cycles and its share.
    fn phases(&self, run: &Run) -> [(&str, u64, String); 3] {
        [
            ("compute", run.cost.compute),
            ("sync", run.cost.sync),
            ("exchange", run.cost.exchange),
        ]
        .map(|(phase, cycles)| (phase, cycles, percent(cycles, run.cost.cycles())))
    }

    fn source(&self, finding: &Finding) -> &str {
        finding
            .op
            .and_then(|op| self.profile.ops.get(op)?.source.as_deref())
            .unwrap_or("")
    }
}

pub fn write(profile: &Profile, mut sink: impl Write) -> io::Result<()> {
    Page {
        profile,
        findings: profile.findings(),
    }
    .write_into(&mut sink)
}
