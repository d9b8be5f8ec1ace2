//! Orders point clouds along a space-filling curve, and packs them into buckets on the tiles.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::cast_slice;
use zellige_data::{DType, Layout};
use zellige_kernels::Real;
use zellige_kernels::curve::{self, Extent, MAX_AXES, SAMPLES};
use zellige_kernels::points::{self, BUCKET, Buckets, NO_POINT, Shape};
use zellige_machine::{ComputeSet, In, Route, Tile, Var};

use crate::formula::{Keys, Operand};
use crate::lowering::Lowering;
use crate::operands::{Operands, blocks_of};
use crate::plan::{end_to_end, grid, pieces};

/// In more dimensions than this, boxes prune too little to be worth a sort.
const MOST_ORDERED_DIMS: usize = 8;

/// Sorting a cloud of up to this many points takes more cycles than it saves.
const LARGEST_UNORDERED: usize = 8 * BUCKET;

/// Clouds that follow one another in a matrix of points.
pub struct Cloud<'a> {
    pub points: Operand,
    pub dims: usize,
    pub clouds: &'a [Range<usize>],
    /// The points in a bucket.
    pub slots: usize,
    /// The points are taken in the curve's order.
    pub ordered: bool,
}

/// Some buckets of one cloud, on one tile.
#[derive(Clone)]
pub struct Part {
    pub cloud: usize,
    pub tile: usize,
    /// The buckets, numbered within the cloud.
    pub buckets: std::iter::StepBy<Range<usize>>,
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
    pub fn connect<T: Real>(&self, set: &mut ComputeSet<'_>, parts: &[usize]) -> PartPorts<T> {
        let route = |var, spans: &[Range<usize>]| Route::spans(var, parts.iter().map(|&part| spans[part].clone()));
        let (geometry, ids) = (
            set.read(route(self.geometry, &self.geometry_spans)),
            set.read(route(self.ids, &self.id_spans)),
        );
        PartPorts {
            geometry,
            ids,
            shapes: parts.iter().map(|&part| self.shapes[part]).collect(),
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

impl Cloud<'_> {
    pub fn buckets(&self, cloud: usize) -> usize {
        self.clouds[cloud].len().div_ceil(self.slots)
    }

    pub fn most_buckets(&self) -> usize {
        (0..self.clouds.len())
            .map(|cloud| self.buckets(cloud))
            .max()
            .unwrap_or(0)
    }

    /// The bytes of a bucket, with its ids and box.
    pub fn bucket_bytes(&self) -> usize {
        (self.slots + if self.slots == BUCKET { 2 } else { 0 }) * self.dims * self.points.var.dtype().size()
            + 4 * self.slots
    }

    /// The rows from the first cloud to the last.
    fn rows(&self) -> Range<usize> {
        let filled = || self.clouds.iter().filter(|cloud| !cloud.is_empty());
        filled().next().map_or(0, |cloud| cloud.start)..filled().next_back().map_or(0, |cloud| cloud.end)
    }
}

impl Lowering<'_> {
    pub fn cloud<'a>(&self, points: Operand, dims: usize, clouds: &'a [Range<usize>]) -> Cloud<'a> {
        let (largest, size) = (
            clouds.iter().map(Range::len).max().unwrap_or(0),
            points.var.dtype().size(),
        );
        let slots = if largest >= BUCKET / 4 && 2 * BUCKET * dims * size <= self.budget {
            BUCKET
        } else {
            1
        };
        let ordered = self.settings.uses_indexed_exchange() && dims <= MOST_ORDERED_DIMS && largest > LARGEST_UNORDERED;
        Cloud {
            points,
            dims,
            clouds,
            slots,
            ordered,
        }
    }

    /// (position, key) pairs of the clouds' points, by cloud and then along the curve.
    fn along_curve<T: Real>(&mut self, cloud: &Cloud<'_>) -> Keys {
        let (dims, rows, axes) = (cloud.dims, cloud.rows().len(), cloud.dims.min(MAX_AXES) as u32);
        let largest = cloud.most_buckets() * cloud.slots;
        let size = rows
            .div_ceil(self.target().tiles)
            .max(2 * BUCKET)
            .min(self.budget / (dims * size_of::<T>()));
        let filled: Vec<&Range<usize>> = cloud.clouds.iter().filter(|cloud| !cloud.is_empty()).collect();
        let extents = self.extents::<T>(cloud, &filled);

        // Cells far smaller than a bucket's share of the cube keep clustered and flat clouds apart too.
        let cloud_bits = filled.len().next_power_of_two().ilog2();
        let levels = (2 * largest.ilog2() + 2).min(31 - cloud_bits) / axes;
        let (cloud_of, runs): (Vec<usize>, Vec<_>) = filled
            .iter()
            .enumerate()
            .flat_map(|(nth, &own)| pieces(own.clone(), size).map(move |rows| (nth, rows)))
            .unzip();
        let (blocks, each) = (grid(runs, dims, dims), extents.elements() / filled.len());
        let route = blocks_of(&mut self.program, &cloud.points, dims, blocks.clone());
        let mut set = self.program.compute_set("curve keys", &self.tiles(blocks.len()));
        let extent = set.read::<T>(Route::spans(
            extents,
            cloud_of.iter().map(|nth| nth * each..(nth + 1) * each),
        ));
        let points = set.read::<T>(route);
        let (keys, own_keys) = set.own("curve keys", DType::I32, blocks.iter().map(|block| block.rows.len()));
        let own_keys = set.write::<i32>(own_keys);
        set.run(move |tile| {
            let (extent, keys) = (&cast_slice::<T, Extent<T>>(tile.read(extent))[0], tile.write(own_keys));
            curve::keys(
                tile.read(points),
                dims,
                extent,
                levels,
                cloud_of[tile.index()] as u32,
                keys,
            );
            tile.meter.instructions(keys.len() * (axes * (8 + 8 * levels)) as usize);
            Ok(())
        });
        let keys = self.stored_keys(keys.into());
        self.radix_sort(&keys, cloud_bits + levels * axes)
    }

    /// Where each cloud has points, from an even sample of them.
    fn extents<T: Real>(&mut self, cloud: &Cloud<'_>, filled: &[&Range<usize>]) -> Var {
        let (dims, most) = (cloud.dims, SAMPLES.min(self.budget / (cloud.dims * size_of::<T>())));
        let sample = |own: &Range<usize>| {
            own.clone()
                .step_by(own.len().div_ceil(most).max(2))
                .map(|row| row as i32)
        };
        let blocks = grid(end_to_end(filled.iter().map(|own| sample(own).count())), dims, dims);
        self.map_if_unmapped(*cloud.points.var);
        let route = blocks_of(&mut self.program, &cloud.points, dims, blocks);
        let mut set = self.program.compute_set("sample clouds", &self.tiles(filled.len()));
        let samples = set.read::<T>(route.listed(filled.iter().flat_map(|own| sample(own)).collect()));
        let (extents, own) = set.own(
            "extents",
            T::DTYPE,
            filled.iter().map(|_| size_of::<Extent<T>>() / size_of::<T>()),
        );
        let own = set.write::<T>(own);
        set.run(move |tile| {
            let samples = tile.read(samples);
            tile.write(own)
                .copy_from_slice(curve::extent(samples, dims).as_flattened().as_flattened());
            tile.meter.instructions(samples.len() * 3 * SAMPLES.ilog2() as usize);
            Ok(())
        });
        extents
    }

    /// Brings each part's points to its tile.
    pub fn pack<T: Real>(&mut self, cloud: &Cloud<'_>, parts: &[Part]) -> Packed {
        let (dims, slots, rows) = (cloud.dims, cloud.slots, cloud.rows());
        let positions = |part: &Part| {
            let own = &cloud.clouds[part.cloud];
            let (start, end) = (own.start - rows.start, own.end - rows.start);
            part.buckets
                .clone()
                .flat_map(move |bucket| start + bucket * slots..end.min(start + (bucket + 1) * slots))
        };
        let dealt = Keys::Listed(
            parts
                .iter()
                .flat_map(positions)
                .map(|position| position as i32)
                .collect::<Arc<[i32]>>(),
        );
        let blocks = grid(end_to_end(parts.iter().map(|part| positions(part).count())), dims, dims);
        let order = if cloud.ordered {
            let Keys::Stored { var, .. } = self.along_curve::<T>(cloud) else {
                unreachable!("a run-time sort is stored")
            };
            let sources = Layout {
                offset: 0,
                axes: vec![(rows.len(), 2)],
            };
            self.stored_keys(
                Operand {
                    var,
                    view: sources,
                    lookup: Some((dealt, 1)),
                }
                .into(),
            )
        } else {
            dealt
        };
        let view = Layout {
            offset: cloud.points.view.offset + rows.start * dims,
            axes: vec![(rows.len() * dims, 1)],
        };
        let in_order = Operand {
            var: cloud.points.var.clone(),
            view,
            lookup: Some((order.clone(), dims)),
        };

        let shapes: Vec<Shape> = parts
            .iter()
            .map(|part| Shape {
                dims,
                slots,
                buckets: part.buckets.len(),
            })
            .collect();
        let mut set = self
            .program
            .compute_set("pack buckets", &parts.iter().map(|part| part.tile).collect::<Vec<_>>());
        let mut operands = Operands::new(&mut set, dims, &blocks, self.budget);
        let (sources, route) = (operands.keys(&order), operands.route(&in_order, dims, blocks.clone()));
        let points = set.read::<T>(route);
        let (geometry, own_geometry) = set.own("bucket points", T::DTYPE, shapes.iter().map(|shape| shape.geometry()));
        let (ids, own_ids) = set.own("bucket ids", DType::I32, shapes.iter().map(|shape| shape.ids()));
        let (own_geometry, own_ids, own_shapes) =
            (set.write::<T>(own_geometry), set.write::<i32>(own_ids), shapes.clone());
        set.run(move |tile| {
            let (points, sources) = (
                tile.read(points),
                tile.read(sources).iter().map(|source| source + rows.start as i32),
            );
            points::pack(points, own_shapes[tile.index()], tile.write(own_geometry));
            tile.write(own_ids)
                .iter_mut()
                .zip(sources.chain(std::iter::repeat(NO_POINT)))
                .for_each(|(id, source)| *id = source);
            tile.meter.instructions(5 * points.len());
            Ok(())
        });
        let (geometry_spans, id_spans) = (
            end_to_end(shapes.iter().map(|shape| shape.geometry())),
            end_to_end(shapes.iter().map(|shape| shape.ids())),
        );
        Packed {
            geometry,
            ids,
            shapes,
            geometry_spans,
            id_spans,
        }
    }
}
