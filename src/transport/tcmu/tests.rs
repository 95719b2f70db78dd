//! The queue between the mock kernel and a real store.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use uio::mock::{Kernel, Reply, STALE};

use super::queue::Queue;
use crate::engine::testing::TestDisk;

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

struct Rig {
    test: TestDisk,
    kernel: Kernel,
    queue: Queue,
    /// A path is being unplugged.
    returning: bool,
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

impl Rig {
    fn new() -> Rig {
        let test = TestDisk::new(SIZE as u64);
        let queue = Queue::new(&test.disk, None, 2048, 16);
        Rig {
            test,
            kernel: Kernel::new(16 << 10, 4 << 20),
            queue,
            returning: false,
        }
    }

    fn batch(&mut self, sent: Instant) {
        let mut session = self.test.disk.enter();
        self.queue
            .run_batch(self.kernel.ring(), &mut session, sent, || self.returning)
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

    fn with_a_write_held(sent: Instant) -> (Rig, u16) {
        let mut rig = Rig::new();
        rig.test.add_rule("hang --on write");
        let id = rig.kernel.submit(&cdb(WRITE, 0, 1), &[7; 512], &[512]);
        rig.batch(sent);
        (rig, id)
    }
}

#[test]
fn a_warm_disk_allocates_nothing() {
    let mut rig = Rig::new();
    rig.ask(&cdb(WRITE, 0, 64), &[], &[32768]);
    for (opcode, blocks) in [(READ, 8), (WRITE, 8), (READ, 64), (WRITE, 64)] {
        rig.kernel
            .submit(&cdb(opcode, 0, blocks), &[], &[63, blocks * 512 - 63]);
    }
    let before = ALLOCATIONS.get();
    rig.batch(Instant::now());
    assert_eq!(ALLOCATIONS.get(), before);
    assert!(
        rig.kernel
            .reap()
            .iter()
            .map(|reply| reply.status)
            .eq([0; 4])
            && ALLOCATIONS.get() > before
    );
}

#[test]
fn a_full_queue_runs_nothing_and_shows_no_stale_byte() {
    let mut rig = Rig::new();
    rig.test.add_rule("queue-full --count 2");
    assert_eq!(rig.ask(&cdb(WRITE, 0, 1), &[7; 512], &[512]).status, 0x28);
    let reply = rig.ask(&cdb(READ, 0, 1), &[], &[512]);
    assert!(reply.status == 0x28 && !reply.data.contains(&STALE));
    assert_eq!(rig.first_byte(), 0);
}

#[test]
fn a_batch_is_bounded() {
    let mut rig = Rig::new();
    for _ in 0..40 {
        rig.kernel.submit(&cdb(READ, 0, 1), &[], &[512]);
    }
    assert_eq!([(); 4].map(|()| rig.replies().len()), [16, 16, 8, 0]);
    assert_eq!(rig.test.disk.stats.totals(512).doorbells, 3);
}

#[test]
fn a_held_write_is_passed_by_others_and_lands_when_its_rule_goes() {
    let (mut rig, id) = Rig::with_a_write_held(Instant::now());
    assert_eq!(rig.first_byte(), 0);
    rig.test.disk.clear_faults(None).unwrap();
    assert!(matches!(rig.replies()[..], [Reply { id: done, status: 0, .. }] if done == id));
    assert_eq!(rig.first_byte(), 7);
}

#[test]
fn a_held_write_never_lands_after_an_abort_a_timeout_or_a_rollback() {
    for ending in ["abort", "timeout", "rollback"] {
        let age = Duration::from_secs(if ending == "timeout" { 28 } else { 0 });
        let (mut rig, id) = Rig::with_a_write_held(Instant::now() - age);
        match ending {
            "abort" => rig.kernel.abort(&[id], false),
            "rollback" => rig
                .test
                .disk
                .snapshot("s")
                .and_then(|()| {
                    rig.test
                        .disk
                        .rollback(rig.test.disk.check_rollback("s").unwrap())
                })
                .unwrap(),
            _ => {}
        }
        rig.test.disk.clear_faults(None).unwrap();
        assert!(
            matches!(rig.replies()[..], [Reply { status: 2, .. }]),
            "{ending}"
        );
        rig.ask(&[0; 6], &[], &[]);
        assert_eq!(rig.first_byte(), 0, "{ending}");
    }
}

impl Rig {
    fn sense_of(reply: &Reply) -> String {
        let information = u32::from_be_bytes(reply.sense[3..7].try_into().unwrap());
        let at = if reply.sense[0] & 0x80 == 0 {
            String::new()
        } else {
            format!(" at {information}")
        };
        format!(
            "{:02X}/{:02X}/{:02X}{at}",
            reply.sense[2], reply.sense[12], reply.sense[13]
        )
    }

    fn refusal(&mut self, cdb: &[u8], data: &[u8]) -> String {
        let reply = self.ask(cdb, data, &[data.len()]);
        assert_eq!(reply.status, 2);
        Rig::sense_of(&reply)
    }

    fn hits(&self) -> Vec<u64> {
        self.test
            .disk
            .report_faults()
            .iter()
            .map(|rule| rule.hits)
            .collect()
    }
}

#[test]
fn a_write_held_at_a_rollback_gets_a_sense_that_linux_does_not_retry() {
    let (mut rig, _) = Rig::with_a_write_held(Instant::now());
    rig.test
        .disk
        .snapshot("s")
        .and_then(|()| {
            rig.test
                .disk
                .rollback(rig.test.disk.check_rollback("s").unwrap())
        })
        .unwrap();
    assert_eq!(Rig::sense_of(&rig.replies()[0]), "04/44/00");
}

#[test]
fn a_returned_command_takes_up_its_wait_and_is_not_judged_again() {
    let (mut rig, _) = Rig::with_a_write_held(Instant::now());
    rig.returning = true;
    assert!(matches!(rig.replies()[..], [Reply { status: 8, .. }]));
    rig.returning = false;
    rig.kernel.submit(&cdb(WRITE, 0, 1), &[7; 512], &[512]);
    assert_eq!((rig.replies().len(), rig.hits()), (0, vec![1]));
    rig.test.disk.clear_faults(None).unwrap();
    assert_eq!((rig.replies()[0].status, rig.first_byte()), (0, 7));
}

#[test]
fn writes_pass_the_rules_only_until_the_rollback_and_heal_nothing() {
    let mut rig = Rig::new();
    let disk = rig.test.disk.clone();
    rig.test.add_rule("bad-sector --on any --lba 0");
    disk.snapshot("s").unwrap();
    disk.while_draining(|| {
        assert_eq!(rig.ask(&cdb(WRITE, 0, 1), &[7; 512], &[512]).status, 0);
        disk.rollback(disk.check_rollback("s").unwrap()).unwrap();
        assert_eq!(rig.refusal(&[0; 6], &[]), "06/28/00");
        assert_eq!(rig.refusal(&cdb(WRITE, 0, 1), &[7; 512]), "03/0C/00 at 0");
    });
}

#[test]
fn a_failed_ring_is_not_ready_and_its_disk_is() {
    let mut rig = Rig::new();
    rig.queue.fail();
    rig.test.disk.edit(|_| ()).unwrap();
    assert_eq!(rig.refusal(&cdb(READ, 0, 1), &[0; 512]), "02/04/03");
    assert!(rig.test.disk.state().is_plain());
}

/// A copy within the disk, by way of the target that needs no descriptor.
fn copy(from: u64, to: u64, blocks: u8) -> ([u8; 16], Vec<u8>) {
    let header = [0, 0x18, 0, 0, 0, 0, 0, 0, 0, 0, 0, 28, 0, 0, 0, 0];
    let segment = [2, 0, 0, 24, 0xFF, 0xFF, 0xFF, 0xFF, 0, 0, 0, blocks];
    let list = [
        &header[..],
        &segment,
        &from.to_be_bytes(),
        &to.to_be_bytes(),
    ]
    .concat();
    ([0x83, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 44, 0, 0], list)
}

#[test]
fn rules_reach_the_blocks_of_parameter_lists_and_of_commands_that_read_to_write() {
    let mut rig = Rig::new();
    rig.ask(&cdb(WRITE, 0, 1), &[7; 512], &[512]);
    rig.test.add_rule("bad-sector --lba 21");
    rig.test.add_rule("bad-sector --on write --lba 31");
    rig.test.add_rule("error --on write --lba 41");
    for (from, to, expected) in [
        (20, 0, "03/11/00 at 21"),
        (0, 30, "03/0C/00 at 31"),
        (0, 40, "04/44/00"),
    ] {
        let (cdb, list) = copy(from, to, 2);
        assert_eq!(rig.refusal(&cdb, &list), expected);
    }
    let range = |lba: u64| [&lba.to_be_bytes()[..], &[0, 0, 0, 1, 0, 0, 0, 0]].concat();
    let list = [vec![0, 38, 0, 32, 0, 0, 0, 0], range(0), range(41)].concat();
    assert_eq!(rig.refusal(&cdb(0x42, 0, list.len()), &list), "04/44/00");
    let sixteen =
        |opcode, lba, blocks| [opcode, 0, 0, 0, 0, 0, 0, 0, 0, lba, 0, 0, 0, blocks, 0, 0];
    assert_eq!(
        rig.refusal(&sixteen(0x89, 21, 1), &[0; 1024]),
        "03/11/00 at 21"
    );
    assert_eq!(
        rig.refusal(&sixteen(0x8B, 21, 1), &[1; 512]),
        "03/11/00 at 21"
    );
    // An atomic write stores nothing, so it must not name a block that Linux would count up to.
    assert_eq!(rig.refusal(&sixteen(0x9C, 30, 2), &[1; 1024]), "03/0C/00");
    assert_eq!(
        (
            rig.first_byte(),
            rig.ask(&cdb(READ, 30, 1), &[], &[512]).data[0]
        ),
        (7, 0)
    );
    // WRITE AND VERIFY stops at the bad block as a WRITE does.
    assert_eq!(rig.refusal(&cdb(0x2E, 30, 2), &[9; 1024]), "03/0C/00 at 31");
    assert_eq!(
        rig.ask(&cdb(READ, 30, 2), &[], &[1024]).data,
        [[9; 512], [0; 512]].concat()
    );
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
        let (mut rig, mut model) = (Rig::new(), vec![0; SIZE]);
        for (fill, lba, blocks, cuts) in commands {
            let (bytes, split) = (&mut model[lba * 512..][..blocks * 512], split(blocks * 512, &cuts));
            if let Some(fill) = fill {
                bytes.iter_mut().enumerate().for_each(|(index, byte)| *byte = fill ^ (index % 251) as u8);
            }
            let reply = rig.ask(&cdb(if fill.is_some() { WRITE } else { READ }, lba, blocks), if fill.is_some() { bytes } else { &[] }, &split);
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
        let mut rig = Rig::new();
        for (opcode, rest, split) in commands {
            let reply = rig.ask(&[&[opcode], &rest[..]].concat(), &[], &split);
            let asks_for_data = matches!(opcode, 0x03 | 0x12 | 0x1A | 0x25 | 0x5A);
            prop_assert!(reply.status == 2 || reply.status == 0 && !(asks_for_data && reply.data.ends_with(&[STALE; 2])));
        }
    }
}
