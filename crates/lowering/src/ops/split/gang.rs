//! The function of a scatter's vertices. It takes any box of them, and merges the parts of its lanes in order.

use zellige_data::{DType, Reduction};
use zellige_kernels::Found;
use zellige_kernels::scatter::Totals;
use zellige_machine::{In, Out, Tile};

use super::scatter::{KEYS, ROWS};
use super::shares::Shares;
use crate::formula::evaluator::Evaluator;
use crate::ops::reducer::summary_of;

pub struct Gang {
    pub shares: Shares,
    pub reduction: Reduction,
    pub dtype: DType,
    /// The grouping of members decides the bits, so each lane needs a part of its own.
    pub rounds: bool,
    pub workers: usize,
    pub members: Evaluator,
    pub keys: In<i32>,
    pub out: Out<u8>,
}

impl Gang {
    pub fn run(&self, tile: &mut Tile<'_>) {
        let [entries, rows, outer, inner] = tile.positions();
        let (keys, out) = (tile.read(self.keys), tile.write(self.out));
        if tile.is_first() {
            summary_of(self.reduction, self.dtype).clear(0, out);
        }
        if keys.is_empty() {
            return;
        }
        let (key_pieces, row_pieces) = (&tile.pieces()[KEYS], &tile.pieces()[ROWS]);
        let mut totals = Totals::new(self.reduction, self.dtype, rows, out);
        let mut reader = self.members.open(tile);
        let mut add = |totals: &mut Totals<'_>, found: &mut Found| {
            reader.visit_rows(found.positions(), |own, members| {
                totals.add(&found.keys()[own], members)
            });
            found.clear();
        };
        let mut found = Found::default();
        let mut tallies = vec![0; row_pieces.len() * self.workers];
        let lanes = self.shares.grid.lanes[KEYS];
        for lane in key_pieces.clone().take(lanes) {
            let has_own_part = self.rounds && lane > key_pieces.start;
            for piece in (lane..key_pieces.end).step_by(lanes) {
                let earlier = found.keys().len();
                self.shares.search(piece, row_pieces, (entries.start, keys), &mut found);
                // Other columns have the same keys.
                if outer.start == 0 && inner.start == 0 {
                    let counts = self.shares.counts(row_pieces, &found.keys()[earlier..], &mut tallies);
                    for (row_piece, count) in row_pieces.clone().zip(counts) {
                        tile.count([piece, row_piece], count);
                    }
                }
                if !has_own_part {
                    add(&mut totals, &mut found);
                }
            }
            if has_own_part {
                totals.open(&mut found);
                add(&mut totals, &mut found);
                totals.close();
            }
        }
    }
}
