//! Searches over points that are packed into buckets with bounding boxes.
//!
//! A distance is the sum of squared differences in axis order, without fused multiply-add. The distance to a box
//! takes the same steps, which never decrease, so it is no more than that to any point inside, to the last bit.

use num_traits::Bounded;
use zellige_data::vectorized;

use crate::lanes::lanes_where;
use crate::number::Real;

const LANES: usize = 16;
/// The most points in a bucket.
pub const BUCKET: usize = 64;
/// The id of a slot that holds no point. It sorts after every other.
pub const NO_POINT: i32 = -1;

/// The sizes of some packed points.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The coordinates of a point.
    pub dims: usize,
    /// The slots in a bucket: [`BUCKET`] or 1.
    pub slots: usize,
    /// The buckets.
    pub buckets: usize,
}

impl Shape {
    /// The buckets, rounded up to whole vectors unless memory is too short for full buckets.
    pub fn boxes(self) -> usize {
        if self.slots == BUCKET { self.buckets.next_multiple_of(LANES) } else { self.buckets }
    }

    /// The length of [`Buckets::ids`].
    pub fn ids(self) -> usize {
        self.buckets * self.slots
    }

    /// The length of [`Buckets::geometry`].
    pub fn geometry(self) -> usize {
        (self.ids() + 2 * self.boxes()) * self.dims
    }
}

/// Packed points.
#[derive(Clone, Copy, Debug)]
pub struct Buckets<'a, T> {
    /// The sizes.
    pub shape: Shape,
    /// Coordinates as `[bucket][axis][slot]`, and then the boxes as `[axis][low, high][bucket]`.
    pub geometry: &'a [T],
    /// The row that each slot came from.
    pub ids: &'a [i32],
}

/// The sampling state of some buckets. A point that is picked, or is no point, has distance -1.
pub struct Sampling<'a, T> {
    /// Each slot's distance to the nearest pick.
    pub distances: &'a mut [T],
    /// For each box, the greatest of those.
    pub farthest: &'a mut [T],
    /// For each box, the lowest id with that distance.
    pub farthest_ids: &'a mut [i32],
}

vectorized! {
    /// Fills `geometry` from rows of points. The last bucket's spare slots repeat the last point.
    pub fn pack<T: Real>(points: &[T], shape: Shape, geometry: &mut [T]) {
        let Shape { dims, slots, .. } = shape;
        let (coordinates, boxes) = geometry.split_at_mut(shape.ids() * dims);
        boxes.fill(T::HIGHEST);
        for (bucket, (points, coordinates)) in points.chunks(slots * dims).zip(coordinates.chunks_mut(slots * dims)).enumerate() {
            for (axis, along) in coordinates.chunks_mut(slots).enumerate() {
                let (mut low, mut high) = (points[axis], points[axis]);
                for (slot, coordinate) in along.iter_mut().enumerate() {
                    *coordinate = points[(slot * dims).min(points.len() - dims) + axis];
                    low = if *coordinate < low { *coordinate } else { low };
                    high = if *coordinate > high { *coordinate } else { high };
                }
                boxes[2 * axis * shape.boxes() + bucket] = low;
                boxes[(2 * axis + 1) * shape.boxes() + bucket] = high;
            }
        }
    }

    /// Starts with every point infinitely far from any pick.
    pub fn begin<T: Real>(buckets: Buckets<'_, T>, state: &mut Sampling<'_, T>) {
        for (distance, &id) in state.distances.iter_mut().zip(buckets.ids) {
            *distance = if id == NO_POINT { -T::ONE } else { T::HIGHEST };
        }
        state.farthest.fill(-T::ONE);
        state.farthest_ids.fill(NO_POINT);
        let slots = buckets.shape.slots;
        for (bucket, (distances, ids)) in state.distances.chunks(slots).zip(buckets.ids.chunks(slots)).enumerate() {
            (state.farthest[bucket], state.farthest_ids[bucket]) = greatest(distances, ids);
        }
    }

    /// Takes a new pick into account, and returns how many buckets it could reach.
    pub fn pick<T: Real>(buckets: Buckets<'_, T>, state: &mut Sampling<'_, T>, point: &[T], id: i32) -> usize {
        if buckets.shape.slots == BUCKET { pick_in::<T, BUCKET, LANES>(buckets, state, point, id) } else { pick_in::<T, 1, 1>(buckets, state, point, id) }
    }

    /// Writes the record of the point that is farthest from every pick.
    pub fn propose<T: Real>(buckets: Buckets<'_, T>, state: &Sampling<'_, T>, record: &mut [T]) {
        let (distance, id) = greatest(state.farthest, state.farthest_ids);
        let (bucket, slots) = (position(&state.farthest_ids[..buckets.shape.buckets], id), buckets.shape.slots);
        let slot = position(&buckets.ids[bucket * slots..][..slots], id);
        buckets.describe(Some((bucket, slot)).filter(|_| distance >= T::ZERO), distance, record);
    }

    /// Merges the points nearest to `query` into the sorted list `nearest`, visiting the nearest boxes first.
    /// `gaps` has room for each box. Returns how many buckets were visited, and how many points entered the list.
    pub fn search<T: Real>(buckets: Buckets<'_, T>, query: &[T], nearest: &mut [T::Ranked], gaps: &mut [T]) -> (usize, usize) {
        if buckets.shape.slots == BUCKET { search_in::<T, BUCKET, LANES>(buckets, query, nearest, gaps) } else { search_in::<T, 1, 1>(buckets, query, nearest, gaps) }
    }
}

/// The distance from a point to a box whose `[low, high]` on each axis follow one another.
#[inline(always)]
pub fn gap_to_box<T: Real>(bounds: &[T], point: &[T]) -> T {
    bounds.chunks_exact(2).zip(point).fold(T::ZERO, |sum, (side, &x)| sum + squared_gap(side[0], side[1], x))
}

#[inline(always)]
fn squared_gap<T: Real>(low: T, high: T, x: T) -> T {
    let inside = if x < low { low } else { x };
    let inside = if inside > high { high } else { inside };
    (inside - x) * (inside - x)
}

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

/// The last position of a value, or 0, found without branches.
#[inline(always)]
fn position<T: PartialEq + Copy>(values: &[T], wanted: T) -> usize {
    let mut found = 0;
    for (position, &value) in values.iter().enumerate() {
        found = found.max(if value == wanted { position as u32 } else { 0 });
    }
    found as usize
}

impl<T: Real> Buckets<'_, T> {
    /// Writes the record of the point in a (bucket, slot), or of none: `[distance, id, coordinates...]`.
    #[inline(always)]
    pub fn describe(self, place: Option<(usize, usize)>, distance: T, record: &mut [T]) {
        let (Shape { dims, slots, .. }, (bucket, slot)) = (self.shape, place.unwrap_or((0, 0)));
        record[0] = place.map_or(T::ZERO, |_| distance);
        record[1] = T::holding(place.map_or(NO_POINT, |_| self.ids[bucket * slots + slot]));
        for (axis, coordinate) in record[2..].iter_mut().enumerate() {
            *coordinate = self.geometry[(bucket * dims + axis) * slots + slot];
        }
    }

    /// The box around all points, as `[low, high]` for each axis.
    pub fn bounds(self, bounds: &mut [T]) {
        let sides = self.geometry[self.shape.ids() * self.shape.dims..].chunks(self.shape.boxes());
        for (nth, (bound, side)) in bounds.iter_mut().zip(sides).enumerate() {
            *bound =
                side[..self.shape.buckets].iter().copied().fold(side[0], if nth % 2 == 0 { T::min } else { T::max });
        }
    }

    #[inline(always)]
    fn box_gaps<const N: usize>(self, first: usize, point: &[T]) -> [T; N] {
        let (boxes, mut at) = (self.shape.boxes(), self.shape.ids() * self.shape.dims + first);
        let mut gaps = [T::ZERO; N];
        for &x in point {
            let (low, high) = (&self.geometry[at..][..N], &self.geometry[at + boxes..][..N]);
            for lane in 0..N {
                gaps[lane] = gaps[lane] + squared_gap(low[lane], high[lane], x);
            }
            at += 2 * boxes;
        }
        gaps
    }

    #[inline(always)]
    fn distances<const SLOTS: usize>(self, bucket: usize, point: &[T]) -> [T; SLOTS] {
        let mut distances = [T::ZERO; SLOTS];
        for (along, &x) in self.geometry[bucket * point.len() * SLOTS..].as_chunks::<SLOTS>().0.iter().zip(point) {
            for slot in 0..SLOTS {
                distances[slot] = distances[slot] + (along[slot] - x) * (along[slot] - x);
            }
        }
        distances
    }
}

#[inline(always)]
fn pick_in<T: Real, const SLOTS: usize, const N: usize>(
    buckets: Buckets<'_, T>,
    state: &mut Sampling<'_, T>,
    point: &[T],
    id: i32,
) -> usize {
    let mut reached = 0;
    let groups = state.farthest.as_chunks_mut::<N>().0.iter_mut().zip(state.farthest_ids.as_chunks_mut::<N>().0);
    for (group, (farthest, farthest_ids)) in groups.enumerate() {
        let (gaps, limits, owners) = (buckets.box_gaps::<N>(group * N, point), *farthest, *farthest_ids);
        for lane in lanes_where::<N>(
            #[inline(always)]
            move |lane| (gaps[lane] < limits[lane]) | (owners[lane] == id),
        ) {
            let bucket = group * N + lane;
            let new = buckets.distances::<SLOTS>(bucket, point);
            let (distances, ids) =
                (&mut state.distances[bucket * SLOTS..][..SLOTS], &buckets.ids[bucket * SLOTS..][..SLOTS]);
            let mut updated = [T::ZERO; SLOTS];
            for slot in 0..SLOTS {
                let nearer = if new[slot] < distances[slot] { new[slot] } else { distances[slot] };
                updated[slot] = if ids[slot] == id { -T::ONE } else { nearer };
            }
            distances.copy_from_slice(&updated);
            (farthest[lane], farthest_ids[lane]) = greatest(&updated, ids);
            reached += 1;
        }
    }
    reached
}

#[inline(always)]
fn search_in<T: Real, const SLOTS: usize, const N: usize>(
    buckets: Buckets<'_, T>,
    query: &[T],
    nearest: &mut [T::Ranked],
    gaps: &mut [T],
) -> (usize, usize) {
    let gaps = &mut gaps[..buckets.shape.boxes()];
    for (group, gaps) in gaps.as_chunks_mut::<N>().0.iter_mut().enumerate() {
        *gaps = buckets.box_gaps(group * N, query);
    }
    let gaps: &mut [T::Order] = bytemuck::cast_slice_mut(gaps);
    gaps[buckets.shape.buckets..].fill(T::Order::max_value());
    let (last, mut visited, mut inserted) = (nearest.len() - 1, 0, 0);
    loop {
        let reach = T::unranked(nearest[last]).0;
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
        let (distances, ids) = (buckets.distances::<SLOTS>(bucket, query), &buckets.ids[bucket * SLOTS..][..SLOTS]);
        let reach = if reach == T::HIGHEST && ids[SLOTS - 1] != NO_POINT {
            bound_on_nearest(&distances, last + 1)
        } else {
            reach
        };
        for slot in lanes_where::<SLOTS>(
            #[inline(always)]
            |slot| (distances[slot] <= reach) & (ids[slot] != NO_POINT),
        ) {
            let entry = distances[slot].ranked(ids[slot] as u32);
            if entry < nearest[last] {
                insert(nearest, entry);
                inserted += 1;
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
        bound = bound.max(if nearer[slot] < k as u32 { distances[slot] } else { T::ZERO }.order());
    }
    bytemuck::cast(bound)
}

/// Puts an entry in a sorted list, whose last entry it beats.
#[inline(always)]
fn insert<R: Ord + Copy>(list: &mut [R], entry: R) {
    // Passing through a short list costs less than the branch that would stop early.
    if list.len() > 32 {
        let start = list.partition_point(|&other| other < entry);
        list.copy_within(start..list.len() - 1, start + 1);
        list[start] = entry;
        return;
    }
    let mut before = entry.min(list[0]);
    for place in list {
        (*place, before) = (entry.max(before).min(*place), *place);
    }
}

/// The id and coordinates of the farthest of some candidates, and among those of the one with the lowest id.
#[inline]
pub fn winner<T: Real>(records: &[T], dims: usize) -> (i32, &[T]) {
    let (mut best, mut most) = (0, T::ZERO.ranked(0));
    for (nth, record) in records.chunks_exact(dims + 2).enumerate() {
        let rank = record[0].ranked(!record[1].held() as u32);
        (best, most) = std::hint::select_unpredictable(rank > most, (nth, rank), (best, most));
    }
    (!T::unranked(most).1 as i32, &records[best * (dims + 2) + 2..][..dims])
}
