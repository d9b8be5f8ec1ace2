//! The cycles of a priced step's vertices, each from its own box and count, however the vertices were run.

use std::ops::Range;

use crate::grid::{Cell, alone};
use crate::set::{Price, Set};
use crate::{Meter, StepCost, TileActivity, Work};

/// `counts` has an entry for each pair of pieces along the first two axes, or none at all.
fn cycles(set: &Set, price: &Price, meter: &mut Meter, counts: &[u32], cell: Cell) -> u64 {
    let grid = &set.cells.grid;
    let sizes = set.cells.positions(&alone(cell)).map(|positions| positions.len());
    let count = if counts.is_empty() {
        0
    } else {
        counts[cell[0] * grid.pieces(1) + cell[1]] as usize
    };
    price(
        meter,
        Work {
            sizes,
            is_first: cell[0] < grid.lanes[0],
            count,
        },
    );
    meter.take()
}

/// Pieces that stand for all of a range, each with how many it stands for. Only the last piece has another size.
fn representatives(pieces: &Range<usize>, are_distinct: bool) -> impl Iterator<Item = (usize, u64)> + Clone + use<> {
    let last = pieces.end - 1;
    let alike = if are_distinct { 1 } else { (last - pieces.start).max(1) };
    (pieces.start..last)
        .step_by(alike)
        .map(move |piece| (piece, alike as u64))
        .chain([(last, 1)])
}

pub fn compute_cost(set: &Set, meter: &mut Meter, counts: &[u32]) -> StepCost {
    let mut cost = StepCost::default();
    let Some(price) = &set.price else { return cost };
    for wave in &set.waves {
        let mut slowest = 0;
        for (third, thirds) in representatives(&wave[2], false) {
            for (fourth, fourths) in representatives(&wave[3], false) {
                for (first, firsts) in representatives(&wave[0], set.counts || set.cells.bounds.is_some()) {
                    for (second, seconds) in representatives(&wave[1], set.counts) {
                        let own = cycles(set, price, meter, counts, [first, second, third, fourth]);
                        slowest = slowest.max(own);
                        cost.all_vertices += own * firsts * seconds * thirds * fourths;
                    }
                }
            }
        }
        cost.slowest_vertex += slowest;
        cost.compute += slowest;
    }
    cost
}

/// Adds each vertex's cycles to its tile, and those of merging a fold.
pub fn add_activity(set: &Set, meter: &mut Meter, counts: &[u32], tiles: &mut [TileActivity]) {
    let Some(price) = &set.price else { return };
    let lanes = set.folded_lanes();
    for cell in set.vertices() {
        let busy = &mut tiles[set.tile(cell)].busy;
        *busy += cycles(set, price, meter, counts, cell);
        if let Some((position, fold)) = set.fold.as_ref().filter(|_| lanes > 1 && cell[0] < lanes) {
            let port = set.port(*position);
            meter.charge(
                fold.price,
                port.route.var.dtype(),
                set.part(port, cell).elements().next_multiple_of(lanes),
            );
            *busy += meter.take();
        }
    }
}
