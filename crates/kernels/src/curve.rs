//! Positions along a Hilbert curve, by Skilling's transform. Points that are near on it are near in space.

use zellige_data::vectorized;

use crate::number::Real;

/// The curve runs through at most this many of the first axes.
pub const MAX_AXES: usize = 4;
const LANES: usize = 32;

/// The least and then the greatest coordinate on each of the curve's axes.
pub type Bounds<T> = [[T; MAX_AXES]; 2];

/// The box around points of `dims` coordinates. Axes that they lack get 0.
pub fn bounds<T: Real>(points: &[T], dims: usize) -> Bounds<T> {
    let along = |axis: usize| points.iter().skip(axis).step_by(dims).copied();
    let extreme = |pick: fn(T, T) -> T| {
        std::array::from_fn(|axis| if axis < dims { along(axis).reduce(pick).unwrap_or(T::ZERO) } else { T::ZERO })
    };
    [extreme(T::min), extreme(T::max)]
}

/// The box around some boxes.
pub fn union<T: Real>(boxes: &[Bounds<T>]) -> Bounds<T> {
    boxes.iter().fold(boxes[0], |[low, high], [other_low, other_high]| {
        [
            std::array::from_fn(|axis| low[axis].min(other_low[axis])),
            std::array::from_fn(|axis| high[axis].max(other_high[axis])),
        ]
    })
}

vectorized! {
    /// Writes `prefix`, followed by `levels` bits for each axis of each point's position in a cube around `bounds`.
    pub fn keys<T: Real>(points: &[T], dims: usize, bounds: &Bounds<T>, levels: u32, prefix: u32, keys: &mut [i32]) {
        let (axes, [low, high], last_cell) = (dims.min(MAX_AXES), bounds, (1u32 << levels) - 1);
        let side = (0..axes).fold(T::ZERO, |side, axis| side.max(high[axis] - low[axis]));
        let scale = T::from_i64(last_cell.into()) / side;
        for (points, keys) in points.chunks(LANES * dims).zip(keys.chunks_mut(LANES)) {
            let mut cells = [[0u32; LANES]; MAX_AXES];
            for (lane, point) in points.chunks_exact(dims).enumerate() {
                for axis in 0..axes {
                    cells[axis][lane] = (zellige_data::Element::to_f64((point[axis] - low[axis]) * scale) as u32).min(last_cell);
                }
            }
            let positions = along_curve(&mut cells[..axes], levels, prefix);
            keys.iter_mut().zip(positions).for_each(|(key, position)| *key = position as i32);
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
    fn consecutive_cells_touch() {
        let cells: Vec<[f32; 3]> = (0..512).map(|cell| [cell % 8, cell / 8 % 8, cell / 64].map(|x| x as f32)).collect();
        let mut keys = vec![0; 512];
        super::keys(cells.as_flattened(), 3, &super::bounds(cells.as_flattened(), 3), 3, 0, &mut keys);
        let mut order: Vec<usize> = (0..512).collect();
        order.sort_by_key(|&cell| keys[cell]);
        for pair in order.windows(2) {
            assert_eq!((0..3).map(|axis| (cells[pair[0]][axis] - cells[pair[1]][axis]).abs()).sum::<f32>(), 1.0);
        }
    }
}
