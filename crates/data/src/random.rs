//! Counter-based random numbers: a value depends on a key and a position, never on who asks or in what order.

/// Derives an unrelated key from a seed and a stream number, with SplitMix64's mixing constants.
#[inline]
pub fn key(seed: u64, stream: u64) -> u64 {
    let scramble = |x: u64| {
        let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ (x >> 31)
    };
    scramble(scramble(seed).wrapping_add(stream.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}

/// A number in [0, 1) with 24 random bits. It takes only 32-bit operations, so it vectorises.
#[inline(always)]
pub fn uniform(key: u64, position: u32) -> f32 {
    let x = position.wrapping_add(key as u32);
    let x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b) ^ (key >> 32) as u32;
    let x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
    let x = (x ^ (x >> 16)).wrapping_mul(0x9e37_79b1);
    (x >> 8) as i32 as f32 / (1 << 24) as f32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbours_and_streams_are_independent() {
        let share = |both: &dyn Fn(u32) -> bool| (0..100_000).filter(|&i| both(i)).count() as f64 / 1e5;
        let low = |stream, position| uniform(key(7, stream), position) < 0.5;
        assert!((share(&|i| low(0, i)) - 0.5).abs() < 0.01);
        assert!((share(&|i| low(0, i) && low(0, i + 1)) - 0.25).abs() < 0.01);
        assert!((share(&|i| low(0, i) && low(1, i)) - 0.25).abs() < 0.01);
    }
}
