//! Checks, sorts and scans indices.

use bytemuck::cast_slice;
use zellige_data::{DType, Element, vectorized, with_element};

use crate::lanes::lanes_where;
use crate::number::Real;
use crate::with_real;

vectorized! {
    fn narrow<T: Element>(index: &[T], limit: u64, keys: &mut [i32]) -> u64 {
        let mut worst = 0;
        for (key, entry) in keys.iter_mut().zip(index) {
            *key = entry.to_i64() as i32;
            worst = worst.max(entry.to_i64() as u64);
        }
        worst.saturating_add(1).saturating_sub(limit)
    }

    pub(crate) fn all_finite<T: Real>(values: &[T]) -> bool {
        values.iter().fold(true, |all, value| all & value.is_finite())
    }

    /// Whether keys never decrease.
    pub fn is_sorted(keys: &[i32]) -> bool {
        keys.iter().zip(keys.get(1..).unwrap_or(&[])).fold(true, |all, (before, key)| all & (before <= key))
    }
}

/// Copies a non-empty i32 or i64 index as i32, and returns the position of the first entry outside `0..limit`.
pub fn to_keys(dtype: DType, index: &[u8], limit: usize, keys: &mut [i32]) -> Option<usize> {
    with_element!(dtype, [I32 i32, I64 i64], T => {
        let index: &[T] = cast_slice(index);
        let outside = |entry: &T| entry.to_i64() as u64 >= limit as u64;
        (narrow(index, limit as u64, keys) > 0).then(|| index.iter().position(outside)).flatten()
    })
}

/// The position of the first NaN or infinity.
pub fn first_non_finite(dtype: DType, values: &[u8]) -> Option<usize> {
    with_real!(dtype, T => {
        let values: &[T] = cast_slice(values);
        (!all_finite(values)).then(|| values.iter().position(|value| !value.is_finite())).flatten()
    })
}

/// Keys that are alone (`stride` 1), or each the last word of a (position, key) pair (`stride` 2).
#[derive(Clone, Copy, Debug)]
pub struct Keys<'a> {
    /// The words.
    pub words: &'a [i32],
    /// The words for each key.
    pub stride: usize,
}

macro_rules! with_keys {
    ($keys:expr, $name:ident => $body:expr) => {
        if $keys.stride == 1 {
            let $name = $keys.words.iter().copied();
            $body
        } else {
            let $name = $keys.words.as_chunks::<2>().0.iter().map(|pair| pair[1]);
            $body
        }
    };
}

impl Keys<'_> {
    /// The number of keys.
    pub fn count(self) -> usize {
        if self.stride == 1 {
            self.words.len()
        } else {
            self.words.len() / 2
        }
    }

    /// Counts each digit: the bits of a key from `shift` up that index `counts`, whose length is a power of two.
    pub fn histogram(self, shift: u32, counts: &mut [i32]) {
        counts.fill(0);
        let Some(mask) = counts.len().checked_sub(1) else {
            return;
        };
        with_keys!(self, keys => keys.for_each(|key| counts[(key as u32 >> shift) as usize & mask] += 1));
    }

    /// Gives each key the next place of its digit.
    pub fn rank(self, shift: u32, next: &mut [i32], places: &mut [i32]) {
        let Some(mask) = next.len().checked_sub(1) else { return };
        with_keys!(self, keys => keys.zip(places).for_each(|(key, place)| {
            let next = &mut next[(key as u32 >> shift) as usize & mask];
            *place = std::mem::replace(next, *next + 1);
        }));
    }

    /// Finds the runs of equal keys. Writes the end and the key of each, and returns how many there are.
    pub fn runs(self, ends: &mut [i32], run_keys: &mut [i32]) -> usize {
        let count = match self.stride {
            1 => ends_of_runs::<1>(self.words, ends),
            _ => ends_of_runs::<2>(self.words, ends),
        };
        for (key, &end) in run_keys.iter_mut().zip(&ends[..count]) {
            *key = self.words[end as usize * self.stride - 1];
        }
        count
    }
}

vectorized! {
    fn ends_of_runs<const STRIDE: usize>(words: &[i32], ends: &mut [i32]) -> usize {
        const LANES: usize = 64;
        let keys = words.as_chunks::<STRIDE>().0;
        let Some(following) = keys.get(1..) else { return 0 };
        let ((whole, _), (after, rest)) = (keys.as_chunks::<LANES>(), following.as_chunks::<LANES>());
        let mut count = 0;
        for (chunk, (keys, after)) in whole.iter().zip(after).enumerate() {
            for lane in lanes_where::<LANES>(#[inline(always)] |lane| differ(keys[lane], after[lane])) {
                ends[count] = (chunk * LANES + lane + 1) as i32;
                count += 1;
            }
        }
        // Writing every time avoids a branch that could not be predicted.
        for end in keys.len() - rest.len()..keys.len() {
            ends[count] = end as i32;
            count += usize::from(differ(keys[end - 1], keys[end]));
        }
        ends[count] = keys.len() as i32;
        count + 1
    }
}

/// Comparing a pair as one word saves taking its key out first.
#[inline(always)]
fn differ<const STRIDE: usize>(a: [i32; STRIDE], b: [i32; STRIDE]) -> bool {
    let word = |pair: [i32; STRIDE]| u64::from(pair[0] as u32) | u64::from(pair[STRIDE - 1] as u32) << 32;
    if STRIDE == 1 {
        a != b
    } else {
        (word(a) ^ word(b)) >> 32 != 0
    }
}

/// Pairs each key with a word, such as its position.
pub fn pair_up(words: impl Iterator<Item = i32>, keys: &[i32], pairs: &mut [i32]) {
    for ((pair, &key), word) in pairs.as_chunks_mut().0.iter_mut().zip(keys).zip(words) {
        *pair = [word, key];
    }
}

/// Replaces each value with the sum of those before it, and returns the sum of all.
pub fn exclusive_scan(values: &mut [i32]) -> i32 {
    values
        .iter_mut()
        .fold(0, |total, value| total + std::mem::replace(value, total))
}
