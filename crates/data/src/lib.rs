//! The vocabulary that zellige's crates share: element types, buffers, strided layouts, host tensors, the names of
//! arithmetic functions, and the host's threads. It knows neither graphs nor tiles.

mod buffer;
mod crew;
mod dtype;
mod function;
mod layout;
mod numerics;
pub mod pool;
pub mod random;
mod region;
mod source;
mod tensor;
mod transpose;
mod ty;
mod view;
mod windows;

pub use buffer::{Buffer, recycle};
pub use crew::Crew;
pub use dtype::{DType, Element};
pub use function::{Binary, Operation, Reduction, Unary};
pub use half::f16;
pub use layout::{Layout, Run};
pub use numerics::{Numerics, Overflow};
pub use region::{AXES, Region};
pub use source::Source;
pub use tensor::{Tensor, TensorError};
pub use transpose::transpose;
pub use ty::Type;
pub use view::{Picks, View, prefetch};
pub use windows::{Slide, WINDOW_AXES, Windows};

/// The most elements in one tensor, so that a position always fits an `i32`.
pub const MAX_ELEMENTS: usize = i32::MAX as usize;

/// The bytes in a line of the host's caches.
pub const CACHE_LINE: usize = 64;

/// Compiles a function once for each vector instruction set, and picks one at run time.
///
/// The order of operations is fixed by the source, so every version gives the same bits.
#[macro_export]
macro_rules! vectorized {
    // For arithmetic that gains enough from the widest vectors to be worth compiling once more.
    (wide: $($function:item)*) => {$(
        #[multiversion::multiversion(targets(
            "x86_64+avx512f+avx512vl+avx512bw+avx512dq+bmi1+bmi2+popcnt+lzcnt",
            "x86_64+avx2+fma+bmi1+bmi2+popcnt+lzcnt",
        ))]
        $function
    )*};
    ($($function:item)*) => {$(
        #[multiversion::multiversion(targets("x86_64+avx2+fma+bmi1+bmi2+popcnt+lzcnt"))]
        $function
    )*};
}

/// The mark of zellige's own vertices, which write all that is later read. It is not part of the public interface.
#[derive(Clone, Copy, Debug)]
pub struct Audited;
