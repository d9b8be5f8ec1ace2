//! Splits a text file into lines and cells.

use std::borrow::Cow;

use crate::Cause;

/// `sep=` is how Excel is told the delimiter.
const COMMENT_MARKS: [&str; 4] = ["#", "%", "//", "sep="];

/// These look like comments, but stand where a number should be.
const SPREADSHEET_ERRORS: [&str; 7] = ["#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"];

/// Commas come last, since a file with another delimiter may have them inside its numbers.
const DELIMITERS: [char; 4] = [';', '\t', '|', ','];

/// A line that has cells.
pub struct Row<'a> {
    /// Counted from 1.
    pub line: usize,
    pub cells: Vec<Cow<'a, str>>,
}

impl Row<'_> {
    pub fn refuse(&self, reason: impl Into<String>) -> Cause {
        Cause::Line {
            line: self.line,
            reason: reason.into(),
        }
    }
}

/// UTF-8, or UTF-16 after a byte-order mark. Other encodings only differ in words, which are not used.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, Cause> {
    let (text, ..) = encoding_rs::UTF_8.decode(bytes);
    if text.contains('\0') {
        Err(Cause::UnknownFormat)
    } else if text.starts_with("%%MatrixMarket") {
        Err(Cause::Unexpected(
            "Matrix Market files are not read; save a plain edge list that counts from 0".into(),
        ))
    } else {
        Ok(text)
    }
}

/// The rows, without comments and blank lines.
pub fn rows(text: &str) -> impl Iterator<Item = Row<'_>> {
    // The last line decides, since a header's words may hold any punctuation.
    let last = text.rsplit(['\n', '\r']).find_map(content).unwrap_or_default().trim();
    let delimiter = DELIMITERS.into_iter().find(|&delimiter| last.contains(delimiter));
    let lines = text.lines().flat_map(|line| line.split('\r')).zip(1..);
    let rows = lines.filter_map(move |(text, line)| {
        Some(Row {
            line,
            cells: cells(content(text)?, delimiter),
        })
    });
    rows.filter(|row| !row.cells.is_empty())
}

/// The line without its comment, if anything is left.
fn content(line: &str) -> Option<&str> {
    let start = line.trim_start();
    if line.contains('#') && SPREADSHEET_ERRORS.iter().any(|error| line.contains(error)) {
        return Some(line);
    }
    let is_comment = COMMENT_MARKS.iter().any(|mark| start.starts_with(mark));
    (!start.is_empty() && !is_comment).then(|| line.split_once(" #").map_or(line, |(before, _)| before))
}

/// Without a delimiter, any run of white space parts the cells. Empty cells at the end are dropped.
fn cells(line: &str, delimiter: Option<char>) -> Vec<Cow<'_, str>> {
    let mut cells: Vec<Cow<'_, str>> = match delimiter {
        _ if line.contains('"') => quoted_cells(line, delimiter),
        Some(delimiter) => line.split(delimiter).map(|cell| cell.trim().into()).collect(),
        None => line.split_whitespace().map(Cow::from).collect(),
    };
    while cells.pop_if(|cell| cell.is_empty()).is_some() {}
    cells
}

fn quoted_cells(line: &str, delimiter: Option<char>) -> Vec<Cow<'static, str>> {
    let mut reader = csv::ReaderBuilder::new()
        .has_headers(false)
        .delimiter(delimiter.unwrap_or(' ') as u8)
        .buffer_capacity(line.len())
        .from_reader(line.as_bytes());
    // One line of valid UTF-8 in memory is always one record.
    let record = reader.records().next().and_then(Result::ok).unwrap_or_default();
    let cells = record
        .iter()
        .map(str::trim)
        .filter(|cell| delimiter.is_some() || !cell.is_empty());
    cells.map(|cell| cell.to_owned().into()).collect()
}
