//! Unsigned numbers that sort as elements do.

use bytemuck::cast_slice;
use zellige_data::{DType, Element, with_element};

/// The bits of an element's rank.
pub fn rank_bits(dtype: DType) -> u32 {
    if dtype.size() == size_of::<u64>() {
        u64::BITS
    } else {
        u32::BITS
    }
}

/// The rank of each element. NaN is greatest, and the two zeros are equal.
pub fn ranks(dtype: DType, descending: bool, elements: &[u8], ranks: &mut [u64]) {
    let all = u64::MAX >> (u64::BITS - rank_bits(dtype));
    let sign = all / 2 + 1;
    let of_float = |value: f64| {
        let bits = if dtype == DType::F64 {
            (value + 0.0).to_bits()
        } else {
            (value as f32 + 0.0).to_bits().into()
        };
        match bits & sign {
            _ if value.is_nan() => all,
            0 => bits | sign,
            _ => !bits & all,
        }
    };
    with_element!(dtype, T => for (rank, &element) in ranks.iter_mut().zip(cast_slice::<u8, T>(elements)) {
        let rising = if dtype.is_float() { of_float(Element::to_f64(element)) } else { (element.to_i64() as u64 ^ sign) & all };
        *rank = if descending { all - rising } else { rising };
    });
}
