//! How a tensor is cut for an op along its middle axis.

use std::ops::Range;

use zellige_data::AXES;
use zellige_kernels::{Scratch, Segments};
use zellige_machine::{Follow, Grid, Meter, Pattern, Ranges, Tile};

use crate::builder::{Builder, Site};
use crate::formula::Formula;
use crate::formula::domain::{Frame, Group, Shaped};
use crate::formula::evaluator::Routed;
use crate::formula::inputs::{Lookups, Prices};
use crate::ops::elementwise::{lookup_cost, resolve_lookups, shaped};
use crate::ops::reducer::Reducing;
use crate::planning::cuts::{column_counts, even_size, ladder, pieces};
use crate::planning::exchange;
use crate::planning::{Candidate, Chip, Cost, Job, Need, Planner, Strategy};

/// A gang works through its box in chunks of about this many elements, which stay in cache.
const CHUNK: usize = 8192;

/// A tensor around one of its axes.
#[derive(Clone, Copy, Debug)]
pub struct Axis {
    /// The positions before the axis, along it, and after it.
    pub outer: usize,
    pub len: usize,
    pub inner: usize,
}

impl From<[usize; 3]> for Axis {
    fn from([outer, len, inner]: [usize; 3]) -> Self {
        Self { outer, len, inner }
    }
}

/// Which of a grid's axes the three have. One of them may take two, of which the second is only cut if it is before
/// the line.
#[derive(Clone, Copy)]
struct Roles {
    /// The first grid axis along the line, and the first after it.
    along: usize,
    after: usize,
}

/// A grid over lines, or over parts of them.
#[derive(Clone, Copy)]
pub struct Lines {
    pub grid: Grid,
    roles: Roles,
}

/// Some whole parts of some lines, within a vertex's or a gang's box.
pub struct Chunk<'a> {
    pub part: Ranges,
    pub segments: Segments<'a>,
    /// The elements that come before it, and the results of the parts that do.
    pub members_before: usize,
    pub results_before: usize,
}

impl Lines {
    /// The parts that each line is cut into.
    pub fn parts(&self) -> usize {
        self.grid.pieces(self.roles.along)
    }

    pub fn reducing(&self, sizes: [usize; AXES]) -> Reducing {
        let Roles { along, after } = self.roles;
        let product = |axes: Range<usize>| sizes[axes].iter().product();
        Reducing {
            rows: product(0..after),
            segments: product(0..along),
            columns: product(after..AXES),
        }
    }

    /// One result for each part of each line.
    pub fn results(&self) -> (usize, Pattern) {
        let Roles { along, after } = self.roles;
        let axes: [(Follow, usize); AXES] = std::array::from_fn(|axis| match axis {
            _ if axis == along => (Follow::Piece(axis), self.parts()),
            _ if (along..after).contains(&axis) => (Follow::Whole(1), 1),
            _ => (Follow::Axis(axis), self.grid.shape[axis]),
        });
        (axes.iter().map(|&(_, size)| size).product(), Pattern::dense(axes))
    }

    pub fn for_each_chunk(&self, tile: &Tile<'_>, mut visit: impl FnMut(Chunk<'_>)) {
        let Roles { along, after } = self.roles;
        let sizes = tile.positions().map(|positions| positions.len());
        let Reducing {
            segments: lines,
            columns,
            rows,
        } = self.reducing(sizes);
        let step = self.grid.sizes[along];
        let rows_each: usize = sizes[along + 1..after].iter().product();
        // A box of one line is worked through by its parts, and any other by the first axis whose positions are small.
        let (axis, grain) = match lines {
            1 => (along, step),
            _ => (usize::from(along > 1 && rows * columns > CHUNK * sizes[0]), 1),
        };
        let before: usize = sizes[..axis].iter().product();
        let size = (CHUNK * before * sizes[axis] / (rows * columns))
            .max(1)
            .next_multiple_of(grain);
        let mut ends = Scratch::of::<i32>(if lines == 1 {
            size / step
        } else {
            size * lines / (before * sizes[axis]) * sizes[along].div_ceil(step)
        });
        let is_vector = self.grid.shape[after..].iter().all(|&size| size == 1);
        let mut members_before = 0;
        let mut results_before = 0;
        let chunks = (0..before).flat_map(|first| pieces(0..sizes[axis], size).map(move |own| (first, own)));
        for (first, positions) in chunks {
            let mut part = sizes.map(|size| 0..size);
            part[0] = first..first + 1;
            part[axis] = positions;
            let len = part[along].len();
            let lines: usize = part[..along].iter().map(Range::len).product();
            let ends = &mut ends.elements::<i32>()[..lines * len.div_ceil(step)];
            if len <= step {
                ends.iter_mut()
                    .zip(1..)
                    .for_each(|(end, count)| *end = count * (len * rows_each) as i32);
            } else {
                let all = (0..lines).flat_map(|line| pieces(line * len..(line + 1) * len, step));
                ends.iter_mut()
                    .zip(all)
                    .for_each(|(end, own)| *end = (own.end * rows_each) as i32);
            }
            let segments = Segments {
                width: columns,
                is_vector,
                ends,
            };
            visit(Chunk {
                part,
                segments,
                members_before,
                results_before,
            });
            members_before += lines * len * rows_each * columns;
            results_before += segments.elements();
        }
    }
}

/// What an op does with each vertex's box.
pub struct LineWork<'a> {
    pub charge: &'a dyn Fn(&mut Meter, Reducing),
    /// The bytes of the result for each part of each line, and for each element.
    pub part_bytes: usize,
    pub element_bytes: usize,
    /// What follows if lines are cut, besides merging the parts' results.
    pub if_cut: Cost,
}

/// A planned step over lines, ready to be declared.
pub struct Prepared {
    pub lines: Lines,
    pub site: Site,
    /// One for each formula.
    pub routed: Vec<Routed>,
    pub prices: Prices,
}

struct AlongAxis<'a> {
    /// Formulas that need the same, such as the planes of some states.
    members: Vec<Shaped>,
    roles: Roles,
    axis: Axis,
    work: LineWork<'a>,
}

impl Job for AlongAxis<'_> {
    type Output = Prepared;
}

/// Plans a step on formulas that are alike.
pub fn prepare(builder: &mut Builder<'_>, members: Vec<Formula>, axis: Axis, work: LineWork<'_>) -> Prepared {
    let most_uncut = (builder.chip().buffer() / 64 / (work.part_bytes + work.element_bytes + 8)).max(1);
    let frame = |&Roles { along, after }: &Roles| {
        let group = |len, axes| Group { len, axes, most_uncut };
        Frame {
            groups: vec![
                Group {
                    most_uncut: usize::MAX,
                    ..group(axis.outer, 0..along)
                },
                group(axis.len, along..after),
                group(axis.inner, after..AXES),
            ],
        }
    };
    let choices = [(0, 2), (0, 1), (1, 2), (2, 3), (1, 3)].map(|(along, after)| Roles { along, after });
    let possible = choices
        .into_iter()
        .filter(|roles| (roles.along == 0) == (axis.outer == 1));
    let roles = possible
        .min_by_key(|roles| frame(roles).fit(&members[0], None, None).misfits.len())
        .expect("some roles suit any axis");
    let members: Vec<Shaped> = members
        .into_iter()
        .map(|formula| shaped(builder, formula, &frame(&roles)))
        .collect();
    let strategies = Lookups::choices(&members[0]).iter().copied().map(CutLines);
    Planner::new(AlongAxis {
        members,
        roles,
        axis,
        work,
    })
    .weigh(builder, strategies)
    .emit(builder)
}

/// Each vertex takes some whole lines, or one part of a line, and some columns.
#[derive(Clone, Copy)]
struct CutLines(Lookups);

impl AlongAxis<'_> {
    fn cuts(
        &self,
        chip: &Chip<'_>,
        bytes_each: usize,
        lying: impl Iterator<Item = [usize; AXES]>,
    ) -> Vec<[usize; AXES]> {
        let Roles { along, after } = self.roles;
        let Axis { outer, len, inner } = self.axis;
        let shape = self.members[0].shape;
        let uncut = |axes: Range<usize>| shape[axes].iter().skip(1).product::<usize>();
        let most = (chip.buffer() / (bytes_each + self.work.part_bytes.div_ceil(len))).max(2);
        let cut = |rows: usize, columns: usize| {
            let mut sizes = shape;
            sizes[after] = columns;
            if along > 0 {
                sizes[0] = rows.div_ceil(len * uncut(0..along));
            }
            if along > 1 {
                sizes[1] = shape[1].div_ceil(shape[1].div_ceil((rows / len).max(1)));
            }
            // A part of one position would not shrink the line.
            let lines: usize = sizes[..along].iter().skip(1).product();
            let positions = (rows / lines / uncut(along..after)).max(2);
            sizes[along] = shape[along].div_ceil(shape[along].div_ceil(positions));
            sizes
        };
        let is_allowed = |sizes: &[usize; AXES]| {
            let is_cut = |axis: usize| axis <= along || axis == after;
            let shrinks_lines = sizes[along] > 1 || shape[along] == 1;
            let keeps_pairs = sizes[after] * uncut(after..AXES) >= inner.min(2);
            (0..AXES).all(|axis| is_cut(axis) || sizes[axis] == shape[axis]) && shrinks_lines && keeps_pairs
        };
        let mut cuts: Vec<_> = lying.filter(is_allowed).collect();
        for columns in column_counts(shape[after]) {
            let lanes = (chip.tiles() / shape[after].div_ceil(columns)).max(1);
            let most_rows = most / (columns * uncut(after..AXES));
            cuts.extend(
                ladder(lanes.min(outer * len)).map(|parts| cut(even_size(outer * len, parts, most_rows), columns)),
            );
        }
        cuts.dedup();
        cuts
    }
}

impl Strategy<AlongAxis<'_>> for CutLines {
    type Plan = Grid;

    fn needs(&self) -> Vec<Need> {
        self.0.needs()
    }

    fn estimate(&self, builder: &Builder<'_>, job: &AlongAxis<'_>) -> Vec<Candidate<Grid>> {
        let Self(lookups) = *self;
        let chip = builder.chip();
        let first = &job.members[0];
        let work = &job.work;
        let operands: Vec<_> = job
            .members
            .iter()
            .flat_map(|member| member.transfers(builder, lookups))
            .collect();
        let prices = first.prices(chip, lookups);
        let before = lookup_cost(builder, &first.formula, lookups);
        let bytes_each = work.element_bytes
            + operands
                .iter()
                .map(|operand| operand.element_size)
                .sum::<usize>()
                .max(1);
        let lying = operands
            .iter()
            .filter(|operand| operand.elements == first.formula.elements);
        let lying = lying.filter_map(|operand| operand.lying(first.shape));
        let candidate = |sizes| {
            let grid = Grid::new(first.shape, sizes, chip.tiles());
            let lines = Lines { grid, roles: job.roles };
            let own = lines.reducing(grid.sizes);
            let fetch = exchange::estimate(chip.target, &grid, &operands);
            let mut cost = chip.step(&grid, fetch, |meter| {
                prices.charge(meter, grid.sizes);
                (work.charge)(meter, own);
            });
            let result_bytes = (own.segments * work.part_bytes + own.rows * work.element_bytes) * own.columns;
            if lines.parts() > 1 {
                cost = cost
                    + work.if_cut
                    + merge_estimate(chip, lines.parts(), job.axis.outer * job.axis.inner * work.part_bytes);
            }
            (before + cost.needing(fetch.bytes + result_bytes)).with(grid)
        };
        job.cuts(chip, bytes_each, lying).into_iter().map(candidate).collect()
    }

    fn emit(&self, builder: &mut Builder<'_>, mut job: AlongAxis<'_>, grid: Grid) -> Prepared {
        let Self(lookups) = *self;
        job.members
            .iter_mut()
            .for_each(|member| resolve_lookups(builder, &mut member.formula, lookups));
        let lines = Lines { grid, roles: job.roles };
        builder.note_plan(format!(
            "lines: length {}, parts {}, tiles {}",
            job.axis.len,
            lines.parts(),
            grid.tiles()
        ));
        let site = builder.site(grid, &job.members[0].transfers(builder, lookups));
        let routed = job
            .members
            .iter()
            .map(|member| Routed::new(builder, member, lookups, &site))
            .collect();
        Prepared {
            lines,
            site,
            routed,
            prices: job.members[0].prices(builder.chip(), lookups),
        }
    }
}

/// Roughly what it takes to merge this many states of this size.
fn merge_estimate(chip: &Chip<'_>, states: usize, bytes: usize) -> Cost {
    const FAN_IN: usize = 64;
    let fixed = chip.target.exchange_cycles(0, 0) + chip.compute_cycles(|_| {});
    let moving = |bytes: usize| 2.0 * chip.target.transfer_cycles(bytes, 0);
    let levels = states.ilog(2 * FAN_IN) + 1;
    let on_one_tile = (states * bytes / chip.tiles()).max(size_of::<u64>() * states.min(FAN_IN));
    Cost {
        cycles: f64::from(levels) * fixed + moving(on_one_tile),
        work: fixed + moving(states * bytes),
        bytes: 0,
    }
}
