//! Rows that an index names, where a dead element names none.

use zellige_data::{DType, Reduction};
use zellige_graph::Value;
use zellige_graph::ops::{self, ones, require, where_};

/// The argument that the failure of a guard names.
pub const GUARD: &str = "guard";

/// Makes the device check something that the capture assumed.
pub(crate) fn guard(condition: Value) {
    require(condition, GUARD);
}

/// Makes the device check something without which torch would raise an error.
pub(crate) fn condition(holds: Value) {
    require(holds, "what torch requires of the operands");
}

/// The elements as a vector.
pub(crate) fn flat(value: Value) -> Value {
    value.reshape(&[value.ty().elements()])
}

/// Whether at most one axis is not of size 1.
fn is_line(value: Value) -> bool {
    value.shape().iter().filter(|&&size| size != 1).count() <= 1
}

/// An index into `limit` rows, of the rank of the tensors that it is used with.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Keys {
    index: Value,
    limit: usize,
    /// The index may hold -1, for no row.
    skips: bool,
}

impl Keys {
    /// A user's index, all of which must be in range.
    pub fn checked(index: Value, limit: usize) -> Self {
        Self {
            index,
            limit,
            skips: false,
        }
        .in_range()
    }

    /// A user's index, whose live elements must be in range.
    pub fn checked_where(index: Value, alive: Value, limit: usize) -> Self {
        let shape = index.shape();
        let is_one_line = is_line(index) && alive.shape() == shape;
        let [index, alive] = [index, alive].map(|value| if is_one_line { flat(value) } else { value });
        // A live -1 must not pass for a dead element.
        let keys = Self::of_live(where_(index.eq(-1), -2, index), alive, limit);
        Self {
            index: if is_one_line {
                keys.index.reshape(&shape)
            } else {
                keys.index
            },
            ..keys
        }
        .in_range()
    }

    /// Positions that are known to be in range where they are alive.
    pub fn of_live(positions: Value, alive: Value, limit: usize) -> Self {
        Self {
            index: where_(alive, positions, -1),
            limit,
            skips: true,
        }
    }

    /// Checks the index even if no op uses it.
    fn in_range(self) -> Self {
        self.with_index(if is_line(self.index) {
            flat(self.index)
        } else {
            self.index
        })
        .below(self.limit);
        self
    }

    /// The keys, with `len` along `axis` even if they repeat along it.
    pub fn stretched(self, axis: usize, len: usize) -> Self {
        let mut shape = self.index.shape();
        shape[axis] = len;
        Self {
            index: self.index.expand(&shape),
            ..self
        }
    }

    /// The entries of a vector of rows that the keys name.
    pub fn through(self, rows: Value) -> Self {
        let found = ops::Keys::skipping(flat(self.index))
            .index_select(rows, 0)
            .reshape(&self.index.shape());
        Self::of_live(found, self.index.ge(0), self.limit)
    }

    /// Whether there is one key for each row along `axis`.
    fn is_along(self, axis: usize) -> bool {
        self.index.shape()[axis] == self.index.ty().elements()
    }

    /// The keys of tensors of this shape. Keys for whole rows are the same vector whatever the rank, so that all the
    /// ops on one index share its check and its sort.
    fn over(self, shape: &[usize], axis: usize) -> ops::Keys {
        self.with_index(if self.is_along(axis) {
            flat(self.index)
        } else {
            self.index.expand(shape)
        })
    }

    fn with_index(self, index: Value) -> ops::Keys {
        if self.skips {
            ops::Keys::skipping(index)
        } else {
            ops::Keys::new(index)
        }
    }

    /// A tensor, stretched to the keys along every axis where they are longer but `except`.
    fn beside(self, value: Value, except: Option<usize>) -> Value {
        let sizes = value.shape().into_iter().zip(self.index.shape()).enumerate();
        let size = |(axis, (own, keys))| if own == 1 && Some(axis) != except { keys } else { own };
        value.expand(&sizes.map(size).collect::<Vec<_>>())
    }

    /// The row of `source` that each key names, or zeros.
    pub fn gather(self, source: Value, axis: usize) -> Value {
        if self.is_along(axis) {
            return self.with_index(flat(self.index)).index_select(source, axis as isize);
        }
        let source = self.beside(source, Some(axis));
        let mut shape = source.shape();
        shape[axis] = self.index.shape()[axis];
        self.over(&shape, axis).gather(source, axis as isize)
    }

    pub fn reduce(self, reduction: Reduction, members: Value, axis: usize) -> Value {
        let members = self.beside(members, None);
        self.over(&members.shape(), axis)
            .scatter(members, axis as isize, self.limit, reduction)
    }

    pub fn reduce_onto(self, reduction: Reduction, target: Value, members: Value, axis: usize) -> Value {
        self.over(&members.shape(), axis)
            .scatter(members, axis as isize, target.snapshot(), reduction)
    }

    pub fn softmax(self, members: Value, axis: usize) -> Value {
        self.over(&members.shape(), axis)
            .softmax(members, axis as isize, self.limit)
    }

    /// How many keys name each row, as i32.
    pub fn counts(self, axis: usize) -> Value {
        self.reduce(Reduction::Sum, ones(DType::I32, &self.index.shape()), axis)
    }
}
