//! torch's element types, and the device's types that stand for them.

use zellige_data::DType;
use zellige_graph::Value;
use zellige_graph::ops::where_;

/// An element type of torch's. One that the device lacks is kept in a wider one, and narrowed after each op.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[expect(missing_docs, reason = "the variants are torch's names")]
pub enum ScalarType {
    Bool,
    UInt8,
    Int8,
    Int16,
    Int32,
    Int64,
    Float16,
    BFloat16,
    Float32,
    Float64,
}

/// Promotion goes from one kind to a later one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    Bool,
    Integer,
    Float,
}

impl ScalarType {
    /// Every type.
    pub const ALL: [Self; 10] = [
        Self::Bool,
        Self::UInt8,
        Self::Int8,
        Self::Int16,
        Self::Int32,
        Self::Int64,
        Self::Float16,
        Self::BFloat16,
        Self::Float32,
        Self::Float64,
    ];

    /// The type's name in the `torch` module.
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }

    /// The type that the device keeps the elements in.
    pub fn stored(self) -> DType {
        match self {
            Self::Bool => DType::Bool,
            Self::UInt8 | Self::Int8 | Self::Int16 | Self::Int32 => DType::I32,
            Self::Int64 => DType::I64,
            Self::Float16 => DType::F16,
            Self::BFloat16 | Self::Float32 => DType::F32,
            Self::Float64 => DType::F64,
        }
    }

    /// Whether the device has this very type.
    pub fn is_native(self) -> bool {
        Self::from(self.stored()) == self
    }

    pub(crate) fn kind(self) -> Kind {
        match self.stored() {
            DType::Bool => Kind::Bool,
            DType::I32 | DType::I64 => Kind::Integer,
            DType::F16 | DType::F32 | DType::F64 => Kind::Float,
        }
    }

    /// torch's `promote_types`.
    pub(crate) fn promoted(self, other: Self) -> Self {
        match (self.min(other), self.max(other)) {
            (Self::UInt8, Self::Int8) => Self::Int16,
            (Self::Float16, Self::BFloat16) => Self::Float32,
            (_, wider) => wider,
        }
    }

    /// Converts a value of any type to this one.
    pub(crate) fn convert(self, value: Value) -> Value {
        let value = value.cast(self.stored());
        let signed = |half: i64| (value + half).bitwise_and(2 * half - 1) - half;
        match self {
            Self::UInt8 => value.bitwise_and(i64::from(u8::MAX)),
            Self::Int8 => signed(1 << 7),
            Self::Int16 => signed(1 << 15),
            Self::BFloat16 => keep_eight_bits(value),
            Self::Bool | Self::Int32 | Self::Int64 | Self::Float16 | Self::Float32 | Self::Float64 => value,
        }
    }
}

/// Rounds an f32 to bfloat16's precision by Veltkamp's splitting, which drops 16 of its 24 bits.
fn keep_eight_bits(value: Value) -> Value {
    let scaled = value * f64::from((1 << 16) + 1);
    where_(scaled.is_finite(), scaled - (scaled - value), value)
}

impl From<DType> for ScalarType {
    fn from(dtype: DType) -> Self {
        match dtype {
            DType::Bool => Self::Bool,
            DType::I32 => Self::Int32,
            DType::I64 => Self::Int64,
            DType::F16 => Self::Float16,
            DType::F32 => Self::Float32,
            DType::F64 => Self::Float64,
        }
    }
}
