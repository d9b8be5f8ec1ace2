//! The softmax of segments whose rows are all at hand, with one exponential for each element.
//!
//! No case is special. The maximum starts from the lowest finite value, so a segment of -inf sums to 0, and one that
//! holds +inf or NaN sums to NaN. Either way its members come out as NaN.

use bytemuck::{cast_slice, cast_slice_mut};
use zellige_data::{DType, Reduction, vectorized};

use crate::fold::{Fold, Segments, fold};
use crate::number::Real;
use crate::summary::plain;
use crate::with_real;

/// A softmax or its logarithm, of f32 or f64.
#[derive(Clone, Copy, Debug)]
pub struct Softmax {
    /// The type of every operand.
    pub dtype: DType,
    /// The logarithm is wanted.
    pub is_log: bool,
}

impl Softmax {
    /// Finds each segment's maximum, and the sum of the `exp(x - max)` that it leaves in `out`.
    pub fn begin(self, rows: &[u8], segments: Segments<'_>, [max, sum]: [&mut [u8]; 2], out: &mut [u8]) {
        with_real!(self.dtype, T => {
            let combine = |most: T, x: T| if x > most { x } else { most };
            let how = Fold { centers: [], term: |x, []: [T; 0]| x, combine, identity: T::MIN };
            fold(how, cast_slice(rows), segments, cast_slice_mut(max));
        });
        self.exponentiate(rows, segments, max, out);
        plain(Reduction::Sum, self.dtype, out, segments, sum);
    }

    /// The part of [`begin`](Self::begin) that is left when the maximum and the sum are known.
    pub fn exponentiate(self, rows: &[u8], segments: Segments<'_>, max: &[u8], out: &mut [u8]) {
        with_real!(self.dtype, T => {
            let out: &mut [T] = cast_slice_mut(out);
            spread(Some(cast_slice(rows)), segments, [cast_slice(max)], out, |x, [max]| x - max);
            map_in_place(out, T::vector_decay);
        });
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

vectorized! {
    fn map_in_place<T: Real>(values: &mut [T], function: impl Fn(T) -> T) {
        for value in values {
            *value = function(*value);
        }
    }

    /// Writes a function of each element of `rows`, or else of `out`, and of its segment's element in each center.
    fn spread<T: Real, const C: usize>(rows: Option<&[T]>, segments: Segments<'_>, centers: [&[T]; C], out: &mut [T], function: impl Fn(T, [T; C]) -> T + Copy) {
        match segments.width {
            1 => for (segment, span) in segments.rows().enumerate() {
                let own = centers.map(#[inline(always)] |center| center[segment]);
                let (rows, out) = (rows.map(|rows| &rows[span.clone()]), &mut out[span]);
                match out.len() {
                    16.. => stretch::<T, 16, C>(rows, out, #[inline(always)] |_| own.map(|center| [center; 16]), function),
                    4.. => stretch::<T, 4, C>(rows, out, #[inline(always)] |_| own.map(|center| [center; 4]), function),
                    _ => stretch::<T, 1, C>(rows, out, #[inline(always)] |_| own.map(|center| [center; 1]), function),
                }
            },
            2..4 => by_rows::<T, 2, C>(rows, segments, centers, out, function),
            4..8 => by_rows::<T, 4, C>(rows, segments, centers, out, function),
            8..16 => by_rows::<T, 8, C>(rows, segments, centers, out, function),
            16..32 => by_rows::<T, 16, C>(rows, segments, centers, out, function),
            _ => by_rows::<T, 32, C>(rows, segments, centers, out, function),
        }
    }
}

#[inline(always)]
fn by_rows<T: Real, const N: usize, const C: usize>(
    rows: Option<&[T]>,
    segments: Segments<'_>,
    centers: [&[T]; C],
    out: &mut [T],
    function: impl Fn(T, [T; C]) -> T + Copy,
) {
    let (width, mut segment) = (segments.width, 0);
    for (row, out) in out.chunks_exact_mut(width).enumerate() {
        let own = centers.map(
            #[inline(always)]
            |center| &center[segment * width..][..width],
        );
        let rows = rows.map(
            #[inline(always)]
            |rows| &rows[row * width..][..width],
        );
        stretch::<T, N, C>(
            rows,
            out,
            #[inline(always)]
            |at| {
                own.map(
                    #[inline(always)]
                    |center| vector(center, at),
                )
            },
            function,
        );
        // Counting, not looping to each end, leaves no branch to mispredict.
        segment += usize::from(row as i32 + 1 == segments.ends[segment]);
    }
}

#[inline(always)]
fn vector<T: Copy, const N: usize>(elements: &[T], at: usize) -> [T; N] {
    *elements[at..].first_chunk().expect("a stretch has at least one vector")
}

/// At least `N` elements. The last vector may overlap the one before, so it is computed before any is stored.
#[inline(always)]
fn stretch<T: Real, const N: usize, const C: usize>(
    source: Option<&[T]>,
    out: &mut [T],
    centers: impl Fn(usize) -> [[T; N]; C],
    function: impl Fn(T, [T; C]) -> T,
) {
    let compute = |out: &[T], at: usize| {
        let (mut values, centers) = (vector::<T, N>(source.unwrap_or(out), at), centers(at));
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
    };
    let (last_at, mut at) = (out.len() - N, 0);
    let last = compute(out, last_at);
    while at < last_at {
        let values = compute(out, at);
        out[at..at + N].copy_from_slice(&values);
        at += N;
    }
    out[last_at..].copy_from_slice(&last);
}
