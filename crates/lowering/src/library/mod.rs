//! What Graphcore's library, PopLibs, would do: its strategies, layouts and habits.
//!
//! The facts come from the library's published planners and estimators. Its ops run one at a time. Each wants its data
//! in a layout of its own, so copies come before and after it, and its planner leaves those copies out of its choice.

mod elementwise;
mod embedding;
mod gather;
mod matmul;
mod scatter;
mod vertices;
pub mod whole_ops;
mod windows;

use std::rc::Rc;

use zellige_graph::passes::Passes;
use zellige_machine::{Target, Var};

use crate::builder::Builder;
use crate::formula::Formula;
use crate::ops::elementwise::Store;
use crate::ops::index::Index;
use crate::ops::segments::{self, Wanted};
use crate::ops::windows::convolve::Convolve;
use crate::ops::windows::pool::Pool;
use crate::planning::{Habits, Preference, Repertoire};

/// The part of a tile that the planner lets one product or convolution use: its `availableMemoryProportion`.
const MEMORY_PROPORTION: f64 = 0.6;

fn within_memory_proportion<R>(builder: &mut Builder<'_>, emit: impl FnOnce(&mut Builder<'_>) -> R) -> R {
    let (room, tile_bytes) = (builder.chip().room, builder.chip().target.tile_bytes);
    builder.set_room(room.min((MEMORY_PROPORTION * tile_bytes as f64) as usize));
    let result = emit(builder);
    builder.set_room(room);
    result
}

pub struct Library;

impl Repertoire for Library {
    fn habits(&self) -> Habits {
        Habits {
            shares_supersteps: false,
            fits_by_itself: false,
            knows_constant_indices: false,
            guesses_at_indices: false,
            lays_out_in_boxes: false,
            ignores_copies: true,
            has_scaled_add: true,
            has_whole_ops: true,
            has_polynomial_sine: false,
            orders_points: false,
            has_cell_routines: true,
        }
    }

    fn passes(&self, wanted: Passes) -> Passes {
        Passes {
            simplify: false,
            compare_labels: false,
            move_products: false,
            partition_graphs: false,
            fuse_elementwise: false,
            ..wanted
        }
    }

    fn preference(&self, room: usize, _: &Target) -> Preference {
        Preference::fastest(room)
    }

    fn store(&self, builder: &mut Builder<'_>, job: Store) -> Var {
        elementwise::store(builder, job)
    }

    fn gather(&self, builder: &mut Builder<'_>, job: Store) -> Var {
        gather::multi_slice(builder, job.lookup())
    }

    fn on_segments(&self, builder: &mut Builder<'_>, src: Formula, index: &Rc<Index>, wanted: Wanted) -> Formula {
        segments::by_scatters(builder, src, index, wanted, scatter::multi_update)
    }

    fn matmul(&self, builder: &mut Builder<'_>, factors: [Formula; 2], sizes: [usize; 4]) -> Formula {
        matmul::multiply(builder, factors, sizes)
    }

    fn convolve(&self, builder: &mut Builder<'_>, job: Convolve) -> Formula {
        windows::convolve(builder, job)
    }

    fn pool(&self, builder: &mut Builder<'_>, job: Pool) -> Vec<Formula> {
        windows::pool(builder, job)
    }
}
