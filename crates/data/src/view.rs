//! Strided elements that can be read, and the one loop that packs them.

use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};

use crate::transpose::{copy_in_squares, transpose};
use crate::{AXES, CACHE_LINE, Region, vectorized};

/// How far ahead picked rows are asked for.
const PREFETCH_BYTES: usize = 3072;
const PREFETCH_ROWS: usize = 96;
/// A table of fewer bytes stays in cache without being asked for.
const CACHED_TABLE: usize = 256 << 10;
/// A result of more bytes will have left the cache before it is read, so it goes around it.
#[cfg(target_arch = "x86_64")]
const CACHED_RESULT: usize = 4 << 20;
/// Rows that repeat their elements are picked through a buffer of this size.
const PICKED_BYTES: usize = 1024;

/// Asks the host for the cache line at an address.
#[allow(unsafe_code)]
#[inline(always)]
pub fn prefetch(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, whatever the address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
}

/// The rows of a table that take the place of a view's first axis. A key that names none gives zeros.
#[derive(Clone, Copy, Debug)]
pub struct Picks<'a> {
    /// One key for each row of the view.
    pub keys: &'a [i32],
    /// The key of the table's first row.
    pub first: i32,
}

/// A box of elements in some bytes.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    /// The array that the region's addresses count in.
    pub bytes: &'a [u8],
    /// The bytes in one element.
    pub element_size: usize,
    /// The elements, or the table if there are picks.
    pub region: Region,
    /// The rows that are taken from the table.
    pub picks: Option<Picks<'a>>,
}

impl<'a> View<'a> {
    /// The size of each axis.
    #[inline]
    pub fn shape(&self) -> [usize; AXES] {
        let mut shape = self.region.shape;
        shape[0] = self.picks.map_or(shape[0], |picks| picks.keys.len());
        shape
    }

    /// A smaller box.
    #[inline]
    pub fn part(mut self, ranges: &[Range<usize>; AXES]) -> Self {
        for (axis, range) in ranges.iter().enumerate() {
            match &mut self.picks {
                Some(picks) if axis == 0 => picks.keys = &picks.keys[range.clone()],
                _ => self.region = self.region.narrowed(axis, range.clone()),
            }
        }
        self
    }

    /// The elements, if they follow one another.
    #[inline]
    pub fn as_bytes(&self) -> Option<&'a [u8]> {
        let span = self.region.span().filter(|_| self.picks.is_none())?;
        Some(&self.bytes[span.start * self.element_size..span.end * self.element_size])
    }

    /// Packs the elements in row-major order. `out` must have exactly their size.
    pub fn copy_to(&self, out: &mut [u8]) {
        if out.is_empty() {
            return;
        }
        let Some(picks) = self.picks else {
            return self.copy_region(self.region, out);
        };
        let row = self.region.narrowed(0, 0..1);
        let row_bytes = row.len() * self.element_size;
        if self.region.shape[0] == 0 {
            return out.fill(0);
        }
        if row.span().is_some() && self.region.strides[0] >= 0 {
            let table = Table {
                bytes: &self.bytes[row.offset * self.element_size..],
                rows: self.region.shape[0],
                pitch: self.region.strides[0] as usize * self.element_size,
                row_bytes,
            };
            return pick_rows(table, picks, out);
        }
        let mut distinct = self.region.without_repeats();
        distinct.shape[0] = self.region.shape[0];
        if distinct != self.region && distinct.narrowed(0, 0..1).len() * self.element_size <= PICKED_BYTES {
            return self.pick_and_repeat(distinct, picks, out);
        }
        for (&key, out) in picks.keys.iter().zip(out.chunks_exact_mut(row_bytes)) {
            match key.wrapping_sub(picks.first) as u32 as usize {
                row if row < self.region.shape[0] => self.copy_region(self.region.narrowed(0, row..row + 1), out),
                _ => out.fill(0),
            }
        }
    }

    /// Picks only the `distinct` elements of rows that repeat them, a block of rows at a time.
    fn pick_and_repeat(&self, distinct: Region, picks: Picks<'_>, out: &mut [u8]) {
        let mut buffer = [0u64; PICKED_BYTES / size_of::<u64>()];
        let distinct_bytes = distinct.narrowed(0, 0..1).len() * self.element_size;
        let (block, row_bytes) = (PICKED_BYTES / distinct_bytes, out.len() / picks.keys.len());
        let mut repeated = Region::dense(distinct.shape);
        for axis in (1..AXES).filter(|&axis| self.region.strides[axis] == 0) {
            (repeated.shape[axis], repeated.strides[axis]) = (self.region.shape[axis], 0);
        }
        for (keys, out) in picks.keys.chunks(block).zip(out.chunks_mut(block * row_bytes)) {
            let bytes = &mut cast_slice_mut(&mut buffer)[..keys.len() * distinct_bytes];
            let narrow = View {
                region: distinct,
                picks: Some(Picks { keys, ..picks }),
                ..*self
            };
            narrow.copy_to(bytes);
            repeated.shape[0] = keys.len();
            View { bytes, ..narrow }.copy_region(repeated, out);
        }
    }

    fn copy_region(&self, region: Region, out: &mut [u8]) {
        match self.element_size {
            1 => copy_words::<u8>(self.bytes, region.simplified(), out),
            2 => copy_words::<u16>(cast_slice(self.bytes), region.simplified(), cast_slice_mut(out)),
            4 => copy_words::<u32>(cast_slice(self.bytes), region.simplified(), cast_slice_mut(out)),
            _ => copy_words::<u64>(cast_slice(self.bytes), region.simplified(), cast_slice_mut(out)),
        }
    }
}

/// Rows that are each one stretch of bytes.
#[derive(Clone, Copy)]
struct Table<'a> {
    bytes: &'a [u8],
    rows: usize,
    pitch: usize,
    row_bytes: usize,
}

/// Evaluates an expression with a constant bound to the largest move that a row of this size takes.
macro_rules! with_move {
    ($row_bytes:expr, $MOVE:ident => $body:expr) => {
        with_move!($row_bytes, $MOVE => $body, [1 2 4 8 16 32])
    };
    ($row_bytes:expr, $MOVE:ident => $body:expr, [$($size:literal)*]) => {
        match $row_bytes {
            $(bytes if bytes < 2 * $size => {
                const $MOVE: usize = $size;
                $body
            })*
            _ => {
                const $MOVE: usize = CACHE_LINE;
                $body
            }
        }
    };
}

/// How a row is copied. A function that is passed as a value would not be inlined into vector code.
trait CopyRow {
    fn copy(from: &[u8], to: &mut [u8]);
}

/// Moves of a fixed size, which need no call. The last may overlap the one before.
struct InMoves<const MOVE: usize>;

impl<const MOVE: usize> CopyRow for InMoves<MOVE> {
    #[inline(always)]
    fn copy(from: &[u8], to: &mut [u8]) {
        let last = to.len() - MOVE;
        let mut done = 0;
        while done < last && (MOVE == CACHE_LINE || done == 0) {
            to[done..][..MOVE].copy_from_slice(&from[done..][..MOVE]);
            done += MOVE;
        }
        to[last..][..MOVE].copy_from_slice(&from[last..][..MOVE]);
    }
}

#[inline(always)]
fn ask_for_row(row: *const u8, bytes: usize, may_overhang: bool) {
    let mut asked = 0;
    while asked < bytes.min(PREFETCH_BYTES) {
        prefetch(row.wrapping_add(asked));
        asked += CACHE_LINE;
    }
    if may_overhang {
        prefetch(row.wrapping_add(bytes - 1));
    }
}

#[inline(always)]
fn pick_with<How: CopyRow>(table: Table<'_>, row_bytes: usize, picks: Picks<'_>, out: &mut [u8]) {
    let row_of = |key: i32| key.wrapping_sub(picks.first) as u32 as usize;
    // A row that does not start on a line may end in one more.
    let overhang = (table.bytes.as_ptr().addr() | table.pitch) % CACHE_LINE.min(row_bytes.next_power_of_two());
    let start_of = |key: i32| table.bytes.as_ptr().wrapping_add(row_of(key).wrapping_mul(table.pitch));
    let is_cached = table.rows * table.pitch <= CACHED_TABLE;
    let ahead = if is_cached {
        picks.keys.len()
    } else {
        (PREFETCH_BYTES / row_bytes).clamp(1, PREFETCH_ROWS)
    };
    if !is_cached {
        for &key in picks.keys.iter().take(ahead) {
            ask_for_row(start_of(key), row_bytes, overhang > 0);
        }
    }
    for (nth, (&key, to)) in picks.keys.iter().zip(out.chunks_exact_mut(row_bytes)).enumerate() {
        if let Some(&coming) = picks.keys.get(nth + ahead) {
            ask_for_row(start_of(coming), row_bytes, overhang > 0);
        }
        match row_of(key) {
            row if row < table.rows => How::copy(&table.bytes[row * table.pitch..][..row_bytes], to),
            _ => to.fill(0),
        }
    }
}

/// Returns whether the rows were worth writing around the cache, and could be.
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
#[inline(always)]
fn stream_rows(table: Table<'_>, picks: Picks<'_>, out: &mut [u8]) -> bool {
    use std::arch::x86_64::{_mm_sfence, _mm_stream_si128};
    if out.len() <= CACHED_RESULT || !(out.as_ptr().addr() | table.row_bytes).is_multiple_of(CACHE_LINE) {
        return false;
    }
    struct AroundCache;
    impl CopyRow for AroundCache {
        #[inline(always)]
        fn copy(from: &[u8], to: &mut [u8]) {
            for (from, to) in from.as_chunks::<16>().0.iter().zip(to.as_chunks_mut::<16>().0) {
                // SAFETY: each row is aligned, and the fence comes before anything reads it.
                unsafe { _mm_stream_si128(to.as_mut_ptr().cast(), bytemuck::cast(*from)) };
            }
        }
    }
    pick_with::<AroundCache>(table, table.row_bytes, picks, out);
    // SAFETY: every x86-64 processor has the instruction.
    unsafe { _mm_sfence() };
    true
}

vectorized! {
    fn pick_rows(table: Table<'_>, picks: Picks<'_>, out: &mut [u8]) {
        #[cfg(target_arch = "x86_64")]
        if stream_rows(table, picks, out) {
            return;
        }
        match table.row_bytes {
            1 => pick_with::<InMoves<1>>(table, 1, picks, out),
            4 => pick_with::<InMoves<4>>(table, 4, picks, out),
            32 => pick_with::<InMoves<32>>(table, 32, picks, out),
            64 => pick_with::<InMoves<64>>(table, 64, picks, out),
            bytes => with_move!(bytes, MOVE => pick_with::<InMoves<MOVE>>(table, bytes, picks, out)),
        }
    }

    fn copy_spaced_rows(table: Table<'_>, out: &mut [u8]) {
        with_move!(table.row_bytes, MOVE => for (row, to) in out.chunks_exact_mut(table.row_bytes).enumerate() {
            InMoves::<MOVE>::copy(&table.bytes[row * table.pitch..][..table.row_bytes], to);
        });
    }

    /// Fills each row of `out` with one word.
    fn repeat_words<T: Pod>(words: &[T], first: usize, step: isize, columns: usize, out: &mut [T]) {
        const SHORT: usize = 8;
        let mut address = first;
        let mut start = 0;
        while start < out.len() {
            let word = words[address];
            // Writing past a short row is cheaper than stopping exactly, and the next row covers it.
            if start + columns + SHORT <= out.len() {
                for done in (0..columns).step_by(SHORT) {
                    out[start + done..][..SHORT].copy_from_slice(&[word; SHORT]);
                }
            } else {
                out[start..][..columns].fill(word);
            }
            start += columns;
            address = address.wrapping_add_signed(step);
        }
    }
}

fn copy_words<T: Pod>(words: &[T], region: Region, out: &mut [T]) {
    let [_, planes, rows, columns] = region.shape;
    let [_, _, row_stride, column_stride] = region.strides;
    for (nth, out) in out.chunks_exact_mut(rows * columns).enumerate() {
        let distance = (nth / planes) as isize * region.strides[0] + (nth % planes) as isize * region.strides[1];
        let first = region.offset.wrapping_add_signed(distance);
        match column_stride {
            1 if rows == 1 => out.copy_from_slice(&words[first..][..columns]),
            1 if row_stride >= 0 => {
                let pitch = row_stride as usize * size_of::<T>();
                let table = Table {
                    bytes: cast_slice(&words[first..]),
                    rows,
                    pitch,
                    row_bytes: columns * size_of::<T>(),
                };
                copy_spaced_rows(table, cast_slice_mut(out));
            }
            0 => repeat_words(words, first, row_stride, columns, out),
            2.. if row_stride == 1 => transpose(&words[first..], columns, column_stride as usize, out),
            _ => copy_in_squares(words, first, [row_stride, column_stride], columns, out),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::random;

    #[test]
    fn packing_agrees_with_reading_each_address() {
        let words: Vec<u32> = (0..20_000).collect();
        for seed in 0..3000 {
            let draw = |stream: usize, limit: u64| (random::key(seed, stream as u64) % limit) as usize;
            let region = Region {
                offset: 10_000,
                shape: std::array::from_fn(|axis| [1, 1, 2, 3, 8, 19][draw(axis, 6)]),
                strides: std::array::from_fn(|axis| [0, 1, 1, -1, 3, 8, 57][draw(AXES + axis, 7)]),
            };
            let keys = [3, 1, -1, 2, 100, 1];
            let picks = (draw(9, 2) == 0).then_some(Picks { keys: &keys, first: 1 });
            let rows: Vec<i32> = picks.map_or((0..region.shape[0] as i32).collect(), |_| {
                keys.map(|key| key - 1).into()
            });
            let mut expected = Vec::new();
            for row in rows.into_iter().map(|row| row as u32 as usize) {
                if row < region.shape[0] {
                    region
                        .narrowed(0, row..row + 1)
                        .for_each_run(|run| expected.extend(run.addresses().map(|at| words[at])));
                } else {
                    expected.resize(expected.len() + region.len() / region.shape[0], 0);
                }
            }
            let mut packed = vec![7; expected.len()];
            View {
                bytes: cast_slice(&words),
                element_size: 4,
                region,
                picks,
            }
            .copy_to(cast_slice_mut(&mut packed));
            assert_eq!(packed, expected, "{region:?}");
        }
    }
}
