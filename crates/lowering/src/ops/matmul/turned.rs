//! A loop's transposed weights, laid out so that no trip has to bring them.
//!
//! Their boxes run through the shared axis first, and a grid's vertices run through the columns first. So the two have
//! the same tiles in another order.

use std::sync::Arc;

use zellige_machine::{Cut, Grid, Mapping, Var};

use super::{BATCH, COLUMNS, Factor, SHARED};
use crate::builder::{Builder, Site};

pub struct Turned {
    var: Var,
    grid: Grid,
    cut: Cut,
    /// Those of the boxes, if the weights have any yet.
    tiles: Option<Arc<[usize]>>,
}

/// The tiles of a matrix with this many rows, column by column.
fn transposed(tiles: &[usize], rows: usize) -> Arc<[usize]> {
    let columns = tiles.len() / rows;
    (0..tiles.len())
        .map(|nth| tiles[nth % rows * columns + nth / rows])
        .collect()
}

impl Turned {
    /// There is none unless each vertex of the grid can hold its own block of the right factor.
    pub fn of(builder: &Builder<'_>, right: &Factor, grid: &Grid) -> Option<Self> {
        if !right.is_transposed || !builder.is_arranged(right.var) || grid.shape[BATCH] > 1 || grid.supersteps() > 1 {
            return None;
        }
        let (mut turned, mut pattern) = (*grid, right.pattern);
        for along in [&mut turned.shape, &mut turned.sizes, &mut turned.lanes] {
            along.swap(SHARED, COLUMNS);
        }
        pattern.follows.swap(2, 3);
        let transfer = builder.reading(right.var, pattern);
        let tiles = transfer.anchor(&turned).cloned();
        let cut = match tiles {
            Some(_) => builder.mapping(right.var)?.cut()?,
            None => transfer.own_cut(&turned)?,
        };
        Some(Self {
            var: right.var,
            grid: *grid,
            cut,
            tiles,
        })
    }

    pub fn site(self, builder: &mut Builder<'_>) -> Site {
        let Self { var, grid, cut, tiles } = self;
        if let Some(tiles) = tiles {
            let tiles = transposed(&tiles, grid.lanes[COLUMNS]);
            return Site { grid, tiles };
        }
        let site = builder.site(grid, &[]);
        let mapping = Mapping::boxes(cut, transposed(&site.tiles, grid.lanes[SHARED]));
        builder.program().map(var, mapping);
        site
    }
}
