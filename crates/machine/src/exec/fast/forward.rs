//! Finds the dealt matrices that need never exist on the host.
//!
//! If vertices only ever take their own blocks of what a network dealt, they can take those rows from where the network
//! found them. In the same way, vertices whose blocks a network collects can put them where they will end.

use std::collections::HashMap;

use zellige_data::Region;

use crate::set::{Access, Set};
use crate::shortcut::Effect;
use crate::{Dealt, Program, Var};

/// Row `i` of a dealt matrix is row `positions[i]` of the matrix at `offset` in `home`.
#[derive(Clone, Copy)]
pub struct Forward {
    pub dealt: Dealt,
    pub home: Var,
    pub offset: usize,
    pub positions: Var,
}

impl Forward {
    /// The entries of the positions that a vertex has, and the table that they name rows of.
    pub fn block(&self, vertex: usize) -> (std::ops::Range<usize>, Region) {
        let dealt = &self.dealt;
        let block = dealt.block(vertex / dealt.lanes(), vertex % dealt.lanes());
        let matrix = Region {
            offset: self.offset,
            ..Region::dense([dealt.rows, 1, 1, dealt.width])
        };
        (block.rows, matrix.narrowed(3, block.columns))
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
                        positions,
                    },
                );
                allowed.insert(to.var, (Access::Read, shortcut.steps.end..usize::MAX));
            }
            Effect::Collect { from, positions, to } if !allowed.contains_key(&from.var) => {
                forwards.insert(
                    from.var,
                    Forward {
                        dealt: from,
                        home: to,
                        offset: 0,
                        positions,
                    },
                );
                allowed.insert(
                    from.var,
                    (
                        Access::Write,
                        sorted_at.get(&positions).copied().unwrap_or(usize::MAX)..shortcut.steps.start,
                    ),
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
            let (access, steps) = &allowed[&var];
            let is_simple = port.access == *access && steps.contains(&step) && set.is_audited && port.through.is_none();
            if !is_simple || set.is_exchanged_into(position) || !takes_own_blocks(set, position, &forward.dealt) {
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
