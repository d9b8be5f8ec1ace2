//! Writes files whole or not at all, and never over an input.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

use zellige_graph::Tensor;

use crate::error::about;
use crate::input::extension;
use crate::{Cause, Metadata, Result, npy, npz, safetensors};

enum Format {
    Npy,
    Npz,
    Safetensors,
}

impl Format {
    fn of(path: &Path) -> Result<Self> {
        about(path, |path| match extension(path).as_str() {
            "npy" => Ok(Self::Npy),
            "npz" => Ok(Self::Npz),
            "safetensors" => Ok(Self::Safetensors),
            _ => Err(Cause::UnknownExtension.into()),
        })
    }
}

/// Writes arrays atomically, in the format that the extension names: `.npz` (not compressed), `.safetensors`, or
/// `.npy` for exactly one array.
pub fn write(path: impl AsRef<Path>, arrays: &[(&str, &Tensor)]) -> Result<()> {
    about(path.as_ref(), |path| match (Format::of(path)?, arrays) {
        (Format::Npy, [(_, tensor)]) => write_atomically(path, |sink| npy::write(sink, tensor)),
        (Format::Npy, _) => Err(Cause::NotOneArray(arrays.iter().map(|&(name, _)| name.into()).collect()).into()),
        (Format::Npz, _) => {
            check_names(arrays, &[])?;
            write_atomically(path, |sink| npz::write(sink, arrays))
        }
        (Format::Safetensors, _) => write_safetensors(path, arrays, &Metadata::new()),
    })
}

/// Writes a safetensors file with metadata atomically, whatever its extension.
pub fn write_safetensors(path: impl AsRef<Path>, arrays: &[(&str, &Tensor)], metadata: &Metadata) -> Result<()> {
    about(path.as_ref(), |path| {
        check_names(arrays, &[safetensors::METADATA_KEY])?;
        write_atomically(path, |sink| safetensors::write(sink, arrays, metadata))
    })
}

/// Lets `contents` fill a temporary file beside `path`, which then takes its place. If anything fails, `path` is as
/// it was. A symbolic link is followed, and stays a link.
pub fn write_atomically(
    path: impl AsRef<Path>,
    contents: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>,
) -> Result<()> {
    about(path.as_ref(), |path| {
        check_destination(path, &[])?;
        let target = fs::canonicalize(path).unwrap_or_else(|_| path.into());
        // tempfile's own files are private to their owner, where an output should follow the umask.
        let temporary = tempfile::Builder::new()
            .prefix(".zellige-")
            .make_in(folder(&target), |at| File::create_new(at))?;
        let mut sink = BufWriter::new(temporary.as_file());
        contents(&mut sink)?;
        sink.flush()?;
        drop(sink);
        temporary.persist(&target).map_err(io::Error::from)?;
        Ok(())
    })
}

/// Checks, before any work is done, that [`write()`] knows the extension and that [`check_destination`] passes.
pub fn check_output(path: impl AsRef<Path>, inputs: &[&Path]) -> Result<()> {
    Format::of(path.as_ref())?;
    check_destination(path, inputs)
}

/// Checks that a file of any kind can go at `path`: its folder exists, and it is none of the `inputs`, under another
/// spelling or through a symbolic or hard link.
pub fn check_destination(path: impl AsRef<Path>, inputs: &[&Path]) -> Result<()> {
    about(path.as_ref(), |path| {
        if !folder(path).is_dir() {
            let reason = format!("there is no folder {}", folder(path).display());
            return Err(io::Error::new(io::ErrorKind::NotFound, reason).into());
        }
        if path.exists() && !path.is_file() {
            return Err(Cause::NotAFile.into());
        }
        let is_output = |input: &Path| input.is_file() && same_file::is_same_file(path, input).unwrap_or(false);
        match inputs.iter().find(|input| is_output(input)) {
            Some(input) => Err(Cause::OverwritesInput(input.into()).into()),
            None => Ok(()),
        }
    })
}

fn folder(path: &Path) -> &Path {
    path.parent()
        .filter(|parent| !parent.as_os_str().is_empty())
        .unwrap_or(Path::new("."))
}

fn check_names(arrays: &[(&str, &Tensor)], reserved: &[&str]) -> Result<(), Cause> {
    let mut used: HashSet<&str> = reserved.iter().copied().collect();
    match arrays.iter().find(|(name, _)| !used.insert(name)) {
        Some(&(name, _)) => Err(Cause::NameInUse(name.into())),
        None => Ok(()),
    }
}
