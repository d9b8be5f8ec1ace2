//! Points that are packed into buckets with bounding boxes, and the searches over them.
//!
//! A distance is the sum of squared differences in axis order, without fused multiply-add. The distance to a box
//! takes the same steps, which never decrease, so it is no more than that to any point inside, to the last bit.

mod sampling;
mod search;

pub use sampling::{Sampling, Visits, begin, pick, propose, winner};
pub use search::search;
use zellige_data::vectorized;

use crate::number::Real;

/// The boxes that are tested at once.
pub const GROUP: usize = 16;
/// The most points in a bucket.
pub const BUCKET: usize = 64;
/// The id of a slot that holds no point. It sorts after every other.
pub const NO_POINT: i32 = -1;

/// The sizes of some packed points.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// The coordinates of a point.
    pub dims: usize,
    /// The slots in a bucket: [`BUCKET`], or 1 if memory is short.
    pub slots: usize,
    /// The buckets.
    pub buckets: usize,
}

impl Shape {
    /// The boxes around single buckets, in whole groups.
    #[inline(always)]
    pub fn inner_boxes(self) -> usize {
        if self.slots == BUCKET {
            self.buckets.next_multiple_of(GROUP)
        } else {
            self.buckets
        }
    }

    /// The boxes around groups of buckets. A few groups are quicker to test without them.
    #[inline(always)]
    pub fn outer_boxes(self) -> usize {
        let has_many = self.slots == BUCKET && self.buckets > 2 * GROUP;
        if has_many {
            self.buckets.div_ceil(GROUP).next_multiple_of(GROUP)
        } else {
            0
        }
    }

    /// The inner boxes and then the outer ones.
    #[inline(always)]
    pub fn boxes(self) -> usize {
        self.inner_boxes() + self.outer_boxes()
    }

    /// Where one side of a box lies in the geometry. A single point is its own box.
    fn box_side(self, nth: usize, side: usize) -> usize {
        match self.slots {
            BUCKET => self.ids() * self.dims + (nth / GROUP * 2 * self.dims + side) * GROUP + nth % GROUP,
            _ => nth * self.dims + side / 2,
        }
    }

    /// The length of [`Buckets::ids`].
    #[inline(always)]
    pub fn ids(self) -> usize {
        self.buckets * self.slots
    }

    /// The length of [`Buckets::geometry`].
    pub fn geometry(self) -> usize {
        (self.ids() + if self.slots == BUCKET { 2 * self.boxes() } else { 0 }) * self.dims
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

vectorized! {
    /// Fills `geometry` from rows of points. The last bucket's spare slots repeat the last point.
    pub fn pack<T: Real>(points: &[T], shape: Shape, geometry: &mut [T]) {
        let Shape { dims, slots, .. } = shape;
        geometry[shape.ids() * dims..].fill(T::HIGHEST);
        for (bucket, points) in points.chunks(slots * dims).enumerate() {
            for axis in 0..dims {
                let (mut low, mut high) = (points[axis], points[axis]);
                for (slot, coordinate) in geometry[(bucket * dims + axis) * slots..][..slots]
                    .iter_mut()
                    .enumerate()
                {
                    *coordinate = points[(slot * dims).min(points.len() - dims) + axis];
                    low = if *coordinate < low { *coordinate } else { low };
                    high = if *coordinate > high { *coordinate } else { high };
                }
                geometry[shape.box_side(bucket, 2 * axis)] = low;
                geometry[shape.box_side(bucket, 2 * axis + 1)] = high;
            }
        }
        for first in (0..shape.buckets).step_by(GROUP).take(shape.outer_boxes()) {
            for side in 0..2 * dims {
                let outermost = outermost(geometry, shape, first..shape.buckets.min(first + GROUP), side);
                geometry[shape.box_side(shape.inner_boxes() + first / GROUP, side)] = outermost;
            }
        }
    }
}

/// One side of the box around some buckets.
fn outermost<T: Real>(geometry: &[T], shape: Shape, buckets: std::ops::Range<usize>, side: usize) -> T {
    let sides = buckets.map(|bucket| geometry[shape.box_side(bucket, side)]);
    sides
        .reduce(if side.is_multiple_of(2) { T::least } else { T::greatest })
        .unwrap_or(T::ZERO)
}

/// The distance from a point to a box whose `[low, high]` on each axis follow one another.
#[inline(always)]
pub fn gap_to_box<T: Real>(bounds: &[T], point: &[T]) -> T {
    bounds
        .chunks_exact(2)
        .zip(point)
        .fold(T::ZERO, |sum, (side, &x)| sum + squared_gap(side[0], side[1], x))
}

#[inline(always)]
fn squared_gap<T: Real>(low: T, high: T, x: T) -> T {
    let inside = if x < low { low } else { x };
    let inside = if inside > high { high } else { inside };
    (inside - x) * (inside - x)
}

impl<T: Real> Buckets<'_, T> {
    /// The box around all points, as `[low, high]` for each axis.
    pub fn bounds(self, bounds: &mut [T]) {
        for (side, bound) in bounds.iter_mut().enumerate() {
            *bound = outermost(self.geometry, self.shape, 0..self.shape.buckets, side);
        }
    }

    /// The distances from a point to a group of `N` boxes.
    #[inline(always)]
    fn box_gaps<const N: usize>(self, group: usize, point: &[T]) -> [T; N] {
        if N == 1 {
            return self.distances(group, point);
        }
        let sides = &self.geometry[(self.shape.ids() + 2 * N * group) * point.len()..][..2 * N * point.len()];
        let mut gaps = [T::ZERO; N];
        for ([low, high], &x) in sides.as_chunks::<N>().0.as_chunks::<2>().0.iter().zip(point) {
            for lane in 0..N {
                gaps[lane] = gaps[lane] + squared_gap(low[lane], high[lane], x);
            }
        }
        gaps
    }

    #[inline(always)]
    fn distances<const SLOTS: usize>(self, bucket: usize, point: &[T]) -> [T; SLOTS] {
        let mut distances = [T::ZERO; SLOTS];
        let coordinates = &self.geometry[bucket * point.len() * SLOTS..][..point.len() * SLOTS];
        for (along, &x) in coordinates.as_chunks::<SLOTS>().0.iter().zip(point) {
            for slot in 0..SLOTS {
                distances[slot] = distances[slot] + (along[slot] - x) * (along[slot] - x);
            }
        }
        distances
    }
}
