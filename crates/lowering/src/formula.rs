//! Tensors that have not been computed yet.

use std::rc::Rc;
use std::sync::Arc;

use zellige_data::{Binary, DType, Element, Layout, Unary, with_element};
use zellige_machine::{Operation, Var};

use crate::plan::gcd;

/// One key for each row.
#[derive(Clone, Debug)]
pub enum Keys {
    /// Known at compile time.
    Listed(Arc<[i32]>),
    /// `stride` words for each row, from `offset` on. In a (position, key) pair, lookups take the position.
    Stored {
        var: Rc<Var>,
        offset: usize,
        stride: usize,
        rows: usize,
    },
}

impl Keys {
    pub fn rows(&self) -> usize {
        match self {
            Self::Listed(keys) => keys.len(),
            &Self::Stored { rows, .. } => rows,
        }
    }

    /// Whether these are the pairs that a sort left, whose positions are each row once.
    pub fn is_order(&self) -> bool {
        self.stride() == 2
    }

    pub fn stride(&self) -> usize {
        if let &Self::Stored { stride, .. } = self {
            stride
        } else {
            1
        }
    }
}

impl PartialEq for Keys {
    fn eq(&self, other: &Self) -> bool {
        let place = |keys: &Self| {
            if let Self::Stored {
                var,
                offset,
                stride,
                rows,
            } = keys
            {
                Some((**var, *offset, *stride, *rows))
            } else {
                None
            }
        };
        match (self, other) {
            (Self::Listed(a), Self::Listed(b)) => Arc::ptr_eq(a, b),
            _ => place(self) == place(other),
        }
    }
}

/// Elements that are in tile memory. The count of references to the variable says whether it is needed again.
#[derive(Clone, Debug, PartialEq)]
pub struct Operand {
    pub var: Rc<Var>,
    pub view: Layout,
    /// The operand is not the view itself, but the rows of this width that these keys pick from it.
    pub lookup: Option<(Keys, usize)>,
}

impl Operand {
    pub fn whole(var: Rc<Var>) -> Self {
        Self {
            view: Layout::dense(&[var.elements()]),
            var,
            lookup: None,
        }
    }

    pub fn elements(&self) -> usize {
        self.lookup
            .as_ref()
            .map_or(self.view.len(), |(keys, width)| keys.rows() * width)
    }

    pub fn is_whole(&self) -> bool {
        self.lookup.is_none() && self.view.is_contiguous() && self.view.len() == self.var.elements()
    }

    /// Whether neighbouring elements lie apart.
    pub fn is_transposed(&self) -> bool {
        self.view
            .simplified()
            .axes
            .last()
            .is_some_and(|&(_, stride)| stride.unsigned_abs() > 1)
    }

    /// The row width at which the operand is cheapest to bring: that of its lookup, or of its broadcast.
    fn natural_width(&self) -> usize {
        match (&self.lookup, &self.view.simplified().axes[..]) {
            (Some((_, width)), _) => *width,
            (_, [(_, 0), rest @ ..]) => rest.iter().map(|axis| axis.0).product(),
            (_, [.., (repeats, 0)]) => *repeats,
            _ => 1,
        }
    }

    /// Takes out what only repeats, for blocks of up to `columns` of a matrix with `width` columns.
    pub fn narrowed(&self, width: usize, columns: usize) -> Narrowed {
        let mut view = self.view.simplified();
        let mut repeats = 1;
        if let Some((size, 0)) = view.axes.last_mut() {
            let common = gcd(*size, width);
            repeats = if common == width || columns.is_multiple_of(common) {
                common
            } else {
                1
            };
            *size /= repeats;
        }
        let is_one_row = self.lookup.is_none()
            && match &view.axes[..] {
                [] => true,
                [(_, 0), rest @ ..] => {
                    width.is_multiple_of(rest.iter().map(|axis| axis.0).product::<usize>() * repeats)
                }
                _ => false,
            };
        Narrowed {
            view,
            repeats,
            is_one_row,
        }
    }
}

/// An operand without its repeats, which the vertex puts back.
pub struct Narrowed {
    pub view: Layout,
    /// The columns that each element fills.
    pub repeats: usize,
    /// Every row is like the first.
    pub is_one_row: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Function {
    Unary(Unary),
    Binary(Binary),
    Select,
    Cast,
    /// Random numbers of this stream, by position, from a seed.
    Uniform(u64),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Term {
    Load(Operand),
    /// The element in the first bytes of this word, everywhere.
    Splat(u64),
    Iota,
    /// A function of earlier terms, and what the chip pays for it.
    Apply(Function, Vec<usize>, Option<(Operation, DType)>),
}

/// An expression for each element of a tensor, in row-major order.
#[derive(Clone, Debug)]
pub struct Formula {
    /// Each term follows those that it uses, and the last is the result.
    pub terms: Vec<(Term, DType)>,
    pub elements: usize,
    /// The name of the tensor and the op that it belongs to, once it is the value of a node.
    pub owner: Option<(Rc<str>, usize)>,
}

impl From<Operand> for Formula {
    fn from(operand: Operand) -> Self {
        let (dtype, elements) = (operand.var.dtype(), operand.elements());
        Self::of(Term::Load(operand), dtype, elements)
    }
}

impl From<Var> for Formula {
    fn from(var: Var) -> Self {
        Operand::whole(Rc::new(var)).into()
    }
}

impl Formula {
    pub fn of(term: Term, dtype: DType, elements: usize) -> Self {
        Self {
            terms: vec![(term, dtype)],
            elements,
            owner: None,
        }
    }

    pub fn splat(dtype: DType, elements: usize, value: f64) -> Self {
        with_element!(dtype, T => Self::splat_bytes(dtype, elements, bytemuck::bytes_of(&T::from_f64(value))))
    }

    pub fn splat_bytes(dtype: DType, elements: usize, element: &[u8]) -> Self {
        let mut word = [0; 8];
        word[..element.len()].copy_from_slice(element);
        Self::of(Term::Splat(u64::from_ne_bytes(word)), dtype, elements)
    }

    pub fn dtype(&self) -> DType {
        self.terms[self.terms.len() - 1].1
    }

    /// The operand, if there is nothing to compute.
    pub fn as_operand(&self) -> Option<&Operand> {
        if let [(Term::Load(operand), _)] = &self.terms[..] {
            Some(operand)
        } else {
            None
        }
    }

    pub fn is_splat(&self) -> bool {
        matches!(self.terms[..], [(Term::Splat(_), _)])
    }

    pub fn operands(&self) -> impl Iterator<Item = &Operand> + Clone {
        self.terms.iter().filter_map(|(term, _)| {
            if let Term::Load(operand) = term {
                Some(operand)
            } else {
                None
            }
        })
    }

    pub fn operands_mut(&mut self) -> impl Iterator<Item = &mut Operand> {
        self.terms.iter_mut().filter_map(|(term, _)| {
            if let Term::Load(operand) = term {
                Some(operand)
            } else {
                None
            }
        })
    }

    /// Whether the operands can be brought in blocks of `columns` of a matrix with `width` columns. An indexed
    /// exchange cannot bring part of a stretch that only repeats.
    pub fn allows_columns(&self, width: usize, columns: usize) -> bool {
        let mut indexed = self
            .operands()
            .filter(|operand| matches!(operand.lookup, Some((Keys::Stored { .. }, _))));
        indexed.all(|operand| operand.narrowed(width, columns).view.is_contiguous())
    }

    /// Whether elements depend on their position, so that they must be computed in order.
    pub fn is_positional(&self) -> bool {
        self.terms
            .iter()
            .any(|(term, _)| matches!(term, Term::Iota | Term::Apply(Function::Uniform(_), ..)))
    }

    /// The row width that suits the operands best. Lookups decide, if there are any.
    pub fn natural_width(&self) -> usize {
        let widths = self
            .operands()
            .map(|operand| (operand.lookup.is_some(), operand.natural_width()));
        widths.max().map_or(1, |(_, width)| width.max(1))
    }

    /// Applies a function to some formulas. Terms that they have in common are kept once.
    pub fn apply(function: Function, dtype: DType, arguments: Vec<Self>, price: Option<(Operation, DType)>) -> Self {
        let elements = arguments[0].elements;
        let mut terms: Vec<(Term, DType)> = Vec::new();
        let mut results = Vec::new();
        for argument in arguments {
            let mut places: Vec<usize> = Vec::new();
            for mut term in argument.terms {
                if let Term::Apply(_, uses, _) = &mut term.0 {
                    uses.iter_mut().for_each(|used| *used = places[*used]);
                }
                places.push(terms.iter().position(|known| *known == term).unwrap_or(terms.len()));
                terms.extend(places.last().is_some_and(|&place| place == terms.len()).then_some(term));
            }
            results.extend(places.last());
        }
        terms.push((Term::Apply(function, results, price), dtype));
        Self {
            terms,
            elements,
            owner: None,
        }
    }

    /// A conversion that only exists on the host, where the chip would compute in the narrow type.
    fn converted(self, dtype: DType) -> Self {
        if dtype == self.dtype() {
            self
        } else {
            Self::apply(Function::Cast, dtype, vec![self], None)
        }
    }

    pub fn cast(self, dtype: DType) -> Self {
        let from = self.dtype();
        let through = if [from, dtype].contains(&DType::F16) && ![from, dtype].contains(&DType::F32) {
            DType::F32
        } else {
            from
        };
        let wider = if from.size() > dtype.size() { from } else { dtype };
        Self::apply(
            Function::Cast,
            dtype,
            vec![self.converted(through)],
            Some((Operation::Copy, wider)),
        )
    }

    pub fn unary(self, function: Unary) -> Self {
        let operation = match function {
            Unary::Exp | Unary::Expm1 => Operation::Exp,
            Unary::Log | Unary::Log1p => Operation::Log,
            Unary::Sqrt => Operation::Sqrt,
            Unary::Tanh | Unary::Sigmoid | Unary::Sin | Unary::Cos => Operation::Tanh,
            _ => Operation::Arithmetic,
        };
        let (dtype, wide) = (self.dtype(), self.dtype().widened());
        Self::apply(
            Function::Unary(function),
            wide,
            vec![self.converted(wide)],
            Some((operation, dtype)),
        )
        .converted(dtype)
    }

    pub fn binary(self, function: Binary, other: Self) -> Self {
        let operation = match function {
            Binary::Div | Binary::FloorDiv => Operation::Divide,
            Binary::Pow => Operation::Tanh,
            _ => Operation::Arithmetic,
        };
        let (dtype, wide) = (self.dtype(), self.dtype().widened());
        let (computed, result) = if function.is_comparison() {
            (DType::Bool, DType::Bool)
        } else {
            (wide, dtype)
        };
        let arguments = vec![self.converted(wide), other.converted(wide)];
        Self::apply(
            Function::Binary(function),
            computed,
            arguments,
            Some((operation, dtype)),
        )
        .converted(result)
    }

    /// A function of this formula and one number.
    pub fn with(self, function: Binary, number: f64) -> Self {
        let number = Self::splat(self.dtype(), self.elements, number);
        self.binary(function, number)
    }

    /// This formula where the mask is true, and `otherwise` elsewhere.
    pub fn select(self, mask: Self, otherwise: Self) -> Self {
        let dtype = self.dtype();
        Self::apply(
            Function::Select,
            dtype,
            vec![mask, self, otherwise],
            Some((Operation::Arithmetic, dtype)),
        )
    }

    pub fn or_zero(self, mask: Self) -> Self {
        let zero = Self::splat(self.dtype(), self.elements, 0.0);
        self.select(mask, zero)
    }
}
