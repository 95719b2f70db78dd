//! The states that a crash can leave, likeliest first.
//!
//! Between two flushes, FUA writes or marks, the later a crash comes the more states it can leave, and they
//! include those of an earlier one. So only the last moment of each such window is needed.

use std::collections::VecDeque;
use std::ops::Range;

use crate::api::{Log, LogEntry, Lost, Point};

/// A window with at most this many physical blocks at stake gets every subset of them.
pub const EXHAUSTIVE_BLOCKS: u64 = 8;

struct Window {
    at: u64,
    /// The writes that no flush has covered, as a range of `States::cached`.
    pending: Range<usize>,
    /// Its last entry is a FUA write, which may be under way.
    ends_in_fua: bool,
    follows_mark: bool,
}

/// What a crash does to a window's pending writes. The numbers count among those.
#[derive(Clone, Copy)]
enum Crash {
    Prefix(usize),
    AllBut(usize),
    /// It stops half-way through this one.
    Cut(usize),
    /// Seeded blocks of this one alone are lost.
    Torn(usize),
    Seeded(usize),
    /// Each bit loses a block.
    Blocks(usize),
}

pub struct States<'a> {
    log: &'a Log,
    seed: u64,
    /// The writes without FUA.
    cached: Vec<&'a LogEntry>,
    /// The blocks of so many of them, and how many of those have several.
    sums: Vec<(u64, usize)>,
    windows: Vec<Window>,
}

/// Each number below `count`, from the last, such that any first few are spread evenly.
fn spread(count: usize) -> impl Iterator<Item = usize> {
    let all = count.next_power_of_two();
    let reversed = move |index: usize| {
        index
            .reverse_bits()
            .checked_shr(usize::BITS - all.ilog2())
            .unwrap_or(0)
    };
    (0..all).filter_map(move |index| count.checked_sub(1 + reversed(index)))
}

/// One item of each in turn. It begins a source only when that has its first turn.
fn in_turns<I: Iterator>(sources: impl IntoIterator<Item = I>) -> impl Iterator<Item = I::Item> {
    let (mut sources, mut begun) = (sources.into_iter().fuse(), VecDeque::new());
    std::iter::from_fn(move || {
        loop {
            let mut source = sources.next().or_else(|| begun.pop_front())?;
            if let Some(item) = source.next() {
                begun.push_back(source);
                return Some(item);
            }
        }
    })
}

/// The physical blocks that a write touches, numbered from one that starts before the disk does.
fn blocks_of(log: &Log, write: &LogEntry) -> Range<u64> {
    let shift = log.physical - log.alignment % log.physical;
    let first = (write.offset + shift) / log.physical;
    first..if write.atomic {
        first + 1
    } else {
        (write.bytes().end + shift).div_ceil(log.physical)
    }
}

fn count_blocks(log: &Log, write: &LogEntry) -> u64 {
    let blocks = blocks_of(log, write);
    blocks.end - blocks.start
}

fn whole(write: &&LogEntry) -> Lost {
    Lost {
        entry: write.number,
        part: None,
    }
}

/// Some of a write's blocks, counted from its first.
fn part(log: &Log, write: &LogEntry, blocks: Range<u64>) -> Lost {
    if blocks == (0..count_blocks(log, write)) {
        return whole(&write);
    }
    let (first, shift) = (
        blocks_of(log, write).start,
        log.physical - log.alignment % log.physical,
    );
    let edge = |block: u64| {
        ((first + block) * log.physical)
            .saturating_sub(shift)
            .clamp(write.offset, write.bytes().end)
    };
    Lost {
        entry: write.number,
        part: Some((edge(blocks.start), edge(blocks.end) - edge(blocks.start))),
    }
}

impl<'a> States<'a> {
    pub fn new(log: &'a Log, seed: u64) -> States<'a> {
        let (mut cached, mut windows) = (Vec::<&LogEntry>::new(), Vec::new());
        let (mut sums, mut durable, mut follows_mark) = (vec![(0, 0)], 0, false);
        for entry in log.entries.iter().map(Some).chain([None]) {
            if let Some(write) = entry.filter(|entry| entry.changes_data() && !entry.fua) {
                let ((blocks, tearable), own) = (sums[cached.len()], count_blocks(log, write));
                sums.push((blocks + own, tearable + usize::from(own > 1)));
                cached.push(write);
                continue;
            }
            let ends_in_fua = entry.is_some_and(LogEntry::changes_data);
            windows.push(Window {
                at: entry.map_or(log.entries.len() as u64, |entry| {
                    entry.number - u64::from(!ends_in_fua)
                }),
                pending: durable..cached.len(),
                ends_in_fua,
                follows_mark,
            });
            follows_mark = entry.is_some_and(|entry| entry.text.is_some());
            if let Some(last) = entry.and_then(|entry| entry.covers) {
                durable = durable.max(cached.partition_point(|write| write.number <= last));
            }
        }
        States {
            log,
            seed,
            cached,
            sums,
            windows,
        }
    }

    fn fua_of(&self, window: &Window) -> Option<&'a LogEntry> {
        window
            .ends_in_fua
            .then(|| &self.log.entries[window.at as usize - 1])
    }

    /// The writes at stake, their blocks, and how many of them can tear.
    fn stakes(&self, window: &Window) -> (usize, u64, usize) {
        let (before, after) = (
            self.sums[window.pending.start],
            self.sums[window.pending.end],
        );
        let fua = self
            .fua_of(window)
            .map_or(0, |write| count_blocks(self.log, write));
        (
            window.pending.len() + usize::from(window.ends_in_fua),
            after.0 - before.0 + fua,
            after.1 - before.1 + usize::from(fua > 1),
        )
    }

    /// The kinds of crash that keep some of a window's writes and lose others, and how many each has.
    #[expect(clippy::type_complexity, reason = "it is one short table")]
    fn reorderings(&self, window: &Window) -> [(fn(usize) -> Crash, usize); 5] {
        let (writes, blocks, tearable) = self.stakes(window);
        let several = if writes > 1 { writes } else { 0 };
        [
            (Crash::AllBut, several),
            (|index| Crash::Prefix(index + 1), writes.saturating_sub(1)),
            (Crash::Cut, tearable),
            (Crash::Torn, tearable),
            match blocks {
                0..=1 => (Crash::Blocks, 0),
                2..=EXHAUSTIVE_BLOCKS => (|index| Crash::Blocks(index + 1), (1 << blocks) - 2),
                _ => (Crash::Seeded, 4 * several),
            },
        ]
    }

    fn lose(&self, window: &Window, crash: Crash) -> Vec<Lost> {
        let log = self.log;
        let writes: Vec<_> = self.cached[window.pending.clone()]
            .iter()
            .copied()
            .chain(self.fua_of(window))
            .collect();
        let tearable = |index: usize| {
            let mut all = (0..writes.len()).filter(|&place| count_blocks(log, writes[place]) > 1);
            let place = all.nth(index).expect("they have been counted");
            (place, count_blocks(log, writes[place]))
        };
        let random = |index: usize| {
            let mut first = fastrand::Rng::with_seed(self.seed);
            fastrand::Rng::with_seed(first.u64(..) ^ window.at << 32 ^ index as u64)
        };
        match crash {
            Crash::Prefix(kept) => writes.iter().skip(kept).map(whole).collect(),
            Crash::AllBut(index) => vec![whole(&writes[index])],
            Crash::Cut(index) => {
                let (place, blocks) = tearable(index);
                let later = writes[place + 1..].iter().map(whole);
                [part(log, writes[place], blocks / 2..blocks)]
                    .into_iter()
                    .chain(later)
                    .collect()
            }
            Crash::Torn(index) => {
                let ((place, blocks), mut random) = (tearable(index), random(index));
                let start = random.u64(..blocks - 1);
                vec![part(
                    log,
                    writes[place],
                    start..random.u64(start + 1..blocks),
                )]
            }
            Crash::Seeded(index) => {
                let (mut random, eighths) = (random(index), [4, 1, 7][index % 3]);
                writes
                    .iter()
                    .filter(|_| random.u8(..8) < eighths)
                    .map(whole)
                    .collect()
            }
            Crash::Blocks(bits) => {
                let blocks = writes.iter().flat_map(|write| {
                    (0..count_blocks(log, write)).map(move |block| (write, block))
                });
                let lost = blocks.enumerate().filter(|(bit, _)| bits >> bit & 1 == 1);
                lost.map(|(_, (write, block))| part(log, write, block..block + 1))
                    .collect()
            }
        }
    }

    /// How many `points` gives. Some of them have equal bytes.
    pub fn count(&self) -> u64 {
        let count = |window: &Window| {
            let reordered: usize = self
                .reorderings(window)
                .iter()
                .map(|(_, count)| count)
                .sum();
            (1 + usize::from(window.follows_mark) + self.stakes(window).0.min(1) + reordered) as u64
        };
        self.windows.iter().map(count).sum()
    }

    /// Three kinds take turns, each spread over the whole run: a mark with only what was durable then, a
    /// window with none or all of its writes, and a window with some of them.
    pub fn points(&self) -> impl Iterator<Item = Point> + Send {
        let windows = || spread(self.windows.len()).map(|index| &self.windows[index]);
        let marked = windows()
            .filter(|window| window.follows_mark)
            .map(|window| (window, Crash::Prefix(0)));
        let none = windows().map(|window| (window, Crash::Prefix(0)));
        let all = windows()
            .filter(|window| self.stakes(window).0 > 0)
            .map(|window| (window, Crash::Prefix(usize::MAX)));
        let reordered = in_turns(windows().map(|window| {
            let kinds = self
                .reorderings(window)
                .map(|(crash, count)| spread(count).map(crash));
            in_turns(kinds).map(move |crash| (window, crash))
        }));
        let kinds: [Box<dyn Iterator<Item = _> + Send>; 3] = [
            Box::new(marked),
            Box::new(none.chain(all)),
            Box::new(reordered),
        ];
        in_turns(kinds).map(|(window, crash)| Point {
            at: window.at,
            lost: self.lose(window, crash),
        })
    }
}

/// The first of a point's losses that no disk could have had.
pub fn impossible_loss<'a>(log: &Log, point: &'a Point) -> Option<&'a Lost> {
    let entries = &log.entries[..log.entries.len().min(point.at as usize)];
    let flushed = entries
        .iter()
        .filter_map(|entry| entry.covers)
        .max()
        .unwrap_or(0);
    point.lost.iter().find(|lost| {
        let entry = lost
            .entry
            .checked_sub(1)
            .and_then(|index| entries.get(index as usize));
        entry.is_none_or(|entry| entry.number <= flushed || entry.fua && entry.number < point.at)
    })
}

/// The marks that were made before a crash.
pub fn marks_before(log: &Log, at: u64) -> Vec<&str> {
    log.entries
        .iter()
        .take(at as usize)
        .filter_map(|entry| entry.text.as_deref())
        .collect()
}
