//! PointNet++.

use super::{Mlp, require};
use crate::ops::{Batch, Fps, concat, constant, fps, index_select, radius, segment_csr, where_};
use crate::{Reduction, Value, Weights, scope};

/// A batch of point clouds inside a model.
#[derive(Clone, Debug)]
pub struct PointBatch {
    /// `[points, coordinates]`
    pub positions: Value,
    /// `[points, features]`, if the points have any.
    pub features: Option<Value>,
    /// The number of points in each cloud.
    pub sizes: Vec<usize>,
}

impl PointBatch {
    /// The bounds of the clouds.
    pub fn ptr(&self) -> Value {
        let ends = self.sizes.iter().scan(0, |end, &size| {
            *end += size as i64;
            Some(*end)
        });
        constant(std::iter::once(0).chain(ends).collect::<Vec<_>>())
    }

    /// The features, followed by the positions.
    pub fn joined(&self) -> Value {
        concat(
            &self.features.into_iter().chain([self.positions]).collect::<Vec<_>>(),
            1,
        )
    }

    /// The maximum of some rows over each cloud.
    pub fn max_pool(&self, rows: Value) -> Value {
        segment_csr(rows, self.ptr(), None, Reduction::Max)
    }
}

/// Samples centres, runs an MLP on each one's neighbours, and keeps the maximum.
#[derive(Clone, Debug)]
pub struct SetAbstraction {
    name: String,
    ratio: f64,
    radius: f64,
    neighbors: usize,
    /// It takes a neighbour's features, followed by its offset from the centre.
    pub mlp: Mlp,
}

impl SetAbstraction {
    /// A layer that keeps `ratio` of the points and looks at up to `neighbors` within `radius` of each.
    /// `sizes` are those of its MLP, from the features plus the coordinates on.
    pub fn new(weights: &Weights, name: &str, ratio: f64, radius: f64, neighbors: usize, sizes: &[usize]) -> Self {
        Self {
            name: name.into(),
            ratio,
            radius,
            neighbors,
            mlp: Mlp::new(weights, &format!("{name}.mlp"), sizes),
        }
    }

    /// Applies the layer.
    #[track_caller]
    pub fn forward(&self, points: &PointBatch) -> PointBatch {
        let reaches = self.radius > 0.0 && self.neighbors > 0;
        require(reaches, "set abstraction", || {
            format!(
                "a radius of {} with {} neighbours holds no point",
                self.radius, self.neighbors
            )
        });
        scope(&self.name, || {
            let (sampling, batch) = (Fps::ratio(self.ratio), Batch::Ptr(points.ptr()));
            let positions = index_select(
                points.positions,
                0,
                fps(points.positions, sampling.clone().batch(batch)),
            );
            let centers = PointBatch {
                positions,
                features: None,
                sizes: sampling.picks(&points.sizes),
            };
            let found = radius(
                points.positions,
                positions,
                self.radius,
                batch,
                Batch::Ptr(centers.ptr()),
                self.neighbors,
            );
            // A centre always finds itself, and repeating a neighbour does not change a maximum.
            let found = where_(found.ge(0), found, found.slice(1, 0..1)).flatten(0);
            let around =
                |rows: Value| index_select(rows, 0, found).reshape(&[positions.size(0), self.neighbors, rows.size(1)]);
            let offsets = around(points.positions) - positions.unsqueeze(1);
            let members = concat(
                &points
                    .features
                    .map(around)
                    .into_iter()
                    .chain([offsets])
                    .collect::<Vec<_>>(),
                2,
            );
            PointBatch {
                features: Some(self.mlp.forward(members).max(1)),
                ..centers
            }
        })
    }
}
