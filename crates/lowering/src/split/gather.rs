//! Each tile copies the rows that fall in its part of the table. If there are several parts, a second stage chooses.

use zellige_data::DType;
use zellige_kernels::table;
use zellige_machine::{Block, Meter, Operation, Route, Var};

use super::{Split, most_hits, streamed_part, vectors};
use crate::formula::{Formula, Keys};
use crate::lowering::Lowering;
use crate::operands::{Operands, blocks_of, result};
use crate::plan::{Cost, grid, pieces};

/// The workers share the keys.
fn work(meter: &mut Meter, keys: usize, hits: usize, vectors: usize) {
    meter.serial_instructions(30);
    meter.instructions(hits * (19 + 2 * vectors) + (keys - hits) * 8);
}

impl Lowering<'_> {
    /// The row of `src` that each key names, or zeros.
    pub fn split_gather(&mut self, src: Formula, keys: &Keys, width: usize) -> Var {
        let (dtype, whole) = (
            src.dtype(),
            Split {
                keys: keys.rows(),
                rows: src.elements / width,
                columns: width,
            },
        );
        let src = self.stored(src);
        let (split, streamed) = self.plan_gather(whole, dtype);
        let (vertices, steps) = (split.vertices(whole), split.rows.div_ceil(streamed));
        self.program
            .note_plan(format!("static gather: {}", split.describe(whole, steps)));

        let picked: Vec<Block> = vertices
            .iter()
            .map(|(keys, table)| Block {
                rows: keys.clone(),
                ..table.clone()
            })
            .collect();
        let candidates = self.packed("candidates", dtype, &picked);
        for step in 0..steps {
            let part = |(_, table): &(_, Block)| Block {
                rows: streamed_part(&table.rows, step, streamed),
                ..table.clone()
            };
            let parts: Vec<Block> = vertices.iter().map(part).collect();
            let mut set = self.program.compute_set("gather in range", &candidates.tiles);
            let keys = Operands::new(&mut set, width, &picked, self.budget).keys(keys);
            let table = blocks_of(set.program(), &src, width, parts.clone());
            let (table, route) = (set.read_bytes(table), candidates.route.clone());
            let rows = if step == 0 {
                set.write_bytes(route)
            } else {
                set.update_bytes(route)
            };
            set.run(move |tile| {
                let (part, keys, rows) = (&parts[tile.index()], tile.read(keys), tile.write(rows));
                if step == 0 {
                    rows.fill(0);
                    tile.meter
                        .charge(Operation::Copy, dtype, keys.len() * part.columns.len());
                }
                let hits = match part.rows.len() {
                    0 => 0,
                    _ => table::gather(dtype, keys, part.rows.clone(), tile.read(table), rows),
                };
                work(tile.meter, keys.len(), hits, vectors(dtype, part.columns.len()));
                Ok(())
            });
        }
        let has_one_stage = split.rows == whole.rows;
        let stacked = vertices.iter().map(|(keys, table)| {
            let first = table.rows.start / split.rows * whole.keys;
            Block {
                rows: first + keys.start..first + keys.end,
                ..table.clone()
            }
        });
        let candidates = self.unpack(
            candidates,
            width,
            stacked.collect(),
            self.follows_library() && !has_one_stage,
        );
        if has_one_stage {
            candidates
        } else {
            self.choose_candidates(candidates, keys, whole, split)
        }
    }

    /// Also returns how many table rows each step takes.
    fn plan_gather(&self, whole: Split, dtype: DType) -> (Split, usize) {
        let target = self.target();
        self.choose_split(whole.candidates(target.tiles).map(|split| {
            let ([key_parts, row_parts, column_parts], picked) =
                (split.counts(whole), split.keys * split.columns * dtype.size());
            let streamed = (self.budget / (split.columns * dtype.size())).clamp(1, split.rows);
            let steps = split.rows.div_ceil(streamed);
            let hits = most_hits(split.keys, row_parts * steps);
            let step = target.exchange_cycles(streamed * split.columns * dtype.size() + 4 * split.keys, 0)
                + target.compute_cycles(|meter| work(meter, split.keys, hits, vectors(dtype, split.columns)));
            let once = target.exchange_cycles(picked, self.planned_pieces(split.keys, column_parts));
            let mut cost = Cost::of(
                key_parts * row_parts * column_parts,
                target.tiles,
                step * steps as f64 + once,
            );
            if row_parts > 1 {
                cost = cost + self.second_stage_estimate(row_parts, whole.keys * whole.columns * dtype.size());
            }
            ((split, streamed), cost.crowded(picked + 4 * split.keys, self.budget))
        }))
    }

    /// The library reckons with the exchange alone.
    fn second_stage_estimate(&self, parts: usize, bytes: usize) -> Cost {
        let target = self.target();
        match self.follows_library() {
            true => Cost::of(
                1,
                1,
                target.exchange_cycles(parts * bytes.div_ceil(target.tiles), parts),
            ),
            false => self.merge_estimate(parts, bytes),
        }
    }

    /// Each part of the table left a candidate for each key. This keeps that of the part that holds the key's row.
    fn choose_candidates(&mut self, candidates: Var, keys: &Keys, whole: Split, split: Split) -> Var {
        let (dtype, width, parts) = (candidates.dtype(), whole.columns, whole.rows.div_ceil(split.rows));
        let (keys, rows_each) = match self.follows_library() {
            true => (self.divide_keys(keys, split.rows), 1),
            // A divisor that is known now needs only a multiplication, inside the vertex.
            false => (keys.clone(), split.rows),
        };
        let size = (whole.keys * width)
            .div_ceil(self.target().tiles)
            .min(self.budget / (parts * dtype.size()))
            .max(1);
        let blocks = grid(pieces(0..whole.keys, size.div_ceil(width)), width, size.min(width));
        let mut set = self.program.compute_set("choose candidates", &self.tiles(blocks.len()));
        let keys = Operands::new(&mut set, width, &blocks, self.budget).keys(&keys);
        let across_parts = blocks.iter().map(|block| {
            let first = block.rows.start * width + block.columns.start;
            Block {
                rows: 0..parts,
                columns: first..first + block.elements(),
            }
        });
        let all = set.read_bytes(Route::blocks(candidates, whole.keys * width, across_parts));
        let (chosen, route) = result(&mut set, &self.name, dtype, width, blocks);
        let out = set.write_bytes(route);
        set.run(move |tile| {
            let (keys, all, out) = (tile.read(keys), tile.read(all), tile.write(out));
            let (block, row) = (out.len(), out.len() / keys.len());
            for (nth, (&key, out)) in keys.iter().zip(out.chunks_mut(row)).enumerate() {
                out.copy_from_slice(&all[key.max(0) as usize / rows_each * block + nth * row..][..row]);
            }
            work(tile.meter, keys.len(), keys.len(), row.div_ceil(8));
            Ok(())
        });
        chosen
    }

    /// The part of the table that each key is in, found in a step of its own.
    fn divide_keys(&mut self, keys: &Keys, rows_each: usize) -> Keys {
        let size = keys.rows().div_ceil(self.target().tiles).min(self.budget / 8).max(1);
        let blocks = grid(pieces(0..keys.rows(), size), 1, 1);
        let parts = self.packed("table parts", DType::I32, &blocks);
        let mut set = self.program.compute_set("divide keys", &parts.tiles);
        let keys = Operands::new(&mut set, 1, &blocks, self.budget).keys(keys);
        let own = set.write::<i32>(parts.route);
        set.run(move |tile| {
            let keys = tile.read(keys);
            tile.write(own)
                .iter_mut()
                .zip(keys)
                .for_each(|(part, key)| *part = key / rows_each as i32);
            tile.meter.integer_divisions(keys.len());
            Ok(())
        });
        self.stored_keys(parts.var.into())
    }
}
