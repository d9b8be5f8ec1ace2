//! Runs of steps that only move data, each with the one move that they compose to.
//!
//! Only the machine makes these, along with the steps themselves. The variables between the steps never leave it, and
//! those at either end are sealed, so the fast executor can make the one move in place of all.

use std::ops::Range;

use crate::{Dealt, Var};

#[derive(Clone, Debug)]
pub(crate) struct Shortcut {
    pub steps: Range<usize>,
    pub effect: Effect,
}

#[derive(Clone, Debug)]
pub(crate) enum Effect {
    /// The resident variable has the value's elements.
    Assign { resident: Var, value: Var },
    /// `sorted` has a stretch of `keys` in a stable order, and `positions` says where each came from.
    Sort {
        keys: Var,
        stretch: Range<usize>,
        sorted: Var,
        positions: Var,
    },
    /// Row `i` of `to` is row `positions[i]` of the matrix that starts at `offset` in `from`.
    Deal {
        from: Var,
        offset: usize,
        positions: Var,
        to: Dealt,
    },
    /// Row `positions[i]` of `to` is row `i` of `from`.
    Collect { from: Dealt, positions: Var, to: Var },
    /// Only the network's own tables change. The destinations must rise, and be below `rows`.
    Route { destinations: Var, rows: usize },
    /// Row `destinations[i]` of `to` is row `i` of `from`, and any other is filled with one element.
    Deliver {
        from: Dealt,
        destinations: Var,
        filler: u64,
        to: Var,
    },
    /// Only the network's own tables change.
    Nothing,
}

impl Effect {
    pub fn reads(&self) -> Vec<Var> {
        match *self {
            Self::Assign { value, .. } => vec![value],
            Self::Sort { keys, .. } => vec![keys],
            Self::Deal { from, positions, .. } => vec![from, positions],
            Self::Collect { from, positions, .. } => vec![from.var, positions],
            Self::Route { destinations, .. } => vec![destinations],
            Self::Deliver { from, destinations, .. } => vec![from.var, destinations],
            Self::Nothing => Vec::new(),
        }
    }

    /// The variables that get memory of their own.
    pub fn writes(&self) -> Vec<Var> {
        match *self {
            Self::Sort { sorted, positions, .. } => vec![sorted, positions],
            Self::Deal { to, .. } => vec![to.var],
            Self::Collect { to, .. } | Self::Deliver { to, .. } => vec![to],
            Self::Assign { .. } | Self::Route { .. } | Self::Nothing => Vec::new(),
        }
    }
}
