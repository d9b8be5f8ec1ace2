//! The one move that the steps of a network compose to.
#![allow(unsafe_code)]

use bytemuck::bytes_of;
use zellige_data::{Picks, Region, View};

use super::crew::{Crew, part};
use super::forward::Forward;
use super::transfer::Array;
use crate::Dealt;
use crate::exec::destinations::named_stretches;

/// Fewer bytes than this are not worth another task.
const LEAST_SHARE: usize = 8 << 10;

/// Copies the blocks of a dealt matrix from the rows that they stand for, or with `PUT` to them.
///
/// # Safety
/// The arrays must be those of the forward's variables, and the written one this call's alone.
pub unsafe fn move_rows<const PUT: bool>(crew: &mut Crew, forward: &Forward, [dealt, home, positions]: [Array; 3]) {
    let layout = forward.dealt;
    let size = layout.var.dtype().size();
    crew.each(layout.runs() * layout.lanes(), |vertex| {
        let span = layout.block(vertex / layout.lanes(), vertex % layout.lanes()).span;
        let (rows, region) = forward.block(vertex..vertex + 1);
        // SAFETY: passed on from the caller. The blocks are disjoint, and the positions are a permutation.
        unsafe {
            let keys = &positions.elements::<i32>()[rows];
            if PUT {
                home.put_rows(size, &region, keys, dealt.start.add(span.start * size));
            } else {
                let view = View {
                    bytes: home.elements(),
                    element_size: size,
                    region,
                    picks: Some(Picks { keys, first: 0 }),
                };
                view.copy_to(dealt.part(span.start * size..span.end * size));
            }
        }
    });
}

/// Fills `to` with the slots of `from` at their destinations, and with one element between those. `layout` says how
/// the slots lie on the host.
///
/// # Safety
/// `to` must be this call's alone.
pub unsafe fn deliver(crew: &mut Crew, layout: &Dealt, from: &[u8], destinations: &[i32], filler: u64, to: Array) {
    let size = layout.var.dtype().size();
    let row_bytes = layout.width * size;
    let parts = (4 * crew.size())
        .min(to.bytes.div_ceil(LEAST_SHARE))
        .min(layout.runs())
        .max(1);
    let first_row = |nth: usize| match part(nth, parts, layout.runs()).start * layout.rows_each {
        0 => 0,
        slot => {
            let later = &destinations[slot.min(layout.rows)..];
            named_stretches(later)
                .next()
                .map_or(to.bytes / row_bytes, |named| later[named.start] as usize)
        }
    };
    let fill = |gap: &mut [u8]| match filler {
        _ if gap.is_empty() => {}
        0 => gap.fill(0),
        _ => {
            let region = Region {
                offset: 0,
                shape: [1, 1, 1, gap.len() / size],
                strides: [0; 4],
            };
            View {
                bytes: bytes_of(&filler),
                element_size: size,
                region,
                picks: None,
            }
            .copy_to(gap);
        }
    };
    crew.each(parts, |nth| {
        let first = first_row(nth);
        // SAFETY: the destinations were checked to rise, so the parts have different rows.
        let rows = unsafe { to.part(first * row_bytes..first_row(nth + 1) * row_bytes) };
        let mut filled = 0;
        let mut blocks = Vec::new();
        for run in part(nth, parts, layout.runs()) {
            let own = &destinations[layout.block(run, 0).rows];
            blocks.clear();
            blocks.extend((0..layout.lanes()).map(|lane| layout.block(run, lane)));
            for named in named_stretches(own) {
                let mut slot = named.start;
                // Neighbouring slots for neighbouring rows are one copy.
                for neighbors in own[named].chunk_by(|row, next| layout.lanes() == 1 && row + 1 == *next) {
                    let (start, count) = ((neighbors[0] as usize - first) * row_bytes, neighbors.len());
                    fill(&mut rows[filled..start]);
                    filled = start + count * row_bytes;
                    for block in &blocks {
                        let bytes = block.columns.len() * size;
                        let slots = &from[block.span.start * size + slot * bytes..][..count * bytes];
                        rows[start + block.columns.start * size..][..count * bytes].copy_from_slice(slots);
                    }
                    slot += count;
                }
            }
        }
        fill(&mut rows[filled..]);
    });
}
