//! Ops on sorted runs that give each member a result: a row goes to a tile once, is done there among its segment, and
//! goes back to its place. Memory follows the rows, not the largest key.
//!
//! A run's first and last segment may go on in other runs. A first step summarises only those, and the second puts the
//! merged states in place of its own.

use std::ops::Range;

use zellige_kernels::Segments;
use zellige_kernels::softmax::Softmax;
use zellige_kernels::summary::{Planes, Summary};
use zellige_machine::{Pattern, Route, SKIP, Var, View};

use super::carries::{self, Carries, ENDS, slot_pattern};
use super::runs::{Runs, count};
use super::segmentation::Record;
use super::{OnSegments, Wanted};
use crate::builder::{Builder, Site};
use crate::formula::inputs::key_pattern;
use crate::ops::index::order::Ordered;
use crate::ops::reducer::{Reducing, SparePlanes};

pub(super) fn spread(builder: &mut Builder<'_>, job: &OnSegments, runs: &Runs) -> Var {
    let (summary, wanted, is_vector) = (job.summary(), job.wanted, job.width() == 1);
    let totals = if runs.has_carries() {
        whole_ends(builder, summary, runs)
    } else {
        Vec::new()
    };
    let records = runs.segmentation.records(builder, &runs.site);
    let (name, elements) = (builder.name(), job.src.formula.elements);
    let own_box = Pattern::own_box(job.src.shape);
    let mut dealt = None;
    let mut table = None;
    let (result, mut route) = match runs.order.as_deref() {
        None if runs.plan.cutting.is_closed => {
            let result = builder.variable(&name, summary.dtype, elements, job.width());
            (result, Route::pattern(result, own_box))
        }
        None => {
            let mut grid = runs.site.grid;
            grid.shape[0] = job.index.rows;
            grid.sizes[0] = runs.plan.cutting.rows_each.min(job.index.rows);
            builder.result(
                &name,
                summary.dtype,
                elements,
                own_box,
                &Site {
                    grid,
                    tiles: runs.site.tiles.clone(),
                },
            )
        }
        Some(Ordered::Network(order)) => {
            let rows = *dealt.insert(order.borrow().in_runs(
                builder.program(),
                &name,
                summary.dtype,
                runs.columns(),
                &runs.tiles,
            ));
            (rows.var(), Route::pattern(rows.var(), own_box))
        }
        Some(order @ (Ordered::Listed { .. } | Ordered::Radix { .. })) => {
            let result = builder.variable(&name, summary.dtype, elements, job.width());
            let rows = Route::pattern(result, own_box).among(job.index.rows);
            if let Ordered::Listed { positions, .. } = order {
                (result, rows.listed(positions.clone()))
            } else {
                table = Some(order.positions());
                (result, rows)
            }
        }
    };

    let own_slots = slot_pattern(runs.segmentation.runs(), &runs.site.grid);
    let mut set = runs.step(
        builder,
        if wanted == Wanted::Totals {
            "total segments"
        } else {
            "normalise segments"
        },
    );
    let members = runs.members.clone().connect(&mut set);
    let record = set.read::<i32>(records);
    let totals: Vec<_> = totals
        .iter()
        .map(|&plane| set.view(Route::pattern(plane, own_slots)))
        .collect();
    if let Some(positions) = table {
        route = route.indexed(
            set.read::<i32>(Route::pattern(positions.var, key_pattern(positions)))
                .table(),
        );
    }
    let out = set.write_bytes(route);
    set.reserve(summary.planes() * runs.segmentation.capacity * runs.columns()[1] * summary.dtype.size());
    runs.price_visit(&mut set, job);
    set.run(move |tile| {
        let sizes = tile.positions().map(|positions| positions.len());
        let record = Record::of(tile.read(record));
        let segments = Segments {
            width: sizes[2] * sizes[3],
            is_vector,
            ends: record.ends,
        };
        let out = tile.write(out);
        let mut reader = members.open(tile);
        let mut spare = SparePlanes::new(summary, segments.elements());
        let whole = |plane: usize| totals.get(plane).map(|&plane| tile.view(plane));
        let run = Run {
            summary,
            segments,
            rows: reader.get(&reader.whole()),
            whole: [whole(0), whole(1)],
        };
        match wanted {
            Wanted::Softmax { is_log } => run.softmax(is_log, spare.with([]), out),
            Wanted::Totals | Wanted::Reduced(_) => run.totals(spare.with([]), out),
        }
        let row = run.row_bytes();
        for (outside, _) in segments.rows().zip(record.keys).filter(|&(_, &key)| key == SKIP) {
            out[outside.start * row..outside.end * row].fill(0);
        }
        count(tile, segments.ends.len());
        Ok(())
    });
    match (runs.order.as_deref(), dealt) {
        (Some(Ordered::Network(order)), Some(dealt)) => {
            let mut order = order.borrow_mut();
            let tiles = runs.tiles[..order.plan().nodes() * runs.lanes()].into();
            order.collect(builder.program(), &name, dealt, &tiles)
        }
        _ => result,
    }
}

/// One vertex's rows.
struct Run<'a> {
    summary: Summary,
    segments: Segments<'a>,
    rows: &'a [u8],
    /// For each plane, the states of the whole first and last segment, if those may go on in other runs.
    whole: [Option<View<'a>>; 2],
}

impl Run<'_> {
    fn row_bytes(&self) -> usize {
        self.segments.width * self.summary.dtype.size()
    }

    /// Copies one plane of the state of the whole first or last segment.
    fn copy_end(whole: &View<'_>, end: usize, state: &mut [u8]) {
        let [_, _, outer, inner] = whole.shape();
        whole.part(&[0..1, end..end + 1, 0..outer, 0..inner]).copy_to(state);
    }

    fn softmax(&self, is_log: bool, [max, sum, ..]: Planes<'_>, out: &mut [u8]) {
        let kernel = Softmax {
            dtype: self.summary.dtype,
            is_log,
        };
        let [Some(whole_max), Some(whole_sum)] = &self.whole else {
            return kernel.apply(self.rows, self.segments, [max, sum], out);
        };
        let (row, ends) = (self.row_bytes(), self.segments.ends);
        for (end, rows) in end_rows(ends).enumerate() {
            Self::copy_end(whole_max, end, &mut max[..row]);
            Self::copy_end(whole_sum, end, &mut sum[..row]);
            let bytes = rows.start * row..rows.end * row;
            kernel.apply_known(&self.rows[bytes.clone()], &max[..row], &mut sum[..row], &mut out[bytes]);
        }
        if let [first, inner @ .., _] = ends
            && let Some(&last) = inner.last()
        {
            let ends: Vec<i32> = inner.iter().map(|end| end - first).collect();
            let segments = Segments {
                ends: &ends,
                ..self.segments
            };
            let bytes = *first as usize * row..last as usize * row;
            kernel.apply(&self.rows[bytes.clone()], segments, [max, sum], &mut out[bytes]);
        }
    }

    fn totals(&self, mut states: Planes<'_>, out: &mut [u8]) {
        self.summary.summarize(self.rows, self.segments, &mut states);
        if let Some(whole) = &self.whole[0] {
            let row = self.row_bytes();
            for (end, segment) in [0, self.segments.ends.len() - 1].into_iter().enumerate() {
                Self::copy_end(whole, end, &mut states[0][segment * row..][..row]);
            }
        }
        zellige_kernels::softmax::repeat(self.summary.dtype, self.segments, states[0], out);
    }
}

/// The rows of the first segment, and of the last if that is another.
fn end_rows(ends: &[i32]) -> impl Iterator<Item = Range<usize>> {
    let last = ends.len() - 1;
    std::iter::once(0..ends[0] as usize).chain((last > 0).then(|| ends[last - 1] as usize..ends[last] as usize))
}

/// For each plane, the states of the whole segments that each run starts and ends with.
fn whole_ends(builder: &mut Builder<'_>, summary: Summary, runs: &Runs) -> Vec<Var> {
    let records = runs.segmentation.records(builder, &runs.site);
    let carries = Carries::new(builder, summary, &runs.site);
    let mut set = runs.step(builder, "summarise ends");
    let members = runs.members.clone().connect(&mut set);
    let record = set.read::<i32>(records);
    let slots = carries.connect(&mut set);
    let (prices, is_vector) = (runs.prices.clone(), runs.columns()[0] == 1);
    let rows_at_ends = |record: Record<'_>| end_rows(record.ends).map(|rows| rows.len()).sum();
    runs.segmentation
        .foretell(&mut set, runs.plan.cutting.rows_each / ENDS, rows_at_ends);
    set.priced_by_count(move |meter, own| {
        let [_, _, outer, inner] = own.sizes;
        prices.charge(meter, [own.count, 1, outer, inner]);
        Reducing {
            rows: own.count,
            segments: ENDS,
            columns: outer * inner,
        }
        .charge(meter, summary, false);
    });
    set.run(move |tile| {
        let [_, _, outer, inner] = tile.positions();
        let width = outer.len() * inner.len();
        let mut reader = members.open(tile);
        let mut spare = SparePlanes::new(summary, ENDS * width);
        let mut states = spare.with([]);
        let ends = Record::of(tile.read(record)).ends;
        for (nth, rows) in end_rows(ends).enumerate() {
            let skipped = nth * width * summary.dtype.size();
            let mut state = states.each_mut().map(|plane| {
                let first = skipped.min(plane.len());
                &mut plane[first..]
            });
            let segment = Segments {
                width,
                is_vector,
                ends: &[rows.len() as i32],
            };
            summary.summarize(reader.get(&reader.rows(rows)), segment, &mut state);
        }
        slots.fill(tile, &states, ends.len().min(ENDS));
        count(tile, rows_at_ends(Record::of(tile.read(record))));
        Ok(())
    });
    carries::complete(
        builder,
        summary,
        &carries.planes,
        runs.segmentation.end_keys(),
        runs.columns()[0],
        runs.plan.tree,
    )
}
