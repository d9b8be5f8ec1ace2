//! Whether a coordinate that was written in decimal can become an f32 without harm.

/// For text that states no type: f32 holds the value exactly, or it has so few digits that f32 keeps any such number.
pub fn fits_f32(value: f64) -> bool {
    is_exact(value) || rounded(value, f32::DIGITS as usize) == value && (value as f32).is_normal()
}

/// For text that claims to hold f32s: some f32 prints as this value, so the claim can be true.
pub fn prints_an_f32(value: f64) -> bool {
    let shortest = format!("{value:e}");
    let mantissa = shortest.bytes().take_while(|&byte| byte != b'e');
    let digits = mantissa.filter(u8::is_ascii_digit).count();
    is_exact(value) || rounded(f64::from(value as f32), digits) == value
}

fn is_exact(value: f64) -> bool {
    f64::from(value as f32) == value || value.is_nan()
}

/// The value to this many significant digits.
fn rounded(value: f64, digits: usize) -> f64 {
    let decimals = digits.saturating_sub(1);
    format!("{value:.decimals$e}").parse().unwrap_or(value)
}
