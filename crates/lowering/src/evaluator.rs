//! Evaluates a formula inside a vertex, a cache-sized chunk at a time.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::{cast_slice_mut, pod_read_unaligned};
use zellige_data::{DType, random};
use zellige_kernels::elementwise::{self, Kernel};
use zellige_machine::{Block, In, Meter, Operation, Out, Tile};

use crate::formula::{Formula, Function, Term};
use crate::operands::{Bound, Operands};

const CHUNK: usize = 1024;

/// Where the current chunk of a term is.
#[derive(Clone, Copy)]
enum Source {
    Operand(In<u8>),
    /// At this offset in the vertex's scratch.
    Register(usize),
    /// In the output, which has not been written yet.
    Old,
    /// In scratch that holds one row over and over.
    Rows(usize),
}

enum Action {
    Kernel(Kernel, Vec<(Source, usize)>),
    Repeat(In<u8>, usize),
    /// Copies the old value of the output, for the instruction that overwrites it.
    Keep,
    Fill(u64),
    Iota,
    Uniform(Source, u64),
}

struct Instruction {
    action: Action,
    dtype: DType,
    /// The register of the result, which is the output for the last instruction.
    register: Option<usize>,
}

/// A register that is filled once for each vertex.
enum Fixed {
    Splat(u64),
    Row(In<u8>, usize),
}

pub struct Evaluator {
    fixed: Vec<(Fixed, DType, usize)>,
    instructions: Vec<Instruction>,
    prices: Prices,
    scratch: Out<u64>,
    chunk: usize,
    blocks: Arc<[Block]>,
    width: usize,
}

/// What the chip pays for each element of a formula.
#[derive(Clone)]
pub struct Prices(Vec<(Operation, DType)>);

impl Prices {
    pub fn of(formula: &Formula) -> Self {
        let priced = formula.terms.iter().filter_map(|(term, _)| {
            if let Term::Apply(.., price) = term {
                *price
            } else {
                None
            }
        });
        let prices: Vec<_> = priced.collect();
        Self(if prices.is_empty() {
            vec![(Operation::Copy, formula.dtype())]
        } else {
            prices
        })
    }

    pub fn charge(&self, meter: &mut Meter, elements: usize) {
        self.0
            .iter()
            .for_each(|&(operation, dtype)| meter.charge(operation, dtype, elements));
    }
}

impl Evaluator {
    /// Connects the formula's operands to a compute set. The operand at `in_place` among the terms is the output.
    pub fn new(operands: &mut Operands<'_, '_>, formula: &Formula, in_place: Option<usize>) -> Self {
        let (blocks, width) = (operands.blocks.clone(), operands.width);
        let largest = blocks.iter().map(Block::elements).max().unwrap_or(0);
        let in_registers = (0..formula.terms.len()).filter(|&term| !is_only_a_seed(formula, term));
        let size = in_registers.map(|term| formula.terms[term].1.size()).max().unwrap_or(1);
        let chunk = largest
            .min(CHUNK)
            .min(operands.budget / (4 * size * formula.terms.len()))
            .max(1);
        let (mut scratch_bytes, mut free) = (0, Vec::new());
        let mut reserve = |elements: usize| {
            let offset = scratch_bytes;
            scratch_bytes += (elements * size).next_multiple_of(if chunk >= 64 { 64 } else { 8 });
            offset
        };

        let (mut fixed, mut instructions, mut sources) = (Vec::new(), Vec::new(), Vec::<Source>::new());
        for (position, (term, dtype)) in formula.terms.iter().enumerate() {
            let mut keep_fixed = |what: Fixed, source: fn(usize) -> Source, elements: usize| {
                let offset = reserve(elements);
                fixed.push((what, *dtype, offset));
                Err(source(offset))
            };
            let action = match term {
                Term::Load(_)
                    if in_place == Some(position) && last_use(formula, position) + 1 < formula.terms.len() =>
                {
                    Err(Source::Old)
                }
                Term::Load(_) if in_place == Some(position) => Ok(Action::Keep),
                Term::Splat(word) if formula.is_splat() => Ok(Action::Fill(*word)),
                Term::Load(operand) if is_only_a_seed(formula, position) => {
                    Err(Source::Operand(operands.connect(operand).port))
                }
                Term::Load(operand) => match operands.connect(operand) {
                    Bound {
                        port,
                        repeats,
                        is_one_row: true,
                    } => keep_fixed(
                        Fixed::Row(port, repeats),
                        Source::Rows,
                        largest.min(chunk + operands.columns),
                    ),
                    Bound { port, repeats: 1, .. } => Err(Source::Operand(port)),
                    Bound { port, repeats, .. } => Ok(Action::Repeat(port, repeats)),
                },
                Term::Splat(word) => keep_fixed(Fixed::Splat(*word), Source::Register, chunk),
                Term::Iota => Ok(Action::Iota),
                Term::Apply(Function::Uniform(stream), seed, _) => Ok(Action::Uniform(sources[seed[0]], *stream)),
                Term::Apply(function, uses, _) => {
                    let kernel = kernel(*function, formula.terms[uses[0]].1, *dtype);
                    Ok(Action::Kernel(
                        kernel,
                        uses.iter()
                            .map(|&used| (sources[used], formula.terms[used].1.size()))
                            .collect(),
                    ))
                }
            };
            let is_last = position + 1 == formula.terms.len();
            match action {
                Err(source) if is_last => {
                    let action = Action::Kernel(elementwise::copy, vec![(source, dtype.size())]);
                    instructions.push(Instruction {
                        action,
                        dtype: *dtype,
                        register: None,
                    });
                }
                Err(source) => sources.push(source),
                Ok(action) => {
                    let register = (!is_last).then(|| free.pop().unwrap_or_else(|| reserve(chunk)));
                    instructions.push(Instruction {
                        action,
                        dtype: *dtype,
                        register,
                    });
                    sources.extend(register.map(Source::Register));
                }
            }
            for used in (0..position)
                .filter(|&used| last_use(formula, used) == position && !matches!(formula.terms[used].0, Term::Splat(_)))
            {
                free.extend(if let Source::Register(offset) = sources[used] {
                    Some(offset)
                } else {
                    None
                });
            }
        }
        let scratch = operands.set.scratch(scratch_bytes / 8);
        Self {
            fixed,
            instructions,
            prices: Prices::of(formula),
            scratch,
            chunk,
            blocks,
            width,
        }
    }

    /// Computes the vertex's block into `out`.
    pub fn run(&self, tile: &mut Tile<'_>, out: &mut [u8]) {
        let block = &self.blocks[tile.index()];
        let (elements, columns, first) = (
            block.elements(),
            block.columns.len(),
            block.rows.start * self.width + block.columns.start,
        );
        let scratch: &mut [u8] = cast_slice_mut(tile.write(self.scratch));
        for (fixed, dtype, offset) in &self.fixed {
            let (register, size) = (&mut scratch[*offset..], dtype.size());
            match *fixed {
                Fixed::Splat(word) => elementwise::repeat(
                    *dtype,
                    &mut register[..elements.min(self.chunk) * size],
                    &bytemuck::bytes_of(&word)[..size],
                    self.chunk,
                    0,
                ),
                Fixed::Row(port, repeats) => {
                    let register = &mut register[..elements.min(self.chunk + columns) * size];
                    elementwise::repeat(
                        *dtype,
                        &mut register[..columns * size],
                        tile.read(port),
                        repeats.min(columns),
                        0,
                    );
                    let mut filled = columns * size;
                    while filled < register.len() {
                        register.copy_within(..filled.min(register.len() - filled), filled);
                        filled *= 2;
                    }
                }
            }
        }
        let mut start = 0;
        while start < elements {
            let chunk = start..elements.min(start + self.chunk);
            start = chunk.end;
            for instruction in &self.instructions {
                instruction.run(
                    tile,
                    &Chunk {
                        elements: chunk.clone(),
                        columns,
                        first,
                    },
                    scratch,
                    out,
                );
            }
        }
        self.prices.charge(tile.meter, elements);
    }
}

struct Chunk {
    /// The elements within the block.
    elements: Range<usize>,
    columns: usize,
    /// The position of the block in the tensor.
    first: usize,
}

impl Instruction {
    #[inline]
    fn run(&self, tile: &Tile<'_>, chunk: &Chunk, scratch: &mut [u8], out: &mut [u8]) {
        let (start, len, size) = (chunk.elements.start, chunk.elements.len(), self.dtype.size());
        let split = self.register.unwrap_or(scratch.len());
        let (below, above) = scratch.split_at_mut(split);
        let (result, above, old): (&mut [u8], &[u8], &[u8]) = match self.register {
            Some(_) => {
                let (result, above) = above.split_at_mut(len * size);
                (result, above, out)
            }
            None => (&mut out[start * size..][..len * size], &[], &[]),
        };
        let register = |offset: usize| {
            if offset < split {
                &below[offset..]
            } else {
                &above[offset - split - len * size..]
            }
        };
        let read = |source: Source, size: usize| match source {
            Source::Operand(port) => &tile.read(port)[start * size..][..len * size],
            Source::Register(offset) => &register(offset)[..len * size],
            Source::Old => &old[start * size..][..len * size],
            Source::Rows(offset) => &register(offset)[start % chunk.columns * size..][..len * size],
        };
        match self.action {
            Action::Kernel(kernel, ref uses) => kernel(
                result,
                std::array::from_fn(|nth| uses.get(nth).map_or(&[][..], |&(source, size)| read(source, size))),
            ),
            Action::Repeat(port, repeats) => {
                let repeats = repeats.min(chunk.columns);
                elementwise::repeat(
                    self.dtype,
                    result,
                    &tile.read(port)[start / repeats * size..],
                    repeats,
                    start % repeats,
                );
            }
            Action::Keep => result.copy_from_slice(&old[start * size..][..len * size]),
            Action::Fill(word) => elementwise::repeat(self.dtype, result, &bytemuck::bytes_of(&word)[..size], len, 0),
            Action::Iota => elementwise::count_from(cast_slice_mut(result), chunk.first + start),
            Action::Uniform(seed, stream) => {
                let seed = if let Source::Operand(port) = seed {
                    tile.read(port)
                } else {
                    read(seed, 8)
                };
                let key = random::key(pod_read_unaligned(&seed[..8]), stream);
                elementwise::uniform(cast_slice_mut(result), key, chunk.first + start);
            }
        }
    }
}

fn kernel(function: Function, from: DType, to: DType) -> Kernel {
    match function {
        Function::Unary(function) => elementwise::unary(function, from),
        Function::Binary(function) => elementwise::binary(function, from),
        Function::Select => elementwise::select(to),
        Function::Cast | Function::Uniform(_) => elementwise::cast(from, to),
    }
}

/// A seed is read once, and need not be spread over a register.
fn is_only_a_seed(formula: &Formula, term: usize) -> bool {
    let mut users = formula.terms.iter().filter_map(|(user, _)| match user {
        Term::Apply(function, uses, _) if uses.contains(&term) => Some(function),
        _ => None,
    });
    matches!(formula.terms[term].0, Term::Load(_))
        && users.clone().next().is_some()
        && users.all(|user| matches!(user, Function::Uniform(_)))
}

fn last_use(formula: &Formula, term: usize) -> usize {
    formula
        .terms
        .iter()
        .rposition(|(user, _)| matches!(user, Term::Apply(_, uses, _) if uses.contains(&term)))
        .unwrap_or(0)
}

/// The rows that a reducing vertex works on: an operand as it arrives, or a formula that it evaluates first.
pub enum Rows {
    Operand(In<u8>),
    Computed(Box<Evaluator>, Out<u8>, usize),
}

impl Rows {
    pub fn new(operands: &mut Operands<'_, '_>, formula: &Formula) -> Self {
        let is_plain = |operand: &&crate::formula::Operand| {
            let narrowed = operand.narrowed(operands.width, operands.columns);
            narrowed.repeats == 1 && !narrowed.is_one_row
        };
        if let Some(operand) = formula.as_operand().filter(is_plain) {
            return Self::Operand(operands.connect(operand).port);
        }
        let (evaluator, size) = (Evaluator::new(operands, formula, None), formula.dtype().size());
        let buffer = operands
            .set
            .scratch(operands.blocks.iter().map(Block::elements).max().unwrap_or(0) * size);
        Self::Computed(Box::new(evaluator), buffer, size)
    }

    pub fn get<'t>(&self, tile: &mut Tile<'t>) -> &'t [u8] {
        match self {
            &Self::Operand(port) => tile.read(port),
            Self::Computed(evaluator, buffer, size) => {
                let rows = &mut tile.write(*buffer)[..evaluator.blocks[tile.index()].elements() * size];
                evaluator.run(tile, rows);
                rows
            }
        }
    }
}
