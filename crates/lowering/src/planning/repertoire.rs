//! What differs between zellige's own plans and those of Graphcore's library.

use std::rc::Rc;

use zellige_graph::passes::Passes;
use zellige_machine::{Target, Var};

use super::Preference;
use crate::builder::Builder;
use crate::formula::Formula;
use crate::ops::elementwise::{self, Store};
use crate::ops::index::Index;
use crate::ops::matmul;
use crate::ops::segments::{self, Wanted};
use crate::ops::windows::convolve::Convolve;
use crate::ops::windows::pool::{self, Pool};

/// What a compiler does as a matter of course, whatever the op.
#[derive(Clone, Copy)]
pub struct Habits {
    /// Steps share supersteps.
    pub shares_supersteps: bool,
    /// It takes measures of its own to make a program fit.
    pub fits_by_itself: bool,
    /// An index that is known at compile time is used as a list of rows.
    pub knows_constant_indices: bool,
    /// An index that comes at run time is taken to be as orderly as that of a sample call.
    pub guesses_at_indices: bool,
    /// A tensor may lie in the strided boxes that an op wants, and not only in stretches.
    pub lays_out_in_boxes: bool,
    /// An op spreads over the tiles that suit it, whatever it takes to bring its operands there.
    pub ignores_copies: bool,
    /// An op that adds a multiple of one tensor to another is one step, even if no others are fused.
    pub has_scaled_add: bool,
    /// An activation or an optimiser's step is fused, and an op on f16 stores no f32 tensor, even if no others are.
    pub has_whole_ops: bool,
    /// A sine is a polynomial, where that is quicker than the chip's software routine.
    pub has_polynomial_sine: bool,
    /// Points are put in the order of a space-filling curve, where that pays.
    pub orders_points: bool,
    /// A recurrent layer is a routine of its own. That arranges its weights before the loop, multiplies each step's input
    /// within it, and fuses the arithmetic of its gates.
    pub has_cell_routines: bool,
}

/// The strategies of one compiler.
pub trait Repertoire: Sync {
    fn habits(&self) -> Habits;

    /// Those of the passes that it has.
    fn passes(&self, wanted: Passes) -> Passes;

    fn preference(&self, room: usize, target: &Target) -> Preference;

    /// Evaluates a formula into a variable.
    fn store(&self, builder: &mut Builder<'_>, job: Store) -> Var;

    /// The same for a formula that is one lookup by run-time keys.
    fn gather(&self, builder: &mut Builder<'_>, job: Store) -> Var;

    /// `src` has a row for each key, and elements.
    fn on_segments(&self, builder: &mut Builder<'_>, src: Formula, index: &Rc<Index>, wanted: Wanted) -> Formula;

    /// `[batch, m, k]` times `[batch, k, n]`, where none of the sizes is 0.
    fn matmul(&self, builder: &mut Builder<'_>, factors: [Formula; 2], sizes: [usize; 4]) -> Formula;

    fn convolve(&self, builder: &mut Builder<'_>, job: Convolve) -> Formula;

    fn pool(&self, builder: &mut Builder<'_>, job: Pool) -> Vec<Formula>;
}

/// Anything that the chip can do.
pub struct Best;

impl Repertoire for Best {
    fn habits(&self) -> Habits {
        Habits {
            shares_supersteps: true,
            fits_by_itself: true,
            knows_constant_indices: true,
            guesses_at_indices: true,
            lays_out_in_boxes: true,
            ignores_copies: false,
            has_scaled_add: false,
            has_whole_ops: false,
            has_polynomial_sine: true,
            orders_points: true,
            has_cell_routines: false,
        }
    }

    fn passes(&self, wanted: Passes) -> Passes {
        wanted
    }

    fn preference(&self, room: usize, target: &Target) -> Preference {
        Preference::sparing(room, target)
    }

    fn store(&self, builder: &mut Builder<'_>, job: Store) -> Var {
        elementwise::evaluate(builder, job)
    }

    fn gather(&self, builder: &mut Builder<'_>, job: Store) -> Var {
        elementwise::gather(builder, job)
    }

    fn on_segments(&self, builder: &mut Builder<'_>, src: Formula, index: &Rc<Index>, wanted: Wanted) -> Formula {
        segments::by_best_strategy(builder, src, index, wanted)
    }

    fn matmul(&self, builder: &mut Builder<'_>, factors: [Formula; 2], sizes: [usize; 4]) -> Formula {
        matmul::as_they_lie(builder, factors, sizes, matmul::OWN)
    }

    fn convolve(&self, builder: &mut Builder<'_>, job: Convolve) -> Formula {
        job.by_best_plan(builder)
    }

    fn pool(&self, builder: &mut Builder<'_>, job: Pool) -> Vec<Formula> {
        job.lower(builder, pool::price)
    }
}
