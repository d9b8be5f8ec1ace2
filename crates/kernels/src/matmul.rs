//! The product of two matrices on one thread.
#![allow(unsafe_code)]

use bytemuck::{cast_slice, cast_slice_mut};
use gemm_common::Parallelism;
use zellige_data::DType;

use crate::number::Real;
use crate::sparse;

/// The sizes of `[m, k]` times `[k, n]`, and which operands are stored transposed.
#[derive(Clone, Copy, Debug)]
pub struct Product {
    /// `[m, k, n]`, none of them 0.
    pub sizes: [usize; 3],
    /// For the left and the right operand.
    pub transposed: [bool; 2],
}

type Gemm<T> = unsafe fn(
    usize,
    usize,
    usize,
    *mut T,
    isize,
    isize,
    bool,
    *const T,
    isize,
    isize,
    *const T,
    isize,
    isize,
    T,
    T,
    bool,
    bool,
    bool,
    Parallelism,
);

impl Product {
    /// Overwrites `out` with the product of each pair of f32 or f64 matrices in `a` and `b`.
    pub fn run(self, dtype: DType, a: &[u8], b: &[u8], out: &mut [u8]) {
        match dtype {
            DType::F32 => self.each(
                gemm_f32::gemm::f32::get_gemm_fn(),
                cast_slice(a),
                cast_slice(b),
                cast_slice_mut(out),
            ),
            _ => self.each(
                gemm_f64::gemm::f64::get_gemm_fn(),
                cast_slice(a),
                cast_slice(b),
                cast_slice_mut(out),
            ),
        }
    }

    fn each<T: Real>(self, gemm: Gemm<T>, a: &[T], b: &[T], out: &mut [T]) {
        let [m, k, n] = self.sizes;
        let strides = |transposed, rows, columns| {
            if transposed {
                (1, rows as isize)
            } else {
                (columns as isize, 1)
            }
        };
        let (a_strides, b_strides) = (strides(self.transposed[0], m, k), strides(self.transposed[1], k, n));
        for ((a, b), out) in a
            .chunks_exact(m * k)
            .zip(b.chunks_exact(k * n))
            .zip(out.chunks_exact_mut(m * n))
        {
            if sparse::multiply(self, a, b, out) {
                continue;
            }
            // The library is column-major, so this asks it for the transpose: B' times A'.
            // SAFETY: each slice has exactly the elements that its sizes and strides reach.
            unsafe {
                gemm(
                    n,
                    m,
                    k,
                    out.as_mut_ptr(),
                    n as isize,
                    1,
                    false,
                    b.as_ptr(),
                    b_strides.0,
                    b_strides.1,
                    a.as_ptr(),
                    a_strides.0,
                    a_strides.1,
                    T::ZERO,
                    T::ONE,
                    false,
                    false,
                    false,
                    Parallelism::None,
                );
            }
        }
    }
}
