//! Scatter and gather by a run-time index under static exchanges, split as Graphcore's library splits them.
//!
//! The exchange cannot depend on a key, so a key goes to every tile that might own its row, and the tile skips those
//! outside its part of the table. The work is split by keys, by table rows and by columns. One side stays on each
//! tile, and the other is streamed through it in as many steps as memory needs.

use std::ops::Range;

use zellige_data::DType;
use zellige_kernels::summary::{Statistic, Summary};
use zellige_kernels::table;
use zellige_machine::{Block, Meter, Operation, Route, Var};

use crate::evaluator::Rows;
use crate::formula::{Formula, Keys};
use crate::lowering::Lowering;
use crate::operands::{Operands, blocks_of, result, spread};
use crate::plan::{Cost, choose, grid, halvings, ladder, pieces};

/// The most keys, table rows and columns on one tile.
#[derive(Clone, Copy, Debug)]
struct Split {
    keys: usize,
    rows: usize,
    columns: usize,
}

impl Split {
    fn counts(self, whole: Self) -> [usize; 3] {
        [whole.keys.div_ceil(self.keys), whole.rows.div_ceil(self.rows), whole.columns.div_ceil(self.columns)]
    }

    /// For each vertex, its keys and its block of the table.
    fn vertices(self, whole: Self) -> Vec<(Range<usize>, Block)> {
        let table = grid(pieces(0..whole.rows, self.rows), whole.columns, self.columns);
        pieces(0..whole.keys, self.keys)
            .flat_map(|keys| table.iter().map(move |block| (keys.clone(), block.clone())))
            .collect()
    }

    /// The splits that use up to `tiles` tiles.
    fn candidates(self, tiles: usize) -> impl Iterator<Item = Self> {
        halvings(self.columns).flat_map(move |columns| {
            let left = (tiles / self.columns.div_ceil(columns)).max(1);
            ladder(left.min(self.keys)).flat_map(move |key_parts| {
                ladder((left / key_parts).min(self.rows)).map(move |row_parts| Self {
                    keys: self.keys.div_ceil(key_parts),
                    rows: self.rows.div_ceil(row_parts),
                    columns,
                })
            })
        })
    }
}

/// One worker takes the keys in turn, since two might name one row.
fn scatter_work(meter: &mut Meter, keys: usize, hits: usize, words: usize) {
    meter.serial_instructions(32 + hits * (11 + 3 * (words - 1)) + (keys - hits) * 5);
}

/// The workers share the keys.
fn gather_work(meter: &mut Meter, keys: usize, hits: usize, words: usize) {
    meter.serial_instructions(30);
    meter.instructions(hits * (19 + 2 * words.div_ceil(2)) + (keys - hits) * 8);
}

fn words(dtype: DType, columns: usize) -> usize {
    (columns * dtype.size()).div_ceil(4)
}

impl Lowering<'_> {
    /// Reduces rows by keys into `size` rows. One with no members holds the reduction's identity.
    pub fn split_scatter(&mut self, src: Formula, keys: &Keys, size: usize, summary: Summary) -> Var {
        let (Statistic::Reduced(reduction), dtype) = (summary.statistic, summary.dtype) else {
            unreachable!("composites are decomposed")
        };
        let whole = Split { keys: keys.rows(), rows: size, columns: src.elements / keys.rows() };
        let src = self.fit_out_of_order(src, whole.columns);
        let bytes_each = crate::operands::Needs::of(src.operands(), whole.columns).buffer_bytes(&src);
        let (split, streamed) = self.plan_scatter(whole, dtype, bytes_each);
        let (vertices, [key_parts, row_parts, column_parts]) = (split.vertices(whole), split.counts(whole));
        let steps = split.keys.div_ceil(streamed);
        self.program.note_plan(format!(
            "static scatter: keys in {key_parts} parts, rows in {row_parts}, columns in {column_parts}, {steps} steps"
        ));

        let tiles = self.tiles(vertices.len());
        let mut tables = None;
        for step in 0..steps {
            let block = |(keys, table): &(Range<usize>, Block)| {
                let first = keys.end.min(keys.start + step * streamed);
                Block { rows: first..keys.end.min(first + streamed), columns: table.columns.clone() }
            };
            let mut set = self.program.compute_set("scatter in range", &tiles);
            let mut operands =
                Operands::new(&mut set, whole.columns, &vertices.iter().map(block).collect::<Vec<_>>(), self.budget);
            let (keys, rows) = (operands.keys(keys), Rows::new(&mut operands, &src));
            let route = tables
                .get_or_insert_with(|| {
                    set.own("partial tables", dtype, vertices.iter().map(|(_, table)| table.elements())).1
                })
                .clone();
            let table = if step == 0 { set.write_bytes(route) } else { set.update_bytes(route) };
            let vertices = vertices.clone();
            set.run(move |tile| {
                let (part, keys, table) = (&vertices[tile.index()].1, tile.read(keys), tile.write(table));
                if step == 0 {
                    summary.clear(0, table);
                    tile.meter.charge(Operation::Copy, dtype, part.elements());
                }
                let hits = if keys.is_empty() {
                    0
                } else {
                    table::scatter(reduction, dtype, keys, part.rows.clone(), rows.get(tile), table)
                };
                scatter_work(tile.meter, keys.len(), hits, words(dtype, part.columns.len()));
                Ok(())
            });
        }
        let stacked = vertices.iter().map(|(keys, table)| shifted(table, keys.start / split.keys * size));
        let partials = self.unpack(&tiles, tables, dtype, whole.columns, stacked.collect());
        if key_parts == 1 {
            partials
        } else {
            self.reduce_axis(partials.into(), [1, key_parts, size * whole.columns], summary)[0]
        }
    }

    /// Also returns how many keys each step takes.
    fn plan_scatter(&self, whole: Split, dtype: DType, bytes_each: usize) -> (Split, usize) {
        let target = self.target();
        let costs = whole.candidates(target.tiles).map(|split| {
            let ([key_parts, row_parts, column_parts], table) = (split.counts(whole), split.rows * split.columns);
            let streamed = (self.budget / (split.columns * bytes_each + 4)).clamp(1, split.keys);
            let pieces = |rows| if column_parts > 1 { rows } else { 0 };
            let step = target.exchange_cycles(streamed * (split.columns * bytes_each + 4), 0)
                + target.compute_cycles(|meter| {
                    scatter_work(meter, streamed, streamed / row_parts, words(dtype, split.columns))
                });
            let once = target.exchange_cycles(table * dtype.size(), pieces(split.rows))
                + target.compute.f32.copy * table as f64;
            let cost = Cost::of(
                key_parts * row_parts * column_parts,
                target.tiles,
                step * split.keys.div_ceil(streamed) as f64 + once,
            );
            let cost = if key_parts == 1 {
                cost
            } else {
                cost + self.merge_estimate(key_parts, whole.rows * whole.columns * dtype.size())
            };
            ((split, streamed), cost.crowded(table * dtype.size(), self.budget))
        });
        choose(costs).0
    }

    /// Sends each vertex's packed block to its place in a new matrix.
    fn unpack(
        &mut self,
        tiles: &[usize],
        packed: Option<Route>,
        dtype: DType,
        width: usize,
        blocks: Vec<Block>,
    ) -> Var {
        let matrix = self.program.variable(&self.name, dtype, blocks.iter().map(Block::elements).sum());
        self.program.map(matrix, spread(self.target(), matrix, width, usize::MAX));
        let mut set = self.program.compute_set("rearrange", tiles);
        packed.into_iter().for_each(|packed| set.send(packed, Route::blocks(matrix, width, blocks.clone())));
        set.exchange();
        matrix
    }

    /// The row of `src` that each key names, or zeros.
    pub fn split_gather(&mut self, src: Formula, keys: &Keys, width: usize) -> Var {
        let (dtype, whole) = (src.dtype(), Split { keys: keys.rows(), rows: src.elements / width, columns: width });
        let src = self.stored(src);
        let (split, streamed) = self.plan_gather(whole, dtype);
        let (vertices, [key_parts, row_parts, column_parts]) = (split.vertices(whole), split.counts(whole));
        let steps = split.rows.div_ceil(streamed);
        self.program.note_plan(format!(
            "static gather: keys in {key_parts} parts, rows in {row_parts}, columns in {column_parts}, {steps} steps"
        ));

        let tiles = self.tiles(vertices.len());
        let picked: Vec<Block> =
            vertices.iter().map(|(keys, table)| Block { rows: keys.clone(), columns: table.columns.clone() }).collect();
        let mut packed = None;
        for step in 0..steps {
            let part = |(_, table): &(Range<usize>, Block)| {
                let first = table.rows.end.min(table.rows.start + step * streamed);
                Block { rows: first..table.rows.end.min(first + streamed), ..table.clone() }
            };
            let parts: Vec<Block> = vertices.iter().map(part).collect();
            let mut set = self.program.compute_set("gather in range", &tiles);
            let keys = Operands::new(&mut set, width, &picked, self.budget).keys(keys);
            let table = blocks_of(set.program(), &src, width, parts.clone());
            let table = set.read_bytes(table);
            let route = packed
                .get_or_insert_with(|| set.own("candidates", dtype, picked.iter().map(Block::elements)).1)
                .clone();
            let rows = if step == 0 { set.write_bytes(route) } else { set.update_bytes(route) };
            set.run(move |tile| {
                let (part, keys, rows) = (&parts[tile.index()], tile.read(keys), tile.write(rows));
                if step == 0 {
                    rows.fill(0);
                }
                let hits = if part.rows.is_empty() {
                    0
                } else {
                    table::gather(dtype, keys, part.rows.clone(), tile.read(table), rows)
                };
                gather_work(tile.meter, keys.len(), hits, words(dtype, part.columns.len()));
                Ok(())
            });
        }
        let stacked = picked
            .iter()
            .zip(&vertices)
            .map(|(rows, (_, table))| shifted(rows, table.rows.start / split.rows * whole.keys));
        let candidates = self.unpack(&tiles, packed, dtype, width, stacked.collect());
        if row_parts == 1 { candidates } else { self.choose_candidates(candidates, keys, whole, split) }
    }

    /// Also returns how many table rows each step takes.
    fn plan_gather(&self, whole: Split, dtype: DType) -> (Split, usize) {
        let target = self.target();
        let costs = whole.candidates(target.tiles).map(|split| {
            let ([key_parts, row_parts, column_parts], picked) =
                (split.counts(whole), split.keys * split.columns * dtype.size());
            let streamed = (self.budget / (split.columns * dtype.size())).clamp(1, split.rows);
            let steps = split.rows.div_ceil(streamed);
            let step = target.exchange_cycles(streamed * split.columns * dtype.size() + 4 * split.keys, 0)
                + target.compute_cycles(|meter| {
                    gather_work(meter, split.keys, split.keys / (row_parts * steps), words(dtype, split.columns))
                });
            let once = target.exchange_cycles(picked, if column_parts > 1 { split.keys } else { 0 });
            let cost = Cost::of(key_parts * row_parts * column_parts, target.tiles, step * steps as f64 + once);
            let cost = if row_parts == 1 {
                cost
            } else {
                cost + self.merge_estimate(row_parts, whole.keys * whole.columns * dtype.size())
            };
            ((split, streamed), cost.crowded(picked + 4 * split.keys, self.budget))
        });
        choose(costs).0
    }

    /// Each part of the table left a candidate for each key. This keeps that of the part that holds the key's row.
    fn choose_candidates(&mut self, candidates: Var, keys: &Keys, whole: Split, split: Split) -> Var {
        let (dtype, width, parts) = (candidates.dtype(), whole.columns, whole.rows.div_ceil(split.rows));
        let size = (whole.keys * width).div_ceil(self.target().tiles).min(self.budget / (parts * dtype.size())).max(1);
        let blocks = grid(pieces(0..whole.keys, size.div_ceil(width)), width, size.min(width));
        let mut set = self.program.compute_set("choose candidates", &self.tiles(blocks.len()));
        let keys = Operands::new(&mut set, width, &blocks, self.budget).keys(keys);
        let across_parts = blocks.iter().map(|block| {
            let first = block.rows.start * width + block.columns.start;
            Block { rows: 0..parts, columns: first..first + block.elements() }
        });
        let all = set.read_bytes(Route::blocks(candidates, whole.keys * width, across_parts));
        let (chosen, route) = result(&mut set, &self.name, dtype, width, blocks);
        let out = set.write_bytes(route);
        set.run(move |tile| {
            let (keys, all, out) = (tile.read(keys), tile.read(all), tile.write(out));
            let (block, row) = (out.len(), out.len() / keys.len());
            for (nth, (&key, out)) in keys.iter().zip(out.chunks_mut(row)).enumerate() {
                out.copy_from_slice(&all[key.max(0) as usize / split.rows * block + nth * row..][..row]);
            }
            gather_work(tile.meter, keys.len(), keys.len(), row.div_ceil(4));
            Ok(())
        });
        chosen
    }
}

fn shifted(block: &Block, rows: usize) -> Block {
    Block { rows: block.rows.start + rows..block.rows.end + rows, columns: block.columns.clone() }
}
