//! What a vertex sees.
#![allow(unsafe_code)]

use std::marker::PhantomData;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU32, Ordering};

use zellige_data::{Picks, Region, View};

use crate::grid::first_of;
use crate::set::{Access, Port, Set};
use crate::{Cell, Fault, In, Meter, Out, Ranges, Viewed};

/// The memory of one operand.
#[derive(Clone, Copy)]
pub struct Slot<'a> {
    pub start: *mut u8,
    pub bytes: usize,
    /// Where in that memory a viewed operand lies, unless it is packed.
    pub region: Option<&'a Region>,
    /// The rows that it takes from that region.
    pub picks: Option<&'a [i32]>,
}

impl Slot<'_> {
    pub const fn packed(start: *mut u8, bytes: usize) -> Self {
        Self {
            start,
            bytes,
            region: None,
            picks: None,
        }
    }

    #[inline]
    pub fn set_packed(&mut self, start: *mut u8, bytes: usize) {
        self.start = start;
        self.bytes = bytes;
        self.region = None;
        self.picks = None;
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
                Port::Routed(_) | Port::Scratch(_) => rights.write |= 1 << position,
            }
        }
        rights
    }
}

/// The vertices that one call of a set's function stands for.
#[derive(Clone, Copy)]
pub struct Call<'t> {
    pub set: &'t Set,
    pub pieces: &'t Ranges,
    pub rights: Rights,
    pub is_first: bool,
    pub counts: &'t [AtomicU32],
    /// The vertex that a fault is put down to.
    pub culprit: &'t std::cell::Cell<Cell>,
}

/// One vertex's view of its tile: the slices of its operands, and a meter for its work.
pub struct Tile<'t> {
    slots: &'t [Slot<'t>],
    call: Call<'t>,
    /// The vertex charges its work here.
    pub meter: &'t mut Meter,
    /// Keeps slices from outliving the vertex.
    memory: PhantomData<&'t mut &'t u8>,
}

impl<'t> Tile<'t> {
    /// # Safety
    /// Each slot must be initialised memory that stays valid for `'t`. Nothing else may touch a slot that the rights
    /// let the vertex write, or write a slot that they let it read.
    #[inline]
    pub(super) unsafe fn new(slots: &'t [Slot<'t>], call: Call<'t>, meter: &'t mut Meter) -> Self {
        Self {
            slots,
            call,
            meter,
            memory: PhantomData,
        }
    }

    /// The vertex's position in its compute set.
    #[inline]
    pub fn index(&self) -> usize {
        let cells = &self.call.set.cells;
        match cells.grid.shape {
            [_, 1, 1, 1] => self.call.pieces[0].start,
            _ => cells.number(first_of(self.call.pieces)),
        }
    }

    /// The pieces of the grid that this call covers: one along each axis, unless it is a gang.
    #[inline]
    pub fn pieces(&self) -> &'t Ranges {
        self.call.pieces
    }

    /// The positions of the grid that this call covers.
    #[inline]
    pub fn positions(&self) -> Ranges {
        self.call.set.cells.positions(self.call.pieces)
    }

    /// Whether the vertex must start its part of a fold, which then holds nothing yet.
    #[inline]
    pub fn is_first(&self) -> bool {
        self.call.is_first
    }

    /// Says which vertex of a gang found the fault that this call is about to return.
    pub fn blame(&self, cell: Cell) {
        if self
            .call
            .pieces
            .iter()
            .zip(cell)
            .all(|(pieces, piece)| pieces.contains(&piece))
        {
            self.call.culprit.set(cell);
        }
    }

    /// Reports how much the vertices with these pieces along the first two axes found to do.
    #[inline]
    pub fn count(&self, [first, second]: [usize; 2], count: usize) {
        let pieces = self.call.set.cells.grid.pieces(1);
        self.call.counts[first * pieces + second].store(count as u32, Ordering::Relaxed);
    }

    #[inline]
    fn slot(&self, port: usize, set: u32, rights: u64) -> &'t Slot<'t> {
        assert!(set == self.call.set.id, "the operand belongs to another compute set");
        assert!(rights >> port & 1 == 1, "the operand was already taken");
        &self.slots[port]
    }

    /// An operand that was declared for reading.
    #[inline]
    pub fn read<T: bytemuck::Pod>(&self, operand: In<T>) -> &'t [T] {
        let slot = self.slot(operand.port, operand.set, self.call.rights.read);
        // SAFETY: `new` guarantees valid memory that nothing writes.
        bytemuck::cast_slice(unsafe { std::slice::from_raw_parts(slot.start, slot.bytes) })
    }

    /// An operand that was declared as a view. It has the shape that its route gives it.
    #[inline]
    pub fn view(&self, Viewed(operand): Viewed) -> View<'t> {
        let bytes = self.read(operand);
        let Call { set, pieces, .. } = self.call;
        let (slot, route) = (&self.slots[operand.port], &set.port(operand.port).route);
        View {
            bytes,
            element_size: route.var.dtype().size(),
            region: slot
                .region
                .copied()
                .unwrap_or_else(|| Region::dense(route.part(&set.cells, pieces).shape())),
            picks: slot.picks.map(|keys| Picks { keys, first: 0 }),
        }
    }

    /// An operand that was declared for writing, updating or scratch. Each can be taken once.
    #[inline]
    pub fn write<T: bytemuck::Pod>(&mut self, operand: Out<T>) -> &'t mut [T] {
        let slot = self.slot(operand.port, operand.set, self.call.rights.write);
        self.call.rights.write &= !(1 << operand.port);
        // SAFETY: `new` guarantees valid memory that nothing else touches, and the right to it is now spent.
        bytemuck::cast_slice_mut(unsafe { std::slice::from_raw_parts_mut(slot.start, slot.bytes) })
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
