//! Softmax along a whole axis.

use zellige_data::{AXES, Binary, Operation, Unary};
use zellige_graph::Op;
use zellige_kernels::softmax::Softmax;
use zellige_kernels::summary::{Statistic, Summary};
use zellige_machine::{Meter, Pattern};

use super::lines::{Axis, LineWork, Prepared, prepare};
use super::reduce;
use crate::builder::Builder;
use crate::formula::Formula;
use crate::ops::elementwise::rearrange::view;
use crate::ops::reducer::{Reducing, SparePlanes};
use crate::planning::Cost;

pub fn softmax(builder: &mut Builder<'_>, src: Formula, axis: Axis, kernel: Softmax) -> Formula {
    let Softmax { dtype, is_log } = kernel;
    let summary = Summary {
        statistic: Statistic::Softmax,
        dtype,
    };
    let charge = move |meter: &mut Meter, own: Reducing| {
        own.charge(meter, summary, false);
        own.charge_normalising(meter, summary, is_log);
    };
    let chip = builder.chip();
    let each = src.elements.div_ceil(chip.tiles());
    let again = chip.target.exchange_cycles(each * dtype.size(), 0)
        + chip.compute_cycles(|meter| meter.charge(Operation::Divide, dtype, 2 * each));
    let if_cut = Cost::on(chip.tiles().min(src.elements), again);
    let work = LineWork {
        charge: &charge,
        part_bytes: summary.planes() * dtype.size(),
        element_bytes: dtype.size(),
        if_cut,
    };
    let prepared = prepare(builder, vec![src.clone()], axis, work);
    if prepared.lines.parts() > 1 {
        // A line lies on several tiles, so it is reduced first and then normalised where it lies.
        let statistics = reduce::finish(builder, prepared, axis, summary);
        let Axis { outer, len, inner } = axis;
        let mut spread = |statistic| {
            view(
                builder,
                statistic,
                &Op::Expand,
                &[outer, 1, inner],
                &[outer, len, inner],
            )
        };
        let shifted = src.binary(Binary::Sub, spread(statistics[0].into()));
        let sum = Formula::from(statistics[1]);
        return match is_log {
            true => shifted.binary(Binary::Sub, spread(sum.unary(Unary::Log))),
            false => shifted.unary(Unary::Exp).binary(Binary::Div, spread(sum)),
        };
    }

    let Prepared {
        lines,
        site,
        mut routed,
        prices,
    } = prepared;
    let (result, route) = builder.result(
        &builder.name(),
        dtype,
        src.elements,
        Pattern::own_box(site.grid.shape),
        &site,
    );
    let may_overwrite = builder.chip().passes.in_place;
    let mut set = builder.step("normalise lines", &site);
    let members = routed.remove(0).connect(&mut set);
    let out = set.write_bytes(route);
    if may_overwrite {
        // The chip writes an element only in its last pass over the line.
        set.may_overwrite(out, &members.ports());
    }
    let own = lines.reducing(site.grid.sizes);
    set.reserve(summary.planes() * own.segments * own.columns * dtype.size());
    set.priced(move |meter, work| {
        prices.charge(meter, work.sizes);
        charge(meter, lines.reducing(work.sizes));
    });
    set.gangs([true; AXES]);
    set.run(move |tile| {
        let out = tile.write(out);
        let mut reader = members.open(tile);
        lines.for_each_chunk(tile, |chunk| {
            let rows = reader.get(&chunk.part);
            let out = &mut out[chunk.members_before * dtype.size()..][..rows.len()];
            let mut spare = SparePlanes::new(summary, chunk.segments.elements());
            let [max, sum, ..] = spare.with([]);
            kernel.apply(rows, chunk.segments, [max, sum], out);
        });
        Ok(())
    });
    builder.watch(result);
    result.into()
}
