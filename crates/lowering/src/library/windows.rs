//! The library's convolution and pooling. A convolution's operands lie as its forward pass wants them.

use zellige_data::{DType, Slide};
use zellige_graph::Unknown;

use super::elementwise::regrouped;
use super::vertices::{self, METHODS, ODD_PIXELS, WIDE_ENGINES};
use super::{MEMORY_PROPORTION, within_memory_proportion};
use crate::builder::Builder;
use crate::formula::{Formula, Operand};
use crate::ops::elementwise::{contiguous, store, stored};
use crate::ops::windows::convolve::{Choices, Convolve};
use crate::ops::windows::pool::Pool;

pub fn convolve(builder: &mut Builder<'_>, mut job: Convolve) -> Formula {
    let (numerics, target) = (builder.numerics(), builder.chip().target);
    // A result whose sums are too large to keep beside it is rounded slice by slice.
    let both_bytes = job.elements.div_ceil(target.tiles) * (DType::F32.size() + DType::F16.size());
    let keeps_sums = !numerics.half_partials && both_bytes as f64 <= MEMORY_PROPORTION * target.tile_bytes as f64;
    let (dtype, channels) = (job.operands[0].dtype(), job.shapes[0][1]);
    let vector = target.compute.vector_bytes.div_ceil(dtype.size());
    let is_first_layer = job.op.unknown == Unknown::Windows && job.op.groups == 1 && channels < vector;
    let has_odd_pixels = is_first_layer && dtype == DType::F16 && channels % 2 == 1 && job.op.windows.taps() > 1;
    let choices = Choices {
        methods: if has_odd_pixels { &ODD_PIXELS } else { &METHODS },
        filter_grain: WIDE_ENGINES,
        rounds_later: keeps_sums || numerics.stochastic_rounding,
    };
    let is_padded = job.op.groups == 1 && !channels.is_multiple_of(vector);
    let are_regrouped = match job.op.unknown {
        Unknown::Windows => [is_padded; 2],
        Unknown::Places => [is_padded, true],
        Unknown::Weights => [true; 2],
    };
    builder.in_boxes(|builder| {
        drop_skipped_places(builder, &mut job);
        for (operand, _) in job
            .operands
            .iter_mut()
            .zip(are_regrouped)
            .filter(|&(_, is_regrouped)| is_regrouped)
        {
            *operand = regrouped(builder, operand.clone());
        }
        let result = within_memory_proportion(builder, |builder| job.lower(builder, &choices));
        stored(builder, result).into()
    })
}

/// Windows of one tap with a stride are sent only the places that they read.
fn drop_skipped_places(builder: &mut Builder<'_>, job: &mut Convolve) {
    let skips = |slide: &Slide| {
        (slide.taps, slide.padding) == (1, 0) && slide.stride > 1 && (slide.windows - 1) * slide.stride < slide.places
    };
    let slides = &mut job.op.windows.0;
    if job.op.unknown == Unknown::Places || !slides.iter().any(skips) {
        return;
    }
    let Operand { var, view, .. } = contiguous(builder, job.operands[0].clone());
    let shape = [
        &[job.shapes[0][0] * job.shapes[0][1]][..],
        &slides.map(|slide| slide.places),
    ]
    .concat();
    let mut view = view.reshaped(&shape).expect("a contiguous view has any shape");
    for (axis, slide) in (1..).zip(slides).filter(|(_, slide)| skips(slide)) {
        view = view.sliced(axis, 0, slide.stride as isize, slide.windows);
        *slide = Slide::pointwise(slide.windows);
    }
    job.shapes[0][2] = job.op.windows.places();
    job.operands[0] = store(
        builder,
        Operand {
            var,
            view,
            lookup: None,
        }
        .into(),
    )
    .into();
}

pub fn pool(builder: &mut Builder<'_>, job: Pool) -> Vec<Formula> {
    builder.in_boxes(|builder| job.lower(builder, vertices::pooling))
}
