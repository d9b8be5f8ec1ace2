//! Reductions, softmax and gathers, one element at a time.

use zellige_data::{Binary, Element, Layout, Reduction};
use zellige_graph::{Grouping, Tensor, Type};

use crate::elementwise::{float_binary, integer_binary};
use crate::rearrange::take;
use crate::rounded;

/// For each member, the element of the reduced tensor that it belongs to.
pub struct Slots {
    of_member: Vec<Option<u32>>,
    len: usize,
}

impl Slots {
    pub fn new(by: &Grouping, members: &[usize], index: Option<&Tensor>) -> Self {
        let [outer, len, inner] = Type::new(zellige_data::DType::I32, members).around(by.axis);
        let segments = index.map_or(vec![0], Tensor::to_vec::<i32>);
        let stretched = Layout::dense(index.map_or(&vec![1; members.len()], |index| index.shape())).expanded(members);
        let mut addresses = stretched.addresses();
        let mut of_member = Vec::with_capacity(outer * len * inner);
        for line in 0..outer * len {
            let first = line / len * by.size;
            of_member.extend((0..inner).zip(&mut addresses).map(|(column, address)| {
                usize::try_from(segments[address])
                    .ok()
                    .map(|segment| ((first + segment) * inner + column) as u32)
            }));
        }
        Self {
            of_member,
            len: outer * by.size * inner,
        }
    }

    /// Each member's position with its slot.
    pub fn members(&self) -> impl Iterator<Item = (usize, usize)> {
        self.of_member
            .iter()
            .enumerate()
            .filter_map(|(member, slot)| Some((member, (*slot)? as usize)))
    }

    /// Combines the members of each slot in order. An empty slot gives nothing.
    pub fn fold<T: Copy>(&self, member: impl Fn(usize, usize) -> T, combine: impl Fn(T, T) -> T) -> Vec<Option<T>> {
        let mut totals = vec![None; self.len];
        for (position, slot) in self.members() {
            let value = member(position, slot);
            totals[slot] = Some(totals[slot].map_or(value, |total| combine(total, value)));
        }
        totals
    }

    pub fn sum(&self, member: impl Fn(usize, usize) -> f64) -> Vec<f64> {
        self.fold(member, |a, b| a + b)
            .into_iter()
            .map(|sum| sum.unwrap_or(0.0))
            .collect()
    }

    pub fn max(&self, values: &[f64]) -> Vec<f64> {
        let maxima = self.fold(|position, _| values[position], |a, b| float_binary(Binary::Max, a, b));
        maxima.into_iter().map(|max| max.unwrap_or(0.0)).collect()
    }

    /// A function of each member and its slot, and 0 for a member in none.
    pub fn map(&self, value: impl Fn(usize, usize) -> f64) -> Vec<f64> {
        self.of_member
            .iter()
            .enumerate()
            .map(|(member, slot)| slot.map_or(0.0, |slot| value(member, slot as usize)))
            .collect()
    }
}

pub fn gather(by: &Grouping, src: &Tensor, index: &Tensor, shape: &[usize]) -> Tensor {
    take(
        src,
        shape,
        Slots::new(by, shape, Some(index))
            .of_member
            .into_iter()
            .map(|slot| Some(slot? as usize)),
    )
}

pub fn reduce(reduction: Reduction, by: &Grouping, inputs: &[&Tensor], ty: &Type) -> Tensor {
    let (src, out) = (inputs[0], inputs.get(2).copied());
    let slots = Slots::new(by, src.shape(), inputs.get(1).copied());
    let counts = slots.sum(|_, _| 1.0);
    let reduced = match reduction {
        Reduction::LogSumExp => rounded(&logsumexp(&slots, &src.to_vec(), out), ty),
        Reduction::Std { unbiased } => rounded(&std(&slots, &src.to_vec(), &counts, unbiased), ty),
        Reduction::Mul if ty.dtype.is_float() => rounded(&product(&slots, &src.to_vec(), out, &counts), ty),
        _ if ty.dtype.is_float() => rounded(
            &plain(reduction, &slots, src, out, &counts, float_binary, Binary::Div),
            ty,
        ),
        _ => rounded(
            &plain(reduction, &slots, src, out, &counts, integer_binary, Binary::FloorDiv),
            ty,
        ),
    };
    let untouched = Tensor::from_fn(&ty.shape, |slot| u8::from(counts[slot] == 0.0));
    let empty = Tensor::full(ty.dtype, &ty.shape, reduction.empty_value());
    crate::rearrange::select(&untouched, out.unwrap_or(&empty), &reduced)
}

/// The function that joins two parts of a reduction.
pub fn combiner(reduction: Reduction) -> Binary {
    match reduction {
        Reduction::Sum | Reduction::Mean | Reduction::LogSumExp | Reduction::Std { .. } => Binary::Add,
        Reduction::Mul => Binary::Mul,
        Reduction::Min => Binary::Min,
        Reduction::Max => Binary::Max,
    }
}

fn plain<T: Element>(
    reduction: Reduction,
    slots: &Slots,
    src: &Tensor,
    out: Option<&Tensor>,
    counts: &[f64],
    apply: impl Fn(Binary, T, T) -> T,
    divide: Binary,
) -> Vec<T> {
    let function = combiner(reduction);
    let (src, out) = (src.to_vec::<T>(), out.map(Tensor::to_vec::<T>));
    let totals = slots.fold(|position, _| src[position], |a, b| apply(function, a, b));
    let finish = |(slot, total): (usize, Option<T>)| {
        let total = total.unwrap_or(T::from_i64(0));
        let total = out.as_ref().map_or(total, |out| apply(function, out[slot], total));
        if reduction == Reduction::Mean {
            apply(divide, total, T::from_f64(counts[slot]))
        } else {
            total
        }
    };
    totals.into_iter().enumerate().map(finish).collect()
}

fn logsumexp(slots: &Slots, src: &[f64], out: Option<&Tensor>) -> Vec<f64> {
    let out = out.map_or(vec![f64::NEG_INFINITY; slots.len], Tensor::to_vec);
    let max: Vec<f64> = slots
        .max(src)
        .iter()
        .zip(&out)
        .map(|(&own, &out)| float_binary(Binary::Max, own, out))
        .collect();
    let sums = slots.sum(|position, slot| (src[position] - max[slot]).exp());
    let finish = |slot: usize| max[slot] + (sums[slot] + (out[slot] - max[slot]).exp()).ln();
    (0..slots.len)
        .map(|slot| if max[slot].is_finite() { finish(slot) } else { max[slot] })
        .collect()
}

fn std(slots: &Slots, src: &[f64], counts: &[f64], unbiased: bool) -> Vec<f64> {
    let shift = slots.max(src);
    let sums = slots.sum(|position, slot| src[position] - shift[slot]);
    let squares = slots.sum(|position, slot| (src[position] - shift[slot] - sums[slot] / counts[slot]).powi(2));
    squares
        .iter()
        .zip(counts)
        .map(|(squares, count)| (squares / (count - f64::from(unbiased)).max(1.0)).sqrt())
        .collect()
}

pub fn arg(reduction: Reduction, by: &Grouping, inputs: &[&Tensor], ty: &Type) -> Tensor {
    if inputs[0].dtype().is_float() {
        arg_in::<f64>(reduction, by, inputs, ty)
    } else {
        arg_in::<i64>(reduction, by, inputs, ty)
    }
}

fn arg_in<T: Element>(reduction: Reduction, by: &Grouping, inputs: &[&Tensor], ty: &Type) -> Tensor {
    let [_, len, inner] = inputs[0].ty().around(by.axis);
    let (src, out) = (inputs[0].to_vec::<T>(), inputs.get(2).map(|out| out.to_vec::<T>()));
    let beats = |new: T, old: T| {
        !old.to_f64().is_nan()
            && (new.to_f64().is_nan()
                || if reduction == Reduction::Max {
                    new > old
                } else {
                    new < old
                })
    };
    let slots = Slots::new(by, inputs[0].shape(), inputs.get(1).copied());
    let winners = slots.fold(
        |position, _| position,
        |old, new| if beats(src[new], src[old]) { new } else { old },
    );
    Tensor::from_fn(&ty.shape, |slot| {
        let winner = winners[slot].filter(|&winner| out.as_ref().is_none_or(|out| beats(src[winner], out[slot])));
        winner.map_or(len, |winner| winner / inner % len) as i64
    })
}

pub fn softmax(by: &Grouping, inputs: &[&Tensor], log: bool) -> Tensor {
    let slots = Slots::new(by, inputs[0].shape(), inputs.get(1).copied());
    let src = inputs[0].to_vec::<f64>();
    let max = slots.max(&src);
    let sums = slots.sum(|position, slot| (src[position] - max[slot]).exp());
    let normalized = slots.map(|position, slot| {
        let shifted = src[position] - max[slot];
        if log {
            shifted - sums[slot].ln()
        } else {
            shifted.exp() / sums[slot]
        }
    });
    rounded(&normalized, inputs[0].ty())
}

pub fn ptr_to_index(ptr: &Tensor, shape: &[usize]) -> Tensor {
    let (entries, len) = (ptr.shape()[shape.len() - 1], shape[shape.len() - 1]);
    let mut index = vec![-1; shape.iter().product()];
    for (line, bounds) in ptr.to_vec::<i32>().chunks(entries).enumerate() {
        for (segment, pair) in bounds.windows(2).enumerate() {
            index[line * len..][pair[0] as usize..pair[1] as usize].fill(segment as i32);
        }
    }
    Tensor::from_fn(shape, |position| index[position])
}

/// Zero if a factor is, even where the others overflow, unless one is not finite.
fn product(slots: &Slots, src: &[f64], out: Option<&Tensor>, counts: &[f64]) -> Vec<f64> {
    let start: Vec<f64> = out.map_or(vec![1.0; counts.len()], Tensor::to_vec);
    let (zeros, others) = (
        slots.sum(|i, _| f64::from(src[i] == 0.0)),
        slots.sum(|i, _| f64::from(!src[i].is_finite())),
    );
    let products = plain(
        Reduction::Mul,
        slots,
        &src.into(),
        out,
        counts,
        float_binary,
        Binary::Div,
    );
    let stands =
        |slot: usize| (zeros[slot] > 0.0 || start[slot] == 0.0) && others[slot] == 0.0 && start[slot].is_finite();
    products
        .into_iter()
        .enumerate()
        .map(|(slot, product)| if stands(slot) { 0.0 } else { product })
        .collect()
}
