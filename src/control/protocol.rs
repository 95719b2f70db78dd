//! Requests and reports. The reports are also what `--json` prints, so their fields are never renamed or removed.

use std::fmt;
use std::time::Duration;

use anyhow::{Result, ensure};
use byteorder::{ByteOrder, NativeEndian};
use scsi::Kind;
use serde::{Deserialize, Serialize};

use crate::config::{Cache, Options, parse_name};
use crate::disk::{Totals, Traced};
use crate::fault::{Cut, Rule};
use crate::frontend::nbd;
use crate::lio::iscsi::Admission;

/// The daemon's first line, sent once it is ready and will not leave before it has answered.
#[derive(Serialize, Deserialize)]
pub struct Greeting {
    pub version: String,
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    Status,
    List,
    /// With an image: a first reply, the image's frames, and then the real reply.
    Create(Box<NewDisk>),
    Attach {
        name: String,
        way: Way,
    },
    Detach {
        name: String,
        device: Option<String>,
    },
    Resize {
        name: String,
        size: u64,
    },
    Delete {
        what: Moment,
        force: bool,
    },
    /// Removes the disks that go with the process that asks.
    DeleteOwned,
    Stats {
        name: Option<String>,
    },
    /// A reply, and then frames of commands.
    Trace {
        name: String,
        duration: Duration,
    },
    Snapshot {
        name: String,
        tag: String,
    },
    Rollback {
        name: String,
        tag: String,
    },
    /// A reply, and then the image's frames.
    Save(Moment),
    FaultAdd {
        name: String,
        rule: Rule,
    },
    FaultList {
        name: String,
    },
    FaultClear {
        name: String,
        id: Option<u64>,
    },
    PowerCut {
        name: String,
        cut: Cut,
    },
    PowerOn {
        name: String,
        force: bool,
    },
}

/// A disk as it is now, or one of its snapshots.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Moment {
    pub name: String,
    pub tag: Option<String>,
}

impl Moment {
    /// The name is not held to our rules, since targetcli's are looser.
    pub fn parse(text: &str) -> Result<Moment> {
        let (name, tag) = text
            .rsplit_once('@')
            .map_or((text, None), |(name, tag)| (name, Some(tag)));
        ensure!(!name.is_empty(), "write NAME or NAME@TAG");
        Ok(Moment {
            name: name.to_owned(),
            tag: tag.map(parse_name).transpose()?,
        })
    }
}

impl fmt::Display for Moment {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}", self.name)?;
        self.tag
            .as_ref()
            .map_or(Ok(()), |tag| write!(out, "@{tag}"))
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Way {
    Loop,
    Iscsi(Admission),
    Ublk,
    NbdDevice { sockets: u8 },
    NbdListener(nbd::Address),
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Contents {
    Empty,
    /// Its length, if that is known beforehand.
    Image(Option<u64>),
    Clone(Moment),
}

#[derive(Clone, Serialize, Deserialize)]
pub struct NewDisk {
    pub name: String,
    pub size: Option<u64>,
    pub block_size: Option<u32>,
    pub timeout_seconds: Option<u32>,
    pub options: Options,
    pub contents: Contents,
    pub way: Way,
    pub paths: u8,
    pub faults: Vec<Rule>,
    /// It goes with the process that asks for it.
    pub owned: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub pid: u32,
    pub version: String,
    pub disks: usize,
    pub used: u64,
    pub limit: u64,
    /// Why targetcli does not show `user:mem`, if it does not.
    pub bus_problem: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct DiskReport {
    pub name: String,
    pub size: u64,
    /// Memory that it refers to: `own` and `shared`.
    pub used: u64,
    pub own: u64,
    pub shared: u64,
    pub limit: Option<u64>,
    /// Its first local device, or failing that its first URL.
    pub device: Option<String>,
    pub link: Option<String>,
    pub paths: Vec<PathReport>,
    /// `ready`, `loading`, `off` or `not-ready`.
    pub state: String,
    /// Why it is `not-ready`.
    pub problem: Option<String>,
    pub block_size: u32,
    pub physical: u32,
    pub serial: String,
    pub vendor: String,
    pub product: String,
    pub wwid: String,
    pub read_only: bool,
    pub rotational: bool,
    pub allow_erase: bool,
    pub cache: Cache,
    pub faults: usize,
    pub snapshots: Vec<SnapshotReport>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct PathReport {
    pub via: String,
    pub device: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SnapshotReport {
    pub name: String,
    pub tag: String,
    pub size: u64,
    pub used: u64,
    pub own: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct StatsReport {
    pub name: String,
    pub size: u64,
    pub used: u64,
    #[serde(flatten)]
    pub totals: Totals,
}

/// The reply that comes before a trace's frames.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct TraceHeader {
    pub name: String,
    pub serial: String,
    pub size: u64,
    pub block_size: u32,
}

/// The reply that comes before an image's frames.
#[derive(Debug, Serialize, Deserialize)]
pub struct SaveHeader {
    pub size: u64,
    pub used: u64,
}

const TRACED_LEN: usize = 34;
const KINDS: [Kind; 5] = [
    Kind::Read,
    Kind::Write,
    Kind::Discard,
    Kind::Flush,
    Kind::Other,
];

pub fn pack_trace(commands: &[Traced]) -> Vec<u8> {
    let mut bytes = vec![0; commands.len() * TRACED_LEN];
    for (command, packed) in commands.iter().zip(bytes.chunks_exact_mut(TRACED_LEN)) {
        NativeEndian::write_u64_into(
            &[
                command.start_ns,
                command.latency_ns,
                command.lba,
                command.blocks,
            ],
            &mut packed[..32],
        );
        packed[32..].copy_from_slice(&[command.kind as u8, command.good.into()]);
    }
    bytes
}

pub fn unpack_trace(bytes: &[u8]) -> impl Iterator<Item = Traced> {
    bytes.chunks_exact(TRACED_LEN).map(|packed| {
        let [start_ns, latency_ns, lba, blocks] =
            [0, 8, 16, 24].map(|at| NativeEndian::read_u64(&packed[at..]));
        let kind = KINDS
            .into_iter()
            .find(|&kind| kind as u8 == packed[32])
            .unwrap_or(Kind::Other);
        Traced {
            start_ns,
            latency_ns,
            lba,
            blocks,
            kind,
            good: packed[33] != 0,
        }
    })
}
