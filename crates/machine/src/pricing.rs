//! The cycles of a priced step's vertices, each from its own box and count, however the vertices were run.

use std::ops::Range;

use crate::grid::{Ranges, cells_in, count, first_of};
use crate::set::Set;
use crate::{Activity, Meter, StepCost, TileActivity, Work};

/// Many vertices of a step do the same work, which is then priced once. This many kinds are remembered.
const REMEMBERED: usize = 64;

/// Some vertices that did the same.
struct Kind {
    work: Work,
    cycles: u64,
    activity: Activity,
    vertices: u64,
}

impl Kind {
    fn slot_of(work: &Work) -> usize {
        const SCRAMBLE: u64 = 0x9e37_79b9_7f4a_7c15;
        let hash = ((work.count + (work.sizes[0] << 8)) as u64).wrapping_mul(SCRAMBLE);
        (hash >> (u64::BITS - REMEMBERED.ilog2())) as usize
    }

    fn book(self, cost: &mut StepCost) {
        cost.slowest_vertex = cost.slowest_vertex.max(self.cycles);
        cost.all_vertices += self.cycles * self.vertices;
        cost.activity.add_work(&self.activity, self.vertices);
    }
}

/// A range in stretches of pieces that are alike. Only the last piece has another size.
fn alike(pieces: &Range<usize>, are_distinct: bool) -> impl Iterator<Item = Range<usize>> + Clone + use<> {
    let last = pieces.end - 1;
    let len = if are_distinct { 1 } else { (last - pieces.start).max(1) };
    let others = (pieces.start..last).step_by(len).map(move |piece| piece..piece + len);
    others.chain(std::iter::once(last..last + 1))
}

/// What the vertices of one superstep do, apart from the cycles that they add to it. `busy` is told each one's tile
/// and cycles. `counts` has an entry for each pair of pieces along the first two axes, or none at all.
pub fn wave_cost(
    set: &Set,
    wave: &Ranges,
    meter: &mut Meter,
    counts: &[u32],
    mut busy: Option<&mut dyn FnMut(usize, u64)>,
) -> StepCost {
    let mut cost = StepCost::default();
    let Some(price) = &set.price else { return cost };
    let grid = &set.cells.grid;
    let seconds = grid.pieces(1);
    let mut kinds: [Option<Kind>; REMEMBERED] = [const { None }; REMEMBERED];
    for third in alike(&wave[2], false) {
        for fourth in alike(&wave[3], false) {
            for first in alike(&wave[0], set.counts || !set.cells.is_even()) {
                for second in alike(&wave[1], set.counts || set.cells.has_windows()) {
                    let cells = [first.clone(), second, third.clone(), fourth.clone()];
                    let cell = first_of(&cells);
                    let work = Work {
                        sizes: set.cells.sizes(cell),
                        is_first: cell[0] < grid.lanes[0],
                        count: counts.get(cell[0] * seconds + cell[1]).map_or(0, |&count| count as usize),
                    };
                    let slot = &mut kinds[Kind::slot_of(&work)];
                    if let Some(other) = slot.take_if(|kind| kind.work != work) {
                        other.book(&mut cost);
                    }
                    let kind = slot.get_or_insert_with(|| {
                        price(meter, work);
                        Kind {
                            work,
                            cycles: meter.take(),
                            activity: std::mem::take(&mut meter.activity),
                            vertices: 0,
                        }
                    });
                    kind.vertices += count(&cells) as u64;
                    if let Some(busy) = &mut busy {
                        cells_in(cells).for_each(|cell| busy(set.tile(cell), kind.cycles));
                    }
                }
            }
        }
    }
    kinds.into_iter().flatten().for_each(|kind| kind.book(&mut cost));
    cost
}

/// The same for a step whose supersteps are its own, with those cycles.
pub fn compute_cost(set: &Set, meter: &mut Meter, counts: &[u32]) -> StepCost {
    let mut cost = StepCost::default();
    set.waves
        .iter()
        .for_each(|wave| cost += wave_cost(set, wave, meter, counts, None));
    cost.compute = cost.slowest_vertex;
    cost
}

/// Adds each vertex's cycles to its tile, and those of merging a fold.
pub fn add_activity(set: &Set, meter: &mut Meter, counts: &[u32], tiles: &mut [TileActivity]) {
    for wave in &set.waves {
        wave_cost(
            set,
            wave,
            meter,
            counts,
            Some(&mut |tile, cycles| tiles[tile].busy += cycles),
        );
    }
    let lanes = set.folded_lanes();
    let Some((position, fold)) = set.fold.as_ref().filter(|_| lanes > 1) else {
        return;
    };
    let port = set.port(*position);
    for cell in set.vertices().filter(|cell| cell[0] < lanes) {
        let elements = set.part(port, cell).elements().next_multiple_of(lanes);
        meter.charge(fold.price, port.route.var.dtype(), elements);
        tiles[set.tile(cell)].busy += meter.take();
    }
    meter.activity = Default::default();
}
