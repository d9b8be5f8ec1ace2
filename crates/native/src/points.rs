//! Point-cloud ops, by looking at every pair.

use std::ops::{Add, Mul, Range, Sub};

use zellige_data::{Element, with_element};
use zellige_graph::{Search, Tensor};

trait Coordinate: Element + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> {}
impl Coordinate for f32 {}
impl Coordinate for f64 {}

fn rows<T: Coordinate>(points: &Tensor) -> Vec<&[T]> {
    points.buffer().elements().chunks(points.shape()[1]).collect()
}

/// The squared distance, summed in axis order in the points' own type.
fn distance<T: Coordinate>(a: &[T], b: &[T]) -> f64 {
    a.iter()
        .zip(b)
        .fold(T::from_i64(0), |sum, (&a, &b)| sum + (a - b) * (a - b))
        .to_f64()
}

pub fn fps(points: &Tensor, clouds: &[Range<usize>], counts: &[usize], starts: &Tensor) -> Tensor {
    let mut picks: Vec<i64> = Vec::new();
    with_element!(points.dtype(), [F32 f32, F64 f64], T => {
        let points = rows::<T>(points);
        for ((cloud, &count), start) in clouds.iter().zip(counts).zip(starts.to_vec::<i64>()) {
            let local = sample(&points[cloud.clone()], count, start as usize);
            picks.extend(local.into_iter().map(|pick| (cloud.start + pick) as i64));
        }
    });
    picks.into()
}

fn sample<T: Coordinate>(cloud: &[&[T]], count: usize, start: usize) -> Vec<usize> {
    const PICKED: f64 = -1.0;
    let mut to_picked = vec![f64::INFINITY; cloud.len()];
    let mut picks = Vec::new();
    let mut next = start;
    while picks.len() < count {
        picks.push(next);
        to_picked[next] = PICKED;
        let (pick, mut farthest) = (cloud[next], PICKED);
        for (position, (point, to_picked)) in cloud.iter().zip(&mut to_picked).enumerate() {
            let distance = distance(point, pick);
            if distance < *to_picked {
                *to_picked = distance;
            }
            if *to_picked > farthest {
                (next, farthest) = (position, *to_picked);
            }
        }
    }
    picks
}

pub fn neighbors(x: &Tensor, y: &Tensor, search: &Search, k: usize) -> Tensor {
    let mut found = vec![-1; y.shape()[0] * k];
    with_element!(x.dtype(), [F32 f32, F64 f64], T => {
        let (x, y) = (rows::<T>(x), rows::<T>(y));
        for (cloud, queries) in search.x.iter().zip(search.y.iter()) {
            for query in queries.clone() {
                let mut nearest: Vec<(f64, usize)> = Vec::new();
                for point in cloud.clone() {
                    let entry = (distance(x[point], y[query]), point);
                    if search.radius.is_none_or(|r| entry.0 < r * r) && (nearest.len() < k || nearest.last() > Some(&entry)) {
                        nearest.insert(nearest.partition_point(|other| *other < entry), entry);
                        nearest.truncate(k);
                    }
                }
                found[query * k..].iter_mut().zip(nearest).for_each(|(slot, (_, point))| *slot = point as i64);
            }
        }
    });
    Tensor::from_fn(&[y.shape()[0], k], |position| found[position])
}
