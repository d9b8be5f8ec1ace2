//! `zellige demo`

use anyhow::Result;
use zellige::prelude::*;

use crate::flags::Machine;
use crate::progress::progress;
use crate::report::{count, duration, table};

/// Each tile takes an equal share of the messages, and one cloud.
const MESSAGES_A_TILE: usize = 128;
const POINTS_A_CLOUD: usize = 256;
const FEATURES: usize = 64;
const NODES: usize = 10_000;

#[derive(clap::Args)]
pub struct Demo {
    #[command(flatten)]
    machine: Machine,
}

impl Demo {
    pub fn run(self) -> Result<String> {
        let chosen = self.machine.target()?;
        let (edges, clouds) = (MESSAGES_A_TILE * chosen.tiles, chosen.tiles);
        let messages = [
            Tensor::uniform(&[edges, FEATURES], -1.0, 1.0, 1),
            Tensor::random_index(&[edges], NODES, 2),
        ];
        let ptr = Tensor::from_fn(&[clouds + 1], |cloud| (cloud * POINTS_A_CLOUD) as i64);
        let points = [Tensor::uniform(&[clouds * POINTS_A_CLOUD, 3], 0.0, 1.0, 3), ptr];
        type Forward = fn([Value; 2]) -> Value;
        let ops: [(&str, Forward, &[Tensor]); 2] = [
            ("scatter", |[src, index]| scatter_sum(src, index, 0, NODES), &messages),
            (
                "fps",
                |[src, ptr]| fps(src, Fps::ratio(0.25).batch(Batch::Ptr(ptr))),
                &points,
            ),
        ];
        let mut targets = vec![chosen.clone(), Target::mk2_indexed().with_tiles(chosen.tiles)];
        targets.dedup();

        let _bar = progress("running and checking", 1)?;
        let header = [
            "op",
            "target",
            "native CPU",
            "tiles",
            "supersteps",
            "cycles",
            "on the chip",
            "fullest tile",
        ];
        let mut rows = vec![header.map(String::from)];
        for (name, forward, inputs) in ops {
            for target in &targets {
                let options = self.machine.options()?.target(target.clone());
                let stats = inference_model(forward).with_options(options).check(inputs)?.stats;
                rows.push([
                    name.into(),
                    target.name.clone(),
                    "matches".into(),
                    count(stats.tiles_used),
                    count(stats.supersteps as usize),
                    count(stats.cycles as usize),
                    duration(stats.chip_seconds),
                    format!("{} B", count(stats.peak_tile_bytes)),
                ]);
            }
        }
        Ok(format!(
            "scatter sums {} rows of {FEATURES} into {}; fps picks a quarter of {} clouds of {POINTS_A_CLOUD} points.\n\n{}\n\
             mk2-indexed is a what-if machine: an Mk2 whose exchange can follow an index. Cycles are modelled.",
            count(edges),
            count(NODES),
            count(clouds),
            table(&rows, 3)
        ))
    }
}
