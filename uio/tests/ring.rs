//! The ring against the mock kernel.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use uio::mock::Kernel;
use uio::{Command, Entry, SENSE_LEN, Status, TaskManagement};

const NO_SENSE: [u8; SENSE_LEN] = [0; SENSE_LEN];

fn next_command(kernel: &mut Kernel) -> Command {
    let mut command = Command::default();
    assert_eq!(
        kernel.ring().next_entry(&mut command),
        Ok(Some(Entry::Command))
    );
    command
}

/// Fills the first `len` bytes of the buffer with the command's opcode.
fn answer(kernel: &mut Kernel, command: &Command, mut len: usize, status: Status) {
    let mut buffer = kernel.ring().buffer(command);
    while len > 0 && buffer.remaining() > 0 {
        let piece = buffer.take(len);
        piece.fill(command.cdb()[0]);
        len -= piece.len();
    }
    let completion = buffer.finish(status);
    kernel
        .ring()
        .complete(command, completion, &NO_SENSE)
        .unwrap();
}

#[test]
fn a_short_reply_is_measured_and_the_rest_zeroed() {
    let mut kernel = Kernel::new(1000, 4096);
    kernel.submit(&[0x12; 6], &[], &[63, 449]);
    let command = next_command(&mut kernel);
    answer(&mut kernel, &command, 96, Status::Good);
    let reply = kernel.reap().remove(0);
    assert_eq!(reply.read_len, Some(96));
    assert_eq!(reply.data, [vec![0x12; 96], vec![0; 416]].concat());
}

#[test]
fn a_check_condition_carries_the_bytes_it_names_and_no_others() {
    for (taken, len, sent) in [
        (512, 40, 40),
        (63, 63, 63),
        (300, 100, 100),
        (512, 512, 512),
        (512, 999, 512),
    ] {
        let mut kernel = Kernel::new(1000, 4096);
        kernel.submit(&[0x28; 10], &[], &[63, 449]);
        let command = next_command(&mut kernel);
        let mut buffer = kernel.ring().buffer(&command);
        buffer.take(63).fill(7);
        buffer.take(taken - 63).fill(7);
        let completion = buffer.finish_with_data(Status::CheckCondition, len);
        kernel
            .ring()
            .complete(&command, completion, &[3; SENSE_LEN])
            .unwrap();
        let reply = kernel.reap().remove(0);
        assert_eq!(
            (reply.status, reply.sense[0], reply.read_len),
            (2, 3, Some(sent as u32))
        );
        assert_eq!(reply.data, [vec![7; sent], vec![0; 512 - sent]].concat());
    }
}

#[test]
fn a_reply_of_no_bytes_shows_no_stale_byte() {
    for status in [Status::Good, Status::CheckCondition] {
        let mut kernel = Kernel::new(1000, 4096);
        kernel.submit(&[0x28; 10], &[], &[63, 449]);
        let command = next_command(&mut kernel);
        let completion = kernel.ring().buffer(&command).finish_with_data(status, 0);
        kernel
            .ring()
            .complete(&command, completion, &NO_SENSE)
            .unwrap();
        let reply = kernel.reap().remove(0);
        // Without a length, the kernel sends no data with a CHECK CONDITION and all of it otherwise.
        assert_eq!(reply.read_len, None);
        assert!(status == Status::CheckCondition || reply.data == [0; 512]);
    }
}

#[test]
fn a_busy_command_shows_no_stale_byte() {
    let mut kernel = Kernel::new(1000, 4096);
    kernel.submit(&[0x28; 10], &[], &[512]);
    let command = next_command(&mut kernel);
    answer(&mut kernel, &command, 0, Status::Busy);
    let reply = kernel.reap().remove(0);
    assert_eq!((reply.status, reply.data), (8, vec![0; 512]));
}

#[test]
fn an_abort_passes_a_held_command() {
    let mut kernel = Kernel::new(1000, 4096);
    let id = kernel.submit(&[0x28; 10], &[], &[512]);
    let held = next_command(&mut kernel);
    kernel.abort(&[id], true);
    let expected = Entry::TaskManagement(Box::new(TaskManagement {
        reset: true,
        aborted: vec![id],
    }));
    assert_eq!(
        kernel.ring().next_entry(&mut Command::default()),
        Ok(Some(expected))
    );
    assert!(kernel.reap().is_empty());
    answer(&mut kernel, &held, 0, Status::Busy);
    assert_eq!(kernel.reap()[0].id, id);
}

#[test]
fn a_stale_command_has_no_data_and_cannot_be_completed() {
    fn read(kernel: &mut Kernel) -> Command {
        kernel.submit(&[0x28; 10], &[], &[512]);
        next_command(kernel)
    }
    let stale_commands: [fn(&mut Kernel) -> Command; 5] = [
        |_| Command::default(),
        |_| read(&mut Kernel::new(1000, 4096)),
        |kernel| {
            let command = read(kernel);
            answer(kernel, &command.clone(), 512, Status::Good);
            command
        },
        |kernel| {
            let (held, passing) = (read(kernel), read(kernel));
            answer(kernel, &held, 512, Status::Good);
            answer(kernel, &passing, 512, Status::Good);
            held
        },
        |kernel| {
            let (held, _) = (read(kernel), read(kernel));
            kernel.reset();
            held
        },
    ];
    for make_stale in stale_commands {
        let mut kernel = Kernel::new(1000, 4096);
        let stale = make_stale(&mut kernel);
        kernel.reap();
        // This one has the stale command's pages.
        let id = kernel.submit(&[0x2A; 10], &[5; 512], &[512]);
        let current = next_command(&mut kernel);
        let buffer = kernel.ring().buffer(&stale);
        assert_eq!(buffer.remaining(), 0);
        let completion = buffer.finish(Status::Good);
        assert!(
            kernel
                .ring()
                .complete(&stale, completion, &NO_SENSE)
                .is_err()
        );
        assert!(kernel.reap().is_empty());
        assert_eq!(kernel.ring().buffer(&current).take(512), [5; 512]);
        answer(&mut kernel, &current, 512, Status::Good);
        assert_eq!(kernel.reap()[0].id, id);
    }
}

#[test]
fn an_unknown_entry_is_flagged_and_skipped() {
    let mut kernel = Kernel::new(1000, 4096);
    kernel.abort(&[], false);
    kernel.memory()[128] |= 7;
    let id = kernel.submit(&[0; 6], &[], &[]);
    assert_eq!(next_command(&mut kernel).id(), id);
    assert_eq!(kernel.memory()[128 + 7], 1);
}

#[test]
fn each_bad_offset_is_an_error() {
    let (head, len_op, iovec_count, cdb_offset, iovec_base, iovec_len) =
        (12, 128, 136, 152, 176, 184);
    for field in [head, len_op, iovec_count, cdb_offset, iovec_base, iovec_len] {
        let mut kernel = Kernel::new(1000, 4096);
        kernel.submit(&[0x28; 10], &[], &[512]);
        kernel.memory()[field + 2] = 0x7F;
        assert!(
            kernel.ring().next_entry(&mut Command::default()).is_err(),
            "byte {field}"
        );
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn commands_complete_in_any_order_across_the_wrap(
        steps in prop::collection::vec((1..=255u8, prop::collection::vec(0..300usize, 0..6), any::<prop::sample::Index>()), 1..80),
    ) {
        let mut kernel = Kernel::new(1304, 1 << 18);
        let mut held = Vec::new();
        for (opcode, split, choice) in steps {
            let id = kernel.submit(&[opcode; 12], &[], &split);
            held.push((next_command(&mut kernel), id, opcode, split.iter().sum::<usize>()));
            if held.len() > 3 {
                let (command, id, opcode, len) = held.swap_remove(choice.index(held.len()));
                answer(&mut kernel, &command, len, Status::Good);
                let replies: Vec<_> = kernel.reap().into_iter().map(|reply| (reply.id, reply.data)).collect();
                prop_assert_eq!(replies, [(id, vec![opcode; len])]);
            }
        }
    }

    #[test]
    fn a_corrupt_ring_ends_in_an_error_or_runs_dry(damage in prop::collection::vec((12..700usize, any::<u8>()), 1..40)) {
        let mut kernel = Kernel::new(1000, 4096);
        for opcode in 0..3 {
            kernel.submit(&[opcode; 10], &[], &[100, 200]);
            kernel.abort(&[1, 2], false);
        }
        for (offset, byte) in damage {
            kernel.memory()[offset] = byte;
        }
        let mut command = Command::default();
        let mut entries = 0;
        while let Ok(Some(entry)) = kernel.ring().next_entry(&mut command) {
            entries += 1;
            prop_assert!(entries <= 1000 / 8, "the reader goes round in circles");
            if entry == Entry::Command {
                answer(&mut kernel, &command, usize::MAX, Status::Good);
            }
        }
    }
}
