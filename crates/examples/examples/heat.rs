//! Heat spreads over a plate whose edge stays as it is. Each tile keeps a band of rows, and in each step the exchange
//! brings it a halo: the row above its band and the row below.

use zellige::machine::{Executable, Mapping, Operation, Program, Route, RunOptions, Var};
use zellige::prelude::*;
use zellige::{CustomOp, Type, custom};

const RATE: f32 = 0.2;

/// The next temperatures of a row, which is not on the edge.
fn relax([above, row, below]: [&[f32]; 3], next: &mut [f32]) {
    next.copy_from_slice(row);
    for x in 1..row.len() - 1 {
        next[x] += RATE * (above[x] + below[x] + row[x - 1] + row[x + 1] - 4.0 * row[x]);
    }
}

/// Adds the steps, and returns the variable that holds the plate afterwards.
fn diffuse(program: &mut Program, start: Var, width: usize, steps: usize) -> Var {
    let bands = Mapping::even(start.elements(), width, program.target().tiles);
    let plate = program.mapped("plate", DType::F32, bands.clone());
    let (own, len) = (program.shards(plate), plate.elements());
    let mut load = program.compute_set("load", bands.tiles());
    load.fetch(Route::spans(start, bands.shards()), own.clone());
    load.exchange();

    program.repeat(steps, |program| {
        let mut set = program.compute_set("relax", bands.tiles());
        // The exchange copies these before any vertex runs. At the edge a halo is empty.
        let above = set.read::<f32>(Route::spans(
            plate,
            bands.shards().map(|band| band.start.saturating_sub(width)..band.start),
        ));
        let below = set.read::<f32>(Route::spans(
            plate,
            bands.shards().map(|band| band.end..len.min(band.end + width)),
        ));
        let (band, old) = (
            set.update::<f32>(own),
            set.scratch::<f32>(bands.shard(0).len() + 2 * width),
        );
        set.run(move |tile| {
            let (band, old, above, below) = (tile.write(band), tile.write(old), tile.read(above), tile.read(below));
            let old = &mut old[..above.len() + band.len() + below.len()];
            old.iter_mut()
                .zip(above.iter().chain(&*band).chain(below))
                .for_each(|(old, &now)| *old = now);
            for (first, next) in (0..old.len().saturating_sub(2 * width))
                .step_by(width)
                .zip(band[width - above.len()..].chunks_mut(width))
            {
                relax([0, 1, 2].map(|row| &old[first + row * width..][..width]), next);
            }
            tile.meter.charge(Operation::Copy, DType::F32, old.len());
            tile.meter.charge(Operation::Arithmetic, DType::F32, 6 * band.len());
            Ok(())
        });
    });
    plate
}

/// This many steps, as an op.
struct Heat(usize);

impl CustomOp for Heat {
    fn name(&self) -> &'static str {
        "heat"
    }

    fn output(&self, inputs: &[Type]) -> Result<Type, String> {
        match inputs {
            [plate] if plate.dtype == DType::F32 && plate.shape.len() == 2 => Ok(plate.clone()),
            _ => Err(format!("{inputs:?} is not one f32 matrix")),
        }
    }

    fn native(&self, inputs: &[&Tensor]) -> Result<Tensor, String> {
        let (mut plate, shape) = (inputs[0].to_vec::<f32>(), inputs[0].shape());
        for _ in 0..self.0 {
            let old = plate.clone();
            let rows: Vec<&[f32]> = old.chunks(shape[1]).collect();
            rows.windows(3)
                .zip(plate.chunks_mut(shape[1]).skip(1))
                .for_each(|(rows, next)| relax([rows[0], rows[1], rows[2]], next));
        }
        Tensor::new(shape, &plate).map_err(|error| error.to_string())
    }

    fn lower(&self, program: &mut Program, inputs: &[(Var, Type)], plate: &Type) -> Var {
        diffuse(program, inputs[0].0, plate.shape[1], self.0)
    }
}

#[cfg_attr(test, test)]
fn main() -> zellige::Result<()> {
    let (start, target) = (
        Tensor::uniform(&[200, 100], 0.0, 100.0, 1),
        Target::mk2().with_tiles(64),
    );

    // Inside a model, through the harness.
    let outputs = inference_model(|[plate]| custom(Heat(50), &[plate]))
        .with_options(Options::new().target(target.clone()))
        .check([&start])?;

    // Alone, as a bare tile program.
    let mut program = Program::new(target);
    let input = program.input("start", DType::F32, start.len());
    program.map(input, Mapping::even(start.len(), 1, 64));
    let plate = diffuse(&mut program, input, 100, 50);
    program.output(plate);
    let run = Executable::new(program.place()?)?.run(&[start.buffer().clone()], &[], RunOptions::default())?;

    assert_eq!(run.outputs[0].elements::<f32>(), outputs[0].as_slice::<f32>()?);
    println!(
        "50 steps match the native twin, in {} supersteps and {} cycles on mk2",
        run.report.supersteps, run.report.cycles
    );
    Ok(())
}
