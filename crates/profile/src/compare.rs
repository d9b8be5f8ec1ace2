//! What changed between two profiles, op by op.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, VecDeque};
use std::hash::Hash;

use serde::Serialize;

use crate::{Op, Profile};

/// The ops of two profiles, in pairs.
///
/// Ops pair by name and label, so lines may shift. Ops that share both pair in program order. If their number changed,
/// those with the same plan and cost pair first, and then those on the same line.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Comparison<'a> {
    /// Every op of both profiles, once. The largest change in cycles comes first, and then in live bytes.
    pub ops: Vec<OpChange<'a>>,
}

/// One op in two profiles. At least one side is there.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct OpChange<'a> {
    /// The op in the first profile, unless it is new.
    pub before: Option<&'a Op>,
    /// The op in the second profile, unless it is gone.
    pub after: Option<&'a Op>,
}

impl OpChange<'_> {
    /// The cycles that it gained, which are negative if it became faster.
    pub fn cycles(&self) -> i128 {
        self.difference(|op| op.cost.cycles())
    }

    /// The bytes that it moves in addition.
    pub fn bytes(&self) -> i128 {
        self.difference(|op| op.cost.bytes)
    }

    /// The bytes that are live in addition on the fullest tile while it runs.
    pub fn live_bytes(&self) -> i128 {
        self.difference(|op| op.live_bytes as u64)
    }

    fn difference(&self, figure: fn(&Op) -> u64) -> i128 {
        i128::from(self.after.map_or(0, figure)) - i128::from(self.before.map_or(0, figure))
    }
}

impl<'a> Comparison<'a> {
    /// Pairs ops that have the same name and label, so that lines may shift. Where such ops repeat, they pair in
    /// order. If their number changed, those with the same plan and cost pair first, and then those on the same line.
    pub fn new(before: &'a Profile, after: &'a Profile) -> Self {
        let mut groups: BTreeMap<(&str, &str), Unpaired<'a>> = BTreeMap::new();
        before
            .ops
            .iter()
            .for_each(|op| groups.entry((&op.name, &op.label)).or_default().before.push(op));
        after
            .ops
            .iter()
            .for_each(|op| groups.entry((&op.name, &op.label)).or_default().after.push(op));
        let mut ops = Vec::new();
        for mut group in groups.into_values() {
            if group.before.len() != group.after.len() {
                group.pair_by(|op| (&op.plan, op.cost, &op.source), &mut ops);
                group.pair_by(|op| (&op.plan, op.cost), &mut ops);
                group.pair_by(|op| &op.source, &mut ops);
            }
            group.pair_by(|_| (), &mut ops);
            ops.extend(group.before.into_iter().map(|op| OpChange {
                before: Some(op),
                after: None,
            }));
            ops.extend(group.after.into_iter().map(|op| OpChange {
                before: None,
                after: Some(op),
            }));
        }
        ops.sort_by_key(|change| Reverse((change.cycles().abs(), change.live_bytes().abs())));
        Self { ops }
    }
}

/// Ops of one name and label, in program order.
#[derive(Default)]
struct Unpaired<'a> {
    before: Vec<&'a Op>,
    after: Vec<&'a Op>,
}

impl<'a> Unpaired<'a> {
    /// Moves the ops with equal keys to `pairs`, the first with the first.
    fn pair_by<K: Eq + Hash>(&mut self, key: impl Fn(&'a Op) -> K, pairs: &mut Vec<OpChange<'a>>) {
        let mut waiting: HashMap<K, VecDeque<usize>> = HashMap::new();
        self.before
            .iter()
            .enumerate()
            .for_each(|(position, op)| waiting.entry(key(op)).or_default().push_back(position));
        let mut before: Vec<_> = self.before.drain(..).map(Some).collect();
        self.after.retain(|&op| {
            let partner = waiting.get_mut(&key(op)).and_then(VecDeque::pop_front);
            pairs.extend(partner.map(|position| OpChange {
                before: before[position].take(),
                after: Some(op),
            }));
            partner.is_none()
        });
        self.before.extend(before.into_iter().flatten());
    }
}
