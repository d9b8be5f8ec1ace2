//! The inputs that a model declares.

use std::collections::HashMap;
use std::fmt;

use zellige_data::DType;
use zellige_graph::Type;

use crate::error::Problem;
use crate::{proto, weights};

/// An input of a model. It prints as `x: f32[nodes, 16]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Input {
    /// The name in the model.
    pub name: String,
    /// The element type.
    pub dtype: DType,
    /// The size of each axis, unless the model leaves the rank open too.
    pub dims: Option<Vec<Dim>>,
}

/// The declared size of one axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dim {
    /// This size only.
    Fixed(usize),
    /// Any size, but the same one wherever this name appears.
    Symbol(String),
    /// Any size.
    Open,
}

impl Input {
    pub(crate) fn declared(info: &proto::ValueInfo) -> Result<Self, Problem> {
        let tensor = info.ty.as_ref().and_then(|ty| ty.tensor_type.as_ref());
        let tensor = tensor.ok_or_else(|| Problem::Unsupported("an input that is not a dense tensor".into()))?;
        let dim = |dim: &proto::Dimension| match dim.dim_value.map(usize::try_from) {
            Some(Ok(size)) => Dim::Fixed(size),
            _ if matches!(&*dim.dim_param, "" | "?") => Dim::Open,
            _ => Dim::Symbol(dim.dim_param.clone()),
        };
        let dims = tensor.shape.as_ref().map(|shape| shape.dim.iter().map(dim).collect());
        Ok(Self {
            name: info.name.clone(),
            dtype: weights::dtype(tensor.elem_type.into())?,
            dims,
        })
    }

    /// The input's type, if the model fixes every size.
    pub fn fixed_type(&self) -> Option<Type> {
        let size = |dim: &Dim| if let Dim::Fixed(size) = *dim { Some(size) } else { None };
        Some(Type {
            dtype: self.dtype,
            shape: self.dims.as_ref()?.iter().map(size).collect::<Option<_>>()?,
        })
    }

    fn admits(&self, ty: &Type) -> bool {
        let fits = |(dim, &size): (&Dim, &usize)| !matches!(*dim, Dim::Fixed(fixed) if fixed != size);
        let shape_fits = |dims: &Vec<Dim>| dims.len() == ty.shape.len() && dims.iter().zip(&ty.shape).all(fits);
        self.dtype == ty.dtype && self.dims.as_ref().is_none_or(shape_fits)
    }
}

/// Says how the given types break the declaration, if they do.
pub(crate) fn check(declared: &[Input], given: &[Type]) -> Result<(), String> {
    if declared.len() != given.len() {
        let names: Vec<_> = declared.iter().map(|input| &input.name).collect();
        return Err(format!(
            "the model takes the inputs {names:?}, but was given {}",
            given.len()
        ));
    }
    let mut symbols = HashMap::new();
    for (input, ty) in declared.iter().zip(given) {
        if !input.admits(ty) {
            return Err(format!("the model declares {input}, but was given {ty}"));
        }
        for (dim, &size) in input.dims.iter().flatten().zip(&ty.shape) {
            let Dim::Symbol(symbol) = dim else { continue };
            let &mut (first, source) = symbols.entry(symbol).or_insert((size, &input.name));
            if first != size {
                return Err(format!(
                    "the size {symbol} is {first} in {source}, but {size} in {}",
                    input.name
                ));
            }
        }
    }
    Ok(())
}

impl fmt::Display for Input {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let list = |dims: &Vec<Dim>| dims.iter().map(Dim::to_string).collect::<Vec<_>>().join(", ");
        write!(
            f,
            "{}: {}[{}]",
            self.name,
            self.dtype,
            self.dims.as_ref().map_or("...".into(), list)
        )
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Fixed(size) => size.fmt(f),
            Self::Symbol(name) => name.fmt(f),
            Self::Open => f.write_str("?"),
        }
    }
}
