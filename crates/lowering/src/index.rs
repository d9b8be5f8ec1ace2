//! Checks arguments on the tiles, and turns segment bounds into an index.

use std::ops::Range;

use zellige_data::{Binary, DType, Element, Layout, Reduction, with_element};
use zellige_graph::{Check, Grouping, Type};
use zellige_kernels::index::{exclusive_scan, first_non_finite, is_sorted, to_keys};
use zellige_machine::{Fault, Meter, Operation, Route};

use crate::formula::{Formula, Operand, Term};
use crate::lowering::Lowering;
use crate::nodes::line;
use crate::plan::{Cost, choose, ladder, pieces};

fn check_work(meter: &mut Meter, elements: usize) {
    meter.charge(Operation::Arithmetic, DType::I32, 2 * elements);
}

fn scan_work(meter: &mut Meter, elements: usize) {
    meter.instructions(6 * elements);
}

impl Lowering<'_> {
    /// Even spans of `len` elements, for vertices whose cycles depend on their span and their number.
    fn plan_spans(&self, len: usize, cycles: impl Fn(usize, usize) -> f64) -> Vec<Range<usize>> {
        let sizes = ladder(self.target().tiles.min(len)).map(|tiles| len.div_ceil(tiles).min(self.budget / 8).max(1));
        let (size, _) = choose(sizes.map(|size| {
            (
                size,
                Cost::of(
                    len.div_ceil(size),
                    self.target().tiles,
                    cycles(size, len.div_ceil(size)),
                ),
            )
        }));
        pieces(0..len, size).collect()
    }

    /// Faults on the first element that breaks the rule.
    pub fn check(&mut self, values: Formula, rule: Check, argument: &'static str, ty: &Type) -> Formula {
        let (dtype, line, values) = (values.dtype(), line(ty), self.stored(values));
        let spans = self.plan_spans(ty.elements(), |size, _| {
            self.target().compute_cycles(|meter| check_work(meter, size))
        });
        let fault = move |values: &[u8], nth: usize, position: usize| {
            let (value, number) = with_element!(dtype, T => {
                let value = bytemuck::cast_slice::<u8, T>(values)[nth];
                (value.to_string(), Element::to_f64(value))
            });
            Fault::BadValue {
                argument,
                position,
                value,
                reason: rule.complaint(number),
            }
        };
        let own = self.spans(&values, spans.clone());
        let (size, tiles) = (spans[0].len(), self.tiles(spans.len()));
        let Check::Index {
            limit,
            sorted,
            allows_skip,
        } = rule
        else {
            let mut set = self.program.compute_set("check values", &tiles);
            let own = set.read_bytes(own);
            set.run(move |tile| {
                let values = tile.read(own);
                check_work(tile.meter, values.len() / dtype.size());
                (if rule == Check::True {
                    values.iter().position(|&value| value == 0)
                } else {
                    first_non_finite(dtype, values)
                })
                .map_or(Ok(()), |nth| Err(fault(values, nth, tile.index() * size + nth)))
            });
            return values.into();
        };

        let before = self.spans(
            &values,
            spans
                .iter()
                .map(|span| span.start.saturating_sub(sorted.into())..span.start),
        );
        let mut set = self.program.compute_set("check index", &tiles);
        let (own, before) = (set.read_bytes(own), set.read_bytes(before));
        let (keys, route) = set.own(&self.name, DType::I32, spans.iter().map(Range::len));
        let own_keys = set.write::<i32>(route);
        set.run(move |tile| {
            let (values, keys, first) = (tile.read(own), tile.write(own_keys), tile.index() * size);
            check_work(tile.meter, keys.len());
            let mut broken = to_keys(dtype, values, limit, keys);
            if allows_skip {
                broken = with_element!(dtype, T => {
                    let values = bytemuck::cast_slice::<u8, T>(values);
                    keys.iter_mut().zip(values).for_each(|(key, &value)| *key = Element::to_i64(value) as i32);
                    values.iter().position(|&value| !(-1..limit as i64).contains(&Element::to_i64(value)))
                });
            }
            if sorted {
                let mut previous = [0];
                to_keys(dtype, tile.read(before), limit, &mut previous);
                let keys = &keys[..broken.unwrap_or(keys.len())];
                let falls = |&nth: &usize| {
                    keys[nth] < nth.checked_sub(1).map_or(previous[0], |before| keys[before])
                        && (first + nth) % line > 0
                };
                broken = (0..if is_sorted(keys) { keys.len().min(1) } else { keys.len() })
                    .find(falls)
                    .or(broken);
            }
            broken.map_or(Ok(()), |nth| Err(fault(values, nth, first + nth)))
        });
        keys.into()
    }

    /// Marks where each segment starts, and counts the marks up to each position.
    pub fn ptr_to_index(&mut self, ptr: Formula, ptr_type: &Type, ty: &Type) -> Formula {
        let (entries, len, total, bounds) = (line(ptr_type), line(ty), ty.elements(), ptr.elements);
        let line_start = || {
            Formula::of(Term::Iota, DType::I32, bounds)
                .with(Binary::Div, entries as f64)
                .with(Binary::Mul, len as f64)
        };
        let starts = self.stored_keys(if bounds == entries {
            ptr
        } else {
            ptr.binary(Binary::Add, line_start())
        });
        let by = Grouping {
            axis: 0,
            size: total + 1,
            sorted: true,
            partial: false,
        };
        let marks = self.scatter(Formula::splat(DType::I32, bounds, 1.0), &starts, by, Reduction::Sum);
        let marks = Operand {
            view: Layout::dense(&[total]),
            ..self.contiguous(marks)
        };

        let target = self.target();
        let spans = self.plan_spans(total, |size, vertices| {
            target.exchange_cycles(4 * (size + vertices), 0)
                + target.compute_cycles(|meter| scan_work(meter, size + vertices))
        });
        let (size, tiles, route) = (
            spans[0].len(),
            self.tiles(spans.len()),
            self.spans(&marks, spans.clone()),
        );
        let mut set = self.program.compute_set("count marks", &tiles);
        let own = set.read::<i32>(route.clone());
        let (counts, own_count) = set.own("mark counts", DType::I32, spans.iter().map(|_| 1));
        let own_count = set.write::<i32>(own_count);
        set.run(move |tile| {
            tile.write(own_count)[0] = tile.read(own).iter().sum();
            tile.meter
                .charge(Operation::Accumulate, DType::I32, tile.read(own).len());
            Ok(())
        });

        let mut set = self.program.compute_set("scan counts", &[0]);
        let all = set.update::<i32>(Route::spans(counts, std::iter::once(0..spans.len())));
        set.run(move |tile| {
            let counts = tile.write(all);
            exclusive_scan(counts);
            scan_work(tile.meter, counts.len());
            Ok(())
        });

        let earlier = self.program.shards(counts);
        let mut set = self.program.compute_set("scan marks", &tiles);
        let (own, earlier) = (set.read::<i32>(route), set.read::<i32>(earlier));
        let (index, route) = set.own(&self.name, DType::I32, spans.iter().map(Range::len));
        let own_index = set.write::<i32>(route);
        set.run(move |tile| {
            let (marks, index, first) = (tile.read(own), tile.write(own_index), tile.index() * size);
            let mut seen = tile.read(earlier)[0];
            for line in first / len..=(first + marks.len() - 1) / len {
                let own = (line * len).saturating_sub(first)..marks.len().min((line + 1) * len - first);
                for (segment, mark) in index[own.clone()].iter_mut().zip(&marks[own]) {
                    seen += mark;
                    let last_started = seen - 1 - (line * entries) as i32;
                    *segment = if last_started + 1 < entries as i32 {
                        last_started
                    } else {
                        -1
                    };
                }
            }
            scan_work(tile.meter, marks.len());
            Ok(())
        });
        index.into()
    }
}
