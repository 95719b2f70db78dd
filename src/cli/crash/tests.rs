//! The generated states against a model of a disk that knows nothing of windows.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::shrink::{earliest, shrink};
use super::states::{EXHAUSTIVE_BLOCKS, States, impossible_loss, marks_before};
use crate::api::{Log, LogEntry, LogKind, Point};

const SECTOR: u64 = 512;
const SECTORS: usize = 12;

/// For each sector the entry that wrote it last, and then the number of marks.
type State = ([u64; SECTORS], usize);

fn logs(most: usize) -> impl Strategy<Value = Log> {
    let entry = (0..10u8, 0..8u64, 1..5u64, 0..3u64);
    (prop::collection::vec(entry, 1..=most), 1..3u64, 0..2u64).prop_map(
        |(entries, physical, alignment)| {
            let entry = |(number, (choice, first, len, lag)): (u64, (u8, u64, u64, u64))| {
                let kind = match choice {
                    0..6 => LogKind::Write,
                    6 => LogKind::Discard,
                    7..9 => LogKind::Flush,
                    _ => LogKind::Mark,
                };
                let bytes = if choice < 7 {
                    first * SECTOR..(first + len) * SECTOR
                } else {
                    0..0
                };
                LogEntry {
                    number,
                    fua: choice < 2,
                    atomic: choice == 0,
                    covers: (kind == LogKind::Flush).then(|| number.saturating_sub(1 + lag)),
                    text: (kind == LogKind::Mark).then(|| number.to_string()),
                    ..LogEntry::new(kind, bytes)
                }
            };
            Log {
                entries: (1..).zip(entries).map(entry).collect(),
                was_full: false,
                physical: physical * SECTOR,
                alignment: alignment * SECTOR,
            }
        },
    )
}

fn sectors(entry: &LogEntry) -> std::ops::Range<u64> {
    entry.offset / SECTOR..entry.bytes().end / SECTOR
}

fn state_at(log: &Log, point: &Point) -> State {
    let mut disk = [0; SECTORS];
    for entry in &log.entries[..point.at as usize] {
        let losses = || point.lost.iter().filter(|lost| lost.entry == entry.number);
        for sector in sectors(entry)
            .filter(|sector| !losses().any(|lost| lost.bytes(entry).contains(&(sector * SECTOR))))
        {
            disk[sector as usize] = entry.number;
        }
    }
    (disk, marks_before(log, point.at).len())
}

/// The sectors of a write that stand or fall together.
fn pieces(log: &Log, write: &LogEntry) -> Vec<Vec<u64>> {
    let all: Vec<_> = sectors(write).collect();
    let starts_block = |sector: u64| {
        (sector * SECTOR)
            .abs_diff(log.alignment)
            .is_multiple_of(log.physical)
    };
    all.chunk_by(|_, &next| write.atomic || !starts_block(next))
        .map(<[u64]>::to_vec)
        .collect()
}

/// All that a crash after `at` entries may leave, and the blocks that are at stake in it.
fn model(log: &Log, at: usize) -> (BTreeSet<State>, u64) {
    let entries = &log.entries[..at];
    let marks = entries
        .iter()
        .filter(|entry| entry.kind == LogKind::Mark)
        .count();
    let (mut states, mut stakes) = (BTreeSet::from([([0; SECTORS], marks)]), 0);
    for write in entries {
        let flushed = entries
            .iter()
            .any(|flush| flush.covers >= Some(write.number));
        let durable = flushed || write.fua && write.number < at as u64;
        for piece in pieces(log, write) {
            let mut written: BTreeSet<_> = states
                .iter()
                .copied()
                .map(|mut state| {
                    piece
                        .iter()
                        .for_each(|&sector| state.0[sector as usize] = write.number);
                    state
                })
                .collect();
            if !durable {
                stakes += 1;
                written.extend(&states);
            }
            states = written;
        }
    }
    (states, stakes)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_state_is_one_that_a_disk_may_leave(log in logs(9), seed: u64) {
        let states = States::new(&log, seed);
        let models: Vec<_> = (0..=log.entries.len()).map(|at| model(&log, at).0).collect();
        prop_assert_eq!(states.points().count() as u64, states.count());
        for point in states.points() {
            let state = state_at(&log, &point);
            prop_assert!(models[point.at as usize].contains(&state), "{point:?}");
            let earlier = earliest(&log, &point);
            prop_assert_eq!(state_at(&log, &earlier), state);
            prop_assert!(impossible_loss(&log, &point).is_none() && impossible_loss(&log, &earlier).is_none());
        }
    }

    #[test]
    fn a_small_log_gives_every_such_state(log in logs(6)) {
        let models: Vec<_> = (0..=log.entries.len()).map(|at| model(&log, at)).collect();
        prop_assume!(models.iter().all(|(_, stakes)| *stakes <= EXHAUSTIVE_BLOCKS));
        let generated: BTreeSet<_> = States::new(&log, 0).points().map(|point| state_at(&log, &point)).collect();
        prop_assert_eq!(generated, models.into_iter().flat_map(|(states, _)| states).collect::<BTreeSet<_>>());
    }

    #[test]
    fn no_write_of_a_shrunk_failure_can_be_put_back(log in logs(9), salt: u64, choice: prop::sample::Index) {
        let points: Vec<_> = States::new(&log, 0).points().collect();
        let first = state_at(&log, choice.get(&points));
        let fails = |point: &Point| {
            let state = state_at(&log, point);
            state == first || !state.0.iter().fold(salt, |sum, entry| sum.wrapping_mul(31) ^ entry).is_multiple_of(3)
        };
        let shrunk = shrink(&log, choice.get(&points), |point| Ok(fails(point))).unwrap();
        prop_assert!(fails(&shrunk) && state_at(&log, &shrunk).1 == first.1 && impossible_loss(&log, &shrunk).is_none());
        for back in &shrunk.lost {
            let mut fewer = shrunk.clone();
            fewer.lost.retain(|lost| lost.entry != back.entry);
            prop_assert!(!fails(&fewer));
        }
    }
}

#[test]
fn few_states_are_spread_over_a_long_run_and_begin_with_its_marks() {
    let entry = |number: u64| {
        let (kind, bytes) = match number {
            2999 => (LogKind::Mark, 0..0),
            _ if number.is_multiple_of(4) => (LogKind::Flush, 0..0),
            _ => (LogKind::Write, number * SECTOR..(number + 1) * SECTOR),
        };
        let (covers, text) = (
            (kind == LogKind::Flush).then_some(number - 1),
            (kind == LogKind::Mark).then(String::new),
        );
        LogEntry {
            number,
            covers,
            text,
            ..LogEntry::new(kind, bytes)
        }
    };
    let log = Log {
        entries: (1..=4000).map(entry).collect(),
        was_full: false,
        physical: SECTOR,
        alignment: 0,
    };
    let points: Vec<_> = States::new(&log, 0).points().take(40).collect();
    assert_eq!((points[0].at, points[0].lost.len()), (2999, 2));
    let reordered = points.iter().filter(|point| point.lost.len() == 1);
    assert_eq!(
        reordered
            .map(|point| point.at / 500)
            .filter(|&eighth| eighth < 8)
            .collect::<BTreeSet<_>>()
            .len(),
        8
    );
}
