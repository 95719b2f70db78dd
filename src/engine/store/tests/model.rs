//! Random operations, done both to a store and to plain copies.

use std::collections::BTreeMap;
use std::path::Path;

use proptest::prelude::*;

use super::reopen;
use crate::engine::store::volume::Root;
use crate::engine::store::{MAX_SIZE, PAGE_SIZE, Store, Volume};

/// A disk is modelled in a few windows, which straddle the edges of nodes of every level.
pub const WINDOW: usize = 4 * PAGE_SIZE as usize;
const WINDOWS: [u64; 5] = [
    0,
    (1 << 22) - 8192,
    (1 << 32) - 8192,
    (1 << 42) - 8192,
    MAX_SIZE - WINDOW as u64,
];
/// Resizing opens the windows one by one.
const FIRST_SIZE: usize = 2;

pub type Bytes = Vec<u8>;

#[derive(Clone, PartialEq)]
pub struct Plain {
    pub live: Bytes,
    pub flushed: Bytes,
    pub snapshots: BTreeMap<String, Bytes>,
}

#[derive(Debug, Clone, Copy)]
pub struct Span {
    window: usize,
    start: usize,
    len: usize,
}

impl Span {
    pub const FIRST_BYTE: Span = Span {
        window: 0,
        start: 0,
        len: 1,
    };
}

#[derive(Debug, Clone)]
pub enum Operation {
    Create,
    Write(Span, u8),
    Discard(Span),
    DiscardFromWindow(usize),
    Transaction {
        writes: Vec<(Span, u8)>,
        commit: bool,
    },
    Flush,
    FlushRange(Span),
    PowerCut {
        keep_every: u64,
    },
    Snapshot,
    DropSnapshot,
    Rollback,
    DurableRollback,
    Clone {
        from_snapshot: bool,
    },
    Resize,
    Delete,
    Reopen,
}

fn span() -> impl Strategy<Value = Span> {
    let grain = prop::sample::select(vec![1, 512, 4096]);
    (0..WINDOWS.len(), 0..WINDOW, 1..WINDOW, grain).prop_map(|(window, start, len, grain)| {
        let start = start / grain * grain;
        Span {
            window,
            start,
            len: len.next_multiple_of(grain).min(WINDOW - start),
        }
    })
}

/// Each operation comes with a number that picks its disk and its snapshot.
pub fn operations(most: usize) -> impl Strategy<Value = Vec<(Operation, usize)>> {
    let writes = prop::collection::vec((span(), any::<u8>()), 1..4);
    let operation = prop_oneof![
        1 => Just(Operation::Create),
        12 => (span(), any::<u8>()).prop_map(|(span, seed)| Operation::Write(span, seed)),
        4 => span().prop_map(Operation::Discard),
        1 => (0..WINDOWS.len()).prop_map(Operation::DiscardFromWindow),
        3 => (writes, any::<bool>()).prop_map(|(writes, commit)| Operation::Transaction { writes, commit }),
        5 => Just(Operation::Flush),
        2 => span().prop_map(Operation::FlushRange),
        1 => (1..4u64).prop_map(|keep_every| Operation::PowerCut { keep_every }),
        3 => Just(Operation::Snapshot),
        1 => Just(Operation::DropSnapshot),
        2 => Just(Operation::Rollback),
        2 => Just(Operation::DurableRollback),
        2 => any::<bool>().prop_map(|from_snapshot| Operation::Clone { from_snapshot }),
        2 => Just(Operation::Resize),
        1 => Just(Operation::Delete),
        1 => Just(Operation::Reopen),
    ];
    prop::collection::vec((operation, 0..60usize), 1..most)
}

fn windows(read: impl Fn(u64, &mut [u8])) -> Bytes {
    let mut bytes = vec![0xEE; WINDOW * WINDOWS.len()];
    bytes
        .chunks_mut(WINDOW)
        .zip(WINDOWS)
        .for_each(|(window, offset)| read(offset, window));
    bytes
}

/// What the volumes hold, in the model's terms.
pub fn contents(volumes: &BTreeMap<String, Volume>) -> BTreeMap<String, Plain> {
    let plain = |volume: &Volume| {
        assert_eq!(
            volume.pages,
            volume.tree(Root::Live).pages(),
            "the running count of pages"
        );
        let differences = volume
            .tree(Root::Live)
            .differences(volume.tree(Root::Flushed).root);
        assert!(differences.is_empty() || !volume.is_flushed());
        let snapshot = |tag: &String| {
            let frozen = volume.open_snapshot(tag).unwrap();
            (
                tag.clone(),
                windows(|offset, window| frozen.read(offset, window)),
            )
        };
        Plain {
            live: windows(|offset, window| volume.read(offset, window)),
            flushed: windows(|offset, window| volume.tree(Root::Flushed).read(offset, window)),
            snapshots: volume
                .snapshots()
                .iter()
                .map(|taken| snapshot(&taken.tag))
                .collect(),
        }
    };
    volumes
        .iter()
        .map(|(id, volume)| (id.clone(), plain(volume)))
        .collect()
}

pub struct World<'a> {
    folder: &'a Path,
    pub store: Store,
    pub volumes: BTreeMap<String, Volume>,
    pub model: BTreeMap<String, Plain>,
    open_windows: usize,
    names: usize,
}

impl<'a> World<'a> {
    pub fn new(folder: &'a Path) -> Self {
        let (store, volumes) = reopen(folder);
        World {
            folder,
            store,
            volumes,
            model: BTreeMap::new(),
            open_windows: FIRST_SIZE,
            names: 0,
        }
    }

    fn add(&mut self, id: String, mut volume: Volume, live: Bytes) {
        volume.save(&()).unwrap();
        self.volumes.insert(id.clone(), volume);
        self.model.insert(
            id,
            Plain {
                flushed: vec![0; live.len()],
                live,
                snapshots: BTreeMap::new(),
            },
        );
    }

    pub fn apply(&mut self, operation: &Operation, choice: usize) {
        self.names += 1;
        let name = self.names.to_string();
        if self.volumes.is_empty() || matches!(operation, Operation::Create) {
            let volume = self.store.create(&name).unwrap();
            return self.add(name, volume, vec![0; WINDOW * WINDOWS.len()]);
        }
        let id = self
            .volumes
            .keys()
            .nth(choice % self.volumes.len())
            .unwrap()
            .clone();
        let (volume, plain) = (
            self.volumes.get_mut(&id).unwrap(),
            self.model.get_mut(&id).unwrap(),
        );
        let tag = plain
            .snapshots
            .keys()
            .nth(choice % plain.snapshots.len().max(1))
            .cloned();
        let open_windows = self.open_windows;
        let place = |span: &Span| {
            let window = span.window % open_windows;
            (
                WINDOWS[window] + span.start as u64,
                window * WINDOW + span.start..window * WINDOW + span.start + span.len,
            )
        };
        let write = |volume: &mut Volume, live: &mut Bytes, span: &Span, seed: u8| {
            let (offset, range) = place(span);
            let data: Bytes = (0..span.len)
                .map(|index| (index % 251) as u8 ^ seed)
                .collect();
            if !volume.overwrite(offset, &data) {
                volume.write(offset, &data).unwrap();
            }
            live[range].copy_from_slice(&data);
        };
        match (operation, tag) {
            (Operation::Write(span, seed), _) => write(volume, &mut plain.live, span, *seed),
            (Operation::Discard(span), _) => {
                volume.discard(place(span).0, span.len as u64).unwrap();
                plain.live[place(span).1].fill(0);
            }
            (Operation::DiscardFromWindow(window), _) => {
                volume
                    .discard(WINDOWS[*window], MAX_SIZE - WINDOWS[*window])
                    .unwrap();
                plain.live[window * WINDOW..].fill(0);
            }
            (Operation::Transaction { writes, commit }, _) => {
                let mut live = plain.live.clone();
                volume.begin();
                writes
                    .iter()
                    .for_each(|(span, seed)| write(volume, &mut live, span, *seed));
                if *commit {
                    volume.commit().unwrap();
                    plain.live = live;
                } else {
                    volume.abort();
                }
            }
            (Operation::Flush, _) => {
                volume.flush();
                plain.flushed = plain.live.clone();
            }
            (Operation::FlushRange(span), _) => {
                let (offset, range) = place(span);
                volume.flush_range(offset, span.len as u64).unwrap();
                plain.flushed[range.clone()].copy_from_slice(&plain.live[range]);
            }
            (Operation::PowerCut { keep_every }, _) => {
                let kept = |offset: u64| (offset / 1024).is_multiple_of(*keep_every);
                volume.flush_some(1024, kept);
                volume.drop_cache();
                for index in (0..plain.live.len())
                    .filter(|index| kept(WINDOWS[index / WINDOW] + (index % WINDOW) as u64))
                {
                    plain.flushed[index] = plain.live[index];
                }
                plain.live = plain.flushed.clone();
            }
            (Operation::Snapshot, _) => {
                volume.add_snapshot(&name, MAX_SIZE, &()).unwrap();
                plain.snapshots.insert(name, plain.live.clone());
            }
            (Operation::DropSnapshot, Some(tag)) => {
                volume.remove_snapshot(&tag, &()).unwrap().unwrap();
                plain.snapshots.remove(&tag);
            }
            (Operation::Rollback, Some(tag)) => {
                volume.roll_to(&volume.open_snapshot(&tag).unwrap());
                plain.live = plain.snapshots[&tag].clone();
            }
            (Operation::DurableRollback, Some(tag)) => {
                volume.roll_to_durably(&volume.open_snapshot(&tag).unwrap());
                plain.live = plain.snapshots[&tag].clone();
                plain.flushed = plain.live.clone();
            }
            (Operation::Clone { from_snapshot }, tag) => {
                let (instant, live) = match tag.filter(|_| *from_snapshot) {
                    Some(tag) => (
                        volume.open_snapshot(&tag).unwrap(),
                        plain.snapshots[&tag].clone(),
                    ),
                    None => (volume.freeze(MAX_SIZE), plain.live.clone()),
                };
                let clone = volume.clone_from(&instant, &name).unwrap();
                self.add(name, clone, live);
            }
            (Operation::Resize, _) => self.open_windows = (open_windows + 1).min(WINDOWS.len()),
            (Operation::Delete, _) => {
                self.volumes.remove(&id).unwrap().erase().unwrap();
                self.model.remove(&id);
            }
            (Operation::Reopen, _) => {
                self.store.budget.collect_garbage();
                let used = self.store.budget.used_bytes();
                self.volumes.clear();
                (self.store, self.volumes) = reopen(self.folder);
                assert_eq!(
                    self.store.budget.used_bytes(),
                    used,
                    "the rebuilt count of pages"
                );
            }
            (
                Operation::Create
                | Operation::DropSnapshot
                | Operation::Rollback
                | Operation::DurableRollback,
                _,
            ) => {}
        }
    }
}
