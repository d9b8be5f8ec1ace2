//! The arrays that a command is given.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use zellige::files::{self, Expect};
use zellige::{DType, Tensor};

use crate::names::unknown;

/// `FILE`, which holds named arrays, or `INPUT=FILE`.
#[derive(Clone)]
pub struct Source {
    name: Option<String>,
    pub path: PathBuf,
}

impl From<&str> for Source {
    fn from(text: &str) -> Self {
        match text.split_once('=').filter(|_| !Path::new(text).is_file()) {
            Some((name, path)) => Self {
                name: Some(name.into()),
                path: path.into(),
            },
            None => Self {
                name: None,
                path: text.into(),
            },
        }
    }
}

/// Arrays by name.
pub struct Inputs(Vec<(String, Tensor)>);

impl Inputs {
    /// Reads the arrays. `expect` says what a file should hold for each of the `known` inputs.
    pub fn read(sources: &[Source], known: &[&str], expect: impl Fn(&str) -> Expect) -> Result<Self> {
        let needs = |name: &str| known.contains(&name).then(|| expect(name));
        let mut arrays: Vec<(String, Tensor)> = Vec::new();
        for Source { name, path } in sources {
            let more = match name {
                Some(name) => {
                    let expect = needs(name).ok_or_else(|| unknown("input", name, known.iter().copied()))?;
                    vec![(name.clone(), files::read_as(path, expect)?)]
                }
                None => files::read_for(path, needs)?,
            };
            for (name, tensor) in more {
                ensure!(
                    arrays.iter().all(|(other, _)| *other != name),
                    "the input {name:?} is given twice"
                );
                arrays.push((name, tensor));
            }
        }
        Ok(Self(arrays))
    }

    /// Refuses any array that is none of `known`, since a misspelt optional input would change the result.
    pub fn only(self, known: &[&str]) -> Result<Self> {
        match self.0.iter().find(|(name, _)| !known.contains(&name.as_str())) {
            Some((name, _)) => Err(unknown("input", name, known.iter().copied())),
            None => Ok(self),
        }
    }

    /// Makes f64 of the floats among these inputs.
    pub fn widen(&mut self, names: &[&str]) {
        for (name, tensor) in &mut self.0 {
            if names.contains(&name.as_str()) && tensor.dtype().is_float() {
                *tensor = tensor.cast(DType::F64);
            }
        }
    }

    pub fn get(&self, name: &str) -> Option<&Tensor> {
        self.0.iter().find(|(other, _)| other == name).map(|(_, tensor)| tensor)
    }

    pub fn require(&self, name: &str) -> Result<&Tensor> {
        self.get(name).ok_or_else(|| {
            let given: Vec<&String> = self.0.iter().map(|(name, _)| name).collect();
            anyhow!("the input {name:?} is missing from {given:?}; put it in the .npz, or pass {name}=FILE")
        })
    }
}
