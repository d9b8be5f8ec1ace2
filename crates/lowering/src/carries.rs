//! The states of a run's first and last segment, which may go on in other runs.

use std::ops::Range;
use std::rc::Rc;

use zellige_data::DType;
use zellige_kernels::Segments;
use zellige_kernels::summary::Summary;
use zellige_machine::{Block, ComputeSet, Out, SKIP, Tile, Var};

use crate::formula::Keys;
use crate::operands::result;
use crate::plan::{grid, pieces};

/// Keeps a run's first and last segment from being put, and returns their keys.
pub fn withhold_ends(destinations: &mut [i32]) -> [i32; 2] {
    let ends = [0, destinations.len() - 1];
    let keys = ends.map(|end| destinations[end]);
    ends.into_iter().for_each(|end| destinations[end] = SKIP);
    keys
}

/// The two carry slots of each vertex.
pub struct Carries {
    summary: Summary,
    planes: Vec<Out<u8>>,
    /// Only the first block of columns writes keys, and only if they are not known at compile time.
    keys: Option<Out<i32>>,
}

impl Carries {
    pub fn new(
        set: &mut ComputeSet<'_>,
        summary: Summary,
        keys: &Keys,
        runs: &[Range<usize>],
        width: usize,
        columns: usize,
    ) -> (Self, (Vec<Var>, Keys)) {
        let slots = grid(pieces(0..2 * runs.len(), 2), width, columns);
        let (vars, routes): (Vec<_>, Vec<_>) = (0..summary.planes())
            .map(|_| result(set, "carries", summary.dtype, width, slots.clone()))
            .unzip();
        let planes = routes.into_iter().map(|route| set.write_bytes(route)).collect();
        let (port, next_keys) = match keys {
            Keys::Listed(keys) => (
                None,
                Keys::Listed(
                    runs.iter()
                        .flat_map(|run| [keys[run.start], keys[run.end - 1]])
                        .collect(),
                ),
            ),
            Keys::Stored { .. } => {
                let (var, route) = set.own(
                    "carry keys",
                    DType::I32,
                    slots
                        .iter()
                        .map(|Block { columns, .. }| if columns.start == 0 { 2 } else { 0 }),
                );
                (
                    Some(set.write(route)),
                    Keys::Stored {
                        var: Rc::new(var),
                        offset: 0,
                        stride: 1,
                        rows: var.elements(),
                    },
                )
            }
        };
        (
            Self {
                summary,
                planes,
                keys: port,
            },
            (vars, next_keys),
        )
    }

    pub fn fill(&self, tile: &mut Tile<'_>, states: &[&mut [u8]], segments: Segments<'_>, keys: [i32; 2]) {
        let (row, last) = (segments.width * self.summary.dtype.size(), segments.ends.len() - 1);
        for (plane, (&carry, state)) in self.planes.iter().zip(states).enumerate() {
            let (head, tail) = tile.write(carry).split_at_mut(row);
            head.copy_from_slice(&state[..row]);
            if last == 0 {
                self.summary.clear(plane, tail)
            } else {
                tail.copy_from_slice(&state[last * row..][..row])
            }
        }

        if let Some(own) = self.keys.and_then(|port| tile.write(port).first_chunk_mut()) {
            *own = keys;
        }
    }
}
