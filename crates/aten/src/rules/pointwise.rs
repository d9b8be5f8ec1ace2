//! Elementwise ops, with torch's promotion.

use zellige_data::DType;
use zellige_graph::Value;
use zellige_graph::ops::where_;

use super::Rule::Single;
use super::{Table, index};
use crate::call::Call;
use crate::dim::Dim;
use crate::scalar_type::Kind;
use crate::traced::{Known, Traced, aligned};
use crate::{ScalarType, refuse};

const PAIR: [&str; 2] = ["self", "other"];

pub(super) const RULES: Table = &[
    ("__lshift__", Single(|call| binary(call, Value::shift_left))),
    ("__rshift__", Single(|call| binary(call, Value::shift_right))),
    ("abs", Single(|call| unary(call, Value::abs))),
    ("acos", Single(|call| unary(call, Value::acos))),
    ("acosh", Single(|call| unary(call, Value::acosh))),
    ("add", Single(add)),
    ("asin", Single(|call| unary(call, Value::asin))),
    ("asinh", Single(|call| unary(call, Value::asinh))),
    ("atan", Single(|call| unary(call, Value::atan))),
    ("atan2", Single(|call| binary(call, Value::atan2))),
    ("atanh", Single(|call| unary(call, Value::atanh))),
    (
        "bitwise_and",
        Single(|call| bitwise(call, Value::bitwise_and, |a, b| a & b)),
    ),
    ("bitwise_left_shift", Single(|call| binary(call, Value::shift_left))),
    ("bitwise_right_shift", Single(|call| binary(call, Value::shift_right))),
    ("bitwise_not", Single(bitwise_not)),
    (
        "bitwise_or",
        Single(|call| bitwise(call, Value::bitwise_or, |a, b| a | b)),
    ),
    (
        "bitwise_xor",
        Single(|call| bitwise(call, Value::bitwise_xor, Value::ne)),
    ),
    ("ceil", Single(|call| unary(call, Value::ceil))),
    ("clamp", Single(clamp)),
    ("clamp_max", Single(clamp)),
    ("clamp_min", Single(clamp)),
    ("copysign", Single(|call| binary(call, Value::copysign))),
    ("cos", Single(|call| unary(call, Value::cos))),
    ("cosh", Single(|call| unary(call, Value::cosh))),
    ("div", Single(|call| divide(call, call.text("rounding_mode")))),
    ("eq", Single(|call| compare(call, Value::eq))),
    ("erf", Single(|call| unary(call, Value::erf))),
    ("erfc", Single(|call| unary(call, Value::erfc))),
    ("exp", Single(|call| unary(call, Value::exp))),
    ("exp2", Single(|call| wide_unary(call, |x| x.full_like(2.0).pow(x)))),
    ("expm1", Single(|call| unary(call, Value::expm1))),
    ("floor", Single(|call| unary(call, Value::floor))),
    ("floor_divide", Single(|call| divide(call, Some("floor")))),
    ("fmod", Single(|call| division(call, Value::fmod))),
    ("ge", Single(|call| compare(call, Value::ge))),
    ("gt", Single(|call| compare(call, Value::gt))),
    (
        "isnan",
        Single(|call| map(call, ["self"], call.this().dtype.stored(), |[x]| x.is_nan())),
    ),
    ("le", Single(|call| compare(call, Value::le))),
    ("log", Single(|call| unary(call, Value::log))),
    ("log10", Single(|call| unary(call, Value::log10))),
    ("log1p", Single(|call| unary(call, Value::log1p))),
    ("log2", Single(|call| unary(call, Value::log2))),
    (
        "logical_and",
        Single(|call| map(call, PAIR, DType::Bool, |[a, b]| a & b)),
    ),
    ("logical_not", Single(|call| map(call, ["self"], DType::Bool, |[x]| !x))),
    (
        "logical_or",
        Single(|call| map(call, PAIR, DType::Bool, |[a, b]| a | b)),
    ),
    (
        "logical_xor",
        Single(|call| map(call, PAIR, DType::Bool, |[a, b]| a.ne(b))),
    ),
    ("lt", Single(|call| compare(call, Value::lt))),
    ("masked_fill", Single(|call| choose(call, ["mask", "value", "self"]))),
    ("maximum", Single(|call| binary(call, Value::maximum))),
    ("minimum", Single(|call| binary(call, Value::minimum))),
    ("mul", Single(multiply)),
    ("ne", Single(|call| compare(call, Value::ne))),
    ("neg", Single(|call| unary(call, |x| -x))),
    ("pow", Single(power)),
    ("reciprocal", Single(|call| unary(call, Value::reciprocal))),
    ("relu", Single(|call| unary(call, Value::relu))),
    ("remainder", Single(|call| division(call, Value::remainder))),
    ("round", Single(round)),
    ("rsqrt", Single(|call| wide_unary(call, |x| x.sqrt().reciprocal()))),
    ("rsub", Single(|call| with_alpha(call, ["other", "self"], |a, b| a - b))),
    ("sgn", Single(sign)),
    ("sigmoid", Single(|call| unary(call, Value::sigmoid))),
    ("sign", Single(sign)),
    ("sin", Single(|call| unary(call, Value::sin))),
    ("sinh", Single(|call| unary(call, Value::sinh))),
    ("sqrt", Single(|call| unary(call, Value::sqrt))),
    ("sub", Single(|call| with_alpha(call, PAIR, |a, b| a - b))),
    ("tan", Single(|call| unary(call, Value::tan))),
    ("tanh", Single(|call| unary(call, Value::tanh))),
    ("threshold_backward", Single(threshold_backward)),
    ("trunc", Single(|call| unary(call, Value::trunc))),
    ("where", Single(|call| choose(call, ["condition", "self", "other"]))),
];

/// Applies a function to the named operands, in one of the device's types, before they are expanded.
fn map<const N: usize>(
    call: &Call<'_>,
    names: [&str; N],
    dtype: DType,
    function: impl FnOnce([Value; N]) -> Value,
) -> Traced {
    map_sparing(call, names, dtype, None, function)
}

/// The operand that is `spared` counts as a scalar.
fn map_sparing<const N: usize>(
    call: &Call<'_>,
    names: [&str; N],
    dtype: DType,
    spared: Option<&str>,
    function: impl FnOnce([Value; N]) -> Value,
) -> Traced {
    let operands = aligned(call.sizes, names.map(|name| call.tensor(name)).each_ref());
    let in_type = |position: usize| {
        // Beside a narrow float, torch only spares a scalar the rounding to that type.
        let is_scalar = call.tensor(names[position]).rank() == 0 || spared == Some(names[position]);
        let is_rounded = call.dtype().kind() == Kind::Float && !is_scalar;
        let operand = &operands[position];
        operand
            .cast(if is_rounded { call.dtype() } else { operand.dtype })
            .narrow_as(dtype)
    };
    let result = function(std::array::from_fn(in_type));
    Traced::new(result, operands[0].dims.clone())
}

/// The type that the result is computed in. As in torch, f16 meets a number or a scalar in f32.
fn working_type(call: &Call<'_>, names: &[&str]) -> DType {
    let dtype = call.dtype();
    let is_uniform = names.iter().all(|name| call.tensor(name).dtype == dtype);
    match is_uniform && dtype != ScalarType::Bool {
        true => dtype.stored(),
        false => dtype.stored().widened(),
    }
}

fn unary(call: &Call<'_>, function: fn(Value) -> Value) -> Traced {
    map(call, ["self"], working_type(call, &["self"]), |[x]| function(x))
}

/// For a function of several steps, which f16 would round between.
fn wide_unary(call: &Call<'_>, function: impl FnOnce(Value) -> Value) -> Traced {
    map(call, ["self"], call.dtype().stored().widened(), |[x]| function(x))
}

fn binary(call: &Call<'_>, function: impl FnOnce(Value, Value) -> Value) -> Traced {
    // torch converts both operands first, so -1 is 255 beside a uint8.
    let is_narrow_integer = call.dtype().kind() == Kind::Integer && !call.dtype().is_native();
    let converted = |x| if is_narrow_integer { call.dtype().convert(x) } else { x };
    map(call, PAIR, working_type(call, &PAIR), |[a, b]| {
        function(converted(a), converted(b))
    })
}

/// torch's `result_type`: tensors with axes decide, unless a scalar or a number is of a later kind.
fn promoted(call: &Call<'_>, names: [&str; 2]) -> ScalarType {
    let [a, b] = names.map(|name| {
        let operand = call.tensor(name);
        match call.is_number(name) {
            true if operand.dtype.kind() == Kind::Float => (0, ScalarType::Float32),
            true => (0, operand.dtype),
            false => (1 + operand.rank().min(1), operand.dtype),
        }
    });
    let (weak, strong) = (a.min(b), a.max(b));
    match weak.0 == strong.0 || weak.1.kind() > strong.1.kind() {
        true => weak.1.promoted(strong.1),
        false => strong.1,
    }
}

fn compare(call: &Call<'_>, function: fn(Value, Value) -> Value) -> Traced {
    let dtype = promoted(call, PAIR);
    let [a, b] = aligned(call.sizes, PAIR.map(|name| call.tensor(name).cast(dtype)).each_ref());
    Traced::new(function(a.narrow(), b.narrow()), a.dims)
}

fn bitwise(call: &Call<'_>, of_integers: fn(Value, Value) -> Value, of_bools: fn(Value, Value) -> Value) -> Traced {
    match call.dtype() {
        ScalarType::Bool => map(call, PAIR, DType::Bool, |[a, b]| of_bools(a, b)),
        _ => binary(call, of_integers),
    }
}

fn bitwise_not(call: &Call<'_>) -> Traced {
    match call.dtype() {
        ScalarType::Bool => map(call, ["self"], DType::Bool, |[x]| !x),
        _ => unary(call, |x| -x - 1),
    }
}

/// The operand that the other leaves as it is, by being `neutral` everywhere.
fn unchanged(call: &Call<'_>, neutral: f64) -> Option<Traced> {
    let [a, b] = PAIR.map(|name| call.tensor(name));
    let kept = [&b, &a].iter().position(|other| other.filling() == Some(neutral))?;
    Some(aligned(call.sizes, [&a, &b])[kept].clone())
}

fn has_alpha(call: &Call<'_>) -> bool {
    call.has("alpha") && call.tensor("alpha").filling() != Some(1.0)
}

fn with_alpha(call: &Call<'_>, [first, second]: [&str; 2], function: fn(Value, Value) -> Value) -> Traced {
    if has_alpha(call) {
        let names = [first, second, "alpha"];
        return map(call, names, working_type(call, &names), |[a, b, alpha]| {
            function(a, b * alpha)
        });
    }
    map(call, [first, second], working_type(call, &PAIR), |[a, b]| {
        function(a, b)
    })
}

fn add(call: &Call<'_>) -> Traced {
    // Adding a float's zero turns -0 into 0.
    let may_be_skipped = !has_alpha(call) && call.dtype().kind() != Kind::Float;
    let shortcut = may_be_skipped.then(|| unchanged(call, 0.0)).flatten();
    shortcut.unwrap_or_else(|| with_alpha(call, PAIR, |a, b| a + b))
}

fn multiply(call: &Call<'_>) -> Traced {
    unchanged(call, 1.0).unwrap_or_else(|| scale(call, |a, b| a * b))
}

/// In a product or a quotient, torch takes any second operand of one element as a scalar.
fn scale(call: &Call<'_>, function: impl FnOnce(Value, Value) -> Value) -> Traced {
    let other = call.tensor("other");
    let is_single = other.dims.iter().all(|dim| *dim == Dim::ONE);
    if !(is_single && call.dtype().kind() == Kind::Float) {
        return binary(call, function);
    }
    map_sparing(call, PAIR, working_type(call, &PAIR), Some("other"), |[a, b]| {
        function(a, b)
    })
}

/// torch refuses to divide an integer by 0, where the device would give 0.
fn division(call: &Call<'_>, function: impl FnOnce(Value, Value) -> Value) -> Traced {
    let divisor = call.tensor("other");
    if call.dtype().kind() == Kind::Integer && divisor.filling().is_none_or(|number| number == 0.0) {
        let [_, divisor] = aligned(call.sizes, [&call.this(), &divisor]);
        if !divisor.value.shape().contains(&0) {
            divisor.cast(ScalarType::Bool).require_all();
        }
    }
    binary(call, function)
}

fn divide(call: &Call<'_>, rounding: Option<&str>) -> Traced {
    match rounding {
        None => index::mean_of(&call.this(), &call.tensor("other")).unwrap_or_else(|| scale(call, |a, b| a / b)),
        Some("trunc") => division(call, |a, b| (a / b).trunc()),
        Some("floor") => division(call, Value::floor_div),
        Some(other) => refuse(format!("the rounding mode {other:?} is not known")),
    }
}

fn power(call: &Call<'_>) -> Traced {
    let names = ["self", "exponent"];
    let exponent = call.tensor("exponent").filling();
    let is_integer_power = call.dtype().kind() == Kind::Integer && call.is_number("exponent");
    if is_integer_power && exponent.is_some_and(|exponent| exponent < 0.0) {
        refuse("integers cannot be raised to a negative power".into());
    }
    map(call, names, working_type(call, &names), |[x, y]| match exponent {
        Some(1.0) => x,
        Some(2.0) => x * x,
        Some(3.0) => x * x * x,
        Some(0.5) => x.sqrt(),
        Some(-0.5) => x.sqrt().reciprocal(),
        Some(-1.0) if x.dtype().is_float() => x.reciprocal(),
        Some(-2.0) if x.dtype().is_float() => x.square().reciprocal(),
        _ => x.pow(y),
    })
}

fn round(call: &Call<'_>) -> Traced {
    if !call.has("decimals") {
        return unary(call, Value::round);
    }
    let decimals = call.int("decimals");
    let scale = 10f64.powi(decimals.abs() as i32);
    wide_unary(call, |x| {
        if decimals < 0 {
            (x / scale).round() * scale
        } else {
            (x * scale).round() / scale
        }
    })
}

/// torch gives 0 for NaN.
fn sign(call: &Call<'_>) -> Traced {
    unary(call, |x| where_(x.is_nan(), 0, x.sign()))
}

/// A tie goes to the second operand of a minimum or maximum, so -0 stays -0.
fn clamp(call: &Call<'_>) -> Traced {
    let dtype = call.dtype().stored();
    // torch wraps a negative limit for unsigned elements.
    let is_unsigned = call.dtype() == ScalarType::UInt8;
    let limit = |given: Value| {
        if is_unsigned {
            given.bitwise_and(i64::from(u8::MAX))
        } else {
            given
        }
    };
    match (call.has("min"), call.has("max")) {
        (true, true) => map(call, ["self", "min", "max"], dtype, |[x, low, high]| {
            limit(high).minimum(limit(low).maximum(x))
        }),
        (false, _) => map(call, ["self", "max"], dtype, |[x, high]| limit(high).minimum(x)),
        (true, false) => {
            let raised = map(call, ["self", "min"], dtype, |[x, low]| limit(low).maximum(x));
            match call.this().known {
                Known::Counts(index) if call.tensor("min").filling() == Some(1.0) => {
                    raised.knowing(Known::Divisors(index))
                }
                _ => raised,
            }
        }
    }
}

fn choose(call: &Call<'_>, names: [&str; 3]) -> Traced {
    let [mask, yes, no] = aligned(call.sizes, names.map(|name| call.tensor(name)).each_ref());
    let dtype = call.dtype().stored();
    Traced::new(
        where_(mask.narrow_as(DType::Bool), yes.narrow_as(dtype), no.narrow_as(dtype)),
        mask.dims,
    )
}

fn threshold_backward(call: &Call<'_>) -> Traced {
    let names = ["grad_output", "self", "threshold"];
    map(call, names, call.dtype().stored(), |[gradient, x, threshold]| {
        where_(x.le(threshold), 0, gradient)
    })
}
