//! A PLY header, in the spellings that exporters use.

use crate::Cause;

#[derive(Clone, Copy, PartialEq)]
pub enum Encoding {
    Text,
    Binary { big_endian: bool },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Signed,
    Unsigned,
    Float,
}

/// The type of a value.
#[derive(Clone, Copy)]
pub struct Scalar {
    pub kind: Kind,
    pub bytes: usize,
}

impl Scalar {
    fn named(name: &str) -> Result<Self, String> {
        let (kind, bytes) = match name {
            "char" | "int8" => (Kind::Signed, 1),
            "short" | "int16" => (Kind::Signed, 2),
            "int" | "int32" => (Kind::Signed, 4),
            "int64" => (Kind::Signed, 8),
            "uchar" | "uint8" | "bool" => (Kind::Unsigned, 1),
            "ushort" | "uint16" => (Kind::Unsigned, 2),
            "uint" | "uint32" => (Kind::Unsigned, 4),
            "uint64" => (Kind::Unsigned, 8),
            "half" | "float16" => (Kind::Float, 2),
            "float" | "float32" => (Kind::Float, 4),
            "double" | "float64" => (Kind::Float, 8),
            _ => return Err(format!("{:?} is not a PLY type", format!("{name:.40}"))),
        };
        Ok(Self { kind, bytes })
    }

    pub fn fits_f32(self) -> bool {
        self.bytes < size_of::<f32>() || self.bytes == size_of::<f32>() && self.kind == Kind::Float
    }
}

pub struct Property {
    /// In lower case.
    pub name: String,
    pub scalar: Scalar,
    /// The type of its length, if it is a list.
    pub length: Option<Scalar>,
}

pub struct Element {
    /// In lower case.
    pub name: String,
    pub count: u64,
    pub properties: Vec<Property>,
}

pub struct Header {
    pub encoding: Encoding,
    pub elements: Vec<Element>,
    /// How many lines it takes.
    pub lines: usize,
}

impl Header {
    /// The header, and the bytes after it.
    pub fn parse(bytes: &[u8]) -> Result<(Self, &[u8]), Cause> {
        let mut rest = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        if !rest
            .trim_ascii_start()
            .get(..3)
            .is_some_and(|magic| magic.eq_ignore_ascii_case(b"ply"))
        {
            return Err(Cause::damaged("it does not start with \"ply\""));
        }
        let line_end = line_end(rest);
        let mut encoding = None;
        let mut elements = Vec::new();
        for (text, line) in rest.split_inclusive(|&byte| byte == line_end).zip(1..) {
            rest = &rest[text.len()..];
            let text = String::from_utf8_lossy(text).to_lowercase();
            let words: Vec<&str> = text.split_whitespace().collect();
            let refuse = |reason| Cause::Line { line, reason };
            match words[..] {
                ["format", ref words @ ..] => encoding = Some(parse_encoding(words).map_err(refuse)?),
                ["element", ref words @ ..] => elements.push(parse_element(words).map_err(refuse)?),
                ["property", ref words @ ..] => {
                    let element = elements.last_mut();
                    let element = element.ok_or_else(|| refuse("a property comes before any element".into()))?;
                    element.properties.push(parse_property(words).map_err(refuse)?);
                }
                ["end_header"] => {
                    let header = Self {
                        encoding: encoding.ok_or_else(|| refuse("the header ends without a format".into()))?,
                        elements,
                        lines: line,
                    };
                    return Ok((header, rest));
                }
                // Some exporters leave out the word `comment`. A misspelt keyword shows when the data does not fit.
                _ => {}
            }
        }
        Err(Cause::damaged("the header has no line end_header"))
    }
}

/// The first line tells, since binary data may start with either byte.
fn line_end(bytes: &[u8]) -> u8 {
    let first = bytes.iter().position(|byte| b"\r\n".contains(byte));
    let after_returns = bytes[first.unwrap_or(0)..].iter().find(|&&byte| byte != b'\r');
    if after_returns == Some(&b'\n') { b'\n' } else { b'\r' }
}

fn parse_encoding(words: &[&str]) -> Result<Encoding, String> {
    match words {
        ["ascii", ..] => Ok(Encoding::Text),
        ["binary_little_endian", ..] => Ok(Encoding::Binary { big_endian: false }),
        ["binary_big_endian", ..] => Ok(Encoding::Binary { big_endian: true }),
        _ => Err("the format must be ascii, binary_little_endian or binary_big_endian".into()),
    }
}

fn parse_element(words: &[&str]) -> Result<Element, String> {
    let refusal = "an element needs a name and a count";
    let [name, count, ..] = words else {
        return Err(refusal.into());
    };
    Ok(Element {
        name: name.chars().filter(|letter| !letter.is_control()).take(40).collect(),
        count: count.parse().map_err(|_| refusal)?,
        properties: Vec::new(),
    })
}

fn parse_property(words: &[&str]) -> Result<Property, String> {
    let (length, scalar, name) = match words {
        ["list", length, scalar, name @ ..] => (Some(Scalar::named(length)?), scalar, name),
        [scalar, name @ ..] => (None, scalar, name),
        [] => return Err("a property needs a type and a name".into()),
    };
    Ok(Property {
        name: name.join(" "),
        scalar: Scalar::named(scalar)?,
        length,
    })
}
