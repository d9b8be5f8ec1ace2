//! Why a model, or an input to it, is refused.

use std::fmt;
use std::path::PathBuf;

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A model that cannot be loaded, or that does not take some inputs.
#[derive(Debug, thiserror::Error)]
#[error("{}{cause}", path.as_ref().map(|path| format!("{}: ", path.display())).unwrap_or_default())]
pub struct Error {
    /// The model's file, if it came from one.
    pub path: Option<PathBuf>,
    /// What is wrong.
    pub cause: Cause,
}

/// What is wrong with a model or its inputs.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// The system refused.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// The file breaks ONNX's rules.
    #[error("this is not a valid ONNX model: {0}")]
    Invalid(String),
    /// Everything in the model that cannot be run.
    #[error("the model uses what zellige does not support:{}", indented_lines(.0))]
    Unsupported(Vec<Unsupported>),
    /// Weights in another file cannot be loaded.
    #[error("the weights in {location:?} cannot be loaded: {reason}")]
    ExternalData {
        /// The file, as the model names it.
        location: String,
        /// What is wrong.
        reason: String,
    },
    /// The inputs are not what the model declares.
    #[error("{0}")]
    BadInputs(String),
}

/// An op, attribute or type that cannot be run, with every place that uses it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unsupported {
    /// What is used, such as `the op Conv`.
    pub feature: String,
    /// The names of the nodes, inputs or initialisers that use it.
    pub users: Vec<String>,
}

impl fmt::Display for Unsupported {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.feature)?;
        if self.users.is_empty() {
            Ok(())
        } else {
            write!(f, ", in {}", self.users.join(", "))
        }
    }
}

fn indented_lines(items: &[Unsupported]) -> String {
    items.iter().map(|item| format!("\n  {item}")).collect()
}

/// What is wrong with one part of a model.
pub(crate) enum Problem {
    /// The import goes on, to find the rest.
    Unsupported(String),
    Fatal(Cause),
}

impl Problem {
    pub fn invalid(reason: String) -> Self {
        Self::Fatal(Cause::Invalid(reason))
    }
}
