//! Tensors with a slice for each trip of a loop.
//!
//! An exchange cannot change from trip to trip. So each tile holds its own part of every slice, counts the trips itself,
//! and copies the part that is due.

use zellige_data::{AXES, Audited, DType, Operation};
use zellige_graph::Trips;
use zellige_machine::{Cut, Follow, Grid, Mapping, Pattern, Route, Var};

use crate::builder::{Builder, Site};
use crate::formula::Formula;
use crate::ops::elementwise::overwrite;
use crate::planning::cuts::stretches;

/// The instructions that advance the count, and find the slice from it.
const COUNT_STEP: usize = 4;
/// A stack lies as its slices would like to, unless that takes this part of a tile more than an even share.
const MOST_PILED: usize = 16;
const MOST_PILED_IF_TIGHT: usize = 256;

pub struct Stack {
    pub var: Var,
    trips: Trips,
    /// The grid's first axis is free for the trips.
    site: Site,
    /// On each tile, the trips so far.
    counter: Var,
}

impl Stack {
    /// A stack with the elements of `all`, whose slices lie as `slice` does, if they can.
    pub fn of(builder: &mut Builder<'_>, trips: Trips, slice: Var, all: Formula) -> Self {
        let (site, mapping) = Self::layout(builder, trips, slice);
        let lies_so = |var: &Var| builder.mapping(*var).is_none_or(|own| *own == mapping);
        let whole = all.as_operand().filter(|own| own.is_whole()).map(|own| own.var);
        let (given, name) = (whole.filter(lies_so), builder.name());
        let var = given.unwrap_or_else(|| builder.program().variable(&name, slice.dtype(), all.elements));
        builder.program().map(var, mapping);
        if given.is_none() {
            let first = builder.program().steps().len();
            overwrite(builder, var, all);
            whole.inspect(|&from| builder.program().steps_since(first, Audited).copy(from, var));
        }
        Self::counting(builder, trips, site, var)
    }

    /// The same for a stack that the loop fills. A trip that does not run leaves zeros.
    pub fn blank(builder: &mut Builder<'_>, trips: Trips, slice: Var) -> Self {
        let (site, mapping) = Self::layout(builder, trips, slice);
        let (name, first) = (builder.name(), builder.program().steps().len());
        let var = builder.program().mapped(&name, slice.dtype(), mapping);
        overwrite(builder, var, Formula::splat(var.dtype(), var.elements(), 0.0));
        if !trips.ends_early {
            // Nothing can read these zeros.
            let clearing = builder.program().steps_since(first, Audited);
            clearing.compute(&[], &[var], |_| Ok(()));
        }
        Self::counting(builder, trips, site, var)
    }

    fn counting(builder: &mut Builder<'_>, trips: Trips, site: Site, var: Var) -> Self {
        let counter = builder.shards("trips so far", DType::I32, &site.tiles, site.tiles.iter().map(|_| 1));
        overwrite(builder, counter, Formula::splat(DType::I32, counter.elements(), 0.0));
        Self {
            var,
            trips,
            site,
            counter,
        }
    }

    fn layout(builder: &mut Builder<'_>, trips: Trips, slice: Var) -> (Site, Mapping) {
        let site = Self::site(builder, trips, slice);
        let [mut shape, mut sizes] = [site.grid.shape, site.grid.sizes];
        (shape[0], sizes[0]) = (trips.count, trips.count);
        let mapping = Mapping::boxes(Cut::new(shape, sizes), site.tiles.clone());
        (site, mapping)
    }

    fn site(builder: &mut Builder<'_>, trips: Trips, slice: Var) -> Site {
        let chip = builder.chip();
        let (elements, size) = (slice.elements(), slice.dtype().size());
        let part = if chip.is_tight { MOST_PILED_IF_TIGHT } else { MOST_PILED };
        let most = elements.div_ceil(chip.tiles()) + chip.target.tile_bytes / part / trips.count / size;
        let lying = builder
            .mapping(slice)
            .and_then(|mapping| Some((mapping.cut()?, mapping.shared_tiles())));
        let suits = |(cut, tiles): &(Cut, std::sync::Arc<[usize]>)| {
            cut.shape()[0] == 1 && cut.box_len() <= most && crate::placement::are_distinct(tiles)
        };
        if let Some((cut, tiles)) = lying.filter(suits) {
            let grid = Grid::new(cut.shape(), cut.sizes(), tiles.len());
            return Site { grid, tiles };
        }
        let shape = [1, 1, 1, elements];
        let count = crate::placement::holders(chip.tiles(), elements * size * trips.count).max(elements.div_ceil(most));
        builder.site(Grid::new(shape, stretches(shape, count), chip.tiles()), &[])
    }

    fn routes(&self, slice: Var) -> [Route; 3] {
        let shape = self.site.grid.shape;
        let mut all_trips = Pattern::own_box(shape);
        all_trips.follows[0] = Follow::Whole(self.trips.count);
        let own_count = Pattern::dense::<AXES>(std::array::from_fn(|axis| {
            (Follow::Piece(axis), self.site.grid.pieces(axis))
        }));
        [
            (self.var, all_trips),
            (slice, Pattern::own_box(shape)),
            (self.counter, own_count),
        ]
        .map(|(var, own)| Route::pattern(var, own))
    }

    /// Within the loop, a variable with the trip's slice.
    pub fn take(&self, builder: &mut Builder<'_>) -> Var {
        let (dtype, elements) = (self.var.dtype(), self.var.elements() / self.trips.count);
        let (slice, _) = builder.result(
            &builder.name(),
            dtype,
            elements,
            Pattern::own_box(self.site.grid.shape),
            &self.site,
        );
        let (stack, counter, trips, first) = (self.var, self.counter, self.trips, builder.program().steps().len());
        let [all, own, count] = self.routes(slice);
        let mut set = builder.step("take slice", &self.site);
        let (all, own, count) = (set.read_bytes(all), set.write_bytes(own), set.update::<i32>(count));
        set.priced(move |meter, own| work(meter, dtype, own.sizes));
        set.run(move |tile| take(trips, tile.write(count), tile.read(all), tile.write(own)));
        builder
            .program()
            .steps_since(first, Audited)
            .compute(&[stack], &[slice, counter], move |whole| {
                take(trips, whole.write(counter), whole.read(stack), whole.write(slice))
            });
        slice
    }

    /// Within the loop, makes a variable the trip's slice.
    pub fn put(&self, builder: &mut Builder<'_>, slice: Var) {
        let (stack, counter, trips, first) = (self.var, self.counter, self.trips, builder.program().steps().len());
        builder.spread(slice, 1);
        let [all, own, count] = self.routes(slice);
        let mut set = builder.step("put slice", &self.site);
        let (all, own, count) = (set.update_bytes(all), set.read_bytes(own), set.update::<i32>(count));
        set.priced(move |meter, own| work(meter, slice.dtype(), own.sizes));
        set.run(move |tile| put(trips, tile.write(count), tile.read(own), tile.write(all)));
        builder
            .program()
            .steps_since(first, Audited)
            .compute(&[slice], &[stack, counter], move |whole| {
                put(trips, whole.write(counter), whole.read(slice), whole.write(stack))
            });
    }
}

fn work(meter: &mut zellige_machine::Meter, dtype: DType, sizes: [usize; AXES]) {
    meter.serial_instructions(COUNT_STEP);
    meter.charge(Operation::Copy, dtype, sizes.iter().product());
}

/// The slice that is due. Each count is the same, and moves on.
fn advance(trips: Trips, counts: &mut [i32]) -> usize {
    let done = counts[0];
    counts.fill(done + 1);
    if trips.is_reversed {
        trips.count - 1 - done as usize
    } else {
        done as usize
    }
}

fn take(trips: Trips, counts: &mut [i32], stack: &[u8], slice: &mut [u8]) -> Result<(), zellige_machine::Fault> {
    slice.copy_from_slice(&stack[advance(trips, counts) * slice.len()..][..slice.len()]);
    Ok(())
}

fn put(trips: Trips, counts: &mut [i32], slice: &[u8], stack: &mut [u8]) -> Result<(), zellige_machine::Fault> {
    stack[advance(trips, counts) * slice.len()..][..slice.len()].copy_from_slice(slice);
    Ok(())
}
