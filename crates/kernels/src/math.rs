//! `exp`, `expm1` and `ln` without branches, so that loops over them vectorise. Each is within 2 ULPs.
//!
//! `exp` writes x as n ln 2 + r and sums the Taylor series of e^r. `ln` writes x as 2^n m and sums the series of
//! 2 atanh((m - 1) / (m + 1)).

macro_rules! functions {
    ($module:ident, $float:ident, $bits:ident, $exp_terms:literal, $ln_terms:literal, $ln2_rest:literal) => {
        pub mod $module {
            use std::$float::consts::{FRAC_1_SQRT_2, LN_2, LOG2_E};

            const FRACTION: u32 = $float::MANTISSA_DIGITS - 1;
            const BIAS: $bits = $float::MAX_EXP as $bits - 1;
            /// Adding this rounds to an integer, which is left in the low bits.
            const ROUNDER: $float = ((3 as $bits) << (FRACTION - 1)) as $float;
            /// Past this, e^x is 0 or infinite.
            const LIMIT: $float = (BIAS + 2 * FRACTION as $bits) as $float * LN_2;
            /// 1/2!, 1/3! and so on.
            const TAYLOR: [$float; $exp_terms] = {
                let (mut terms, mut factorial, mut n) = ([0.0; $exp_terms], 1.0f64, 0);
                while n < $exp_terms {
                    factorial *= (n + 2) as f64;
                    terms[n] = (1.0 / factorial) as $float;
                    n += 1;
                }
                terms
            };

            /// 2/3, 2/5 and so on.
            const ATANH: [$float; $ln_terms] = {
                let (mut terms, mut n) = ([0.0; $ln_terms], 0);
                while n < $ln_terms {
                    terms[n] = 2.0 / (2 * n + 3) as $float;
                    n += 1;
                }
                terms
            };

            #[inline(always)]
            fn two_to(power: $bits) -> $float {
                $float::from_bits((power.wrapping_add(BIAS) << FRACTION) as _)
            }

            /// (n, e^r - 1)
            #[inline(always)]
            fn reduce(x: $float) -> ($bits, $float) {
                let x = if x > LIMIT { LIMIT } else { x };
                let x = if x < -LIMIT { -LIMIT } else { x };
                let rounded = x.mul_add(LOG2_E, ROUNDER);
                let n = rounded - ROUNDER;
                let r = n.mul_add(-$ln2_rest, n.mul_add(-LN_2, x));
                let mut tail = TAYLOR[$exp_terms - 1];
                for term in (0..$exp_terms - 1).rev() {
                    tail = tail.mul_add(r, TAYLOR[term]);
                }
                (
                    rounded.to_bits().wrapping_sub(ROUNDER.to_bits()) as $bits,
                    tail.mul_add(r * r, r),
                )
            }

            /// In two steps, which reach both infinity and the subnormals.
            #[inline(always)]
            fn scale(x: $float, power: $bits) -> $float {
                x * two_to(power >> 1) * two_to(power.wrapping_sub(power >> 1))
            }

            #[inline(always)]
            pub fn exp(x: $float) -> $float {
                let (n, rest) = reduce(x);
                scale(1.0 + rest, n)
            }

            /// For x of at most 0, where one scaling is enough.
            #[inline(always)]
            pub fn decay(x: $float) -> $float {
                /// Keeps the power of two normal where the result is not.
                const LIFT: $bits = 2 * FRACTION as $bits + 2;
                const SUNK: $float = $float::from_bits(((BIAS - LIFT) << FRACTION) as _);
                const LIFTING_ROUNDER: $float = ROUNDER + (BIAS + LIFT) as $float;
                let x = if x < -LIMIT { -LIMIT } else { x };
                let rounded = x.mul_add(LOG2_E, LIFTING_ROUNDER);
                let n = rounded - LIFTING_ROUNDER;
                let r = n.mul_add(-$ln2_rest, n.mul_add(-LN_2, x));
                let mut series = TAYLOR[$exp_terms - 1] * SUNK;
                for term in (0..$exp_terms - 1).rev() {
                    series = series.mul_add(r, TAYLOR[term] * SUNK);
                }
                series.mul_add(r, SUNK).mul_add(r, SUNK) * $float::from_bits(rounded.to_bits() << FRACTION)
            }

            #[inline(always)]
            pub fn expm1(x: $float) -> $float {
                let (n, rest) = reduce(x);
                if x.abs() < 8.0 {
                    rest.mul_add(two_to(n), two_to(n) - 1.0)
                } else {
                    scale(1.0 + rest, n) - 1.0
                }
            }

            #[inline(always)]
            pub fn ln(x: $float) -> $float {
                let subnormal = x < $float::MIN_POSITIVE;
                let bits = if subnormal {
                    x * two_to(FRACTION as $bits)
                } else {
                    x
                }
                .to_bits() as $bits;
                let n = bits.wrapping_sub(FRAC_1_SQRT_2.to_bits() as $bits) >> FRACTION;
                let f = $float::from_bits(bits.wrapping_sub(n << FRACTION) as _) - 1.0;
                let n = (n as i32 - if subnormal { FRACTION as i32 } else { 0 }) as $float;
                let s = f / (2.0 + f);
                let mut tail = ATANH[$ln_terms - 1];
                for term in (0..$ln_terms - 1).rev() {
                    tail = tail.mul_add(s * s, ATANH[term]);
                }
                // 2s is f - sf, whose first term is exact.
                let result = n.mul_add(LN_2, n.mul_add($ln2_rest, s.mul_add(tail.mul_add(s * s, -f), f)));
                let result = if x < $float::INFINITY { result } else { x };
                let edge = if x == 0.0 {
                    $float::NEG_INFINITY
                } else {
                    $float::NAN
                };
                if x <= 0.0 { edge } else { result }
            }
        }
    };
}

functions!(single, f32, i32, 6, 4, -1.904_654_2e-9);
functions!(double, f64, i64, 12, 10, 2.319_046_813_846_299_6e-17);

/// The sine and cosine of an f32, within one ULP. They write x as n π + r in f64, and sum the Taylor series of sin r.
pub mod periodic {
    use std::f64::consts::{FRAC_1_PI, PI};

    /// Up to here, π in two parts leaves r all the digits that f32 needs.
    pub const REACH: f32 = 1e9;
    const PI_REST: f64 = 1.224_646_799_147_353_2e-16;
    /// Adding this rounds to an integer, which is left in the low bits.
    const ROUNDER: f64 = (3u64 << 51) as f64;
    /// 1, -1/3!, 1/5! and so on.
    const TAYLOR: [f64; 7] = {
        let mut terms = [1.0; 7];
        let mut n = 1;
        while n < terms.len() {
            terms[n] = -terms[n - 1] / (2 * n * (2 * n + 1)) as f64;
            n += 1;
        }
        terms
    };

    /// `sin(x + half_turns * π)`
    #[inline(always)]
    fn shifted_sine(x: f32, half_turns: f64) -> f32 {
        let x = f64::from(x);
        let rounded = x.mul_add(FRAC_1_PI, half_turns) + ROUNDER;
        let n = rounded - ROUNDER - half_turns;
        let r = n.mul_add(-PI_REST, n.mul_add(-PI, x));
        let mut series = TAYLOR[TAYLOR.len() - 1];
        for term in (0..TAYLOR.len() - 1).rev() {
            series = series.mul_add(r * r, TAYLOR[term]);
        }
        let sign_if_odd = rounded.to_bits() << 63;
        f64::from_bits((r * series).to_bits() ^ sign_if_odd) as f32
    }

    #[inline(always)]
    pub fn sin(x: f32) -> f32 {
        shifted_sine(x, 0.0)
    }

    #[inline(always)]
    pub fn cos(x: f32) -> f32 {
        shifted_sine(x, 0.5)
    }
}

/// The error function of an f32, within 2 ULPs. Each polynomial has the least greatest error on its interval.
#[inline(always)]
pub fn erf(x: f32) -> f32 {
    /// Below 1, `erf(x) / x - 1` in powers of x².
    const NEAR: [f32; 7] = [
        0.128_379_17,
        -0.376_126_26,
        0.112_835_854,
        -0.026_853_811,
        0.005_188_326,
        -8.010_175_7e-4,
        7.853_799e-5,
    ];
    /// From 1 to the limit, `-ln(1 - erf(x)) / x - 1` in powers of x.
    const FAR: [f32; 7] = [
        0.128_723_82,
        0.634_847_8,
        0.106_736_444,
        -0.024_191_71,
        0.003_845_943,
        -3.730_933_8e-4,
        1.629_597e-5,
    ];
    /// From here on the result rounds to 1.
    const LIMIT: f32 = 4.0;
    let size = if x.abs() > LIMIT { LIMIT } else { x.abs() };
    let (mut near, mut far) = (NEAR[NEAR.len() - 1], FAR[FAR.len() - 1]);
    for term in (0..NEAR.len() - 1).rev() {
        near = near.mul_add(size * size, NEAR[term]);
        far = far.mul_add(size, FAR[term]);
    }
    let (near, far) = (near.mul_add(size, size), 1.0 - single::decay(-far.mul_add(size, size)));
    if size >= 1.0 { far } else { near }.copysign(x)
}

#[cfg(test)]
mod tests {
    use super::{double, erf, periodic, single};

    fn arguments() -> impl Iterator<Item = f64> {
        let magnitudes =
            (-9000..9000)
                .map(|step| 1.0013f64.powi(step))
                .chain([0.0, 1e-42, 1e-310, 3e38, f64::INFINITY]);
        magnitudes.flat_map(|x| [x, -x]).chain([f64::NAN])
    }

    #[test]
    fn sine_and_cosine_are_within_one_ulp_up_to_their_reach() {
        let near_zeros = (1..20_000).map(|n| f64::from(n * n) * std::f64::consts::FRAC_PI_2);
        for x in arguments()
            .chain(near_zeros)
            .map(|x| x as f32)
            .filter(|x| x.abs() <= periodic::REACH)
        {
            for (got, want) in [
                (periodic::sin(x), f64::from(x).sin()),
                (periodic::cos(x), f64::from(x).cos()),
            ] {
                assert!(
                    got.to_bits().abs_diff((want as f32).to_bits()) <= 1,
                    "{x}: {got} for {want}"
                );
            }
        }
    }

    #[test]
    fn the_error_function_is_within_two_ulps() {
        for x in arguments().map(|x| x as f32) {
            let (got, want) = (erf(x), libm::erf(x.into()) as f32);
            assert!(
                got.to_bits().abs_diff(want.to_bits()) <= 2 || got.is_nan() && want.is_nan(),
                "{x}: {got} for {want}"
            );
        }
    }

    #[test]
    fn every_function_is_within_two_ulps() {
        type Case = (fn(f32) -> f32, fn(f64) -> f64, fn(f64) -> f64);
        let cases: [Case; 4] = [
            (
                |x| single::decay(-x.abs()),
                |x| double::decay(-x.abs()),
                |x| (-x.abs()).exp(),
            ),
            (single::exp, double::exp, f64::exp),
            (single::expm1, double::expm1, f64::exp_m1),
            (single::ln, double::ln, f64::ln),
        ];
        for (single, double, exact) in cases {
            for x in arguments() {
                let (got, want) = (single(x as f32), exact((x as f32).into()) as f32);
                assert!(
                    got == want || got.to_bits().abs_diff(want.to_bits()) <= 2 || got.is_nan() && want.is_nan(),
                    "{x}: {got} for {want}"
                );
                let (got, want) = (double(x), exact(x));
                assert!(
                    got == want || got.to_bits().abs_diff(want.to_bits()) <= 2 || got.is_nan() && want.is_nan(),
                    "{x}: {got} for {want}"
                );
            }
        }
    }
}
