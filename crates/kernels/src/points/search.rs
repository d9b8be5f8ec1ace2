//! The nearest points to a query.

use std::hint::select_unpredictable;

use num_traits::Bounded;
use zellige_data::vectorized;

use super::{BUCKET, Buckets, GROUP, NO_POINT};
use crate::lanes::lanes_where;
use crate::number::Real;

/// A longer list of neighbours is searched, not stepped through.
const SHORT_LIST: usize = 32;

vectorized! {
    wide:

    /// Merges the points nearest to `query` into the sorted list `nearest`, visiting the nearest boxes first.
    /// Only entries above `floor` count. `gaps` has room for each box. Returns how many buckets were visited, and how many points entered the list.
    pub fn search<T: Real>(
        buckets: Buckets<'_, T>,
        query: &[T],
        nearest: &mut [T::Ranked],
        floor: Option<T::Ranked>,
        gaps: &mut [T],
    ) -> (usize, usize) {
        match (buckets.shape.slots, query) {
            (BUCKET, &[x, y, z]) => search_in::<T, BUCKET, GROUP>(buckets, &[x, y, z], nearest, floor, gaps),
            (BUCKET, _) => search_in::<T, BUCKET, GROUP>(buckets, query, nearest, floor, gaps),
            _ => search_in::<T, 1, 1>(buckets, query, nearest, floor, gaps),
        }
    }
}

#[inline(always)]
fn search_in<T: Real, const SLOTS: usize, const N: usize>(
    buckets: Buckets<'_, T>,
    query: &[T],
    nearest: &mut [T::Ranked],
    floor: Option<T::Ranked>,
    gaps: &mut [T],
) -> (usize, usize) {
    let gaps = &mut gaps[..buckets.shape.inner_boxes()];
    for (group, gaps) in gaps.as_chunks_mut::<N>().0.iter_mut().enumerate() {
        *gaps = buckets.box_gaps(group, query);
    }
    let gaps: &mut [T::Order] = bytemuck::cast_slice_mut(gaps);
    gaps[buckets.shape.buckets..].fill(T::Order::max_value());
    let (last, mut visited, mut inserted) = (nearest.len() - 1, 0, 0);
    loop {
        let (reach, last_id) = T::unranked(nearest[last]);
        let mut gap = T::Order::max_value();
        for &other in &*gaps {
            gap = gap.min(other);
        }
        if gap > reach.order() {
            return (visited, inserted);
        }
        let bucket = position(gaps, gap);
        gaps[bucket] = T::Order::max_value();
        visited += 1;
        let (distances, ids) = (
            buckets.distances::<SLOTS>(bucket, query),
            &buckets.ids[bucket * SLOTS..][..SLOTS],
        );
        let bound = if reach == T::HIGHEST && floor.is_none() && ids[SLOTS - 1] != NO_POINT {
            bound_on_nearest(&distances, last + 1)
        } else {
            reach
        };
        for slot in lanes_where::<SLOTS>(
            #[inline(always)]
            |slot| {
                let beats_last = (distances[slot] < reach) | ((ids[slot] as u32) < last_id);
                (distances[slot] <= bound) & beats_last & (ids[slot] != NO_POINT)
            },
        ) {
            let entry = distances[slot].ranked(ids[slot] as u32);
            if floor.is_none_or(|floor| entry > floor) {
                inserted += usize::from(entry < nearest[last]);
                insert(nearest, entry);
            }
        }
    }
}

/// The `k`-th least distance, or the greatest. Finding it without branches saves most insertions in an empty list.
#[inline(always)]
fn bound_on_nearest<T: Real, const SLOTS: usize>(distances: &[T; SLOTS], k: usize) -> T {
    let mut nearer = [0u32; SLOTS];
    for &other in distances {
        for slot in 0..SLOTS {
            nearer[slot] += u32::from(other < distances[slot]);
        }
    }
    let mut bound = T::ZERO.order();
    for slot in 0..SLOTS {
        bound = bound.max(
            if nearer[slot] < k as u32 {
                distances[slot]
            } else {
                T::ZERO
            }
            .order(),
        );
    }
    bytemuck::cast(bound)
}

/// Puts an entry in a sorted list, unless it would come after the last.
#[inline(always)]
fn insert<R: Ord + Copy>(list: &mut [R], mut entry: R) {
    if list.len() > SHORT_LIST {
        let last = list.len() - 1;
        if entry < list[last] {
            let place = list.partition_point(|&other| other < entry);
            list.copy_within(place..last, place + 1);
            list[place] = entry;
        }
        return;
    }
    // Passing over the whole list is quicker than a branch that cannot be predicted.
    for own in list {
        let is_nearer = entry < *own;
        (*own, entry) = (
            select_unpredictable(is_nearer, entry, *own),
            select_unpredictable(is_nearer, *own, entry),
        );
    }
}

/// The first position of a value that is there, found without branches.
#[inline(always)]
fn position<T: PartialEq + Copy>(values: &[T], wanted: T) -> usize {
    let mut found = u32::MAX;
    for (position, &value) in values.iter().enumerate() {
        found = found.min(if value == wanted { position as u32 } else { u32::MAX });
    }
    found as usize
}
