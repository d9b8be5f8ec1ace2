//! The formula of each kind of node.

use std::rc::Rc;

use zellige_data::{Layout, Operation, Reduction};
use zellige_graph::{Grouping, Node, NodeId, Op, Type};
use zellige_kernels::scan::Scan;
use zellige_kernels::softmax::Softmax;

use super::{Value, Walk};
use crate::Error;
use crate::formula::{Action, Formula, Keys, Random, word_of};
use crate::ops::elementwise::{contiguous, rearrange, stored_keys};
use crate::ops::index::{self, Bounds, Index, Source};
use crate::ops::reducer::summary_of;
use crate::ops::segments::{Wanted, on_segments};
use crate::ops::{custom, dense, matmul, points};

/// The size of a type's last axis, or 1.
fn line(ty: &Type) -> usize {
    ty.shape.last().copied().unwrap_or(1)
}

impl Walk<'_, '_> {
    pub(super) fn node(&mut self, id: NodeId, node: &Node) -> Result<Value, Error> {
        let graph = self.graph;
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
        let graph = self.graph;
        let ty = &node.ty;
        let elements = ty.elements();
        let first_type = node.inputs.first().map_or(ty, |&input| &graph[input].ty);
        let has_index = matches!(
            node.op,
            Op::Gather(_) | Op::Reduce(..) | Op::Softmax(_) | Op::LogSoftmax(_)
        ) && node.inputs.len() > 1;
        let operands = if has_index { &node.inputs[..1] } else { &node.inputs[..] };
        let mut inputs = operands
            .iter()
            .map(|&input| self.formula(input))
            .collect::<Vec<_>>()
            .into_iter();
        let mut next = || inputs.next().expect("the graph is verified");
        let builder = &mut *self.builder;
        Ok(match node.op {
            Op::Input(position) => self.inputs[position].into(),
            Op::State(position) => self.states[position].into(),
            Op::Constant(ref tensor) if elements == 1 => {
                Formula::of(Action::Splat(word_of(tensor.buffer())), ty.dtype, 1)
            }
            Op::Constant(ref tensor) => {
                let name = builder.name();
                builder
                    .program()
                    .constant(&name, ty.dtype, tensor.buffer().clone())
                    .into()
            }
            Op::Iota => Formula::iota(elements),
            Op::Uniform(stream) => {
                let seed = contiguous(builder, next());
                Formula::random(
                    Random {
                        seed: seed.var,
                        offset: seed.view.offset,
                        stream,
                    },
                    elements,
                )
                .priced(&[Operation::Random], ty.dtype)
            }
            Op::Unary(function) => next().unary(function),
            Op::Binary(function) => next().binary(function, next()),
            Op::Select => {
                let mask = next();
                next().select(mask, next())
            }
            Op::Cast => next().cast(ty.dtype),
            Op::Reshape | Op::Detach => next(),
            Op::Permute(_) | Op::Expand | Op::Slice(..) => {
                rearrange::view(builder, next(), &node.op, &first_type.shape, &ty.shape)
            }
            Op::Unslice(axis, start, step) => {
                let positions = Layout::dense(&ty.shape).sliced(axis, start, step, first_type.shape[axis]);
                rearrange::unslice(builder, next(), ty, positions).into()
            }
            Op::Concat(axis) => {
                let sizes = node.inputs.iter().map(|&input| graph[input].ty.shape[axis]);
                rearrange::concat(builder, inputs.zip(sizes), axis, ty).into()
            }
            Op::MatMul => matmul::matmul(
                builder,
                [next(), next()],
                [ty.shape[0], ty.shape[1], first_type.shape[2], ty.shape[2]],
            ),
            Op::Check(rule, argument) => index::check(builder, next(), rule, argument, line(ty)),
            Op::Gather(by) => {
                let keys = self.index(node.inputs[1], by).keys(self.builder);
                let rows = rearrange::look_up(self.builder, next(), &keys, ty.shape[1]);
                rows.operands().for_each(|lookup| self.builder.forget_gathered(lookup));
                rows
            }
            Op::Reduce(reduction, _) if first_type.elements() == 0 => {
                Formula::splat(ty.dtype, elements, reduction.empty_value())
            }
            Op::Reduce(reduction, by) if has_index => {
                self.on_segments(next(), node.inputs[1], by, Wanted::Reduced(reduction))
            }
            Op::Reduce(Reduction::Sum | Reduction::Mean | Reduction::Mul | Reduction::Min | Reduction::Max, by)
                if first_type.shape[by.axis] == 1 =>
            {
                next()
            }
            Op::Reduce(reduction, by) => dense::reduce(
                builder,
                next(),
                first_type.around(by.axis).into(),
                summary_of(reduction, ty.dtype),
            )[0]
            .into(),
            Op::Softmax(by) | Op::LogSoftmax(by) => {
                let is_log = matches!(node.op, Op::LogSoftmax(_));
                match node.inputs.get(1) {
                    Some(_) if by.size == 0 => Formula::splat(ty.dtype, elements, 0.0),
                    Some(&index) => self.on_segments(next(), index, by, Wanted::Softmax { is_log }),
                    None => dense::softmax(
                        builder,
                        next(),
                        ty.around(by.axis).into(),
                        Softmax {
                            dtype: ty.dtype,
                            is_log,
                        },
                    ),
                }
            }
            Op::Scan(reduction, axis) => dense::scan(
                builder,
                next(),
                ty.around(axis).into(),
                Scan {
                    reduction,
                    dtype: ty.dtype,
                    is_inclusive: true,
                },
            )
            .into(),
            Op::Sort { axis, descending } => {
                let results = self.siblings.entry((node.op.clone(), node.inputs.clone()));
                results.or_insert_with(|| dense::sort(builder, next(), ty.around(axis).into(), descending).into())
                    [node.result]
                    .clone()
            }
            Op::Fps(ref clouds, ref counts) => {
                points::fps(builder, [next(), next()], first_type.shape[1], clouds, counts).into()
            }
            Op::Neighbors(ref search) => {
                points::neighbors(builder, [next(), next()], first_type.shape[1], search, ty.shape[1])
            }
            Op::Custom(ref op) => {
                let types = node.inputs.iter().map(|&input| graph[input].ty.clone());
                custom::lower(builder, op, inputs.zip(types).collect(), ty)?.into()
            }
            Op::PtrToIndex => unreachable!("bounds have no formula until one is needed"),
            Op::Arg(..) => unreachable!("the passes write arg in terms of reductions"),
        })
    }

    fn on_segments(&mut self, src: Formula, index: NodeId, by: Grouping, wanted: Wanted) -> Formula {
        let index = self.index(index, by);
        on_segments(self.builder, src, &index, wanted)
    }

    fn index(&mut self, id: NodeId, by: Grouping) -> Rc<Index> {
        let key = (self.phases.current.stage, id, by);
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
