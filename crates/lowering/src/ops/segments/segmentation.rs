//! The segments within each run of sorted rows.

use std::cell::RefCell;
use std::sync::Arc;

use zellige_data::{DType, Operation};
use zellige_kernels::index;
use zellige_machine::{ComputeSet, Fold, Follow, Grid, Grouping, Meter, Pattern, Route, SKIP, Var};

use crate::builder::{Builder, Site};
use crate::formula::inputs::key_pattern;
use crate::formula::{Keys, StoredKeys};
use crate::network::{Delivery, DeliveryPlan};
use crate::ops::index::{BOUND_STEP, Bounds, SEARCH_STEP};
use crate::planning::cuts::{even_size, pieces};
use crate::planning::{Chip, Cost};

/// The words of a record before its ends: the number of segments, the first one's key, and the last one's.
const HEADER: usize = 3;
const FIRST_KEY: usize = 1;

/// What one run knows of its segments. Only as much of it is written as they need.
#[derive(Clone, Copy)]
pub struct Record<'a> {
    /// The row after each segment's last, counted within the run.
    pub ends: &'a [i32],
    pub keys: &'a [i32],
}

impl<'a> Record<'a> {
    pub fn of(words: &'a [i32]) -> Self {
        let count = words[0] as usize;
        let (ends, keys) = words[HEADER..].split_at((words.len() - HEADER) / 2);
        Self {
            ends: &ends[..count],
            keys: &keys[..count],
        }
    }
}

fn record_keys(keys: &[i32], record: &mut [i32]) {
    let (header, rest) = record.split_at_mut(HEADER);
    let (ends, segment_keys) = rest.split_at_mut(rest.len() / 2);
    let count = index::segments(keys, ends, segment_keys);
    header.copy_from_slice(&[count as i32, keys[0], keys[keys.len() - 1]]);
}

/// Adds a segment that ends at `end`, unless it has no rows in the run.
fn record_bound(record: &mut [i32], end: i32, key: i32) {
    let count = record[0] as usize;
    if end > if count == 0 { 0 } else { record[HEADER + count - 1] } {
        let capacity = (record.len() - HEADER) / 2;
        record[HEADER + count] = end;
        record[HEADER + capacity + count] = key;
        record[..HEADER].copy_from_slice(&[count as i32 + 1, 0, key]);
        record[FIRST_KEY] = record[HEADER + capacity];
    }
}

/// The row that each of a run's slots goes to. A segment belongs to the run in which it starts.
fn list_destinations(record: Record<'_>, key_before: Option<i32>, destinations: &mut [i32]) {
    let (used, rest) = destinations.split_at_mut(record.keys.len());
    used.copy_from_slice(record.keys);
    rest.fill(SKIP);
    if key_before == Some(used[0]) {
        used[0] = SKIP;
    }
}

fn find_work(meter: &mut Meter, keys: usize) {
    /// A load, a comparison with the key before, a store, and an add to the count.
    const KEY_STEP: usize = 4;
    meter.instructions(KEY_STEP * keys);
}

fn search_work(meter: &mut Meter, entries: usize, found: usize) {
    meter.serial_instructions(SEARCH_STEP * entries.next_power_of_two().ilog2() as usize);
    meter.instructions(BOUND_STEP * found);
}

/// What says where the segments of sorted rows end.
#[derive(Clone)]
pub enum Boundaries {
    Keys(Keys),
    Bounds(Bounds),
}

/// How rows are cut into runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cutting {
    pub rows: usize,
    pub rows_each: usize,
    /// Each run goes on to the end of its last segment, so that none is in two runs. That needs constant keys.
    pub is_closed: bool,
}

pub struct Segmentation {
    pub cutting: Cutting,

    /// Where each run starts, and where the last ends.
    pub starts: Arc<[usize]>,
    /// The most segments in a run.
    pub capacity: usize,
    records: Var,
    destinations: RefCell<Option<Keys>>,
    delivery: RefCell<Option<Delivery>>,
}

/// The most segments in a run. Rows in no segment may lie at both ends.
pub fn capacity(rows_each: usize, segments: usize) -> usize {
    rows_each.min(segments + 2)
}

/// What it takes to find the segments of every run at run time.
pub fn estimate(chip: &Chip<'_>, bounds: Option<&Bounds>, cutting: Cutting) -> Cost {
    let runs = cutting.rows.div_ceil(cutting.rows_each);
    let Some(bounds) = bounds else {
        return Cost::of(
            runs,
            chip.tiles(),
            chip.compute_cycles(|meter| find_work(meter, cutting.rows_each)),
        );
    };
    let size = streamed_entries(chip, bounds);
    // Neighbours receive the same bounds, and so share a link.
    let trip = chip.target.exchange_cycles(size * size_of::<i32>() / 2, 0)
        + chip.compute_cycles(|meter| search_work(meter, size, size / runs));
    Cost::of(runs, chip.tiles(), trip).times(bounds.entries.rows.div_ceil(size))
}

fn streamed_entries(chip: &Chip<'_>, bounds: &Bounds) -> usize {
    even_size(bounds.entries.rows, 1, chip.buffer() / size_of::<i32>())
}

impl Segmentation {
    /// `tiles` has the tile of each run that runs at once. Constant keys need none.
    pub fn new(
        builder: &mut Builder<'_>,
        boundaries: &Boundaries,
        cutting: Cutting,
        segments: usize,
        tiles: &Arc<[usize]>,
    ) -> Self {
        let even = pieces(0..cutting.rows, cutting.rows_each).map(|run| run.start);
        let mut starts: Vec<usize> = even.chain([cutting.rows]).collect();
        let mut capacity = capacity(cutting.rows_each, segments);
        let mut destinations = None;
        let records = match boundaries {
            Boundaries::Keys(Keys::Listed(keys)) => {
                for start in starts.iter_mut().filter(|start| cutting.is_closed && **start > 0) {
                    *start += keys[*start..]
                        .iter()
                        .take_while(|&&key| key == keys[*start - 1])
                        .count();
                }
                starts.dedup();
                let runs = || starts.windows(2).map(|pair| &keys[pair[0]..pair[1]]);
                capacity = runs().map(|run| run.chunk_by(|a, b| a == b).count()).max().unwrap_or(1);
                let mut records = vec![0; runs().len() * (HEADER + 2 * capacity)];
                let mut listed = vec![0; runs().len() * capacity];
                let mut key_before = None;
                for ((run, record), own) in runs()
                    .zip(records.chunks_exact_mut(HEADER + 2 * capacity))
                    .zip(listed.chunks_exact_mut(capacity))
                {
                    record_keys(run, record);
                    list_destinations(Record::of(record), key_before.replace(run[run.len() - 1]), own);
                }
                destinations = Some(Keys::Listed(listed.into()));
                builder.constant("segments of runs", &records)
            }
            &Boundaries::Keys(Keys::Stored(keys)) => from_keys(builder, keys, cutting, capacity, tiles),
            Boundaries::Bounds(bounds) => from_bounds(builder, bounds, cutting, capacity, tiles),
        };

        Self {
            cutting,
            starts: starts.into(),
            capacity,
            records,
            destinations: destinations.into(),
            delivery: None.into(),
        }
    }

    pub fn runs(&self) -> usize {
        self.starts.len() - 1
    }

    fn pitch(&self) -> usize {
        HEADER + 2 * self.capacity
    }

    /// Lets an estimate know what a step on the runs counts, given a run's record.
    pub fn foretell(&self, set: &mut ComputeSet<'_>, expected: usize, count: fn(Record<'_>) -> usize) {
        let pitch = self.pitch();
        set.expects_count(expected);
        set.foresees(self.records, move |records| {
            records.chunks(pitch).map(|own| count(Record::of(own)) as u32).collect()
        });
    }

    /// Each vertex's record, in a grid whose first axis has a piece for each run.
    pub fn records(&self, builder: &mut Builder<'_>, site: &Site) -> Route {
        builder.route(self.records, record_pattern(0, self.runs(), self.capacity), site)
    }

    /// The keys of each run's first and last segment, in a grid whose first axis has a position for each run.
    pub fn end_keys(&self) -> Route {
        let own = Pattern::dense([(Follow::Axis(0), self.runs()), (Follow::Whole(2), self.pitch())]);
        Route::pattern(self.records, own.at(FIRST_KEY))
    }

    /// For each slot of each run, the row that it goes to.
    pub fn destinations(&self, builder: &mut Builder<'_>) -> Keys {
        let known = self.destinations.borrow().clone();
        let destinations = known.unwrap_or_else(|| Keys::Stored(self.list_destinations(builder).into()));
        self.destinations.borrow_mut().insert(destinations).clone()
    }

    fn list_destinations(&self, builder: &mut Builder<'_>) -> Var {
        let (runs, capacity, pitch) = (self.runs(), self.capacity, self.pitch());
        let grid = Grid::new([runs, 1, 1, 1], [1; 4], builder.chip().tiles());
        let site = builder.site(
            grid,
            &[builder.reading(self.records, record_pattern(0, runs, capacity))],
        );
        let records = self.records(builder, &site);
        let slots = Pattern::dense([(Follow::Piece(0), runs), (Follow::Whole(capacity), capacity)]);
        let (destinations, route) = builder.result("destinations", DType::I32, runs * capacity, slots, &site);
        let mut set = builder.step("list destinations", &site);
        let record = set.read::<i32>(records);
        let last_key = |run: usize| {
            run.checked_sub(1)
                .map_or(0..0, |before| before * pitch + HEADER - 1..before * pitch + HEADER)
        };
        let key_before = set.read::<i32>(Route::spans(self.records, (0..runs).map(last_key)));
        let out = set.write::<i32>(route);
        set.priced(move |meter, _| meter.charge(Operation::Copy, DType::I32, capacity));
        set.run(move |tile| {
            list_destinations(
                Record::of(tile.read(record)),
                tile.read(key_before).first().copied(),
                tile.write(out),
            );
            Ok(())
        });
        destinations
    }

    pub fn delivery_plan(&self) -> Option<DeliveryPlan> {
        self.delivery.borrow().as_ref().map(|delivery| delivery.plan().clone())
    }

    /// The routes of the slots through a network. `tiles` has a tile for each node.
    pub fn delivery(&self, builder: &mut Builder<'_>, plan: &DeliveryPlan, tiles: &[usize]) -> Delivery {
        let known = self.delivery.borrow().clone().filter(|known| known.plan() == plan);
        let delivery = known.unwrap_or_else(|| match self.destinations(builder) {
            Keys::Stored(destinations) => Delivery::route(builder.program(), destinations.var, plan, tiles),
            Keys::Listed(_) => unreachable!("constant destinations need no network"),
        });
        self.delivery.borrow_mut().insert(delivery).clone()
    }
}

fn record_pattern(axis: usize, runs: usize, capacity: usize) -> Pattern {
    let pitch = HEADER + 2 * capacity;
    Pattern::dense([(Follow::Piece(axis), runs), (Follow::Whole(pitch), pitch)])
}

fn from_keys(
    builder: &mut Builder<'_>,
    keys: StoredKeys,
    cutting: Cutting,
    capacity: usize,
    tiles: &Arc<[usize]>,
) -> Var {
    let grid = Grid::new([cutting.rows, 1, 1, 1], [cutting.rows_each, 1, 1, 1], tiles.len());
    let site = Site {
        grid,
        tiles: tiles[..grid.tiles()].into(),
    };
    let (runs, pitch) = (grid.vertices(), HEADER + 2 * capacity);
    let own_keys = builder.route(keys.var, key_pattern(keys), &site);
    let (records, route) = builder.result(
        "segments of runs",
        DType::I32,
        runs * pitch,
        record_pattern(0, runs, capacity),
        &site,
    );
    let mut set = builder.step("find segments", &site);
    let own_keys = set.read::<i32>(own_keys);
    let out = set.write::<i32>(route.ragged());
    set.priced(|meter, own| find_work(meter, own.sizes[0]));
    set.gangs([true; 4]);
    set.run(move |tile| {
        let runs = tile.read(own_keys).chunks(cutting.rows_each);
        runs.zip(tile.write(out).chunks_exact_mut(pitch))
            .for_each(|(keys, record)| record_keys(keys, record));
        Ok(())
    });
    records
}

/// Every tile receives all the bounds, some at a time, and picks those that lie in its run.
fn from_bounds(
    builder: &mut Builder<'_>,
    bounds: &Bounds,
    cutting: Cutting,
    capacity: usize,
    tiles: &Arc<[usize]>,
) -> Var {
    let total = bounds.entries.rows;
    let sizes = [streamed_entries(builder.chip(), bounds), cutting.rows_each, 1, 1];
    let grid = Grid::new([total, cutting.rows, 1, 1], sizes, tiles.len()).with_lanes(0, 1);
    let site = Site {
        grid,
        tiles: tiles[..grid.tiles()].into(),
    };
    let (runs, pitch) = (grid.pieces(1), HEADER + 2 * capacity);
    let entries = builder.route(bounds.entries.var, key_pattern(bounds.entries), &site);
    let (records, route) = crate::ops::split::folded_result(
        builder,
        DType::I32,
        runs * pitch,
        record_pattern(1, runs, capacity),
        &site,
    );
    let mut set = builder.step("find segments", &site);
    let entries = set.read::<i32>(entries);
    // With one lane there is nothing to merge.
    let out = set.fold(
        route.ragged(),
        Fold {
            merge: Arc::new(|_, _| {}),
            price: Operation::Copy,
            grouping: Grouping::Fixed,
        },
    );
    set.priced_by_count(|meter, own| search_work(meter, own.sizes[0], own.count));
    set.expects_count(sizes[0].div_ceil(runs));
    set.gangs([false, true, true, true]);
    set.run(move |tile| {
        let [own_entries, rows, ..] = tile.positions();
        let entries = tile.read(entries);
        let records = bytemuck::cast_slice_mut::<u8, i32>(tile.write(out)).chunks_exact_mut(pitch);
        for ((run, rows), record) in tile.pieces()[1]
            .clone()
            .zip(pieces(rows, cutting.rows_each))
            .zip(records)
        {
            if tile.is_first() {
                record[0] = 0;
            }
            let len = rows.len() as i32;
            let first = entries.partition_point(|&bound| bound as usize <= rows.start);
            let mut found = 0;
            // The bound at position `n` ends segment `n - 1`, so the first ends the rows before any segment.
            for (&bound, key) in entries[first..].iter().zip((own_entries.start + first) as i32 - 1..) {
                record_bound(record, len.min(bound - rows.start as i32), key);
                found += 1;
                if bound as usize >= rows.end {
                    break;
                }
            }
            if own_entries.end == total {
                record_bound(record, len, SKIP);
            }
            tile.count([tile.pieces()[0].start, run], found);
        }
        Ok(())
    });
    records
}
