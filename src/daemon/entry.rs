//! A disk with the paths that lead to it.

use std::sync::Arc;

use uio::Backstore;

use crate::control::PathReport;
use crate::disk::Disk;
use crate::frontend::Path;
use crate::frontend::tcmu::Worker;
use crate::host::BlockDevice;
use crate::lio::Export;

/// The paths through LIO are not kept here: targetcli can change them at any time, so each method takes
/// `Export::all()`.
pub struct Entry {
    pub disk: Arc<Disk>,
    pub backstore: Option<Backstore>,
    pub worker: Option<Worker>,
    /// Through ublk and NBD.
    pub direct: Vec<Box<dyn Path>>,
}

impl Entry {
    pub fn new(disk: Arc<Disk>) -> Entry {
        Entry {
            disk,
            backstore: None,
            worker: None,
            direct: Vec::new(),
        }
    }

    pub fn exports(&self, all: &[Export]) -> Vec<Export> {
        let folder = self.backstore.as_ref().map(Backstore::folder);
        all.iter()
            .filter(|export| Some(&export.backstore) == folder.as_ref())
            .cloned()
            .collect()
    }

    pub fn direct_paths(&self) -> impl Iterator<Item = &dyn Path> {
        self.direct
            .iter()
            .map(AsRef::as_ref)
            .filter(|path| !path.is_gone())
    }

    /// The block devices that exist only because of it.
    pub fn devices(&self, all: &[Export]) -> Vec<BlockDevice> {
        let mut devices: Vec<_> = self
            .exports(all)
            .iter()
            .filter_map(Export::device)
            .collect();
        devices.sort_by_key(|device| (device.0.len(), device.clone()));
        devices.extend(self.direct_paths().filter_map(Path::device));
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
            .chain(self.direct_paths().filter_map(Path::device))
            .collect()
    }

    /// Local devices come first, and SCSI disks first of those.
    pub fn paths(&self, all: &[Export]) -> Vec<PathReport> {
        let exports = self.exports(all).into_iter().map(|export| PathReport {
            via: export.way(),
            device: export.address(),
        });
        let direct = self.direct_paths().map(|path| PathReport {
            via: path.way().to_owned(),
            device: path.address(),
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

    pub fn follow_faults(&self) {
        let record = self.disk.state().record.clone();
        self.direct_paths()
            .for_each(|path| path.follow_faults(&record));
    }
}
