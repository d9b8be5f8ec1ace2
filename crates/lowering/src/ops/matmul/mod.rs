//! Matrix products, split over the tiles by the shared axis, batch, rows and columns, and over time along any of them.

mod turned;
mod vertex;

use zellige_data::{AXES, DType, Numerics, Operation, Region, View};
use zellige_machine::{Follow, Grid, In, Meter, Pattern, Tile, Var};

use crate::builder::Builder;
use crate::formula::{Formula, Operand};
use crate::ops::elementwise::strided;
use crate::ops::split::{fold_estimate, folded_result};
use crate::planning::cuts::{even_size, ladder};
use crate::planning::exchange::{self, Transfer};
use crate::planning::{Candidate, Chip, Cost};
use turned::Turned;
pub use vertex::{Product, widened};

/// The axes of the grid.
pub const SHARED: usize = 0;
pub const BATCH: usize = 1;
pub const ROWS: usize = 2;
pub const COLUMNS: usize = 3;

/// The matrix unit is loaded with a block of the right factor for each pass, and the rows stream past it.
pub fn work(meter: &mut Meter, dtype: DType, [shared, entries, rows, columns]: [usize; AXES]) {
    let unit = meter.matrix();
    let passes = entries * (shared * dtype.size()).div_ceil(unit.column_bytes) * columns.div_ceil(unit.columns);
    meter.instructions(unit.load * passes);
    meter.charge(
        Operation::MultiplyAdd,
        dtype,
        shared * entries * rows * columns.next_multiple_of(unit.columns),
    );
}

/// A kind of vertex.
#[derive(Clone, Copy)]
pub struct Method {
    /// The flag says that partial sums are f16.
    pub price: fn(&mut Meter, DType, bool, [usize; AXES]),
    /// It keeps all its f32 sums, and rounds them afterwards.
    pub rounds_afterwards: bool,
}

pub const OWN: Method = Method {
    price: |meter, dtype, _, sizes| work(meter, dtype, sizes),
    rounds_afterwards: false,
};

/// One operand of a product.
pub struct Factor {
    pub var: Var,
    /// Its batch, and then its two other axes in the order that they lie in memory.
    pub pattern: Pattern,
    pub is_transposed: bool,
}

impl Factor {
    fn new(builder: &mut Builder<'_>, formula: Formula, shape: [usize; AXES], [rows, columns]: [usize; 2]) -> Self {
        let Operand { var, view, .. } = strided(builder, formula, &[shape[BATCH], shape[rows], shape[columns]], &[0]);
        let [batch, row_stride, column_stride] = [0, 1, 2].map(|axis| view.axes[axis].1);
        let is_transposed = shape[rows] > 1 && shape[columns] > 1 && row_stride < column_stride;
        let mut axes = [(Follow::Axis(rows), row_stride), (Follow::Axis(columns), column_stride)];
        if is_transposed {
            axes.reverse();
        }
        let batch_follows = if batch == 0 {
            Follow::Whole(1)
        } else {
            Follow::Axis(BATCH)
        };
        Self {
            var,
            pattern: Pattern {
                offset: view.offset,
                follows: [Follow::Whole(1), batch_follows, axes[0].0, axes[1].0],
                strides: [0, batch, axes[0].1, axes[1].1],
            },
            is_transposed,
        }
    }
}

/// Each vertex multiplies a block of each operand. Those along the shared axis fold their sums.
pub struct Multiply {
    pub factors: [Factor; 2],
    pub result: Pattern,
    pub shape: [usize; AXES],
    /// The elements that one position of the step's grid, and so of the patterns, stands for.
    pub grains: [usize; AXES],
    pub dtype: DType,
    pub numerics: Numerics,
    pub method: Method,
}

/// `[batch, m, k]` times `[batch, k, n]`, with the operands used where and how they lie.
pub fn as_they_lie(
    builder: &mut Builder<'_>,
    [a, b]: [Formula; 2],
    [batch, m, k, n]: [usize; 4],
    method: Method,
) -> Formula {
    let (shape, dtype) = ([k, batch, m, n], a.dtype());
    let job = Multiply {
        factors: [
            Factor::new(builder, a, shape, [ROWS, SHARED]),
            Factor::new(builder, b, shape, [SHARED, COLUMNS]),
        ],
        result: Pattern::dense([BATCH, ROWS, COLUMNS].map(|axis| (Follow::Axis(axis), shape[axis]))),
        shape,
        grains: [1; AXES],
        dtype,
        numerics: builder.numerics(),
        method,
    };
    Formula::from(job.by_best_plan(builder)).cast(dtype)
}

fn times(sizes: [usize; AXES], grains: [usize; AXES]) -> [usize; AXES] {
    std::array::from_fn(|axis| sizes[axis] * grains[axis])
}

/// An operand that lies in groups, and that the exchange has packed line by line.
fn packed<'t>(tile: &Tile<'t>, port: In<u8>, dtype: DType, shared_grain: usize) -> View<'t> {
    let bytes = tile.read(port);
    let shared = tile.positions()[SHARED].len() * shared_grain;
    View {
        bytes,
        element_size: dtype.size(),
        region: Region::dense([1, 1, bytes.len() / dtype.size() / shared, shared]),
        picks: None,
    }
}

impl Multiply {
    /// The sums, in the product's type or a wider one.
    pub fn by_best_plan(self, builder: &mut Builder<'_>) -> Var {
        let best = builder.chip().choose(self.plans(builder));
        builder.expecting(best.cost, |builder| self.emit(builder, best.plan))
    }

    fn is_grouped(&self) -> bool {
        self.grains != [1; AXES]
    }

    /// The grid of the step, for one that counts elements.
    fn in_grains(&self, grid: Grid) -> Grid {
        let divided = |sizes: [usize; AXES]| std::array::from_fn(|axis| sizes[axis].div_ceil(self.grains[axis]));
        let grid = Grid {
            shape: divided(grid.shape),
            sizes: divided(grid.sizes),
            ..grid
        };
        (0..AXES).fold(grid, |grid, axis| grid.with_lanes(axis, grid.lanes[axis]))
    }

    fn operands(&self, builder: &Builder<'_>) -> [Transfer; 2] {
        self.factors
            .each_ref()
            .map(|factor| builder.reading(factor.var, factor.pattern))
    }

    fn has_half_partials(&self) -> bool {
        self.dtype == DType::F16 && self.numerics.half_partials
    }

    /// The type that the vertices leave. A later step rounds what is wider than the product's own.
    fn written(&self, grid: &Grid) -> DType {
        // Partial sums in f16 leave nothing to round.
        if self.has_half_partials() || grid.pieces(SHARED) == 1 && !self.numerics.stochastic_rounding {
            self.dtype
        } else {
            self.dtype.widened()
        }
    }

    fn rounds_afterwards(&self, written: DType) -> bool {
        self.method.rounds_afterwards && written == DType::F16 && !self.has_half_partials()
    }

    fn price(&self, written: DType) -> impl Fn(&mut Meter, [usize; AXES]) + use<> {
        let (method, dtype, has_half_partials) = (self.method, self.dtype, self.has_half_partials());
        let rounds = self.rounds_afterwards(written);
        move |meter, sizes| {
            (method.price)(meter, dtype, has_half_partials, sizes);
            if rounds {
                meter.charge(Operation::Copy, DType::F32, sizes[BATCH..].iter().product());
            }
        }
    }

    fn scratch(&self, written: DType, sizes: [usize; AXES]) -> usize {
        usize::from(self.rounds_afterwards(written)) * sizes[BATCH..].iter().product::<usize>() * size_of::<f32>()
    }

    /// The grid with these lanes along the shared axis and these columns, on about this many tiles.
    fn grid(&self, chip: &Chip<'_>, shared_lanes: usize, columns: usize, tiles: usize) -> Grid {
        let [k, batch, m, n] = self.shape;
        let (size, room) = (self.dtype.size(), chip.room);
        let sum_size = self.dtype.widened().size() * if shared_lanes > 1 { 2 } else { 1 };
        let left = (tiles / (shared_lanes * n.div_ceil(columns))).max(1);
        let most_rows = (room / 2 / (columns * sum_size)).max(1);
        let mut rows = even_size(m, (left / batch).max(1), most_rows);
        let mut entries = 1;
        if rows == m {
            entries = even_size(batch, left, room / ((m + columns) * k * size + m * columns * sum_size));
        } else if batch == 1 && k * columns * size < room / 2 {
            // Streaming the rows past the whole of the other operand beats sending that again.
            let fitting = room / 2 / (k.div_ceil(shared_lanes) * size + columns * sum_size);
            rows = even_size(m, left, fitting.max(columns).min(most_rows));
        }
        let most_shared =
            room.saturating_sub(entries * rows * columns * sum_size) / (entries * (rows + columns) * size);
        self.grid_of(
            chip,
            [even_size(k, shared_lanes, most_shared), entries, rows, columns],
            shared_lanes,
        )
    }

    fn grid_of(&self, chip: &Chip<'_>, mut sizes: [usize; AXES], shared_lanes: usize) -> Grid {
        let [k, batch, m, n] = self.shape;
        if self.has_half_partials() {
            sizes[SHARED] = sizes[SHARED].next_multiple_of(Numerics::HALF_PARTIAL_TERMS);
        }
        let mut grid = Grid::new([1, batch, m, n], sizes, (chip.tiles() / shared_lanes).max(1));
        grid.shape[SHARED] = k;
        grid.sizes[SHARED] = sizes[SHARED].min(k);
        grid.with_lanes(SHARED, shared_lanes.min(chip.tiles()))
    }

    fn grids(&self, chip: &Chip<'_>, operands: &[Transfer; 2]) -> Vec<Grid> {
        let [k, batch, m, n] = self.shape;
        let unit = chip.target.compute.matrix;
        let block_bytes = unit.columns * unit.column_bytes;
        let whole_blocks = ladder(n.div_ceil(unit.columns)).map(|blocks| n.min(blocks * unit.columns));
        let mut grids = Vec::new();
        for columns in whole_blocks.chain((n > 1 && chip.buffer() < unit.columns * block_bytes).then_some(1)) {
            let column_lanes = n.div_ceil(columns);
            let passes = (k * size_of::<f32>()).div_ceil(unit.column_bytes);
            for shared_lanes in ladder(passes.min(chip.tiles() / column_lanes)) {
                let most_lanes = (chip.tiles() / (shared_lanes * column_lanes)).clamp(1, batch * m);
                grids.extend(
                    ladder(most_lanes)
                        .map(|lanes| self.grid(chip, shared_lanes, columns, lanes * shared_lanes * column_lanes)),
                );
            }
        }
        let lying = operands.iter().filter(|_| !self.is_grouped());
        for sizes in lying.filter_map(|operand| operand.lying(self.shape)) {
            grids.push(self.grid_of(chip, sizes, k.div_ceil(sizes[SHARED])));
        }
        grids.dedup();
        grids
    }

    fn plans(&self, builder: &Builder<'_>) -> Vec<Candidate<Grid>> {
        let chip = builder.chip();
        let operands = self.operands(builder);
        let elements = self.shape[BATCH..].iter().product();
        let results = [self.dtype, self.dtype.widened()].map(|dtype| [builder.writing(dtype, elements, self.result)]);
        let candidate = |grid: Grid| {
            let grid = self.in_grains(grid);
            let written = self.written(&grid);
            let moving = match Turned::of(builder, &self.factors[1], &grid) {
                Some(_) => &operands[..1],
                None => &operands[..],
            };
            let fetch = exchange::estimate(chip.target, &grid, moving);
            let sums = fold_estimate(chip, &grid, &results[usize::from(written != self.dtype)], written);
            let sizes = times(grid.sizes, self.grains);
            let cost = chip.step(&grid, fetch, |meter| self.price(written)(meter, sizes))
                + Cost::on(grid.tiles(), sums.cycles);
            cost.needing(fetch.bytes + sums.bytes + self.scratch(written, sizes))
                .with(grid)
        };
        self.grids(chip, &operands).into_iter().map(candidate).collect()
    }

    fn emit(self, builder: &mut Builder<'_>, grid: Grid) -> Var {
        let grains = self.grains;
        let [shared, _, rows, columns] = times(grid.sizes, grains);
        builder.note_plan(format!(
            "matmul: blocks {rows} × {shared} × {columns}, partial sums {}",
            grid.lanes[SHARED]
        ));
        let (dtype, written) = (self.dtype, self.written(&grid));
        let site = match Turned::of(builder, &self.factors[1], &grid) {
            Some(turned) => turned.site(builder),
            None => builder.site(grid, &self.operands(builder)),
        };
        let factors = (self.factors.each_ref()).map(|factor| builder.route(factor.var, factor.pattern, &site));
        let elements = self.shape[BATCH..].iter().product();
        let (product, route) = folded_result(builder, written, elements, self.result, &site);
        let vertex = Product {
            dtype,
            written,
            transposed: self.factors.each_ref().map(|factor| factor.is_transposed),
            has_half_partials: self.has_half_partials(),
            overflow: self.numerics.overflow,
            lane_terms: (grid.trips(SHARED) == 1 && !self.has_half_partials()).then_some(shared),
        };

        let mut set = builder.step("matmul", &site);
        let out = if grid.pieces(SHARED) == 1 {
            set.write_bytes(route)
        } else {
            set.fold(route, vertex.fold())
        };
        let price = self.price(written);
        set.reserve(self.scratch(written, times(grid.sizes, grains)));
        set.priced(move |meter, own| price(meter, times(own.sizes, grains)));
        set.gangs([true; AXES]);
        if self.is_grouped() {
            let ports = factors.map(|route| set.read_bytes(route));
            set.run(move |tile| {
                let factors = ports.map(|port| packed(tile, port, dtype, grains[SHARED]));
                vertex.run(factors, tile.write(out), !tile.is_first());
                Ok(())
            });
        } else {
            let ports = factors.map(|route| set.view(route));
            set.run(move |tile| {
                vertex.run(ports.map(|port| tile.view(port)), tile.write(out), !tile.is_first());
                Ok(())
            });
        }
        builder.watch(product);
        product
    }
}
