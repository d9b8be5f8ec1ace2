//! Resolves, once, which vertices of a step run as one call, and where each call finds its operands on the host.
//!
//! Each variable is one array on the host. An operand that is one stretch of it, or that its vertex takes with any
//! strides, is used where it lies, on whatever tile. Any other is staged in the worker's own buffer, which stays in
//! cache.

use std::collections::HashMap;
use std::ops::Range;

use zellige_data::{AXES, CACHE_LINE, Crew, Region};

use crate::exec::tile::Rights;
use crate::grid::{alone, cells_in, first_of};
use crate::route::Rows;
use crate::set::{Access, Port, Routed, Set};
use crate::{Grouping, Permutation, Ranges, StepCost, Var};

/// Rough host nanoseconds below which a superstep is not worth sharing.
pub const WORTH_SHARING: usize = 3_000;
/// A shared step is cut into at most this many tasks for each thread.
const TASKS_EACH: usize = 4;
/// A gang grows no further once it stages this much.
const MOST_STAGED: usize = 256 << 10;

/// A rough guess, which only decides who runs what.
pub fn host_nanoseconds(calls: usize, cycles: usize) -> usize {
    40 * calls + cycles / 10
}

/// Where a call finds one operand.
#[derive(Clone, Copy)]
pub struct Operand {
    pub offset: usize,
    pub bytes: usize,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// At the offset in the variable of this port.
    Borrowed(u32),
    /// In this one of [`Calls::strided`].
    Strided(u32),
    /// At the offset in the worker's buffer.
    Staged,
}

/// An operand that is not one stretch of its variable.
pub struct Strided {
    /// The elements, or the table whose rows are picked.
    pub region: Region,
    /// The entries that pick them: of a list, of the vertex's table, or of an order's positions.
    pub entries: Option<Range<usize>>,
}

/// The size of a call's operand, and its offset in the host's array if it is one stretch of that.
struct Extent {
    bytes: usize,
    start: Option<usize>,
}

/// What a call does with its part of a fold.
#[derive(Clone, Copy, Default)]
pub struct Folding {
    pub is_first: bool,
    /// It works on the worker's spare part, and not on the total.
    pub is_spare: bool,
    /// Afterwards the spare part is merged into the total.
    pub merges: bool,
}

pub struct CallSite {
    pub pieces: Ranges,
    pub tile: usize,
    pub folding: Folding,
}

/// Calls that one worker makes in order.
pub struct Task {
    pub calls: Range<usize>,
    /// Its fold goes to the second half's total.
    pub is_second_half: bool,
}

/// One step, for the fast executor.
pub struct Calls {
    pub calls: Vec<CallSite>,
    /// The first call's operands, then the second's, and so on.
    pub operands: Vec<Operand>,
    pub strided: Vec<Strided>,
    pub tasks: Vec<Task>,
    /// The tasks of each superstep, or of all if none must be booked alone.
    pub phases: Vec<Range<usize>>,
    pub rights: Rights,
    /// For each port, what forwards it.
    pub forwards: Vec<Option<Permutation>>,
    /// The ports that static exchanges copy in, and out.
    pub pulls: Vec<usize>,
    pub pushes: Vec<usize>,
    pub has_snapshots: bool,
    pub staging_bytes: usize,
    /// Where the spare part of a fold lies in the worker's buffer.
    pub spare_offset: usize,
    /// The host time of one run. For vertices that meter themselves, it follows the work that they last did.
    pub effort: usize,
}

impl Calls {
    pub fn new(set: &Set, cost: &StepCost, forwarded: &HashMap<Var, Permutation>, threads: usize) -> Self {
        let forward = |port: &Port| {
            if let Port::Routed(port) = port {
                forwarded.get(&port.route.var).copied()
            } else {
                None
            }
        };
        let mut calls = Self {
            calls: Vec::new(),
            operands: Vec::new(),
            strided: Vec::new(),
            tasks: Vec::new(),
            phases: Vec::new(),
            rights: Rights::of(set),
            forwards: set.ports.iter().map(forward).collect(),
            pulls: Vec::new(),
            pushes: Vec::new(),
            has_snapshots: super::schedule::snapshots(set).next().is_some(),
            staging_bytes: 0,
            spare_offset: 0,
            effort: 0,
        };
        let has_table = set.routed().any(|(_, port)| port.route.table().is_some());
        let have_unions = set.routed().all(|(_, port)| port.route.as_pattern().is_some());
        let has_scratch = set.ports.iter().any(|port| matches!(port, Port::Scratch(_)));
        let is_priced = set.price.is_some() || set.vertex.is_none();
        let may_gang =
            is_priced && have_unions && !has_table && !has_scratch && set.waves.len() == set.cells.grid.supersteps();
        if may_gang || set.fold.is_some() {
            let gangs = set.gangs.map(|gangs| may_gang && (gangs || set.vertex.is_none()));
            calls.effort = effort_of_gangs(set, cost);
            let wanted = (calls.effort / WORTH_SHARING).clamp(1, threads * TASKS_EACH);
            calls.add_gangs(
                set,
                gangs,
                if wanted > threads {
                    wanted / threads * threads
                } else {
                    wanted
                },
                threads,
            );
            calls.phases.push(0..calls.tasks.len());
            calls.effort += host_nanoseconds(calls.calls.len(), 0);
        } else {
            for wave in &set.waves {
                let first = calls.tasks.len();
                cells_in(wave.clone()).for_each(|cell| calls.add_task(set, [(alone(cell), Folding::default())], false));
                calls.phases.push(first..calls.tasks.len());
            }
            let bytes: usize = calls.operands.iter().map(|operand| operand.bytes).sum();
            calls.effort = host_nanoseconds(calls.calls.len(), bytes / 4);
        }
        for (position, port) in set.routed().filter(|(_, port)| port.route.table().is_none()) {
            let operands = || calls.operands.iter().skip(position).step_by(set.ports.len());
            if port.through.is_some() || operands().any(|operand| operand.kind == Kind::Staged) {
                calls.pulls.extend((port.access != Access::Write).then_some(position));
                calls
                    .pushes
                    .extend((port.access != Access::Read && !set.is_folded(position)).then_some(position));
            }
        }
        calls.spare_offset = calls.staging_bytes;
        if let Some((position, _)) = &set.fold {
            let parts = calls
                .operands
                .iter()
                .skip(*position)
                .step_by(set.ports.len())
                .zip(&calls.calls);
            calls.staging_bytes += parts
                .filter(|(_, call)| call.folding.is_spare)
                .map(|(part, _)| part.bytes)
                .max()
                .unwrap_or(0);
        }
        calls
    }

    pub fn has_second_half(&self) -> bool {
        self.tasks.last().is_some_and(|task| task.is_second_half)
    }

    /// Splits the outermost axes until there are `wanted` tasks, and until what each stages stays in cache.
    fn add_gangs(&mut self, set: &Set, gangs: [bool; AXES], wanted: usize, threads: usize) {
        let grid = &set.cells.grid;
        let halves_wanted = set.fold.as_ref().map(|(_, fold)| match fold.grouping {
            Grouping::Associative => wanted.min(2),
            Grouping::Fixed | Grouping::Stepwise | Grouping::Lanewise | Grouping::Free => 1,
        });
        let halves_count = halves_wanted.map_or(1, |halves| halves.min(grid.lanes[0]));
        // Each further task of a fold that is not split along the first axis reads the first axis again, or makes a
        // call for each lane again.
        let is_rescanned = set
            .fold
            .as_ref()
            .is_some_and(|(_, fold)| fold.grouping != Grouping::Free);
        let mut left = if is_rescanned && grid.lanes[0] > 1 || set.counts {
            wanted.min(threads)
        } else {
            wanted
        }
        .div_ceil(halves_count);
        let mut sizes: [usize; AXES] = std::array::from_fn(|axis| if gangs[axis] { grid.pieces(axis) } else { 1 });
        let free_axes = usize::from(set.fold.is_some())..AXES;
        left = left.div_ceil(
            free_axes
                .clone()
                .filter(|&axis| !gangs[axis])
                .map(|axis| grid.pieces(axis))
                .product(),
        );
        let staged = |sizes: [usize; AXES]| self.staged_bytes(set, &sizes.map(|size| 0..size));
        let mut ganged: Vec<usize> = free_axes.clone().filter(|&axis| gangs[axis]).collect();
        // With one task for each thread, none can take over from another, so an axis that splits evenly comes first.
        // Vertices that count follow keys, and are quickest on whole rows.
        let is_even =
            |&axis: &usize| 8 * grid.pieces(axis).div_ceil(left) * grid.sizes[axis] * left <= 9 * grid.shape[axis];
        if let Some(even) = ganged
            .iter()
            .position(is_even)
            .filter(|_| left == threads && !set.counts)
        {
            ganged[..=even].rotate_right(1);
        }
        for axis in ganged {
            let coarser = sizes;
            sizes[axis] = grid.pieces(axis).div_ceil(left);
            left = left.div_ceil(grid.pieces(axis));
            // More tasks are not worth a copy of their operands, once each thread has as many as the others.
            let tasks = free_axes.clone().map(|axis| grid.pieces(axis).div_ceil(coarser[axis]));
            if tasks.product::<usize>().is_multiple_of(threads) && staged(sizes) > 0 && staged(coarser) == 0 {
                sizes = coarser;
                break;
            }
            while sizes[axis] > 1 && staged(sizes) > MOST_STAGED {
                sizes[axis] = sizes[axis].div_ceil(2);
            }
        }
        let counts: Ranges = std::array::from_fn(|axis| {
            0..if free_axes.contains(&axis) {
                grid.pieces(axis).div_ceil(sizes[axis])
            } else {
                1
            }
        });
        let gang_of = |cell: [usize; AXES]| -> Ranges {
            std::array::from_fn(|axis| cell[axis] * sizes[axis]..grid.pieces(axis).min((cell[axis] + 1) * sizes[axis]))
        };
        if set.fold.is_none() {
            return cells_in(counts).for_each(|cell| self.add_task(set, [(gang_of(cell), Folding::default())], false));
        }
        for nth in 0..halves_count {
            let lanes = Crew::part(nth, halves_count, grid.lanes[0]);
            let along = fold_calls(set, lanes, gangs[0]);
            for cell in cells_in(counts.clone()) {
                let in_gang = |(first_axis, folding): &(Range<usize>, Folding)| {
                    let mut pieces = gang_of(cell);
                    pieces[0] = first_axis.clone();
                    (pieces, *folding)
                };
                self.add_task(set, along.iter().map(in_gang), nth == 1);
            }
        }
    }

    fn staged_bytes(&self, set: &Set, pieces: &Ranges) -> usize {
        let staged = set
            .routed()
            .filter(|&(position, port)| !self.is_strided(set, position, port));
        let extents = staged.map(|(position, _)| self.extent(set, position, pieces));
        extents
            .filter(|extent| extent.start.is_none())
            .map(|extent| extent.bytes)
            .sum()
    }

    fn extent(&self, set: &Set, position: usize, pieces: &Ranges) -> Extent {
        let route = &set.port(position).route;
        let part = route.part(&set.cells, pieces);
        let (elements, span) = (
            part.elements(),
            route.span(&part).filter(|_| self.forwards[position].is_none()),
        );
        let size = route.var.dtype().size();
        Extent {
            bytes: elements * size,
            start: span.map(|span| span.start * size),
        }
    }

    /// Whether the vertex can take the operand with its strides, and a slice of its whole variable with it.
    fn is_strided(&self, set: &Set, position: usize, port: &Routed) -> bool {
        let route = &port.route;
        let has_fixed_table = route
            .table()
            .is_none_or(|table| matches!(&set.ports[table.port], Port::Routed(own) if own.access == Access::Read));
        port.is_viewed
            && has_fixed_table
            && (self.forwards[position].is_some() || route.view.is_none() && !set.writes(route.var))
    }

    fn add_task(&mut self, set: &Set, calls: impl IntoIterator<Item = (Ranges, Folding)>, is_second_half: bool) {
        let first = self.calls.len();
        for (pieces, folding) in calls {
            self.add_operands(set, &pieces);
            self.calls.push(CallSite {
                tile: set.tile(first_of(&pieces)),
                pieces,
                folding,
            });
        }
        self.tasks.push(Task {
            calls: first..self.calls.len(),
            is_second_half,
        });
    }

    fn add_operands(&mut self, set: &Set, pieces: &Ranges) {
        let first = self.operands.len();
        let mut end = 0;
        let mut staged = |bytes: usize| {
            let offset = end;
            end += bytes.next_multiple_of(CACHE_LINE);
            Operand {
                offset,
                bytes,
                kind: Kind::Staged,
            }
        };
        // A staged total stays where it is through all the calls of its task.
        let total = set
            .fold
            .as_ref()
            .map(|&(position, _)| (set.port(position), set.port(position).route.part(&set.cells, pieces)));
        let total = total
            .filter(|(port, part)| port.route.span(part).is_none())
            .map(|(port, part)| staged(port.bytes(&part)));
        for (position, port) in set.ports.iter().enumerate() {
            let port = match port {
                &Port::Scratch(bytes) => {
                    self.operands.push(staged(bytes));
                    continue;
                }
                Port::Routed(port) => port,
            };
            let route = &port.route;
            let part = route.part(&set.cells, pieces);
            let Extent { bytes, start } = self.extent(set, position, pieces);
            let operand = match (port.through, start, total) {
                (Some(local), ..) => self.operands[first + local],
                (None, Some(offset), _) => Operand {
                    offset,
                    bytes,
                    kind: Kind::Borrowed(position as u32),
                },
                (None, None, Some(total)) if set.is_folded(position) => total,
                (None, None, _) if self.is_strided(set, position, port) => {
                    self.strided.push(match (&self.forwards[position], &route.rows) {
                        (Some(forward), _) => {
                            let (region, entries) = forward.operand(&part);
                            Strided {
                                region,
                                entries: Some(entries),
                            }
                        }
                        (None, Rows::Direct) => Strided {
                            region: part.region(),
                            entries: None,
                        },
                        (None, _) => Strided {
                            region: part.row.narrowed(0, 0..route.row_count),
                            entries: Some(part.rows),
                        },
                    });
                    Operand {
                        offset: 0,
                        bytes,
                        kind: Kind::Strided(self.strided.len() as u32 - 1),
                    }
                }
                (None, None, _) => staged(bytes),
            };
            self.operands.push(operand);
        }
        self.staging_bytes = self.staging_bytes.max(end);
    }
}

/// A gang does once what its vertices each repeat, so the bytes of the whole operands are the surer guide.
fn effort_of_gangs(set: &Set, cost: &StepCost) -> usize {
    const BYTES_EACH_NANOSECOND: usize = 32;
    const VERTEX_OVERHEAD: u64 = 40;
    let whole = set.cells.all();
    let bytes: usize = set
        .routed()
        .map(|(_, port)| match port.route.as_pattern() {
            Some(_) => port.bytes(&port.route.part(&set.cells, &whole)),
            None if port.route.is_ragged || port.access == Access::Update => 0,
            None => port.route.var.bytes(),
        })
        .sum();
    let cycles = cost.all_vertices.saturating_sub(VERTEX_OVERHEAD * cost.vertices) as usize;
    // What counted vertices will do is not known yet, but follows the axes that are not scanned again.
    let [first, second, third, fourth] = set.cells.positions(&whole).map(|positions| positions.len());
    let counted = if set.counts {
        first.max(second) * (2 + third * fourth / 8)
    } else {
        0
    };
    bytes / BYTES_EACH_NANOSECOND + host_nanoseconds(1, cycles) + counted
}

/// The pieces along the first axis of the calls that fold some lanes into one total.
fn fold_calls(set: &Set, lanes: Range<usize>, gangs: bool) -> Vec<(Range<usize>, Folding)> {
    let grid = &set.cells.grid;
    let grouping = set.fold.as_ref().map_or(Grouping::Fixed, |(_, fold)| fold.grouping);
    let whole = Folding {
        is_first: true,
        ..Folding::default()
    };
    match grouping {
        _ if !gangs => {}
        _ if grid.lanes[0] == 1 => return vec![(0..grid.pieces(0), whole)],
        Grouping::Lanewise | Grouping::Free => return vec![(0..grid.pieces(0), whole)],
        Grouping::Associative | Grouping::Stepwise if grid.trips(0) == 1 => {
            return vec![(lanes, whole)];
        }
        Grouping::Associative | Grouping::Stepwise | Grouping::Fixed => {}
    }
    let mut calls = Vec::new();
    for lane in lanes.clone() {
        let pieces = (lane..grid.pieces(0)).step_by(grid.lanes[0]);
        let trips = pieces.len();
        let is_spare = !matches!(grouping, Grouping::Associative | Grouping::Free) && lane > lanes.start;
        let starts = lane == lanes.start || is_spare;
        calls.extend(pieces.enumerate().map(|(trip, piece)| {
            let merges = is_spare && trip + 1 == trips;
            (
                piece..piece + 1,
                Folding {
                    is_first: starts && trip == 0,
                    is_spare,
                    merges,
                },
            )
        }));
    }
    calls
}
