//! The type rules of the graph, checked after tracing and after every pass.

use zellige_data::DType;

use crate::{Check, Error, Graph, Grouping, Node, Op, Result, Type};

impl Graph {
    /// Checks that every node follows its inputs and has the type that its op gives.
    pub fn verify(&self, pass: &'static str) -> Result<()> {
        match self
            .iter()
            .find(|(id, node)| node.inputs.iter().any(|input| input >= id) || !self.well_typed(node))
        {
            Some((id, node)) => Err(Error::InvalidGraph {
                pass,
                node: format!("{id} = {node}"),
            }),
            None => Ok(()),
        }
    }

    fn well_typed(&self, node: &Node) -> bool {
        let inputs: Vec<&Type> = node.inputs.iter().map(|&input| &self[input].ty).collect();
        let ty = &node.ty;
        match (&node.op, &inputs[..]) {
            (&Op::Input(position), []) => self.inputs.get(position) == Some(ty),
            (&Op::State(position), []) => self.states.get(position).is_some_and(|state| state.ty() == ty),
            (Op::Constant(tensor), []) => tensor.ty() == ty,
            (Op::Iota, []) => ty.dtype == DType::I32,
            (Op::Uniform(_), [seed]) => **seed == Type::new(DType::I64, &[]) && ty.dtype == DType::F32,
            (Op::Unary(function), [x]) => *x == ty && function.takes(ty.dtype),
            (Op::Binary(function), [a, b]) => {
                a == b
                    && function.takes(a.dtype)
                    && *ty == Type::new(if function.is_comparison() { DType::Bool } else { a.dtype }, &a.shape)
            }
            (Op::Select, [mask, a, b]) => **mask == Type::new(DType::Bool, &ty.shape) && *a == ty && *b == ty,
            (Op::Cast, [x]) => x.shape == ty.shape,
            (Op::Reshape, [x]) => x.dtype == ty.dtype && x.elements() == ty.elements(),
            (Op::Detach | Op::Check(Check::Finite, _), [x]) => *x == ty,
            (Op::Check(Check::True, _), [x]) => *x == ty && ty.dtype == DType::Bool,
            (Op::Permute(order), [x]) => x.dtype == ty.dtype && order.iter().map(|&axis| &x.shape[axis]).eq(&ty.shape),
            (Op::Expand, [x]) => x.dtype == ty.dtype && stretches(x, ty),
            (&Op::Slice(axis, start, step), [x]) => is_slice(ty, x, axis, start, step),
            (&Op::Unslice(axis, start, step), [x]) => is_slice(x, ty, axis, start, step),
            (&Op::Concat(axis), parts) => {
                parts.iter().all(|part| resized(part, axis, ty.shape[axis]) == *ty)
                    && parts.iter().map(|part| part.shape[axis]).sum::<usize>() == ty.shape[axis]
            }
            (Op::MatMul, [a, b]) => matches!((&a.shape[..], &b.shape[..]), (&[batch, m, k], &[b_batch, b_k, n])
                if (batch, k) == (b_batch, b_k) && ty.shape == [batch, m, n] && [a.dtype, b.dtype] == [ty.dtype; 2]),
            (Op::Convolve(convolution), [a, b]) => ty.dtype.is_float() && convolution.result(a, b).as_ref() == Some(ty),
            (Op::MaxPool(windows), [x]) => {
                *x.shape == [ty.shape[0], windows.places()]
                    && ty.shape[1..] == [windows.count()]
                    && [x.dtype, DType::I32].get(node.result) == Some(&ty.dtype)
            }
            (Op::Unpool(windows), [values, places]) => {
                **values == resized(ty, 1, windows.count())
                    && **places == Type::new(DType::I32, &values.shape)
                    && ty.shape[1..] == [windows.places()]
            }
            (Op::Check(Check::Index { .. }, _), [x]) => x.dtype.is_integer() && *ty == Type::new(DType::I32, &x.shape),
            (Op::PtrToIndex, [ptr]) => ptr.dtype == DType::I32 && ptr.shape.len() == ty.shape.len(),
            (Op::Gather(by), [src, index]) => resized(ty, by.axis, by.size) == **src && groups(by, ty, &[index]),
            (Op::Put, [rows, keys, table]) => {
                *table == ty
                    && matches!((keys.dtype, &keys.shape[..]), (DType::I32, &[count, 1]) if **rows == resized(ty, 0, count))
            }
            (Op::Reduce(_, by) | Op::Arg(_, by), [src, rest @ ..]) if rest.len() <= 2 => {
                let reduced = resized(src, by.axis, by.size);
                let dtype = if matches!(node.op, Op::Arg(..)) {
                    DType::I64
                } else {
                    src.dtype
                };
                *ty == Type::new(dtype, &reduced.shape)
                    && groups(by, src, rest)
                    && rest.get(1).is_none_or(|out| **out == reduced)
            }
            (Op::Softmax(by) | Op::LogSoftmax(by), [src, rest @ ..]) => {
                *src == ty && ty.dtype.is_float() && groups(by, src, rest)
            }
            (&Op::Scan(reduction, axis), [x]) => *x == ty && axis < ty.shape.len() && reduction.takes(ty.dtype),
            (&Op::Sort { axis, .. }, [x]) => {
                axis < x.shape.len() && x.shape == ty.shape && [x.dtype, DType::I64].get(node.result) == Some(&ty.dtype)
            }
            (Op::Fps(clouds, counts), [points, starts]) => {
                points.shape.len() == 2 && starts.shape == [clouds.len()] && ty.shape == [counts.iter().sum::<usize>()]
            }
            (Op::Neighbors(_), [x, y]) => resized(x, 0, ty.shape[0]) == **y,
            (Op::Loop(region), _) => region.takes(&inputs) && region.result_type(node.result).as_ref() == Some(ty),
            (Op::Pinned(step), _) => step.result_type(&inputs, node.result).as_ref() == Some(ty),
            (Op::Custom(_) | Op::Placeholder, _) => true,
            // The wrong number of inputs.
            (
                Op::Input(_)
                | Op::State(_)
                | Op::Constant(_)
                | Op::Iota
                | Op::Uniform(_)
                | Op::Unary(_)
                | Op::Binary(_)
                | Op::Select
                | Op::Cast
                | Op::Reshape
                | Op::Detach
                | Op::Permute(_)
                | Op::Expand
                | Op::Slice(..)
                | Op::Unslice(..)
                | Op::MatMul
                | Op::Convolve(_)
                | Op::MaxPool(_)
                | Op::Unpool(_)
                | Op::Check(..)
                | Op::PtrToIndex
                | Op::Gather(_)
                | Op::Put
                | Op::Reduce(..)
                | Op::Arg(..)
                | Op::Softmax(_)
                | Op::LogSoftmax(_)
                | Op::Scan(..)
                | Op::Sort { .. }
                | Op::Fps(..)
                | Op::Neighbors(_),
                _,
            ) => false,
        }
    }
}

fn resized(ty: &Type, axis: usize, size: usize) -> Type {
    let shape = ty
        .shape
        .iter()
        .enumerate()
        .map(|(a, &old)| if a == axis { size } else { old });
    Type {
        dtype: ty.dtype,
        shape: shape.collect(),
    }
}

fn stretches(from: &Type, to: &Type) -> bool {
    from.shape.len() == to.shape.len()
        && from
            .shape
            .iter()
            .zip(&to.shape)
            .all(|(from, to)| from == to || *from == 1)
}

fn is_slice(part: &Type, whole: &Type, axis: usize, start: usize, step: isize) -> bool {
    let (len, size) = (part.shape[axis], whole.shape[axis]);
    resized(part, axis, size) == *whole
        && (len == 0
            || start < size
                && start
                    .checked_add_signed((len as isize - 1) * step)
                    .is_some_and(|last| last < size))
}

fn groups(by: &Grouping, members: &Type, index: &[&Type]) -> bool {
    by.axis < members.shape.len()
        && index.first().map_or(by.size == 1, |index| {
            index.dtype == DType::I32 && stretches(index, members)
        })
}
