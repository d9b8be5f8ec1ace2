//! What a step costs whatever its inputs hold: its static exchanges, its buffers, and its priced vertices.
//!
//! An exchange takes as long as its busiest tile, sending or receiving. Data that several tiles read is sent once.

use std::collections::{HashMap, HashSet};
use std::ops::{AddAssign, Range};

use zellige_data::{AXES, Region};

use crate::bits::Bits;
use crate::grid::{Ranges, alone, cells_in, count, first_of};
use crate::place::{ALIGNMENT, Place};
use crate::route::{Part, Rows};
use crate::set::{Access, Port, Routed, Set};
use crate::system::Ladder;
use crate::system::crossing::{self, Crossing};
use crate::{Mapping, Meter, Program, StepCost, pricing};

/// An amount for each tile, which is as quick to empty as it was to fill.
pub struct PerTile<T> {
    amounts: Vec<T>,
    touched: Vec<usize>,
}

impl<T: Copy + Default + PartialOrd + AddAssign> PerTile<T> {
    pub fn new(tiles: usize) -> Self {
        Self {
            amounts: vec![T::default(); tiles],
            touched: Vec::new(),
        }
    }

    #[inline]
    pub fn add(&mut self, tile: usize, amount: T) {
        if self.amounts[tile] == T::default() && amount != T::default() {
            self.touched.push(tile);
        }
        self.amounts[tile] += amount;
    }

    #[inline]
    fn raise_to(&mut self, tile: usize, amount: T) {
        if amount > self.amounts[tile] {
            self.add(tile, amount);
            self.amounts[tile] = amount;
        }
    }

    pub fn drain(&mut self, mut visit: impl FnMut(usize, T)) {
        self.touched
            .drain(..)
            .for_each(|tile| visit(tile, std::mem::take(&mut self.amounts[tile])));
    }
}

/// What one shard sends or receives for one port.
#[derive(Clone, Copy, Default)]
struct Served {
    elements: usize,
    pieces: usize,
}

/// Measures one step after another.
pub struct Surveyor<'a> {
    program: &'a Program,
    /// The cycles of the current exchange at the vertices' end, and at the variables'.
    near: PerTile<f64>,
    far: PerTile<f64>,
    /// Its bytes on the links, if there are several chips.
    ladder: Option<Ladder<'a>>,
    /// The buffer that the current superstep needs.
    wave_buffers: PerTile<usize>,
    /// The buffer that the latest step needs.
    pub buffers: PerTile<usize>,
    /// The tables that describe the exchanges of all steps so far.
    pub table_bytes: Vec<usize>,
    /// The bytes of the latest step through each tile, at either end.
    pub moved: PerTile<u64>,
    /// The cost of the current superstep, and how many it stands for.
    cost: StepCost,
    times: u64,
}

impl<'a> Surveyor<'a> {
    pub fn new(program: &'a Program, tiles: usize) -> Self {
        Self {
            program,
            near: PerTile::new(tiles),
            far: PerTile::new(tiles),
            ladder: (program.target.chips > 1).then(|| Ladder::new(&program.target, program.target.chips)),
            wave_buffers: PerTile::new(tiles),
            buffers: PerTile::new(tiles),
            table_bytes: vec![0; tiles],
            moved: PerTile::new(tiles),
            cost: StepCost::default(),
            times: 1,
        }
    }

    pub fn survey(&mut self, set: &Set) -> StepCost {
        self.moved.drain(|_, _| {});
        self.buffers.drain(|_, _| {});
        let mut cost = StepCost::default();
        for (nth, times) in distinct_waves(set) {
            self.times = times;
            self.add_wave(set, nth);
            cost += std::mem::take(&mut self.cost).times(times);
        }
        if !set.counts {
            cost += pricing::compute_cost(set, &mut Meter::new(&self.program.target), &[]);
        }
        cost
    }

    fn add_wave(&mut self, set: &Set, nth: usize) {
        let wave = &set.waves[nth];
        self.cost.supersteps += 1;
        if set.vertex.is_some() {
            self.cost.compute += self.program.target.compute.launch as u64;
            self.cost.vertices += count(wave) as u64;
        }
        if set.folded_lanes() > 1 && set.ends_fold(wave) {
            self.merge_parts(set, wave);
        }
        for is_put in [false, true] {
            set.routed()
                .for_each(|(position, port)| self.add_port(set, nth, (position, port), is_put));
            self.close_exchange();
        }
        let scratch = set.ports.iter().map(|port| match *port {
            Port::Scratch(bytes) => bytes.next_multiple_of(ALIGNMENT),
            Port::Routed(_) => 0,
        });
        let working = scratch.sum::<usize>() + set.reserved_bytes.next_multiple_of(ALIGNMENT);
        if working > 0 {
            cells_in(wave.clone()).for_each(|cell| self.wave_buffers.add(set.tile(cell), working));
        }
        self.wave_buffers
            .drain(|tile, bytes| self.buffers.raise_to(tile, bytes));
    }

    fn close_exchange(&mut self) {
        let mut busiest: f64 = 0.0;
        self.near.drain(|_, cycles| busiest = busiest.max(cycles));
        self.far.drain(|_, cycles| busiest = busiest.max(cycles));
        if busiest > 0.0 {
            let exchange = &self.program.target.exchange;
            self.cost.sync += exchange.sync as u64;
            self.cost.exchange += exchange.start as u64 + busiest.ceil() as u64;
        }
        if let Some(busiest_link) = self.ladder.as_mut().and_then(Ladder::take_cycles) {
            let target = &self.program.target;
            let sync = target.link_sync_cycles(target.chips);
            let waiting = (busiest_link.ceil() as u64).saturating_sub(busiest.ceil() as u64);
            self.cost.sync += sync;
            self.cost.exchange += waiting;
            self.cost.links += sync + waiting;
        }
    }

    /// The lanes of a fold swap shares of their parts, and each merges its own.
    fn merge_parts(&mut self, set: &Set, wave: &Ranges) {
        let Some((position, fold)) = &set.fold else { return };
        let target = &self.program.target;
        let port = set.port(*position);
        let dtype = port.route.var.dtype();
        let lanes = set.folded_lanes();
        let mut meter = Meter::new(target);
        let mut slowest = 0;
        for cell in cells_in(all_lanes(set, wave)) {
            let tile = set.tile(cell);
            let elements = set.part(port, cell).elements().next_multiple_of(lanes);
            let bytes = elements * dtype.size();
            self.near.add(tile, target.transfer_cycles(bytes, 0));
            self.moved.add(tile, 2 * bytes as u64);
            self.cost.bytes += bytes as u64;
            // The inbox lies beside the part.
            self.buffers.raise_to(tile, 2 * bytes.next_multiple_of(ALIGNMENT));
            meter.charge(fold.price, dtype, elements);
            let cycles = meter.take();
            slowest = slowest.max(cycles);
            self.cost.all_vertices += cycles;
            self.cost.vertices += 1;
        }
        if let Some(ladder) = &mut self.ladder {
            crossing::add_merge(ladder, target, (set, port), all_lanes(set, wave));
        }
        self.close_exchange();
        self.cost.supersteps += 1;
        self.cost.slowest_vertex += slowest;
        self.cost.compute += target.compute.launch as u64 + slowest;
    }

    /// Adds one port to the exchange before or after a superstep, and to its buffers.
    fn add_port(&mut self, set: &Set, nth_wave: usize, (position, port): (usize, &Routed), is_put: bool) {
        if port.access == if is_put { Access::Read } else { Access::Write } {
            return;
        }
        let (program, route) = (self.program, &port.route);
        let target = &program.target;
        let is_folded = set.is_folded(position);
        let wave = &set.waves[nth_wave];
        // What does not change from one trip to the next stays where it is.
        let stays = match route.as_pattern() {
            _ if is_folded => !set.ends_fold(wave),
            Some(pattern) => !is_put && wave[0].start > 0 && !pattern.follows_axis(0),
            None => false,
        };
        let is_static = route.table().is_none() && !stays;
        let takes_buffer = port.access != Access::Update || !is_put;
        let needs_table = route.as_pattern().is_none() || wave[0].start == 0 && nth_wave < set.cells.grid.trips(0);
        let row_table = if matches!(route.rows, Rows::Listed(_)) {
            target.overheads.listed_row
        } else {
            0
        };
        let message = if needs_table || is_folded && nth_wave < set.cells.grid.trips(0) {
            target.overheads.message
        } else {
            0
        };
        let shares = if is_folded { set.folded_lanes() } else { 1 };
        let is_copied = Program::is_copied(set, position, port);

        let wave = if is_folded && !stays {
            &all_lanes(set, wave)
        } else {
            wave
        };
        let mut movers: Vec<(usize, Part)> = Vec::new();
        let mut staying: Vec<Range<usize>> = Vec::new();
        for cell in cells_in(wave.clone()) {
            let (tile, part) = (set.tile(cell), set.part(port, cell));
            let place = program.place_of(port, is_copied, &part, tile, set.arrival(position));
            if place == Place::Buffer && takes_buffer {
                self.wave_buffers
                    .add(tile, port.bytes(&part).next_multiple_of(ALIGNMENT));
            }
            match place {
                _ if !is_static || part.elements() == 0 => {}
                Place::Local => staying.extend(route.span(&part)),
                Place::Buffer | Place::Through(_) => movers.push((tile, part)),
            }
        }
        if movers.is_empty() {
            return;
        }
        for (nth, (tile, part)) in movers.iter().enumerate() {
            let bytes = port.bytes(part).div_ceil(shares);
            let neighbour = movers.get(if tile % 2 == 0 { nth + 1 } else { nth.wrapping_sub(1) });
            let shares_link = !is_put && neighbour.is_some_and(|(other, same)| *other == tile ^ 1 && same == part);
            self.near.add(
                *tile,
                target.transfer_cycles(if shares_link { bytes / 2 } else { bytes }, 0),
            );
            self.cost.bytes += bytes as u64;
            self.moved.add(*tile, self.times * bytes as u64);
            self.table_bytes[*tile] += message + row_table * part.rows.len();
        }

        let mapping = program.variables[route.var.id].mapping();
        if let Some(ladder) = &mut self.ladder {
            Crossing {
                target,
                port,
                mapping,
                is_put,
                shares,
            }
            .add(ladder, &movers);
        }
        let union = route.as_pattern().filter(|_| route.is_plain()).and_then(|_| {
            route
                .part(&set.cells, wave)
                .region()
                .without_repeats()
                .in_address_order()
        });
        let divided = route.divided.clone().map(|elements| Region {
            offset: elements.start,
            ..Region::dense([1, 1, 1, elements.len()])
        });
        let served = match union.or(divided) {
            Some(union) => {
                let own = route.part(&set.cells, &alone(first_of(wave))).region();
                // An operand that several vertices read is sent even if one of them holds it.
                let is_multicast =
                    route.divided.is_none() && (movers.len() + staying.len()) * own.len() >= 2 * union.len();
                serve_union(mapping, union, own, if is_multicast { &[] } else { &staying })
            }
            None => serve_each(mapping, port, &movers),
        };
        let size = route.var.dtype().size();
        for (&tile, served) in mapping
            .tiles()
            .iter()
            .zip(served)
            .filter(|(_, served)| served.elements > 0)
        {
            self.far
                .add(tile, target.transfer_cycles(served.elements * size, served.pieces));
            self.moved.add(tile, self.times * (served.elements * size) as u64);
            self.table_bytes[tile] += message + row_table * served.pieces;
        }
    }
}

/// One of each kind of superstep, with how many there are of it. A fold that takes many trips over its result brings
/// the same operands for each, so all but its first and last supersteps come again.
fn distinct_waves(set: &Set) -> Vec<(usize, u64)> {
    let operands = || set.routed().filter(|&(position, _)| !set.is_folded(position));
    let is_strided = |port: &Routed| port.route.as_pattern().is_some() && port.route.is_plain();
    if set.folded_lanes() == 1 || !set.routed().all(|(_, port)| is_strided(port)) {
        return (0..set.waves.len()).map(|nth| (nth, 1)).collect();
    }
    let is_followed: [bool; AXES] = std::array::from_fn(|axis| {
        axis == 0
            || operands()
                .filter_map(|(_, port)| port.route.as_pattern())
                .any(|pattern| pattern.follows_axis(axis))
    });
    let mut distinct: Vec<(usize, u64)> = Vec::new();
    let mut kinds = HashMap::new();
    for (nth, wave) in set.waves.iter().enumerate() {
        let sizes = set.cells.positions(wave).map(|positions| positions.len());
        let starts: [usize; AXES] = std::array::from_fn(|axis| if is_followed[axis] { wave[axis].start } else { 0 });
        let has_tables = nth < set.cells.grid.trips(0);
        let alone = (has_tables || set.ends_fold(wave)).then_some(nth);
        let kind = *kinds.entry((starts, sizes, alone)).or_insert_with(|| {
            distinct.push((nth, 0));
            distinct.len() - 1
        });
        distinct[kind].1 += 1;
    }
    distinct
}

/// The vertices of the first trip along the first axis, which has every lane.
fn all_lanes(set: &Set, wave: &Ranges) -> Ranges {
    let mut lanes = wave.clone();
    lanes[0] = 0..set.cells.grid.lanes[0];
    lanes
}

/// For operands like `own` that together are one region, apart from the spans that stay on their tiles.
fn serve_union(mapping: &Mapping, union: Region, own: Region, staying: &[Range<usize>]) -> Vec<Served> {
    let mut served = vec![Served::default(); mapping.tiles().len()];
    let extent = union.extent();
    let mut below = 0;
    for (shard, part) in mapping.split(extent.start as usize..extent.end as usize) {
        let up_to_end = union.count_below(part.end);
        served[shard].elements = up_to_end - std::mem::replace(&mut below, up_to_end);
    }
    for span in staying {
        let elements = &mut served[mapping.shard_of(span.start)].elements;
        *elements = elements.saturating_sub(span.len());
    }
    if own.span().is_none() {
        let own = own.simplified();
        let piece = if own.strides[3] == 1 { own.shape[3] } else { 1 };
        served
            .iter_mut()
            .for_each(|served| served.pieces = served.elements.div_ceil(piece));
    }
    served
}

fn serve_each(mapping: &Mapping, port: &Routed, movers: &[(usize, Part)]) -> Vec<Served> {
    let route = &port.route;
    let mut served = vec![Served::default(); mapping.tiles().len()];
    // No element is written twice, and one that is read twice is sent once.
    let mut sent = (port.access == Access::Read).then(|| Bits::new(route.var.elements()));
    let mut seen = HashSet::new();
    for (_, part) in movers
        .iter()
        .filter(|(_, part)| port.access != Access::Read || route.is_own_part() || seen.insert(part))
    {
        let is_in_pieces = route.span(part).is_none();
        route.for_each_span(part, &[], |_, span| {
            for (shard, stretch) in mapping.split(span) {
                let new = sent.as_mut().map_or(stretch.len(), |sent| sent.insert(stretch));
                served[shard].elements += new;
                served[shard].pieces += usize::from(is_in_pieces && new > 0);
            }
        });
    }
    served
}
