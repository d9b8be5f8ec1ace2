//! The step that evaluates a formula into a variable.

use zellige_data::{AXES, Layout};
use zellige_machine::{Grid, Pattern, Var};

use super::{lookup_cost, resolve_lookups};
use crate::builder::Builder;
use crate::formula::domain::Shaped;
use crate::formula::evaluator::Routed;
use crate::formula::inputs::{Lookups, pattern_of};
use crate::placement::{LEAST_SHARD_BYTES, holders};
use crate::planning::cuts::{halvings, ladder, stretch_of, stretches};
use crate::planning::exchange::{self, Transfer};
use crate::planning::{Candidate, Chip, Cost, Job, Need, Strategy};

pub struct Store {
    pub shaped: Shaped,
    /// A view of a variable to fill, in place of a new one.
    pub destination: Option<(Var, Layout)>,
}

impl Job for Store {
    type Output = Var;
}

impl Store {
    fn pattern(&self) -> Pattern {
        self.destination
            .as_ref()
            .map_or(Pattern::own_box(self.shaped.shape), |(_, view)| {
                pattern_of(view, self.shaped.shape)
            })
    }

    /// The sizes of the boxes that are worth trying.
    fn cuts(&self, chip: &Chip<'_>, operands: &[Transfer], lookups: Lookups) -> Vec<[usize; AXES]> {
        let Shaped { formula, shape } = &self.shaped;
        let size = formula.dtype().size();
        let bytes_each = size + operands.iter().map(|operand| operand.element_size).sum::<usize>();
        let fewest = (formula.elements * bytes_each).div_ceil(chip.budget);
        let mut cuts = Vec::new();
        if chip.follows_library() {
            let tiles = holders(chip.tiles(), formula.elements * size);
            cuts.push(stretch_of(
                *shape,
                formula.elements.div_ceil(tiles).max(LEAST_SHARD_BYTES / size),
            ));
            cuts.push(stretches(*shape, tiles));
        } else {
            cuts.extend(ladder(chip.tiles().min(formula.elements)).map(|count| stretches(*shape, count)));
        }
        let lying = operands
            .iter()
            .filter(|operand| operand.elements == formula.elements)
            .filter_map(|operand| operand.holders.even.as_ref());
        cuts.extend(lying.map(|&(_, shard)| stretch_of(*shape, shard)));
        if fewest > chip.tiles() {
            cuts.extend([1, 2, 4].map(|more| stretches(*shape, (more * fewest).next_multiple_of(chip.tiles()))));
        }
        // Fewer columns mean less of a table on each tile.
        let row = shape[1..].iter().product::<usize>();
        for columns in halvings(row).take_while(|_| lookups == Lookups::Local) {
            let mut sizes = stretch_of([1, shape[1], shape[2], shape[3]], columns);
            let lanes = (1..AXES)
                .map(|axis| shape[axis].div_ceil(sizes[axis]))
                .product::<usize>();
            for parts in ladder((chip.tiles() / lanes).min(shape[0])) {
                sizes[0] = crate::planning::cuts::even_size(shape[0], parts, chip.budget / (2 * columns * bytes_each));
                cuts.push(sizes);
            }
        }
        cuts.dedup();
        cuts
    }
}

/// Each vertex takes a box, and brings whatever of its operands is not on its tile.
#[derive(Clone, Copy)]
pub struct Evaluate(pub Lookups);

impl Strategy<Store> for Evaluate {
    type Plan = Grid;

    fn needs(&self) -> Vec<Need> {
        self.0.needs()
    }

    fn estimate(&self, builder: &Builder<'_>, job: &Store) -> Vec<Candidate<Grid>> {
        let Self(lookups) = *self;
        let chip = builder.chip();
        let Shaped { formula, shape } = &job.shaped;
        let operands = job.shaped.transfers(builder, lookups);
        let prices = job.shaped.prices(chip, lookups).stored(formula.dtype());
        let result = [match job.destination {
            Some((var, _)) => builder.reading(var, job.pattern()),
            None => builder.writing(formula.dtype(), formula.elements, job.pattern()),
        }];
        let before = lookup_cost(builder, formula, lookups);
        let candidate = |sizes: [usize; AXES]| {
            let grid = Grid::new(*shape, sizes, chip.tiles());
            let fetch = exchange::estimate(chip.target, &grid, &operands);
            let stays = job.destination.is_none() && result[0].is_in_order(&grid);
            let send = if stays {
                exchange::Exchange::default()
            } else {
                exchange::estimate(chip.target, &grid, &result)
            };
            let compute = grid.supersteps() as f64 * chip.compute_cycles(|meter| prices.charge(meter, grid.sizes));
            // The result is memory too, and must not pile up on a few tiles.
            let kept = if stays {
                grid.sizes.iter().product::<usize>() * formula.dtype().size() * grid.supersteps()
            } else {
                0
            };
            let even = (formula.elements * formula.dtype().size()).div_ceil(chip.tiles());
            let cost = Cost::on(grid.tiles(), fetch.cycles + compute + send.cycles);
            (before + cost.crowded(fetch.bytes + send.bytes + kept.saturating_sub(2 * even), chip.budget)).with(grid)
        };
        job.cuts(chip, &operands, lookups).into_iter().map(candidate).collect()
    }

    fn emit(&self, builder: &mut Builder<'_>, mut job: Store, grid: Grid) -> Var {
        let Self(lookups) = *self;
        resolve_lookups(builder, &mut job.shaped.formula, lookups);
        let Shaped { formula, .. } = &job.shaped;
        let dtype = formula.dtype();
        let site = builder.site(grid, &job.shaped.transfers(builder, lookups));
        let routed = Routed::new(builder, &job.shaped, lookups, &site);
        let prices = job.shaped.prices(builder.chip(), lookups).stored(dtype);
        let is_in_order = builder
            .writing(dtype, formula.elements, job.pattern())
            .is_in_order(&grid);
        let (var, route) = match job.destination {
            Some((var, _)) => (var, builder.route(var, job.pattern(), &site)),
            None => builder.result(&builder.name(), dtype, formula.elements, job.pattern(), &site),
        };
        let stays = job.destination.is_none() && is_in_order;
        // The library's copies have vertices, which pack what the exchange brings.
        let is_fetched = stays && !builder.chip().follows_library();
        let may_overwrite = stays && builder.chip().passes.in_place;

        let mut set = builder.step(
            if formula.as_operand().is_some() {
                "rearrange"
            } else {
                "elementwise"
            },
            &site,
        );
        let Some(routed) = (if is_fetched {
            routed.fetch(&mut set, &route)
        } else {
            Some(routed)
        }) else {
            set.exchange();
            return var;
        };
        let evaluator = routed.connect(&mut set);
        let out = set.write_bytes(route);
        if may_overwrite {
            set.may_overwrite(out, &evaluator.ports());
        }
        set.priced(move |meter, work| prices.charge(meter, work.sizes));
        set.gangs([true; AXES]);
        set.run(move |tile| {
            let mut reader = evaluator.open(tile);
            reader.write(&reader.whole(), tile.write(out));
            Ok(())
        });
        var
    }
}
