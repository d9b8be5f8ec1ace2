//! What the library's convolution and pooling vertices cost. The counts are those of its cycle estimators.
//!
//! A tile's workers take turns, so each instruction of the busiest worker costs as many cycles as there are workers.

use zellige_data::{AXES, DType, Operation};
use zellige_graph::Unknown;
use zellige_machine::Meter;

use crate::ops::windows::methods::{Block, Method};
use crate::ops::windows::pool::{self, Wanted};

/// The engines of the matrix unit that can keep f32 sums of f16 products. Each has one filter.
pub const WIDE_ENGINES: usize = 8;
/// The cycles in which the matrix unit takes a row of f16.
const ROW_CYCLES: f64 = 4.0;

pub const METHODS: [Method; 5] = [
    Method {
        name: "the library's 1 × 1 vertex",
        price: expanded,
        scratch: |block| expansion(block) * block.dtype.size(),
    },
    Method {
        name: "the library's n × 1 vertex",
        price: tap_by_tap,
        scratch: |_| 0,
    },
    Method {
        name: "the library's slim vertex",
        price: slim,
        scratch: |_| 0,
    },
    Method {
        name: "the library's vertical vertex",
        price: vertical,
        scratch: |_| 0,
    },
    Method {
        name: "the library's horizontal vertex",
        price: horizontal,
        scratch: |_| 0,
    },
];

/// For a first layer whose pixels are not whole words, as with three channels of f16.
pub const ODD_PIXELS: [Method; 1] = [Method {
    name: "the library's 1 × 1 vertex, after a copy of half words",
    price: expanded_by_half_words,
    scratch: METHODS[0].scratch,
}];

/// The busiest worker's share of some lines.
struct Share {
    /// Whole lines and parts of lines.
    lines: usize,
    elements: usize,
}

impl Share {
    fn of(meter: &Meter, lines: usize, width: usize) -> Self {
        let elements = (lines * width).div_ceil(meter.workers());
        let divide = |a: usize, b: usize| a.is_multiple_of(b) || b.is_multiple_of(a);
        let straddles = !divide(lines, meter.workers()) && !divide(elements, width);
        Self {
            lines: elements.div_ceil(width) + usize::from(straddles),
            elements,
        }
    }
}

/// The filters and the terms of one pass of the matrix unit.
fn pass_shape(meter: &Meter, dtype: DType, has_half_partials: bool) -> [usize; 2] {
    let filters = match dtype == DType::F16 && !has_half_partials {
        true => engines(meter).min(WIDE_ENGINES),
        false => engines(meter),
    };
    [filters, meter.matrix().column_bytes.div_ceil(dtype.size())]
}

fn engines(meter: &Meter) -> usize {
    let terms = meter.matrix().column_bytes.div_ceil(DType::F16.size());
    let at_once = ROW_CYCLES / meter.price_of(Operation::MultiplyAdd, DType::F16);
    (at_once as usize / terms).clamp(1, meter.matrix().columns)
}

/// Passes of the matrix unit that are alike.
struct Passes {
    count: usize,
    /// The filters and the terms of each.
    shape: [usize; 2],
    /// The rows that each worker streams, and the instructions around that.
    rows: usize,
    worker: usize,
    supervisor: usize,
}

impl Passes {
    fn charge(&self, meter: &mut Meter, dtype: DType) {
        let [filters, terms] = self.shape;
        let load = meter.vectors(dtype, filters * terms);
        meter.instructions(self.count * (load + self.supervisor));
        meter.serial_instructions(self.count * self.worker);
        // A row takes as long however few of the engines are in use.
        let row = terms * engines(meter);
        meter.charge(
            Operation::MultiplyAdd,
            dtype,
            self.count * meter.workers() * self.rows * row,
        );
    }
}

/// `ConvPartial1x1Out`, which is also the library's matrix product. With `swapOperands`, the columns stream past the rows.
pub fn product(
    meter: &mut Meter,
    dtype: DType,
    has_half_partials: bool,
    [terms, entries, rows, columns]: [usize; AXES],
) {
    const SUPERVISOR: usize = 25;
    let shape = pass_shape(meter, dtype, has_half_partials);
    let streaming = |rows: usize, held: usize| Passes {
        count: entries * terms.div_ceil(shape[1]) * held.div_ceil(shape[0]),
        shape,
        rows: rows.div_ceil(meter.workers()),
        worker: if dtype == DType::F16 { 18 } else { 22 },
        supervisor: SUPERVISOR,
    };
    let length = |passes: &Passes| passes.count * (passes.worker + ROW_CYCLES as usize * passes.rows);
    std::cmp::min_by_key(streaming(rows, columns), streaming(columns, rows), length).charge(meter, dtype);
}

/// The sources with a copy for each tap, which make a convolution a plain product.
fn expansion(block: &Block) -> usize {
    let ([lines, width], taps) = (block.extent.reached(), block.extent.tap_count());
    usize::from(taps > 1) * block.entries * block.groups * block.channels * taps * lines * width
}

/// A product after the planner's `expandDims`, which copies whole vectors of channels or else single elements.
fn expanded(meter: &mut Meter, block: &Block) {
    let [lines, width] = block.extent.reached();
    let (places, taps) = (block.entries * lines * width, block.channels * block.extent.tap_count());
    let sizes = match block.unknown {
        Unknown::Weights => [places, block.groups, taps, block.filters],
        Unknown::Windows | Unknown::Places => [taps, block.groups, places, block.filters],
    };
    product(meter, block.dtype, block.has_half_partials, sizes);
    let copying = match block.channels.is_multiple_of(meter.vector_len(block.dtype)) {
        true => Operation::Copy,
        false => Operation::Arithmetic,
    };
    meter.charge(copying, block.dtype, expansion(block));
}

/// The planner reckons that the copy moves an element a cycle. But a tile can only store whole words, and the
/// estimators give this count to a vertex that must merge each element into one.
fn expanded_by_half_words(meter: &mut Meter, block: &Block) {
    const HALF_WORD: usize = 20;
    expanded(meter, block);
    // The copy is made once, so the vertices that have the same places share it.
    meter.instructions((HALF_WORD * expansion(block) * block.filters).div_ceil(block.group_filters));
}

/// `ConvPartialnx1`. A pass takes one tap, or with few channels up to four taps of a column.
fn tap_by_tap(meter: &mut Meter, block: &Block) {
    const WORKER: usize = 17;
    const LINE: usize = 16;
    /// The taps of a column in one pass, and the supervisor's instructions for it.
    const HEIGHTS: [(usize, usize); 3] = [(1, 30), (2, 61), (4, 75)];
    let (extent, [lines, width]) = (block.extent, block.extent.reached());
    // In a weight's gradient the batch takes the place of the channels, and the results that of the taps.
    let (channels, entries, [height, tap_width], [lines, width]) = match (block.unknown, extent.taps) {
        (Unknown::Weights, [depth, height, taps]) => {
            (block.entries, block.channels, [lines, width], [depth * height, taps])
        }
        (_, [1, 1, taps]) => (block.channels, block.entries, [taps, 1], [lines, width]),
        (_, [depth, height, taps]) => (block.channels, block.entries, [height, depth * taps], [lines, width]),
    };
    let shape @ [pass_filters, pass_terms] = pass_shape(meter, block.dtype, block.has_half_partials);
    let with_height = |(at_once, supervisor): (usize, usize)| {
        let columns = channels.div_ceil(pass_terms.div_ceil(at_once)) * height.div_ceil(at_once) * tap_width;
        (
            block.groups * block.filters.div_ceil(pass_filters) * columns,
            supervisor,
        )
    };
    let (count, supervisor) = HEIGHTS.map(with_height).into_iter().min().unwrap_or_default();
    let share = Share::of(meter, entries * lines, width);
    let passes = Passes {
        count,
        shape,
        rows: share.elements,
        worker: WORKER + LINE * share.lines,
        supervisor,
    };
    passes.charge(meter, block.dtype);
    clear(meter, block);
}

fn clear(meter: &mut Meter, block: &Block) {
    meter.charge(Operation::Copy, block.dtype.widened(), block.given_and_computed()[1]);
}

/// `ConvPartial1x4SLIC`, for f16. It takes four taps of a line, for a vector of groups or of channels.
fn slim(meter: &mut Meter, block: &Block) {
    const TAPS: usize = 4;
    const SUPERVISOR: usize = 122;
    const WORKER: usize = 17;
    const LINE: usize = 31;
    if block.dtype != DType::F16 || block.unknown == Unknown::Weights {
        return horizontal(meter, block);
    }
    let (extent, vector) = (block.extent, meter.vector_len(block.dtype));
    let ([depth, height, width], [.., taps]) = (extent.results, extent.taps);
    let with_groups = |groups: usize| {
        let each = vector.div_ceil(groups);
        block.groups.div_ceil(groups) * block.channels.div_ceil(each) * block.filters.div_ceil(each)
    };
    let vectors = [1, 2, vector].map(with_groups).into_iter().min().unwrap_or(1);
    let count = vectors * extent.tap_count() / taps * taps.div_ceil(TAPS);
    // It cannot skip sources, so a transposed stride is filled with zeros.
    let stride = if extent.is_transposed { 1 } else { extent.strides[2] };
    let sweeps = if block.has_half_partials { 1 } else { 2 };
    let share = Share::of(meter, block.entries * depth * height, width);
    meter.instructions(count * SUPERVISOR);
    meter.serial_instructions(count * (WORKER + LINE * share.lines + sweeps * stride * share.elements));
}

/// `ConvPartialVerticalMac`, for f16: a dot product along a line, for a vector of groups.
fn vertical(meter: &mut Meter, block: &Block) {
    const WORKER: usize = 20;
    const LINE: usize = 14;
    const TERM: usize = 2;
    /// Clearing each worker's own copy of a vector of sums, and adding the copies up.
    const SUM: usize = 31;
    if block.dtype != DType::F16 {
        return horizontal(meter, block);
    }
    let ([lines, width], taps) = (block.extent.reached(), block.extent.tap_count());
    let vectors = meter.vectors(block.dtype, block.groups) * block.filters * block.channels;
    let (products, terms) = match block.unknown {
        Unknown::Weights => (taps * lines, width),
        Unknown::Windows | Unknown::Places => (taps / block.extent.taps[2] * lines * width, block.extent.taps[2]),
    };
    let each = (block.entries * products).div_ceil(meter.workers());
    meter.serial_instructions(vectors * (WORKER + each * (LINE + TERM * terms)));
    meter.instructions(SUM * meter.vectors(block.dtype, block.given_and_computed()[1]));
}

/// `ConvPartialHorizontalMac`: a dot product over the channels, for each filter, tap and result.
fn horizontal(meter: &mut Meter, block: &Block) {
    const WORKER: usize = 35;
    const PRODUCT: usize = 14;
    let ([lines, width], taps) = (block.extent.reached(), block.extent.tap_count());
    let (terms, runs, results) = match block.unknown {
        Unknown::Weights => (block.entries * width, lines, block.channels * taps),
        Unknown::Windows | Unknown::Places => (block.channels, taps, block.entries * lines * width),
    };
    let dot = if block.dtype == DType::F16 {
        meter.vectors(block.dtype, terms)
    } else {
        terms
    };
    let each = results.div_ceil(meter.workers());
    meter.serial_instructions(block.groups * block.filters * runs * (WORKER + each * (PRODUCT + dot)));
    clear(meter, block);
}

/// `MaxPooling` and `MaxPoolingGrad`, on vectors of channels. The library keeps no places, so they cost nothing here.
pub fn pooling(meter: &mut Meter, block: &pool::Block) {
    const WORKER: usize = 50;
    const LINE: usize = 15;
    const TAP: usize = 25;
    let (vector, element) = if block.wanted == Wanted::Unpooled {
        (10, 5)
    } else {
        (7, 3)
    };
    let ([lines, width], taps) = (block.extent.reached(), block.extent.tap_count());
    let (vectors, share) = (meter.vectors(block.dtype, block.planes), Share::of(meter, lines, width));
    let each_tap = share.lines * (TAP + vectors * vector) + vectors * element * share.elements;
    meter.serial_instructions(WORKER + LINE * share.lines + taps * each_tap);
    meter.charge(Operation::Copy, block.dtype, block.planes * block.extent.result_count());
}
