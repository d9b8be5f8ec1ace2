//! Why a file is refused.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A file that cannot be read or written, and why.
#[derive(Debug, thiserror::Error)]
#[error("{}: {}{cause}", path.display(), array.as_ref().map(|name| format!("array {name:?}: ")).unwrap_or_default())]
pub struct Error {
    /// The file.
    pub path: PathBuf,
    /// The array that is at fault, in a file that holds several.
    pub array: Option<String>,
    /// What is wrong.
    pub cause: Cause,
}

/// What is wrong with a file.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Cause {
    /// The system refused.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The path is a folder, a pipe or a device.
    #[error("this is not a regular file")]
    NotAFile,
    /// The file is in none of the formats that are read.
    #[error("this is not a .npy, .npz, safetensors, PLY or text file; if it is compressed, unpack it first")]
    UnknownFormat,
    /// The file breaks its format's rules.
    #[error("the file is damaged: {0}")]
    Damaged(String),
    /// A header claims more than the file holds.
    #[error("the file is cut short or damaged: its header claims {claimed} bytes, and there is room for {held}")]
    Truncated {
        /// The bytes that the header claims.
        claimed: u64,
        /// The most bytes that can be there.
        held: u64,
    },
    /// The contents, described here, are past a limit.
    #[error(
        "{0} is past the limit of {bytes} GiB a file and {elements} elements an array",
        bytes = crate::MAX_BYTES >> 30,
        elements = zellige_data::MAX_ELEMENTS
    )]
    TooLarge(String),
    /// The file holds pickled Python objects, which can run code when they are loaded.
    #[error("pickled data is not read, since it can run code; save plain numeric arrays with numpy or safetensors")]
    Pickled,
    /// The elements are of this type, which no tensor can hold.
    #[error("elements of type {0} are not supported; save bools, integers, or floats of up to 64 bits")]
    UnsupportedType(String),
    /// An unsigned element is past the greatest i64.
    #[error("the element {0} does not fit an i64")]
    Overflow(u64),
    /// A line of a text file is wrong or ambiguous.
    #[error("line {line}: {reason}")]
    Line {
        /// The line, counted from 1.
        line: usize,
        /// What is wrong, and how to mend it.
        reason: String,
    },
    /// The file is sound, but does not hold what was asked for.
    #[error("{0}")]
    Unexpected(String),
    /// One array is needed, and there are these.
    #[error("one array is needed, but there are {}: {:?}; several go in an .npz, each under its name", .0.len(), .0)]
    NotOneArray(Vec<String>),
    /// The extension names no format that is written.
    #[error("an output's name must end in .npz, .npy or .safetensors")]
    UnknownExtension,
    /// The output is the same file as this input.
    #[error("the output would replace the input {}; choose another name", .0.display())]
    OverwritesInput(PathBuf),
    /// Two arrays have this name, or the format keeps it for itself.
    #[error("the name {0:?} is already in use in the file")]
    NameInUse(String),
    /// An array of this name would be unpacked outside its archive's folder.
    #[error("the name {0:?} is a path that leads out of an .npz; write a .safetensors file instead")]
    EscapingName(String),
}

impl Cause {
    /// Libraries' messages can span lines, and quote any amount of a damaged file.
    pub(crate) fn damaged(reason: impl Display) -> Self {
        let words = reason.to_string().split_whitespace().collect::<Vec<_>>().join(" ");
        Self::Damaged(words.chars().filter(|letter| !letter.is_control()).take(240).collect())
    }

    /// Whether the array is sound, and only no tensor can hold it.
    pub(crate) fn is_about_type(&self) -> bool {
        matches!(self, Self::Pickled | Self::UnsupportedType(_) | Self::Overflow(_))
    }

    pub(crate) fn in_array(self, name: &str) -> Error {
        Error {
            array: Some(name.into()),
            ..self.into()
        }
    }
}

/// An error with an empty path, from a reader that only sees bytes.
impl<C: Into<Cause>> From<C> for Error {
    fn from(cause: C) -> Self {
        Self {
            path: PathBuf::new(),
            array: None,
            cause: cause.into(),
        }
    }
}

/// Puts the path on any error from `work`.
pub(crate) fn about<T>(path: &Path, work: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    work(path).map_err(|error| Error {
        path: path.into(),
        ..error
    })
}

/// Refuses a claim of more bytes than there can be.
pub(crate) fn check_claim(claimed: u64, held: u64) -> Result<(), Cause> {
    if claimed > held {
        Err(Cause::Truncated { claimed, held })
    } else {
        Ok(())
    }
}
