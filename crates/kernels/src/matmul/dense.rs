//! A blocked product, with a patch of the result in vector registers.
#![allow(unsafe_code)]

use std::ops::Range;

use zellige_data::{CACHE_LINE, prefetch};

use super::{Chain, Matrix};
use crate::{Real, Scratch};

/// The block of the right operand that is packed at a time. It stays in the second-level cache.
pub const SHARED_BLOCK: usize = 256;
const COLUMN_BLOCK: usize = 128;
/// How many patches ahead rows are asked for.
const AHEAD: usize = 2;
/// Fewer terms than this are not worth asking for apart.
const LEAST_ASKED: usize = 64;
/// The most elements in a patch.
const LARGEST_PATCH: usize = 12 * 64;

/// A vector register.
trait Vector: Copy {
    type Element: Real;
    const LANES: usize;
    unsafe fn load(from: *const Self::Element) -> Self;
    unsafe fn store(self, to: *mut Self::Element);
    unsafe fn splat(element: Self::Element) -> Self;
    /// `self * factor + sum`
    unsafe fn multiply_add(self, factor: Self, sum: Self) -> Self;
}

impl<T: Real> Vector for [T; 4] {
    type Element = T;
    const LANES: usize = 4;

    #[inline(always)]
    unsafe fn load(from: *const T) -> Self {
        // SAFETY: the caller gives a whole vector.
        unsafe { from.cast::<Self>().read() }
    }

    #[inline(always)]
    unsafe fn store(self, to: *mut T) {
        // SAFETY: the caller gives room for a whole vector.
        unsafe { to.cast::<Self>().write(self) }
    }

    #[inline(always)]
    unsafe fn splat(element: T) -> Self {
        [element; 4]
    }

    #[inline(always)]
    unsafe fn multiply_add(self, factor: Self, mut sum: Self) -> Self {
        for lane in 0..4 {
            sum[lane] = self[lane].mul_add(factor[lane], sum[lane]);
        }
        sum
    }
}

#[cfg(target_arch = "x86_64")]
mod x86 {
    use std::arch::x86_64::*;

    use super::{Chain, Matrix, Vector, blocked};

    macro_rules! vector {
        ($type:ty, $lanes:literal, $load:ident, $store:ident, $splat:ident, $multiply_add:ident) => {
            impl Vector for $type {
                type Element = f32;
                const LANES: usize = $lanes;

                #[inline(always)]
                unsafe fn load(from: *const f32) -> Self {
                    // SAFETY: the caller gives a whole vector, on a processor that has the instruction.
                    unsafe { $load(from) }
                }

                #[inline(always)]
                unsafe fn store(self, to: *mut f32) {
                    // SAFETY: as above.
                    unsafe { $store(to, self) }
                }

                #[inline(always)]
                unsafe fn splat(element: f32) -> Self {
                    // SAFETY: as above.
                    unsafe { $splat(element) }
                }

                #[inline(always)]
                unsafe fn multiply_add(self, factor: Self, sum: Self) -> Self {
                    // SAFETY: as above.
                    unsafe { $multiply_add(self, factor, sum) }
                }
            }
        };
    }

    vector!(
        __m256,
        8,
        _mm256_loadu_ps,
        _mm256_storeu_ps,
        _mm256_set1_ps,
        _mm256_fmadd_ps
    );
    vector!(
        __m512,
        16,
        _mm512_loadu_ps,
        _mm512_storeu_ps,
        _mm512_set1_ps,
        _mm512_fmadd_ps
    );

    #[target_feature(enable = "avx512f")]
    fn with_avx512(a: Matrix<'_, f32>, b: Matrix<'_, f32>, out: &mut [f32], chain: Chain) {
        let rows = a.shape[0];
        // SAFETY: the processor has these vectors.
        unsafe {
            match b.shape[1] {
                ..=8 => blocked::<__m256, 8, 1>(a, b, out, chain),
                9..=16 => blocked::<__m512, 8, 1>(a, b, out, chain),
                // A last patch of six rows would be much of the work, and partly empty.
                _ if matches!(rows, 8 | 16 | 32) => blocked::<__m512, 8, 2>(a, b, out, chain),
                columns if columns.next_multiple_of(32).is_multiple_of(64) => blocked::<__m512, 6, 4>(a, b, out, chain),
                _ => blocked::<__m512, 8, 2>(a, b, out, chain),
            }
        }
    }

    #[target_feature(enable = "avx2,fma")]
    fn with_avx2(a: Matrix<'_, f32>, b: Matrix<'_, f32>, out: &mut [f32], chain: Chain) {
        // SAFETY: the processor has these vectors.
        unsafe {
            match b.shape[1] {
                ..=8 => blocked::<__m256, 8, 1>(a, b, out, chain),
                _ => blocked::<__m256, 6, 2>(a, b, out, chain),
            }
        }
    }

    /// Returns whether the processor has vectors for it.
    pub fn multiply(a: Matrix<'_, f32>, b: Matrix<'_, f32>, out: &mut [f32], chain: Chain) -> bool {
        let has_avx2 = is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma");
        // SAFETY: each runs only on a processor that has its features.
        unsafe {
            if is_x86_feature_detected!("avx512f") {
                with_avx512(a, b, out, chain);
            } else if has_avx2 {
                with_avx2(a, b, out, chain);
            }
        }
        has_avx2
    }
}

pub fn multiply<T: Real>(a: Matrix<'_, T>, b: Matrix<'_, T>, out: &mut [T], chain: Chain) {
    #[cfg(target_arch = "x86_64")]
    if T::DTYPE == zellige_data::DType::F32 {
        let [a, b] = [a, b].map(
            |Matrix {
                 elements,
                 offset,
                 shape,
                 strides,
             }| Matrix {
                elements: bytemuck::cast_slice(elements),
                offset,
                shape,
                strides,
            },
        );
        if x86::multiply(a, b, bytemuck::cast_slice_mut(out), chain) {
            return;
        }
    }
    portable(a, b, out, chain);
}

zellige_data::vectorized! {
    fn portable<T: Real>(a: Matrix<'_, T>, b: Matrix<'_, T>, out: &mut [T], chain: Chain) {
        // SAFETY: every processor has arrays.
        unsafe { blocked::<[T; 4], 4, 2>(a, b, out, chain) }
    }
}

/// # Safety
/// The processor must have the vectors.
#[inline(always)]
unsafe fn blocked<V: Vector, const ROWS: usize, const VECTORS: usize>(
    a: Matrix<'_, V::Element>,
    b: Matrix<'_, V::Element>,
    out: &mut [V::Element],
    chain: Chain,
) {
    let ([m, k], n) = (a.shape, b.shape[1]);
    let width = VECTORS * V::LANES;
    let reaches = |matrix: &Matrix<'_, V::Element>| {
        matrix.offset + (matrix.shape[0] - 1) * matrix.strides[0] + (matrix.shape[1] - 1) * matrix.strides[1]
    };
    assert!(b.shape[0] == k && out.len() == m * n && reaches(&a) < a.elements.len() && reaches(&b) < b.elements.len());
    let mut packed = Scratch::of::<V::Element>(k.min(SHARED_BLOCK) * n.min(COLUMN_BLOCK).next_multiple_of(width));
    let packed: &mut [V::Element] = packed.elements();
    let mut edge = Scratch::of::<V::Element>(LARGEST_PATCH);
    let edge: &mut [V::Element] = edge.elements();
    let terms = if let Chain::Parts(terms) = chain {
        terms
    } else {
        SHARED_BLOCK
    };
    let block = SHARED_BLOCK / terms * terms;
    for first_column in (0..n).step_by(COLUMN_BLOCK) {
        let own_columns = COLUMN_BLOCK.min(n - first_column);
        let panels = (first_column..first_column + own_columns).step_by(width);
        for first_shared in (0..k).step_by(block) {
            let shared = block.min(k - first_shared);
            let b = b.narrowed(0, first_shared..first_shared + shared);
            // Whole rows of a narrow matrix are as good as packed.
            let is_direct =
                |left: usize| b.strides[1] == 1 && left + width <= n && (b.strides[0] <= 2 * width || m <= 4 * ROWS);
            let first_packed = panels.clone().take_while(|&left| is_direct(left)).count();
            let columns = n.min(first_column + first_packed * width)..first_column + own_columns;
            pack_panels(
                b.narrowed(1, columns),
                width,
                &mut packed[first_packed * shared * width..],
            );
            let goes_on = chain == Chain::Continued || first_shared > 0;
            let terms_each = shared.div_ceil(panels.len()).max(LEAST_ASKED);
            let mut next_row = shared;
            let last_row = if b.strides[1] == 1 {
                (k - first_shared).min(shared + block)
            } else {
                0
            };
            let rows_each = block.div_ceil(m.div_ceil(ROWS) * panels.len());
            for top in (0..m).step_by(ROWS) {
                let rows = ROWS.min(m - top);
                let mut a_rows = [a.elements.as_ptr(); ROWS];
                for (row, start) in a_rows.iter_mut().enumerate() {
                    *start = start.wrapping_add(
                        a.offset + (top + row.min(rows - 1)) * a.strides[0] + first_shared * a.strides[1],
                    );
                }
                for (nth, left) in panels.clone().enumerate() {
                    // Each patch asks for a share of what comes next, so that memory works while it multiplies.
                    if nth * terms_each < shared {
                        let terms = first_shared + nth * terms_each..first_shared + shared.min((nth + 1) * terms_each);
                        ask_for_patches(&a, top + AHEAD * ROWS..top + (AHEAD + 1) * ROWS, terms);
                    }
                    for row in next_row..last_row.min(next_row + rows_each) {
                        let start = b
                            .elements
                            .as_ptr()
                            .wrapping_add(b.offset + row * b.strides[0] + first_column);
                        ask_for(start, own_columns);
                    }
                    next_row += rows_each;
                    let columns = width.min(n - left);
                    let (panel, pitch) = match is_direct(left) {
                        true => (b.elements[b.offset + left..].as_ptr(), b.strides[0]),
                        false => (packed[nth * shared * width..].as_ptr(), width),
                    };
                    let corner = &mut out[top * n + left..];
                    for row in (AHEAD * ROWS..(AHEAD + 1) * ROWS).filter(|_| first_shared == 0) {
                        ask_for(corner.as_ptr().wrapping_add(row * n), columns);
                    }
                    let is_whole = (rows, columns) == (ROWS, width);
                    for row in (0..rows).filter(|_| goes_on && !is_whole) {
                        edge[row * width..][..columns].copy_from_slice(&corner[row * n..][..columns]);
                    }
                    let (sums, sum_pitch) = if is_whole {
                        (corner.as_mut_ptr(), n)
                    } else {
                        (edge.as_mut_ptr(), width)
                    };
                    let patch = Patch {
                        a_rows,
                        a_step: a.strides[1],
                        panel,
                        pitch,
                        shared,
                        sums,
                        sum_pitch,
                        goes_on,
                        terms,
                        adds_parts: matches!(chain, Chain::Parts(_)),
                    };
                    // SAFETY: the sizes were checked above, rows past the last repeat it, and a patch that is not whole
                    // goes through `edge`.
                    unsafe { patch.run::<V, VECTORS>() };
                    for row in (0..rows).filter(|_| !is_whole) {
                        corner[row * n..][..columns].copy_from_slice(&edge[row * width..][..columns]);
                    }
                }
            }
        }
    }
}

/// Cuts a block into panels of `width` columns, one after another. The last is padded with zeros.
#[inline(always)]
fn pack_panels<T: Real>(block: Matrix<'_, T>, width: usize, packed: &mut [T]) {
    const ROWS_AHEAD: usize = 4;
    let [rows, columns] = block.shape;
    let in_rows = if block.strides[1] == 1 { columns / width } else { 0 };
    // Whole rows come from memory far sooner than a narrow column of them.
    for row in (0..rows).filter(|_| in_rows > 0) {
        let own = &block.elements[block.offset + row * block.strides[0]..][..columns];
        ask_for(own.as_ptr().wrapping_add(ROWS_AHEAD * block.strides[0]), columns);
        for panel in 0..in_rows {
            packed[(panel * rows + row) * width..][..width].copy_from_slice(&own[panel * width..][..width]);
        }
    }
    for panel in in_rows..columns.div_ceil(width) {
        let own = block.narrowed(1, panel * width..columns.min((panel + 1) * width));
        own.pack(width, &mut packed[panel * rows * width..]);
    }
}

#[inline(always)]
fn ask_for<T>(start: *const T, elements: usize) {
    for offset in (0..elements * size_of::<T>()).step_by(CACHE_LINE) {
        prefetch(start.cast::<u8>().wrapping_add(offset));
    }
}

/// Asks for some rows of the left operand. Short stretches of many rows are more than the host finds by itself.
#[inline(always)]
fn ask_for_patches<T>(a: &Matrix<'_, T>, rows: Range<usize>, shared: Range<usize>) {
    let at = |row: usize, inner: usize| {
        a.elements
            .as_ptr()
            .wrapping_add(a.offset + row * a.strides[0] + inner * a.strides[1])
    };
    if a.strides[1] == 1 {
        rows.for_each(|row| ask_for(at(row, shared.start), shared.len()));
    } else if rows.start * size_of::<T>() % CACHE_LINE < rows.len() * size_of::<T>() && rows.start < a.shape[0] {
        shared.for_each(|inner| prefetch(at(rows.start, inner).cast()));
    }
}

struct Patch<T, const ROWS: usize> {
    a_rows: [*const T; ROWS],
    a_step: usize,
    panel: *const T,
    pitch: usize,
    shared: usize,
    sums: *mut T,
    sum_pitch: usize,
    /// The sums hold earlier terms.
    goes_on: bool,
    /// The terms in a chain, and whether each chain starts from zero and is then added to the sums.
    terms: usize,
    adds_parts: bool,
}

impl<T: Real, const ROWS: usize> Patch<T, ROWS> {
    #[inline(always)]
    #[allow(clippy::needless_range_loop)]
    unsafe fn run<V: Vector<Element = T>, const VECTORS: usize>(&self) {
        // SAFETY: passed on from the caller.
        unsafe {
            let (zero, one) = (V::splat(T::ZERO), V::splat(T::ONE));
            let place = |row: usize, vector: usize| self.sums.add(row * self.sum_pitch + vector * V::LANES);
            let mut first = 0;
            while first < self.shared {
                let mut sums = [[zero; VECTORS]; ROWS];
                if self.goes_on && !self.adds_parts {
                    for row in 0..ROWS {
                        for vector in 0..VECTORS {
                            sums[row][vector] = V::load(place(row, vector));
                        }
                    }
                }
                for inner in first..self.shared.min(first + self.terms) {
                    let mut right = [zero; VECTORS];
                    for vector in 0..VECTORS {
                        right[vector] = V::load(self.panel.add(inner * self.pitch + vector * V::LANES));
                    }
                    for row in 0..ROWS {
                        let left = V::splat(*self.a_rows[row].add(inner * self.a_step));
                        for vector in 0..VECTORS {
                            sums[row][vector] = left.multiply_add(right[vector], sums[row][vector]);
                        }
                    }
                }
                // Adding zero clears the sign of a zero, as the other paths do.
                let has_total = self.adds_parts && (self.goes_on || first > 0);
                for row in 0..ROWS {
                    for vector in 0..VECTORS {
                        let total = if has_total { V::load(place(row, vector)) } else { zero };
                        sums[row][vector].multiply_add(one, total).store(place(row, vector));
                    }
                }
                first += self.terms;
            }
        }
    }
}
