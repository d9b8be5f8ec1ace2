//! A stable radix sort of keys across the tiles.
//!
//! For each digit, every tile counts its keys, one tile for each few digit values adds those counts up across the
//! tiles, and every tile then knows where each of its keys belongs and puts it there.

use std::rc::Rc;

use bytemuck::cast_slice;
use zellige_data::{DType, Layout};
use zellige_graph::Grouping;
use zellige_kernels::index::{self, exclusive_scan, pair_up};
use zellige_machine::{Block, Mapping, Meter, Operation, Route, Var};

use crate::formula::{Formula, Keys, Operand, Term};
use crate::lowering::Lowering;
use crate::operands::{Operands, blocks_of, spread};
use crate::plan::{Allowance, Cost, choose, choose_before, grid, ladder, pieces};

const WIDEST_DIGIT: u32 = 11;

/// Keys in order.
#[derive(Clone)]
pub struct Sorted {
    pub keys: Keys,
    /// The position that each came from, unless they were in order already.
    pub order: Option<Keys>,
}

#[derive(Clone, Copy)]
struct SortPlan {
    passes: u32,
    /// The keys on each tile.
    run: usize,
}

fn key_bits(by: Grouping) -> u32 {
    (by.size + usize::from(by.partial)).next_power_of_two().ilog2().max(1)
}

fn count_work(meter: &mut Meter, keys: usize, digits: usize) {
    meter.charge(Operation::Copy, DType::I32, digits);
    meter.instructions(5 * keys);
}

fn scan_work(meter: &mut Meter, counts: usize) {
    meter.instructions(3 * counts);
}

fn rank_work(meter: &mut Meter, keys: usize, digits: usize) {
    meter.instructions(4 * digits + 7 * keys);
}

impl Lowering<'_> {
    /// Sorts the keys of a grouping. A constant index is sorted now. `next` gives the costs of the step after.
    pub fn sort(&mut self, keys: &Keys, by: Grouping, next: impl FnOnce(&Self) -> Vec<Cost>) -> (Sorted, Allowance) {
        let mut allowance = Allowance::Own;
        if let Some((_, sorted)) = self.sorts.iter().find(|(known, _)| known == keys) {
            return (sorted.clone(), allowance);
        }
        let sorted = match keys {
            Keys::Listed(keys) => {
                let mut pairs: Vec<u64> = keys
                    .iter()
                    .zip(0..)
                    .map(|(&key, position)| u64::from(key as u32) << 32 | position)
                    .collect();
                pairs.sort_unstable();
                let half = |shift: u32| Keys::Listed(pairs.iter().map(|pair| (pair >> shift) as i32).collect());
                Sorted {
                    keys: half(32),
                    order: Some(half(0)),
                }
            }
            Keys::Stored { .. } => {
                let bits = key_bits(by);
                let plan;
                (plan, allowance) = choose_before(self.sort_plans(keys.rows(), bits), next(self));
                let pairs = self.sort_by_plan(keys, None, bits, plan);
                Sorted {
                    keys: pairs.clone(),
                    order: Some(pairs),
                }
            }
        };
        self.sorts.push((keys.clone(), sorted.clone()));
        (sorted, allowance)
    }

    /// Whether each row is one word, which a sort can carry in place of its position, and no other op needs the order.
    pub fn can_carry(&self, src: &Formula, keys: &Keys, by: Grouping) -> bool {
        let is_private = matches!(keys, Keys::Stored { var, .. } if Rc::strong_count(var) == 1);
        is_private && !by.sorted && !src.is_splat() && src.elements == keys.rows() && src.dtype().size() == 4
    }

    /// The words and their keys, in order.
    pub fn sort_carrying(&mut self, words: Formula, keys: &Keys, by: Grouping) -> (Formula, Keys) {
        let (dtype, rows, words) = (words.dtype(), keys.rows(), self.stored(words));
        let plan = choose(self.sort_plans(rows, key_bits(by))).0;
        let pairs = self.sort_by_plan(keys, Some(&words), key_bits(by), plan);
        let words = Operand {
            view: Layout {
                offset: 0,
                axes: vec![(rows, 2)],
            },
            ..crate::operands::words(&mut self.program, &pairs)
        };
        (Formula::of(Term::Load(words), dtype, rows), pairs)
    }

    fn sort_plans(&self, keys: usize, bits: u32) -> Vec<(SortPlan, Cost)> {
        let target = self.target();
        let plans = (bits.div_ceil(WIDEST_DIGIT)..=bits).flat_map(|passes| {
            ladder(target.tiles.min(keys)).map(move |tiles| SortPlan {
                passes,
                run: keys.div_ceil(tiles).min(self.budget / 16).max(1),
            })
        });
        let costs = plans.map(|plan @ SortPlan { passes, run }| {
            let (vertices, digits) = (keys.div_ceil(run), 1usize << bits.div_ceil(passes));
            let (scanners, scanned) = (digits.min(target.tiles), vertices * digits.div_ceil(target.tiles));
            let counts = target.exchange_cycles(4 * digits, digits);
            let count = target.compute_cycles(|meter| count_work(meter, run, digits)) + counts;
            let rank = target.compute_cycles(|meter| rank_work(meter, run, digits))
                + counts
                + target.indexed_exchange_cycles(run, 8);
            let scan = target.compute_cycles(|meter| scan_work(meter, scanned))
                + 2.0 * target.transfer_cycles(4 * scanned, scanned);
            let cost = (Cost::of(vertices, target.tiles, count + rank) + Cost::of(scanners, target.tiles, scan))
                .times(passes as usize);
            (plan, cost.crowded(8 * scanned.max(digits), self.budget))
        });
        costs.collect()
    }

    /// The (position, key) pairs of the low `bits` of some keys, in order.
    pub fn radix_sort(&mut self, keys: &Keys, bits: u32) -> Keys {
        self.sort_by_plan(keys, None, bits, choose(self.sort_plans(keys.rows(), bits)).0)
    }

    fn sort_by_plan(
        &mut self,
        keys: &Keys,
        mut carried: Option<&Operand>,
        bits: u32,
        SortPlan { passes, run }: SortPlan,
    ) -> Keys {
        let rows = keys.rows();
        let blocks = grid(pieces(0..rows, run), 1, 1);
        self.program.note_plan(format!(
            "radix sort of {bits} bits in {passes} passes, {run} keys on each of {} tiles",
            blocks.len()
        ));
        let (mut keys, mut shift) = (keys.clone(), 0);
        for pass in 0..passes {
            let digit_bits = (bits - shift).div_ceil(passes - pass);
            let pairs = self.program.variable("sorted keys", DType::I32, 2 * rows);
            let mapping = if blocks.len() <= self.target().tiles {
                Mapping::even(2 * rows, 2 * run, blocks.len())
            } else {
                spread(self.target(), pairs, 2, usize::MAX)
            };
            self.program.map(pairs, mapping);
            let offsets = self.count_digits(&keys, &blocks, shift, 1 << digit_bits);
            self.put_in_order(&keys, carried.take(), &blocks, shift, offsets, pairs);
            (keys, shift) = (
                Keys::Stored {
                    var: Rc::new(pairs),
                    offset: 0,
                    stride: 2,
                    rows,
                },
                shift + digit_bits,
            );
        }
        keys
    }

    /// For each digit and vertex, how many keys with that digit earlier vertices have. Then each digit's total.
    fn count_digits(&mut self, keys: &Keys, blocks: &[Block], shift: u32, digits: usize) -> [Var; 2] {
        let (vertices, stride) = (blocks.len(), keys.stride());
        let digits_each = digits.div_ceil(self.target().tiles);
        let scanners = self.tiles(digits.div_ceil(digits_each));
        let shards = |size: usize| {
            scanners
                .iter()
                .copied()
                .zip(pieces(0..digits, digits_each).map(move |own| own.len() * size))
        };
        let counts = self
            .program
            .mapped("digit counts", DType::I32, Mapping::new(shards(vertices)));
        let totals = self.program.mapped("digit totals", DType::I32, Mapping::new(shards(1)));

        let mut set = self.program.compute_set("count digits", &self.tiles(vertices));
        let words = Operands::new(&mut set, 1, blocks, self.budget).keys(keys);
        let own_counts = set.write::<i32>(column_each(counts, digits, vertices));
        set.run(move |tile| {
            let keys = index::Keys {
                words: tile.read(words),
                stride,
            };
            keys.histogram(shift, tile.write(own_counts));
            count_work(tile.meter, keys.count(), digits);
            Ok(())
        });

        let routes = [counts, totals].map(|var| self.program.shards(var));
        let mut set = self.program.compute_set("scan counts", &scanners);
        let [counts_route, totals_route] = routes;
        let (own_counts, own_totals) = (set.update::<i32>(counts_route), set.write::<i32>(totals_route));
        set.run(move |tile| {
            let counts = tile.write(own_counts);
            for (counts, total) in counts.chunks_mut(vertices).zip(tile.write(own_totals)) {
                *total = exclusive_scan(counts);
            }
            scan_work(tile.meter, counts.len());
            Ok(())
        });
        [counts, totals]
    }

    fn put_in_order(
        &mut self,
        keys: &Keys,
        carried: Option<&Operand>,
        blocks: &[Block],
        shift: u32,
        [offsets, totals]: [Var; 2],
        pairs: Var,
    ) {
        let (vertices, stride, digits, run) = (blocks.len(), keys.stride(), totals.elements(), blocks[0].rows.len());
        let mut set = self.program.compute_set("rank keys", &self.tiles(vertices));
        let words = Operands::new(&mut set, 1, blocks, self.budget).keys(keys);
        let carried = carried.map(|words| blocks_of(set.program(), words, 1, blocks.to_vec()));
        let carried = carried.map(|route| set.read_bytes(route));
        let offsets = set.read::<i32>(column_each(offsets, digits, vertices));
        let totals = set.read::<i32>(Route::spans(totals, blocks.iter().map(|_| 0..digits)));
        let (next, places) = (set.scratch::<i32>(digits), set.scratch::<i32>(run));
        let own_rows = blocks.iter().map(|block| Block {
            rows: 0..block.rows.len(),
            columns: 0..2,
        });
        let sent = set.write::<i32>(Route::blocks(pairs, 2, own_rows).indexed(places.table().permutation()));
        set.run(move |tile| {
            let (keys, next, sent) = (
                index::Keys {
                    words: tile.read(words),
                    stride,
                },
                tile.write(next),
                tile.write(sent),
            );
            let mut smaller = 0;
            for ((next, offset), total) in next.iter_mut().zip(tile.read(offsets)).zip(tile.read(totals)) {
                (*next, smaller) = (smaller + offset, smaller + total);
            }
            keys.rank(shift, next, tile.write(places));
            match carried.map(|words| cast_slice::<u8, i32>(tile.read(words))) {
                Some(words) => pair_up(words.iter().copied(), keys.words, sent),
                None if stride == 1 => pair_up((tile.index() * run) as i32.., keys.words, sent),
                None => sent.copy_from_slice(keys.words),
            }
            rank_work(tile.meter, keys.count(), digits);
            Ok(())
        });
    }

    /// The keys that `order` picks.
    pub fn reorder(&mut self, keys: &Keys, order: &Keys) -> Keys {
        if let Some((.., known)) = self
            .reordered
            .iter()
            .find(|known| known.0 == *keys && known.1 == *order)
        {
            return known.clone();
        }
        let reordered = match (keys, order) {
            (Keys::Listed(keys), Keys::Listed(order)) => {
                Keys::Listed(order.iter().map(|&position| keys[position as usize]).collect())
            }
            _ => {
                let words = crate::operands::words(&mut self.program, keys);
                self.stored_keys(
                    Operand {
                        lookup: Some((order.clone(), 1)),
                        ..words
                    }
                    .into(),
                )
            }
        };
        self.reordered.push((keys.clone(), order.clone(), reordered.clone()));
        reordered
    }
}

/// Gives vertex `i` column `i` of a matrix.
fn column_each(matrix: Var, rows: usize, vertices: usize) -> Route {
    Route::blocks(
        matrix,
        vertices,
        (0..vertices).map(|vertex| Block {
            rows: 0..rows,
            columns: vertex..vertex + 1,
        }),
    )
}
