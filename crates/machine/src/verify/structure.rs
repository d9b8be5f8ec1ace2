//! The rules that depend neither on addresses nor on the order of steps.

use std::collections::HashSet;

use zellige_data::{AXES, DType, MAX_ELEMENTS, Region};

use super::{Breach, refusal, require, require_on};
use crate::bits::Bits;
use crate::grid::FirstAxis;
use crate::program::Source;
use crate::route::{Part, Parts, Rows};
use crate::set::{Access, MAX_PORTS, Port, Routed, Set};
use crate::shortcut::Effect;
use crate::{Diagonal, Follow, Program, Result, Route, Rule, SKIP, Var};

/// A network pads a tensor, so a variable may be larger than one.
const MOST_ELEMENTS: usize = 2 * MAX_ELEMENTS;

pub fn structure(program: &Program) -> Result<()> {
    program.target.validate()?;
    let mut is_in_shortcut = vec![false; program.sets.len()];
    program
        .shortcuts
        .iter()
        .for_each(|shortcut| is_in_shortcut[shortcut.steps.clone()].fill(true));
    let mut mapped = Mapped {
        program,
        known: vec![false; program.variables.len()],
    };
    for (step, set) in program.sets.iter().enumerate() {
        vertices(program, set).map_err(|breach| refusal(program, step, None, breach))?;
        let each_port = |check: &mut dyn FnMut(&Routed) -> Result<(), Breach>| {
            set.routed().try_for_each(|(_, port)| {
                check(port).map_err(|breach| refusal(program, step, Some(port.route.var), breach))
            })
        };
        each_port(&mut |port| {
            mapped.check(port.route.var)?;
            access(program, port, (!is_in_shortcut[step]).then_some(step))?;
            require(port.access == Access::Read || !set.overlaps(port), Rule::Race)?;
            bounds(set, &port.route)
        })?;
        each_port(&mut |port| links(program, set, port))?;
        if let Some(flag) = set.exit {
            let is_in_loop = program.loops.iter().any(|sets| sets.contains(&step));
            let is_sound = is_in_loop && (flag.dtype(), flag.elements()) == (DType::Bool, 1);
            require(
                is_sound,
                Rule::Malformed("only one bool can end a loop, from within it"),
            )
            .map_err(|breach| refusal(program, step, Some(flag), breach))?;
        }
        folding(set).map_err(|breach| refusal(program, step, None, breach))?;
    }
    for shortcut in &program.shortcuts {
        let step = shortcut.steps.start;
        for var in shortcut.effect.reads().into_iter().chain(shortcut.effect.writes()) {
            mapped
                .check(var)
                .map_err(|breach| refusal(program, step, Some(var), breach))?;
        }
        composition(program, &shortcut.effect).map_err(|breach| refusal(program, step, None, breach))?;
    }
    program.outputs.iter().chain(&program.residents).try_for_each(|&var| {
        mapped
            .check(var)
            .map_err(|breach| refusal(program, program.sets.len(), Some(var), breach))
    })
}

fn vertices(program: &Program, set: &Set) -> Result<(), Breach> {
    if let Some(&missing) = set.tiles.iter().find(|&&tile| tile >= program.target.tiles) {
        return require_on(missing, false, Rule::NoSuchTile);
    }
    let grid = &set.cells.grid;
    let is_cut = (0..AXES).all(|axis| {
        (1..=MOST_ELEMENTS).contains(&grid.sizes[axis])
            && grid.shape[axis] <= MOST_ELEMENTS
            && (1..=grid.pieces(axis)).contains(&grid.lanes[axis])
    });
    let lanes = grid
        .lanes
        .iter()
        .try_fold(1, |lanes: usize, &more| lanes.checked_mul(more));
    require(
        is_cut && lanes == Some(set.tiles.len()),
        Rule::Malformed("its grid must have a tile for each lane"),
    )?;
    let fits_grid = match &set.cells.first_axis {
        FirstAxis::Even => true,
        FirstAxis::Uneven(bounds) => {
            grid.sizes[0] == 1
                && bounds.len() == grid.shape[0] + 1
                && bounds.is_sorted()
                && bounds[grid.shape[0]] <= MOST_ELEMENTS
        }
        FirstAxis::Windows(windows) => {
            windows.len() == grid.pieces(0) * grid.pieces(1) && windows.iter().all(|own| own.end <= MOST_ELEMENTS)
        }
    };
    require(fits_grid, Rule::Malformed("its bounds do not fit its grid"))?;
    // A set that lists its tiles starts a new superstep wherever one repeats.
    if set.waves.len() == grid.supersteps() {
        let mut busy = Bits::new(program.target.tiles);
        let are_distinct = set.tiles.iter().all(|&tile| busy.insert(tile..tile + 1) == 1);
        require(are_distinct, Rule::Malformed("two lanes of its grid are on one tile"))?;
    }
    require(
        !set.has_foreign_handle,
        Rule::Malformed("it belongs to another compute set"),
    )?;
    require(
        set.ports.len() <= MAX_PORTS,
        Rule::Malformed("a vertex has at most 64 operands"),
    )?;
    let fits = |bytes: usize| bytes <= size_of::<u64>() * MAX_ELEMENTS;
    let scratch_fits = set
        .ports
        .iter()
        .all(|port| !matches!(*port, Port::Scratch(bytes) if !fits(bytes)));
    require(scratch_fits && fits(set.reserved_bytes), Rule::OutOfBounds)?;
    let is_routed = |position: usize| matches!(set.ports[position], Port::Routed(_));
    require(
        set.overwrites.as_ref().is_none_or(|(out, _)| is_routed(*out)),
        Rule::Malformed("scratch overwrites nothing"),
    )
}

/// Checks each variable's mapping once.
struct Mapped<'a> {
    program: &'a Program,
    known: Vec<bool>,
}

impl Mapped<'_> {
    fn check(&mut self, var: Var) -> Result<(), Breach> {
        let Some(variable) = self
            .program
            .variables
            .get(var.id)
            .filter(|variable| variable.handle == var)
        else {
            return require(false, Rule::Malformed("it belongs to another program"));
        };
        if std::mem::replace(&mut self.known[var.id], true) {
            return Ok(());
        }
        let Some(mapping) = variable
            .mapping
            .as_ref()
            .filter(|mapping| mapping.elements() == var.elements())
        else {
            return require(false, Rule::Unmapped);
        };
        require(var.elements() <= MOST_ELEMENTS, Rule::OutOfBounds)?;
        require(
            mapping.tiles().iter().all(|&tile| tile < self.program.target.tiles),
            Rule::NoSuchTile,
        )
    }
}

/// `step` is left out for the steps of a shortcut, which may write what is sealed.
fn access(program: &Program, port: &Routed, step: Option<usize>) -> Result<(), Breach> {
    let variable = &program.variables[port.route.var.id];
    let has_type = port.expected.is_none_or(|dtype| dtype == variable.handle.dtype());
    require(has_type, Rule::Malformed("the vertex expects another type"))?;
    if port.access == Access::Read {
        return Ok(());
    }
    let is_halo = |follow: &Follow| matches!(follow, Follow::Halo(_));
    require(
        (port.route.as_pattern()).is_none_or(|pattern| !pattern.follows.iter().any(is_halo)),
        Rule::Malformed("a halo cannot be written"),
    )?;
    require(
        !matches!(variable.source, Source::Constant(_)),
        Rule::Malformed("a constant cannot be written"),
    )?;
    require(
        step.zip(variable.sealed_from)
            .is_none_or(|(step, sealed_from)| step < sealed_from),
        Rule::Sealed,
    )
}

fn is_within(region: Region, len: usize) -> bool {
    let elements = region
        .shape
        .iter()
        .try_fold(1, |elements: usize, &size| elements.checked_mul(size.max(1)));
    let extent = region.extent();
    elements.is_some_and(|elements| elements <= MOST_ELEMENTS) && extent.start >= 0 && extent.end <= len as i128
}

fn bounds(set: &Set, route: &Route) -> Result<(), Breach> {
    let elements = route.var.elements();
    let reach = route
        .view
        .as_ref()
        .map_or(0..route.window.end as i128, |view| view.extent());
    require(
        route.window.len() <= MOST_ELEMENTS && route.row_count <= MOST_ELEMENTS,
        Rule::OutOfBounds,
    )?;
    require(reach.start >= 0 && reach.end <= elements as i128, Rule::OutOfBounds)?;
    let mut diagonals = route.band.iter().flat_map(|band| band.0.iter());
    let is_sound = |own: &Diagonal| own.entries.end <= MOST_ELEMENTS && own.rows <= MAX_ELEMENTS && route.is_plain();
    require(diagonals.all(is_sound), Rule::OutOfBounds)?;
    let entries = match &route.rows {
        Rows::Direct => None,
        Rows::Listed(rows) => {
            require(
                rows.iter().all(|&row| row == SKIP || (row as usize) < route.row_count),
                Rule::OutOfBounds,
            )?;
            Some(rows.len())
        }
        Rows::Indexed(_) => Some(MAX_ELEMENTS),
    };
    let is_in_bounds = |part: Part| match entries {
        None => is_within(
            Region {
                shape: part.shape(),
                ..part.row.narrowed(0, part.rows.start..part.rows.start)
            },
            route.window.end,
        ),
        Some(entries) => {
            let rows = |count: usize| part.row.narrowed(0, 0..count);
            part.rows.end <= entries
                && is_within(rows(route.row_count), route.window.end)
                && is_within(
                    Region {
                        strides: [0; AXES],
                        offset: 0,
                        ..rows(part.rows.len())
                    },
                    1,
                )
        }
    };
    let one_each = |parts: usize| {
        require(
            parts == set.cells.grid.vertices(),
            Rule::Malformed("there must be one block for each vertex"),
        )
    };
    let is_short = |strides: &[isize]| strides.iter().all(|stride| stride.unsigned_abs() <= MOST_ELEMENTS / 2);
    match &route.parts {
        Parts::Pattern(pattern) => {
            let is_sound = pattern.follows.iter().all(|follow| match *follow {
                Follow::Axis(axis) | Follow::Piece(axis) => axis < AXES,
                Follow::Whole(len) => len <= MOST_ELEMENTS,
                Follow::Halo(halo) => {
                    let sizes = [halo.grain, halo.step, halo.spread, halo.rows.saturating_mul(halo.width)];
                    halo.axis < AXES && sizes.iter().all(|size| (1..=MOST_ELEMENTS).contains(size))
                }
            });
            require(
                is_sound,
                Rule::Malformed("its pattern follows an axis that the grid does not have"),
            )?;
            require(
                is_short(&pattern.strides) && is_in_bounds(route.part(&set.cells, &set.cells.all())),
                Rule::OutOfBounds,
            )
        }
        Parts::Regions(regions) => {
            one_each(regions.len())?;
            set.vertices().try_for_each(|cell| {
                let fits = is_short(&regions[set.cells.number(cell)].strides)
                    && is_in_bounds(route.part(&set.cells, &crate::grid::alone(cell)));
                require_on(set.tile(cell), fits, Rule::OutOfBounds)
            })
        }
        Parts::Blocks { width, blocks } => {
            one_each(blocks.len())?;
            set.vertices().try_for_each(|cell| {
                let block = &blocks[set.cells.number(cell)];
                let is_ordered = block.rows.start <= block.rows.end && block.columns.start <= block.columns.end;
                let fits = is_ordered
                    && block.rows.end <= entries.unwrap_or(route.row_count)
                    && block.columns.end <= *width
                    && *width <= MAX_ELEMENTS
                    && is_in_bounds(route.part(&set.cells, &crate::grid::alone(cell)));
                require_on(set.tile(cell), fits, Rule::OutOfBounds)
            })
        }
    }
}

/// The rules between an operand and the one that is its table, or that it is exchanged through.
fn links(program: &Program, set: &Set, port: &Routed) -> Result<(), Breach> {
    let route = &port.route;
    if let Some(local) = port.through.map(|local| set.port(local)) {
        let are_alike = local.route.var.dtype() == route.var.dtype()
            && set
                .vertices()
                .all(|cell| set.part(local, cell).elements() == set.part(port, cell).elements());
        require(
            are_alike,
            Rule::Malformed("the two ends of an exchange differ in type or size"),
        )?;
    }
    let Some(table) = route.table() else { return Ok(()) };
    let is_streamed = program.variables[route.var.id].mapping().is_streamed();
    require(program.target.is_indexed() || is_streamed, Rule::IndexedExchange)?;
    let is_plain = route.view.is_none() && port.access != Access::Update;
    require(
        is_plain,
        Rule::Malformed("an indexed exchange gets or puts rows of a plain matrix"),
    )?;
    if port.access == Access::Write {
        disjoint_lanes(set, port)?;
    }
    set.vertices().try_for_each(|cell| {
        let words = match &set.ports[table.port] {
            &Port::Scratch(bytes) => (port.access == Access::Write).then_some(bytes / size_of::<i32>()),
            Port::Routed(own) => {
                // The table of a get must be there before any indexed exchange.
                let is_ready =
                    port.access == Access::Write || own.access != Access::Write && own.route.table().is_none();
                let is_table = own.route.var.dtype() == DType::I32 && own.through.is_none();
                (is_ready && is_table).then(|| set.part(own, cell).elements())
            }
        };
        let holds_entries = words.is_some_and(|words| set.part(port, cell).rows.end <= words);
        require_on(
            set.tile(cell),
            holds_entries,
            Rule::Malformed("its table does not hold an i32 entry for each row"),
        )
    })
}

/// Two puts then touch the same memory only if they name the same row of the same lane.
fn disjoint_lanes(set: &Set, port: &Routed) -> Result<(), Breach> {
    let lanes: HashSet<Region> = set
        .vertices()
        .map(|cell| set.part(port, cell).row)
        .filter(|row| !row.is_empty())
        .collect();
    let Some(first) = lanes.iter().min_by_key(|row| row.offset) else {
        return Ok(());
    };
    let pitch = first.strides[0].max(0) as usize;
    let mut columns = Bits::new(pitch);
    let is_apart = |row: &Region| {
        let span = row
            .span()
            .map(|span| span.start - first.offset..span.end - first.offset);
        row.strides[0] == first.strides[0]
            && span.is_some_and(|span| span.end <= pitch && columns.insert(span.clone()) == span.len())
    };
    require(
        lanes.iter().all(is_apart),
        Rule::Malformed("column ranges must be equal or disjoint"),
    )
}

fn folding(set: &Set) -> Result<(), Breach> {
    let Some((position, _)) = &set.fold else {
        return Ok(());
    };
    let route = &set.port(*position).route;
    let is_only_result = set.routed().all(|(other, port)| {
        let is_operand = port.access == Access::Read && port.route.var != route.var;
        (other == *position || is_operand)
            && port.route.as_pattern().is_some()
            && port.through.is_none()
            && port.route.table().is_none()
    });
    let is_well_formed = is_only_result
        && set.price.is_some()
        && set.vertex.is_some()
        && set.waves.len() == set.cells.grid.supersteps()
        && route.is_plain()
        && route.as_pattern().is_some_and(|pattern| !pattern.follows_axis(0))
        && route.part(&set.cells, &set.cells.all()).elements() == route.var.elements();
    require(
        is_well_formed,
        Rule::Malformed("a fold must be the only result of a priced grid of static patterns, and be whole"),
    )
}

/// The ends of a shortcut have the sizes that its one move needs.
fn composition(program: &Program, effect: &Effect) -> Result<(), Breach> {
    let fits = match *effect {
        Effect::Assign { resident, value } => {
            let source = |var: Var| &program.variables[var.id].source;
            matches!(
                (source(resident), source(value)),
                (Source::Resident(_), Source::Vertices)
            ) && (resident.dtype(), resident.elements()) == (value.dtype(), value.elements())
        }
        Effect::Copy { from, to } => from != to && (from.dtype(), from.elements()) == (to.dtype(), to.elements()),
        Effect::Order(rows) | Effect::Restore(rows) => {
            rows.positions.dtype() == DType::I32
                && rows.home.dtype() == rows.ordered.dtype()
                && rows.rows() > 0
                && rows.ordered.elements().is_multiple_of(rows.rows())
                && rows.offset.saturating_add(rows.ordered.elements()) <= rows.home.elements()
        }
        Effect::Computed {
            ref reads, ref writes, ..
        } => {
            let is_computed = |var: &Var| matches!(program.variables[var.id].source, Source::Vertices);
            writes
                .iter()
                .enumerate()
                .all(|(nth, var)| is_computed(var) && !reads.contains(var) && !writes[..nth].contains(var))
        }
    };
    require(
        fits,
        Rule::Malformed("the two ends of a permutation, a copy or an assignment differ in type or size"),
    )
}
