//! Convolution and pooling on one thread.
//!
//! A plane of sources is first copied with its padding, and with the sources that a stride skips set apart. What one tap
//! sees of a line of results is then one stretch. Those stretches are put side by side for a small block of results
//! at a time, which stays in cache, and the arithmetic runs along whole blocks.

pub mod convolve;
mod few_filters;
pub mod pool;

use std::ops::Range;

use zellige_data::{WINDOW_AXES, Windows, vectorized};

use crate::{Number, Scratch};

/// The elements that are copied at once. A copy may run past its stretch by less than this.
const MOVE: usize = 16;
/// Small planes are padded together until they have this many results.
const BATCH_RESULTS: usize = 1024;

/// A box of each plane of the results, and the box of each plane of the sources that they need.
#[derive(Clone, Debug)]
pub struct Patch {
    /// The windows over whole planes.
    pub windows: Windows,
    /// The sources are windows and the results are places. Otherwise it is the other way round.
    pub is_transposed: bool,
    /// The box of sources. All others count as padding.
    pub sources: [Range<usize>; WINDOW_AXES],
    /// The box of results.
    pub results: [Range<usize>; WINDOW_AXES],
}

impl Patch {
    fn source_len(&self) -> usize {
        self.sources.iter().map(Range::len).product()
    }

    fn result_len(&self) -> usize {
        self.results.iter().map(Range::len).product()
    }

    fn combs(&self, axis: usize) -> Vec<Comb> {
        let (slide, results) = (self.windows.0[axis], &self.results[axis]);
        let origin = self.sources[axis].start as isize;
        if !self.is_transposed {
            let taps = (0..slide.taps).map(|tap| (tap, slide.place(results.start, tap) - origin));
            return vec![Comb::new(0, 1, results.len(), slide.stride, taps.collect())];
        }
        let stride = slide.stride as isize;
        let comb = |first: usize| {
            let distances = (0..slide.taps).map(|tap| (tap, (results.start + first) as isize - slide.place(0, tap)));
            let taps = distances
                .filter(|(_, distance)| distance % stride == 0)
                .map(|(tap, distance)| (tap, distance / stride - origin));
            let count = (results.len() - first).div_ceil(slide.stride);
            Comb::new(first, slide.stride, count, 1, taps.collect())
        };
        (0..slide.stride.min(results.len())).map(comb).collect()
    }

    /// Each result is in one phase. There are several only if the patch is transposed and has a stride.
    fn phases(&self) -> Vec<Phase> {
        let [planes, lines, columns] = std::array::from_fn(|axis| self.combs(axis));
        let mut phases = Vec::new();
        for plane in &planes {
            for line in &lines {
                phases.extend(columns.iter().map(|column| Phase::new(self, [plane, line, column])));
            }
        }
        phases
    }
}

/// Evenly spaced results along one axis, which have the same taps.
struct Comb {
    first: usize,
    step: usize,
    count: usize,
    /// The distance between the sources of neighbouring results.
    stride: usize,
    /// The padded axis consists of rails of `rail_len` sources at that distance. These are the first of each.
    rails: Vec<isize>,
    rail_len: usize,
    /// Each tap, and where on the padded axis the first result has it.
    taps: Vec<(usize, usize)>,
}

impl Comb {
    /// `taps` has each tap with its source for the first result.
    fn new(first: usize, step: usize, count: usize, stride: usize, taps: Vec<(usize, isize)>) -> Self {
        let sources = || taps.iter().map(|&(_, source)| source);
        let (least, greatest) = (sources().min().unwrap_or(0), sources().max().unwrap_or(0));
        let shared_rail = |source: isize| least + (source - least) % stride as isize;
        let mut rails: Vec<isize> = sources().map(shared_rail).collect();
        rails.sort_unstable();
        rails.dedup();
        let mut rail_len = count + (greatest - least) as usize / stride;
        let on_shared_rail = |&(tap, source): &(usize, isize)| {
            let rail = rails.partition_point(|&rail| rail < shared_rail(source));
            (tap, rail * rail_len + (source - least) as usize / stride)
        };
        let mut placed: Vec<(usize, usize)> = taps.iter().map(on_shared_rail).collect();
        // Taps that lie far apart have no sources in common.
        if rails.len() * rail_len > taps.len() * count {
            rails = sources().collect();
            rail_len = count;
            placed = (taps.iter().zip(0..).map(|(&(tap, _), rail)| (tap, rail * count))).collect();
        }
        Self {
            first,
            step,
            count,
            stride,
            rails,
            rail_len,
            taps: placed,
        }
    }

    fn padded_len(&self) -> usize {
        self.rails.len() * self.rail_len
    }

    /// The part of each rail that is not padding, if the axis has this many sources.
    fn stretches(&self, sources: usize) -> impl Iterator<Item = Stretch> {
        self.rails.iter().enumerate().filter_map(move |(rail, &start)| {
            let before = |source: isize| ((source - start).max(0) as usize).div_ceil(self.stride);
            let (first, end) = (before(0), before(sources as isize).min(self.rail_len));
            (first < end).then(|| Stretch {
                plain: (start + (first * self.stride) as isize) as usize,
                padded: rail * self.rail_len + first,
                len: end - first,
            })
        })
    }

    /// Each source that is not padding, with its position on the padded axis.
    fn positions(&self, sources: usize) -> impl Iterator<Item = (usize, usize)> {
        self.stretches(sources)
            .flat_map(move |own| (0..own.len).map(move |nth| (own.plain + nth * self.stride, own.padded + nth)))
    }
}

/// Neighbours in a padded plane, and where the first of them belongs in a plain one.
#[derive(Clone, Copy)]
struct Stretch {
    plain: usize,
    padded: usize,
    len: usize,
}

/// The results that one comb of each axis has.
struct Phase {
    /// Each tap, and where in a padded plane the first result has it.
    taps: Vec<(usize, usize)>,
    padded_len: usize,
    /// What is copied into a padded plane, and the distance between those sources in the plain one.
    sources: Vec<Stretch>,
    source_step: usize,
    /// The lines of results, and the distance between the results of a line.
    lines: Vec<Stretch>,
    result_step: usize,
}

/// Some results of one phase, in row-major order.
#[derive(Default)]
struct Block {
    /// Parts of lines, each with the entry that it belongs to.
    parts: Vec<(usize, Stretch)>,
    /// The same, joined where they follow one another in a plain plane.
    runs: Vec<(usize, Stretch)>,
    len: usize,
}

impl Block {
    fn push(&mut self, entry: usize, part: Stretch, step: usize) {
        self.parts.push((entry, part));
        self.len += part.len;
        match self.runs.last_mut() {
            Some((own, run)) if *own == entry && run.plain + run.len * step == part.plain => run.len += part.len,
            _ => self.runs.push((entry, part)),
        }
    }
}

/// Entries whose planes are padded together, one after another.
struct Batch {
    entries: Range<usize>,
    blocks: Vec<Block>,
}

impl Phase {
    fn new(patch: &Patch, [planes, lines, columns]: [&Comb; WINDOW_AXES]) -> Self {
        let padded = |plane: usize, line: usize| (plane * lines.padded_len() + line) * columns.padded_len();
        let [_, line_taps, column_taps] = patch.windows.0.map(|slide| slide.taps);
        let mut taps = Vec::new();
        for &(plane_tap, plane) in &planes.taps {
            for &(line_tap, line) in &lines.taps {
                let first = (plane_tap * line_taps + line_tap) * column_taps;
                taps.extend((columns.taps.iter()).map(|&(tap, column)| (first + tap, padded(plane, line) + column)));
            }
        }
        let [depth, height, width] = patch.sources.each_ref().map(Range::len);
        let mut sources = Vec::new();
        for (plane, padded_plane) in planes.positions(depth) {
            for (line, padded_line) in lines.positions(height) {
                sources.extend(columns.stretches(width).map(|own| Stretch {
                    plain: (plane * height + line) * width + own.plain,
                    padded: padded(padded_plane, padded_line) + own.padded,
                    len: own.len,
                }));
            }
        }
        let [_, height, width] = patch.results.each_ref().map(Range::len);
        let line = |nth: usize| {
            let (plane, line) = (nth / lines.count, nth % lines.count);
            let row = (planes.first + plane * planes.step) * height + lines.first + line * lines.step;
            Stretch {
                plain: row * width + columns.first,
                padded: padded(plane, line),
                len: columns.count,
            }
        };
        Self {
            taps,
            padded_len: padded(planes.padded_len(), 0),
            sources,
            source_step: columns.stride,
            lines: (0..planes.count * lines.count).map(line).collect(),
            result_step: columns.step,
        }
    }

    /// Cuts the results of some entries into blocks of `block_len`.
    fn batches(&self, entries: usize, block_len: usize) -> Vec<Batch> {
        let each = BATCH_RESULTS.div_ceil(self.lines.len() * self.lines[0].len);
        let batch = |first: usize| {
            let entries = first..entries.min(first + each);
            let mut blocks = Vec::new();
            let mut block = Block::default();
            for (nth, entry) in entries.clone().enumerate() {
                for line in &self.lines {
                    let mut done = 0;
                    while done < line.len {
                        let part = Stretch {
                            plain: line.plain + done * self.result_step,
                            padded: nth * self.padded_len + line.padded + done,
                            len: (line.len - done).min(block_len - block.len),
                        };
                        block.push(entry, part, self.result_step);
                        done += part.len;
                        if block.len == block_len {
                            blocks.push(std::mem::take(&mut block));
                        }
                    }
                }
            }
            blocks.extend((block.len > 0).then_some(block));
            Batch { entries, blocks }
        };
        (0..entries).step_by(each).map(batch).collect()
    }
}

/// The padded planes of a batch, for some channels.
struct Padded<'a, T> {
    phase: &'a Phase,
    scratch: Scratch,
    /// The distance between channels.
    pitch: usize,
    element: std::marker::PhantomData<T>,
}

impl<'a, T: Number> Padded<'a, T> {
    /// Room for up to this many entries. The padding is written only here.
    fn new(phase: &'a Phase, entries: usize, channels: usize, padding: T) -> Self {
        let pitch = entries * phase.padded_len;
        let mut scratch = Scratch::of::<T>(channels * pitch + MOVE);
        scratch.elements().fill(padding);
        Self {
            phase,
            scratch,
            pitch,
            element: std::marker::PhantomData,
        }
    }

    /// Copies one channel's plane of each entry. `pitch` is the distance between those.
    fn load(&mut self, channel: usize, entries: &Range<usize>, planes: &[T], pitch: usize) {
        let padded = &mut self.scratch.elements::<T>()[channel * self.pitch..];
        for (nth, entry) in entries.clone().enumerate() {
            pad(
                self.phase,
                &planes[entry * pitch..],
                &mut padded[nth * self.phase.padded_len..],
            );
        }
    }

    fn planes(&self) -> &[T] {
        bytemuck::cast_slice(&self.scratch)
    }

    /// Writes a row for each of some channels and taps, with what that tap sees of a block. `rows` has [`MOVE`] to spare.
    fn unroll(&self, channels: Range<usize>, taps: &[(usize, usize)], block: &Block, rows: &mut [T]) {
        let planes = &self.planes()[channels.start * self.pitch..];
        unroll(planes, [channels.len(), self.pitch], taps, block, rows);
    }
}

/// Copies a line with moves of a fixed size, since most are too short to be worth a call.
#[inline(always)]
fn copy_line<T: Copy>(from: &[T], to: &mut [T]) {
    #[inline(always)]
    fn both_ends<T: Copy, const MOVE: usize>(from: &[T], to: &mut [T]) {
        let last = to.len() - MOVE;
        to[..MOVE].copy_from_slice(&from[..MOVE]);
        to[last..][..MOVE].copy_from_slice(&from[last..][..MOVE]);
    }
    match to.len() {
        4..8 => both_ends::<T, 4>(from, to),
        8..=16 => both_ends::<T, 8>(from, to),
        17..=32 => both_ends::<T, 16>(from, to),
        33..=64 => both_ends::<T, 32>(from, to),
        len => to.copy_from_slice(&from[..len]),
    }
}

/// Fills a line with every `step`th source.
#[inline(always)]
fn take_line<T: Copy>(from: &[T], step: usize, to: &mut [T]) {
    const LANES: usize = 8;
    match step {
        1 => copy_line(from, to),
        2 if to.len() >= LANES && from.len() >= 2 * to.len() => {
            for done in (0..to.len()).step_by(LANES) {
                let first = done.min(to.len() - LANES);
                let pairs: &[T; 2 * LANES] = crate::fold::block(from, 2 * first);
                let own: [T; LANES] = std::array::from_fn(|lane| pairs[2 * lane]);
                to[first..][..LANES].copy_from_slice(&own);
            }
        }
        _ => (to.iter_mut().enumerate()).for_each(|(nth, to)| *to = from[nth * step]),
    }
}

/// Gives values to every `step`th result, or adds them.
#[inline(always)]
fn put_line<T: Number>(values: &[T], line: &mut [T], step: usize, adds: bool) {
    let all = values.iter();
    match (step, adds) {
        (1, false) => copy_line(values, &mut line[..values.len()]),
        (1, true) => (line.iter_mut().zip(all)).for_each(|(out, &value)| *out = out.plus(value)),
        (2, false) if line.len() >= 2 * values.len() => {
            (line.as_chunks_mut::<2>().0.iter_mut().zip(all)).for_each(|(pair, &value)| pair[0] = value);
        }
        (_, false) => all.enumerate().for_each(|(nth, &value)| line[nth * step] = value),
        (_, true) => (all.enumerate()).for_each(|(nth, &value)| line[nth * step] = line[nth * step].plus(value)),
    }
}

vectorized! {
    fn pad<T: Copy>(phase: &Phase, plain: &[T], padded: &mut [T]) {
        for own in &phase.sources {
            take_line(&plain[own.plain..], phase.source_step, &mut padded[own.padded..][..own.len]);
        }
    }

    /// Gives each result of a block its value, or adds it. `pitch` is the distance between the planes of neighbouring
    /// entries.
    fn put<T: Number>(phase: &Phase, block: &Block, values: &[T], out: &mut [T], pitch: usize, adds: bool) {
        let mut done = 0;
        for (entry, run) in &block.runs {
            put_line(&values[done..][..run.len], &mut out[entry * pitch + run.plain..], phase.result_step, adds);
            done += run.len;
        }
    }

    fn unroll<T: Copy>(planes: &[T], sizes: [usize; 2], taps: &[(usize, usize)], block: &Block, rows: &mut [T]) {
        let [channels, pitch] = sizes;
        let mut written = 0;
        for channel in 0..channels {
            for &(_, offset) in taps {
                for (_, part) in &block.parts {
                    let first = channel * pitch + offset + part.padded;
                    let len = part.len.next_multiple_of(MOVE);
                    let from = planes[first..][..len].as_chunks::<MOVE>().0;
                    let to = rows[written..][..len].as_chunks_mut::<MOVE>().0;
                    // One move needs no loop, which the optimiser would turn into a call.
                    match (from, to) {
                        ([from], [to]) => *to = *from,
                        ([first, second], [to_first, to_second]) => (*to_first, *to_second) = (*first, *second),
                        (from, to) => to.copy_from_slice(from),
                    }
                    written += part.len;
                }
            }
        }
    }
}
