//! Aligned bytes. Large buffers ask for huge pages and are reused, since page faults cost more than arithmetic.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::{Mutex, MutexGuard, PoisonError};

use memmap2::MmapMut;

const MAPPED_FROM: usize = 64 << 10;
const HUGE_PAGE: usize = 2 << 20;
const MOST_SPARES: usize = 256;

static SPARES: Mutex<Vec<MmapMut>> = Mutex::new(Vec::new());

fn spares() -> MutexGuard<'static, Vec<MmapMut>> {
    SPARES.lock().unwrap_or_else(PoisonError::into_inner)
}

enum Storage {
    Heap(Vec<u64>),
    Mapped(MmapMut),
    Borrowed(Box<dyn Lender>),
}

/// Memory that belongs to the caller.
trait Lender: Send + Sync {
    fn bytes(&self) -> &[u8];
}

struct Lent<Owner, T>(Owner, PhantomData<fn() -> T>);

impl<T: bytemuck::NoUninit, Owner: AsRef<[T]> + Send + Sync> Lender for Lent<Owner, T> {
    fn bytes(&self) -> &[u8] {
        bytemuck::cast_slice(self.0.as_ref())
    }
}

/// Bytes that are aligned for their elements.
pub struct Buffer {
    storage: Storage,
    len: usize,
}

/// A buffer that may hold what an earlier one did, for zellige's own crates, which overwrite all of it.
pub fn recycle(len: usize) -> Buffer {
    if len >= MAPPED_FROM {
        let capacity = capacity_for(len);
        let mut spares = spares();
        if let Some(found) = spares.iter().rposition(|spare| spare.len() == capacity) {
            return Buffer {
                storage: Storage::Mapped(spares.remove(found)),
                len,
            };
        }
    }
    Buffer::zeroed(len)
}

impl Buffer {
    /// The elements of a vector, a shared slice or any other owner, where they lie. Writing makes a copy first.
    pub fn borrowing<T: bytemuck::NoUninit>(owner: impl AsRef<[T]> + Send + Sync + 'static) -> Self {
        match size_of_val(owner.as_ref()) {
            0 => Self::zeroed(0),
            len => Self {
                storage: Storage::Borrowed(Box::new(Lent(owner, PhantomData))),
                len,
            },
        }
    }

    /// Whether the bytes belong to the owner that [`Buffer::borrowing`] was given.
    pub fn is_borrowed(&self) -> bool {
        matches!(self.storage, Storage::Borrowed(_))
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
        let mut buffer = recycle(size_of_val(elements));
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
            Storage::Borrowed(lender) => &lender.bytes()[..self.len],
        }
    }
}

impl DerefMut for Buffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        if self.is_borrowed() {
            *self = self.clone();
        }
        match &mut self.storage {
            Storage::Heap(words) => &mut bytemuck::cast_slice_mut(words)[..self.len],
            Storage::Mapped(memory) => &mut memory[..self.len],
            Storage::Borrowed(_) => unreachable!("it has just been copied"),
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
