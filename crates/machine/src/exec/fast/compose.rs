//! The one move that the steps of a network compose to.
#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::{Mutex, PoisonError};

use bytemuck::{bytes_of, cast_slice_mut};
use zellige_data::{Picks, Region, View, recycle};

use super::crew::Crew;
use super::forward::Forward;
use super::transfer::Array;
use crate::exec::named_rows;
use crate::{Dealt, SKIP};

/// The most bits of a key that one pass of a sort takes. More buckets than this leave the cache.
const WIDEST_DIGIT: u32 = 17;
/// Fewer keys or bytes than this are not worth another task.
const LEAST_SHARE: usize = 8 << 10;

/// `0..len` in about equal parts.
fn part(nth: usize, parts: usize, len: usize) -> Range<usize> {
    len * nth / parts..len * (nth + 1) / parts
}

fn rank(key: i32) -> u32 {
    key.wrapping_sub(SKIP) as u32
}

/// The stable order that a network gives, by a radix sort.
///
/// # Safety
/// `sorted` and `positions` must each have as many i32 as `keys`, and be this call's alone.
pub unsafe fn sort(crew: &mut Crew, keys: &[i32], sorted: Array, positions: Array) {
    let parts = crew.size().min(keys.len().div_ceil(LEAST_SHARE)).max(1);
    let greatest = Mutex::new(0);
    crew.each(parts, |nth| {
        let own = keys[part(nth, parts, keys.len())]
            .iter()
            .fold(0, |greatest, &key| greatest.max(rank(key)));
        let mut greatest = greatest.lock().unwrap_or_else(PoisonError::into_inner);
        *greatest = own.max(*greatest);
    });
    let greatest = greatest.into_inner().unwrap_or_else(PoisonError::into_inner);
    let bits = (u32::BITS - greatest.leading_zeros()).max(1);
    let widest = WIDEST_DIGIT.min(keys.len().max(256).ilog2() + 1);
    if bits <= widest {
        let pass = Pass {
            keys,
            positions: None,
            shift: 0,
            mask: u32::MAX,
            digits: greatest as usize + 1,
            parts,
        };
        // SAFETY: passed on from the caller.
        let starts = unsafe { pass.run(crew, None, positions) };
        // The counts say where each key's stretch is, which saves moving the keys one by one.
        return crew.each(parts, |nth| {
            let own = part(nth, parts, pass.digits);
            // SAFETY: the parts have different digits, and so different stretches.
            let sorted: &mut [i32] =
                cast_slice_mut(unsafe { sorted.part(starts[own.start] as usize * 4..starts[own.end] as usize * 4) });
            for digit in own.clone() {
                let stretch =
                    (starts[digit] - starts[own.start]) as usize..(starts[digit + 1] - starts[own.start]) as usize;
                sorted[stretch].fill(digit as i32 + SKIP);
            }
        });
    }
    let passes = bits.div_ceil(widest.min(11));
    let digit_bits = bits.div_ceil(passes);
    let mut spare = [(); 2].map(|()| recycle(size_of_val(keys)));
    let spare = spare.each_mut().map(|buffer| Array {
        start: buffer.as_mut_ptr(),
        bytes: buffer.len(),
    });
    let mut from = (keys, None);
    for nth in 0..passes {
        let [to_keys, to_positions] = if (passes - nth) % 2 == 1 {
            [sorted, positions]
        } else {
            spare
        };
        let digits = 1 << digit_bits;
        let pass = Pass {
            keys: from.0,
            positions: from.1,
            shift: nth * digit_bits,
            mask: digits as u32 - 1,
            digits,
            parts,
        };
        // SAFETY: each pass reads one pair of arrays and writes the other.
        unsafe {
            pass.run(crew, Some(to_keys), to_positions);
            from = (to_keys.elements(), Some(to_positions.elements()));
        }
    }
}

/// Orders keys by one digit.
struct Pass<'a> {
    keys: &'a [i32],
    /// Nothing, if the keys have not moved yet.
    positions: Option<&'a [i32]>,
    shift: u32,
    mask: u32,
    digits: usize,
    parts: usize,
}

impl Pass<'_> {
    /// Returns where each digit starts, and where the last ends.
    unsafe fn run(&self, crew: &mut Crew, to_keys: Option<Array>, to_positions: Array) -> Vec<u32> {
        let Self {
            keys,
            positions,
            shift,
            mask,
            digits,
            parts,
        } = *self;
        let digit = move |key: i32| (rank(key) >> shift & mask) as usize;
        let mut next: Vec<Mutex<Vec<u32>>> = (0..parts).map(|_| Mutex::default()).collect();
        crew.each(parts, |nth| {
            let mut counts = vec![0; digits];
            keys[part(nth, parts, keys.len())]
                .iter()
                .for_each(|&key| counts[digit(key)] += 1);
            *next[nth].lock().unwrap_or_else(PoisonError::into_inner) = counts;
        });
        let mut counts: Vec<&mut Vec<u32>> = next
            .iter_mut()
            .map(|own| own.get_mut().unwrap_or_else(PoisonError::into_inner))
            .collect();
        let mut starts = Vec::with_capacity(digits + 1);
        let mut total = 0;
        for digit in 0..digits {
            starts.push(total);
            counts
                .iter_mut()
                .for_each(|own| total += std::mem::replace(&mut own[digit], total));
        }
        starts.push(total);
        crew.each(parts, |nth| {
            let own = part(nth, parts, keys.len());
            let mut next = next[nth].lock().unwrap_or_else(PoisonError::into_inner);
            let put = |array: Array, place: u32, word: i32| {
                // Keys that a caller lent might have changed since they were counted.
                assert!((place as usize) < keys.len(), "the counts cover the keys");
                // SAFETY: the counts give each key a place of its own, and the caller gave room for all.
                unsafe { array.start.cast::<i32>().add(place as usize).write(word) }
            };
            for (&key, position) in keys[own.clone()].iter().zip(own) {
                let place = next[digit(key)];
                next[digit(key)] = place + 1;
                put(
                    to_positions,
                    place,
                    positions.map_or(position as i32, |positions| positions[position]),
                );
                to_keys.into_iter().for_each(|to_keys| put(to_keys, place, key));
            }
        });
        starts
    }
}

/// Copies the blocks of a dealt matrix from the rows that they stand for, or with `PUT` to them.
///
/// # Safety
/// The arrays must be those of the forward's variables, and the written one this call's alone.
pub unsafe fn move_rows<const PUT: bool>(crew: &mut Crew, forward: &Forward, [dealt, home, positions]: [Array; 3]) {
    let layout = forward.dealt;
    let size = layout.var.dtype().size();
    crew.each(layout.runs() * layout.lanes(), |vertex| {
        let span = layout.block(vertex / layout.lanes(), vertex % layout.lanes()).span;
        let (rows, region) = forward.block(vertex);
        // SAFETY: passed on from the caller. The blocks are disjoint, and the positions are a permutation.
        unsafe {
            let keys = &positions.elements::<i32>()[rows];
            if PUT {
                home.put_rows(size, &region, keys, dealt.start.add(span.start * size));
            } else {
                let view = View {
                    bytes: home.elements(),
                    element_size: size,
                    region,
                    picks: Some(Picks { keys, first: 0 }),
                };
                view.copy_to(dealt.part(span.start * size..span.end * size));
            }
        }
    });
}

/// Fills `to` with the slots of `from` at their destinations, and with one element between those.
///
/// # Safety
/// `to` must be this call's alone.
pub unsafe fn deliver(crew: &mut Crew, layout: &Dealt, from: &[u8], destinations: &[i32], filler: u64, to: Array) {
    let size = layout.var.dtype().size();
    let row_bytes = layout.width * size;
    let parts = (4 * crew.size())
        .min(to.bytes.div_ceil(LEAST_SHARE))
        .min(layout.runs())
        .max(1);
    let first_row = |nth: usize| match part(nth, parts, layout.runs()).start * layout.rows_each {
        0 => 0,
        slot => named_rows(&destinations[slot.min(layout.rows)..])
            .next()
            .map_or(to.bytes / row_bytes, |(_, &row)| row as usize),
    };
    let fill = |gap: &mut [u8]| match filler {
        _ if gap.is_empty() => {}
        0 => gap.fill(0),
        _ => {
            let region = Region {
                offset: 0,
                shape: [1, 1, 1, gap.len() / size],
                strides: [0; 4],
            };
            View {
                bytes: bytes_of(&filler),
                element_size: size,
                region,
                picks: None,
            }
            .copy_to(gap);
        }
    };
    crew.each(parts, |nth| {
        let first = first_row(nth);
        // SAFETY: the destinations were checked to rise, so the parts have different rows.
        let rows = unsafe { to.part(first * row_bytes..first_row(nth + 1) * row_bytes) };
        let mut filled = 0;
        for run in part(nth, parts, layout.runs()) {
            let whole = layout.block(run, 0);
            let mut named = named_rows(&destinations[whole.rows.clone()]).peekable();
            while let Some((slot, &row)) = named.next() {
                // Neighbouring slots for neighbouring rows are one copy.
                let mut count = 1;
                while layout.lanes() == 1
                    && named
                        .next_if(|&(next, &later)| next == slot + count && later == row + count as i32)
                        .is_some()
                {
                    count += 1;
                }
                let start = (row as usize - first) * row_bytes;
                fill(&mut rows[filled..start]);
                filled = start + count * row_bytes;
                for lane in 0..layout.lanes() {
                    let block = layout.block(run, lane);
                    let bytes = block.columns.len() * size;
                    let slots = &from[block.span.start * size + slot * bytes..][..count * bytes];
                    rows[start + block.columns.start * size..][..count * bytes].copy_from_slice(slots);
                }
            }
        }
        fill(&mut rows[filled..]);
    });
}
