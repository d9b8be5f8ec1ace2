//! The copies of an exchange, between a variable and one vertex's packed block.
#![allow(unsafe_code)]

use std::ptr::copy_nonoverlapping;

use zellige_data::Run;

use crate::route::Rows;
use crate::{Route, SKIP};

/// How far ahead scattered rows are asked for.
const PREFETCH_BYTES: usize = 2048;

/// Copies a vertex's block out of its variable, or with `PUT` into it.
///
/// # Safety
/// `variable` must be the whole of the route's variable, and `block` the packed block's bytes, apart from it. The
/// route must have been verified, and the rows that `table` names for the vertex must be in range or skipped.
pub unsafe fn transfer<const PUT: bool>(
    route: &Route,
    vertex: usize,
    table: &[i32],
    variable: *mut u8,
    block: *mut u8,
) {
    let (size, shape) = (route.var.dtype().size(), &route.blocks[vertex]);
    let row_bytes = shape.columns.len() * size;
    // SAFETY: the caller guarantees that every address that the route gives is in range.
    unsafe {
        if route.strides.is_some() || shape.columns.len() == route.width && matches!(route.rows, Rows::Direct) {
            if !PUT && !matches!(route.rows, Rows::Direct) {
                block.write_bytes(0, shape.elements() * size);
            }
            return route.for_each_run(vertex, table, |packed, run| {
                copy_run::<PUT>(size, run, variable, block.add(packed * size))
            });
        }
        if shape.elements() == 0 {
            return;
        }
        let matrix = Matrix {
            first: variable.add((route.offset + shape.columns.start) * size),
            pitch: route.width * size,
            block,
            row_bytes,
        };
        let (first, count) = (shape.rows.start, shape.rows.len());
        match &route.rows {
            Rows::Direct => matrix.copy::<PUT>(count, |nth| (first + nth) as i32),
            Rows::Listed(rows) => matrix.copy::<PUT>(count, |nth| *rows.get_unchecked(first + nth)),
            Rows::Indexed(by) => {
                let (stride, count) = (by.stride, count.min(table.len().div_ceil(by.stride).saturating_sub(first)));
                matrix.copy::<PUT>(count, |nth| *table.get_unchecked((first + nth) * stride));
            }
        }
    }
}

#[inline(always)]
unsafe fn copy<const PUT: bool>(in_variable: *mut u8, in_block: *mut u8, bytes: usize) {
    // SAFETY: passed on from the caller. Two puts to one place may race on plain bytes here, but the run then
    // faults before anything reads them.
    unsafe {
        if PUT {
            copy_nonoverlapping(in_block, in_variable, bytes)
        } else {
            copy_nonoverlapping(in_variable, in_block, bytes)
        }
    }
}

#[inline]
unsafe fn copy_run<const PUT: bool>(size: usize, run: Run, variable: *mut u8, block: *mut u8) {
    // SAFETY: passed on from the caller.
    unsafe {
        let strided = |size: usize| {
            run.addresses()
                .enumerate()
                .for_each(|(nth, address)| copy::<PUT>(variable.add(address * size), block.add(nth * size), size))
        };
        match size {
            _ if run.stride == 1 => copy::<PUT>(variable.add(run.start * size), block, run.len * size),
            1 => strided(1),
            2 => strided(2),
            4 => strided(4),
            _ => strided(8),
        }
    }
}

#[derive(Clone, Copy)]
struct Matrix {
    first: *mut u8,
    pitch: usize,
    block: *mut u8,
    row_bytes: usize,
}

impl Matrix {
    /// A row of up to 128 bytes is one move of a fixed size or two that overlap, with no call.
    #[inline]
    unsafe fn copy<const PUT: bool>(self, count: usize, row: impl Fn(usize) -> i32) {
        // SAFETY: passed on from the caller.
        unsafe {
            match self.row_bytes {
                4 => Self { row_bytes: 4, ..self }.copy_in_moves::<PUT, 4>(count, row),
                8 => Self { row_bytes: 8, ..self }.copy_in_moves::<PUT, 8>(count, row),
                5..8 => self.copy_in_moves::<PUT, 4>(count, row),
                9..=16 => self.copy_in_moves::<PUT, 8>(count, row),
                17..=32 => self.copy_in_moves::<PUT, 16>(count, row),
                33..=64 => self.copy_in_moves::<PUT, 32>(count, row),
                65..=128 => self.copy_in_moves::<PUT, 64>(count, row),
                _ => self.copy_in_moves::<PUT, 0>(count, row),
            }
        }
    }

    #[inline(always)]
    unsafe fn copy_in_moves<const PUT: bool, const MOVE: usize>(self, count: usize, row: impl Fn(usize) -> i32) {
        let Self { first, pitch, block, row_bytes } = self;
        let ahead = (PREFETCH_BYTES / row_bytes).clamp(2, 32);
        let ask_for = |nth: usize| {
            let start = first.wrapping_add((row(nth) as usize).wrapping_mul(pitch));
            (0..row_bytes.min(PREFETCH_BYTES)).step_by(64).for_each(|offset| prefetch(start.wrapping_add(offset)));
        };
        // The processor looks far enough ahead by itself when rows are tiny.
        let prefetched = if row_bytes > 8 { count } else { 0 };
        (0..ahead.min(prefetched)).for_each(ask_for);
        for nth in 0..count {
            if nth + ahead < prefetched {
                ask_for(nth + ahead);
            }
            // SAFETY: passed on from the caller, and each move lies within its row.
            unsafe {
                let (row, in_block) = (row(nth), block.add(nth * row_bytes));
                if row == SKIP {
                    if !PUT {
                        in_block.write_bytes(0, row_bytes);
                    }
                    continue;
                }
                let in_variable = first.add(row as usize * pitch);
                copy::<PUT>(in_variable, in_block, if MOVE == 0 { row_bytes } else { MOVE });
                if MOVE > 0 && row_bytes > MOVE {
                    copy::<PUT>(in_variable.add(row_bytes - MOVE), in_block.add(row_bytes - MOVE), MOVE);
                }
            }
        }
    }
}

#[inline(always)]
fn prefetch(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, whatever the address.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T0 }>(_address.cast());
    }
}
