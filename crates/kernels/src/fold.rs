//! The one loop behind every reduction: combines the rows of each segment, with the totals in registers.

use zellige_data::{CACHE_LINE, prefetch, vectorized};

use crate::number::Number;

/// Long segments are combined in parts of this many rows, which keeps their rounding error small.
const PART: usize = 256;
const LANES: usize = 16;
/// How far ahead of a stream its bytes are asked for. The host's own prefetching stops at each page.
const STREAM_AHEAD: usize = 4096;
/// A shorter segment of one column is not worth gathering from the lanes.
const FEW: usize = 12;

/// Consecutive groups of the rows of a matrix. None is empty.
#[derive(Clone, Copy, Debug)]
pub struct Segments<'a> {
    /// The elements in a row.
    pub width: usize,
    /// The whole matrix has one column, which is summed in another order than a column that is cut from a wider one.
    pub is_vector: bool,
    /// The row after each segment's last.
    pub ends: &'a [i32],
}

impl Segments<'_> {
    /// The rows of each segment.
    #[inline(always)]
    pub fn rows(&self) -> impl Iterator<Item = std::ops::Range<usize>> {
        self.ends.iter().scan(0, |start, &end| {
            Some(std::mem::replace(start, end as usize)..end as usize)
        })
    }

    /// The elements in one row for each segment.
    pub fn elements(&self) -> usize {
        self.width * self.ends.len()
    }
}

/// How to turn the elements of a segment's column into one.
#[derive(Clone, Copy)]
pub struct Fold<'a, T, Term, Combine, const CENTERS: usize> {
    /// Matrices with one row for each segment, whose elements `term` is given beside each member.
    pub centers: [&'a [T]; CENTERS],
    pub term: Term,
    pub combine: Combine,
    /// What `combine` leaves everything unchanged with.
    pub identity: T,
}

vectorized! {
    /// Writes one row to `out` for each segment.
    pub fn fold<
        T: Number,
        Term: Fn(T, [T; CENTERS]) -> T + Copy,
        Combine: Fn(T, T) -> T + Copy,
        const CENTERS: usize,
    >(
        how: Fold<'_, T, Term, Combine, CENTERS>,
        rows: &[T],
        segments: Segments<'_>,
        out: &mut [T],
    ) {
        let width = segments.width;
        if segments.is_vector {
            return how.along_lanes(rows, segments, out);
        }
        let mut done = 0;
        while done < width {
            // The last block may overlap the one before it, which only computes some columns twice.
            let block = (width - done).next_power_of_two().clamp(2, 64).min(1 << width.ilog2());
            let first = done.min(width - block);
            match block {
                1 => how.columns::<1>(rows, segments, first, out),
                2 => how.columns::<2>(rows, segments, first, out),
                4 => how.columns::<4>(rows, segments, first, out),
                8 => how.columns::<8>(rows, segments, first, out),
                16 => how.columns::<16>(rows, segments, first, out),
                32 => how.columns::<32>(rows, segments, first, out),
                _ => how.columns::<64>(rows, segments, first, out),
            }
            done = first + block;
        }
    }
}

/// Asks for the cache lines that a stream will reach after this block.
#[inline(always)]
pub fn ask_ahead<T, const N: usize>(block: &[T; N]) {
    for line in 0..size_of_val(block) / CACHE_LINE {
        prefetch(
            block
                .as_ptr()
                .cast::<u8>()
                .wrapping_add(STREAM_AHEAD + line * CACHE_LINE),
        );
    }
}

#[inline(always)]
pub fn block<T: Copy, const N: usize>(elements: &[T], start: usize) -> &[T; N] {
    elements[start..]
        .first_chunk()
        .expect("the block lies within the matrix")
}

impl<T: Number, Term: Fn(T, [T; CENTERS]) -> T + Copy, Combine: Fn(T, T) -> T + Copy, const CENTERS: usize>
    Fold<'_, T, Term, Combine, CENTERS>
{
    #[inline(always)]
    fn columns<const N: usize>(self, rows: &[T], segments: Segments<'_>, first: usize, out: &mut [T]) {
        let (width, mut row) = (segments.width, 0);
        for (segment, &end) in segments.ends.iter().enumerate() {
            let at = segment * width + first;
            let mut centers = [[self.identity; N]; CENTERS];
            for (center, matrix) in centers.iter_mut().zip(self.centers) {
                *center = *block(matrix, at);
            }
            let mut total = [self.identity; N];
            while row < end as usize {
                let (mut part, stop) = ([self.identity; N], (row + PART).min(end as usize));
                while row < stop {
                    let members: &[T; N] = block(rows, row * width + first);
                    ask_ahead(members);
                    for lane in 0..N {
                        let term = (self.term)(
                            members[lane],
                            std::array::from_fn(
                                #[inline(always)]
                                |center| centers[center][lane],
                            ),
                        );
                        part[lane] = (self.combine)(part[lane], term);
                    }
                    row += 1;
                }
                for lane in 0..N {
                    total[lane] = (self.combine)(total[lane], part[lane]);
                }
            }
            out[at..at + N].copy_from_slice(&total);
        }
    }

    /// For one column, the lanes take turns along the segment, and those past its end are masked.
    #[inline(always)]
    fn along_lanes(self, rows: &[T], segments: Segments<'_>, out: &mut [T]) {
        let mut padded = [self.identity; 2 * LANES];
        let tail = rows.len().saturating_sub(LANES);
        padded[..rows.len() - tail].copy_from_slice(&rows[tail..]);
        let mut start = 0;
        for (segment, (&end, out)) in segments.ends.iter().zip(out).enumerate() {
            let (end, centers) = (
                end as usize,
                std::array::from_fn(
                    #[inline(always)]
                    |center| self.centers[center][segment],
                ),
            );
            if end - start < FEW {
                *out = self.identity;
                for &member in &rows[std::mem::replace(&mut start, end)..end] {
                    *out = (self.combine)(*out, (self.term)(member, centers));
                }
                continue;
            }
            if end - start == LANES {
                let members: &[T; LANES] = block(rows, std::mem::replace(&mut start, end));
                let terms: [T; LANES] = std::array::from_fn(
                    #[inline(always)]
                    |lane| (self.combine)(self.identity, (self.term)(members[lane], centers)),
                );
                [*out] = self.halve(self.halve::<4, 2>(self.halve::<8, 4>(self.halve::<16, 8>(terms))));
                continue;
            }
            let mut totals = [self.identity; LANES];
            let (whole, rest) = rows[start..end].as_chunks::<{ 4 * LANES }>();
            for part in whole.chunks(PART) {
                let mut partial = [self.identity; 4 * LANES];
                for members in part {
                    ask_ahead(members);
                    for lane in 0..4 * LANES {
                        partial[lane] = (self.combine)(partial[lane], (self.term)(members[lane], centers));
                    }
                }
                let partial: [T; LANES] = self.halve(self.halve::<{ 4 * LANES }, { 2 * LANES }>(partial));
                for lane in 0..LANES {
                    totals[lane] = (self.combine)(totals[lane], partial[lane]);
                }
            }
            start = end - rest.len();
            while start < end {
                let members: &[T; LANES] = if start < tail {
                    block(rows, start)
                } else {
                    block(&padded, start - tail)
                };
                let left = (end - start) as i32;
                for lane in 0..LANES {
                    let term = std::hint::select_unpredictable(
                        (lane as i32) < left,
                        (self.term)(members[lane], centers),
                        self.identity,
                    );
                    totals[lane] = (self.combine)(totals[lane], term);
                }
                start += LANES;
            }
            start = end;
            // Hiding the totals stops the optimiser from narrowing the loops above to suit this last step.
            [*out] =
                self.halve(self.halve::<4, 2>(self.halve::<8, 4>(self.halve::<16, 8>(std::hint::black_box(totals)))));
        }
    }

    #[inline(always)]
    fn halve<const N: usize, const HALF: usize>(self, lanes: [T; N]) -> [T; HALF] {
        let mut halved = [self.identity; HALF];
        for lane in 0..HALF {
            halved[lane] = (self.combine)(lanes[lane], lanes[lane + HALF]);
        }
        halved
    }
}
