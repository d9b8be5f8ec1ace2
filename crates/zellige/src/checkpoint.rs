//! Checkpoints: safetensors files with a format version and a checksum, written atomically.

use std::collections::BTreeMap;
use std::path::Path;

use crate::files::{read_safetensors, write_safetensors};
use crate::nn::state_dict;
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

fn save(path: &Path, parameters: &[Parameter], optimizer: Option<String>) -> Result<()> {
    let tensors: BTreeMap<String, Tensor> = parameters
        .iter()
        .map(|parameter| (parameter.name().into(), parameter.get()))
        .collect();
    if tensors.len() != parameters.len() {
        return Err(Error::Checkpoint {
            path: path.into(),
            reason: "two parameters have one name".into(),
        });
    }
    let entries = [
        (VERSION.0, Some(VERSION.1.into())),
        (CHECKSUM, Some(checksum(&tensors))),
        (OPTIMIZER, optimizer),
    ];
    let metadata = entries
        .into_iter()
        .filter_map(|(key, value)| Some((key.into(), value?)))
        .collect();
    Ok(write_safetensors(
        path,
        &tensors
            .iter()
            .map(|(name, tensor)| (&name[..], tensor))
            .collect::<Vec<_>>(),
        &metadata,
    )?)
}

/// Sets every parameter, or none. `is_spare` says which other tensors the file may have.
fn load(
    path: &Path,
    parameters: &[Parameter],
    optimizer: Option<String>,
    is_spare: impl Fn(&str) -> bool,
) -> Result<()> {
    let refuse = |reason: String| {
        Err(Error::Checkpoint {
            path: path.into(),
            reason,
        })
    };
    let (tensors, metadata) = read_safetensors(path)?;
    let mut tensors: BTreeMap<String, Tensor> = tensors.into_iter().collect();
    match (metadata.get(VERSION.0), metadata.get(CHECKSUM)) {
        (Some(version), _) if version != VERSION.1 => {
            return refuse(format!(
                "its format version is {version}, which this zellige does not know"
            ));
        }
        // Weights that another program saved have neither.
        (None, None) => tensors = state_dict::adapt(tensors, parameters),
        (_, stored) if stored != Some(&checksum(&tensors)) => {
            return refuse("it is damaged: its checksum does not match".into());
        }
        _ => {}
    }
    if let Some(own) = optimizer.filter(|own| metadata.get(OPTIMIZER) != Some(own)) {
        return refuse(format!(
            "it holds the state of {}, not {own}",
            metadata.get(OPTIMIZER).map_or("no optimiser", String::as_str)
        ));
    }
    let mut values = Vec::new();
    for (parameter, name) in parameters.iter().map(|parameter| (parameter, parameter.name())) {
        match tensors.remove(name) {
            Some(value) if value.ty() == parameter.get().ty() => values.push(value),
            Some(value) => {
                return refuse(format!(
                    "its {name} is {}, but the model's is {}",
                    value.ty(),
                    parameter.get().ty()
                ));
            }
            None => return refuse(format!("it has no {name}")),
        }
    }
    if let Some(name) = tensors.keys().find(|name| !is_spare(name)) {
        return refuse(format!("it has {name}, which the model does not"));
    }
    Ok(parameters
        .iter()
        .zip(values)
        .try_for_each(|(parameter, value)| parameter.set(value))?)
}

impl Weights {
    /// Writes the parameters to a safetensors file.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        save(path.as_ref(), &self.all(), None)
    }

    /// Reads the parameters from a safetensors file or a checkpoint. One that does not match changes nothing.
    ///
    /// A torch or PyG `state_dict` loads into layers that have the names of its modules.
    pub fn load(&self, path: impl AsRef<Path>) -> Result<()> {
        load(path.as_ref(), &self.all(), None, |name| {
            name.starts_with("optimizer.") || name == crate::model::RANDOM_STATE
        })
    }
}

impl Model<'_> {
    fn checkpointed(&self) -> Result<(Vec<Parameter>, String)> {
        let optimizer = self.optimizer.as_ref().ok_or_else(|| {
            Error::BadCall("only a training model has checkpoints; use Weights::save and Weights::load".into())
        })?;
        Ok((
            [optimizer.weights().all(), optimizer.state(), vec![self.seed.clone()]].concat(),
            optimizer.describe(),
        ))
    }

    /// Writes the weights, the optimiser's state and the random state, from which training resumes bit for bit.
    pub fn save_checkpoint(&self, path: impl AsRef<Path>) -> Result<()> {
        let (parameters, optimizer) = self.checkpointed()?;
        save(path.as_ref(), &parameters, Some(optimizer))
    }

    /// Reads a checkpoint. One that is damaged, or belongs to another model or optimiser, changes nothing.
    pub fn load_checkpoint(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let (parameters, optimizer) = self.checkpointed()?;
        load(path.as_ref(), &parameters, Some(optimizer), |_| false)
    }
}
