//! A disk that a program holds.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use serde::de::DeserializeOwned;

use super::Client;
use crate::api::error::{Error, ErrorKind, Result};
use crate::api::protocol::Request;
use crate::api::protocol::reports::RuleReport;
use crate::api::spec::options::Origin;
use crate::api::spec::options::ThrottleOptions;
use crate::api::spec::power::{Cut, Keep, PowerCycle};
use crate::api::spec::rule::Rule;
use crate::api::spec::throttle::Throttle;
use crate::api::spec::{DiskOrSnapshot, DiskSpec};

/// A disk that is removed when this is dropped, or when the process dies in any way.
///
/// Whatever is mounted or built on it then goes too, as with `tcmu-mem delete --force`.
#[derive(Debug)]
#[must_use = "the disk is removed when this is dropped"]
pub struct Disk {
    client: Client,
    name: String,
    /// Its name may pass to another disk. The daemon of an earlier release gives no id.
    id: Option<String>,
    paths: Vec<String>,
    mount: Option<PathBuf>,
    removed: bool,
}

fn unique_name() -> String {
    static MADE: AtomicU64 = AtomicU64::new(0);
    let number = MADE.fetch_add(1, Ordering::Relaxed);
    format!("test-{}-{number}", std::process::id())
}

impl Client {
    /// Makes a disk, and returns when its device is ready. It starts a daemon if none runs.
    pub fn create(&self, mut spec: DiskSpec) -> Result<Disk> {
        if spec.name.is_empty() {
            spec.name = unique_name();
        }
        spec.options.from = spec.options.from.map(std::path::absolute).transpose()?;
        (spec.owned, spec.options.origin) = (true, Some(Origin::Run));
        spec.folder.at = spec.folder.at.map(std::path::absolute).transpose()?;
        spec.validate()?;
        let (name, folder) = (spec.name.clone(), spec.folder.clone());
        let request = Request::Create(Box::new(spec));
        let mut connection = self.connect_or_start()?;
        let (paths, id) = (connection.ask(&request), connection.disk_id.take());
        connection.close();
        Ok(Disk {
            paths: paths?,
            mount: id.as_ref().and_then(|id| folder.point(id)),
            id,
            client: self.clone(),
            name,
            removed: false,
        })
    }
}

impl Disk {
    /// The name that `tcmu-mem` commands know it by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its first device, such as `/dev/sdb`, or its URL.
    ///
    /// # Panics
    /// If it was made with no path.
    pub fn path(&self) -> &str {
        self.paths
            .first()
            .expect("a disk that was made with a path")
    }

    /// The device or URL of each path that it was made with.
    pub fn paths(&self) -> &[String] {
        &self.paths
    }

    /// The folder that its filesystem is mounted at.
    ///
    /// # Panics
    /// If it was made without [`DiskSpec::fs`].
    pub fn mount(&self) -> &Path {
        self.mount
            .as_ref()
            .expect("a disk that was made with a filesystem")
    }

    /// Between a daemon's crash and its successor there is none to connect to.
    fn ask<T: DeserializeOwned>(&self, request: impl FnOnce(String) -> Request) -> Result<T> {
        let request = request(self.name.clone());
        request.validate()?;
        let mut connection = self.client.connect_or_start()?;
        connection.disk_id.clone_from(&self.id);
        connection.ask_and_close(&request)
    }

    /// Makes the disk slower or faster, while I/O runs.
    pub fn throttle(&self, change: Throttle) -> Result<()> {
        self.ask::<ThrottleOptions>(|name| Request::Throttle { name, change })
            .map(drop)
    }

    /// Adds a fault rule, and returns its id. A read that the page cache can answer never meets it.
    pub fn add_fault(&self, rule: Rule) -> Result<u64> {
        self.ask(|name| Request::FaultAdd { name, rule })
    }

    /// How many commands the rule with this id has struck.
    pub fn fault_hits(&self, id: u64) -> Result<u64> {
        let rules: Vec<RuleReport> = self.ask(|name| Request::FaultList { name })?;
        let rule = rules.iter().find(|rule| rule.id == id);
        rule.map(|rule| rule.hits).ok_or_else(|| Error {
            kind: ErrorKind::NotFound,
            message: format!("{:?} has no rule {id}", self.name),
        })
    }

    /// Removes every fault rule.
    pub fn clear_faults(&self) -> Result<()> {
        self.ask(|name| Request::FaultClear { name, id: None })
    }

    /// Freezes this instant as `NAME@TAG`.
    pub fn snapshot(&self, tag: &str) -> Result<()> {
        let tag = tag.to_owned();
        self.ask(|name| Request::Snapshot { name, tag })
    }

    /// Returns the disk to a snapshot. Nothing but its own folder may be mounted, and that must be idle.
    pub fn rollback(&self, tag: &str) -> Result<()> {
        let tag = tag.to_owned();
        self.ask(|name| Request::Rollback { name, tag })
    }

    /// Loses every write that was not flushed, and leaves the disk off. It needs [`DiskSpec::volatile_cache`].
    pub fn power_cut(&self) -> Result<()> {
        let cut = Cut {
            keep: Keep::None,
            seed: 0,
            after: None,
        };
        self.ask(|name| Request::PowerCut { name, cut })
    }

    /// Brings the disk back after a power cut. Unmount it first.
    pub fn power_on(&self) -> Result<()> {
        self.ask(|name| Request::PowerOn { name, force: false })
    }

    /// Cuts the power, unmounts the filesystem, powers on and mounts it at the same place.
    /// It refuses a folder that is in use. After [`power_cut`](Self::power_cut) it does the rest.
    pub fn power_cycle(&self) -> Result<()> {
        self.power_cycle_with(PowerCycle::default(), &[])
    }

    /// As [`power_cycle`](Self::power_cycle). The `others`, of the same client, lose their power at the same instant.
    pub fn power_cycle_with(&self, how: PowerCycle, others: &[&Disk]) -> Result<()> {
        let disks = [self].into_iter().chain(others.iter().copied());
        let disks = disks
            .map(|disk| (disk.name.clone(), disk.id.clone()))
            .collect();
        self.ask(|_| Request::PowerCycle { disks, how })
    }

    /// Grows the disk online.
    pub fn resize(&self, size: u64) -> Result<()> {
        self.ask(|name| Request::Resize { name, size })
    }

    /// Removes the disk now. Dropping it does the same, but can only print a failure.
    pub fn remove(mut self) -> Result<()> {
        self.removed = true;
        self.delete()
    }

    fn delete(&self) -> Result<()> {
        self.ask(|name| Request::Delete {
            what: DiskOrSnapshot { name, tag: None },
            force: true,
        })
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        if !self.removed
            && let Err(error) = self.delete()
            && error.kind != ErrorKind::NotFound
        {
            (self.client.on_warning)(&format!("cannot remove {:?}: {error}", self.name));
        }
    }
}
