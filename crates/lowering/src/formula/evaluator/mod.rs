//! Evaluates a formula inside a vertex, a cache-sized chunk at a time.

mod routed;

use std::ops::Range;

use bytemuck::{bytes_of, cast_slice_mut, pod_read_unaligned};
use zellige_data::{AXES, Picks, Region, View, random};
use zellige_kernels::Scratch;
use zellige_kernels::elementwise::{self, Kernel, fill};
use zellige_kernels::scatter::Members;
use zellige_machine::{Band, In, Ranges, Tile, Viewed, cells_in};

use crate::planning::cuts::{pieces, stretch_of};
pub use routed::Routed;

/// The elements in a register.
const CHUNK: usize = 2048;

enum Step {
    /// With `keys`, the port has the whole table, or the window of it that a band gives.
    Load {
        port: Viewed,
        repeats: [bool; AXES],
        keys: Option<In<i32>>,
        band: Option<Band>,
    },
    Splat(u64),
    Positions {
        region: Region,
        random: Option<(In<u8>, u64)>,
    },
    Kernel(Kernel, Vec<usize>),
}

struct Instruction {
    step: Step,
    /// The bytes in an element.
    size: usize,
}

/// A formula that is connected to a step.
pub struct Evaluator {
    instructions: Vec<Instruction>,
    shape: [usize; AXES],
}

/// The most terms in a formula. The walk stores one well before that.
const MOST_TERMS: usize = 64;

impl Evaluator {
    /// The ports of the operands that are taken element by element.
    pub fn ports(&self) -> Vec<Viewed> {
        let port = |instruction: &Instruction| {
            if let Step::Load { port, keys: None, .. } = instruction.step {
                Some(port)
            } else {
                None
            }
        };
        self.instructions.iter().filter_map(port).collect()
    }

    /// Starts on the box of the vertex or gang.
    pub fn open<'e, 't>(&'e self, tile: &Tile<'t>) -> Reader<'e, 't> {
        let mut positions = tile.positions();
        // The grid may have axes that the formula lacks.
        positions
            .iter_mut()
            .zip(self.shape)
            .filter(|(_, len)| *len == 1)
            .for_each(|(positions, _)| *positions = 0..1);
        let mut sizes = positions.each_ref().map(Range::len);
        let open = |instruction: &Instruction| match instruction.step {
            Step::Load {
                port,
                repeats,
                keys,
                ref band,
            } => {
                let mut view = tile.view(port);
                for axis in (0..AXES).filter(|&axis| repeats[axis]) {
                    view.region.shape[axis] = positions[axis].len();
                    view.region.strides[axis] = 0;
                }
                view.picks = keys
                    .map(|keys| Picks {
                        keys: tile.read(keys),
                        first: band
                            .as_ref()
                            .map_or(0, |band| band.rows_near(positions[0].clone()).start as i32),
                    })
                    .or(view.picks);
                Opened::View(view, None)
            }
            Step::Positions { region, random } => {
                let key = random.map(|(seed, stream)| random::key(pod_read_unaligned(tile.read(seed)), stream));
                Opened::Positions(
                    (0..AXES).fold(region, |region, axis| region.narrowed(axis, positions[axis].clone())),
                    key,
                )
            }
            Step::Splat(_) => Opened::Splat { is_filled: false },
            Step::Kernel(..) => Opened::Computed,
        };
        let terms: Vec<Opened<'t>> = self.instructions.iter().map(open).collect();
        for term in terms.iter().filter(|_| terms.len() == 1) {
            if let Opened::View(view, _) = term {
                sizes = view.shape();
            }
        }
        let chunk = sizes.iter().product::<usize>().min(CHUNK).next_multiple_of(64);
        let registers = if terms.len() == 1 {
            0
        } else {
            self.instructions
                .iter()
                .map(|instruction| chunk * instruction.size)
                .sum()
        };
        Reader {
            instructions: &self.instructions,
            terms,
            sizes,
            chunk,
            registers: Scratch::new(registers),
            result: None,
            picked: Vec::new(),
        }
    }
}

enum Opened<'t> {
    /// With the region that its register holds.
    View(View<'t>, Option<Region>),
    /// With the key of its random numbers.
    Positions(Region, Option<u64>),
    Splat {
        is_filled: bool,
    },
    Computed,
}

/// The elements of one box. Its parts are counted from its own corner.
pub struct Reader<'e, 't> {
    instructions: &'e [Instruction],
    terms: Vec<Opened<'t>>,
    sizes: [usize; AXES],
    chunk: usize,
    registers: Scratch,
    result: Option<Scratch>,
    /// Rows of an operand, for positions that were picked.
    picked: Vec<i32>,
}

impl<'t> Reader<'_, 't> {
    pub fn whole(&self) -> Ranges {
        self.sizes.map(|size| 0..size)
    }

    /// Some positions along the first axis.
    pub fn rows(&self, rows: Range<usize>) -> Ranges {
        let mut part = self.whole();
        part[0] = rows;
        part
    }

    /// The elements of a part, if they lie packed in memory already.
    pub fn borrow(&self, part: &Ranges) -> Option<&'t [u8]> {
        if let [Opened::View(view, _)] = &self.terms[..] {
            view.part(part).as_bytes()
        } else {
            None
        }
    }

    /// The elements of a part, packed.
    pub fn get(&mut self, part: &Ranges) -> &[u8] {
        if let Some(bytes) = self.borrow(part) {
            return bytes;
        }
        self.evaluated(part, None)
    }

    fn evaluated(&mut self, part: &Ranges, positions: Option<&[i32]>) -> &[u8] {
        let bytes = part.iter().map(Range::len).product::<usize>() * self.element_size();
        let mut result = self
            .result
            .take()
            .filter(|result| result.len() >= bytes)
            .unwrap_or_else(|| Scratch::new(bytes));
        self.write_picked(part, positions, &mut result[..bytes]);
        &self.result.insert(result)[..bytes]
    }

    fn element_size(&self) -> usize {
        self.instructions[self.instructions.len() - 1].size
    }

    /// Visits the rows at some positions along the first axis, a stretch of those positions at a time.
    pub fn visit_rows(&mut self, positions: &[i32], mut visit: impl FnMut(Range<usize>, Members<'_>)) {
        if let Some(members) = self.lying(positions) {
            return visit(0..positions.len(), members);
        }
        if let [Opened::Splat { .. }] = self.terms[..] {
            let bytes = self.evaluated(&self.rows(0..1), None);
            return visit(
                0..positions.len(),
                Members {
                    bytes,
                    pitch: 0,
                    rows: positions,
                },
            );
        }
        let width: usize = self.sizes[1..].iter().product();
        let pitch = width * self.element_size();
        for stretch in pieces(0..positions.len(), (self.chunk / width).max(1)) {
            let own = &positions[stretch.clone()];
            let is_run = own
                .iter()
                .zip(own[0]..)
                .fold(true, |all, (&position, next)| all & (position == next));
            let bytes = match is_run {
                true => self.evaluated(&self.rows(own[0] as usize..own[0] as usize + own.len()), None),
                false => self.evaluated(&self.rows(0..own.len()), Some(own)),
            };
            visit(
                stretch,
                Members {
                    bytes,
                    pitch,
                    rows: &IN_ORDER,
                },
            );
        }
    }

    /// The rows at some positions, if each lies packed in memory already.
    fn lying<'r>(&'r mut self, positions: &'r [i32]) -> Option<Members<'r>> {
        let [Opened::View(view, _)] = &self.terms[..] else {
            return None;
        };
        let first = view.region.narrowed(0, 0..1).span()?.start;
        let pitch = usize::try_from(view.region.strides[0]).ok()? * view.element_size;
        let mut rows = positions;
        if let Some(picks) = view.picks {
            self.picked.clear();
            self.picked.extend(
                positions
                    .iter()
                    .map(|&at| picks.keys[at as usize].wrapping_sub(picks.first)),
            );
            let most = self.picked.iter().fold(0, |most, &row| most.max(row as u32));
            rows = Some(&self.picked[..]).filter(|_| (most as usize) < view.region.shape[0])?;
        }
        Some(Members {
            bytes: view.bytes.get(first * view.element_size..)?,
            pitch,
            rows,
        })
    }

    /// Packs the elements of a part into `out`.
    pub fn write(&mut self, part: &Ranges, out: &mut [u8]) {
        self.write_picked(part, None, out);
    }

    /// With `positions`, the part's first axis counts in those.
    fn write_picked(&mut self, part: &Ranges, positions: Option<&[i32]>, mut out: &mut [u8]) {
        let shape = part.each_ref().map(Range::len);
        if out.is_empty() {
            return;
        }
        if self.terms.len() == 1 || shape.iter().product::<usize>() <= self.chunk {
            return self.evaluate(part, positions, out);
        }
        let sizes = stretch_of(shape, self.chunk);
        for cell in cells_in(std::array::from_fn(|axis| 0..shape[axis].div_ceil(sizes[axis]))) {
            let chunk: Ranges = std::array::from_fn(|axis| {
                let start = part[axis].start + cell[axis] * sizes[axis];
                start..part[axis].end.min(start + sizes[axis])
            });
            let bytes = chunk.iter().map(Range::len).product::<usize>() * self.element_size();
            let (own, later) = std::mem::take(&mut out).split_at_mut(bytes);
            self.evaluate(&chunk, positions, own);
            out = later;
        }
    }

    /// Each term but the last has a register of its own, so one that only repeats is filled once.
    fn evaluate(&mut self, part: &Ranges, positions: Option<&[i32]>, out: &mut [u8]) {
        let len = part.iter().map(Range::len).product::<usize>();
        let last = self.terms.len() - 1;
        let mut values: [&[u8]; MAX_INLINE] = [&[]; MAX_INLINE];
        let mut many;
        let values: &mut [&[u8]] = if last < MAX_INLINE {
            &mut values
        } else {
            many = [&[][..]; MOST_TERMS];
            &mut many
        };
        let mut free = &mut self.registers[..];
        let mut out = Some(out);
        for (nth, (instruction, term)) in self.instructions.iter().zip(&mut self.terms).enumerate() {
            let size = instruction.size;
            let register = out.take_if(|_| nth == last).unwrap_or_else(|| {
                let (register, later) = std::mem::take(&mut free).split_at_mut(self.chunk * size);
                free = later;
                register
            });
            match (term, &instruction.step) {
                (Opened::View(view, held), _) => {
                    let array = view.bytes;
                    let view = picked(*view, positions, &mut self.picked, part);
                    if view.picks.is_some() {
                        *held = None;
                    }
                    if let Some(span) = view.region.span().filter(|_| nth < last && view.picks.is_none()) {
                        values[nth] = &array[span.start * size..span.end * size];
                        continue;
                    }
                    if nth == last || view.picks.is_some() || held.replace(view.region) != Some(view.region) {
                        view.copy_to(&mut register[..len * size]);
                    }
                }
                (Opened::Splat { is_filled }, Step::Splat(word)) => {
                    if nth == last || !std::mem::replace(is_filled, true) {
                        fill(register, &bytes_of(word)[..size]);
                    }
                }
                (&mut Opened::Positions(region, key), _) => {
                    let region = (1..AXES).fold(region, |region, axis| region.narrowed(axis, part[axis].clone()));
                    let out = cast_slice_mut(&mut register[..len * size]);
                    match positions {
                        None => addresses(region.narrowed(0, part[0].clone()), key, out),
                        Some(positions) => {
                            for (&at, out) in positions[part[0].clone()]
                                .iter()
                                .zip(out.chunks_mut(len / part[0].len()))
                            {
                                addresses(region.narrowed(0, at as usize..at as usize + 1), key, out);
                            }
                        }
                    }
                }
                (_, Step::Kernel(kernel, uses)) => {
                    kernel(
                        &mut register[..len * size],
                        std::array::from_fn(|nth| uses.get(nth).map_or(&[][..], |&used| values[used])),
                    );
                }
                (Opened::Splat { .. } | Opened::Computed, _) => unreachable!("each term was opened from its own step"),
            }
            values[nth] = &register[..len * size];
        }
    }
}

/// Most formulas have fewer terms than this, and clearing room for more would cost a small chunk dearly.
const MAX_INLINE: usize = 16;

/// The rows of a chunk that has been evaluated.
static IN_ORDER: [i32; CHUNK] = {
    let (mut rows, mut row) = ([0; CHUNK], 0);
    while row < CHUNK {
        rows[row] = row as i32;
        row += 1;
    }
    rows
};

/// A part of a view, whose first axis counts in `positions` if there are any. `keys` is room for the part's picks.
#[inline]
fn picked<'v>(mut view: View<'v>, positions: Option<&'v [i32]>, keys: &'v mut Vec<i32>, part: &Ranges) -> View<'v> {
    let is_repeated = view.picks.is_none() && view.region.strides[0] == 0;
    let Some(positions) = positions.filter(|_| !is_repeated) else {
        return view.part(part);
    };
    let positions = &positions[part[0].clone()];
    view.picks = Some(match view.picks {
        None => Picks {
            keys: positions,
            first: 0,
        },
        Some(own) => {
            keys.clear();
            keys.extend(positions.iter().map(|&at| own.keys[at as usize]));
            Picks { keys, ..own }
        }
    });
    view.part(&[0..positions.len(), part[1].clone(), part[2].clone(), part[3].clone()])
}

fn addresses(region: Region, key: Option<u64>, mut out: &mut [i32]) {
    region.for_each_run(|run| {
        let (own, later) = std::mem::take(&mut out).split_at_mut(run.len);
        out = later;
        match key {
            // Random numbers are stored before any view is taken of them.
            Some(key) if run.stride == 1 => elementwise::uniform(cast_slice_mut(own), key, run.start),
            Some(key) => own
                .chunks_mut(1)
                .zip(run.addresses())
                .for_each(|(own, at)| elementwise::uniform(cast_slice_mut(own), key, at)),
            None => own
                .iter_mut()
                .zip(0..)
                .for_each(|(own, nth)| *own = run.start as i32 + nth * run.stride as i32),
        }
    });
}
