//! Positions along a Hilbert curve, by Skilling's transform. Points that are near on it are near in space.

use std::cmp::Ordering;

use zellige_data::{Element, vectorized};

use crate::number::Real;

/// The curve runs through at most this many of the first axes.
pub const MAX_AXES: usize = 4;
const LANES: usize = 32;

/// The points of a cloud that [`extent`] needs.
pub const SAMPLES: usize = 128;
const STRETCHES: usize = 8;
/// A stretch reaches this many usual gaps past its outermost samples.
const MARGIN: i64 = 3;

/// For each of the curve's axes, the start and the length of the stretches where a cloud has points. The curve
/// skips what lies between them, so that outliers and far clusters do not use up its cells.
pub type Extent<T> = [[[T; 2]; STRETCHES]; MAX_AXES];

/// From up to [`SAMPLES`] points of `dims` coordinates. Axes that they lack get nothing.
pub fn extent<T: Real>(samples: &[T], dims: usize) -> Extent<T> {
    let mut extent = [[[T::ZERO; 2]; STRETCHES]; MAX_AXES];
    let by_value = |a: &T, b: &T| a.partial_cmp(b).unwrap_or(Ordering::Equal);
    for (axis, stretches) in extent.iter_mut().enumerate().take(dims) {
        let (mut along, mut gaps) = ([T::ZERO; SAMPLES], [T::ZERO; SAMPLES]);
        let along = &mut along[..samples.len() / dims];
        along
            .iter_mut()
            .zip(samples.chunks(dims))
            .for_each(|(x, point)| *x = point[axis]);
        along.sort_unstable_by(by_value);
        gaps.iter_mut()
            .zip(along.windows(2))
            .for_each(|(gap, pair)| *gap = pair[1] - pair[0]);
        // Fewer gaps than there are stretches can be wider than this one.
        let usual = *gaps.select_nth_unstable_by(SAMPLES - STRETCHES, by_value).1;
        // Points on a grid have few gaps at all.
        let narrowest = gaps
            .iter()
            .copied()
            .filter(|&gap| gap > T::ZERO)
            .reduce(T::min)
            .unwrap_or(T::ZERO);
        let margin = usual.max(narrowest) * T::from_i64(MARGIN);
        for (stretch, members) in stretches
            .iter_mut()
            .zip(along.chunk_by(|&a, &b| b - a <= margin + margin))
        {
            *stretch = [
                members[0] - margin,
                members[members.len() - 1] - members[0] + margin + margin,
            ];
        }
    }
    extent
}

vectorized! {
    /// Writes `prefix`, followed by `levels` bits for each axis of each point's position in a cube around `extent`.
    pub fn keys<T: Real>(points: &[T], dims: usize, extent: &Extent<T>, levels: u32, prefix: u32, keys: &mut [i32]) {
        let (axes, last_cell) = (dims.min(MAX_AXES), (1u32 << levels) - 1);
        let length = |stretches: &[[T; 2]; STRETCHES]| stretches.iter().fold(T::ZERO, |sum, stretch| sum + stretch[1]);
        let scale = T::from_i64(last_cell.into()) / extent.iter().map(length).fold(T::ZERO, T::greatest);
        for (points, keys) in points.chunks(LANES * dims).zip(keys.chunks_mut(LANES)) {
            let mut cells = [[0u32; LANES]; MAX_AXES];
            for axis in 0..axes {
                let (mut along, mut covered) = ([T::ZERO; LANES], [T::ZERO; LANES]);
                along
                    .iter_mut()
                    .zip(points.chunks_exact(dims))
                    .for_each(|(x, point)| *x = point[axis]);
                for &[start, length] in extent[axis].iter().take_while(|stretch| stretch[1] > T::ZERO) {
                    for lane in 0..LANES {
                        let inside = if along[lane] > start {
                            along[lane] - start
                        } else {
                            T::ZERO
                        };
                        covered[lane] = covered[lane] + if inside < length { inside } else { length };
                    }
                }
                for lane in 0..LANES {
                    cells[axis][lane] = (Element::to_f64(covered[lane] * scale) as u32).min(last_cell);
                }
            }
            let positions = along_curve(&mut cells[..axes], levels, prefix);
            keys.iter_mut()
                .zip(positions)
                .for_each(|(key, position)| *key = position as i32);
        }
    }
}

#[inline(always)]
fn along_curve(cells: &mut [[u32; LANES]], levels: u32, prefix: u32) -> [u32; LANES] {
    let (mut gray, mut parity) = ([prefix; LANES], [0; LANES]);
    for level in (0..levels).rev() {
        let below = (1 << level) - 1;
        for axis in 0..cells.len() {
            let (mut first, mut own) = (cells[0], cells[axis]);
            for lane in 0..LANES {
                // A set bit reflects the first axis within the cell, and a clear one swaps it with this axis.
                let bit = own[lane] >> level & 1;
                let swapped = if bit == 0 { (first[lane] ^ own[lane]) & below } else { 0 };
                first[lane] ^= if bit == 0 { swapped } else { below };
                own[lane] ^= swapped;
                parity[lane] ^= bit;
                gray[lane] = gray[lane] << 1 | parity[lane];
            }
            (cells[axis], cells[0]) = (own, first);
        }
    }
    gray
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_outlier_takes_no_room_on_the_curve() {
        let samples: Vec<f32> = (0..100).map(|x| x as f32).chain([1e9]).collect();
        assert_eq!(
            super::extent(&samples, 1)[0][..3],
            [[-3.0, 105.0], [1e9, 6.0], [0.0; 2]]
        );
    }

    #[test]
    fn consecutive_cells_touch() {
        let cells: Vec<[f32; 3]> = (0..512)
            .map(|cell| [cell % 8, cell / 8 % 8, cell / 64].map(|x| x as f32))
            .collect();
        let mut keys = vec![0; 512];
        let mut extent = super::Extent::<f32>::default();
        extent[..3].iter_mut().for_each(|stretches| stretches[0] = [0.0, 7.0]);
        super::keys(cells.as_flattened(), 3, &extent, 3, 0, &mut keys);
        let mut order: Vec<usize> = (0..512).collect();
        order.sort_by_key(|&cell| keys[cell]);
        for pair in order.windows(2) {
            assert_eq!(
                (0..3)
                    .map(|axis| (cells[pair[0]][axis] - cells[pair[1]][axis]).abs())
                    .sum::<f32>(),
                1.0
            );
        }
    }
}
