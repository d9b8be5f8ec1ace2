//! The checked executor: each tile is a private byte array of its real size, each vertex is a call of its own, and
//! every exchange copies. It follows the timetable, and knows which elements have been written.

mod compute;
mod exchange;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use zellige_data::Buffer;

use super::chip::{Paused, TileWords, pieces};
use super::ledger::{Ledger, Reports, Tally};
use super::{Hooks, Host, Run, Taps};
use crate::grid::cells_in;
use crate::place::Place;
use crate::set::{Access, Set};
use crate::timetable::Leg;
use crate::{Cell, Error, Fault, Ranges, Result, Step, Var};

/// One vertex of the current superstep.
struct Vertex {
    cell: Cell,
    tile: usize,
    places: Vec<Place>,
    /// The bytes of each operand in the tile.
    operands: Vec<Range<usize>>,
    /// (operand, element) for each output element that it did not write, in order.
    unwritten: Vec<(usize, usize)>,
}

struct Checked<'a, 'r> {
    chip: Paused<'a>,
    ledger: Ledger<'a>,
    tally: Tally,
    hooks: Hooks<'r>,
    traps: bool,
    /// The supersteps that may still run.
    allowed: u64,
    /// The round of the latest step that shared one.
    round: Option<usize>,
    /// The vertices of the steps that have fetched their operands, and not yet put their results.
    under_way: HashMap<usize, Vec<Vertex>>,
    taps: Taps,
}

/// Why a flow ends early.
enum Stop {
    /// Its loop is over.
    Exit,
    /// No more supersteps may run.
    Pause,
    Failure(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failure(error)
    }
}

pub fn run<'a>(
    host: Host<'_>,
    ledger: Ledger<'a>,
    hooks: Hooks<'_>,
    traps: bool,
    memory: &mut TileWords,
) -> Result<Run> {
    let program = &ledger.placed.program;
    let mut checked = Checked::new(host, ledger, std::mem::take(memory), hooks, traps, u64::MAX);
    checked.run_section()?;
    checked.read_taps(usize::MAX)?;
    let Checked {
        chip,
        mut ledger,
        tally,
        taps,
        ..
    } = checked;
    let read_all = |vars: &[Var]| vars.iter().map(|&var| chip.stream_out(var)).collect::<Result<_>>();
    let outputs = read_all(if hooks.section == 0 { &program.outputs } else { &[] })?;
    let resident = |(&var, given): (&Var, &Arc<Buffer>)| match chip.placed.liveness.is_lent(var, hooks.section) {
        true => Ok(given.clone()),
        false => chip.stream_out(var),
    };
    let residents = program
        .residents
        .iter()
        .zip(host.residents)
        .map(resident)
        .collect::<Result<_>>()?;
    *memory = chip.memory;
    ledger.add_activity(&tally);
    Ok(Run {
        outputs,
        residents,
        tapped: taps.finish(),
        report: ledger.finish(),
    })
}

pub fn run_until<'a>(host: Host<'_>, ledger: Ledger<'a>, supersteps: u64) -> Result<Paused<'a>> {
    let mut checked = Checked::new(host, ledger, Vec::new(), Hooks::default(), false, supersteps);
    checked.run_section()?;
    Ok(checked.chip)
}

impl<'a, 'r> Checked<'a, 'r> {
    fn new(host: Host<'_>, ledger: Ledger<'a>, memory: TileWords, hooks: Hooks<'r>, traps: bool, allowed: u64) -> Self {
        let mut tally = Tally::new(ledger.placed);
        ledger.open(&mut tally);
        let timings = &ledger.placed.timetable.steps;
        Self {
            taps: Taps::new(&ledger.placed.program, &hooks, |step, port| {
                timings[step].touching(port).last
            }),
            round: None,
            under_way: HashMap::new(),
            chip: Paused::load(ledger.placed, host, hooks.section, memory),
            ledger,
            tally,
            hooks,
            traps,
            allowed,
        }
    }

    fn read_taps(&mut self, moment: usize) -> Result<()> {
        self.taps.read(moment, |nth| self.chip.stream_out(self.hooks.taps[nth]))
    }

    fn run_section(&mut self) -> Result<()> {
        match self.follow(self.chip.placed.program.section(self.hooks.section), true) {
            Err(Stop::Failure(error)) => Err(error),
            Ok(()) | Err(Stop::Exit | Stop::Pause) => Ok(()),
        }
    }

    fn follow(&mut self, flow: &[Step], is_outermost: bool) -> Result<(), Stop> {
        let timetable = &self.chip.placed.timetable;
        for steps in flow.chunk_by(|a, b| matches!((a, b), (Step::Once(_), Step::Once(_)))) {
            let Step::Repeat(times, body) = &steps[0] else {
                self.take_legs(timetable.legs(steps.iter().flat_map(Step::sets)), is_outermost)?;
                continue;
            };
            if let Some(life) = timetable.spanning(steps[0].sets()).filter(|_| is_outermost) {
                self.read_taps(life.first)?;
            }
            match (0..*times).try_for_each(|_| self.follow(body, false)) {
                Ok(()) | Err(Stop::Exit) => {}
                Err(stop) => return Err(stop),
            }
        }
        Ok(())
    }

    /// A step that has moved ahead may fault before one that the program lists earlier. Those still run, so that both
    /// executors report the same fault.
    fn take_legs(&mut self, legs: Vec<(usize, Leg)>, is_outermost: bool) -> Result<(), Stop> {
        let mut failed: Option<(usize, Error)> = None;
        self.round = None;
        for (step, leg) in legs {
            if failed.as_ref().is_some_and(|(first, _)| step >= *first) {
                continue;
            }
            if is_outermost && failed.is_none() {
                self.read_taps(self.chip.placed.timetable.steps[step].at(leg))?;
            }
            match self.take_leg(step, leg) {
                Err(Stop::Failure(error)) => failed = Some((step, error)),
                Err(_) if failed.is_some() => break,
                other => other?,
            }
        }
        failed.map_or(Ok(()), |(_, error)| Err(error.into()))
    }

    fn set(&self) -> &'a Set {
        &self.chip.placed.program.sets[self.chip.step]
    }

    fn begin_superstep(&mut self) -> Result<(), Stop> {
        self.allowed = self.allowed.checked_sub(1).ok_or(Stop::Pause)?;
        Ok(self.hooks.poll()?)
    }

    fn take_leg(&mut self, step: usize, leg: Leg) -> Result<(), Stop> {
        let placed = self.chip.placed;
        let (set, timing) = (&placed.program.sets[step], placed.timetable.steps[step]);
        let opens_round =
            !timing.is_alone && leg == Leg::Compute && self.round.replace(timing.round) != Some(timing.round);
        if opens_round || self.allowed == 0 && timing.is_alone {
            self.begin_superstep()?;
        }
        self.chip.step = step;
        self.chip.moment = timing.at(leg);
        match (leg, set.waves.first().filter(|_| !timing.is_alone)) {
            (Leg::Compute, None) => self.whole_step()?,
            (_, None) => {}
            (Leg::Fetch, Some(wave)) => {
                let vertices = self.attempt(|checked| checked.fetch(wave, &Reports::default()))?;
                self.under_way.insert(step, vertices);
            }
            (Leg::Compute, Some(_)) => {
                let mut reports = Reports::new(set, &[]);
                let mut vertices = self.under_way.remove(&step).unwrap_or_default();
                self.attempt(|checked| {
                    checked.settle(&vertices, false)?;
                    checked.compute_all(&mut vertices, &reports)?;
                    checked.settle(&vertices, true)
                })?;
                self.under_way.insert(step, vertices);
                self.ledger.close_step(step, &mut reports.counts);
            }
            (Leg::Put, Some(wave)) => {
                let vertices = self.under_way.remove(&step).unwrap_or_default();
                self.attempt(|checked| checked.put(wave, &vertices, &Reports::default()))?;
            }
        }
        let results = set
            .routed()
            .filter(|(_, port)| self.traps && port.access != Access::Read);
        let mut whole = results.filter(|(_, port)| leg == if port.moves { Leg::Put } else { Leg::Compute });
        whole.try_for_each(|(_, port)| self.chip.trap(port.route.var))?;
        if let Some(flag) = set.exit.filter(|_| leg == Leg::Put)
            && self.chip.stream_out(flag)?[0] == 0
        {
            return Err(Stop::Exit);
        }
        Ok(())
    }

    /// Turns a vertex's fault into the run's error.
    fn attempt<R: Default>(&mut self, work: impl FnOnce(&mut Self) -> Result<R, (Cell, Fault)>) -> Result<R> {
        let result = work(self).unwrap_or_else(|(cell, fault)| {
            self.tally.fail(cell, fault);
            R::default()
        });
        self.ledger.check(self.chip.step, &mut self.tally).map(|()| result)
    }

    fn whole_step(&mut self) -> Result<(), Stop> {
        let (set, step) = (self.set(), self.chip.step);
        let mut reports = Reports::new(set, &self.ledger.accounts.indexed[step]);
        if set.waves.is_empty() {
            self.hand_over();
        }
        for wave in &set.waves {
            self.begin_superstep()?;
            self.attempt(|checked| {
                let mut vertices = checked.fetch(wave, &reports)?;
                checked.compute_all(&mut vertices, &reports)?;
                checked.put(wave, &vertices, &reports)
            })?;
            self.ledger
                .close_superstep(step, std::mem::take(&mut self.tally.share), &mut reports)?;
        }
        self.ledger.close_step(step, &mut reports.counts);
        Ok(())
    }

    /// A fold's part comes first in the buffer, so that it stays where it is from trip to trip.
    fn vertex(&self, cell: Cell) -> Vertex {
        let (chip, set) = (&self.chip, self.set());
        let tile = set.tile(cell);
        let places = chip.placed.program.places(set, cell);
        let buffers = &chip.buffers[tile];
        let mut next = buffers
            .binary_search_by_key(&chip.step, |&(step, _)| step)
            .map_or(0, |found| buffers[found].1);
        let mut order: Vec<usize> = (0..places.len()).collect();
        order.sort_by_key(|&position| (!set.is_folded(position), matches!(places[position], Place::Through(_))));
        let mut operands = vec![0..0; places.len()];
        for position in order {
            operands[position] = match places[position] {
                Place::Through(local) => operands[local].clone(),
                Place::Buffer => {
                    let bytes = set.bytes(position, cell);
                    let start = next;
                    next += bytes.next_multiple_of(chip.placed.program.target.alignment());
                    start..start + bytes
                }
                Place::Local => {
                    let port = set.port(position);
                    let own = port.route.region(&set.part(port, cell)).filter(|own| !own.is_empty());
                    let first = own.map_or(0..0, |own| own.offset..own.offset + 1);
                    let start = pieces(chip.placed, &chip.shards, port.route.var, first).next();
                    start.map_or(0..0, |(_, range, _)| {
                        range.start..range.start + set.bytes(position, cell)
                    })
                }
            };
        }
        Vertex {
            cell,
            tile,
            places,
            operands,
            unwritten: Vec::new(),
        }
    }

    fn fetch(&mut self, wave: &Ranges, reports: &Reports) -> Result<Vec<Vertex>, (Cell, Fault)> {
        let vertices: Vec<Vertex> = cells_in(wave.clone()).map(|cell| self.vertex(cell)).collect();
        for vertex in &vertices {
            self.exchange(vertex, false, reports)
                .map_err(|fault| (vertex.cell, fault))?;
        }
        Ok(vertices)
    }

    fn compute_all(&mut self, vertices: &mut [Vertex], reports: &Reports) -> Result<(), (Cell, Fault)> {
        let set = self.set();
        for vertex in vertices.iter_mut().filter(|_| set.vertex.is_some()) {
            self.compute(vertex, reports).map_err(|fault| (vertex.cell, fault))?;
            self.tally.end_vertex(set, vertex.tile);
        }
        Ok(())
    }

    fn put(&mut self, wave: &Ranges, vertices: &[Vertex], reports: &Reports) -> Result<(), (Cell, Fault)> {
        let set = self.set();
        if set.fold.is_some() && !set.ends_fold(wave) {
            return Ok(());
        }
        if set.folded_lanes() > 1 {
            let mut first_lane = wave.clone();
            first_lane[0] = 0..1;
            return cells_in(first_lane).try_for_each(|cell| self.merge_parts(cell).map_err(|fault| (cell, fault)));
        }
        vertices.iter().try_for_each(|vertex| {
            self.exchange(vertex, true, reports)
                .map_err(|fault| (vertex.cell, fault))
        })
    }
}
