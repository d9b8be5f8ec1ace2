//! Stores formulas: one vertex for a whole chain of elementwise ops, or only an exchange.

mod evaluate;
pub mod rearrange;

use zellige_data::Layout;
use zellige_machine::Var;

use crate::builder::Builder;
use crate::formula::domain::{Frame, Shaped};
use crate::formula::inputs::Lookups;
use crate::formula::{Action, Formula, Operand, StoredKeys, Term};
use crate::ops::split::gather::{self, Gather};
use crate::planning::{Cost, Planner};
use evaluate::{Evaluate, Store};

/// Computes a formula into a new variable.
pub fn store(builder: &mut Builder<'_>, formula: Formula) -> Var {
    let owner = formula.owner.clone();
    let outer = owner.clone().map(|owner| builder.work_for(Some(owner)));
    let var = store_anonymous(builder, formula);
    builder.watch(var);
    if let Some((owner, outer)) = owner.zip(outer) {
        builder.note_stored(owner, var);
        builder.work_for(outer);
    }
    var
}

fn store_anonymous(builder: &mut Builder<'_>, formula: Formula) -> Var {
    if formula.elements == 0 {
        return builder.variable(&builder.name(), formula.dtype(), 0, 1);
    }
    let frame = Frame::flat(formula.elements);
    let Some(operand) = formula.as_operand().cloned() else {
        let shaped = shaped(builder, formula, &frame, None);
        return evaluate(
            builder,
            Store {
                shaped,
                destination: None,
            },
        );
    };
    if let Some(var) = builder.gathered(&operand) {
        return var;
    }
    let fit = frame.fit(&formula, None);
    let var = match &operand.lookup {
        _ if fit.misfits.is_empty() => {
            let job = Store {
                shaped: Shaped {
                    formula,
                    shape: fit.shape,
                },
                destination: None,
            };
            if operand.run_time_keys().is_some() {
                gather_planner(builder, job).emit(builder)
            } else {
                evaluate(builder, job)
            }
        }
        None => rearrange::pack(builder, &operand),
        // One key, which takes no axis of its own.
        Some(lookup) => {
            let shaped = Shaped {
                shape: [1, 1, 1, lookup.width],
                formula,
            };
            let job = Store {
                shaped: with_contiguous_table(builder, shaped),
                destination: None,
            };
            if operand.run_time_keys().is_some() {
                gather_planner(builder, job).emit(builder)
            } else {
                evaluate(builder, job)
            }
        }
    };
    if operand.lookup.is_some() {
        builder.keep_gathered(operand, var);
    }
    var
}

fn with_contiguous_table(builder: &mut Builder<'_>, mut shaped: Shaped) -> Shaped {
    for operand in shaped.formula.operands_mut() {
        let lookup = operand.lookup.take();
        *operand = Operand {
            lookup,
            ..contiguous(builder, operand.clone().into())
        };
    }
    shaped
}

/// Computes a formula into a view of a variable that has a mapping.
pub fn store_into(builder: &mut Builder<'_>, formula: Formula, var: Var, view: Layout) {
    if formula.elements > 0 {
        let frame = Frame::flat(formula.elements);
        let shaped = shaped(builder, formula, &frame, Some(&view));
        evaluate(
            builder,
            Store {
                shaped,
                destination: Some((var, view)),
            },
        );
    }
}

fn evaluate(builder: &mut Builder<'_>, job: Store) -> Var {
    let strategies = Lookups::choices(&job.shaped).iter().copied().map(Evaluate);
    Planner::new(job).weigh(builder, strategies).emit(builder)
}

/// For a job that is one lookup by run-time keys.
fn gather_planner(builder: &Builder<'_>, job: Store) -> Planner<'static, Store> {
    Planner::new(job)
        .weigh(builder, [Evaluate(Lookups::Indexed), Evaluate(Lookups::Local)])
        .weigh(builder, [SplitGather])
}

/// The three-way split, as a way to store a lookup.
#[derive(Clone, Copy)]
struct SplitGather;

impl SplitGather {
    fn gather(job: &Store) -> Gather {
        Gather::of(job.shaped.formula.as_operand().expect("the job is one lookup"))
    }
}

impl crate::planning::Strategy<Store> for SplitGather {
    type Plan = gather::Plan;

    fn needs(&self) -> Vec<crate::planning::Need> {
        Vec::new()
    }

    fn estimate(&self, builder: &Builder<'_>, job: &Store) -> Vec<crate::planning::Candidate<gather::Plan>> {
        Self::gather(job).estimate(builder)
    }

    fn emit(&self, builder: &mut Builder<'_>, job: Store, plan: gather::Plan) -> Var {
        Self::gather(&job).emit(builder, plan)
    }
}

/// What it costs to carry out a formula's run-time lookups in steps of their own, if they are done that way.
pub fn lookup_cost(builder: &Builder<'_>, formula: &Formula, lookups: Lookups) -> Cost {
    let pending = formula.operands().filter(|operand| {
        lookups == Lookups::Stored && operand.run_time_keys().is_some() && builder.gathered(operand).is_none()
    });
    pending
        .map(|operand| crate::planning::choose(Gather::of(operand).estimate(builder)).cost)
        .sum()
}

/// Carries them out.
pub fn resolve_lookups(builder: &mut Builder<'_>, formula: &mut Formula, lookups: Lookups) {
    for operand in formula
        .operands_mut()
        .filter(|operand| lookups == Lookups::Stored && operand.run_time_keys().is_some())
    {
        *operand = store(builder, operand.clone().into()).into();
    }
}

/// Fits a formula to a frame, storing the terms that have no strides on it.
pub fn shaped(builder: &mut Builder<'_>, mut formula: Formula, frame: &Frame, destination: Option<&Layout>) -> Shaped {
    let fit = frame.fit(&formula, destination);
    for misfit in fit.misfits {
        let term = formula.terms[misfit].clone();
        let dtype = term.dtype;
        let var = store(
            builder,
            Formula {
                terms: vec![term],
                elements: formula.elements,
                owner: None,
            },
        );
        formula.terms[misfit] = Term {
            action: Action::Load(var.into()),
            dtype,
            price: (&[], dtype),
        };
    }
    Shaped {
        formula,
        shape: fit.shape,
    }
}

fn stored_if(builder: &mut Builder<'_>, formula: Formula, is_ready: impl Fn(&Operand) -> bool) -> Operand {
    match formula.as_operand() {
        Some(operand) if is_ready(operand) => operand.clone(),
        _ => store(builder, formula).into(),
    }
}

/// The formula as a view of a variable, computed now if it has to be.
pub fn stored(builder: &mut Builder<'_>, formula: Formula) -> Operand {
    stored_if(builder, formula, |operand| operand.lookup.is_none())
}

/// The formula as a view that has this shape, and repeats nothing but along the axes that may.
pub fn strided(builder: &mut Builder<'_>, formula: Formula, shape: &[usize], may_repeat: &[usize]) -> Operand {
    let is_ready = |view: Layout| {
        view.axes
            .iter()
            .enumerate()
            .all(|(axis, &(size, stride))| size == 1 || stride > 0 || stride == 0 && may_repeat.contains(&axis))
    };
    let operand = stored_if(builder, formula, |operand| {
        operand.lookup.is_none() && operand.view.reshaped(shape).is_some_and(is_ready)
    });
    Operand {
        view: operand.view.reshaped(shape).expect("a contiguous view has any shape"),
        ..operand
    }
}

/// The formula as one stretch of a variable.
pub fn contiguous(builder: &mut Builder<'_>, formula: Formula) -> Operand {
    stored_if(builder, formula, Operand::is_contiguous)
}

pub fn whole(builder: &mut Builder<'_>, formula: Formula) -> Var {
    stored_if(builder, formula, Operand::is_whole).var
}

pub fn stored_keys(builder: &mut Builder<'_>, formula: Formula) -> StoredKeys {
    let Operand { var, view, .. } = contiguous(builder, formula);
    StoredKeys {
        var,
        offset: view.offset,
        rows: view.len(),
    }
}
