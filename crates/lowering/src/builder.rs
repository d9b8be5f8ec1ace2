//! What a strategy emits its steps through.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use zellige_data::{Audited, Buffer, DType, Numerics, Tensor};
use zellige_machine::{Band, ComputeSet, Follow, Grid, Mapping, OpInfo, Pattern, Phase, Program, Route, Var, cells_in};

use crate::formula::{Operand, Owner, StoredKeys};
use crate::ops::split::Split;
use crate::placement::{self, Placer};
use crate::planning::exchange::{self, Holders, Picking, Transfer};
use crate::planning::{Chip, Cost};

/// Some steps that share a limit on their memory.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Task {
    /// The number of their op in the program.
    op: usize,
    /// An op's gathers can mostly give up memory more cheaply than its other steps.
    is_gather: bool,
}

/// The most bytes of a tile that each task may plan for.
pub type Ceilings = HashMap<Task, usize>;

/// A plan that was emitted.
pub struct Need {
    pub task: Task,
    pub steps: Range<usize>,
    pub bytes: usize,
}

pub struct Builder<'a> {
    chip: Chip<'a>,
    program: Program,
    placer: Placer,
    /// What the live tensors leave free on a tile.
    free: usize,
    ceilings: Ceilings,
    /// A plan follows those that it is made of.
    needs: Vec<Need>,
    is_gathering: bool,
    /// The most that a plan needs beyond its room.
    overdrawn: usize,
    numerics: Numerics,
    /// The node that is being lowered.
    owner: Option<Owner>,
    /// The nodes whose formulas have been stored since the walk last asked.
    stored: Vec<(Owner, Var)>,
    /// Lookups that were carried out, for their later users.
    gathered: HashMap<Operand, Var>,
    /// The keys that have been checked to lie in a band.
    bands: HashMap<StoredKeys, Band>,
    /// The state that the node's value will be given to, if any.
    home: Option<Var>,
    is_rehearsal: bool,
    /// For a variable on another chip, its copies on those that read it.
    received: HashMap<Var, Vec<Var>>,
    /// For the keys, rows and columns of a lookup in a table of weights, the split that its update must have too.
    table_plans: HashMap<[usize; 3], Split>,
    /// The weights that lie as the products of the loops around want them.
    arranged: HashSet<Var>,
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
    pub fn new(chip: Chip<'a>, program: Program, ceilings: Ceilings) -> Self {
        Self {
            program,
            placer: Placer::new(chip.target, chip.is_tight),
            free: chip.room,
            ceilings,
            needs: Vec::new(),
            is_gathering: false,
            overdrawn: 0,
            chip,
            numerics: Numerics::default(),
            owner: None,
            stored: Vec::new(),
            gathered: HashMap::new(),
            bands: HashMap::new(),
            home: None,
            is_rehearsal: false,
            received: HashMap::new(),
            table_plans: HashMap::new(),
            arranged: HashSet::new(),
        }
    }

    pub fn chip(&self) -> &Chip<'a> {
        &self.chip
    }

    /// Plans the next steps for this much free memory on each tile.
    pub fn set_room(&mut self, room: usize) {
        self.free = room;
        let ceiling = self.ceilings.get(&self.task());
        self.chip.room = ceiling.map_or(room, |&ceiling| room.min(ceiling));
    }

    fn task(&self) -> Task {
        Task {
            op: self.owner.as_ref().map_or(0, |owner| owner.op),
            is_gather: self.is_gathering,
        }
    }

    /// Plans and emits a gather, within the room for those.
    pub fn gathering<R>(&mut self, emit: impl FnOnce(&mut Self) -> R) -> R {
        let outer = std::mem::replace(&mut self.is_gathering, true);
        self.set_room(self.free);
        let result = emit(self);
        self.is_gathering = outer;
        self.set_room(self.free);
        result
    }

    /// Plans steps that read or write some variables. If one is in streaming memory they get small buffers: the stream
    /// is what they wait for, and the variable is there to save memory.
    pub fn touching<R>(&mut self, vars: &[Var], steps: impl FnOnce(&mut Self) -> R) -> R {
        const STREAM_BUFFERS_IN_A_TILE: usize = 32;
        let mut all = vars.iter().chain(&self.home);
        if !all.any(|&var| self.mapping(var).is_some_and(Mapping::is_streamed)) {
            return steps(self);
        }
        let free = self.free;
        self.set_room(free.min(self.chip.target.tile_bytes / STREAM_BUFFERS_IN_A_TILE));
        let result = steps(self);
        self.set_room(free);
        result
    }

    pub fn free(&self) -> usize {
        self.free
    }

    pub fn overdrawn(&self) -> usize {
        self.overdrawn
    }

    /// Lets the variables that get their mappings in `emit` lie in boxes, whatever the habit is.
    pub fn in_boxes<R>(&mut self, emit: impl FnOnce(&mut Self) -> R) -> R {
        let habit = std::mem::replace(&mut self.chip.habits.lays_out_in_boxes, true);
        let result = emit(self);
        self.chip.habits.lays_out_in_boxes = habit;
        result
    }

    /// Says that the next formula to be stored will become a state's value, and so had best lie as that does.
    pub fn set_home(&mut self, home: Option<Var>) {
        self.home = home;
    }

    pub fn take_home(&mut self) -> Option<Var> {
        self.home.take().filter(|&home| self.program.mapping(home).is_some())
    }

    pub fn mapping(&self, var: Var) -> Option<&Mapping> {
        self.program.mapping(var)
    }

    pub fn numerics(&self) -> Numerics {
        self.numerics
    }

    /// For the walk, the machine's networks and users' ops, which add their own variables and steps.
    pub fn program(&mut self) -> &mut Program {
        &mut self.program
    }

    pub fn finish(self) -> (Program, Vec<Need>) {
        (self.program, self.needs)
    }

    /// Emits a job's steps, and notes what the planner expects of them.
    pub fn expecting<R>(&mut self, cost: Cost, emit: impl FnOnce(&mut Self) -> R) -> R {
        self.overdrawn = self.overdrawn.max(cost.bytes.saturating_sub(self.free));
        let first = self.program.steps().len();
        let result = emit(self);
        self.program.expect_since(first, cost.cycles);
        if !self.is_rehearsal {
            self.needs.push(Need {
                task: self.task(),
                steps: first..self.program.steps().len(),
                bytes: cost.bytes,
            });
        }
        result
    }

    pub fn start_graph(&mut self, numerics: Numerics) {
        self.numerics = numerics;
        self.gathered.clear();
        self.received.clear();
    }

    /// Puts the next steps and variables on a stage's chip.
    pub fn enter(&mut self, phase: Phase) {
        self.placer.move_to(self.program.stages()[phase.stage].chip);
        self.program.enter(phase);
    }

    /// The mapping that a variable has, on the current stage's chip.
    pub fn mapping_here(&self, var: Var) -> Mapping {
        self.placer.moved_here(self.mapping(var).expect("it lies on some chip"))
    }

    /// The variable, or if it is on another stage's chip, a copy that crosses the links once.
    pub fn on_this_chip(&mut self, var: Var) -> Var {
        let is_here = |&var: &Var| self.program.mapping(var).is_none_or(|mapping| self.placer.has(mapping));
        let copies = self.received.get(&var).into_iter().flatten().copied();
        if let Some(near) = std::iter::once(var).chain(copies).find(is_here) {
            return near;
        }
        let mapping = self.mapping_here(var);
        let name = format!("an operand of {} from another chip", self.name());
        let copy = self.program.mapped(&name, var.dtype(), mapping.clone());
        let mut step = self.step_on("receive over a link", mapping.tiles());
        step.fetch(
            Route::regions(var, mapping.regions()),
            Route::regions(copy, mapping.regions()),
        );
        step.exchange();
        self.received.entry(var).or_default().push(copy);
        copy
    }

    /// Attributes the next steps and variables to a node, and returns the one that they had.
    pub fn work_for(&mut self, owner: Option<Owner>) -> Option<Owner> {
        self.program.attribute_to(owner.as_ref().map_or(0, |owner| owner.op));
        let before = std::mem::replace(&mut self.owner, owner);
        self.set_room(self.free);
        before
    }

    /// The name of the tensor that is being computed.
    pub fn name(&self) -> Rc<str> {
        self.owner.as_ref().map_or("state".into(), |owner| owner.name.clone())
    }

    /// Declares an op, unless the steps are only a rehearsal.
    pub fn op_for(&mut self, op: OpInfo) -> usize {
        if self.is_rehearsal { 0 } else { self.program.add_op(op) }
    }

    /// Emits the body of a loop that runs up to `times`. What is stored or gathered within it is not known outside. With
    /// no trips it is a rehearsal, which leaves only the mappings that it chose.
    pub fn in_loop<R>(&mut self, times: usize, body: impl FnOnce(&mut Self) -> R) -> R {
        let outer = (
            self.stored.len(),
            self.gathered.clone(),
            self.owner.clone(),
            self.free,
            self.is_rehearsal,
        );
        self.is_rehearsal |= times == 0;
        let open = self.program.begin_loop();
        let result = body(self);
        self.program.end_loop(open, times);
        let (stored, gathered, owner, room, is_rehearsal) = outer;
        self.stored.truncate(stored);
        self.gathered = gathered;
        self.is_rehearsal = is_rehearsal;
        self.set_room(room);
        self.work_for(owner);
        result
    }

    pub fn note_plan(&mut self, plan: String) {
        if !self.is_rehearsal {
            self.program.note_plan(plan);
        }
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
        self.gathered.insert(lookup, var);
    }

    /// For a gather that the graph repeats, so as not to keep the first one's rows.
    pub fn forget_gathered(&mut self, lookup: &Operand) {
        self.gathered.remove(lookup);
    }

    pub fn table_plan(&self, sizes: [usize; 3]) -> Option<Split> {
        self.table_plans.get(&sizes).copied()
    }

    pub fn keep_table_plan(&mut self, sizes: [usize; 3], split: Split) {
        self.table_plans.insert(sizes, split);
    }

    pub fn is_arranged(&self, var: Var) -> bool {
        self.arranged.contains(&var)
    }

    pub fn arranged(&mut self) -> &mut HashSet<Var> {
        &mut self.arranged
    }

    pub fn keep_band(&mut self, keys: StoredKeys, band: Option<Band>) {
        self.bands.extend(band.map(|band| (keys, band)));
    }

    /// The band in which keys into a table of this many rows lie, if they do.
    pub fn band_of(&self, keys: StoredKeys, rows: usize) -> Option<Band> {
        self.bands.get(&keys).filter(|band| band.rows() == rows).cloned()
    }

    /// Has the trap for NaN and infinity look at a result.
    pub fn watch(&mut self, var: Var) {
        self.program.watch(var);
    }

    pub fn tensor(&mut self, tensor: &Tensor) -> Var {
        self.program
            .constant(&self.name(), tensor.dtype(), tensor.buffer().clone())
    }

    pub fn constant(&mut self, name: &str, words: &[i32]) -> Var {
        self.program
            .constant(name, DType::I32, Arc::new(Buffer::from_slice(words)))
    }

    /// The next tiles in turn. Past the size of the chip they repeat.
    pub fn tiles(&mut self, count: usize) -> Arc<[usize]> {
        self.placer.take(count)
    }

    /// The tiles that have these numbers on the current stage's chip.
    pub fn own_tiles(&self, numbers: &[usize]) -> Arc<[usize]> {
        let mapping = Mapping::new(numbers.iter().map(|&number| (number, 1)));
        self.placer.moved_here(&mapping).shared_tiles()
    }

    /// Puts a grid where its operands lie, if they lie as it is cut, and otherwise on the next tiles.
    pub fn site(&mut self, grid: Grid, operands: &[Transfer]) -> Site {
        let lying = exchange::anchor(&grid, operands).filter(|tiles| placement::are_distinct(tiles));
        let mut tiles = self.placer.for_step(grid.tiles(), lying);
        let target = self.chip.target;
        let may_pair = lying.is_none() && self.chip.habits.lays_out_in_boxes;
        if let Some(axis) = exchange::paired_axis(target, &grid, None, operands).filter(|_| may_pair) {
            tiles = placement::paired(&tiles, &grid, axis, target.exchange.neighbours);
        }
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

    /// A step whose positions along the first axis are these, for each pair of pieces along the first two.
    pub fn windowed_step(&mut self, name: &str, site: &Site, windows: Arc<[Range<usize>]>) -> ComputeSet<'_> {
        self.program
            .windowed_set(name, site.grid, windows, site.tiles.clone())
            .audited(Audited)
    }

    /// A step with one vertex on each of some tiles.
    pub fn step_on(&mut self, name: &str, tiles: &[usize]) -> ComputeSet<'_> {
        self.program.compute_set(name, tiles).audited(Audited)
    }

    /// For planning: an operand of a variable.
    pub fn reading(&self, var: Var, pattern: Pattern) -> Transfer {
        let mut transfer = self.writing(var.dtype(), var.elements(), pattern);
        if let Some(mapping) = self.program.mapping(var) {
            transfer.holder_count = mapping.tiles().len().max(1);
            transfer.holders = match mapping.cut().filter(|_| self.placer.has(mapping)) {
                _ if mapping.is_streamed() => Holders::Streamed,
                Some(cut) => Holders::Cut(cut, mapping.shared_tiles()),
                None => Holders::Spread,
            };
        }
        transfer
    }

    /// For planning: an operand or result in a variable that does not exist yet.
    pub fn writing(&self, dtype: DType, elements: usize, pattern: Pattern) -> Transfer {
        let bytes = elements * dtype.size();
        let holders = Holders::Free {
            most_each: placement::most_on_a_tile(&self.chip, bytes) / dtype.size(),
            may_lie_in_boxes: self.chip.habits.lays_out_in_boxes,
        };
        Transfer {
            pattern,
            element_size: dtype.size(),
            elements,
            picking: Picking::Direct,
            holders,
            may_pair: self.chip.habits.lays_out_in_boxes,
            holder_count: placement::holders(self.chip.tiles(), bytes),
        }
    }

    /// The route to an operand. A variable without a mapping gets the one that suits the grid best.
    pub fn route(&mut self, var: Var, pattern: Pattern, site: &Site) -> Route {
        if self.program.mapping(var).is_none() {
            let transfer = self.reading(var, pattern);
            // The library's inputs lie in order, with a least number of bytes on each tile.
            let is_free = self.chip.habits.lays_out_in_boxes || self.program.is_computed(var);
            let own = transfer
                .own_cut(&site.grid)
                .filter(|cut| is_free || cut.boxes() <= transfer.holder_count)
                .map(|cut| Mapping::boxes(cut, site.vertex_tiles()));
            let shared = || {
                transfer
                    .shared_cut(&site.grid)
                    .map(|cut| Mapping::boxes(cut, self.placer.take(cut.boxes())))
            };
            match own.or_else(shared) {
                Some(mapping) => self.program.map(var, mapping),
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

    /// Gives a variable the mapping of another with as many elements.
    pub fn map_like(&mut self, var: Var, other: Var) {
        match self
            .program
            .mapping(other)
            .filter(|mapping| !mapping.is_streamed())
            .cloned()
        {
            Some(mapping) => self.program.map(var, mapping),
            None => self.spread(var, 1),
        }
    }

    /// A new variable that is spread evenly.
    pub fn variable(&mut self, name: &str, dtype: DType, elements: usize, width: usize) -> Var {
        let var = self.program.variable(name, dtype, elements);
        self.spread(var, width);
        var
    }

    /// A new variable in streaming memory.
    pub fn streamed(&mut self, name: &str, dtype: DType, elements: usize) -> Var {
        self.program.mapped(name, dtype, Mapping::streamed(elements))
    }

    /// A new variable with a shard on each of some tiles.
    pub fn shards(&mut self, name: &str, dtype: DType, tiles: &[usize], sizes: impl IntoIterator<Item = usize>) -> Var {
        self.program
            .mapped(name, dtype, Mapping::new(tiles.iter().copied().zip(sizes)))
    }

    /// A new variable that a grid fills. It lies where it is written, if it may.
    pub fn result(&mut self, name: &str, dtype: DType, elements: usize, pattern: Pattern, site: &Site) -> (Var, Route) {
        let var = self.program.variable(name, dtype, elements);
        (var, self.route(var, pattern, site))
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
