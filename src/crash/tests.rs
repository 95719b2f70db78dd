//! The generated states against a model of a disk that knows nothing of windows.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::calls::{Action, Call};
use super::fates::{Fate, fates, redo};
use super::files::{MountPoints, digests};
use super::recording;
use super::selection::{Candidate, Selection};
use super::shrink::{earliest, shrink};
use super::states::{EXHAUSTIVE_BLOCKS, States};
use super::timeline::{Entry, Timeline};
use crate::api::{EntryDetail, Log, LogEntry, LogKind, Point};

const SECTOR: u64 = 512;
/// Of each of two disks.
const SECTORS: usize = 12;

/// For each sector the entry that wrote it last, and then the number of marks.
type State = ([u64; 2 * SECTORS], usize);

fn logs(most: usize) -> impl Strategy<Value = Timeline> {
    let entry = (0..10u8, 0..8u64, 1..5u64, 0..5u64, 0..4usize);
    (prop::collection::vec(entry, 1..=most), 1..3u64, 0..2u64).prop_map(
        |(entries, physical, alignment)| {
            let entry =
                |(number, (choice, first, len, lag, disk)): (u64, (u8, u64, u64, u64, usize))| {
                    let bytes = first * SECTOR..(first + len) * SECTOR;
                    let (entry, lag) = match choice {
                        0..6 => (Entry::new(LogKind::Write, number, bytes), lag),
                        6 => (Entry::new(LogKind::Discard, number, bytes), lag),
                        7..9 => (Entry::new(LogKind::Flush, number, 0..0), lag),
                        _ => (Entry::mark(number, number.to_string()), 0),
                    };
                    Entry {
                        number,
                        disk: disk / 3,
                        fua: choice < 2,
                        atomic: choice == 0,
                        after: number.saturating_sub(lag.max(2) - 1),
                        ..entry
                    }
                };
            Timeline {
                entries: (1..).zip(entries).map(entry).collect(),
                disks: 2,
                physical: physical * SECTOR,
                alignment: alignment * SECTOR,
            }
        },
    )
}

fn states_of(log: &Timeline, seed: u64) -> States<'_> {
    States::new(log, 0, seed, |_| false)
}

fn sectors(entry: &Entry) -> std::ops::Range<u64> {
    entry.offset / SECTOR..entry.bytes().end / SECTOR
}

fn state_at(log: &Timeline, point: &Point) -> State {
    let mut disk = [0; 2 * SECTORS];
    for entry in &log.entries[..point.at as usize] {
        let losses = || point.lost.iter().filter(|lost| lost.entry == entry.number);
        for sector in sectors(entry).filter(|sector| {
            !losses().any(|lost| entry.lost_bytes(lost).contains(&(sector * SECTOR)))
        }) {
            disk[entry.disk * SECTORS + sector as usize] = entry.number;
        }
    }
    (disk, log.marks_before(point.at).count())
}

/// The sectors of a write that stand or fall together.
fn pieces(log: &Timeline, write: &Entry) -> Vec<Vec<u64>> {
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
fn model(log: &Timeline, at: usize) -> (BTreeSet<State>, u64) {
    let entries = &log.entries[..at];
    let marks = entries
        .iter()
        .filter(|entry| entry.kind == LogKind::Mark)
        .count();
    let (mut states, mut stakes) = (BTreeSet::from([([0; 2 * SECTORS], marks)]), 0);
    for write in entries {
        let is_done = |entry: &Entry| entries.iter().any(|later| later.after >= entry.number);
        let flushed = entries.iter().any(|flush| {
            (flush.kind, flush.disk) == (LogKind::Flush, write.disk)
                && flush.after >= write.number
                && is_done(flush)
        });
        let durable = flushed || write.fua && is_done(write);
        for piece in pieces(log, write) {
            let mut written: BTreeSet<_> = states
                .iter()
                .copied()
                .map(|mut state| {
                    piece.iter().for_each(|&sector| {
                        state.0[write.disk * SECTORS + sector as usize] = write.number
                    });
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
        let states = states_of(&log, seed);
        let models: Vec<_> = (0..=log.entries.len()).map(|at| model(&log, at).0).collect();
        prop_assert_eq!(states.points(2).count() as u64, states.count());
        for point in states.points(2) {
            let state = state_at(&log, &point);
            prop_assert!(models[point.at as usize].contains(&state), "{point:?}");
            let earlier = earliest(&log, &point);
            prop_assert_eq!(state_at(&log, &earlier), state);
            prop_assert!(log.allows(&point) && log.allows(&earlier));
        }
    }

    #[test]
    fn a_small_log_gives_every_such_state(log in logs(6)) {
        let models: Vec<_> = (0..=log.entries.len()).map(|at| model(&log, at)).collect();
        prop_assume!(models.iter().all(|(_, stakes)| *stakes <= EXHAUSTIVE_BLOCKS));
        let generated: BTreeSet<_> = states_of(&log, 0).points(2).map(|point| state_at(&log, &point)).collect();
        prop_assert_eq!(generated, models.into_iter().flat_map(|(states, _)| states).collect::<BTreeSet<_>>());
    }

    #[test]
    fn no_write_of_a_shrunk_failure_can_be_put_back(log in logs(9), salt: u64, choice: prop::sample::Index) {
        let points: Vec<_> = states_of(&log, 0).points(2).collect();
        let first = state_at(&log, choice.get(&points));
        let fails = |point: &Point| {
            let state = state_at(&log, point);
            state == first || !state.0.iter().fold(salt, |sum, entry| sum.wrapping_mul(31) ^ entry).is_multiple_of(3)
        };
        let shrunk = shrink(&log, choice.get(&points), |point| Ok(fails(point))).unwrap();
        prop_assert!(fails(&shrunk) && state_at(&log, &shrunk).1 == first.1 && log.allows(&shrunk));
        for back in &shrunk.lost {
            let mut fewer = shrunk.clone();
            fewer.lost.retain(|lost| lost.entry != back.entry);
            prop_assert!(!fails(&fewer));
        }
    }
}

#[test]
fn few_states_are_spread_over_a_long_run_and_begin_with_its_marks() {
    let entry = |number: u64| Entry {
        number,
        after: number - 1,
        ..match number {
            2999 => Entry::mark(number, String::new()),
            _ if number.is_multiple_of(4) => Entry::new(LogKind::Flush, number, 0..0),
            _ => Entry::new(
                LogKind::Write,
                number,
                number * SECTOR..(number + 1) * SECTOR,
            ),
        }
    };
    let log = Timeline {
        entries: (1..=4000).map(entry).collect(),
        disks: 1,
        physical: SECTOR,
        alignment: 0,
    };
    let points: Vec<_> = states_of(&log, 0).points(1).take(40).collect();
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

#[test]
fn logs_merge_by_time_and_keep_what_was_in_flight() {
    let log = |entries: &[(u64, u8)]| {
        let entry = |(number, &(_, in_flight))| LogEntry {
            number,
            in_flight,
            ..LogEntry::new(LogKind::Write, 0..SECTOR)
        };
        let detail = |&(time, _): &(u64, u8)| EntryDetail {
            time,
            is_redundant: false,
        };
        let log = Log {
            entries: (1..).zip(entries).map(entry).collect(),
            was_full: false,
            physical: SECTOR,
            alignment: 0,
        };
        (log, entries.iter().map(detail).collect())
    };
    let logs = vec![log(&[(10, 0), (30, 0), (50, 1)]), log(&[(20, 0), (40, 0)])];
    let merged = Timeline::merge(logs, vec![Entry::mark(20, "tie".to_owned())]);
    let seen = merged.entries.iter().map(|entry| (entry.time, entry.after));
    assert_eq!(
        Vec::from_iter(seen),
        [(10, 0), (20, 1), (20, 2), (30, 3), (40, 4), (50, 3)]
    );
    assert!(merged.is_consistent(SECTOR) && !merged.is_consistent(SECTOR - 1));
    let point = Point {
        at: 5,
        lost: vec![merged.entry(4).lost_whole()],
    };
    let (first, second) = (merged.on_disk(&point, 0), merged.on_disk(&point, 1));
    assert_eq!((first.at, first.lost[0].entry), (2, 2));
    assert_eq!((second.at, second.lost.len()), (2, 0));
}

#[test]
fn new_files_come_first_and_duplicates_are_bounded() {
    let candidate = |at: u64| Candidate {
        state: recording::State {
            run: 0,
            point: Point {
                at,
                lost: Vec::new(),
            },
        },
        marks: 0,
        base: 0,
        writes: at.into(),
        is_repeat: false,
    };
    let take = |count: u64, bytes: fn(u64) -> u64, files: fn(u64) -> u64| {
        let (mut selection, mut taken) = (
            Selection::new((0..count).map(candidate), count, 5, false),
            Vec::new(),
        );
        while let Some(next) = selection.next(0) {
            let at = next.state.point.at;
            if selection.has_new_bytes(&next, bytes(at).to_string()) {
                taken.extend(selection.decide(next, Some(files(at))).map(|_| at));
            }
        }
        (taken, selection.duplicates)
    };
    assert_eq!(take(7, |at| at, |at| at / 2), (vec![0, 2, 4, 6, 1], 0));
    assert_eq!(take(1_000_000, |_| 0, |_| 0), (vec![0], 200));
}

#[test]
fn a_calls_fate_is_read_from_the_files_and_a_lost_one_can_be_made_again() {
    let folder = tempfile::tempdir().unwrap();
    let points = MountPoints(vec![folder.path().canonicalize().unwrap()]);
    std::fs::write(
        folder.path().join("old"),
        [[b'b'; 4096], [0; 4096]].concat(),
    )
    .unwrap();
    let call = |action| Call {
        time: 0,
        pid: 1,
        program: String::new(),
        name: String::new(),
        path: "old".to_owned(),
        file: points.list()["old"].id,
        action,
        errno: None,
        stack: None,
    };
    let write = |offset, bytes: &[u8]| Action::Write {
        offset,
        length: bytes.len() as u64,
        old_size: 8192,
        is_synced: false,
        bytes: Some(bytes.to_vec()),
    };
    let rename = |to: &str| Action::Rename {
        to: to.to_owned(),
        replaced: None,
    };
    let calls = [
        write(0, b"a"),
        write(0, &[b'b'; 8192]),
        write(8192, b"c"),
        Action::Sync,
        rename("new"),
    ]
    .map(call);
    let (on_disk, lost) = (Some(Fate::OnDisk), Some(Fate::Lost));
    assert_eq!(
        fates(&calls, &points.list()),
        [on_disk, Some(Fate::Torn), lost, None, lost]
    );

    assert_eq!(redo(&[&call(rename("../outside"))], &points), None);
    redo(&Vec::from_iter(&calls), &points).unwrap();
    assert_eq!(
        fates(&calls, &points.list()),
        [on_disk, on_disk, on_disk, None, on_disk]
    );
}

/// Recordings hold these digests.
#[test]
fn the_digest_of_a_file_stays() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("file"), [b'x'; 5000]).unwrap();
    let listing = MountPoints(vec![folder.path().to_owned()]).list();
    assert_eq!(
        digests(&listing, &Default::default())["file"],
        0x520d_0eb3_e2be_6f6d
    );
}
