//! A reduction of sorted runs. Each run leaves a slot for each of its segments, its first and last are put right from
//! the merged carries, and the slots then go to their rows.

use zellige_data::{Operation, Reduction};
use zellige_kernels::Segments;
use zellige_kernels::summary::Summary;
use zellige_machine::{Follow, Grid, Pattern, Route, Var};

use super::OnSegments;
use super::carries::{self, Carries, ENDS, slot_pattern};
use super::runs::{Runs, Transport, count};
use super::segmentation::Record;
use crate::builder::{Builder, Site};
use crate::formula::inputs::key_pattern;
use crate::formula::{Formula, Keys, word};
use crate::network::Dealt;
use crate::ops::elementwise::store;
use crate::ops::reducer::{Reducing, SparePlanes};

pub(super) fn reduce(builder: &mut Builder<'_>, job: &OnSegments, runs: &Runs, reduction: Reduction) -> Var {
    let summary = job.summary();
    let segmentation = &runs.segmentation;
    let [width, columns] = runs.columns();
    let capacity = segmentation.capacity;
    let name = format!("segments of {}", builder.name());
    let shape = [segmentation.runs() * capacity, width];
    let slots = Dealt::new(
        builder.program(),
        &name,
        summary.dtype,
        shape,
        [capacity, columns],
        &runs.site.vertex_tiles(),
    );
    let records = segmentation.records(builder, &runs.site);
    let carries = runs.has_carries().then(|| Carries::new(builder, summary, &runs.site));

    let mut set = runs.step(builder, "reduce segments");
    let members = runs.members.clone().connect(&mut set);
    let record = set.read::<i32>(records);
    let out = set.write_bytes(runs.slots(slots.var()).ragged());
    let own_carries = carries.as_ref().map(|carries| carries.connect(&mut set));
    set.reserve((summary.planes() - 1) * capacity * columns * summary.dtype.size());
    runs.price_visit(&mut set, job);
    set.run(move |tile| {
        let sizes = tile.positions().map(|positions| positions.len());
        let segments = Segments {
            width: sizes[2] * sizes[3],
            is_vector: width == 1,
            ends: Record::of(tile.read(record)).ends,
        };
        let mut spare = SparePlanes::new(summary, if summary.planes() > 1 { segments.elements() } else { 0 });
        let mut states = spare.with([tile.write(out)]);
        let mut reader = members.open(tile);
        summary.summarize(reader.get(&reader.whole()), segments, &mut states);
        own_carries
            .iter()
            .for_each(|carries| carries.fill(tile, &states, segments.ends.len()));
        summary.finish(segments.elements(), &mut states);
        count(tile, segments.ends.len());
        Ok(())
    });
    if let Some(carries) = carries {
        let totals = carries::complete(
            builder,
            summary,
            &carries.planes,
            segmentation.end_keys(),
            width,
            runs.plan.tree,
        );
        patch_ends(builder, runs, summary, &totals, slots);
    }
    deliver(builder, job, runs, slots, reduction.empty_value())
}

/// Replaces each run's first and last slot by the result of the whole segment.
fn patch_ends(builder: &mut Builder<'_>, runs: &Runs, summary: Summary, totals: &[Var], slots: Dealt) {
    let records = runs.segmentation.records(builder, &runs.site);
    let own_slots = slot_pattern(runs.segmentation.runs(), &runs.site.grid);
    let mut set = runs.step(builder, "finish ends");
    let record = set.read::<i32>(records);
    let totals: Vec<_> = totals
        .iter()
        .map(|&plane| set.view(Route::pattern(plane, own_slots)))
        .collect();
    let out = set.update_bytes(runs.slots(slots.var()));
    set.priced(move |meter, own| {
        let columns = own.sizes[2] * own.sizes[3];
        Reducing {
            rows: 0,
            segments: ENDS,
            columns,
        }
        .charge(meter, summary, false);
        meter.charge(Operation::Copy, summary.dtype, ENDS * columns);
    });
    set.run(move |tile| {
        let elements = tile.view(totals[0]).region.len();
        let row = elements / ENDS * summary.dtype.size();
        let mut spare = SparePlanes::new(summary, elements);
        let mut states = spare.with([]);
        totals
            .iter()
            .zip(&mut states)
            .for_each(|(&plane, state)| tile.view(plane).copy_to(&mut state[..ENDS * row]));
        summary.finish(elements, &mut states);
        let last = Record::of(tile.read(record)).ends.len() - 1;
        let slots = tile.write(out);
        slots[..row].copy_from_slice(&states[0][..row]);
        slots[last * row..][..row].copy_from_slice(&states[0][row..][..row]);
        Ok(())
    });
}

/// A matrix with each slot at its row, and `empty` in the others.
fn deliver(builder: &mut Builder<'_>, job: &OnSegments, runs: &Runs, slots: Dealt, empty: f64) -> Var {
    let (dtype, segments) = (job.dtype(), job.index.by.size);
    let segmentation = &runs.segmentation;
    if let Some(plan) = runs
        .plan
        .delivery
        .as_ref()
        .filter(|_| runs.transport == Transport::Network)
    {
        let tiles = &runs.tiles[..plan.nodes() * runs.lanes()];
        let leaders: Vec<usize> = tiles.iter().copied().step_by(runs.lanes()).collect();
        let delivery = segmentation.delivery(builder, plan, &leaders);
        let name = builder.name();
        return delivery.deliver(builder.program(), &name, slots, word(dtype, empty), &tiles.into());
    }
    let destinations = segmentation.destinations(builder);
    let fills_all =
        matches!(&destinations, Keys::Listed(rows) if rows.iter().filter(|&&row| row >= 0).count() == segments);
    let result = match fills_all {
        true => builder.variable(&builder.name(), dtype, segments * job.width(), job.width()),
        false => store(builder, Formula::splat(dtype, segments * job.width(), empty)),
    };
    let Grid { shape, sizes, lanes } = runs.site.grid;
    let capacity = segmentation.capacity;
    let grid = Grid {
        shape: [shape[0] * capacity, 1, shape[2], shape[3]],
        sizes: [capacity, 1, sizes[2], sizes[3]],
        lanes,
    };
    let site = Site {
        grid,
        tiles: runs.site.tiles.clone(),
    };
    let rows = Pattern::dense([
        (Follow::Axis(0), segments),
        (Follow::Whole(1), 1),
        (Follow::Axis(2), shape[2]),
        (Follow::Axis(3), shape[3]),
    ]);
    let rows = Route::pattern(result, rows).among(segments);
    let mut set = builder.step("put segments", &site);
    let to = match destinations {
        Keys::Listed(destinations) => rows.listed(destinations),
        Keys::Stored(destinations) => rows.indexed(
            set.read::<i32>(Route::pattern(destinations.var, key_pattern(destinations)))
                .table(),
        ),
    };
    set.send(Route::pattern(slots.var(), Pattern::own_box(grid.shape)), to);
    set.exchange();
    result
}
