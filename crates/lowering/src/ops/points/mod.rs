//! Point-cloud ops. Points are packed into buckets with bounding boxes, in the order of a space-filling curve where
//! that pays, so that a box test rules out most of a cloud.

mod cloud;
mod curve;
mod fps;
mod neighbors;
mod search;
mod small;

pub use fps::fps;
pub use neighbors::neighbors;
