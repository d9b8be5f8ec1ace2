//! `zellige train`: node classification by the recipes of the GCN and GAT papers.

use std::num::NonZeroUsize;
use std::time::Instant;

use anyhow::{Result, ensure};
use clap::ValueEnum;
use zellige::LossScaling;
use zellige::files::Expect;
use zellige::prelude::*;

use crate::flags::Common;
use crate::inputs::{Inputs, Source};
use crate::progress::progress;
use crate::report::{Checked, Figures};

const WEIGHT_DECAY: f64 = 5e-4;
const MOST_CLASSES: i64 = 1 << 16;

#[derive(Clone, Copy, ValueEnum)]
enum Recipe {
    /// 16 hidden features, dropout 0.5, learning rate 0.01
    Gcn,
    /// 8 heads of 8 features, dropout 0.6, learning rate 0.005
    Gat,
}

#[derive(Clone, Copy, ValueEnum)]
enum Precision {
    F32,
    /// With f32 master weights and automatic loss scaling
    F16,
}

impl Precision {
    fn dtype(self) -> DType {
        match self {
            Self::F32 => DType::F32,
            Self::F16 => DType::F16,
        }
    }

    fn loss_scaling(self) -> LossScaling {
        match self {
            Self::F32 => LossScaling::Off,
            Self::F16 => LossScaling::Automatic,
        }
    }
}

#[derive(clap::Args)]
pub struct Train {
    /// The model
    recipe: Recipe,
    /// A file of x, edge_index, y, train_mask, val_mask and test_mask, or INPUT=FILE for each
    #[arg(value_name = "DATA", required = true)]
    sources: Vec<Source>,
    /// The seed of the first weights and of dropout
    #[arg(long, value_name = "N", default_value = "0")]
    seed: u64,
    /// The training steps, each on the whole graph
    #[arg(long, value_name = "N", default_value = "200")]
    epochs: NonZeroUsize,
    /// The type of the weights and activations
    #[arg(long, default_value = "f32")]
    dtype: Precision,
    #[command(flatten)]
    common: Common,
}

/// A graph with a class for some of its nodes.
struct Data {
    x: Tensor,
    edge_index: Tensor,
    y: Tensor,
    /// Training, validation and test.
    masks: [Tensor; 3],
    classes: usize,
}

impl Data {
    fn read(sources: &[Source]) -> Result<Self> {
        let known = ["x", "edge_index", "y", "train_mask", "val_mask", "test_mask"];
        let arrays = Inputs::read(sources, &known, |name| match name {
            "x" => Expect::Floats,
            "edge_index" => Expect::Edges,
            _ => Expect::Any,
        })?;
        let (x, edge_index) = (
            arrays.require("x")?.cast(DType::F32),
            arrays.require("edge_index")?.clone(),
        );
        ensure!(x.shape().len() == 2, "x is {}, not [nodes, features]", x.ty());
        ensure!(
            x.as_slice::<f32>()?.iter().all(|value| value.is_finite()),
            "x holds a NaN or an infinity"
        );
        let nodes = x.shape()[0];
        let for_each_node = |name: &str| {
            let array = arrays.require(name)?;
            ensure!(
                array.len() == nodes,
                "{name} is {}, but x has {nodes} nodes",
                array.ty()
            );
            Ok((array.reshape(&[nodes])?, array.to_vec::<f64>()))
        };
        let (y, labels) = for_each_node("y")?;
        let mut classes = 0;
        let mut mask = |name: &str| {
            let (mask, entries) = for_each_node(name)?;
            ensure!(
                entries.iter().all(|&entry| entry == 0.0 || entry == 1.0),
                "{name} must hold only 0 and 1"
            );
            ensure!(entries.contains(&1.0), "{name} selects no node");
            for (node, &label) in labels.iter().enumerate().filter(|&(node, _)| entries[node] == 1.0) {
                let is_class = label.fract() == 0.0 && (0..MOST_CLASSES).contains(&(label as i64));
                ensure!(
                    is_class,
                    "y[{node}] is {label}, but {name} needs a class in 0..{MOST_CLASSES} there"
                );
                classes = classes.max(label as usize + 1);
            }
            Ok(mask.cast(DType::Bool))
        };
        let masks = [mask("train_mask")?, mask("val_mask")?, mask("test_mask")?];
        Ok(Self {
            x,
            edge_index,
            y: y.cast(DType::I64),
            masks,
            classes,
        })
    }
}

type Network = Box<dyn Fn(Value) -> Value + Sync>;

impl Recipe {
    fn title(self) -> &'static str {
        match self {
            Self::Gcn => "One training step of GCN",
            Self::Gat => "One training step of GAT",
        }
    }

    /// The function from features to logits, and its learning rate. The graph is fixed, so it is a constant.
    fn network(self, weights: &Weights, data: &Data) -> (Network, f64) {
        let (features, classes, edge_index) = (data.x.shape()[1], data.classes, data.edge_index.clone());
        match self {
            Self::Gcn => {
                let first = nn::GcnConv::new(weights, "conv1", features, 16);
                let last = nn::GcnConv::new(weights, "conv2", 16, classes);
                let network = move |x| {
                    let edges = constant(edge_index.clone());
                    let hidden = first.forward(dropout(x, 0.5), edges).relu();
                    last.forward(dropout(hidden, 0.5), edges)
                };
                (Box::new(network), 0.01)
            }
            Self::Gat => {
                let first = nn::GatConv::new(weights, "conv1", features, 8, 8).dropout(0.6);
                let last = nn::GatConv::new(weights, "conv2", 64, classes, 1).dropout(0.6);
                let network = move |x| {
                    let edges = constant(edge_index.clone());
                    let hidden = first.forward(dropout(x, 0.6), edges).elu(1.0);
                    last.forward(dropout(hidden, 0.6), edges)
                };
                (Box::new(network), 0.005)
            }
        }
    }
}

fn row_normalized(x: Value) -> Value {
    let total = x.abs().sum(1).unsqueeze(1);
    x / where_(total.gt(0.0), total, 1.0)
}

fn accuracy(logits: Value, y: Value, mask: Value) -> Value {
    let count = |nodes: Value| nodes.cast(DType::I32).sum(..).cast(DType::F64);
    count(logits.argmax(1).eq(y) & mask) / count(mask)
}

impl Train {
    pub fn run(self) -> Result<String> {
        let read = self
            .sources
            .iter()
            .map(|source| source.path.as_path())
            .chain(self.common.machine.file());
        self.common.profile.check(&read.collect::<Vec<_>>(), None)?;
        let (options, data) = (
            self.common.options()?.random_seed(self.seed),
            Data::read(&self.sources)?,
        );
        let bar = progress("compiling", self.epochs.get())?;
        let [train_mask, val_mask, test_mask] = &data.masks;
        let dtype = self.dtype.dtype();
        let fixed = |tensor: &Tensor| constant(tensor.clone());

        let weights = Weights::seeded(self.seed).with_dtype(dtype);
        let (network, learning_rate) = self.recipe.network(&weights, &data);
        let optimizer = Optimizer::adam(&weights, learning_rate).weight_decay(WEIGHT_DECAY);
        let loss = |[x]: [Value; 1]| nn::cross_entropy(network(x.named("x")), fixed(&data.y), fixed(train_mask));
        let mut trainer =
            training_model(loss, optimizer).with_options(options.clone().loss_scaling(self.dtype.loss_scaling()));
        let scores = |[x]: [Value; 1]| {
            let (logits, y, val_mask) = (network(x), fixed(&data.y), fixed(val_mask));
            [
                accuracy(logits, y, val_mask),
                nn::cross_entropy(logits, y, val_mask),
                accuracy(logits, y, fixed(test_mask)),
            ]
        };
        // Each replica trains on the whole graph, with its own dropout.
        let replicas = options.system().replicas;
        let for_replicas = |x: Tensor| Tensor::concat(&vec![x; replicas]);
        let options = options.replicas(1);
        let mut judge = inference_model(scores).with_options(options.clone());
        let title = self.recipe.title();
        let like_x = for_replicas(data.x.cast(dtype))?;
        let compiled = trainer.compile([&like_x]);
        self.common
            .profile
            .save_if_too_large(title, compiled, || trainer.profile([&like_x]))?;
        let x = inference_model(|[x]| row_normalized(x).cast(dtype))
            .with_options(options)
            .call([&data.x])?[0]
            .clone();
        let batch = for_replicas(x.clone())?;

        // The best epoch has the highest validation accuracy, and then the lowest validation loss.
        let (mut best_score, mut best_epoch, mut test_accuracy) = ((-1.0, 0.0), 0, 0.0);
        let mut run_seconds = Vec::new();
        let mut checked = None;
        let mut profile = None;
        bar.set_message("running the first step");
        let outputs = loop {
            if self.common.profile.is_wanted() && run_seconds.len() + 1 == self.epochs.get() {
                bar.set_message("profiling, and trying remedies");
                profile = Some(trainer.profile([&batch])?);
            }
            let (started, epoch) = (Instant::now(), run_seconds.len() + 1);
            let outputs = if self.common.check && epoch == 1 {
                trainer.check([&batch])
            } else {
                trainer.call([&batch])
            }?;
            run_seconds.push(started.elapsed().as_secs_f64());
            checked = checked.or_else(|| Checked::of(&outputs));

            let scores = judge.call([&x])?;
            let score = (scores[0].item()?, -scores[1].item()?);
            if score > best_score {
                (best_score, best_epoch, test_accuracy) = (score, epoch, scores[2].item()?);
            }
            bar.set_message(format!(
                "loss {:.3}, validation {:.1}%",
                outputs.loss()?.to_vec::<f64>().iter().sum::<f64>() / replicas as f64,
                100.0 * score.0
            ));
            bar.inc(1);
            if epoch == self.epochs.get() {
                break outputs;
            }
        };

        let mut figures = Figures::new(&outputs, run_seconds).with_advice_of(profile.as_ref());
        figures.test_accuracy = Some(test_accuracy);
        figures.checked = checked;
        let summary = format!(
            "{:.1}% at epoch {best_epoch}, which had the best validation accuracy, {:.1}%",
            100.0 * test_accuracy,
            100.0 * best_score.0
        );
        let mut rows = vec![["test accuracy".into(), summary]];
        rows.extend(self.common.profile.save(title, profile)?);
        figures.render(self.common.json, &self.common.machine.target()?, rows)
    }
}
