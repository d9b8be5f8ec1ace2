//! Elementwise ops. Operands broadcast as in NumPy, and must have one element type.

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Neg, Not, Sub};

use zellige_data::{Binary, DType, Unary};

use crate::gradient::Backward;
use crate::ops::constant;
use crate::ops::shape::broadcast;
use crate::tracer::{call, emit, ensure};
use crate::{Op, Operand, Type, Value};

macro_rules! unary_methods {
    ($($name:ident $function:ident $doc:literal)*) => {$(
        #[doc = $doc]
        #[track_caller]
        pub fn $name(self) -> Self {
            call(stringify!($name), || self.unary(Unary::$function))
        }
    )*};
}

macro_rules! binary_methods {
    ($($name:ident |$a:ident, $b:ident| $function:ident($left:ident, $right:ident) $doc:literal)*) => {$(
        #[doc = $doc]
        #[track_caller]
        pub fn $name(self, other: impl Operand) -> Self {
            call(stringify!($name), || {
                self.with_operand(other, |$a, $b| $left.binary(Binary::$function, $right))
            })
        }
    )*};
}

impl Value {
    fn unary(self, function: Unary) -> Self {
        let dtype = self.dtype();
        ensure!(
            dtype.is_float() || dtype.is_integer() && function.is_exact(),
            "{} must be a float",
            self.ty()
        );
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

    /// Computes in f32 what would overflow or round too often in f16.
    fn widened(self, function: impl FnOnce(Self) -> Self) -> Self {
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
        let [a, b] = broadcast([self, other]);
        let dtype = if function.is_comparison() {
            DType::Bool
        } else {
            a.dtype()
        };
        emit(Op::Binary(function), &[a, b], Type::new(dtype, &a.shape()))
    }

    unary_methods! {
        abs Abs "The absolute value."
        sign Sign "-1, 0 or 1."
        relu Relu "`max(x, 0)`, with gradient 0 at 0."
        floor Floor "Rounds down."
        ceil Ceil "Rounds up."
        exp Exp "`e^x`"
        expm1 Expm1 "`e^x - 1`, accurate near 0."
        log Log "The natural logarithm."
        log1p Log1p "`log(1 + x)`, accurate near 0."
        sqrt Sqrt "The square root."
        tanh Tanh "The hyperbolic tangent."
        sigmoid Sigmoid "`1 / (1 + e^-x)`"
        sin Sin "The sine."
        cos Cos "The cosine."
    }

    binary_methods! {
        floor_div |a, b| FloorDiv(a, b) "The quotient, rounded down."
        pow |a, b| Pow(a, b) "This value to a power."
        minimum |a, b| Min(a, b) "The smaller of each pair, or NaN if either is."
        maximum |a, b| Max(a, b) "The larger of each pair, or NaN if either is."
        eq |a, b| Eq(a, b) "Where the two are equal."
        ne |a, b| Ne(a, b) "Where the two differ."
        lt |a, b| Lt(a, b) "Where this value is less."
        le |a, b| Le(a, b) "Where this value is less or equal."
        gt |a, b| Lt(b, a) "Where this value is greater."
        ge |a, b| Le(b, a) "Where this value is greater or equal."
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
        call("is_finite", || self.abs().lt(f64::INFINITY))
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
                call(stringify!($name), || {
                    ensure!(self.dtype() != DType::Bool, "{} has no arithmetic; cast it first", self.ty());
                    self.with_operand(other, |a, b| a.binary(Binary::$trait, b))
                })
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
    let (x, y, g) = (node.inputs[position], node.output, node.upstream);
    match *node.op {
        Op::Unary(function) => match function {
            Unary::Neg => -g,
            Unary::Abs => g * x.sign(),
            Unary::Sign | Unary::Floor | Unary::Ceil => g.full_like(0.0),
            Unary::Relu => where_(y.le(0.0), 0.0, g),
            Unary::Exp => g * y,
            Unary::Expm1 => g * (y + 1.0),
            Unary::Log => g / x,
            Unary::Log1p => g / (x + 1.0),
            Unary::Sqrt => g / (y * 2.0),
            Unary::Tanh => g * (1.0 - y.square()),
            Unary::Sigmoid => g * y * (1.0 - y),
            Unary::Sin => g * x.cos(),
            Unary::Cos => -g * x.sin(),
        },
        Op::Binary(function) => {
            let other = node.inputs[1 - position];
            match (function, position) {
                (Binary::Add, _) | (Binary::Sub, 0) => g,
                (Binary::Sub, _) => -g,
                (Binary::Mul, _) => g * other,
                (Binary::Div, 0) => g / other,
                (Binary::Div, _) => -g * y / x,
                (Binary::Pow, 0) => where_(other.eq(0.0), 0.0, g * other * x.pow(other - 1.0)),
                (Binary::Pow, _) => where_(other.eq(0.0) & x.ge(0.0), 0.0, g * y * other.log()),
                // A tie shares the gradient, as in torch.
                (Binary::Min, _) => where_(x.gt(other), 0.0, where_(x.eq(other), g * 0.5, g)),
                (Binary::Max, _) => where_(x.lt(other), 0.0, where_(x.eq(other), g * 0.5, g)),
                _ => g.full_like(0.0),
            }
        }
        Op::Select if position == 1 => where_(node.inputs[0], g, 0.0),
        Op::Select => where_(node.inputs[0], 0.0, g),
        _ => g.cast(x.dtype()),
    }
}
