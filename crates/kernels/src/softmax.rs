//! The softmax of segments whose rows are all at hand, with one exponential for each element.
//!
//! No case is special. The maximum starts from the lowest finite value, so a segment of -inf sums to 0, and one that
//! holds +inf or NaN sums to NaN. Either way its members come out as NaN.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use zellige_data::{DType, Reduction, vectorized};

use crate::fold::{Fold, Segments, ask_ahead, block, fold};
use crate::number::Real;
use crate::summary::plain;
use crate::with_real;

/// Stretches of fewer elements would waste the lanes of an exponential, which then takes a pass of its own.
const FILLS_VECTORS: usize = 16;

/// A softmax or its logarithm, of f32 or f64.
#[derive(Clone, Copy, Debug)]
pub struct Softmax {
    /// The type of every operand.
    pub dtype: DType,
    /// The logarithm is wanted.
    pub is_log: bool,
}

impl Softmax {
    /// Normalises whole segments. `spare` has two planes, with a row for each segment.
    pub fn apply(self, rows: &[u8], segments: Segments<'_>, spare: [&mut [u8]; 2], out: &mut [u8]) {
        with_real!(self.dtype, T => {
            let (rows, out): (&[T], &mut [T]) = (cast_slice(rows), cast_slice_mut(out));
            let [max, sum]: [&mut [T]; 2] = spare.map(cast_slice_mut);
            let combine = |most: T, x: T| if x > most { x } else { most };
            fold(Fold { centers: [], term: |x, []: [T; 0]| x, combine, identity: T::MIN }, rows, segments, max);
            exponentiate(rows, segments, max, out);
            plain(Reduction::Sum, self.dtype, cast_slice(out), segments, cast_slice_mut(sum));
            self.finish(rows, segments, max, &mut sum[..segments.elements()], out);
        });
    }

    /// Normalises some rows of one segment, whose maximum and sum are known. It spends `sum`.
    pub fn apply_known(self, rows: &[u8], max: &[u8], sum: &mut [u8], out: &mut [u8]) {
        with_real!(self.dtype, T => {
            let (rows, max, sum): (&[T], &[T], _) = (cast_slice(rows), cast_slice(max), cast_slice_mut(sum));
            let segment = Segments { width: max.len(), is_vector: max.len() == 1, ends: &[(rows.len() / max.len()) as i32] };
            let out = cast_slice_mut(out);
            if !self.is_log {
                exponentiate(rows, segment, max, out);
            }
            self.finish(rows, segment, max, sum, out);
        });
    }

    /// Turns the exponentials in `out` into the result, and spends `sum`.
    fn finish<T: Real>(self, rows: &[T], segments: Segments<'_>, max: &[T], sum: &mut [T], out: &mut [T]) {
        if self.is_log {
            map_in_place(sum, T::vector_ln);
            spread(Some(rows), segments, [max, sum], out, |x, [max, log]| x - max - log);
        } else {
            map_in_place(sum, T::recip);
            spread(None, segments, [sum], out, |x, [scale]| x * scale);
        }
    }
}

/// Leaves `exp(x - max)` in `out`.
fn exponentiate<T: Real>(rows: &[T], segments: Segments<'_>, max: &[T], out: &mut [T]) {
    let longest_stretch = if segments.width == 1 {
        out.len() / segments.ends.len()
    } else {
        segments.width
    };
    if longest_stretch >= FILLS_VECTORS {
        spread(
            Some(rows),
            segments,
            [max],
            out,
            #[inline(always)]
            |x, [max]| (x - max).vector_decay(),
        );
    } else {
        spread(Some(rows), segments, [max], out, |x, [max]| x - max);
        map_in_place(out, T::vector_decay);
    }
}

/// Gives each member of a segment that segment's row of `values`, which are f32 or f64.
pub fn repeat(dtype: DType, segments: Segments<'_>, values: &[u8], out: &mut [u8]) {
    with_real!(dtype, T => spread::<T, 1>(None, segments, [cast_slice(values)], cast_slice_mut(out), |_, [value]| value));
}

vectorized! {
    wide:

    fn map_in_place<T: Real>(values: &mut [T], function: impl Fn(T) -> T) {
        for value in values {
            *value = function(*value);
        }
    }

    /// Writes a function of each element of `rows`, or else of `out`, and of its segment's element in each center.
    fn spread<T: Real, const C: usize>(
        rows: Option<&[T]>,
        segments: Segments<'_>,
        centers: [&[T]; C],
        out: &mut [T],
        function: impl Fn(T, [T; C]) -> T + Copy,
    ) {
        if segments.width == 1 {
            return along_lanes(rows, segments, centers, out, function);
        }
        let mut first = 0;
        while first < segments.width {
            let block = (1 << (segments.width - first).ilog2()).min(32);
            match block {
                1 => columns::<T, 1, C>(rows, segments, centers, first, out, function),
                2 => columns::<T, 2, C>(rows, segments, centers, first, out, function),
                4 => columns::<T, 4, C>(rows, segments, centers, first, out, function),
                8 => columns::<T, 8, C>(rows, segments, centers, first, out, function),
                16 => columns::<T, 16, C>(rows, segments, centers, first, out, function),
                _ => columns::<T, 32, C>(rows, segments, centers, first, out, function),
            }
            first += block;
        }
    }
}

#[inline(always)]
fn apply<T: Real, const N: usize, const C: usize>(
    mut values: [T; N],
    centers: &[[T; N]; C],
    function: impl Fn(T, [T; C]) -> T,
) -> [T; N] {
    for lane in 0..N {
        values[lane] = function(
            values[lane],
            std::array::from_fn(
                #[inline(always)]
                |center| centers[center][lane],
            ),
        );
    }
    values
}

#[inline(always)]
fn columns<T: Real, const N: usize, const C: usize>(
    rows: Option<&[T]>,
    segments: Segments<'_>,
    centers: [&[T]; C],
    first: usize,
    out: &mut [T],
    function: impl Fn(T, [T; C]) -> T + Copy,
) {
    let (width, mut at) = (segments.width, first);
    for (segment, &end) in segments.ends.iter().enumerate() {
        let mut own = [[T::ZERO; N]; C];
        for (own, center) in own.iter_mut().zip(centers) {
            *own = *block(center, segment * width + first);
        }
        while at < end as usize * width {
            let values = apply(*block(rows.unwrap_or(out), at), &own, function);
            ask_ahead(block::<T, N>(out, at));
            out[at..][..N].copy_from_slice(&values);
            at += width;
        }
    }
}

#[inline(always)]
fn along_lanes<T: Real, const C: usize>(
    rows: Option<&[T]>,
    segments: Segments<'_>,
    centers: [&[T]; C],
    out: &mut [T],
    function: impl Fn(T, [T; C]) -> T + Copy,
) {
    for (segment, span) in segments.rows().enumerate() {
        let own = std::array::from_fn(
            #[inline(always)]
            |center| centers[center][segment],
        );
        match span.len() {
            16.. => stretch::<T, 16, C>(rows, span, own, out, function),
            8.. => stretch::<T, 8, C>(rows, span, own, out, function),
            4.. => stretch::<T, 4, C>(rows, span, own, out, function),
            _ => stretch::<T, 1, C>(rows, span, own, out, function),
        }
    }
}

/// At least `N` elements. The last vector may overlap the one before, so it is computed before any is stored.
#[inline(always)]
fn stretch<T: Real, const N: usize, const C: usize>(
    rows: Option<&[T]>,
    span: Range<usize>,
    centers: [T; C],
    out: &mut [T],
    function: impl Fn(T, [T; C]) -> T + Copy,
) {
    let (centers, mut at) = (
        std::array::from_fn(
            #[inline(always)]
            |center| [centers[center]; N],
        ),
        span.start,
    );
    let last = apply(*block(rows.unwrap_or(out), span.end - N), &centers, function);
    while at + N < span.end {
        let values = apply(*block(rows.unwrap_or(out), at), &centers, function);
        ask_ahead(block::<T, N>(out, at));
        out[at..][..N].copy_from_slice(&values);
        at += N;
    }
    out[span.end - N..][..N].copy_from_slice(&last);
}
