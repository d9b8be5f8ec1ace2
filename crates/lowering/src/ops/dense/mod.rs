//! Ops along one whole axis. A line that is too long for one tile is done in parts, level by level.

mod lines;
mod reduce;
mod scan;
mod softmax;
mod sort;

pub use lines::Axis;
pub use reduce::reduce;
pub use scan::scan;
pub use softmax::softmax;
pub use sort::sort;
