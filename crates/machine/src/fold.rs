//! Results that several vertices each compute a part of.

use std::sync::Arc;

use zellige_data::Operation;

/// Combines the second operand into the first, element by element.
pub type Merge = Arc<dyn Fn(&mut [u8], &[u8]) + Send + Sync>;

/// How far the grouping of a fold decides its bits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Grouping {
    /// Each grouping rounds differently, as in a sum of floats.
    Fixed,
    /// The same, but the vertex function takes a gang of lanes, and itself merges their parts in order.
    Stepwise,
    /// As stepwise, and the function takes the trips of those lanes too.
    Lanewise,
    /// Any grouping that keeps the order gives the same bits.
    Associative,
    /// Any grouping in any order does.
    Free,
}

/// How the vertices along a grid's first axis make one result.
///
/// Each lane keeps a part, which its first trip starts and its later trips add to. In a further superstep the lanes
/// then exchange shares of their parts, and each merges its share of all the parts, in order.
#[derive(Clone)]
pub struct Fold {
    /// The function.
    pub merge: Merge,
    /// What it costs for each element.
    pub price: Operation,
    /// What may be regrouped.
    pub grouping: Grouping,
}
