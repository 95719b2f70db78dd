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

fn gibibytes_a_second(copier: Copier, store: &mut [u8], buffer: &mut [u8], writes: bool) -> f64 {
    let began = Instant::now();
    for piece in store.chunks_exact_mut(buffer.len()) {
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

fn main() -> std::io::Result<()> {
    let (mut store, mut buffer) = (
        memmap2::MmapMut::map_anon(STORE)?,
        memmap2::MmapMut::map_anon(1 << 20)?,
    );
    store.fill(1);
    buffer.fill(2);
    println!(
        "GiB/s, median of {ROUNDS} interleaved rounds\n{:12} {:>6} {:>6}",
        "", "memcpy", "ours"
    );
    for (verb, ours) in [
        ("read", copy::copy::<false> as Copier),
        ("write", copy::copy::<true>),
    ] {
        for len in [copy::PAGE, copy::LONG, 1 << 20] {
            let mut time = |copier| {
                gibibytes_a_second(copier, &mut store, &mut buffer[..len], verb == "write")
            };
            let rounds: Vec<_> = (0..ROUNDS)
                .map(|_| [time(std::ptr::copy_nonoverlapping), time(ours)])
                .collect();
            let [library, ours] = [0, 1].map(|copier| {
                let mut speeds: Vec<_> = rounds.iter().map(|round| round[copier]).collect();
                speeds.sort_by(f64::total_cmp);
                speeds[ROUNDS / 2]
            });
            println!(
                "{verb:5} {:5}K {library:6.1} {ours:6.1} ({:.2}x)",
                len >> 10,
                ours / library
            );
        }
    }
    Ok(())
}
