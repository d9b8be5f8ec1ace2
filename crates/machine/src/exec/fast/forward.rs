//! Finds the dealt matrices that need never exist on the host.
//!
//! If vertices only ever take their own blocks of what a network dealt, they can take those rows from where the network
//! found them. In the same way, vertices whose blocks a network collects can put them where they will end, and slots
//! that a network delivers can lie in whole rows. The lanes of a run can then be one gang.

use std::collections::HashMap;
use std::ops::Range;

use zellige_data::Region;

use crate::grid::{count, first_of};
use crate::set::{Access, Set};
use crate::shortcut::Effect;
use crate::{Dealt, Program, Ranges, Var};

/// Row `i` of a dealt matrix is row `positions[i]` of the row-major matrix at `offset` in `home`, or else its row `i`.
#[derive(Clone, Copy)]
pub struct Forward {
    pub dealt: Dealt,
    pub home: Var,
    pub offset: usize,
    pub positions: Option<Var>,
}

impl Forward {
    /// The rows that some lanes of one run have, and those lanes' columns of the whole matrix.
    pub fn block(&self, vertices: Range<usize>) -> (Range<usize>, Region) {
        let dealt = &self.dealt;
        let [first, last] = [vertices.start, vertices.end - 1]
            .map(|vertex| dealt.block(vertex / dealt.lanes(), vertex % dealt.lanes()));
        let matrix = Region {
            offset: self.offset,
            ..Region::dense([dealt.rows, 1, 1, dealt.width])
        };
        (first.rows, matrix.narrowed(3, first.columns.start..last.columns.end))
    }

    /// The operand of a call: a region, and the entries of the positions that pick its rows, if any do.
    pub fn operand(&self, set: &Set, pieces: &Ranges) -> (Region, Option<Range<usize>>) {
        let first = set.cells.number(first_of(pieces));
        let (rows, matrix) = self.block(first..first + count(pieces));
        match self.positions {
            Some(_) => (matrix, Some(rows)),
            None => (matrix.narrowed(0, rows), None),
        }
    }

    /// Whether this axis of a step's grid has the lanes.
    pub fn has_lanes_along(&self, set: &Set, axis: usize) -> bool {
        let grid = &set.cells.grid;
        grid.pieces(axis) == self.dealt.lanes() && (axis + 1..grid.shape.len()).all(|later| grid.pieces(later) == 1)
    }
}

/// The forwarded variables. `kept` are those that the host may ask for.
pub fn find(program: &Program, is_in_shortcut: &[bool], kept: impl Iterator<Item = Var>) -> HashMap<Var, Forward> {
    let mut forwards = HashMap::new();
    let mut allowed = HashMap::new();
    let mut sorted_at = HashMap::new();
    for shortcut in &program.shortcuts {
        // Any other use by a shortcut needs the variable itself.
        shortcut.effect.reads().iter().for_each(|var| _ = forwards.remove(var));
        match shortcut.effect {
            Effect::Sort { positions, .. } => _ = sorted_at.insert(positions, shortcut.steps.end),
            Effect::Deal {
                from,
                offset,
                positions,
                to,
            } => {
                forwards.insert(
                    to.var,
                    Forward {
                        dealt: to,
                        home: from,
                        offset,
                        positions: Some(positions),
                    },
                );
                allowed.insert(to.var, (&[Access::Read][..], shortcut.steps.end..usize::MAX));
            }
            Effect::Collect { from, positions, to } if !allowed.contains_key(&from.var) => {
                forwards.insert(
                    from.var,
                    Forward {
                        dealt: from,
                        home: to,
                        offset: 0,
                        positions: Some(positions),
                    },
                );
                allowed.insert(
                    from.var,
                    (
                        &[Access::Write][..],
                        sorted_at.get(&positions).copied().unwrap_or(usize::MAX)..shortcut.steps.start,
                    ),
                );
            }
            Effect::Deliver { from, .. } if from.lanes() > 1 && !allowed.contains_key(&from.var) => {
                let forward = Forward {
                    dealt: from,
                    home: from.var,
                    offset: 0,
                    positions: None,
                };
                forwards.insert(from.var, forward);
                allowed.insert(
                    from.var,
                    (&[Access::Write, Access::Update][..], 0..shortcut.steps.start),
                );
            }
            _ => {}
        }
    }
    kept.for_each(|var| _ = forwards.remove(&var));
    for (step, set) in program
        .sets
        .iter()
        .enumerate()
        .filter(|&(step, _)| !is_in_shortcut[step] && !allowed.is_empty())
    {
        for (position, port) in set.routed() {
            let var = port.route.var;
            let Some(forward) = forwards.get(&var) else { continue };
            let (accesses, steps) = &allowed[&var];
            let is_simple =
                accesses.contains(&port.access) && steps.contains(&step) && set.is_audited && port.through.is_none();
            // A vertex alone would have to copy its block out of whole rows.
            let gains = forward.positions.is_some() || set.gangs.contains(&true);
            if !is_simple
                || !gains
                || set.is_exchanged_into(position)
                || !takes_own_blocks(set, position, &forward.dealt)
            {
                forwards.remove(&var);
            }
        }
    }
    forwards
}

fn takes_own_blocks(set: &Set, position: usize, dealt: &Dealt) -> bool {
    let port = set.port(position);
    let lanes = dealt.lanes();
    port.route.as_pattern().is_none()
        && port.route.is_plain()
        && set.cells.grid.vertices() == dealt.runs() * lanes
        && set.vertices().all(|cell| {
            let (vertex, part) = (set.cells.number(cell), set.part(port, cell));
            let block = dealt.block(vertex / lanes, vertex % lanes);
            part.shape() == [block.rows.len(), 1, 1, block.columns.len()] && port.route.span(&part) == Some(block.span)
        })
}
