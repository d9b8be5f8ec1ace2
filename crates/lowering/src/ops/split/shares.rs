//! Which keys each vertex of a scatter takes, and how many of them it finds in its rows.

use std::ops::Range;
use std::sync::Arc;

use zellige_kernels::{Found, table};
use zellige_machine::{Band, Diagonal, Grid, hull};

use super::most_hits;
use super::scatter::{KEYS, ROWS};
use crate::planning::cuts::pieces;

/// The keys that a vertex finds in its part of the table.
#[derive(Clone, Copy)]
pub struct Hits {
    pub all: usize,
    /// Those of the busiest worker, if each has its own rows.
    pub busiest: usize,
}

impl Hits {
    const BITS: u32 = 16;
    /// A vertex notes each key in half a word. A piece may grow by half, to end with a diagonal.
    pub const MOST: usize = 1 << (Self::BITS - 1);

    /// Both numbers as the one that a vertex reports.
    pub fn count(self) -> usize {
        self.all | self.busiest << Self::BITS
    }

    pub fn of(count: usize) -> Self {
        Self {
            all: count % (1 << Self::BITS),
            busiest: count >> Self::BITS,
        }
    }
}

/// A key in a tile's own rows takes about this many times the work of another.
const HIT_WEIGHT: usize = 10;

/// A band's windows for a piece of `rows`, cut into `pieces` of about equal work, of which each diagonal has at least one.
#[derive(Clone, Copy)]
pub struct Windows<'b> {
    pub band: &'b Band,
    pub rows: usize,
    pub pieces: usize,
}

impl<'b> Windows<'b> {
    /// Each diagonal, with its pieces.
    fn parts(self) -> impl Iterator<Item = (&'b Diagonal, usize)> {
        let work =
            move |own: &Diagonal| own.most_entries(self.rows) + HIT_WEIGHT * own.entries.len() * self.rows / own.rows;
        let all: usize = self.band.0.iter().map(work).sum();
        let spare = self.pieces - self.band.0.len();
        self.band.0.iter().scan((0, 0), move |(done, given), diagonal| {
            *done += work(diagonal);
            let before = std::mem::replace(given, (spare * *done + all / 2) / all);
            Some((diagonal, 1 + *given - before))
        })
    }

    /// The keys of the longest piece.
    pub fn most_keys(self) -> usize {
        let of_each = self
            .parts()
            .map(|(own, parts)| own.most_entries(self.rows).div_ceil(parts));
        of_each.max().unwrap_or(1)
    }

    /// The hits that the busiest piece may expect.
    pub fn most_hits(self) -> usize {
        let of_each = self.parts().map(|(own, parts)| {
            let keys = own.most_entries(self.rows).div_ceil(parts);
            // A reach is about twice what was seen, and so as wide as both sides of that.
            let spanned = own.rows.min(own.reach + keys * own.rows / own.entries.len());
            most_hits(keys, spanned as f64 / self.rows.min(spanned.max(1)) as f64)
        });
        of_each.max().unwrap_or(0)
    }
}

/// The keys of each pair of pieces along a grid's first two axes.
#[derive(Clone)]
pub struct Shares {
    pub grid: Grid,
    /// In row-major order, unless the keys are cut evenly.
    pub windows: Option<Arc<[Range<usize>]>>,
    /// For each piece of keys, whether it is a part of each window that differs from one piece of rows to the next.
    is_staggered: Arc<[bool]>,
}

impl Shares {
    /// Every piece of rows is offered every key. `bounds` are those of an uneven cut.
    pub fn of_all(grid: Grid, bounds: Option<&[usize]>) -> Self {
        let for_all_rows = |pair: &[usize]| std::iter::repeat_n(pair[0]..pair[1], grid.pieces(ROWS));
        Self {
            grid,
            windows: bounds.map(|bounds| bounds.windows(2).flat_map(for_all_rows).collect()),
            is_staggered: vec![false; grid.pieces(KEYS)].into(),
        }
    }

    /// A piece of rows is only offered the keys that the band lets name it.
    pub fn near(grid: Grid, band: &Band) -> Self {
        let (mut windows, mut is_staggered) = (Vec::new(), Vec::new());
        let cut = Windows {
            band,
            rows: grid.sizes[ROWS],
            pieces: grid.pieces(KEYS),
        };
        for (diagonal, parts) in cut.parts() {
            for part in 0..parts {
                is_staggered.push(parts > 1 && diagonal.is_narrow());
                windows.extend(pieces(0..grid.shape[ROWS], grid.sizes[ROWS]).map(|rows| {
                    let near = diagonal.entries_near(rows);
                    near.start + near.len() * part / parts..near.start + near.len() * (part + 1) / parts
                }));
            }
        }
        Self {
            grid,
            windows: Some(windows.into()),
            is_staggered: is_staggered.into(),
        }
    }

    fn keys_of(&self, key_piece: usize, row_pieces: Range<usize>) -> Range<usize> {
        let (size, len) = (self.grid.sizes[KEYS], self.grid.shape[KEYS]);
        match &self.windows {
            Some(windows) => hull(
                windows[key_piece * self.grid.pieces(ROWS)..][row_pieces]
                    .iter()
                    .cloned(),
            ),
            None => key_piece * size..len.min((key_piece + 1) * size),
        }
    }

    /// The pieces of rows that can take a piece of keys together, since any key that names one is in its own window.
    fn together(&self, key_piece: usize, row_pieces: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        let size = if self.is_staggered[key_piece] {
            1
        } else {
            row_pieces.len()
        };
        pieces(row_pieces, size)
    }

    fn rows_of(&self, row_pieces: &Range<usize>) -> Range<usize> {
        let size = self.grid.sizes[ROWS];
        row_pieces.start * size..self.grid.shape[ROWS].min(row_pieces.end * size)
    }

    /// Adds the keys that some pieces of rows find in a piece of keys. `keys` has those from position `first` on.
    pub fn search(
        &self,
        key_piece: usize,
        row_pieces: &Range<usize>,
        (first, keys): (usize, &[i32]),
        found: &mut Found,
    ) {
        for row_pieces in self.together(key_piece, row_pieces.clone()) {
            let own = self.keys_of(key_piece, row_pieces.clone());
            let own = own.start.saturating_sub(first)..own.end.saturating_sub(first);
            found.search(keys, own, &self.rows_of(&row_pieces));
        }
    }

    /// The count of each piece of rows, given the keys that they found in one piece. `tallies` has a place for each of
    /// their workers.
    pub fn counts<'t>(
        &self,
        row_pieces: &Range<usize>,
        found: &[i32],
        tallies: &'t mut [u32],
    ) -> impl Iterator<Item = usize> + use<'t> {
        let workers = tallies.len() / row_pieces.len();
        table::count_hits(
            found,
            &self.rows_of(row_pieces),
            self.grid.sizes[ROWS],
            workers,
            tallies,
        );
        tallies.chunks_exact(workers).map(|each| {
            let (all, busiest) = each.iter().fold((0, 0), |(all, most), &own| (all + own, own.max(most)));
            let hits = Hits {
                all: all as usize,
                busiest: busiest as usize,
            };
            hits.count()
        })
    }

    /// What all the vertices will count, in row-major order.
    pub fn foresee(&self, keys: &[i32], workers: usize) -> Vec<u32> {
        let row_pieces = 0..self.grid.pieces(ROWS);
        let mut tallies = vec![0; row_pieces.len() * workers];
        let (mut found, mut counts) = (Found::default(), Vec::new());
        for key_piece in 0..self.grid.pieces(KEYS) {
            found.clear();
            self.search(key_piece, &row_pieces, (0, keys), &mut found);
            counts.extend(
                self.counts(&row_pieces, found.keys(), &mut tallies)
                    .map(|count| count as u32),
            );
        }
        counts
    }
}
