//! The messages of the control socket. Each refuses a field that it does not know.
//!
//! | Version | Has |
//! |---|---|
//! | 1 | A greeting without `protocol`, no hello, and errors as text |
//! | 2 | The hello, errors with a kind, warnings, the option `persist`, `GrantOwned` and `KeepOwned` |
//! | 3 | The log's requests, `Diff`, `Path`, a disk's `layout`, the options' `model`, blank or padded names, `Eject`, `Insert`, `Health`, `Export`, the options' `image`, the steps of a load, an image that the daemon opens, and the fault kinds after `offline` |
//! | 4 | A new disk's id, a hello that names one, a clone's `turned_off`, `OfLog`, a disk's `folder`, `PowerCycle`, throttles, a rule's `every` and `lasts`, an image's `member` and zones, `zone_capacity`, a disk's age, and `SaveFromPool` |
//!
//! A `run` of an earlier release outlives an upgrade, so the daemon answers every version.

pub mod connection;
pub mod reports;
#[cfg(test)]
mod tests;
pub mod trace;

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::error::{Error, Result, error, require};
use super::limits::MAX_DURATION;
use super::log::{LogRequest, Point, parse_mark};
use super::spec::{DiskOrSnapshot, DiskSpec};
use super::values::parse_name;
use crate::api::spec::health::HealthChange;
use crate::api::spec::layout::PathState;
use crate::api::spec::power::{Cut, PowerCycle};
use crate::api::spec::rule::Rule;
use crate::api::spec::throttle::Throttle;
use crate::api::spec::transport::Transport;

pub const PROTOCOL: u32 = 4;
pub const FIRST_PROTOCOL_WITH_IDS: u32 = 4;
pub const FIRST_PROTOCOL: u32 = 1;

/// The daemon's first line, sent once it is ready and will not leave before it has answered. It alone
/// may gain fields unannounced, since it is read before a version is agreed.
#[derive(Serialize, Deserialize)]
pub struct Greeting {
    pub version: String,
    /// The latest that it speaks.
    pub protocol: Option<u32>,
}

/// The client's first line: the version that both will speak.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Hello {
    pub protocol: u32,
    /// The request is for the disk with this id alone, and not for a later one of its name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disk: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub enum Reply<T> {
    /// Any number of these come before the answer.
    Warning(String),
    /// The id of the disk that the request has made. It comes before the answer too.
    Made(String),
    Ok(T),
    Refused(Error),
    /// The refusal of version 1.
    Err(String),
}

impl<T> Reply<T> {
    pub fn new(outcome: Result<T>, protocol: u32) -> Reply<T> {
        match outcome {
            Ok(answer) => Reply::Ok(answer),
            Err(error) if protocol == FIRST_PROTOCOL => Reply::Err(error.message),
            Err(error) => Reply::Refused(error),
        }
    }
}

pub fn mismatch(cause: impl std::fmt::Display) -> Error {
    error!(
        Protocol,
        "the daemon and this command are of different releases ({cause}); restart the daemon with the newer one"
    )
}

/// What a client asks for among an image's frames, so that qemu-img can convert the image.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum LoadStep {
    /// The frames up to the next end fill a hidden disk.
    Unpack,
    /// The daemon replies, is passed a socket, and serves that hidden disk on it through NBD.
    ServeUnpacked,
    /// Likewise for an empty disk of this size. What it holds at the last frame is the image.
    ServeEmpty(u64),
    /// The write pointers that were saved with the image.
    Zones(reports::SavedZones),
}

impl LoadStep {
    pub const FIRST_PROTOCOL: u32 = 3;
    pub const FIRST_PROTOCOL_WITH_ZONES: u32 = 4;
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub enum Request {
    Status,
    List,
    /// With an image: a first reply, the image's frames, and then the real reply.
    Create(Box<DiskSpec>),
    Attach {
        name: String,
        #[serde(rename = "way")]
        transport: Transport,
    },
    Detach {
        name: String,
        device: Option<String>,
    },
    Path {
        name: String,
        device: String,
        state: PathState,
    },
    Resize {
        name: String,
        size: u64,
    },
    Delete {
        what: DiskOrSnapshot,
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
    Log {
        name: String,
    },
    /// Empties the log, which then starts from the disk as it is.
    RestartLog {
        name: String,
    },
    OfLog(LogRequest),
    Mark {
        name: String,
        text: String,
    },
    /// Makes a clone of `source` read as a point in its log. The reply is a digest of those bytes.
    Replay {
        source: String,
        name: String,
        point: Point,
    },
    Diff {
        one: DiskOrSnapshot,
        other: DiskOrSnapshot,
    },
    Rollback {
        name: String,
        tag: String,
    },
    /// A reply, and then the image's frames.
    Save(DiskOrSnapshot),
    /// Likewise, but the client answers the reply with a byte and is passed the pool's file. Each frame then has the
    /// ranges of that file that hold its bytes.
    SaveFromPool(DiskOrSnapshot),
    /// After its reply the daemon is passed a socket, and serves that instant on it through NBD.
    Export(DiskOrSnapshot),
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
    /// Each disk by its name, and by its id if that is known.
    PowerCycle {
        disks: Vec<(String, Option<String>)>,
        how: PowerCycle,
    },
    /// Gives a user the nodes of the disks that go with the process that asks.
    GrantOwned {
        uid: u32,
    },
    /// Those disks outlive that process from now on, and their nodes are root's again.
    KeepOwned,
    Eject {
        name: String,
        force: bool,
    },
    /// With an image: as `Create`.
    Insert {
        name: String,
        image: bool,
    },
    Health {
        name: String,
        change: HealthChange,
    },
    Throttle {
        name: String,
        change: Throttle,
    },
}

impl Request {
    /// The first version that has all of it. The daemon of version 1 would overlook a newer field.
    pub fn needs_protocol(&self) -> u32 {
        match self {
            Request::Create(spec) if !spec.turned_off.is_empty() || !spec.folder.is_absent() => 4,
            Request::OfLog(_) | Request::SaveFromPool(_) => 4,
            Request::Create(spec)
                if spec.options.image.member.is_some()
                    || spec.options.device.zone_capacity.is_some() =>
            {
                4
            }
            Request::Health { change, .. }
                if change.set.power_on_hours.is_some() || change.set.wear.is_some() =>
            {
                4
            }
            Request::PowerCycle { .. } | Request::Throttle { .. } => 4,
            Request::Create(spec)
                if !spec.options.throttle.is_default()
                    || spec.faults.iter().any(Rule::is_periodic_or_timed) =>
            {
                4
            }
            Request::FaultAdd { rule, .. } if rule.is_periodic_or_timed() => 4,
            Request::Create(spec)
                if !spec.options.device.is_default()
                    || spec.options.has_padded_identity()
                    || !spec.options.image.is_default()
                    || spec.image_to_open().is_some()
                    || spec
                        .faults
                        .iter()
                        .any(|rule| rule.fault().traits().feature.is_some()) =>
            {
                3
            }
            Request::FaultAdd { rule, .. } if rule.fault().traits().feature.is_some() => 3,
            Request::Eject { .. } | Request::Insert { .. } | Request::Health { .. } => 3,
            Request::Create(spec) if spec.layout.is_some() || spec.point.is_some() => 3,
            Request::Path { .. }
            | Request::Log { .. }
            | Request::RestartLog { .. }
            | Request::Mark { .. }
            | Request::Replay { .. }
            | Request::Export(_)
            | Request::Diff { .. } => 3,
            Request::Create(spec) if spec.options.persist => 2,
            Request::GrantOwned { .. } | Request::KeepOwned => 2,
            _ => FIRST_PROTOCOL,
        }
    }

    /// Refuses what is wrong whatever the daemon holds.
    pub fn validate(&self) -> Result<()> {
        match self {
            Request::Create(spec) => spec.validate(),
            Request::Attach { transport, .. } => transport.validate(),
            Request::Mark { text, .. } => parse_mark(text).map(drop),
            Request::Snapshot { tag, .. } => parse_name(tag).map(drop),

            Request::PowerCut { cut, .. } => cut.validate(),
            Request::Health { change, .. } => change.validate(),
            Request::Throttle { change, .. } => change.validate(),
            Request::Trace { duration, .. } => {
                require!(
                    *duration <= MAX_DURATION,
                    Invalid,
                    "a trace lasts at most 24h"
                );
                Ok(())
            }
            _ => Ok(()),
        }
    }
}
