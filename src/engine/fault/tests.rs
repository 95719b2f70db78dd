use std::sync::atomic::AtomicU64;

use super::{Distortion, Faults, Verdict};
use crate::api::{Blocks, Rule};
use crate::engine::request::{Failure, Operation, Request};

const PASS: Verdict = Verdict::Run(None);

fn bad(lba: u64) -> Verdict {
    Verdict::Run(Some(Distortion::StopAt {
        offset: lba * 512,
        failure: Failure::BadBlock {
            lba,
            writing: false,
        },
    }))
}

struct Rig(Faults, Vec<AtomicU64>);

impl Rig {
    fn with(rules: &[&str]) -> Rig {
        let mut rig = Rig(
            Faults::default(),
            (0..256).map(|_| AtomicU64::new(7)).collect(),
        );
        for rule in rules {
            rig.0.add(Rule::parse(rule).unwrap(), &rig.1).unwrap();
        }
        rig
    }

    fn judge(&self, operation: Operation, lba: u64, blocks: u64) -> Verdict {
        self.0.judge(
            &Request::new(operation, lba * 512, blocks * 512, false),
            512,
            &self.1,
        )
    }

    fn strikes(&self, commands: usize) -> Vec<usize> {
        (0..commands)
            .filter(|_| self.judge(Operation::Read, 0, 1) != PASS)
            .collect()
    }
}

#[test]
fn after_and_count_pick_a_window() {
    assert_eq!(
        Rig::with(&["busy --after 2 --count 3"]).strikes(9),
        [2, 3, 4]
    );
}

#[test]
fn a_seed_decides_what_chance_strikes() {
    let strikes =
        |seed: u64| Rig::with(&[&format!("error --chance 25% --seed {seed}")]).strikes(2000);
    assert_eq!(strikes(1), strikes(1));
    assert_ne!(strikes(1), strikes(2));
    assert!((430..570).contains(&strikes(1).len()));
}

#[test]
fn a_bad_sector_names_its_first_block_and_heals_block_by_block() {
    let mut rig = Rig::with(&["bad-sector --lba 100-109"]);
    assert_eq!(
        [
            rig.judge(Operation::Read, 96, 8),
            rig.judge(Operation::Read, 92, 8),
            rig.judge(Operation::Write, 100, 1)
        ],
        [bad(100), PASS, PASS]
    );
    rig.0.heal(
        Blocks {
            first: 102,
            last: 104,
        },
        u64::MAX,
    );
    assert!(!rig.0.has_bad_sector(Blocks {
        first: 103,
        last: 103
    }));
    assert_eq!(
        [
            rig.judge(Operation::Read, 102, 3),
            rig.judge(Operation::Read, 102, 8)
        ],
        [PASS, bad(105)]
    );
    rig.0.heal(
        Blocks {
            first: 0,
            last: 108,
        },
        u64::MAX,
    );
    assert_eq!(rig.0.report(&rig.1)[0].bad_blocks, Some(1));
}

#[test]
fn corruption_stays_within_the_rule_and_takes_any_length() {
    let rig = Rig::with(&["corrupt --lba 10", "corrupt"]);
    for _ in 0..100 {
        assert!(matches!(
            rig.judge(Operation::Read, 0, 64),
            Verdict::Run(Some(Distortion::Flip {
                offset: 5120..5632,
                ..
            }))
        ));
    }
    assert_ne!(rig.judge(Operation::Read, 11, 1 << 41), PASS);
    assert_eq!(rig.judge(Operation::Read, 0, 0), PASS);
}

#[test]
fn an_older_delay_hides_no_graver_fault() {
    let rig = Rig::with(&["delay --delay 1ms", "corrupt --lba 1-2", "busy --lba 2"]);
    assert!(matches!(rig.judge(Operation::Read, 0, 1), Verdict::Hold(_)));
    assert!(matches!(
        rig.judge(Operation::Read, 1, 1),
        Verdict::Run(Some(_))
    ));
    assert_eq!(
        rig.judge(Operation::Read, 2, 1),
        Verdict::Fail(Failure::Busy)
    );
    let counts = rig.0.report(&rig.1).into_iter();
    assert!(counts.map(|rule| (rule.id, rule.seen, rule.hits)).eq([
        (1, 3, 1),
        (2, 2, 1),
        (3, 1, 1)
    ]));
}

#[test]
fn of_two_bad_sectors_the_lower_strikes_and_a_recovered_error_hides_neither() {
    let rig = Rig::with(&[
        "error --sense 01/18/00",
        "bad-sector --lba 9",
        "bad-sector --lba 4",
    ]);
    assert_eq!(rig.judge(Operation::Read, 0, 16), bad(4));
    assert!(matches!(
        rig.judge(Operation::Read, 0, 4),
        Verdict::Run(Some(Distortion::Report(_)))
    ));
}

#[test]
fn a_count_is_exact_across_threads() {
    for _ in 0..20 {
        let (rig, start) = (
            Rig::with(&["busy --count 1000"; 3]),
            std::sync::Barrier::new(4),
        );
        let strike = || {
            start.wait();
            rig.strikes(2000).len()
        };
        let struck: usize = std::thread::scope(|scope| {
            [(); 4]
                .map(|()| scope.spawn(strike))
                .map(|thread| thread.join().unwrap())
                .iter()
                .sum()
        });
        assert_eq!(struck, 3000);
    }
}

#[test]
fn a_request_is_ignored_only_if_no_rule_would_count_it_and_it_mends_nothing() {
    for rule in [
        "bad-sector --lba 8-15",
        "bad-sector --on write --lba 8-15",
        "error --on read --after 100",
        "error --on flush",
        "corrupt --lba 15",
        "lost-write",
        "offline",
    ] {
        for operation in [Operation::Read, Operation::Write] {
            for lba in [0, 1, 8, 15, 16] {
                let rig = Rig::with(&[rule]);
                rig.judge(operation, lba, 8);
                let blocks = Blocks {
                    first: lba,
                    last: lba + 7,
                };
                let counted = rig.0.report(&rig.1)[0].seen > 0;
                let mends = operation == Operation::Write && rig.0.has_bad_sector(blocks);
                assert_eq!(
                    rig.0.ignores(operation, &(lba * 512..(lba + 8) * 512), 9),
                    !counted && !mends,
                    "{rule}: {operation:?} at {lba}"
                );
            }
        }
    }
}
