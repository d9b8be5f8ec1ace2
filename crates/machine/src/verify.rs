//! Proves a program safe to run, without trusting whoever planned or placed it.
//!
//! The fast executor relies on this: every static operand is within its variable and has the right type, the
//! writes of a superstep are disjoint from each other and from its local reads, constants are never written, and
//! each table is an i32 operand that holds all its entries. Only the entries themselves are left to run time.

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use zellige_data::{DType, MAX_ELEMENTS};

use crate::bits::Bits;
use crate::place::{Owner, Place};
use crate::program::Source;
use crate::route::Rows;
use crate::set::{Access, MAX_PORTS, Port, Routed, Set};
use crate::{Error, Placed, Program, Result, Rule, SKIP, Var};

/// A broken rule, with the vertex that breaks it.
type Breach = (usize, Rule);

fn require(holds: bool, vertex: usize, rule: Rule) -> Result<(), Breach> {
    if holds { Ok(()) } else { Err((vertex, rule)) }
}

fn refusal(program: &Program, step: usize, var: Option<Var>, (vertex, rule): Breach) -> Error {
    let tile = program.sets.get(step).map_or(0, |set| set.tiles[vertex]);
    let variable = var
        .and_then(|var| program.variables.get(var.id))
        .map_or("an operand", |variable| &variable.name);
    Error::Invalid {
        site: program.site(step, tile),
        variable: variable.into(),
        rule,
    }
}

/// The rules that do not depend on addresses.
pub fn structure(program: &Program) -> Result<()> {
    program.target.validate()?;
    for (step, set) in program.sets.iter().enumerate() {
        let missing = set.tiles.iter().position(|&tile| tile >= program.target.tiles);
        let scratch_fits = set
            .ports
            .iter()
            .all(|port| !matches!(port, &Port::Scratch(bytes) if bytes > 8 * MAX_ELEMENTS));
        require(missing.is_none(), missing.unwrap_or(0), Rule::NoSuchTile)
            .and(require(
                set.ports.len() <= MAX_PORTS,
                0,
                Rule::Malformed("a vertex has at most 64 operands"),
            ))
            .and(require(scratch_fits, 0, Rule::OutOfBounds))
            .map_err(|breach| refusal(program, step, None, breach))?;
        for check in [operand, links] {
            for (_, port) in set.routed() {
                check(program, set, port).map_err(|breach| refusal(program, step, Some(port.route.var), breach))?;
            }
        }
    }
    let mut transfers = program.outputs.iter().chain(&program.residents);
    transfers.try_for_each(|&var| {
        mapped(program, var).map_err(|breach| refusal(program, program.sets.len(), Some(var), breach))
    })
}

fn mapped(program: &Program, var: Var) -> Result<(), Breach> {
    let variable = program.variables.get(var.id).filter(|variable| variable.handle == var);
    let variable = variable.ok_or((0, Rule::Malformed("it belongs to another program")))?;
    let mapping = variable
        .mapping
        .as_ref()
        .filter(|mapping| mapping.elements() == var.elements())
        .ok_or((0, Rule::Unmapped))?;
    require(var.elements() <= 2 * MAX_ELEMENTS, 0, Rule::OutOfBounds)?;
    require(
        mapping.tiles().iter().all(|&tile| tile < program.target.tiles),
        0,
        Rule::NoSuchTile,
    )
}

fn operand(program: &Program, set: &Set, port: &Routed) -> Result<(), Breach> {
    let (route, var) = (&port.route, port.route.var);
    mapped(program, var)?;
    let is_constant = matches!(program.variables[var.id].source, Source::Constant(_));
    require(
        !is_constant || port.access == Access::Read,
        0,
        Rule::Malformed("a constant cannot be written"),
    )?;
    require(
        port.expected.is_none_or(|dtype| dtype == var.dtype()),
        0,
        Rule::Malformed("the vertex expects another type"),
    )?;
    require(
        route.blocks.len() == set.tiles.len(),
        0,
        Rule::Malformed("there must be one block for each vertex"),
    )?;

    let extent = route
        .strides
        .as_ref()
        .map_or(route.offset as i128..route.offset as i128 + route.len as i128, |view| {
            view.extent()
        });
    let true_len = route.strides.as_ref().map_or(Some(route.len), |view| {
        view.axes.iter().try_fold(1, |len: usize, axis| len.checked_mul(axis.0))
    });
    require(
        extent.start >= 0 && extent.end <= var.elements() as i128,
        0,
        Rule::OutOfBounds,
    )?;
    require(
        true_len == Some(route.len) && route.len <= 2 * MAX_ELEMENTS,
        0,
        Rule::OutOfBounds,
    )?;
    require(route.row_count() <= MAX_ELEMENTS, 0, Rule::OutOfBounds)?;
    let entries = match &route.rows {
        Rows::Direct => route.row_count(),
        Rows::Listed(rows) => {
            require(
                rows.iter()
                    .all(|&row| row == SKIP || (row as usize) < route.row_count()),
                0,
                Rule::OutOfBounds,
            )?;
            rows.len()
        }
        Rows::Indexed(_) => MAX_ELEMENTS,
    };
    for (vertex, block) in route.blocks.iter().enumerate() {
        let ordered = block.rows.start <= block.rows.end && block.columns.start <= block.columns.end;
        let within = block.rows.end <= entries && block.columns.end <= route.width && route.width <= MAX_ELEMENTS;
        require(
            ordered && within && block.elements() <= 2 * MAX_ELEMENTS,
            vertex,
            Rule::OutOfBounds,
        )?;
    }
    Ok(())
}

/// The rules between an operand and the one that is its table, or that it is exchanged through.
fn links(program: &Program, set: &Set, port: &Routed) -> Result<(), Breach> {
    let route = &port.route;
    if let Some(Port::Routed(local)) = port.through.map(|local| &set.ports[local]) {
        let same = local.route.var.dtype() == route.var.dtype()
            && (0..set.tiles.len()).all(|vertex| local.bytes(vertex) == port.bytes(vertex));
        require(
            same,
            0,
            Rule::Malformed("the two ends of an exchange differ in type or size"),
        )?;
    }
    let Some(table) = route.table() else { return Ok(()) };
    require(program.target.is_indexed(), 0, Rule::IndexedExchange)?;
    require(
        route.strides.is_none() && port.access != Access::Update,
        0,
        Rule::Malformed("an indexed exchange gets or puts rows of a plain matrix"),
    )?;
    let lanes: HashSet<Range<usize>> = route
        .blocks
        .iter()
        .map(|block| block.columns.clone())
        .filter(|lane| !lane.is_empty())
        .collect();
    let mut columns = Bits::new(route.width);
    require(
        lanes.into_iter().all(|lane| columns.insert(lane.clone()) == lane.len()),
        0,
        Rule::Malformed("column ranges must be equal or disjoint"),
    )?;
    for (vertex, block) in route.blocks.iter().enumerate() {
        let words = match set.ports.get(table.port) {
            Some(&Port::Scratch(bytes)) if port.access == Access::Write => Some(bytes / 4),
            Some(Port::Routed(own)) if own.route.var.dtype() == DType::I32 && own.through.is_none() => {
                // The table of a get must be there before any indexed exchange.
                let ready = port.access == Access::Write || own.access != Access::Write && own.route.table().is_none();
                ready.then(|| own.bytes(vertex) / 4)
            }
            _ => None,
        };
        let holds_entries = |words: usize| table.stride > 0 && block.rows.end <= words.div_ceil(table.stride);
        require(
            words.is_some_and(holds_entries),
            vertex,
            Rule::Malformed("its table does not hold an i32 entry for each row"),
        )?;
    }
    Ok(())
}

/// The rules that depend on addresses and on the order of steps.
pub fn placement(placed: &Placed) -> Result<()> {
    let program = &placed.program;
    if let Some(overflow) = placed.overflow() {
        return Err(Error::OutOfMemory(Box::new(overflow)));
    }
    let mut written = Written::new(program);
    for (step, set) in program.sets.iter().enumerate() {
        let mut writes = HashMap::new();
        let each = |check: &mut dyn FnMut(usize, &Routed) -> Result<(), Breach>| {
            set.routed().try_for_each(|(position, port)| {
                check(position, port).map_err(|breach| refusal(program, step, Some(port.route.var), breach))
            })
        };
        each(&mut |position, port| locality(placed, step, position, port))?;
        each(&mut |_, port| written.check_reads(port))?;
        each(&mut |_, port| disjoint_writes(set, port, &mut writes))?;
        each(&mut |position, port| undisturbed_reads(placed, step, position, port, &writes))?;
        writes.into_iter().for_each(|(var, bits)| written.add(var, &bits));
    }
    if let Some(&var) = program.outputs.iter().find(|var| written.partial.contains_key(var)) {
        return Err(refusal(program, program.sets.len(), Some(var), (0, Rule::Unwritten)));
    }
    no_overlap(placed)
}

fn locality(placed: &Placed, step: usize, position: usize, port: &Routed) -> Result<(), Breach> {
    let (set, mapping) = (
        &placed.program.sets[step],
        placed.program.variables[port.route.var.id].mapping(),
    );
    let is_live = placed.live[port.route.var.id]
        .as_ref()
        .is_some_and(|live| live.contains(&step));
    require(is_live, 0, Rule::Overlap)?;
    (0..set.tiles.len())
        .filter(|&vertex| placed.places(step, vertex)[position] == Place::Local)
        .try_for_each(|vertex| {
            let span = port.route.span(vertex).ok_or((vertex, Rule::NotLocal))?;
            let mut parts = mapping.split(span);
            let on_tile = parts
                .next()
                .is_none_or(|(shard, _)| mapping.tiles()[shard] == set.tiles[vertex]);
            require(on_tile && parts.next().is_none(), vertex, Rule::NotLocal)
        })
}

fn disjoint_writes(set: &Set, port: &Routed, writes: &mut HashMap<Var, Bits>) -> Result<(), Breach> {
    let (route, var) = (&port.route, port.route.var);
    if port.access == Access::Read {
        return Ok(());
    }
    let bits = writes.entry(var).or_insert_with(|| Bits::new(var.elements()));
    if route.table().is_some() {
        // Its rows are not known yet, so it claims the whole variable.
        return require(bits.insert(0..var.elements()) == var.elements(), 0, Rule::Race);
    }
    (0..set.tiles.len()).try_for_each(|vertex| {
        let mut disjoint = true;
        route.for_each_span(vertex, &[], |_, span| {
            disjoint &= bits.insert(span.clone()) == span.len()
        });
        require(disjoint, vertex, Rule::Race)
    })
}

/// A read may meet a write only if one exchange copies it before every vertex runs.
fn undisturbed_reads(
    placed: &Placed,
    step: usize,
    position: usize,
    port: &Routed,
    writes: &HashMap<Var, Bits>,
) -> Result<(), Breach> {
    let set = &placed.program.sets[step];
    let Some(bits) = writes.get(&port.route.var).filter(|_| port.access == Access::Read) else {
        return Ok(());
    };
    (0..set.tiles.len()).try_for_each(|vertex| {
        let copied_first = set.waves.len() == 1 && matches!(placed.places(step, vertex)[position], Place::Buffer(_));
        let mut untouched = port.route.table().is_none();
        if !copied_first {
            port.route
                .for_each_span(vertex, &[], |_, span| untouched &= bits.count(span) == 0);
        }
        require(copied_first || untouched, vertex, Rule::Race)
    })
}

/// The elements that earlier steps may have written.
struct Written {
    /// Variables that are not here are written in full.
    partial: HashMap<Var, Bits>,
}

impl Written {
    fn new(program: &Program) -> Self {
        let fresh = program
            .variables
            .iter()
            .filter(|variable| matches!(variable.source, Source::Vertices) && variable.handle.elements() > 0);
        Self {
            partial: fresh.map(|variable| (variable.handle, Bits::default())).collect(),
        }
    }

    fn add(&mut self, var: Var, new: &Bits) {
        let Some(bits) = self.partial.get_mut(&var) else { return };
        bits.words.resize(new.words.len(), 0);
        bits.words
            .iter_mut()
            .zip(&new.words)
            .for_each(|(word, new)| *word |= new);
        if bits.first_missing(0..var.elements()).is_none() {
            self.partial.remove(&var);
        }
    }

    fn check_reads(&self, port: &Routed) -> Result<(), Breach> {
        let Some(bits) = self
            .partial
            .get(&port.route.var)
            .filter(|_| port.access != Access::Write)
        else {
            return Ok(());
        };
        (0..port.route.blocks.len())
            .filter(|&vertex| port.bytes(vertex) > 0)
            .try_for_each(|vertex| {
                let mut covered = !bits.words.is_empty();
                port.route.for_each_span(vertex, &[], |_, span| {
                    covered = covered && bits.first_missing(span).is_none()
                });
                require(covered, vertex, Rule::Unwritten)
            })
    }
}

fn no_overlap(placed: &Placed) -> Result<()> {
    for (tile, allocations) in placed.allocations.iter().enumerate() {
        let mut by_birth: Vec<_> = allocations
            .iter()
            .filter(|allocation| allocation.request.bytes > 0)
            .collect();
        by_birth.sort_by_key(|allocation| allocation.request.live.start());
        // (start, end, last step)
        let mut live: Vec<(usize, usize, usize)> = Vec::new();
        for allocation in by_birth {
            let (start, end, step) = (
                allocation.address,
                allocation.address + allocation.request.bytes,
                *allocation.request.live.start(),
            );
            live.retain(|other| other.2 >= step);
            let stated = match allocation.owner {
                Owner::Shard { var, .. } => placed.live[var].clone(),
                Owner::StepBuffer { step } => Some(step..=step),
            };
            let sound = stated.as_ref() == Some(&allocation.request.live) && end <= placed.tiles[tile].data;
            if !sound || live.iter().any(|other| other.0 < end && start < other.1) {
                let (site, variable) = (placed.program.site(step, tile), placed.name(allocation.owner));
                return Err(Error::Invalid {
                    site,
                    variable,
                    rule: Rule::Overlap,
                });
            }
            live.push((start, end, *allocation.request.live.end()));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Mapping, Target};

    /// The allocator never gets this wrong, so the test moves a buffer itself.
    #[test]
    fn live_buffers_must_not_overlap() {
        let mut program = Program::new(Target::mk2());
        for name in ["first", "second"] {
            let var = program.input(name, DType::I32, 4);
            program.map(var, Mapping::even(4, 1, 1));
            program.output(var);
        }
        let mut placed = program.place().unwrap();
        assert_eq!(placement(&placed), Ok(()));
        placed.allocations[0][1].address = placed.allocations[0][0].address + 8;
        assert!(matches!(
            placement(&placed),
            Err(Error::Invalid {
                rule: Rule::Overlap,
                ..
            })
        ));
    }
}
