use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::testing::*;
use crate::engine::testing::TestDisk;

const SIZE: u64 = 1 << 20;
const EVERYTHING: Terms = Terms {
    structured: true,
    allocation: true,
    kernel: false,
    sent_ahead: 0,
};

fn exchange(test: &TestDisk, transmission: &mut Transmission, input: Vec<u8>) -> (Vec<u8>, Pause) {
    transmission.replies().clear(0);
    let (_, pause) = transmission.run_batch(&mut test.disk.enter(), &input, 100);
    (transmission.replies().bytes().to_vec(), pause)
}

#[test]
fn allocation_needs_structured_replies_and_the_right_export() {
    let test = TestDisk::new(SIZE);
    let config = test.disk.config();
    let set = option(
        10,
        &[
            &[0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 15][..],
            b"base:allocation",
        ]
        .concat(),
    );
    let terms = |options: &[&[u8]]| {
        negotiate(
            &mut Script(&[&[0, 0, 0, 3], &options.concat()[..]].concat(), Vec::new()),
            &config,
        )
        .unwrap()
    };
    assert_eq!(
        terms(&[&option(8, &[]), &set, &option(7, &[0; 6])]),
        Some(EVERYTHING)
    );
    assert_eq!(terms(&[&set, &option(7, &[0; 6])]), Some(Terms::default()));
    assert_eq!(terms(&[&option(1, b"other")]), None);
}

#[test]
fn bad_requests_get_an_error_or_a_closed_connection() {
    let (test, mut transmission) = (TestDisk::new(SIZE), Transmission::new(Terms::default()));
    for (input, error) in [
        (request(0, command::READ, SIZE, 1), 22),
        (request(0, command::READ, u64::MAX, 512), 22),
        (request(0, command::READ, 0, MAX_PAYLOAD + 1), 22),
        (request(1 << 9, command::READ, 0, 512), 22),
        (request(0, command::BLOCK_STATUS, 0, 512), 22),
        (request(0, 77, 0, 0), 22),
        ([request(0, command::WRITE, SIZE, 1), vec![1]].concat(), 28),
    ] {
        assert_eq!(
            exchange(&test, &mut transmission, input).0,
            [&[0x67, 0x44, 0x66, 0x98, 0, 0, 0, error][..], &[9; 8]].concat()
        );
    }
    assert_eq!(
        exchange(
            &test,
            &mut transmission,
            request(0, command::WRITE, 0, MAX_PAYLOAD + 1)
        ),
        (vec![], Pause::Close)
    );
    assert_eq!(
        exchange(&test, &mut transmission, vec![0; 28]),
        (vec![], Pause::Close)
    );
}

#[test]
fn a_held_write_is_passed_by_a_read_and_lands_when_the_rule_goes() {
    let (test, mut transmission) = (TestDisk::new(SIZE), Transmission::new(Terms::default()));
    test.add_rule("hang --on write");
    let read = request(0, command::READ, 5, 1);
    let (replies, _) = exchange(
        &test,
        &mut transmission,
        [request(0, command::WRITE, 5, 1), vec![7], read.clone()].concat(),
    );
    assert_eq!(replies[16..], [0]);
    test.disk.clear_faults(None).unwrap();
    assert_eq!(exchange(&test, &mut transmission, read).0[32..], [7]);
}

#[test]
fn a_release_that_fills_a_batch_asks_for_another() {
    let (test, mut transmission) = (TestDisk::new(SIZE), Transmission::new(Terms::default()));
    test.add_rule("hang");
    exchange(
        &test,
        &mut transmission,
        request(0, command::READ, 0, SIZE as u32).repeat(2),
    );
    test.disk.clear_faults(None).unwrap();
    for _ in 0..2 {
        let (replies, pause) = exchange(&test, &mut transmission, Vec::new());
        assert_eq!((replies.len(), pause), (16 + SIZE as usize, Pause::Full));
    }
}

fn noise() -> impl Strategy<Value = Vec<u8>> {
    prop::collection::vec(
        prop_oneof![4 => Just(0), 1 => 0..20u8, 1 => any::<u8>()],
        0..40,
    )
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 512, rng_seed: RngSeed::Fixed(9), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_bytes_end_a_negotiation_without_a_panic(
        pieces in prop::collection::vec(prop_oneof![1 => noise(), 9 => (0..12u32, noise()).prop_map(|(number, data)| option(number, &data))], 0..8),
    ) {
        let config = TestDisk::new(SIZE).disk.config();
        let input = [vec![0, 0, 0, 3], pieces.concat()].concat();
        let mut script = Script(&input, Vec::new());
        let _ = negotiate(&mut script, &config);
        prop_assert!(script.1.starts_with(b"NBDMAGIC") && script.1.len() < 2048);
    }

    #[test]
    fn any_bytes_as_requests_take_bounded_memory_without_a_panic(
        pieces in prop::collection::vec(prop_oneof![
            1 => noise(),
            9 => (0..20u16, 0..9u16, prop_oneof![0..2 * SIZE, any::<u64>()], prop_oneof![8 => 0..9000u32, 1 => any::<u32>()]).prop_map(|(flags, command, offset, len)| {
                [request(flags / 2, command, offset, len), vec![1; if command == command::WRITE { len.min(9000) as usize } else { 0 }]].concat()
            }),
        ], 0..20),
        structured: bool,
    ) {
        let (test, mut transmission) = (TestDisk::new(SIZE), Transmission::new(if structured { EVERYTHING } else { Terms::default() }));
        let (replies, pause) = exchange(&test, &mut transmission, pieces.concat());
        prop_assert!(replies.len() <= BATCH_BYTES + MAX_PAYLOAD as usize + 28);
        prop_assert!(!matches!(pause, Pause::Needs(len) if len > MAX_PAYLOAD as usize + 28));
    }
}
