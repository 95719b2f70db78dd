//! What is stored about a disk beside its bytes. All of it outlives the daemon.

use scsi::{SelfTest, Tray};

use super::config::Config;
use super::fault::Faults;
use crate::api::Health;
use crate::host::{FileId, Mount, Process};

#[derive(Debug, Clone, PartialEq)]
pub enum Phase {
    /// A command is still filling it. After a restart nobody is, and it is removed.
    Creating,
    /// The daemon is reading its `from=` image. After a restart it begins again.
    Loading,
    Ready,
    /// After a power cut.
    Off,
    /// It will never have data to serve, for this reason.
    Failed(String),
}

/// Where a transport listens for the disk's clients.
#[derive(Debug, Clone, PartialEq)]
pub struct Endpoint {
    /// As `via` names it.
    pub transport: String,
    /// In the transport's own spelling.
    pub address: String,
    /// What it has made there, if that is a file. None while it is being made, and from an earlier release.
    pub file: Option<FileId>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Metadata {
    pub config: Config,
    pub phase: Phase,
    /// A backstore leads to it, and it goes when that does.
    pub has_backstore: bool,
    /// It goes when this process does.
    pub owner: Option<Process>,
    /// What MODE SELECT and START STOP UNIT have changed.
    pub scsi_settings: u32,
    pub tray: Tray,
    pub health: Health,
    /// Newest first.
    pub self_tests: Vec<(SelfTest, scsi::SelfTestDetail)>,
    pub faults: Faults,
    /// The kernel remembers every other path.
    pub endpoints: Vec<Endpoint>,
    pub mount: Option<Mount>,
}

impl Metadata {
    pub fn new(config: Config, phase: Phase) -> Metadata {
        Metadata {
            config,
            phase,
            has_backstore: false,
            owner: None,
            scsi_settings: 0,
            tray: Tray::default(),
            health: Health::default(),
            self_tests: Vec::new(),
            faults: Faults::default(),
            endpoints: Vec::new(),
            mount: None,
        }
    }
}
