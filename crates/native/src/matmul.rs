//! Matrix products, row by row.

use zellige_graph::{Tensor, Type};

use crate::rounded;

pub fn matmul(a: &Tensor, b: &Tensor, ty: &Type) -> Tensor {
    let sizes = [a.shape()[0], a.shape()[1], a.shape()[2], b.shape()[2]];
    rounded(&product(&a.to_vec(), &b.to_vec(), sizes), ty)
}

/// `[batches, m, k]` times `[batches, k, n]`.
pub fn product(a: &[f64], b: &[f64], [batches, m, k, n]: [usize; 4]) -> Vec<f64> {
    let mut product = vec![0.0; batches * m * n];
    for (row, sums) in product.chunks_mut(n.max(1)).enumerate() {
        for inner in 0..k {
            let factor = a[row * k + inner];
            for (sum, b) in sums.iter_mut().zip(&b[(row / m * k + inner) * n..][..n]) {
                *sum += factor * b;
            }
        }
    }
    product
}
