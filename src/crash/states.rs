//! The states that a crash can leave, likeliest first.
//!
//! Until a flush or a FUA write is known to have completed, or a mark is made, the later a crash comes the more
//! states it can leave, and they include those of an earlier one. So only the last moment of each such window is
//! needed.

use std::collections::VecDeque;
use std::ops::Range;

use super::timeline::{Entry, Timeline};
use crate::api::{LogKind, Lost, Point};

/// A window with at most this many physical blocks at stake gets every subset of them.
pub const EXHAUSTIVE_BLOCKS: u64 = 8;

struct Window<'a> {
    at: u64,
    /// For each disk, the writes of its cache that no flush has covered.
    cached: Vec<Range<usize>>,
    /// The FUA writes that may be under way.
    fua: Vec<&'a Entry>,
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

/// One disk's writes without FUA.
#[derive(Clone)]
struct Cache<'a> {
    writes: Vec<&'a Entry>,
    /// The blocks of so many of them, and how many of those have several.
    sums: Vec<(u64, usize)>,
    flushed: usize,
}

pub struct States<'a> {
    log: &'a Timeline,
    seed: u64,
    caches: Vec<Cache<'a>>,
    /// In the order in which they are tried.
    windows: Vec<Window<'a>>,
}

/// Each number below `count`, from the last, such that any first few are spread evenly.
pub fn spread(count: usize) -> impl Iterator<Item = usize> {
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
pub fn in_turns<I: Iterator>(
    sources: impl IntoIterator<Item = I>,
) -> impl Iterator<Item = I::Item> {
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
fn blocks_of(log: &Timeline, write: &Entry) -> Range<u64> {
    let shift = log.physical - log.alignment % log.physical;
    let first = (write.offset + shift) / log.physical;
    first..if write.atomic {
        first + 1
    } else {
        (write.bytes().end + shift).div_ceil(log.physical)
    }
}

fn count_blocks(log: &Timeline, write: &Entry) -> u64 {
    let blocks = blocks_of(log, write);
    blocks.end - blocks.start
}

/// Some of a write's blocks, counted from its first.
fn part(log: &Timeline, write: &Entry, blocks: Range<u64>) -> Lost {
    if blocks == (0..count_blocks(log, write)) {
        return write.lost_whole();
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
    /// Of the crashes after the entry `first`. The windows whose last entry `is_rare` get every other turn.
    pub fn new(log: &'a Timeline, first: u64, seed: u64, is_rare: impl Fn(u64) -> bool) -> Self {
        let empty = Cache {
            writes: Vec::new(),
            sums: vec![(0, 0)],
            flushed: 0,
        };
        let (mut caches, mut windows) = (vec![empty; log.disks], Vec::new());
        // Flushes and FUA writes that are not known to have completed.
        let mut under_way = VecDeque::<&Entry>::new();
        let (mut at, mut follows_mark) = (0, false);
        for entry in log.entries.iter().map(Some).chain([None]) {
            let after = entry.map_or(u64::MAX, |entry| entry.after);
            let completed = under_way.partition_point(|earlier| earlier.number <= after);
            let is_mark = entry.is_some_and(|entry| entry.kind == LogKind::Mark);
            if completed > 0 || is_mark || entry.is_none() {
                if entry.is_none_or(|entry| entry.number > first) {
                    let cached = |cache: &Cache| cache.flushed..cache.writes.len();
                    let fua = under_way.iter().filter(|entry| entry.changes_data());
                    windows.push(Some(Window {
                        at,
                        cached: caches.iter().map(cached).collect(),
                        fua: fua.copied().collect(),
                        follows_mark,
                    }));
                }
                follows_mark = is_mark;
            }
            for flush in under_way.drain(..completed) {
                let cache = &mut caches[flush.disk];
                if flush.kind == LogKind::Flush {
                    let covered = |write: &&Entry| write.number <= flush.after;
                    cache.flushed = cache.flushed.max(cache.writes.partition_point(covered));
                }
            }
            let Some(entry) = entry else { break };
            if entry.kind != LogKind::Flush {
                at = entry.number;
            }
            if is_mark || entry.is_redundant {
                continue;
            }
            if entry.kind == LogKind::Flush || entry.fua {
                under_way.push_back(entry);
            } else {
                let (cache, own) = (&mut caches[entry.disk], count_blocks(log, entry));
                let (blocks, tearable) = cache.sums[cache.writes.len()];
                cache
                    .sums
                    .push((blocks + own, tearable + usize::from(own > 1)));
                cache.writes.push(entry);
            }
        }
        let (rare, usual): (Vec<_>, Vec<_>) = spread(windows.len())
            .filter_map(|index| windows[index].take())
            .partition(|window| is_rare(window.at));
        States {
            log,
            seed,
            caches,
            windows: in_turns([rare.into_iter(), usual.into_iter()]).collect(),
        }
    }

    /// The writes at stake, their blocks, and how many of them can tear.
    fn stakes(&self, window: &Window) -> (usize, u64, usize) {
        let cached = self
            .caches
            .iter()
            .zip(&window.cached)
            .map(|(cache, range)| {
                let (before, after) = (cache.sums[range.start], cache.sums[range.end]);
                (range.len(), after.0 - before.0, after.1 - before.1)
            });
        let fua = window.fua.iter().map(|write| count_blocks(self.log, write));
        cached
            .chain(fua.map(|blocks| (1, blocks, usize::from(blocks > 1))))
            .fold((0, 0, 0), |sum, one| {
                (sum.0 + one.0, sum.1 + one.1, sum.2 + one.2)
            })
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

    fn lose(&self, window: &Window<'a>, crash: Crash) -> Vec<Lost> {
        let log = self.log;
        let cached = self.caches.iter().zip(&window.cached);
        let mut writes: Vec<&Entry> = cached
            .flat_map(|(cache, range)| &cache.writes[range.clone()])
            .chain(&window.fua)
            .copied()
            .collect();
        writes.sort_by_key(|write| write.number);
        let whole = |write: &&Entry| write.lost_whole();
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
    /// window with none or all of its writes, and a window with some of them. The second has `whole_turns`.
    pub fn points(&self, whole_turns: usize) -> impl Iterator<Item = Point> {
        let windows = || self.windows.iter();
        let marked = windows()
            .filter(|window| window.follows_mark)
            .map(|window| vec![(window, Crash::Prefix(0))]);
        let none = windows().map(|window| (window, Crash::Prefix(0)));
        let all = windows()
            .filter(|window| self.stakes(window).0 > 0)
            .map(|window| (window, Crash::Prefix(usize::MAX)));
        let mut whole = none.chain(all);
        let whole = std::iter::from_fn(move || {
            Some(Vec::from_iter(whole.by_ref().take(whole_turns))).filter(|some| !some.is_empty())
        });
        let reordered = in_turns(windows().map(|window| {
            let kinds = self
                .reorderings(window)
                .map(|(crash, count)| spread(count).map(crash));
            in_turns(kinds).map(move |crash| vec![(window, crash)])
        }));
        let kinds: [Box<dyn Iterator<Item = _>>; 3] =
            [Box::new(marked), Box::new(whole), Box::new(reordered)];
        in_turns(kinds).flatten().map(|(window, crash)| Point {
            at: window.at,
            lost: self.lose(window, crash),
        })
    }
}
