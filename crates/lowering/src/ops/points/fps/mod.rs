//! Farthest point sampling, with memory that is linear in the points.

mod across;
mod within;

use std::ops::Range;
use std::sync::Arc;

use zellige_data::{DType, Operation};
use zellige_kernels::points::{Shape, Visits};
use zellige_machine::{Meter, Var};

use super::cloud::Cloud;
use crate::builder::Builder;
use crate::formula::{Formula, Operand};
use crate::ops::elementwise::contiguous;
use crate::planning::{Job, Planner};
use across::AcrossTiles;
use within::WithinTiles;

/// The words of a candidate's record before its coordinates.
const HEADER: usize = 2;
/// The instructions that compare one candidate with the best so far, or that start one slot's state.
const CANDIDATE_STEP: usize = 4;

#[inline]
fn pick_work(meter: &mut Meter, dtype: DType, shape: Shape, candidates: usize, Visits { boxes, buckets }: Visits) {
    let points = buckets * shape.slots;
    let boxes = boxes.min(shape.buckets);
    meter.instructions(CANDIDATE_STEP * candidates);
    meter.charge(
        Operation::Arithmetic,
        dtype,
        boxes * (2 * shape.dims + 1) + points * (shape.dims + 2),
    );
    meter.charge(
        Operation::Accumulate,
        dtype,
        2 * buckets.min(1) * (boxes + shape.slots) + 2 * points,
    );
}

struct Sample<'a> {
    cloud: Cloud<'a>,
    clouds: Arc<[Range<usize>]>,
    counts: Arc<[usize]>,
    /// Each cloud's first pick, counted within it.
    starts: Operand,
}

impl Job for Sample<'_> {
    type Output = Var;
}

pub fn fps(
    builder: &mut Builder<'_>,
    [points, starts]: [Formula; 2],
    dims: usize,
    clouds: &Arc<[Range<usize>]>,
    counts: &Arc<[usize]>,
) -> Var {
    let cloud = Cloud::new(builder, points, dims, clouds);
    let starts = contiguous(builder, starts);
    builder.spread(starts.var, 1);
    let job = Sample {
        cloud,
        clouds: clouds.clone(),
        counts: counts.clone(),
        starts,
    };
    Planner::new(job)
        .weigh(builder, [AcrossTiles])
        .weigh(builder, [WithinTiles])
        .emit(builder)
}
