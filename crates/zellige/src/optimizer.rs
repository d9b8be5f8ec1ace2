//! Optimisers, with torch's update rules. They run on the device as part of a training model's program.

use std::panic::Location;

use crate::ops::where_;
use crate::{DType, Error, OpError, Parameter, Result, Tensor, Value, Weights, fail};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Rule {
    Sgd,
    Adam,
    AdamW,
}

/// An update rule, its settings and its state. Clones share the state.
#[derive(Clone, Debug)]
pub struct Optimizer {
    rule: Rule,
    /// The line that made it, which profiles show.
    pub(crate) source: &'static Location<'static>,
    weights: Weights,
    state: Weights,
    learning_rate: Parameter,
    steps: Parameter,
    /// The parts whose gradients have been accumulated since the last step.
    accumulated: Parameter,
    momentum: f64,
    betas: (f64, f64),
    eps: f64,
    weight_decay: f64,
}

impl Optimizer {
    #[track_caller]
    fn new(rule: Rule, weights: &Weights, learning_rate: f64, weight_decay: f64) -> Self {
        let state = Weights::seeded(0);
        let [learning_rate, steps, accumulated] =
            [("learning_rate", learning_rate), ("steps", 0.0), ("accumulated", 0.0)]
                .map(|(name, value)| state.buffer(&format!("optimizer.{name}"), Tensor::scalar(value)));
        Self {
            rule,
            source: Location::caller(),
            weights: weights.clone(),
            state,
            learning_rate,
            steps,
            accumulated,
            momentum: 0.0,
            betas: (0.9, 0.999),
            eps: 1e-8,
            weight_decay,
        }
    }

    /// Stochastic gradient descent.
    #[track_caller]
    pub fn sgd(weights: &Weights, learning_rate: f64) -> Self {
        Self::new(Rule::Sgd, weights, learning_rate, 0.0)
    }

    /// Adam, whose weight decay is added to the gradient.
    #[track_caller]
    pub fn adam(weights: &Weights, learning_rate: f64) -> Self {
        Self::new(Rule::Adam, weights, learning_rate, 0.0)
    }

    /// AdamW, whose weight decay shrinks the weights directly, and is 0.01 by default.
    #[track_caller]
    pub fn adamw(weights: &Weights, learning_rate: f64) -> Self {
        Self::new(Rule::AdamW, weights, learning_rate, 0.01)
    }

    /// SGD's momentum, which is 0 by default.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Adam's decay rates, which are 0.9 and 0.999 by default.
    pub fn betas(self, first: f64, second: f64) -> Self {
        Self {
            betas: (first, second),
            ..self
        }
    }

    /// What Adam adds to its denominator, which is 1e-8 by default.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// The weight decay.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// The weights that it trains.
    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    /// Changes the learning rate from the next call on, without compiling again.
    pub fn set_learning_rate(&self, learning_rate: f64) -> Result<()> {
        in_range("the learning rate", learning_rate, f64::INFINITY).map_err(Error::from)?;
        Ok(self.learning_rate.set(Tensor::scalar(learning_rate))?)
    }

    /// The rule, which a checkpoint must agree on.
    pub(crate) fn describe(&self) -> String {
        format!("{:?}", self.rule)
    }

    fn slot(&self, weight: &Parameter, kind: &str) -> Parameter {
        let (name, value) = (format!("optimizer.{kind}.{}", weight.name()), weight.get());
        self.state.get(&name).unwrap_or_else(|| {
            self.state
                .buffer(&name, Tensor::zeros(value.dtype().widened(), value.shape()))
        })
    }

    /// Everything that changes from step to step, apart from the weights. Between calls nothing is accumulated.
    pub(crate) fn state(&self) -> Vec<Parameter> {
        let kinds: &[&str] = match self.rule {
            Rule::Sgd if self.momentum == 0.0 => &[],
            Rule::Sgd => &["momentum"],
            Rule::Adam | Rule::AdamW => &["mean", "square"],
        };
        let slots = self
            .weights
            .trainable()
            .into_iter()
            .flat_map(|weight| kinds.iter().map(move |kind| self.slot(&weight, kind)));
        [self.learning_rate.clone(), self.steps.clone()]
            .into_iter()
            .chain(slots)
            .collect()
    }

    fn validate(&self) -> Result<(), OpError> {
        in_range("the learning rate", self.learning_rate.get().item()?, f64::INFINITY)?;
        in_range(
            "the momentum",
            self.momentum,
            if self.rule == Rule::Sgd {
                f64::INFINITY
            } else {
                f64::MIN_POSITIVE
            },
        )?;
        in_range("the weight decay", self.weight_decay, f64::INFINITY)?;
        in_range("eps", self.eps, f64::INFINITY)?;
        in_range("a beta", self.betas.0, 1.0).and(in_range("a beta", self.betas.1, 1.0))
    }

    /// Inside a model, assigns the weights and the state their next values, once in every `accumulation` runs.
    pub(crate) fn step(&self, weights: &[Parameter], gradients: &[Value], accumulation: usize) {
        self.validate().unwrap_or_else(|error| fail(error));
        let is_due = (accumulation > 1).then(|| {
            let parts = self.accumulated.value() + 1.0;
            let is_due = parts.ge(accumulation as f64);
            self.accumulated.assign(where_(is_due, 0.0, parts));
            is_due
        });
        let assign = |parameter: &Parameter, next: Value| {
            parameter.assign(is_due.map_or(next, |is_due| where_(is_due, next, parameter)))
        };
        let (rate, steps) = (self.learning_rate.value(), self.steps.value() + 1.0);
        assign(&self.steps, steps);
        let (first, second) = self.betas;
        let correction = |beta: f64| 1.0 - steps.full_like(beta).pow(steps);
        let (step_size, root) = (rate / correction(first), correction(second).sqrt());

        for (weight, &gradient) in weights.iter().zip(gradients) {
            let dtype: DType = gradient.dtype().widened();
            let (mut value, mut gradient) = (weight.value().cast(dtype), gradient.cast(dtype));
            if let Some(is_due) = is_due {
                let sum = self.slot(weight, "gradient");
                let total = sum.value() + gradient;
                sum.assign(where_(is_due, 0.0, total));
                gradient = total / accumulation as f64;
            }
            match self.rule {
                _ if self.weight_decay == 0.0 => {}
                Rule::AdamW => value = value * (1.0 - rate * self.weight_decay).cast(dtype),
                Rule::Sgd | Rule::Adam => gradient = gradient + value * self.weight_decay,
            }
            let moving = |kind: &str, kept: f64, new: Value| {
                let slot = self.slot(weight, kind);
                let next = slot.value() * kept + new;
                assign(&slot, next);
                next
            };
            let change = match self.rule {
                Rule::Sgd if self.momentum == 0.0 => gradient * rate.cast(dtype),
                Rule::Sgd => moving("momentum", self.momentum, gradient) * rate.cast(dtype),
                Rule::Adam | Rule::AdamW => {
                    let (mean, square) = (
                        moving("mean", first, gradient * (1.0 - first)),
                        moving("square", second, gradient.square() * (1.0 - second)),
                    );
                    mean / (square.sqrt() / root.cast(dtype) + self.eps) * step_size.cast(dtype)
                }
            };
            assign(weight, (value - change).cast(weight.get().dtype()));
        }
    }
}

fn in_range(setting: &str, value: f64, limit: f64) -> Result<(), OpError> {
    let reason = || format!("{setting} cannot be {value} for this optimiser");
    (0.0..limit)
        .contains(&value)
        .then_some(())
        .ok_or_else(|| OpError::BadArgument {
            op: "optimizer".into(),
            reason: reason(),
        })
}
