//! Searches over points that are packed into buckets with bounding boxes.
//!
//! A distance is the sum of squared differences in axis order, without fused multiply-add. The distance to a box
//! takes the same steps, which never decrease, so it is no more than that to any point inside, to the last bit.

use num_traits::Bounded;
use zellige_data::vectorized;

use crate::lanes::lanes_where;
use crate::number::Real;

const LANES: usize = 16;
/// A longer list of neighbours is searched, not stepped through.
const SHORT_LIST: usize = 32;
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

    /// Where one side of a bucket's box lies among the boxes.
    fn box_side(self, bucket: usize, side: usize) -> usize {
        let lanes = if self.slots == BUCKET { LANES } else { 1 };
        (bucket / lanes * 2 * self.dims + side) * lanes + bucket % lanes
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
    /// Coordinates as `[bucket][axis][slot]`, and then the boxes as `[group][axis][low, high][lane]`.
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
                boxes[shape.box_side(bucket, 2 * axis)] = low;
                boxes[shape.box_side(bucket, 2 * axis + 1)] = high;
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
        match (buckets.shape.slots, point) {
            (BUCKET, &[x, y, z]) => pick_in::<T, BUCKET, LANES>(buckets, state, &[x, y, z], id),
            (BUCKET, _) => pick_in::<T, BUCKET, LANES>(buckets, state, point, id),
            _ => pick_in::<T, 1, 1>(buckets, state, point, id),
        }
    }

    /// Writes the record of the point that is farthest from every pick.
    pub fn propose<T: Real>(buckets: Buckets<'_, T>, state: &Sampling<'_, T>, record: &mut [T]) {
        let (bucket, distance, slot) = match buckets.shape.slots {
            BUCKET => farthest_point::<T, BUCKET, LANES>(buckets, state),
            _ => farthest_point::<T, 1, 1>(buckets, state),
        };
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

/// Its bucket, distance and slot.
#[inline(always)]
fn farthest_point<T: Real, const SLOTS: usize, const N: usize>(
    buckets: Buckets<'_, T>,
    state: &Sampling<'_, T>,
) -> (usize, T, usize) {
    let (groups, ids) = (state.farthest.as_chunks::<N>().0, state.farthest_ids.as_chunks::<N>().0);
    let mut most = [-T::ONE; N];
    for group in groups {
        for lane in 0..N {
            most[lane] = if group[lane] > most[lane] { group[lane] } else { most[lane] };
        }
    }
    let distance: T = bytemuck::cast(most.iter().fold(T::Order::min_value(), |most, lane| most.max(lane.order())));
    let (mut lowest, mut bucket) = (u32::MAX, 0);
    for (nth, (group, ids)) in groups.iter().zip(ids).enumerate() {
        for lane in lanes_where::<N>(
            #[inline(always)]
            |lane| group[lane] == distance,
        ) {
            (lowest, bucket) = (lowest, bucket).min((ids[lane] as u32, nth * N + lane));
        }
    }
    let own = &buckets.ids.as_chunks::<SLOTS>().0[bucket];
    (
        bucket,
        distance,
        lanes_where::<SLOTS>(
            #[inline(always)]
            |slot| own[slot] as u32 == lowest,
        )
        .next()
        .unwrap_or(0),
    )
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

    /// The box around all points, as `[low, high]` for each axis.
    pub fn bounds(self, bounds: &mut [T]) {
        let boxes = &self.geometry[self.shape.ids() * self.shape.dims..];
        for (side, bound) in bounds.iter_mut().enumerate() {
            let sides = (0..self.shape.buckets).map(|bucket| boxes[self.shape.box_side(bucket, side)]);
            *bound = sides.reduce(if side % 2 == 0 { T::least } else { T::greatest }).unwrap_or(T::ZERO);
        }
    }

    /// The distances from a point to each group of `N` boxes.
    #[inline(always)]
    fn box_gaps<const N: usize>(self, point: &[T]) -> impl Iterator<Item = [T; N]> {
        let sides = self.geometry[self.shape.ids() * point.len()..].as_chunks::<N>().0.as_chunks::<2>().0;
        sides.chunks_exact(point.len()).map(
            #[inline(always)]
            move |group| {
                let mut gaps = [T::ZERO; N];
                for ([low, high], &x) in group.iter().zip(point) {
                    for lane in 0..N {
                        gaps[lane] = gaps[lane] + squared_gap(low[lane], high[lane], x);
                    }
                }
                gaps
            },
        )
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
    let mut all_gaps = buckets.box_gaps::<N>(point);
    for (group, (farthest, farthest_ids)) in groups.enumerate() {
        let Some(gaps) = all_gaps.next() else { break };
        let (limits, owners) = (*farthest, *farthest_ids);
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
    for (group, own) in buckets.box_gaps::<N>(query).enumerate() {
        gaps[group * N..][..N].copy_from_slice(&own);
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
        let (distances, ids) = (buckets.distances::<SLOTS>(bucket, query), &buckets.ids[bucket * SLOTS..][..SLOTS]);
        let bound = if reach == T::HIGHEST && ids[SLOTS - 1] != NO_POINT {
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
    let mut place = list.len() - 1;
    if place > SHORT_LIST {
        let start = list.partition_point(|&other| other < entry);
        list.copy_within(start..place, start + 1);
        place = start;
    }
    while place > 0 && entry < list[place - 1] {
        list[place] = list[place - 1];
        place -= 1;
    }
    list[place] = entry;
}

/// The id and coordinates of the farthest of some candidates, and among those of the one with the lowest id.
#[inline]
pub fn winner<T: Real>(records: &[T], dims: usize) -> (i32, &[T]) {
    let (mut best, mut most, mut rest) = (records, T::ZERO.ranked(0), records);
    while let Some(((&[id, distance], _), later)) = rest.split_first_chunk().zip(rest.get(dims + 2..)) {
        let rank = distance.ranked(id.held() as u32);
        (best, most) = std::hint::select_unpredictable(rank > most, (rest, rank), (best, most));
        rest = later;
    }
    (!T::unranked(most).1 as i32, &best[2..][..dims])
}
