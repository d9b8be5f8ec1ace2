//! The checked executor: each tile is a private byte array of its real size, each vertex is a call of its own, and
//! every exchange copies. It knows which elements have been written.

mod compute;
mod exchange;

use std::ops::Range;

use super::chip::{Paused, TileWords, pieces};
use super::destinations::check_rising;
use super::ledger::{Ledger, Reports, Tally};
use super::{Hooks, Host, Run, Taps};
use crate::grid::cells_in;
use crate::place::{ALIGNMENT, Place};
use crate::set::{Access, Set};
use crate::shortcut::Effect;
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
    let mut taps = Taps::new(program, &hooks);
    taps.read(0, |nth| checked.chip.stream_out(hooks.taps[nth]))?;
    for step in program.section(hooks.section) {
        checked.follow(std::slice::from_ref(step))?;
        taps.read(step.sets().end, |nth| checked.chip.stream_out(hooks.taps[nth]))?;
    }
    let Checked {
        chip,
        mut ledger,
        tally,
        ..
    } = checked;
    let read_all = |vars: &[Var]| vars.iter().map(|&var| chip.stream_out(var)).collect::<Result<_>>();
    let outputs = read_all(if hooks.section == 0 { &program.outputs } else { &[] })?;
    let residents = read_all(&program.residents)?;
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
    let flow = ledger.placed.program.section(0);
    let mut checked = Checked::new(host, ledger, Vec::new(), Hooks::default(), false, supersteps);
    checked.follow(flow)?;
    Ok(checked.chip)
}

impl<'a, 'r> Checked<'a, 'r> {
    fn new(host: Host<'_>, ledger: Ledger<'a>, memory: TileWords, hooks: Hooks<'r>, traps: bool, allowed: u64) -> Self {
        let mut tally = Tally::new(ledger.placed);
        ledger.open(&mut tally);
        Self {
            chip: Paused::load(ledger.placed, host, memory),
            ledger,
            tally,
            hooks,
            traps,
            allowed,
        }
    }

    fn follow(&mut self, flow: &[Step]) -> Result<()> {
        for step in flow {
            match step {
                _ if self.allowed == 0 => break,
                &Step::Once(step) => self.step(step)?,
                Step::Repeat(times, body) => (0..*times).try_for_each(|_| self.follow(body))?,
            }
        }
        Ok(())
    }

    fn set(&self) -> &'a Set {
        &self.chip.placed.program.sets[self.chip.step]
    }

    fn step(&mut self, step: usize) -> Result<()> {
        self.hooks.poll()?;
        self.chip.step = step;
        self.check_destinations()?;
        let set = self.set();
        let mut reports = Reports::new(set, &self.ledger.accounts.indexed[step]);
        for wave in &set.waves {
            if self.allowed == 0 {
                return Ok(());
            }
            self.allowed -= 1;
            if let Err((cell, fault)) = self.superstep(wave, &reports) {
                self.tally.fail(cell, fault);
            }
            self.ledger.check(step, &mut self.tally)?;
            self.ledger
                .close_superstep(step, std::mem::take(&mut self.tally.share), &mut reports)?;
        }
        self.ledger.close_step(step, &mut reports.counts);
        let mut results = set
            .routed()
            .filter(|(_, port)| self.traps && port.access != Access::Read);
        results.try_for_each(|(_, port)| self.chip.trap(port.route.var))
    }

    fn check_destinations(&self) -> Result<(), Error> {
        let (program, step) = (&self.chip.placed.program, self.chip.step);
        let found = program
            .shortcuts
            .binary_search_by_key(&step, |shortcut| shortcut.steps.start);
        let Ok(Effect::Route { destinations, rows }) = found.map(|nth| &program.shortcuts[nth].effect) else {
            return Ok(());
        };
        check_rising(
            program,
            step,
            *destinations,
            self.chip.stream_out(*destinations)?.elements(),
            *rows,
        )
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
                    next += bytes.next_multiple_of(ALIGNMENT);
                    start..start + bytes
                }
                Place::Local => {
                    let port = set.port(position);
                    let span = port.route.span(&set.part(port, cell)).unwrap_or(0..0);
                    pieces(chip.placed, &chip.shards, port.route.var, span)
                        .next()
                        .map_or(0..0, |(_, range, _)| range)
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

    fn superstep(&mut self, wave: &Ranges, reports: &Reports) -> Result<(), (Cell, Fault)> {
        let set = self.set();
        let mut vertices: Vec<Vertex> = cells_in(wave.clone()).map(|cell| self.vertex(cell)).collect();
        for vertex in &vertices {
            self.exchange(vertex, false, reports)
                .map_err(|fault| (vertex.cell, fault))?;
        }
        for vertex in vertices.iter_mut().filter(|_| set.vertex.is_some()) {
            self.compute(vertex, reports).map_err(|fault| (vertex.cell, fault))?;
            self.tally.end_vertex(set, vertex.tile);
        }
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
