//! Computes a formula into a variable: one vertex for a whole chain of elementwise ops, or only an exchange.

use std::rc::Rc;

use zellige_data::Layout;
use zellige_machine::{Block, Mapping, Route, Var};

use crate::evaluator::{Evaluator, Prices};
use crate::formula::{Formula, Operand, Term};
use crate::lowering::Lowering;
use crate::operands::{Needs, Operands, result};
use crate::plan::{Cost, choose, grid, ladder, pieces};

/// Blocks in order, and their tiles.
struct Cut {
    blocks: Vec<Block>,
    tiles: Vec<usize>,
}

#[derive(Clone)]
enum Candidate {
    /// This many elements for each vertex.
    Even(usize),
    /// As an operand already lies.
    Follow(Mapping),
}

impl Lowering<'_> {
    /// `home` is a state that the result may be written over, if the formula is its last use.
    pub fn compute(&mut self, formula: Formula, home: Option<Var>) -> Rc<Var> {
        let (name, op) = formula
            .owner
            .clone()
            .map_or((self.name.clone(), None), |(name, op)| (name, Some(op)));
        if formula.elements == 0 {
            return Rc::new(self.program.variable(&name, formula.dtype(), 0));
        }
        let outer_op = op.map(|op| self.program.attribute_to(op));
        let width = formula.natural_width();
        let formula = self.fit(formula, width);
        let overwritable = self.overwritable(&formula, home);
        let Cut { blocks, tiles } = self.cut(&formula, width, home);
        let is_exchange = formula.as_operand().is_some_and(|operand| {
            operand.narrowed(width, width).repeats == 1 && !operand.narrowed(width, width).is_one_row
        });
        let lying = Mapping::new(tiles.iter().copied().zip(blocks.iter().map(Block::elements)));
        let fits_chip = tiles.len() <= self.target().tiles;
        let in_place = overwritable.into_iter().find(|(_, var)| {
            !is_exchange
                && self
                    .program
                    .mapping(*var)
                    .map_or(fits_chip, |mapping| *mapping == lying)
        });

        let mut set = self
            .program
            .compute_set(if is_exchange { "rearrange" } else { "elementwise" }, &tiles);
        let (var, route) = match in_place {
            Some((_, var)) => {
                tracing::trace!("In-placing {name}");
                set.program().map(var, lying);
                (var, set.program().shards(var))
            }
            None => result(&mut set, &name, formula.dtype(), width, blocks.clone()),
        };
        let mut operands = Operands::new(&mut set, width, &blocks, self.budget);
        if let Some(operand) = formula.as_operand().filter(|_| is_exchange) {
            let from = operands.route(operand, width, blocks);
            set.fetch(from, route);
            set.exchange();
        } else {
            let evaluator = Evaluator::new(&mut operands, &formula, in_place.map(|(term, _)| term));
            let out = if in_place.is_some() {
                set.update_bytes(route)
            } else {
                set.write_bytes(route)
            };
            set.run(move |tile| {
                let out = tile.write(out);
                evaluator.run(tile, out);
                Ok(())
            });
        }
        self.program.watch(var);
        outer_op.map(|op| self.program.attribute_to(op));
        Rc::new(var)
    }

    /// The terms whose variables nothing needs afterwards, `home` first.
    fn overwritable(&self, formula: &Formula, home: Option<Var>) -> Vec<(usize, Var)> {
        let dies = |operand: &Operand| {
            let allowed = !self.protected.contains(&operand.var) || home == Some(*operand.var);
            allowed
                && Rc::strong_count(&operand.var) == 1
                && operand.is_whole()
                && operand.var.dtype() == formula.dtype()
        };
        let terms = formula
            .terms
            .iter()
            .enumerate()
            .filter(|_| self.settings.passes.in_place);
        let mut dying: Vec<_> = terms
            .filter_map(|(position, term)| match &term.0 {
                Term::Load(operand) if dies(operand) => Some((position, *operand.var)),
                _ => None,
            })
            .collect();
        dying.sort_by_key(|&(_, var)| Some(var) != home);
        dying
    }

    fn cut(&self, formula: &Formula, width: usize, home: Option<Var>) -> Cut {
        let (target, elements, prices) = (self.target(), formula.elements, Prices::of(formula));
        let all = Needs::of(formula.operands(), width);
        let bytes_each = (all.fetched + all.looked_up + (4 * all.lookups) as f64 / width as f64).max(1.0);
        let most = ((self.budget as f64 / bytes_each) as usize).max(1);
        let even = ladder(target.tiles.min(elements)).map(|tiles| {
            let size = elements.div_ceil(tiles).min(most);
            // Rows are only cut when one is more than a vertex should have.
            Candidate::Even(
                if (width > most || width > 2 * size) && formula.allows_columns(width, size) {
                    size
                } else {
                    size.next_multiple_of(width).min((most / width).max(1) * width)
                },
            )
        });
        let lying = |operand: &Operand| self.program.mapping(*operand.var).filter(|_| operand.is_whole());
        let in_rows = |mapping: &&Mapping| {
            let blocks = blocks_like(mapping, width).filter(|_| mapping.elements() == elements);
            blocks.is_some_and(|blocks| formula.allows_columns(width, blocks[0].columns.len()))
        };
        let mappings = home
            .and_then(|home| self.program.mapping(home))
            .into_iter()
            .chain(formula.operands().filter_map(lying));
        let follow = mappings
            .filter(in_rows)
            .map(|mapping| Candidate::Follow(mapping.clone()));

        let (best, _) = choose(follow.chain(even).filter_map(|candidate| {
            let (vertices, size, followed) = match &candidate {
                &Candidate::Even(size) if size < width => (elements / width * width.div_ceil(size), size, None),
                &Candidate::Even(size) => (elements.div_ceil(size), size, None),
                Candidate::Follow(mapping) => (
                    mapping.tiles().len(),
                    mapping.shards().map(|shard| shard.len()).max()?,
                    Some(mapping),
                ),
            };
            let is_local = |operand: &Operand| {
                operand.is_whole() && lying(operand).map_or(vertices <= target.tiles, |own| Some(own) == followed)
            };
            let needs = Needs::of(formula.operands().filter(|operand| !is_local(operand)), width);
            let cycles = needs.cycles(target, size.div_ceil(width), size.min(width), size.min(width))
                + target.compute_cycles(|meter| prices.charge(meter, size));
            let fits = followed.is_none() || (needs.fetched + needs.looked_up) * size as f64 <= self.budget as f64;
            fits.then(|| (candidate, Cost::of(vertices, target.tiles, cycles)))
        }));
        match best {
            Candidate::Even(size) => {
                let blocks = grid(
                    pieces(0..elements / width, (size / width).max(1)),
                    width,
                    size.min(width),
                );
                Cut {
                    tiles: self.tiles(blocks.len()),
                    blocks,
                }
            }
            Candidate::Follow(mapping) => Cut {
                blocks: blocks_like(&mapping, width).unwrap_or_default(),
                tiles: mapping.tiles().to_vec(),
            },
        }
    }

    /// Sends a formula's elements to a view of another variable.
    pub fn send(&mut self, formula: Formula, to: Var, view: &Layout) {
        let from = *self.whole(formula);
        self.map_if_unmapped(from);
        let Some(mapping) = self.program.mapping(from).cloned() else {
            return;
        };
        let mut set = self.program.compute_set("rearrange", mapping.tiles());
        set.send(
            Route::spans(from, mapping.shards()),
            Route::spans(to, mapping.shards()).of_view(view),
        );
        set.exchange();
    }
}

/// The shards as blocks, if each is whole rows, or if all rows are cut alike.
fn blocks_like(mapping: &Mapping, width: usize) -> Option<Vec<Block>> {
    let columns = mapping.shards().next()?.len().clamp(1, width);
    let blocks = match columns == width {
        true => grid(
            mapping.shards().map(|shard| shard.start / width..shard.end / width),
            width,
            width,
        ),
        false => grid(
            pieces(0..(mapping.elements() / width).min(mapping.tiles().len()), 1),
            width,
            columns,
        ),
    };
    let sizes = blocks.iter().map(Block::elements).filter(|&size| size > 0);
    (blocks.len() == mapping.tiles().len() && sizes.eq(mapping.shards().map(|shard| shard.len()))).then_some(blocks)
}
