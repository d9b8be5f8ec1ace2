//! Estimates, and how they are compared.

use zellige_machine::{Grid, NetworkCost};

/// A plan may take this factor more cycles than the fastest, if it saves a larger factor of the total work.
const NEAR_ENOUGH: f64 = 1.25;
/// More cycles, for each byte too many, than any plan that fits can take.
const CROWDING: f64 = 1e12;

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

    /// A grid whose supersteps each take `cycles`.
    pub fn of_grid(grid: &Grid, cycles: f64) -> Self {
        Self::on(grid.tiles(), grid.supersteps() as f64 * cycles)
    }

    /// This many tiles, all busy for `cycles`.
    pub fn on(tiles: usize, cycles: f64) -> Self {
        Self {
            cycles,
            work: tiles as f64 * cycles,
        }
    }

    pub fn of_network(tiles: usize, cost: NetworkCost, room: usize) -> Self {
        Self::on(tiles, cost.cycles).crowded(cost.tile_bytes, room)
    }

    /// A plan that keeps more than `room` on a tile is only taken if no other keeps less.
    pub fn crowded(self, bytes: usize, room: usize) -> Self {
        Self {
            cycles: self.cycles + CROWDING * bytes.saturating_sub(room) as f64,
            ..self
        }
    }

    /// The cycles without what [`crowded`](Self::crowded) added.
    pub fn uncrowded_cycles(self) -> f64 {
        self.cycles % CROWDING
    }

    pub fn times(self, count: usize) -> Self {
        Self {
            cycles: self.cycles * count as f64,
            work: self.work * count as f64,
        }
    }

    /// One user's part of something that several share.
    pub fn shared_by(self, users: usize) -> Self {
        Self {
            cycles: self.cycles - self.uncrowded_cycles() + self.uncrowded_cycles() / users as f64,
            work: self.work / users as f64,
        }
    }

    pub fn with<P>(self, plan: P) -> Candidate<P> {
        Candidate { plan, cost: self }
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

impl std::iter::Sum for Cost {
    fn sum<I: Iterator<Item = Self>>(costs: I) -> Self {
        costs.fold(Self::default(), |total, cost| total + cost)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Candidate<P> {
    pub plan: P,
    pub cost: Cost,
}

fn best_within<P>(factor: f64, candidates: impl IntoIterator<Item = Candidate<P>>) -> Candidate<P> {
    let candidates: Vec<Candidate<P>> = candidates.into_iter().collect();
    let fewest = candidates
        .iter()
        .map(|candidate| candidate.cost.cycles)
        .fold(f64::INFINITY, f64::min);
    let limit = if fewest >= CROWDING { fewest } else { fewest * factor };
    let near = candidates
        .into_iter()
        .filter(|candidate| candidate.cost.cycles <= limit);
    let score = |candidate: &Candidate<P>| candidate.cost.cycles * candidate.cost.work;
    near.min_by(|a, b| score(a).total_cmp(&score(b)))
        .expect("every job has a plan")
}

/// The least product of cycles and work, among the plans that are near enough to the fastest. There must be one.
pub fn choose<P>(candidates: impl IntoIterator<Item = Candidate<P>>) -> Candidate<P> {
    best_within(NEAR_ENOUGH, candidates)
}

pub fn fastest<P>(candidates: impl IntoIterator<Item = Candidate<P>>) -> Candidate<P> {
    best_within(1.0, candidates)
}

/// The plans that could still be chosen: near enough to the fastest, and not beaten in both cycles and work.
pub fn unbeaten<P>(mut plans: Vec<Candidate<P>>) -> Vec<Candidate<P>> {
    let fewest = plans
        .iter()
        .map(|candidate| candidate.cost.cycles)
        .fold(f64::INFINITY, f64::min);
    plans.retain(|candidate| candidate.cost.cycles <= fewest * NEAR_ENOUGH);
    plans.sort_by(|a, b| a.cost.cycles.total_cmp(&b.cost.cycles));
    let mut least = f64::INFINITY;
    plans.retain(|candidate| {
        let is_less = candidate.cost.work < least;
        least = least.min(candidate.cost.work);
        is_less
    });
    plans
}
