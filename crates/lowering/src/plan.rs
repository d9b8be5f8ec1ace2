//! How plans are compared, and the splits that they are made of.

use std::ops::Range;

use zellige_machine::Block;

/// Among plans within this factor of the fastest, the one with the least total work is taken.
const NEAR_ENOUGH: f64 = 1.25;

/// A planner's estimate.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// The cycles from start to end.
    pub cycles: f64,
    /// The cycles of all the tiles that take part.
    pub work: f64,
}

impl Cost {
    /// Vertices that take `cycles` each, with their exchanges, on a chip of `tiles`.
    pub fn of(vertices: usize, tiles: usize, cycles: f64) -> Self {
        Self {
            cycles: vertices.div_ceil(tiles) as f64 * cycles,
            work: vertices as f64 * cycles,
        }
    }

    /// A plan that keeps more than the budget on each tile is only taken if no other keeps less.
    pub fn crowded(self, bytes: usize, budget: usize) -> Self {
        if bytes > budget {
            Self {
                cycles: 1e12 * bytes as f64,
                ..self
            }
        } else {
            self
        }
    }

    pub fn times(self, count: usize) -> Self {
        Self {
            cycles: self.cycles * count as f64,
            work: self.work * count as f64,
        }
    }
}

impl std::ops::Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            cycles: self.cycles + other.cycles,
            work: self.work + other.work,
        }
    }
}

/// How slow a plan may be, for the sake of less work.
#[derive(Clone, Copy)]
pub enum Allowance {
    /// Near enough to the fastest.
    Own,
    /// These cycles, or else the fastest.
    Cycles(f64),
}

/// Picks from at least one plan.
pub fn choose<P>(candidates: impl IntoIterator<Item = (P, Cost)>) -> (P, Cost) {
    choose_with(Allowance::Own, candidates)
}

pub fn choose_with<P>(allowance: Allowance, candidates: impl IntoIterator<Item = (P, Cost)>) -> (P, Cost) {
    let candidates: Vec<(P, Cost)> = candidates.into_iter().collect();
    let fastest = candidates
        .iter()
        .map(|(_, cost)| cost.cycles)
        .fold(f64::INFINITY, f64::min);
    let limit = match allowance {
        Allowance::Own => fastest * NEAR_ENOUGH,
        Allowance::Cycles(cycles) => fastest.max(cycles),
    };
    let near = candidates.into_iter().filter(|(_, cost)| cost.cycles <= limit);
    near.min_by(|a, b| a.1.work.total_cmp(&b.1.work))
        .expect("every planner has a plan")
}

/// Picks the first of two stages by the cost of both, and returns what that allows the second.
pub fn choose_before<P: Copy>(first: impl IntoIterator<Item = (P, Cost)>, second: Vec<Cost>) -> (P, Allowance) {
    let second = unbeaten(second.into_iter().map(|cost| ((), cost)).collect());
    let pairs = unbeaten(first.into_iter().collect())
        .into_iter()
        .flat_map(|(plan, cost)| {
            second
                .iter()
                .map(move |&((), later)| ((plan, Allowance::Cycles(later.cycles)), cost + later))
        });
    choose(pairs).0
}

/// The plans that no other beats in both cycles and work.
pub fn unbeaten<P>(mut plans: Vec<(P, Cost)>) -> Vec<(P, Cost)> {
    plans.sort_by(|a, b| a.1.cycles.total_cmp(&b.1.cycles));
    let mut least = f64::INFINITY;
    plans.retain(|(_, cost)| {
        least = least.min(cost.work);
        cost.work == least
    });
    plans
}

/// Numbers from `most` down to 1, each about 0.7 of the one before.
pub fn ladder(most: usize) -> impl Iterator<Item = usize> + Clone {
    std::iter::successors(Some(most.max(1)), |&count| (count > 1).then(|| (count * 5 / 7).max(1)))
}

/// `len` and each half of it, rounded up, down to 1.
pub fn halvings(len: usize) -> impl Iterator<Item = usize> + Clone {
    std::iter::successors(Some(len.max(1)), |&size| (size > 1).then(|| size.div_ceil(2)))
}

/// `range` in pieces of `size`, and what is left.
pub fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    range
        .clone()
        .step_by(size)
        .map(move |start| start..range.end.min(start + size))
}

/// Each range of rows with each piece of the columns.
pub fn grid(rows: impl IntoIterator<Item = Range<usize>>, width: usize, columns: usize) -> Vec<Block> {
    rows.into_iter()
        .flat_map(|rows| {
            pieces(0..width, columns).map(move |columns| Block {
                rows: rows.clone(),
                columns,
            })
        })
        .collect()
}

pub fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// Spans of these sizes, one after another.
pub fn end_to_end(sizes: impl IntoIterator<Item = usize>) -> Vec<Range<usize>> {
    sizes
        .into_iter()
        .scan(0, |end, size| Some(std::mem::replace(end, *end + size)..*end))
        .collect()
}
