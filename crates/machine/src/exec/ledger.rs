//! Counts the cycles of the program that runs.
//!
//! Each worker keeps a [`Tally`] of its vertices, and the [`Ledger`] closes a superstep from the tallies. Only sums
//! of integers, maxima and unions combine them, so the result does not depend on who ran what.

use std::ops::{DerefMut, Range};

use super::indexed::{Checksum, Entries, IndexedPort, Marker, merge_places, note_least};
use super::report::{Report, StepCost, TileActivity, add_activity};
use crate::{Error, Fault, Meter, Placed, Result};

/// What the tables of one indexed port named.
#[derive(Default)]
struct Named {
    places: Vec<u64>,
    double_put: Option<usize>,
    checksum: Checksum,
}

impl Named {
    fn places(&mut self, port: &IndexedPort) -> &mut [u64] {
        if self.places.len() < port.words() {
            self.places.resize(port.words(), 0);
        }
        &mut self.places[..port.words()]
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
    /// For each indexed port.
    named: Vec<Named>,
    /// The first vertex with a fault.
    fault: Option<(usize, Fault)>,
    tiles: Vec<TileActivity>,
}

impl Tally {
    pub fn new(placed: &Placed) -> Self {
        let (fault, tiles) = Default::default();
        let most_ports = placed.program.sets.iter().map(|set| set.ports.len()).max().unwrap_or(0);
        let named = (0..most_ports).map(|_| Named::default()).collect();
        let meter = Meter::new(&placed.program.target);
        Self {
            meter,
            slowest: 0,
            cycles: 0,
            bytes: 0,
            moving: [0.0; 2],
            busiest: [0.0; 2],
            named,
            fault,
            tiles,
        }
    }

    /// Counts a vertex's entries for the `nth` indexed port. The caller must give each to the marker, if there is one.
    #[inline]
    pub fn name_rows(
        &mut self,
        nth: usize,
        port: &IndexedPort,
        (vertex, tile): (usize, usize),
        entries: Entries<'_>,
    ) -> Option<Marker<'_>> {
        let (moved, lane) = (entries.count - entries.skipped, port.lane_of(vertex));
        let bytes = (moved * port.lanes[lane].row_bytes) as u64;
        self.moving[usize::from(port.is_put)] += moved as i64 as f64 * port.lanes[lane].row_cycles;
        self.bytes += bytes;
        if let Some(activity) = self.tiles.get_mut(tile) {
            activity.bytes += bytes;
        }
        let named = &mut self.named[nth];
        if port.checksum.is_some() {
            named.checksum = named.checksum.plus(entries.checksum);
            return None;
        }
        named.places(port);
        Some(Marker {
            places: &mut named.places,
            first: lane * port.rows,
            double_put: &mut named.double_put,
        })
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
        self.busiest
            .iter_mut()
            .zip(std::mem::take(&mut other.busiest))
            .for_each(|(own, other)| *own = own.max(other));
        other
            .fault
            .take()
            .into_iter()
            .for_each(|(vertex, fault)| self.fail(vertex, fault));
        for ((own, other), port) in self.named.iter_mut().zip(&mut other.named).zip(ports) {
            own.checksum = own.checksum.plus(std::mem::take(&mut other.checksum));
            let between = merge_places(own.places(port), other.places(port), port.is_put);
            between
                .into_iter()
                .chain(other.double_put.take())
                .for_each(|place| note_least(&mut own.double_put, place));
        }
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
            host_bytes: program
                .inputs
                .iter()
                .chain(&program.outputs)
                .map(|var| var.bytes() as u64)
                .sum(),
            steps: vec![StepCost::default(); program.sets.len()],
            tiles: vec![TileActivity::default(); if profile { program.target.tiles } else { 0 }],
            ..Report::default()
        };
        Self {
            placed,
            indexed,
            report,
            serving: Vec::new(),
            logging: tracing::enabled!(tracing::Level::TRACE),
        }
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
            return Err(Error::Fault {
                site: program.site(step, set.tiles[vertex]),
                fault,
            });
        }
        for (port, named) in ports.iter().zip(&mut tally.named) {
            let variable = || program.variables[port.route.var.id].name.clone();
            if let Some(place) = named.double_put {
                let fault = Fault::DoublePut {
                    variable: variable(),
                    row: place % port.rows,
                };
                return Err(Error::Fault {
                    site: program.site(step, port.tile_of(place)),
                    fault,
                });
            }
            if port
                .checksum
                .is_some_and(|expected| expected != std::mem::take(&mut named.checksum))
            {
                let fault = Fault::NotAPermutation { variable: variable() };
                return Err(Error::Fault {
                    site: program.site(step, set.tiles[0]),
                    fault,
                });
            }
        }

        let mut cost = StepCost {
            supersteps: 1,
            bytes: std::mem::take(&mut tally.bytes),
            ..StepCost::default()
        };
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
        for is_put in [false, true]
            .into_iter()
            .filter(|&is_put| ports.iter().any(|port| port.is_put == is_put))
        {
            let near = std::mem::take(&mut tally.busiest[usize::from(is_put)]);
            let far = self.serve(
                ports
                    .iter()
                    .zip(&mut tally.named)
                    .filter(|(port, _)| port.is_put == is_put),
            );
            cost.exchange += near.max(far).ceil() as u64;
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

    /// Charges each named place once, to the tile that holds it, and returns the cycles of the busiest tile.
    fn serve<'n>(&mut self, ports: impl Iterator<Item = (&'n IndexedPort, &'n mut Named)>) -> f64 {
        let mut busiest = 0.0;
        self.serving.clear();
        self.serving.resize(self.placed.tiles.len(), 0.0);
        for (port, named) in ports {
            port.drain(named.places(port), |tile, lane, rows| {
                self.serving[tile] += rows as i64 as f64 * lane.row_cycles;
                busiest = if self.serving[tile] > busiest {
                    self.serving[tile]
                } else {
                    busiest
                };
                if let Some(activity) = self.report.tiles.get_mut(tile) {
                    activity.bytes += (rows * lane.row_bytes) as u64;
                }
            });
        }
        busiest
    }

    pub fn finish(mut self, tallies: impl Iterator<Item = impl DerefMut<Target = Tally>>) -> Report {
        if self.report.tiles.is_empty() {
            return self.report;
        }
        tallies.for_each(|tally| add_activity(&mut self.report.tiles, &tally.tiles));
        for ((cost, traffic), set) in self
            .report
            .steps
            .iter()
            .zip(&self.placed.traffic)
            .zip(&self.placed.program.sets)
        {
            let times = cost.supersteps / set.waves.len() as u64;
            self.report
                .tiles
                .iter_mut()
                .zip(&traffic.tile_bytes)
                .for_each(|(tile, bytes)| tile.bytes += times * bytes);
        }
        self.report
    }
}
