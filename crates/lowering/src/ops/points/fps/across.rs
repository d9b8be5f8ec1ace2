//! Sampling with one or two supersteps for each pick.
//!
//! A cloud's buckets are dealt round some tiles, so that those near any one point are spread over them. Each tile
//! keeps a candidate: its point that is farthest from every pick. In each superstep a tile reads all its cloud's
//! candidates, takes the best as the pick, and updates the few buckets whose boxes the pick can reach. If there are
//! many or wide candidates, a superstep of its own chooses among them, and the tiles read only the best.

use std::collections::HashMap;
use std::ops::Range;

use zellige_data::{Audited, DType, Element};
use zellige_kernels::points::{self, Sampling, Shape, Visits};
use zellige_kernels::{Real, with_real};
use zellige_machine::{Block, ComputeSet, Operation, Out, Program, Route, Tile, Var};

use super::{CANDIDATE_STEP, HEADER, Sample, pick_work};
use crate::builder::Builder;
use crate::ops::points::cloud::{Packed, Part};
use crate::planning::cuts::{end_to_end, ladder, pieces};
use crate::planning::{Candidate, Cost, Strategy};

/// A part's counters before its boxes' ids: the picks so far, and the slot of its candidate.
const COUNTERS: usize = 2;

#[derive(Clone, Copy)]
pub(super) struct AcrossTiles;

#[derive(Clone, Copy)]
pub(super) struct Plan {
    /// The most buckets on one tile.
    each: usize,
    /// The words of each candidate that one vertex takes, if the pick is chosen in a step of its own.
    relay: Option<usize>,
    is_ordered: bool,
}

/// A variable with one shard for each part.
struct Shards {
    var: Var,
    spans: Vec<Range<usize>>,
}

impl Shards {
    fn port<E: Element>(&self, set: &mut ComputeSet<'_>, parts: &[usize], is_new: bool) -> Out<E> {
        let route = Route::spans(self.var, parts.iter().map(|&part| self.spans[part].clone())).local();
        if is_new { set.write(route) } else { set.update(route) }
    }
}

/// What a tile keeps between picks.
struct State {
    /// Each slot's distance, and then each box's greatest.
    distances: Shards,
    /// The counters, and then each box's farthest id.
    ids: Shards,
    candidates: Shards,
    picks: Shards,
}

struct StatePorts<T> {
    distances: Out<T>,
    ids: Out<i32>,
    candidate: Out<T>,
    picks: Out<i64>,
}

impl State {
    fn connect<T: Real>(&self, set: &mut ComputeSet<'_>, parts: &[usize], is_new: bool) -> StatePorts<T> {
        StatePorts {
            distances: self.distances.port(set, parts, is_new),
            ids: self.ids.port(set, parts, is_new),
            candidate: self.candidates.port(set, parts, is_new),
            picks: self.picks.port(set, parts, is_new),
        }
    }
}

impl<T: Real> StatePorts<T> {
    /// The sampling state, and the counters.
    #[inline(always)]
    fn get<'t>(&self, tile: &mut Tile<'t>, shape: Shape) -> (Sampling<'t, T>, [&'t mut i32; COUNTERS]) {
        let (distances, farthest) = tile.write(self.distances).split_at_mut(shape.ids());
        let [picked, proposed, farthest_ids @ ..] = tile.write(self.ids) else {
            unreachable!("it starts with both")
        };
        (
            Sampling {
                distances,
                farthest,
                farthest_ids,
            },
            [picked, proposed],
        )
    }
}

/// One part's place in its cloud.
#[derive(Clone)]
struct Role {
    /// The parts of the cloud.
    siblings: Range<usize>,
    /// The picks that the cloud needs, and those that this part stores.
    count: usize,
    kept: Range<usize>,
}

/// A loop, and the parts that take part in it.
struct Phase {
    picks: usize,
    parts: Vec<usize>,
}

/// Each further tile waits through every pick, so among plans that are nearly as fast, the one with least work is taken.
fn thriftiest(mut plans: Vec<Candidate<Plan>>, room: usize) -> Vec<Candidate<Plan>> {
    const NEARLY: f64 = 1.25;
    let fitting = || plans.iter().filter(|plan| plan.cost.bytes <= room);
    let fewest = fitting().map(|plan| plan.cost.cycles).fold(f64::INFINITY, f64::min);
    let near = fitting().filter(|plan| plan.cost.cycles <= NEARLY * fewest);
    if let Some(&best) = near.min_by(|a, b| a.cost.work.total_cmp(&b.cost.work)) {
        plans = vec![best];
    }
    plans
}

impl Strategy<Sample<'_>> for AcrossTiles {
    type Plan = Plan;

    fn estimate(&self, builder: &Builder<'_>, job: &Sample<'_>) -> Vec<Candidate<Plan>> {
        let (chip, cloud) = (builder.chip(), &job.cloud);
        let (target, dtype, buckets) = (chip.target, cloud.dtype(), cloud.most_buckets());
        let picks = job.counts.iter().copied().max().unwrap_or(1);
        let record = HEADER + cloud.dims;
        let mut clouds_by_size: HashMap<usize, usize> = HashMap::new();
        (0..job.counts.len()).for_each(|own| *clouds_by_size.entry(cloud.buckets(own)).or_default() += 1);
        let mut candidates = Vec::new();
        for (is_ordered, ordering) in cloud.orderings(builder) {
            // The first picks reach every bucket, and later ones only their neighbours.
            let reached = if is_ordered {
                buckets.min((1 << cloud.dims) / 2 + 2 * buckets * (picks.ilog2() as usize + 1) / picks)
            } else {
                buckets
            };
            // The distances that sampling keeps are smaller than the rows that arrive before it.
            let packing_bytes = cloud.bucket_bytes() + cloud.arriving_bytes(target, is_ordered);
            let shared_bytes =
                (cloud.rows().len() * cloud.arriving_bytes(target, is_ordered) / cloud.slots).div_ceil(chip.tiles());
            for tiles in ladder(buckets.min(chip.tiles())) {
                let each = buckets.div_ceil(tiles);
                let shape = cloud.shape(each);
                // Outer boxes rule out all but a few groups.
                let boxes = if shape.outer_boxes() > 0 && is_ordered {
                    shape.outer_boxes() + points::GROUP * (2 + reached / tiles)
                } else {
                    each
                };
                let visits = Visits {
                    boxes,
                    buckets: reached.div_ceil(tiles),
                };
                let vertices = clouds_by_size
                    .iter()
                    .map(|(buckets, clouds)| clouds * buckets.div_ceil(each))
                    .sum();
                let picking = |rivals: usize| {
                    let bytes = rivals * record * dtype.size();
                    let cycles = target.exchange_cycles(bytes / 2, 0)
                        + chip.compute_cycles(|meter| pick_work(meter, dtype, shape, rivals, visits));
                    Cost::of(vertices, chip.tiles(), cycles)
                        .times(picks)
                        .needing(each * packing_bytes + shared_bytes + bytes)
                };
                let words = record.min(chip.buffer() / (4 * tiles * dtype.size())).max(1);
                let choosing = target.exchange_cycles(tiles * (HEADER + words) * dtype.size(), 0)
                    + chip.compute_cycles(|meter| meter.instructions(CANDIDATE_STEP * tiles));
                let choosing = Cost::of(job.counts.len() * record.div_ceil(words), chip.tiles(), choosing).times(picks);
                candidates.push((ordering + picking(tiles)).with(Plan {
                    each,
                    relay: None,
                    is_ordered,
                }));
                candidates.push((ordering + picking(1) + choosing).with(Plan {
                    each,
                    relay: Some(words),
                    is_ordered,
                }));
            }
        }
        thriftiest(candidates, chip.room)
    }

    fn emit(&self, builder: &mut Builder<'_>, job: Sample<'_>, plan: Plan) -> Var {
        let cloud = &job.cloud;
        let chip_tiles = builder.chip().tiles();
        let mut parts = Vec::new();
        let mut roles = Vec::new();
        for (own, &count) in job.counts.iter().enumerate().filter(|(_, count)| **count > 0) {
            let buckets = cloud.buckets(own);
            let siblings = parts.len()..parts.len() + buckets.div_ceil(plan.each).min(chip_tiles);
            for nth in 0..siblings.len() {
                parts.push(Part {
                    cloud: own,
                    tile: 0,
                    buckets: (nth..buckets).step_by(siblings.len()),
                });
                roles.push(Role {
                    siblings: siblings.clone(),
                    count,
                    kept: count * nth / siblings.len()..count * (nth + 1) / siblings.len(),
                });
            }
        }
        let tiles = builder.tiles(parts.len());
        parts.iter_mut().zip(&*tiles).for_each(|(part, &tile)| part.tile = tile);
        builder.note_plan(format!(
            "fps across tiles: buckets on a tile {}, points in each {}, tiles {}",
            plan.each,
            cloud.slots,
            parts.len().min(chip_tiles)
        ));
        with_real!(cloud.dtype(), T => {
            let packed = cloud.pack::<T>(builder, &parts, plan.is_ordered);
            let state = begin::<T>(builder, &job, &parts, &roles, &packed);
            let sampler = Sampler { parts: &parts, roles: &roles, packed: &packed, state: &state, relay: plan.relay };
            for phase in phases(&roles, chip_tiles) {
                builder.program().repeat(phase.picks, |program| sampler.pick::<T>(program, &phase.parts));
            }
            state.picks.var
        })
    }
}

/// Only the part that holds a cloud's first pick starts with a candidate.
fn begin<T: Real>(
    builder: &mut Builder<'_>,
    job: &Sample<'_>,
    parts: &[Part],
    roles: &[Role],
    packed: &Packed,
) -> State {
    let own_start =
        Route::spans(job.starts.var, parts.iter().map(|part| part.cloud..part.cloud + 1)).of_view(&job.starts.view);
    let first_rows: Vec<i32> = parts.iter().map(|part| job.clouds[part.cloud].start as i32).collect();
    let name = builder.name();
    let mut set = builder.step_on(
        "begin sampling",
        &parts.iter().map(|part| part.tile).collect::<Vec<_>>(),
    );
    let mut shards = |name: &str, dtype, sizes: Vec<usize>| Shards {
        var: set.own(name, dtype, sizes.iter().copied()).0,
        spans: end_to_end(sizes),
    };
    let sizes = |size: fn(Shape) -> usize| packed.shapes.iter().map(|&shape| size(shape)).collect();
    let state = State {
        distances: shards("distances", T::DTYPE, sizes(|shape| shape.ids() + shape.boxes())),
        ids: shards("farthest ids", DType::I32, sizes(|shape| COUNTERS + shape.boxes())),
        candidates: shards("candidates", T::DTYPE, sizes(|shape| HEADER + shape.dims)),
        picks: shards(&name, DType::I64, roles.iter().map(|role| role.kept.len()).collect()),
    };
    let part = packed.connect::<T>(&mut set, (0..parts.len()).map(Some));
    let ports = state.connect::<T>(&mut set, &(0..parts.len()).collect::<Vec<_>>(), true);
    let start = set.read::<i32>(own_start);
    set.run(move |tile| {
        let buckets = part.get(tile);
        let first = first_rows[tile.index()] + tile.read(start)[0];
        let (mut sampling, counters) = ports.get(tile, buckets.shape);
        points::begin(buckets, &mut sampling);
        counters.into_iter().for_each(|counter| *counter = 0);
        let slot = buckets.ids.iter().position(|&id| id == first);
        buckets.describe(
            slot.map(|slot| (slot / buckets.shape.slots, slot % buckets.shape.slots)),
            T::HIGHEST,
            tile.write(ports.candidate),
        );
        tile.write(ports.picks).fill(0);
        tile.meter.instructions(CANDIDATE_STEP * buckets.ids.len());
        Ok(())
    });
    state
}

struct Sampler<'s> {
    parts: &'s [Part],
    roles: &'s [Role],
    packed: &'s Packed,
    state: &'s State,
    relay: Option<usize>,
}

impl Sampler<'_> {
    fn pick<T: Real>(&self, program: &mut Program, active: &[usize]) {
        let roles: Vec<Role> = active.iter().map(|&part| self.roles[part].clone()).collect();
        let candidates = &self.state.candidates;
        let record = candidates.spans[0].len();
        let rivals = match self.relay {
            None => Route::spans(
                candidates.var,
                roles
                    .iter()
                    .map(|role| role.siblings.start * record..role.siblings.end * record),
            ),
            Some(words) => self.choose::<T>(program, &roles, words),
        };
        let tiles: Vec<usize> = active.iter().map(|&part| self.parts[part].tile).collect();
        let mut set = program.compute_set("pick point", &tiles).audited(Audited);
        let part = self.packed.connect::<T>(&mut set, active.iter().copied().map(Some));
        let ports = self.state.connect::<T>(&mut set, active, false);
        let rivals = set.read::<T>(rivals);
        let is_relayed = self.relay.is_some();
        set.run(move |tile| {
            let (buckets, role) = (part.get(tile), &roles[tile.index()]);
            let (mut sampling, [picked, proposed]) = ports.get(tile, buckets.shape);
            let number = *picked as usize;
            if number == role.count {
                return Ok(());
            }
            *picked += 1;
            let rivals = tile.read(rivals);
            let (best, id) = points::winner(rivals, record);
            if let Some(kept) = tile.write(ports.picks).get_mut(number.wrapping_sub(role.kept.start)) {
                *kept = id.into();
            }
            let visits = points::pick(buckets, &mut sampling, &rivals[best * record..][HEADER..record], id);
            // Distances only shrink, so a candidate stays the best until its own does.
            let candidate = tile.write(ports.candidate);
            if number == 0 || visits.buckets > 0 && sampling.distances[*proposed as usize] != candidate[1] {
                *proposed = points::propose(buckets, &sampling, candidate) as i32;
            }
            pick_work(
                tile.meter,
                T::DTYPE,
                buckets.shape,
                if is_relayed { 1 } else { role.siblings.len() },
                visits,
            );
            Ok(())
        });
    }

    /// Copies each cloud's best candidate, `words` of it on each tile. Returns the route to it for each role.
    fn choose<T: Real>(&self, program: &mut Program, roles: &[Role], words: usize) -> Route {
        let (candidates, record) = (self.state.candidates.var, self.state.candidates.spans[0].len());
        let clouds = || roles.chunk_by(|a, b| a.siblings == b.siblings);
        let blocks: Vec<Block> = clouds()
            .flat_map(|own| {
                pieces(0..record, words).map(|columns| Block {
                    rows: own[0].siblings.clone(),
                    columns,
                })
            })
            .collect();
        let tile = |block: &Block| self.parts[block.rows.start + block.columns.start / words % block.rows.len()].tile;
        let mut set = program
            .compute_set("choose pick", &blocks.iter().map(tile).collect::<Vec<_>>())
            .audited(Audited);
        let headers = set.read::<T>(Route::blocks(
            candidates,
            record,
            blocks.iter().map(|block| Block {
                columns: 0..HEADER,
                ..block.clone()
            }),
        ));
        let (picks, own) = set.own("latest pick", T::DTYPE, blocks.iter().map(|block| block.columns.len()));
        let all = set.read::<T>(Route::blocks(candidates, record, blocks));
        let own = set.write::<T>(own);
        set.run(move |tile| {
            let (best, _) = points::winner(tile.read(headers), HEADER);
            let own = tile.write(own);
            own.copy_from_slice(&tile.read(all)[best * own.len()..][..own.len()]);
            tile.meter
                .instructions(CANDIDATE_STEP * tile.read(headers).len() / HEADER);
            tile.meter.charge(Operation::Copy, T::DTYPE, own.len());
            Ok(())
        });
        Route::spans(
            picks,
            clouds()
                .enumerate()
                .flat_map(|(nth, own)| own.iter().map(move |_| nth * record..(nth + 1) * record)),
        )
    }
}

/// Clouds that fit on the chip together run together. Each time half of their parts have finished, a new loop
/// leaves those out, so that small clouds do not idle through the picks of a large one.
fn phases(roles: &[Role], tiles: usize) -> Vec<Phase> {
    let mut phases = Vec::new();
    let mut first = 0;
    while first < roles.len() {
        let ends = roles[first..].iter().map(|role| role.siblings.end);
        let end = ends
            .take_while(|end| end - first <= tiles)
            .last()
            .unwrap_or(roles.len());
        let mut active: Vec<usize> = (first..end).collect();
        let mut done = 0;
        while !active.is_empty() {
            let mut counts: Vec<usize> = active.iter().map(|&part| roles[part].count).collect();
            let until = *counts.select_nth_unstable(active.len() / 2).1;
            phases.push(Phase {
                picks: until - done,
                parts: active.clone(),
            });
            active.retain(|&part| roles[part].count > until);
            done = until;
        }
        first = end;
    }
    phases
}
