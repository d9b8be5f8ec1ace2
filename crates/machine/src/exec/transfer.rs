//! The copies of an exchange, between a variable and one vertex's packed block.
#![allow(unsafe_code)]

use std::ptr::copy_nonoverlapping;

use zellige_data::{Run, vectorized};

use super::cache::{self, LINE};
use super::indexed::{Entries, Marker};
use crate::route::Rows;
use crate::{Route, SKIP};

/// How far ahead scattered rows are asked for.
const PREFETCH_BYTES: usize = 2048;
const PREFETCH_ROWS: usize = 20;
/// Rows that are put to a larger variable will have left the cache before they are read, so they go around it.
const CACHED_VARIABLE: usize = 16 << 20;

/// Copies a vertex's block of a static route out of its variable, or with `PUT` into it.
///
/// # Safety
/// `variable` must be the whole of the route's variable, and `block` the packed block's bytes, apart from it. The
/// route must have been verified.
pub unsafe fn transfer<const PUT: bool>(route: &Route, vertex: usize, variable: *mut u8, block: *mut u8) {
    let (size, shape) = (route.var.dtype().size(), &route.blocks[vertex]);
    // SAFETY: the caller guarantees that every address that the route gives is in range.
    unsafe {
        let matrix = Matrix::of(route, vertex, variable, block);
        match (&route.rows, &route.strides) {
            _ if shape.elements() == 0 => {}
            (Rows::Listed(rows), None) => copy_listed::<PUT>(matrix, &rows[shape.rows.clone()], 1, shape.rows.len()),
            (_, None) if shape.columns.len() < route.width => {
                let first = shape.rows.start;
                copy_rows::<PUT>(matrix, shape.rows.len(), move |nth| (first + nth) as i32, |_| {});
            }
            (rows, _) => {
                if !PUT && matches!(rows, Rows::Listed(_)) {
                    block.write_bytes(0, shape.elements() * size);
                }
                route.for_each_run(vertex, &[], |packed, run| {
                    copy_run::<PUT>(size, run, variable, block.add(packed * size))
                });
            }
        }
    }
}

/// As [`transfer`], for an indexed route. Each row is marked while the processor waits for another.
///
/// # Safety
/// As for [`transfer`], and `entries` must be the vertex's checked entries.
#[inline]
pub unsafe fn transfer_rows<const PUT: bool>(
    route: &Route,
    vertex: usize,
    entries: Entries<'_>,
    marker: Option<Marker<'_>>,
    variable: *mut u8,
    block: *mut u8,
) {
    let Entries {
        words, stride, count, ..
    } = entries;
    // SAFETY: passed on from the caller. There are no more entries than the block has rows.
    unsafe {
        let matrix = Matrix::of(route, vertex, variable, block);
        match marker {
            Some(mut marker) => copy_rows::<PUT>(
                matrix,
                count,
                move |nth| *words.get_unchecked(nth * stride),
                move |row| marker.mark(row, PUT),
            ),
            None => copy_listed::<PUT>(matrix, words, stride, count),
        }
    }
}
unsafe fn copy_listed<const PUT: bool>(matrix: Matrix, words: &[i32], stride: usize, count: usize) {
    // SAFETY: passed on from the caller, who gives as many words as these entries need.
    unsafe { copy_rows::<PUT>(matrix, count, move |nth| *words.get_unchecked(nth * stride), |_| {}) }
}

#[inline(always)]
unsafe fn copy<const PUT: bool>(in_variable: *mut u8, in_block: *mut u8, bytes: usize) {
    let (from, to) = if PUT {
        (in_block, in_variable)
    } else {
        (in_variable, in_block)
    };
    // SAFETY: passed on from the caller. Two puts to one place may race on plain bytes here, but the run then
    // faults before anything reads them.
    unsafe { copy_nonoverlapping(from, to, bytes) }
}

#[inline]
unsafe fn copy_run<const PUT: bool>(size: usize, run: Run, variable: *mut u8, block: *mut u8) {
    // SAFETY: passed on from the caller.
    unsafe {
        let strided = |size: usize| {
            for (nth, address) in run.addresses().enumerate() {
                copy::<PUT>(variable.add(address * size), block.add(nth * size), size);
            }
        };
        match size {
            _ if run.stride == 1 => copy::<PUT>(variable.add(run.start * size), block, run.len * size),
            4 if run.stride == 2 => {
                (0..run.len).for_each(|nth| copy::<PUT>(variable.add(4 * run.start + 8 * nth), block.add(4 * nth), 4))
            }
            1 => strided(1),
            2 => strided(2),
            4 => strided(4),
            _ => strided(8),
        }
    }
}

/// A block's columns of a variable without strides.
#[derive(Clone, Copy)]
struct Matrix {
    first: *mut u8,
    pitch: usize,
    block: *mut u8,
    row_bytes: usize,
    is_large: bool,
}

vectorized! {
    /// A row of up to two lines is one move of a fixed size or two that overlap, with no call.
    unsafe fn copy_rows<const PUT: bool>(matrix: Matrix, count: usize, row: impl Fn(usize) -> i32, visit: impl FnMut(usize)) {
        let fills_lines = (matrix.first.addr() | matrix.pitch | matrix.row_bytes).is_multiple_of(LINE);
        // SAFETY: passed on from the caller.
        unsafe {
            match matrix.row_bytes {
                0 => (0..count).map(row).filter(|&row| row != SKIP).map(|row| row as usize).for_each(visit),
                _ if PUT && matrix.is_large && fills_lines => matrix.put_around_cache(count, row, visit),
                4 => Matrix { row_bytes: 4, ..matrix }.copy_in_moves::<PUT, 4>(count, row, visit),
                8 => Matrix { row_bytes: 8, ..matrix }.copy_in_moves::<PUT, 8>(count, row, visit),
                1 => Matrix { row_bytes: 1, ..matrix }.copy_in_moves::<PUT, 1>(count, row, visit),
                2 | 3 => matrix.copy_in_moves::<PUT, 2>(count, row, visit),
                5..8 => matrix.copy_in_moves::<PUT, 4>(count, row, visit),
                9..16 => matrix.copy_in_moves::<PUT, 8>(count, row, visit),
                16..32 => matrix.copy_in_moves::<PUT, 16>(count, row, visit),
                32..64 => matrix.copy_in_moves::<PUT, 32>(count, row, visit),
                _ => matrix.copy_in_moves::<PUT, LINE>(count, row, visit),
            }
        }
    }
}

impl Matrix {
    #[inline]
    fn of(route: &Route, vertex: usize, variable: *mut u8, block: *mut u8) -> Self {
        let (size, columns) = (route.var.dtype().size(), &route.blocks[vertex].columns);
        let first = variable.wrapping_add((route.offset + columns.start) * size);
        Self {
            first,
            pitch: route.width * size,
            block,
            row_bytes: columns.len() * size,
            is_large: route.var.bytes() > CACHED_VARIABLE,
        }
    }

    #[inline(always)]
    fn row(self, row: i32) -> *mut u8 {
        self.first.wrapping_add((row as usize).wrapping_mul(self.pitch))
    }

    #[inline(always)]
    unsafe fn copy_in_moves<const PUT: bool, const MOVE: usize>(
        self,
        count: usize,
        row: impl Fn(usize) -> i32,
        mut visit: impl FnMut(usize),
    ) {
        let ahead = if MOVE < LINE {
            PREFETCH_ROWS
        } else {
            (PREFETCH_BYTES / self.row_bytes).clamp(1, PREFETCH_ROWS)
        };
        for nth in 0..ahead.min(count) {
            (0..self.row_bytes.min(PREFETCH_BYTES))
                .step_by(LINE)
                .for_each(|offset| cache::prefetch(self.row(row(nth)).wrapping_add(offset)));
        }
        let early = count.saturating_sub(ahead);
        // SAFETY: passed on from the caller.
        unsafe {
            for nth in 0..early {
                self.copy_row::<PUT, MOVE>(nth, row(nth), Some(self.row(row(nth + ahead))), &mut visit);
            }
            for nth in early..count {
                self.copy_row::<PUT, MOVE>(nth, row(nth), None, &mut visit);
            }
        }
    }

    /// Asks for a line of the `coming` row with each line that it copies.
    #[inline(always)]
    unsafe fn copy_row<const PUT: bool, const MOVE: usize>(
        self,
        nth: usize,
        row: i32,
        coming: Option<*mut u8>,
        visit: &mut impl FnMut(usize),
    ) {
        // SAFETY: passed on from the caller, and each move lies within its row.
        unsafe {
            let (in_variable, in_block, last_move) = (
                self.row(row),
                self.block.add(nth * self.row_bytes),
                self.row_bytes - MOVE,
            );
            if row == SKIP {
                return in_block.write_bytes(0, if PUT { 0 } else { self.row_bytes });
            }
            visit(row as usize);
            let mut offset = 0;
            while offset < last_move && (MOVE == LINE || offset == 0) {
                coming.inspect(|coming| cache::prefetch(coming.wrapping_add(offset)));
                copy::<PUT>(in_variable.add(offset), in_block.add(offset), MOVE);
                offset += MOVE;
            }
            coming.inspect(|coming| cache::prefetch(coming.wrapping_add(self.row_bytes - 1)));
            copy::<PUT>(in_variable.add(last_move), in_block.add(last_move), MOVE);
        }
    }

    #[inline(always)]
    unsafe fn put_around_cache(self, count: usize, row: impl Fn(usize) -> i32, mut visit: impl FnMut(usize)) {
        for (nth, own) in (0..count).map(row).enumerate().filter(|&(_, own)| own != SKIP) {
            visit(own as usize);
            for offset in (0..self.row_bytes).step_by(LINE) {
                // SAFETY: passed on from the caller, who checked that rows are whole lines.
                unsafe { cache::store_line(self.block.add(nth * self.row_bytes + offset), self.row(own).add(offset)) };
            }
        }
        cache::finish_stores();
    }
}
