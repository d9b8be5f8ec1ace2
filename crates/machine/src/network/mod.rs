//! Sorting and routing on static exchanges.
//!
//! A real chip's exchange cannot follow a run-time index. A network gets round that: in each hop a tile orders what it
//! has into slots of a fixed size, and a static exchange carries the slots on. The keys go first and leave a table for
//! each hop, and any number of matrices can then follow those tables.

mod deliver;
mod hop;
mod plan;
mod sort;

use std::ops::Range;
use std::sync::Arc;

use zellige_data::{DType, Region};

pub use deliver::Delivery;
pub use plan::{DeliveryPlan, NetworkCost, SortPlan};
pub use sort::Order;

use crate::{Grid, Mapping, Program, Route, Var};

/// A matrix that is cut into equal runs of rows and into lanes of columns, with each block packed on one tile.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dealt {
    pub(crate) var: Var,
    pub(crate) rows: usize,
    pub(crate) rows_each: usize,
    pub(crate) width: usize,
    pub(crate) columns: usize,
}

/// Where one block of a [`Dealt`] matrix lies.
pub(crate) struct DealtBlock {
    pub rows: Range<usize>,
    pub columns: Range<usize>,
    /// Its elements in the variable.
    pub span: Range<usize>,
}

impl Dealt {
    /// A new variable of `shape`, in blocks of `block`. The blocks take `tiles` in turn, run by run.
    pub fn new(
        program: &mut Program,
        name: &str,
        dtype: DType,
        shape: [usize; 2],
        block: [usize; 2],
        tiles: &[usize],
    ) -> Self {
        let [rows, width] = shape;
        let var = program.variable(name, dtype, rows.saturating_mul(width));
        let dealt = Self {
            var,
            rows,
            rows_each: block[0].max(1),
            width,
            columns: block[1].max(1),
        };
        program.map(
            var,
            Mapping::new(tiles.iter().copied().zip(dealt.blocks().map(|block| block.span.len()))),
        );
        dealt
    }

    /// The variable.
    pub fn var(&self) -> Var {
        self.var
    }

    /// The route that gives each vertex its own block.
    pub fn route(&self) -> Route {
        let region = |block: DealtBlock| Region {
            offset: block.span.start,
            ..Region::dense([block.rows.len(), 1, 1, block.columns.len()])
        };
        Route::regions(self.var, self.blocks().map(region))
    }

    pub(crate) fn runs(&self) -> usize {
        self.rows.div_ceil(self.rows_each)
    }

    pub(crate) fn lanes(&self) -> usize {
        self.width.div_ceil(self.columns)
    }

    pub(crate) fn block(&self, run: usize, lane: usize) -> DealtBlock {
        let rows = piece(run, self.rows_each, self.rows);
        let columns = piece(lane, self.columns, self.width);
        let start = rows.start * self.width + rows.len() * columns.start;
        DealtBlock {
            span: start..start + rows.len() * columns.len(),
            rows,
            columns,
        }
    }

    pub(crate) fn blocks(&self) -> impl Iterator<Item = DealtBlock> + use<> {
        let dealt = *self;
        (0..self.runs()).flat_map(move |run| (0..dealt.lanes()).map(move |lane| dealt.block(run, lane)))
    }
}

/// The `nth` piece of `0..len`, which is empty past the end.
fn piece(nth: usize, size: usize, len: usize) -> Range<usize> {
    len.min(nth * size)..len.min((nth + 1) * size)
}

/// The tiles of a network: each of its nodes has one for each lane of columns.
#[derive(Clone, Debug)]
struct Nodes {
    count: usize,
    lanes: usize,
    /// Node by node.
    tiles: Arc<[usize]>,
}

impl Nodes {
    /// The first tile of each node, which keeps its keys and tables.
    fn leaders(&self) -> Arc<[usize]> {
        self.tiles.iter().copied().step_by(self.lanes).collect()
    }

    /// A new row-major matrix, of which each node has `rows_each` rows, spread over its lanes.
    fn matrix(
        &self,
        program: &mut Program,
        name: &str,
        dtype: DType,
        [rows, width]: [usize; 2],
        rows_each: usize,
    ) -> Var {
        let size = (rows_each * width).div_ceil(self.lanes);
        let mapping = Mapping::even(rows * width, size, self.tiles.len());
        let tiles = self.tiles[..mapping.tiles().len()].into();
        program.mapped(name, dtype, mapping.on(tiles))
    }

    fn grid(&self) -> Grid {
        Grid::new([self.count, 1, 1, self.lanes], [1; 4], self.count * self.lanes)
    }
}
