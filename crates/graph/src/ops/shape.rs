//! Ops that rearrange elements.

use crate::gradient::Backward;
use crate::tracer::{call, emit, ensure, refuse};
use crate::{Op, Type, Value};

/// The shape that NumPy's rules stretch all of `shapes` to.
pub(crate) fn common_shape(shapes: &[Vec<usize>]) -> Vec<usize> {
    let mut common = vec![1; shapes.iter().map(Vec::len).max().unwrap_or(0)];
    for shape in shapes {
        for (common, &size) in common
            .iter_mut()
            .rev()
            .zip(shape.iter().rev())
            .filter(|(_, size)| **size != 1)
        {
            ensure!(
                *common == 1 || *common == size,
                "the shapes {shapes:?} do not broadcast"
            );
            *common = size;
        }
    }
    common
}

pub(crate) fn broadcast<const N: usize>(values: [Value; N]) -> [Value; N] {
    let shape = common_shape(&values.map(Value::shape));
    values.map(|value| value.expand(&shape))
}

/// `shape` with another size along `axis`.
pub(crate) fn with_size(mut shape: Vec<usize>, axis: usize, size: usize) -> Vec<usize> {
    shape[axis] = size;
    shape
}

/// The order that undoes a permutation.
pub(crate) fn inverse(order: &[usize]) -> Vec<usize> {
    let mut inverse = vec![0; order.len()];
    order.iter().enumerate().for_each(|(to, &from)| inverse[from] = to);
    inverse
}

impl Value {
    fn rearranged(self, op: Op, shape: &[usize]) -> Self {
        emit(op, &[self], Type::new(self.dtype(), shape))
    }

    /// The same elements in the same order, under another shape.
    #[track_caller]
    pub fn reshape(self, shape: &[usize]) -> Self {
        call("reshape", || {
            let fits = Type::new(self.dtype(), shape).elements() == self.ty().elements();
            ensure!(fits, "{} cannot take the shape {shape:?}", self.ty());
            if shape == self.shape() {
                return self;
            }
            // An index that is reshaped and back is the same node again, so that its users share one sort. A float
            // keeps each step, since the gradient of any may be asked for.
            match self.undoing(&Op::Reshape) {
                Some(original) if self.dtype().is_integer() => original.reshape(shape),
                _ => self.rearranged(Op::Reshape, shape),
            }
        })
    }

    /// The same elements, with all axes from `dim` on as one.
    #[track_caller]
    pub fn flatten(self, dim: isize) -> Self {
        call("flatten", || {
            let mut shape = self.shape();
            let size = shape.drain(self.axis(dim)..).product();
            self.reshape(&[&shape[..], &[size]].concat())
        })
    }

    /// Inserts an axis of size 1, which becomes `dim` of the result.
    #[track_caller]
    pub fn unsqueeze(self, dim: isize) -> Self {
        call("unsqueeze", || {
            let rank = self.rank() as isize + 1;
            ensure!(
                (-rank..rank).contains(&dim),
                "dim {dim} is out of range for {}",
                self.ty()
            );
            let insert = |mut shape: Vec<usize>| {
                shape.insert(dim.rem_euclid(rank) as usize, 1);
                shape
            };
            // An expansion stays outermost, where the passes can see it.
            let narrow = self.unexpanded();
            narrow.reshape(&insert(narrow.shape())).expand(&insert(self.shape()))
        })
    }

    /// Removes an axis of size 1.
    #[track_caller]
    pub fn squeeze(self, dim: isize) -> Self {
        call("squeeze", || {
            let mut shape = self.shape();
            ensure!(
                shape.remove(self.axis(dim)) == 1,
                "dim {dim} of {} is not of size 1",
                self.ty()
            );
            self.reshape(&shape)
        })
    }

    /// The axes in another order.
    #[track_caller]
    pub fn permute(self, order: &[usize]) -> Self {
        call("permute", || {
            let shape = self.shape();
            let complete = order.len() == shape.len() && (0..shape.len()).all(|axis| order.contains(&axis));
            ensure!(complete, "{order:?} is not an order of the axes of {}", self.ty());
            let permuted: Vec<usize> = order.iter().map(|&axis| shape[axis]).collect();
            if order.iter().filter(|&&axis| shape[axis] != 1).is_sorted() {
                return self.reshape(&permuted);
            }
            self.rearranged(Op::Permute(order.to_vec()), &permuted)
        })
    }

    /// Two axes swapped.
    #[track_caller]
    pub fn transpose(self, a: isize, b: isize) -> Self {
        call("transpose", || {
            let mut order: Vec<usize> = (0..self.rank()).collect();
            order.swap(self.axis(a), self.axis(b));
            self.permute(&order)
        })
    }

    /// Repeats axes of size 1, and adds leading axes, to fill `shape`.
    #[track_caller]
    pub fn expand(self, shape: &[usize]) -> Self {
        call("expand", || {
            let own = self.shape();
            let fits = own
                .iter()
                .rev()
                .zip(shape.iter().rev())
                .all(|(own, to)| own == to || *own == 1);
            ensure!(
                fits && own.len() <= shape.len(),
                "{} does not broadcast to {shape:?}",
                self.ty()
            );
            if own == shape {
                return self;
            }
            let narrow = self.unexpanded();
            let padded = [vec![1; shape.len() - own.len()], narrow.shape()].concat();
            let narrow = narrow.reshape(&padded);
            if padded == shape {
                narrow
            } else {
                narrow.rearranged(Op::Expand, shape)
            }
        })
    }

    /// `len` positions along `dim`, from `start` in steps of `step`, which may be negative.
    #[track_caller]
    pub fn strided(self, dim: isize, start: usize, step: isize, len: usize) -> Self {
        call("slice", || {
            let (axis, size) = (self.axis(dim), self.size(dim));
            let last = start as i128 + (len as i128 - 1) * step as i128;
            let fits = len == 0 || step != 0 && start < size && (0..size as i128).contains(&last);
            ensure!(
                fits,
                "{len} positions from {start} in steps of {step} leave dim {dim} of {}",
                self.ty()
            );
            let (start, step) = (if len == 0 { 0 } else { start }, if len <= 1 { 1 } else { step });
            if (len, step) == (size, 1) {
                return self;
            }
            self.rearranged(Op::Slice(axis, start, step), &with_size(self.shape(), axis, len))
        })
    }

    /// A range of positions along `dim`.
    #[track_caller]
    pub fn slice(self, dim: isize, range: std::ops::Range<usize>) -> Self {
        self.strided(dim, range.start, 1, range.len())
    }

    /// The positions along `dim` in reverse order.
    #[track_caller]
    pub fn flip(self, dim: isize) -> Self {
        call("flip", || {
            self.strided(dim, self.size(dim).saturating_sub(1), -1, self.size(dim))
        })
    }

    /// One position along `dim`, without that axis.
    #[track_caller]
    pub fn select(self, dim: isize, position: usize) -> Self {
        call("select", || self.strided(dim, position, 1, 1).squeeze(dim))
    }

    /// The same value, through which no gradient flows.
    #[track_caller]
    pub fn detach(self) -> Self {
        call("detach", || self.rearranged(Op::Detach, &self.shape()))
    }
}

/// Joins tensors along `dim`. They must agree on every other axis.
#[track_caller]
pub fn concat(parts: &[Value], dim: isize) -> Value {
    call("concat", || {
        let Some(&first) = parts.first() else {
            refuse("there is nothing to join".into())
        };
        let axis = first.axis(dim);
        let flattened =
            |part: Value| (part.rank() == first.rank()).then(|| (part.dtype(), with_size(part.shape(), axis, 0)));
        for &part in parts {
            ensure!(
                flattened(part) == flattened(first),
                "{} and {} cannot be joined along dim {dim}",
                first.ty(),
                part.ty()
            );
        }
        let shape = with_size(first.shape(), axis, parts.iter().map(|part| part.size(dim)).sum());
        if parts.len() == 1 {
            first
        } else {
            emit(Op::Concat(axis), parts, Type::new(first.dtype(), &shape))
        }
    })
}

pub(super) fn gradient(node: &Backward<'_>, position: usize) -> Value {
    let (g, shape) = (node.upstream, node.inputs[position].shape());
    match *node.op {
        Op::Permute(ref order) => g.permute(&inverse(order)),
        Op::Expand => {
            let stretched = (0..shape.len()).filter(|&axis| shape[axis] != g.shape()[axis]);
            g.sum(stretched.map(|axis| axis as isize).collect::<Vec<_>>())
                .reshape(&shape)
        }
        Op::Slice(axis, start, step) => g.rearranged(Op::Unslice(axis, start, step), &shape),
        Op::Unslice(axis, start, step) => g.strided(axis as isize, start, step, shape[axis]),
        Op::Concat(axis) => {
            let starts = node.starts.get_or_init(|| {
                let sizes = node.inputs.iter().map(|part| part.shape()[axis]);
                sizes
                    .scan(0, |end, size| Some(std::mem::replace(end, *end + size)))
                    .collect()
            });
            g.strided(axis as isize, starts[position], 1, shape[axis])
        }
        _ => g.reshape(&shape),
    }
}
