//! Working memory on the host, which stays with its thread and so in its cache.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};
use zellige_data::CACHE_LINE;

/// A buffer that has grown past this is not kept.
const LARGEST_KEPT: usize = 16 << 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([u8; CACHE_LINE]);

thread_local! {
    static SPARES: RefCell<Vec<Vec<Line>>> = const { RefCell::new(Vec::new()) };
}

/// Bytes with arbitrary contents, aligned to a cache line.
pub struct Scratch {
    lines: Vec<Line>,
    len: usize,
}

impl Scratch {
    /// This many bytes.
    pub fn new(len: usize) -> Self {
        let mut lines = SPARES.with_borrow_mut(Vec::pop).unwrap_or_default();
        if lines.len() * CACHE_LINE < len {
            lines = vec![Line::zeroed(); len.div_ceil(CACHE_LINE)];
        }
        Self { lines, len }
    }

    /// Room for this many elements.
    pub fn of<T>(count: usize) -> Self {
        Self::new(count * size_of::<T>())
    }

    /// The bytes as elements.
    pub fn elements<T: Pod>(&mut self) -> &mut [T] {
        cast_slice_mut(self)
    }
}

impl Deref for Scratch {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &cast_slice(&self.lines)[..self.len]
    }
}

impl DerefMut for Scratch {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut cast_slice_mut(&mut self.lines)[..self.len]
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.len <= LARGEST_KEPT {
            SPARES.with_borrow_mut(|spares| spares.push(std::mem::take(&mut self.lines)));
        }
    }
}
