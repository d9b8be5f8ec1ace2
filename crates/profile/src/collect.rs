//! Makes a profile from a program and the report of a run.

use zellige_machine::{self as machine, LiveStep, OpInfo, Placed, Report, StepCost, Target};

use crate::{Activity, Buffer, Chip, Cost, Error, Live, Loop, Memory, Op, Profile, Result, Run, Step, System, Tile};

impl Profile {
    /// The memory of a program, whether or not it fits.
    pub fn of_memory(placed: &Placed) -> Self {
        collect(placed, None)
    }

    /// The memory of a program and the cycles of a run of it. The tiles' busy cycles and traffic are there if the
    /// run had [`RunOptions::profile`](machine::RunOptions::profile).
    pub fn of_run(placed: &Placed, report: &Report) -> Result<Self> {
        let program = placed.program();
        let is_its_report =
            report.steps.len() == program.steps().len() && [0, program.target().tiles].contains(&report.tiles.len());
        if is_its_report {
            Ok(collect(placed, Some(report)))
        } else {
            Err(Error::ForeignReport)
        }
    }
}

fn collect(placed: &Placed, report: Option<&Report>) -> Profile {
    let (program, memory) = (placed.program(), placed.memory());
    let mut ops = Vec::new();
    let mut steps = Vec::new();
    let mut loops = Vec::new();
    let mut positions = vec![None; program.ops().len()];
    let mut last_step_on_tile = vec![None; program.target().tiles];
    for (index, (info, live_step)) in program.steps().zip(&memory.steps).enumerate() {
        let op = *positions[info.op].get_or_insert_with(|| {
            let stage = program.stages().get(info.phase.stage);
            ops.push(Op {
                stage: stage.map(|stage| format!("stage “{}” on chip {}", stage.name, stage.chip)),
                ..describe(&program.ops()[info.op])
            });
            ops.len() - 1
        });
        let tiles = info
            .tiles
            .iter()
            .filter(|&&tile| last_step_on_tile[tile].replace(index) != Some(index))
            .count();
        let cost = report
            .map(|report| cost(&report.steps[index], program.target()))
            .unwrap_or_default();
        let owner = &mut ops[op];
        owner.tiles = owner.tiles.max(tiles);
        owner.live_bytes = owner.live_bytes.max(live_step.tile_bytes);
        owner.cost = [owner.cost, cost].into_iter().sum();
        steps.push(Step {
            name: info.name.into(),
            op,
            tiles,
            cost,
            live: live(live_step),
        });
    }
    find_loops(program.flow(), 0, &mut 0, &mut loops);

    // The first of equal peaks, which is the step that a refusal names.
    let peak = memory
        .steps
        .iter()
        .enumerate()
        .rev()
        .max_by_key(|(_, step)| step.tile_bytes);
    let tiles = memory.tiles.iter().enumerate().map(|(index, tile)| {
        let activity = report.and_then(|report| report.tiles.get(index));
        let activity = activity.map(|activity| Activity {
            busy: activity.busy,
            traffic: activity.bytes,
        });
        Tile {
            data: tile.data,
            code: tile.code,
            state: tile.state,
            exchange: tile.exchange,
            activity,
        }
    });
    Profile {
        title: "Profile".into(),
        target: chip(program.target()),
        memory: Memory {
            peak_tile_bytes: placed.peak_tile_bytes(),
            fullest_tile: memory.fullest_tile,
            peak_step: peak.map(|(index, _)| index).filter(|&index| index < steps.len()),
            largest: peak.map(|(_, step)| live(step).largest).unwrap_or_default(),
            tiles_used: placed.tiles_used(),
        },
        run: report.map(|report| Run {
            cost: steps.iter().map(|step| step.cost).sum(),
            host_bytes: report.host_bytes,
            iterations: None,
        }),
        tiles: tiles.collect(),
        ops,
        steps,
        loops,
        system: System {
            chips: program.target().chips,
            link_cycles: report
                .iter()
                .flat_map(|report| &report.steps)
                .map(|step| step.links)
                .sum(),
            ..System::default()
        },
        fitting: Vec::new(),
        advice: None,
        answers: None,
        host_work: Vec::new(),
        joules: None,
        square_millimetres: None,
    }
}

fn chip(target: &Target) -> Chip {
    let &Target {
        tiles,
        tile_bytes,
        clock_ghz,
        host_gb_per_second,
        ..
    } = target;
    Chip {
        name: target.name.clone(),
        what_if: target.is_indexed(),
        tiles,
        tile_bytes,
        clock_ghz,
        host_gb_per_second,
    }
}

fn describe(op: &OpInfo) -> Op {
    let source = op.source.as_ref().map(ToString::to_string);
    Op {
        name: op.name.clone(),
        label: op.label.clone(),
        source,
        plan: op.plan.clone(),
        ..Op::default()
    }
}

fn cost(step: &StepCost, target: &Target) -> Cost {
    let &StepCost {
        supersteps,
        compute,
        sync,
        exchange,
        slowest_vertex,
        all_vertices,
        bytes,
        ..
    } = step;
    // A last superstep with a few short vertices can take the ratio below 1.
    let mean_vertex = (slowest_vertex as f64 / step.imbalance().max(1.0)).round() as u64;
    let chip_bytes_per_cycle = target.exchange.bytes_per_cycle * target.tiles as f64;
    let least_exchange = (bytes as f64 / chip_bytes_per_cycle).ceil() as u64;
    Cost {
        supersteps,
        compute,
        sync,
        exchange,
        slowest_vertex,
        mean_vertex,
        bytes,
        least_compute: all_vertices.div_ceil(target.tiles as u64),
        // Bytes that stay on their tile, or that several tiles hear at once, can beat the rate.
        least_exchange: least_exchange.min(exchange),
    }
}

fn live(step: &LiveStep) -> Live {
    let largest = step
        .largest
        .iter()
        .map(|(name, bytes)| Buffer {
            name: name.clone(),
            bytes: *bytes,
        })
        .collect();
    Live {
        tile_bytes: step.tile_bytes,
        chip_bytes: step.chip_bytes,
        largest,
    }
}

fn find_loops(flow: &[machine::Step], depth: usize, next_step: &mut usize, loops: &mut Vec<Loop>) {
    for step in flow {
        match step {
            machine::Step::Once(index) => *next_step = index + 1,
            machine::Step::Repeat(times, body) => {
                let position = loops.len();
                loops.push(Loop {
                    steps: *next_step..*next_step,
                    times: *times,
                    depth,
                });
                find_loops(body, depth + 1, next_step, loops);
                loops[position].steps.end = *next_step;
                if loops[position].steps.is_empty() {
                    loops.truncate(position);
                }
            }
        }
    }
}
