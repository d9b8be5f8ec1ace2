//! How a step's work is cut into vertices, and those into supersteps.

use std::ops::Range;
use std::sync::Arc;

use zellige_data::AXES;

use crate::band::hull;

/// A range along each axis: of a domain's positions, or of a grid's pieces.
pub type Ranges = [Range<usize>; AXES];

/// The piece along each axis that one vertex takes.
pub type Cell = [usize; AXES];

/// A box of work, cut into one smaller box for each vertex.
///
/// Along each axis, `lanes` pieces run side by side. The others follow on the same tiles in later supersteps, as the
/// trips of a loop, so the program's size does not depend on how many there are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    /// The positions along each axis.
    pub shape: [usize; AXES],
    /// The positions in each piece but the last.
    pub sizes: [usize; AXES],
    /// The pieces that run side by side.
    pub lanes: [usize; AXES],
}

impl Grid {
    /// Cuts `shape` into boxes of `sizes`, of which up to `tiles` run at once. The last axes get their lanes first.
    pub fn new(shape: [usize; AXES], sizes: [usize; AXES], tiles: usize) -> Self {
        let sizes = std::array::from_fn(|axis| sizes[axis].min(shape[axis]).max(1));
        let mut grid = Self {
            shape,
            sizes,
            lanes: [1; AXES],
        };
        let mut room = tiles.max(1);
        for axis in (0..AXES).rev() {
            grid = grid.with_lanes(axis, room);
            room /= grid.lanes[axis];
        }
        grid
    }

    /// The same grid with at most this many lanes along an axis, and no more than its trips need.
    pub fn with_lanes(mut self, axis: usize, most: usize) -> Self {
        let pieces = self.pieces(axis).max(1);
        self.lanes[axis] = pieces.div_ceil(pieces.div_ceil(most.max(1)));
        self
    }

    /// The pieces along an axis.
    pub fn pieces(&self, axis: usize) -> usize {
        self.shape[axis].div_ceil(self.sizes[axis])
    }

    /// The trips along an axis.
    pub fn trips(&self, axis: usize) -> usize {
        self.pieces(axis).div_ceil(self.lanes[axis])
    }

    /// The vertices of all supersteps.
    pub fn vertices(&self) -> usize {
        (0..AXES).map(|axis| self.pieces(axis)).product()
    }

    /// The tiles that the grid needs.
    pub fn tiles(&self) -> usize {
        self.lanes.iter().product()
    }

    /// The supersteps that the grid takes.
    pub fn supersteps(&self) -> usize {
        (0..AXES).map(|axis| self.trips(axis)).product()
    }

    /// Whether each vertex's box is one stretch of the row-major domain.
    pub fn is_in_order(&self) -> bool {
        let last_cut = (0..AXES)
            .rfind(|&axis| self.sizes[axis] < self.shape[axis])
            .unwrap_or(0);
        self.sizes[..last_cut].iter().all(|&size| size == 1)
    }

    /// The positions that each vertex takes, in row-major order of the vertices.
    pub fn boxes(&self) -> impl Iterator<Item = Ranges> + use<> {
        let cells = Cells::even(*self);
        cells_in(cells.all()).map(move |cell| cells.positions(&alone(cell)))
    }
}

/// How a grid's first axis is cut.
#[derive(Clone, Debug)]
pub(crate) enum FirstAxis {
    Even,
    /// Where each piece starts, and where the last ends. The grid's own first axis counts pieces.
    Uneven(Arc<[usize]>),
    /// The positions for each pair of pieces along the first two axes. They may overlap.
    Windows(Arc<[Range<usize>]>),
}

/// A grid, whose first axis may be cut unevenly.
#[derive(Clone, Debug)]
pub(crate) struct Cells {
    pub grid: Grid,
    pub first_axis: FirstAxis,
}

impl Cells {
    pub fn even(grid: Grid) -> Self {
        Self {
            grid,
            first_axis: FirstAxis::Even,
        }
    }

    pub fn is_even(&self) -> bool {
        matches!(self.first_axis, FirstAxis::Even)
    }

    pub fn has_windows(&self) -> bool {
        matches!(self.first_axis, FirstAxis::Windows(_))
    }

    pub fn all(&self) -> Ranges {
        std::array::from_fn(|axis| 0..self.grid.pieces(axis))
    }

    #[inline]
    pub fn along(&self, axis: usize, pieces: &Ranges) -> Range<usize> {
        let (own, size) = (&pieces[axis], self.grid.sizes[axis]);
        match &self.first_axis {
            FirstAxis::Uneven(bounds) if axis == 0 => bounds[own.start]..bounds[own.end],
            FirstAxis::Windows(windows) if axis == 0 => {
                let lines = own.clone().map(|piece| &windows[piece * self.grid.pieces(1)..]);
                hull(lines.flat_map(|line| line[pieces[1].clone()].iter().cloned()))
            }
            _ => own.start * size..self.grid.shape[axis].min(own.end * size),
        }
    }

    #[inline]
    pub fn positions(&self, pieces: &Ranges) -> Ranges {
        std::array::from_fn(|axis| self.along(axis, pieces))
    }

    /// The positions of a piece along the first axis. `pair` numbers it together with one along the second.
    #[inline]
    pub fn first_size(&self, piece: usize, pair: usize) -> usize {
        match &self.first_axis {
            FirstAxis::Uneven(bounds) => bounds[piece + 1] - bounds[piece],
            FirstAxis::Windows(windows) => windows[pair].len(),
            FirstAxis::Even => self.grid.sizes[0].min(self.grid.shape[0] - piece * self.grid.sizes[0]),
        }
    }

    /// A vertex's position among all of its step's.
    #[inline]
    pub fn number(&self, cell: Cell) -> usize {
        (1..AXES).fold(cell[0], |number, axis| number * self.grid.pieces(axis) + cell[axis])
    }

    /// A vertex's position among the tiles of its step.
    #[inline]
    pub fn lane(&self, cell: Cell) -> usize {
        let lane_along = |axis: usize| match self.grid.lanes[axis] {
            lanes if cell[axis] < lanes => cell[axis],
            lanes => cell[axis] % lanes,
        };
        (0..AXES).fold(0, |lane, axis| lane * self.grid.lanes[axis] + lane_along(axis))
    }

    /// The vertices of each superstep. Trips along the first axis follow one another, since they may accumulate.
    pub fn waves(&self) -> Vec<Ranges> {
        let grid = &self.grid;
        let first_axis_last = [1, 2, 3, 0];
        let wave = |trips: Cell| {
            std::array::from_fn(|axis| {
                let first = trips[(axis + AXES - 1) % AXES] * grid.lanes[axis];
                first..grid.pieces(axis).min(first + grid.lanes[axis])
            })
        };
        cells_in(first_axis_last.map(|axis| 0..grid.trips(axis)))
            .map(wave)
            .collect()
    }
}

/// The box of one vertex.
#[inline]
pub(crate) fn alone(cell: Cell) -> Ranges {
    cell.map(|piece| piece..piece + 1)
}

#[inline]
pub(crate) fn first_of(pieces: &Ranges) -> Cell {
    std::array::from_fn(|axis| pieces[axis].start)
}

pub(crate) fn count(pieces: &Ranges) -> usize {
    pieces.iter().map(Range::len).product()
}

/// The cells of a box, in row-major order.
pub fn cells_in(pieces: Ranges) -> impl Iterator<Item = Cell> + Clone {
    let first = (count(&pieces) > 0).then(|| first_of(&pieces));
    std::iter::successors(first, move |cell| {
        let mut next = *cell;
        for axis in (0..AXES).rev() {
            next[axis] += 1;
            if next[axis] < pieces[axis].end {
                return Some(next);
            }
            next[axis] = pieces[axis].start;
        }
        None
    })
}
