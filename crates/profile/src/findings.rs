//! What to fix: the few facts of a profile that matter most, in words.

use std::cmp::Reverse;
use std::fmt;

use crate::units::{bytes, count, counted, duration, percent};
use crate::{Cost, Profile, Tile};

const COSTLIEST_OPS: usize = 3;
/// An op that takes less of the run than this gets no advice.
const SHARE_WORTH_FIXING: f64 = 0.05;
/// An imbalance that points at the data, more than at the plan.
const LOPSIDED: f64 = 3.0;

/// What a finding is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    /// One of the ops that take most cycles.
    CostlyOp,
    /// The tile that needs most memory.
    FullestTile,
    /// The step that loses most cycles to uneven work.
    WorstImbalance,
    /// Inputs and outputs that take longer than the program.
    HostTransfer,
}

impl fmt::Display for Topic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::CostlyOp => "Costly op",
            Self::FullestTile => "Fullest tile",
            Self::WorstImbalance => "Worst imbalance",
            Self::HostTransfer => "Host transfer",
        })
    }
}

/// One line of the summary.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    /// What it is about.
    pub topic: Topic,
    /// The op to look at, as an index into [`Profile::ops`].
    pub op: Option<usize>,
    /// What the figures show.
    pub fact: String,
    /// Why that is, and what would help.
    pub advice: String,
}

impl Profile {
    /// The costliest ops, the worst imbalance, the fullest tile, and host transfer if that outlasts the chip.
    /// Without a run there is only the fullest tile.
    pub fn findings(&self) -> Vec<Finding> {
        let total = self.cycles().unwrap_or(0);
        let mut ranked: Vec<_> = self
            .ops
            .iter()
            .enumerate()
            .filter(|(_, op)| op.cost.cycles() > 0)
            .collect();
        ranked.sort_by_key(|(_, op)| Reverse(op.cost.cycles()));
        let costly = ranked.into_iter().take(COSTLIEST_OPS).map(|(index, op)| Finding {
            topic: Topic::CostlyOp,
            op: Some(index),
            fact: format!("{op} takes {} of the cycles.", percent(op.cost.cycles(), total)),
            advice: self.time_advice(index).unwrap_or_default(),
        });
        costly
            .chain(self.worst_imbalance(total))
            .chain(self.fullest_tile())
            .chain(self.host_transfer())
            .collect()
    }

    /// Names the op's costliest step, and the largest of its costs: vertices, exchange, or the price of supersteps.
    fn time_advice(&self, op: usize) -> Option<String> {
        let step = self
            .steps
            .iter()
            .filter(|step| step.op == op)
            .max_by_key(|step| step.cost.cycles())?;
        let Cost {
            supersteps,
            compute,
            sync,
            exchange,
            slowest_vertex,
            ..
        } = step.cost;
        let fixed = compute.saturating_sub(slowest_vertex).saturating_add(sync);
        let (cause, remedy) = if fixed >= exchange.max(slowest_vertex) {
            ("launching and syncing".into(), " Give each superstep more work.")
        } else if exchange >= slowest_vertex {
            (
                format!("moving {}", bytes(step.cost.bytes)),
                " Move fewer or narrower rows, or use f16.",
            )
        } else if step.tiles < self.target.tiles / 4 {
            (
                "computing".into(),
                " Most tiles are idle, so a larger batch may cost little more.",
            )
        } else {
            ("computing".into(), " Compute fewer elements, or use f16.")
        };
        let remedy = if self.is_worth_fixing(step.cost.cycles()) {
            remedy
        } else {
            ""
        };
        let (supersteps, tiles) = (counted(supersteps, "superstep"), counted(step.tiles as u64, "tile"));
        let share = percent(step.cost.cycles(), self.ops.get(op)?.cost.cycles());
        Some(format!(
            "{share} of that is “{}”: {supersteps} on {tiles}, mainly {cause}.{remedy}",
            step.name
        ))
    }

    fn host_transfer(&self) -> Option<Finding> {
        let run = self.run?;
        let (transfer, on_chip) = (
            self.target.transfer_seconds(run.host_bytes),
            self.target.seconds(run.cost.cycles()),
        );
        (transfer > on_chip).then(|| Finding {
            topic: Topic::HostTransfer,
            op: None,
            fact: format!(
                "The host link takes {}, longer than the run on the chip.",
                duration(transfer)
            ),
            advice: format!(
                "It carries {} of inputs and outputs. An input that never changes can be a constant.",
                bytes(run.host_bytes)
            ),
        })
    }

    fn is_worth_fixing(&self, cycles: u64) -> bool {
        self.cycles()
            .is_some_and(|total| cycles as f64 >= SHARE_WORTH_FIXING * total as f64)
    }

    fn worst_imbalance(&self, total: u64) -> Option<Finding> {
        let uneven = self.steps.iter().filter(|step| step.cost.waiting() > 0);
        let step = uneven.rev().max_by_key(|step| step.cost.waiting())?;
        let (op, waiting) = (self.ops.get(step.op)?, step.cost.waiting());
        let remedy = match self.is_worth_fixing(waiting) {
            true if step.cost.imbalance() >= LOPSIDED => {
                "Look for a hub, or a segment or cloud much larger than the rest."
            }
            true => "The other tiles wait for it in each superstep.",
            false => "There is little to gain.",
        };
        Some(Finding {
            topic: Topic::WorstImbalance,
            op: Some(step.op),
            fact: format!(
                "{op}: the slowest tile takes {:.1}× the mean in “{}”.",
                step.cost.imbalance(),
                step.name
            ),
            advice: format!(
                "Even work would save {} of the cycles. {remedy}",
                percent(waiting, total)
            ),
        })
    }

    fn fullest_tile(&self) -> Option<Finding> {
        let (memory, capacity) = (&self.memory, self.target.tile_bytes as u64);
        let tile = self.tiles.get(memory.fullest_tile)?;
        let op = memory
            .peak_step
            .and_then(|step| self.steps.get(step))
            .map(|step| step.op);
        let during = op
            .and_then(|op| self.ops.get(op))
            .map(|op| format!(", with most live during {op}"));
        let largest = memory.largest.first();
        let largest = largest.map(|first| format!("The most goes to “{}”: {}.", first.name, bytes(first.bytes as u64)));
        let remedy = (!self.fits()).then(|| self.memory_advice(tile));
        Some(Finding {
            topic: Topic::FullestTile,
            op,
            fact: format!(
                "Tile {} needs {} of its {}{}.",
                memory.fullest_tile,
                bytes(memory.peak_tile_bytes as u64),
                bytes(capacity),
                during.unwrap_or_default()
            ),
            advice: largest.into_iter().chain(remedy).collect::<Vec<_>>().join(" "),
        })
    }

    fn memory_advice(&self, fullest: &Tile) -> String {
        let needed = self
            .tiles
            .iter()
            .fold(0, |sum: u64, tile| sum.saturating_add(tile.bytes() as u64));
        let capacity = (self.target.tiles as u64).saturating_mul(self.target.tile_bytes as u64);
        if fullest.data < fullest.bytes() / 2 {
            "Code and exchange tables take more of it than data does: use fewer ops, or a shorter constant index."
                .into()
        } else if needed > capacity {
            format!(
                "All tiles together need {} and have {}: use a smaller batch, f16 or more tiles.",
                bytes(needed),
                bytes(capacity)
            )
        } else {
            format!(
                "The chip as a whole is only {} full, so memory is spread unevenly: split or shrink that tensor.",
                percent(needed, capacity)
            )
        }
    }
}

/// The summary, as text.
impl fmt::Display for Profile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "{} on {}: {}",
            self.title,
            self.target.name,
            if self.fits() { "fits" } else { "does not fit" }
        )?;
        if let Some(cycles) = self.cycles() {
            write!(
                f,
                ", and takes {} ({} cycles)",
                duration(self.target.seconds(cycles)),
                count(cycles)
            )?;
        }
        writeln!(f, ".")?;
        self.findings()
            .iter()
            .try_for_each(|finding| writeln!(f, "- {} {}", finding.fact, finding.advice))?;
        f.write_str(&self.target.caveat())
    }
}
