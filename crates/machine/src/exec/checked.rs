//! The checked executor: each tile is a private byte array of its real size, and every exchange copies.
//!
//! It knows which elements have been written. A vertex's outputs are filled with a pattern before it runs, and if
//! any element still holds it, the vertex runs again on another pattern to tell whether that was chance.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::Arc;

use zellige_data::{Buffer, DType, Element, with_element};

use super::ledger::{Ledger, Tally};
use super::tile::{Rights, Slot, Tile, guarded};
use super::{Host, Run, follow};
use crate::bits::Bits;
use crate::place::{Owner, Place};
use crate::set::{Access, Port, Routed, Set};
use crate::{Error, Fault, Placed, Result, SKIP, Var};

const PATTERNS: [u8; 2] = [0xa5, 0x5a];

/// The memory of every tile, between two supersteps.
pub struct Paused<'a> {
    placed: &'a Placed,
    memory: Vec<Vec<u64>>,
    /// The address of each shard of each variable.
    shards: Vec<Vec<usize>>,
    /// For each tile, its steps that have a buffer, with the address.
    buffers: Vec<Vec<(usize, usize)>>,
    /// For each variable, its written elements and how many others there are.
    written: Vec<(Bits, usize)>,
    /// The step that ran last.
    step: usize,
}

/// What a vertex left for the exchange after it.
#[derive(Default)]
struct Outcome {
    /// The bytes of each operand, after any table was shortened.
    bytes: Vec<usize>,
    /// (operand, element) for each output element that it did not write, in order.
    unwritten: Vec<(usize, usize)>,
}

pub fn run(placed: &Placed, host: Host<'_>, mut ledger: Ledger<'_>, trap: bool) -> Result<Run> {
    let mut tally = Tally::new(placed);
    let chip = execute(placed, host, &mut ledger, &mut tally, trap, u64::MAX)?;
    let read_all = |vars: &[Var]| vars.iter().map(|&var| chip.stream_out(var)).collect::<Result<_>>();
    let (outputs, residents) = (read_all(&placed.program.outputs)?, read_all(&placed.program.residents)?);
    Ok(Run { outputs, residents, report: ledger.finish(std::iter::once(&mut tally)) })
}

pub fn run_until<'a>(
    placed: &'a Placed,
    host: Host<'_>,
    mut ledger: Ledger<'_>,
    supersteps: u64,
) -> Result<Paused<'a>> {
    execute(placed, host, &mut ledger, &mut Tally::new(placed), false, supersteps)
}

fn execute<'a>(
    placed: &'a Placed,
    host: Host<'_>,
    ledger: &mut Ledger<'_>,
    tally: &mut Tally,
    trap: bool,
    limit: u64,
) -> Result<Paused<'a>> {
    let program = &placed.program;
    let mut chip = Paused::load(placed, host);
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
        let outputs = program.sets[step].routed().filter(|(_, port)| trap && port.access != Access::Read);
        outputs.map(|(_, port)| port.route.var).try_for_each(|var| chip.trap(var)).map_err(Some)
    });
    stopped.err().flatten().map_or(Ok(chip), Err)
}

impl<'a> Paused<'a> {
    fn load(placed: &'a Placed, host: Host<'_>) -> Self {
        let program = &placed.program;
        let mut shards: Vec<Vec<usize>> = program
            .variables
            .iter()
            .map(|variable| vec![0; variable.mapping.as_ref().map_or(0, |mapping| mapping.tiles().len())])
            .collect();
        let mut buffers = vec![Vec::new(); placed.tiles.len()];
        for (tile, allocations) in placed.allocations.iter().enumerate() {
            for allocation in allocations {
                match allocation.owner {
                    Owner::Shard { var, shard } => shards[var][shard] = allocation.address,
                    Owner::StepBuffer { step } => buffers[tile].push((step, allocation.address)),
                }
            }
        }
        let memory = placed.tiles.iter().map(|_| vec![0; program.target.tile_bytes.div_ceil(8)]).collect();
        let mut chip = Self { placed, memory, shards, buffers, written: Vec::new(), step: 0 };
        for (variable, live) in program.variables.iter().zip(&placed.live) {
            let (var, first_value) = (variable.handle, host.first_value(variable));
            chip.written.push((Bits::default(), if first_value.is_some() { 0 } else { var.elements() }));
            if let Some(data) = first_value.filter(|_| live.is_some()) {
                for (tile, range, part) in pieces(placed, &chip.shards, var, 0..var.elements()) {
                    bytes_mut(&mut chip.memory[tile])[range.clone()]
                        .copy_from_slice(&data[part.start * var.dtype().size()..][..range.len()]);
                }
            }
        }
        chip
    }

    fn stream_out(&self, var: Var) -> Result<Arc<Buffer>> {
        let mut data = Buffer::recycled(var.bytes());
        for (tile, range, part) in pieces(self.placed, &self.shards, var, 0..var.elements()) {
            let site = || self.placed.program.site(self.placed.program.sets.len(), tile);
            self.check_written(var, part.clone()).map_err(|fault| Error::Fault { site: site(), fault })?;
            data[part.start * var.dtype().size()..][..range.len()].copy_from_slice(&bytes(&self.memory[tile])[range]);
        }
        Ok(Arc::new(data))
    }

    fn unwritten(&self, var: Var, position: usize) -> Fault {
        Fault::Unwritten { variable: self.placed.program.variables[var.id].name.clone(), position }
    }

    fn check_written(&self, var: Var, span: Range<usize>) -> Result<(), Fault> {
        let missing = match &self.written[var.id] {
            (_, 0) => None,
            (bits, _) if bits.words.is_empty() => span.min(),
            (bits, _) => bits.first_missing(span),
        };
        missing.map_or(Ok(()), |position| Err(self.unwritten(var, position)))
    }

    fn mark_written(&mut self, var: Var, span: Range<usize>) {
        let (bits, missing) = &mut self.written[var.id];
        if *missing > 0 {
            bits.words.resize(var.elements().div_ceil(64), 0);
            *missing -= bits.insert(span);
        }
    }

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
                let start =
                    buffers.binary_search_by_key(&self.step, |buffer| buffer.0).map_or(0, |found| buffers[found].1)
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
            let mut whole =
                Outcome { bytes: set.ports.iter().map(|port| port.bytes(vertex)).collect(), unwritten: Vec::new() };
            self.exchange(false, vertex, &mut whole, ledger, tally).map_err(|fault| (vertex, fault))?;
            tally.end_vertex(set.tiles[vertex], false);
            outcomes.push(whole);
        }
        for (vertex, outcome) in wave.clone().zip(&mut outcomes).filter(|_| set.vertex.is_some()) {
            *outcome = self.compute(vertex, &outcome.bytes, tally).map_err(|fault| (vertex, fault))?;
            tally.end_vertex(set.tiles[vertex], true);
        }
        for (vertex, outcome) in wave.clone().zip(&mut outcomes) {
            self.exchange(true, vertex, outcome, ledger, tally).map_err(|fault| (vertex, fault))?;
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
        for (position, port) in set.routed().filter(|(_, port)| port.access != idle && port.route.table().is_none()) {
            self.transfer(put, vertex, (position, port), &[], outcome)?;
        }
        for (nth, indexed) in ledger.indexed[self.step].iter().enumerate().filter(|(_, port)| port.is_put == put) {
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
                entries.rows().filter(|&row| row != SKIP).for_each(|row| marker.mark(row as usize, put));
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
        let (size, is_local) = (var.dtype().size(), self.placed.places(self.step, vertex)[position] == Place::Local);
        if !put && !is_local {
            bytes_mut(&mut self.memory[tile])[block.clone()].fill(0);
        }
        let mut result = Ok(());
        port.route.for_each_span(vertex, table, |packed, span| {
            if !put {
                result = std::mem::replace(&mut result, Ok(())).and_then(|()| self.check_written(var, span.clone()));
            } else {
                let gaps = &outcome.unwritten[outcome.unwritten.partition_point(|&gap| gap < (position, packed))..];
                let mut next = span.start;
                for gap in gaps
                    .iter()
                    .take_while(|&&gap| gap < (position, packed + span.len()))
                    .map(|gap| span.start + gap.1 - packed)
                {
                    self.mark_written(var, std::mem::replace(&mut next, gap + 1)..gap);
                    if !is_local && result.is_ok() {
                        result = Err(self.unwritten(var, gap));
                    }
                }
                self.mark_written(var, next..span.end);
            }
            for (owner, range, part) in pieces(self.placed, &self.shards, var, span.clone()).filter(|_| !is_local) {
                let near = (tile, block.start + (packed + part.start - span.start) * size);
                let (from, to) = if put { (near, (owner, range.start)) } else { ((owner, range.start), near) };
                match self.memory.get_disjoint_mut([from.0, to.0]) {
                    Ok([source, target]) => bytes_mut(target)[to.1..][..range.len()]
                        .copy_from_slice(&bytes(source)[from.1..][..range.len()]),
                    Err(_) => bytes_mut(&mut self.memory[tile]).copy_within(from.1..from.1 + range.len(), to.1),
                }
            }
        });
        result
    }

    fn compute(&mut self, vertex: usize, bytes: &[usize], tally: &mut Tally) -> Result<Outcome, Fault> {
        let set = self.set();
        let operands: Vec<Range<usize>> = (0..set.ports.len())
            .map(|position| self.operand(vertex, position).start)
            .zip(bytes)
            .map(|(start, bytes)| start..start + bytes)
            .collect();
        // Memory that already holds values keeps them where the vertex does not write.
        let is_fresh = |&(position, port): &(usize, &Routed)| {
            let is_local = self.placed.places(self.step, vertex)[position] == Place::Local;
            let holds_values =
                is_local && self.check_written(port.route.var, port.route.span(vertex).unwrap_or(0..0)).is_ok();
            port.access == Access::Write && port.through.is_none() && !holds_values && !set.is_exchanged_into(position)
        };
        let fresh: Vec<(usize, usize)> =
            set.routed().filter(is_fresh).map(|(position, port)| (position, port.route.var.dtype().size())).collect();
        let memory = bytes_mut(&mut self.memory[set.tiles[vertex]]);
        let updated = set.routed().filter(|(_, port)| port.access == Access::Update && !fresh.is_empty());
        let before: Vec<(usize, Vec<u8>)> =
            updated.map(|(position, _)| (position, memory[operands[position].clone()].to_vec())).collect();

        let mut outcome = Outcome::default();
        for (attempt, pattern) in PATTERNS.into_iter().enumerate() {
            fresh.iter().for_each(|&(position, _)| memory[operands[position].clone()].fill(pattern));
            if attempt > 0 {
                before.iter().for_each(|(position, old)| memory[operands[*position].clone()].copy_from_slice(old));
                tally.meter.take();
            }
            outcome.bytes = call(set, vertex, memory, &operands, tally)?;
            let holds_pattern = |&(position, size): &(usize, usize)| {
                let elements = memory[operands[position].clone()].chunks_exact(size).enumerate();
                elements
                    .filter(move |(_, element)| element[0] == pattern && element.iter().all(|&byte| byte == pattern))
                    .map(move |(element, _)| (position, element))
            };
            let suspects = fresh.iter().flat_map(holds_pattern);
            outcome.unwritten =
                suspects.filter(|suspect| attempt == 0 || outcome.unwritten.binary_search(suspect).is_ok()).collect();
            if outcome.unwritten.is_empty() {
                break;
            }
        }
        Ok(outcome)
    }

    fn trap(&self, var: Var) -> Result<()> {
        let variable = &self.placed.program.variables[var.id];
        for (tile, range, part) in
            pieces(self.placed, &self.shards, var, 0..var.elements()).filter(|_| variable.watched)
        {
            let values = floats(var.dtype(), &bytes(&self.memory[tile])[range]).into_iter().zip(part);
            let mut bad = values.filter(|&(value, position)| {
                !value.is_finite() && self.check_written(var, position..position + 1).is_ok()
            });
            if let Some((value, position)) = bad.next() {
                let fault = Fault::NotFinite { variable: variable.name.clone(), position, value };
                return Err(Error::Fault { site: self.placed.program.site(self.step, tile), fault });
            }
        }
        Ok(())
    }

    /// The position in [`Program::steps`](crate::Program::steps) of the step that ran last.
    pub fn step(&self) -> usize {
        self.step
    }

    /// The live variables on a tile: each one's name, and its elements there. One never written is `None`.
    pub fn tile(&self, tile: usize) -> Vec<(&'a str, Vec<Option<f64>>)> {
        let live = self
            .placed
            .allocations
            .get(tile)
            .into_iter()
            .flatten()
            .filter(|allocation| allocation.request.live.contains(&self.step));
        let read = |allocation: &crate::place::Allocation| {
            let Owner::Shard { var, shard } = allocation.owner else { return None };
            let variable = &self.placed.program.variables[var];
            let values = floats(
                variable.handle.dtype(),
                &bytes(&self.memory[tile])[allocation.address..][..allocation.request.bytes],
            );
            let known = |(value, position): (f64, usize)| {
                self.check_written(variable.handle, position..position + 1).ok().map(|()| value)
            };
            Some((&variable.name[..], values.into_iter().zip(variable.mapping().shard(shard)).map(known).collect()))
        };
        live.filter_map(read).collect()
    }

    /// The elements that a tile holds of the live variable with this name.
    pub fn read(&self, tile: usize, variable: &str) -> Option<Vec<Option<f64>>> {
        self.tile(tile).into_iter().find(|(name, _)| *name == variable).map(|(_, elements)| elements)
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
    assert!(operands.iter().all(|range| range.is_empty() || range.end <= memory.len()), "the verifier checks capacity");
    let start = memory.as_mut_ptr();
    let slots: Vec<Slot> =
        operands.iter().map(|range| Slot::new(start.wrapping_add(range.start), range.len())).collect();
    // SAFETY: the slots lie in this tile's memory, which is borrowed, and the verifier proves that written ones
    // overlap no others.
    let mut tile = unsafe { Tile::new(&slots, Rights::of(set), vertex, &mut tally.meter) };
    set.vertex.iter().try_for_each(|function| guarded(|| function(&mut tile)))?;
    Ok(slots.iter().map(|slot| slot.bytes.get()).collect())
}

/// The tile, bytes and elements of each part of a span of a variable.
fn pieces<'a>(
    placed: &'a Placed,
    shards: &'a [Vec<usize>],
    var: Var,
    span: Range<usize>,
) -> impl Iterator<Item = (usize, Range<usize>, Range<usize>)> + 'a {
    let (mapping, size) = (placed.program.variables[var.id].mapping(), var.dtype().size());
    mapping.split(span).map(move |(shard, part)| {
        let start = shards[var.id][shard] + (part.start - mapping.shard(shard).start) * size;
        (mapping.tiles()[shard], start..start + part.len() * size, part)
    })
}

fn bytes(memory: &[u64]) -> &[u8] {
    bytemuck::cast_slice(memory)
}

fn bytes_mut(memory: &mut [u64]) -> &mut [u8] {
    bytemuck::cast_slice_mut(memory)
}

fn floats(dtype: DType, bytes: &[u8]) -> Vec<f64> {
    with_element!(dtype, T => bytemuck::cast_slice::<u8, T>(bytes).iter().map(|&element| Element::to_f64(element)).collect())
}
