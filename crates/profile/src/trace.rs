//! The Chrome trace format, which Perfetto opens. Loops are folded, as on the page.

use std::io::{self, Write};
use std::ops::Range;

use serde_json::{Value, json};

use crate::Profile;
use crate::units::count;

/// Without a run there is no time, so each step gets a microsecond.
const NANOSECONDS_A_STEP: f64 = 1000.0;

#[derive(Clone, Copy, Debug)]
enum Track {
    Loops = 1,
    Ops,
    Steps,
    Phases,
}

fn slice(track: Track, name: &str, nanoseconds: Range<f64>, args: Value) -> Value {
    let (start, length) = (nanoseconds.start / 1e3, (nanoseconds.end - nanoseconds.start) / 1e3);
    json!({ "ph": "X", "pid": 1, "tid": track as u8, "name": name, "ts": start, "dur": length, "args": args })
}

fn headings(profile: &Profile) -> Vec<Value> {
    let time = if profile.run.is_some() {
        "modelled time"
    } else {
        "not run: one microsecond a step"
    };
    let process = format!(
        "{} on {} ({time}). {}",
        profile.title,
        profile.target.name,
        profile.target.caveat()
    );
    let tracks = [Track::Loops, Track::Ops, Track::Steps, Track::Phases].map(|track| {
        let name = format!("{track:?}");
        json!({ "ph": "M", "pid": 1, "tid": track as u8, "name": "thread_name", "args": { "name": name } })
    });
    [json!({ "ph": "M", "pid": 1, "name": "process_name", "args": { "name": process } })]
        .into_iter()
        .chain(tracks)
        .collect()
}

pub fn write(profile: &Profile, sink: impl Write) -> io::Result<()> {
    // Viewers count whole nanoseconds. Left to round starts and lengths apart, they would see neighbours overlap.
    let nanoseconds = |cycles: u64| (profile.target.seconds(cycles) * 1e9).round();
    let (mut events, mut cycles, mut edges) = (headings(profile), 0u64, vec![0.0]);
    for (index, step) in profile.steps.iter().enumerate() {
        let phases = [
            ("sync", step.cost.sync),
            ("exchange", step.cost.exchange),
            ("compute", step.cost.compute),
        ];
        for (phase, length) in phases.into_iter().filter(|&(_, length)| length > 0) {
            let start = nanoseconds(cycles);
            cycles = cycles.saturating_add(length);
            events.push(slice(
                Track::Phases,
                phase,
                start..nanoseconds(cycles),
                json!({ "cycles": length }),
            ));
        }
        let start = edges[index];
        let end = if profile.run.is_some() {
            nanoseconds(cycles)
        } else {
            start + NANOSECONDS_A_STEP
        };
        edges.push(end);
        if profile.skips(&step.cost) {
            continue;
        }
        events.push(slice(
            Track::Steps,
            &step.name,
            start..end,
            json!({ "tiles": step.tiles, "cost": step.cost }),
        ));
        for (name, bytes) in [
            ("Live on the fullest tile", step.live.tile_bytes),
            ("Live on the chip", step.live.chip_bytes),
        ] {
            events.push(json!({ "ph": "C", "pid": 1, "name": name, "ts": start / 1e3, "args": { "bytes": bytes } }));
        }
    }

    let span = |steps: &Range<usize>| Some(*edges.get(steps.start)?..*edges.get(steps.end)?);
    let mut steps = 0..0;
    for stretch in profile.steps.chunk_by(|step, next| step.op == next.op) {
        steps = steps.end..steps.end + stretch.len();
        if stretch.iter().all(|step| profile.skips(&step.cost)) {
            continue;
        }
        events.extend(profile.ops.get(stretch[0].op).zip(span(&steps)).map(|(op, span)| {
            slice(
                Track::Ops,
                &op.to_string(),
                span,
                json!({ "source": op.source, "plan": op.plan }),
            )
        }));
    }
    for folded in &profile.loops {
        let name = format!("loop × {}", count(folded.times as u64));
        events
            .extend(span(&folded.steps).map(|span| slice(Track::Loops, &name, span, json!({ "times": folded.times }))));
    }
    Ok(serde_json::to_writer(
        sink,
        &json!({ "displayTimeUnit": "ns", "traceEvents": events }),
    )?)
}
