//! Transposes a matrix in squares, which keep both of its ends in cache.
#![allow(unsafe_code)]

use bytemuck::Pod;

/// The side of the squares that are moved word by word.
const SQUARE: usize = 16;

/// Writes the transpose of a matrix to the row-major `out`, which has exactly its size. The matrix has `rows` rows,
/// which start `pitch` apart.
pub fn transpose<T: Pod>(matrix: &[T], rows: usize, pitch: usize, out: &mut [T]) {
    if out.is_empty() {
        return;
    }
    let columns = out.len() / rows;
    assert!(rows * columns == out.len() && (rows - 1) * pitch + columns <= matrix.len());
    #[cfg(target_arch = "x86_64")]
    if size_of::<T>() == size_of::<f32>() && rows.min(columns) >= x86::LEAST_SIDE {
        let (from, to) = (matrix.as_ptr().cast(), out.as_mut_ptr().cast());
        // SAFETY: the sizes were checked above, and each version runs only on a processor that has its features.
        unsafe {
            if is_x86_feature_detected!("avx512f") {
                return x86::with_avx512(from, [rows, columns], pitch, to);
            } else if is_x86_feature_detected!("avx2") {
                return x86::with_avx2(from, [rows, columns], pitch, to);
            }
        }
    }
    copy_in_squares(matrix, 0, [1, pitch as isize], rows, out);
}

/// Packs a matrix that has any strides.
pub fn copy_in_squares<T: Pod>(words: &[T], first: usize, strides: [isize; 2], columns: usize, out: &mut [T]) {
    let width = if out.len() == columns { columns } else { SQUARE };
    for (band, out) in out.chunks_mut(SQUARE * columns).enumerate() {
        for left in (0..columns).step_by(width) {
            for (row, out) in out.chunks_exact_mut(columns).enumerate() {
                let distance = (band * SQUARE + row) as isize * strides[0] + left as isize * strides[1];
                let mut address = first.wrapping_add_signed(distance);
                for word in &mut out[left..columns.min(left + width)] {
                    *word = words[address];
                    address = address.wrapping_add_signed(strides[1]);
                }
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    /// A narrower matrix would leave most of each square empty.
    pub const LEAST_SIDE: usize = 4;

    /// A vector register of 32-bit words. Loads and stores touch only its first `len`.
    trait Vector: Copy {
        unsafe fn load(from: *const f32, len: usize) -> Self;
        unsafe fn store(self, to: *mut f32, len: usize);
        /// The words of both in turn.
        unsafe fn interleave(self, other: Self) -> [Self; 2];
    }

    impl Vector for __m512 {
        #[inline(always)]
        unsafe fn load(from: *const f32, len: usize) -> Self {
            // SAFETY: the caller gives that many words, on a processor that has the instruction.
            unsafe { _mm512_maskz_loadu_ps(((1u32 << len) - 1) as u16, from) }
        }

        #[inline(always)]
        unsafe fn store(self, to: *mut f32, len: usize) {
            // SAFETY: as above.
            unsafe { _mm512_mask_storeu_ps(to, ((1u32 << len) - 1) as u16, self) }
        }

        #[inline(always)]
        unsafe fn interleave(self, other: Self) -> [Self; 2] {
            // SAFETY: as above.
            unsafe {
                let low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
                let high = _mm512_add_epi32(low, _mm512_set1_epi32(8));
                [
                    _mm512_permutex2var_ps(self, low, other),
                    _mm512_permutex2var_ps(self, high, other),
                ]
            }
        }
    }

    #[inline(always)]
    unsafe fn first_lanes(len: usize) -> __m256i {
        // SAFETY: passed on from the caller.
        unsafe { _mm256_cmpgt_epi32(_mm256_set1_epi32(len as i32), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7)) }
    }

    impl Vector for __m256 {
        #[inline(always)]
        unsafe fn load(from: *const f32, len: usize) -> Self {
            // SAFETY: the caller gives that many words, on a processor that has the instruction.
            unsafe { _mm256_maskload_ps(from, first_lanes(len)) }
        }

        #[inline(always)]
        unsafe fn store(self, to: *mut f32, len: usize) {
            // SAFETY: as above.
            unsafe {
                // A masked store is slow on some processors.
                match len {
                    8 => _mm256_storeu_ps(to, self),
                    _ => _mm256_maskstore_ps(to, first_lanes(len), self),
                }
            }
        }

        #[inline(always)]
        unsafe fn interleave(self, other: Self) -> [Self; 2] {
            // SAFETY: as above.
            unsafe {
                let (low, high) = (_mm256_unpacklo_ps(self, other), _mm256_unpackhi_ps(self, other));
                [
                    _mm256_permute2f128_ps::<0x20>(low, high),
                    _mm256_permute2f128_ps::<0x31>(low, high),
                ]
            }
        }
    }

    #[target_feature(enable = "avx512f")]
    pub unsafe fn with_avx512(from: *const f32, shape: [usize; 2], pitch: usize, to: *mut f32) {
        // SAFETY: passed on from the caller.
        unsafe { by_squares::<__m512, 16>(from, shape, pitch, to) }
    }

    #[target_feature(enable = "avx2")]
    pub unsafe fn with_avx2(from: *const f32, shape: [usize; 2], pitch: usize, to: *mut f32) {
        // SAFETY: passed on from the caller.
        unsafe { by_squares::<__m256, 8>(from, shape, pitch, to) }
    }

    #[inline(always)]
    unsafe fn by_squares<V: Vector, const SIDE: usize>(
        from: *const f32,
        shape: [usize; 2],
        pitch: usize,
        to: *mut f32,
    ) {
        /// So many rows are read side by side, which the host's prefetching can follow.
        const BAND: usize = 64;
        let [rows, columns] = shape;
        for band in (0..rows).step_by(BAND) {
            for left in (0..columns).step_by(SIDE) {
                for top in (band..rows.min(band + BAND)).step_by(SIDE) {
                    let own = [SIDE.min(rows - top), SIDE.min(columns - left)];
                    // SAFETY: the square lies within both matrices.
                    unsafe {
                        let (from, to) = (from.add(top * pitch + left), to.add(left * rows + top));
                        match own == [SIDE; 2] {
                            true => square::<V, SIDE>(from, [SIDE; 2], [pitch, rows], to),
                            false => square::<V, SIDE>(from, own, [pitch, rows], to),
                        }
                    }
                }
            }
        }
    }

    /// Interleaving the two halves of the rows turns the bits of each word's address by one.
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn square<V: Vector, const SIDE: usize>(
        from: *const f32,
        shape: [usize; 2],
        pitches: [usize; 2],
        to: *mut f32,
    ) {
        let [rows, columns] = shape;
        // SAFETY: passed on from the caller. Rows past the last repeat it.
        unsafe {
            let mut lines = [V::load(from, columns); SIDE];
            for row in 1..SIDE {
                lines[row] = V::load(from.add(row.min(rows - 1) * pitches[0]), columns);
            }
            for _ in 0..SIDE.ilog2() {
                let before = lines;
                for row in 0..SIDE / 2 {
                    [lines[2 * row], lines[2 * row + 1]] = before[row].interleave(before[row + SIDE / 2]);
                }
            }
            for column in 0..SIDE {
                if column < columns {
                    lines[column].store(to.add(column * pitches[1]), rows);
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_version_moves_each_word_to_its_place() {
        let sides = [1, 3, 4, 8, 15, 16, 17, 70];
        for (rows, columns) in sides.into_iter().flat_map(|rows| sides.map(|columns| (rows, columns))) {
            let pitch = columns + 5;
            let matrix: Vec<u32> = (0..((rows - 1) * pitch + columns) as u32).collect();
            let expected: Vec<u32> = (0..rows * columns)
                .map(|at| matrix[at % rows * pitch + at / rows])
                .collect();
            let mut out = vec![u32::MAX; expected.len()];
            transpose(&matrix, rows, pitch, &mut out);
            assert_eq!(out, expected, "{rows} by {columns}");
            #[cfg(target_arch = "x86_64")]
            if is_x86_feature_detected!("avx2") {
                out.fill(u32::MAX);
                // SAFETY: the sizes are those that `transpose` has just checked.
                unsafe { x86::with_avx2(matrix.as_ptr().cast(), [rows, columns], pitch, out.as_mut_ptr().cast()) };
                assert_eq!(out, expected, "{rows} by {columns}, with AVX2");
            }
        }
    }
}
