//! The tables of indexed exchanges: checks their entries, and finds which tiles they keep busy.

use std::collections::HashMap;
use std::ops::Range;

use zellige_data::vectorized;

use crate::set::{Access, Routed, Set};
use crate::{Fault, Program, Route, SKIP, Table};

/// An operand that an indexed exchange gets or puts. Its blocks cut the columns into lanes, and each row of each
/// lane is a place that a table can name.
pub struct IndexedPort {
    pub port: usize,
    pub is_put: bool,
    pub route: Route,
    pub table: Table,
    pub rows: usize,
    pub lanes: Vec<Lane>,
    /// If the tables must name each place once, the checksum of all places.
    pub checksum: Option<Checksum>,
    lane_of_vertex: Vec<usize>,
    /// The places, in order, by the tile that holds their first element.
    holders: Vec<Holder>,
}

/// Two sums of hashes of some places, which do not depend on their order.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Checksum(u32, u32);

impl Checksum {
    #[inline(always)]
    fn of(place: u32) -> Self {
        let mixed = (place ^ 0x5bd1_e995).wrapping_mul(0x9e37_79b1);
        let mixed = (mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b);
        let mixed = mixed ^ mixed >> 13;
        Self(mixed, mixed.wrapping_mul(mixed >> 7))
    }

    #[inline(always)]
    pub fn plus(self, other: Self) -> Self {
        Self(self.0.wrapping_add(other.0), self.1.wrapping_add(other.1))
    }
}

pub struct Lane {
    pub row_bytes: usize,
    pub row_cycles: f64,
}

struct Holder {
    /// The place after its last.
    end: usize,
    tile: u32,
    lane: u32,
}

/// The rows that one vertex names. Each is in range, or [`SKIP`].
#[derive(Clone, Copy)]
pub struct Entries<'t> {
    pub words: &'t [i32],
    pub stride: usize,
    /// How many there are, up to the last that is not skipped.
    pub count: usize,
    pub skipped: usize,
    /// Only a permutation has this.
    pub checksum: Checksum,
}

impl<'t> Entries<'t> {
    pub fn rows(self) -> impl Iterator<Item = i32> + 't {
        self.words.iter().copied().step_by(self.stride).take(self.count)
    }
}

impl IndexedPort {
    pub fn all(program: &Program, set: &Set) -> Vec<Self> {
        set.routed()
            .filter_map(|(port, routed)| Some(Self::new(program, set, port, routed, routed.route.table()?)))
            .collect()
    }

    fn new(program: &Program, set: &Set, port: usize, routed: &Routed, table: Table) -> Self {
        let (route, rows) = (routed.route.clone(), routed.route.row_count());
        let (mut columns, mut known): (Vec<Range<usize>>, _) = (Vec::new(), HashMap::new());
        let lane_of = |block: &crate::Block| {
            *known.entry(block.columns.clone()).or_insert_with(|| {
                columns.push(block.columns.clone());
                columns.len() - 1
            })
        };
        let lane_of_vertex = route.blocks.iter().map(lane_of).collect();
        let mapping = program.variables[route.var.id].mapping();
        let mut holders: Vec<Holder> = Vec::new();
        for (lane, columns) in columns.iter().enumerate() {
            for (span, &tile) in mapping.shards().zip(mapping.tiles()) {
                let own_rows = span
                    .end
                    .saturating_sub(route.offset + columns.start)
                    .div_ceil(route.width.max(1));
                let end = lane * rows + own_rows.min(rows);
                if end > holders.last().map_or(0, |last| last.end) {
                    holders.push(Holder {
                        end,
                        tile: tile as u32,
                        lane: lane as u32,
                    });
                }
            }
        }
        let lane = |columns: &Range<usize>| {
            let row_bytes = columns.len() * route.var.dtype().size();
            Lane {
                row_bytes,
                row_cycles: program.target.indexed_row_cycles(row_bytes),
            }
        };
        let (lanes, is_put) = (columns.iter().map(lane).collect(), routed.access == Access::Write);
        let (places, entries) = (
            rows * columns.len(),
            route.blocks.iter().map(|block| block.rows.len()).sum::<usize>(),
        );
        let is_permutation = table.is_permutation && set.waves.len() == 1 && entries == places;
        let checksum = is_permutation.then(|| checksum_of_all(places as u32));
        Self {
            port,
            is_put,
            route,
            table,
            rows,
            lanes,
            checksum,
            lane_of_vertex,
            holders,
        }
    }

    pub fn lane_of(&self, vertex: usize) -> usize {
        self.lane_of_vertex[vertex]
    }

    /// The words of a set with a bit for each place.
    pub fn words(&self) -> usize {
        if self.checksum.is_some() {
            0
        } else {
            (self.rows * self.lanes.len()).div_ceil(64)
        }
    }

    /// A vertex's entries in its table, or the first that is out of range.
    #[inline]
    pub fn entries<'t>(&self, program: &Program, vertex: usize, table: &'t [i32]) -> Result<Entries<'t>, Fault> {
        let (own, stride) = (&self.route.blocks[vertex].rows, self.table.stride);
        let words = &table[table.len().min(own.start * stride)..table.len().min(own.end * stride)];
        let (greatest, entries) = match self.checksum {
            Some(_) => survey_permutation(words, stride, (self.lane_of(vertex) * self.rows) as u32),
            None => survey(words, stride),
        };
        match greatest as usize <= self.rows {
            true => Ok(entries),
            false => Err(self.out_of_range(program, entries)),
        }
    }

    #[cold]
    fn out_of_range(&self, program: &Program, entries: Entries<'_>) -> Fault {
        let row = entries
            .rows()
            .find(|&row| row != SKIP && row as u32 as usize >= self.rows)
            .unwrap_or(SKIP);
        Fault::RowOutOfRange {
            variable: program.variables[self.route.var.id].name.clone(),
            row,
            rows: self.rows,
        }
    }

    pub fn tile_of(&self, place: usize) -> usize {
        self.holders[self.holders.partition_point(|holder| holder.end <= place)].tile as usize
    }

    /// Empties a set of places, and reports how many of them each tile holds in each lane.
    pub fn drain(&self, places: &mut [u64], mut visit: impl FnMut(usize, &Lane, usize)) {
        let mut visit = |holder: &Holder, count| visit(holder.tile as usize, &self.lanes[holder.lane as usize], count);
        if self.checksum.is_none() {
            return count_by_holder(places, &self.holders, &mut visit);
        }
        let mut start = 0;
        self.holders
            .iter()
            .for_each(|holder| visit(holder, holder.end - std::mem::replace(&mut start, holder.end)));
    }
}

/// Adds the rows of one lane to a set of places.
pub struct Marker<'a> {
    pub places: &'a mut [u64],
    /// The place of row 0.
    pub first: usize,
    /// The least place that was put to twice.
    pub double_put: &'a mut Option<usize>,
}

impl Marker<'_> {
    #[inline(always)]
    pub fn mark(&mut self, row: usize, is_put: bool) {
        let place = self.first + row;
        let (word, bit) = (&mut self.places[place / 64], 1 << (place % 64));
        if is_put && *word & bit != 0 {
            note_least(self.double_put, place);
        }
        *word |= bit;
    }
}

#[cold]
pub fn note_least(least: &mut Option<usize>, place: usize) {
    *least = Some(least.map_or(place, |least| least.min(place)));
}

/// Evaluates an expression with a name bound to the rows in a table, in a form that vectorises for usual strides.
macro_rules! with_rows {
    ($words:expr, $stride:expr, $rows:ident => $body:expr) => {
        match ($stride, $words.as_chunks::<2>()) {
            (1, _) => {
                let $rows = $words.iter().copied();
                $body
            }
            (2, (pairs, [])) => {
                let $rows = pairs.iter().map(|pair| pair[0]);
                $body
            }
            _ => {
                let $rows = $words.iter().copied().step_by($stride);
                $body
            }
        }
    };
}

vectorized! {
    /// Also returns one more than the greatest row.
    fn survey(words: &[i32], stride: usize) -> (u32, Entries<'_>) {
        let (mut greatest, mut named, mut count) = (0, 0u32, 0u32);
        with_rows!(words, stride, rows => for (nth, row) in rows.enumerate() {
            greatest = greatest.max(row.wrapping_sub(SKIP) as u32);
            named += u32::from(row != SKIP);
            count = count.max(if row == SKIP { 0 } else { nth as u32 + 1 });
        });
        let (count, skipped) = (count as usize, (count - named) as usize);
        (greatest, Entries { words, stride, count, skipped, checksum: Checksum::default() })
    }

    /// A skipped row here only spoils the checksum.
    fn survey_permutation(words: &[i32], stride: usize, first: u32) -> (u32, Entries<'_>) {
        let (mut greatest, mut checksum) = (0, Checksum::default());
        with_rows!(words, stride, rows => for row in rows {
            greatest = greatest.max(row.wrapping_sub(SKIP) as u32);
            checksum = checksum.plus(Checksum::of(first.wrapping_add(row as u32)));
        });
        (greatest, Entries { words, stride, count: words.len().div_ceil(stride), skipped: 0, checksum })
    }

    fn checksum_of_all(places: u32) -> Checksum {
        let mut checksum = Checksum::default();
        for place in 0..places {
            checksum = checksum.plus(Checksum::of(place));
        }
        checksum
    }

fn count_by_holder(places: &mut [u64], holders: &[Holder], mut visit: impl FnMut(&Holder, usize)) {
        let (mut current, mut count) = (0, 0);
        for (position, word) in places.iter_mut().enumerate().filter(|(_, word)| **word != 0) {
            let mut bits = std::mem::take(word);
            while bits != 0 {
                let place = 64 * position + bits.trailing_zeros() as usize;
                if place >= holders[current].end {
                    visit(&holders[current], std::mem::take(&mut count));
                    current += 1;
                    if place >= holders[current].end {
                        current += holders[current..].partition_point(|holder| holder.end <= place);
                    }
                }
                let later = u64::MAX.unbounded_shl((holders[current].end - 64 * position).min(64) as u32);
                count += (bits & !later).count_ones() as usize;
                bits &= later;
            }
        }
        holders.get(current).into_iter().for_each(|holder| visit(holder, count));
    }

    /// Moves `other` into `own`, and returns the least place that both had.
    pub fn merge_places(own: &mut [u64], other: &mut [u64], is_put: bool) -> Option<usize> {
        let overlap = is_put && own.iter().zip(&*other).fold(0, |both, (own, other)| both | own & other) != 0;
        let both = own.iter().zip(&*other).map(|(own, other)| own & other).enumerate();
        let least = both.take_while(|_| overlap).find(|&(_, bits)| bits != 0);
        for (own, other) in own.iter_mut().zip(other) {
            *own |= std::mem::take(other);
        }
        least.map(|(word, bits)| 64 * word + bits.trailing_zeros() as usize)
    }
}
