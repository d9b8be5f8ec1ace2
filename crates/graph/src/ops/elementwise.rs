//! Elementwise ops. Operands broadcast as in NumPy, and must have one element type.

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Sub};

use zellige_data::{Binary, DType, Unary, binary_functions, unary_functions};

use crate::gradient::Backward;
use crate::ops::constant;
use crate::ops::shape::broadcast;
use crate::tracer::{call, emit, ensure};
use crate::{Op, Operand, Type, Value};

macro_rules! define_unary {
    (|$x:ident, $y:ident, $g:ident| $($variant:ident $method:ident $types:ident $prices:tt $doc:literal => $gradient:expr;)*) => {
        impl Value {$(
            #[doc = $doc]
            #[track_caller]
            pub fn $method(self) -> Self {
                call(stringify!($method), || self.unary(Unary::$variant))
            }
        )*}

        fn unary_gradient(function: Unary, $x: Value, $y: Value, $g: Value) -> Value {
            match function {
                $(Unary::$variant => $gradient,)*
            }
        }
    };
}
unary_functions!(define_unary);

macro_rules! define_binary {
    (|$a:ident, $b:ident, $y:ident, $g:ident|
        $($variant:ident $method:ident $types:ident $prices:tt $doc:literal => $of_a:expr, $of_b:expr;)*) => {
        impl Value {$(
            #[doc = $doc]
            #[track_caller]
            pub fn $method(self, other: impl Operand) -> Self {
                call(stringify!($method), || self.with_operand(other, |a, b| a.binary(Binary::$variant, b)))
            }
        )*}

        fn binary_gradient(function: Binary, position: usize, [$a, $b]: [Value; 2], $y: Value, $g: Value) -> Value {
            match function {$(
                Binary::$variant if position == 0 => $of_a,
                Binary::$variant => $of_b,
            )*}
        }
    };
}
binary_functions!(define_binary);

/// Refuses a value whose element type a function does not take.
pub(super) fn ensure_taken(takes: impl Fn(DType) -> bool, value: Value) {
    let complaint = match (takes(DType::F32), takes(DType::I32)) {
        (true, false) => "but must be a float",
        (false, _) => "but must be an integer",
        (true, true) => "which has no arithmetic; cast it first",
    };
    ensure!(takes(value.dtype()), "the operand is {}, {complaint}", value.ty());
}

impl Value {
    fn unary(self, function: Unary) -> Self {
        ensure_taken(|dtype| function.takes(dtype), self);
        emit(Op::Unary(function), &[self], self.ty())
    }

    /// A plain number that f16 cannot hold stays f32, as in torch, and only the result is rounded.
    fn with_operand(self, other: impl Operand, combine: impl FnOnce(Self, Self) -> Self) -> Self {
        if self.dtype() != DType::F16 || other.own_dtype().is_some() {
            return combine(self, other.beside(self.dtype()));
        }
        let number = other.beside(DType::F32).to_constant();
        match number.cast(DType::F16) {
            narrow if narrow.cast(DType::F32) == number => combine(self, constant(narrow)),
            _ => self.widened(|wide| combine(wide, constant(number))),
        }
    }

    /// Applies `function`, in f32 if this is f16, for what would overflow or round too often otherwise.
    pub fn widened(self, function: impl FnOnce(Self) -> Self) -> Self {
        if self.dtype() != DType::F16 {
            return function(self);
        }
        let result = function(self.cast(DType::F32));
        if result.dtype().is_float() {
            result.cast(DType::F16)
        } else {
            result
        }
    }

    fn binary(self, function: Binary, other: Self) -> Self {
        ensure!(
            self.dtype() == other.dtype(),
            "{} and {} differ in type; cast one",
            self.ty(),
            other.ty()
        );
        ensure_taken(|dtype| function.takes(dtype), self);
        let [a, b] = broadcast([self, other]);
        let dtype = if function.is_comparison() {
            DType::Bool
        } else {
            a.dtype()
        };
        emit(Op::Binary(function), &[a, b], Type::new(dtype, &a.shape()))
    }

    /// Where this value is greater.
    #[track_caller]
    pub fn gt(self, other: impl Operand) -> Self {
        call("gt", || self.with_operand(other, |a, b| b.lt(a)))
    }

    /// Where this value is greater or equal.
    #[track_caller]
    pub fn ge(self, other: impl Operand) -> Self {
        call("ge", || self.with_operand(other, |a, b| b.le(a)))
    }

    /// What [`floor_div`](Self::floor_div) leaves, which has the sign of `divisor`.
    #[track_caller]
    pub fn remainder(self, divisor: impl Operand) -> Self {
        call("remainder", || {
            self.with_operand(divisor, |a, b| {
                let rest = a.fmod(b);
                where_(rest.ne(0) & rest.lt(0).ne(b.lt(0)), rest + b, rest)
            })
        })
    }

    /// The same values in another element type. A float becomes an integer by dropping its fraction.
    #[track_caller]
    pub fn cast(self, dtype: DType) -> Self {
        if dtype == self.dtype() {
            return self;
        }
        call("cast", || {
            let narrow = self.unexpanded();
            emit(Op::Cast, &[narrow], Type::new(dtype, &narrow.shape())).expand(&self.shape())
        })
    }

    /// Where the value is NaN.
    #[track_caller]
    pub fn is_nan(self) -> Self {
        call("is_nan", || self.ne(self))
    }

    /// Where the value is neither NaN nor infinite.
    #[track_caller]
    pub fn is_finite(self) -> Self {
        call("is_finite", || {
            if self.dtype().is_float() {
                self.abs().lt(f64::INFINITY)
            } else {
                self.eq(self)
            }
        })
    }

    /// `x * x`
    #[track_caller]
    pub fn square(self) -> Self {
        call("square", || self * self)
    }

    /// `1 / x`
    #[track_caller]
    pub fn reciprocal(self) -> Self {
        call("reciprocal", || 1.0 / self)
    }

    /// The value held to `low..=high`. The gradient passes at the bounds too.
    #[track_caller]
    pub fn clamp(self, low: impl Operand, high: impl Operand) -> Self {
        call("clamp", || {
            let (low, high) = (low.beside(self.dtype()), high.beside(self.dtype()));
            let raised = where_(self.lt(low), low, self);
            where_(raised.gt(high), high, raised)
        })
    }

    /// `x` above 0, and `slope * x` below.
    #[track_caller]
    pub fn leaky_relu(self, slope: f64) -> Self {
        call("leaky_relu", || where_(self.gt(0.0), self, self * slope))
    }

    /// `x` above 0, and `alpha * (e^x - 1)` below.
    #[track_caller]
    pub fn elu(self, alpha: f64) -> Self {
        call("elu", || {
            let positive = self.gt(0.0);
            where_(positive, self, where_(positive, 0.0, self).expm1() * alpha)
        })
    }

    /// `x * sigmoid(x)`
    #[track_caller]
    pub fn silu(self) -> Self {
        call("silu", || self.widened(|x| x * x.sigmoid()))
    }

    /// `log(1 + e^x)`, without overflow.
    #[track_caller]
    pub fn softplus(self) -> Self {
        call("softplus", || {
            self.widened(|x| x.maximum(0.0) + (-x.abs()).exp().log1p())
        })
    }

    /// `x` times the standard normal distribution function of `x`.
    #[track_caller]
    pub fn gelu(self) -> Self {
        call("gelu", || {
            self.widened(|x| x * 0.5 * ((x * std::f64::consts::FRAC_1_SQRT_2).erf() + 1.0))
        })
    }

    /// GELU in its tanh form.
    #[track_caller]
    pub fn gelu_tanh(self) -> Self {
        let scale = std::f64::consts::FRAC_2_PI.sqrt();
        call("gelu_tanh", || {
            self.widened(|x| x * ((x + x.square() * x * 0.044715) * (2.0 * scale)).sigmoid())
        })
    }
}

/// `yes` where `mask` is true and `no` elsewhere. Two plain numbers give f32.
#[track_caller]
pub fn where_(mask: Value, yes: impl Operand, no: impl Operand) -> Value {
    call("where", || {
        ensure!(mask.dtype() == DType::Bool, "the condition is {}, not bool", mask.ty());
        let dtype = yes.own_dtype().or(no.own_dtype()).unwrap_or(DType::F32);
        let [mask, yes, no] = broadcast([mask, yes.beside(dtype), no.beside(dtype)]);
        ensure!(
            yes.dtype() == no.dtype(),
            "{} and {} differ in type; cast one",
            yes.ty(),
            no.ty()
        );
        emit(Op::Select, &[mask, yes, no], yes.ty())
    })
}

macro_rules! arithmetic_operators {
    ($($trait:ident $name:ident)*) => {$(
        impl<T: Operand> $trait<T> for Value {
            type Output = Value;
            #[track_caller]
            fn $name(self, other: T) -> Value {
                call(stringify!($name), || self.with_operand(other, |a, b| a.binary(Binary::$trait, b)))
            }
        }

        impl $trait<Value> for f64 {
            type Output = Value;
            #[track_caller]
            fn $name(self, other: Value) -> Value {
                call(stringify!($name), || other.with_operand(self, |b, a| a.$name(b)))
            }
        }
    )*};
}
arithmetic_operators!(Add add Sub sub Mul mul Div div);

impl Neg for Value {
    type Output = Self;
    #[track_caller]
    fn neg(self) -> Self {
        call("neg", || self.unary(Unary::Neg))
    }
}

impl Not for Value {
    type Output = Self;
    #[track_caller]
    fn not(self) -> Self {
        call("not", || self.eq(0))
    }
}

impl BitAnd for Value {
    type Output = Self;
    #[track_caller]
    fn bitand(self, other: Self) -> Self {
        call("and", || where_(self, other, self))
    }
}

impl BitOr for Value {
    type Output = Self;
    #[track_caller]
    fn bitor(self, other: Self) -> Self {
        call("or", || where_(self, self, other))
    }
}

pub(super) fn gradient(node: &Backward<'_>, position: usize) -> Value {
    let &Backward {
        inputs,
        output,
        upstream,
        ..
    } = node;
    match *node.op {
        Op::Unary(function) => unary_gradient(function, inputs[0], output, upstream),
        Op::Binary(function) => binary_gradient(function, position, [inputs[0], inputs[1]], output, upstream),
        Op::Select if position == 1 => where_(inputs[0], upstream, 0.0),
        Op::Select => where_(inputs[0], 0.0, upstream),
        Op::Cast => upstream.cast(inputs[0].dtype()),
        _ => unreachable!("{} is not elementwise", node.op),
    }
}
