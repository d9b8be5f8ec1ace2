//! Compute sets: one vertex function, the tiles that run it, and its operands.

use std::collections::HashSet;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::Arc;

use zellige_data::{DType, Element};

use crate::{Fault, Mapping, Program, Route, Step, Table, Tile, Var};

pub(crate) type Vertex = Arc<dyn Fn(&mut Tile<'_>) -> Result<(), Fault> + Send + Sync>;

/// The most operands of one vertex.
pub(crate) const MAX_PORTS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Access {
    Read,
    Write,
    Update,
}

/// An operand of every vertex in a set.
#[derive(Clone, Debug)]
pub(crate) enum Port {
    Routed(Routed),
    /// This many bytes that only the vertex sees.
    Scratch(usize),
}

impl Port {
    pub fn bytes(&self, vertex: usize) -> usize {
        match self {
            Self::Routed(routed) => routed.bytes(vertex),
            &Self::Scratch(bytes) => bytes,
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Routed {
    pub route: Route,
    pub access: Access,
    /// The element type that the vertex expects, unless it takes bytes.
    pub expected: Option<DType>,
    /// The local operand that the exchange reads or fills directly, in place of a buffer.
    pub through: Option<usize>,
}

impl Routed {
    pub fn bytes(&self, vertex: usize) -> usize {
        self.route.blocks[vertex].elements() * self.route.var.dtype().size()
    }
}

#[derive(Clone)]
pub(crate) struct Set {
    pub name: String,
    pub op: usize,
    pub tiles: Vec<usize>,
    /// The vertices of each superstep, in which no tile repeats.
    pub waves: Vec<Range<usize>>,
    pub ports: Vec<Port>,
    /// Nothing, for a step that only exchanges.
    pub vertex: Option<Vertex>,
}

impl Set {
    pub fn routed(&self) -> impl Iterator<Item = (usize, &Routed)> + Clone {
        self.ports.iter().enumerate().filter_map(|(position, port)| match port {
            Port::Routed(routed) => Some((position, routed)),
            Port::Scratch(_) => None,
        })
    }

    /// Whether an exchange reads or fills this local operand directly.
    pub fn is_exchanged_into(&self, position: usize) -> bool {
        self.routed().any(|(_, port)| port.through == Some(position))
    }

    pub fn writes(&self, var: Var) -> bool {
        self.routed()
            .any(|(_, port)| port.route.var == var && port.access != Access::Read)
    }
}

macro_rules! handle {
    ($name:ident $doc:literal) => {
        #[doc = $doc]
        #[derive(Debug)]
        pub struct $name<T>(pub(crate) usize, PhantomData<fn() -> T>);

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
                    port: self.0,
                    stride: 1,
                    is_permutation: false,
                    trims: false,
                }
            }
        }
    };
}
handle!(In "An operand that a vertex gets from [`Tile::read`].");
handle!(Out "An operand that a vertex gets from [`Tile::write`].");

/// A step that is being declared: first its operands, then [`run`](Self::run) or [`exchange`](Self::exchange).
#[must_use = "the step is only added by `run` or `exchange`"]
pub struct ComputeSet<'a> {
    program: &'a mut Program,
    set: Set,
}

impl<'a> ComputeSet<'a> {
    pub(crate) fn new(program: &'a mut Program, name: &str, tiles: &[usize]) -> Self {
        let mut waves: Vec<Range<usize>> = Vec::new();
        let mut busy = HashSet::new();
        for (vertex, &tile) in tiles.iter().enumerate() {
            if waves.is_empty() || !busy.insert(tile) {
                waves.push(vertex..vertex);
                busy = HashSet::from([tile]);
            }
            waves.last_mut().into_iter().for_each(|wave| wave.end += 1);
        }
        let set = Set {
            name: name.into(),
            op: program.current_op,
            tiles: tiles.to_vec(),
            waves,
            ports: Vec::new(),
            vertex: None,
        };
        Self { program, set }
    }

    /// The program that the step will join.
    pub fn program(&mut self) -> &mut Program {
        self.program
    }

    /// The tile of each vertex.
    pub fn tiles(&self) -> &[usize] {
        &self.set.tiles
    }

    fn connect(&mut self, route: Route, access: Access, expected: Option<DType>, through: Option<usize>) -> usize {
        self.set.ports.push(Port::Routed(Routed {
            route,
            access,
            expected,
            through,
        }));
        self.set.ports.len() - 1
    }

    /// An operand that each vertex reads.
    pub fn read<T: Element>(&mut self, route: Route) -> In<T> {
        In(self.connect(route, Access::Read, Some(T::DTYPE), None), PhantomData)
    }

    /// An operand that each vertex writes without reading it.
    pub fn write<T: Element>(&mut self, route: Route) -> Out<T> {
        Out(self.connect(route, Access::Write, Some(T::DTYPE), None), PhantomData)
    }

    /// An operand that each vertex reads and changes.
    pub fn update<T: Element>(&mut self, route: Route) -> Out<T> {
        Out(self.connect(route, Access::Update, Some(T::DTYPE), None), PhantomData)
    }

    /// As [`read`](Self::read), for any element type.
    pub fn read_bytes(&mut self, route: Route) -> In<u8> {
        In(self.connect(route, Access::Read, None, None), PhantomData)
    }

    /// As [`write`](Self::write), for any element type.
    pub fn write_bytes(&mut self, route: Route) -> Out<u8> {
        Out(self.connect(route, Access::Write, None, None), PhantomData)
    }

    /// As [`update`](Self::update), for any element type.
    pub fn update_bytes(&mut self, route: Route) -> Out<u8> {
        Out(self.connect(route, Access::Update, None, None), PhantomData)
    }

    /// Working memory of this many elements for each vertex, with arbitrary contents.
    pub fn scratch<T: bytemuck::Pod>(&mut self, elements: usize) -> Out<T> {
        self.set
            .ports
            .push(Port::Scratch(elements.saturating_mul(size_of::<T>())));
        Out(self.set.ports.len() - 1, PhantomData)
    }

    /// A new variable with a shard of the given size on each vertex's tile, and the route to those shards.
    pub fn own(&mut self, name: &str, dtype: DType, sizes: impl IntoIterator<Item = usize>) -> (Var, Route) {
        let var = self
            .program
            .mapped(name, dtype, Mapping::new(self.set.tiles.iter().copied().zip(sizes)));
        (var, self.program.shards(var))
    }

    /// Has the exchange before the vertices copy `from`, wherever it is, into `to`, which is on their tiles.
    pub fn fetch(&mut self, from: Route, to: Route) {
        let local = self.connect(to.local(), Access::Write, None, None);
        self.connect(from, Access::Read, None, Some(local));
    }

    /// Has the exchange after the vertices copy `from`, which is on their tiles, to `to`, wherever it is.
    pub fn send(&mut self, from: Route, to: Route) {
        let local = self.connect(from.local(), Access::Read, None, None);
        self.connect(to, Access::Write, None, Some(local));
    }

    /// Adds the step, with the function that each vertex runs. It must compute from its operands alone, and
    /// charge its work to [`Tile::meter`].
    pub fn run(mut self, vertex: impl Fn(&mut Tile<'_>) -> Result<(), Fault> + Send + Sync + 'static) {
        self.set.vertex = Some(Arc::new(vertex));
        self.exchange();
    }

    /// Adds the step with no compute.
    pub fn exchange(self) {
        if !self.set.tiles.is_empty() {
            self.program.flow.push(Step::Once(self.program.sets.len()));
            self.program.sets.push(self.set);
        }
    }
}
