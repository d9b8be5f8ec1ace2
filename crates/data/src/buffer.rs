//! Aligned bytes. Large buffers ask for huge pages and are reused, since page faults cost more than arithmetic.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use memmap2::MmapMut;

const MAPPED_FROM: usize = 64 << 10;
const HUGE_PAGE: usize = 2 << 20;
const MOST_SPARES: usize = 64;

static SPARES: Mutex<Vec<MmapMut>> = Mutex::new(Vec::new());

fn spares() -> MutexGuard<'static, Vec<MmapMut>> {
    SPARES.lock().unwrap_or_else(PoisonError::into_inner)
}

enum Storage {
    Heap(Vec<u64>),
    Mapped(MmapMut),
}

/// Bytes that are aligned for every element type.
pub struct Buffer {
    storage: Storage,
    len: usize,
}

impl Buffer {
    /// A buffer with arbitrary contents, for a caller that will overwrite them.
    pub fn recycled(len: usize) -> Self {
        if len < MAPPED_FROM {
            return Self::zeroed(len);
        }
        let capacity = capacity_for(len);
        let mut spares = spares();
        if let Some(found) = spares.iter().rposition(|spare| spare.len() == capacity) {
            return Self {
                storage: Storage::Mapped(spares.remove(found)),
                len,
            };
        }
        drop(spares);
        Self::zeroed(len)
    }

    /// A buffer of zeros.
    pub fn zeroed(len: usize) -> Self {
        let mapped = if len < MAPPED_FROM {
            None
        } else {
            map(capacity_for(len))
        };
        Self {
            storage: mapped.map_or_else(|| Storage::Heap(vec![0; len.div_ceil(8)]), Storage::Mapped),
            len,
        }
    }

    /// A copy of some elements.
    pub fn from_slice<T: bytemuck::NoUninit>(elements: &[T]) -> Self {
        let mut buffer = Self::recycled(size_of_val(elements));
        buffer.copy_from_slice(bytemuck::cast_slice(elements));
        buffer
    }

    /// The bytes as elements.
    pub fn elements<T: bytemuck::Pod>(&self) -> &[T] {
        bytemuck::cast_slice(self)
    }

    /// The bytes as elements.
    pub fn elements_mut<T: bytemuck::Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self)
    }

    /// Returns the memory that is kept for reuse to the system.
    pub fn release_spares() {
        spares().clear();
    }
}

fn capacity_for(len: usize) -> usize {
    if len < HUGE_PAGE {
        len.next_power_of_two()
    } else {
        len.next_multiple_of(HUGE_PAGE)
    }
}

fn map(capacity: usize) -> Option<MmapMut> {
    // The oldest spares make way, so that keeping them never raises the peak.
    let mut spares = spares();
    let mut freed = 0;
    while freed < capacity && capacity >= HUGE_PAGE && !spares.is_empty() {
        freed += spares.remove(0).len();
    }
    let memory = MmapMut::map_anon(capacity).ok()?;
    #[cfg(target_os = "linux")]
    let _only_a_hint = memory.advise(memmap2::Advice::HugePage);
    Some(memory)
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Storage::Mapped(memory) = std::mem::replace(&mut self.storage, Storage::Heap(Vec::new())) {
            let mut spares = spares();
            if spares.len() == MOST_SPARES {
                spares.remove(0);
            }
            spares.push(memory);
        }
    }
}

impl Deref for Buffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &self.storage {
            Storage::Heap(words) => &bytemuck::cast_slice(words)[..self.len],
            Storage::Mapped(memory) => &memory[..self.len],
        }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        match &mut self.storage {
            Storage::Heap(words) => &mut bytemuck::cast_slice_mut(words)[..self.len],
            Storage::Mapped(memory) => &mut memory[..self.len],
        }
    }
}

impl Clone for Buffer {
    fn clone(&self) -> Self {
        Self::from_slice::<u8>(self)
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} bytes)", self.len)
    }
}
