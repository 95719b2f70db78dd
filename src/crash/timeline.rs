//! The logs of all disks and the program's marks, in one order.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::api::{EntryDetail, Log, LogKind, Lost, Point};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Entry {
    /// From 1.
    pub number: u64,
    pub kind: LogKind,
    /// Of `CLOCK_MONOTONIC`, in nanoseconds.
    pub time: u64,
    pub disk: usize,
    /// Its number in that disk's log. A mark need not be in any.
    pub logged_as: Option<u64>,
    pub offset: u64,
    pub length: u64,
    /// The last entry that had completed when it arrived. A flush covers those of its own disk.
    pub after: u64,
    pub fua: bool,
    pub atomic: bool,
    /// Its bytes were there from the start, so losing it changes nothing.
    pub is_redundant: bool,
    pub text: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Timeline {
    pub entries: Vec<Entry>,
    pub disks: usize,
    /// Writes tear at multiples of this, counted from `alignment`.
    pub physical: u64,
    pub alignment: u64,
}

impl Entry {
    /// It has no place yet.
    pub fn new(kind: LogKind, time: u64, bytes: Range<u64>) -> Entry {
        Entry {
            number: 0,
            kind,
            time,
            disk: 0,
            logged_as: None,
            offset: bytes.start,
            length: bytes.end - bytes.start,
            after: 0,
            fua: false,
            atomic: false,
            is_redundant: false,
            text: None,
        }
    }

    pub fn mark(time: u64, text: String) -> Entry {
        Entry {
            text: Some(text),
            ..Entry::new(LogKind::Mark, time, 0..0)
        }
    }

    pub fn bytes(&self) -> Range<u64> {
        self.offset..self.offset + self.length
    }

    pub fn changes_data(&self) -> bool {
        !matches!(self.kind, LogKind::Flush | LogKind::Mark)
    }

    pub fn lost_bytes(&self, lost: &Lost) -> Range<u64> {
        lost.part.map_or(self.bytes(), |(offset, length)| {
            offset..offset.saturating_add(length)
        })
    }

    pub fn lost_whole(&self) -> Lost {
        Lost {
            entry: self.number,
            part: None,
        }
    }
}

impl Timeline {
    /// There is at least one log.
    pub fn merge(logs: Vec<(Log, Vec<EntryDetail>)>, marks: Vec<Entry>) -> Timeline {
        let (disks, physical, alignment) = (logs.len(), logs[0].0.physical, logs[0].0.alignment);
        let mut entries = Vec::new();
        for (disk, (log, details)) in logs.into_iter().enumerate() {
            entries.extend(log.entries.into_iter().zip(details).map(|(entry, detail)| {
                let completed = (entry.number - 1).saturating_sub(entry.in_flight.into());
                Entry {
                    disk,
                    logged_as: Some(entry.number),
                    after: entry.covers.unwrap_or(completed),
                    fua: entry.fua,
                    atomic: entry.atomic,
                    is_redundant: detail.is_redundant,
                    text: entry.text.clone(),
                    ..Entry::new(entry.kind, detail.time, entry.bytes())
                }
            }));
        }
        // On a tie a mark comes last, where it promises least.
        entries.extend(marks);
        entries.sort_by_key(|entry| entry.time);
        let mut numbers = vec![Vec::new(); disks];
        for (number, entry) in (1..).zip(&mut entries) {
            entry.number = number;
            let own = &mut numbers[entry.disk];
            let first_in_flight = entry.logged_as.and(own.get(entry.after as usize));
            entry.after = first_in_flight.unwrap_or(&number) - 1;
            own.extend(entry.logged_as.map(|_| number));
        }
        Timeline {
            entries,
            disks,
            physical,
            alignment,
        }
    }

    pub fn end(&self) -> u64 {
        self.entries.len() as u64
    }

    pub fn entry(&self, number: u64) -> &Entry {
        &self.entries[number as usize - 1]
    }

    /// The last entry up to that time.
    pub fn at_time(&self, time: u64) -> u64 {
        self.entries.partition_point(|entry| entry.time <= time) as u64
    }

    pub fn time_of(&self, at: u64) -> u64 {
        if at == 0 { 0 } else { self.entry(at).time }
    }

    pub fn marks_before(&self, at: u64) -> impl Iterator<Item = &Entry> {
        let entries = self.entries[..at as usize].iter();
        entries.filter(|entry| entry.kind == LogKind::Mark)
    }

    /// One disk's part of a point, in the numbers of its own log.
    pub fn on_disk(&self, point: &Point, disk: usize) -> Point {
        let own = |entry: &Entry| entry.logged_as.filter(|_| entry.disk == disk);
        let lost = point.lost.iter().filter_map(|lost| {
            Some(Lost {
                entry: own(self.entry(lost.entry))?,
                part: lost.part,
            })
        });
        let before = &self.entries[..point.at as usize];
        Point {
            at: before.iter().rev().find_map(own).unwrap_or(0),
            lost: lost.collect(),
        }
    }

    /// The writes that a crash after `at` can lose. A flush or a FUA write is known to have completed only
    /// once something has arrived after it.
    pub fn volatile_at(&self, at: u64) -> Vec<&Entry> {
        let entries = &self.entries[..at as usize];
        let completed = entries.iter().map(|entry| entry.after).max().unwrap_or(0);
        let mut flushed = vec![0; self.disks];
        for flush in &entries[..completed as usize] {
            if flush.kind == LogKind::Flush {
                flushed[flush.disk] = flush.after.max(flushed[flush.disk]);
            }
        }
        let is_durable = |write: &Entry| {
            write.number <= flushed[write.disk] || write.fua && write.number <= completed
        };
        let writes = entries.iter().filter(|entry| entry.changes_data());
        writes.filter(|write| !is_durable(write)).collect()
    }

    /// Whether a correct disk could be left so.
    pub fn allows(&self, point: &Point) -> bool {
        if point.at > self.end() {
            return false;
        }
        let volatile = self.volatile_at(point.at);
        point.lost.iter().all(|lost| {
            let found = volatile.binary_search_by_key(&lost.entry, |write| write.number);
            found.is_ok_and(|index| {
                let (write, bytes) = (volatile[index], volatile[index].lost_bytes(lost));
                write.offset <= bytes.start && bytes.end <= write.bytes().end
            })
        })
    }

    /// Whether its numbers agree, for one that was read from a file.
    pub fn is_consistent(&self, size: u64) -> bool {
        let mut logged = vec![0; self.disks];
        let is_in_place = |(number, entry): (u64, &Entry)| {
            let Some(logged) = logged.get_mut(entry.disk) else {
                return false;
            };
            *logged += u64::from(entry.logged_as.is_some());
            entry.number == number
                && entry.after < number
                && entry.offset.saturating_add(entry.length) <= size
                && (entry.length > 0) == entry.changes_data()
                && entry.text.is_some() == (entry.kind == LogKind::Mark)
                && entry
                    .logged_as
                    .map_or(entry.text.is_some(), |own| own == *logged)
        };
        self.physical > 0 && (1..).zip(&self.entries).all(is_in_place)
    }
}
