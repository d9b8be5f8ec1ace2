//! Estimates the exchanges that bring a grid its operands, or take its results away.

use std::sync::Arc;

use zellige_data::{AXES, Region};
use zellige_machine::{Follow, Grid, Pattern, Target};

/// How the rows of an operand are found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Picking {
    Direct,
    Listed,
    Indexed,
}

/// Where a variable lies, or would if nothing asked for more.
#[derive(Clone, Debug)]
pub struct Holders {
    pub count: usize,
    /// Its tiles and the elements on each, if it has an even mapping already.
    pub even: Option<(Arc<[usize]>, usize)>,
    /// It has no mapping yet, and can take the one that suits its first user.
    pub is_free: bool,
}

/// One operand or result of every vertex of a grid.
#[derive(Clone, Debug)]
pub struct Transfer {
    pub pattern: Pattern,
    pub element_size: usize,
    /// The elements of its variable.
    pub elements: usize,
    pub picking: Picking,
    pub holders: Holders,
}

impl Transfer {
    /// The first vertex's operand.
    fn block(&self, sizes: &[usize; AXES]) -> Region {
        let shape = self.pattern.follows.map(|follow| match follow {
            Follow::Axis(axis) => sizes[axis],
            Follow::Piece(_) => 1,
            Follow::Whole(len) => len,
        });
        Region {
            offset: 0,
            shape,
            strides: self.pattern.strides,
        }
    }

    pub fn block_bytes(&self, grid: &Grid) -> usize {
        self.block(&grid.sizes).len() * self.element_size
    }

    /// The cycles in which a holder sends or receives all that it has of the operand.
    pub fn holder_cycles(&self, target: &Target, grid: &Grid) -> f64 {
        let block = self.block(&grid.sizes);
        let held = self.union(grid).len().min(self.elements).div_ceil(self.holders.count);
        if self.picking == Picking::Direct && block.span().is_some() {
            return target.transfer_cycles(held * self.element_size, 0);
        }
        let row = if self.picking == Picking::Direct {
            block
        } else {
            block.narrowed(0, 0..1)
        }
        .simplified();
        let piece = if row.strides[AXES - 1] == 1 {
            row.shape[AXES - 1].max(1)
        } else {
            1
        };
        target.transfer_cycles(held * self.element_size, held.div_ceil(piece))
    }

    fn union(&self, grid: &Grid) -> Region {
        let shape = self.pattern.follows.map(|follow| match follow {
            Follow::Axis(axis) => grid.shape[axis],
            Follow::Piece(axis) => grid.pieces(axis),
            Follow::Whole(len) => len,
        });
        Region {
            offset: self.pattern.offset,
            shape,
            strides: self.pattern.strides,
        }
    }

    fn follows(&self, axis: usize) -> bool {
        self.pattern
            .follows
            .iter()
            .any(|&follow| follow == Follow::Axis(axis) || follow == Follow::Piece(axis))
    }

    /// Whether the vertices, in order, take the whole variable in order, each its own stretch.
    pub fn is_in_order(&self, grid: &Grid) -> bool {
        let axes = self.pattern.follows.iter().filter_map(|&follow| match follow {
            Follow::Axis(axis) | Follow::Piece(axis) => Some(axis).filter(|&axis| grid.pieces(axis) > 1),
            Follow::Whole(_) => None,
        });
        self.picking == Picking::Direct
            && self.block(&grid.sizes).span().is_some()
            && (0..AXES).all(|axis| grid.pieces(axis) == 1 || self.follows(axis))
            && self.union(grid).span() == Some(0..self.elements)
            && axes.is_sorted()
    }

    /// The size of every vertex's stretch but the last, if they are in order and equal.
    pub fn even_size(&self, grid: &Grid) -> Option<usize> {
        let size = self.block(&grid.sizes).len();
        // Only the last vertex of all may be short.
        let mut later_cuts = (0..AXES).skip_while(|&axis| grid.pieces(axis) == 1).skip(1);
        let are_equal = later_cuts.all(|axis| {
            grid.shape[axis].is_multiple_of(grid.sizes[axis]) || !self.pattern.follows.contains(&Follow::Axis(axis))
        });
        (grid.supersteps() == 1 && are_equal && self.is_in_order(grid)).then_some(size)
    }

    /// The tiles on which the grid would find the operand in place, if it has any yet.
    pub fn anchor(&self, grid: &Grid) -> Option<&Arc<[usize]>> {
        let (tiles, size) = self.holders.even.as_ref()?;
        (tiles.len() == grid.vertices() && self.even_size(grid) == Some(*size)).then_some(tiles)
    }
}

/// The tiles that suit the largest operand that lies as the grid is cut.
pub fn anchor<'t>(grid: &Grid, transfers: &'t [Transfer]) -> Option<&'t Arc<[usize]>> {
    let anchored = transfers
        .iter()
        .filter_map(|transfer| Some((transfer.anchor(grid)?, transfer.elements * transfer.element_size)));
    anchored
        .min_by_key(|&(_, bytes)| std::cmp::Reverse(bytes))
        .map(|(tiles, _)| tiles)
}

/// What some transfers take.
#[derive(Clone, Copy, Debug, Default)]
pub struct Exchange {
    /// Over all supersteps.
    pub cycles: f64,
    /// The buffers on each vertex's tile.
    pub bytes: usize,
}

pub fn estimate(target: &Target, grid: &Grid, transfers: &[Transfer]) -> Exchange {
    let anchor = anchor(grid, transfers).map(|tiles| tiles[0]);
    let supersteps = grid.supersteps();
    let neighbours_differ_by = (0..AXES).rfind(|&axis| grid.lanes[axis] > 1);
    let mut exchange = Exchange::default();
    let mut near = 0.0;
    let mut far = 0.0;
    let mut static_exchanges = 0;
    let mut indexed = 0.0;
    for transfer in transfers {
        let is_local = match transfer.holders.is_free {
            true => transfer.even_size(grid).is_some(),
            false => transfer.anchor(grid).is_some_and(|tiles| Some(tiles[0]) == anchor),
        };
        let block = transfer.block(&grid.sizes);
        let bytes = block.len() * transfer.element_size;
        if is_local {
            // A variable that will be mapped to suit the grid must not pile up on its tiles.
            let even = (transfer.elements * transfer.element_size).div_ceil(target.tiles);
            exchange.bytes += if transfer.holders.is_free {
                bytes.saturating_sub(2 * even)
            } else {
                0
            };
            continue;
        }
        exchange.bytes += bytes;
        let times = if transfer.follows(0) {
            supersteps
        } else {
            supersteps / grid.trips(0)
        };
        if transfer.picking == Picking::Indexed {
            let rows = block.shape[0];
            indexed += times as f64
                * (target.indexed_exchange_cycles(rows, bytes / rows.max(1)) - target.exchange_cycles(0, 0));
            continue;
        }
        let is_multicast_to_pairs = neighbours_differ_by.is_some_and(|axis| !transfer.follows(axis));
        near += times as f64 * target.transfer_cycles(if is_multicast_to_pairs { bytes / 2 } else { bytes }, 0);
        static_exchanges = static_exchanges.max(times);

        // In each trip along the first axis, some holder sends all that it has.
        let again = (0..AXES)
            .filter(|&axis| transfer.follows(axis) == (axis == 0))
            .map(|axis| grid.trips(axis))
            .product::<usize>();
        far += again as f64 * transfer.holder_cycles(target, grid);
    }
    let starts = static_exchanges + if indexed > 0.0 { supersteps } else { 0 };
    exchange.cycles = near.max(far) + indexed + starts as f64 * target.exchange_cycles(0, 0);
    exchange
}
