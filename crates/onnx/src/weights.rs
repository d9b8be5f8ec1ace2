//! The tensors in a model, and in the files beside it.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use zellige_data::{Buffer, DType};
use zellige_graph::{Tensor, Type};

use crate::error::Problem;
use crate::{Cause, proto};

const _: () = assert!(
    cfg!(target_endian = "little"),
    "weights are read as little-endian bytes"
);

/// ONNX's number for each element type.
pub const DTYPES: [(i64, DType); 6] = [
    (1, DType::F32),
    (6, DType::I32),
    (7, DType::I64),
    (9, DType::Bool),
    (10, DType::F16),
    (11, DType::F64),
];

pub fn dtype(code: i64) -> Result<DType, Problem> {
    if let Some(known) = DTYPES.iter().find(|known| known.0 == code) {
        return Ok(known.1);
    }
    let name = match code {
        2 => "uint8",
        3 => "int8",
        4 => "uint16",
        5 => "int16",
        8 => "string",
        12 => "uint32",
        13 => "uint64",
        16 => "bfloat16",
        _ => &format!("number {code}"),
    };
    Err(Problem::Unsupported(format!("the element type {name}")))
}

/// Decodes tensors, and remembers the external files that it has read.
pub struct Weights {
    /// Where the model lies. One that came from memory has no such place.
    pub folder: Option<PathBuf>,
    pub files: BTreeSet<PathBuf>,
}

impl Weights {
    pub fn tensor(&mut self, proto: &proto::Tensor) -> Result<Tensor, Problem> {
        let invalid = |reason: &str| Problem::invalid(format!("the tensor {:?} {reason}", proto.name));
        let shape: Result<_, _> = proto.dims.iter().map(|&size| usize::try_from(size)).collect();
        let ty = Type {
            dtype: dtype(proto.data_type.into())?,
            shape: shape.map_err(|_| invalid("has a negative size"))?,
        };
        let mut data = if proto.is_external {
            let entry = |key| {
                proto
                    .external_data
                    .iter()
                    .find(|entry| entry.key == key)
                    .map(|entry| &*entry.value)
            };
            let location = entry("location").unwrap_or_default();
            self.external(location, entry("offset"), entry("length"), ty.bytes())
                .map_err(|error| {
                    Problem::Fatal(Cause::ExternalData {
                        location: location.into(),
                        reason: error.to_string(),
                    })
                })?
        } else {
            embedded(proto, ty.dtype)
        };
        if ty.dtype == DType::Bool {
            data.iter_mut().for_each(|byte| *byte = u8::from(*byte != 0));
        }
        let mismatch = format!("has {} bytes, which do not make {ty}", data.len());
        Tensor::from_buffer(ty, data).map_err(|_| invalid(&mismatch))
    }

    fn external(
        &mut self,
        location: &str,
        offset: Option<&str>,
        length: Option<&str>,
        len: usize,
    ) -> io::Result<Buffer> {
        let number = |text: Option<&str>, default: u64| {
            text.map_or(Ok(default), |text| {
                text.parse()
                    .map_err(|_| io::Error::other(format!("{text:?} is not a size")))
            })
        };
        let (offset, length) = (number(offset, 0)?, number(length, len as u64)?);
        if length != len as u64 {
            return Err(io::Error::other(format!(
                "the model gives a tensor of {len} bytes a length of {length}"
            )));
        }
        let path = self.locate(Path::new(location))?;
        let mut file = File::open(&path)?;
        let held = file.metadata()?.len();
        if offset.saturating_add(length) > held {
            return Err(io::Error::other(format!(
                "{length} bytes are needed from byte {offset}, but there are {held}"
            )));
        }
        let mut data = zellige_data::recycle(len);
        file.seek(SeekFrom::Start(offset))?;
        file.read_exact(&mut data)?;
        self.files.insert(path);
        Ok(data)
    }

    /// A model from a stranger must not be able to read other files, by their path or through a link.
    fn locate(&self, location: &Path) -> io::Result<PathBuf> {
        let outside = || io::Error::other("they must be in a regular file in the model's folder");
        let folder = self
            .folder
            .as_ref()
            .ok_or_else(|| io::Error::other("the model was not loaded from a file"))?;
        if !location
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
        {
            return Err(outside());
        }
        let path = folder.join(location).canonicalize()?;
        if path.starts_with(folder.canonicalize()?) && path.is_file() {
            Ok(path)
        } else {
            Err(outside())
        }
    }
}

fn embedded(proto: &proto::Tensor, dtype: DType) -> Buffer {
    let words = proto.int32_data.iter();
    match (&proto.raw_data, dtype) {
        (Some(bytes), _) => Buffer::from_slice::<u8>(bytes),
        (None, DType::F32) => Buffer::from_slice(&proto.float_data),
        (None, DType::F64) => Buffer::from_slice(&proto.double_data),
        (None, DType::I64) => Buffer::from_slice(&proto.int64_data),
        (None, DType::I32) => Buffer::from_slice(&proto.int32_data),
        (None, DType::F16) => Buffer::from_slice(&words.map(|&bits| bits as u16).collect::<Vec<_>>()),
        (None, DType::Bool) => Buffer::from_slice(&words.map(|&word| u8::from(word != 0)).collect::<Vec<_>>()),
    }
}
