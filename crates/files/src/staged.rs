//! Files that are written under a temporary name, and then take their place in one step.

use std::fs::{self, File, Metadata};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::Result;
use crate::error::about;
use crate::output::{check_replaceable, folder, resolve};

/// Every temporary file of the process. A file is made, renamed or removed only under this lock.
static TEMPORARIES: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn temporaries() -> MutexGuard<'static, Vec<PathBuf>> {
    TEMPORARIES.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A file that is whole and on the disk, but not yet under its name. Dropping it removes it.
#[derive(Debug)]
#[must_use = "a staged file is removed unless it is committed"]
pub struct Staged {
    /// As the caller spelt it, for errors.
    path: PathBuf,
    /// Where the path leads, through any symbolic link.
    target: PathBuf,
    temporary: PathBuf,
}

impl Staged {
    /// Lets `contents` fill a temporary file beside `path`. It gets the permissions of a file that it is to replace.
    pub fn new(path: impl AsRef<Path>, contents: impl FnOnce(&mut BufWriter<&File>) -> io::Result<()>) -> Result<Self> {
        about(path.as_ref(), |path| {
            let replaced = check_replaceable(path)?;
            let (staged, file) = Self::create(path, replaced.is_some())?;
            if let Some(replaced) = &replaced {
                inherit_access(&file, replaced)?;
            }
            let mut sink = BufWriter::new(&file);
            contents(&mut sink)?;
            sink.flush()?;
            // Otherwise a power cut after the rename could leave neither the old contents nor the new.
            file.sync_all()?;
            Ok(staged)
        })
    }

    fn create(path: &Path, private: bool) -> io::Result<(Self, File)> {
        let target = resolve(path);
        let mut pending = temporaries();
        let (file, temporary) = tempfile::Builder::new()
            .prefix(".zellige-")
            .make_in(folder(&target), |at| create_new(at, private))?
            .keep()?;
        pending.push(temporary.clone());
        let staged = Self {
            path: path.into(),
            target,
            temporary,
        };
        Ok((staged, file))
    }

    /// Gives each file its name. [`discard_staged_and_exit`] cannot come between them.
    pub fn commit(files: impl IntoIterator<Item = Self>) -> Result<()> {
        let files: Vec<Self> = files.into_iter().collect();
        let mut pending = temporaries();
        for file in &files {
            about(&file.path, |_| Ok(fs::rename(&file.temporary, &file.target)?))?;
            pending.retain(|other| *other != file.temporary);
        }
        drop(pending);
        for file in &files {
            // Not every system can sync a folder, and the file is whole either way.
            let _ = File::open(folder(&file.target)).and_then(|folder| folder.sync_all());
        }
        Ok(())
    }
}

impl Drop for Staged {
    fn drop(&mut self) {
        let mut pending = temporaries();
        if let Some(position) = pending.iter().position(|other| *other == self.temporary) {
            let _ = fs::remove_file(pending.swap_remove(position));
        }
    }
}

/// Removes every staged file and ends the process with `status`, for a program that is interrupted.
pub fn discard_staged_and_exit(status: i32) -> ! {
    // The lock is never released, so no other thread can stage another.
    let pending = temporaries();
    for temporary in pending.iter() {
        let _ = fs::remove_file(temporary);
    }
    std::process::exit(status)
}

/// A file that is not `private` follows the umask.
#[cfg(unix)]
fn create_new(path: &Path, private: bool) -> io::Result<File> {
    use std::os::unix::fs::OpenOptionsExt;

    let mode = if private { 0o600 } else { 0o666 };
    File::options().write(true).create_new(true).mode(mode).open(path)
}

#[cfg(unix)]
fn inherit_access(file: &File, replaced: &Metadata) -> io::Result<()> {
    use std::os::unix::fs::{MetadataExt, PermissionsExt, fchown};

    const PERMISSIONS: u32 = 0o777;
    const OF_GROUP: u32 = 0o070;

    // Only root can give a file away, and only a member can give it to a group.
    let _ = fchown(file, Some(replaced.uid()), None);
    let _ = fchown(file, None, Some(replaced.gid()));
    let created = file.metadata()?;
    let mut mode = replaced.mode() & PERMISSIONS;
    if created.gid() != replaced.gid() {
        mode &= !OF_GROUP;
    }
    // A file system without permissions, such as FAT, may refuse even a change to the same ones.
    if created.mode() & PERMISSIONS == mode {
        return Ok(());
    }
    file.set_permissions(fs::Permissions::from_mode(mode))
}

#[cfg(not(unix))]
fn create_new(path: &Path, _private: bool) -> io::Result<File> {
    File::create_new(path)
}

#[cfg(not(unix))]
fn inherit_access(file: &File, replaced: &Metadata) -> io::Result<()> {
    file.set_permissions(replaced.permissions())
}
