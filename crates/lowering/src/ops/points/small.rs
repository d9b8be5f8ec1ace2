//! Many small clouds: each vertex takes some whole clouds, and works through them alone.

use std::ops::Range;

use zellige_kernels::points::{self, Buckets, NO_POINT, Shape};
use zellige_kernels::{Real, Scratch};

/// Cuts clouds into stretches of about equal `weight`: as few as keep each within `most`, and at least `wanted`.
pub fn stretches(clouds: usize, weight: impl Fn(usize) -> usize, wanted: usize, most: usize) -> Vec<Range<usize>> {
    let share = (0..clouds)
        .map(&weight)
        .sum::<usize>()
        .div_ceil(wanted)
        .clamp(1, most.max(1));
    let mut stretches = Vec::new();
    let mut first = 0;
    let mut held = 0;
    for cloud in 0..clouds {
        held += weight(cloud);
        if held >= share || cloud + 1 == clouds {
            stretches.push(std::mem::replace(&mut first, cloud + 1)..cloud + 1);
            held = 0;
        }
    }
    stretches
}

/// Room for the buckets of one cloud after another.
pub struct Packer {
    largest: Shape,
    geometry: Scratch,
    ids: Scratch,
}

impl Packer {
    pub fn new<T>(largest: Shape) -> Self {
        Self {
            largest,
            geometry: Scratch::of::<T>(largest.geometry()),
            ids: Scratch::of::<i32>(largest.ids()),
        }
    }

    /// `rows` are the rows that the points came from.
    pub fn pack<T: Real>(&mut self, points: &[T], rows: Range<usize>) -> Buckets<'_, T> {
        let shape = Shape {
            buckets: rows.len().div_ceil(self.largest.slots),
            ..self.largest
        };
        let geometry = &mut self.geometry.elements()[..shape.geometry()];
        points::pack(points, shape, geometry);
        let ids = &mut self.ids.elements()[..shape.ids()];
        ids.iter_mut()
            .zip(rows.map(|row| row as i32).chain(std::iter::repeat(NO_POINT)))
            .for_each(|(id, row)| *id = row);
        Buckets { shape, geometry, ids }
    }
}
