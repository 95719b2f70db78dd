//! A disk for tests.

use std::sync::Arc;

use super::config::Config;
use super::disk::Disk;
pub use super::fault::draw;
use super::metadata::{Metadata, Phase};
use super::storage::Storage;
use crate::api::{Options, Rule};

pub struct TestDisk {
    pub disk: Arc<Disk>,
    pub folder: tempfile::TempDir,
}

impl TestDisk {
    pub fn new(size: u64) -> TestDisk {
        TestDisk::with(size, Options::default())
    }

    pub fn with(size: u64, options: Options) -> TestDisk {
        let folder = tempfile::tempdir_in("/dev/shm").expect("a tmpfs at /dev/shm");
        let metadata = Metadata::new(Config::new("d", size, 512, options), Phase::Ready);
        let disk = Storage::new(folder.path(), 1 << 30)
            .create(metadata)
            .unwrap();
        TestDisk { disk, folder }
    }

    pub fn add_rule(&self, rule: &str) -> u64 {
        self.disk.add_fault(Rule::parse(rule).unwrap()).unwrap()
    }
}
