//! Arithmetic on slices, with vector instructions chosen at run time. It knows neither tiles nor graphs.
//!
//! Most kernels take bytes and a [`DType`](zellige_data::DType), so that each is compiled once, here.

pub mod curve;
pub mod destinations;
pub mod elementwise;
mod fold;
mod found;
pub mod index;
pub mod key_sort;
mod lanes;
mod math;
pub mod matmul;
pub mod narrow;
mod number;
pub mod order;
pub mod points;
pub mod scan;
pub mod scatter;
mod scratch;
pub mod softmax;
pub mod summary;
pub mod table;
pub mod windows;

pub use fold::Segments;
pub use found::Found;
pub use number::{Number, Real};
pub use scratch::Scratch;

/// Evaluates an expression with a name bound to the type of a run-time dtype of at least 32 bits.
macro_rules! with_number {
    ($dtype:expr, $T:ident => $body:expr) => {
        zellige_data::with_element!($dtype, [I32 i32, I64 i64, F32 f32, F64 f64], $T => $body)
    };
}
use with_number;

/// Evaluates an expression with a name bound to f32 or f64.
#[macro_export]
macro_rules! with_real {
    ($dtype:expr, $T:ident => $body:expr) => {
        zellige_data::with_element!($dtype, [F32 f32, F64 f64], $T => $body)
    };
}

/// Evaluates an expression with a name bound to the unsigned integer as large as a dtype.
macro_rules! with_word {
    ($dtype:expr, $T:ident => $body:expr) => {
        zellige_data::with_element!($dtype, [Bool u8, F16 u16, I32 u32, F32 u32, I64 u64, F64 u64], $T => $body)
    };
}
use with_word;
