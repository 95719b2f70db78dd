//! Copying pages. `perf/copy.rs` measures these against the C library's `memcpy`.
#![allow(unsafe_code)]
#![cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]

/// From this length on the copy is our own, unless the CPU has fast string moves: `memcpy` is then as good.
pub const PAGE: usize = 4096;
/// From this length on, a destination is too large to be worth its place in the caches.
pub const LONG: usize = 64 << 10;

/// The least length at which this CPU gets our own copy, without and with streaming.
#[cfg(target_arch = "x86_64")]
static SHORTEST_OWN: std::sync::LazyLock<[usize; 2]> = std::sync::LazyLock::new(|| {
    match (
        is_x86_feature_detected!("avx2"),
        is_x86_feature_detected!("ermsb"),
    ) {
        (false, _) => [usize::MAX; 2],
        (true, true) => [usize::MAX, LONG],
        (true, false) => [PAGE; 2],
    }
});

/// Like `ptr::copy_nonoverlapping`. With `STREAM` a long destination goes past the caches, which suits
/// bytes that will not be read soon.
///
/// # Safety
/// As for `ptr::copy_nonoverlapping`.
#[inline(always)]
pub unsafe fn copy<const STREAM: bool>(from: *const u8, to: *mut u8, len: usize) {
    #[cfg(target_arch = "x86_64")]
    if len >= SHORTEST_OWN[usize::from(STREAM)] {
        // SAFETY: no slice is that long unless the CPU has AVX2, and the caller vouches for the rest.
        return unsafe {
            match len {
                PAGE => copy_page_avx2(from, to),
                LONG.. => copy_avx2::<STREAM>(from, to, len),
                _ => copy_avx2::<false>(from, to, len),
            }
        };
    }
    // SAFETY: the caller vouches for it.
    unsafe { std::ptr::copy_nonoverlapping(from, to, len) }
}

/// Copies `$len` bytes, a constant multiple of 256, with no loop. The compiler would turn the same in Rust
/// back into calls of `memcpy`. Eight loads come before their stores: a store straight after its load halves
/// an emulated CPU's speed.
#[cfg(target_arch = "x86_64")]
macro_rules! unrolled {
    ($store:literal, $from:expr, $to:expr, $len:expr) => {
        std::arch::asm!(
            ".set .Lcopied, 0",
            ".rept {len} / 256",
            ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
            r"vmovdqu ymm\n, [{from} + .Lcopied + 32 * \n]",
            ".endr",
            ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
            concat!($store, r" [{to} + .Lcopied + 32 * \n], ymm\n"),
            ".endr",
            ".set .Lcopied, .Lcopied + 256",
            ".endr",
            len = const $len,
            from = in(reg) $from,
            to = in(reg) $to,
            out("ymm0") _, out("ymm1") _, out("ymm2") _, out("ymm3") _,
            out("ymm4") _, out("ymm5") _, out("ymm6") _, out("ymm7") _,
            options(nostack, preserves_flags),
        )
    };
}

/// The commonest length, with no ends to deal with.
///
/// # Safety
/// As for `copy` of `PAGE` bytes, on a CPU with AVX2.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
#[inline(never)]
unsafe fn copy_page_avx2(from: *const u8, to: *mut u8) {
    // SAFETY: it reads and writes exactly the 4096 bytes that the caller vouches for.
    unsafe { unrolled!("vmovdqu", from, to, PAGE) };
    std::arch::x86_64::_mm256_zeroupper();
}

/// # Safety
/// As for `copy`, on a CPU with AVX2, and with `len` at least 32.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
#[inline(never)]
unsafe fn copy_avx2<const STREAM: bool>(from: *const u8, to: *mut u8, len: usize) {
    use std::arch::x86_64::{_mm_sfence, _mm256_zeroupper};
    const VECTOR: usize = 32;
    const STRIDE: usize = 32 * VECTOR;
    let head = to.addr().wrapping_neg() % VECTOR;
    let body_end = head + (len - head) / STRIDE * STRIDE;
    // SAFETY: the head, the strides and the tail together cover `len` bytes once. The strides' stores are
    // aligned by the choice of `head`, and the fence orders streamed ones before whatever follows.
    unsafe {
        if head > 0 {
            std::ptr::copy_nonoverlapping(from, to, head);
        }
        let (mut source, mut destination) = (from.add(head), to.add(head));
        while destination != to.add(body_end) {
            if STREAM {
                unrolled!("vmovntdq", source, destination, STRIDE);
            } else {
                unrolled!("vmovdqa", source, destination, STRIDE);
            }
            (source, destination) = (source.add(STRIDE), destination.add(STRIDE));
        }
        _mm256_zeroupper();
        if STREAM {
            _mm_sfence();
        }
        if len > body_end {
            std::ptr::copy_nonoverlapping(from.add(body_end), to.add(body_end), len - body_end);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Copier = unsafe fn(*const u8, *mut u8, usize);

    /// Also those that `copy` does not choose on this CPU.
    fn copiers(len: usize) -> Vec<Copier> {
        let mut copiers: Vec<Copier> = vec![copy::<false>, copy::<true>];
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2") {
            copiers.push(copy_avx2::<false>);
            if len == PAGE {
                // SAFETY: the CPU has AVX2, and the test asks for `PAGE` bytes.
                copiers.push(|from, to, _| unsafe { copy_page_avx2(from, to) });
            }
        }
        copiers
    }

    #[test]
    fn every_alignment_and_length_is_copied_exactly() {
        let source: Vec<u8> = (0..2 * LONG).map(|index| (index % 251) as u8 + 1).collect();
        for (start, len) in [
            (0, PAGE),
            (5, PAGE),
            (9, PAGE + 1),
            (0, LONG),
            (31, LONG + 1),
            (32, LONG + 1023),
            (63, LONG + 1055),
        ] {
            for copier in copiers(len) {
                let mut copied = vec![0; 2 * LONG];
                // SAFETY: both vectors have room for `len` bytes from where the pointers are.
                unsafe { copier(source[3..].as_ptr(), copied[start..].as_mut_ptr(), len) };
                assert!(
                    copied
                        == [
                            &vec![0; start],
                            &source[3..][..len],
                            &vec![0; 2 * LONG - start - len]
                        ]
                        .concat()
                );
            }
        }
    }
}
