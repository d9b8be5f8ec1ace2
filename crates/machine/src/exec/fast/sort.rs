//! The stable order that a sorting network composes to.
//!
//! The keys are dealt into buckets by their leading bits, and each bucket is then ordered alone, in cache.

#![allow(unsafe_code)]

use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, PoisonError};

use bytemuck::cast_slice_mut;
use zellige_data::{CACHE_LINE, prefetch, recycle};

use super::crew::{Crew, part};
use super::transfer::Array;
use crate::SKIP;

/// Fewer keys than this are not worth another thread.
const LEAST_SHARE: usize = 8 << 10;
/// A bucket has about this many keys, if they are even.
const BUCKET_KEYS: usize = 2048;
/// The ends of more buckets than this leave the cache while they are filled.
const MOST_BUCKETS: usize = 256;
/// A bucket is ordered by counting, unless it has more than this many possible keys for each that is there.
const MOST_DIGITS_EACH: usize = 8;

/// A key's rank above its position, so that items sort as numbers.
type Item = u64;

fn rank(key: i32) -> u32 {
    key.wrapping_sub(SKIP) as u32
}

fn key_of(item: Item) -> i32 {
    ((item >> u32::BITS) as i32).wrapping_add(SKIP)
}

/// Writes the keys in order, and the position that each came from.
///
/// # Safety
/// `sorted` and `positions` must each have as many i32 as `keys`, and be this call's alone.
pub unsafe fn sort(crew: &mut Crew, keys: &[i32], sorted: Array, positions: Array) {
    let parts = crew.size().min(keys.len().div_ceil(LEAST_SHARE)).max(1);
    let any_bits = AtomicU32::new(0);
    crew.each(parts, |nth| {
        let own = &keys[part(nth, parts, keys.len())];
        any_bits.fetch_or(own.iter().fold(0, |bits, &key| bits | rank(key)), Relaxed);
    });
    let bits = u32::BITS - any_bits.into_inner().leading_zeros();
    let leading_bits = (keys.len() / BUCKET_KEYS).clamp(2, MOST_BUCKETS).ilog2();
    let low_bits = bits.saturating_sub(leading_bits);

    let mut buffer = recycle(keys.len() * size_of::<Item>());
    let items = Array {
        start: buffer.as_mut_ptr(),
        bytes: buffer.len(),
    };
    // SAFETY: the buffer is new, and has an item for each key.
    let starts = unsafe { deal(crew, keys, parts, low_bits, items) };
    let buckets = starts.partition_point(|&start| start < keys.len());
    crew.share(0..buckets, |_, claims| {
        let mut counts = Vec::new();
        for bucket in claims.flatten() {
            let bytes = |size: usize| starts[bucket] * size..starts[bucket + 1] * size;
            // SAFETY: the buckets are disjoint, and the caller gave room for all.
            let (items, sorted, positions) = unsafe {
                (
                    cast_slice_mut(items.part(bytes(size_of::<Item>()))),
                    cast_slice_mut(sorted.part(bytes(size_of::<i32>()))),
                    cast_slice_mut(positions.part(bytes(size_of::<i32>()))),
                )
            };
            order_bucket(items, low_bits, &mut counts, sorted, positions);
        }
    });
}

/// Fills `items` bucket by bucket, each in the keys' own order. Returns where each starts, and where the last ends.
///
/// # Safety
/// `items` must have an item for each key, and be this call's alone.
unsafe fn deal(crew: &mut Crew, keys: &[i32], parts: usize, low_bits: u32, items: Array) -> Vec<usize> {
    let bucket = move |key: i32| (rank(key) >> low_bits) as usize % MOST_BUCKETS;
    let own = |nth: usize| -> Range<usize> { part(nth, parts, keys.len()) };
    let mut places: Vec<Mutex<[u32; MOST_BUCKETS]>> = (0..parts).map(|_| Mutex::new([0; MOST_BUCKETS])).collect();
    crew.each(parts, |nth| {
        let mut counts = [0; MOST_BUCKETS];
        keys[own(nth)].iter().for_each(|&key| counts[bucket(key)] += 1);
        *places[nth].lock().unwrap_or_else(PoisonError::into_inner) = counts;
    });
    let mut starts = vec![0];
    let mut total = 0;
    for bucket in 0..MOST_BUCKETS {
        for counts in &mut places {
            let counts = counts.get_mut().unwrap_or_else(PoisonError::into_inner);
            total += std::mem::replace(&mut counts[bucket], total);
        }
        starts.push(total as usize);
    }
    crew.each(parts, |nth| {
        let mut next = *places[nth].lock().unwrap_or_else(PoisonError::into_inner);
        let (items, len) = (items, keys.len());
        for (&key, position) in keys[own(nth)].iter().zip(own(nth)) {
            let place = next[bucket(key)];
            next[bucket(key)] = place + 1;
            // Keys that a caller lent might have changed since they were counted.
            assert!((place as usize) < len, "the counts cover the keys");
            let item = Item::from(rank(key)) << u32::BITS | position as Item;
            prefetch(
                items
                    .start
                    .wrapping_add(place as usize * size_of::<Item>() + 2 * CACHE_LINE),
            );
            // SAFETY: the counts give each key a place of its own, and the caller gave room for all.
            unsafe { items.start.cast::<Item>().add(place as usize).write(item) }
        }
    });
    starts
}

/// The keys of the items differ only in their low bits.
fn order_bucket(items: &mut [Item], low_bits: u32, counts: &mut Vec<u32>, sorted: &mut [i32], positions: &mut [u32]) {
    let digits = 1usize << low_bits;
    if digits > MOST_DIGITS_EACH * items.len() {
        items.sort_unstable();
        for ((&item, key), position) in items.iter().zip(sorted).zip(positions) {
            *key = key_of(item);
            *position = item as u32;
        }
        return;
    }
    // Writing the results in order first brings them into cache much sooner than scattered writes would.
    sorted.fill(0);
    positions.fill(0);
    let digit = |item: Item| (item >> u32::BITS) as usize & (digits - 1);
    counts.clear();
    counts.resize(digits, 0);
    let counts = &mut counts[..digits];
    items.iter().for_each(|&item| counts[digit(item)] += 1);
    counts
        .iter_mut()
        .fold(0, |total, count| total + std::mem::replace(count, total));
    for &item in &*items {
        let place = counts[digit(item)];
        counts[digit(item)] = place + 1;
        sorted[place as usize] = key_of(item);
        positions[place as usize] = item as u32;
    }
}
