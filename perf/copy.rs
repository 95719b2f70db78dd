//! The store's copies against the C library's, on this machine's own CPU:
//! `cargo run --release --example copy`.
//!
//! As in the daemon, one side is a buffer that stays in the caches and the other a store that cannot.
#![allow(unsafe_code)]

#[path = "../src/engine/store/copy.rs"]
mod copy;

use std::hint::black_box;
use std::time::Instant;

const STORE: usize = 1 << 30;
const ROUNDS: usize = 7;

type Copier = unsafe fn(*const u8, *mut u8, usize);

/// Visits the store's pieces `step` apart, over and over, until it has copied `STORE` bytes.
fn gibibytes_a_second(
    copier: Copier,
    store: &mut [u8],
    step: usize,
    buffer: &mut [u8],
    writes: bool,
) -> f64 {
    let (len, pieces) = (buffer.len(), store.len() / buffer.len());
    let began = Instant::now();
    for index in 0..STORE / len {
        let piece = &mut store[index * step % pieces * len..][..len];
        let (from, to) = if writes {
            (buffer.as_ptr(), piece.as_mut_ptr())
        } else {
            (piece.as_ptr(), buffer.as_mut_ptr())
        };
        // SAFETY: two distinct slices of this length.
        unsafe { copier(black_box(from), black_box(to), piece.len()) };
    }
    1.0 / began.elapsed().as_secs_f64()
}

/// What the store does not do: a single page past the caches.
///
/// # Safety
/// As for `ptr::copy_nonoverlapping`, with `to` and `len` multiples of 16.
#[cfg(target_arch = "x86_64")]
unsafe fn stream(from: *const u8, to: *mut u8, len: usize) {
    use std::arch::x86_64::{_mm_loadu_si128, _mm_sfence, _mm_stream_si128};
    // SAFETY: the caller vouches for the bytes and their alignment, and every x86-64 CPU has SSE2.
    unsafe {
        for at in (0..len).step_by(16) {
            _mm_stream_si128(to.add(at).cast(), _mm_loadu_si128(from.add(at).cast()));
        }
        _mm_sfence();
    }
}

fn compare(name: &str, other: Copier, mut time: impl FnMut(Copier) -> f64) {
    let rounds: Vec<_> = (0..ROUNDS)
        .map(|_| [time(std::ptr::copy_nonoverlapping), time(other)])
        .collect();
    let [library, other] = [0, 1].map(|copier| {
        let mut speeds: Vec<_> = rounds.iter().map(|round| round[copier]).collect();
        speeds.sort_by(f64::total_cmp);
        speeds[ROUNDS / 2]
    });
    println!(
        "{name:40} {library:6.1} {other:6.1} ({:.2}x)",
        other / library
    );
}

fn main() -> std::io::Result<()> {
    let (mut store, mut buffer) = (
        memmap2::MmapMut::map_anon(STORE)?,
        memmap2::MmapMut::map_anon(1 << 20)?,
    );
    // As the store has, if the kernel gives them.
    let _ = store.advise(memmap2::Advice::HugePage);
    store.fill(1);
    buffer.fill(2);
    println!(
        "GiB/s, median of {ROUNDS} interleaved rounds\n{:40} memcpy  other",
        ""
    );
    for (verb, ours) in [
        ("read", copy::copy::<false> as Copier),
        ("write", copy::copy::<true>),
    ] {
        for len in [copy::PAGE, copy::LONG, 1 << 20] {
            compare(
                &format!("our {verb} of {} KiB", len >> 10),
                ours,
                |copier| {
                    gibibytes_a_second(copier, &mut store, 1, &mut buffer[..len], verb == "write")
                },
            );
        }
    }
    #[cfg(target_arch = "x86_64")]
    for len in [1 << 20, 32 << 20, STORE] {
        const SCATTERING_STEP: usize = 40503;
        compare(
            &format!("4 KiB streamed, scattered over {} MiB", len >> 20),
            stream,
            |copier| {
                let page = &mut buffer[..copy::PAGE];
                gibibytes_a_second(copier, &mut store[..len], SCATTERING_STEP, page, true)
            },
        );
    }
    Ok(())
}
