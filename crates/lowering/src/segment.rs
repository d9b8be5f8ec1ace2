//! Reductions by an index whose rows can be sent straight to the tile that wants them.
//!
//! The keys are sorted, and each tile takes an equal run of the sorted rows, so that hubs cost no more than even
//! graphs. It puts the segments inside its run over a result that is already filled with the empty value. Its first
//! and last segment may go on in other runs, so it leaves their states in two carry slots. The carries are again
//! rows with sorted keys, and the same vertex reduces them, level by level, until one run holds them all.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use zellige_data::Reduction;
use zellige_graph::Grouping;
use zellige_kernels::summary::{Statistic, Summary};
use zellige_kernels::{Segments, index};
use zellige_machine::{Route, Var};

use crate::carries::{Carries, withhold_ends};
use crate::formula::{Formula, Keys, Operand};
use crate::lowering::Lowering;
use crate::operands::Operands;
use crate::plan::{Allowance, grid};
use crate::reducer::{Members, Reducer};
use crate::runs::{RunSize, Runs, SegmentOp};
use crate::sort::Sorted;

impl Lowering<'_> {
    /// Returns a matrix with a row for each segment.
    pub fn reduce_segments(&mut self, src: Formula, keys: &Keys, by: Grouping, reduction: Reduction) -> Rc<Var> {
        let summary = Summary {
            statistic: Statistic::Reduced(reduction),
            dtype: src.dtype(),
        };
        let op = SegmentOp::new(summary, src.elements / keys.rows(), by);
        let src = self.fit_out_of_order(src, op.width);
        let (src, keys, allowance) = match self.can_carry(&src, keys, by) {
            true => {
                let (values, keys) = self.sort_carrying(src, keys, by);
                (values, keys, Allowance::Own)
            }
            false => {
                let (Sorted { keys, order }, allowance) = self.sorted_for(&src, keys, by, op);
                (
                    order.iter().fold(src, |src, order| self.in_order(src, order, op.width)),
                    keys,
                    allowance,
                )
            }
        };
        let members = Members::Rows(src);
        let plan = self.plan_runs(&members, &keys, op, allowance);
        let result = self.compute(
            Formula::splat(summary.dtype, by.size * op.width, reduction.empty_value()),
            None,
        );
        if let Some((carries, keys)) = self.reduce_runs(&members, &keys, op, &[*result], plan.first) {
            self.merge_carries(carries, keys, op, &[*result], plan.merges);
        }
        result
    }

    /// Puts each segment that has carries in `results`, which has a matrix for each of the summary's results.
    pub fn merge_carries(&mut self, carries: Vec<Var>, keys: Keys, op: SegmentOp, results: &[Var], size: RunSize) {
        let states = Members::States(carries.into_iter().map(Formula::from).collect());
        if let Some((carries, keys)) = self.reduce_runs(&states, &keys, op, results, size) {
            self.merge_carries(carries, keys, op, results, size);
        }
    }

    /// The formula's rows as `order` picks them. Each operand is looked up, so that nothing is stored for each row.
    fn in_order(&mut self, mut formula: Formula, order: &Keys, width: usize) -> Formula {
        for operand in formula
            .operands_mut()
            .filter(|operand| !operand.narrowed(width, width).is_one_row)
        {
            let keys = operand
                .lookup
                .as_ref()
                .map_or_else(|| order.clone(), |(own, _)| self.reorder(own, order));
            *operand = self.with_plain_rows(
                Operand {
                    lookup: Some((keys, width)),
                    ..operand.clone()
                },
                width,
            );
        }
        formula
    }

    /// One level. Returns the carries and their keys, if there are any.
    fn reduce_runs(
        &mut self,
        members: &Members,
        keys: &Keys,
        op: SegmentOp,
        results: &[Var],
        size: RunSize,
    ) -> Option<(Vec<Var>, Keys)> {
        let name = if members.are_states() {
            "merge carries"
        } else {
            "reduce segments"
        };
        let SegmentOp { summary, width, .. } = op;
        let Runs {
            rows: runs,
            columns,
            blocks,
            closed,
            capacity,
        } = self.runs(name, keys, op, size);
        let mut set = self.program.compute_set(name, &self.tiles(blocks.len()));
        let mut operands = Operands::new(&mut set, width, &blocks, self.budget);
        let (words, stride) = (operands.keys(keys), keys.stride());
        let reducer = Reducer::new(&mut operands, summary, members);

        let (ends, table) = (set.scratch::<i32>(capacity), set.scratch::<i32>(capacity));
        let (slots, listed) = destinations(keys, &runs, closed, capacity);
        let slots = grid(slots, width, columns);
        let route = |&var: &Var| {
            let route = Route::blocks(var, width, slots.clone());
            if let Some(listed) = &listed {
                route.listed(listed.clone())
            } else {
                route.indexed(table.table())
            }
        };
        let reducer = reducer.writing(&mut set, results.iter().map(route).collect(), &slots);
        let (carries, next) = (!closed)
            .then(|| Carries::new(&mut set, summary, keys, &runs, width, columns))
            .unzip();
        set.run(move |tile| {
            let (ends, destinations) = (tile.write(ends), tile.write(table));
            let count = index::Keys {
                words: tile.read(words),
                stride,
            }
            .runs(ends, destinations);
            let segments = Segments {
                width: blocks[tile.index()].columns.len(),
                ends: &ends[..count],
            };
            let mut states = reducer.run(tile, segments);
            carries
                .iter()
                .for_each(|carries| carries.fill(tile, &states, segments, withhold_ends(&mut destinations[..count])));
            summary.finish(segments.elements(), &mut states);
            tile.shorten(table, count);
            Ok(())
        });
        next
    }
}

/// For each run, its entries in the table of destinations, and that table if it is known now.
fn destinations(
    keys: &Keys,
    runs: &[Range<usize>],
    closed: bool,
    capacity: usize,
) -> (Vec<Range<usize>>, Option<Arc<[i32]>>) {
    let Keys::Listed(keys) = keys else {
        return (runs.iter().map(|run| 0..run.len().min(capacity)).collect(), None);
    };
    let mut table = Vec::new();
    let entries = |run: &Range<usize>| {
        let first = table.len();
        table.extend(keys[run.clone()].chunk_by(|a, b| a == b).map(|segment| segment[0]));
        if !closed {
            withhold_ends(&mut table[first..]);
        }
        first..table.len()
    };
    (runs.iter().map(entries).collect(), Some(table.into()))
}
