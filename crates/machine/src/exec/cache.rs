//! Hints to the host's caches. Other processors get plain copies.
#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
use std::arch::x86_64 as x86;

/// The bytes in a cache line.
pub const LINE: usize = 64;

#[inline(always)]
pub fn prefetch(_address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults, whatever the address.
    unsafe {
        x86::_mm_prefetch::<{ x86::_MM_HINT_T0 }>(_address.cast());
    }
}

/// Copies a line without reading the old one.
///
/// # Safety
/// Both must be valid for a line, `to` must be aligned to one, and [`finish_stores`] must come before any other use.
#[inline(always)]
pub unsafe fn store_line(from: *const u8, to: *mut u8) {
    // SAFETY: passed on from the caller.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        for offset in [0, 16, 32, 48] {
            x86::_mm_stream_si128(to.add(offset).cast(), x86::_mm_loadu_si128(from.add(offset).cast()));
        }
        #[cfg(not(target_arch = "x86_64"))]
        to.copy_from_nonoverlapping(from, LINE);
    }
}

#[inline(always)]
pub fn finish_stores() {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a fence has no preconditions.
    unsafe {
        x86::_mm_sfence();
    }
}
