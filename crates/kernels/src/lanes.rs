//! Turns a test of many lanes into the few that pass it.

/// The lanes that pass a test, in order. There are at most 64.
#[inline(always)]
pub fn lanes_where<const N: usize>(test: impl Fn(usize) -> bool) -> impl Iterator<Item = usize> {
    let mut flags = [0u8; 64];
    for (lane, flag) in flags[..N].iter_mut().enumerate() {
        *flag = if test(lane) { u8::MAX } else { 0 };
    }
    let mut passed = 0;
    for (group, &flags) in flags[..N.next_multiple_of(16)].as_chunks::<16>().0.iter().enumerate() {
        passed |= u64::from(bits(flags)) << (16 * group);
    }
    std::iter::from_fn(move || {
        let lane = (passed != 0).then_some(passed.trailing_zeros() as usize)?;
        passed &= passed - 1;
        Some(lane)
    })
}

/// The optimiser does not find this instruction by itself.
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
#[inline(always)]
fn bits(flags: [u8; 16]) -> u16 {
    // SAFETY: every x86-64 processor has SSE2.
    unsafe { std::arch::x86_64::_mm_movemask_epi8(bytemuck::cast(flags)) as u16 }
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
fn bits(flags: [u8; 16]) -> u16 {
    flags
        .iter()
        .rev()
        .fold(0, |bits, flag| bits << 1 | u16::from(flag >> 7))
}
