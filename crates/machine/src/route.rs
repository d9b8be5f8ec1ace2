//! Which elements of a variable each vertex of a compute set reads or writes.

use std::ops::Range;
use std::sync::Arc;

use zellige_data::{Layout, Run};

use crate::Var;

/// A table entry for no row. A skipped get gives zeros, and a skipped put sends nothing.
pub const SKIP: i32 = -1;

/// Some rows and columns of a matrix. A vertex sees them packed, row by row.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Block {
    /// The rows, or the entries of a table that names them.
    pub rows: Range<usize>,
    /// The columns.
    pub columns: Range<usize>,
}

impl Block {
    /// The number of elements.
    pub fn elements(&self) -> usize {
        self.rows.len() * self.columns.len()
    }
}

/// An i32 operand of a compute set whose entries name rows. [`In::table`](crate::In::table) makes one.
#[derive(Clone, Copy, Debug)]
pub struct Table {
    pub(crate) port: usize,
    pub(crate) stride: usize,
    pub(crate) is_permutation: bool,
    pub(crate) trims: bool,
}

impl Table {
    /// Takes only every `stride`-th word as an entry.
    pub fn every(self, stride: usize) -> Self {
        Self { stride, ..self }
    }

    /// Ends the operand of a get at its last row that is not skipped, where it would go on with zeros.
    pub fn trimmed(self) -> Self {
        Self { trims: true, ..self }
    }

    /// Promises that the tables of all vertices together name each row once. A checksum of the entries then stands
    /// in for a record of each, which is quicker on the host, and a broken promise is a fault. It has no effect on a
    /// step of several supersteps, or with more or fewer entries than rows.
    pub fn permutation(self) -> Self {
        Self {
            is_permutation: true,
            ..self
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Rows {
    Direct,
    Listed(Arc<[i32]>),
    Indexed(Table),
}

/// One operand of every vertex in a compute set. Whatever is not on a vertex's tile goes through an exchange.
#[derive(Clone, Debug)]
pub struct Route {
    pub(crate) var: Var,
    /// The address of the view's first element.
    pub(crate) offset: usize,
    /// The view, unless it is contiguous.
    pub(crate) strides: Option<Layout>,
    /// The number of elements in the view.
    pub(crate) len: usize,
    pub(crate) width: usize,
    pub(crate) rows: Rows,
    pub(crate) blocks: Arc<[Block]>,
    pub(crate) must_be_local: bool,
}

impl Route {
    /// For each vertex, a block of the variable seen as a matrix with `width` columns.
    pub fn blocks(var: Var, width: usize, blocks: impl IntoIterator<Item = Block>) -> Self {
        let blocks = blocks.into_iter().collect();
        Self {
            var,
            offset: 0,
            strides: None,
            len: var.elements(),
            width,
            rows: Rows::Direct,
            blocks,
            must_be_local: false,
        }
    }

    /// For each vertex, a range of the variable's elements.
    pub fn spans(var: Var, spans: impl IntoIterator<Item = Range<usize>>) -> Self {
        Self::blocks(var, 1, spans.into_iter().map(|rows| Block { rows, columns: 0..1 }))
    }

    /// Takes the blocks from a strided view of the variable instead.
    pub fn of_view(self, view: &Layout) -> Self {
        let strides = (!view.is_contiguous()).then(|| view.simplified());
        Self {
            offset: if view.is_empty() { 0 } else { view.offset },
            strides,
            len: view.len(),
            ..self
        }
    }

    /// Takes each block's rows from these entries of a list that is known at compile time: a static exchange.
    pub fn listed(self, rows: Arc<[i32]>) -> Self {
        Self {
            rows: Rows::Listed(rows),
            ..self
        }
    }

    /// Takes each block's rows from these entries of a table in the vertex's own memory: an indexed exchange.
    pub fn indexed(self, table: Table) -> Self {
        Self {
            rows: Rows::Indexed(table),
            ..self
        }
    }

    /// Has the verifier refuse the program unless every block is already on its vertex's tile.
    pub fn local(self) -> Self {
        Self {
            must_be_local: true,
            ..self
        }
    }

    pub(crate) fn table(&self) -> Option<Table> {
        if let Rows::Indexed(table) = self.rows {
            Some(table)
        } else {
            None
        }
    }

    pub(crate) fn row_count(&self) -> usize {
        self.len.checked_div(self.width).unwrap_or(0)
    }

    /// A vertex's elements, if they are one stretch of the variable.
    pub(crate) fn span(&self, vertex: usize) -> Option<Range<usize>> {
        let block = &self.blocks[vertex];
        if block.elements() == 0 {
            return Some(0..0);
        }
        let first = self.flat(block)?.start;
        match &self.strides {
            None => Some(self.offset + first),
            Some(view) => view.runs(first..first + block.elements()).next().and_then(|run| {
                (run.len == block.elements() && (run.stride == 1 || run.len == 1)).then_some(run.start)
            }),
        }
        .map(|start| start..start + block.elements())
    }

    /// A block's positions in the view, if they follow one another.
    fn flat(&self, block: &Block) -> Option<Range<usize>> {
        let unbroken =
            matches!(self.rows, Rows::Direct) && (block.columns.len() == self.width || block.rows.len() == 1);
        let first = block.rows.start * self.width + block.columns.start;
        unbroken.then(|| first..first + block.elements())
    }

    /// Visits the addresses of a vertex's elements, each run with its position in the packed block. `entries` is
    /// the vertex's table, if the route is indexed.
    #[inline]
    pub(crate) fn for_each_run(&self, vertex: usize, entries: &[i32], mut visit: impl FnMut(usize, Run)) {
        let block = &self.blocks[vertex];
        let mut stretch = |mut packed: usize, positions: Range<usize>| match &self.strides {
            None => visit(
                packed,
                Run {
                    start: self.offset + positions.start,
                    len: positions.len(),
                    stride: 1,
                },
            ),
            Some(view) => view.runs(positions).for_each(|run| {
                visit(packed, run);
                packed += run.len;
            }),
        };
        if block.elements() == 0 {
            return;
        }
        if let Some(positions) = self.flat(block) {
            return stretch(0, positions);
        }
        for (nth, entry) in block.rows.clone().enumerate() {
            let row = match &self.rows {
                Rows::Direct => entry as i32,
                Rows::Listed(rows) => rows[entry],
                Rows::Indexed(table) => entries.get(entry * table.stride).copied().unwrap_or(SKIP),
            };
            if row != SKIP {
                let first = row as usize * self.width;
                stretch(
                    nth * block.columns.len(),
                    first + block.columns.start..first + block.columns.end,
                );
            }
        }
    }

    /// As [`Self::for_each_run`], in stretches that are contiguous in the variable.
    #[inline]
    pub(crate) fn for_each_span(&self, vertex: usize, entries: &[i32], mut visit: impl FnMut(usize, Range<usize>)) {
        self.for_each_run(vertex, entries, |packed, run| match run.stride {
            1 => visit(packed, run.start..run.start + run.len),
            _ => run
                .addresses()
                .enumerate()
                .for_each(|(nth, address)| visit(packed + nth, address..address + 1)),
        });
    }
}
