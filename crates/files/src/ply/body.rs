//! The values after a PLY header, as text or bytes.

use zellige_data::f16;

use super::header::{Kind, Scalar};
use crate::Cause;

pub const CUT_SHORT: &str = "is missing; the file is cut short, or a count in its header is wrong";

/// Values in the order of the file. An error is the end of a sentence about the current record.
pub trait Body {
    fn number(&mut self, scalar: Scalar) -> Result<f64, String>;
    fn skip(&mut self, scalar: Scalar, count: usize) -> Result<(), String>;
    /// Passes over the rest of the record, and says whether it had more values.
    fn end_record(&mut self) -> bool;
    /// Moves to the start of the next record, and says whether there is one.
    fn next_record(&mut self) -> bool;
    /// A refusal at the current place.
    fn refuse(&self, reason: String) -> Cause;
}

pub struct Binary<'a> {
    pub rest: &'a [u8],
    pub big_endian: bool,
}

impl Body for Binary<'_> {
    fn number(&mut self, scalar: Scalar) -> Result<f64, String> {
        let bytes = self.rest.split_off(..scalar.bytes).ok_or(CUT_SHORT)?.iter();
        let append = |bits: u64, &byte: &u8| bits << u8::BITS | u64::from(byte);
        let bits = match self.big_endian {
            true => bytes.fold(0, append),
            false => bytes.rev().fold(0, append),
        };
        let spare_bits = u64::BITS - scalar.bytes as u32 * u8::BITS;
        Ok(match (scalar.kind, scalar.bytes) {
            (Kind::Unsigned, _) => bits as f64,
            (Kind::Signed, _) => ((bits << spare_bits) as i64 >> spare_bits) as f64,
            (Kind::Float, 2) => f16::from_bits(bits as u16).into(),
            (Kind::Float, 4) => f32::from_bits(bits as u32).into(),
            (Kind::Float, _) => f64::from_bits(bits),
        })
    }

    fn skip(&mut self, scalar: Scalar, count: usize) -> Result<(), String> {
        let bytes = scalar.bytes.saturating_mul(count);
        self.rest.split_off(..bytes).ok_or(CUT_SHORT)?;
        Ok(())
    }

    fn end_record(&mut self) -> bool {
        false
    }

    /// Some exporters end the file with a line end, which is shorter than any vertex.
    fn next_record(&mut self) -> bool {
        !matches!(self.rest, b"" | b"\n" | b"\r\n")
    }

    fn refuse(&self, reason: String) -> Cause {
        Cause::Damaged(reason)
    }
}

pub struct Text<'a> {
    rest: &'a [u8],
    /// The line that `rest` starts in, counted from 1.
    line: usize,
    /// A record has a line of its own, which shows up wrong counts, unless the writer put them all on one.
    is_one_line: bool,
}

impl<'a> Text<'a> {
    pub fn new(body: &'a [u8], header_lines: usize) -> Self {
        // DOS editors end a file with Ctrl-Z, and some writers with a C string's zero.
        let end = body
            .iter()
            .rposition(|byte| byte.is_ascii_graphic() || !byte.is_ascii());
        let rest = &body[..end.map_or(0, |last| last + 1)];
        Self {
            rest,
            line: header_lines + 1,
            is_one_line: !rest.trim_ascii_start().iter().any(is_line_end),
        }
    }

    fn take_while(&mut self, belongs: impl Fn(&u8) -> bool) -> &'a [u8] {
        let len = self.rest.iter().take_while(|byte| belongs(byte)).count();
        let (taken, rest) = self.rest.split_at(len);
        self.rest = rest;
        taken
    }

    fn word(&mut self) -> Result<&'a [u8], String> {
        self.take_while(|byte| byte.is_ascii_whitespace() && !is_line_end(byte));
        match self.take_while(|byte| !byte.is_ascii_whitespace()) {
            [] => Err("has fewer values than the header declares".into()),
            word => Ok(word),
        }
    }
}

fn is_line_end(byte: &u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

impl Body for Text<'_> {
    fn number(&mut self, _: Scalar) -> Result<f64, String> {
        let word = String::from_utf8_lossy(self.word()?);
        // C's printf writes a decimal comma in many locales, and never a thousands separator.
        let number = word.parse().or_else(|_| word.replace(',', ".").parse());
        number.map_err(|_| format!("has {:?}, which is not a number", format!("{word:.40}")))
    }

    fn skip(&mut self, _: Scalar, count: usize) -> Result<(), String> {
        (0..count).try_for_each(|_| self.word().map(drop))
    }

    fn end_record(&mut self) -> bool {
        if self.is_one_line {
            return false;
        }
        !self.take_while(|byte| !is_line_end(byte)).trim_ascii().is_empty()
    }

    fn next_record(&mut self) -> bool {
        let space = self.take_while(u8::is_ascii_whitespace);
        let count = |end: u8| space.iter().filter(|&&byte| byte == end).count();
        self.line += match count(b'\n') {
            0 => count(b'\r'),
            lines => lines,
        };
        !self.rest.is_empty()
    }

    fn refuse(&self, reason: String) -> Cause {
        Cause::Line {
            line: self.line,
            reason,
        }
    }
}
