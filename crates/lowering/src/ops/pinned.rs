//! The steps of a tile program, on the tiles that its author chose.
//!
//! A vertex's graph is planned as any other, for a machine of one tile. Each vertex runs that program on its own shards,
//! and so has the kernels, the prices and the working memory of zellige's own ops.

use std::collections::HashSet;
use std::sync::{Arc, Mutex, PoisonError};

use zellige_data::Buffer;
use zellige_graph::tiles::{Pinned, Task, Vertex};
use zellige_graph::{Graph, Op, Origin, Role, Type};
use zellige_machine::{
    Block, Executable, Fault, Foreseen, Mapping, Meter, Program, Report, Route, Run, RunOptions, Target, Var,
};

use crate::builder::Builder;
use crate::formula::{Formula, Operand};
use crate::ops::elementwise::{overwrite, stored};
use crate::walk::{self, Memory};
use crate::{Error, Settings};

/// Returns each result.
pub fn lower(
    builder: &mut Builder<'_>,
    step: &Pinned,
    origin: &Origin,
    mut inputs: Vec<Formula>,
    ty: &Type,
) -> Result<Vec<Formula>, Error> {
    let available = builder.chip().tiles();
    if let Some(tile) = step.tiles.iter().find(|&&tile| tile >= available) {
        return Err(Error::Graph(zellige_graph::Error::BadArgument {
            op: walk::describe(origin).to_string(),
            reason: format!("there is no tile {tile}; the last is {}", available - 1),
        }));
    }
    let tiles = builder.own_tiles(&step.tiles);
    match &step.task {
        Task::Fetch(sources) => {
            let width = ty.elements() / tiles.len();
            Ok(vec![fetch(builder, inputs.remove(0), sources, &tiles, width).into()])
        }
        Task::Run(vertex) => run(builder, vertex, inputs, &tiles),
    }
}

/// For each vertex, one row of an operand.
fn rows(builder: &mut Builder<'_>, operand: &Operand, width: usize, rows: impl Iterator<Item = usize>) -> Route {
    builder.spread(operand.var, width);
    let block = |row: usize| Block {
        rows: row..row + 1,
        columns: 0..width,
    };
    Route::blocks(operand.var, width, rows.map(block)).of_view(&operand.view)
}

fn fetch(builder: &mut Builder<'_>, whole: Formula, sources: &[usize], tiles: &[usize], width: usize) -> Var {
    let dtype = whole.dtype();
    let mapping = Mapping::new(tiles.iter().map(|&tile| (tile, width)));
    let keeps_order = sources.iter().copied().eq(0..whole.elements / width);
    // A shard that is too large gets a variable of its own, whose name says which line made it.
    let fits = width * dtype.size() <= builder.chip().target.tile_bytes;
    if let Some(operand) = (whole.as_operand()).filter(|operand| keeps_order && fits && operand.is_whole()) {
        if builder.mapping(operand.var).is_none() {
            builder.program().map(operand.var, mapping.clone());
        }
        if builder.mapping(operand.var) == Some(&mapping) {
            return operand.var;
        }
    }
    let name = builder.name();
    let shards = builder.program().mapped(&name, dtype, mapping);
    if keeps_order && whole.as_operand().is_none() {
        overwrite(builder, shards, whole);
        return shards;
    }
    let operand = stored(builder, whole);
    let from = rows(builder, &operand, width, sources.iter().copied());
    let to = builder.program().shards(shards);
    let mut set = builder.step_on("fetch shards", tiles);
    set.fetch(from, to);
    set.exchange();
    shards
}

fn run(
    builder: &mut Builder<'_>,
    vertex: &Vertex,
    inputs: Vec<Formula>,
    tiles: &[usize],
) -> Result<Vec<Formula>, Error> {
    let body = &vertex.body;
    let types: Vec<&Type> = body.outputs.iter().map(|&(_, id)| &body[id].ty).collect();
    let operand_bytes: usize = body.inputs.iter().chain(types.iter().copied()).map(Type::bytes).sum();
    let program = for_one_tile(builder, body)?;
    let placed = program.clone().place()?;
    let estimate = placed.estimate(0, &Foreseen::new());
    let is_exact = estimate.assumed.is_empty();
    let expected = charge_for(&estimate.report, operand_bytes);
    let expected_cycles = builder.chip().compute_cycles(expected);

    let own_rows = |(input, ty): (Formula, &Type)| {
        let operand = (ty.elements() > 0).then(|| stored(builder, input))?;
        Some(rows(builder, &operand, ty.elements(), 0..tiles.len()))
    };
    let routes: Vec<Option<Route>> = inputs.into_iter().zip(&body.inputs).map(own_rows).collect();
    let name = builder.name();
    let first = builder.program().steps().len();
    let mut set = builder.step_on(&vertex.name, tiles);
    let reads: Vec<_> = routes.into_iter().map(|route| Some(set.read_bytes(route?))).collect();
    let mut results = Vec::new();
    let mut writes = Vec::new();
    for ty in types {
        if ty.elements() == 0 {
            results.push(Formula::splat(ty.dtype, 0, 0.0));
            writes.push(None);
            continue;
        }
        let (var, route) = set.own(&name, ty.dtype, vec![ty.elements(); tiles.len()]);
        set.program().watch(var);
        results.push(var.into());
        writes.push(Some(set.write_bytes(route)));
    }
    set.reserve(placed.peak_tile_bytes().saturating_sub(operand_bytes));
    if is_exact {
        set.priced(move |meter, _| expected(meter));
    }
    let runner = Runner {
        program,
        idle: Mutex::default(),
    };
    set.run(move |tile| {
        let own = |read: &Option<_>| Arc::new(Buffer::from_slice::<u8>(read.map_or(&[], |read| tile.read(read))));
        let run = runner.run(&reads.iter().map(own).collect::<Vec<_>>())?;
        for (write, result) in writes.iter().zip(&run.outputs) {
            write
                .iter()
                .for_each(|&write| tile.write(write).copy_from_slice(result));
        }
        if !is_exact {
            charge_for(&run.report, operand_bytes)(tile.meter);
        }
        Ok(())
    });
    let turns = tiles.len().div_ceil(tiles.iter().collect::<HashSet<_>>().len());
    builder.program().expect_since(first, turns as f64 * expected_cycles);
    Ok(results)
}

/// What a vertex charges for one run of its program. The step itself counts the bytes of the operands.
fn charge_for(report: &Report, operand_bytes: usize) -> impl Fn(&mut Meter) + Copy + use<> {
    let (cycles, mut activity) = (report.cycles, report.activity());
    activity.memory_bytes = activity.memory_bytes.saturating_sub(operand_bytes as u64);
    activity.exchange_bytes = 0;
    move |meter| meter.add(cycles, &activity)
}

/// One tile, whose steps follow each other within a vertex, and so need neither a launch nor a sync.
fn one_tile(chip: &Target) -> Target {
    let mut tile = chip.one_chip().with_tiles(1);
    tile.compute.launch = 0.0;
    tile.exchange.sync = 0.0;
    tile.exchange.start = 0.0;
    tile.exchange.indexed_row = None;
    tile
}

fn for_one_tile(builder: &Builder<'_>, body: &Graph) -> Result<Program, Error> {
    let chip = builder.chip();
    let settings = Settings {
        target: one_tile(chip.target),
        plan: chip.plan,
        passes: chip.passes,
        ..Settings::default()
    };
    // As outputs, the shards stay whole to the end, so that no working memory is counted on theirs.
    let mut keeping = body.clone();
    for (id, node) in body.iter() {
        if let Op::Input(position) = node.op {
            keeping.outputs.push((Role::Out(position), id));
        }
    }
    // The step's own stage has chosen its chip.
    if !body.stages().is_empty() {
        Arc::make_mut(&mut keeping.origins)
            .iter_mut()
            .for_each(|origin| origin.block = None);
    }
    let memory = Memory {
        is_tight: chip.is_tight,
        ceilings: &Default::default(),
        streamed: &HashSet::new(),
    };
    let evaluate = |_: &_, _: &_, _: &[&_]| unreachable!("only a sample is evaluated, and a vertex has none");
    Ok(walk::lower(&[&keeping], &settings, &memory, evaluate, &|| Ok(()))?.program)
}

/// Runs a vertex's program, for as many of the host's threads as ask at once.
struct Runner {
    program: Program,
    idle: Mutex<Vec<Executable>>,
}

impl Runner {
    fn run(&self, shards: &[Arc<Buffer>]) -> Result<Run, Fault> {
        let fault = |error| match error {
            zellige_machine::Error::Fault { fault, .. } => fault,
            other => Fault::Panic(other.to_string()),
        };
        let idle = || self.idle.lock().unwrap_or_else(PoisonError::into_inner);
        let spare = idle().pop();
        let load = || Executable::new(self.program.clone().place()?);
        let mut executable = spare.map_or_else(load, Ok).map_err(fault)?;
        let run = executable.run(shards, &[], RunOptions::default());
        idle().push(executable);
        run.map_err(fault)
    }
}
