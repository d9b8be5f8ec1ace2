//! Reductions along a whole axis. An axis that is too long for one tile is reduced in parts, level by level.

use zellige_kernels::Segments;
use zellige_kernels::summary::Summary;
use zellige_machine::{Block, Var};

use crate::formula::Formula;
use crate::lowering::Lowering;
use crate::operands::{Needs, Operands, result};
use crate::plan::{Cost, choose, grid, ladder, pieces};
use crate::reducer::{Members, Reducer};

#[derive(Clone, Copy, Debug)]
struct AxisPlan {
    /// The whole lines that each vertex takes, if `part` is the whole axis.
    lines: usize,
    /// The positions along the axis that each vertex takes.
    part: usize,
    columns: usize,
}

/// One level's blocks of the tensor and of its result.
pub struct AxisCut {
    pub blocks: Vec<Block>,
    pub results: Vec<Block>,
    /// The parts that each line is cut into.
    pub parts: usize,
    /// The same blocks, in a matrix of the width that suits the operands.
    pub operand_width: usize,
    pub operand_blocks: Vec<Block>,
}

/// The whole lines, or the one part of a line, in a block.
pub fn lines_in<'e>(block: &Block, len: usize, ends: &'e mut [i32]) -> Segments<'e> {
    let each = block.rows.len().min(len);
    let ends = &mut ends[..block.rows.len() / each];
    ends.iter_mut()
        .zip(1..)
        .for_each(|(end, count)| *end = count * each as i32);
    Segments {
        width: block.columns.len(),
        ends,
    }
}

impl Lowering<'_> {
    /// Reduces the middle axis of a tensor, which has elements.
    pub fn reduce_axis(&mut self, src: Formula, [outer, mut len, inner]: [usize; 3], summary: Summary) -> Vec<Var> {
        let mut members = Members::Rows(src);
        loop {
            let (planes, parts) = self.reduce_level(members, [outer, len, inner], summary);
            if parts == 1 {
                planes
                    .iter()
                    .take(usize::from(summary.results() == 1))
                    .for_each(|&plane| self.program.watch(plane));
                return planes;
            }
            (members, len) = (Members::States(planes.into_iter().map(Formula::from).collect()), parts);
        }
    }

    fn plan_axis(
        &self,
        members: &Members,
        [outer, len, inner]: [usize; 3],
        summary: Summary,
        grain: usize,
    ) -> AxisPlan {
        let (target, estimator) = (self.target(), members.estimator(summary, inner));
        let most = (self.budget / (estimator.bytes_each + estimator.state_bytes(1).div_ceil(len)).max(1)).max(2);
        // An input takes the mapping that whole rows give it, and so needs no exchange.
        let moved = members
            .formulas()
            .iter()
            .flat_map(Formula::operands)
            .filter(|operand| !operand.is_whole() || self.program.mapping(*operand.var).is_some());
        let needs_in_rows = Needs::of(moved, inner);
        let plans = members
            .column_choices(inner, |columns| 2 * columns <= most)
            .into_iter()
            .flat_map(|columns| {
                ladder(target.tiles).map(move |tiles| {
                    let rows = (outer * len)
                        .div_ceil((tiles / inner.div_ceil(columns)).max(1))
                        .min(most / columns)
                        .max(2);
                    let lines = if columns == inner && grain * len <= most / columns {
                        (rows / len).max(1).next_multiple_of(grain)
                    } else {
                        (rows / len).max(1)
                    };
                    AxisPlan {
                        lines: lines.min(outer),
                        part: len.div_ceil(len.div_ceil(rows)),
                        columns,
                    }
                })
            });
        let costs = plans.map(|plan @ AxisPlan { lines, part, columns }| {
            let (parts, lines) = (len.div_ceil(part), if part == len { lines } else { 1 });
            let vertices = outer.div_ceil(lines) * parts * inner.div_ceil(columns);
            let needs = if columns == inner && vertices <= target.tiles {
                needs_in_rows
            } else {
                estimator.needs
            };
            let cost = Cost::of(
                vertices,
                target.tiles,
                estimator.cycles(target, needs, [lines * part, lines, columns]),
            );
            (
                plan,
                if parts == 1 {
                    cost
                } else {
                    cost + self.merge_estimate(parts, estimator.state_bytes(outer * inner))
                },
            )
        });
        choose(costs).0
    }

    /// Roughly what it takes to merge this many states of this size.
    pub fn merge_estimate(&self, states: usize, bytes: usize) -> Cost {
        const FAN_IN: usize = 64;
        let target = self.target();
        let fixed = target.exchange_cycles(0, 0) + target.compute_cycles(|_| {});
        let moving = |bytes: usize| 2.0 * target.transfer_cycles(bytes, 0);
        let (levels, on_one_tile) = (
            states.ilog(2 * FAN_IN) + 1,
            (states * bytes / target.tiles).max(8 * states.min(FAN_IN)),
        );
        Cost {
            cycles: f64::from(levels) * fixed + moving(on_one_tile),
            work: fixed + moving(states * bytes),
        }
    }

    pub fn cut_axis(&self, members: &Members, shape @ [outer, len, inner]: [usize; 3], summary: Summary) -> AxisCut {
        // A lookup or broadcast that spans several lines stays fused if each vertex takes whole rows of it.
        let natural = members.formulas()[0].natural_width();
        let grain = if natural.is_multiple_of(len * inner) {
            natural / (len * inner)
        } else {
            1
        };
        let AxisPlan { lines, part, columns } = self.plan_axis(members, shape, summary, grain);
        let parts = len.div_ceil(part);
        let line_groups = || pieces(0..outer, lines);
        let (blocks, results) = if parts == 1 {
            (
                grid(
                    line_groups().map(|lines| lines.start * len..lines.end * len),
                    inner,
                    columns,
                ),
                grid(line_groups(), inner, columns),
            )
        } else {
            let rows = (0..outer).flat_map(|line| pieces(line * len..(line + 1) * len, part));
            (
                grid(rows, inner, columns),
                grid(pieces(0..outer * parts, 1), inner, columns),
            )
        };
        let spans_rows =
            parts == 1 && columns == inner && lines.is_multiple_of(grain) && natural.is_multiple_of(len * inner);
        let (operand_width, operand_blocks) = match spans_rows {
            true => (
                natural,
                grid(
                    line_groups().map(|lines| lines.start / grain..lines.end / grain),
                    natural,
                    natural,
                ),
            ),
            false => (inner, blocks.clone()),
        };
        AxisCut {
            blocks,
            results,
            parts,
            operand_width,
            operand_blocks,
        }
    }

    /// Returns the planes, and the number of parts that each line is still in.
    fn reduce_level(
        &mut self,
        members: Members,
        shape @ [_, len, inner]: [usize; 3],
        summary: Summary,
    ) -> (Vec<Var>, usize) {
        let AxisCut {
            blocks,
            results,
            parts,
            operand_width,
            operand_blocks,
        } = self.cut_axis(&members, shape, summary);
        let members = match members {
            Members::Rows(rows) => Members::Rows(self.fit_out_of_order(rows, operand_width)),
            states => states,
        };
        self.program.note_plan(format!(
            "reduce lines of {len} in pieces of {}, on {} tiles",
            len.div_ceil(parts),
            blocks.len().min(self.target().tiles)
        ));

        let mut set = self.program.compute_set("reduce axis", &self.tiles(blocks.len()));
        let reducer = Reducer::new(
            &mut Operands::new(&mut set, operand_width, &operand_blocks, self.budget),
            summary,
            &members,
        );
        let kept = if parts == 1 {
            summary.results()
        } else {
            summary.planes()
        };
        let (planes, routes) = (0..kept)
            .map(|_| result(&mut set, &self.name, summary.dtype, inner, results.clone()))
            .unzip();
        let reducer = reducer.writing(&mut set, routes, &results);
        let ends = set.scratch::<i32>(results[0].rows.len());
        set.run(move |tile| {
            let segments = lines_in(&blocks[tile.index()], len, tile.write(ends));
            let mut states = reducer.run(tile, segments);
            if parts == 1 {
                summary.finish(segments.elements(), &mut states);
            }
            Ok(())
        });
        (planes, parts)
    }
}
