//! Reduces rows into a table, with the rounding of several partial tables that are merged in order.
//!
//! A row that has one member in a partial table gets the same bits if that member goes straight to the total. So a
//! sparse partial table is only kept for the rows that are named twice.

use std::hint::select_unpredictable;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use zellige_data::{CACHE_LINE, DType, Reduction, prefetch, vectorized};

use crate::fold::block;
use crate::found::Found;
use crate::number::Number;
use crate::summary::{Statistic, Summary, with_plain};
use crate::{Scratch, with_number};

/// About this many bytes of rows are asked for ahead of the one at hand.
const PREFETCH_BYTES: usize = 4096;
const MOST_AHEAD: usize = 48;
/// Fewer bytes stay in cache without being asked for.
const CACHED: usize = 512 << 10;
/// Finding out whether a key is repeated takes about as long as merging this many bytes.
const REPEAT_TEST_BYTES: usize = 112;

/// Rows that are reduced.
#[derive(Clone, Copy)]
pub struct Members<'a> {
    /// From the start of row 0 on.
    pub bytes: &'a [u8],
    /// The bytes from one row to the next.
    pub pitch: usize,
    /// The row for each key.
    pub rows: &'a [i32],
}

/// Which rows the open partial table has.
enum Open {
    /// There is none, and members go to the totals.
    Nothing,
    Every,
    /// Those in [`Totals::repeated`], which the keys from `rows.end` on name.
    Repeated,
}

/// Some rows of the result, and the partial table that is being made for them.
pub struct Totals<'a> {
    reduction: Reduction,
    dtype: DType,
    rows: Range<usize>,
    totals: &'a mut [u8],
    open: Open,
    /// Its rows are neutral between partial tables.
    part: Scratch,
    repeated: Vec<i32>,
    /// For each row, the number of a key that named it. The keys of all partial tables are numbered, from 1.
    named_by: Vec<u32>,
    numbered: u32,
}

impl<'a> Totals<'a> {
    /// `totals` has these rows of the result so far.
    pub fn new(reduction: Reduction, dtype: DType, rows: Range<usize>, totals: &'a mut [u8]) -> Self {
        Self {
            reduction,
            dtype,
            rows,
            totals,
            open: Open::Nothing,
            part: Scratch::new(0),
            repeated: Vec::new(),
            named_by: Vec::new(),
            numbered: 0,
        }
    }

    fn row_bytes(&self) -> usize {
        self.totals.len() / self.rows.len()
    }

    /// Starts a partial table for these keys. It may change them.
    pub fn open(&mut self, found: &mut Found) {
        let keys = &mut found.keys;
        let needed = if self.totals.len() <= keys.len() * (self.row_bytes() + REPEAT_TEST_BYTES) {
            self.open = Open::Every;
            self.totals.len()
        } else {
            self.open = Open::Repeated;
            self.set_repeated_apart(keys);
            self.repeated.len() * self.row_bytes()
        };
        if self.part.len() < needed {
            drop(std::mem::replace(&mut self.part, Scratch::new(0)));
            self.part = Scratch::new(self.totals.len().min(2 * needed));
            let summary = Summary {
                statistic: Statistic::Reduced(self.reduction),
                dtype: self.dtype,
            };
            summary.clear(0, &mut self.part);
        }
    }

    fn set_repeated_apart(&mut self, keys: &mut [i32]) {
        self.named_by.resize(self.rows.len(), 0);
        let (named_by, first) = (&mut self.named_by[..], self.numbered + 1);
        self.repeated.resize(keys.len() / 2 + 1, 0);
        let (repeated, mut count) = (&mut self.repeated[..], 0);
        // Whether a key is repeated cannot be predicted, so nothing branches on it.
        for nth in 0..keys.len() {
            let key = keys[nth];
            let named = std::mem::replace(&mut named_by[key as usize - self.rows.start], first + nth as u32);
            let earlier = select_unpredictable(named >= first, named.wrapping_sub(first) as usize, nth);
            let is_second = (named >= first) & (keys[earlier] == key);
            let own = select_unpredictable(is_second, (self.rows.end + count) as i32, keys[earlier]);
            (keys[earlier], keys[nth], repeated[count]) = (own, own, key);
            count += usize::from(is_second);
        }
        self.repeated.truncate(count);
        self.numbered += keys.len() as u32;
    }

    /// Combines each member into the row that its key names.
    pub fn add(&mut self, keys: &[i32], members: Members<'_>) {
        let first = self.rows.start;
        let width = self.row_bytes() / self.dtype.size();
        let is_large = self.totals.len().max(members.bytes.len()) > CACHED;
        let (totals, part) = match self.open {
            Open::Nothing => (&mut *self.totals, &mut self.part[..0]),
            Open::Every => self.part.split_at_mut(self.totals.len()),
            Open::Repeated => (&mut *self.totals, &mut *self.part),
        };
        with_number!(self.dtype, T => with_plain!(self.reduction, T, |combine, _identity| {
            let tables = Tables::<T> { first, width, totals: cast_slice_mut(totals), part: cast_slice_mut(part) };
            add_rows(tables, keys, members, is_large, combine)
        }));
    }

    /// Merges the partial table into the totals.
    pub fn close(&mut self) {
        let first = self.rows.start;
        let width = self.row_bytes() / self.dtype.size();
        let repeated = match std::mem::replace(&mut self.open, Open::Nothing) {
            Open::Nothing => return,
            Open::Every => None,
            Open::Repeated => Some(&self.repeated[..]),
        };
        let (totals, part) = (&mut *self.totals, &mut *self.part);
        with_number!(self.dtype, T => with_plain!(self.reduction, T, |combine, identity| {
            let tables = Tables::<T> { first, width, totals: cast_slice_mut(totals), part: cast_slice_mut(part) };
            drain(tables, repeated, combine, identity)
        }));
        self.repeated.clear();
    }
}

struct Tables<'a, T> {
    /// The key of the first total.
    first: usize,
    width: usize,
    totals: &'a mut [T],
    part: &'a mut [T],
}

impl<T> Tables<'_, T> {
    /// The table that a key names, and where its row starts in that.
    #[inline(always)]
    fn place(&mut self, key: i32, width: usize) -> (&mut [T], usize) {
        let start = (key as u32 as usize - self.first) * width;
        let (is_total, beyond) = (start < self.totals.len(), start.wrapping_sub(self.totals.len()));
        (
            select_unpredictable(is_total, &mut *self.totals, &mut *self.part),
            select_unpredictable(is_total, start, beyond),
        )
    }
}

#[inline(always)]
fn combine_stretch<T: Copy, const N: usize>(totals: &mut [T], members: &[T], at: usize, combine: impl Fn(T, T) -> T) {
    let mut own: [T; N] = *block(totals, at);
    let members: &[T; N] = block(members, at);
    for lane in 0..N {
        own[lane] = combine(own[lane], members[lane]);
    }
    totals[at..][..N].copy_from_slice(&own);
}

/// Takes a row in stretches of a fixed size, which need no loop of their own.
#[inline(always)]
fn combine_row<T: Copy>(totals: &mut [T], members: &[T], combine: impl Fn(T, T) -> T + Copy) {
    let (width, mut at) = (totals.len(), 0);
    while at + 16 <= width {
        combine_stretch::<T, 16>(totals, members, at, combine);
        at += 16;
    }
    macro_rules! rest {
        ($($size:literal)*) => {$(
            if width & $size != 0 {
                combine_stretch::<T, $size>(totals, members, width & !(2 * $size - 1), combine);
            }
        )*};
    }
    if at < width {
        rest!(8 4 2 1);
    }
}

#[inline(always)]
fn ask_for<T>(row: *const T, width: usize) {
    for asked in (0..(width * size_of::<T>()).min(PREFETCH_BYTES)).step_by(CACHE_LINE) {
        prefetch(row.cast::<u8>().wrapping_add(asked));
    }
}

#[inline(always)]
fn add_with_width<T: Number>(
    mut tables: Tables<'_, T>,
    width: usize,
    (keys, members): (&[i32], Members<'_>),
    is_large: bool,
    combine: impl Fn(T, T) -> T + Copy,
) {
    let (elements, pitch): (&[T], _) = (cast_slice(members.bytes), members.pitch / size_of::<T>());
    let rows = &members.rows[..keys.len()];
    let ahead = match is_large {
        true => (PREFETCH_BYTES / (width * size_of::<T>())).clamp(1, MOST_AHEAD),
        false => keys.len(),
    };
    for (nth, (&key, &row)) in keys.iter().zip(rows).enumerate() {
        if width > 1 && nth + ahead < keys.len() {
            let (table, start) = tables.place(keys[nth + ahead], width);
            ask_for(table.as_ptr().wrapping_add(start), width);
            ask_for(
                elements.as_ptr().wrapping_add(rows[nth + ahead] as usize * pitch),
                width,
            );
        }
        let (table, start) = tables.place(key, width);
        let member = &elements[row as usize * pitch..][..width];
        combine_row(&mut table[start..][..width], member, combine);
    }
}

vectorized! {
    wide:

    fn add_rows<T: Number, F: Fn(T, T) -> T + Copy>(
        tables: Tables<'_, T>,
        keys: &[i32],
        members: Members<'_>,
        is_large: bool,
        combine: F,
    ) {
        match tables.width {
            1 if tables.part.is_empty() => {
                let (elements, pitch): (&[T], _) = (cast_slice(members.bytes), members.pitch / size_of::<T>());
                for (&key, &row) in keys.iter().zip(members.rows) {
                    let total = &mut tables.totals[key as u32 as usize - tables.first];
                    *total = combine(*total, elements[row as u32 as usize * pitch]);
                }
            }
            1 => add_with_width(tables, 1, (keys, members), is_large, combine),
            8 => add_with_width(tables, 8, (keys, members), is_large, combine),
            16 => add_with_width(tables, 16, (keys, members), is_large, combine),
            width => add_with_width(tables, width, (keys, members), is_large, combine),
        }
    }

    /// Merges the part's rows into the totals that `keys` name, or else into all, and leaves them neutral.
    fn drain<T: Number, F: Fn(T, T) -> T + Copy>(tables: Tables<'_, T>, keys: Option<&[i32]>, combine: F, identity: T) {
        let Tables { first, width, totals, part } = tables;
        let Some(keys) = keys else {
            for (total, own) in totals.iter_mut().zip(part) {
                *total = combine(*total, std::mem::replace(own, identity));
            }
            return;
        };
        for (&key, own) in keys.iter().zip(part.chunks_exact(width)) {
            combine_row(&mut totals[(key as usize - first) * width..][..width], own, combine);
        }
        part[..keys.len() * width].fill(identity);
    }
}
