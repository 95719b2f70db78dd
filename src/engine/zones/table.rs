//! Where a zoned disk keeps its write pointers: in its own tree, above the last byte of any disk. So
//! snapshots, clones, flushes and a kill treat them as they treat data.
//!
//! A zone has a little-endian word: its condition in the top byte, and the bytes that it holds below.
//! An empty zone's is 0, so it takes no memory.

use std::collections::BTreeMap;

use scsi::{StoreError, ZoneCondition};

use crate::engine::store::{Contents, MAX_SIZE, PAGE_SIZE, Volume};

const START: u64 = MAX_SIZE;
const WORD: u64 = 8;
const CONDITION_SHIFT: u32 = 56;
/// By their numbers on file, which never change.
const CONDITIONS: [ZoneCondition; 5] = [
    ZoneCondition::Empty,
    ZoneCondition::ImplicitlyOpen,
    ZoneCondition::ExplicitlyOpen,
    ZoneCondition::Closed,
    ZoneCondition::Full,
];

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Entry {
    pub condition: ZoneCondition,
    pub written: u64,
}

impl Entry {
    pub const EMPTY: Entry = Entry {
        condition: ZoneCondition::Empty,
        written: 0,
    };

    fn decode(word: u64) -> Entry {
        let condition = CONDITIONS.get((word >> CONDITION_SHIFT) as usize);
        Entry {
            // A word that no release writes must not invite a write.
            condition: condition.copied().unwrap_or(ZoneCondition::Full),
            written: word & ((1 << CONDITION_SHIFT) - 1),
        }
    }

    pub fn is_open(self) -> bool {
        use ZoneCondition::*;
        matches!(self.condition, ImplicitlyOpen | ExplicitlyOpen)
    }

    /// So much written, in a zone that is neither open nor full.
    pub fn closed(written: u64) -> Entry {
        match written {
            0 => Entry::EMPTY,
            _ => Entry {
                condition: ZoneCondition::Closed,
                written,
            },
        }
    }
}

fn offset_of(index: u64) -> u64 {
    START + index * WORD
}

pub fn get(volume: &Volume, index: u64) -> Entry {
    let mut word = [0; WORD as usize];
    volume.read(offset_of(index), &mut word);
    Entry::decode(u64::from_le_bytes(word))
}

/// After `Ok`, `set` cannot fail.
pub fn reserve(volume: &mut Volume, index: u64) -> Result<(), StoreError> {
    volume.reserve(offset_of(index), WORD)
}

/// A zone can be emptied at the memory limit too.
pub fn set(volume: &mut Volume, index: u64, entry: Entry) -> Result<(), StoreError> {
    let number = CONDITIONS
        .iter()
        .position(|&known| known == entry.condition);
    match (number.ok_or(StoreError::Failed)? as u64) << CONDITION_SHIFT | entry.written {
        0 => volume.discard(offset_of(index), WORD),
        word => volume.write(offset_of(index), &word.to_le_bytes()),
    }
}

pub fn reserve_flush(volume: &mut Volume, index: u64) -> Result<(), StoreError> {
    volume.reserve_flush(offset_of(index), WORD, false)
}

pub fn flush(volume: &mut Volume, index: u64) -> Result<(), StoreError> {
    volume.flush_range(offset_of(index), WORD)
}

/// Those of the first `count` zones that are not empty.
pub fn used(contents: &impl Contents, count: u64) -> BTreeMap<u64, Entry> {
    let (mut found, mut page) = (BTreeMap::new(), [0; PAGE_SIZE as usize]);
    for first in (0..count)
        .step_by((PAGE_SIZE / WORD) as usize)
        .filter(|&first| contents.extent(offset_of(first), 1).mapped)
    {
        contents.read(offset_of(first), &mut page);
        let entries = page
            .as_chunks()
            .0
            .iter()
            .map(|&word| Entry::decode(u64::from_le_bytes(word)));
        found.extend(
            (first..count)
                .zip(entries)
                .filter(|&(_, entry)| entry != Entry::EMPTY),
        );
    }
    found
}
