//! Gathers, scatters and masks.

use std::sync::Arc;

use zellige_data::{DType, Reduction};
use zellige_graph::Value;
use zellige_graph::ops::{arange, concat, ones, where_};

use super::Rule::Single;
use super::Table;
use super::reshape::{flattened, under};
use super::views::Window;
use crate::call::Call;
use crate::dim::{Dim, alive_along, along, capacities};
use crate::keys::{Keys, flat};
use crate::size::Sizes;
use crate::traced::{Known, Segments, Traced, aligned, common_dim};
use crate::{ScalarType, refuse};

pub(super) const RULES: Table = &[
    ("gather", Single(|call| gather(call, &call.tensor("index")))),
    ("index_select", Single(index_select)),
    ("nonzero", Single(nonzero)),
    ("scatter", Single(|call| scatter(call, call.text("reduce"), true))),
    ("scatter_add", Single(|call| scatter(call, Some("sum"), true))),
    (
        "scatter_reduce",
        Single(|call| scatter(call, call.text("reduce"), call.flag("include_self"))),
    ),
    ("zellige_position", Single(position)),
    ("zellige_segment_arg", Single(segment_arg)),
    ("zellige_segment_softmax", Single(segment_softmax)),
];

/// The rows of `into` that an index names. An element that is dead names none, and is not checked.
fn keys(sizes: &Sizes, index: &Traced, axis: usize, into: &Dim) -> Keys {
    if !into.is_static() {
        let limit = sizes.value(&into.size()).cast(index.value.dtype());
        Traced::new(index.narrow().lt(limit), index.dims.clone()).require_all();
    }
    let varying = (0..index.rank()).filter(|&other| other == axis || !index.repeats_along(other));
    let keys = match alive_along(&index.dims, varying) {
        Some(alive) => Keys::checked_where(index.narrow(), alive, into.capacity()),
        None => Keys::checked(index.narrow(), into.capacity()),
    };
    into.locate(keys).stretched(axis, index.dims[axis].capacity())
}

/// For an index that lists where a mask is true, the axis that was masked. Its rows need not move.
fn masked_axis(index: &Traced, axis: usize) -> Option<&Dim> {
    let Known::Positions(masked) = &index.known else {
        return None;
    };
    let is_whole = index.is_line_along(axis) && index.dims[axis].is_mask_of(masked);
    is_whole.then_some(masked)
}

fn nonzero(call: &Call<'_>) -> Traced {
    let sizes = call.sizes;
    let mask = call.this().cast(ScalarType::Bool);
    let line = flattened(sizes, &mask);
    let dim = sizes.masked(&line.dims[0], line.value, line.identity);
    let dims = vec![dim, Dim::Static(mask.rank())];
    let mut left = line.dims[0].ranks().cast(DType::I64).unsqueeze(1);
    if mask.rank() <= 1 {
        return Traced::new(left, dims).knowing(Known::Positions(line.dims[0].clone()));
    }
    let mut coordinates = Vec::new();
    for dim in mask.dims.iter().rev() {
        let size = sizes.value(&dim.size());
        coordinates.insert(0, left.fmod(size));
        left = left / size;
    }
    Traced::new(concat(&coordinates, 1), dims)
}

/// An index of `x[index]`, counted from the start. With `checked`, it must be in range even if no op looks it up.
fn position(call: &Call<'_>) -> Traced {
    let index = call.tensor("index");
    let size = call.size("size");
    if matches!(&index.known, Known::Positions(masked) if masked.size() == size) {
        return index;
    }
    let mut position = index.cast(ScalarType::Int64);
    if call.flag("wraps") {
        let given = position.narrow();
        position = Traced::new(where_(given.lt(0), given + call.sizes.value(&size), given), index.dims);
    }
    if call.flag("checked") {
        keys(call.sizes, &position.with_an_axis(), 0, &call.sizes.packed(&size));
    }
    position
}

/// The start of a tensor along each of `axes` where `index` is shorter, lined up with the index along them.
fn under_index(sizes: &Sizes, tensor: &Traced, index: &Traced, axes: impl Iterator<Item = usize>) -> Traced {
    if tensor.rank() != index.rank() {
        refuse(format!(
            "the index has {} axes, but the tensor has {}",
            index.rank(),
            tensor.rank()
        ));
    }
    axes.fold(tensor.clone(), |tensor, axis| {
        let len = index.dims[axis].size();
        match sizes.less(&len, &tensor.dims[axis].size()) {
            true => Window::leading(axis, len).read(sizes, &tensor),
            false => tensor,
        }
    })
}

fn index_select(call: &Call<'_>) -> Traced {
    let source = call.this().with_an_axis();
    let index = call.tensor("index").with_an_axis();
    let index = if call.results[0].shape.is_empty() {
        index.exact(call.sizes)
    } else {
        index
    };
    let axis = source.axis(call.int("dim"));
    let mut line = vec![Dim::ONE; source.rank()];
    line[axis] = index.dims[0].clone();
    gather(
        call,
        &under(&index, line).conformed(call.sizes, &source.with_dim(axis, index.dims[0].clone())),
    )
}

fn gather(call: &Call<'_>, index: &Traced) -> Traced {
    let sizes = call.sizes;
    let source = call.this().with_an_axis();
    if capacities(&index.dims).contains(&0) {
        return Traced::fill(zellige_graph::Tensor::scalar(0), index.dims.clone());
    }
    let index = index.with_an_axis();
    let axis = source.axis(call.int("dim"));
    let source = under_index(sizes, &source, &index, (0..index.rank()).filter(|&other| other != axis));
    let [source, index] = lined_up_across(sizes, axis, [&source, &index]);
    if let Some(masked) = masked_axis(&index, axis).filter(|masked| masked.size() == source.dims[axis].size()) {
        return source.rearranged(source.moved_to(sizes, axis, masked).narrow(), index.dims);
    }
    let keys = keys(sizes, &index, axis, &source.dims[axis]);
    let value = if source.repeats_along(axis) {
        source.narrow()
    } else {
        keys.gather(source.narrow(), axis)
    };
    source.rearranged(value, index.dims)
}

/// The tensors, lined up row by row along every axis but one.
fn lined_up_across<const N: usize>(sizes: &Sizes, axis: usize, tensors: [&Traced; N]) -> [Traced; N] {
    let others = (0..tensors[0].rank()).filter(|&other| other != axis);
    let dims: Vec<_> = others
        .map(|other| (other, common_dim(sizes, tensors.map(|tensor| (tensor, other)))))
        .collect();
    tensors.map(|tensor| {
        dims.iter().fold(tensor.clone(), |tensor, (other, dim)| {
            tensor.moved_to(sizes, *other, dim)
        })
    })
}

/// torch's three scatters. Without a reduction, the last member that names a slot takes it.
fn scatter(call: &Call<'_>, reduce: Option<&str>, include_self: bool) -> Traced {
    let sizes = call.sizes;
    let index = call.tensor("index").with_an_axis();
    if capacities(&index.dims).contains(&0) {
        return call.this();
    }
    let reduction = reduce.map(|name| match name {
        "sum" | "add" => Reduction::Sum,
        "prod" | "multiply" => Reduction::Mul,
        "mean" => Reduction::Mean,
        "amax" => Reduction::Max,
        "amin" => Reduction::Min,
        other => refuse(format!("the reduction {other:?} is not known")),
    });
    let dtype = if call.dtype() == ScalarType::Bool {
        ScalarType::Int32
    } else {
        call.dtype()
    };
    let whole = call.this().with_an_axis().cast(dtype);
    let axis = whole.axis(call.int("dim"));
    let members = match call.has("src") {
        true => under_index(sizes, &call.tensor("src").with_an_axis(), &index, 0..index.rank()),
        false => call.tensor("value").cast(call.dtype()),
    };
    let [members, index] = aligned(sizes, [&members.cast(dtype), &index]);
    let scatter = Scatter {
        sizes,
        dtype,
        axis,
        reduction,
        include_self,
    };
    scatter.onto_start(&whole, &members, &index, 0)
}

struct Scatter<'a> {
    sizes: &'a Sizes,
    dtype: ScalarType,
    axis: usize,
    reduction: Option<Reduction>,
    include_self: bool,
}

impl Scatter<'_> {
    /// Scatters onto the part of `target` that the index covers along the axes from `first` on.
    fn onto_start(&self, target: &Traced, members: &Traced, index: &Traced, first: usize) -> Traced {
        let sizes = self.sizes;
        let is_longer =
            |&axis: &usize| axis != self.axis && sizes.less(&index.dims[axis].size(), &target.dims[axis].size());
        let Some(longer) = (first..target.rank()).find(is_longer) else {
            let [target, members, index] = lined_up_across(sizes, self.axis, [target, members, index]);
            return self.onto(&target, &members, &index);
        };
        let target = target.exact(sizes);
        let window = Window::leading(longer, sizes.exact(&index.dims[longer].size()).into());
        let part = self.onto_start(&window.read(sizes, &target), members, index, longer + 1);
        window
            .write(sizes, &target, &part)
            .expect("a static window is one stretch of rows")
    }

    fn onto(&self, target: &Traced, members: &Traced, index: &Traced) -> Traced {
        let axis = self.axis;
        let masked = masked_axis(index, axis).filter(|masked| masked.size() == target.dims[axis].size());
        if let Some(masked) = masked {
            let target = target.moved_to(self.sizes, axis, masked);
            let alive = along(index.dims[axis].alive(), axis, index.rank());
            let merged = self.merged(target.narrow(), members.narrow(), || ones(DType::I32, &[]));
            return Traced::new(where_(alive, merged, target.narrow()), target.dims);
        }
        let keys = keys(self.sizes, index, axis, &target.dims[axis]);
        let result = |value| Traced::new(value, target.dims.clone());
        let Some(reduction) = self.reduction else {
            return result(overwritten(target.narrow(), &keys, members, axis));
        };
        let onto_zeros = target.filling() == Some(0.0);
        if reduction == Reduction::Sum && (self.include_self || onto_zeros) {
            let known = match members.filling() {
                _ if !(onto_zeros && index.is_line_along(axis)) => Known::Nothing,
                Some(1.0) if index.rank() == 1 => Known::Counts(index.identity),
                _ => Known::Sums(Arc::new(Segments {
                    members: members.value,
                    keys,
                    axis,
                    index: index.identity,
                })),
            };
            return result(keys.reduce_onto(reduction, target.value, members.value, axis)).knowing(known);
        }
        if reduction == Reduction::Mul && self.include_self {
            return result(keys.reduce_onto(reduction, target.value, members.value, axis));
        }
        let wraps = !self.dtype.is_native() && self.dtype.stored().is_integer();
        let sums_first = reduction == Reduction::Mean && (self.include_self || wraps);
        let own = keys.reduce(if sums_first { Reduction::Sum } else { reduction }, members.value, axis);
        if !self.include_self && !sums_first && target.filling() == Some(reduction.empty_value()) {
            return result(own);
        }
        let counts = keys.counts(axis);
        let merged = match sums_first && !self.include_self {
            true => self.mean(own, counts),
            false => self.merged(target.narrow(), own, || counts),
        };
        result(where_(counts.gt(0), merged, target.narrow()))
    }

    /// torch keeps both the sum and the count in the tensor's type, so those of small integers wrap around.
    fn mean(&self, sum: Value, count: Value) -> Value {
        if sum.dtype().is_float() {
            return sum / count.cast(sum.dtype());
        }
        let [sum, count] = [sum, count].map(|value| self.dtype.convert(value));
        sum.floor_div(where_(count.eq(0), 1, count))
    }

    /// What a slot becomes, given what its members reduce to. For a mean with the old value, that is their sum.
    fn merged(&self, old: Value, own: Value, counts: impl FnOnce() -> Value) -> Value {
        match self.reduction.filter(|_| self.include_self) {
            None => own,
            Some(Reduction::Sum) => old + own,
            Some(Reduction::Mul) => old * own,
            Some(Reduction::Min) => old.minimum(own),
            Some(Reduction::Max) => old.maximum(own),
            Some(Reduction::Mean) => self.mean(old + own, counts() + 1),
            Some(Reduction::LogSumExp | Reduction::Std { .. }) => unreachable!("torch has no such scatter"),
        }
    }
}

/// `old`, with each slot that a key names taken by the last member that names it.
fn overwritten(old: Value, keys: &Keys, members: &Traced, axis: usize) -> Value {
    if members.repeats_along(axis) {
        return where_(keys.counts(axis).gt(0), members.narrow(), old);
    }
    let len = members.dims[axis].capacity();
    let numbers = along(arange(DType::I32, len) + 1, axis, members.rank());
    let last = keys.reduce(Reduction::Max, numbers, axis);
    let taken = last.gt(0);
    where_(
        taken,
        Keys::of_live(last - 1, taken, len).gather(members.narrow(), axis),
        old,
    )
}

/// `target`, with the live elements of `new` at these row-major addresses.
pub(super) fn put(target: Value, addresses: &Traced, new: &Traced) -> Value {
    let rows = flat(addresses.all_cleaned(-1.0));
    let keys = Keys::of_live(rows, rows.ge(0), target.ty().elements());
    overwritten(flat(target), &keys, &Traced::of(flat(new.value)), 0).reshape(&target.shape())
}

/// PyG's scatter-mean: each segment's sum, over the number of its members or 1.
pub(super) fn mean_of(sums: &Traced, divisors: &Traced) -> Option<Traced> {
    let (Known::Sums(segments), &Known::Divisors(index)) = (&sums.known, &divisors.known) else {
        return None;
    };
    let axis = segments.axis;
    let is_mean = index == segments.index
        && sums.dtype == divisors.dtype
        && sums.value.dtype().is_float()
        && sums.dims == divisors.dims
        && divisors.is_line_along(axis);
    is_mean.then(|| {
        Traced::new(
            segments.keys.reduce(Reduction::Mean, segments.members, axis),
            sums.dims.clone(),
        )
        .knowing(Known::Padded(sums.dims[axis].clone()))
    })
}

/// The members and keys of an op on `size` segments, whose index has the shape of `src`.
fn segments(call: &Call<'_>, members: &Traced) -> (Traced, Segments) {
    let [members, index] = aligned(call.sizes, [members, &call.tensor("index")]);
    let axis = members.axis(call.int("dim"));
    let keys = keys(call.sizes, &index, axis, &call.sizes.packed(&call.size("size")));
    let segments = Segments {
        members: members.value,
        keys,
        axis,
        index: index.identity,
    };
    (members, segments)
}

fn segment_softmax(call: &Call<'_>) -> Traced {
    let (members, Segments { keys, axis, .. }) = segments(call, &call.tensor("src"));
    Traced::new(keys.softmax(members.value, axis), members.dims)
}

/// torch_scatter's `arg`: the first position of each segment's extreme, or the number of members if it is empty.
fn segment_arg(call: &Call<'_>) -> Traced {
    let (members, Segments { keys, axis, .. }) = segments(call, &call.tensor("src"));
    let reduction = if call.flag("largest") {
        Reduction::Max
    } else {
        Reduction::Min
    };
    let dim = &members.dims[axis];
    let best = keys.gather(keys.reduce(reduction, members.value, axis), axis);
    let wins = members.value.eq(best) | members.value.is_nan();
    // The first winner is the farthest from the end, and an empty segment gives the distance 0.
    let len = call.sizes.value(&dim.size()).cast(DType::I32);
    let distances = where_(wins, len - along(dim.ranks(), axis, members.rank()), 0);
    let first = len - keys.reduce(Reduction::Max, distances, axis);
    Traced::new(first, members.with_dim(axis, call.sizes.packed(&call.size("size"))))
}
