//! Softmax, fused: a row goes to a tile once, is normalised there among its segment, and goes to its place.
//!
//! A run's first and last segment may go on in other runs. Their maxima and sums are merged as carries, and a second
//! step takes only their rows again.

use std::ops::Range;

use zellige_data::{Binary, DType, Unary};
use zellige_graph::{Grouping, Op};
use zellige_kernels::softmax::Softmax;
use zellige_kernels::summary::{Statistic, Summary};
use zellige_kernels::{Segments, index};
use zellige_machine::{Block, ComputeSet, Meter, Operation, Out, Route, SKIP, Tile, Var};

use crate::carries::Carries;
use crate::dense::{AxisCut, lines_in};
use crate::evaluator::Rows;
use crate::formula::{Formula, Keys, Operand};
use crate::lowering::Lowering;
use crate::operands::{Operands, blocks_of, result, spread};
use crate::plan::{end_to_end, grid, pieces};
use crate::reducer::{self, Members};
use crate::runs::{Runs, SegmentOp};
use crate::sort::Sorted;

fn summary(kernel: Softmax) -> Summary {
    Summary {
        statistic: Statistic::Softmax,
        dtype: kernel.dtype,
    }
}

/// The work after a segment's maximum, exponentials and sum are there.
fn finish_work(meter: &mut Meter, kernel: Softmax, members: usize, segments: usize) {
    meter.charge(
        Operation::Arithmetic,
        kernel.dtype,
        members * (1 + usize::from(kernel.is_log)),
    );
    meter.charge(
        if kernel.is_log {
            Operation::Log
        } else {
            Operation::Divide
        },
        kernel.dtype,
        segments,
    );
}

/// The part of a vertex that normalises the segments of its rows.
struct Normalizer {
    kernel: Softmax,
    rows: Rows,
    statistics: [Out<u8>; 2],
    out: Out<u8>,
}

impl Normalizer {
    fn new(set: &mut ComputeSet<'_>, kernel: Softmax, rows: Rows, statistics: usize, out: Route) -> Self {
        let statistics = [(); 2].map(|()| set.scratch(statistics * kernel.dtype.size()));
        Self {
            kernel,
            rows,
            statistics,
            out: set.write_bytes(out),
        }
    }

    /// `meanwhile` sees the maxima and the sums. Returns the result.
    fn run<'t>(
        &self,
        tile: &mut Tile<'t>,
        segments: Segments<'_>,
        meanwhile: impl FnOnce(&mut Tile<'t>, &[&mut [u8]]),
    ) -> &'t mut [u8] {
        let (kernel, rows, out) = (self.kernel, self.rows.get(tile), tile.write(self.out));
        let [max, sum] = self.statistics.map(|plane| tile.write(plane));
        kernel.begin(rows, segments, [max, sum], out);
        meanwhile(tile, &[max, sum]);
        kernel.finish(rows, segments, max, sum, out);
        let members = rows.len() / kernel.dtype.size();
        reducer::work(
            tile.meter,
            summary(kernel),
            false,
            [members / segments.width, segments.ends.len(), segments.width],
        );
        finish_work(tile.meter, kernel, members, segments.elements());
        out
    }
}

/// What the first step leaves about each run's first and last segment.
struct Ends {
    /// Their sizes, for each vertex. The second is 0 if they are one segment.
    sizes: Var,
    /// The positions of their rows, and then skips, if the order is only known at run time.
    positions: Option<Var>,
    keys: Keys,
    statistics: [Var; 2],
}

impl Lowering<'_> {
    /// Along the middle axis of a tensor.
    pub fn softmax_axis(&mut self, src: Formula, shape @ [outer, len, inner]: [usize; 3], kernel: Softmax) -> Formula {
        let src = if src.is_positional() {
            self.stored(src).into()
        } else {
            src
        };
        let AxisCut {
            blocks,
            results,
            parts,
            operand_width,
            operand_blocks,
        } = self.cut_axis(&Members::Rows(src.clone()), shape, summary(kernel));
        if parts > 1 {
            // A line lies on several tiles, so it is reduced first and then normalised where it lies.
            let statistics = self.reduce_axis(src.clone(), shape, summary(kernel));
            let [max, sum] = [0, 1].map(|plane| Formula::from(statistics[plane]));
            let mut spread = |statistic| self.view(statistic, &Op::Expand, &[outer, 1, inner], &shape);
            let shifted = src.binary(Binary::Sub, spread(max));
            return match kernel.is_log {
                true => shifted.binary(Binary::Sub, spread(sum.unary(Unary::Log))),
                false => shifted.unary(Unary::Exp).binary(Binary::Div, spread(sum)),
            };
        }
        let src = self.fit(src, operand_width);
        self.program
            .note_plan(format!("softmax of whole lines of {len}, {} vertices", blocks.len()));
        let mut set = self.program.compute_set("normalise lines", &self.tiles(blocks.len()));
        let rows = Rows::new(
            &mut Operands::new(&mut set, operand_width, &operand_blocks, self.budget),
            &src,
        );
        let (out, route) = result(&mut set, &self.name, kernel.dtype, inner, blocks.clone());
        let normalizer = Normalizer::new(&mut set, kernel, rows, results[0].elements(), route);
        let ends = set.scratch::<i32>(results[0].rows.len());
        set.run(move |tile| {
            let segments = lines_in(&blocks[tile.index()], len, tile.write(ends));
            normalizer.run(tile, segments, |_, _| {});
            Ok(())
        });
        self.program.watch(out);
        out.into()
    }

    pub fn softmax_segments(&mut self, src: Formula, keys: &Keys, by: Grouping, kernel: Softmax) -> Var {
        let (op, src) = (
            SegmentOp::new(summary(kernel), src.elements / keys.rows(), by),
            self.contiguous(src),
        );
        let (sorted, allowance) = self.sorted_for(&src.clone().into(), keys, by, op);
        let Sorted { keys, order } = &sorted;
        let in_order = |operand: Operand| Operand {
            lookup: order.clone().map(|order| (order, op.width)),
            ..operand
        };
        let members = Formula::from(in_order(src.clone()));
        let plan = self.plan_runs(&Members::Rows(members.clone()), keys, op, allowance);
        let runs = self.runs("normalise segments", keys, op, plan.first);

        let mut set = self
            .program
            .compute_set("normalise segments", &self.tiles(runs.blocks.len()));
        let (out, own_blocks) = order
            .is_none()
            .then(|| result(&mut set, &self.name, kernel.dtype, op.width, runs.blocks.clone()))
            .unzip();
        let out = out.unwrap_or_else(|| matrix(set.program(), &self.name, kernel.dtype, keys.rows(), op.width));
        let mut operands = Operands::new(&mut set, op.width, &runs.blocks, self.budget);
        let (words, stride, rows) = (operands.keys(keys), keys.stride(), Rows::new(&mut operands, &members));
        let places = own_blocks
            .unwrap_or_else(|| operands.route(&in_order(Operand::whole(out.into())), op.width, runs.blocks.clone()));
        let normalizer = Normalizer::new(&mut set, kernel, rows, runs.capacity * runs.columns, places);
        let (ends, segment_keys) = (set.scratch::<i32>(runs.capacity), set.scratch::<i32>(runs.capacity));
        let (carries, carried) = (!runs.closed)
            .then(|| Carries::new(&mut set, op.summary, keys, &runs.rows, op.width, runs.columns))
            .unzip();
        let mut own = |name, is_needed: bool, size: fn(&Block) -> usize| {
            let own = is_needed.then(|| set.own(name, DType::I32, runs.blocks.iter().map(size)));
            own.map(|(var, route)| (var, set.write::<i32>(route))).unzip()
        };
        let (sizes, own_sizes) = own("end sizes", !runs.closed, |_| 2);
        let (positions, own_positions) = own("end rows", !runs.closed && keys.is_order(), |block| block.rows.len());
        let blocks = runs.blocks.clone();
        set.run(move |tile| {
            let (words, ends, segment_keys) = (tile.read(words), tile.write(ends), tile.write(segment_keys));
            let count = index::Keys { words, stride }.runs(ends, segment_keys);
            let (segments, segment_keys) = (
                Segments {
                    width: blocks[tile.index()].columns.len(),
                    ends: &ends[..count],
                },
                &segment_keys[..count],
            );
            let out = normalizer.run(tile, segments, |tile, states| {
                carries.iter().for_each(|carries| {
                    carries.fill(tile, states, segments, [segment_keys[0], segment_keys[count - 1]])
                });
            });
            let row = segments.width * kernel.dtype.size();
            for (outside, _) in segments
                .rows()
                .zip(segment_keys)
                .filter(|&(_, &key)| by.partial && key == SKIP)
            {
                out[outside.start * row..outside.end * row].fill(0);
            }
            let [head, tail] = end_rows(segments.ends);
            own_sizes
                .iter()
                .for_each(|&own| tile.write(own).copy_from_slice(&[head.len() as i32, tail.len() as i32]));
            if let Some(positions) = own_positions.map(|own| tile.write(own)) {
                positions.fill(SKIP);
                positions
                    .iter_mut()
                    .zip(head.chain(tail))
                    .for_each(|(position, row)| *position = words[2 * row]);
                tile.meter.charge(Operation::Copy, DType::I32, positions.len());
            }
            Ok(())
        });

        if let (Some((carries, keys)), Some(sizes)) = (carried, sizes) {
            let name = |what: &str| format!("{what} for {}", self.name);
            let statistics = ["maximum", "sum"]
                .map(name)
                .map(|name| matrix(&mut self.program, &name, kernel.dtype, by.size, op.width));
            self.merge_carries(carries, keys.clone(), op, &statistics, plan.merges);
            self.normalize_ends(
                kernel,
                [src, Operand::whole(out.into())],
                &sorted,
                &runs,
                Ends {
                    sizes,
                    positions,
                    keys,
                    statistics,
                },
            );
        }
        self.program.watch(out);
        out
    }

    fn normalize_ends(&mut self, kernel: Softmax, [src, out]: [Operand; 2], sorted: &Sorted, runs: &Runs, ends: Ends) {
        let width = src.elements() / sorted.keys.rows();
        let mut set = self
            .program
            .compute_set("normalise ends", &self.tiles(runs.blocks.len()));
        let mut own = |var| {
            let route = set.program().shards(var);
            set.read::<i32>(route)
        };
        let (sizes, positions) = (own(ends.sizes), ends.positions.map(own));
        let mut routes =
            |blocks: Vec<Block>| [&src, &out].map(|operand| blocks_of(set.program(), operand, width, blocks.clone()));
        let [from, to] = match (positions, &sorted.keys, &sorted.order) {
            (Some(positions), ..) => {
                let entries = grid(runs.rows.iter().map(|run| 0..run.len()), width, runs.columns);
                routes(entries).map(|route| route.indexed(positions.table().trimmed()))
            }
            (_, Keys::Listed(keys), Some(Keys::Listed(order))) => {
                let lists: Vec<Vec<i32>> = runs
                    .rows
                    .iter()
                    .map(|run| listed_ends(&keys[run.clone()], &order[run.clone()]))
                    .collect();
                let entries = grid(end_to_end(lists.iter().map(Vec::len)), width, runs.columns);
                routes(entries).map(|route| route.listed(lists.concat().into()))
            }
            _ => routes(runs.blocks.clone()),
        };
        let is_packed = sorted.order.is_some();
        let (rows, out) = (
            set.read_bytes(from),
            if is_packed {
                set.write_bytes(to)
            } else {
                set.update_bytes(to)
            },
        );
        let mut operands = Operands::new(
            &mut set,
            width,
            &grid(pieces(0..2 * runs.rows.len(), 2), width, runs.columns),
            self.budget,
        );
        let keys = operands.keys(&ends.keys);
        let [max, sum] = ends.statistics.map(|var| {
            operands
                .connect(&Operand {
                    lookup: Some((ends.keys.clone(), width)),
                    ..Operand::whole(var.into())
                })
                .port
        });
        let spent = set.scratch::<u8>(runs.columns * kernel.dtype.size());
        set.run(move |tile| {
            let (rows, out, spent) = (tile.read(rows), tile.write(out), tile.write(spent));
            let (sizes, row) = (tile.read(sizes), tile.read(max).len() / 2);
            let [head, tail] = [0, 1].map(|end| sizes[end] as usize * row);
            let spans = [
                0..head,
                if is_packed {
                    head..head + tail
                } else {
                    rows.len() - tail..rows.len()
                },
            ];
            for (end, span) in spans.into_iter().enumerate().filter(|(_, span)| !span.is_empty()) {
                let (rows, out, max) = (&rows[span.clone()], &mut out[span], &tile.read(max)[end * row..][..row]);
                if tile.read(keys)[end] == SKIP {
                    out.fill(0);
                    continue;
                }
                let (segment, members) = (
                    Segments {
                        width: row / kernel.dtype.size(),
                        ends: &sizes[end..=end],
                    },
                    rows.len() / kernel.dtype.size(),
                );
                if !kernel.is_log {
                    kernel.exponentiate(rows, segment, max, out);
                    tile.meter.charge(Operation::Exp, kernel.dtype, members);
                }
                spent[..row].copy_from_slice(&tile.read(sum)[end * row..][..row]);
                kernel.finish(rows, segment, max, spent, out);
                finish_work(tile.meter, kernel, members, segment.width);
            }
            Ok(())
        });
    }
}

/// The rows of the first segment, and of the last if that is another.
fn end_rows(ends: &[i32]) -> [Range<usize>; 2] {
    let last = ends.len() - 1;
    [
        0..ends[0] as usize,
        ends[last.saturating_sub(1)] as usize..ends[last] as usize,
    ]
}

/// The positions of those rows, for a run that is known at compile time.
fn listed_ends(keys: &[i32], positions: &[i32]) -> Vec<i32> {
    let ends: Vec<i32> = end_to_end(keys.chunk_by(|a, b| a == b).map(<[i32]>::len))
        .iter()
        .map(|rows| rows.end as i32)
        .collect();
    end_rows(&ends).map(|rows| &positions[rows]).concat()
}

/// A new matrix that lies evenly on all tiles.
fn matrix(program: &mut zellige_machine::Program, name: &str, dtype: DType, rows: usize, width: usize) -> Var {
    let var = program.variable(name, dtype, rows * width);
    program.map(var, spread(program.target(), var, width, usize::MAX));
    var
}
