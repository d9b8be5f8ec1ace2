//! The library's plan for a table of weights, which serves both its lookups and its update.
//!
//! That planner reckons no cycles. It takes the split that needs the least memory on a tile.

use zellige_data::DType;

use crate::ops::split::Split;

/// A tile stores no less than this at once, so columns are split in such words.
const WORD_BYTES: usize = 4;
/// The keys lie in order, with at least this many on each tile that has some.
const LEAST_KEYS: usize = 32;
/// The code that one message of an exchange takes.
const MESSAGE_BYTES: usize = 4;
/// A byte that is always live counts as this many temporary ones.
const LASTING_WEIGHT: usize = 10;

/// The numbers of parts, up to `most`, that leave no part empty.
fn parts(len: usize, most: usize) -> impl Iterator<Item = usize> {
    (1..=most.min(len)).filter(move |&parts| len.div_ceil(len.div_ceil(parts)) == parts)
}

pub fn plan(tiles: usize, dtype: DType, sizes: [usize; 3]) -> Split {
    let [keys, rows, width] = sizes;
    let grain = WORD_BYTES.div_ceil(dtype.size());
    let words = width.div_ceil(grain);
    let splits = parts(words, tiles).flat_map(|column_parts| {
        let (columns, left) = (words.div_ceil(column_parts) * grain, tiles / column_parts);
        parts(rows, left.min(rows.div_ceil(2)))
            .flat_map(move |rows| parts(keys, left / rows).map(move |keys| Split { keys, rows, columns }))
    });
    let mut best = splits
        .min_by_key(|&split| weighted_bytes(split, tiles, dtype, sizes))
        .expect("one tile is a split");
    best.columns = best.columns.min(width);
    best
}

fn weighted_bytes(split: Split, tiles: usize, dtype: DType, [keys, rows, _]: [usize; 3]) -> usize {
    let [own_keys, own_rows] = [keys.div_ceil(split.keys), rows.div_ceil(split.rows)];
    let [has_key_parts, has_row_parts] = [split.keys, split.rows].map(|parts| usize::from(parts > 1));
    let [row_bytes, sum_bytes] = [dtype, DType::F32].map(|dtype| split.columns * dtype.size());
    let key_bytes = size_of::<i32>();
    // Where the rows are split, a second stage chooses among their candidates, and shares the keys out again.
    let chosen = own_keys.div_ceil(split.rows);
    let held_keys = keys.min(LEAST_KEYS).max(keys.div_ceil(tiles));
    let messages = 3 * own_keys.div_ceil(held_keys) + 2 * has_key_parts * split.keys + has_row_parts * split.rows;
    let lasting = (own_rows * row_bytes).div_ceil(split.keys)
        + chosen * row_bytes
        + held_keys * key_bytes
        + messages * MESSAGE_BYTES;

    let candidates = has_row_parts * own_keys * row_bytes;
    let looking_up = has_key_parts * own_rows * row_bytes + candidates + own_keys * key_bytes;
    let choosing = candidates + has_row_parts * split.rows * chosen * row_bytes + chosen * key_bytes;
    let (updates, sums) = (
        has_row_parts * own_keys * sum_bytes,
        has_key_parts * own_rows * sum_bytes,
    );
    let updating = updates + sums + own_keys * key_bytes;
    LASTING_WEIGHT * lasting + looking_up.max(choosing).max(updating).max(2 * sums)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_table_is_split_by_rows_and_a_small_one_by_keys() {
        let lanes = |sizes| {
            let Split { keys, rows, columns } = plan(1472, DType::F16, sizes);
            [keys, rows, columns]
        };
        assert_eq!(lanes([4096, 200_000, 128]), [1, 23, 2]);
        assert_eq!(lanes([46_000, 500, 128]), [23, 1, 2]);
        assert_eq!(lanes([1, 1, 1]), [1, 1, 1]);
    }
}
