//! A disk for unit tests.

use std::sync::Arc;

use super::{Disk, Phase, Record};
use crate::config::Options;
use crate::store::Store;

pub struct TestDisk {
    pub disk: Arc<Disk>,
    _folder: tempfile::TempDir,
}

impl TestDisk {
    pub fn new(size: u64) -> TestDisk {
        let folder = tempfile::tempdir_in("/dev/shm").expect("a tmpfs at /dev/shm");
        let volume = Store::new(folder.path(), 1 << 30).create("d").unwrap();
        TestDisk {
            disk: Disk::new(
                "d".into(),
                volume,
                Record::new("d", size, 512, Options::default(), Phase::Ready),
            ),
            _folder: folder,
        }
    }
}
