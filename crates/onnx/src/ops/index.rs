//! Gathers and scatters.
//!
//! Exporters expand an index over whole rows. All work on it is done before the expansion, so that the passes still
//! see which rows move together.

use zellige_data::{DType, Reduction};
use zellige_graph::Value;
use zellige_graph::ops::{self, where_};

use super::create::non_zero;
use super::shape::reshaped;
use super::slice::strided;
use super::{Built, ensure, single};
use crate::error::Problem;
use crate::node::Node;

/// Counts negative entries from the end. One that is out of range stays as it is, for the error to quote.
fn wrapped(index: Value, size: usize) -> Value {
    ensure!(
        index.dtype().is_integer(),
        "the indices are {}, but must be i32 or i64",
        index.ty()
    );
    // A flat list is the same node for every op that uses the index, whatever its shape there, so they share a sort.
    let narrow = index.unexpanded();
    let flat = narrow.reshape(&[narrow.ty().elements()]);
    let wrap = || where_(flat.lt(0) & flat.ge(-(size as i64)), flat + size as i64, flat);
    let flat = if !flat.is_constant() {
        wrap()
    } else if flat.to_constant().to_vec::<i64>().iter().any(|&entry| entry < 0) {
        ops::constant(wrap().to_constant())
    } else {
        flat
    };
    flat.reshape(&narrow.shape()).expand(&index.shape())
}

/// The index as a list, if it is one that is expanded over every other axis.
fn as_list(index: Value, axis: usize) -> Option<Value> {
    let (narrow, len) = (index.unexpanded(), index.shape()[axis]);
    let is_list = narrow
        .shape()
        .iter()
        .enumerate()
        .all(|(other, &size)| size == if other == axis { len } else { 1 });
    is_list.then(|| narrow.reshape(&[len]))
}

pub fn gather(node: &mut Node<'_, '_>) -> Built {
    let dim = node.axis()?.unwrap_or(0);
    single(move |x| {
        let (axis, shape) = (x[0].axis(dim), x[0].shape());
        let index = wrapped(x[1], shape[axis]);
        let len = index.ty().elements();
        // One known position is a view, as in `edge_index[0]`.
        let known = (len == 1 && index.is_constant()).then(|| index.to_constant().to_vec::<i64>()[0]);
        let picked = match known.filter(|position| (0..shape[axis] as i64).contains(position)) {
            Some(position) => strided(x[0], axis, position as usize, 1, 1),
            None => ops::index_select(x[0], dim, index.reshape(&[len])),
        };
        reshaped(picked, &[&shape[..axis], &index.shape(), &shape[axis + 1..]].concat())
    })
}

pub fn gather_elements(node: &mut Node<'_, '_>) -> Built {
    let dim = node.axis()?.unwrap_or(0);
    single(move |x| ops::gather(x[0], dim, wrapped(x[1], x[0].size(dim))))
}

fn reduction(node: &mut Node<'_, '_>) -> Result<Option<Reduction>, Problem> {
    Ok(
        match (node.since(16, |node| node.string("reduction"))?.as_deref(), node.opset) {
            (None | Some("none"), _) => None,
            (Some("add"), _) => Some(Reduction::Sum),
            (Some("mul"), _) => Some(Reduction::Mul),
            (Some("max"), 18..) => Some(Reduction::Max),
            (Some("min"), 18..) => Some(Reduction::Min),
            (Some("mean"), 29..) => Some(Reduction::Mean),
            (Some(other), opset) => {
                return Err(Problem::Unsupported(format!(
                    "the reduction {other:?} of {} in opset {opset}",
                    node.proto.op_type
                )));
            }
        },
    )
}

pub fn scatter_elements(node: &mut Node<'_, '_>) -> Built {
    let dim = node.axis()?.unwrap_or(0);
    let reduction = reduction(node)?;
    single(move |x| {
        let (data, index, updates, axis) = (x[0], x[1], x[2], x[0].axis(dim));
        let within = |other: usize| other == axis || index.shape()[other] <= data.shape()[other];
        let fits = index.shape() == updates.shape() && index.rank() == data.rank() && (0..data.rank()).all(within);
        let [data_ty, index_ty, updates_ty] = [data, index, updates].map(Value::ty);
        ensure!(
            fits && data.dtype() == updates.dtype(),
            "{updates_ty} cannot go into {data_ty} by {index_ty}"
        );
        Scatter {
            index: wrapped(index, data.size(dim)),
            updates,
            axis,
            reduction,
        }
        .apply(data)
    })
}

/// A tensor as a list of rows, and the rows that the lines of coordinates in an index name.
struct Addressed {
    table: Value,
    rows: Value,
    /// The shape of all the named rows together.
    shape: Vec<usize>,
}

impl Addressed {
    /// The first `batch_rank` axes of the two go together, and the coordinates are along those that follow.
    fn new(data: Value, index: Value, batch_rank: usize) -> Self {
        let (shape, mut lines) = (data.shape(), index.shape());
        let depth = lines.pop().unwrap_or(0);
        let fits = depth > 0
            && batch_rank <= lines.len()
            && batch_rank + depth <= shape.len()
            && lines[..batch_rank] == shape[..batch_rank];
        ensure!(fits, "{} holds no coordinates in {}", index.ty(), data.ty());
        let (addressed, row) = shape.split_at(batch_rank + depth);
        let (batch, sizes) = addressed.split_at(batch_rank);
        let batches: usize = batch.iter().product();
        let count: usize = lines.iter().product();
        let coordinate = |nth: usize| {
            let given = strided(index, lines.len(), nth, 1, 1).reshape(&[count]);
            wrapped(given, sizes[nth])
        };
        let rows = if addressed.len() == 1 {
            coordinate(0)
        } else {
            // A coordinate that is out of range could still give a row that is in range.
            let own_batch = ops::arange(DType::I32, count) / (count / batches.max(1)).max(1) as i64;
            let outermost = if batches > 1 {
                own_batch
            } else {
                own_batch.full_like(0.0)
            };
            (0..depth).fold(outermost, |outer, nth| {
                outer * sizes[nth] as i64 + ops::Keys::new(coordinate(nth)).below(sizes[nth])
            })
        };
        Self {
            table: reshaped(data, &[addressed.iter().product(), row.iter().product()]),
            rows,
            shape: [&lines[..], row].concat(),
        }
    }
}

pub fn gather_nd(node: &mut Node<'_, '_>) -> Built {
    let batch_rank = node.since(12, |node| node.int("batch_dims"))?.unwrap_or(0);
    single(move |x| {
        ensure!(batch_rank >= 0, "batch_dims is {batch_rank}, which is negative");
        let Addressed { table, rows, shape } = Addressed::new(x[0], x[1], batch_rank as usize);
        ops::index_select(table, 0, rows).reshape(&shape)
    })
}

pub fn scatter_nd(node: &mut Node<'_, '_>) -> Built {
    let reduction = reduction(node)?;
    single(move |x| {
        let Addressed { table, rows, shape } = Addressed::new(x[0], x[1], 0);
        ensure!(
            x[2].shape() == shape && x[2].dtype() == x[0].dtype(),
            "{} cannot go into {} by {}",
            x[2].ty(),
            x[0].ty(),
            x[1].ty()
        );
        let matrix = [rows.size(0), table.size(1)];
        let scatter = Scatter {
            index: rows.unsqueeze(1).expand(&matrix),
            updates: reshaped(x[2], &matrix),
            axis: 0,
            reduction,
        };
        scatter.apply(table).reshape(&x[0].shape())
    })
}

/// The condition decides the result's shape, so it must be known now.
pub fn compress(node: &mut Node<'_, '_>) -> Built {
    let dim = node.axis()?;
    single(move |x| {
        ensure!(x[1].rank() == 1, "the condition is {}, but must be a list", x[1].ty());
        let source = dim.map_or_else(|| x[0].reshape(&[x[0].ty().elements()]), |_| x[0]);
        let dim = source.axis(dim.unwrap_or(0)) as isize;
        ops::index_select(source, dim, non_zero(x[1]).squeeze(0))
    })
}

struct Scatter {
    index: Value,
    updates: Value,
    axis: usize,
    /// Without one, updates replace what is there.
    reduction: Option<Reduction>,
}

impl Scatter {
    fn apply(&self, data: Value) -> Value {
        let (shape, reach) = (data.shape(), self.index.shape());
        if reach.contains(&0) {
            return data;
        }
        // The updates may cover only a corner of the other axes.
        if let Some(short) = (0..shape.len()).find(|&other| other != self.axis && reach[other] < shape[other]) {
            let touched = self.apply(strided(data, short, 0, 1, reach[short]));
            let rest = strided(data, short, reach[short], 1, shape[short] - reach[short]);
            return ops::concat(&[touched, rest], short as isize);
        }
        match (self.reduction, data.dtype()) {
            (None, _) => self.replace(data),
            (Some(Reduction::Mean), _) => self.mean(data),
            (Some(Reduction::Sum), DType::Bool) => self.reduce(self.updates, data, Reduction::Max),
            (Some(Reduction::Mul), DType::Bool) => self.reduce(self.updates, data, Reduction::Min),
            (Some(reduction), _) => self.reduce(self.updates, data, reduction),
        }
    }

    /// Reduces `src` onto a copy of `onto`. Both may be narrow along the axes that the index is expanded over.
    fn reduce(&self, src: Value, onto: Value, reduction: Reduction) -> Value {
        let index = as_list(self.index, self.axis).unwrap_or_else(|| self.index.unexpanded());
        ops::scatter(src, index, self.axis as isize, onto.snapshot(), reduction)
    }

    /// The shape of the index before its expansion, with `size` along the axis.
    fn narrow_shape(&self, size: usize) -> Vec<usize> {
        let mut shape = self.index.unexpanded().shape();
        shape[self.axis] = size;
        shape
    }

    /// Each element fetches the last update that addresses it, so that repeats, which ONNX forbids, cannot race.
    fn replace(&self, data: Value) -> Value {
        let (len, size) = (self.index.shape()[self.axis], data.shape()[self.axis]);
        let along: Vec<usize> = (0..data.rank())
            .map(|axis| if axis == self.axis { len } else { 1 })
            .collect();
        let positions = ops::arange(DType::I32, len)
            .reshape(&along)
            .expand(&self.narrow_shape(len));
        let last = self.reduce(
            positions,
            ops::full(DType::I32, &self.narrow_shape(size), -1.0),
            Reduction::Max,
        );
        let fetched = ops::gather(self.updates, self.axis as isize, last.maximum(0).expand(&data.shape()));
        where_(last.lt(0), data, fetched)
    }

    /// Unlike the graph's mean, this one counts the element that was there.
    fn mean(&self, data: Value) -> Value {
        let dtype = data.dtype();
        ensure!(dtype != DType::Bool, "{} has no mean", data.ty());
        let wide = if dtype.is_float() { dtype.widened() } else { DType::I64 };
        let ones = |like: Value| ops::ones(DType::I32, &self.narrow_shape(like.shape()[self.axis]));
        let count = self.reduce(ones(self.updates), ones(data), Reduction::Sum).cast(wide);
        let sum = self.reduce(self.updates.cast(wide), data.cast(wide), Reduction::Sum);
        if dtype.is_float() {
            sum / count
        } else {
            sum.floor_div(count)
        }
        .cast(dtype)
    }
}
