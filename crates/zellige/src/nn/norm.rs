//! Normalisation layers. They work in at least f32, and start with a weight of 1 and a bias of 0.

use zellige_graph::{call, ensure};

use super::masked;
use crate::ops::full;
use crate::{DType, Parameter, Tensor, Value, Weights, is_training, scope};

/// torch's defaults.
const EPS: f64 = 1e-5;
const MOMENTUM: f64 = 0.1;

/// The last step of every norm: a scale and a shift for each channel.
#[derive(Clone, Debug)]
struct Affine {
    name: String,
    weight: Parameter,
    bias: Parameter,
    eps: f64,
}

impl Affine {
    fn new(weights: &Weights, name: &str, channels: usize) -> Self {
        Self {
            name: name.into(),
            weight: weights.ones(&format!("{name}.weight"), &[channels]),
            bias: weights.zeros(&format!("{name}.bias"), &[channels]),
            eps: EPS,
        }
    }

    fn channels(&self) -> usize {
        self.weight.ty().elements()
    }

    /// Applies `normalize` to `x`, whose channels lie along `dim`, and then the scale and shift.
    #[track_caller]
    fn around(&self, op: &str, x: Value, dim: isize, normalize: impl FnOnce(Value) -> Value) -> Value {
        scope(&self.name, || {
            call(op, || {
                ensure!(
                    x.size(dim) == self.channels(),
                    "x is {}, but dim {dim} must have {} channels",
                    x.ty(),
                    self.channels()
                );
                x.widened(|x| {
                    let along = |parameter: &Parameter| per_channel(parameter.value(), x, x.axis(dim));
                    normalize(x) * along(&self.weight) + along(&self.bias)
                })
            })
        })
    }

    fn standardized(&self, deviations: Value, variance: Value) -> Value {
        deviations * (variance + self.eps).sqrt().reciprocal()
    }

    fn along_last_axis(&self, x: Value) -> Value {
        let deviations = x - x.mean(-1).unsqueeze(-1);
        self.standardized(deviations, deviations.square().mean(-1).unsqueeze(-1))
    }
}

/// A vector with the type of `x`, which stretches over `x` along `axis`.
fn per_channel(vector: Value, x: Value, axis: usize) -> Value {
    (axis + 1..x.rank()).fold(vector.cast(x.dtype()), |vector, _| vector.unsqueeze(-1))
}

/// Normalises along the last axis.
#[derive(Clone, Debug)]
pub struct LayerNorm(Affine);

impl LayerNorm {
    /// A layer for a last axis of this size.
    pub fn new(weights: &Weights, name: &str, features: usize) -> Self {
        Self(Affine::new(weights, name, features))
    }

    /// What is added to the variance, which is 1e-5 by default.
    pub fn eps(self, eps: f64) -> Self {
        Self(Affine { eps, ..self.0 })
    }

    /// Applies the layer.
    #[track_caller]
    pub fn forward(&self, x: Value) -> Value {
        self.0.around("layer_norm", x, -1, |x| self.0.along_last_axis(x))
    }
}

/// Normalises each sample of `[samples, channels, ...]` within groups of consecutive channels.
#[derive(Clone, Debug)]
pub struct GroupNorm {
    affine: Affine,
    groups: usize,
}

impl GroupNorm {
    /// A layer whose channels divide into this many groups. A group for each channel gives an instance norm.
    pub fn new(weights: &Weights, name: &str, groups: usize, channels: usize) -> Self {
        Self {
            affine: Affine::new(weights, name, channels),
            groups,
        }
    }

    /// What is added to the variance, which is 1e-5 by default.
    pub fn eps(mut self, eps: f64) -> Self {
        self.affine.eps = eps;
        self
    }

    /// Applies the layer.
    #[track_caller]
    pub fn forward(&self, x: Value) -> Value {
        self.affine.around("group_norm", x, 1, |x| {
            let (channels, groups) = (self.affine.channels(), self.groups);
            ensure!(
                groups > 0 && channels % groups == 0,
                "{channels} channels do not divide into {groups} groups"
            );
            let members = x.shape()[1..].iter().product::<usize>() / groups;
            self.affine
                .along_last_axis(x.reshape(&[x.size(0), groups, members]))
                .reshape(&x.shape())
        })
    }
}

/// Normalises each channel of `[samples, channels, ...]`: by the batch in a training model, which also updates the
/// running statistics, and by those statistics in an inference model.
#[derive(Clone, Debug)]
pub struct BatchNorm {
    affine: Affine,
    /// `[channels]`
    pub running_mean: Parameter,
    /// `[channels]`
    pub running_var: Parameter,
    batches: Parameter,
    momentum: f64,
}

impl BatchNorm {
    /// A layer with running statistics of at least f32.
    pub fn new(weights: &Weights, name: &str, channels: usize) -> Self {
        let statistic = |field, value| {
            weights.buffer(
                &format!("{name}.{field}"),
                Tensor::full(weights.dtype().widened(), &[channels], value),
            )
        };
        Self {
            affine: Affine::new(weights, name, channels),
            running_mean: statistic("running_mean", 0.0),
            running_var: statistic("running_var", 1.0),
            batches: weights.buffer(&format!("{name}.num_batches_tracked"), Tensor::scalar(0i64)),
            momentum: MOMENTUM,
        }
    }

    /// What is added to the variance, which is 1e-5 by default.
    pub fn eps(mut self, eps: f64) -> Self {
        self.affine.eps = eps;
        self
    }

    /// The share that each batch has in the running statistics, which is 0.1 by default.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Applies the layer. Samples that `mask`, `[samples]`, leaves out have no part in the statistics.
    #[track_caller]
    pub fn forward(&self, x: Value, mask: impl Into<Option<Value>>) -> Value {
        let mask = mask.into();
        self.affine.around("batch_norm", x, 1, |x| {
            if is_training() {
                return self.by_batch(x, mask);
            }
            let running = |statistic: &Parameter| per_channel(statistic.value(), x, 1);
            self.affine
                .standardized(x - running(&self.running_mean), running(&self.running_var))
        })
    }

    fn by_batch(&self, x: Value, mask: Option<Value>) -> Value {
        let for_each_sample: usize = x.shape()[2..].iter().product();
        let samples = match mask {
            Some(mask) => {
                ensure!(
                    mask.shape() == [x.size(0)],
                    "the mask is {}, but x is {}",
                    mask.ty(),
                    x.ty()
                );
                mask.cast(DType::I32).sum(..).cast(x.dtype())
            }
            None => full(x.dtype(), &[], x.size(0) as f64),
        };
        let count = samples * for_each_sample as f64;
        let others: Vec<isize> = (0..x.rank() as isize).filter(|&dim| dim != 1).collect();
        let mean = masked(x, mask).sum(others.clone()) / count.maximum(1.0);
        let deviations = masked(x - per_channel(mean, x, 1), mask);
        let squares = deviations.square().sum(others);

        let track = |statistic: &Parameter, sample: Value| {
            let old = statistic.latest();
            statistic.assign(old * (1.0 - self.momentum) + sample.detach().cast(old.dtype()) * self.momentum);
        };
        track(&self.running_mean, mean);
        track(&self.running_var, squares / (count - 1.0).maximum(1.0));
        self.batches.assign(self.batches.latest() + 1);
        self.affine
            .standardized(deviations, per_channel(squares / count.maximum(1.0), x, 1))
    }
}
