//! The states of each run's first and last segment, which may go on in other runs.
//!
//! They are merged in a fixed tree. Going up, a group of runs leaves the states of its own first and last segment.
//! Coming down, it gives each of its runs the states of the whole segments.

use zellige_data::{AXES, DType};
use zellige_kernels::summary::{Planes, Summary};
use zellige_kernels::{Scratch, Segments, index};
use zellige_machine::{ComputeSet, Follow, Grid, Meter, Operation, Out, Pattern, Route, Tile, Var};

use crate::builder::{Builder, Site};
use crate::ops::reducer::{Reducing, SparePlanes, planes};
use crate::planning::cuts::column_counts;
use crate::planning::{Candidate, Chip, Cost};

/// A run has a slot for its first segment and one for its last.
pub const ENDS: usize = 2;

/// What one vertex of the tree takes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tree {
    runs: usize,
    columns: usize,
}

fn work(meter: &mut Meter, summary: Summary, runs: usize, columns: usize) {
    Reducing {
        rows: ENDS * runs,
        segments: runs,
        columns,
    }
    .charge(meter, summary, true);
    meter.charge(Operation::Copy, summary.dtype, ENDS * runs * columns * summary.planes());
}

/// The best tree for this many runs.
pub fn plan(chip: &Chip<'_>, summary: Summary, runs: usize, width: usize) -> Candidate<Tree> {
    let column_bytes = ENDS * summary.planes() * summary.dtype.size();
    let fan_ins = (1..=runs.max(2).ilog2().min(4))
        .map(|levels| ((runs as f64).powf(1.0 / f64::from(levels)).ceil() as usize).max(2));

    let trees = fan_ins
        .chain([2])
        .flat_map(|runs| column_counts(width).map(move |columns| Tree { runs, columns }));
    chip.choose(trees.map(|tree| {
        let lanes = width.div_ceil(tree.columns);
        let bytes = tree.runs * tree.columns * column_bytes;
        // Each run's tile sends its two slots in a piece for each lane.
        let exchange = chip.target.exchange_cycles(bytes, 0).max(
            chip.target
                .exchange_cycles(width * column_bytes, ENDS * summary.planes() * lanes),
        );
        let step = exchange + chip.compute_cycles(|meter| work(meter, summary, tree.runs, tree.columns));
        let levels = std::iter::successors(Some(runs.div_ceil(tree.runs)), |&groups| {
            (groups > 1).then(|| groups.div_ceil(tree.runs))
        });
        let cost: Cost = levels
            .map(|groups| {
                Cost::of(
                    groups * lanes,
                    chip.tiles(),
                    step * if groups > 1 { 2.0 } else { 1.0 } + exchange,
                )
            })
            .sum();
        cost.needing(2 * bytes).with(tree)
    }))
}

/// The lanes of columns may run as one call.
pub const LANES_GANG: [bool; AXES] = [false, false, true, false];

/// The slots of the vertices of a grid whose first axis has a piece for each run.
pub fn slot_pattern(runs: usize, grid: &Grid) -> Pattern {
    Pattern::dense([
        (Follow::Piece(0), runs),
        (Follow::Whole(ENDS), ENDS),
        (Follow::Axis(2), grid.shape[2]),
        (Follow::Axis(3), grid.shape[3]),
    ])
}

/// A variable for each plane, with two slots for each run.
pub struct Carries {
    pub planes: Vec<Var>,
    routes: Vec<Route>,
    summary: Summary,
}

impl Carries {
    pub fn new(builder: &mut Builder<'_>, summary: Summary, site: &Site) -> Self {
        let runs = site.grid.pieces(0);
        let elements = runs * ENDS * site.grid.shape[2] * site.grid.shape[3];
        let plane = |_| builder.result("carries", summary.dtype, elements, slot_pattern(runs, &site.grid), site);
        let (planes, routes) = (0..summary.planes()).map(plane).unzip();
        Self {
            planes,
            routes,
            summary,
        }
    }

    pub fn connect(&self, set: &mut ComputeSet<'_>) -> Slots {
        Slots {
            summary: self.summary,
            planes: self.routes.iter().map(|route| set.write_bytes(route.clone())).collect(),
        }
    }
}

pub struct Slots {
    summary: Summary,
    planes: Vec<Out<u8>>,
}

impl Slots {
    /// From the states of `count` segments. If there is only one, the second slot has no members.
    pub fn fill(&self, tile: &mut Tile<'_>, states: &Planes<'_>, count: usize) {
        for (plane, (&slots, states)) in self.planes.iter().zip(states).enumerate() {
            let slots = tile.write(slots);
            let row = slots.len() / ENDS;
            let (first, last) = slots.split_at_mut(row);
            first.copy_from_slice(&states[..row]);
            if count == 1 {
                self.summary.clear(plane, last)
            } else {
                last.copy_from_slice(&states[(count - 1) * row..][..row])
            }
        }
    }
}

/// Gives each slot the state of its whole segment. `keys` has the slots' keys, along a grid's first axis.
pub fn complete(
    builder: &mut Builder<'_>,
    summary: Summary,
    carries: &[Var],
    keys: Route,
    width: usize,
    tree: Tree,
) -> Vec<Var> {
    let runs = carries[0].elements() / (ENDS * width);
    let grid = Grid::new(
        [runs, 1, width, 1],
        [tree.runs, 1, tree.columns, 1],
        builder.chip().tiles(),
    );
    let site = builder.site(grid, &[]);
    let own_slots = Pattern::dense([
        (Follow::Axis(0), runs),
        (Follow::Whole(ENDS), ENDS),
        (Follow::Axis(2), width),
    ]);
    let level = Level {
        summary,
        carries: carries.iter().map(|&plane| Route::pattern(plane, own_slots)).collect(),
        keys,
        site,
    };
    let groups = grid.pieces(0);
    let above = (groups > 1).then(|| {
        let (upper, upper_keys) = level.go_up(builder);
        complete(builder, summary, &upper, upper_keys, width, tree)
    });

    let plane = |_| {
        builder.result(
            "whole segments",
            summary.dtype,
            carries[0].elements(),
            own_slots,
            &level.site,
        )
    };
    let (totals, routes): (Vec<_>, Vec<_>) = (0..summary.planes()).map(plane).unzip();
    let mut set = builder.step("merge carries", &level.site);
    let merger = level.connect(&mut set);
    let above: Vec<_> = above
        .iter()
        .flatten()
        .map(|&plane| set.read_bytes(Route::pattern(plane, slot_pattern(groups, &grid))))
        .collect();
    let outs: Vec<_> = routes.into_iter().map(|route| set.write_bytes(route)).collect();
    set.run(move |tile| {
        merger.run(tile, |tile, segments, states| {
            let row = segments.width * summary.dtype.size();
            let last = segments.ends.len() - 1;
            for (plane, (&out, states)) in outs.iter().zip(states).enumerate() {
                let out = tile.write(out);
                for (segment, slots) in segments.rows().enumerate() {
                    let whole = match above.get(plane) {
                        Some(&above) if segment == 0 => &tile.read(above)[..row],
                        Some(&above) if segment == last => &tile.read(above)[row..],
                        _ => &states[segment * row..][..row],
                    };
                    slots.for_each(|slot| out[slot * row..][..row].copy_from_slice(whole));
                }
            }
        });
        Ok(())
    });
    totals
}

struct Level {
    summary: Summary,
    carries: Vec<Route>,
    keys: Route,
    site: Site,
}

impl Level {
    fn connect(&self, set: &mut ComputeSet<'_>) -> Merger {
        let summary = self.summary;
        set.priced(move |meter, own| work(meter, summary, own.sizes[0], own.sizes[2]));
        set.gangs(LANES_GANG);
        let carries = self.carries.iter().map(|route| set.read_bytes(route.clone())).collect();
        Merger {
            summary,
            carries,
            keys: set.read(self.keys.clone()),
        }
    }

    /// Returns the carries of the groups, and their keys. Each lane of columns keeps its own copy of those.
    fn go_up(&self, builder: &mut Builder<'_>) -> (Vec<Var>, Route) {
        let grid = &self.site.grid;
        let (groups, lanes) = (grid.pieces(0), grid.pieces(2));
        let upper = Carries::new(builder, self.summary, &self.site);
        let keys_of = |groups_follow| {
            Pattern::dense([
                (groups_follow, groups),
                (Follow::Piece(2), lanes),
                (Follow::Whole(ENDS), ENDS),
            ])
        };
        let (keys, own_keys) = builder.result(
            "carry keys",
            DType::I32,
            groups * lanes * ENDS,
            keys_of(Follow::Piece(0)),
            &self.site,
        );
        let mut set = builder.step("gather carries", &self.site);
        let merger = self.connect(&mut set);
        let slots = upper.connect(&mut set);
        let own_keys = set.write::<i32>(own_keys);
        set.run(move |tile| {
            merger.run(tile, |tile, segments, states| {
                slots.fill(tile, states, segments.ends.len())
            });
            let keys = tile.read(merger.keys);
            tile.write(own_keys)
                .as_chunks_mut()
                .0
                .fill([keys[0], keys[keys.len() - 1]]);
            Ok(())
        });
        (upper.planes, Route::pattern(keys, keys_of(Follow::Axis(0))))
    }
}

struct Merger {
    summary: Summary,
    carries: Vec<zellige_machine::In<u8>>,
    keys: zellige_machine::In<i32>,
}

impl Merger {
    /// Hands `then` the state of each stretch of slots with one key.
    fn run<'t>(&self, tile: &mut Tile<'t>, then: impl FnOnce(&mut Tile<'t>, Segments<'_>, &Planes<'_>)) {
        let [runs, ..] = tile.positions();
        let slots = ENDS * runs.len();
        let mut found = Scratch::of::<i32>(3 * slots);
        let (keys, found) = found.elements::<i32>().split_at_mut(slots);
        let (ends, segment_keys) = found.split_at_mut(slots);
        // A gang gets the copy of each of its lanes.
        let copies = tile.read(self.keys);
        for (own, copies) in keys
            .chunks_exact_mut(ENDS)
            .zip(copies.chunks_exact(copies.len() / runs.len()))
        {
            own.copy_from_slice(&copies[..ENDS]);
        }
        let count = index::segments(keys, ends, segment_keys);
        let segments = Segments {
            width: tile.positions()[2].len(),
            is_vector: false,
            ends: &ends[..count],
        };
        let mut spare = SparePlanes::new(self.summary, segments.elements());
        let mut states = spare.with([]);
        self.summary.merge(
            planes(self.carries.iter().map(|&plane| tile.read(plane))),
            segments,
            &mut states,
        );
        then(tile, segments, &states);
    }
}
