//! Running totals along an axis. If lines are cut, each part starts from a scan of the totals of the parts before it.

use zellige_data::{AXES, Operation};
use zellige_kernels::Scratch;
use zellige_kernels::scan::Scan;
use zellige_kernels::summary::plain;
use zellige_machine::{Meter, Pattern, Var};

use super::lines::{Axis, LineWork, Prepared, prepare};
use crate::builder::Builder;
use crate::formula::Formula;
use crate::ops::elementwise::stored;
use crate::ops::reducer::{Reducing, summary_of};
use crate::planning::Cost;

/// The steps that cutting lines adds: the parts' totals, and their scan.
const FURTHER_STEPS: f64 = 2.0;

/// A total depends on the one before, so the workers can share only lines and columns.
fn charge(meter: &mut Meter, scan: Scan, own: Reducing) {
    let idle = meter.workers().div_ceil(own.segments * own.columns);
    let passes = idle + usize::from(scan.is_blocked(own.rows / own.segments.max(1)));
    meter.charge(Operation::Arithmetic, scan.dtype, passes * own.rows * own.columns);
}

pub fn scan(builder: &mut Builder<'_>, src: Formula, axis: Axis, scan: Scan) -> Var {
    let size = scan.dtype.size();
    let src = Formula::from(stored(builder, src));
    let plan = |builder: &mut Builder<'_>| {
        let if_cut = Cost::on(1, FURTHER_STEPS * builder.chip().compute_cycles(|_| {}));
        let work = LineWork {
            charge: &|meter, own| charge(meter, scan, own),
            part_bytes: size,
            element_bytes: size,
            if_cut,
        };
        prepare(builder, vec![src.clone()], axis, work)
    };
    let Prepared {
        lines,
        site,
        mut routed,
        ..
    } = plan(builder);
    let routed = routed.remove(0);
    let starts = (lines.parts() > 1).then(|| {
        let (elements, pattern) = lines.results();
        let (totals, route) = builder.result("totals of parts", scan.dtype, elements, pattern, &site);
        let mut set = builder.step("total parts", &site);
        let members = routed.clone().connect(&mut set);
        let out = set.write_bytes(route);
        set.priced(move |meter, work| {
            lines
                .reducing(work.sizes)
                .charge(meter, summary_of(zellige_data::Reduction::Sum, scan.dtype), false)
        });
        set.gangs([true; AXES]);
        set.run(move |tile| {
            let out = tile.write(out);
            let mut reader = members.open(tile);
            lines.for_each_chunk(tile, |chunk| {
                plain(
                    scan.reduction,
                    scan.dtype,
                    reader.get(&chunk.part),
                    chunk.segments,
                    &mut out[chunk.results_before * size..],
                );
            });
            Ok(())
        });
        let starts = self::scan(
            builder,
            totals.into(),
            Axis {
                len: lines.parts(),
                ..axis
            },
            Scan {
                is_inclusive: false,
                ..scan
            },
        );
        builder.route(starts, pattern, &site)
    });

    let (result, route) = builder.result(
        &builder.name(),
        scan.dtype,
        src.elements,
        Pattern::own_box(site.grid.shape),
        &site,
    );
    let mut set = builder.step("scan", &site);
    let members = routed.connect(&mut set);
    let starts = starts.map(|route| set.read_bytes(route));
    let out = set.write_bytes(route);
    set.priced(move |meter, work| charge(meter, scan, lines.reducing(work.sizes)));
    set.gangs([true; AXES]);
    set.run(move |tile| {
        let out = tile.write(out);
        let mut reader = members.open(tile);
        lines.for_each_chunk(tile, |chunk| {
            let row = chunk.segments.width * size;
            let rows = reader.get(&chunk.part);
            let out = &mut out[chunk.members_before * size..];
            let mut totals = Scratch::new(row);
            for (nth, own) in chunk.segments.rows().enumerate() {
                match starts {
                    Some(starts) => {
                        totals.copy_from_slice(&tile.read(starts)[chunk.results_before * size + nth * row..][..row])
                    }
                    None => scan.clear(&mut totals),
                }
                let bytes = own.start * row..own.end * row;
                scan.run(&rows[bytes.clone()], &mut totals, &mut out[bytes]);
            }
        });
        Ok(())
    });
    builder.watch(result);
    result
}
