//! The names of arithmetic functions. The kernels and the native evaluator each give them a meaning.

/// A function of one element, with a result of the same type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
    /// `-x`
    Neg,
    /// `|x|`
    Abs,
    /// -1, 0 or 1, and NaN for NaN.
    Sign,
    /// `max(x, 0)`
    Relu,
    /// Rounds down.
    Floor,
    /// Rounds up.
    Ceil,
    /// `e^x`
    Exp,
    /// `e^x - 1`, accurate near 0.
    Expm1,
    /// The natural logarithm.
    Log,
    /// `log(1 + x)`, accurate near 0.
    Log1p,
    /// The square root.
    Sqrt,
    /// The hyperbolic tangent.
    Tanh,
    /// `1 / (1 + e^-x)`
    Sigmoid,
    /// The sine.
    Sin,
    /// The cosine.
    Cos,
}

impl Unary {
    /// Whether the result needs no rounding, so that integers may take the function too.
    pub fn is_exact(self) -> bool {
        matches!(
            self,
            Self::Neg | Self::Abs | Self::Sign | Self::Relu | Self::Floor | Self::Ceil
        )
    }
}

/// A function of two elements of one type. Integers wrap, and give 0 when divided by 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    /// `a + b`
    Add,
    /// `a - b`
    Sub,
    /// `a * b`
    Mul,
    /// `a / b`, rounded towards zero for integers.
    Div,
    /// `a / b`, rounded down.
    FloorDiv,
    /// `a` to the power `b`.
    Pow,
    /// The smaller, or NaN if either is.
    Min,
    /// The larger, or NaN if either is.
    Max,
    /// `a == b`
    Eq,
    /// `a != b`
    Ne,
    /// `a < b`
    Lt,
    /// `a <= b`
    Le,
}

impl Binary {
    /// Whether the result is a bool.
    pub fn is_comparison(self) -> bool {
        matches!(self, Self::Eq | Self::Ne | Self::Lt | Self::Le)
    }
}

/// How the members of a segment become one value. An empty segment gives 0, and 1 for `Mul`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Reduction {
    /// The sum. Integers wrap.
    Sum,
    /// The mean. Integers floor.
    Mean,
    /// The product.
    Mul,
    /// The least member, or NaN if there is one.
    Min,
    /// The greatest member, or NaN if there is one.
    Max,
    /// `log(sum(exp(x)))`
    LogSumExp,
    /// The standard deviation, which is 0 for one member.
    Std {
        /// Divide by one less than the count.
        unbiased: bool,
    },
}

impl Reduction {
    /// What an empty segment gives.
    pub fn empty_value(self) -> f64 {
        f64::from(self == Self::Mul)
    }
}
