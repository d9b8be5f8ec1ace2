//! `Einsum`, as matrix products from left to right.

use zellige_graph::Value;

use super::{Built, ensure, single};
use crate::node::Node;

const ELLIPSIS: &str = "...";

/// The name of an axis. Those that an ellipsis stands for come first, and are counted from its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    Batch(std::cmp::Reverse<usize>),
    Letter(char),
}

/// The letters of one tensor, before and after its ellipsis.
struct Subscripts {
    before: Vec<char>,
    after: Option<Vec<char>>,
}

impl Subscripts {
    fn parse(text: &str) -> Option<Self> {
        let letters = |text: &str| {
            let are_letters = text.chars().all(|letter| letter.is_ascii_alphabetic());
            are_letters.then(|| text.chars().collect())
        };
        let (before, after) = match text.split_once(ELLIPSIS) {
            Some((before, after)) => (letters(before)?, Some(letters(after)?)),
            None => (letters(text)?, None),
        };
        Some(Self { before, after })
    }

    /// The labels, if an ellipsis stands for this many axes.
    fn labels(&self, batch_rank: usize) -> Vec<Label> {
        let mut labels: Vec<Label> = self.before.iter().copied().map(Label::Letter).collect();
        if let Some(after) = &self.after {
            labels.extend((0..batch_rank).rev().map(std::cmp::Reverse).map(Label::Batch));
            labels.extend(after.iter().copied().map(Label::Letter));
        }
        labels
    }

    fn of(&self, value: Value) -> Labelled {
        let labels = self.labels(value.rank().saturating_sub(self.labels(0).len()));
        ensure!(
            labels.len() == value.rank(),
            "the equation gives {} axes to {}",
            labels.len(),
            value.ty()
        );
        Labelled { value, labels }
    }
}

pub fn einsum(node: &mut Node<'_, '_>) -> Built {
    let equation = node.required("equation", Node::string)?.replace(' ', "");
    let (inputs, output) = match equation.split_once("->") {
        Some((inputs, output)) => (inputs, Subscripts::parse(output).map(Some)),
        None => (&equation[..], Some(None)),
    };
    let inputs: Option<Vec<Subscripts>> = inputs.split(',').map(Subscripts::parse).collect();
    let inputs = inputs.filter(|inputs| inputs.len() == node.proto.input.len());
    let (Some(inputs), Some(output)) = (inputs, output) else {
        return Err(node.invalid(&format!(
            "has the equation {equation:?}, which does not suit its inputs"
        )));
    };
    single(move |x| {
        let operands: Vec<Labelled> = inputs.iter().zip(x.all()).map(|(own, value)| own.of(value)).collect();
        let wanted = result_labels(&operands, output.as_ref());
        let needed_from = |first: usize| {
            let later = operands[first..].iter().flat_map(|operand| &operand.labels);
            later.chain(&wanted).copied().collect::<Vec<_>>()
        };
        let mut product = operands[0].diagonals().summed_but(&needed_from(1));
        for (nth, operand) in operands.iter().enumerate().skip(1) {
            product = product.times(&operand.diagonals(), &needed_from(nth + 1));
        }
        product.ordered(&wanted)
    })
}

/// Without an output, the labels that appear once are kept, in order.
fn result_labels(operands: &[Labelled], output: Option<&Subscripts>) -> Vec<Label> {
    let all: Vec<Label> = operands.iter().flat_map(|operand| &operand.labels).copied().collect();
    let count = |labels: &[Label], label| labels.iter().filter(|&&other| other == label).count();
    let mut distinct = all.clone();
    distinct.sort_unstable();
    distinct.dedup();
    let is_batch = |label: &Label| matches!(label, Label::Batch(_));
    let Some(output) = output else {
        distinct.retain(|label| is_batch(label) || count(&all, *label) == 1);
        return distinct;
    };
    let wanted = output.labels(distinct.into_iter().filter(is_batch).count());
    ensure!(
        wanted
            .iter()
            .all(|&label| all.contains(&label) && count(&wanted, label) == 1),
        "the equation's output repeats a letter, or has one that no input has"
    );
    wanted
}

#[derive(Clone)]
struct Labelled {
    value: Value,
    labels: Vec<Label>,
}

impl Labelled {
    fn axis(&self, label: Label) -> Option<usize> {
        self.labels.iter().position(|&own| own == label)
    }

    fn sizes(&self, labels: &[Label]) -> Vec<usize> {
        let shape = self.value.shape();
        let axes = labels.iter().filter_map(|&label| self.axis(label));
        axes.map(|axis| shape[axis]).collect()
    }

    fn ordered(&self, labels: &[Label]) -> Value {
        let order: Vec<usize> = labels.iter().filter_map(|&label| self.axis(label)).collect();
        self.value.permute(&order)
    }

    /// The diagonal of each pair of axes with one label.
    fn diagonals(&self) -> Self {
        let mut pairs = (self.labels.iter().enumerate()).filter_map(|(axis, &label)| Some([self.axis(label)?, axis]));
        let Some(pair) = pairs.find(|[first, second]| first != second) else {
            return self.clone();
        };
        let [len, other] = pair.map(|axis| self.value.shape()[axis]);
        ensure!(len == other, "the axes {pair:?} of {} have one letter", self.value.ty());
        let others = (0..self.labels.len()).filter(|axis| !pair.contains(axis));
        let order: Vec<usize> = others.chain(pair).collect();
        let squares = self.value.permute(&order).flatten(-2);
        Self {
            value: squares.strided(-1, 0, len as isize + 1, len),
            labels: order[..order.len() - 1].iter().map(|&axis| self.labels[axis]).collect(),
        }
        .diagonals()
    }

    fn summed_but(&self, kept: &[Label]) -> Self {
        let summed = (0..self.labels.len()).filter(|&axis| !kept.contains(&self.labels[axis]));
        let dims: Vec<isize> = summed.map(|axis| axis as isize).collect();
        Self {
            value: if dims.is_empty() {
                self.value
            } else {
                self.value.sum(dims)
            },
            labels: self
                .labels
                .iter()
                .copied()
                .filter(|label| kept.contains(label))
                .collect(),
        }
    }

    /// Axes of size 1 take the size that `other` has for their label.
    fn stretched_to(&self, other: &Self) -> Self {
        let size = |(own, &label): (usize, &Label)| match other.sizes(&[label])[..] {
            [theirs] if own == 1 => theirs,
            _ => own,
        };
        let shape: Vec<usize> = self.value.shape().into_iter().zip(&self.labels).map(size).collect();
        Self {
            value: self.value.expand(&shape),
            labels: self.labels.clone(),
        }
    }

    /// The product, summed over every label that is not `kept`.
    fn times(&self, other: &Self, kept: &[Label]) -> Self {
        let left = self.summed_but(&[kept, &other.labels].concat()).stretched_to(other);
        let right = other.summed_but(&[kept, &self.labels].concat()).stretched_to(self);
        let (shared, rows): (Vec<Label>, Vec<Label>) =
            left.labels.iter().partition(|label| right.labels.contains(label));
        ensure!(
            left.sizes(&shared) == right.sizes(&shared),
            "{} and {} differ along an axis with one letter",
            left.value.ty(),
            right.value.ty()
        );
        let (batch, inner): (Vec<Label>, Vec<Label>) = shared.iter().partition(|label| kept.contains(label));
        let columns: Vec<Label> = (right.labels.iter().copied())
            .filter(|label| !shared.contains(label))
            .collect();
        let stack = |side: &Self, groups: [&[Label]; 3]| {
            let shape = groups.map(|group| side.sizes(group).iter().product());
            side.ordered(&groups.concat()).reshape(&shape)
        };
        let [a, b] = [
            stack(&left, [&batch, &rows, &inner]),
            stack(&right, [&batch, &inner, &columns]),
        ];
        let product = if inner.is_empty() { a * b } else { a.matmul(b) };
        Self {
            value: product.reshape(&[left.sizes(&batch), left.sizes(&rows), right.sizes(&columns)].concat()),
            labels: [batch, rows, columns].concat(),
        }
    }
}
