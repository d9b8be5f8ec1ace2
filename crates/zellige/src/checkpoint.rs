//! Checkpoints: safetensors files with a format version and a checksum, written atomically.
//!
//! | In the safetensors file | Holds |
//! |---|---|
//! | Each weight's name | Its value |
//! | `optimizer.learning_rate`, `optimizer.steps` | f64 scalars |
//! | `optimizer.momentum.NAME`, or `optimizer.mean.NAME` and `optimizer.square.NAME` | The state for a weight |
//! | `optimizer.max_square.NAME`, `optimizer.learning_rate.GROUP` | With `amsgrad`, and for a group with its own rate |
//! | `optimizer.master.NAME`, `optimizer.rounded.NAME` | For an f16 weight, its f32 copy and what that last rounded to. Without them, training goes on from the weight |
//! | `optimizer.loss_scale` | The automatic loss scale, which is 1 if it is missing |
//! | `random_state` | An i64 scalar |
//! | Metadata `zellige.version`, `zellige.optimizer`, `zellige.crc32` | The format version (1), the update rule, and a CRC-32 of each name and tensor in name order |
//!
//! Betas, momentum and weight decay are not stored: they come from the optimiser that you build.

use std::collections::BTreeMap;
use std::path::Path;

use crate::files::{read_safetensors, write_safetensors};
use crate::nn::state_dict;
use crate::options::RANDOM_STATE;
use crate::{Error, Model, Parameter, Result, Tensor, Weights};

const VERSION: (&str, &str) = ("zellige.version", "1");
const CHECKSUM: &str = "zellige.crc32";
const OPTIMIZER: &str = "zellige.optimizer";

fn checksum(tensors: &BTreeMap<String, Tensor>) -> String {
    let mut hasher = crc32fast::Hasher::new();
    tensors.iter().for_each(|(name, tensor)| {
        [name.as_bytes(), tensor.buffer()]
            .into_iter()
            .for_each(|bytes| hasher.update(bytes))
    });
    format!("{:08x}", hasher.finalize())
}

/// What a file holds.
#[derive(Default)]
struct Contents {
    required: Vec<Parameter>,
    /// State that a checkpoint may lack, and what it then starts from.
    optional: Vec<(Parameter, f64)>,
    optimizer: Option<&'static str>,
}

impl Contents {
    fn save(&self, path: &Path) -> Result<()> {
        let optional = self.optional.iter().map(|(parameter, _)| parameter);
        let parameters: Vec<Parameter> = self.required.iter().chain(optional).cloned().collect();
        let names = parameters.iter().map(|parameter| parameter.name().into());
        let tensors: BTreeMap<String, Tensor> = names.zip(Parameter::get_all(&parameters)).collect();
        if tensors.len() != parameters.len() {
            return Err(refusal(path, "two parameters have one name".into()));
        }
        let entries = [
            (VERSION.0, Some(VERSION.1.into())),
            (CHECKSUM, Some(checksum(&tensors))),
            (OPTIMIZER, self.optimizer.map(String::from)),
        ];
        let metadata = entries
            .into_iter()
            .filter_map(|(key, value)| Some((key.into(), value?)))
            .collect();
        let named: Vec<_> = tensors.iter().map(|(name, tensor)| (&name[..], tensor)).collect();
        Ok(write_safetensors(path, &named, &metadata)?)
    }

    /// The tensors of a file that is whole, and is for this optimiser.
    fn read(&self, path: &Path) -> Result<BTreeMap<String, Tensor>> {
        let (tensors, metadata) = read_safetensors(path)?;
        let mut tensors: BTreeMap<String, Tensor> = tensors.into_iter().collect();
        match (metadata.get(VERSION.0), metadata.get(CHECKSUM)) {
            (Some(version), _) if version != VERSION.1 => {
                return Err(refusal(
                    path,
                    format!("its format version is {version}, which this zellige does not know"),
                ));
            }
            // Weights that another program saved have neither.
            (None, None) => tensors = state_dict::adapt(tensors, &self.required),
            (_, stored) if stored != Some(&checksum(&tensors)) => {
                return Err(refusal(path, "it is damaged: its checksum does not match".into()));
            }
            _ => {}
        }
        let stored = metadata.get(OPTIMIZER).map_or("no optimiser", String::as_str);
        match self.optimizer {
            Some(own) if own != stored => Err(refusal(path, format!("it holds the state of {stored}, not {own}"))),
            _ => Ok(tensors),
        }
    }

    /// Sets every parameter, or none. `is_spare` says which other tensors the file may have.
    fn load(&self, path: &Path, is_spare: impl Fn(&str) -> bool) -> Result<()> {
        let mut tensors = self.read(path)?;
        let required = self.required.iter().map(|parameter| (parameter, None));
        let optional = self.optional.iter().map(|(parameter, start)| (parameter, Some(*start)));
        let mut updates = Vec::new();
        for (parameter, start) in required.chain(optional) {
            let name = parameter.name();
            let ty = parameter.ty();
            let value = tensors
                .remove(name)
                .or_else(|| Some(Tensor::full(ty.dtype, &ty.shape, start?)));
            let value = value.ok_or_else(|| refusal(path, format!("it has no {name}")))?;
            if value.ty() != ty {
                return Err(refusal(
                    path,
                    format!("its {name} is {}, but the model's is {ty}", value.ty()),
                ));
            }
            updates.push((parameter, value));
        }
        if let Some(name) = tensors.keys().find(|name| !is_spare(name)) {
            return Err(refusal(path, format!("it has {name}, which the model does not")));
        }
        Ok(Parameter::set_all(&updates)?)
    }
}

fn refusal(path: &Path, reason: String) -> Error {
    Error::Checkpoint {
        path: path.into(),
        reason,
    }
}

impl Weights {
    fn contents(&self) -> Contents {
        Contents {
            required: self.all(),
            ..Contents::default()
        }
    }

    /// Writes the parameters to a safetensors file.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.contents().save(path.as_ref())
    }

    /// Reads the parameters from a safetensors file or a checkpoint. One that does not match changes nothing.
    ///
    /// A torch or PyG `state_dict` loads into layers that have the names of its modules.
    ///
    /// Floats take the model's type. A tensor that is missing, left over or of another shape is refused.
    ///
    /// | Layer | Reads, after its name |
    /// |---|---|
    /// | `Linear` | `weight`, `bias` |
    /// | `Mlp` | The `Linear`s of a `Sequential` in order, or `lins.N` of a PyG `MLP` without norms |
    /// | `GcnConv` | `lin.weight`, `bias` |
    /// | `GatConv` | `lin.weight` (or equal `lin_src.weight` and `lin_dst.weight`), `att_src`, `att_dst`, `bias` |
    /// | `SageConv` | `lin_l.weight`, `lin_l.bias`, `lin_r.weight` |
    /// | `GinConv` | `eps`, and `nn` as an `Mlp` |
    ///
    /// The file does not record activations or options such as `aggr`: these layers follow PyG's defaults, and `Mlp`
    /// uses ReLU. Matrices must be `[outputs, inputs]`, as in PyG 2.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<()> {
        self.contents().load(path.as_ref(), |name| {
            name.starts_with(crate::train::OPTIMIZER_PREFIX) || name == RANDOM_STATE
        })
    }
}

impl Model<'_> {
    fn contents(&self) -> Result<Contents> {
        let optimizer = self.optimizer.as_ref().ok_or_else(|| {
            Error::BadCall("only a training model has checkpoints; use Weights::save and Weights::load".into())
        })?;
        let masters = optimizer.master_state().into_iter().map(|master| (master, 0.0));
        let loss_scale = self.step.automatic_scale().map(|scale| (scale.clone(), 1.0));
        Ok(Contents {
            required: [optimizer.weights().all(), optimizer.state(), vec![self.seed.clone()]].concat(),
            optional: masters.chain(loss_scale).collect(),
            optimizer: Some(optimizer.describe()),
        })
    }

    /// Writes the weights, the optimiser's state and the random state, from which training resumes bit for bit.
    pub fn save_checkpoint(&self, path: impl AsRef<Path>) -> Result<()> {
        self.contents()?.save(path.as_ref())
    }

    /// Reads a checkpoint. One that is damaged, or belongs to another model or optimiser, changes nothing.
    pub fn load_checkpoint(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.contents()?.load(path.as_ref(), |_| false)
    }
}
