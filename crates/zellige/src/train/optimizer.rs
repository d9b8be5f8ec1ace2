//! Optimisers. They run on the device as part of a training model's program.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use zellige_data::Source;

use super::{Group, Hyper, MasterWeight, Rule, Slot, Update, clip_by_norm};
use crate::ops::constant;
use crate::{OpError, Parameter, Result, Tensor, Value, Weights, fail};

/// An update rule, its settings and its state. Clones share the state.
///
/// A setting that the rule does not have is refused when the model compiles.
#[derive(Clone, Debug)]
pub struct Optimizer {
    rule: Rule,
    hyper: Hyper<f64>,
    /// The line that made it, which profiles show.
    pub(crate) source: Source,
    weights: Weights,
    groups: Vec<Group>,
    max_grad_norm: Option<f64>,
    maximizes: bool,
    keeps_masters: bool,
    /// A setting that was asked for, and that the rule does not have.
    foreign_setting: Option<&'static str>,
    learning_rate: Parameter,
    steps: Parameter,
    slots: Weights,
    masters: Arc<Mutex<HashMap<Parameter, MasterWeight>>>,
}

impl Optimizer {
    #[track_caller]
    fn new(rule: Rule, weights: &Weights, learning_rate: f64) -> Self {
        Self {
            rule,
            hyper: Hyper {
                learning_rate,
                learning_rate_decay: None,
                weight_decay: None,
                momentum: 0.0,
                dampening: None,
                beta1: 0.9,
                beta2: 0.999,
                eps: 1e-8,
                max_weight_norm: None,
            },
            source: Source::caller(),
            weights: weights.clone(),
            groups: Vec::new(),
            max_grad_norm: None,
            maximizes: false,
            keeps_masters: true,
            foreign_setting: None,
            learning_rate: Parameter::new("optimizer.learning_rate", Tensor::scalar(learning_rate)),
            steps: Parameter::new("optimizer.steps", Tensor::scalar(0.0)),
            slots: Weights::seeded(0),
            masters: Arc::default(),
        }
    }

    /// Stochastic gradient descent.
    #[track_caller]
    pub fn sgd(weights: &Weights, learning_rate: f64) -> Self {
        Self::new(
            Rule::Sgd {
                momentum: false,
                nesterov: false,
            },
            weights,
            learning_rate,
        )
    }

    /// Adam, whose weight decay is added to the gradient.
    #[track_caller]
    pub fn adam(weights: &Weights, learning_rate: f64) -> Self {
        Self::new(
            Rule::Adam {
                decoupled: false,
                amsgrad: false,
            },
            weights,
            learning_rate,
        )
    }

    /// AdamW, whose weight decay shrinks the weights directly, and is 0.01 by default.
    #[track_caller]
    pub fn adamw(weights: &Weights, learning_rate: f64) -> Self {
        Self::new(
            Rule::Adam {
                decoupled: true,
                amsgrad: false,
            },
            weights,
            learning_rate,
        )
        .weight_decay(0.01)
    }

    /// RMSprop.
    #[track_caller]
    pub fn rms_prop(weights: &Weights, learning_rate: f64) -> Self {
        Self::new(
            Rule::RmsProp {
                momentum: false,
                centered: false,
            },
            weights,
            learning_rate,
        )
        .alpha(0.99)
    }

    /// Adagrad, whose `eps` is 1e-10 by default.
    #[track_caller]
    pub fn adagrad(weights: &Weights, learning_rate: f64) -> Self {
        Self::new(Rule::Adagrad, weights, learning_rate).eps(1e-10)
    }

    /// LAMB, whose weight decay is 0.01 by default.
    #[track_caller]
    pub fn lamb(weights: &Weights, learning_rate: f64) -> Self {
        Self::new(Rule::Lamb { bias_correction: true }, weights, learning_rate).weight_decay(0.01)
    }

    fn lacking(mut self, setting: &'static str) -> Self {
        self.foreign_setting = Some(setting);
        self
    }

    /// The momentum of SGD or RMSprop, which is 0 by default.
    pub fn momentum(mut self, share: f64) -> Self {
        self.hyper.momentum = share;
        match &mut self.rule {
            Rule::Sgd { momentum, .. } | Rule::RmsProp { momentum, .. } => *momentum = share != 0.0,
            Rule::Adam { .. } | Rule::Adagrad | Rule::SparseAdam | Rule::Lamb { .. } if share == 0.0 => {}
            Rule::Adam { .. } | Rule::Adagrad | Rule::SparseAdam | Rule::Lamb { .. } => {
                return self.lacking("momentum");
            }
        }
        self
    }

    /// The share of the gradient that SGD leaves out of its momentum.
    pub fn dampening(mut self, dampening: f64) -> Self {
        let Rule::Sgd { .. } = self.rule else {
            return self.lacking("dampening");
        };
        self.hyper.dampening = (dampening != 0.0).then_some(dampening);
        self
    }

    /// Makes SGD's momentum Nesterov's.
    pub fn nesterov(mut self) -> Self {
        let Rule::Sgd { nesterov, .. } = &mut self.rule else {
            return self.lacking("nesterov");
        };
        *nesterov = true;
        self
    }

    /// Makes Adam or AdamW divide by the greatest second moment so far.
    pub fn amsgrad(mut self) -> Self {
        let Rule::Adam { amsgrad, .. } = &mut self.rule else {
            return self.lacking("amsgrad");
        };
        *amsgrad = true;
        self
    }

    /// Makes RMSprop divide by the gradient's standard deviation.
    pub fn centered(mut self) -> Self {
        let Rule::RmsProp { centered, .. } = &mut self.rule else {
            return self.lacking("centered");
        };
        *centered = true;
        self
    }

    /// RMSprop's decay rate, which is 0.99 by default.
    pub fn alpha(mut self, alpha: f64) -> Self {
        let Rule::RmsProp { .. } = self.rule else {
            return self.lacking("alpha");
        };
        self.hyper.beta2 = alpha;
        self
    }

    /// The decay rates of Adam, AdamW and LAMB, which are 0.9 and 0.999 by default.
    pub fn betas(mut self, first: f64, second: f64) -> Self {
        if let Rule::RmsProp { .. } | Rule::Adagrad = self.rule {
            return self.lacking("betas");
        }
        self.hyper.beta1 = first;
        self.hyper.beta2 = second;
        self
    }

    /// What is added to the denominator, which is 1e-8 by default.
    pub fn eps(mut self, eps: f64) -> Self {
        self.hyper.eps = eps;
        self
    }

    /// The weight decay.
    pub fn weight_decay(mut self, weight_decay: f64) -> Self {
        self.hyper.weight_decay = Some(weight_decay);
        self
    }

    /// Climbs the loss instead of descending it.
    pub fn maximize(mut self) -> Self {
        self.maximizes = true;
        self
    }

    /// Scales the gradients down before each update, so that their joint norm is at most this.
    pub fn max_grad_norm(mut self, norm: f64) -> Self {
        self.max_grad_norm = Some(norm);
        self
    }

    /// Whether f16 weights are updated through f32 copies, as they are by default.
    ///
    /// Without the copies, small updates are lost unless rounding is stochastic. A weight that is set or loaded
    /// replaces its copy.
    ///
    /// ```
    /// use zellige::prelude::*;
    /// use zellige::{LossScaling, Overflow};
    ///
    /// let weights = Weights::seeded(0).with_dtype(DType::F16);
    /// let layer = nn::Linear::new(&weights, "linear", 4, 1);
    /// let options = Options::new().overflow(Overflow::Saturate).loss_scaling(LossScaling::Automatic);
    /// let mut trainer = training_model(|[x]| layer.forward(x).square().mean(..), Optimizer::adam(&weights, 1e-4))
    ///     .with_options(options);
    ///
    /// trainer.check([&Tensor::uniform(&[16, 4], -1.0, 1.0, 1).cast(DType::F16)])?;
    /// assert_eq!(trainer.loss_scale(), Some(2.0));
    /// # Ok::<(), zellige::Error>(())
    /// ```
    pub fn master_weights(mut self, keep: bool) -> Self {
        self.keeps_masters = keep;
        self
    }

    /// Adds a group. A weight belongs to the first group that contains it.
    pub fn group(mut self, group: Group) -> Self {
        self.groups.push(group);
        self
    }

    /// The weights that it trains.
    pub fn weights(&self) -> &Weights {
        &self.weights
    }

    /// Changes the learning rate from the next call on, without compiling again. A group's own rate stays.
    pub fn set_learning_rate(&self, learning_rate: f64) -> Result<()> {
        set_rate(&self.learning_rate, learning_rate)
    }

    /// As [`set_learning_rate`](Self::set_learning_rate), for a group that has its own.
    pub fn set_group_learning_rate(&self, name: &str, learning_rate: f64) -> Result<()> {
        let group = self.groups.iter().find(|group| group.name == name);
        let rate = group.and_then(|group| group.learning_rate.as_ref());
        set_rate(
            rate.ok_or_else(|| refusal(format!("no group {name:?} has a learning rate")))?,
            learning_rate,
        )
    }

    /// The rule, which a checkpoint must agree on.
    pub(crate) fn describe(&self) -> &'static str {
        match self.rule {
            Rule::Sgd { .. } => "Sgd",
            Rule::Adam { decoupled: false, .. } => "Adam",
            Rule::Adam { decoupled: true, .. } => "AdamW",
            Rule::RmsProp { .. } => "RmsProp",
            Rule::Adagrad => "Adagrad",
            Rule::SparseAdam => "SparseAdam",
            Rule::Lamb { .. } => "Lamb",
        }
    }

    /// The same rule with no state, for a trace in which other weights stand in for some of its own.
    pub(crate) fn for_stand_ins(&self, stand_ins: &HashMap<Parameter, Parameter>) -> Self {
        let weights = self.weights.trainable().into_iter();
        Self {
            weights: weights
                .map(|weight| stand_ins.get(&weight).cloned().unwrap_or(weight))
                .collect(),
            slots: Weights::seeded(0),
            masters: Arc::default(),
            ..self.clone()
        }
    }

    fn slot(&self, weight: &Parameter, slot: Slot) -> Parameter {
        let name = format!("optimizer.{}.{}", slot.name(), weight.name());
        let ty = weight.ty();
        self.slots
            .get_or_buffer(&name, || Tensor::zeros(ty.dtype.widened(), &ty.shape))
    }

    fn master(&self, weight: &Parameter) -> MasterWeight {
        if !self.keeps_masters {
            return MasterWeight::without_copy(weight);
        }
        let mut masters = self.masters.lock().unwrap_or_else(PoisonError::into_inner);
        masters
            .entry(weight.clone())
            .or_insert_with(|| MasterWeight::new(weight))
            .clone()
    }

    fn learning_rates(&self) -> impl Iterator<Item = &Parameter> {
        let of_groups = self.groups.iter().filter_map(|group| group.learning_rate.as_ref());
        std::iter::once(&self.learning_rate).chain(of_groups)
    }

    /// Everything that changes from step to step, apart from the weights and their masters.
    pub(crate) fn state(&self) -> Vec<Parameter> {
        let mut state: Vec<Parameter> = self.learning_rates().chain([&self.steps]).cloned().collect();
        for weight in self.weights.trainable() {
            state.extend(self.rule.slots().into_iter().map(|slot| self.slot(&weight, slot)));
        }
        state
    }

    pub(crate) fn master_state(&self) -> Vec<Parameter> {
        self.weights
            .trainable()
            .iter()
            .flat_map(|weight| self.master(weight).state())
            .collect()
    }

    fn validate(&self) -> Result<(), OpError> {
        let hyper = self.hyper;
        if let Some(setting) = self.foreign_setting {
            return Err(refusal(format!("{} has no {setting} setting", self.describe())));
        }
        if let Rule::Sgd {
            nesterov: true,
            momentum,
        } = self.rule
            && (!momentum || hyper.dampening.is_some())
        {
            return Err(refusal("nesterov needs a momentum, and no dampening".into()));
        }
        for rate in self.learning_rates() {
            in_range("the learning rate", [rate.get().item()?], f64::INFINITY)?;
        }
        let of_groups = self.groups.iter().filter_map(|group| group.weight_decay);
        in_range("the weight decay", of_groups.chain(hyper.weight_decay), f64::INFINITY)?;
        in_range("the momentum", [hyper.momentum], f64::INFINITY)?;
        in_range("the dampening", hyper.dampening, f64::INFINITY)?;
        in_range("the greatest norm", self.max_grad_norm, f64::INFINITY)?;
        in_range("eps", [hyper.eps], f64::INFINITY)?;
        in_range("a beta", [hyper.beta1, hyper.beta2], 1.0)
    }

    fn hyper_of(&self, weight: &Parameter) -> Hyper<Value> {
        let group = self.groups.iter().find(|group| (group.contains)(weight.name()));
        let weight_decay = group.and_then(|group| group.weight_decay).or(self.hyper.weight_decay);
        let learning_rate = group.and_then(|group| group.learning_rate.as_ref());
        let numbers = Hyper {
            weight_decay: weight_decay.filter(|&decay| decay != 0.0),
            ..self.hyper
        };
        Hyper {
            learning_rate: learning_rate.unwrap_or(&self.learning_rate).value(),
            ..numbers.map(|number| constant(Tensor::scalar(number)))
        }
    }

    /// Inside a trace, assigns the weights and the state their next values.
    pub(crate) fn step(&self, weights: &[Parameter], gradients: &[Value]) {
        self.validate().unwrap_or_else(|error| fail(error));
        let step = self.steps.value() + 1.0;
        self.steps.assign(step);
        let gradients = match self.max_grad_norm {
            Some(norm) => clip_by_norm(gradients, constant(Tensor::scalar(norm))),
            None => gradients.to_vec(),
        };
        for (weight, gradient) in weights.iter().zip(gradients) {
            let master = self.master(weight);
            let slots = self
                .rule
                .slots()
                .into_iter()
                .map(|slot| (slot, self.slot(weight, slot).value()));
            let before = Update {
                weight: master.value(),
                slots: slots.collect(),
            };
            let gradient = if self.maximizes { -gradient } else { gradient };
            let after = self.rule.apply(&before, gradient, step, &self.hyper_of(weight));
            master.assign(after.weight);
            for (slot, value) in after.slots {
                self.slot(weight, slot).assign(value);
            }
        }
    }
}

fn refusal(reason: String) -> OpError {
    OpError::BadArgument {
        op: "optimizer".into(),
        reason,
    }
}

fn set_rate(rate: &Parameter, value: f64) -> Result<()> {
    in_range("the learning rate", [value], f64::INFINITY)?;
    Ok(rate.set(Tensor::scalar(value))?)
}

fn in_range(setting: &str, values: impl IntoIterator<Item = f64>, limit: f64) -> Result<(), OpError> {
    match values.into_iter().find(|value| !(0.0..limit).contains(value)) {
        Some(value) => Err(refusal(format!("{setting} cannot be {value} for this optimiser"))),
        None => Ok(()),
    }
}
