//! The checked executor: each tile is a private byte array of its real size, and every exchange copies.
//!
//! It knows which elements have been written. A vertex's outputs are filled with a pattern before it runs, and if
//! any element still holds it, the vertex runs again on another pattern to tell whether that was chance.
#![allow(unsafe_code)]

use super::cache;
use super::chip::{Paused, TileWords, bytes, bytes_mut, pieces};
use super::ledger::{Ledger, Tally};
use super::tile::{Rights, Slot, Tile, guarded};
use super::{Host, Run, follow};
use crate::place::Place;
use crate::route::Rows;
use crate::set::{Access, Port, Routed, Set};
use crate::{Error, Fault, Placed, Result, SKIP, Var};
use std::ops::Range;

const PATTERNS: [u8; 2] = [0xa5, 0x5a];
/// How many copies ahead the far end is asked for.
const PREFETCHED: usize = 12;

/// What a vertex left for the exchange after it.
#[derive(Default)]
struct Outcome {
    /// The bytes of each operand, after any table was shortened.
    bytes: Vec<usize>,
    /// (operand, element) for each output element that it did not write, in order.
    unwritten: Vec<(usize, usize)>,
}

pub fn run(placed: &Placed, host: Host<'_>, mut ledger: Ledger<'_>, trap: bool, memory: &mut TileWords) -> Result<Run> {
    let mut tally = Tally::new(placed);
    let chip = execute(
        Paused::load(placed, host, std::mem::take(memory)),
        &mut ledger,
        &mut tally,
        trap,
        u64::MAX,
    )?;
    let read_all = |vars: &[Var]| vars.iter().map(|&var| chip.stream_out(var)).collect::<Result<_>>();
    let (outputs, residents) = (read_all(&placed.program.outputs)?, read_all(&placed.program.residents)?);
    *memory = chip.memory;
    Ok(Run {
        outputs,
        residents,
        report: ledger.finish(std::iter::once(&mut tally)),
    })
}

pub fn run_until<'a>(
    placed: &'a Placed,
    host: Host<'_>,
    mut ledger: Ledger<'_>,
    supersteps: u64,
) -> Result<Paused<'a>> {
    execute(
        Paused::load(placed, host, Vec::new()),
        &mut ledger,
        &mut Tally::new(placed),
        false,
        supersteps,
    )
}

fn execute<'a>(
    mut chip: Paused<'a>,
    ledger: &mut Ledger<'_>,
    tally: &mut Tally,
    trap: bool,
    limit: u64,
) -> Result<Paused<'a>> {
    let program = &chip.placed.program;
    ledger.open(tally);
    // Stopping early is the error that is not one.
    let stopped: Result<(), Option<Error>> = follow(&program.flow, &mut |step| {
        for wave in &program.sets[step].waves {
            if ledger.supersteps() == limit {
                return Err(None);
            }
            chip.step = step;
            if let Err((vertex, fault)) = chip.superstep(wave, ledger, tally) {
                tally.fail(vertex, fault);
            }
            ledger.close(step, wave, tally)?;
        }
        let outputs = program.sets[step]
            .routed()
            .filter(|(_, port)| trap && port.access != Access::Read);
        outputs
            .map(|(_, port)| port.route.var)
            .try_for_each(|var| chip.trap(var))
            .map_err(Some)
    });
    stopped.err().flatten().map_or(Ok(chip), Err)
}

impl<'a> Paused<'a> {
    fn set(&self) -> &'a Set {
        &self.placed.program.sets[self.step]
    }

    /// The bytes of a vertex's operand in its tile.
    fn operand(&self, vertex: usize, position: usize) -> Range<usize> {
        let set = self.set();
        match (self.placed.places(self.step, vertex)[position], &set.ports[position]) {
            (Place::Through(local), _) => self.operand(vertex, local),
            (Place::Buffer(offset), port) => {
                let buffers = &self.buffers[set.tiles[vertex]];
                let start = buffers
                    .binary_search_by_key(&self.step, |buffer| buffer.0)
                    .map_or(0, |found| buffers[found].1)
                    + offset;
                start..start + port.bytes(vertex)
            }
            (Place::Local, Port::Routed(Routed { route, .. })) => {
                let mut pieces = pieces(self.placed, &self.shards, route.var, route.span(vertex).unwrap_or(0..0));
                pieces.next().map_or(0..0, |(_, range, _)| range)
            }
            (Place::Local, Port::Scratch(_)) => unreachable!("scratch is placed in the step's buffer"),
        }
    }

    fn superstep(&mut self, wave: &Range<usize>, ledger: &Ledger<'_>, tally: &mut Tally) -> Result<(), (usize, Fault)> {
        let set = self.set();
        let mut outcomes = Vec::new();
        for vertex in wave.clone() {
            let mut whole = Outcome {
                bytes: set.ports.iter().map(|port| port.bytes(vertex)).collect(),
                unwritten: Vec::new(),
            };
            self.exchange(false, vertex, &mut whole, ledger, tally)
                .map_err(|fault| (vertex, fault))?;
            tally.end_vertex(set.tiles[vertex], false);
            outcomes.push(whole);
        }
        for (vertex, outcome) in wave.clone().zip(&mut outcomes).filter(|_| set.vertex.is_some()) {
            *outcome = self
                .compute(vertex, &outcome.bytes, ledger, tally)
                .map_err(|fault| (vertex, fault))?;
            tally.end_vertex(set.tiles[vertex], true);
        }
        for (vertex, outcome) in wave.clone().zip(&mut outcomes) {
            self.exchange(true, vertex, outcome, ledger, tally)
                .map_err(|fault| (vertex, fault))?;
            tally.end_vertex(set.tiles[vertex], false);
        }
        Ok(())
    }

    fn exchange(
        &mut self,
        put: bool,
        vertex: usize,
        outcome: &mut Outcome,
        ledger: &Ledger<'_>,
        tally: &mut Tally,
    ) -> Result<(), Fault> {
        let (set, idle) = (self.set(), if put { Access::Read } else { Access::Write });
        let tile = set.tiles[vertex];
        for (position, port) in set
            .routed()
            .filter(|(_, port)| port.access != idle && port.route.table().is_none())
        {
            self.transfer(put, vertex, (position, port), &[], outcome)?;
        }
        for (nth, indexed) in ledger.indexed[self.step]
            .iter()
            .enumerate()
            .filter(|(_, port)| port.is_put == put)
        {
            let position = indexed.table.port;
            let table: Vec<i32> = bytemuck::cast_slice(
                &bytes(&self.memory[tile])[self.operand(vertex, position)][..outcome.bytes[position] / 4 * 4],
            )
            .to_vec();
            let entries = indexed.entries(&self.placed.program, vertex, &table)?;
            if indexed.table.trims && !put {
                outcome.bytes[indexed.port] = entries.count * indexed.lanes[indexed.lane_of(vertex)].row_bytes;
            }
            if let Some(mut marker) = tally.name_rows(nth, indexed, (vertex, tile), entries) {
                entries
                    .rows()
                    .filter(|&row| row != SKIP)
                    .for_each(|row| marker.mark(row as usize, put));
            }
            if let Port::Routed(port) = &set.ports[indexed.port] {
                self.transfer(put, vertex, (indexed.port, port), &table, outcome)?;
            }
        }
        Ok(())
    }

    /// Copies one operand, unless it is local, and checks or records which of its elements are written.
    fn transfer(
        &mut self,
        put: bool,
        vertex: usize,
        (position, port): (usize, &Routed),
        table: &[i32],
        outcome: &Outcome,
    ) -> Result<(), Fault> {
        let (tile, var, block) = (self.set().tiles[vertex], port.route.var, self.operand(vertex, position));
        let (size, is_local) = (
            var.dtype().size(),
            self.placed.places(self.step, vertex)[position] == Place::Local,
        );
        if !put && !is_local && !matches!(port.route.rows, Rows::Direct) {
            bytes_mut(&mut self.memory[tile])[block.start..][..outcome.bytes[position]].fill(0);
        }
        let mut spans = Vec::new();
        port.route
            .for_each_span(vertex, table, |packed, span| spans.push((packed, span)));
        let mut copies = Vec::with_capacity(if is_local { 0 } else { spans.len() });
        for (packed, span) in spans {
            if put {
                self.record_put(var, (position, packed), span.clone(), outcome, is_local)?;
            } else {
                self.check_written(var, span.clone())?;
            }
            for (owner, range, part) in pieces(self.placed, &self.shards, var, span.clone()).take_while(|_| !is_local) {
                copies.push((
                    (tile, block.start + (packed + part.start - span.start) * size),
                    (owner, range.start),
                    range.len(),
                ));
            }
        }
        for (nth, &(near, far, len)) in copies.iter().enumerate() {
            if let Some(&(_, (owner, address), _)) = copies.get(nth + PREFETCHED) {
                cache::prefetch(bytes(&self.memory[owner]).as_ptr().wrapping_add(address));
            }
            let (from, to) = if put { (near, far) } else { (far, near) };
            copy(&mut self.memory, from, to, len);
        }
        Ok(())
    }

    /// Marks a span as written, but for the elements from `first` on that the vertex left. To send those is a fault.
    #[inline]
    fn record_put(
        &mut self,
        var: Var,
        first: (usize, usize),
        span: Range<usize>,
        outcome: &Outcome,
        is_local: bool,
    ) -> Result<(), Fault> {
        let gaps = outcome.unwritten[outcome.unwritten.partition_point(|&gap| gap < first)..].iter();
        let mut next = span.start;
        for gap in gaps
            .take_while(|&&gap| gap < (first.0, first.1 + span.len()))
            .map(|gap| span.start + gap.1 - first.1)
        {
            if !is_local {
                return Err(self.unwritten(var, gap));
            }
            self.mark_written(var, std::mem::replace(&mut next, gap + 1)..gap);
        }
        self.mark_written(var, next..span.end);
        Ok(())
    }

    fn compute(
        &mut self,
        vertex: usize,
        sizes: &[usize],
        ledger: &Ledger<'_>,
        tally: &mut Tally,
    ) -> Result<Outcome, Fault> {
        let set = self.set();
        let operands: Vec<Range<usize>> = (0..set.ports.len())
            .map(|position| self.operand(vertex, position).start)
            .zip(sizes)
            .map(|(start, bytes)| start..start + bytes)
            .collect();
        // Memory that already holds values keeps them where the vertex does not write.
        let is_fresh = |&(position, port): &(usize, &Routed)| {
            let is_local = self.placed.places(self.step, vertex)[position] == Place::Local;
            let holds_values = is_local
                && self
                    .check_written(port.route.var, port.route.span(vertex).unwrap_or(0..0))
                    .is_ok();
            port.access == Access::Write && port.through.is_none() && !holds_values && !set.is_exchanged_into(position)
        };
        let fresh: Vec<(usize, usize)> = set
            .routed()
            .filter(is_fresh)
            .map(|(position, port)| (position, port.route.var.dtype().size()))
            .collect();
        let memory = bytes_mut(&mut self.memory[set.tiles[vertex]]);
        let updated = set
            .routed()
            .filter(|(_, port)| port.access == Access::Update && !fresh.is_empty());
        let before: Vec<(usize, Vec<u8>)> = updated
            .map(|(position, _)| (position, memory[operands[position].clone()].to_vec()))
            .collect();

        let mut outcome = Outcome::default();
        for (attempt, pattern) in PATTERNS.into_iter().enumerate() {
            fresh
                .iter()
                .for_each(|&(position, _)| memory[operands[position].clone()].fill(pattern));
            if attempt > 0 {
                before
                    .iter()
                    .for_each(|(position, old)| memory[operands[*position].clone()].copy_from_slice(old));
                tally.meter.take();
            }
            outcome.bytes = call(set, vertex, memory, &operands, tally)?;
            let mut suspects = Vec::new();
            for &(position, size) in &fresh {
                // Of an indexed put, only the rows that its table names go anywhere.
                let put = ledger.indexed[self.step]
                    .iter()
                    .find(|indexed| indexed.port == position);
                let sent = put.map_or(Ok(operands[position].len()), |put| {
                    let table = &memory[operands[put.table.port].clone()][..outcome.bytes[put.table.port] / 4 * 4];
                    let entries = put.entries(&self.placed.program, vertex, bytemuck::cast_slice(table))?;
                    Ok(entries.count * put.lanes[put.lane_of(vertex)].row_bytes)
                })?;
                let elements = &memory[operands[position].clone()][..sent];
                suspects.extend(
                    holding(pattern, size, elements)
                        .into_iter()
                        .map(|element| (position, element)),
                );
            }
            suspects.retain(|suspect| attempt == 0 || outcome.unwritten.binary_search(suspect).is_ok());
            outcome.unwritten = suspects;
            if outcome.unwritten.is_empty() {
                break;
            }
        }
        Ok(outcome)
    }
}

/// Runs a vertex on its tile's memory, and returns the bytes of its operands afterwards.
fn call(
    set: &Set,
    vertex: usize,
    memory: &mut [u8],
    operands: &[Range<usize>],
    tally: &mut Tally,
) -> Result<Vec<usize>, Fault> {
    assert!(
        operands
            .iter()
            .all(|range| range.is_empty() || range.end <= memory.len()),
        "the verifier checks capacity"
    );
    let start = memory.as_mut_ptr();
    let slots: Vec<Slot> = operands
        .iter()
        .map(|range| Slot::new(start.wrapping_add(range.start), range.len()))
        .collect();
    // SAFETY: the slots lie in this tile's memory, which is borrowed, and the verifier proves that written ones
    // overlap no others.
    let mut tile = unsafe { Tile::new(&slots, Rights::of(set), vertex, &mut tally.meter) };
    set.vertex
        .iter()
        .try_for_each(|function| guarded(|| function(&mut tile)))?;
    Ok(slots.iter().map(|slot| slot.bytes.get()).collect())
}

/// The positions of the elements whose every byte is the pattern.
fn holding(pattern: u8, size: usize, elements: &[u8]) -> Vec<usize> {
    fn among<T: bytemuck::Pod + PartialEq>(pattern: u8, elements: &[u8]) -> Vec<usize> {
        let (word, elements) = (
            bytemuck::pod_read_unaligned(&[pattern; 8][..size_of::<T>()]),
            bytemuck::cast_slice::<u8, T>(elements),
        );
        let searched = if elements.contains(&word) { elements.len() } else { 0 };
        (0..searched).filter(|&position| elements[position] == word).collect()
    }
    match size {
        _ if elements.is_empty() => Vec::new(),
        1 => among::<u8>(pattern, elements),
        2 => among::<u16>(pattern, elements),
        4 => among::<u32>(pattern, elements),
        _ => among::<u64>(pattern, elements),
    }
}

/// Copies from one tile's address to another's. Most rows are a word or two, which need no call.
#[inline]
fn copy(memory: &mut TileWords, from: (usize, usize), to: (usize, usize), len: usize) {
    let Ok([source, target]) = memory.get_disjoint_mut([from.0, to.0]) else {
        return bytes_mut(&mut memory[to.0]).copy_within(from.1..from.1 + len, to.1);
    };
    let (source, target) = (&bytes(source)[from.1..], &mut bytes_mut(target)[to.1..]);
    match len {
        4 => target[..4].copy_from_slice(&source[..4]),
        8 => target[..8].copy_from_slice(&source[..8]),
        _ => target[..len].copy_from_slice(&source[..len]),
    }
}
