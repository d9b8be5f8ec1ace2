//! A loaded model.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fmt, fs, io};

use prost::Message;
use prost::bytes::Bytes;
use zellige_graph::{Parameter, Type, Value, fail};

use crate::import::{Imported, import};
use crate::program::{Program, Values};
use crate::weights::Weights;
use crate::{Cause, Error, Input, Result, proto, signature};

/// Protobuf's own limit. A larger model keeps its weights in other files.
const MAX_MODEL_BYTES: u64 = 2 << 30;

/// An ONNX model whose every node is supported. Clones are cheap, and share their weights.
#[derive(Clone)]
pub struct OnnxModel {
    path: Option<PathBuf>,
    external_files: Vec<PathBuf>,
    inputs: Vec<Input>,
    optional_inputs: Vec<Input>,
    program: Arc<Program>,
    parameters: Vec<Parameter>,
}

impl OnnxModel {
    /// Loads a model, with any external weights from its own folder.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let model = read(path).and_then(|bytes| Self::decode(bytes.into(), Some(path)));
        model.map_err(|cause| Error {
            path: Some(path.into()),
            cause,
        })
    }

    /// Loads a model that holds all of its weights.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::decode(Bytes::copy_from_slice(bytes), None).map_err(|cause| Error { path: None, cause })
    }

    fn decode(bytes: Bytes, path: Option<&Path>) -> Result<Self, Cause> {
        let model = proto::Model::decode(bytes).map_err(|error| Cause::Invalid(error.to_string()))?;
        let folder = path.and_then(Path::parent).map(|folder| Path::new(".").join(folder));
        let mut weights = Weights {
            folder,
            files: BTreeSet::new(),
        };
        let Imported {
            inputs,
            optional_inputs,
            program,
        } = import(&model, &mut weights)?;
        Ok(Self {
            path: path.map(PathBuf::from),
            external_files: weights.files.into_iter().collect(),
            inputs,
            optional_inputs,
            program: Arc::new(program),
            parameters: Vec::new(),
        })
    }

    /// The inputs, in the order that [`forward`](Self::forward) takes them.
    pub fn inputs(&self) -> &[Input] {
        &self.inputs
    }

    /// The inputs that have an initialiser as their default, and so are not among the [`inputs`](Self::inputs).
    pub fn optional_inputs(&self) -> &[Input] {
        &self.optional_inputs
    }

    /// The model with the chosen [`optional_inputs`](Self::optional_inputs) at the end of its inputs, in their order.
    #[must_use]
    pub fn overriding(mut self, chosen: impl Fn(&str) -> bool) -> Self {
        let given = self.optional_inputs.extract_if(.., |input| chosen(&input.name));
        self.inputs.extend(given);
        let is_input = |name: &str| self.inputs.iter().any(|input| input.name == name);
        self.parameters.retain(|parameter| !is_input(parameter.name()));
        self
    }

    /// The names of the outputs, in the order that [`forward`](Self::forward) gives them.
    pub fn output_names(&self) -> &[String] {
        &self.program.outputs
    }

    /// The other files that weights were read from.
    pub fn external_files(&self) -> &[PathBuf] {
        &self.external_files
    }

    /// Checks the types of a call's inputs against the declaration. Sizes with the same name must agree.
    pub fn check_inputs(&self, types: &[Type]) -> Result<()> {
        let refusal = |reason| Error {
            path: self.path.clone(),
            cause: Cause::BadInputs(reason),
        };
        signature::check(&self.inputs, types).map_err(refusal)
    }

    /// The model with a new [`Parameter`] for each float initialiser, where by default they are constants.
    #[must_use]
    pub fn trainable(self) -> Self {
        self.trainable_where(|_| true)
    }

    /// As [`trainable`](Self::trainable), for the initialisers whose names are chosen. The rest are constants.
    #[must_use]
    pub fn trainable_where(self, chosen: impl Fn(&str) -> bool) -> Self {
        let is_input = |name: &str| self.inputs.iter().any(|input| input.name == name);
        let weights = self
            .program
            .initializers
            .iter()
            .filter(|(name, tensor)| tensor.dtype().is_float() && !is_input(name) && chosen(name));
        let parameters = weights
            .map(|(name, tensor)| Parameter::new(name, tensor.clone()))
            .collect();
        Self { parameters, ..self }
    }

    /// The parameters under their ONNX names. There are none until the model is made [`trainable`](Self::trainable).
    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// Calls the model inside a trace. Afterwards [`Value::find`] knows every tensor by its ONNX name.
    ///
    /// Inputs that break the declaration end the trace with an error, as does a node that refuses its arguments.
    pub fn forward(&self, inputs: &[Value]) -> Vec<Value> {
        let types: Vec<Type> = inputs.iter().map(|input| input.ty()).collect();
        if let Err(reason) = signature::check(&self.inputs, &types) {
            fail(zellige_graph::Error::BadArgument {
                op: "onnx".into(),
                reason,
            });
        }
        let mut values = Values::new();
        for (Input { name, .. }, &value) in self.inputs.iter().zip(inputs) {
            values.insert(
                name,
                if Value::find(name).is_none() {
                    value.named(name)
                } else {
                    value
                },
            );
        }
        self.program.trace(values, &self.parameters)
    }
}

fn read(path: &Path) -> Result<Vec<u8>, Cause> {
    let metadata = fs::metadata(path)?;
    match metadata.len() {
        _ if !metadata.is_file() => Err(io::Error::other("this is not a regular file").into()),
        len if len > MAX_MODEL_BYTES => Err(Cause::Invalid(format!("its {len} bytes are past the limit of 2 GiB"))),
        _ => Ok(fs::read(path)?),
    }
}

impl fmt::Debug for OnnxModel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("OnnxModel")
            .field("path", &self.path)
            .field("inputs", &self.inputs)
            .field("outputs", &self.program.outputs)
            .finish_non_exhaustive()
    }
}
