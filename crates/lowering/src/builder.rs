//! What a strategy emits its steps through.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use zellige_data::{Audited, Buffer, DType, Numerics};
use zellige_machine::{ComputeSet, Follow, Grid, Mapping, Pattern, Program, Route, Var, cells_in};

use crate::formula::{Operand, Owner};
use crate::placement::{self, Placer};
use crate::planning::Chip;
use crate::planning::exchange::{self, Holders, Picking, Transfer};

pub struct Builder<'a> {
    chip: Chip<'a>,
    program: Program,
    placer: Placer,
    numerics: Numerics,
    /// The node that is being lowered.
    owner: Option<Owner>,
    /// The nodes whose formulas have been stored since the walk last asked.
    stored: Vec<(Owner, Var)>,
    /// Lookups that were carried out, for their later users.
    gathered: HashMap<Operand, Var>,
}

/// A grid with its tiles.
#[derive(Clone)]
pub struct Site {
    pub grid: Grid,
    pub tiles: Arc<[usize]>,
}

impl Site {
    /// The tile of each vertex, in row-major order.
    pub fn vertex_tiles(&self) -> Arc<[usize]> {
        let grid = &self.grid;
        if grid.supersteps() == 1 {
            return self.tiles.clone();
        }
        let lane =
            |cell: [usize; 4]| (0..4).fold(0, |lane, axis| lane * grid.lanes[axis] + cell[axis] % grid.lanes[axis]);
        cells_in(std::array::from_fn(|axis| 0..grid.pieces(axis)))
            .map(|cell| self.tiles[lane(cell)])
            .collect()
    }
}

impl<'a> Builder<'a> {
    pub fn new(chip: Chip<'a>) -> Self {
        Self {
            program: Program::new(chip.target.clone()),
            placer: Placer::new(chip.target),
            chip,
            numerics: Numerics::default(),
            owner: None,
            stored: Vec::new(),
            gathered: HashMap::new(),
        }
    }

    pub fn chip(&self) -> &Chip<'a> {
        &self.chip
    }

    pub fn numerics(&self) -> Numerics {
        self.numerics
    }

    /// For the walk, the machine's networks and users' ops, which add their own variables and steps.
    pub fn program(&mut self) -> &mut Program {
        &mut self.program
    }

    pub fn finish(self) -> Program {
        self.program
    }

    pub fn start_graph(&mut self, numerics: Numerics) {
        self.numerics = numerics;
        self.gathered.clear();
    }

    /// Attributes the next steps and variables to a node, and returns the one that they had.
    pub fn work_for(&mut self, owner: Option<Owner>) -> Option<Owner> {
        self.program.attribute_to(owner.as_ref().map_or(0, |owner| owner.op));
        std::mem::replace(&mut self.owner, owner)
    }

    /// The name of the tensor that is being computed.
    pub fn name(&self) -> Rc<str> {
        self.owner.as_ref().map_or("state".into(), |owner| owner.name.clone())
    }

    pub fn note_plan(&mut self, plan: String) {
        self.program.note_plan(plan);
    }

    pub fn note_stored(&mut self, owner: Owner, var: Var) {
        self.stored.push((owner, var));
    }

    pub fn take_stored(&mut self) -> Vec<(Owner, Var)> {
        std::mem::take(&mut self.stored)
    }

    pub fn gathered(&self, lookup: &Operand) -> Option<Var> {
        self.gathered.get(lookup).copied()
    }

    pub fn keep_gathered(&mut self, lookup: Operand, var: Var) {
        if self.chip.is_roomy {
            self.gathered.insert(lookup, var);
        }
    }

    /// Has the trap for NaN and infinity look at a result.
    pub fn watch(&mut self, var: Var) {
        self.program.watch(var);
    }

    pub fn constant(&mut self, name: &str, words: &[i32]) -> Var {
        self.program
            .constant(name, DType::I32, Arc::new(Buffer::from_slice(words)))
    }

    /// The next tiles in turn. Past the size of the chip they repeat.
    pub fn tiles(&mut self, count: usize) -> Arc<[usize]> {
        self.placer.take(count)
    }

    /// Puts a grid where its operands lie, if they lie as it is cut, and otherwise on the next tiles.
    pub fn site(&mut self, grid: Grid, operands: &[Transfer]) -> Site {
        let tiles = match exchange::anchor(&grid, operands).filter(|tiles| placement::are_distinct(tiles)) {
            Some(tiles) => self.placer.stay(tiles),
            None => self.placer.take(grid.tiles()),
        };
        Site { grid, tiles }
    }

    pub fn step(&mut self, name: &str, site: &Site) -> ComputeSet<'_> {
        self.program
            .grid_set(name, site.grid, site.tiles.clone())
            .audited(Audited)
    }

    /// A step whose grid counts pieces along its first axis, which start at `bounds`.
    pub fn uneven_step(&mut self, name: &str, site: &Site, bounds: Arc<[usize]>) -> ComputeSet<'_> {
        self.program
            .uneven_set(name, site.grid, bounds, site.tiles.clone())
            .audited(Audited)
    }

    /// A step with one vertex on each of some tiles.
    pub fn step_on(&mut self, name: &str, tiles: &[usize]) -> ComputeSet<'_> {
        self.program.compute_set(name, tiles).audited(Audited)
    }

    pub fn repeat(&mut self, times: usize, body: impl FnOnce(&mut Program)) {
        self.program.repeat(times, body);
    }

    /// For planning: an operand of a variable.
    pub fn reading(&self, var: Var, pattern: Pattern) -> Transfer {
        let mut transfer = self.writing(var.dtype(), var.elements(), pattern);
        if let Some(mapping) = self.program.mapping(var) {
            let even = mapping.shard_size().map(|size| (mapping.shared_tiles(), size));
            transfer.holders = Holders {
                count: mapping.tiles().len().max(1),
                even,
                is_free: false,
            };
        }
        transfer
    }

    /// For planning: an operand or result in a variable that does not exist yet.
    pub fn writing(&self, dtype: DType, elements: usize, pattern: Pattern) -> Transfer {
        let count = placement::holders(self.chip.tiles(), elements * dtype.size());
        let holders = Holders {
            count,
            even: None,
            is_free: true,
        };
        Transfer {
            pattern,
            element_size: dtype.size(),
            elements,
            picking: Picking::Direct,
            holders,
        }
    }

    /// The route to an operand. A variable without a mapping gets an even one, which suits the grid if any does.
    pub fn route(&mut self, var: Var, pattern: Pattern, site: &Site) -> Route {
        if self.program.mapping(var).is_none() {
            match self
                .reading(var, pattern)
                .even_size(&site.grid)
                .filter(|_| !self.chip.follows_library())
            {
                Some(size) => self.program.map(
                    var,
                    Mapping::even(var.elements(), size, site.tiles.len()).on(site.tiles.clone()),
                ),
                None => self.spread(var, row_width(&pattern)),
            }
        }
        Route::pattern(var, pattern)
    }

    /// Gives a variable an even mapping, unless it has one.
    pub fn spread(&mut self, var: Var, width: usize) {
        if self.program.mapping(var).is_none() {
            let mapping = self.placer.spread(var, width);
            self.program.map(var, mapping);
        }
    }

    /// A new variable that is spread evenly.
    pub fn variable(&mut self, name: &str, dtype: DType, elements: usize, width: usize) -> Var {
        let var = self.program.variable(name, dtype, elements);
        self.spread(var, width);
        var
    }

    /// A new variable with a shard on each of some tiles.
    pub fn shards(&mut self, name: &str, dtype: DType, tiles: &[usize], sizes: impl IntoIterator<Item = usize>) -> Var {
        self.program
            .mapped(name, dtype, Mapping::new(tiles.iter().copied().zip(sizes)))
    }

    /// A new variable that a grid fills. It lies where it is written, if its order allows.
    pub fn result(&mut self, name: &str, dtype: DType, elements: usize, pattern: Pattern, site: &Site) -> (Var, Route) {
        let transfer = self.writing(dtype, elements, pattern);
        let var = if let Some(size) = transfer.even_size(&site.grid) {
            self.program.mapped(
                name,
                dtype,
                Mapping::even(elements, size, site.tiles.len()).on(site.tiles.clone()),
            )
        } else if transfer.is_in_order(&site.grid) {
            let size = |positions: zellige_machine::Ranges| {
                let along = |follow: &Follow| match *follow {
                    Follow::Axis(axis) => positions[axis].len(),
                    Follow::Piece(_) => 1,
                    Follow::Whole(len) => len,
                };
                pattern.follows.iter().map(along).product()
            };
            self.shards(name, dtype, &site.vertex_tiles(), site.grid.boxes().map(size))
        } else {
            self.variable(name, dtype, elements, row_width(&pattern))
        };
        (var, Route::pattern(var, pattern))
    }
}

/// The elements between the rows of an operand.
fn row_width(pattern: &Pattern) -> usize {
    let varying = pattern
        .follows
        .iter()
        .zip(pattern.strides)
        .filter(|(follow, _)| **follow != Follow::Whole(1));
    varying
        .map(|(_, stride)| stride.unsigned_abs())
        .filter(|&stride| stride > 1)
        .min()
        .unwrap_or(1)
}
