//! Compute sets: one vertex function, the tiles that run it, and its operands.

use std::collections::HashSet;
use std::marker::PhantomData;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};

use zellige_data::{AXES, Audited, DType, Element};

use crate::estimate::Foresight;
use crate::grid::{Cell, Cells, Ranges, alone, cells_in};
use crate::place::Place;
use crate::route::Part;
use crate::{Fault, Fold, Grid, Mapping, Meter, Pattern, Phase, Program, Route, Step, Table, Tile, Var};

pub(crate) type Vertex = Arc<dyn Fn(&mut Tile<'_>) -> Result<(), Fault> + Send + Sync>;
pub(crate) type Price = Arc<dyn Fn(&mut Meter, Work) + Send + Sync>;

/// The most operands of one vertex.
pub(crate) const MAX_PORTS: usize = 64;

/// What one vertex of a [priced](ComputeSet::priced) step did.
#[derive(Clone, Copy, Debug)]
pub struct Work {
    /// Its positions along each axis.
    pub sizes: [usize; AXES],
    /// It ran in the first trip along the first axis, and so started its lane's part of a fold.
    pub is_first: bool,
    /// What it reported to [`Tile::count`], or 0.
    pub count: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
    Update,
}

/// An operand of every vertex in a set.
#[derive(Clone)]
pub(crate) enum Port {
    Routed(Box<Routed>),
    /// This many bytes that only the vertex sees.
    Scratch(usize),
}

impl Port {
    pub fn scratch(&self) -> Option<usize> {
        if let &Self::Scratch(bytes) = self {
            Some(bytes)
        } else {
            None
        }
    }
}

#[derive(Clone)]
pub(crate) struct Routed {
    pub route: Route,
    pub access: Access,
    /// The element type that the vertex expects, unless it takes bytes.
    pub expected: Option<DType>,
    /// The local operand that the exchange reads or fills directly, in place of a buffer.
    pub through: Option<usize>,
    /// The vertex takes the operand with any strides.
    pub is_viewed: bool,
    /// For some vertex, an exchange carries it. This is known once the program is placed.
    pub moves: bool,
}

impl Routed {
    #[inline]
    pub fn bytes(&self, part: &Part) -> usize {
        part.elements() * self.route.var.dtype().size()
    }
}

#[derive(Clone)]
pub(crate) struct Set {
    /// What its handles carry, so that they are of no use in another set.
    pub id: u32,
    pub name: String,
    pub op: usize,
    pub phase: Phase,
    pub cells: Cells,
    /// The tile of each lane.
    pub tiles: Arc<[usize]>,
    /// The vertices of each superstep, in which no tile repeats.
    pub waves: Vec<Ranges>,
    pub ports: Vec<Port>,
    /// Nothing, for a step that only exchanges.
    pub vertex: Option<Vertex>,
    /// Nothing, if each vertex charges its own meter.
    pub price: Option<Price>,
    /// The price depends on what the vertices count.
    pub counts: bool,
    /// What an estimate takes each to count, unless it has these keys.
    pub expected_count: usize,
    pub foresight: Option<(Var, Foresight)>,
    /// The loop around the step ends after it, if this variable is false.
    pub exit: Option<Var>,
    /// The axes along which vertices may run as one call.
    pub gangs: [bool; AXES],
    /// The port that is folded, and how.
    pub fold: Option<(usize, Fold)>,
    /// A written port, and the read ports whose memory it may take.
    pub overwrites: Option<(usize, Vec<usize>)>,
    /// One of those read ports, which the exchange brings straight to where the result will be.
    pub arrives_in_result: Option<usize>,
    /// Tile memory that each vertex needs besides its operands.
    pub reserved_bytes: usize,
    pub is_audited: bool,
    /// A handle of another set was used to declare this one.
    pub has_foreign_handle: bool,
}

impl Set {
    pub fn routed(&self) -> impl Iterator<Item = (usize, &Routed)> + Clone {
        self.ports.iter().enumerate().filter_map(|(position, port)| match port {
            Port::Routed(routed) => Some((position, &**routed)),
            Port::Scratch(_) => None,
        })
    }

    /// The port at a position that is known to have a route.
    pub fn port(&self, position: usize) -> &Routed {
        match &self.ports[position] {
            Port::Routed(routed) => routed,
            Port::Scratch(_) => unreachable!("the verifier checks what ports refer to"),
        }
    }

    /// Every vertex, superstep by superstep.
    pub fn vertices(&self) -> impl Iterator<Item = Cell> + Clone {
        self.waves.iter().cloned().flat_map(cells_in)
    }

    #[inline]
    pub fn tile(&self, cell: Cell) -> usize {
        self.tiles[self.cells.lane(cell)]
    }

    #[inline]
    pub fn part(&self, port: &Routed, cell: Cell) -> Part {
        port.route.part(&self.cells, &alone(cell))
    }

    pub fn bytes(&self, position: usize, cell: Cell) -> usize {
        match &self.ports[position] {
            Port::Routed(port) => port.bytes(&self.part(port, cell)),
            &Port::Scratch(bytes) => bytes,
        }
    }

    /// Whether an exchange reads or fills this local operand directly.
    pub fn is_exchanged_into(&self, position: usize) -> bool {
        self.routed().any(|(_, port)| port.through == Some(position))
    }

    pub fn writes(&self, var: Var) -> bool {
        self.routed()
            .any(|(_, port)| port.route.var == var && port.access != Access::Read)
    }

    /// Whether only one port names a variable.
    pub fn has_alone(&self, var: Var) -> bool {
        self.routed().filter(|(_, port)| port.route.var == var).count() == 1
    }

    /// Whether vertices may get operands that differ and yet overlap.
    pub fn overlaps(&self, port: &Routed) -> bool {
        let follows_windows = |pattern: &Pattern| self.cells.has_windows() && pattern.follows_axis(0);
        port.route.band.is_some() || port.route.as_pattern().is_some_and(follows_windows)
    }

    /// The bytes of all the operands of some vertices.
    pub fn operand_bytes(&self, wave: &Ranges) -> u64 {
        let of_port = |port: &Routed| match port.route.as_pattern().filter(|_| !self.overlaps(port)) {
            Some(pattern) => {
                let sharing = (0..AXES)
                    .filter(|&axis| !pattern.follows_axis(axis))
                    .map(|axis| wave[axis].len());
                port.bytes(&port.route.part(&self.cells, wave)) * sharing.product::<usize>()
            }
            None => cells_in(wave.clone())
                .map(|cell| port.bytes(&self.part(port, cell)))
                .sum(),
        };
        self.routed().map(|(_, port)| of_port(port) as u64).sum()
    }

    /// The vertices of the first trip along the first axis, which has every lane.
    pub fn all_lanes(&self, wave: &Ranges) -> Ranges {
        let mut lanes = wave.clone();
        lanes[0] = 0..self.cells.grid.lanes[0];
        lanes
    }

    /// Where an operand goes that is not on its vertex's tile.
    pub fn arrival(&self, position: usize) -> Place {
        match &self.overwrites {
            Some((out, _)) if self.arrives_in_result == Some(position) => Place::Through(*out),
            Some(_) | None => Place::Buffer,
        }
    }

    pub fn is_folded(&self, position: usize) -> bool {
        self.fold.as_ref().is_some_and(|(port, _)| *port == position)
    }

    /// The parts of the set's fold, which is 1 without one.
    pub fn folded_lanes(&self) -> usize {
        if self.fold.is_some() {
            self.cells.grid.lanes[0]
        } else {
            1
        }
    }

    /// Whether the parts of a fold are whole after this superstep.
    pub fn ends_fold(&self, wave: &Ranges) -> bool {
        wave[0].end == self.cells.grid.pieces(0)
    }
}

macro_rules! handle {
    ($name:ident $doc:literal) => {
        #[doc = $doc]
        #[derive(Debug)]
        pub struct $name<T> {
            pub(crate) port: usize,
            pub(crate) set: u32,
            element: PhantomData<fn() -> T>,
        }

        impl<T> $name<T> {
            fn new(set: &Set) -> Self {
                Self {
                    port: set.ports.len() - 1,
                    set: set.id,
                    element: PhantomData,
                }
            }
        }

        impl<T> Clone for $name<T> {
            fn clone(&self) -> Self {
                *self
            }
        }

        impl<T> Copy for $name<T> {}

        impl $name<i32> {
            /// The operand as the table of an indexed exchange.
            pub fn table(self) -> Table {
                Table {
                    port: self.port,
                    set: self.set,
                }
            }
        }
    };
}

handle!(In "An operand that a vertex gets from [`Tile::read`].");
handle!(Out "An operand that a vertex gets from [`Tile::write`].");

/// An operand that a vertex gets from [`Tile::view`].
#[derive(Clone, Copy, Debug)]
pub struct Viewed(pub(crate) In<u8>);

/// A step that is being declared: first its operands, then [`run`](Self::run) or [`exchange`](Self::exchange).
#[must_use = "the step is only added by `run` or `exchange`"]
pub struct ComputeSet<'a> {
    program: &'a mut Program,
    set: Set,
}

impl<'a> ComputeSet<'a> {
    pub(crate) fn on_grid(program: &'a mut Program, name: &str, cells: Cells, tiles: Arc<[usize]>) -> Self {
        static NEXT_ID: AtomicU32 = AtomicU32::new(0);
        let is_sound = cells.grid.sizes.iter().chain(&cells.grid.lanes).all(|&count| count > 0);
        let set = Set {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            name: name.into(),
            op: program.current_op,
            phase: program.current_phase,
            waves: if is_sound { cells.waves() } else { Vec::new() },
            cells,
            tiles,
            ports: Vec::new(),
            vertex: None,
            price: None,
            counts: false,
            expected_count: 0,
            foresight: None,
            exit: None,
            gangs: [false; AXES],
            fold: None,
            overwrites: None,
            arrives_in_result: None,
            reserved_bytes: 0,
            is_audited: false,
            has_foreign_handle: false,
        };
        Self { program, set }
    }

    pub(crate) fn on_tiles(program: &'a mut Program, name: &str, tiles: &[usize]) -> Self {
        let grid = Grid::new([tiles.len(), 1, 1, 1], [1; AXES], tiles.len());
        let mut this = Self::on_grid(program, name, Cells::even(grid), tiles.into());
        if tiles.is_sorted_by(|a, b| a < b) {
            return this;
        }
        let waves = &mut this.set.waves;
        waves.clear();
        let mut busy = HashSet::new();
        for (vertex, &tile) in tiles.iter().enumerate() {
            match waves.last_mut() {
                Some(wave) if !busy.contains(&tile) => wave[0].end += 1,
                _ => {
                    waves.push(alone([vertex, 0, 0, 0]));
                    busy.clear();
                }
            }
            busy.insert(tile);
        }
        this
    }

    /// The program that the step will join.
    pub fn program(&mut self) -> &mut Program {
        self.program
    }

    /// The tile of each vertex, or of each lane of a grid.
    pub fn tiles(&self) -> &[usize] {
        &self.set.tiles
    }

    /// The step's grid.
    pub fn grid(&self) -> Grid {
        self.set.cells.grid
    }

    fn connect(&mut self, route: Route, access: Access, expected: Option<DType>) -> &mut Routed {
        self.set.has_foreign_handle |= route.table().is_some_and(|table| table.set != self.set.id);
        self.set.ports.push(Port::Routed(Box::new(Routed {
            route,
            access,
            expected,
            through: None,
            is_viewed: false,
            moves: true,
        })));
        match self.set.ports.last_mut() {
            Some(Port::Routed(port)) => port,
            _ => unreachable!("it has just been added"),
        }
    }

    /// An operand that each vertex reads.
    pub fn read<T: Element>(&mut self, route: Route) -> In<T> {
        self.connect(route, Access::Read, Some(T::DTYPE));
        In::new(&self.set)
    }

    /// An operand that each vertex writes without reading it.
    pub fn write<T: Element>(&mut self, route: Route) -> Out<T> {
        self.connect(route, Access::Write, Some(T::DTYPE));
        Out::new(&self.set)
    }

    /// An operand that each vertex reads and changes.
    pub fn update<T: Element>(&mut self, route: Route) -> Out<T> {
        self.connect(route, Access::Update, Some(T::DTYPE));
        Out::new(&self.set)
    }

    /// As [`read`](Self::read), for any element type.
    pub fn read_bytes(&mut self, route: Route) -> In<u8> {
        self.connect(route, Access::Read, None);
        In::new(&self.set)
    }

    /// As [`write`](Self::write), for any element type.
    pub fn write_bytes(&mut self, route: Route) -> Out<u8> {
        self.connect(route, Access::Write, None);
        Out::new(&self.set)
    }

    /// As [`update`](Self::update), for any element type.
    pub fn update_bytes(&mut self, route: Route) -> Out<u8> {
        self.connect(route, Access::Update, None);
        Out::new(&self.set)
    }

    /// An operand that each vertex reads with any strides, which saves the fast executor a copy.
    pub fn view(&mut self, route: Route) -> Viewed {
        self.connect(route, Access::Read, None).is_viewed = true;
        Viewed(In::new(&self.set))
    }

    /// The only result of a [priced](Self::priced) grid, of which the vertices along the first axis each compute a part.
    /// Its pattern covers the variable, and does not follow that axis. [`Tile::is_first`] says when to start a part.
    pub fn fold(&mut self, route: Route, fold: Fold) -> Out<u8> {
        let out = self.write_bytes(route);
        self.set.fold = Some((out.port, fold));
        out
    }

    /// Working memory of this many elements for each vertex, with arbitrary contents.
    pub fn scratch<T: bytemuck::Pod>(&mut self, elements: usize) -> Out<T> {
        self.set
            .ports
            .push(Port::Scratch(elements.saturating_mul(size_of::<T>())));
        Out::new(&self.set)
    }

    /// Counts working memory that each vertex needs on the chip, and that its function keeps elsewhere on the host.
    pub fn reserve(&mut self, bytes: usize) {
        self.set.reserved_bytes = self.set.reserved_bytes.saturating_add(bytes);
    }

    /// A new variable with a shard of the given size on each vertex's tile, and the route to those shards.
    pub fn own(&mut self, name: &str, dtype: DType, sizes: impl IntoIterator<Item = usize>) -> (Var, Route) {
        let tiles = cells_in(self.set.cells.all()).filter_map(|cell| self.set.tiles.get(self.set.cells.lane(cell)));
        let mapping = Mapping::new(tiles.copied().zip(sizes));
        let var = self.program.mapped(name, dtype, mapping);
        (var, self.program.shards(var))
    }

    /// Has the exchange before the vertices copy `from`, wherever it is, into `to`, which is on their tiles.
    pub fn fetch(&mut self, from: Route, to: Route) {
        let local = self.write_bytes(to.local());
        self.connect(from, Access::Read, None).through = Some(local.port);
    }

    /// Has the exchange after the vertices copy `from`, which is on their tiles, to `to`, wherever it is.
    pub fn send(&mut self, from: Route, to: Route) {
        let local = self.read_bytes(from.local());
        self.connect(to, Access::Write, None).through = Some(local.port);
    }

    /// Prices each vertex from its [`Work`], in place of what it charges to [`Tile::meter`].
    pub fn priced(&mut self, price: impl Fn(&mut Meter, Work) + Send + Sync + 'static) {
        self.set.price = Some(Arc::new(price));
    }

    /// As [`priced`](Self::priced), for vertices that report to [`Tile::count`].
    pub fn priced_by_count(&mut self, price: impl Fn(&mut Meter, Work) + Send + Sync + 'static) {
        self.priced(price);
        self.set.counts = true;
    }

    /// Says what an estimate should take each vertex to count.
    pub fn expects_count(&mut self, count: usize) {
        self.set.expected_count = count;
    }

    /// Says how the counts follow from a whole i32 variable, for an estimate that has it. `foresee` gives one for each
    /// pair of pieces along the first two axes, in row-major order.
    pub fn foresees(&mut self, keys: Var, foresee: impl Fn(&[i32]) -> Vec<u32> + Send + Sync + 'static) {
        self.set.foresight = Some((keys, Arc::new(foresee)));
    }

    /// Says that the function gives the same bits on the union of neighbouring boxes along these axes as on each box.
    /// If the step is priced and all its routes are patterns, the fast executor then runs them as one call: a gang.
    pub fn gangs(&mut self, axes: [bool; AXES]) {
        self.set.gangs = axes;
    }

    /// Says that each element of `out` is written after that element of each of `inputs` was last read. The result
    /// then takes the tile memory of the first of them that lies alike and is not needed again. Failing that, one
    /// that an exchange brings needs no buffer.
    pub fn may_overwrite(&mut self, out: Out<u8>, inputs: &[Viewed]) {
        self.set.has_foreign_handle |= out.set != self.set.id || inputs.iter().any(|input| input.0.set != self.set.id);
        self.set.overwrites = Some((out.port, inputs.iter().map(|input| input.0.port).collect()));
    }

    /// Marks one of zellige's own steps, whose memory the fast executor need not clear first.
    pub fn audited(mut self, _: Audited) -> Self {
        self.set.is_audited = true;
        self
    }

    /// Adds the step, with the function that each vertex runs. It must compute from its operands alone, and
    /// charge its work to [`Tile::meter`] unless the step is priced.
    pub fn run(mut self, vertex: impl Fn(&mut Tile<'_>) -> Result<(), Fault> + Send + Sync + 'static) {
        self.set.vertex = Some(Arc::new(vertex));
        self.exchange();
    }

    /// Adds the step with no compute.
    pub fn exchange(self) {
        if !self.set.cells.grid.shape.contains(&0) {
            self.program.flow.push(Step::Once(self.program.sets.len()));
            self.program.sets.push(self.set);
        }
    }
}
