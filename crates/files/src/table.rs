//! Tables of numbers from text. What could be read in two ways is refused, with its line.

use std::num::IntErrorKind;

use zellige_data::{DType, Element, with_element};
use zellige_graph::Tensor;

use crate::text::{self, Row};
use crate::{Cause, Expect};

/// Up to here an f64 holds every integer.
const EXACT_UP_TO: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;

/// Words that stand for a missing value, and so are not names of columns.
const MISSING: [&str; 4] = ["na", "n/a", "null", "none"];

/// How the name of an edge list's column of targets starts.
const TARGET_NAMES: [&str; 5] = ["target", "tgt", "dst", "dest", "to"];

#[derive(Clone, Copy, PartialEq)]
enum Number {
    Integer(i64),
    Float(f64),
}

impl Number {
    fn parse(cell: &str) -> Result<Self, &'static str> {
        match cell.parse::<i64>() {
            Ok(integer) => Ok(Self::Integer(integer)),
            Err(error) => match cell.parse() {
                Ok(_) if is_long_integer(cell, error.kind()) => Err("does not fit an i64"),
                Ok(float) => Ok(Self::Float(float)),
                Err(_) if cell.is_empty() => Err("is empty; write nan for a missing value"),
                Err(_) if cell.contains(',') => Err("has a comma; use decimal points, and no thousands separators"),
                Err(_) => Err("is not a number; a line that is not data must start with #"),
            },
        }
    }

    /// Floats round. Anything else must be exact, as 3.0 is for an integer.
    fn to_element<T: Element>(self) -> Option<T> {
        match self {
            Self::Float(float) if T::DTYPE.is_float() => {
                Some(T::from_f64(float)).filter(|element| element.to_f64().is_finite() == float.is_finite())
            }
            Self::Integer(integer) if T::DTYPE.is_float() => Self::Float(integer as f64).to_element(),
            Self::Integer(integer) => Some(T::from_i64(integer)).filter(|element| element.to_i64() == integer),
            Self::Float(float) if float.fract() == 0.0 && float.abs() < EXACT_UP_TO => {
                Self::Integer(float as i64).to_element()
            }
            Self::Float(_) => None,
        }
    }
}

fn is_long_integer(cell: &str, failure: &IntErrorKind) -> bool {
    matches!(failure, IntErrorKind::PosOverflow | IntErrorKind::NegOverflow) && !cell.contains(['.', 'e', 'E'])
}

struct Table {
    numbers: Vec<Number>,
    columns: usize,
    /// The line that each row comes from.
    lines: Vec<usize>,
    /// The name of each column in lower case, or nothing without a header.
    names: Vec<String>,
}

/// Gives `[rows, columns]`, or `[rows]` for one column. An edge list comes back as `[2, edges]`.
pub fn read(bytes: &[u8], expect: Expect) -> Result<Tensor, Cause> {
    let mut table = Table::parse(&text::decode(bytes)?)?;
    table.check_first_row()?;
    if expect == Expect::Edges {
        table.put_sources_first();
    }
    let all_integers = || table.numbers.iter().all(|number| matches!(number, Number::Integer(_)));
    let dtype = match expect {
        Expect::Elements(dtype) => dtype,
        Expect::Integers | Expect::Edges => DType::I64,
        Expect::Any if all_integers() => DType::I64,
        Expect::Any | Expect::Floats => DType::F32,
    };
    let tensor = with_element!(dtype, T => table.to_tensor::<T>())?;
    match (expect, tensor.shape()) {
        (Expect::Edges, [2, 2]) if table.names.is_empty() => Err(Cause::Line {
            line: table.lines[0],
            reason: "two lines of two nodes can be read by row or by column; add a header: source, target".into(),
        }),
        (Expect::Edges, [_, 2]) => Ok(crate::expect::transposed(&tensor)),
        (Expect::Edges, _) if !table.names.is_empty() || table.lines.len() != 2 => Err(Cause::Line {
            line: table.lines[0],
            reason: format!(
                "an edge list has two columns, source and target, but there are {}",
                table.columns
            ),
        }),
        _ => Ok(tensor),
    }
}

impl Table {
    fn parse(text: &str) -> Result<Self, Cause> {
        let mut rows = text::rows(text).peekable();
        let (first, columns) = match rows.peek() {
            Some(row) => (row.line, row.cells.len()),
            None => return Err(Cause::Unexpected("there are no rows of numbers".into())),
        };
        let header = rows.next_if(|row| row.cells.iter().any(|cell| is_name(cell)) && !has_number(row));
        let opening = header.as_ref().or(rows.peek());
        if let Some(row) = opening.filter(|row| row.cells[0].is_empty()) {
            return Err(row.refuse("the first cell is empty; if that column numbers the rows, save without it"));
        }
        let names = header
            .iter()
            .flat_map(|row| &row.cells)
            .map(|name| name.to_lowercase())
            .collect();
        let mut table = Self {
            numbers: Vec::new(),
            columns,
            lines: Vec::new(),
            names,
        };
        for row in rows {
            if row.cells.len() != columns {
                return Err(row.refuse(format!(
                    "the cell count is {}, but {columns} on line {first}; a line that is not data must start with #",
                    row.cells.len()
                )));
            }
            for (cell, column) in row.cells.iter().zip(1..) {
                let refuse = |reason| row.refuse(format!("column {column}, {:?}, {reason}", format!("{cell:.40}")));
                table.numbers.push(Number::parse(cell).map_err(refuse)?);
            }
            table.lines.push(row.line);
        }
        match header {
            Some(header) if table.lines.is_empty() => Err(header.refuse("no rows of numbers follow this line")),
            _ => Ok(table),
        }
    }

    /// pandas names unnamed columns 0, 1, 2 and so on, which would pass for a row.
    fn check_first_row(&self) -> Result<(), Cause> {
        let (first, rest) = self.numbers.split_at(self.columns);
        let counts = first
            .iter()
            .zip(0..)
            .all(|(&number, column)| number == Number::Integer(column));
        let floats_follow = !rest.is_empty() && rest.iter().all(|number| matches!(number, Number::Float(_)));
        if counts && floats_follow && self.columns > 1 && self.names.is_empty() {
            let reason = "this may be a header or a row; delete it, or write 0.0 for its 0".into();
            return Err(Cause::Line {
                line: self.lines[0],
                reason,
            });
        }
        Ok(())
    }

    /// A header such as `target,source` would otherwise turn every edge round.
    fn put_sources_first(&mut self) {
        let is_target = |name: &String| TARGET_NAMES.iter().any(|start| name.starts_with(start));
        if matches!(&self.names[..], [first, second] if is_target(first) && !is_target(second)) {
            self.numbers.chunks_mut(2).for_each(<[_]>::reverse);
        }
    }

    fn to_tensor<T: Element>(&self) -> Result<Tensor, Cause> {
        let element = |(position, &number): (usize, &Number)| {
            number.to_element::<T>().ok_or_else(|| {
                let value = match number {
                    Number::Integer(integer) => integer.to_string(),
                    Number::Float(float) => format!("{float:?}"),
                };
                let reason = format!(
                    "column {}, {value}, is not a value of {}",
                    position % self.columns + 1,
                    T::DTYPE
                );
                Cause::Line {
                    line: self.lines[position / self.columns],
                    reason,
                }
            })
        };
        let elements = self
            .numbers
            .iter()
            .enumerate()
            .map(element)
            .collect::<Result<Vec<T>, _>>()?;
        let shape = [self.lines.len(), self.columns];
        Ok(Tensor::from_fn(
            if self.columns == 1 { &shape[..1] } else { &shape },
            |position| elements[position],
        ))
    }
}

/// A mistyped number in the first row must not pass for a header.
fn is_name(cell: &str) -> bool {
    let first = cell.chars().find(|letter| letter.is_alphanumeric());
    first.is_some_and(char::is_alphabetic) && !cell.starts_with('#') && !MISSING.contains(&&*cell.to_lowercase())
}

fn has_number(row: &Row<'_>) -> bool {
    row.cells.iter().any(|cell| Number::parse(cell).is_ok())
}
