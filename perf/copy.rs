//! The store's copies against the C library's, on this machine's own CPU:
//! `cargo run --release --example copy`.
//!
//! As in the daemon, one side is a buffer that stays in the caches and the other a store that cannot.
#![allow(unsafe_code)]

#[path = "../src/store/copy.rs"]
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
    let copiers: [Copier; 3] = [
        std::ptr::copy_nonoverlapping,
        copy::copy::<false>,
        copy::copy::<true>,
    ];
    let (mut store, mut buffer) = (
        memmap2::MmapMut::map_anon(STORE)?,
        memmap2::MmapMut::map_anon(1 << 20)?,
    );
    store.fill(1);
    buffer.fill(2);
    println!(
        "GiB/s, median of {ROUNDS} interleaved rounds\n{:12} {:>8} {:>14} {:>14}",
        "", "memcpy", "vectors", "streamed"
    );
    for (writes, len) in [false, true]
        .into_iter()
        .flat_map(|writes| [copy::PAGE, copy::LONG, 1 << 20].map(|len| (writes, len)))
    {
        let rounds: Vec<_> = (0..ROUNDS)
            .map(|_| {
                copiers.map(|copier| {
                    gibibytes_a_second(copier, &mut store, &mut buffer[..len], writes)
                })
            })
            .collect();
        let [library, vectors, streamed] = [0, 1, 2].map(|copier| {
            let mut speeds: Vec<_> = rounds.iter().map(|round| round[copier]).collect();
            speeds.sort_by(f64::total_cmp);
            speeds[ROUNDS / 2]
        });
        let job = format!("{} {}K", if writes { "write" } else { "read" }, len >> 10);
        println!(
            "{job:12} {library:8.1} {vectors:6.1} ({:.2}x) {streamed:6.1} ({:.2}x)",
            vectors / library,
            streamed / library
        );
    }
    Ok(())
}
