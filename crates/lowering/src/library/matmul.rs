//! The library's product. If the larger operand is a weight or an input, it lies as the first product that reads it wants.
//!
//! Otherwise both are padded and copied into the library's layout: channels in groups that the matrix unit takes at
//! once, with the group outermost. Either way, the product of a computed tensor is copied back.

use zellige_data::{AXES, Layout};
use zellige_graph::{Op, Type};
use zellige_machine::{Follow, Pattern, Var};

use super::elementwise::regrouped;
use super::vertices::{self, WIDE_ENGINES};
use super::within_memory_proportion;
use crate::builder::Builder;
use crate::formula::{Formula, Operand};
use crate::ops::elementwise::rearrange::{unslice, view};
use crate::ops::elementwise::{store, stored};
use crate::ops::matmul::{self, BATCH, COLUMNS, Factor, Method, Multiply, ROWS, SHARED};

const METHOD: Method = Method {
    price: vertices::product,
    rounds_afterwards: true,
};

pub fn multiply(builder: &mut Builder<'_>, factors: [Formula; 2], sizes: [usize; 4]) -> Formula {
    let [batch, _, k, n] = sizes;
    let are_given = factors.each_ref().map(|factor| {
        let operand = factor.as_operand();
        operand.is_some_and(|operand| !builder.program().is_computed(operand.var) || builder.is_arranged(operand.var))
    });
    let larger = usize::from(factors[1].elements >= factors[0].elements);
    // Padding both operands is a copy of both, which may as well be into groups.
    let pads_both = batch == 1 && k.min(n) > WIDE_ENGINES && !k.is_multiple_of(WIDE_ENGINES);
    within_memory_proportion(builder, |builder| {
        if pads_both || !are_given[larger] {
            return in_groups(builder, factors, sizes);
        }
        let product = builder.in_boxes(|builder| where_they_lie(builder, factors, sizes));
        match are_given {
            [true, true] => product,
            _ => regrouped(builder, product),
        }
    })
}

/// An operand is copied first if it needs padding, or if it lies as another op left it or wanted it.
fn where_they_lie(builder: &mut Builder<'_>, [left, right]: [Formula; 2], [batch, m, k, n]: [usize; 4]) -> Formula {
    let [terms, columns] = [k, n].map(|len| match 2 * len > WIDE_ENGINES {
        true => len.next_multiple_of(WIDE_ENGINES),
        false => len,
    });
    let mut prepared = |factor: Formula, given: [usize; 3], wanted: [usize; 3]| {
        let is_free = factor
            .as_operand()
            .is_some_and(|operand| builder.mapping(operand.var).is_none() || builder.is_arranged(operand.var));
        match (given == wanted, is_free) {
            (true, true) => factor,
            (true, false) => regrouped(builder, factor),
            (false, _) => padded_as_it_lies(builder, factor, given, wanted),
        }
    };
    let factors = [
        prepared(left, [batch, m, k], [batch, m, terms]),
        prepared(right, [batch, k, n], [batch, terms, columns]),
    ];
    let product = matmul::as_they_lie(builder, factors, [batch, m, terms, columns], METHOD);
    let product = stored(builder, product).into();
    view(
        builder,
        product,
        &Op::Slice(2, 0, 1),
        &[batch, m, columns],
        &[batch, m, n],
    )
}

/// Zeros of a larger shape, with an operand in their first positions.
fn padded(builder: &mut Builder<'_>, operand: Formula, given: &[usize], wanted: &[usize]) -> Formula {
    let positions = (0..given.len()).fold(Layout::dense(wanted), |all, axis| all.sliced(axis, 0, 1, given[axis]));
    let ty = Type::new(operand.dtype(), wanted);
    unslice(builder, operand, &ty, positions).into()
}

/// The same for a batch of matrices, which stay transposed if they are.
fn padded_as_it_lies(builder: &mut Builder<'_>, operand: Formula, given: [usize; 3], wanted: [usize; 3]) -> Formula {
    if !operand.as_operand().is_some_and(Operand::is_transposed) {
        return padded(builder, operand, &given, &wanted);
    }
    let (turn, turned) = (Op::Permute(vec![0, 2, 1]), |[batch, rows, columns]: [usize; 3]| {
        [batch, columns, rows]
    });
    let operand = view(builder, operand, &turn, &given, &turned(given));
    let operand = padded(builder, operand, &turned(given), &turned(wanted));
    view(builder, operand, &turn, &turned(wanted), &wanted)
}

fn in_groups(builder: &mut Builder<'_>, factors: [Formula; 2], sizes: [usize; 4]) -> Formula {
    let [batch, m, k, n] = sizes;
    let (dtype, unit) = (factors[0].dtype(), builder.chip().target.compute.matrix);
    let grouped = Grouped {
        given: [k, batch, m, n],
        grains: [(unit.column_bytes / dtype.size()).max(1), 1, 1, unit.columns],
    };
    if !grouped.is_worthwhile() {
        return matmul::as_they_lie(builder, factors, sizes, METHOD);
    }
    let job = Multiply {
        factors: grouped.factors(builder, factors),
        result: grouped.pattern(ROWS, COLUMNS),
        shape: grouped.padded(),
        grains: grouped.grains,
        dtype,
        numerics: builder.numerics(),
        method: METHOD,
    };
    let product = job.by_best_plan(builder);
    grouped.restore(builder, product).cast(dtype)
}

/// One product whose sizes are padded to whole groups. Its patterns are for a grid that counts groups.
#[derive(Clone, Copy)]
struct Grouped {
    /// Along the axes of the grid: the sizes before padding, and the positions in a group.
    given: [usize; AXES],
    grains: [usize; AXES],
}

impl Grouped {
    /// The library has other vertices for a batch of products, and for less than half a group.
    fn is_worthwhile(&self) -> bool {
        self.given[BATCH] == 1 && (0..AXES).all(|axis| 2 * self.given[axis] >= self.grains[axis])
    }

    fn padded(&self) -> [usize; AXES] {
        std::array::from_fn(|axis| self.given[axis].next_multiple_of(self.grains[axis]))
    }

    /// Each vertex's block, line by line, of a matrix that lies as `[group, line, channel]`.
    fn pattern(&self, lines: usize, channels: usize) -> Pattern {
        let (grain, line_grain) = (self.grains[channels], self.grains[lines]);
        let strides = [line_grain * grain, grain, self.padded()[lines] * grain, 1];
        Pattern {
            offset: 0,
            follows: [
                Follow::Axis(lines),
                Follow::Whole(line_grain),
                Follow::Axis(channels),
                Follow::Whole(grain),
            ],
            strides: strides.map(|stride| stride as isize),
        }
    }

    fn factors(&self, builder: &mut Builder<'_>, [left, right]: [Formula; 2]) -> [Factor; 2] {
        let [shared, _, _, columns] = self.given;
        let right = view(
            builder,
            right,
            &Op::Permute(vec![1, 0]),
            &[shared, columns],
            &[columns, shared],
        );
        [(left, ROWS), (right, COLUMNS)].map(|(operand, lines)| Factor {
            var: self.lay_out(builder, operand, lines),
            pattern: self.pattern(lines, SHARED),
            is_transposed: lines == COLUMNS,
        })
    }

    /// Copies an operand whose lines run along the shared axis.
    fn lay_out(&self, builder: &mut Builder<'_>, mut operand: Formula, lines: usize) -> Var {
        let given = [lines, SHARED].map(|axis| self.given[axis]);
        let wanted = [lines, SHARED].map(|axis| self.padded()[axis]);
        if given != wanted {
            operand = padded(builder, operand, &given, &wanted);
        }
        let grain = self.grains[SHARED];
        swap_outer_axes(builder, operand, [wanted[0], wanted[1] / grain, grain])
    }

    /// The result in row-major order, without its padding.
    fn restore(&self, builder: &mut Builder<'_>, result: Var) -> Formula {
        let [_, _, rows, columns] = self.padded();
        let grain = self.grains[COLUMNS];
        let whole = swap_outer_axes(builder, result.into(), [columns / grain, rows, grain]);
        let given = [rows, self.given[COLUMNS]];
        view(builder, whole.into(), &Op::Slice(1, 0, 1), &[rows, columns], &given)
    }
}

fn swap_outer_axes(builder: &mut Builder<'_>, formula: Formula, shape: [usize; 3]) -> Var {
    let [first, second, last] = shape;
    let swapped = view(
        builder,
        formula,
        &Op::Permute(vec![1, 0, 2]),
        &shape,
        &[second, first, last],
    );
    store(builder, swapped)
}
