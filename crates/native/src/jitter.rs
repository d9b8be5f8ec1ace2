//! The errors that the audit's jittered track adds to each stored result.
//!
//! The first run moves each element by its bound, up or down at random. Its distance from the f64 run, times a
//! margin, suits a model that is nearly linear in such small errors. Some are not: Adam's first step is the sign of
//! the gradient. So later runs put the margin into the errors instead, and come in pairs with opposite signs, of
//! which one crosses any nearby step. In the last pair all errors point away from zero, or towards it.

use zellige_data::random;
use zellige_graph::NodeId;

use crate::bounds::Interval;

/// How many times as far as a jittered run a correct machine may stray.
const MARGIN: f64 = 8.0;
/// What is left of that once the errors have been magnified.
const LATER_MARGIN: f64 = 2.0;
const PAIRS: u64 = 5;

/// One of a fixed sequence of jittered runs.
#[derive(Clone, Copy)]
pub struct Jitter {
    run: u64,
}

impl Jitter {
    pub const FIRST: Self = Self { run: 0 };

    pub fn next(self) -> Option<Self> {
        (self.run < 2 * PAIRS).then_some(Self { run: self.run + 1 })
    }

    /// The factor from this run's distance to a tolerance.
    pub fn margin(self) -> f64 {
        if self.run == 0 { MARGIN } else { LATER_MARGIN }
    }

    /// The error of each element of a node, given its position and bound.
    pub fn of(self, node: NodeId) -> impl Fn(usize, Interval) -> f64 {
        let pair = self.run.div_ceil(2);
        let key = random::key(pair, node.index() as u64);
        let factor = match self.run {
            0 => 1.0,
            run if run % 2 == 1 => MARGIN,
            _ => -MARGIN,
        };
        move |position, Interval { centre, slack }| {
            let goes_up = if pair == PAIRS {
                centre > 0.0
            } else {
                random::uniform(key, position as u32) < 0.5
            };
            factor * if goes_up { slack } else { -slack }
        }
    }
}
