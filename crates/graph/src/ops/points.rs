//! Point-cloud ops. They give indices, and so no gradient.

use zellige_data::DType;

use crate::constants::MOST_COMPUTED_ELEMENTS;
use crate::ops::{constant, uniform, zeros};
use crate::tracer::{call, current_op, emit, ensure, fail};
use crate::{Check, Clouds, Error, Op, Search, Type, Value};

/// The most clouds that a `batch` may name.
const MAX_CLOUDS: i64 = 1 << 24;

/// How rows of points divide into clouds. Its values are compile-time constants.
#[derive(Clone, Copy, Debug, Default)]
pub enum Batch {
    /// All rows are one cloud.
    #[default]
    Single,
    /// The bounds of consecutive clouds.
    Ptr(Value),
    /// The cloud of each row, sorted.
    Index(Value),
}

impl Batch {
    fn clouds(self, rows: usize, ptr_name: &'static str) -> Clouds {
        let bounds = match self {
            Self::Single => vec![0, rows],
            Self::Ptr(ptr) => {
                let bounds = sorted_entries(ptr, ptr_name, rows as i64 + 1);
                ensure!(
                    !bounds.is_empty(),
                    "{ptr_name} is empty, but must have at least one entry"
                );
                bounds
            }
            Self::Index(batch) => {
                let clouds = sorted_entries(batch, "batch", MAX_CLOUDS);
                ensure!(
                    clouds.len() == rows,
                    "batch has {} entries for {rows} points",
                    clouds.len()
                );
                let count = clouds.last().map_or(0, |last| last + 1);
                (0..=count)
                    .map(|cloud| clouds.partition_point(|&other| other < cloud))
                    .collect()
            }
        };
        bounds.windows(2).map(|pair| pair[0]..pair[1]).collect()
    }
}

fn refuse_entry(argument: &'static str, position: usize, value: impl ToString, reason: String) -> ! {
    fail(Error::BadValue {
        op: current_op(),
        argument,
        position,
        value: value.to_string(),
        reason,
    })
}

fn sorted_entries(list: Value, argument: &'static str, limit: i64) -> Vec<usize> {
    ensure!(
        list.rank() == 1 && list.dtype().is_integer(),
        "{argument} is {}, but must be a list of integers",
        list.ty()
    );
    let entries = list.to_constant().to_vec::<i64>();
    let mut least = 0;
    for (position, &entry) in entries.iter().enumerate() {
        if !(least..limit).contains(&entry) {
            let rule = Check::Index {
                limit: limit as usize,
                sorted: true,
                allows_skip: false,
            };
            refuse_entry(argument, position, entry, rule.complaint(entry as f64));
        }
        least = entry;
    }
    entries.into_iter().map(|entry| entry as usize).collect()
}

/// Finite points, in the type that distances are computed in.
fn checked_points(points: Value, argument: &'static str) -> Value {
    ensure!(
        points.rank() == 2 && points.dtype().is_float(),
        "{argument} is {}, but must be a matrix of floats",
        points.ty()
    );
    let points = match points.size(1) {
        // Points without coordinates all coincide. They cost the caller nothing, so their number has a limit.
        0 => {
            let fits = points.size(0) <= MOST_COMPUTED_ELEMENTS;
            ensure!(
                fits,
                "{argument} is {}, but at most {MOST_COMPUTED_ELEMENTS} points without coordinates fit",
                points.ty()
            );
            zeros(points.dtype(), &[points.size(0), 1])
        }
        _ => points,
    };
    let points = points.cast(points.dtype().widened());
    emit(Op::Check(Check::Finite, argument), &[points], points.ty())
}

#[derive(Clone, Debug)]
enum Amount {
    Ratios(Vec<f64>),
    Counts(Vec<usize>),
}

/// How many points [`fps`] picks, from which clouds, and where it starts.
#[derive(Clone, Debug)]
pub struct Fps {
    amount: Amount,
    batch: Batch,
    random_start: bool,
}

impl Fps {
    fn new(amount: Amount) -> Self {
        Self {
            amount,
            batch: Batch::Single,
            random_start: false,
        }
    }

    /// `ceil(n * ratio)` of each cloud's `n` points.
    pub fn ratio(ratio: f64) -> Self {
        Self::ratios(&[ratio])
    }

    /// A ratio for each cloud.
    pub fn ratios(ratios: &[f64]) -> Self {
        Self::new(Amount::Ratios(ratios.to_vec()))
    }

    /// This many points of each cloud that is not empty.
    pub fn count(count: usize) -> Self {
        Self::counts(&[count])
    }

    /// A count for each cloud.
    pub fn counts(counts: &[usize]) -> Self {
        Self::new(Amount::Counts(counts.to_vec()))
    }

    /// Divides the points into clouds.
    pub fn batch(self, batch: Batch) -> Self {
        Self { batch, ..self }
    }

    /// Starts each cloud at a point drawn from the model's seed, anew on each call, instead of at its first.
    pub fn random_start(self, random_start: bool) -> Self {
        Self { random_start, ..self }
    }

    /// How many points each cloud of these sizes gives.
    pub fn picks(&self, sizes: &[usize]) -> Vec<usize> {
        let entry = |argument: &str, entries: usize| {
            ensure!(
                entries == 1 || entries == sizes.len(),
                "{argument} has {entries} entries for {} clouds",
                sizes.len()
            );
            sizes
                .iter()
                .enumerate()
                .map(move |(cloud, &size)| (cloud % entries, size))
        };
        match &self.amount {
            Amount::Ratios(ratios) => {
                if let Some(position) = ratios.iter().position(|&ratio| !(ratio > 0.0 && ratio <= 1.0)) {
                    refuse_entry("ratio", position, ratios[position], "is outside (0, 1]".into());
                }
                entry("ratio", ratios.len())
                    .map(|(position, size)| share(size, ratios[position]))
                    .collect()
            }
            Amount::Counts(counts) => entry("count", counts.len())
                .map(|(position, size)| match counts[position] {
                    _ if size == 0 => 0,
                    count if count > size => {
                        refuse_entry("count", position, count, format!("is above a cloud's {size} points"))
                    }
                    count => count,
                })
                .collect(),
        }
    }
}

/// `ceil(size * ratio)`, where a product that only rounding keeps from an integer is that integer.
fn share(size: usize, ratio: f64) -> usize {
    let product = size as f64 * ratio;
    let is_whole = (product - product.round()).abs() <= 4.0 * f64::EPSILON * product;
    (if is_whole { product.round() } else { product.ceil() }) as usize
}

/// Farthest point sampling of `src`, `[points, coordinates]`: the rows picked, cloud by cloud, in pick order.
#[track_caller]
pub fn fps(src: Value, options: Fps) -> Value {
    call("fps", || {
        let points = checked_points(src, "src");
        let clouds = options.batch.clouds(points.size(0), "ptr");
        let sizes: Vec<usize> = clouds.iter().map(|cloud| cloud.len()).collect();
        let counts = options.picks(&sizes);
        let starts = if options.random_start {
            let sizes = constant(sizes.iter().map(|&size| size as f64).collect::<Vec<_>>());
            (uniform(&[clouds.len()]).cast(DType::F64) * sizes).cast(DType::I32)
        } else {
            zeros(DType::I32, &[clouds.len()])
        };
        let ty = Type::new(DType::I64, &[counts.iter().sum()]);
        emit(Op::Fps(clouds, counts.into()), &[points, starts], ty)
    })
}

/// For each row of `y`, the `k` nearest rows of `x` in the same cloud, by (distance, index) and padded with -1.
#[track_caller]
pub fn knn(x: Value, y: Value, k: usize, batch_x: Batch, batch_y: Batch) -> Value {
    call("knn", || neighbors([x, y], [batch_x, batch_y], k, None))
}

/// As [`knn`], keeping only the rows that are strictly nearer than `r`.
#[track_caller]
pub fn radius(x: Value, y: Value, r: f64, batch_x: Batch, batch_y: Batch, max_num_neighbors: usize) -> Value {
    call("radius", || {
        ensure!(r >= 0.0, "r is {r}, but must be 0 or more");
        neighbors([x, y], [batch_x, batch_y], max_num_neighbors, Some(r))
    })
}

fn neighbors([x, y]: [Value; 2], batches: [Batch; 2], k: usize, radius: Option<f64>) -> Value {
    let points = [checked_points(x, "x"), checked_points(y, "y")];
    ensure!(
        x.dtype() == y.dtype() && x.size(1) == y.size(1),
        "x is {} and y is {}, which differ",
        x.ty(),
        y.ty()
    );
    let mut clouds = [
        batches[0].clouds(x.size(0), "ptr_x").to_vec(),
        batches[1].clouds(y.size(0), "ptr_y").to_vec(),
    ];
    // A batch index cannot name empty clouds at its end.
    if matches!(batches, [Batch::Index(_), Batch::Index(_)]) {
        let count = clouds[0].len().max(clouds[1].len());
        clouds.iter_mut().for_each(|clouds| clouds.resize(count, 0..0));
    }
    ensure!(
        clouds[0].len() == clouds[1].len(),
        "x has {} clouds, but y has {}",
        clouds[0].len(),
        clouds[1].len()
    );
    let ty = Type::new(DType::I64, &[y.size(0), k]);
    let [x, y] = clouds.map(Clouds::from);
    emit(Op::Neighbors(Search { x, y, radius }), &points, ty)
}
