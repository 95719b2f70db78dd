//! The same requests and rules through all three transports, against one model of the bytes.

mod clients;
mod model;

use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use crate::api::{Cache, Cut, Keep, Options, Rule};
use crate::engine::testing::TestDisk;
use crate::engine::{Operation, Request};
use clients::{Answer, Client, Nbd, Scsi, Ublk};
use model::{BLOCK, BLOCKS, Model};

#[derive(Debug, Clone)]
enum Step {
    /// With the byte that a write's data is made from.
    Request(Request, u8),
    Add(String),
    Clear,
    Rollback,
    PowerCycle,
}

fn request() -> impl Strategy<Value = Step> {
    use Operation::*;
    let operation = select(vec![
        Read,
        Read,
        Read,
        Write,
        Write,
        Write,
        Zero { unmap: true },
        Zero { unmap: false },
        Discard,
        Flush,
    ]);
    // Some run past the end.
    (operation, 0..BLOCKS, 1..20u64, any::<(bool, u8)>()).prop_map(
        |(operation, lba, blocks, (fua, seed))| {
            let (lba, blocks) = if operation == Flush {
                (0, 0)
            } else {
                (lba, blocks)
            };
            Step::Request(
                Request::new(
                    operation,
                    lba * BLOCK,
                    blocks * BLOCK,
                    fua && operation == Write,
                ),
                seed,
            )
        },
    )
}

fn rule() -> impl Strategy<Value = Step> {
    let kind = select(vec![
        "bad-sector",
        "bad-sector",
        "error",
        "error --sense 01/18/00",
        "error --sense 07/27/07",
        "corrupt",
        "lost-write",
        "offline",
        "hang",
    ]);
    let on = select(vec![
        "",
        "--on read",
        "--on write",
        "--on flush",
        "--on any",
    ]);
    let lba = prop::option::weighted(0.8, (0..BLOCKS, 0..12u64));
    let choice = select(vec![
        "",
        "",
        "--count 1",
        "--count 2 --after 1",
        "--chance 0.5 --seed 7",
    ]);
    (kind, on, lba, choice)
        .prop_map(|(kind, on, lba, choice)| {
            let lba = lba
                .map(|(first, more)| format!("--lba {first}-{}", (first + more).min(BLOCKS - 1)));
            format!("{kind} {on} {} {choice}", lba.unwrap_or_default())
        })
        .prop_filter("a valid rule", |text| Rule::parse(text).is_ok())
        .prop_map(Step::Add)
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![30 => request(), 5 => rule(), 1 => Just(Step::Clear), 1 => Just(Step::Rollback), 1 => Just(Step::PowerCycle)]
}

fn bytes_of(test: &TestDisk) -> Vec<u8> {
    let mut bytes = vec![0; (BLOCKS * BLOCK) as usize];
    test.disk.freeze(None).unwrap().read(0, &mut bytes);
    bytes
}

/// Holds each step's answers, and the disk and its rules afterwards, against the model.
fn follow(steps: &[Step], mut client: impl Client, test: &TestDisk) -> Result<(), TestCaseError> {
    let (disk, mut model) = (&test.disk, Model::default());
    disk.snapshot("empty").unwrap();
    // The client's name for each request that has not been answered, by its step.
    let mut out = Vec::new();
    for (number, step) in steps.iter().enumerate() {
        let expected = match step {
            Step::Request(request, seed) => {
                let data: Vec<u8> = (0..request.len())
                    .map(|at| seed ^ (at % 251) as u8)
                    .collect();
                let data = if request.operation == Operation::Write {
                    data
                } else {
                    Vec::new()
                };
                out.push((client.send(request, &data), number));
                model.submit(number, request, data)
            }
            Step::Add(rule) => {
                test.add_rule(rule);
                model.add(Rule::parse(rule).unwrap())
            }
            Step::Clear => disk.clear_faults(None).map(|()| model.clear()).unwrap(),
            Step::Rollback => disk
                .rollback(disk.check_rollback("empty").unwrap())
                .map(|()| model.roll_back())
                .unwrap(),
            Step::PowerCycle => {
                let cut = Cut {
                    keep: Keep::None,
                    seed: 0,
                    after: None,
                };
                disk.power_cut(cut)
                    .and_then(|()| disk.power_on())
                    .map(|()| model.cut_power())
                    .unwrap()
            }
        };
        let answers = client.answers(disk);
        prop_assert_eq!(
            answers.len(),
            expected.len(),
            "{} at step {}",
            client.name(),
            number
        );
        for ((name, answer), (step, expected)) in answers.into_iter().zip(expected) {
            prop_assert!(out.extract_if(.., |sent| sent.0 == name).eq([(name, step)]));
            let expected: Answer = client.as_it_can_tell(expected);
            prop_assert_eq!(answer, expected, "{} at step {}", client.name(), number);
        }
        prop_assert!(
            bytes_of(test) == model.bytes,
            "{}: the bytes after step {}",
            client.name(),
            number
        );
        let counts: Vec<_> = disk
            .report_faults()
            .iter()
            .map(|rule| (rule.seen, rule.hits, rule.bad_blocks))
            .collect();
        prop_assert_eq!(
            counts,
            model.counts(),
            "{}: the rules after step {}",
            client.name(),
            number
        );
    }
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 150, rng_seed: RngSeed::Fixed(12), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_transport_does_what_the_model_does(steps in prop::collection::vec(step(), 1..60)) {
        let new_disk = || TestDisk::with(BLOCKS * BLOCK, Options { cache: Some(Cache::Volatile), ..Options::default() });
        let test = new_disk();
        follow(&steps, Scsi::new(&test.disk), &test)?;
        follow(&steps, Ublk::new(&tempfile::tempfile_in("/dev/shm").unwrap()), &new_disk())?;
        follow(&steps, Nbd::new(), &new_disk())?;
    }
}
