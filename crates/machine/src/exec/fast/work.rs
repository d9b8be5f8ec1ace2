//! A worker's calls of one step: it pulls the operands, runs the vertex function, and pushes the results.
//!
//! That is sound because the verifier proves that no step writes what another of its vertices touches, apart from
//! reads that the exchange copies first, which use a snapshot here.
#![allow(unsafe_code)]

use std::ops::Range;

use zellige_data::{Buffer, Picks, View};

use super::calls::{CallSite, Calls, Kind, Operand, Task};
use super::transfer::Array;
use crate::exec::indexed::IndexedPort;
use crate::exec::ledger::{Reports, Tally};
use crate::exec::tile::{Call, Slot, Tile, guarded};
use crate::grid::first_of;
use crate::route::Rows;
use crate::set::{Access, Port, Set};
use crate::{Cell, Fault, Program};

pub struct Worker {
    pub staging: Buffer,
    pub tally: Tally,
}

/// One step, ready for workers.
pub struct Work<'a> {
    pub program: &'a Program,
    pub set: &'a Set,
    pub calls: &'a Calls,
    pub indexed: &'a [IndexedPort],
    pub reports: &'a Reports,
    /// Where each variable is.
    pub arrays: &'a [Array],
    /// Where each port's variable is: as that says, or in its snapshot, or where it is forwarded to.
    pub bases: &'a [Array],
    /// The total of the second half of a fold.
    pub second_half: Array,
}

/// Few steps have more operands than this, and those that do pay for an allocation.
const USUAL_PORTS: usize = 16;

impl<'a> Work<'a> {
    pub fn run(&self, worker: &mut Worker, claims: &mut dyn Iterator<Item = Range<usize>>) {
        let Worker { staging, tally } = worker;
        let staging = staging.as_mut_ptr();
        let unset = Slot::packed(std::ptr::null_mut(), 0);
        let mut usual = [unset; USUAL_PORTS];
        let mut many = Vec::new();
        let slots = usual.get_mut(..self.bases.len()).unwrap_or_else(|| {
            many.resize(self.bases.len(), unset);
            &mut many
        });
        for claim in claims {
            // A claim stops at its first fault, which is the only one of it that could be the step's first.
            let culprit = std::cell::Cell::new([0; 4]);
            let outcome = guarded(|| {
                for task in &self.calls.tasks[claim] {
                    for call in task.calls.clone() {
                        culprit.set(first_of(&self.calls.calls[call].pieces));
                        self.call((task, call), slots, staging, tally, &culprit)?;
                    }
                    if self.set.fold.is_some() {
                        self.push_total(task.calls.end - 1, task.is_second_half, staging);
                    }
                }
                Ok(())
            });
            outcome.unwrap_or_else(|fault| tally.fail(culprit.get(), fault));
        }
    }

    #[inline]
    fn operands(&self, call: usize) -> &'a [Operand] {
        &self.calls.operands[call * self.bases.len()..][..self.bases.len()]
    }

    #[inline]
    fn call(
        &self,
        (task, call): (&Task, usize),
        slots: &mut [Slot<'a>],
        staging: *mut u8,
        tally: &mut Tally,
        culprit: &std::cell::Cell<Cell>,
    ) -> Result<(), Fault> {
        let (set, site, operands) = (self.set, &self.calls.calls[call], self.operands(call));
        for (position, (slot, operand)) in slots.iter_mut().zip(operands).enumerate() {
            // Building the slot elsewhere and copying it here would stall on the stores that built it.
            match operand.kind {
                Kind::Borrowed(port) => slot.set_packed(
                    self.bases[port as usize].start.wrapping_add(operand.offset),
                    operand.bytes,
                ),
                Kind::Staged => slot.set_packed(self.staged(position, operand, staging), operand.bytes),
                Kind::Strided(nth) => *slot = self.strided(position, nth as usize),
            }
        }
        let total = set.fold.as_ref().map(|&(position, _)| {
            if task.is_second_half && operands[position].kind != Kind::Staged {
                slots[position].start = self.second_half.start.wrapping_add(operands[position].offset);
            }
            let total = slots[position];
            if site.folding.is_spare {
                slots[position].start = staging.wrapping_add(self.calls.spare_offset);
            }
            total
        });
        self.exchange::<false>(&self.calls.pulls, site, operands, slots, tally)?;
        if let Some(function) = &set.vertex {
            let is_first = site.folding.is_first || total.is_none();
            let call = Call {
                set,
                pieces: &site.pieces,
                rights: self.calls.rights,
                is_first,
                counts: &self.reports.counts,
                culprit,
            };
            // SAFETY: the verifier proves that operands are in bounds and that written ones are this call's alone.
            // Staged ones are disjoint parts of this worker's buffer, and a strided one's variable is not written.
            function(&mut unsafe { Tile::new(slots, call, &mut tally.meter) })?;
            tally.end_vertex(set, site.tile);
        }
        if let Some(total) = total.filter(|_| site.folding.merges) {
            self.merge_spare(total, staging);
        }
        self.exchange::<true>(&self.calls.pushes, site, operands, slots, tally)
    }

    #[inline]
    fn staged(&self, position: usize, operand: &Operand, staging: *mut u8) -> *mut u8 {
        let start = staging.wrapping_add(operand.offset);
        let is_fresh = || match &self.set.ports[position] {
            Port::Routed(port) => {
                port.access == Access::Write && port.through.is_none() && !self.set.is_folded(position)
            }
            Port::Scratch(_) => true,
        };
        if !self.set.is_audited && is_fresh() {
            // SAFETY: the schedule made room for the operand in this worker's buffer.
            unsafe { start.write_bytes(0, operand.bytes) };
        }
        start
    }

    /// The picks of an indexed get are only set once its table has been checked.
    fn strided(&self, position: usize, nth: usize) -> Slot<'a> {
        let strided = &self.calls.strided[nth];
        let Array { start, bytes } = self.bases[position];
        let picks = strided
            .entries
            .clone()
            .and_then(|entries| self.list(position).map(|list| &list[entries]));
        Slot {
            start,
            bytes,
            region: Some(&strided.region),
            picks,
        }
    }

    /// The entries that pick a port's rows, unless they are a vertex's own.
    fn list(&self, position: usize) -> Option<&'a [i32]> {
        match (&self.calls.forwards[position], &self.set.port(position).route.rows) {
            // SAFETY: the positions are sealed, and the schedule keeps them for as long as they forward anything.
            (Some(forward), _) => Some(unsafe { self.arrays[forward.positions.id].elements() }),
            (None, Rows::Listed(rows)) => Some(rows),
            (None, Rows::Direct | Rows::Indexed(_)) => None,
        }
    }

    /// Static exchanges come first, since one may bring the table of an indexed one.
    #[inline]
    fn exchange<const PUT: bool>(
        &self,
        ports: &[usize],
        site: &CallSite,
        operands: &[Operand],
        slots: &mut [Slot<'a>],
        tally: &mut Tally,
    ) -> Result<(), Fault> {
        for &position in ports {
            if operands[position].kind == Kind::Staged || self.set.port(position).through.is_some() {
                self.transfer::<PUT>(position, site, self.bases[position], slots[position], &[]);
            }
        }
        if self.indexed.is_empty() {
            Ok(())
        } else {
            self.exchange_indexed::<PUT>(site, slots, tally)
        }
    }

    fn exchange_indexed<const PUT: bool>(
        &self,
        site: &CallSite,
        slots: &mut [Slot<'a>],
        tally: &mut Tally,
    ) -> Result<(), Fault> {
        let set = self.set;
        let mut all_asked = Vec::new();
        for (indexed, claims) in self
            .indexed
            .iter()
            .zip(&self.reports.claims)
            .filter(|(port, _)| port.is_put == PUT)
        {
            let Slot { start, bytes, .. } = slots[indexed.table];
            // SAFETY: the verifier proves that the table is an aligned i32 operand, and no vertex holds it now.
            let table: &[i32] = unsafe { std::slice::from_raw_parts(start.cast(), bytes / size_of::<i32>()) };
            let entries = &table[set.port(indexed.port).route.part(&set.cells, &site.pieces).rows];
            let asked = indexed.claim(self.program, claims, set.cells.number(first_of(&site.pieces)), entries)?;

            match slots[indexed.port] {
                Slot { region: Some(_), .. } => slots[indexed.port].picks = Some(entries),
                slot if asked.is_alone => {
                    self.transfer::<PUT>(indexed.port, site, self.bases[indexed.port], slot, table)
                }
                _ => {}
            }
            all_asked.push(asked);
        }
        tally.moved(site.tile, PUT, &all_asked);
        Ok(())
    }

    /// Copies a packed operand out of its variable, or with `PUT` into it. The entries of `table` have been checked.
    fn transfer<const PUT: bool>(&self, position: usize, site: &CallSite, array: Array, slot: Slot<'_>, table: &[i32]) {
        let (set, port) = (self.set, self.set.port(position));
        let route = &port.route;
        let size = route.var.dtype().size();
        let part = route.part(&set.cells, &site.pieces);
        let (entries, region) = match (&self.calls.forwards[position], &route.rows) {
            (Some(forward), _) => {
                let (region, rows) = forward.operand(&part);
                (self.list(position).map(|list| &list[rows]), region)
            }
            (None, Rows::Direct) => (None, part.region()),
            (None, _) => (
                Some(&self.list(position).unwrap_or(table)[part.rows.clone()]),
                part.row.narrowed(0, 0..route.row_count),
            ),
        };
        let is_only_read = port.access == Access::Read && !port.route.must_be_local;
        // SAFETY: the verifier proves that the route is in bounds and races with nothing, the slot is the packed operand,
        // and what is only read here is a snapshot if the step writes it. Forwarded rows are a permutation.
        unsafe {
            match entries {
                _ if slot.bytes == 0 => {}
                _ if !PUT && is_only_read && route.view.is_none() => {
                    let picks = entries.map(|keys| Picks { keys, first: 0 });
                    let view = View {
                        bytes: array.elements(),
                        element_size: size,
                        region,
                        picks,
                    };
                    view.copy_to(std::slice::from_raw_parts_mut(slot.start, slot.bytes));
                }
                Some(entries) if PUT && route.view.is_none() => array.put_rows(size, &region, entries, slot.start),
                None if route.view.is_none() => array.copy_region::<PUT>(size, &region, slot.start),
                _ => {
                    if !PUT && entries.is_some() {
                        slot.start.write_bytes(0, slot.bytes);
                    }
                    route.for_each_run(&part, table, |packed, run| {
                        array.copy_run::<PUT>(size, run, slot.start.add(packed * size))
                    });
                }
            }
        }
    }

    /// Merges a lane's part into the total of its half.
    fn merge_spare(&self, total: Slot<'_>, staging: *mut u8) {
        let Some((_, fold)) = &self.set.fold else { return };
        // SAFETY: the total is this task's alone, the spare part this worker's, and the vertex has returned.
        let [total, spare] = [total.start, staging.wrapping_add(self.calls.spare_offset)]
            .map(|start| unsafe { std::slice::from_raw_parts_mut(start, total.bytes) });
        (fold.merge)(total, spare);
    }

    fn push_total(&self, call: usize, is_second_half: bool, staging: *mut u8) {
        let Some(&(position, _)) = self.set.fold.as_ref() else {
            return;
        };
        let operand = self.operands(call)[position];
        if operand.kind == Kind::Staged {
            let array = if is_second_half {
                self.second_half
            } else {
                self.bases[position]
            };
            let slot = Slot::packed(staging.wrapping_add(operand.offset), operand.bytes);
            self.transfer::<true>(position, &self.calls.calls[call], array, slot, &[]);
        }
    }
}
