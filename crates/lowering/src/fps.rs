//! Farthest point sampling, with one or two supersteps for each pick and memory that is linear in the points.
//!
//! A cloud's buckets are dealt round some tiles, so that those near any one point are spread over them. Each tile
//! keeps a candidate: its point that is farthest from every pick. In each superstep a tile reads all its cloud's
//! candidates, takes the best as the pick, and updates the few buckets whose boxes the pick can reach. If there are
//! many or wide candidates, a superstep of its own chooses among them, and the tiles read only the best.

use std::ops::Range;

use zellige_data::DType;
use zellige_kernels::points::{self, Sampling, Shape, Visits};
use zellige_kernels::{Real, with_real};
use zellige_machine::{Block, ComputeSet, Meter, Operation, Out, Program, Route, Tile, Var};

use crate::cloud::{Cloud, Packed, Part};
use crate::formula::{Formula, Operand};
use crate::lowering::Lowering;
use crate::plan::{Cost, choose, end_to_end, grid, ladder};

/// The words of a candidate's record before its coordinates.
const HEADER: usize = 2;

#[inline]
fn pick_work(meter: &mut Meter, dtype: DType, shape: Shape, candidates: usize, Visits { boxes, buckets }: Visits) {
    let points = buckets * shape.slots;
    meter.instructions(4 * candidates);
    meter.charge(
        Operation::Arithmetic,
        dtype,
        boxes.min(shape.buckets) * (2 * shape.dims + 1) + points * (shape.dims + 2),
    );
    meter.charge(
        Operation::Accumulate,
        dtype,
        2 * buckets.min(1) * (boxes.min(shape.buckets) + shape.slots) + 2 * points,
    );
}

/// What a tile keeps between picks, with one shard for each part.
struct State {
    /// Each slot's distance, and then each box's greatest.
    distances: (Var, Vec<Range<usize>>),
    /// The picks so far, the slot of the candidate, and then each box's farthest id.
    ids: (Var, Vec<Range<usize>>),
    candidates: (Var, Vec<Range<usize>>),
    picks: (Var, Vec<Range<usize>>),
}

struct StatePorts<T> {
    distances: Out<T>,
    ids: Out<i32>,
    candidate: Out<T>,
    picks: Out<i64>,
}

impl State {
    fn connect<T: Real>(&self, set: &mut ComputeSet<'_>, parts: &[usize], is_new: bool) -> StatePorts<T> {
        fn port<E: zellige_data::Element>(
            set: &mut ComputeSet<'_>,
            (var, spans): &(Var, Vec<Range<usize>>),
            parts: &[usize],
            is_new: bool,
        ) -> Out<E> {
            let route = Route::spans(*var, parts.iter().map(|&part| spans[part].clone())).local();
            if is_new { set.write(route) } else { set.update(route) }
        }
        let (distances, ids) = (
            port(set, &self.distances, parts, is_new),
            port(set, &self.ids, parts, is_new),
        );
        StatePorts {
            distances,
            ids,
            candidate: port(set, &self.candidates, parts, is_new),
            picks: port(set, &self.picks, parts, is_new),
        }
    }
}

impl<T: Real> StatePorts<T> {
    /// The sampling state, the number of picks so far, and the slot of the candidate.
    #[inline(always)]
    fn get<'t>(&self, tile: &mut Tile<'t>, shape: Shape) -> (Sampling<'t, T>, [&'t mut i32; 2]) {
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

#[derive(Clone, Copy)]
struct FpsPlan {
    /// The most buckets on one tile.
    each: usize,
    /// The words of each candidate that one vertex takes, if the pick is chosen in a step of its own.
    relay: Option<usize>,
}

/// One part's place in its cloud.
#[derive(Clone)]
struct Role {
    /// The parts of the cloud.
    siblings: Range<usize>,
    /// The picks that the cloud needs, and the first that this part stores.
    count: usize,
    first_kept: usize,
}

impl Lowering<'_> {
    pub fn fps(
        &mut self,
        [points, starts]: [Formula; 2],
        dims: usize,
        clouds: &[Range<usize>],
        counts: &[usize],
    ) -> Var {
        let (dtype, points, starts) = (points.dtype(), self.contiguous(points), self.stored(starts));
        let cloud = self.cloud(points, dims, clouds);
        let FpsPlan { each, relay } = self.plan_fps(&cloud, counts);
        let (mut parts, mut roles, mut kept) = (Vec::new(), Vec::new(), Vec::new());
        for (own, &count) in counts.iter().enumerate().filter(|(_, count)| **count > 0) {
            let buckets = cloud.buckets(own);
            let siblings = parts.len()..parts.len() + buckets.div_ceil(each).min(self.target().tiles);
            for (nth, part) in siblings.clone().enumerate() {
                let [first_kept, end] = [nth, nth + 1].map(|nth| count * nth / siblings.len());
                parts.push(Part {
                    cloud: own,
                    tile: part % self.target().tiles,
                    buckets: (nth..buckets).step_by(siblings.len()),
                });
                roles.push(Role {
                    siblings: siblings.clone(),
                    count,
                    first_kept,
                });
                kept.push(end - first_kept);
            }
        }
        self.program.note_plan(format!(
            "fps: up to {each} buckets of {} points on each of {} tiles",
            cloud.slots,
            parts.len().min(self.target().tiles)
        ));
        with_real!(dtype, T => {
            let packed = self.pack::<T>(&cloud, &parts);
            let state = self.begin::<T>(&cloud, &parts, &packed, &starts, kept);
            for (times, active) in phases(&roles, self.target().tiles) {
                self.pick::<T>(&parts, &packed, &state, &roles, &active, (times, relay));
            }
            state.picks.0
        })
    }

    fn plan_fps(&self, cloud: &Cloud<'_>, counts: &[usize]) -> FpsPlan {
        let (target, dtype, buckets) = (self.target(), cloud.points.var.dtype(), cloud.most_buckets());
        let picks = counts.iter().copied().max().unwrap_or(1);
        // The first picks reach every bucket, and later ones only their neighbours.
        let reached = if cloud.ordered {
            buckets.min((1 << cloud.dims) / 2 + 2 * buckets * (picks.ilog2() as usize + 1) / picks)
        } else {
            buckets
        };

        let costs = ladder(buckets.min(target.tiles)).flat_map(|tiles| {
            let each = buckets.div_ceil(tiles);
            let (shape, record) = (
                Shape {
                    dims: cloud.dims,
                    slots: cloud.slots,
                    buckets: each,
                },
                (HEADER + cloud.dims) * dtype.size(),
            );
            // Outer boxes rule out all but a few groups.
            let boxes = if shape.outer_boxes() > 0 && cloud.ordered {
                shape.outer_boxes() + points::GROUP * (2 + reached / tiles)
            } else {
                each
            };
            let visits = Visits {
                boxes,
                buckets: reached.div_ceil(tiles),
            };
            let vertices = (0..counts.len()).map(|own| cloud.buckets(own).div_ceil(each)).sum();
            let picking = |candidates: usize| {
                let cycles = target.exchange_cycles(candidates * record / 2, 0)
                    + target.compute_cycles(|meter| pick_work(meter, dtype, shape, candidates, visits));
                // A cloud stays on its tiles for the whole loop, which is worth twice the usual memory.
                Cost::of(vertices, target.tiles, cycles)
                    .crowded(each * cloud.bucket_bytes() + candidates * record, 2 * self.budget)
            };
            let words = (HEADER + cloud.dims)
                .min(self.budget / (4 * tiles * dtype.size()))
                .max(1);
            let choosing = target.exchange_cycles(tiles * (HEADER + words) * dtype.size(), 0)
                + target.compute_cycles(|meter| meter.instructions(4 * tiles));
            let choosers = counts.len() * (HEADER + cloud.dims).div_ceil(words);
            [
                (FpsPlan { each, relay: None }, picking(tiles)),
                (
                    FpsPlan {
                        each,
                        relay: Some(words),
                    },
                    picking(1) + Cost::of(choosers, target.tiles, choosing),
                ),
            ]
        });
        choose(costs).0
    }

    /// Only the part that holds a cloud's first pick starts with a candidate.
    fn begin<T: Real>(
        &mut self,
        cloud: &Cloud<'_>,
        parts: &[Part],
        packed: &Packed,
        starts: &Operand,
        kept: Vec<usize>,
    ) -> State {
        let own_start = self.spans(starts, parts.iter().map(|part| part.cloud..part.cloud + 1));
        let first_rows: Vec<i32> = parts.iter().map(|part| cloud.clouds[part.cloud].start as i32).collect();
        let mut set = self.program.compute_set(
            "begin sampling",
            &parts.iter().map(|part| part.tile).collect::<Vec<_>>(),
        );
        let mut own =
            |name: &str, dtype, sizes: Vec<usize>| (set.own(name, dtype, sizes.iter().copied()).0, end_to_end(sizes));
        let sizes = |size: fn(Shape) -> usize| packed.shapes.iter().map(|&shape| size(shape)).collect();
        let state = State {
            distances: own("distances", T::DTYPE, sizes(|shape| shape.ids() + shape.boxes())),
            ids: own("farthest ids", DType::I32, sizes(|shape| 2 + shape.boxes())),
            candidates: own("candidates", T::DTYPE, sizes(|shape| HEADER + shape.dims)),
            picks: own(&self.name, DType::I64, kept),
        };
        let all: Vec<usize> = (0..parts.len()).collect();
        let (part, ports, start) = (
            packed.connect::<T>(&mut set, &all),
            state.connect::<T>(&mut set, &all, true),
            set.read::<i32>(own_start),
        );
        set.run(move |tile| {
            let (buckets, first) = (part.get(tile), first_rows[tile.index()] + tile.read(start)[0]);
            let (mut sampling, [picked, proposed]) = ports.get(tile, buckets.shape);
            points::begin(buckets, &mut sampling);
            (*picked, *proposed) = (0, 0);
            let slot = buckets.ids.iter().position(|&id| id == first);
            buckets.describe(
                slot.map(|slot| (slot / buckets.shape.slots, slot % buckets.shape.slots)),
                T::HIGHEST,
                tile.write(ports.candidate),
            );
            tile.write(ports.picks).fill(0);
            tile.meter.instructions(4 * buckets.ids.len());
            Ok(())
        });
        state
    }

    fn pick<T: Real>(
        &mut self,
        parts: &[Part],
        packed: &Packed,
        state: &State,
        roles: &[Role],
        active: &[usize],
        (times, relay): (usize, Option<usize>),
    ) {
        let roles: Vec<Role> = active.iter().map(|&part| roles[part].clone()).collect();
        let (candidates, record) = (state.candidates.0, state.candidates.1[0].len());
        self.program.repeat(times, |program| {
            let all = match relay {
                None => Route::blocks(
                    candidates,
                    record,
                    roles.iter().map(|role| Block {
                        rows: role.siblings.clone(),
                        columns: 0..record,
                    }),
                ),
                Some(words) => choose_pick::<T>(program, candidates, [record, words], parts, &roles),
            };
            let mut set = program.compute_set(
                "pick point",
                &active.iter().map(|&part| parts[part].tile).collect::<Vec<_>>(),
            );
            let (part, ports, all) = (
                packed.connect::<T>(&mut set, active),
                state.connect::<T>(&mut set, active, false),
                set.read::<T>(all),
            );
            set.run(move |tile| {
                let (buckets, role) = (part.get(tile), &roles[tile.index()]);
                let (mut sampling, [picked, proposed]) = ports.get(tile, buckets.shape);
                let number = *picked as usize;
                if number == role.count {
                    return Ok(());
                }
                *picked += 1;
                let all = tile.read(all);
                let (best, id) = points::winner(all, record);
                let point = &all[best * record..][HEADER..record];
                if let Some(kept) = tile.write(ports.picks).get_mut(number.wrapping_sub(role.first_kept)) {
                    *kept = id.into();
                }
                let visits = points::pick(buckets, &mut sampling, point, id);
                // Distances only shrink, so a candidate stays the best until its own does.
                let candidate = tile.write(ports.candidate);
                if number == 0 || visits.buckets > 0 && sampling.distances[*proposed as usize] != candidate[1] {
                    *proposed = points::propose(buckets, &sampling, candidate) as i32;
                }
                pick_work(
                    tile.meter,
                    T::DTYPE,
                    buckets.shape,
                    if relay.is_some() { 1 } else { role.siblings.len() },
                    visits,
                );
                Ok(())
            });
        });
    }
}

/// Copies each cloud's best candidate, `words` of it on each tile. Returns the route to it for each role.
fn choose_pick<T: Real>(
    program: &mut Program,
    candidates: Var,
    [record, words]: [usize; 2],
    parts: &[Part],
    roles: &[Role],
) -> Route {
    let clouds = || roles.chunk_by(|a, b| a.siblings == b.siblings);
    let blocks = grid(clouds().map(|own| own[0].siblings.clone()), record, words);
    let tile = |block: &Block| parts[block.rows.start + block.columns.start / words % block.rows.len()].tile;
    let mut set = program.compute_set("choose pick", &blocks.iter().map(tile).collect::<Vec<_>>());
    let headers = set.read::<T>(Route::blocks(
        candidates,
        record,
        blocks.iter().map(|block| Block {
            columns: 0..HEADER,
            ..block.clone()
        }),
    ));
    let (picks, own) = set.own("latest pick", T::DTYPE, blocks.iter().map(|block| block.columns.len()));
    let (all, own) = (
        set.read::<T>(Route::blocks(candidates, record, blocks)),
        set.write::<T>(own),
    );
    set.run(move |tile| {
        let ((best, _), own) = (points::winner(tile.read(headers), HEADER), tile.write(own));
        own.copy_from_slice(&tile.read(all)[best * own.len()..][..own.len()]);
        tile.meter.instructions(4 * tile.read(headers).len() / HEADER);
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

/// The loops to run: how many picks each makes, and on which parts.
///
/// Clouds that fit on the chip together run together. Each time half of their parts have finished, a new loop
/// leaves those out, so that small clouds do not idle through the picks of a large one.
fn phases(roles: &[Role], tiles: usize) -> Vec<(usize, Vec<usize>)> {
    let (mut phases, mut first) = (Vec::new(), 0);
    while first < roles.len() {
        let end = roles[first..]
            .iter()
            .map(|role| role.siblings.end)
            .take_while(|end| end - first <= tiles)
            .last()
            .unwrap_or(roles.len());
        let (mut active, mut done): (Vec<usize>, _) = ((first..end).collect(), 0);
        while !active.is_empty() {
            let mut counts: Vec<usize> = active.iter().map(|&part| roles[part].count).collect();
            let until = *counts.select_nth_unstable(active.len() / 2).1;
            phases.push((until - done, active.clone()));
            active.retain(|&part| roles[part].count > until);
            done = until;
        }
        first = end;
    }
    phases
}
