//! The few measured facts of a profile that matter most, in words. What to do about them is [`Advice`](crate::Advice).

use std::cmp::Reverse;
use std::fmt;

use crate::totals::Work;
use crate::units::{bytes, counted, duration, percent};
use crate::{Cost, HostWork, Profile};

const COSTLIEST_OPS: usize = 3;
const NAMED_PLACES: usize = 3;
/// Work that takes this share of an op is named, though other work takes more.
const NOTABLE_SHARE: f64 = 0.2;
/// Uneven work that loses less of the run than this is not worth a line.
const LEAST_SHARE_LOST: f64 = 0.01;

/// What a finding is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    /// One of the ops that take most cycles.
    CostlyOp,
    /// The tile that needs most memory.
    FullestTile,
    /// The work that loses most cycles to uneven work.
    WorstImbalance,
    /// Inputs and outputs that take longer than the program.
    HostTransfer,
    /// Work that the model does on the host, outside the cycles.
    HostWork,
}

impl fmt::Display for Topic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::CostlyOp => "Costly op",
            Self::FullestTile => "Fullest tile",
            Self::WorstImbalance => "Worst imbalance",
            Self::HostTransfer => "Host transfer",
            Self::HostWork => "Work on the host",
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
    /// The figures behind that.
    pub detail: String,
}

impl Profile {
    /// Work on the host, the costliest ops, the worst imbalance, the fullest tile, and host transfer if that outlasts
    /// the chip. Without a run there are only the work on the host and the fullest tile.
    pub fn findings(&self) -> Vec<Finding> {
        let work = self.work();
        let mut ranked: Vec<_> = (0..self.ops.len()).collect();
        ranked.sort_by_key(|&op| Reverse(self.ops[op].cost.cycles()));
        let costly = ranked
            .into_iter()
            .take(COSTLIEST_OPS)
            .filter_map(|op| self.costly_op(op, &work));
        self.work_on_the_host()
            .into_iter()
            .chain(costly)
            .chain(self.worst_imbalance(&work))
            .chain(self.fullest_tile())
            .chain(self.host_transfer())
            .collect()
    }

    fn work_on_the_host(&self) -> Option<Finding> {
        let describe = |work: &HostWork| {
            let within = if work.label.is_empty() { "" } else { " in " };
            format!(
                "{} at {}{within}{}",
                counted(work.values, "value"),
                work.source,
                work.label
            )
        };
        let mut ranked: Vec<&HostWork> = self.host_work.iter().collect();
        ranked.sort_by_key(|work| Reverse(work.values));
        let mut places: Vec<String> = ranked.into_iter().take(NAMED_PLACES).map(describe).collect();
        if self.host_work.len() > NAMED_PLACES {
            let others = (self.host_work.len() - NAMED_PLACES) as u64;
            places.push(format!("more at {}", counted(others, "other place")));
        }
        (!places.is_empty()).then(|| Finding {
            topic: Topic::HostWork,
            op: None,
            fact: "Part of the model runs on the host, and is in none of these figures.".into(),
            detail: format!(
                "Python reads {}. What it makes of them is fixed in the program, so new values record the model again.",
                places.join(", and ")
            ),
        })
    }

    /// Names the work that takes most of the op, and any other that takes much of it.
    fn costly_op(&self, index: usize, work: &[Work<'_>]) -> Option<Finding> {
        let op = &self.ops[index];
        let mut own: Vec<&Work<'_>> = work.iter().filter(|work| work.op == index).collect();
        own.sort_by_key(|work| Reverse(work.cost.cycles()));
        let (most, others) = own.split_first().filter(|_| op.cost.cycles() > 0)?;
        let share = |cycles: u64| percent(cycles, op.cost.cycles());
        let mut detail = format!(
            "{} of that is “{}”: {} on {}{}, mainly {}.",
            share(most.cost.cycles()),
            most.name,
            counted(
                most.cost.supersteps.max(most.steps),
                if most.cost.supersteps < most.steps {
                    "step"
                } else {
                    "superstep"
                }
            ),
            if most.steps > 1 { "up to " } else { "" },
            counted(most.tiles as u64, "tile"),
            cause(&most.cost),
        );
        let is_notable = |work: &&&Work<'_>| work.cost.cycles() as f64 >= NOTABLE_SHARE * op.cost.cycles() as f64;
        for work in others.iter().filter(is_notable) {
            detail += &format!(" {} is “{}”.", share(work.cost.cycles()), work.name);
        }
        if let Some(limit) = op.cost.limit() {
            detail += &format!(
                " The op runs at {} of the chip's limit for {}.",
                share(limit.cycles),
                limit.resource
            );
        }
        let place = op
            .stage
            .as_ref()
            .map(|stage| format!(", in {stage},"))
            .unwrap_or_default();
        Some(Finding {
            topic: Topic::CostlyOp,
            op: Some(index),
            fact: format!(
                "{op}{place} takes {} of the cycles.",
                percent(op.cost.cycles(), self.step_cycles())
            ),
            detail,
        })
    }

    fn worst_imbalance(&self, work: &[Work<'_>]) -> Option<Finding> {
        let worst = work.iter().rev().max_by_key(|work| work.cost.waiting())?;
        let op = self.ops.get(worst.op)?;
        let waiting = worst.cost.waiting();
        (waiting as f64 > LEAST_SHARE_LOST * self.step_cycles() as f64).then(|| Finding {
            topic: Topic::WorstImbalance,
            op: Some(worst.op),
            fact: format!(
                "{op}: the slowest tile takes {:.1}× the mean in “{}”.",
                worst.cost.imbalance(),
                worst.name
            ),
            detail: format!(
                "Waiting for it takes {} of the cycles.",
                percent(waiting, self.step_cycles())
            ),
        })
    }

    fn fullest_tile(&self) -> Option<Finding> {
        let memory = &self.memory;
        let tile = self.tiles.get(memory.fullest_tile)?;
        let op = memory
            .peak_step
            .and_then(|step| self.steps.get(step))
            .map(|step| step.op);
        let during = op
            .and_then(|op| self.ops.get(op))
            .map(|op| format!(", with most live during {op}"));
        let largest = memory.largest.first();
        let largest = largest.map(|first| {
            format!(
                " The largest buffer is “{}”: {}.",
                first.name,
                bytes(first.bytes as u64)
            )
        });
        Some(Finding {
            topic: Topic::FullestTile,
            op,
            fact: format!(
                "The fullest is {}, which needs {}{}.",
                self.tile_name(memory.fullest_tile),
                bytes(memory.peak_tile_bytes as u64),
                during.unwrap_or_default()
            ),
            detail: format!(
                "Data takes {}, and code and exchange tables {}.{}",
                bytes(tile.data as u64),
                bytes((tile.bytes() - tile.data) as u64),
                largest.unwrap_or_default()
            ),
        })
    }

    fn host_transfer(&self) -> Option<Finding> {
        let host_bytes = self.run?.host_bytes;
        let transfer = self.target.transfer_seconds(host_bytes);
        (transfer > self.target.seconds(self.cycles()?)).then(|| Finding {
            topic: Topic::HostTransfer,
            op: None,
            fact: format!(
                "The host link takes {}, longer than the run on the chip.",
                duration(transfer)
            ),
            detail: format!("It carries {} of inputs and outputs.", bytes(host_bytes)),
        })
    }
}

/// The largest part of a cost: vertices, exchange, or the price of supersteps.
fn cause(cost: &Cost) -> String {
    let fixed = cost
        .compute
        .saturating_sub(cost.slowest_vertex)
        .saturating_add(cost.sync);
    if fixed >= cost.exchange.max(cost.slowest_vertex) {
        "launching and syncing".into()
    } else if cost.exchange >= cost.slowest_vertex {
        format!("moving {}", bytes(cost.bytes))
    } else {
        "computing".into()
    }
}
