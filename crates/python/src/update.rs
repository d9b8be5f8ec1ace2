//! A torch optimiser's step, on the tensors that it keeps its state in.

use std::collections::HashMap;

use pyo3::prelude::*;
use zellige::graph::assignments;
use zellige::train::{Hyper, Rule, Slot, Update, clip_by_norm};
use zellige::{DType, Parameter, Value};

use crate::error::Error;

/// The fields of `zellige._training.Weight`. Each number is the position of one of the recorder's parameters.
#[derive(FromPyObject)]
pub struct Weight {
    rule: String,
    flags: Vec<String>,
    value: usize,
    step: Option<usize>,
    slots: HashMap<String, usize>,
    hyper: HashMap<String, usize>,
}

impl Weight {
    fn has(&self, flag: &str) -> bool {
        self.flags.iter().any(|own| own == flag)
    }

    pub fn rule(&self) -> PyResult<Rule> {
        let momentum = self.has("momentum");
        Ok(match &self.rule[..] {
            "SGD" => Rule::Sgd {
                momentum,
                nesterov: self.has("nesterov"),
            },
            "Adam" => Rule::Adam {
                decoupled: self.has("decoupled_weight_decay"),
                amsgrad: self.has("amsgrad"),
            },
            "RMSprop" => Rule::RmsProp {
                momentum,
                centered: self.has("centered"),
            },
            "LAMB" => Rule::Lamb {
                bias_correction: self.has("bias_correction"),
            },
            other => return Err(Error::new_err(format!("there is no update rule {other:?}"))),
        })
    }
}

pub struct Step<'a> {
    pub parameters: &'a [Parameter],
    pub weights: Vec<(Rule, Weight)>,
    pub max_grad_norm: Option<usize>,
}

impl Step<'_> {
    /// Inside a trace, assigns each weight and its state their next values.
    pub fn apply(&self, gradients: &[Value]) {
        let gradients = match self.max_grad_norm {
            Some(norm) => clip_by_norm(gradients, self.parameters[norm].value()),
            None => gradients.to_vec(),
        };
        // The forward pass may have changed a weight in place.
        let changed: HashMap<Parameter, Value> = assignments().into_iter().collect();
        let unused = zellige::ops::ones(DType::F64, &[]);
        for ((rule, weight), gradient) in self.weights.iter().zip(gradients) {
            let number = |name: &str| {
                weight
                    .hyper
                    .get(name)
                    .map(|&position| self.parameters[position].value())
            };
            let hyper = Hyper {
                learning_rate: number("learning_rate").unwrap_or(unused),
                weight_decay: number("weight_decay"),
                momentum: number("momentum").unwrap_or(unused),
                dampening: number("dampening"),
                beta1: number("beta1").unwrap_or(unused),
                beta2: number("beta2").unwrap_or(unused),
                eps: number("eps").unwrap_or(unused),
                max_weight_norm: number("max_weight_norm"),
            };
            let step = weight.step.map_or(unused, |position| {
                let counter = &self.parameters[position];
                let next = counter.value() + 1.0;
                counter.assign(next);
                next
            });
            let parameter = &self.parameters[weight.value];
            let state = |slot: Slot| &self.parameters[weight.slots[slot.name()]];
            let before = Update {
                weight: changed.get(parameter).copied().unwrap_or_else(|| parameter.value()),
                slots: rule
                    .slots()
                    .into_iter()
                    .map(|slot| (slot, state(slot).value()))
                    .collect(),
            };
            let after = rule.apply(
                &before,
                if weight.has("maximize") { -gradient } else { gradient },
                step,
                &hyper,
            );
            parameter.assign(after.weight);
            for (slot, value) in after.slots {
                state(slot).assign(value);
            }
        }
    }
}
