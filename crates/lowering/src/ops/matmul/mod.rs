//! Matrix products, split over the tiles by the shared axis, batch, rows and columns, and over time along any of them.

mod grouped;
mod vertex;

use zellige_data::{AXES, DType, Numerics, Operation, Region, View};
use zellige_machine::{Follow, Grid, In, Meter, Pattern, Tile, Var};

use crate::builder::Builder;
use crate::formula::{Formula, Operand};
use crate::ops::elementwise::strided;
use crate::planning::cuts::{even_size, ladder};
use crate::planning::exchange::{self, Transfer};
use crate::planning::{Candidate, Cost, Job, Need, Planner, Strategy};
use grouped::Grouped;
use vertex::Product;

/// The axes of the grid.
const SHARED: usize = 0;
const BATCH: usize = 1;
const ROWS: usize = 2;
const COLUMNS: usize = 3;

/// The matrix unit takes this many columns at a time, so parts are multiples of it where they can be.
const COLUMN_GRAIN: usize = 16;
/// Larger blocks mean less exchange, so a product may take this many times the usual memory.
const ROOM: usize = 3;

/// The cycles that load the matrix unit with the weights of one pass: 512 bytes, at 128 bits a cycle.
const WEIGHT_LOAD: usize = 32;

/// The positions along the shared axis that the matrix unit takes in one pass.
fn shared_grain(dtype: DType) -> usize {
    const BYTES: usize = 32;
    BYTES / dtype.size()
}

fn work(meter: &mut Meter, dtype: DType, [shared, entries, rows, columns]: [usize; AXES]) {
    let passes = entries * shared.div_ceil(shared_grain(dtype)) * columns.div_ceil(COLUMN_GRAIN);
    meter.instructions(WEIGHT_LOAD * passes);
    meter.charge(
        Operation::MultiplyAdd,
        dtype,
        shared * entries * rows * columns.next_multiple_of(COLUMN_GRAIN),
    );
}

/// One operand of a product.
struct Factor {
    var: Var,
    /// Its batch, and then its two other axes in the order that they lie in memory.
    pattern: Pattern,
    is_transposed: bool,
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
        let follows = [
            Follow::Whole(1),
            if batch == 0 {
                Follow::Whole(1)
            } else {
                Follow::Axis(BATCH)
            },
            axes[0].0,
            axes[1].0,
        ];
        Self {
            var,
            pattern: Pattern {
                offset: view.offset,
                follows,
                strides: [0, batch, axes[0].1, axes[1].1],
            },
            is_transposed,
        }
    }
}

struct Multiply {
    factors: [Factor; 2],
    shape: [usize; AXES],
    /// Nothing, if the operands are used as they lie.
    grouped: Option<Grouped>,
    dtype: DType,
    numerics: Numerics,
}

impl Job for Multiply {
    type Output = Formula;
}

/// `[batch, m, k]` times `[batch, k, n]`.
pub fn matmul(builder: &mut Builder<'_>, [a, b]: [Formula; 2], [batch, m, k, n]: [usize; 4]) -> Formula {
    let dtype = a.dtype();
    if k == 0 {
        return Formula::splat(dtype, batch * m * n, 0.0);
    }
    let shape = [k, batch, m, n];
    let grouped = Grouped::of(shape, dtype).filter(|_| builder.chip().follows_library());
    let factors = match grouped {
        Some(grouped) => grouped.factors(builder, [a, b]),
        None => [
            Factor::new(builder, a, shape, [ROWS, SHARED]),
            Factor::new(builder, b, shape, [SHARED, COLUMNS]),
        ],
    };
    Planner::new(Multiply {
        factors,
        shape: grouped.map_or(shape, |grouped| grouped.padded()),
        grouped,
        dtype,
        numerics: builder.numerics(),
    })
    .weigh(builder, [Blocks])
    .emit(builder)
}

impl Multiply {
    fn operands(&self, builder: &Builder<'_>) -> [Transfer; 2] {
        self.factors
            .each_ref()
            .map(|factor| builder.reading(factor.var, factor.pattern))
    }

    fn result(&self) -> Pattern {
        let row_major = Pattern::dense([BATCH, ROWS, COLUMNS].map(|axis| (Follow::Axis(axis), self.shape[axis])));
        self.grouped.map_or(row_major, |grouped| grouped.result_pattern())
    }

    /// The elements that one position of the step's grid stands for.
    fn grains(&self) -> [usize; AXES] {
        self.grouped.map_or([1; AXES], |grouped| grouped.grains)
    }

    /// The grid of the step, for one that counts elements.
    fn in_grains(&self, grid: Grid) -> Grid {
        let divided = |sizes: [usize; AXES]| std::array::from_fn(|axis| sizes[axis].div_ceil(self.grains()[axis]));
        let grid = Grid {
            shape: divided(grid.shape),
            sizes: divided(grid.sizes),
            ..grid
        };
        (0..AXES).fold(grid, |grid, axis| grid.with_lanes(axis, grid.lanes[axis]))
    }

    fn has_half_partials(&self) -> bool {
        self.dtype == DType::F16 && self.numerics.half_partials
    }

    /// The type that the vertices leave. A later step rounds what is wider than the product's own.
    fn written(&self, grid: &Grid) -> DType {
        let is_rounded_here = grid.pieces(SHARED) == 1 || self.has_half_partials();
        if is_rounded_here && !self.numerics.stochastic_rounding {
            self.dtype
        } else {
            self.dtype.widened()
        }
    }

    /// The grid with these lanes along the shared axis and these columns, on about this many tiles.
    fn grid(&self, shared_lanes: usize, columns: usize, tiles: usize, room: usize, most_tiles: usize) -> Grid {
        let [k, batch, m, n] = self.shape;
        let size = self.dtype.size();
        let sum_size = self.dtype.widened().size() * if shared_lanes > 1 { 2 } else { 1 };
        let left = (tiles / (shared_lanes * n.div_ceil(columns))).max(1);
        let most_rows = (room / 2 / (columns * sum_size)).max(1);
        let mut rows = even_size(m, (left / batch).max(1), most_rows);
        let mut entries = 1;
        if rows == m {
            entries = even_size(batch, left, room / ((m + columns) * k * size + m * columns * sum_size));
        } else if batch == 1 && k * columns * size < room / 2 {
            // Streaming the rows past the whole of the other operand beats sending that again.
            rows = even_size(
                m,
                left,
                (room / 2 / (k.div_ceil(shared_lanes) * size + columns * sum_size))
                    .max(columns)
                    .min(most_rows),
            );
        }
        let most_shared =
            room.saturating_sub(entries * rows * columns * sum_size) / (entries * (rows + columns) * size);
        let mut shared = even_size(k, shared_lanes, most_shared);
        if self.has_half_partials() {
            shared = shared.next_multiple_of(Numerics::HALF_PARTIAL_TERMS);
        }
        let sizes = [shared, entries, rows, columns];
        let others = Grid::new([1, batch, m, n], sizes, (most_tiles / shared_lanes).max(1));
        Grid {
            shape: self.shape,
            sizes: [
                shared.min(k),
                others.sizes[BATCH],
                others.sizes[ROWS],
                others.sizes[COLUMNS],
            ],
            ..others
        }
        .with_lanes(SHARED, shared_lanes)
    }
}

fn times(sizes: [usize; AXES], grains: [usize; AXES]) -> [usize; AXES] {
    std::array::from_fn(|axis| sizes[axis] * grains[axis])
}

/// A grouped operand, which the exchange has packed line by line.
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

/// Each vertex multiplies a block of each operand. Those along the shared axis fold their sums.
#[derive(Clone, Copy)]
struct Blocks;

impl Strategy<Multiply> for Blocks {
    type Plan = Grid;

    fn needs(&self) -> Vec<Need> {
        Vec::new()
    }

    fn estimate(&self, builder: &Builder<'_>, job: &Multiply) -> Vec<Candidate<Grid>> {
        let chip = builder.chip();
        let [k, batch, m, n] = job.shape;
        let room = ROOM * chip.budget;
        let operands = job.operands(builder);
        let results =
            [job.dtype, job.dtype.widened()].map(|dtype| [builder.writing(dtype, batch * m * n, job.result())]);
        let candidate = |grid: Grid| {
            let grid = job.in_grains(grid);
            let written = job.written(&grid);
            let result = &results[usize::from(written != job.dtype)];
            let fetch = exchange::estimate(chip.target, &grid, &operands);
            let compute = grid.supersteps() as f64
                * chip.compute_cycles(|meter| work(meter, job.dtype, times(grid.sizes, job.grains())));
            let sums = crate::ops::split::fold_estimate(chip, &grid, result, written);
            Cost::on(grid.tiles(), fetch.cycles + compute + sums.cycles)
                .crowded(fetch.bytes + sums.bytes, room)
                .with(grid)
        };
        let mut grids = Vec::new();
        for columns in ladder(n.div_ceil(COLUMN_GRAIN))
            .map(|grains| n.min(grains * COLUMN_GRAIN))
            .chain((n > 1 && room < 4096).then_some(1))
        {
            let column_lanes = n.div_ceil(columns);
            for shared_lanes in ladder(k.div_ceil(COLUMN_GRAIN / 2).min(chip.tiles() / column_lanes)) {
                let most_lanes = (chip.tiles() / (shared_lanes * column_lanes)).clamp(1, batch * m);
                grids.extend(ladder(most_lanes).map(|lanes| {
                    job.grid(
                        shared_lanes,
                        columns,
                        lanes * shared_lanes * column_lanes,
                        room,
                        chip.tiles(),
                    )
                }));
            }
        }
        // As the left operand lies.
        let lying = operands[0]
            .holders
            .even
            .as_ref()
            .filter(|&(_, shard)| batch == 1 && shard.is_multiple_of(k));
        grids.extend(lying.map(|&(_, shard)| Grid::new(job.shape, [k, 1, shard / k, n], chip.tiles())));
        grids.dedup();
        grids.into_iter().map(candidate).collect()
    }

    fn emit(&self, builder: &mut Builder<'_>, job: Multiply, grid: Grid) -> Formula {
        let grains = job.grains();
        let [shared, _, rows, columns] = times(grid.sizes, grains);
        builder.note_plan(format!(
            "matmul: blocks {rows} × {shared} × {columns}, partial sums {}",
            grid.lanes[SHARED]
        ));
        let (dtype, written) = (job.dtype, job.written(&grid));
        let site = builder.site(grid, &job.operands(builder));
        let factors = job
            .factors
            .each_ref()
            .map(|factor| builder.route(factor.var, factor.pattern, &site));
        let elements = job.shape[BATCH..].iter().product();
        let (product, route) = crate::ops::split::folded_result(builder, written, elements, job.result(), &site);

        let mut set = builder.step("matmul", &site);

        let vertex = Product {
            dtype,
            written,
            transposed: job.factors.each_ref().map(|factor| factor.is_transposed),
            has_half_partials: job.has_half_partials(),
            overflow: job.numerics.overflow,
            lane_terms: (grid.trips(SHARED) == 1 && !job.has_half_partials()).then_some(shared),
        };
        let out = if grid.pieces(SHARED) == 1 {
            set.write_bytes(route)
        } else {
            set.fold(route, vertex.fold(job.shape[ROWS] >= job.shape[SHARED]))
        };
        set.priced(move |meter, own| work(meter, dtype, times(own.sizes, grains)));
        set.gangs([true; AXES]);
        if job.grouped.is_some() {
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
        let product = job
            .grouped
            .map_or(product.into(), |grouped| grouped.restore(builder, product));
        product.cast(dtype)
    }
}
