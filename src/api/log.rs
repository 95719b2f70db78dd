//! A recording disk's log, and the points in it.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::error::{Result, error, require};
use super::limits::MAX_MARK_LEN;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum LogKind {
    Write,
    Zero,
    Discard,
    Flush,
    Mark,
}

/// It is also what `log --json` prints. Ranges are in bytes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct LogEntry {
    /// From 1.
    pub number: u64,
    pub kind: LogKind,
    pub offset: u64,
    pub length: u64,
    /// It was durable when it completed.
    pub fua: bool,
    /// No crash can tear it.
    pub atomic: bool,
    /// Of a flush: the last entry that had completed when it arrived.
    pub covers: Option<u64>,
    /// Of a mark.
    pub text: Option<String>,
    /// So many entries before it had not completed when it arrived. It counts up to 63.
    #[serde(default)]
    pub in_flight: u8,
}

/// What a crash test needs to know of an entry, beyond what the log shows.
#[derive(Serialize, Deserialize)]
pub struct EntryDetail {
    /// When it was logged, in nanoseconds of the machine's `CLOCK_MONOTONIC`. No two entries have the same.
    pub time: u64,
    /// Its bytes have been there since the log began.
    pub is_redundant: bool,
}

/// Each names a recording disk.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum LogRequest {
    Details {
        name: String,
    },
    /// Gives a clone of `source` its bytes and its log.
    Copy {
        source: String,
        name: String,
    },
    /// A reply, and then two lists of frames: the bytes that the log begins with if they are asked for, and those
    /// of its writes.
    Export {
        name: String,
        with_base: bool,
    },
    /// A first reply, two such lists from the client, and the real reply. An entry is a kind, an offset and a length.
    Import {
        name: String,
        entries: Vec<(LogKind, u64, u64)>,
    },
}

impl LogEntry {
    /// It has no number yet.
    pub fn new(kind: LogKind, bytes: Range<u64>) -> LogEntry {
        LogEntry {
            number: 0,
            kind,
            offset: bytes.start,
            length: bytes.end - bytes.start,
            fua: false,
            atomic: false,
            covers: None,
            text: None,
            in_flight: 0,
        }
    }

    pub fn bytes(&self) -> Range<u64> {
        self.offset..self.offset + self.length
    }

    pub fn changes_data(&self) -> bool {
        !matches!(self.kind, LogKind::Flush | LogKind::Mark)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Log {
    pub entries: Vec<LogEntry>,
    /// Whether the disk has refused a request for want of memory since the log began.
    pub was_full: bool,
    /// Writes tear at multiples of this, counted from `alignment`.
    pub physical: u64,
    pub alignment: u64,
}

/// A write that a crash has lost, or some bytes of one that it has torn.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Lost {
    pub entry: u64,
    /// Their offset on the disk and their length.
    pub part: Option<(u64, u64)>,
}

impl Lost {
    /// `N`, or `N:OFFSET+LENGTH`.
    pub fn parse(text: &str) -> Result<Lost> {
        let number = |text: &str| text.trim().parse::<u64>().ok();
        let parsed = match text.split_once(':') {
            None => number(text).map(|entry| Lost { entry, part: None }),
            Some((entry, part)) => part.split_once('+').and_then(|(offset, length)| {
                let part = Some((number(offset)?, number(length)?));
                Some(Lost {
                    entry: number(entry)?,
                    part,
                })
            }),
        };
        parsed.ok_or_else(|| {
            error!(
                Invalid,
                "write an entry's number, or N:OFFSET+LENGTH for some of its bytes"
            )
        })
    }

    /// `entry` is the one that it names.
    pub fn bytes(&self, entry: &LogEntry) -> Range<u64> {
        self.part.map_or(entry.bytes(), |(offset, length)| {
            offset..offset.saturating_add(length)
        })
    }
}

impl fmt::Display for Lost {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}", self.entry)?;
        self.part
            .map_or(Ok(()), |(offset, length)| write!(out, ":{offset}+{length}"))
    }
}

/// The disk after the first `at` entries of its log, without those that are lost.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Point {
    pub at: u64,
    pub lost: Vec<Lost>,
}

/// A mark is a line of a file, and a word of `--at`.
pub fn parse_mark(text: &str) -> Result<String> {
    require!(
        (1..=MAX_MARK_LEN).contains(&text.len()) && !text.contains(['\n', '\r']),
        Invalid,
        "a mark is one line of 1 to {MAX_MARK_LEN} bytes"
    );
    Ok(text.to_owned())
}

/// What `diff --json` prints for each range, in bytes.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Difference {
    pub offset: u64,
    pub length: u64,
}
