//! Gives a formula's operands their routes, and connects them to a step.

use zellige_data::{AXES, DType, Numerics, Region};
use zellige_kernels::elementwise::{self, Kernel};
use zellige_kernels::narrow;
use zellige_machine::{Band, ComputeSet, Follow, In, Route};

use super::{Evaluator, Instruction, Step};
use crate::builder::{Builder, Site};
use crate::formula::domain::Shaped;
use crate::formula::inputs::{Lookups, TablePattern, key_pattern, pattern_of, seed_pattern};
use crate::formula::{Action, Formula, Function, Keys, StoredKeys};

/// Where a term's elements come from, before its step exists.
#[derive(Clone)]
enum Source {
    Operand {
        route: Route,
        repeats: [bool; AXES],
        keys: Option<(StoredKeys, Route)>,
        band: Option<Band>,
    },
    Splat(u64),
    Positions {
        region: Region,
        random: Option<(Route, u64)>,
    },
    Kernel(Kernel, Vec<usize>),
}

/// A formula whose operands have routes.
#[derive(Clone)]
pub struct Routed {
    terms: Vec<(Source, DType)>,
    shape: [usize; AXES],
    lookups: Lookups,
}

impl Routed {
    /// Under [`Lookups::Stored`], those must have been carried out.
    pub fn new(builder: &mut Builder<'_>, shaped: &Shaped, lookups: Lookups, site: &Site) -> Self {
        let Shaped { formula, shape } = shaped;
        let mut terms = Vec::new();
        for term in &formula.terms {
            let source = match &term.action {
                Action::Load(operand) => {
                    let mut keys = None;
                    let (route, pattern) = match &operand.lookup {
                        None => {
                            let pattern = pattern_of(&operand.view, *shape);
                            (builder.route(operand.var, pattern, site), pattern)
                        }
                        Some(lookup) => {
                            let table = TablePattern::of(operand, lookup.width, *shape);
                            builder.spread(operand.var, lookup.width);
                            let picked = Route::pattern(operand.var, table.pattern).among(table.rows);
                            let route = match &lookup.keys {
                                Keys::Listed(rows) => picked.listed(rows.clone()),
                                &Keys::Stored(own) => {
                                    keys = Some((own, builder.route(own.var, key_pattern(own), site)));
                                    match lookup.band.clone() {
                                        _ if lookups == Lookups::Indexed => picked,
                                        Some(band) => picked.near(band),
                                        None => Route::pattern(operand.var, table.whole()),
                                    }
                                }
                            };
                            (route, table.pattern)
                        }
                    };
                    Source::Operand {
                        route,
                        repeats: pattern.follows.map(|follow| follow == Follow::Whole(1)),
                        keys,
                        band: operand.band().cloned(),
                    }
                }
                &Action::Splat(word) => Source::Splat(word),
                Action::Positions(layout, random) => {
                    let pattern = pattern_of(layout, *shape);
                    let random =
                        random.map(|random| (builder.route(random.seed, seed_pattern(random), site), random.stream));
                    Source::Positions {
                        region: Region {
                            offset: pattern.offset,
                            shape: *shape,
                            strides: pattern.strides,
                        },
                        random,
                    }
                }
                Action::Apply(function, uses) => applied(builder, formula, *function, uses, term.dtype),
            };
            terms.push((source, term.dtype));
        }
        Self {
            terms,
            shape: *shape,
            lookups,
        }
    }

    /// Whether an exchange alone can bring the elements.
    pub fn is_exchange(&self) -> bool {
        let [(Source::Operand { repeats, keys, .. }, _)] = &self.terms[..] else {
            return false;
        };
        (0..AXES).all(|axis| !repeats[axis] || self.shape[axis] == 1)
            && (keys.is_none() || self.lookups == Lookups::Indexed)
    }

    /// Has that exchange put them at `to`.
    pub fn fetch(mut self, set: &mut ComputeSet<'_>, to: Route) {
        let Some((Source::Operand { route, keys, .. }, _)) = self.terms.pop() else {
            unreachable!("the formula is one operand")
        };
        let from = match keys {
            Some((_, keys)) => route.indexed(set.read::<i32>(keys).table()),
            None => route,
        };
        set.fetch(from, to);
    }

    pub fn connect(self, set: &mut ComputeSet<'_>) -> Evaluator {
        let mut tables: Vec<(StoredKeys, In<i32>)> = Vec::new();
        let mut connect = |(source, dtype): (Source, DType)| {
            let step = match source {
                Source::Operand {
                    mut route,
                    repeats,
                    keys,
                    band,
                } => {
                    let mut keys = keys.map(|(own, keys)| {
                        let known = tables.iter().find(|(other, _)| *other == own).map(|&(_, port)| port);
                        known.unwrap_or_else(|| {
                            tables.push((own, set.read(keys)));
                            tables[tables.len() - 1].1
                        })
                    });
                    if let Some(table) = keys.take_if(|_| self.lookups == Lookups::Indexed) {
                        route = route.indexed(table.table());
                    }
                    Step::Load {
                        port: set.view(route),
                        repeats,
                        keys,
                        band,
                    }
                }
                Source::Splat(word) => Step::Splat(word),
                Source::Positions { region, random } => Step::Positions {
                    region,
                    random: random.map(|(seed, stream)| (set.read_bytes(seed), stream)),
                },
                Source::Kernel(kernel, uses) => Step::Kernel(kernel, uses),
            };
            Instruction {
                step,
                size: dtype.size(),
            }
        };
        Evaluator {
            instructions: self.terms.into_iter().map(&mut connect).collect(),
            shape: self.shape,
        }
    }
}

fn applied(builder: &Builder<'_>, formula: &Formula, function: Function, uses: &[usize], to: DType) -> Source {
    let from = formula.terms[uses[0]].dtype;
    Source::Kernel(
        kernel(function, [from, to], uses.len(), builder.numerics()),
        uses.to_vec(),
    )
}

fn kernel(function: Function, [from, to]: [DType; 2], arguments: usize, numerics: Numerics) -> Kernel {
    match function {
        Function::Unary(function) => elementwise::unary(function, from),
        Function::Binary(function) => elementwise::binary(function, from),
        Function::Select => elementwise::select(to),
        Function::Cast if to == DType::F16 => narrow::kernel(numerics.overflow, arguments > 1),
        Function::Cast => elementwise::cast(from, to),
    }
}
