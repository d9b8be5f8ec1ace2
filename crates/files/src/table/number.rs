//! The number in a cell.

use std::fmt;
use std::num::IntErrorKind;

use zellige_data::Element;

/// Up to here an f64 holds every integer.
const EXACT_UP_TO: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;

/// Word processors and some locales write this for a minus.
const MINUS_SIGN: char = '\u{2212}';

#[derive(Clone, Copy, PartialEq)]
pub enum Number {
    Integer(i64),
    Float(f64),
}

impl Number {
    /// A comma counts as a decimal mark. [`Marks`] tells whether a whole table bears that out.
    pub fn parse(cell: &str) -> Result<Self, &'static str> {
        match cell.parse::<i64>() {
            Ok(integer) => Ok(Self::Integer(integer)),
            Err(error) => match cell.parse() {
                Ok(_) if is_long_integer(cell, error.kind()) => Err("does not fit an i64"),
                Ok(float) => Ok(Self::Float(float)),
                Err(_) if cell.is_empty() => Err("is empty; write nan for a missing value"),
                Err(_) if cell.contains(MINUS_SIGN) => Self::parse(&cell.replace(MINUS_SIGN, "-")),
                Err(_) if has_inner_comma(cell) => Self::parse(&cell.replace(',', "."))
                    .map_err(|_| "is not a number; write it without thousands separators"),
                Err(_) => Err("is not a number; a line that is not data must start with #"),
            },
        }
    }

    pub fn to_f64(self) -> f64 {
        match self {
            Self::Integer(integer) => integer as f64,
            Self::Float(float) => float,
        }
    }

    /// Floats round. Anything else must be exact, as 3.0 is for an integer.
    pub fn to_element<T: Element>(self) -> Option<T> {
        match self {
            _ if T::DTYPE.is_float() => Some(T::from_f64(self.to_f64()))
                .filter(|element| element.to_f64().is_finite() == self.to_f64().is_finite()),
            Self::Integer(integer) => Some(T::from_i64(integer)).filter(|element| element.to_i64() == integer),
            Self::Float(float) if float.fract() == 0.0 && float.abs() < EXACT_UP_TO => {
                Self::Integer(float as i64).to_element()
            }
            Self::Float(_) => None,
        }
    }
}

impl fmt::Display for Number {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Integer(integer) => write!(f, "{integer}"),
            Self::Float(float) => write!(f, "{float:?}"),
        }
    }
}

pub fn is_number(cell: &str) -> bool {
    Number::parse(cell).is_ok()
}

fn is_long_integer(cell: &str, failure: &IntErrorKind) -> bool {
    matches!(failure, IntErrorKind::PosOverflow | IntErrorKind::NegOverflow) && !cell.contains(['.', ',', 'e', 'E'])
}

fn has_inner_comma(cell: &str) -> bool {
    let is_inner = |bytes: &[u8]| bytes[0].is_ascii_digit() && bytes[1] == b',' && bytes[2].is_ascii_digit();
    cell.as_bytes().windows(3).any(is_inner)
}

/// The decimal marks that the numbers of a table have shown so far.
#[derive(Default)]
pub struct Marks {
    has_point: bool,
    /// Some comma stands where no thousands separator could.
    has_decimal_comma: bool,
}

impl Marks {
    pub fn note(&mut self, cell: &str) {
        self.has_point |= cell.contains('.');
        self.has_decimal_comma |= cell.contains(',') && !could_group_thousands(cell);
    }

    /// Why a comma in this table cannot be taken for a decimal mark, if it cannot.
    pub fn doubt(&self) -> Option<&'static str> {
        if self.has_point {
            Some("has a comma, but other numbers have a point; use one decimal mark, and no thousands separators")
        } else if !self.has_decimal_comma {
            Some("has a comma that may mark decimals or thousands; write a decimal point, or no separator")
        } else {
            None
        }
    }
}

fn could_group_thousands(cell: &str) -> bool {
    let digits = cell.trim_start_matches(['+', '-', MINUS_SIGN]);
    let (before, after) = digits.split_once(',').unwrap_or_default();
    before.len() <= 3 && !before.starts_with('0') && after.len() == 3
}
