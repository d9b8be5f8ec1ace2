//! Which of a table's named columns an input needs.

use crate::text::Row;
use crate::{Cause, Expect};

/// What one needed column may be called, with the best names first.
struct Role {
    title: &'static str,
    /// Words before or after a name that do not change it, as in `pos_x`, `x_mm` and `FromNodeId`.
    /// One that starts with another comes before it.
    fillers: &'static [&'static str],
    names: &'static [&'static str],
}

const X: Role = Role {
    title: "x",
    fillers: AXIS_FILLERS,
    names: &["x", "points0", "easting", "east", "longitude", "lon", "lng"],
};
const Y: Role = Role {
    title: "y",
    fillers: AXIS_FILLERS,
    names: &["y", "points1", "northing", "north", "latitude", "lat"],
};
const Z: Role = Role {
    title: "z",
    fillers: AXIS_FILLERS,
    names: &[
        "z",
        "points2",
        "elevation",
        "elev",
        "altitude",
        "alt",
        "height",
        "depth",
        "h",
    ],
};
const SOURCE: Role = Role {
    title: "the source",
    fillers: NODE_FILLERS,
    names: &["source", "src", "from", "origin", "start", "u"],
};
const TARGET: Role = Role {
    title: "the target",
    fillers: NODE_FILLERS,
    names: &["target", "tgt", "dst", "dest", "destination", "to", "end", "v"],
};

#[rustfmt::skip]
const AXIS_FILLERS: &[&str] = &[
    "position", "pos", "points", "point", "coordinate", "coord", "utm", "mm", "cm", "km", "m", "ft",
];
const NODE_FILLERS: &[&str] = &["nodes", "node", "vertex", "index", "idx", "ids", "id"];

/// Columns that hold neither a coordinate nor a node.
#[rustfmt::skip]
const EXTRAS: [&str; 20] = [
    "id", "index", "idx", "name", "label", "labels", "class", "classification", "type", "batch",
    "intensity", "red", "green", "blue", "weight", "weights", "cost", "distance", "time", "timestamp",
];

/// The needed columns in the needed order, if the header names them.
pub fn named(header: &Row<'_>, expect: Expect) -> Result<Option<Vec<usize>>, Cause> {
    let find = |role| find(header, role);
    Ok(match expect {
        Expect::Points(_) => match (find(&X)?, find(&Y)?) {
            (Some(x), Some(y)) => Some([x, y].into_iter().chain(find(&Z)?).collect()),
            _ => None,
        },
        Expect::Edges => find(&SOURCE)?.zip(find(&TARGET)?).map(|(from, to)| vec![from, to]),
        _ => None,
    })
}

/// The columns of a header that does not name the needed ones: all but those that are known to be something else.
pub fn remaining(header: &Row<'_>, expect: Expect) -> Result<Vec<usize>, Cause> {
    let mut columns: Vec<usize> = (0..header.cells.len()).collect();
    // pandas and R leave their index without a name, and pandas reads that back as `Unnamed: 0`.
    if header.cells[0].is_empty() || header.cells[0] == "Unnamed: 0" {
        columns.remove(0);
    }
    if matches!(expect, Expect::Points(_)) || expect == Expect::Edges && columns.len() > 2 {
        columns.retain(|&column| !EXTRAS.contains(&&*plain(&header.cells[column])));
    }
    if let (Expect::Edges, &[first, second]) = (expect, &columns[..]) {
        let is_turned = starts_as(&header.cells[first], &TARGET) && !starts_as(&header.cells[second], &TARGET);
        if is_turned || find(header, &SOURCE)? == Some(second) {
            columns.reverse();
        }
    }
    if columns.is_empty() {
        return Err(header.refuse("no column holds what is needed; name the coordinates x, y and z"));
    }
    Ok(columns)
}

fn find(header: &Row<'_>, role: &Role) -> Result<Option<usize>, Cause> {
    let cells: Vec<String> = header.cells.iter().map(|cell| plain(cell)).collect();
    for name in role.names {
        let mut columns = (0..cells.len()).filter(|&column| is_called(&cells[column], name, role.fillers));
        match (columns.next(), columns.next()) {
            (None, _) => {}
            (Some(column), None) => return Ok(Some(column)),
            (Some(first), Some(second)) => {
                return Err(header.refuse(format!(
                    "columns {} and {} could both be {}; rename one",
                    first + 1,
                    second + 1,
                    role.title
                )));
            }
        }
    }
    Ok(None)
}

/// The letters and digits in lower case, without a unit in brackets.
fn plain(cell: &str) -> String {
    let name = cell.split(['(', '[']).next().unwrap_or_default();
    name.to_lowercase()
        .replace(|letter: char| !letter.is_alphanumeric(), "")
}

fn is_called(plain: &str, name: &str, fillers: &[&str]) -> bool {
    let is_filling = |mut text: &str| {
        while let Some(rest) = fillers.iter().find_map(|filler| text.strip_prefix(filler)) {
            text = rest;
        }
        text.is_empty()
    };
    let mut places = plain.match_indices(name);
    places.any(|(start, _)| is_filling(&plain[..start]) && is_filling(&plain[start + name.len()..]))
}

/// With only two columns to tell apart, the start of a name is enough, as in `target_airport`.
fn starts_as(cell: &str, role: &Role) -> bool {
    let mut words = role.names.iter().filter(|name| name.len() > 1);
    words.any(|name| plain(cell).starts_with(name))
}
