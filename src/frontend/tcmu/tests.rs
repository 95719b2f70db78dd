//! The queue between the mock kernel and a real store.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use uio::mock::{Kernel, Reply, STALE};

use super::queue::Queue;
use crate::disk::testing::TestDisk;
use crate::fault::RuleArgs;

const SIZE: usize = 256 << 10;
const READ: u8 = 0x28;
const WRITE: u8 = 0x2A;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[allow(unsafe_code)]
// SAFETY: every call is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the ones that `System` asks for.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

struct Bench {
    test: TestDisk,
    kernel: Kernel,
    queue: Queue,
}

fn cdb(opcode: u8, lba: usize, blocks: usize) -> Vec<u8> {
    [
        &[opcode, 0][..],
        &(lba as u32).to_be_bytes(),
        &[0],
        &(blocks as u16).to_be_bytes(),
        &[0],
    ]
    .concat()
}

impl Bench {
    fn new() -> Bench {
        let test = TestDisk::new(SIZE as u64);
        let queue = Queue::new(&test.disk, None, 2048, 16);
        Bench {
            test,
            kernel: Kernel::new(16 << 10, 4 << 20),
            queue,
        }
    }

    fn batch(&mut self, sent: Instant) {
        let mut session = self.test.disk.enter();
        self.queue
            .run_batch(self.kernel.ring(), &mut session, sent)
            .unwrap();
        session.leave(Duration::ZERO);
    }

    fn replies(&mut self) -> Vec<Reply> {
        self.batch(Instant::now());
        self.kernel.reap()
    }

    fn ask(&mut self, cdb: &[u8], data: &[u8], split: &[usize]) -> Reply {
        self.kernel.submit(cdb, data, split);
        self.replies().remove(0)
    }

    fn first_byte(&mut self) -> u8 {
        self.ask(&cdb(READ, 0, 1), &[], &[512]).data[0]
    }

    fn with_a_write_held(sent: Instant) -> (Bench, u16) {
        let mut bench = Bench::new();
        bench
            .test
            .disk
            .add_fault(RuleArgs::parse_rule("hang --on write").unwrap())
            .unwrap();
        let id = bench.kernel.submit(&cdb(WRITE, 0, 1), &[7; 512], &[512]);
        bench.batch(sent);
        (bench, id)
    }
}

#[test]
fn a_warm_disk_allocates_nothing() {
    let mut bench = Bench::new();
    bench.ask(&cdb(WRITE, 0, 64), &[], &[32768]);
    for (opcode, blocks) in [(READ, 8), (WRITE, 8), (READ, 64), (WRITE, 64)] {
        bench
            .kernel
            .submit(&cdb(opcode, 0, blocks), &[], &[63, blocks * 512 - 63]);
    }
    let before = ALLOCATIONS.get();
    bench.batch(Instant::now());
    assert_eq!(ALLOCATIONS.get(), before);
    assert!(
        bench
            .kernel
            .reap()
            .iter()
            .map(|reply| reply.status)
            .eq([0; 4])
            && ALLOCATIONS.get() > before
    );
}

#[test]
fn a_batch_is_bounded() {
    let mut bench = Bench::new();
    for _ in 0..40 {
        bench.kernel.submit(&cdb(READ, 0, 1), &[], &[512]);
    }
    assert_eq!([(); 4].map(|()| bench.replies().len()), [16, 16, 8, 0]);
    assert_eq!(bench.test.disk.stats.totals(512).doorbells, 3);
}

#[test]
fn a_held_write_is_passed_by_others_and_lands_when_its_rule_goes() {
    let (mut bench, id) = Bench::with_a_write_held(Instant::now());
    assert_eq!(bench.first_byte(), 0);
    bench.test.disk.clear_faults(None).unwrap();
    assert!(matches!(bench.replies()[..], [Reply { id: done, status: 0, .. }] if done == id));
    assert_eq!(bench.first_byte(), 7);
}

#[test]
fn a_held_write_never_lands_after_an_abort_a_timeout_or_a_rollback() {
    for ending in ["abort", "timeout", "rollback"] {
        let age = Duration::from_secs(if ending == "timeout" { 28 } else { 0 });
        let (mut bench, id) = Bench::with_a_write_held(Instant::now() - age);
        match ending {
            "abort" => bench.kernel.abort(&[id], false),
            "rollback" => bench
                .test
                .disk
                .snapshot("s")
                .and_then(|()| bench.test.disk.rollback("s"))
                .unwrap(),
            _ => {}
        }
        bench.test.disk.clear_faults(None).unwrap();
        assert!(
            matches!(bench.replies()[..], [Reply { status: 2, .. }]),
            "{ending}"
        );
        bench.ask(&[0; 6], &[], &[]);
        assert_eq!(bench.first_byte(), 0, "{ending}");
    }
}

fn split(len: usize, cuts: &[prop::sample::Index]) -> Vec<usize> {
    let mut edges: Vec<_> = cuts
        .iter()
        .map(|cut| cut.index(len + 1))
        .chain([0, len])
        .collect();
    edges.sort_unstable();
    edges.windows(2).map(|pair| pair[1] - pair[0]).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(2), failure_persistence: None, ..Default::default() })]

    #[test]
    fn reads_and_writes_split_anywhere_match_a_plain_model(
        commands in prop::collection::vec((any::<Option<u8>>(), 0..448usize, 1..64usize, prop::collection::vec(any::<prop::sample::Index>(), 0..5)), 1..40),
    ) {
        let (mut bench, mut model) = (Bench::new(), vec![0; SIZE]);
        for (fill, lba, blocks, cuts) in commands {
            let (bytes, split) = (&mut model[lba * 512..][..blocks * 512], split(blocks * 512, &cuts));
            if let Some(fill) = fill {
                bytes.iter_mut().enumerate().for_each(|(index, byte)| *byte = fill ^ (index % 251) as u8);
            }
            let reply = bench.ask(&cdb(if fill.is_some() { WRITE } else { READ }, lba, blocks), if fill.is_some() { bytes } else { &[] }, &split);
            prop_assert!(reply.status == 0 && reply.data == bytes);
        }
    }

    #[test]
    fn any_command_is_answered_and_no_inquiry_shows_a_stale_byte(
        commands in prop::collection::vec((
            prop::sample::select(scsi::opcodes().iter().map(|row| row.code()).chain([0xC0]).collect::<Vec<_>>()),
            prop::collection::vec(prop_oneof![8 => Just(0), 2 => 0..9u8, 1 => any::<u8>()], 15),
            prop::collection::vec(0..3000usize, 0..4),
        ), 1..60),
    ) {
        let mut bench = Bench::new();
        for (opcode, rest, split) in commands {
            let reply = bench.ask(&[&[opcode], &rest[..]].concat(), &[], &split);
            let asks_for_data = matches!(opcode, 0x03 | 0x12 | 0x1A | 0x25 | 0x5A);
            prop_assert!(reply.status == 2 || reply.status == 0 && !(asks_for_data && reply.data.ends_with(&[STALE; 2])));
        }
    }
}
