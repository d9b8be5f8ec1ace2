//! Finds a shape of four axes on which every operand of a formula is a strided box.

use std::collections::BTreeSet;
use std::ops::Range;

use zellige_data::{AXES, Layout};

use super::{Action, Formula};

/// Some neighbouring axes of a tensor, as an op sees them, and the axes of the grid that they may take.
#[derive(Clone, Debug)]
pub struct Group {
    pub len: usize,
    pub axes: Range<usize>,
    /// The most positions that its axes after the first may have together.
    pub most_uncut: usize,
}

/// The groups of a tensor, outermost first. If an op cuts only the first axis of a group, its others must be small.
pub struct Frame {
    pub groups: Vec<Group>,
}

/// A shape, and the terms that have no strides on it.
pub struct Fit {
    pub shape: [usize; AXES],
    pub misfits: Vec<usize>,
}

/// The numbers of elements after which one of a layout's axes ends.
fn breaks(layout: &Layout) -> impl Iterator<Item = usize> + use<> {
    layout.simplified().axes.into_iter().rev().scan(1, |inner, (size, _)| {
        *inner *= size;
        Some(*inner)
    })
}

impl Frame {
    /// Rows along the grid's first axis, and columns along its last two.
    pub fn matrix(rows: usize, width: usize, most_uncut: usize) -> Self {
        Self {
            groups: vec![
                Group {
                    len: rows,
                    axes: 0..1,
                    most_uncut,
                },
                Group {
                    len: width,
                    axes: 2..AXES,
                    most_uncut,
                },
            ],
        }
    }

    /// Elements with no structure of their own.
    pub fn flat(elements: usize) -> Self {
        Self {
            groups: vec![Group {
                len: elements,
                axes: 0..AXES,
                most_uncut: usize::MAX,
            }],
        }
    }

    /// The shape whose axes end after these numbers of elements, if there is one.
    fn shape(&self, breaks: &BTreeSet<usize>) -> Option<[usize; AXES]> {
        let mut shape = [1; AXES];
        let mut outer: usize = self.groups.iter().map(|group| group.len).product();
        for group in self.groups.iter().filter(|group| group.len > 1) {
            let inner = outer / group.len;
            let mut axes = group.axes.clone();
            for &next in breaks.range(inner + 1..outer).rev().chain([&inner]) {
                shape[axes.next().filter(|_| outer.is_multiple_of(next))?] = outer / next;
                outer = next;
            }
            if group.len / shape[group.axes.start] > group.most_uncut {
                return None;
            }
        }
        Some(shape)
    }

    /// Takes lookups first, since they cost most to store. `destination` must fit in any case.
    /// The axes of `lying`, the shape in which an operand is cut, are kept if there is room for them.
    pub fn fit(&self, formula: &Formula, destination: Option<&Layout>, lying: Option<[usize; AXES]>) -> Fit {
        let mut accepted: BTreeSet<usize> = destination.into_iter().flat_map(breaks).collect();
        let mut fit = Fit {
            shape: self.shape(&accepted).expect("a destination has few axes"),
            misfits: Vec::new(),
        };
        // A lookup's rows are the whole of the first axis.
        let mut rows = None;
        let is_lookup =
            |&term: &usize| matches!(&formula.terms[term].action, Action::Load(operand) if operand.lookup.is_some());
        let (lookups, others): (Vec<usize>, Vec<usize>) = (0..formula.terms.len()).partition(is_lookup);
        for term in lookups.into_iter().chain(others) {
            let mut tried = accepted.clone();
            let mut own_rows = None;
            match &formula.terms[term].action {
                Action::Load(operand) => match &operand.lookup {
                    Some(lookup) => {
                        tried.extend(
                            breaks(&operand.view)
                                .filter(|&elements| elements < lookup.width)
                                .chain([lookup.width]),
                        );
                        own_rows = Some(lookup.keys.rows());
                    }
                    None => tried.extend(breaks(&operand.view)),
                },
                Action::Positions(layout, _) => tried.extend(breaks(layout)),
                Action::Splat(_) | Action::Apply(..) => continue,
            }
            match self
                .shape(&tried)
                .filter(|shape| [rows, own_rows].into_iter().flatten().all(|rows| shape[0] == rows))
            {
                Some(shape) => {
                    fit.shape = shape;
                    accepted = tried;
                    rows = rows.or(own_rows);
                }
                None => fit.misfits.push(term),
            }
        }
        accepted.extend(
            lying
                .into_iter()
                .flat_map(|shape| (1..AXES).map(move |axis| shape[axis..].iter().product::<usize>())),
        );
        fit.shape = self
            .shape(&accepted)
            .filter(|shape| rows.is_none_or(|rows| shape[0] == rows))
            .unwrap_or(fit.shape);
        fit
    }
}

/// Whether a view is a table with rows of `width` that any frame of rows and columns could take.
pub fn is_table(view: &Layout, width: usize) -> bool {
    let inner: Vec<usize> = breaks(view)
        .filter(|&elements| elements < view.len() && elements != width)
        .collect();
    inner.len() < AXES - 1 && inner.iter().all(|&elements| width.is_multiple_of(elements))
}

/// A formula whose every operand is a strided box of `shape`.
#[derive(Clone)]
pub struct Shaped {
    pub formula: Formula,
    pub shape: [usize; AXES],
}

impl Shaped {
    /// Some positions along the first column axis of a matrix.
    pub fn columns(&self, columns: Range<usize>) -> Self {
        if columns.len() == self.shape[2] {
            return self.clone();
        }
        let mut own = self.clone();
        own.shape[2] = columns.len();
        own.formula.elements = own.shape.iter().product();
        own.formula.owner = None;
        let [_, _, outer, inner] = self.shape;
        let narrow = |layout: &mut Layout| {
            let matrix = layout.reshaped(&[layout.len() / (outer * inner), outer, inner]);
            let matrix = matrix.expect("the frame was fitted to every layout");
            *layout = matrix.sliced(1, columns.start, 1, columns.len());
        };
        for term in &mut own.formula.terms {
            match &mut term.action {
                Action::Load(operand) => {
                    narrow(&mut operand.view);
                    (operand.lookup.iter_mut()).for_each(|lookup| lookup.width = columns.len() * inner);
                }
                Action::Positions(layout, _) => narrow(layout),
                Action::Splat(_) | Action::Apply(..) => {}
            }
        }
        own
    }
}
