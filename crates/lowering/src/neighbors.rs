//! Nearest neighbours and radius search.
//!
//! Queries stay on their tiles, each with its list of the nearest points so far. The searched cloud is packed into
//! blocks that follow the curve, and each block is sent to all of its cloud's tiles in turn. A first round searches
//! only the block that is nearest to each query, so that in the second a box test rules out nearly all the others.

use std::cell::LazyCell;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use zellige_data::DType;
use zellige_graph::{Search, Type};
use zellige_kernels::points::{self, Shape, gap_to_box};
use zellige_kernels::{Real, with_real};
use zellige_machine::{Meter, Operation, Route, Var};

use crate::cloud::{Cloud, Packed, Part};
use crate::formula::{Formula, Operand};
use crate::lowering::Lowering;
use crate::plan::{Cost, choose, end_to_end, ladder, pieces};

/// The id in a list's unused places under `knn`, which loses every tie. Under `radius` it is 0, which wins them.
const UNFILLED: u32 = u32::MAX;

fn search_work(meter: &mut Meter, dtype: DType, shape: Shape, k: usize, visited: usize, inserted: usize) {
    meter.charge(
        Operation::Arithmetic,
        dtype,
        shape.buckets * 2 * shape.dims + visited * shape.slots * (shape.dims + 1),
    );
    meter.charge(Operation::Accumulate, dtype, 2 * (visited + 1) * shape.buckets);
    meter.instructions(inserted * (4 + k));
}

/// The queries of one vertex, and the blocks that they search.
#[derive(Clone)]
struct Group {
    queries: Range<usize>,
    blocks: Range<usize>,
}

/// What the steps of one search share.
struct Searcher {
    groups: Vec<Group>,
    tiles: Vec<usize>,
    dims: usize,
    k: usize,
    /// The words of one entry in a list.
    words: usize,
    queries: Var,
    nearest: Var,
    /// For each query, the block that it searches first.
    homes: Var,
    /// The box around each block.
    boxes: Var,
}

impl Searcher {
    fn route(&self, var: Var, size: usize, groups: &[usize]) -> Route {
        Route::spans(
            var,
            groups
                .iter()
                .map(|&group| &self.groups[group].queries)
                .map(|own| own.start * size..own.end * size),
        )
    }
}

impl Lowering<'_> {
    pub fn neighbors(&mut self, [x, y]: [Formula; 2], dims: usize, search: &Search, ty: &Type) -> Var {
        let (dtype, k, x, y) = (x.dtype(), ty.shape[1], self.contiguous(x), self.stored(y));
        let cloud = self.cloud(x, dims, &search.x);
        let each = (cloud.most_buckets() / 16)
            .max(64)
            .min(self.budget / cloud.bucket_bytes())
            .max(1);
        let blocks = end_to_end((0..search.x.len()).map(|own| cloud.buckets(own).div_ceil(each)));
        let buckets =
            (0..search.x.len()).flat_map(|own| pieces(0..cloud.buckets(own), each).map(move |buckets| (own, buckets)));
        let parts: Vec<Part> = buckets
            .enumerate()
            .map(|(part, (own, buckets))| Part {
                cloud: own,
                tile: part % self.target().tiles,
                buckets: buckets.step_by(1),
            })
            .collect();

        // Rows that no cloud covers are queries with nothing to search.
        let (mut spans, mut covered) = (Vec::new(), 0);
        for (queries, blocks) in search.y.iter().zip(blocks).filter(|(queries, _)| !queries.is_empty()) {
            spans.extend([(covered..queries.start, 0..0), (queries.clone(), blocks)]);
            covered = queries.end;
        }
        spans.push((covered..ty.shape[0], 0..0));
        let size = self.plan_search(&cloud, &spans, each, k);
        let groups: Vec<Group> = spans
            .into_iter()
            .flat_map(|(own, blocks)| {
                pieces(own, size).map(move |queries| Group {
                    queries,
                    blocks: blocks.clone(),
                })
            })
            .collect();
        self.program.note_plan(format!(
            "search: {} blocks of up to {each} buckets, {size} queries for each of {} vertices",
            parts.len(),
            groups.len()
        ));

        with_real!(dtype, T => {
            let packed = (!parts.is_empty()).then(|| self.pack::<T>(&cloud, &parts));
            let boxes = self.block_boxes::<T>(packed.as_ref(), &parts, dims);
            let searcher = self.begin_search::<T>(&y, groups, [dims, k], (boxes, cloud.ordered), search.radius);
            let most_blocks = searcher.groups.iter().map(|group| group.blocks.len()).max().unwrap_or(0);
            // Blocks in no spatial order all reach every query, so there is no better one to start with.
            let rounds: &[Option<bool>] = if cloud.ordered && most_blocks > 1 { &[Some(true), Some(false)] } else { &[None] };
            for (packed, &at_home) in packed.iter().flat_map(|packed| rounds.iter().map(move |round| (packed, round))) {
                (0..most_blocks).for_each(|block| self.search_block::<T>(&searcher, packed, block, at_home));
            }
            self.list_neighbors::<T>(&searcher, search.radius)
        })
    }

    /// The most queries for one vertex.
    fn plan_search(&self, cloud: &Cloud<'_>, spans: &[(Range<usize>, Range<usize>)], each: usize, k: usize) -> usize {
        let (target, dtype, buckets) = (self.target(), cloud.points.var.dtype(), cloud.most_buckets());
        let (total, shape) = (
            spans[spans.len() - 1].0.end,
            Shape {
                dims: cloud.dims,
                slots: cloud.slots,
                buckets: each.min(buckets),
            },
        );
        let visited = if cloud.ordered {
            buckets.min(4 + 4 * k / cloud.slots)
        } else {
            buckets
        };
        let most = (self.budget / ((cloud.dims + 4 * k) * dtype.size())).max(1);
        let costs = ladder(target.tiles.min(total)).map(|tiles| {
            let size = total.div_ceil(tiles).min(most);
            let searching = target
                .compute_cycles(|meter| (0..size).for_each(|_| search_work(meter, dtype, shape, k, visited, 3 * k)));
            let streaming = 2.0
                * buckets.div_ceil(each) as f64
                * target.exchange_cycles(shape.buckets * cloud.bucket_bytes() / 2, 0);
            (
                size,
                Cost::of(
                    spans.iter().map(|span| span.0.len().div_ceil(size)).sum(),
                    target.tiles,
                    searching + streaming,
                ),
            )
        });
        choose(costs).0
    }

    fn block_boxes<T: Real>(&mut self, packed: Option<&Packed>, parts: &[Part], dims: usize) -> Var {
        let mut set = self
            .program
            .compute_set("bound blocks", &parts.iter().map(|part| part.tile).collect::<Vec<_>>());
        let (boxes, own) = set.own("block boxes", T::DTYPE, parts.iter().map(|_| 2 * dims));
        let Some(packed) = packed else { return boxes };
        let (part, own) = (
            packed.connect::<T>(&mut set, &(0..parts.len()).collect::<Vec<_>>()),
            set.write::<T>(own),
        );
        set.run(move |tile| {
            let buckets = part.get(tile);
            buckets.bounds(tile.write(own));
            tile.meter
                .charge(Operation::Accumulate, T::DTYPE, 2 * dims * buckets.shape.buckets);
            Ok(())
        });
        boxes
    }

    fn begin_search<T: Real>(
        &mut self,
        y: &Operand,
        groups: Vec<Group>,
        [dims, k]: [usize; 2],
        (boxes, has_homes): (Var, bool),
        radius: Option<f64>,
    ) -> Searcher {
        let (tiles, words) = (self.tiles(groups.len()), size_of::<T::Ranked>() / 8);
        let given = self.spans(
            y,
            groups
                .iter()
                .map(|group| group.queries.start * dims..group.queries.end * dims),
        );
        let mut set = self.program.compute_set("begin search", &tiles);
        let mut own =
            |name, dtype, size: usize| set.own(name, dtype, groups.iter().map(|group| group.queries.len() * size));
        let (queries, nearest, homes) = (
            own("queries", T::DTYPE, dims),
            own("nearest points", DType::I64, k * words),
            own("first blocks", DType::I32, 1),
        );
        let own_boxes = {
            let size = if has_homes { 2 * dims } else { 0 };
            Route::spans(
                boxes,
                groups
                    .iter()
                    .map(|group| group.blocks.start * size..group.blocks.end * size),
            )
        };
        let (given, own_boxes) = (set.read::<T>(given), set.read::<T>(own_boxes));
        let (own_queries, own_nearest, own_homes) = (
            set.write::<T>(queries.1),
            set.write::<i64>(nearest.1),
            set.write::<i32>(homes.1),
        );
        set.run(move |tile| {
            let (queries, boxes, nearest) = (
                tile.read(given),
                tile.read(own_boxes),
                cast_slice_mut(tile.write(own_nearest)),
            );
            tile.write(own_queries).copy_from_slice(queries);
            nearest.fill(unfilled::<T>(radius));
            for (home, query) in tile.write(own_homes).iter_mut().zip(queries.chunks(dims)) {
                let off_center = |bounds: &[T]| {
                    bounds
                        .chunks(2)
                        .zip(query)
                        .fold(T::ZERO, |sum, (side, &x)| sum + (side[0] + side[1] - x - x).abs())
                };
                let closeness = boxes
                    .chunks(2 * dims)
                    .map(|bounds| (gap_to_box(bounds, query).order(), off_center(bounds).order()));
                *home = closeness.zip(0..).min().map_or(0, |(_, block)| block);
            }
            tile.meter
                .charge(Operation::Copy, T::DTYPE, queries.len() + 2 * nearest.len());
            tile.meter
                .charge(Operation::Arithmetic, T::DTYPE, 2 * boxes.len() * queries.len() / dims);
            Ok(())
        });
        Searcher {
            groups,
            tiles,
            dims,
            k,
            words,
            queries: queries.0,
            nearest: nearest.0,
            homes: homes.0,
            boxes,
        }
    }

    /// Searches the `block`-th block of each cloud, for the queries that are or are not at home there, or for all.
    fn search_block<T: Real>(&mut self, searcher: &Searcher, packed: &Packed, block: usize, at_home: Option<bool>) {
        let Searcher { dims, k, .. } = *searcher;
        let least_blocks = (block + 1).max(if at_home == Some(false) { 2 } else { 1 });
        let active: Vec<usize> = (0..searcher.groups.len())
            .filter(|&group| searcher.groups[group].blocks.len() >= least_blocks)
            .collect();
        let parts: Vec<usize> = active
            .iter()
            .map(|&group| searcher.groups[group].blocks.start + block)
            .collect();
        let mut set = self.program.compute_set(
            "search block",
            &active.iter().map(|&group| searcher.tiles[group]).collect::<Vec<_>>(),
        );
        let part = packed.connect::<T>(&mut set, &parts);
        let bounds = set.read::<T>(Route::spans(
            searcher.boxes,
            parts.iter().map(|part| part * 2 * dims..(part + 1) * 2 * dims),
        ));
        let (queries, homes) = (
            set.read::<T>(searcher.route(searcher.queries, dims, &active)),
            set.read::<i32>(searcher.route(searcher.homes, 1, &active)),
        );
        let nearest = set.update::<i64>(searcher.route(searcher.nearest, k * searcher.words, &active));
        let gaps = set.scratch::<T>(parts.iter().map(|&part| packed.shapes[part].boxes()).max().unwrap_or(0));
        set.run(move |tile| {
            let (buckets, bounds, gaps, homes) =
                (part.get(tile), tile.read(bounds), tile.write(gaps), tile.read(homes));
            // Without this, a query among many equal points would visit them all.
            let lowest_id = LazyCell::new(|| buckets.ids.iter().fold(u32::MAX, |lowest, &id| lowest.min(id as u32)));
            let could_enter =
                |gap: T, last| gap.ranked(0) < last && (gap < T::unranked(last).0 || gap.ranked(*lowest_id) < last);
            let lists = cast_slice_mut::<i64, T::Ranked>(tile.write(nearest)).chunks_exact_mut(k);
            for ((query, nearest), &home) in tile.read(queries).chunks_exact(dims).zip(lists).zip(homes) {
                if at_home.is_none_or(|at_home| at_home == (home as usize == block))
                    && could_enter(gap_to_box(bounds, query), nearest[k - 1])
                {
                    let (visited, inserted) = points::search(buckets, query, nearest, gaps);
                    search_work(tile.meter, T::DTYPE, buckets.shape, k, visited, inserted);
                }
            }
            tile.meter.instructions(homes.len() * (4 + 4 * dims));
            Ok(())
        });
    }

    fn list_neighbors<T: Real>(&mut self, searcher: &Searcher, radius: Option<f64>) -> Var {
        let route = self.program.shards(searcher.nearest);
        let mut set = self.program.compute_set("list neighbours", &searcher.tiles);
        let nearest = set.read::<i64>(route);
        let (found, own) = set.own(
            &self.name,
            DType::I64,
            searcher.groups.iter().map(|group| group.queries.len() * searcher.k),
        );
        let own = set.write::<i64>(own);
        set.run(move |tile| {
            let (found, unfilled) = (tile.write(own), unfilled::<T>(radius));
            for (id, &entry) in found.iter_mut().zip(cast_slice::<i64, T::Ranked>(tile.read(nearest))) {
                *id = if entry == unfilled {
                    -1
                } else {
                    T::unranked(entry).1.into()
                };
            }
            tile.meter.charge(Operation::Arithmetic, DType::I32, 2 * found.len());
            Ok(())
        });
        found
    }
}

/// The entry that exactly the points within the radius sort before.
fn unfilled<T: Real>(radius: Option<f64>) -> T::Ranked {
    let Some(limit) = radius.map(|r| r * r) else {
        return T::HIGHEST.ranked(UNFILLED);
    };
    let nearest = T::from_f64(limit);
    // Only f32 can fall short of the limit.
    let bound = if zellige_data::Element::to_f64(nearest) < limit {
        T::from_f64((limit as f32).next_up().into())
    } else {
        nearest
    };
    bound.ranked(0)
}
