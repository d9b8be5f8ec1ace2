//! Farthest point sampling. A pick can only change the points of a box that is nearer than its farthest point.

use num_traits::Bounded;
use zellige_data::vectorized;

use super::{BUCKET, Buckets, GROUP, NO_POINT, Shape};
use crate::fold::block;
use crate::lanes::lanes_where;
use crate::number::Real;

/// The sampling state of some buckets. A point that is picked, or is no point, has distance -1.
pub struct Sampling<'a, T> {
    /// Each slot's distance to the nearest pick.
    pub distances: &'a mut [T],
    /// For each box, the greatest of those.
    pub farthest: &'a mut [T],
    /// For each box, the lowest id with that distance.
    pub farthest_ids: &'a mut [i32],
}

/// The work that one pick took.
#[derive(Clone, Copy, Debug, Default)]
pub struct Visits {
    /// The boxes that were tested.
    pub boxes: usize,
    /// The buckets that were updated.
    pub buckets: usize,
}

vectorized! {
    wide:

    /// Starts with every point infinitely far from any pick.
    pub fn begin<T: Real>(buckets: Buckets<'_, T>, state: &mut Sampling<'_, T>) {
        for (distance, &id) in state.distances.iter_mut().zip(buckets.ids) {
            *distance = if id == NO_POINT { -T::ONE } else { T::HIGHEST };
        }
        state.farthest.fill(-T::ONE);
        state.farthest_ids.fill(NO_POINT);
        let shape = buckets.shape;
        for (bucket, (distances, ids)) in state
            .distances
            .chunks(shape.slots)
            .zip(buckets.ids.chunks(shape.slots))
            .enumerate()
        {
            (state.farthest[bucket], state.farthest_ids[bucket]) = greatest(distances, ids);
        }
        for group in (0..shape.inner_boxes() / GROUP).take(shape.outer_boxes()) {
            state.refresh_outer::<GROUP>(shape, group);
        }
    }

    /// Takes a new pick into account.
    pub fn pick<T: Real>(buckets: Buckets<'_, T>, state: &mut Sampling<'_, T>, point: &[T], id: i32) -> Visits {
        match (buckets.shape.slots, point) {
            (BUCKET, &[x, y, z]) => pick_in::<T, BUCKET, GROUP>(buckets, state, &[x, y, z], id),
            (BUCKET, _) => pick_in::<T, BUCKET, GROUP>(buckets, state, point, id),
            _ => pick_in::<T, 1, 1>(buckets, state, point, id),
        }
    }

    /// Writes the record of the point that is farthest from every pick, and returns its position among the slots.
    pub fn propose<T: Real>(buckets: Buckets<'_, T>, state: &Sampling<'_, T>, record: &mut [T]) -> usize {
        let (bucket, slot, distance) = match buckets.shape.slots {
            BUCKET => farthest_point::<T, BUCKET, GROUP>(buckets, state),
            _ => farthest_point::<T, 1, 1>(buckets, state),
        };
        buckets.describe(Some((bucket, slot)).filter(|_| distance >= T::ZERO), distance, record);
        bucket * buckets.shape.slots + slot
    }
}

/// The greatest distance, and the lowest id that has it.
#[inline(always)]
fn greatest<T: Real>(distances: &[T], ids: &[i32]) -> (T, i32) {
    let mut most = T::Order::min_value();
    for distance in distances {
        most = most.max(distance.order());
    }
    let mut lowest = u32::MAX;
    for (distance, &id) in distances.iter().zip(ids) {
        lowest = lowest.min(if distance.order() == most { id as u32 } else { u32::MAX });
    }
    (bytemuck::cast(most), lowest as i32)
}

impl<T: Real> Sampling<'_, T> {
    #[inline(always)]
    fn refresh_outer<const N: usize>(&mut self, shape: Shape, group: usize) {
        let (outer, ids) = (
            shape.inner_boxes() + group,
            block::<i32, N>(self.farthest_ids, group * N),
        );
        (self.farthest[outer], self.farthest_ids[outer]) = greatest(block::<T, N>(self.farthest, group * N), ids);
    }

    /// The boxes of a group that a pick may change, or that it came from.
    #[inline(always)]
    fn reached<const N: usize>(&self, group: usize, gaps: [T; N], id: i32) -> impl Iterator<Item = usize> + use<T, N> {
        let (limits, owners) = (
            *block::<T, N>(self.farthest, group * N),
            *block::<i32, N>(self.farthest_ids, group * N),
        );
        lanes_where::<N>(
            #[inline(always)]
            move |lane| (gaps[lane] < limits[lane]) | (owners[lane] == id),
        )
    }
}

#[inline(always)]
fn pick_in<T: Real, const SLOTS: usize, const N: usize>(
    buckets: Buckets<'_, T>,
    state: &mut Sampling<'_, T>,
    point: &[T],
    id: i32,
) -> Visits {
    let (shape, inner_groups) = (buckets.shape, buckets.shape.inner_boxes() / N);
    let mut visits = Visits {
        boxes: shape.outer_boxes(),
        buckets: 0,
    };
    if shape.outer_boxes() == 0 {
        for group in 0..inner_groups {
            update_group::<T, SLOTS, N>(buckets, state, group, (point, id), &mut visits);
        }
    }
    for outer in 0..shape.outer_boxes() / N {
        for lane in state.reached::<N>(inner_groups + outer, buckets.box_gaps(inner_groups + outer, point), id) {
            if update_group::<T, SLOTS, N>(buckets, state, outer * N + lane, (point, id), &mut visits) {
                state.refresh_outer::<N>(shape, outer * N + lane);
            }
        }
    }
    visits
}

/// Returns whether any of the group's buckets was reached.
#[inline(always)]
fn update_group<T: Real, const SLOTS: usize, const N: usize>(
    buckets: Buckets<'_, T>,
    state: &mut Sampling<'_, T>,
    group: usize,
    (point, id): (&[T], i32),
    visits: &mut Visits,
) -> bool {
    let before = visits.buckets;
    for bucket in state
        .reached::<N>(group, buckets.box_gaps(group, point), id)
        .map(|lane| group * N + lane)
    {
        let mut updated = buckets.distances::<SLOTS>(bucket, point);
        let (distances, ids) = (
            &mut state.distances[bucket * SLOTS..][..SLOTS],
            block::<i32, SLOTS>(buckets.ids, bucket * SLOTS),
        );
        for slot in 0..SLOTS {
            let nearer = if updated[slot] < distances[slot] {
                updated[slot]
            } else {
                distances[slot]
            };
            updated[slot] = if ids[slot] == id { -T::ONE } else { nearer };
        }
        distances.copy_from_slice(&updated);
        (state.farthest[bucket], state.farthest_ids[bucket]) = greatest(&updated, ids);
        visits.buckets += 1;
    }
    visits.boxes += N;
    visits.buckets > before
}

/// Its bucket, slot and distance.
#[inline(always)]
fn farthest_point<T: Real, const SLOTS: usize, const N: usize>(
    buckets: Buckets<'_, T>,
    state: &Sampling<'_, T>,
) -> (usize, usize, T) {
    let first = if buckets.shape.outer_boxes() == 0 {
        0
    } else {
        buckets.shape.inner_boxes()
    };
    let groups = state.farthest[first..]
        .as_chunks::<N>()
        .0
        .iter()
        .zip(state.farthest_ids[first..].as_chunks::<N>().0);
    let (mut distance, mut id, mut found) = (T::LOWEST, NO_POINT, 0);
    for (group, (distances, ids)) in groups.enumerate() {
        let (own, own_id) = greatest(distances, ids);
        if own > distance || own == distance && (own_id as u32) < id as u32 {
            (distance, id, found) = (own, own_id, group * N + lane_of(ids, own_id));
        }
    }
    let bucket = if first == 0 {
        found
    } else {
        found * N + lane_of(block::<i32, N>(state.farthest_ids, found * N), id)
    };
    (
        bucket,
        lane_of(block::<i32, SLOTS>(buckets.ids, bucket * SLOTS), id),
        distance,
    )
}

#[inline(always)]
fn lane_of<const N: usize>(ids: &[i32; N], id: i32) -> usize {
    lanes_where::<N>(
        #[inline(always)]
        |lane| ids[lane] == id,
    )
    .next()
    .unwrap_or(0)
}

impl<T: Real> Buckets<'_, T> {
    /// Writes the record of the point in a (bucket, slot), or of none: `[!id, distance, coordinates...]`.
    #[inline(always)]
    pub fn describe(self, place: Option<(usize, usize)>, distance: T, record: &mut [T]) {
        let (Shape { dims, slots, .. }, (bucket, slot)) = (self.shape, place.unwrap_or((0, 0)));
        record[0] = T::holding(!place.map_or(NO_POINT, |_| self.ids[bucket * slots + slot]));
        record[1] = place.map_or(T::ZERO, |_| distance);
        for (axis, coordinate) in record[2..].iter_mut().enumerate() {
            *coordinate = self.geometry[(bucket * dims + axis) * slots + slot];
        }
    }
}

/// The position and id of the farthest of some candidates, and among those of the one with the lowest id.
#[inline]
pub fn winner<T: Real>(records: &[T], record: usize) -> (usize, i32) {
    /// The best of this many is found apart, so that few comparisons wait for the one before.
    const TOGETHER: usize = 8;
    let rank = |own: &[T]| own[1].ranked(own[0].held() as u32);
    let (mut first, mut most) = (0, T::ZERO.ranked(0));
    let mut groups = records.chunks_exact(TOGETHER * record);
    for (nth, group) in groups.by_ref().enumerate() {
        let own = (1..TOGETHER).fold(rank(group), |most, nth| most.max(rank(&group[nth * record..])));
        (first, most) = std::hint::select_unpredictable(own > most, (nth * TOGETHER, own), (first, most));
    }
    let rest = (records.len() - groups.remainder().len()) / record;
    let (mut best, mut most) = (0, T::ZERO.ranked(0));
    for nth in (first..rest.min(first + TOGETHER)).chain(rest..records.len() / record) {
        let own = rank(&records[nth * record..]);
        (best, most) = std::hint::select_unpredictable(own > most, (nth, own), (best, most));
    }
    (best, !T::unranked(most).1 as i32)
}
