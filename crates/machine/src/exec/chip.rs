//! The checked executor's memory: a private byte array for each tile, and a record of what has been written.

use std::ops::Range;
use std::sync::Arc;

use zellige_data::{Buffer, DType, Element, with_element};

use super::Host;
use crate::bits::Bits;
use crate::place::Owner;
use crate::{Error, Fault, Placed, Result, Var};

/// The words of each tile.
pub type TileWords = Vec<Vec<u64>>;

/// The memory of every tile, between two supersteps.
pub struct Paused<'a> {
    pub(super) placed: &'a Placed,
    /// The tiles, and then each variable in streaming memory.
    pub(super) memory: TileWords,
    /// The address of each shard of each variable, or for one in streaming memory, its place in `memory`.
    pub(super) shards: Vec<Vec<usize>>,
    /// For each tile, its steps that have a buffer, with the address.
    pub(super) buffers: Vec<Vec<(usize, usize)>>,
    /// For each variable, its written elements and how many others there are.
    pub(super) written: Vec<(Bits, usize)>,
    /// The step that ran last.
    pub(super) step: usize,
    pub(super) moment: usize,
}

impl<'a> Paused<'a> {
    pub(super) fn load(placed: &'a Placed, host: Host<'_>, section: usize, mut memory: TileWords) -> Self {
        let program = &placed.program;
        let mut shards = vec![Vec::new(); program.variables.len()];
        let mut buffers = vec![Vec::new(); placed.tiles.len()];
        // For each variable, the tiles that hold it, in order, with the address of their first shard.
        let mut starts = vec![Vec::new(); program.variables.len()];
        for (tile, allocations) in placed.allocations.iter().enumerate() {
            for allocation in allocations.iter() {
                match allocation.owner {
                    Owner::Variable(var) => starts[var as usize].push((tile, allocation.address)),
                    Owner::StepBuffer(step) => buffers[tile].push((step as usize, allocation.address)),
                }
            }
        }
        buffers.iter_mut().for_each(|buffers| buffers.sort_unstable());
        memory.truncate(placed.tiles.len());
        memory.resize_with(placed.tiles.len(), || vec![0; program.target.tile_bytes.div_ceil(8)]);
        let mut streams = vec![None; program.variables.len()];
        for (var, variable) in program
            .variables
            .iter()
            .enumerate()
            .filter(|(var, _)| placed.liveness.of_value[*var].is_some())
        {
            if variable.mapping().is_streamed() {
                shards[var] = vec![*streams[placed.liveness.home[var]].get_or_insert_with(|| {
                    memory.push(vec![0; variable.handle.bytes().div_ceil(8)]);
                    memory.len() - 1
                })];
                continue;
            }
            let mut next = starts[placed.liveness.home[var]].clone();
            let address = |(&tile, shard): (&usize, Range<usize>)| {
                let Ok(found) = next.binary_search_by_key(&tile, |&(tile, _)| tile) else {
                    return 0;
                };
                let bytes = (shard.len() * variable.handle.dtype().size()).next_multiple_of(program.target.alignment());
                next[found].1 += bytes;
                next[found].1 - bytes
            };
            shards[var] = variable
                .mapping()
                .tiles()
                .iter()
                .zip(variable.mapping().shards())
                .map(address)
                .collect();
        }
        let mut chip = Self {
            placed,
            memory,
            shards,
            buffers,
            written: Vec::new(),
            step: 0,
            moment: 0,
        };
        for (variable, live) in program.variables.iter().zip(&placed.liveness.of_value) {
            let (var, first_value) = (variable.handle, host.first_value(variable));
            chip.written
                .push((Bits::default(), if first_value.is_some() { 0 } else { var.elements() }));
            if let Some(data) = first_value.filter(|_| live.is_some() && !placed.liveness.is_lent(var, section)) {
                for (tile, range, part) in pieces(placed, &chip.shards, var, 0..var.elements()) {
                    bytes_mut(&mut chip.memory[tile])[range.clone()]
                        .copy_from_slice(&data[part.start * var.dtype().size()..][..range.len()]);
                }
            }
        }
        chip
    }

    pub(super) fn stream_out(&self, var: Var) -> Result<Arc<Buffer>> {
        let mut data = zellige_data::recycle(var.bytes());
        for (tile, range, part) in pieces(self.placed, &self.shards, var, 0..var.elements()) {
            let site = || self.placed.program.site(self.placed.program.sets.len(), tile);
            self.check_written(var, part.clone())
                .map_err(|fault| Error::Fault { site: site(), fault })?;
            data[part.start * var.dtype().size()..][..range.len()].copy_from_slice(&bytes(&self.memory[tile])[range]);
        }
        Ok(Arc::new(data))
    }

    pub(super) fn unwritten(&self, var: Var, position: usize) -> Fault {
        Fault::Unwritten {
            variable: self.placed.program.variables[var.id].name.clone(),
            position,
        }
    }

    #[inline]
    pub(super) fn check_written(&self, var: Var, span: Range<usize>) -> Result<(), Fault> {
        let missing = match &self.written[var.id] {
            (_, 0) => None,
            (bits, _) if bits.words.is_empty() => span.min(),
            (bits, _) => bits.first_missing(span),
        };
        missing.map_or(Ok(()), |position| Err(self.unwritten(var, position)))
    }

    #[inline]
    pub(super) fn mark_written(&mut self, var: Var, span: Range<usize>) {
        let (bits, missing) = &mut self.written[var.id];
        if *missing > 0 {
            bits.words.resize(var.elements().div_ceil(64), 0);
            *missing -= bits.insert(span);
        }
    }

    pub(super) fn trap(&self, var: Var) -> Result<()> {
        let variable = &self.placed.program.variables[var.id];
        for (tile, range, part) in
            pieces(self.placed, &self.shards, var, 0..var.elements()).filter(|_| variable.watched)
        {
            let values = floats(var.dtype(), &bytes(&self.memory[tile])[range])
                .into_iter()
                .zip(part);
            let mut bad = values.filter(|&(value, position)| {
                !value.is_finite() && self.check_written(var, position..position + 1).is_ok()
            });
            if let Some((value, position)) = bad.next() {
                let fault = Fault::NotFinite {
                    variable: variable.name.clone(),
                    position,
                    value,
                };
                return Err(Error::Fault {
                    site: self.placed.program.site(self.step, tile),
                    fault,
                });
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
        let liveness = &self.placed.liveness;
        let overwriting = liveness.overwritten.get(self.step).copied().flatten();
        let spent = overwriting.map(|port| self.placed.program.sets[self.step].port(port).route.var);
        let mut found = Vec::new();
        for (variable, life) in self.placed.program.variables.iter().zip(&liveness.of_value) {
            let var = variable.handle;
            if !life.is_some_and(|life| life.contains(self.moment)) || spent == Some(var) {
                continue;
            }
            let mut elements = Vec::new();
            for (_, range, part) in
                pieces(self.placed, &self.shards, var, 0..var.elements()).filter(|piece| piece.0 == tile)
            {
                let known = |(value, position): (f64, usize)| {
                    self.check_written(var, position..position + 1).ok().map(|()| value)
                };
                let values = floats(var.dtype(), &bytes(&self.memory[tile])[range]);
                elements.extend(values.into_iter().zip(part).map(known));
            }
            found.extend((!elements.is_empty()).then_some((&variable.name[..], elements)));
        }
        found
    }

    /// The elements that a tile holds of the live variable with this name.
    pub fn read(&self, tile: usize, variable: &str) -> Option<Vec<Option<f64>>> {
        self.tile(tile)
            .into_iter()
            .find(|(name, _)| *name == variable)
            .map(|(_, elements)| elements)
    }
}

/// The tile, bytes and elements of each part of a span of a variable.
#[inline]
pub(super) fn pieces<'a>(
    placed: &'a Placed,
    shards: &'a [Vec<usize>],
    var: Var,
    span: Range<usize>,
) -> impl Iterator<Item = (usize, Range<usize>, Range<usize>)> + 'a {
    let (mapping, size) = (placed.program.variables[var.id].mapping(), var.dtype().size());
    let streamed = mapping
        .is_streamed()
        .then(|| (shards[var.id][0], span.start * size..span.end * size, span.clone()));
    let on_tiles = mapping
        .split(if streamed.is_some() { 0..0 } else { span })
        .map(move |stretch| {
            let start = shards[var.id][stretch.shard] + stretch.place * size;
            (
                mapping.tiles()[stretch.shard],
                start..start + stretch.elements.len() * size,
                stretch.elements,
            )
        });
    on_tiles.chain(streamed)
}

pub(super) fn bytes(memory: &[u64]) -> &[u8] {
    bytemuck::cast_slice(memory)
}

pub(super) fn bytes_mut(memory: &mut [u64]) -> &mut [u8] {
    bytemuck::cast_slice_mut(memory)
}

pub(super) fn floats(dtype: DType, bytes: &[u8]) -> Vec<f64> {
    with_element!(dtype, T => bytemuck::cast_slice::<u8, T>(bytes).iter().map(|&element| Element::to_f64(element)).collect())
}
