//! What a vertex sees.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};

use crate::set::{Access, Port, Set};
use crate::{Fault, In, Meter, Out};

/// The memory of one operand.
pub struct Slot {
    pub start: *mut u8,
    pub bytes: Cell<usize>,
}

impl Slot {
    pub const fn new(start: *mut u8, bytes: usize) -> Self {
        Self {
            start,
            bytes: Cell::new(bytes),
        }
    }
}

/// The operands that a vertex may take, one bit each.
#[derive(Clone, Copy, Default)]
pub struct Rights {
    read: u64,
    write: u64,
}

impl Rights {
    pub fn of(set: &Set) -> Self {
        let mut rights = Self::default();
        for (position, port) in set.ports.iter().enumerate() {
            match port {
                Port::Routed(port) if port.through.is_some() || set.is_exchanged_into(position) => {}
                Port::Routed(port) if port.access == Access::Read => rights.read |= 1 << position,
                _ => rights.write |= 1 << position,
            }
        }
        rights
    }
}

/// One vertex's view of its tile: the slices of its operands, and a meter for its work.
pub struct Tile<'t> {
    slots: &'t [Slot],
    rights: Rights,
    index: usize,
    /// The vertex charges its work here.
    pub meter: &'t mut Meter,
    /// Keeps slices from outliving the vertex.
    memory: PhantomData<&'t mut &'t u8>,
}

impl<'t> Tile<'t> {
    /// # Safety
    /// Each slot must be initialised memory that stays valid for `'t`. Nothing else may touch a slot that `rights`
    /// lets the vertex write, or write a slot that it lets it read.
    pub(super) unsafe fn new(slots: &'t [Slot], rights: Rights, index: usize, meter: &'t mut Meter) -> Self {
        Self {
            slots,
            rights,
            index,
            meter,
            memory: PhantomData,
        }
    }

    /// The vertex's position in its compute set.
    #[inline]
    pub fn index(&self) -> usize {
        self.index
    }

    /// An operand that was declared for reading.
    #[inline]
    pub fn read<T: bytemuck::Pod>(&self, operand: In<T>) -> &'t [T] {
        assert!(
            self.rights.read >> operand.0 & 1 == 1,
            "the operand belongs to another compute set"
        );
        let slot = &self.slots[operand.0];
        // SAFETY: `new` guarantees valid memory that nothing writes.
        bytemuck::cast_slice(unsafe { std::slice::from_raw_parts(slot.start, slot.bytes.get()) })
    }

    /// An operand that was declared for writing, updating or scratch. Each can be taken once.
    #[inline]
    pub fn write<T: bytemuck::Pod>(&mut self, operand: Out<T>) -> &'t mut [T] {
        assert!(
            self.rights.write >> operand.0 & 1 == 1,
            "the operand was already taken, or belongs to another compute set"
        );
        self.rights.write &= !(1 << operand.0);
        let slot = &self.slots[operand.0];
        // SAFETY: `new` guarantees valid memory that nothing else touches, and the right to it is now spent.
        bytemuck::cast_slice_mut(unsafe { std::slice::from_raw_parts_mut(slot.start, slot.bytes.get()) })
    }

    /// Says that only the first `entries` words of a table count, so that the puts skip the rest.
    #[inline]
    pub fn shorten(&self, table: Out<i32>, entries: usize) {
        let bytes = &self.slots[table.0].bytes;
        bytes.set(bytes.get().min(entries.saturating_mul(4)));
    }
}

/// Turns a panic of a vertex into a fault.
pub fn guarded(run: impl FnOnce() -> Result<(), Fault>) -> Result<(), Fault> {
    catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|panic| {
        let text = panic
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(panic.downcast_ref::<&str>().copied());
        Err(Fault::Panic(text.unwrap_or("with no message").into()))
    })
}
