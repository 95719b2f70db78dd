//! What a crash test is asked to do.

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use clap::ValueEnum;
use serde::{Deserialize, Serialize};

use crate::api::{Client, Lost, Result, error};
use crate::host::{Account, Filesystem};

/// A command for `sh -c`.
pub struct Script {
    /// What messages call it.
    pub label: &'static str,
    pub text: OsString,
}

/// When the filesystem commits its journal and writes back.
#[derive(Debug, Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Schedule {
    /// When the program tells it to
    Lazy,
    /// At each of the program's calls
    Eager,
    /// Late and out of order
    Mixed,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum FaultKind {
    Write,
    Flush,
    Space,
}

/// The failure of one write or flush, or a filesystem that is full from one call on.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    pub kind: FaultKind,
    /// From 1, through one disk after another. None stands for each.
    pub number: Option<u64>,
}

pub struct Server {
    pub start: Script,
    pub ready: Option<Script>,
}

/// One state, by an entry's number or a mark's text.
pub struct Chosen {
    pub at: String,
    pub lost: Vec<Lost>,
    /// In the recorded recovery with this number.
    pub recovery: Option<usize>,
}

/// The `index`th of `count` parts, from 1.
#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
pub struct Shard {
    pub index: u64,
    pub count: u64,
}

/// A disk's name, and its device or URL.
#[derive(Clone, Serialize, Deserialize)]
pub struct Attached {
    pub name: String,
    pub address: String,
}

pub struct CrashSpec {
    pub client: Client,
    /// An empty folder for the test's own files.
    pub scratch: PathBuf,
    /// The disks that record.
    pub disks: Vec<Attached>,
    /// For each job, the disks on which it checks states: clones of those, or those themselves.
    pub jobs: Vec<Vec<Attached>>,
    pub fs: Filesystem,
    /// The disks came with their filesystem.
    pub is_formatted: bool,
    pub mkfs: Option<Script>,
    pub mount: Option<Script>,
    pub mount_options: Option<String>,
    pub user: Option<Account>,
    pub setup: Option<Script>,
    pub server: Option<Server>,
    /// Without it, `recording` is checked.
    pub run: Option<Script>,
    pub recording: Option<PathBuf>,
    pub save_recording: Option<PathBuf>,
    /// Without it, a state must have one whole version of the folder.
    pub check: Option<Script>,
    pub check_timeout: Duration,
    pub isolates: bool,
    pub marks_are_printed: bool,
    pub schedules: Vec<Schedule>,
    pub faults: Vec<Fault>,
    pub crashes_recovery: bool,
    pub states: u64,
    pub seed: u64,
    pub chosen: Option<Chosen>,
    pub shard: Option<Shard>,
}

impl CrashSpec {
    pub fn has_folder(&self) -> bool {
        self.fs != Filesystem::None || self.mount.is_some()
    }
}

fn lowercase(value: impl fmt::Debug, out: &mut fmt::Formatter) -> fmt::Result {
    out.write_str(&format!("{value:?}").to_lowercase())
}

impl fmt::Display for Schedule {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        lowercase(self, out)
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        lowercase(self.kind, out)?;
        self.number
            .map_or(Ok(()), |number| write!(out, ":{number}"))
    }
}

impl Fault {
    pub fn covers(self, point: Fault) -> bool {
        self.kind == point.kind && (self.number.is_none() || self.number == point.number)
    }

    /// `KIND`, or `KIND:N`.
    pub fn parse(text: &str) -> Result<Fault> {
        let parsed = || {
            let (kind, number) = match text.split_once(':') {
                Some((kind, number)) => (kind, Some(number.parse().ok().filter(|&n| n > 0)?)),
                None => (text, None),
            };
            let kind = FaultKind::from_str(kind, true).ok()?;
            Some(Fault { kind, number })
        };
        parsed().ok_or_else(|| {
            error!(
                Invalid,
                "give write, flush or space, or one point of them, as in write:3"
            )
        })
    }
}

impl Shard {
    pub fn parse(text: &str) -> Result<Shard> {
        let parsed = text.split_once('/').and_then(|(index, count)| {
            let (index, count) = (index.parse().ok()?, count.parse().ok()?);
            (1..=count)
                .contains(&index)
                .then_some(Shard { index, count })
        });
        parsed.ok_or_else(|| error!(Invalid, "write I/N with I from 1 to N, as in 2/4"))
    }

    /// Whether the state at this place, from 0, is its own.
    pub fn has(self, place: u64) -> bool {
        place % self.count + 1 == self.index
    }
}
