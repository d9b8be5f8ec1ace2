//! Packs point clouds into buckets on the tiles.

use std::iter::StepBy;
use std::ops::Range;
use std::sync::Arc;

use zellige_data::{DType, Layout};
use zellige_kernels::Real;
use zellige_kernels::points::{self, BUCKET, Buckets, NO_POINT, Shape};
use zellige_machine::{Block, ComputeSet, In, Meter, Route, Target, Tile, Var};

use super::curve;
use crate::builder::Builder;
use crate::formula::{Formula, Operand};
use crate::ops::elementwise::contiguous;
use crate::planning::Cost;
use crate::planning::cuts::end_to_end;

/// In more dimensions than this, boxes prune too little to be worth a sort.
const MOST_ORDERED_DIMS: usize = 8;
/// The instructions that pack one coordinate: its load and store, and those of its box's two sides.
const PACK_STEP: usize = 5;

/// Clouds that follow one another in a matrix of points.
pub struct Cloud<'a> {
    /// One stretch of a variable.
    pub points: Operand,
    pub dims: usize,
    pub clouds: &'a [Range<usize>],
    /// The points in a bucket.
    pub slots: usize,
    /// The points in the largest cloud.
    pub largest: usize,
}

/// Some buckets of one cloud, on one tile.
#[derive(Clone)]
pub struct Part {
    pub cloud: usize,
    pub tile: usize,
    /// The buckets, numbered within the cloud.
    pub buckets: StepBy<Range<usize>>,
}

/// Parts in tile memory, one shard each.
pub struct Packed {
    geometry: Var,
    ids: Var,
    pub shapes: Vec<Shape>,
    geometry_spans: Vec<Range<usize>>,
    id_spans: Vec<Range<usize>>,
}

/// The part that each vertex of a compute set reads.
pub struct PartPorts<T> {
    geometry: In<T>,
    ids: In<i32>,
    shapes: Vec<Shape>,
}

impl Packed {
    /// A vertex without a part gets no buckets.
    pub fn connect<T: Real>(
        &self,
        set: &mut ComputeSet<'_>,
        parts: impl Iterator<Item = Option<usize>> + Clone,
    ) -> PartPorts<T> {
        let route = |var, spans: &[Range<usize>]| {
            Route::spans(
                var,
                parts.clone().map(|part| part.map_or(0..0, |part| spans[part].clone())),
            )
        };
        let geometry = set.read(route(self.geometry, &self.geometry_spans));
        let ids = set.read(route(self.ids, &self.id_spans));
        let shape = |part: Option<usize>| {
            part.map_or(
                Shape {
                    buckets: 0,
                    ..self.shapes[0]
                },
                |part| self.shapes[part],
            )
        };
        PartPorts {
            geometry,
            ids,
            shapes: parts.map(shape).collect(),
        }
    }
}

impl<T: Real> PartPorts<T> {
    #[inline(always)]
    pub fn get<'t>(&self, tile: &Tile<'t>) -> Buckets<'t, T> {
        Buckets {
            shape: self.shapes[tile.index()],
            geometry: tile.read(self.geometry),
            ids: tile.read(self.ids),
        }
    }
}

pub fn pack_work(meter: &mut Meter, coordinates: usize) {
    meter.instructions(PACK_STEP * coordinates);
}

impl<'a> Cloud<'a> {
    pub fn new(builder: &mut Builder<'_>, points: Formula, dims: usize, clouds: &'a [Range<usize>]) -> Self {
        let points = contiguous(builder, points);
        builder.spread(points.var, dims);
        let largest = clouds.iter().map(Range::len).max().unwrap_or(0);
        let has_room = 2 * BUCKET * dims * points.var.dtype().size() <= builder.chip().buffer();
        Self {
            points,
            dims,
            clouds,
            slots: if largest >= BUCKET / 4 && has_room { BUCKET } else { 1 },
            largest,
        }
    }

    pub fn dtype(&self) -> DType {
        self.points.var.dtype()
    }

    pub fn buckets(&self, cloud: usize) -> usize {
        self.clouds[cloud].len().div_ceil(self.slots)
    }

    pub fn most_buckets(&self) -> usize {
        self.largest.div_ceil(self.slots)
    }

    pub fn shape(&self, buckets: usize) -> Shape {
        Shape {
            dims: self.dims,
            slots: self.slots,
            buckets,
        }
    }

    /// The bytes of a bucket, with its ids and box.
    pub fn bucket_bytes(&self) -> usize {
        let sides = if self.slots == BUCKET { 2 } else { 0 };
        (self.slots + sides) * self.dims * self.dtype().size() + self.slots * size_of::<i32>()
    }

    /// What a bucket takes besides that while it is packed: the rows that arrive, and the lists that name them.
    pub fn arriving_bytes(&self, target: &Target, is_ordered: bool) -> usize {
        let listed = |bytes: usize| bytes + target.overheads.listed_row;
        let source = if is_ordered { listed(size_of::<i32>()) } else { 0 };
        self.slots * (listed(self.dims * self.dtype().size()) + source)
    }

    pub fn filled(&self) -> impl DoubleEndedIterator<Item = &'a Range<usize>> + use<'a> {
        self.clouds.iter().filter(|cloud| !cloud.is_empty())
    }

    /// The rows from the first cloud to the last.
    pub fn rows(&self) -> Range<usize> {
        self.filled().next().map_or(0, |cloud| cloud.start)..self.filled().next_back().map_or(0, |cloud| cloud.end)
    }

    /// For each vertex, some rows of points.
    pub fn route(&self, rows: impl Iterator<Item = Range<usize>>) -> Route {
        Route::spans(
            self.points.var,
            rows.map(|rows| rows.start * self.dims..rows.end * self.dims),
        )
        .of_view(&self.points.view)
    }

    /// Whether the points could be put in the curve's order, with what that takes.
    pub fn orderings(&self, builder: &Builder<'_>) -> impl Iterator<Item = (bool, Cost)> + use<> {
        let may_order = self.dims <= MOST_ORDERED_DIMS
            && self.slots == BUCKET
            && self.most_buckets() > 2
            && builder.chip().habits.orders_points;
        std::iter::once((false, Cost::default())).chain(may_order.then(|| (true, curve::cost(builder, self))))
    }

    /// Brings each part's points to its tile.
    pub fn pack<T: Real>(&self, builder: &mut Builder<'_>, parts: &[Part], is_ordered: bool) -> Packed {
        let Self { dims, slots, .. } = *self;
        let rows = self.rows();
        let positions = |part: &Part| {
            let own = &self.clouds[part.cloud];
            let (start, end) = (own.start - rows.start, own.end - rows.start);
            part.buckets
                .clone()
                .flat_map(move |bucket| start + bucket * slots..end.min(start + (bucket + 1) * slots))
        };
        let dealt: Arc<[i32]> = parts
            .iter()
            .flat_map(positions)
            .map(|position| position as i32)
            .collect();
        let entries = end_to_end(parts.iter().map(|part| positions(part).count()));
        let listed = |from: &Operand, width: usize| {
            let blocks = entries.iter().map(|rows| Block {
                rows: rows.clone(),
                columns: 0..width,
            });
            Route::blocks(from.var, width, blocks)
                .of_view(&from.view)
                .listed(dealt.clone())
        };
        let view = Layout {
            offset: self.points.view.offset + rows.start * dims,
            axes: vec![(rows.len() * dims, 1)],
        };
        let mut points = Operand {
            view,
            ..self.points.clone()
        };
        let mut sources = None;
        if is_ordered {
            let order = curve::order::<T>(builder, self);
            points = order.reorder(builder, points.into(), dims).into();
            sources = Some(listed(&order.positions().into(), 1));
        }

        let shapes: Vec<Shape> = parts.iter().map(|part| self.shape(part.buckets.len())).collect();
        let mut set = builder.step_on("pack buckets", &parts.iter().map(|part| part.tile).collect::<Vec<_>>());
        let points = set.read::<T>(listed(&points, dims));
        let sources = sources.map(|route| set.read::<i32>(route));
        let (geometry, own_geometry) = set.own("bucket points", T::DTYPE, shapes.iter().map(|shape| shape.geometry()));
        let (ids, own_ids) = set.own("bucket ids", DType::I32, shapes.iter().map(|shape| shape.ids()));
        let own_geometry = set.write::<T>(own_geometry);
        let own_ids = set.write::<i32>(own_ids);
        let own_shapes = shapes.clone();
        set.run(move |tile| {
            let points = tile.read(points);
            points::pack(points, own_shapes[tile.index()], tile.write(own_geometry));
            let sources = sources.map_or(&dealt[entries[tile.index()].clone()], |sources| tile.read(sources));
            let own = sources
                .iter()
                .map(|source| source + rows.start as i32)
                .chain(std::iter::repeat(NO_POINT));
            tile.write(own_ids)
                .iter_mut()
                .zip(own)
                .for_each(|(id, source)| *id = source);
            pack_work(tile.meter, points.len());
            Ok(())
        });
        let geometry_spans = end_to_end(shapes.iter().map(|shape| shape.geometry()));
        let id_spans = end_to_end(shapes.iter().map(|shape| shape.ids()));
        Packed {
            geometry,
            ids,
            shapes,
            geometry_spans,
            id_spans,
        }
    }
}
