//! What lies between the gradients and the optimiser: accumulation and loss scaling.

use std::collections::HashSet;

use zellige_graph::{Trace, assignments, call, end_block, ensure};

use super::sum::GradientSum;
use crate::ops::{concat, constant, where_};
use crate::{DType, Options, Parameter, Result, Tensor, Traced, Value, f16};

/// An automatic scale is halved if more than this share of the gradients' elements are near overflow.
const MOST_NEAR_OVERFLOW: f64 = 1e-7;
/// An eighth of the greatest f16.
const NEAR_OVERFLOW: f64 = f16::MAX.to_f64_const() / 8.0;
/// An automatic scale stays among the powers of two that are normal in f16.
const LEAST_SCALE: f64 = f16::MIN_POSITIVE.to_f64_const();
const GREATEST_SCALE: f64 = 32_768.0;

/// A factor on the loss that keeps small f16 gradients from vanishing. It is divided out before the update.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum LossScaling {
    /// None.
    #[default]
    Off,
    /// This factor.
    Fixed(f64),
    /// A factor that starts at 1. After each update it is halved if the weights' gradients come near overflow, and
    /// doubled otherwise. An update with a gradient that is not finite is skipped.
    Automatic,
}

/// Turns a trace that ends in gradients into the graphs of a training step, as some [`Options`] ask.
///
/// It holds the automatic loss scale, so keep one for all of a model's compilations.
#[derive(Clone, Debug)]
pub struct TrainingStep {
    options: Options,
    automatic_scale: Option<Parameter>,
}

impl TrainingStep {
    /// A step with these options' gradient accumulation, replicas and loss scaling.
    pub fn new(options: &Options) -> Self {
        let is_automatic = options.loss_scaling == LossScaling::Automatic;
        Self {
            options: options.clone(),
            automatic_scale: is_automatic.then(|| Parameter::new("optimizer.loss_scale", Tensor::scalar(1f32))),
        }
    }

    /// The automatic loss scale, an f32 scalar.
    pub fn automatic_scale(&self) -> Option<&Parameter> {
        self.automatic_scale.as_ref()
    }

    fn scale(&self) -> Option<Value> {
        let LossScaling::Fixed(factor) = self.options.loss_scaling else {
            return self.automatic_scale.as_ref().map(Parameter::value);
        };
        ensure!(
            (factor as f32).is_normal() && factor > 0.0,
            "the scale is {factor}, but must be positive and finite"
        );
        Some(constant(Tensor::scalar(factor as f32)))
    }

    /// Inside a trace, the gradient that the backward pass starts from, times the loss scale.
    pub fn scaled(&self, upstream: Value) -> Value {
        call("loss_scaling", || match self.scale() {
            Some(scale) => upstream.widened(|wide| wide * scale.cast(wide.dtype())),
            None => upstream,
        })
    }

    /// Inside a trace, a gradient without the loss scale. Under loss scaling it is at least f32.
    pub fn unscaled(&self, gradient: Value) -> Value {
        let wide = gradient.dtype().widened();
        call("loss_scaling", || {
            self.scale()
                .map_or(gradient, |scale| gradient.cast(wide) / scale.cast(wide))
        })
    }

    /// Ends a trace, given the gradients that came from a [`scaled`](Self::scaled) one.
    ///
    /// `update` gets them unscaled and averaged over the accumulated parts and the replicas, and assigns parameters. It may be
    /// traced apart, so it must use no other value of `trace`.
    pub fn finish(&self, mut trace: Trace, gradients: &[Value], update: impl FnOnce(&[Value])) -> Result<Traced> {
        trace.enter(end_block)?;
        self.options.system().validate()?;
        let replicas = self.options.replicas;
        let parts = self.options.gradient_accumulation.saturating_mul(replicas);
        if parts == 1 {
            trace.enter(|| self.update(gradients, update))?;
            return Ok(trace.finish().into());
        }
        let accumulate = |(position, &gradient)| GradientSum::of(gradient, position, replicas);
        let sums: Vec<GradientSum> = trace.enter(|| gradients.iter().enumerate().map(accumulate).collect())?;
        let graph = trace.finish();
        let seed = graph.seed.clone().unwrap_or_else(|| self.options.new_seed());
        let tracing = self.options.tracing(true, &seed);
        let reduce = || zellige_graph::trace(&[], tracing.clone(), |_| sums.iter().for_each(GradientSum::reduce));
        let reduce = (replicas > 1).then(reduce).transpose()?;
        let mut trace = Trace::begin(tracing);
        trace.enter(|| {
            let take_mean = |sum: &GradientSum| sum.take() / parts as f64;
            let means: Vec<Value> = call("mean_gradient", || sums.iter().map(take_mean).collect());
            self.update(&means, update);
        })?;
        Ok(Traced {
            graph,
            reduce,
            update: Some(trace.finish()),
        })
    }

    fn update(&self, scaled: &[Value], update: impl FnOnce(&[Value])) {
        let earlier: HashSet<Parameter> = assignments().into_iter().map(|(parameter, _)| parameter).collect();
        update(
            &scaled
                .iter()
                .map(|&gradient| self.unscaled(gradient))
                .collect::<Vec<_>>(),
        );
        let Some(scale) = self.automatic_scale.as_ref().filter(|_| !scaled.is_empty()) else {
            return;
        };
        call("loss_scaling", || {
            let is_finite = count(scaled, |gradient| !gradient.is_finite()).eq(0.0);
            for (parameter, next) in assignments() {
                if !earlier.contains(&parameter) {
                    parameter.assign(where_(is_finite, next, &parameter));
                }
            }
            let elements: usize = scaled.iter().map(|gradient| gradient.ty().elements()).sum();
            let large = count(scaled, |gradient| gradient.abs().gt(NEAR_OVERFLOW));
            let may_grow = is_finite & large.le(MOST_NEAR_OVERFLOW * elements as f64);
            scale.assign((scale.value() * where_(may_grow, 2.0, 0.5)).clamp(LEAST_SCALE, GREATEST_SCALE));
        });
    }
}

/// How many elements of all the tensors have a property, as f32.
fn count(tensors: &[Value], property: impl Fn(Value) -> Value) -> Value {
    let own = |&tensor: &Value| property(tensor).cast(DType::F32).sum(..).reshape(&[1]);
    concat(&tensors.iter().map(own).collect::<Vec<_>>(), 0).sum(..)
}
