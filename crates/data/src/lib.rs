//! The vocabulary that zellige's crates share: element types, buffers, strided layouts, and the names of
//! arithmetic functions. It knows neither graphs nor tiles.

mod buffer;
mod dtype;
mod function;
mod layout;
pub mod random;

pub use buffer::Buffer;
pub use dtype::{DType, Element};
pub use function::{Binary, Reduction, Unary};
pub use half::f16;
pub use layout::{Layout, Run};

/// The most elements in one tensor, so that a position always fits an `i32`.
pub const MAX_ELEMENTS: usize = i32::MAX as usize;

/// Compiles a function once for each vector instruction set, and picks one at run time.
///
/// The order of operations is fixed by the source, so every version gives the same bits.
#[macro_export]
macro_rules! vectorized {
    ($($function:item)*) => {$(
        #[multiversion::multiversion(targets(
            "x86_64+avx512f+avx512bw+avx512dq+avx512vl+avx2+fma+bmi1+bmi2+popcnt+lzcnt",
            "x86_64+avx2+fma+bmi1+bmi2+popcnt+lzcnt",
        ))]
        $function
    )*};
}
