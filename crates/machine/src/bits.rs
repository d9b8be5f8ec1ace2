//! A set of positions.

use std::ops::Range;

#[derive(Clone, Debug, Default)]
pub struct Bits {
    pub words: Vec<u64>,
}

/// The words that a range touches, each with the mask of its bits in the range.
fn masks(range: Range<usize>) -> impl Iterator<Item = (usize, u64)> {
    let words = if range.is_empty() {
        0..0
    } else {
        range.start / 64..range.end.div_ceil(64)
    };
    words.map(move |word| {
        let from_start = if word == range.start / 64 {
            !0 << (range.start % 64)
        } else {
            !0
        };
        let to_end = if word == range.end / 64 {
            !(!0 << (range.end % 64))
        } else {
            !0
        };
        (word, from_start & to_end)
    })
}

impl Bits {
    pub fn new(len: usize) -> Self {
        Self {
            words: vec![0; len.div_ceil(64)],
        }
    }

    /// Adds a range, and returns how many of its positions are new.
    pub fn insert(&mut self, range: Range<usize>) -> usize {
        let insert = |(word, mask): (usize, u64)| {
            let new = mask & !self.words[word];
            self.words[word] |= mask;
            new.count_ones() as usize
        };
        masks(range).map(insert).sum()
    }

    pub fn count(&self, range: Range<usize>) -> usize {
        masks(range)
            .map(|(word, mask)| (self.words[word] & mask).count_ones() as usize)
            .sum()
    }

    pub fn first_missing(&self, range: Range<usize>) -> Option<usize> {
        let gaps = masks(range).map(|(word, mask)| (word, mask & !self.words[word]));
        gaps.filter(|&(_, gap)| gap != 0)
            .map(|(word, gap)| word * 64 + gap.trailing_zeros() as usize)
            .next()
    }
}
