//! What every vertex that reduces segments of rows shares: its price, and the planes of its states.

use zellige_data::{Operation, Reduction};
use zellige_kernels::Scratch;
use zellige_kernels::summary::{MAX_PLANES, Planes, Statistic, Summary};
use zellige_machine::Meter;

/// The instructions that a worker spends on a row besides its elements: an address, and the branch of its loop.
const ROW_STEP: usize = 2;
/// The same for a segment: the load of its end, the set-up of its loop, an address, and a branch.
const SEGMENT_STEP: usize = 4;

/// The size of one vertex's reduction.
#[derive(Clone, Copy)]
pub struct Reducing {
    pub rows: usize,
    pub segments: usize,
    pub columns: usize,
}

impl Reducing {
    /// With `merges`, the rows are states.
    pub fn charge(self, meter: &mut Meter, summary: Summary, merges: bool) {
        let members = self.rows * self.columns;
        let results = self.segments * self.columns;
        let mut charge = |operation, count| meter.charge(operation, summary.dtype, count);
        charge(Operation::Accumulate, members * summary.planes());
        charge(Operation::Copy, results * summary.planes());
        match summary.statistic {
            Statistic::Softmax => charge(Operation::Exp, members * (1 + usize::from(merges))),
            Statistic::Reduced(Reduction::LogSumExp) => {
                charge(Operation::Exp, members * (1 + usize::from(merges)));
                charge(Operation::Log, results);
            }
            Statistic::Reduced(Reduction::Std { .. }) => {
                charge(Operation::Divide, if merges { members } else { 2 * results });
                charge(Operation::Sqrt, results);
            }
            Statistic::Reduced(Reduction::Mean) => charge(Operation::Divide, results),
            Statistic::Reduced(Reduction::Sum | Reduction::Mul | Reduction::Min | Reduction::Max) => {}
        }
        // A column is contiguous, and is stepped through by vectors.
        let rows = if self.columns == 1 { 0 } else { self.rows };
        meter.instructions((ROW_STEP * rows + SEGMENT_STEP * self.segments) * summary.planes());
    }

    /// The work of a softmax after its segments' maxima, exponentials and sums are there.
    pub fn charge_normalising(self, meter: &mut Meter, summary: Summary, is_log: bool) {
        meter.charge(
            Operation::Arithmetic,
            summary.dtype,
            self.rows * self.columns * (1 + usize::from(is_log)),
        );
        meter.charge(
            if is_log { Operation::Log } else { Operation::Divide },
            summary.dtype,
            self.segments * self.columns,
        );
    }
}

pub fn summary_of(reduction: Reduction, dtype: zellige_data::DType) -> Summary {
    Summary {
        statistic: Statistic::Reduced(reduction),
        dtype,
    }
}

/// Room for the planes of some states that are not results.
pub struct SparePlanes {
    scratch: Scratch,
    bytes: usize,
}

impl SparePlanes {
    /// For all the planes of this many elements.
    pub fn new(summary: Summary, elements: usize) -> Self {
        let bytes = (elements * summary.dtype.size()).next_multiple_of(size_of::<u64>());
        Self {
            scratch: Scratch::new(summary.planes() * bytes),
            bytes,
        }
    }

    /// The planes, of which the first are `given`. Those that a summary does not have are empty, but aligned.
    pub fn with<'a>(&'a mut self, given: impl IntoIterator<Item = &'a mut [u8]>) -> Planes<'a> {
        let mut planes = given
            .into_iter()
            .chain(self.scratch.chunks_exact_mut(self.bytes.max(1)));
        std::array::from_fn(|_| planes.next().unwrap_or(bytemuck::cast_slice_mut::<u64, u8>(&mut [])))
    }
}

/// Planes to be read.
pub fn planes<'a>(given: impl IntoIterator<Item = &'a [u8]>) -> [&'a [u8]; MAX_PLANES] {
    let mut given = given.into_iter();
    std::array::from_fn(|_| given.next().unwrap_or(bytemuck::cast_slice::<u64, u8>(&[])))
}
