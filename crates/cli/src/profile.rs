//! `--profile`

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use zellige::profile::{Format, Profile};
use zellige::{Error, files};

use crate::outputs::OutputFiles;

/// Where to write a profile, if anywhere.
#[derive(clap::Args)]
pub struct ProfileFile {
    /// Write a profile, even if the model does not fit: a page (.html), data (.json) or a Chrome trace (.trace.json)
    #[arg(id = "profile", long, value_name = "FILE")]
    path: Option<PathBuf>,
}

impl ProfileFile {
    pub fn is_wanted(&self) -> bool {
        self.path.is_some()
    }

    /// Refuses, before any work, a profile that cannot be written or that is one of the command's other files.
    pub fn check(&self, inputs: &[&Path], output: Option<&Path>) -> Result<()> {
        let Some(path) = &self.path else { return Ok(()) };
        Format::of(path)?;
        // Such a link could lead to the output, once that is written.
        ensure!(
            path.exists() || !path.is_symlink(),
            "{}: the link leads to no file",
            path.display()
        );
        Ok(files::check_destination(
            path,
            &inputs.iter().copied().chain(output).collect::<Vec<_>>(),
        )?)
    }

    /// Adds the profile to the command's other files.
    pub fn add_to(&self, outputs: &mut OutputFiles, title: &str, profile: Option<Profile>) -> Result<()> {
        match self.path.as_ref().zip(profile) {
            Some((path, profile)) => outputs.add_profile(path, &profile.titled(title)),
            None => Ok(()),
        }
    }

    /// Writes the profile as the command's only file. Returns the row that says where it went, if anywhere.
    pub fn save(&self, title: &str, profile: Option<Profile>) -> Result<Vec<[String; 2]>> {
        let mut outputs = OutputFiles::default();
        self.add_to(&mut outputs, title, profile)?;
        outputs.commit()
    }

    /// Passes on the result of compiling. If the model did not fit, its `memory` is saved first.
    pub fn save_if_too_large(
        &self,
        title: &str,
        compiled: zellige::Result<()>,
        memory: impl FnOnce() -> zellige::Result<Profile>,
    ) -> Result<()> {
        if let (Some(path), Err(refusal @ Error::OutOfMemory(_))) = (&self.path, &compiled) {
            let note = match memory()
                .map_err(Into::into)
                .and_then(|profile| self.save(title, Some(profile)))
            {
                Ok(_) => format!("{} shows where the memory goes", path.display()),
                Err(error) => format!("there is no profile: {error:#}"),
            };
            anyhow::bail!("{refusal}\n{note}");
        }
        Ok(compiled?)
    }
}
