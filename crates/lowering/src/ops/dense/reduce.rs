//! Reductions along a whole axis.

use zellige_data::AXES;
use zellige_kernels::summary::Summary;
use zellige_machine::{Meter, Var};

use super::lines::{Axis, LineWork, Prepared, prepare};
use crate::builder::Builder;
use crate::formula::Formula;
use crate::ops::reducer::{Reducing, SparePlanes, planes};
use crate::planning::Cost;

/// Returns a variable for each of the summary's results. The tensor has elements.
pub fn reduce(builder: &mut Builder<'_>, src: Formula, axis: Axis, summary: Summary) -> Vec<Var> {
    let prepared = prepare_level(builder, vec![src], axis, summary, false);
    finish(builder, prepared, axis, summary)
}

fn prepare_level(
    builder: &mut Builder<'_>,
    members: Vec<Formula>,
    axis: Axis,
    summary: Summary,
    merges: bool,
) -> Prepared {
    let charge = |meter: &mut Meter, own: Reducing| own.charge(meter, summary, merges);
    let part_bytes = summary.planes() * summary.dtype.size();
    prepare(
        builder,
        members,
        axis,
        LineWork {
            charge: &charge,
            part_bytes,
            element_bytes: 0,
            if_cut: Cost::default(),
        },
    )
}

/// Adds a first level that has been planned, and as many more as it needs.
pub(super) fn finish(builder: &mut Builder<'_>, first: Prepared, mut axis: Axis, summary: Summary) -> Vec<Var> {
    axis.len = first.lines.parts();
    let mut states = reduce_parts(builder, first, summary, false);
    while axis.len > 1 {
        let next = prepare_level(
            builder,
            states.into_iter().map(Formula::from).collect(),
            axis,
            summary,
            true,
        );
        axis.len = next.lines.parts();
        states = reduce_parts(builder, next, summary, true);
    }
    states
        .iter()
        .filter(|_| summary.results() == 1)
        .for_each(|&result| builder.watch(result));
    states
}

/// The states of each part of each line, or the results if lines are whole. With `merges`, the members are states.
fn reduce_parts(builder: &mut Builder<'_>, prepared: Prepared, summary: Summary, merges: bool) -> Vec<Var> {
    let Prepared {
        lines,
        site,
        routed,
        prices,
    } = prepared;
    let is_last = lines.parts() == 1;
    let kept = if is_last { summary.results() } else { summary.planes() };
    let size = summary.dtype.size();
    let (elements, pattern) = lines.results();
    let (states, routes): (Vec<_>, Vec<_>) = (0..kept)
        .map(|_| builder.result(&builder.name(), summary.dtype, elements, pattern, &site))
        .unzip();

    let mut set = builder.step("reduce axis", &site);
    let members: Vec<_> = routed.into_iter().map(|routed| routed.connect(&mut set)).collect();
    let outs: Vec<_> = routes.into_iter().map(|route| set.write_bytes(route)).collect();
    let own = lines.reducing(site.grid.sizes);
    set.reserve((summary.planes() - kept) * own.segments * own.columns * size);
    set.priced(move |meter, work| {
        prices.charge(meter, work.sizes);
        lines.reducing(work.sizes).charge(meter, summary, merges);
    });
    set.gangs([true; AXES]);
    set.run(move |tile| {
        let mut outs: Vec<&mut [u8]> = outs.iter().map(|&out| tile.write(out)).collect();
        let mut readers: Vec<_> = members.iter().map(|member| member.open(tile)).collect();
        lines.for_each_chunk(tile, |chunk| {
            let elements = chunk.segments.elements();
            let mut spare = SparePlanes::new(summary, if kept < summary.planes() { elements } else { 0 });
            let mut states = spare.with(
                outs.iter_mut()
                    .map(|out| &mut out[chunk.results_before * size..][..elements * size]),
            );
            if merges {
                summary.merge(
                    planes(readers.iter_mut().map(|reader| reader.get(&chunk.part))),
                    chunk.segments,
                    &mut states,
                );
            } else {
                summary.summarize(readers[0].get(&chunk.part), chunk.segments, &mut states);
            }
            if is_last {
                summary.finish(elements, &mut states);
            }
        });
        Ok(())
    });
    states
}
