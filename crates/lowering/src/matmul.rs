//! Matrix products, split over the tiles by batch, rows, columns and the shared axis.

use zellige_data::{DType, Reduction};
use zellige_graph::Type;
use zellige_kernels::elementwise::cast;
use zellige_kernels::matmul::Product;
use zellige_kernels::summary::{Statistic, Summary};
use zellige_machine::{Block, Meter, Operation, Route};

use crate::formula::{Formula, Operand};
use crate::lowering::Lowering;
use crate::operands::{blocks_of, result};
use crate::plan::{Cost, choose, ladder, pieces};

/// The matrix unit takes this many columns at a time, so parts are multiples of it where they can be.
const COLUMN_GRAIN: usize = 16;

/// The batch entries, rows, shared positions and columns of a whole product, or of one vertex's part.
type Sizes = [usize; 4];

fn work(meter: &mut Meter, dtype: DType, [batch, m, k, n]: Sizes) {
    meter.charge(
        Operation::MultiplyAdd,
        dtype,
        batch * m * k * n.next_multiple_of(COLUMN_GRAIN),
    );
}

impl Lowering<'_> {
    pub fn matmul(&mut self, [a, b]: [Formula; 2], left_shape: &[usize], ty: &Type) -> Formula {
        let (whole @ [batch, m, k, n], dtype) = ([ty.shape[0], ty.shape[1], left_shape[2], ty.shape[2]], ty.dtype);
        if k == 0 {
            return Formula::splat(dtype, ty.elements(), 0.0);
        }
        let [a, b] = [self.stored(a), self.stored(b)];
        let part = self.plan_matmul(whole, dtype);
        let shared_parts = k.div_ceil(part[2]);
        self.program.note_plan(format!(
            "matmul in blocks of {} by {} by {}, with {shared_parts} partial sums",
            part[1], part[2], part[3]
        ));
        let cuts = |axis: usize| pieces(0..whole[axis], part[axis]);
        let ranges: Vec<[_; 4]> = cuts(0)
            .flat_map(|batch| cuts(1).map(move |rows| (batch.clone(), rows)))
            .flat_map(|(batch, rows)| cuts(2).map(move |shared| (batch.clone(), rows.clone(), shared)))
            .flat_map(|(batch, rows, shared)| {
                cuts(3).map(move |columns| [batch.clone(), rows.clone(), shared.clone(), columns])
            })
            .collect();
        // Several batch entries only share a vertex when each is whole, so their rows follow one another.
        let blocks = |row_axis: usize, column_axis: usize| {
            let block = move |own: &[std::ops::Range<usize>; 4]| {
                let rows = own[0].start * whole[row_axis] + own[row_axis].start
                    ..(own[0].end - 1) * whole[row_axis] + own[row_axis].end;
                Block {
                    rows,
                    columns: own[column_axis].clone(),
                }
            };
            ranges.iter().map(block).collect::<Vec<_>>()
        };
        let mut connect = |operand: &Operand, rows: usize, columns: usize| -> (Route, bool) {
            let flipped = operand
                .view
                .reshaped(&[batch, whole[rows], whole[columns]])
                .map(|view| view.permuted(&[0, 2, 1]));
            match flipped.filter(|view| view.is_contiguous() && !operand.view.is_contiguous()) {
                Some(view) => (
                    blocks_of(
                        &mut self.program,
                        &Operand {
                            view,
                            ..operand.clone()
                        },
                        whole[rows],
                        blocks(columns, rows),
                    ),
                    true,
                ),
                None => (
                    blocks_of(&mut self.program, operand, whole[columns], blocks(rows, columns)),
                    false,
                ),
            }
        };
        let ((a, a_transposed), (b, b_transposed)) = (connect(&a, 1, 2), connect(&b, 2, 3));
        let stacked = blocks(1, 3).into_iter().zip(&ranges).map(|(block, own)| {
            let first = own[2].start / part[2] * batch * m;
            Block {
                rows: first + block.rows.start..first + block.rows.end,
                ..block
            }
        });

        let (wide, written) = (dtype.widened(), if shared_parts == 1 { dtype } else { dtype.widened() });
        let mut set = self.program.compute_set("matmul", &self.tiles(ranges.len()));
        let (a, b) = (set.read_bytes(a), set.read_bytes(b));
        let (product, route) = result(&mut set, &self.name, written, n, stacked.collect());
        let out = set.write_bytes(route);
        // The host has no f16 arithmetic, so it works on f32 copies that the chip would not need time for.
        let copies = (wide != dtype).then(|| {
            [part[1] * part[2], part[2] * part[3], part[1] * part[3]].map(|size| set.scratch::<u8>(4 * part[0] * size))
        });
        let sizes: Vec<Sizes> = ranges
            .iter()
            .map(|own| own.each_ref().map(|range| range.len()))
            .collect();
        set.run(move |tile| {
            let own @ [count, m, k, n] = sizes[tile.index()];
            let (product, out) = (
                Product {
                    sizes: [m, k, n],
                    transposed: [a_transposed, b_transposed],
                },
                tile.write(out),
            );
            work(tile.meter, dtype, own);
            let Some(copies) = copies else {
                product.run(dtype, tile.read(a), tile.read(b), out);
                return Ok(());
            };
            let [wide_a, wide_b, wide_out] = [(0, m * k), (1, k * n), (2, m * n)]
                .map(|(copy, size)| &mut tile.write(copies[copy])[..4 * count * size]);
            cast(dtype, wide)(wide_a, [tile.read(a), &[], &[]]);
            cast(dtype, wide)(wide_b, [tile.read(b), &[], &[]]);
            product.run(wide, wide_a, wide_b, if written == wide { out } else { wide_out });
            if written != wide {
                cast(wide, dtype)(out, [wide_out, &[], &[]]);
            }
            Ok(())
        });
        if shared_parts == 1 {
            self.program.watch(product);
            return product.into();
        }
        let summary = Summary {
            statistic: Statistic::Reduced(Reduction::Sum),
            dtype: wide,
        };
        let sum = Formula::from(self.reduce_axis(product.into(), [1, shared_parts, ty.elements()], summary)[0]);
        if wide == dtype { sum } else { sum.cast(dtype) }
    }

    fn plan_matmul(&self, whole @ [batch, m, k, n]: Sizes, dtype: DType) -> Sizes {
        let (target, size) = (self.target(), dtype.size());
        // Larger blocks mean less exchange, so a product may take most of a tile.
        let room = 3 * self.budget;
        let buffer_size = if dtype == dtype.widened() { size } else { size + 4 };
        let columns = ladder(n.div_ceil(COLUMN_GRAIN))
            .map(|grains| n.min(grains * COLUMN_GRAIN))
            .chain([1]);
        let parts = columns
            .flat_map(|columns| ladder(k).map(move |parts| (k.div_ceil(parts), columns)))
            .flat_map(|(shared, columns)| {
                let others = batch * k.div_ceil(shared) * n.div_ceil(columns);
                let fitting = ((room / buffer_size).saturating_sub(shared * columns) / (shared + columns)).max(1);
                let split = ladder(target.tiles)
                    .map(move |tiles| [1, m.div_ceil((tiles / others).max(1)).min(fitting), shared, columns]);
                let grouped = ladder(target.tiles.min(batch)).map(move |tiles| [batch.div_ceil(tiles), m, k, n]);
                split.chain(grouped.filter(move |_| (shared, columns) == (k, n)))
            });
        let costs = parts.map(|part @ [count, rows, shared, columns]| {
            let counts: Sizes = std::array::from_fn(|axis| whole[axis].div_ceil(part[axis]));
            let (operands, results) = (count * shared * (rows + columns), count * rows * columns);
            let is_alone = counts == [1; 4];
            let fetch = if is_alone {
                0.0
            } else {
                target.exchange_cycles(operands * size, if shared < k { rows } else { 0 })
            };
            let send = if columns < n || shared < k {
                target.exchange_cycles(results * size, 0)
            } else {
                0.0
            };
            let cost = Cost::of(
                counts.iter().product(),
                target.tiles,
                fetch + target.compute_cycles(|meter| work(meter, dtype, part)) + send,
            );
            let cost = if counts[2] == 1 {
                cost
            } else {
                cost + self.merge_estimate(counts[2], batch * m * n * size)
            };
            let partials = if counts[2] == 1 {
                0
            } else {
                counts[2] * batch * m * n * dtype.widened().size() / target.tiles
            };
            (
                part,
                cost.crowded(((operands + results) * buffer_size).max(2 * partials), room),
            )
        });
        choose(costs).0
    }
}
