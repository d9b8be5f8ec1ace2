//! The part of a vertex that reduces segments of rows, which scatters and dense reductions share.

use zellige_data::Reduction;
use zellige_kernels::Segments;
use zellige_kernels::summary::{MAX_PLANES, Planes, Statistic, Summary};
use zellige_machine::{Block, ComputeSet, Meter, Operation, Out, Route, Target, Tile};

use crate::evaluator::{Prices, Rows};
use crate::formula::Formula;
use crate::operands::{Needs, Operands};
use crate::plan::halvings;

/// What one level of a reduction takes.
pub enum Members {
    /// The elements of the tensor.
    Rows(Formula),
    /// The planes of the states that the level before left.
    States(Vec<Formula>),
}

impl Members {
    pub fn formulas(&self) -> &[Formula] {
        match self {
            Self::Rows(rows) => std::slice::from_ref(rows),
            Self::States(planes) => planes,
        }
    }

    /// The numbers of columns that a vertex may take: those that `fit`, or else the fewest possible.
    pub fn column_choices(&self, width: usize, fit: impl Fn(usize) -> bool) -> Vec<usize> {
        let mut choices: Vec<usize> = halvings(width)
            .filter(|&columns| columns == width || self.formulas()[0].allows_columns(width, columns))
            .collect();
        let fewest = choices[choices.len() - 1];
        choices.retain(|&columns| columns == fewest || fit(columns));
        choices
    }

    pub fn are_states(&self) -> bool {
        matches!(self, Self::States(_))
    }

    pub fn estimator(&self, summary: Summary, width: usize) -> Estimator {
        let needs = Needs::of(self.formulas().iter().flat_map(Formula::operands), width);
        let first = &self.formulas()[0];
        let prices = first.as_operand().is_none().then(|| Prices::of(first));
        Estimator {
            summary,
            merges: self.are_states(),
            width,
            needs,
            bytes_each: needs.buffer_bytes(first),
            prices,
        }
    }
}

/// Estimates the vertices of one level.
pub struct Estimator {
    summary: Summary,
    pub merges: bool,
    width: usize,
    pub needs: Needs,
    /// The bytes of buffers for each member.
    pub bytes_each: usize,
    prices: Option<Prices>,
}

impl Estimator {
    /// For states that lie on other tiles.
    pub fn of_states(summary: Summary, width: usize) -> Self {
        let bytes_each = summary.planes() * summary.dtype.size();
        let needs = Needs {
            fetched: bytes_each as f64,
            ..Needs::default()
        };
        Self {
            summary,
            merges: true,
            width,
            needs,
            bytes_each,
            prices: None,
        }
    }

    /// The cycles to bring and reduce a block.
    pub fn cycles(&self, target: &Target, needs: Needs, [rows, segments, columns]: [usize; 3]) -> f64 {
        needs.cycles(target, rows, columns, self.width)
            + target.compute_cycles(|meter| {
                self.prices
                    .iter()
                    .for_each(|prices| prices.charge(meter, rows * columns));
                work(meter, self.summary, self.merges, [rows, segments, columns]);
            })
    }

    /// The bytes of the states of some segments.
    pub fn state_bytes(&self, elements: usize) -> usize {
        elements * self.summary.planes() * self.summary.dtype.size()
    }
}

pub fn work(meter: &mut Meter, summary: Summary, merges: bool, [rows, segments, columns]: [usize; 3]) {
    let (members, results, dtype) = (rows * columns, segments * columns, summary.dtype);
    let mut charge = |operation, count| meter.charge(operation, dtype, count);
    charge(Operation::Accumulate, members * summary.planes());
    charge(Operation::Copy, results * summary.planes());
    match summary.statistic {
        Statistic::Softmax | Statistic::Reduced(Reduction::LogSumExp) => {
            charge(Operation::Exp, members * (1 + usize::from(merges)));
            charge(Operation::Log, if summary.results() == 1 { results } else { 0 });
        }
        Statistic::Reduced(Reduction::Std { .. }) => {
            charge(Operation::Divide, if merges { members } else { 2 * results });
            charge(Operation::Sqrt, results);
        }
        Statistic::Reduced(Reduction::Mean) => charge(Operation::Divide, results),
        Statistic::Reduced(_) => {}
    }
    // Each plane steps through the rows, and finds each segment's place as the library's scatter does.
    meter.instructions((5 * rows + 11 * segments) * summary.planes());
}

pub struct Reducer {
    summary: Summary,
    members: Vec<Rows>,
    merges: bool,
    planes: Vec<Out<u8>>,
}

impl Reducer {
    pub fn new(operands: &mut Operands<'_, '_>, summary: Summary, members: &Members) -> Self {
        let rows = members
            .formulas()
            .iter()
            .map(|formula| Rows::new(operands, formula))
            .collect();
        Self {
            summary,
            members: rows,
            merges: members.are_states(),
            planes: Vec::new(),
        }
    }

    /// Sends the first planes of the states along `routes`, and keeps any others in scratch.
    pub fn writing(mut self, set: &mut ComputeSet<'_>, routes: Vec<Route>, blocks: &[Block]) -> Self {
        let bytes = blocks.iter().map(Block::elements).max().unwrap_or(0) * self.summary.dtype.size();
        self.planes = routes.into_iter().map(|route| set.write_bytes(route)).collect();
        self.planes.resize_with(self.summary.planes(), || set.scratch(bytes));
        self
    }

    /// The state of each segment of the vertex's rows.
    pub fn run<'t>(&self, tile: &mut Tile<'t>, segments: Segments<'_>) -> Planes<'t> {
        let mut states: Planes<'t> = std::array::from_fn(|plane| match self.planes.get(plane) {
            Some(&plane) => tile.write(plane),
            None => bytemuck::cast_slice_mut::<u64, u8>(&mut []),
        });
        if self.merges {
            let parts: [&[u8]; MAX_PLANES] =
                std::array::from_fn(|plane| self.members.get(plane).map_or(&[][..], |rows| rows.get(tile)));
            self.summary.merge(parts, segments, &mut states);
        } else {
            self.summary.summarize(self.members[0].get(tile), segments, &mut states);
        }
        let rows = segments.ends.last().map_or(0, |&end| end as usize);
        work(
            tile.meter,
            self.summary,
            self.merges,
            [rows, segments.ends.len(), segments.width],
        );
        states
    }
}
