//! A loop of the graph as a loop of the program.
//!
//! What is set up before a loop should lie as its body will want it. So the body is first rehearsed, on variables that
//! have no mapping yet, and its steps are thrown away.

use std::collections::BTreeSet;

use zellige_data::Audited;
use zellige_graph::fitting::{Chips, live_bytes};
use zellige_graph::{Graph, NodeId, Op, Region, Type};
use zellige_machine::Var;

use super::{Phases, Scope, Walk};
use crate::Error;
use crate::builder::Builder;
use crate::formula::{Formula, Operand};
use crate::ops::elementwise::{overwrite, store, stored, whole};
use crate::ops::stacks::Stack;

/// The variables of one trip.
struct Trip {
    /// The carried values and the slices.
    taken: Vec<Var>,
    /// The next carried values and the slices that are stacked.
    given: Vec<Var>,
}

fn unmapped(builder: &mut Builder<'_>, ty: &Type) -> Var {
    let name = builder.name();
    builder.program().variable(&name, ty.dtype, ty.elements())
}

impl Walk<'_, '_> {
    /// Returns each result.
    pub(super) fn repeat(&mut self, region: &Region, mut inputs: Vec<Formula>) -> Result<Vec<Formula>, Error> {
        let (body, trips, carried) = (&region.body, region.trips, region.carried);
        let zeros = |&(_, id): &(_, _)| Formula::splat(body[id].ty.dtype, trips.count * body[id].ty.elements(), 0.0);
        let blanks: Vec<Formula> = body.outputs[carried..].iter().map(zeros).collect();
        if trips.count == 0 {
            return Ok([&inputs[..carried], &blanks].concat());
        }
        let once = |formula: Formula| {
            if formula.is_splat() {
                formula
            } else {
                stored(self.builder, formula).into()
            }
        };
        let mut invariant: Vec<Formula> = inputs
            .split_off(region.sliced_inputs().end)
            .into_iter()
            .map(once)
            .collect();
        let outer = self.builder.arranged().clone();
        let copies = arrange_weights(self.builder, region, &mut invariant);
        let rounding_seed = self.scope.rounding_seed;
        let run_body = |builder: &mut Builder<'_>, taken| trip(builder, region, taken, &invariant, rounding_seed);

        let free = body.inputs[..inputs.len()]
            .iter()
            .map(|ty| unmapped(self.builder, ty))
            .collect();
        let rehearsed = self.builder.in_loop(0, |builder| run_body(builder, free))?;
        for (copy, weight) in copies {
            self.builder.spread(copy, 1);
            overwrite(self.builder, copy, weight);
        }
        let mut firsts = inputs.into_iter();
        let mut states = Vec::new();
        for ((ty, &like), first) in body.inputs.iter().zip(&rehearsed.given[..carried]).zip(firsts.by_ref()) {
            let state = unmapped(self.builder, ty);
            self.builder.map_like(state, like);
            overwrite(self.builder, state, first);
            states.push(state);
        }
        let stack =
            |(&slice, all): (&Var, Formula)| (slice.elements() > 0).then(|| Stack::of(self.builder, trips, slice, all));
        let sliced: Vec<_> = rehearsed.taken[carried..].iter().zip(firsts).map(stack).collect();
        let blank = |&slice: &Var| (slice.elements() > 0).then(|| Stack::blank(self.builder, trips, slice));
        let stacked: Vec<_> = rehearsed.given[carried..].iter().map(blank).collect();

        self.builder.in_loop(trips.count, |builder| {
            if trips.ends_early {
                builder.program().break_unless(states[0]);
            }
            let take =
                |(stack, &empty): (&Option<Stack>, &Var)| stack.as_ref().map_or(empty, |stack| stack.take(builder));
            let slices: Vec<Var> = sliced.iter().zip(&rehearsed.taken[carried..]).map(take).collect();
            let Trip { given, .. } = run_body(builder, [&states[..], &slices].concat())?;
            for (stack, &slice) in stacked.iter().zip(&given[carried..]) {
                stack.iter().for_each(|stack| stack.put(builder, slice));
            }
            carry_over(builder, &states, &given);
            Ok::<(), Error>(())
        })?;
        *self.builder.arranged() = outer;
        let stacks = stacked
            .into_iter()
            .zip(blanks)
            .map(|(stack, empty)| stack.map_or(empty, |stack| stack.var.into()));
        Ok(states.into_iter().map(Formula::from).chain(stacks).collect())
    }
}

fn is_routine(builder: &Builder<'_>, region: &Region) -> bool {
    region.trips.is_cell && builder.chip().habits.has_cell_routines
}

/// The inputs of a body that are the right factors of its products.
fn weights(body: &Graph) -> BTreeSet<usize> {
    let source = |id: &NodeId| body[*id].op.is_view().then(|| body[*id].inputs[0]);
    let products = body.nodes.iter().filter(|node| node.op == Op::MatMul);
    let factors = products.filter_map(|node| std::iter::successors(Some(node.inputs[1]), source).last());
    let position = |id: NodeId| {
        if let Op::Input(position) = body[id].op {
            Some(position)
        } else {
            None
        }
    };
    factors.filter_map(position).collect()
}

/// Notes the weights that the rehearsal will lay out. A routine gets a copy of each of the others. Returns those copies,
/// which have no mapping yet, with what they must hold.
fn arrange_weights(builder: &mut Builder<'_>, region: &Region, invariant: &mut [Formula]) -> Vec<(Var, Formula)> {
    let (first, mut copies) = (region.sliced_inputs().end, Vec::new());
    for position in weights(&region.body).split_off(&first) {
        let weight = &mut invariant[position - first];
        let Some(operand) = weight.as_operand().cloned() else {
            continue;
        };
        let is_all = operand.view.len() == operand.var.elements();
        if is_all && builder.mapping(operand.var).is_none() {
            builder.arranged().insert(operand.var);
        } else if is_routine(builder, region) {
            let var = unmapped(builder, &region.body.inputs[position]);
            builder.arranged().insert(var);
            // A view of a whole variable stays that view, so nothing is transposed.
            let (held, copy) = match is_all {
                true => (operand.var.into(), Operand { var, ..operand }),
                false => (operand.into(), var.into()),
            };
            copies.push((var, held));
            *weight = copy.into();
        }
    }
    copies
}

fn trip(
    builder: &mut Builder<'_>,
    region: &Region,
    taken: Vec<Var>,
    invariant: &[Formula],
    rounding_seed: Option<Var>,
) -> Result<Trip, Error> {
    let (body, free, tiles) = (&region.body, builder.free(), builder.chip().tiles());
    // The room of the loop's own node allows for the body's fullest moment.
    let live = live_bytes(body, Chips::ONE);
    let peak = live.iter().copied().max().unwrap_or(0);
    let scope = Scope {
        inputs: taken
            .iter()
            .copied()
            .map(Formula::from)
            .chain(invariant.iter().cloned())
            .collect(),
        states: Vec::new(),
        rounding_seed,
        phases: Phases::default(),
        rooms: live.iter().map(|live| free + (peak - live) / tiles).collect(),
        fuses: builder.chip().passes.fuse_elementwise || is_routine(builder, region),
    };
    let mut walk = Walk::new(builder, body, scope);
    walk.visit_nodes(&|| Ok(()))?;
    let mut store_output = |&(_, id): &(_, _)| {
        let formula = walk.formula(id);
        whole(walk.builder, formula)
    };
    let given = body.outputs.iter().map(&mut store_output).collect();
    Ok(Trip { taken, given })
}

fn carry_over(builder: &mut Builder<'_>, states: &[Var], next: &[Var]) {
    let changed = states
        .iter()
        .zip(next)
        .filter(|(state, next)| state != next && state.elements() > 0);
    // A state that takes another's value needs it from before any changes.
    let kept = |(&state, &next): (&Var, &Var)| {
        (
            state,
            if states.contains(&next) {
                store(builder, next.into())
            } else {
                next
            },
        )
    };
    for (state, next) in changed.map(kept).collect::<Vec<_>>() {
        let first = builder.program().steps().len();
        overwrite(builder, state, next.into());
        builder.program().steps_since(first, Audited).copy(next, state);
    }
}
