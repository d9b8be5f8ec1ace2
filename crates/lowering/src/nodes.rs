//! The formula of each kind of node.

use zellige_data::{Binary, DType, Layout, Reduction};
use zellige_graph::{Grouping, Node, NodeId, Op, Type};
use zellige_kernels::softmax::Softmax;
use zellige_kernels::summary::{Statistic, Summary};
use zellige_machine::Operation;

use crate::formula::{Formula, Function, Keys, Operand, Term};
use crate::lowering::Lowering;
use crate::{Error, Plan};

impl Lowering<'_> {
    pub fn node(&mut self, node: &Node, inputs: Vec<Formula>) -> Result<Formula, Error> {
        let (ty, elements) = (&node.ty, node.ty.elements());
        let input_type = |position: usize| &self.graph[node.inputs[position]].ty;
        let (first_type, second_type) = (
            node.inputs.first().map(|_| input_type(0)),
            node.inputs.get(1).map(|_| input_type(1)),
        );
        let first_type = first_type.unwrap_or(ty);
        if elements == 0 {
            return Ok(Formula::splat(ty.dtype, 0, 0.0));
        }
        let mut inputs = inputs.into_iter();
        let mut next = || inputs.next().expect("the graph is verified");
        Ok(match node.op {
            Op::Input(position) => self.inputs[position].into(),
            Op::State(position) => self.states[position].into(),
            Op::Constant(ref tensor) if elements == 1 => Formula::splat_bytes(ty.dtype, 1, tensor.buffer()),
            Op::Constant(ref tensor) => {
                let var = self.program.constant(&self.name, ty.dtype, tensor.buffer().clone());
                self.protected.insert(var);
                var.into()
            }
            Op::Iota => Formula::of(Term::Iota, ty.dtype, elements),
            Op::Uniform(stream) => {
                let seed = self.view(next(), &Op::Expand, &[1], &[elements]);
                Formula::apply(
                    Function::Uniform(stream),
                    ty.dtype,
                    vec![seed],
                    Some((Operation::Random, ty.dtype)),
                )
            }
            Op::Unary(function) => next().unary(function),
            Op::Binary(function) => next().binary(function, next()),
            Op::Select => {
                let mask = next();
                next().select(mask, next())
            }
            Op::Cast => next().cast(ty.dtype),
            Op::Reshape | Op::Detach => next(),
            Op::Permute(_) | Op::Expand | Op::Slice(..) => self.view(next(), &node.op, &first_type.shape, &ty.shape),
            Op::Unslice(axis, start, step) => {
                let whole = self.compute(Formula::splat(ty.dtype, elements, 0.0), None);
                self.send(
                    next(),
                    *whole,
                    &Layout::dense(&ty.shape).sliced(axis, start, step, first_type.shape[axis]),
                );
                Operand::whole(whole).into()
            }
            Op::Concat(axis) => self.concat(node, axis, inputs),
            Op::MatMul => self.matmul([next(), next()], &first_type.shape, ty),
            Op::Check(rule, argument) => self.check(next(), rule, argument, ty),
            Op::PtrToIndex => self.ptr_to_index(next(), first_type, ty),
            Op::Gather(_) => {
                let (src, keys) = (next(), self.keys(node.inputs[1], next()));
                self.gather(src, &keys, ty.shape[1])
            }
            Op::Reduce(reduction, _) if first_type.elements() == 0 => {
                Formula::splat(ty.dtype, elements, reduction.empty_value())
            }
            Op::Reduce(reduction, by) if second_type.is_some() => {
                let (src, keys) = (next(), self.keys(node.inputs[1], next()));
                self.scatter(src, &keys, by, reduction)
            }
            Op::Reduce(reduction, by) => {
                let summary = Summary {
                    statistic: Statistic::Reduced(reduction),
                    dtype: ty.dtype,
                };
                self.reduce_axis(next(), first_type.around(by.axis), summary)[0].into()
            }
            Op::Softmax(by) | Op::LogSoftmax(by) => {
                let (src, kernel) = (
                    next(),
                    Softmax {
                        dtype: ty.dtype,
                        is_log: matches!(node.op, Op::LogSoftmax(_)),
                    },
                );
                match inputs.next().map(|index| self.keys(node.inputs[1], index)) {
                    Some(_) if by.size == 0 => Formula::splat(ty.dtype, elements, 0.0),
                    Some(keys) => self.softmax_segments(src, &keys, by, kernel).into(),
                    None => self.softmax_axis(src, ty.around(by.axis), kernel),
                }
            }
            Op::Fps(ref clouds, ref counts) => self.fps([next(), next()], first_type.shape[1], clouds, counts).into(),
            Op::Neighbors(ref search) => self.neighbors([next(), next()], first_type.shape[1], search, ty).into(),
            Op::Custom(ref op) => self.custom(op, node, inputs)?.into(),
            Op::Sort { .. } | Op::Scan(..) => {
                let (op, reason) = (node.op.to_string(), "it has no tile program".into());
                return Err(zellige_graph::Error::BadArgument { op, reason }.into());
            }
            Op::Arg(..) => unreachable!("the passes write arg in terms of reductions"),
        })
    }

    /// A rearrangement of a formula whose shape is `from`.
    pub fn view(&mut self, formula: Formula, op: &Op, from: &[usize], to: &[usize]) -> Formula {
        if formula.is_splat() {
            return Formula {
                elements: to.iter().product(),
                owner: None,
                ..formula
            };
        }
        let mut operand = self.stored(formula);
        if operand.view.reshaped(from).is_none() {
            operand = self.contiguous(operand.into());
        }
        let view = operand
            .view
            .reshaped(from)
            .and_then(|view| op.view(&view, to))
            .expect("any view can be taken of a contiguous tensor");
        Operand { view, ..operand }.into()
    }

    fn concat(&mut self, node: &Node, axis: usize, parts: impl Iterator<Item = Formula>) -> Formula {
        let (whole, mut start) = (self.program.variable(&self.name, node.ty.dtype, node.ty.elements()), 0);
        self.map_if_unmapped(whole);
        for (part, &id) in parts.zip(&node.inputs) {
            let len = self.graph[id].ty.shape[axis];
            self.send(part, whole, &Layout::dense(&node.ty.shape).sliced(axis, start, 1, len));
            start += len;
        }
        whole.into()
    }

    fn keys(&mut self, id: NodeId, index: Formula) -> Keys {
        let Op::Constant(tensor) = &self.graph[id].op else {
            return self.stored_keys(index);
        };
        if !self.listed.iter().any(|(known, _)| *known == id) {
            self.listed
                .push((id, Keys::Listed(tensor.buffer().elements::<i32>().into())));
        }
        self.listed
            .iter()
            .find(|(known, _)| *known == id)
            .map(|(_, keys)| keys.clone())
            .expect("it was just added")
    }

    pub fn stored_keys(&mut self, index: Formula) -> Keys {
        let Operand { var, view, .. } = self.contiguous(index);
        Keys::Stored {
            var,
            offset: view.offset,
            stride: 1,
            rows: view.len(),
        }
    }

    /// Whether each row can go straight to the tile that wants it. If not, every key must visit many tiles.
    fn routes_rows(&self, keys: &Keys) -> bool {
        self.settings.plan == Plan::Best && (self.target().is_indexed() || matches!(keys, Keys::Listed(_)))
    }

    pub fn gather(&mut self, src: Formula, keys: &Keys, width: usize) -> Formula {
        if src.elements == 0 {
            return Formula::splat(src.dtype(), keys.rows() * width, 0.0);
        }
        if !self.routes_rows(keys) {
            return self.split_gather(src, keys, width).into();
        }
        let operand = Operand {
            lookup: Some((keys.clone(), width)),
            ..self.stored(src)
        };
        self.with_plain_rows(operand, width).into()
    }

    /// An indexed exchange takes rows of a plain matrix, so any other view is stored first.
    pub fn with_plain_rows(&mut self, operand: Operand, width: usize) -> Operand {
        let is_indexed = matches!(operand.lookup, Some((Keys::Stored { .. }, _)));
        // Blocks narrower than the row may keep repeats that a whole row drops, so those views are stored too.
        let narrowed = operand.narrowed(width, if width > self.budget / 64 { 1 } else { width });
        if !is_indexed || narrowed.view.is_contiguous() {
            return operand;
        }
        Operand {
            lookup: operand.lookup.clone(),
            ..self.contiguous(
                Operand {
                    lookup: None,
                    ..operand
                }
                .into(),
            )
        }
    }

    pub fn scatter(&mut self, src: Formula, keys: &Keys, by: Grouping, reduction: Reduction) -> Formula {
        let summary = Summary {
            statistic: Statistic::Reduced(reduction),
            dtype: src.dtype(),
        };
        if self.routes_rows(keys) || summary.planes() > 1 && reduction != Reduction::Mul {
            return Operand::whole(self.reduce_segments(src, keys, by, reduction)).into();
        }
        let width = src.elements / keys.rows();
        let zeros = (summary.planes() > 1).then(|| {
            // As in the fused state: a zero stands, unless a member is not finite.
            let one = Formula::splat(summary.dtype, src.elements, 1.0);
            self.scatter(
                one.select(src.clone().with(Binary::Eq, 0.0), src.clone().with(Binary::Mul, 0.0)),
                keys,
                by,
                Reduction::Sum,
            )
        });
        let reduced: Formula = self.split_scatter(src, keys, by.size, summary).into();
        if let Some(zeros) = zeros {
            return reduced.or_zero(
                Formula::splat(summary.dtype, zeros.elements, 0.0)
                    .binary(Binary::Lt, zeros)
                    .with(Binary::Eq, 0.0),
            );
        }
        if !matches!(reduction, Reduction::Min | Reduction::Max) {
            return reduced;
        }
        let counts = self.scatter(Formula::splat(DType::I32, keys.rows(), 1.0), keys, by, Reduction::Sum);
        reduced.or_zero(self.view(
            counts.with(Binary::Ne, 0.0),
            &Op::Expand,
            &[by.size, 1],
            &[by.size, width],
        ))
    }
}
/// The size of a type's last axis, or 1.
pub fn line(ty: &Type) -> usize {
    ty.shape.last().copied().unwrap_or(1)
}
