//! How sorted rows are cut into equal runs for the tiles.

use std::ops::Range;

use zellige_graph::Grouping;
use zellige_kernels::index;
use zellige_kernels::summary::{Statistic, Summary};
use zellige_machine::Block;

use crate::formula::{Formula, Keys};
use crate::lowering::Lowering;
use crate::plan::{Allowance, Cost, choose_with, grid, ladder, pieces};
use crate::reducer::Members;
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
        Self { summary, width, most_segments: if by.partial { usize::MAX } else { by.size } }
    }
}

#[derive(Clone, Copy)]
struct RunPlan {
    rows: usize,
    columns: usize,
    closed: bool,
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
            return (Sorted { keys: keys.clone(), order: None }, Allowance::Own);
        }
        let mut looked_up = src.clone();
        looked_up.operands_mut().for_each(|operand| operand.lookup = Some((keys.clone(), op.width)));
        self.sort(keys, by, |lowering| {
            lowering.run_plans(&Members::Rows(looked_up), keys, op).into_iter().map(|(_, cost)| cost).collect()
        })
    }

    pub fn runs(&mut self, name: &str, members: &Members, keys: &Keys, op: SegmentOp, allowance: Allowance) -> Runs {
        let RunPlan { rows, columns, closed } = choose_with(allowance, self.run_plans(members, keys, op)).0;
        let even = pieces(0..keys.rows(), rows);
        let runs: Vec<Range<usize>> = match keys {
            Keys::Listed(keys) if closed => {
                let boundary = |at: usize| {
                    (at..keys.len()).find(|&row| row == 0 || keys[row] != keys[row - 1]).unwrap_or(keys.len())
                };
                even.map(|even| boundary(even.start)..boundary(even.end)).filter(|run| !run.is_empty()).collect()
            }
            _ => even.collect(),
        };
        let blocks = grid(runs.iter().cloned(), op.width, columns);
        self.program.note_plan(format!("{name}: runs of {rows} rows by {columns} columns, {} vertices", blocks.len()));
        let capacity = runs.iter().map(Range::len).max().unwrap_or(0).min(op.most_segments);
        Runs { rows: runs, columns, blocks, closed, capacity }
    }

    fn run_plans(&self, members: &Members, keys: &Keys, op: SegmentOp) -> Vec<(RunPlan, Cost)> {
        let SegmentOp { summary, width, most_segments } = op;
        let (target, total, estimator) = (self.target(), keys.rows(), members.estimator(summary, width));
        let longest = match keys {
            Keys::Listed(keys) => keys.chunk_by(|a, b| a == b).map(<[i32]>::len).max().unwrap_or(0),
            Keys::Stored { .. } => total,
        };
        // A softmax sends a row back for each member, from a second buffer.
        let returns_rows = summary.statistic == Statistic::Softmax && !members.are_states();
        let fits = |rows: usize, columns: usize| {
            let own = rows * (columns * estimator.bytes_each + 16);
            own + estimator.state_bytes(columns * (rows.min(most_segments) + 2)) / (1 + usize::from(returns_rows))
                <= self.budget
        };
        let plans =
            members.column_choices(width, |columns| fits(SHORTEST_RUN, columns)).into_iter().flat_map(|columns| {
                let fitting = ladder(total).find(|&rows| fits(rows, columns)).unwrap_or(1);
                let lengths = ladder(target.tiles).map(move |tiles| {
                    let runs = (tiles / width.div_ceil(columns)).max(1);
                    // Work that must be split over supersteps is split evenly.
                    total.div_ceil(runs * total.div_ceil(runs * fitting)).max(SHORTEST_RUN).next_multiple_of(2)
                });
                lengths.chain((longest <= fitting).then_some(longest)).map(move |rows| RunPlan {
                    rows,
                    columns,
                    closed: longest <= rows,
                })
            });
        let cost = |RunPlan { rows, columns, closed }| {
            let (runs, rows) = (total.div_ceil(rows), rows.min(total));
            let segments = rows.min(most_segments.div_ceil(runs).saturating_add(1));
            let (sent, planes) = if returns_rows { (rows, 1) } else { (segments, summary.results()) };
            let row_bytes = planes * columns * summary.dtype.size();
            let put = match keys {
                Keys::Listed(_) => target.exchange_cycles(sent * row_bytes, sent),
                Keys::Stored { .. } => {
                    target.indexed_exchange_cycles(sent, row_bytes)
                        + target.transfer_cycles(if columns < width { 4 * rows } else { 0 }, 0)
                }
            };
            // A closed run goes on to the end of its last segment.
            let slowest = if closed && runs > 1 { rows + longest / 2 } else { rows };
            let cycles = estimator.cycles(target, estimator.needs, [slowest, segments, columns]) + put;
            let level = Cost::of(runs * width.div_ceil(columns), target.tiles, cycles);
            if closed {
                return level;
            }
            level
                + self.merge_estimate(2 * runs, estimator.state_bytes(width))
                + Cost::of(1, 1, target.exchange_cycles(0, 0))
        };
        plans.map(|plan| (plan, cost(plan))).collect()
    }
}
