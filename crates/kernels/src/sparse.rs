//! A product in which one operand is nearly all zeros, as bag-of-words features are. Only the host gains from this:
//! the chip's matrix unit multiplies zeros like anything else.

use zellige_data::vectorized;

use crate::index::all_finite;
use crate::lanes::lanes_where;
use crate::matmul::Product;
use crate::number::Real;

/// At most one element in this many may be other than zero.
const SPARSITY: usize = 16;
/// The elements that are looked at to decide.
const PROBE: usize = 256;
const LANES: usize = 64;

/// The distances between the rows and between the columns of a matrix.
type Strides = [usize; 2];

/// Overwrites `out` with the product and returns true, if that is quicker than a dense product.
pub fn multiply<T: Real>(product: Product, a: &[T], b: &[T], out: &mut [T]) -> bool {
    let Product {
        sizes: [m, k, n],
        transposed,
    } = product;
    let strides = |transposed, rows, columns| if transposed { [1, rows] } else { [columns, 1] };
    let (of_a, [b_row, b_column]) = (strides(transposed[0], m, k), strides(transposed[1], k, n));
    // Zero times an infinity is NaN, so zeros can only be skipped beside finite values.
    if is_sparse(a) && all_finite(b) {
        add_rows(
            a,
            [if transposed[0] { m } else { k }, usize::from(transposed[0])],
            b,
            [b_row, b_column],
            n,
            out,
            [n, 1],
        );
    } else if is_sparse(b) && all_finite(a) {
        let line = [if transposed[1] { k } else { n }, usize::from(!transposed[1])];
        add_rows(b, line, a, [of_a[1], of_a[0]], m, out, [1, n]);
    } else {
        return false;
    }
    true
}

vectorized! {
    fn is_sparse<T: Real>(values: &[T]) -> bool {
        let is_thin = |values: &[T]| values.iter().fold(0u32, |count, &x| count + u32::from(x != T::ZERO)) as usize * SPARSITY <= values.len();
        values.len() > PROBE && is_thin(&values[..PROBE]) && is_thin(values)
    }

    /// For each element of `sparse` that is not zero, adds a multiple of a row of `dense` to a row of `out`. `sparse`
    /// is stored in lines of the given length, along the shared axis, or across it if the second number is 1.
    fn add_rows<T: Real>(sparse: &[T], [line, across]: [usize; 2], dense: &[T], from: Strides, width: usize, out: &mut [T], to: Strides) {
        out.fill(T::ZERO);
        let (whole, rest) = sparse.as_chunks::<LANES>();
        let mut last = [T::ZERO; LANES];
        last[..rest.len()].copy_from_slice(rest);
        for (chunk, values) in whole.iter().chain([&last]).enumerate() {
            for lane in lanes_where::<LANES>(#[inline(always)] |lane| values[lane] != T::ZERO) {
                let position = (chunk * LANES + lane) as u32;
                let place = [position / line as u32, position % line as u32].map(|coordinate| coordinate as usize);
                let (dense, out) = (&dense[place[1 - across] * from[0]..], &mut out[place[across] * to[0]..]);
                for column in 0..width {
                    out[column * to[1]] = values[lane].mul_add(dense[column * from[1]], out[column * to[1]]);
                }
            }
        }
    }
}
