//! Copies between a variable and a packed operand, where other threads may be writing other parts of the variable.
#![allow(unsafe_code)]

use std::ptr::copy_nonoverlapping;

use zellige_data::{CACHE_LINE, Region, Run, prefetch, vectorized};

use crate::SKIP;

/// How many rows ahead the destination of a put is asked for.
const PREFETCH_ROWS: usize = 32;
/// Rows that are put to a larger variable will have left the cache before they are read, so they go around it.
const CACHED_VARIABLE: usize = 16 << 20;

/// The bytes of a whole variable on the host.
#[derive(Clone, Copy)]
pub struct Array {
    pub start: *mut u8,
    pub bytes: usize,
}

// SAFETY: it is only an address. Whoever reads or writes through it answers for races.
unsafe impl Send for Array {}
// SAFETY: as above.
unsafe impl Sync for Array {}

impl Array {
    /// # Safety
    /// The array must be valid, and nothing may write it while the slice is in use.
    pub unsafe fn elements<'a, T: bytemuck::Pod>(self) -> &'a [T] {
        // SAFETY: passed on from the caller.
        bytemuck::cast_slice(unsafe { std::slice::from_raw_parts(self.start, self.bytes) })
    }

    /// # Safety
    /// The array must be valid, and nothing else may touch these bytes of it while the slice is in use.
    pub unsafe fn part<'a>(self, bytes: std::ops::Range<usize>) -> &'a mut [u8] {
        assert!(
            bytes.start <= bytes.end && bytes.end <= self.bytes,
            "the part lies within its array"
        );
        // SAFETY: passed on from the caller.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(bytes.start), bytes.len()) }
    }

    /// Copies a run of elements of `size` bytes out of the array, or with `PUT` into it.
    ///
    /// # Safety
    /// The run must lie within the array, `packed` must have room for it, and nothing may race with either end.
    #[inline]
    pub unsafe fn copy_run<const PUT: bool>(self, size: usize, run: Run, packed: *mut u8) {
        let copy = |address: usize, nth: usize, bytes: usize| {
            // SAFETY: passed on from the caller.
            unsafe {
                let (spread, packed) = (self.start.add(address * size), packed.add(nth * size));
                if PUT {
                    copy_nonoverlapping(packed, spread, bytes)
                } else {
                    copy_nonoverlapping(spread, packed, bytes)
                }
            }
        };
        let each = |bytes: usize| {
            run.addresses()
                .enumerate()
                .for_each(|(nth, address)| copy(address, nth, bytes))
        };
        match size {
            _ if run.stride == 1 => copy(run.start, 0, run.len * size),
            1 => each(1),
            2 => each(2),
            4 => each(4),
            _ => each(8),
        }
    }

    /// As [`copy_run`](Self::copy_run), for each run of a region.
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn copy_region<const PUT: bool>(self, size: usize, region: &Region, mut packed: *mut u8) {
        region.for_each_run(|run| {
            // SAFETY: passed on from the caller.
            unsafe { self.copy_run::<PUT>(size, run, packed) };
            packed = packed.wrapping_add(run.len * size);
        });
    }

    /// Copies each packed row to the row of `table` that its entry names.
    ///
    /// # Safety
    /// Each entry must be [`SKIP`] or a row of the table, which must lie within the array. `packed` must hold a row for
    /// each entry, and nothing may race with the rows that are named.
    pub unsafe fn put_rows(self, size: usize, table: &Region, entries: &[i32], packed: *mut u8) {
        let row = table.narrowed(0, 0..1);
        let Some(span) = row.span() else {
            for (nth, &entry) in entries.iter().enumerate().filter(|&(_, &entry)| entry != SKIP) {
                let own = table.narrowed(0, entry as usize..entry as usize + 1);
                // SAFETY: passed on from the caller.
                unsafe { self.copy_region::<true>(size, &own, packed.wrapping_add(nth * row.len() * size)) };
            }
            return;
        };
        let rows = Rows {
            first: self.start.wrapping_add(span.start * size),
            pitch: table.strides[0] * size as isize,
            bytes: span.len() * size,
        };
        // SAFETY: passed on from the caller.
        unsafe { put_whole_rows(rows, entries, packed, self.bytes > CACHED_VARIABLE) }
    }
}

#[derive(Clone, Copy)]
struct Rows {
    first: *mut u8,
    pitch: isize,
    bytes: usize,
}

impl Rows {
    #[inline(always)]
    fn row(self, row: i32) -> *mut u8 {
        self.first.wrapping_offset(row as isize * self.pitch)
    }

    /// `copy` gets each packed row and its destination.
    #[inline(always)]
    fn put(self, entries: &[i32], packed: *mut u8, prefetches: bool, copy: impl Fn(*mut u8, *mut u8)) {
        for (nth, &entry) in entries.iter().enumerate() {
            if let Some(&coming) = entries.get(nth + PREFETCH_ROWS).filter(|_| prefetches) {
                (0..self.bytes)
                    .step_by(CACHE_LINE)
                    .take(4)
                    .for_each(|offset| prefetch(self.row(coming).wrapping_add(offset)));
            }
            if entry != SKIP {
                copy(packed.wrapping_add(nth * self.bytes), self.row(entry));
            }
        }
    }
}

vectorized! {
    unsafe fn put_whole_rows(rows: Rows, entries: &[i32], packed: *mut u8, is_large: bool) {
        const MOVE: usize = 32;
        let fills_lines = (rows.first.addr() | rows.pitch as usize | rows.bytes).is_multiple_of(CACHE_LINE);
        // SAFETY: passed on from the caller, and each move lies within its row.
        unsafe {
            match rows.bytes {
                4 => rows.put(
                    entries,
                    packed,
                    true,
                    #[inline(always)]
                    |from, to| copy_nonoverlapping(from, to, 4),
                ),
                #[cfg(target_arch = "x86_64")]
                bytes if is_large && fills_lines => {
                    use std::arch::x86_64::{_mm_loadu_si128, _mm_sfence, _mm_stream_si128};
                    rows.put(
                        entries,
                        packed,
                        false,
                        #[inline(always)]
                        |from, to| {
                            for offset in (0..bytes).step_by(16) {
                                _mm_stream_si128(to.add(offset).cast(), _mm_loadu_si128(from.add(offset).cast()));
                            }
                        },
                    );
                    _mm_sfence();
                }
                bytes if bytes.is_multiple_of(MOVE) => rows.put(
                    entries,
                    packed,
                    true,
                    #[inline(always)]
                    |from, to| {
                        (0..bytes)
                            .step_by(MOVE)
                            .for_each(|offset| copy_nonoverlapping(from.add(offset), to.add(offset), MOVE));
                    },
                ),
                bytes => rows.put(
                    entries,
                    packed,
                    true,
                    #[inline(always)]
                    |from, to| copy_nonoverlapping(from, to, bytes),
                ),
            }
        }
        let _only_for_some_processors = (fills_lines, is_large);
    }
}
