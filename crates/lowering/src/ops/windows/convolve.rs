//! A convolution or one of its gradients, split over the tiles and over time by batch, channels, filters and rows.
//!
//! The vertices along the channels fold their sums. The weights' gradient sums over both the batch and the
//! rows: the vertices along one of them fold, and a reduction then adds up the pieces of the other.

use zellige_data::{DType, Operation, Reduction, View};
use zellige_graph::{Convolution, Unknown};
use zellige_kernels::windows::convolve as kernel;
use zellige_machine::{Grid, Ranges};

use super::Field;
use super::methods::{Block, METHODS, Method};
use super::split::{Axes, PARTS, Split};
use super::vertex::{Packed, write_wide};
use crate::builder::Builder;
use crate::formula::{Formula, Operand};
use crate::ops::dense;
use crate::ops::elementwise::strided;
use crate::ops::matmul::Product;
use crate::ops::reducer::summary_of;
use crate::ops::split::{fold_estimate, folded_result};
use crate::planning::exchange::{self, Transfer};
use crate::planning::{Candidate, Cost};

/// A convolution whose operands have elements.
pub struct Convolve {
    pub op: Convolution,
    pub operands: [Formula; 2],
    pub shapes: [Vec<usize>; 2],
    /// Those of the result.
    pub elements: usize,
}

/// What a planner may choose among.
pub struct Choices<'a> {
    pub methods: &'a [Method],
    /// The filters that a vertex takes at once.
    pub filter_grain: usize,
    /// Vertices never round their sums to f16.
    pub rounds_later: bool,
}

#[derive(Clone, Copy)]
struct Plan<'a> {
    split: &'a Split,
    grid: Grid,
    method: Method,
    written: DType,
}

impl Convolve {
    pub fn by_best_plan(self, builder: &mut Builder<'_>) -> Formula {
        let chip = builder.chip();
        let choices = Choices {
            methods: &METHODS,
            filter_grain: chip.target.compute.matrix.columns,
            rounds_later: builder.numerics().stochastic_rounding,
        };
        self.lower(builder, &choices)
    }

    /// The channels and the filters of each group.
    fn group(&self) -> [usize; 2] {
        let filters = self.shapes[1][usize::from(self.op.unknown == Unknown::Weights)];
        [self.shapes[0][1], filters].map(|all| all / self.op.groups)
    }

    pub fn lower(self, builder: &mut Builder<'_>, choices: &Choices<'_>) -> Formula {
        let [channels, filters] = self.group();
        let Self {
            op, operands, shapes, ..
        } = self;
        let (dtype, entries, [a, b]) = (operands[0].dtype(), shapes[0][0], operands);
        let operands = [
            strided(builder, a, &[entries, op.groups, channels, shapes[0][2]], &[]),
            strided(builder, b, &shapes[1], &[]),
        ];
        let split = |field: Field| {
            let whole = Block {
                unknown: op.unknown,
                dtype,
                has_half_partials: dtype == DType::F16 && builder.numerics().half_partials,
                entries,
                groups: op.groups,
                channels,
                filters,
                group_filters: filters,
                extent: field.extent(field.len()),
            };
            let views = [&operands[0].view, &operands[1].view];
            Axes::each(op.unknown).filter_map(move |axes| Split::new(whole, field, axes, views))
        };
        let fields = Field::each(op.windows, op.unknown == Unknown::Places);
        let splits: Vec<Split> = fields.flat_map(split).collect();
        let mut plans = Vec::new();
        for split in &splits {
            for (grid, method) in split.shortlist(builder.chip(), choices) {
                let plan = Plan {
                    split,
                    grid,
                    method,
                    written: split.written(&grid, choices),
                };
                plans.push(plan.estimate(builder, &operands));
            }
        }
        let best = builder.chip().choose(plans);
        let sums = builder.expecting(best.cost, |builder| best.plan.emit(builder, &operands));
        sums.cast(dtype)
    }
}

impl Plan<'_> {
    fn transfers(&self, builder: &Builder<'_>, operands: &[Operand; 2]) -> [Transfer; 2] {
        [0, 1].map(|nth| builder.reading(operands[nth].var, self.split.operands[nth]))
    }

    fn estimate(self, builder: &Builder<'_>, operands: &[Operand; 2]) -> Candidate<Self> {
        let (chip, split, grid, written) = (builder.chip(), self.split, &self.grid, self.written);
        let (block, parts, (elements, result)) = (split.block(grid.sizes), split.parts(grid), split.result(grid));
        let fetch = exchange::estimate(chip.target, grid, &self.transfers(builder, operands));
        let sums = fold_estimate(chip, grid, &[builder.writing(written, elements, result)], written);
        let is_finished_later = parts > 1 || written != block.dtype;
        let share = usize::from(is_finished_later) * elements.div_ceil(chip.tiles());
        let finishing = match parts {
            1 => chip.work_cycles(|meter| meter.charge(Operation::Copy, written, share)),
            _ => {
                let run = block.channels * block.extent.tap_count();
                split.merging_cycles(chip, share.max(parts)) + chip.target.transfer_cycles(0, share / run)
            }
        };
        let cost = chip.step(grid, fetch, |meter| (self.method.price)(meter, &block))
            + Cost::on(grid.tiles(), sums.cycles + finishing);
        let bytes = fetch.bytes + sums.bytes + (self.method.scratch)(&block) + share * written.size();
        cost.needing(bytes).with(self)
    }

    /// The sums, in the convolution's type or a wider one.
    fn emit(self, builder: &mut Builder<'_>, operands: &[Operand; 2]) -> Formula {
        let (split, grid, method, written) = (*self.split, self.grid, self.method, self.written);
        let (block, parts, (elements, result)) = (split.block(grid.sizes), split.parts(&grid), split.result(&grid));
        builder.note_plan(format!(
            "convolution on {}: blocks of {} entries, {} groups, {} channels, {} filters and {} places, partial sums {}",
            method.name,
            block.entries,
            block.groups,
            block.channels,
            block.filters,
            block.extent.result_count(),
            grid.lanes[0] * parts
        ));
        let site = builder.site(grid, &self.transfers(builder, operands));
        let routes = [0, 1].map(|nth| builder.route(operands[nth].var, split.operands[nth], &site));
        let (sums, route) = folded_result(builder, written, elements, result, &site);
        // A gang of lanes keeps their sums apart by itself, and saves writing each lane's whole result.
        let gangs_channels = block.unknown != Unknown::Weights && grid.trips(0) == 1 && !block.has_half_partials;
        let product = Product {
            dtype: block.dtype,
            written,
            transposed: [false; 2],
            has_half_partials: block.has_half_partials,
            overflow: builder.numerics().overflow,
            lane_terms: gangs_channels.then_some(block.channels),
        };

        let mut set = builder.step("convolve", &site);
        let out = if grid.pieces(0) == 1 {
            set.write_bytes(route)
        } else {
            set.fold(route, product.fold())
        };
        let ports = routes.map(|route| set.view(route));
        set.reserve((method.scratch)(&block));
        set.priced(move |meter, own| (method.price)(meter, &split.block(own.sizes)));
        let is_summed =
            |axis: usize| axis == 0 && !gangs_channels || axis == PARTS && block.unknown == Unknown::Weights;
        set.gangs(std::array::from_fn(|axis| !is_summed(axis)));
        set.run(move |tile| {
            let (positions, accumulates) = (tile.positions(), !tile.is_first());
            let views = ports.map(|port| tile.view(port));
            write_wide(tile.write(out), written, product.overflow, accumulates, |out| {
                run(&split, product, positions, views, out, accumulates)
            });
            Ok(())
        });
        builder.watch(sums);
        if parts == 1 {
            return sums.into();
        }
        let wide = block.dtype.widened();
        let (axis, sum) = ([1, parts, elements / parts].into(), summary_of(Reduction::Sum, wide));
        dense::reduce(builder, Formula::from(sums).cast(wide), axis, sum)[0].into()
    }
}

fn run(split: &Split, product: Product, own: Ranges, mut views: [View<'_>; 2], out: &mut [u8], accumulates: bool) {
    if split.are_weights_turned {
        views[1].region.shape.swap(1, 2);
        views[1].region.strides.swap(1, 2);
    }
    let [sources, other] = views.map(|view| Packed::new(view, product.dtype));
    let convolution = kernel::Convolution {
        patch: split.field.patch(own[split.axes.rows].clone()),
        entries: own[split.axes.entries].len(),
        channels: own[split.axes.channels].len(),
        part_channels: product.lane_terms.unwrap_or(own[split.axes.channels].len()),
        filters: own[split.axes.filters].clone(),
        group_filters: split.whole.filters,
        accumulates,
        half_partials: product.has_half_partials.then_some(product.overflow),
    };
    match split.whole.unknown {
        Unknown::Weights => convolution.weights(product.dtype.widened(), &sources, &other, out),
        Unknown::Windows | Unknown::Places => convolution.results(product.dtype.widened(), &sources, &other, out),
    }
}
