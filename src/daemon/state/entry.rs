//! A disk with the paths that lead to it, and the lock under which they change.

use std::collections::BTreeSet;
use std::io::PipeWriter;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use uio::Backstore;

use crate::api::{Error, PathReport, Result};
use crate::engine::Disk;
use crate::host::lio::{Export, alua};
use crate::host::{BlockDevice, Labels, Link};
use crate::transport::Path;
use crate::transport::tcmu::Worker;

/// A backstore, and the thread that serves it or the reason why none does.
#[derive(Clone)]
pub struct Ring {
    pub backstore: Backstore,
    pub worker: Result<Arc<Worker>, String>,
}

impl Ring {
    pub fn is_served(&self) -> bool {
        self.worker.as_ref().is_ok_and(|worker| !worker.has_ended())
    }

    pub fn problem(&self) -> Option<String> {
        let cause = self
            .worker
            .as_ref()
            .map_or_else(|cause| Some(cause.clone()), |worker| worker.failure())?;
        Some(format!(
            "its backstore cannot be served: {cause}; restart the daemon"
        ))
    }
}

/// The paths through LIO are not kept here: targetcli can change them at any time, so each method takes
/// `Export::all()`.
pub struct Entry {
    pub disk: Arc<Disk>,
    labels: Arc<Labels>,
    /// Held by a command that may wait for the disk's I/O. Reports and fault rules never take it, so they
    /// work on a disk that hangs.
    operation: Mutex<()>,
    /// Its paths are being taken down.
    pub removing: AtomicBool,
    /// At most one, unless the disk has a backstore for each path.
    rings: Mutex<Vec<Ring>>,
    /// Through ublk and NBD.
    direct: Mutex<Vec<Arc<dyn Path>>>,
    /// These two only put in order the threads that change the link, or the paths' timeouts.
    link: Mutex<()>,
    pub timeouts: Mutex<()>,
    /// The devices that hold bytes from before a change. It is held while they are told.
    pub stale: Mutex<BTreeSet<BlockDevice>>,
    /// A thread waits for the path of one of those to return.
    pub awaits_paths: AtomicBool,
    /// `create` has not finished, and may yet remove it.
    pub is_being_made: AtomicBool,
    /// The thread that waits for its owner ends when the last of these is dropped.
    pub owner_watch: Mutex<Option<Arc<PipeWriter>>>,
}

impl Entry {
    pub fn new(disk: Arc<Disk>, labels: &Arc<Labels>) -> Arc<Entry> {
        Arc::new(Entry {
            disk,
            labels: labels.clone(),
            operation: Mutex::default(),
            removing: AtomicBool::new(false),
            rings: Mutex::default(),
            direct: Mutex::default(),
            link: Mutex::default(),
            timeouts: Mutex::default(),
            stale: Mutex::default(),
            awaits_paths: AtomicBool::new(false),
            is_being_made: AtomicBool::new(false),
            owner_watch: Mutex::default(),
        })
    }

    /// Refuses a disk that its `create` may yet remove.
    pub fn finished(self: Arc<Self>) -> Result<Arc<Entry>> {
        match self.is_being_made.load(SeqCst) {
            true => Err(Error::being_made(&self.disk.name())),
            false => Ok(self),
        }
    }

    /// Waits for the disk's other commands, one of which may delete it.
    pub fn lock(&self) -> Result<MutexGuard<'_, ()>> {
        let guard = self.operation.lock();
        if self.disk.is_deleted() {
            Err(Error::deleted(&self.disk.name()))
        } else {
            Ok(guard)
        }
    }

    /// None if the wait is over first, or the disk is deleted.
    pub fn lock_within(&self, timeout: Duration) -> Option<MutexGuard<'_, ()>> {
        self.operation
            .try_lock_for(timeout)
            .filter(|_| !self.disk.is_deleted())
    }

    pub fn is_locked(&self) -> bool {
        self.operation.is_locked()
    }

    pub fn rings(&self) -> Vec<Ring> {
        self.rings.lock().clone()
    }

    pub fn backstores(&self) -> Vec<Backstore> {
        self.rings
            .lock()
            .iter()
            .map(|ring| ring.backstore.clone())
            .collect()
    }

    /// The first.
    pub fn backstore(&self) -> Option<Backstore> {
        self.rings.lock().first().map(|ring| ring.backstore.clone())
    }

    pub fn add_ring(&self, ring: Ring) {
        let mut rings = self.rings.lock();
        rings.push(ring);
        rings.sort_by_key(|ring| alua::split_port(&ring.backstore.name).1);
    }

    /// Stops their threads.
    pub fn drop_rings(&self, chosen: impl Fn(&Backstore) -> bool) {
        let dropped: Vec<_> = self
            .rings
            .lock()
            .extract_if(.., |ring| chosen(&ring.backstore))
            .collect();
        dropped
            .into_iter()
            .filter_map(|ring| ring.worker.ok())
            .for_each(|worker| worker.stop());
    }

    /// LIO's own record of the size, which targetcli saves.
    pub fn write_size(&self, warn: &mut dyn FnMut(String)) {
        let size = self.disk.config().size.to_string();
        for backstore in self.backstores() {
            if let Err(error) = backstore.write("attrib/dev_size", &size) {
                warn(format!("targetcli keeps the old size: {error}"));
            }
        }
    }

    pub fn add_direct_path(&self, path: Arc<dyn Path>) {
        self.direct.lock().push(path);
    }

    pub fn remove_direct_path(&self, path: &Arc<dyn Path>) -> anyhow::Result<()> {
        path.remove()?;
        self.direct.lock().retain(|known| !Arc::ptr_eq(known, path));
        Ok(())
    }

    /// Also those that someone else has removed.
    pub fn known_direct_paths(&self) -> Vec<Arc<dyn Path>> {
        self.direct.lock().clone()
    }

    pub fn direct_paths(&self) -> Vec<Arc<dyn Path>> {
        let mut paths = self.known_direct_paths();
        paths.retain(|path| !path.is_gone());
        paths
    }

    pub fn direct_devices(&self) -> impl Iterator<Item = BlockDevice> {
        self.direct_paths()
            .into_iter()
            .filter_map(|path| path.device())
    }

    pub fn exports(&self, all: &[Export]) -> Vec<Export> {
        let folders: Vec<_> = self.backstores().iter().map(Backstore::folder).collect();
        all.iter()
            .filter(|export| folders.contains(&export.backstore))
            .cloned()
            .collect()
    }

    /// The block devices that exist only because of it.
    pub fn devices(&self, all: &[Export]) -> Vec<BlockDevice> {
        let mut devices: Vec<_> = self
            .exports(all)
            .iter()
            .filter_map(Export::device)
            .collect();
        devices.sort_by_key(|device| (device.0.len(), device.clone()));
        devices.extend(self.direct_devices());
        devices
    }

    /// The SCSI disks of this machine that show its bytes, those of an iSCSI login included.
    pub fn scsi_devices(&self, all: &[Export]) -> Vec<BlockDevice> {
        self.exports(all)
            .iter()
            .flat_map(Export::local_devices)
            .collect()
    }

    pub fn local_devices(&self, all: &[Export]) -> Vec<BlockDevice> {
        self.scsi_devices(all)
            .into_iter()
            .chain(self.direct_devices())
            .collect()
    }

    /// Local devices come first, and SCSI disks first of those.
    pub fn paths(&self, all: &[Export]) -> Vec<PathReport> {
        let exports = self.exports(all).into_iter().map(|export| PathReport {
            via: export.transport(),
            device: export.address(),
            state: export.state(),
        });
        let direct = self.direct_paths().into_iter().map(|path| PathReport {
            via: path.transport().to_owned(),
            device: path.address(),
            state: None,
        });
        let mut paths: Vec<_> = exports.chain(direct).collect();
        paths.sort_by_key(|path| {
            (
                !path.device.starts_with('/'),
                path.via != "loop",
                path.device.len(),
                path.device.clone(),
            )
        });
        paths
    }

    pub fn link(&self) -> Link {
        Link::new(&self.labels, &self.disk.name())
    }

    /// Makes its link lead to one of its devices, or removes the link.
    pub fn mend_link<A: AsRef<[Export]>>(&self, all: impl FnOnce() -> A) {
        let _order = self.link.lock();
        // Its name may be another disk's by now.
        if !self.disk.is_deleted() {
            let devices = if self.removing.load(SeqCst) {
                Vec::new()
            } else {
                self.devices(all().as_ref())
            };
            self.link().point_at(&devices);
        }
    }
}
