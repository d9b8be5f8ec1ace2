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
    /// Finds each segment's maximum.
    pub fn maxima(self, rows: &[u8], segments: Segments<'_>, max: &mut [u8]) {
        with_real!(self.dtype, T => {
            let combine = |most: T, x: T| if x > most { x } else { most };
            let how = Fold { centers: [], term: |x, []: [T; 0]| x, combine, identity: T::MIN };
            fold(how, cast_slice(rows), segments, cast_slice_mut(max));
        });
    }

    /// Leaves `exp(x - max)` in `out`, and the sum of each segment's in `sum`.
    pub fn exponentiate(self, rows: &[u8], segments: Segments<'_>, max: &[u8], sum: &mut [u8], out: &mut [u8]) {
        with_real!(self.dtype, T => {
                    let out: &mut [T] = cast_slice_mut(out);
                                let (rows, max) = (Some(cast_slice(rows)), [cast_slice(max)]);
            let longest_stretch = if segments.width == 1 { out.len() / segments.ends.len() } else { segments.width };
            if longest_stretch >= FILLS_VECTORS {
                spread(rows, segments, max, out, #[inline(always)] |x, [max]| (x - max).vector_decay());
            } else {
                spread(rows, segments, max, out, |x, [max]| x - max);
                map_in_place(out, T::vector_decay);
            }
        });
        plain(Reduction::Sum, self.dtype, out, segments, sum);
    }

    /// Turns the exponentials in `out` into the result, and spends `sum`.
    pub fn finish(self, rows: &[u8], segments: Segments<'_>, max: &[u8], sum: &mut [u8], out: &mut [u8]) {
        with_real!(self.dtype, T => {
            let (sum, out) = (&mut cast_slice_mut::<u8, T>(sum)[..segments.elements()], cast_slice_mut(out));
            if self.is_log {
                map_in_place(sum, T::vector_ln);
                spread(Some(cast_slice(rows)), segments, [cast_slice(max), sum], out, |x, [max, log]| x - max - log);
            } else {
                map_in_place(sum, T::recip);
                spread(None, segments, [sum], out, |x, [scale]| x * scale);
            }
        });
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
    fn spread<T: Real, const C: usize>(rows: Option<&[T]>, segments: Segments<'_>, centers: [&[T]; C], out: &mut [T], function: impl Fn(T, [T; C]) -> T + Copy) {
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
