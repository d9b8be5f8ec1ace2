//! Ops added up by kind and by module, and the trips of loops.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use serde::Serialize;

use crate::{Cost, Op, Profile};

/// What joins the parts of a label, which is a path of modules.
const SEPARATOR: char = '/';

/// Some ops together.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Total {
    /// The kind of op, or the path of the module.
    pub name: String,
    /// The number of ops.
    pub ops: usize,
    /// The most tiles that one of them runs on.
    pub tiles: usize,
    /// The most bytes that are live on the fullest tile in one of them.
    pub live_bytes: usize,
    /// Their costs together.
    pub cost: Cost,
}

impl Profile {
    /// A total for each name of op, the costliest first.
    pub fn totals_by_kind(&self) -> Vec<Total> {
        self.totals(|op| [&op.name[..]])
    }

    /// A total for each module, the costliest first. An op labelled `a/b` counts in `a/b` and in `a`, and one without
    /// a label in the total with the empty name.
    pub fn totals_by_module(&self) -> Vec<Total> {
        self.totals(|Op { label, .. }| {
            let parents = label.match_indices(SEPARATOR).map(|(end, _)| &label[..end]);
            parents.chain([&label[..]])
        })
    }

    fn totals<'a, Names>(&'a self, names_of: impl Fn(&'a Op) -> Names) -> Vec<Total>
    where
        Names: IntoIterator<Item = &'a str>,
    {
        let mut by_name = BTreeMap::new();
        for op in self.ops.iter().filter(|op| !self.skips(&op.cost)) {
            for name in names_of(op) {
                let total = by_name.entry(name).or_insert_with(|| Total {
                    name: name.into(),
                    ..Total::default()
                });
                total.ops += 1;
                total.tiles = total.tiles.max(op.tiles);
                total.live_bytes = total.live_bytes.max(op.live_bytes);
                total.cost = [total.cost, op.cost].into_iter().sum();
            }
        }
        let mut totals: Vec<_> = by_name.into_values().collect();
        totals.sort_by_key(|total| Reverse((total.cost.cycles(), total.live_bytes)));
        totals
    }

    /// For each of [`Self::loops`], how often its body ran, counting outer loops and iterations. That is unknown
    /// without a run, or without the number of [iterations](Self::with_iterations).
    pub fn trips(&self) -> Vec<Option<u64>> {
        let iterations = self.run.and_then(|run| run.iterations).map(u64::from);
        let mut enclosing: Vec<u64> = Vec::new();
        let trips = self.loops.iter().map(|folded| {
            enclosing.truncate(folded.depth);
            let trips = enclosing
                .last()
                .copied()
                .or(iterations)?
                .saturating_mul(folded.times as u64);
            enclosing.push(trips);
            Some(trips)
        });
        trips.collect()
    }
}

/// The modules at the first depth that has several, since a module that wraps the whole model says nothing.
pub(crate) fn outermost(modules: &[Total]) -> Vec<&Total> {
    let mut by_depth: BTreeMap<usize, Vec<&Total>> = BTreeMap::new();
    for module in modules.iter().filter(|module| !module.name.is_empty()) {
        by_depth
            .entry(module.name.matches(SEPARATOR).count())
            .or_default()
            .push(module);
    }
    let first_with_several = by_depth.values().find(|level| level.len() > 1);
    first_with_several
        .or(by_depth.values().next())
        .cloned()
        .unwrap_or_default()
}
