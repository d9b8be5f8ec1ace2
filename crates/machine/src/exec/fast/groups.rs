//! Groups of a step's vertices that share no memory that the step writes.
//!
//! In a loop of that step alone, each group can run all its trips without waiting for the others. Its supersteps may be
//! far too short to share, and its data stays in one cache.

use std::ops::Range;

use super::calls::{Calls, Kind};
use crate::set::Set;

pub struct Groups(pub Vec<Group>);

pub struct Group {
    pub tasks: Range<usize>,
    /// For each port, the bytes of its variable that the group's vertices touch.
    pub bytes: Vec<Range<usize>>,
}

impl Groups {
    /// Finds neighbouring vertices whose operands of each written variable lie apart from all others'.
    pub fn of(set: &Set, calls: &Calls) -> Option<Self> {
        let is_simple = set.price.is_none() && set.vertex.is_some() && calls.phases.len() == 1;
        let ports = set.ports.len();
        let is_indexed = set
            .routed()
            .any(|(_, port)| port.route.table().is_some() || port.through.is_some());
        let written: Vec<usize> = set
            .routed()
            .filter(|(_, port)| set.writes(port.route.var))
            .map(|(position, _)| position)
            .collect();
        let operand = |task: usize, port: usize| calls.operands[task * ports + port];
        let tasks = calls.tasks.len();
        let are_borrowed = |&port: &usize| (0..tasks).all(|task| matches!(operand(task, port).kind, Kind::Borrowed(_)));
        if !is_simple || is_indexed || !written.iter().all(are_borrowed) {
            return None;
        }
        let reach = |tasks: Range<usize>, port: usize| {
            let operands = tasks
                .map(|task| operand(task, port))
                .filter(|operand| operand.bytes > 0);
            operands
                .map(|operand| operand.offset..operand.offset + operand.bytes)
                .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
        };
        // A cut before a task is sound if, in each variable, all before it ends where all after it starts.
        let mut may_cut = vec![true; tasks + 1];
        for &port in &written {
            let same: Vec<usize> = written
                .iter()
                .copied()
                .filter(|&other| set.port(other).route.var == set.port(port).route.var)
                .collect();
            let spans = |task: usize| same.iter().filter_map(move |&other| reach(task..task + 1, other));
            let mut later_start = vec![usize::MAX; tasks + 1];
            for task in (0..tasks).rev() {
                later_start[task] = spans(task)
                    .map(|span| span.start)
                    .fold(later_start[task + 1], usize::min);
            }
            let mut end = 0;
            for task in 0..tasks {
                may_cut[task] &= end <= later_start[task];
                end = spans(task).map(|span| span.end).fold(end, usize::max);
            }
        }
        let cuts: Vec<usize> = (0..=tasks).filter(|&task| may_cut[task]).collect();
        let group = |pair: &[usize]| Group {
            tasks: pair[0]..pair[1],
            bytes: (0..ports)
                .map(|port| reach(pair[0]..pair[1], port).unwrap_or(0..0))
                .collect(),
        };
        Some(Self(cuts.windows(2).map(group).collect()))
    }
}
