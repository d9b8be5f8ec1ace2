//! How sorted rows are cut into equal runs for the tiles.

use std::collections::HashMap;
use std::ops::Range;

use zellige_graph::Grouping;
use zellige_kernels::index;
use zellige_kernels::summary::{Statistic, Summary};
use zellige_machine::Block;

use crate::formula::{Formula, Keys};
use crate::lowering::Lowering;
use crate::plan::{Allowance, Cost, choose_with, grid, halvings, ladder, pieces, unbeaten};
use crate::reducer::{Estimator, Members};
use crate::sort::Sorted;

/// Shorter runs would not shrink, since each leaves two carries.
const SHORTEST_RUN: usize = 4;

/// What every level of one segment op shares.
#[derive(Clone, Copy)]
pub struct SegmentOp {
    pub summary: Summary,
    pub width: usize,
    /// The most segments in one run.
    pub most_segments: usize,
}

impl SegmentOp {
    pub fn new(summary: Summary, width: usize, by: Grouping) -> Self {
        // Rows in no segment can form several runs of their own.
        Self {
            summary,
            width,
            most_segments: if by.partial { usize::MAX } else { by.size },
        }
    }
}

/// The most rows and columns for one vertex.
#[derive(Clone, Copy)]
pub struct RunSize {
    rows: usize,
    columns: usize,
}

#[derive(Clone, Copy)]
pub struct RunPlan {
    pub first: RunSize,
    /// Every level of carries.
    pub merges: RunSize,
}

/// The runs of one level, each cut into blocks of columns.
pub struct Runs {
    pub rows: Vec<Range<usize>>,
    pub columns: usize,
    pub blocks: Vec<Block>,
    /// No segment crosses from one run to the next, so that there are no carries.
    pub closed: bool,
    /// The most segments in one run.
    pub capacity: usize,
}

impl Lowering<'_> {
    /// The keys in order. A sort is planned together with the step after it, which gets the rest of the allowance.
    pub fn sorted_for(&mut self, src: &Formula, keys: &Keys, by: Grouping, op: SegmentOp) -> (Sorted, Allowance) {
        if by.sorted || matches!(keys, Keys::Listed(keys) if index::is_sorted(keys)) {
            return (
                Sorted {
                    keys: keys.clone(),
                    order: None,
                },
                Allowance::Own,
            );
        }
        let mut looked_up = src.clone();
        looked_up
            .operands_mut()
            .for_each(|operand| operand.lookup = Some((keys.clone(), op.width)));
        self.sort(keys, by, |lowering| {
            lowering
                .run_plans(&Members::Rows(looked_up), keys, op)
                .into_iter()
                .map(|(_, cost)| cost)
                .collect()
        })
    }

    pub fn plan_runs(&self, members: &Members, keys: &Keys, op: SegmentOp, allowance: Allowance) -> RunPlan {
        choose_with(allowance, self.run_plans(members, keys, op)).0
    }

    pub fn runs(&mut self, name: &str, keys: &Keys, op: SegmentOp, RunSize { rows, columns }: RunSize) -> Runs {
        let closed = longest_segment(keys) <= rows;
        let even = pieces(0..keys.rows(), rows);
        let runs: Vec<Range<usize>> = match keys {
            Keys::Listed(keys) if closed => {
                let boundary = |at: usize| {
                    (at..keys.len())
                        .find(|&row| row == 0 || keys[row] != keys[row - 1])
                        .unwrap_or(keys.len())
                };
                even.map(|even| boundary(even.start)..boundary(even.end))
                    .filter(|run| !run.is_empty())
                    .collect()
            }
            _ => even.collect(),
        };
        let blocks = grid(runs.iter().cloned(), op.width, columns);
        self.program.note_plan(format!(
            "{name}: runs of {rows} rows by {columns} columns, {} vertices",
            blocks.len()
        ));
        let capacity = runs.iter().map(Range::len).max().unwrap_or(0).min(op.most_segments);
        Runs {
            rows: runs,
            columns,
            blocks,
            closed,
            capacity,
        }
    }

    fn run_plans(&self, members: &Members, keys: &Keys, op: SegmentOp) -> Vec<(RunPlan, Cost)> {
        let (tiles, total, longest) = (self.target().tiles, keys.rows(), longest_segment(keys));
        let level = Level {
            lowering: self,
            estimator: members.estimator(op.summary, op.width),
            keys,
            op,
        };
        let merges = Level {
            estimator: Estimator::of_states(op.summary, op.width),
            ..level
        }
        .merge_sizes();
        let check_and_fill = 2.0 * self.target().compute_cycles(|_| {});
        let mut chains = HashMap::new();
        let mut plans = Vec::new();
        for columns in members.column_choices(op.width, |columns| {
            level.fits(RunSize {
                rows: SHORTEST_RUN,
                columns,
            })
        }) {
            let (lanes, fitting) = (op.width.div_ceil(columns), level.most_rows(total, columns));
            let even = ladder(tiles).map(|tiles| {
                let runs = (tiles / lanes).max(1);
                // Work that must be split over supersteps is split evenly.
                total
                    .div_ceil(runs * total.div_ceil(runs * fitting))
                    .max(SHORTEST_RUN)
                    .next_multiple_of(2)
            });
            let mut lengths: Vec<usize> = even.chain((longest <= fitting).then_some(longest)).collect();
            lengths.dedup();
            for first in lengths.into_iter().map(|rows| RunSize { rows, columns }) {
                let (runs, closed) = (total.div_ceil(first.rows), longest <= first.rows);
                // A closed run goes on to the end of its last segment.
                let rows = first.rows.min(total) + if closed && runs > 1 { longest / 2 } else { 0 };
                let cost = Cost::of(runs * lanes, tiles, level.cycles(RunSize { rows, columns }, runs));
                // At worst a softmax takes a whole run again, as its first or last segment.
                let again = if level.returns_rows() && !closed {
                    cost
                } else {
                    Cost::default()
                };
                let cost = cost + again + Cost::of(1, 1, check_and_fill);
                let carries = if closed { 0 } else { 2 * runs };
                let chains: &Vec<_> = chains.entry(carries).or_insert_with(|| {
                    unbeaten(
                        merges
                            .iter()
                            .map(|&(size, cycles)| (size, merge_cost(size, cycles, carries, op.width, tiles)))
                            .collect(),
                    )
                });
                plans.extend(
                    chains
                        .iter()
                        .map(|&(merges, chain)| (RunPlan { first, merges }, cost + chain)),
                );
            }
        }
        plans
    }
}

/// As far as it is known at compile time.
fn longest_segment(keys: &Keys) -> usize {
    match keys {
        Keys::Listed(keys) => keys.chunk_by(|a, b| a == b).map(<[i32]>::len).max().unwrap_or(0),
        Keys::Stored { .. } => keys.rows(),
    }
}

/// All the levels that merge some carries, given the cycles of a vertex with no rows and with a full run.
fn merge_cost(size: RunSize, [empty, full]: [f64; 2], mut carries: usize, width: usize, tiles: usize) -> Cost {
    let mut cost = Cost::default();
    while carries > 0 {
        let (runs, share) = (
            carries.div_ceil(size.rows),
            carries.min(size.rows) as f64 / size.rows as f64,
        );
        cost = cost
            + Cost::of(
                runs * width.div_ceil(size.columns),
                tiles,
                empty + share * (full - empty),
            );
        carries = if runs == 1 { 0 } else { 2 * runs };
    }
    cost
}

/// Estimates the vertices of one level.
struct Level<'l> {
    lowering: &'l Lowering<'l>,
    estimator: Estimator,
    keys: &'l Keys,
    op: SegmentOp,
}

impl Level<'_> {
    /// A softmax sends a row back for each member.
    fn returns_rows(&self) -> bool {
        self.op.summary.statistic == Statistic::Softmax && !self.estimator.merges
    }

    fn fits(&self, RunSize { rows, columns }: RunSize) -> bool {
        let states = self
            .estimator
            .state_bytes(columns * (rows.min(self.op.most_segments) + 2));
        let members = rows * (columns * self.estimator.bytes_each + 16);
        // A second superstep costs much more than room, so this step may take twice the usual memory.
        members * (1 + usize::from(self.returns_rows())) + states <= 2 * self.lowering.budget
    }

    fn most_rows(&self, total: usize, columns: usize) -> usize {
        ladder(total)
            .find(|&rows| self.fits(RunSize { rows, columns }))
            .unwrap_or(1)
    }

    /// The cycles of a vertex in a level of this many runs.
    fn cycles(&self, RunSize { rows, columns }: RunSize, runs: usize) -> f64 {
        let (
            target,
            SegmentOp {
                summary,
                width,
                most_segments,
            },
        ) = (self.lowering.target(), self.op);
        let segments = rows.min(most_segments.div_ceil(runs).saturating_add(1));
        let (sent, planes) = if self.returns_rows() {
            (rows, 1)
        } else {
            (segments, summary.results())
        };
        let row_bytes = planes * columns * summary.dtype.size();
        let put = match self.keys {
            Keys::Listed(_) => target.exchange_cycles(sent * row_bytes, sent),
            Keys::Stored { .. } => target.indexed_exchange_cycles(sent, row_bytes),
        };
        // Each block of columns needs the keys, and sends its part of the carries.
        let sharing = if columns < width {
            target.exchange_cycles(4 * rows, 0)
        } else {
            0.0
        };
        self.estimator
            .cycles(target, self.estimator.needs, [rows, segments, columns])
            + put
            + sharing
    }

    /// Each size that a level of carries could have, with the cycles that [`merge_cost`] takes.
    fn merge_sizes(&self) -> Vec<(RunSize, [f64; 2])> {
        let most = 2 * self.keys.rows().min(self.lowering.target().tiles).next_power_of_two();
        let sizes = halvings(self.op.width).flat_map(|columns| {
            let lengths = halvings(most.max(2 * SHORTEST_RUN)).take_while(|&rows| rows >= SHORTEST_RUN);
            lengths.map(move |rows| RunSize { rows, columns })
        });
        let fitting = sizes.filter(|&size| self.fits(size) || (size.rows, size.columns) == (SHORTEST_RUN, 1));
        fitting
            .map(|size| {
                (
                    size,
                    [0, size.rows].map(|rows| self.cycles(RunSize { rows, ..size }, 2)),
                )
            })
            .collect()
    }
}
