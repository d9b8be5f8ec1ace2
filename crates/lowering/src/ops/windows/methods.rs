//! What the vertices of a convolution cost.

use zellige_data::{DType, Operation};
use zellige_graph::Unknown;
use zellige_machine::Meter;

use super::{Extent, LINE_INSTRUCTIONS};
use crate::ops::matmul;

/// The sizes of a convolution, or of one vertex's part of it. A transposed one has channels and filters swapped.
#[derive(Clone, Copy)]
pub struct Block {
    pub unknown: Unknown,
    pub dtype: DType,
    pub has_half_partials: bool,
    pub entries: usize,
    pub groups: usize,
    /// In each group.
    pub channels: usize,
    pub filters: usize,
    /// In each group of the whole convolution.
    pub group_filters: usize,
    pub extent: Extent,
}

impl Block {
    pub fn sources(&self) -> usize {
        self.entries * self.groups * self.channels * self.extent.sources
    }

    pub fn weights(&self) -> usize {
        self.groups * self.filters * self.channels * self.extent.tap_count()
    }

    pub fn results(&self) -> usize {
        self.entries * self.groups * self.filters * self.extent.result_count()
    }

    /// The elements of the second operand, and those that are computed.
    pub fn given_and_computed(&self) -> [usize; 2] {
        match self.unknown {
            Unknown::Weights => [self.results(), self.weights()],
            Unknown::Windows | Unknown::Places => [self.weights(), self.results()],
        }
    }
}

/// A kind of vertex.
#[derive(Clone, Copy)]
pub struct Method {
    pub name: &'static str,
    pub price: fn(&mut Meter, &Block),
    /// The bytes that it needs besides its operands.
    pub scratch: fn(&Block) -> usize,
}

/// zellige's own.
pub const METHODS: [Method; 2] = [
    Method {
        name: "the matrix unit",
        price: on_matrix_unit,
        scratch: |_| 0,
    },
    Method {
        name: "vectors",
        price: on_vectors,
        scratch: |_| 0,
    },
];

/// The vertex regroups its sources, and a pass of the matrix unit then takes whole vectors of channels from any taps.
fn on_matrix_unit(meter: &mut Meter, block: &Block) {
    let Block { dtype, extent, .. } = *block;
    let [lines, width] = extent.reached();
    let (lines, taps) = (block.entries * lines, extent.tap_count());
    let vector = meter.vector_len(dtype);
    let (terms, rows) = match block.unknown {
        Unknown::Weights => (lines * width, block.channels * taps),
        Unknown::Windows | Unknown::Places => (block.channels.next_multiple_of(vector) * taps, lines * width),
    };
    matmul::work(meter, dtype, [terms, block.groups, rows, block.filters]);
    if taps > 1 {
        let unit = meter.matrix();
        let passes = (block.channels * taps * dtype.size()).div_ceil(unit.column_bytes);
        meter.instructions(LINE_INSTRUCTIONS * lines * passes * block.groups * block.filters.div_ceil(unit.columns));
        meter.charge(Operation::Copy, dtype, block.sources());
    }
}

/// Each tap runs along each line, with a load and a multiply-add for each vector.
fn on_vectors(meter: &mut Meter, block: &Block) {
    let [lines, width] = block.extent.reached();
    let runs = block.entries * block.weights() * lines;
    meter.instructions(LINE_INSTRUCTIONS * runs);
    let elements = runs * width.next_multiple_of(meter.vector_len(block.dtype));
    meter.charge(Operation::Copy, block.dtype, elements);
    meter.charge(Operation::Accumulate, block.dtype, elements);
}
