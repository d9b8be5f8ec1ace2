//! The sizes that planners try, and the pieces that they give.

use std::ops::Range;

use zellige_data::AXES;

/// Numbers from `most` down to 1, each about 0.7 of the one before.
pub fn ladder(most: usize) -> impl Iterator<Item = usize> + Clone {
    std::iter::successors(Some(most.max(1)), |&count| (count > 1).then(|| (count * 5 / 7).max(1)))
}

/// `len` and each half of it, rounded up, down to 1.
pub fn halvings(len: usize) -> impl Iterator<Item = usize> + Clone {
    std::iter::successors(Some(len.max(1)), |&size| (size > 1).then(|| size.div_ceil(2)))
}

/// The columns that a vertex might sum. A vector holds two, so one alone would be no quicker.
pub fn column_counts(width: usize) -> impl Iterator<Item = usize> + Clone {
    halvings(width).filter(move |&columns| columns >= width.min(2))
}

/// `range` in pieces of `size`, and what is left.
pub fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    range
        .clone()
        .step_by(size)
        .map(move |start| start..range.end.min(start + size))
}

/// Spans of these sizes, one after another.
pub fn end_to_end(sizes: impl IntoIterator<Item = usize>) -> Vec<Range<usize>> {
    sizes
        .into_iter()
        .scan(0, |end, size| Some(std::mem::replace(end, *end + size)..*end))
        .collect()
}

/// The size of `len` in `lanes` even parts, or in as few trips of those as keep it within `most`.
pub fn even_size(len: usize, lanes: usize, most: usize) -> usize {
    let trips = len.div_ceil(lanes * most.max(1)).max(1);
    len.div_ceil(lanes * trips).max(1)
}

/// The sizes of at most `count` boxes that are each one stretch of a row-major `shape`.
pub fn stretches(shape: [usize; AXES], mut count: usize) -> [usize; AXES] {
    shape.map(|len| {
        let size = len.div_ceil(count.max(1));
        count /= len;
        size
    })
}

/// The sizes of the largest box of at most `elements` that is one stretch of a row-major `shape`.
pub fn stretch_of(shape: [usize; AXES], elements: usize) -> [usize; AXES] {
    std::array::from_fn(|axis| (elements / shape[axis + 1..].iter().product::<usize>()).clamp(1, shape[axis]))
}
