//! Reductions by an index whose rows can be sent straight to the tile that wants them.
//!
//! The keys are sorted, and each tile takes an equal run of the sorted rows, so that hubs cost no more than even
//! graphs. It puts the segments inside its run over a result that is already filled with the empty value. Its first
//! and last segment may go on in other runs, so it leaves their states in two carry slots. The carries are again
//! rows with sorted keys, and the same vertex reduces them, level by level, until one run holds them all.

use std::ops::Range;
use std::rc::Rc;

use zellige_data::DType;
use zellige_graph::Grouping;
use zellige_kernels::summary::{Planes, Statistic, Summary};
use zellige_kernels::{Segments, index};
use zellige_machine::{Block, ComputeSet, Out, Route, SKIP, Tile, Var};

use crate::Plan;
use crate::formula::{Formula, Keys, Operand};
use crate::lowering::Lowering;
use crate::operands::{Operands, result, spread};
use crate::plan::{Cost, choose, grid, ladder, pieces};
use crate::reducer::{Members, Reducer};
use crate::sort::Sorted;

/// Shorter runs would not shrink, since each leaves two carries.
const SHORTEST_RUN: usize = 4;

#[derive(Clone, Copy)]
struct RunPlan {
    rows: usize,
    columns: usize,
    /// No segment crosses from one run to the next, so that there are no carries.
    closed: bool,
}

impl Lowering<'_> {
    /// Returns a matrix with a row for each segment, for each of the summary's results.
    pub fn reduce_segments(&mut self, src: Formula, keys: &Keys, by: Grouping, summary: Summary) -> Vec<Rc<Var>> {
        let width = src.elements / keys.rows();
        let is_sorted = by.sorted || matches!(keys, Keys::Listed(keys) if index::is_sorted(keys));
        let Sorted { mut keys, order } =
            if is_sorted { Sorted { keys: keys.clone(), order: None } } else { self.sort(keys, by.size, by.partial) };
        let src = self.fit_out_of_order(src, width);
        let mut members = Members::Rows(order.iter().fold(src, |src, order| self.in_order(src, order, width)));

        let results: Vec<Rc<Var>> = match summary.statistic {
            Statistic::Reduced(reduction) => {
                vec![self.compute(Formula::splat(summary.dtype, by.size * width, reduction.empty_value()), None)]
            }
            // A static gather sends the whole table.
            Statistic::Softmax if self.settings.plan == Plan::Poplibs => {
                [(); 2].map(|()| self.compute(Formula::splat(summary.dtype, by.size * width, 0.0), None)).into()
            }
            // Only segments with members are ever read.
            Statistic::Softmax => {
                ["maximum", "sum"].map(|name| self.unfilled(name, summary.dtype, by.size, width)).into()
            }
        };
        // Rows in no segment can form several runs of their own.
        let most_segments = if by.partial { usize::MAX } else { by.size };
        while let Some((carries, carry_keys)) =
            self.reduce_runs(&members, &keys, summary, &results, width, most_segments)
        {
            (members, keys) = (Members::States(carries.into_iter().map(Formula::from).collect()), carry_keys);
        }
        results
    }

    fn unfilled(&mut self, name: &str, dtype: DType, rows: usize, width: usize) -> Rc<Var> {
        let var = self.program.variable(&format!("{name} for {}", self.name), dtype, rows * width);
        self.program.map(var, spread(self.target(), var, width, usize::MAX));
        Rc::new(var)
    }

    /// The formula's rows as `order` picks them. Each operand is looked up, so that nothing is stored for each row.
    fn in_order(&mut self, mut formula: Formula, order: &Keys, width: usize) -> Formula {
        for operand in formula.operands_mut().filter(|operand| !operand.narrowed(width, width).is_one_row) {
            let keys = operand.lookup.as_ref().map_or_else(|| order.clone(), |(own, _)| self.reorder(own, order));
            *operand = self.with_plain_rows(Operand { lookup: Some((keys, width)), ..operand.clone() }, width);
        }
        formula
    }

    fn plan_runs(
        &self,
        members: &Members,
        keys: &Keys,
        summary: Summary,
        width: usize,
        most_segments: usize,
    ) -> RunPlan {
        let (target, total, estimator) = (self.target(), keys.rows(), members.estimator(summary, width));
        let longest = match keys {
            Keys::Listed(keys) => keys.chunk_by(|a, b| a == b).map(<[i32]>::len).max().unwrap_or(0),
            Keys::Stored { .. } => total,
        };
        let buffer_bytes = |rows: usize, columns: usize| {
            rows * (columns * estimator.bytes_each + 16)
                + estimator.state_bytes(columns * (rows.min(most_segments) + 2))
        };
        let widths =
            members.column_choices(width, |columns| buffer_bytes(SHORTEST_RUN, columns) <= self.budget);
let plans = widths.into_iter().flat_map(|columns| {
            let fitting = ladder(total).find(|&rows| buffer_bytes(rows, columns) <= self.budget).unwrap_or(1);
            let lengths = ladder(target.tiles).map(move |tiles| {
                let runs = (tiles / width.div_ceil(columns)).max(1);
                // Work that must be split over supersteps is split evenly.
                total.div_ceil(runs * total.div_ceil(runs * fitting)).max(SHORTEST_RUN).next_multiple_of(2)
            });
            lengths.chain((longest <= fitting).then_some(longest)).map(move |rows| RunPlan {
                rows,
                columns,
                closed: longest <= rows,
            })
        });
        let costs = plans.map(|plan @ RunPlan { rows, columns, closed }| {
            let (runs, rows) = (total.div_ceil(rows), rows.min(total));
            let (segments, row_bytes) = (
                rows.min(most_segments.div_ceil(runs).saturating_add(1)),
                summary.results() * columns * summary.dtype.size(),
            );
            let put = match keys {
                Keys::Listed(_) => target.exchange_cycles(segments * row_bytes, segments),
                Keys::Stored { .. } => {
                    target.indexed_exchange_cycles(segments, row_bytes)
                        + target.transfer_cycles(if columns < width { 4 * rows } else { 0 }, 0)
                }
            };
            // A closed run goes on to the end of its last segment.
            let slowest = if closed && runs > 1 { rows + longest / 2 } else { rows };
            let cost = Cost::of(
                runs * width.div_ceil(columns),
                target.tiles,
                estimator.cycles(target, estimator.needs, [slowest, segments, columns]) + put,
            );
            (
                plan,
                if closed {
                    cost
                } else {
                    cost + self.merge_estimate(2 * runs, estimator.state_bytes(width))
                        + Cost::of(1, 1, target.exchange_cycles(0, 0))
                },
            )
        });
        choose(costs).0
    }

    /// One level. Returns the carries and their keys, if there are any.
    fn reduce_runs(
        &mut self,
        members: &Members,
        keys: &Keys,
        summary: Summary,
        results: &[Rc<Var>],
        width: usize,
        most_segments: usize,
    ) -> Option<(Vec<Var>, Keys)> {
        let plan = self.plan_runs(members, keys, summary, width, most_segments);
        let runs = runs(keys, plan);
        let blocks = grid(runs.iter().cloned(), width, plan.columns);
        let name = if members.are_states() { "merge carries" } else { "reduce segments" };
        self.program.note_plan(format!(
            "{name}: runs of {} rows by {} columns, {} vertices",
            plan.rows,
            plan.columns,
            blocks.len()
        ));

        let mut set = self.program.compute_set(name, &self.tiles(blocks.len()));
        let mut operands = Operands::new(&mut set, width, &blocks, self.budget);
        let (words, stride) = (operands.keys(keys), keys.stride());
        let reducer = Reducer::new(&mut operands, summary, members);
        let capacity = runs.iter().map(Range::len).max().unwrap_or(0).min(most_segments);
        let (ends, table) = (set.scratch::<i32>(capacity), set.scratch::<i32>(capacity));
        let (slots, listed) = destinations(keys, &runs, plan.closed, capacity);
        let slots = grid(slots, width, plan.columns);
        let route = |var: &Rc<Var>| {
            let route = Route::blocks(**var, width, slots.clone());
            if let Some(listed) = &listed { route.listed(listed.clone()) } else { route.indexed(table.table()) }
        };
        let reducer = reducer.writing(&mut set, results.iter().map(route).collect(), &slots);
        let (carries, next) =
            (!plan.closed).then(|| Carries::new(&mut set, summary, keys, &runs, width, plan.columns)).unzip();
        set.run(move |tile| {
            let (ends, destinations) = (tile.write(ends), tile.write(table));
            let count = index::Keys { words: tile.read(words), stride }.runs(ends, destinations);
            let segments = Segments { width: blocks[tile.index()].columns.len(), ends: &ends[..count] };
            let mut states = reducer.run(tile, segments);
            carries.iter().for_each(|carries| carries.fill(tile, &states, segments, &mut destinations[..count]));
            summary.finish(segments.elements(), &mut states);
            tile.shorten(table, count);
            Ok(())
        });
        next
    }
}

fn runs(keys: &Keys, plan: RunPlan) -> Vec<Range<usize>> {
    let (Keys::Listed(keys), true) = (keys, plan.closed) else { return pieces(0..keys.rows(), plan.rows).collect() };
    let boundary =
        |at: usize| (at..keys.len()).find(|&row| row == 0 || keys[row] != keys[row - 1]).unwrap_or(keys.len());
    pieces(0..keys.len(), plan.rows)
        .map(|even| boundary(even.start)..boundary(even.end))
        .filter(|run| !run.is_empty())
        .collect()
}

/// For each run, its entries in the table of destinations, and that table if it is known now.
fn destinations(
    keys: &Keys,
    runs: &[Range<usize>],
    closed: bool,
    capacity: usize,
) -> (Vec<Range<usize>>, Option<std::sync::Arc<[i32]>>) {
    let Keys::Listed(keys) = keys else { return (runs.iter().map(|run| 0..run.len().min(capacity)).collect(), None) };
    let mut table = Vec::new();
    let entries = |run: &Range<usize>| {
        let first = table.len();
        table.extend(keys[run.clone()].chunk_by(|a, b| a == b).map(|segment| segment[0]));
        if !closed {
            withhold_ends(&mut table[first..]);
        }
        first..table.len()
    };
    (runs.iter().map(entries).collect(), Some(table.into()))
}

/// Keeps a run's first and last segment from being put, and returns their keys.
fn withhold_ends(destinations: &mut [i32]) -> [i32; 2] {
    let ends = [0, destinations.len() - 1];
    let keys = ends.map(|end| destinations[end]);
    ends.into_iter().for_each(|end| destinations[end] = SKIP);
    keys
}

/// The two carry slots of each vertex.
struct Carries {
    summary: Summary,
    planes: Vec<Out<u8>>,
    /// Only the first block of columns writes keys, and only if they are not known at compile time.
    keys: Option<Out<i32>>,
}

impl Carries {
    fn new(
        set: &mut ComputeSet<'_>,
        summary: Summary,
        keys: &Keys,
        runs: &[Range<usize>],
        width: usize,
        columns: usize,
    ) -> (Self, (Vec<Var>, Keys)) {
        let slots = grid(pieces(0..2 * runs.len(), 2), width, columns);
        let (vars, routes): (Vec<_>, Vec<_>) =
            (0..summary.planes()).map(|_| result(set, "carries", summary.dtype, width, slots.clone())).unzip();
        let planes = routes.into_iter().map(|route| set.write_bytes(route)).collect();
        let (port, next_keys) = match keys {
            Keys::Listed(keys) => {
                (None, Keys::Listed(runs.iter().flat_map(|run| [keys[run.start], keys[run.end - 1]]).collect()))
            }
            Keys::Stored { .. } => {
                let (var, route) = set.own(
                    "carry keys",
                    DType::I32,
                    slots.iter().map(|Block { columns, .. }| if columns.start == 0 { 2 } else { 0 }),
                );
                (Some(set.write(route)), Keys::Stored { var: Rc::new(var), offset: 0, stride: 1, rows: var.elements() })
            }
        };
        (Self { summary, planes, keys: port }, (vars, next_keys))
    }

    fn fill(&self, tile: &mut Tile<'_>, states: &Planes<'_>, segments: Segments<'_>, destinations: &mut [i32]) {
        let (row, last) = (segments.width * self.summary.dtype.size(), destinations.len() - 1);
        for (plane, (&carry, state)) in self.planes.iter().zip(states).enumerate() {
            let (head, tail) = tile.write(carry).split_at_mut(row);
            head.copy_from_slice(&state[..row]);
            if last == 0 { self.summary.clear(plane, tail) } else { tail.copy_from_slice(&state[last * row..][..row]) }
        }
        let keys = withhold_ends(destinations);
        if let Some(own) = self.keys.and_then(|port| tile.write(port).first_chunk_mut()) {
            *own = keys;
        }
    }
}
