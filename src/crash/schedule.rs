//! Doing at the program's calls, for real, what the kernel may do at any time: committing the journal with no
//! writeback, and writing pages back with no flush.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use super::calls::{Action, Call, FileId};
use super::files::{MountPoints, PAGE};
use super::spec::Schedule;
use super::writeback::Writeback;
use crate::host::commit_journal;

/// It acts at so many calls, and then ever more rarely, but always at the first few of each kind.
const FIRST_CALLS: u64 = 100;
const FIRST_OF_A_KIND: u32 = 2;
const MOST_KINDS: usize = 300;
/// At one call, so many pieces get a commit of their own.
const MOST_STEPS: usize = 8;
const PIECES_OF_A_MAPPING: u64 = 4;
const MOST_FILES: usize = 400;
/// Each race costs a slow write. After the first ones, only the first few of a kind get one.
const FIRST_RACES: u32 = 16;
const MOST_RACES: u32 = 100;

struct Dirty {
    file: FileId,
    pages: Range<u64>,
}

pub struct Scheduler<'a> {
    schedule: Schedule,
    points: &'a MountPoints,
    random: fastrand::Rng,
    /// Opened with `O_PATH`, since closing an open file can start its writeback.
    files: HashMap<FileId, File>,
    /// The oldest first.
    dirty: Vec<Dirty>,
    /// Any of their pages may be dirty at any call.
    mapped: Vec<Dirty>,
    kinds: HashMap<String, u32>,
    /// The calls at which it could have acted, and those at which it has not.
    chances: u64,
    pub skipped: u64,
    races: u32,
    races_by_kind: HashMap<String, u32>,
    /// The first commit or writeback that has failed.
    pub error: Option<String>,
}

/// In at most so many parts.
fn split(file: FileId, pages: Range<u64>, parts: u64) -> impl Iterator<Item = Dirty> {
    let step = pages.end.saturating_sub(pages.start).div_ceil(parts).max(1);
    let starts = pages.clone().step_by(step as usize);
    starts.map(move |start| Dirty {
        file,
        pages: start..pages.end.min(start + step),
    })
}

fn pages_of(offset: u64, length: u64) -> Range<u64> {
    offset / PAGE..offset.saturating_add(length).div_ceil(PAGE)
}

impl<'a> Scheduler<'a> {
    pub fn new(schedule: Schedule, points: &'a MountPoints, seed: u64) -> Self {
        Scheduler {
            schedule,
            points,
            random: fastrand::Rng::with_seed(seed),
            files: HashMap::new(),
            dirty: Vec::new(),
            mapped: Vec::new(),
            kinds: HashMap::new(),
            chances: 0,
            skipped: 0,
            races: 0,
            races_by_kind: HashMap::new(),
            error: None,
        }
    }

    fn acts_at(&mut self, call: &Call) -> bool {
        self.chances += 1;
        let has_room = self.kinds.len() < MOST_KINDS;
        let seen = self.kinds.entry(call.signature()).or_default();
        *seen += 1;
        let acts =
            has_room && *seen <= FIRST_OF_A_KIND || self.random.u64(..self.chances) < FIRST_CALLS;
        self.skipped += u64::from(!acts);
        acts
    }

    fn commit(&mut self) {
        for point in &self.points.0 {
            if let Err(error) = commit_journal(point) {
                self.error.get_or_insert(format!("{error:#}"));
            }
        }
    }

    fn write_back(&mut self, Dirty { file, pages }: &Dirty, writeback: &mut Writeback) {
        let Some(handle) = self.files.get(file) else {
            return;
        };
        if let Err(error) = writeback.write(handle, pages) {
            self.error
                .get_or_insert(format!("cannot write a file back: {error}"));
        }
    }

    /// In that order, with commits in between, so that each first few of them make a state.
    fn write_back_in_steps(&mut self, pieces: &[Dirty]) {
        let mut writebacks = HashMap::new();
        for (index, piece) in pieces.iter().enumerate() {
            self.write_back(piece, writebacks.entry(piece.file).or_default());
            let is_an_end = index == 0 || index + 1 == pieces.len();
            if is_an_end || self.random.usize(..pieces.len()) < MOST_STEPS {
                self.commit();
            }
        }
    }

    fn mapped_pieces(&self, of: impl Fn(FileId) -> bool) -> Vec<Dirty> {
        let pieces = self.mapped.iter().filter(|mapping| of(mapping.file));
        let pieces = pieces.filter_map(|Dirty { file, pages }| {
            let size = self.files.get(file)?.metadata().ok()?.len();
            let within = pages.start..pages.end.min(size.div_ceil(PAGE));
            Some(split(*file, within, PIECES_OF_A_MAPPING))
        });
        pieces.flatten().collect()
    }

    /// Writes back what has been dirtied since the write at this place, and the mapped files.
    fn write_back_from(&mut self, first: usize, mapped: impl Fn(FileId) -> bool) {
        let mut pieces = self.dirty.split_off(first);
        pieces.extend(self.mapped_pieces(mapped));
        if self.schedule == Schedule::Mixed {
            pieces.reverse();
        }
        self.write_back_in_steps(&pieces);
    }

    /// A sync is about to put an order on what it covers, so the other order has to come now.
    pub fn before(&mut self, call: &Call) {
        if self.schedule == Schedule::Lazy || !call.is_sync() {
            return;
        }
        let covers = |file: FileId| call.action == Action::SyncAll || file == call.file;
        let oldest = self.dirty.iter().position(|dirty| covers(dirty.file));
        let is_mapped = self.mapped.iter().any(|mapping| covers(mapping.file));
        if (oldest.is_some() || is_mapped) && self.acts_at(call) {
            let first = oldest.filter(|_| !is_mapped).unwrap_or(0);
            self.write_back_from(first, |_| is_mapped);
        }
        self.dirty.retain(|dirty| !covers(dirty.file));
    }

    /// ext4 starts the writeback of a file that is about to replace another, but a commit does not wait for its end.
    /// The commit after this call then overtakes the data only if the disk is slow.
    pub fn races_with_writeback(&mut self, call: &Call) -> bool {
        let replaces = matches!(
            call.action,
            Action::Rename {
                replaced: Some(_),
                ..
            }
        );
        let mut unsynced = self.dirty.iter().chain(&self.mapped);
        if self.schedule != Schedule::Mixed
            || !replaces
            || !unsynced.any(|piece| piece.file == call.file)
        {
            return false;
        }
        let seen = self.races_by_kind.entry(call.signature()).or_default();
        *seen += 1;
        // `mv` makes two calls, and the first fails.
        let is_new = *seen <= 2 * FIRST_OF_A_KIND;
        let races = self.races < if is_new { MOST_RACES } else { FIRST_RACES };
        self.races += u32::from(races);
        self.skipped += u64::from(!races);
        races
    }

    fn hold(&mut self, file: FileId, path: &Path) {
        if self.files.len() >= MOST_FILES {
            self.dirty.drain(..self.dirty.len() / 2);
            let (dirty, mapped) = (&self.dirty, &self.mapped);
            self.files
                .retain(|file, _| dirty.iter().chain(mapped).any(|piece| piece.file == *file));
        }
        if !self.files.contains_key(&file) && self.files.len() < MOST_FILES {
            let mut options = File::options();
            let handle = options.read(true).custom_flags(libc::O_PATH).open(path);
            self.files.extend(handle.map(|handle| (file, handle)));
        }
    }

    /// So that its space is freed when it would have been.
    fn let_go(&mut self, file: FileId) {
        let is_unlinked = |handle: &File| handle.metadata().is_ok_and(|file| file.nlink() == 0);
        if self.files.get(&file).is_some_and(is_unlinked) {
            self.files.remove(&file);
            self.dirty.retain(|dirty| dirty.file != file);
            self.mapped.retain(|mapping| mapping.file != file);
        }
    }

    /// `path` leads to the call's file. Unless it `may_act`, it only takes note.
    pub fn after(&mut self, call: &Call, path: &Path, may_act: bool) {
        if self.schedule == Schedule::Lazy || call.errno.is_some() || call.is_sync() {
            return;
        }
        match call.action {
            Action::Write { offset, length, .. } => {
                self.hold(call.file, path);
                let pages = pages_of(offset, length);
                let is_known = |last: &Dirty| last.file == call.file && last.pages == pages;
                if !self.dirty.last().is_some_and(is_known) {
                    self.dirty.extend(split(call.file, pages, 2));
                }
            }
            Action::Map { offset, length } => {
                self.hold(call.file, path);
                let (file, pages) = (call.file, pages_of(offset, length));
                self.mapped
                    .retain(|old| old.file != file || old.pages.start != pages.start);
                return self.mapped.push(Dirty { file, pages });
            }
            Action::Remove => self.let_go(call.file),
            Action::Rename {
                replaced: Some(file),
                ..
            } => self.let_go(file),
            Action::WriteBack => return,
            _ => {}
        }
        let is_write = matches!(call.action, Action::Write { .. });
        let schedule = self.schedule;
        match schedule {
            _ if !may_act => {}
            Schedule::Eager if self.acts_at(call) => {
                if !is_write {
                    self.commit();
                }
                self.write_back_from(0, |_| false);
            }
            // The metadata overtakes data. With none to overtake, it waits for later data to overtake it.
            Schedule::Mixed if !is_write => {
                let has_data = !self.dirty.is_empty() || !self.mapped.is_empty();
                if has_data && self.acts_at(call) {
                    self.commit();
                }
            }
            _ => {}
        }
    }

    /// The program has ended.
    pub fn finish(&mut self) {
        self.write_back_from(0, |_| true);
        self.files.clear();
    }
}
