//! Profiles of a stand-alone vertex program, in every format.

mod advice;
#[cfg(unix)]
mod browser;
#[cfg(unix)]
mod chromium;
mod compare;
mod files;
mod findings;
#[cfg(unix)]
mod jupyter;
mod summary;
mod system;
mod totals;

use std::panic::Location;

use zellige_data::DType;
use zellige_machine::{Executable, OpInfo, Placed, Program, RunOptions, Target};
use zellige_profile::{Format, Language, Measure, Outcome, Profile, Remedy, Stage, System};

const HOSTILE: &str = r#"</script><img src=x onerror="window.hacked=1"><!--"'&amp;"#;

/// Adds an op of one step, in which tile `i` writes `elements[i]` elements and is charged for as many instructions.
#[track_caller]
fn fill(program: &mut Program, name: &str, label: &str, elements: &[usize]) {
    let plan = vec![format!("the plan of {label}")];
    let op = program.add_op(OpInfo {
        name: name.into(),
        label: label.into(),
        source: Some(Location::caller().into()),
        plan,
    });
    program.attribute_to(op);
    add_step(program, label, elements);
}

fn add_step(program: &mut Program, label: &str, elements: &[usize]) {
    let mut set = program.compute_set(label, &(0..elements.len()).collect::<Vec<_>>());
    let (_, shards) = set.own(label, DType::F32, elements.iter().copied());
    let out = set.write::<f32>(shards);
    set.run(move |tile| {
        let out = tile.write(out);
        out.fill(1.0);
        tile.meter.instructions(out.len());
        Ok(())
    });
}

/// An even op, a lopsided one that makes tile 2 the fullest, and the costliest one within two loops.
fn placed(target: Target) -> Placed {
    let mut program = Program::new(target.with_tiles(8));
    fill(&mut program, "even", "first", &[1000; 8]);
    fill(&mut program, "lopsided", HOSTILE, &[10, 10, 50_000, 10]);
    program.repeat(20, |program| {
        program.repeat(10, |program| fill(program, "looped", "last", &[2000]))
    });
    program.place().unwrap()
}

fn run(placed: Placed) -> Profile {
    let mut executable = Executable::new(placed).unwrap();
    let options = RunOptions {
        profile: true,
        ..RunOptions::default()
    };
    let run = executable.run(&[], &[], options).unwrap();
    Profile::of_run(executable.placed(), &run.report)
        .unwrap()
        .with_iterations(1)
}

fn profile() -> Profile {
    run(placed(Target::mk2_indexed()))
}

/// Ops of three kinds, each in a module of its own, a hundred to a block.
fn many_ops(count: usize) -> Profile {
    let mut program = Program::new(Target::mk2().with_tiles(8).with_tile_bytes(1 << 24));
    for op in 0..count {
        let label = format!("model/block{}/layer{op}", op / 100);
        fill(&mut program, ["matmul", "gather", "scatter"][op % 3], &label, &[op + 1]);
    }
    run(program.place().unwrap())
}

/// A plan for tiles of 300,000 bytes.
fn outcome(cycles: Option<u64>, peak_tile_bytes: usize) -> Outcome {
    Outcome {
        cycles,
        peak_tile_bytes,
        fits: peak_tile_bytes <= 300_000,
    }
}

fn remedy(name: &str, before: Outcome, after: Outcome) -> Remedy {
    Remedy {
        name: name.into(),
        line: format!("apply({name})"),
        caveat: String::new(),
        compiles_less: false,
        before,
        after,
    }
}

/// Two replicas of a pipeline on two chips.
fn pipeline() -> System {
    let stage = |name: &str, chip, busy| Stage {
        name: name.into(),
        chip,
        busy,
        idle: 400_000 - busy,
    };
    System {
        chips: 2,
        replicas: 2,
        link_cycles: 0,
        replica_cycles: 100_000,
        stages: vec![stage("encoder", 0, 100_000), stage(HOSTILE, 1, 380_000)],
    }
}

/// A profile with all that a compiler can add.
fn annotated() -> Profile {
    let profile = profile().with_system(pipeline()).unwrap();
    let tried = [
        Remedy {
            caveat: HOSTILE.into(),
            ..remedy(HOSTILE, profile.outcome(), outcome(Some(400_000), 102_400))
        },
        remedy("constant", profile.outcome(), outcome(Some(100_000), 204_800)),
        remedy("sort", profile.outcome(), profile.outcome()),
    ];
    let measures = [("Recomputed 3 activations", 12_000), (HOSTILE, -1)];
    let measures = measures.map(|(name, cycles)| Measure {
        name: name.into(),
        cycles: Some(cycles),
    });
    profile.with_advice(Language::Python, tried).with_fitting(measures)
}

fn too_large() -> Placed {
    placed(Target::mk2().with_tile_bytes(100_000))
}

fn written(profile: &Profile, format: Format) -> String {
    let mut text = Vec::new();
    profile.write(format, &mut text).unwrap();
    String::from_utf8(text).unwrap()
}

fn with_first_step_skipped() -> Profile {
    let mut executable = Executable::new(placed(Target::mk2())).unwrap();
    let mut report = executable.run(&[], &[], RunOptions::default()).unwrap().report;
    report.steps[0] = Default::default();
    Profile::of_run(executable.placed(), &report).unwrap()
}
