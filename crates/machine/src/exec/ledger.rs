//! Counts the cycles of the program that runs, and checks the tables of its indexed exchanges.
//!
//! Each worker keeps a [`Tally`] of its vertices, and the [`Ledger`] closes a superstep from the tallies. Only sums
//! of integers, maxima and unions combine them, so the result does not depend on who ran what.

use std::collections::HashMap;
use std::ops::{DerefMut, Range};

use serde::{Deserialize, Serialize};

use crate::bits::Bits;
use crate::set::{Access, Set};
use crate::{Error, Fault, Meter, Placed, Result, Route, SKIP};

/// The cycles of one step, over all the times that it ran.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct StepCost {
    /// The supersteps that it took.
    pub supersteps: u64,
    /// Launching, and the slowest vertex of each superstep.
    pub compute: u64,
    /// Synchronising before each exchange.
    pub sync: u64,
    /// Starting each exchange, and its busiest tile.
    pub exchange: u64,
    /// The cycles of the slowest vertex of each superstep.
    pub slowest_vertex: u64,
    /// The cycles of all vertices.
    pub all_vertices: u64,
    /// The number of vertices that ran.
    pub vertices: u64,
    /// The bytes that vertices received and sent.
    pub bytes: u64,
}

impl StepCost {
    /// Compute, sync and exchange together.
    pub fn cycles(&self) -> u64 {
        self.compute + self.sync + self.exchange
    }

    /// The slowest vertex against the mean one, which is 1 for even work.
    pub fn imbalance(&self) -> f64 {
        let slowest = self.slowest_vertex as f64 / self.supersteps as f64;
        if self.all_vertices == 0 { 1.0 } else { slowest / (self.all_vertices as f64 / self.vertices as f64) }
    }
}

impl std::ops::AddAssign for StepCost {
    fn add_assign(&mut self, other: Self) {
        self.supersteps += other.supersteps;
        self.compute += other.compute;
        self.sync += other.sync;
        self.exchange += other.exchange;
        self.slowest_vertex += other.slowest_vertex;
        self.all_vertices += other.all_vertices;
        self.vertices += other.vertices;
        self.bytes += other.bytes;
    }
}

/// What one tile did in a run.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TileActivity {
    /// The cycles of its vertices.
    pub busy: u64,
    /// The bytes that it sent and received.
    pub bytes: u64,
}

/// What a run cost on the target.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// The cycles on the chip, without host transfer.
    pub cycles: u64,
    /// The supersteps that ran.
    pub supersteps: u64,
    /// The bytes of inputs and outputs over the host link.
    pub host_bytes: u64,
    /// Each step of the program.
    pub steps: Vec<StepCost>,
    /// Each tile of the target, if the run was profiled.
    pub tiles: Vec<TileActivity>,
}

impl Report {
    /// Adds another run of the same program.
    pub fn add(&mut self, other: &Self) {
        self.cycles += other.cycles;
        self.supersteps += other.supersteps;
        self.host_bytes += other.host_bytes;
        self.steps.resize(other.steps.len(), StepCost::default());
        self.steps.iter_mut().zip(&other.steps).for_each(|(total, &step)| *total += step);
        add_activity(&mut self.tiles, &other.tiles);
    }
}

fn add_activity(totals: &mut Vec<TileActivity>, more: &[TileActivity]) {
    totals.resize(more.len(), TileActivity::default());
    for (total, more) in totals.iter_mut().zip(more) {
        *total = TileActivity { busy: total.busy + more.busy, bytes: total.bytes + more.bytes };
    }
}

/// An operand that an indexed exchange gets or puts.
pub struct IndexedPort {
    pub port: usize,
    pub is_put: bool,
    pub route: Route,
    /// The distinct ranges of columns. Each row of each is a place that a table can name.
    lanes: Vec<Range<usize>>,
    lane_of_vertex: Vec<usize>,
}

impl IndexedPort {
    pub fn all(set: &Set) -> Vec<Self> {
        let describe = |(port, routed): (usize, &crate::set::Routed)| {
            let (mut lanes, mut known) = (Vec::new(), HashMap::new());
            let lane_of = |block: &crate::Block| {
                *known.entry(block.columns.clone()).or_insert_with(|| {
                    lanes.push(block.columns.clone());
                    lanes.len() - 1
                })
            };
            let lane_of_vertex = routed.route.blocks.iter().map(lane_of).collect();
            Self { port, is_put: routed.access == Access::Write, route: routed.route.clone(), lanes, lane_of_vertex }
        };
        set.routed().filter(|(_, port)| port.route.table().is_some()).map(describe).collect()
    }

    fn row_bytes(&self, lane: usize) -> usize {
        self.lanes[lane].len() * self.route.var.dtype().size()
    }

    /// The first element of a place.
    fn address(&self, place: usize) -> usize {
        let rows = self.route.row_count();
        self.route.offset + place % rows * self.route.width + self.lanes[place / rows].start
    }
}

/// One worker's part of a superstep.
pub struct Tally {
    pub meter: Meter,
    slowest: u64,
    cycles: u64,
    bytes: u64,
    /// The current vertex's cycles in gets and in puts, and the most that any vertex had.
    moving: [f64; 2],
    busiest: [f64; 2],
    /// For each indexed port, the places that tables named.
    named: Vec<Bits>,
    /// The first (indexed port, place) with two puts.
    double_put: Option<(usize, usize)>,
    /// The first vertex with a fault.
    fault: Option<(usize, Fault)>,
    tiles: Vec<TileActivity>,
}

impl Tally {
    pub fn new(placed: &Placed) -> Self {
        let (named, double_put, fault, tiles) = Default::default();
        let meter = Meter::new(&placed.program.target);
        Self {
            meter,
            slowest: 0,
            cycles: 0,
            bytes: 0,
            moving: [0.0; 2],
            busiest: [0.0; 2],
            named,
            double_put,
            fault,
            tiles,
        }
    }

    /// Checks and counts the rows that a vertex's table names for the `nth` indexed port.
    pub fn name_rows(
        &mut self,
        placed: &Placed,
        nth: usize,
        port: &IndexedPort,
        (vertex, tile): (usize, usize),
        table: &[i32],
    ) -> Result<(), Fault> {
        let (rows, lane, entries) =
            (port.route.row_count(), port.lane_of_vertex[vertex], &port.route.blocks[vertex].rows);
        let stride = port.route.table().map_or(1, |table| table.stride);
        self.named.resize_with(self.named.len().max(nth + 1), Bits::default);
        let words = &mut self.named[nth].words;
        words.resize(words.len().max((rows * port.lanes.len()).div_ceil(64)), 0);
        let (entries, mut skipped) = (entries.start..entries.end.min(table.len().div_ceil(stride)), 0);
        for entry in entries.clone() {
            let row = table[entry * stride];
            if (row as u32 as usize) < rows {
                let place = lane * rows + row as usize;
                let (word, bit) = (&mut words[place / 64], 1 << (place % 64));
                if port.is_put && *word & bit != 0 {
                    self.double_put = Some(self.double_put.map_or((nth, place), |first| first.min((nth, place))));
                }
                *word |= bit;
            } else if row == SKIP {
                skipped += 1;
            } else {
                return Err(Fault::RowOutOfRange {
                    variable: placed.program.variables[port.route.var.id].name.clone(),
                    row,
                    rows,
                });
            }
        }
        let (moved, row_bytes) = (entries.len() - skipped, port.row_bytes(lane));
        self.moving[usize::from(port.is_put)] += moved as f64 * placed.program.target.indexed_row_cycles(row_bytes);
        self.bytes += (moved * row_bytes) as u64;
        if let Some(activity) = self.tiles.get_mut(tile) {
            activity.bytes += (moved * row_bytes) as u64;
        }
        Ok(())
    }

    #[inline]
    pub fn end_vertex(&mut self, tile: usize, computed: bool) {
        let cycles = if computed { self.meter.take() } else { 0 };
        self.slowest = self.slowest.max(cycles);
        self.cycles += cycles;
        for (busiest, moving) in self.busiest.iter_mut().zip(std::mem::take(&mut self.moving)) {
            *busiest = if moving > *busiest { moving } else { *busiest };
        }
        if let Some(activity) = self.tiles.get_mut(tile) {
            activity.busy += cycles;
        }
    }

    pub fn fail(&mut self, vertex: usize, fault: Fault) {
        if self.fault.as_ref().is_none_or(|(first, _)| vertex < *first) {
            self.fault = Some((vertex, fault));
        }
    }

    /// Moves another worker's part of the superstep into this one.
    pub fn absorb(&mut self, other: &mut Self, ports: &[IndexedPort]) {
        self.slowest = self.slowest.max(std::mem::take(&mut other.slowest));
        self.cycles += std::mem::take(&mut other.cycles);
        self.bytes += std::mem::take(&mut other.bytes);
        self.busiest.iter_mut().zip(std::mem::take(&mut other.busiest)).for_each(|(own, other)| *own = own.max(other));
        other.fault.take().into_iter().for_each(|(vertex, fault)| self.fail(vertex, fault));
        let mut double_puts = [self.double_put, other.double_put.take(), None];
        self.named.resize_with(self.named.len().max(other.named.len()), Bits::default);
        for (nth, ((own, other), port)) in self.named.iter_mut().zip(&mut other.named).zip(ports).enumerate().rev() {
            let used = other.words.len().min((port.route.row_count() * port.lanes.len()).div_ceil(64));
            own.words.resize(own.words.len().max(used), 0);
            let both = own.words.iter().zip(&other.words[..used]).map(|(own, other)| own & other).enumerate();
            if let Some((word, bits)) = both.take_while(|_| port.is_put).find(|&(_, bits)| bits != 0) {
                double_puts[2] = Some((nth, word * 64 + bits.trailing_zeros() as usize));
            }
            own.words.iter_mut().zip(&mut other.words[..used]).for_each(|(own, other)| *own |= std::mem::take(other));
        }
        self.double_put = double_puts.into_iter().flatten().min();
    }
}

/// The accounts of one run.
pub struct Ledger<'a> {
    placed: &'a Placed,
    pub indexed: &'a [Vec<IndexedPort>],
    report: Report,
    /// For each tile, its cycles at the variables' end of an indexed exchange.
    serving: Vec<f64>,
    logging: bool,
}

impl<'a> Ledger<'a> {
    pub fn new(placed: &'a Placed, indexed: &'a [Vec<IndexedPort>], profile: bool) -> Self {
        let program = &placed.program;
        let report = Report {
            host_bytes: program.inputs.iter().chain(&program.outputs).map(|var| var.bytes() as u64).sum(),
            steps: vec![StepCost::default(); program.sets.len()],
            tiles: vec![TileActivity::default(); if profile { program.target.tiles } else { 0 }],
            ..Report::default()
        };
        Self { placed, indexed, report, serving: Vec::new(), logging: tracing::enabled!(tracing::Level::TRACE) }
    }

    pub fn supersteps(&self) -> u64 {
        self.report.supersteps
    }

    pub fn open(&self, tally: &mut Tally) {
        tally.tiles.clone_from(&self.report.tiles);
    }

    /// Books one superstep of a step, and empties the tally. Returns the cycles of all its vertices.
    pub fn close(&mut self, step: usize, wave: &Range<usize>, tally: &mut Tally) -> Result<u64> {
        let (program, ports) = (&self.placed.program, &self.indexed[step]);
        let (set, target) = (&program.sets[step], &program.target);
        if let Some((vertex, fault)) = tally.fault.take() {
            return Err(Error::Fault { site: program.site(step, set.tiles[vertex]), fault });
        }
        if let Some((port, place)) = tally.double_put.take().map(|(nth, place)| (&ports[nth], place)) {
            let variable = &program.variables[port.route.var.id];
            let tile = variable.mapping().tiles()[variable.mapping().shard_of(port.address(place))];
            let fault = Fault::DoublePut { variable: variable.name.clone(), row: place % port.route.row_count() };
            return Err(Error::Fault { site: program.site(step, tile), fault });
        }

        let mut cost = StepCost { supersteps: 1, bytes: std::mem::take(&mut tally.bytes), ..StepCost::default() };
        if set.vertex.is_some() {
            (cost.slowest_vertex, cost.all_vertices) =
                (std::mem::take(&mut tally.slowest), std::mem::take(&mut tally.cycles));
            (cost.compute, cost.vertices) = (target.compute.launch as u64 + cost.slowest_vertex, wave.len() as u64);
        }
        let mut exchanges = 0;
        if wave.start == 0 {
            let traffic = &self.placed.traffic[step];
            (exchanges, cost.exchange, cost.bytes) = (traffic.exchanges, traffic.cycles, cost.bytes + traffic.bytes);
        }
        for is_put in [false, true].into_iter().filter(|&is_put| ports.iter().any(|port| port.is_put == is_put)) {
            self.serving.clear();
            self.serving.resize(self.placed.tiles.len(), 0.0);
            ports
                .iter()
                .zip(&mut tally.named)
                .filter(|(port, _)| port.is_put == is_put)
                .for_each(|(port, named)| self.serve(port, named));
            let near = std::mem::take(&mut tally.busiest[usize::from(is_put)]);
            cost.exchange += self.serving.iter().copied().fold(near, f64::max).ceil() as u64;
            exchanges += 1;
        }
        cost.sync = exchanges * target.exchange.sync as u64;
        cost.exchange += exchanges * target.exchange.start as u64;
        if self.logging {
            let (number, op) = (self.report.supersteps, &program.ops[set.op].name);
            tracing::trace!(
                "superstep {number}: {} for {op} on {} tiles, {} cycles",
                set.name,
                wave.len(),
                cost.cycles()
            );
        }
        self.report.steps[step] += cost;
        self.report.cycles += cost.cycles();
        self.report.supersteps += 1;
        Ok(cost.all_vertices)
    }

    /// Charges each named place once, to the tile that holds its first element, and forgets the places.
    fn serve(&mut self, port: &IndexedPort, named: &mut Bits) {
        let (program, route) = (&self.placed.program, &port.route);
        let (mapping, rows) = (program.variables[route.var.id].mapping(), route.row_count());
        let mut charge = |shard: usize, lane: usize, count: usize| {
            let tile = mapping.tiles()[shard];
            self.serving[tile] += count as f64 * program.target.indexed_row_cycles(port.row_bytes(lane));
            if let Some(activity) = self.report.tiles.get_mut(tile) {
                activity.bytes += (count * port.row_bytes(lane)) as u64;
            }
        };
        let used = (rows * port.lanes.len()).div_ceil(64).min(named.words.len());
        if used > 0 && port.lanes.len() * mapping.tiles().len() <= rows {
            for (lane, columns) in port.lanes.iter().enumerate() {
                let mut first = lane * rows;
                for (shard, span) in mapping.shards().enumerate() {
                    let end = lane * rows
                        + span.end.saturating_sub(route.offset + columns.start).div_ceil(route.width).min(rows);
                    charge(shard, lane, named.count(std::mem::replace(&mut first, end)..end));
                }
            }
        } else {
            named.iter(used).for_each(|place| charge(mapping.shard_of(port.address(place)), place / rows, 1));
        }
        named.words[..used].fill(0);
    }

    pub fn finish(mut self, tallies: impl Iterator<Item = impl DerefMut<Target = Tally>>) -> Report {
        if self.report.tiles.is_empty() {
            return self.report;
        }
        tallies.for_each(|tally| add_activity(&mut self.report.tiles, &tally.tiles));
        for ((cost, traffic), set) in self.report.steps.iter().zip(&self.placed.traffic).zip(&self.placed.program.sets)
        {
            let times = cost.supersteps / set.waves.len() as u64;
            self.report.tiles.iter_mut().zip(&traffic.tile_bytes).for_each(|(tile, bytes)| tile.bytes += times * bytes);
        }
        self.report
    }
}
