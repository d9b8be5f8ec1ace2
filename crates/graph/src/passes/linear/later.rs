//! Multiplies after rows are summed: on the nodes and not the edges, or to move narrower rows.

use super::matrices::{Form, MOST_DEPTH, Matrices, Matrix};
use super::steps::{Step, Steps};
use super::{Signed, grouped, multiply_adds, total};
use crate::passes::{Context, Optimized, rewrite_by_id};
use crate::tracer::moved_from;
use crate::{Graph, NodeId, Op, Result};

/// `R X W`, with some columns of `W`.
struct Term {
    steps: Steps,
    source: Matrix,
    weight: Matrix,
    /// The node that multiplied them.
    product: NodeId,
    first_column: usize,
    is_negated: bool,
    /// Other ops need the product too.
    is_shared: bool,
}

pub fn multiply_later(graph: &Graph, context: &Context) -> Result<Optimized> {
    let matrices = Matrices::of(graph);
    rewrite_by_id(graph, context, |id, values| {
        let node = &graph[id];
        let (Op::Reduce(..), &[rows, width]) = (&node.op, &node.ty.shape[..]) else {
            return None;
        };
        let Form::Stepped(step, members) = matrices.form(matrices.matrix(id, rows, width)) else {
            return None;
        };
        let terms = then(terms(&matrices, members, MOST_DEPTH)?, &step);

        let sources = grouped(&terms, |term| (term.source, term.steps.clone()));
        let moves = grouped(&terms, |term| term.steps.clone());
        let saved_products = terms.iter().filter(|term| !term.is_shared);
        let before = moves.iter().map(|alike| alike[0].steps.cost(width)).sum::<f64>()
            + saved_products
                .map(|term| multiply_adds([term.source.rows, term.source.width, width]))
                .sum::<f64>();
        let cost = |term: &Term| term.steps.cost(term.source.width) + multiply_adds([rows, term.source.width, width]);
        let after: f64 = sources.iter().map(|alike| cost(alike[0])).sum();
        if after >= before {
            return None;
        }

        tracing::trace!("Moving a product after a sum: {node}");
        let weight_of = |term: &&Term| Signed {
            value: term
                .weight
                .value(values)
                .slice(1, term.first_column..term.first_column + width),
            is_negated: term.is_negated,
        };
        Some(total(sources.iter().map(|alike| {
            let Term {
                steps, source, product, ..
            } = alike[0];
            let summed = steps.apply(source.value(values), values);
            Signed {
                value: moved_from(graph[*product].origin, || {
                    summed.matmul(total(alike.iter().map(weight_of)))
                }),
                is_negated: false,
            }
        })))
    })
}

fn then(mut terms: Vec<Term>, step: &Step) -> Vec<Term> {
    terms.iter_mut().for_each(|term| term.steps.push(step.clone()));
    terms
}

/// A matrix as a sum of products, if it is one.
fn terms(matrices: &Matrices<'_>, matrix: Matrix, depth: usize) -> Option<Vec<Term>> {
    let depth = depth.checked_sub(1)?;
    let is_own = matrices.reads(matrix) == 1;
    let product = |whole: Matrix, [source, weight]: [Matrix; 2], first_column, is_shared| {
        vec![Term {
            steps: Steps::default(),
            source,
            weight,
            product: whole.node,
            first_column,
            is_negated: false,
            is_shared,
        }]
    };
    match matrices.form(matrix) {
        Form::Product(factors) => Some(product(matrix, factors, 0, !is_own)),
        // The other columns are the gradients of the other parts of a concatenation, which move in their turn.
        Form::Columns(first, whole) => match matrices.form(whole) {
            Form::Product(factors) => Some(product(whole, factors, first, false)),
            Form::Stepped(..) | Form::Sum(_) | Form::Joined(_) | Form::Columns(..) | Form::Opaque => None,
        },
        _ if !is_own && !matrices.is_view(matrix) => None,
        Form::Stepped(step, operand) => {
            let terms = terms(matrices, operand, depth)?;
            let fits = match step {
                Step::Gather(_) => matches!(&terms[..], [term] if !term.steps.moves_rows()),
                Step::Sum(_) | Step::Mean(_) => false,
                Step::Times(_) | Step::Over(_) | Step::Mask(_) => true,
            };
            fits.then(|| then(terms, &step))
        }
        Form::Sum(parts) => {
            let mut all = Vec::new();
            for part in parts {
                let mut own = terms(matrices, part.value, depth)?;
                own.iter_mut().for_each(|term| term.is_negated ^= part.is_negated);
                all.append(&mut own);
            }
            Some(all)
        }
        Form::Joined(_) | Form::Opaque => None,
    }
}
