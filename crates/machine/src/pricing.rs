//! The cycles of a priced step's vertices, each from its own box and count, however the vertices were run.

use std::ops::Range;

use crate::grid::{Ranges, cells_in};
use crate::set::{Price, Set};
use crate::{Activity, Meter, StepCost, TileActivity, Work};

/// Many vertices of a step do the same work, which is then priced once. This many kinds are remembered.
const REMEMBERED: usize = 64;

/// Prices the vertices of a superstep that differ only along its first two axes.
struct Pricer<'a> {
    price: &'a Price,
    meter: &'a mut Meter,
    /// The sizes along the other two axes, and the vertices along those.
    columns: [usize; 2],
    copies: u64,
    kinds: [Kind; REMEMBERED],
    /// What one vertex of each kind does.
    activities: [Activity; REMEMBERED],
    cost: &'a mut StepCost,
}

/// Some vertices that did the same.
#[derive(Clone, Copy, Default)]
struct Kind {
    sizes: [u32; 2],
    count: u32,
    cycles: u64,
    vertices: u64,
}

impl Pricer<'_> {
    /// Adds some vertices, and returns the cycles of each.
    #[inline]
    fn add(&mut self, sizes: [u32; 2], count: u32, is_first: bool, vertices: usize) -> u64 {
        const SCRAMBLE: u32 = 0x9e37_79b9;
        let hash = (count ^ count >> 11 ^ sizes[0] << 8 ^ sizes[1] << 20).wrapping_mul(SCRAMBLE);
        let slot = (hash >> (u32::BITS - REMEMBERED.ilog2())) as usize;
        let kind = &self.kinds[slot];
        if (kind.vertices == 0) | (kind.sizes != sizes) | (kind.count != count) {
            self.replace(slot, sizes, count, is_first);
        }
        self.kinds[slot].vertices += vertices as u64;
        self.kinds[slot].cycles
    }

    fn replace(&mut self, slot: usize, sizes: [u32; 2], count: u32, is_first: bool) {
        self.book(slot);
        let work = Work {
            sizes: [sizes[0] as usize, sizes[1] as usize, self.columns[0], self.columns[1]],
            is_first,
            count: count as usize,
        };
        (self.price)(self.meter, work);
        self.kinds[slot] = Kind {
            sizes,
            count,
            cycles: self.meter.take(),
            vertices: 0,
        };
        self.activities[slot] = std::mem::take(&mut self.meter.activity);
    }

    fn book(&mut self, slot: usize) {
        let Kind { cycles, vertices, .. } = self.kinds[slot];
        if vertices > 0 {
            self.cost.slowest_vertex = self.cost.slowest_vertex.max(cycles);
            self.cost.all_vertices += cycles * vertices * self.copies;
            self.cost
                .activity
                .add_work(&self.activities[slot], vertices * self.copies);
        }
    }
}

/// A range in stretches of pieces that are alike. Only the last piece has another size.
#[inline]
fn alike(pieces: &Range<usize>, are_distinct: bool) -> impl Iterator<Item = Range<usize>> + use<> {
    let Range { mut start, end } = *pieces;
    std::iter::from_fn(move || {
        let next = if are_distinct {
            start + 1
        } else {
            (end - 1).max(start + 1)
        };
        (start < end).then(|| std::mem::replace(&mut start, next)..next)
    })
}

/// What the vertices of one superstep do, apart from the cycles that they add to it. `busy` is told each one's tile
/// and cycles. `counts` has an entry for each pair of pieces along the first two axes, or none at all.
pub fn wave_cost(
    set: &Set,
    wave: &Ranges,
    meter: &mut Meter,
    counts: &[u32],
    mut busy: Option<impl FnMut(usize, u64)>,
) -> StepCost {
    let mut cost = StepCost::default();
    let Some(price) = &set.price else { return cost };
    let (cells, grid) = (&set.cells, &set.cells.grid);
    let differ = [set.counts || !cells.is_even(), set.counts || cells.has_windows()];
    let is_first = wave[0].start < grid.lanes[0];
    let pitch = grid.pieces(1);
    let size = |axis: usize, piece: usize| grid.sizes[axis].min(grid.shape[axis] - piece * grid.sizes[axis]);
    for third in alike(&wave[2], false) {
        for fourth in alike(&wave[3], false) {
            let mut pricer = Pricer {
                price,
                meter,
                columns: [size(2, third.start), size(3, fourth.start)],
                copies: (third.len() * fourth.len()) as u64,
                kinds: [Kind::default(); REMEMBERED],
                activities: [Activity::default(); REMEMBERED],
                cost: &mut cost,
            };
            let beside = cells_in([0..1, 0..1, third.clone(), fourth.clone()]).take_while(|_| busy.is_some());
            let beside: Vec<usize> = beside.map(|cell| cells.lane(cell)).collect();
            for first in alike(&wave[0], differ[0]) {
                for second in alike(&wave[1], differ[1]) {
                    let pair = first.start * pitch + second.start;
                    let sizes = [cells.first_size(first.start, pair), size(1, second.start)].map(|size| size as u32);
                    let count = counts.get(pair).copied().unwrap_or(0);
                    let cycles = pricer.add(sizes, count, is_first, first.len() * second.len());
                    let Some(busy) = &mut busy else { continue };
                    for first in first.clone() {
                        for second in second.clone() {
                            let tiles = &set.tiles[cells.lane([first, second, 0, 0])..];
                            beside.iter().for_each(|&lane| busy(tiles[lane], cycles));
                        }
                    }
                }
            }
            (0..REMEMBERED).for_each(|slot| pricer.book(slot));
        }
    }
    cost
}

/// For a caller of [`wave_cost`] that needs no tile's own cycles.
const UNTOLD: Option<fn(usize, u64)> = None;

/// The same for a step whose supersteps are its own, with those cycles.
pub fn compute_cost(set: &Set, meter: &mut Meter, counts: &[u32]) -> StepCost {
    let mut cost = StepCost::default();
    set.waves
        .iter()
        .for_each(|wave| cost += wave_cost(set, wave, meter, counts, UNTOLD));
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
            Some(|tile: usize, cycles| tiles[tile].busy += cycles),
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
