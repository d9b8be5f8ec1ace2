//! Lists the keys that name some rows of a table.
#![allow(unsafe_code)]

use std::ops::Range;

/// Keys, each with its position.
#[derive(Default)]
pub struct Found {
    pub(crate) keys: Vec<i32>,
    positions: Vec<i32>,
}

impl Found {
    /// Forgets them all.
    pub fn clear(&mut self) {
        self.keys.clear();
        self.positions.clear();
    }

    /// The keys, in the order in which they were found.
    pub fn keys(&self) -> &[i32] {
        &self.keys
    }

    /// The position of each.
    pub fn positions(&self) -> &[i32] {
        &self.positions
    }

    /// Adds those of the keys at `positions` that name one of `rows`. It takes no branch that depends on a key.
    pub fn search(&mut self, keys: &[i32], positions: Range<usize>, rows: &Range<usize>) {
        let keys = &keys[positions.clone()];
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx512f") {
            // SAFETY: the processor has the instructions.
            return unsafe { self.compress(keys, positions.start, rows) };
        }
        self.one_by_one(keys, positions.start, rows);
    }

    fn one_by_one(&mut self, keys: &[i32], first: usize, rows: &Range<usize>) {
        let mut len = self.keys.len();
        self.keys.resize(len + keys.len(), 0);
        self.positions.resize(len + keys.len(), 0);
        for (&key, position) in keys.iter().zip(first as i32..) {
            self.keys[len] = key;
            self.positions[len] = position;
            len += usize::from((key.wrapping_sub(rows.start as i32) as u32 as usize) < rows.len());
        }
        self.keys.truncate(len);
        self.positions.truncate(len);
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f,popcnt")]
    fn compress(&mut self, keys: &[i32], first: usize, rows: &Range<usize>) {
        use std::arch::x86_64::{
            _mm512_add_epi32, _mm512_loadu_epi32, _mm512_mask_cmplt_epu32_mask, _mm512_maskz_compress_epi32,
            _mm512_maskz_loadu_epi32, _mm512_set1_epi32, _mm512_storeu_epi32, _mm512_sub_epi32,
        };
        const LANES: usize = 16;
        const AHEAD: usize = 1024;
        let mut len = self.keys.len();
        self.keys.reserve(keys.len() + LANES);
        self.positions.reserve(keys.len() + LANES);
        let (start, count) = (
            _mm512_set1_epi32(rows.start as i32),
            _mm512_set1_epi32(rows.len() as i32),
        );
        let lanes: [i32; LANES] = std::array::from_fn(|lane| (first + lane) as i32);
        // SAFETY: the array is one vector.
        let mut positions = unsafe { _mm512_loadu_epi32(lanes.as_ptr()) };
        let lists = [self.keys.as_mut_ptr(), self.positions.as_mut_ptr()];
        for block in keys.chunks(LANES) {
            zellige_data::prefetch(block.as_ptr().wrapping_add(AHEAD).cast());
            let present = u16::MAX >> (LANES - block.len());
            // SAFETY: the mask keeps the load within the block.
            let own = unsafe { _mm512_maskz_loadu_epi32(present, block.as_ptr()) };
            let inside = _mm512_mask_cmplt_epu32_mask(present, _mm512_sub_epi32(own, start), count);
            for (list, values) in lists.into_iter().zip([own, positions]) {
                // SAFETY: each list has room for every key, and for a whole vector after the last.
                unsafe { _mm512_storeu_epi32(list.add(len), _mm512_maskz_compress_epi32(inside, values)) };
            }
            len += inside.count_ones() as usize;
            positions = _mm512_add_epi32(positions, _mm512_set1_epi32(LANES as i32));
        }
        // SAFETY: that many elements of each were written.
        unsafe {
            self.keys.set_len(len);
            self.positions.set_len(len);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_searches_find_exactly_the_keys_of_the_rows() {
        let keys: Vec<i32> = (0..100).map(|nth| nth * 7 % 23 - 1).collect();
        for positions in [0..0, 3..4, 5..21, 1..100] {
            let (mut either, mut plain) = (Found::default(), Found::default());
            let mut expected = Vec::new();
            for rows in [0..9, 4..30] {
                either.search(&keys, positions.clone(), &rows);
                plain.one_by_one(&keys[positions.clone()], positions.start, &rows);
                let own = positions.clone().filter(|&at| rows.contains(&(keys[at] as usize)));
                expected.extend(own.map(|at| (keys[at], at as i32)));
            }
            for found in [either, plain] {
                assert_eq!(
                    std::iter::zip(found.keys, found.positions).collect::<Vec<_>>(),
                    expected
                );
            }
        }
    }
}
