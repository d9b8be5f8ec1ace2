//! Splits a text file into lines and cells.

use std::borrow::Cow;

use crate::Cause;

/// `sep=` is how Excel is told the delimiter.
const COMMENT_MARKS: [&str; 4] = ["#", "%", "//", "sep="];

/// These look like comments, but stand where a number should be.
const SPREADSHEET_ERRORS: [&str; 7] = ["#N/A", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!"];

/// A file that has one of these may have commas and spaces inside its cells.
const SURE_DELIMITERS: [char; 3] = [';', '\t', '|'];

/// A line that has cells.
#[derive(Clone)]
pub struct Row<'a> {
    /// Counted from 1.
    pub line: usize,
    /// Without the empty ones at the end.
    pub cells: Vec<Cow<'a, str>>,
    /// With them.
    full_width: usize,
}

impl<'a> Row<'a> {
    /// Without a delimiter, any run of spaces and tabs parts the cells.
    fn new(line: usize, text: &'a str, delimiter: Option<char>) -> Self {
        let mut cells: Vec<Cow<'a, str>> = match delimiter {
            _ if text.contains('"') => quoted_cells(text, delimiter),
            Some(delimiter) => text.split(delimiter).map(|cell| cell.trim().into()).collect(),
            None => text.split_ascii_whitespace().map(|cell| cell.trim().into()).collect(),
        };
        let full_width = cells.len();
        while cells.pop_if(|cell| cell.is_empty()).is_some() {}
        Self {
            line,
            cells,
            full_width,
        }
    }

    pub fn cell(&self, column: usize) -> &str {
        self.cells.get(column).map_or("", |cell| cell)
    }

    /// Whether this can be a row of a table with so many columns.
    pub fn fits(&self, columns: usize) -> bool {
        (self.cells.len()..=self.full_width).contains(&columns)
    }

    pub fn refuse(&self, reason: impl Into<String>) -> Cause {
        Cause::Line {
            line: self.line,
            reason: reason.into(),
        }
    }
}

/// UTF-8, or UTF-16 after a byte-order mark. Other encodings only differ in letters that no known name has.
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

/// A text whose delimiter is known.
pub struct Text<'a> {
    text: &'a str,
    /// The last line with a digit. It tells the delimiter, since titles and headers may hold any punctuation.
    sample: &'a str,
    delimiter: Option<char>,
}

impl<'a> Text<'a> {
    pub fn new(text: &'a str, is_number: fn(&str) -> bool) -> Self {
        let upwards = || text.rsplit(['\n', '\r']).filter_map(content);
        let with_digit = upwards().find(|line| line.bytes().any(|byte| byte.is_ascii_digit()));
        let sample = with_digit.or_else(|| upwards().next()).unwrap_or_default();

        let unquoted: String = sample.trim().split('"').step_by(2).collect();
        let numbers = |delimiter| {
            let cells = Row::new(0, sample, delimiter).cells;
            cells.iter().filter(|cell| is_number(cell)).count()
        };
        // `1,5 2,5` has decimal commas, and `1, 5` does not.
        let has_commas = unquoted.contains(',') && (numbers(Some(',')) > numbers(None) || numbers(None) < 2);
        let sure = SURE_DELIMITERS.into_iter().find(|&mark| unquoted.contains(mark));
        let delimiter = sure.or(has_commas.then_some(','));
        Self {
            text,
            sample,
            delimiter,
        }
    }

    fn lines(&self) -> impl Iterator<Item = (&'a str, usize)> {
        self.text.lines().flat_map(|line| line.split('\r')).zip(1..)
    }

    /// The rows, without comments and blank lines.
    pub fn rows(&self) -> impl Iterator<Item = Row<'a>> {
        let row = |(text, line)| Some(Row::new(line, content(text)?, self.delimiter));
        self.lines().filter_map(row).filter(|row| !row.cells.is_empty())
    }

    /// A row that is most likely data. Its line is not known.
    pub fn sample(&self) -> Row<'a> {
        Row::new(0, self.sample, self.delimiter)
    }

    /// The comments before the first row, each cut at the delimiter and again at spaces.
    pub fn opening_comments(&self) -> impl Iterator<Item = Row<'a>> {
        let comments = self.lines().take_while(|(text, _)| content(text).is_none());
        comments.flat_map(|(text, line)| {
            let words = text.trim_start_matches(['#', '%', '/', ' ']);
            [self.delimiter, None].map(|delimiter| Row::new(line, words, delimiter))
        })
    }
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
