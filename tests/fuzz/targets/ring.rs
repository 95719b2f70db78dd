//! A ring whose bytes change at any moment: the reader ends in an error or runs dry, and never panics.
#![no_main]

use arbitrary::Arbitrary;
use uio::mock::Kernel;
use uio::{Command, Entry, SENSE_LEN, Status};

const RING_BYTES: usize = 2008;
const DATA_BYTES: usize = 16 << 10;
/// So many of the longest entry fit, with the padding at the wrap. The mock panics at a full ring.
const MOST_QUEUED: usize = 8;

/// A well-formed entry, to start from.
#[derive(Debug, Arbitrary)]
enum Queued {
    Command { cdb_len: u8, split: Vec<u8> },
    Abort { ids: [u16; 3], reset: bool },
}

#[derive(Debug, Arbitrary)]
enum Step {
    /// Into the mailbox or the ring.
    Overwrite(u16, Vec<u8>),
    /// Aligned, as every length and offset is.
    SetWord(u16, u32),
    Read,
    Drain,
    Complete {
        which: u8,
        fill: u16,
        status: u8,
    },
}

fn queue(kernel: &mut Kernel, entry: Queued) {
    match entry {
        Queued::Command { cdb_len, split } => {
            let split: Vec<usize> = split.into_iter().take(4).map(usize::from).collect();
            kernel.submit(&[0x28; 40][..usize::from(cdb_len % 40) + 1], &[], &split);
        }
        Queued::Abort { ids, reset } => kernel.abort(&ids, reset),
    }
}

/// Returns whether there was an entry.
fn read(kernel: &mut Kernel, held: &mut Vec<Command>) -> bool {
    let mut command = Command::default();
    let entry = kernel.ring().next_entry(&mut command);
    if entry == Ok(Some(Entry::Command)) {
        held.push(command);
    }
    matches!(entry, Ok(Some(_)))
}

fn complete(kernel: &mut Kernel, command: &Command, fill: u16, status: Status) -> bool {
    let ring = kernel.memory().to_vec();
    let mut buffer = kernel.ring().buffer(command);
    let mut left = buffer.remaining().min(fill.into());
    while left > 0 {
        let piece = buffer.take(left);
        assert!(!piece.is_empty(), "the buffer ends early");
        piece.fill(0xa5);
        left -= piece.len();
    }
    let completion = buffer.finish(status);
    assert!(kernel.memory() == ring, "a buffer lies in the ring");
    let sense = [0x70; SENSE_LEN];
    kernel.ring().complete(command, completion, &sense).is_ok()
}

fn overwrite(kernel: &mut Kernel, at: usize, bytes: &[u8]) {
    let memory = kernel.memory();
    let at = at % memory.len();
    for (old, new) in memory[at..].iter_mut().zip(bytes) {
        *old = *new;
    }
}

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<Queued>, Vec<Step>)| {
    let (earlier, queued, steps) = input;
    let (kernel, held) = (&mut Kernel::new(RING_BYTES, DATA_BYTES), &mut Vec::new());
    // Earlier commands move the start, so that the entries may wrap.
    for _ in 0..earlier % 20 {
        kernel.submit(&[0; 6], &[], &[]);
        assert!(read(kernel, held));
        assert!(complete(kernel, &held.remove(0), 0, Status::Good));
        assert_eq!(kernel.reap().len(), 1);
    }
    for entry in queued.into_iter().take(MOST_QUEUED) {
        queue(kernel, entry);
    }
    for step in steps {
        match step {
            Step::Overwrite(at, bytes) => overwrite(kernel, at.into(), &bytes),
            Step::SetWord(at, word) => overwrite(kernel, usize::from(at) * 4, &word.to_ne_bytes()),
            Step::Read => _ = read(kernel, held),
            Step::Drain => {
                let ended = (0..=2 * RING_BYTES / 8).any(|_| !read(kernel, held));
                assert!(ended, "the reader goes round in circles");
            }
            Step::Complete { .. } if held.is_empty() => {}
            Step::Complete {
                which,
                fill,
                status,
            } => {
                let statuses = [Status::Good, Status::CheckCondition, Status::Busy];
                let command = held.swap_remove(usize::from(which) % held.len());
                complete(kernel, &command, fill, statuses[usize::from(status % 3)]);
            }
        }
    }
});
