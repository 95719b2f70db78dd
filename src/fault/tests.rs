use std::sync::atomic::AtomicU64;
use std::time::Duration;

use scsi::{Access, Kind, Sense};

use super::{Distortion, Faults, RuleArgs, Verdict};

const PASS: Verdict = Verdict::Run(None);

struct Bench(Faults, Vec<AtomicU64>);

impl Bench {
    fn with(rules: &[&str]) -> Bench {
        let mut bench = Bench(
            Faults::default(),
            (0..256).map(|_| AtomicU64::new(7)).collect(),
        );
        for rule in rules {
            bench
                .0
                .add(RuleArgs::parse_rule(rule).unwrap(), &bench.1)
                .unwrap();
        }
        bench
    }

    fn judge(&self, kind: Kind, lba: u64, blocks: u64) -> Verdict {
        self.0.judge(
            &Access {
                kind,
                lba,
                blocks,
                fua: false,
            },
            false,
            512,
            &self.1,
        )
    }

    fn strikes(&self, commands: usize) -> Vec<usize> {
        (0..commands)
            .filter(|_| self.judge(Kind::Read, 0, 1) != PASS)
            .collect()
    }
}

#[test]
fn after_and_count_pick_a_window() {
    assert_eq!(
        Bench::with(&["busy --after 2 --count 3"]).strikes(9),
        [2, 3, 4]
    );
}

#[test]
fn a_seed_decides_what_chance_strikes() {
    let strikes =
        |seed: u64| Bench::with(&[&format!("error --chance 25% --seed {seed}")]).strikes(2000);
    assert_eq!(strikes(1), strikes(1));
    assert_ne!(strikes(1), strikes(2));
    assert!((430..570).contains(&strikes(1).len()));
}

#[test]
fn a_bad_sector_names_its_first_block_and_heals_block_by_block() {
    let mut bench = Bench::with(&["bad-sector --lba 100-109"]);
    let bad = |lba| Verdict::Fail(Sense::UNRECOVERED_READ_ERROR.with_information(lba));
    assert_eq!(
        [
            bench.judge(Kind::Read, 96, 8),
            bench.judge(Kind::Read, 92, 8),
            bench.judge(Kind::Write, 100, 1)
        ],
        [bad(100), PASS, PASS]
    );
    assert!(bench.0.heal(102, 104) && !bench.0.heal(103, 103));
    assert_eq!(
        [
            bench.judge(Kind::Read, 102, 3),
            bench.judge(Kind::Read, 102, 8)
        ],
        [PASS, bad(105)]
    );
    assert!(bench.0.heal(0, 108));
    assert_eq!(bench.0.report(&bench.1)[0].bad_blocks, Some(1));
}

#[test]
fn corruption_stays_within_the_rule_and_survives_absurd_commands() {
    let bench = Bench::with(&["corrupt --lba 10", "corrupt"]);
    for _ in 0..100 {
        assert!(matches!(
            bench.judge(Kind::Read, 0, 64),
            Verdict::Run(Some(Distortion::Flip {
                offset: 5120..5632,
                ..
            }))
        ));
    }
    assert_ne!(bench.judge(Kind::Read, u64::MAX, u32::MAX.into()), PASS);
    assert_eq!(bench.judge(Kind::Read, 0, 0), PASS);
}

#[test]
fn an_older_delay_hides_no_graver_fault() {
    let bench = Bench::with(&["delay --delay 1ms", "corrupt --lba 1-2", "busy --lba 2"]);
    assert!(matches!(bench.judge(Kind::Read, 0, 1), Verdict::Hold(_)));
    assert!(matches!(
        bench.judge(Kind::Read, 1, 1),
        Verdict::Run(Some(_))
    ));
    assert_eq!(bench.judge(Kind::Read, 2, 1), Verdict::Busy);
    let counts = bench.0.report(&bench.1).into_iter();
    assert!(counts.map(|rule| (rule.id, rule.seen, rule.hits)).eq([
        (1, 3, 1),
        (2, 2, 1),
        (3, 1, 1)
    ]));
}

#[test]
fn a_rule_prints_as_it_is_typed() {
    for text in [
        "error --on write --lba 1-2 --after 3 --count 4 --chance 0.5 --seed 6 --sense 0B/00/06",
        "delay --on any --delay 1s500ms",
    ] {
        assert_eq!(RuleArgs::parse_rule(text).unwrap().to_string(), text);
    }
}

#[test]
fn senseless_rules_are_refused() {
    for text in [
        "",
        "melt",
        "bad-sector",
        "delay",
        "busy --delay 1s",
        "hang --lba 9-1",
        "error --sense 3/11",
        "busy --chance 2",
        "busy --chance NaN",
    ] {
        assert!(RuleArgs::parse_rule(text).is_err(), "{text}");
    }
    for text in ["busy --lba 100", "delay --delay 28s"] {
        assert!(
            RuleArgs::parse_rule(text)
                .unwrap()
                .check_against(100, Duration::from_secs(30))
                .is_err(),
            "{text}"
        );
    }
}
