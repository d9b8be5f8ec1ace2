//! Names that users type.

use anyhow::{Error, Result, anyhow};

/// The error for a name that is none of `known`, with the nearest one if it looks like a slip.
pub fn unknown<'a>(kind: &str, name: &str, known: impl IntoIterator<Item = &'a str>) -> Error {
    let known: Vec<&str> = known.into_iter().collect();
    let distance = |other: &&str| strsim::osa_distance(&name.to_lowercase(), &other.to_lowercase());
    match known
        .iter()
        .copied()
        .min_by_key(distance)
        .filter(|nearest| distance(nearest) <= name.len().div_ceil(3))
    {
        Some(nearest) => anyhow!("unknown {kind} {name:?}; did you mean {nearest:?}?"),
        None if known.is_empty() => anyhow!("unknown {kind} {name:?}; there are none"),
        None => anyhow!("unknown {kind} {name:?}; the choices are {}", known.join(", ")),
    }
}

/// Parses `KEY=VALUE`.
pub fn assignment(text: &str) -> Result<(String, String)> {
    let (key, value) = text.split_once('=').ok_or_else(|| anyhow!("there is no = in it"))?;
    Ok((key.into(), value.into()))
}
