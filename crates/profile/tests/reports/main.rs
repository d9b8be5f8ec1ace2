//! Profiles of a stand-alone vertex program, in every format.

#[cfg(unix)]
mod browser;
#[cfg(unix)]
mod chromium;
mod compare;
mod files;
mod summary;

use std::panic::Location;

use zellige_data::DType;
use zellige_machine::{Executable, OpInfo, Placed, Program, RunOptions, Target};
use zellige_profile::{Format, Profile};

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

fn profile() -> Profile {
    let mut executable = Executable::new(placed(Target::default())).unwrap();
    let run = executable
        .run(
            &[],
            &[],
            RunOptions {
                profile: true,
                ..RunOptions::default()
            },
        )
        .unwrap();
    Profile::of_run(executable.placed(), &run.report).unwrap()
}

fn too_large() -> Placed {
    placed(Target::mk2().with_tile_bytes(100_000))
}

fn written(profile: &Profile, format: Format) -> String {
    let mut text = Vec::new();
    profile.write(format, &mut text).unwrap();
    String::from_utf8(text).unwrap()
}
