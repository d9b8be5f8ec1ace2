//! Connects operands and results to a compute set whose vertices each take a block of a matrix.

use std::sync::Arc;

use zellige_data::{Buffer, DType, Layout};
use zellige_machine::{Block, ComputeSet, In, Mapping, Program, Route, Target, Var};

use crate::formula::{Formula, Keys, Operand};

/// Less than this on a tile is not worth a message of its own.
const LEAST_SHARD_BYTES: usize = 128;

pub struct Operands<'s, 'p> {
    pub set: &'s mut ComputeSet<'p>,
    pub blocks: Arc<[Block]>,
    pub width: usize,
    /// The columns of the widest block.
    pub columns: usize,
    pub budget: usize,
    tables: Vec<(Keys, In<i32>)>,
}

/// An operand of a compute set, as [`Operand::narrowed`] leaves it.
pub struct Bound {
    pub port: In<u8>,
    pub repeats: usize,
    pub is_one_row: bool,
}

impl<'s, 'p> Operands<'s, 'p> {
    pub fn new(set: &'s mut ComputeSet<'p>, width: usize, blocks: &[Block], budget: usize) -> Self {
        let columns = blocks.iter().map(|block| block.columns.len()).max().unwrap_or(1);
        Self {
            set,
            blocks: blocks.into(),
            width,
            columns,
            budget,
            tables: Vec::new(),
        }
    }

    pub fn connect(&mut self, operand: &Operand) -> Bound {
        let narrowed = operand.narrowed(self.width, self.columns);
        let (repeats, is_one_row) = (narrowed.repeats, narrowed.is_one_row);
        let narrow = |block: &Block| Block {
            rows: if is_one_row { 0..1 } else { block.rows.clone() },
            columns: block.columns.start / repeats..block.columns.end.div_ceil(repeats),
        };
        let blocks = self.blocks.iter().map(narrow).collect();
        let route = self.route(
            &Operand {
                view: narrowed.view,
                ..operand.clone()
            },
            self.width / repeats,
            blocks,
        );
        Bound {
            port: self.set.read_bytes(route),
            repeats,
            is_one_row,
        }
    }

    /// The route to an operand's blocks, through its lookup if it has one.
    pub fn route(&mut self, operand: &Operand, width: usize, blocks: Vec<Block>) -> Route {
        match &operand.lookup {
            None => blocks_of(self.set.program(), operand, width, blocks),
            Some((Keys::Listed(rows), _)) => blocks_of(self.set.program(), operand, width, blocks).listed(rows.clone()),
            Some((keys, _)) => {
                let table = self.keys(keys).table().every(keys.stride());
                let table = if keys.is_order() && operand.view.len() == keys.rows() * width {
                    table.permutation()
                } else {
                    table
                };
                let entries = blocks
                    .into_iter()
                    .map(|block| Block {
                        rows: 0..block.rows.len(),
                        ..block
                    })
                    .collect();
                blocks_of(self.set.program(), operand, width, entries).indexed(table)
            }
        }
    }

    /// The keys of each vertex's rows.
    pub fn keys(&mut self, keys: &Keys) -> In<i32> {
        if let Some((_, port)) = self.tables.iter().find(|(known, _)| known == keys) {
            return *port;
        }
        let blocks = self
            .blocks
            .iter()
            .map(|block| Block {
                rows: block.rows.clone(),
                columns: 0..keys.stride(),
            })
            .collect();
        let words = words(self.set.program(), keys);
        let route = blocks_of(self.set.program(), &words, keys.stride(), blocks);
        let port = self.set.read(route);
        self.tables.push((keys.clone(), port));
        port
    }
}

/// The words of some keys in tile memory. Listed keys are loaded with the program.
pub fn words(program: &mut Program, keys: &Keys) -> Operand {
    match keys {
        Keys::Listed(keys) => Operand::whole(
            program
                .constant("keys", DType::I32, Arc::new(Buffer::from_slice(keys)))
                .into(),
        ),
        Keys::Stored {
            var,
            offset,
            stride,
            rows,
        } => Operand {
            var: var.clone(),
            view: Layout {
                offset: *offset,
                axes: vec![(rows * stride, 1)],
            },
            lookup: None,
        },
    }
}

/// The route to blocks of an operand's view. A variable without a mapping gets an even one, in order, which
/// matches the blocks if they are even too.
pub fn blocks_of(program: &mut Program, operand: &Operand, width: usize, blocks: Vec<Block>) -> Route {
    let var = *operand.var;
    if program.mapping(var).is_none() {
        let (target, size) = (program.target(), blocks[0].elements());
        let follows = |(nth, block): (usize, &Block)| {
            block.rows.start * width + block.columns.start == nth * size && is_unbroken(block, width)
        };
        let matches = operand.is_whole()
            && size > 0
            && blocks.len() == var.elements().div_ceil(size)
            && blocks.iter().enumerate().all(follows);
        let mapping = if matches && blocks.len() <= target.tiles {
            Mapping::even(var.elements(), size, blocks.len())
        } else {
            spread(target, var, width, blocks.len())
        };
        program.map(var, mapping);
    }
    Route::blocks(var, width, blocks).of_view(&operand.view)
}

fn is_unbroken(block: &Block, width: usize) -> bool {
    block.columns.len() == width || block.rows.len() <= 1
}

/// An even mapping over about as many tiles as there are vertices to use it, in whole rows where that is even enough.
pub fn spread(target: &Target, var: Var, width: usize, vertices: usize) -> Mapping {
    let bytes = var.elements() * var.dtype().size();
    let tiles = vertices
        .min(bytes / LEAST_SHARD_BYTES)
        .max(bytes.div_ceil(target.tile_bytes / 64))
        .clamp(1, target.tiles);
    Mapping::even(
        var.elements(),
        if width * tiles <= var.elements() { width } else { 1 },
        tiles,
    )
}

/// A new matrix that the blocks cover, and the route to them. It lies where it is written, if its order allows.
pub fn result(set: &mut ComputeSet<'_>, name: &str, dtype: DType, width: usize, blocks: Vec<Block>) -> (Var, Route) {
    let mut elements = 0;
    let mut in_order = true;
    for block in blocks.iter().filter(|block| block.elements() > 0) {
        in_order &= is_unbroken(block, width) && block.rows.start * width + block.columns.start == elements;
        elements += block.elements();
    }
    if in_order {
        return set.own(name, dtype, blocks.iter().map(Block::elements));
    }
    let program = set.program();
    let var = program.variable(name, dtype, elements);
    program.map(var, spread(program.target(), var, width, blocks.len()));
    (var, Route::blocks(var, width, blocks))
}

/// What a vertex needs for each element of a formula, for planning.
#[derive(Clone, Copy, Debug, Default)]
pub struct Needs {
    /// The bytes that static exchanges bring, unless they are already on the tile.
    pub fetched: f64,
    /// The bytes that indexed exchanges bring, and how many of those exchanges there are.
    pub looked_up: f64,
    pub lookups: usize,
}

impl Needs {
    pub fn of<'a>(operands: impl Iterator<Item = &'a Operand>, width: usize) -> Self {
        let mut needs = Self::default();
        for operand in operands {
            let narrowed = operand.narrowed(width, width);
            let bytes = if narrowed.is_one_row {
                1e-9
            } else {
                operand.var.dtype().size() as f64 / narrowed.repeats as f64
            };
            if let Some((Keys::Stored { .. }, _)) = operand.lookup {
                (needs.looked_up, needs.lookups) = (needs.looked_up + bytes, needs.lookups + 1);
            } else {
                needs.fetched += bytes;
            }
        }
        needs
    }

    /// The bytes of buffers for each element, when the formula feeds a reduction.
    pub fn buffer_bytes(self, formula: &Formula) -> usize {
        (self.fetched + self.looked_up).ceil() as usize
            + if formula.as_operand().is_some() {
                0
            } else {
                formula.dtype().size()
            }
    }

    /// The cycles of the exchanges that bring one block.
    pub fn cycles(self, target: &Target, rows: usize, columns: usize, width: usize) -> f64 {
        let pieces = if columns < width { rows } else { 0 };
        let fetch = target.exchange_cycles((self.fetched * (rows * columns) as f64) as usize, pieces);
        let lookup = target.indexed_exchange_cycles(
            rows * self.lookups,
            (self.looked_up * columns as f64) as usize / self.lookups.max(1),
        );
        f64::from(self.fetched > 0.0) * fetch + f64::from(self.lookups > 0) * lookup
    }
}
