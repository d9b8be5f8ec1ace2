//! The formula of each kind of node.

use std::rc::Rc;

use zellige_data::{Layout, Operation, Reduction};
use zellige_graph::{Grouping, Node, NodeId, Op, Type};
use zellige_kernels::scan::Scan;
use zellige_kernels::softmax::Softmax;
use zellige_machine::Var;

use super::{Value, Walk};
use crate::Error;
use crate::builder::Builder;
use crate::formula::{Action, Formula, Keys, Random, StoredKeys, word_of};
use crate::ops::elementwise::{contiguous, rearrange, stored_keys, whole};
use crate::ops::index::{self, Bounds, Index, Source};
use crate::ops::reducer::summary_of;
use crate::ops::segments::Wanted;
use crate::ops::split::put::Put;
use crate::ops::windows::convolve::Convolve;
use crate::ops::windows::pool::{self, Pool};
use crate::ops::{custom, dense, pinned, points};

/// The size of a type's last axis, or 1.
fn line(ty: &Type) -> usize {
    ty.shape.last().copied().unwrap_or(1)
}

impl Walk<'_, '_> {
    pub(super) fn node(&mut self, id: NodeId, node: &Node) -> Result<Value, Error> {
        let graph = self.graph;
        if let Some(way) = graph.move_of(node) {
            return Ok(self.moved(way, node.inputs[0]));
        }
        let first = node
            .inputs
            .first()
            .map(|&input| (&graph[input], &self.values[input.index()]));
        Ok(match (&node.op, first) {
            _ if node.ty.elements() == 0 => Value::Formula(Formula::splat(node.ty.dtype, 0, 0.0)),
            (Op::PtrToIndex, Some((ptr, _))) => {
                let entries = self.formula(node.inputs[0]);
                let entries = stored_keys(self.builder, entries);
                Value::Bounds(Bounds {
                    entries,
                    lines: entries.rows / line(&ptr.ty),
                    len: line(&node.ty),
                })
            }
            (Op::Reshape | Op::Detach, Some((_, Some(bounds @ Value::Bounds(_))))) => bounds.clone(),
            (Op::Reduce(..), Some((src, _))) if self.readers.is_only_spread(id) && src.ty.elements() > 0 => {
                Value::Members(self.formula(node.inputs[0]))
            }
            (&Op::Gather(by), Some((_, Some(Value::Members(_))))) => {
                let members = self.formula(node.inputs[0]);
                Value::Formula(self.on_segments(members, node.inputs[1], by, Wanted::Totals))
            }
            _ => Value::Formula(self.formula_of(node)?),
        })
    }

    fn formula_of(&mut self, node: &Node) -> Result<Formula, Error> {
        let call = (node.op.clone(), node.inputs.clone());
        if let Some(results) = node.op.has_siblings().then(|| self.siblings.get(&call)).flatten() {
            return Ok(results[node.result].clone());
        }
        let operands = if node.index().is_some() {
            &node.inputs[..1]
        } else {
            &node.inputs[..]
        };
        let operands: Vec<Formula> = operands.iter().map(|&input| self.formula(input)).collect();
        let types: Vec<&Type> = node.inputs.iter().map(|&input| &self.graph[input].ty).collect();
        let builder = &mut *self.builder;
        let results = match (&node.op, node.index()) {
            (_, Some((index, by))) => return Ok(self.indexed(node, only(operands), index, by)),
            (&Op::Input(position), _) => return Ok(self.scope.inputs[position].clone()),
            (&Op::State(position), _) => return Ok(self.scope.states[position].into()),
            (Op::Put, _) => vec![self.put(node, operands).into()],
            (Op::Loop(region), _) => self.repeat(region, operands)?,
            (Op::Pinned(step), _) => {
                pinned::lower(builder, step, &self.graph.origins[node.origin], operands, &node.ty)?
            }
            (Op::Custom(op), _) => {
                let inputs = operands.into_iter().zip(types.into_iter().cloned());
                vec![custom::lower(builder, op, inputs.collect(), &node.ty)?.into()]
            }
            (&Op::Sort { axis, descending }, _) => {
                dense::sort(builder, only(operands), node.ty.around(axis).into(), descending).into()
            }
            (Op::MaxPool(windows) | Op::Unpool(windows), _) => {
                let asks_for_places =
                    |other: &Node| other.result == 1 && (&other.op, &other.inputs) == (&call.0, &call.1);
                let wanted = match node.op {
                    Op::Unpool(_) => pool::Wanted::Unpooled,
                    _ if self.graph.nodes.iter().any(asks_for_places) => pool::Wanted::MaximaAndPlaces,
                    _ => pool::Wanted::Maxima,
                };
                let job = Pool {
                    wanted,
                    windows: **windows,
                    operands,
                };
                builder.chip().repertoire.pool(builder, job)
            }
            _ => vec![plain(builder, node, operands, &types)],
        };
        let result = results[node.result].clone();
        if node.op.has_siblings() {
            self.siblings.insert(call, results);
        }
        Ok(result)
    }

    fn put(&mut self, node: &Node, operands: Vec<Formula>) -> Var {
        let [rows, keys, table] = operands.try_into().expect("the graph is verified");
        let (rows, keys) = (whole(self.builder, rows), stored_keys(self.builder, keys));
        let table = whole(self.builder, table);
        let reads_table = |id: &NodeId| match &self.values[id.index()] {
            Some(Value::Formula(formula) | Value::Members(formula)) => formula.operands().any(|own| own.var == table),
            Some(Value::Bounds(_) | Value::Away { .. }) | None => false,
        };
        // Its own operands are spent now, unless a later node uses them too.
        let is_spent = |id: &NodeId| node.inputs.contains(id) && self.uses_left[id.index()] == 1;
        let mut readers = self.graph.iter().map(|(id, _)| id).filter(reads_table);
        let job = Put {
            table,
            rows,
            keys,
            is_last_reader: readers.all(|id| is_spent(&id)),
        };
        job.lower(self.builder)
    }

    fn indexed(&mut self, node: &Node, src: Formula, index: NodeId, by: Grouping) -> Formula {
        let (dtype, elements) = (node.ty.dtype, node.ty.elements());
        match node.op {
            Op::Gather(_) => {
                let keys = self.index(index, by).keys(self.builder);
                let rows = rearrange::look_up(self.builder, src, &keys, node.ty.shape[1]);
                rows.operands().for_each(|lookup| self.builder.forget_gathered(lookup));
                rows
            }
            Op::Reduce(reduction, _) if src.elements == 0 => Formula::splat(dtype, elements, reduction.empty_value()),
            Op::Reduce(reduction, _) => self.on_segments(src, index, by, Wanted::Reduced(reduction)),
            _ if by.size == 0 => Formula::splat(dtype, elements, 0.0),
            _ => {
                let is_log = matches!(node.op, Op::LogSoftmax(_));
                self.on_segments(src, index, by, Wanted::Softmax { is_log })
            }
        }
    }

    fn on_segments(&mut self, src: Formula, index: NodeId, by: Grouping, wanted: Wanted) -> Formula {
        let index = self.index(index, by);
        self.builder
            .chip()
            .repertoire
            .on_segments(self.builder, src, &index, wanted)
    }

    /// The keys, checked against what the sample suggests of them, and whether they are then known to be sorted.
    fn guess_at(&mut self, id: NodeId, keys: StoredKeys, by: Grouping) -> (StoredKeys, bool) {
        let key = (self.scope.phases.current.stage, id, by.size);
        *self.guessed.entry(key).or_insert_with(|| {
            let guess = self.sampler.as_mut().and_then(|sampler| sampler.guess(id, by.size));
            let mut guess = guess.unwrap_or_default();
            // An index that may skip rows will sooner or later do so.
            guess.is_sorted &= !by.sorted && !by.partial && self.readers.reductions(id) > 0;
            match guess.is_nothing() {
                true => (keys, false),
                false => (guess.guard(self.builder, keys), guess.is_sorted),
            }
        })
    }

    fn index(&mut self, id: NodeId, mut by: Grouping) -> Rc<Index> {
        let key = (self.scope.phases.current.stage, id, by);
        if let Some(known) = self.indices.get(&key) {
            return known.clone();
        }
        let source = match (&self.graph[id].op, &self.values[id.index()]) {
            (Op::Constant(tensor), _) => Source::Keys(Keys::Listed(tensor.buffer().elements::<i32>().into())),
            (_, &Some(Value::Bounds(bounds))) if bounds.lines == 1 && by.sorted => Source::Bounds(bounds),
            _ => {
                let keys = self.formula(id);
                let keys = stored_keys(self.builder, keys);
                self.values[id.index()] = Some(Value::Formula(crate::formula::Operand::from(keys).into()));
                let (keys, is_sorted) = self.guess_at(id, keys, by);
                if is_sorted {
                    (by.sorted, by.partial) = (true, false);
                }
                Source::Keys(Keys::Stored(keys))
            }
        };
        // Rows in no segment may lie between the lines of an index that is sorted within each.
        let is_one_stretch = !by.partial || matches!(source, Source::Bounds(_));
        let index = Rc::new(Index::new(
            source,
            Grouping {
                sorted: by.sorted && is_one_stretch,
                ..by
            },
            self.readers.reductions(id),
        ));
        self.indices.insert(key, index.clone());
        index
    }
}

fn only(operands: Vec<Formula>) -> Formula {
    operands.into_iter().next().expect("the graph is verified")
}

/// An op with one result, no index, and no need of the walk.
fn plain(builder: &mut Builder<'_>, node: &Node, operands: Vec<Formula>, types: &[&Type]) -> Formula {
    let ty = &node.ty;
    let (dtype, elements, first) = (ty.dtype, ty.elements(), types.first().copied().unwrap_or(ty));
    let mut operands = operands.into_iter();
    let mut next = || operands.next().expect("the graph is verified");
    match node.op {
        Op::Constant(ref tensor) if elements == 1 => Formula::of(Action::Splat(word_of(tensor.buffer())), dtype, 1),
        Op::Constant(ref tensor) => builder.tensor(tensor).into(),
        Op::Placeholder => Formula::splat(dtype, elements, 0.0),
        Op::Iota => Formula::iota(elements),
        Op::Uniform(stream) => {
            let seed = contiguous(builder, next());
            let random = Random {
                seed: seed.var,
                offset: seed.view.offset,
                stream,
            };
            Formula::random(random, elements).priced(&[Operation::Random], dtype)
        }
        Op::Unary(function) => next().unary(function),
        Op::Binary(function) => next().binary(function, next()),
        Op::Select => {
            let mask = next();
            next().select(mask, next())
        }
        Op::Cast => next().cast(dtype),
        Op::Reshape | Op::Detach => next(),
        Op::Permute(_) | Op::Expand | Op::Slice(..) => {
            rearrange::view(builder, next(), &node.op, &first.shape, &ty.shape)
        }
        Op::Unslice(axis, start, step) => {
            let positions = Layout::dense(&ty.shape).sliced(axis, start, step, first.shape[axis]);
            rearrange::unslice(builder, next(), ty, positions).into()
        }
        Op::Concat(axis) => rearrange::concat(
            builder,
            operands.zip(types.iter().map(|part| part.shape[axis])),
            axis,
            ty,
        )
        .into(),
        Op::MatMul if first.shape[2] == 0 => Formula::splat(dtype, elements, 0.0),
        Op::MatMul => {
            let sizes = [ty.shape[0], ty.shape[1], first.shape[2], ty.shape[2]];
            builder.chip().repertoire.matmul(builder, [next(), next()], sizes)
        }
        Op::Convolve(_) if types.iter().any(|operand| operand.elements() == 0) => Formula::splat(dtype, elements, 0.0),
        Op::Convolve(ref op) => {
            let job = Convolve {
                op: **op,
                operands: [next(), next()],
                shapes: [0, 1].map(|nth| types[nth].shape.clone()),
                elements,
            };
            builder.chip().repertoire.convolve(builder, job)
        }
        Op::MaxPool(_) | Op::Unpool(_) | Op::Put => unreachable!("the walk takes {}", node.op),
        Op::Check(rule, argument) => index::check(builder, next(), rule, argument, line(ty)),
        Op::Reduce(..) | Op::Softmax(_) | Op::LogSoftmax(_) | Op::Scan(..) => {
            along_axis(builder, &node.op, next(), first)
        }
        Op::Fps(ref clouds, ref counts) => {
            points::fps(builder, [next(), next()], first.shape[1], clouds, counts).into()
        }
        Op::Neighbors(ref search) => points::neighbors(builder, [next(), next()], first.shape[1], search, ty.shape[1]),
        Op::Input(_) | Op::State(_) | Op::Gather(_) | Op::Sort { .. } | Op::Loop(_) | Op::Pinned(_) | Op::Custom(_) => {
            unreachable!("the walk takes {}", node.op)
        }
        Op::PtrToIndex => unreachable!("bounds have no formula until one is needed"),
        Op::Arg(..) => unreachable!("the passes write arg in terms of reductions"),
    }
}

/// An op along a whole axis of `src`, whose type is `ty`.
fn along_axis(builder: &mut Builder<'_>, op: &Op, src: Formula, ty: &Type) -> Formula {
    let dtype = ty.dtype;
    match *op {
        Op::Reduce(reduction, by) => match (reduction, ty.around(by.axis)) {
            (_, [outer, 0, inner]) => Formula::splat(dtype, outer * inner, reduction.empty_value()),
            (Reduction::Sum | Reduction::Mean | Reduction::Mul | Reduction::Min | Reduction::Max, [_, 1, _]) => src,
            (_, axis) => dense::reduce(builder, src, axis.into(), summary_of(reduction, dtype))[0].into(),
        },
        Op::Softmax(by) | Op::LogSoftmax(by) => {
            let is_log = matches!(op, Op::LogSoftmax(_));
            dense::softmax(builder, src, ty.around(by.axis).into(), Softmax { dtype, is_log })
        }
        Op::Scan(reduction, axis) => {
            let scan = Scan {
                reduction,
                dtype,
                is_inclusive: true,
            };
            dense::scan(builder, src, ty.around(axis).into(), scan).into()
        }
        _ => unreachable!("{op} has no axis"),
    }
}
