//! Each tile reduces the rows whose keys fall in its part of the table. Tiles that share a part add theirs up.

use zellige_data::DType;
use zellige_kernels::summary::{Statistic, Summary};
use zellige_kernels::table;
use zellige_machine::{Block, Meter, Operation, Route, Var};

use super::{Packed, Split, most_hits, streamed_part, vectors};
use crate::evaluator::Rows;
use crate::formula::{Formula, Keys};
use crate::lowering::Lowering;
use crate::operands::{Needs, Operands};
use crate::plan::{Cost, end_to_end, pieces};

/// One worker takes the keys in turn, since two might name one row.
fn work(meter: &mut Meter, keys: usize, hits: usize, vectors: usize) {
    meter.serial_instructions(32 + hits * (11 + 3 * (vectors - 1)) + (keys - hits) * 5);
}

/// The library's vertex has one worker, which stores a vector on each of its turns.
fn clear_work(meter: &mut Meter, dtype: DType, elements: usize, follows_library: bool) {
    match follows_library {
        true => meter.serial_instructions(vectors(dtype, elements)),
        false => meter.charge(Operation::Copy, dtype, elements),
    }
}

impl Lowering<'_> {
    /// Reduces rows by keys into `size` rows. One with no members holds the reduction's identity.
    pub fn split_scatter(&mut self, src: Formula, keys: &Keys, size: usize, summary: Summary) -> Var {
        let (Statistic::Reduced(reduction), dtype) = (summary.statistic, summary.dtype) else {
            unreachable!("composites are decomposed")
        };
        let whole = Split {
            keys: keys.rows(),
            rows: size,
            columns: src.elements / keys.rows(),
        };
        let src = self.fit_out_of_order(src, whole.columns);
        let bytes_each = Needs::of(src.operands(), whole.columns).buffer_bytes(&src);
        let (split, streamed) = self.plan_scatter(whole, dtype, bytes_each);
        let (vertices, steps) = (split.vertices(whole), split.keys.div_ceil(streamed));
        self.program
            .note_plan(format!("static scatter: {}", split.describe(whole, steps)));

        let parts: Vec<Block> = vertices.iter().map(|(_, table)| table.clone()).collect();
        let tables = self.packed("partial tables", dtype, &parts);
        let updates = self
            .follows_library()
            .then(|| self.lay_out_updates(&src, whole, split, streamed));
        for step in 0..steps {
            let block = |(keys, table): &(_, Block)| Block {
                rows: streamed_part(keys, step, streamed),
                ..table.clone()
            };
            let blocks: Vec<Block> = vertices.iter().map(block).collect();
            let mut set = self.program.compute_set("scatter in range", &tables.tiles);
            let mut operands = Operands::new(&mut set, whole.columns, &blocks, self.budget);
            let keys = operands.keys(keys);
            let rows = match updates {
                None => Rows::new(&mut operands, &src),
                Some(updates) => {
                    let first =
                        |block: &Block| block.columns.start * whole.keys + block.rows.start * block.columns.len();
                    let spans = blocks.iter().map(|block| first(block)..first(block) + block.elements());
                    Rows::Operand(set.read_bytes(Route::spans(updates, spans)))
                }
            };
            let (clears, route, parts) = (step == 0, tables.route.clone(), parts.clone());
            let table = if clears {
                set.write_bytes(route)
            } else {
                set.update_bytes(route)
            };
            set.run(move |tile| {
                let (part, keys, table) = (&parts[tile.index()], tile.read(keys), tile.write(table));
                if clears {
                    summary.clear(0, table);
                    clear_work(tile.meter, dtype, part.elements(), updates.is_some());
                }
                let hits = match keys.len() {
                    0 => 0,
                    _ => table::scatter(reduction, dtype, keys, part.rows.clone(), rows.get(tile), table),
                };
                work(tile.meter, keys.len(), hits, vectors(dtype, part.columns.len()));
                Ok(())
            });
        }
        self.merge_tables(tables, &parts[..parts.len() / split.counts(whole)[0]], whole, summary)
    }

    /// Reduces the tables as they are packed, and only then turns the `blocks` of the result into a matrix.
    fn merge_tables(&mut self, mut tables: Packed, blocks: &[Block], whole: Split, summary: Summary) -> Var {
        let key_parts = tables.tiles.len() / blocks.len();
        let shares = |block: &Block| {
            let columns = block.columns.clone();
            pieces(block.rows.clone(), block.rows.len().div_ceil(key_parts)).map(move |rows| Block {
                rows,
                columns: columns.clone(),
            })
        };
        let blocks: Vec<Block> = blocks.iter().flat_map(shares).collect();
        if key_parts > 1 {
            let var = self.reduce_axis(tables.var.into(), [1, key_parts, whole.rows * whole.columns], summary)[0];
            let route = Route::spans(var, end_to_end(blocks.iter().map(Block::elements)));
            tables = Packed {
                tiles: self.tiles(blocks.len()),
                var,
                route,
            };
        }
        if blocks[0].columns.len() == whole.columns && !self.follows_library() {
            return tables.var;
        }
        self.unpack(tables, whole.columns, blocks, key_parts > 1 || self.follows_library())
    }

    /// Also returns how many keys each step takes.
    fn plan_scatter(&self, whole: Split, dtype: DType, bytes_each: usize) -> (Split, usize) {
        let target = self.target();
        self.choose_split(whole.candidates(target.tiles).map(|split| {
            let ([key_parts, row_parts, column_parts], table) = (split.counts(whole), split.rows * split.columns);
            let streamed = (self.budget / (split.columns * bytes_each + 4)).clamp(1, split.keys);
            let step = target.exchange_cycles(streamed * (split.columns * bytes_each + 4), 0)
                + target.compute_cycles(|meter| {
                    work(
                        meter,
                        streamed,
                        most_hits(streamed, row_parts),
                        vectors(dtype, split.columns),
                    )
                });
            let once = target.exchange_cycles(table * dtype.size(), self.planned_pieces(split.rows, column_parts))
                + target.work_cycles(|meter| clear_work(meter, dtype, table, self.follows_library()));
            let cycles = step * split.keys.div_ceil(streamed) as f64 + once;
            let mut cost = Cost::of(key_parts * row_parts * column_parts, target.tiles, cycles);
            if key_parts > 1 {
                cost = cost + self.merge_estimate(key_parts, whole.rows * whole.columns * dtype.size());
            }
            ((split, streamed), cost.crowded(table * dtype.size(), self.budget))
        }))
    }

    /// Copies the rows into the library's layout: one block of columns after another.
    fn lay_out_updates(&mut self, src: &Formula, whole: Split, split: Split, streamed: usize) -> Var {
        let dtype = src.dtype();
        let rows = split.keys.div_ceil(split.counts(whole)[1]).min(streamed);
        let blocks: Vec<Block> = pieces(0..whole.columns, split.columns)
            .flat_map(|columns| {
                pieces(0..whole.keys, rows).map(move |rows| Block {
                    rows,
                    columns: columns.clone(),
                })
            })
            .collect();
        let updates = self.packed("updates", dtype, &blocks);
        let mut set = self.program.compute_set("lay out updates", &updates.tiles);
        let rows = Rows::new(&mut Operands::new(&mut set, whole.columns, &blocks, self.budget), src);
        let own = set.write_bytes(updates.route);
        set.run(move |tile| {
            let rows = rows.get(tile);
            tile.write(own).copy_from_slice(rows);
            tile.meter.charge(Operation::Copy, dtype, rows.len() / dtype.size());
            Ok(())
        });

        updates.var
    }
}
