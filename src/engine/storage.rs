//! Where disks come from: new ones, and those that an earlier daemon has left.

use std::io;
use std::path::Path;
use std::sync::Arc;

use super::config::Config;
use super::disk::Disk;
use super::manifest::Manifest;
use super::metadata::{Metadata, Phase};
use super::store::{Found, Store};
use crate::api::limits::DEFAULT_BLOCK_SIZE;
use crate::api::{Blocks, Error, Options, Result};

pub struct Storage(Store);

pub fn new_id() -> String {
    uuid::Uuid::new_v4().simple().to_string()
}

impl Storage {
    /// `limit` is the most memory for all disks together.
    pub fn new(folder: &Path, limit: u64) -> Storage {
        Storage(Store::new(folder, limit))
    }

    pub fn used_bytes(&self) -> u64 {
        self.0.budget.collect_garbage();
        self.0.budget.used_bytes()
    }

    pub fn folder(&self) -> &Path {
        &self.0.folder
    }

    pub fn limit_bytes(&self) -> u64 {
        self.0.budget.limit_bytes()
    }

    /// An empty disk.
    pub fn create(&self, metadata: Metadata) -> Result<Arc<Disk>> {
        let id = new_id();
        let volume = self
            .0
            .create(&id)
            .map_err(|error| Error::from(error).during("cannot make the disk's store"))?;
        Disk::create(id, volume, metadata)
    }

    /// A disk that has nothing to serve, and says why. It is on no file.
    pub fn placeholder(id: String, config: Config, reason: String) -> io::Result<Arc<Disk>> {
        log::error!("{}: not ready: {reason}", config.name);
        Ok(Disk::open(
            id,
            Store::placeholder()?,
            Metadata::new(config, Phase::Failed(reason)),
        ))
    }

    /// Every disk on file. One that cannot be read has a placeholder of size 0.
    pub fn recover(&self) -> Result<Vec<Arc<Disk>>> {
        let open = |found| match found {
            Found::Whole {
                id,
                mut volume,
                disk,
            } => {
                let mut metadata = Manifest::metadata(&disk)?;
                for [id, first, last, _] in volume
                    .open_journal()?
                    .into_iter()
                    .filter(|entry| entry[1] <= entry[2])
                {
                    metadata.faults.heal(Blocks { first, last }, id);
                }
                Ok(Disk::open(id, volume, metadata))
            }
            Found::Unreadable { id, name, reason } => {
                let config = Config::new(
                    name.as_ref().unwrap_or(&id),
                    0,
                    DEFAULT_BLOCK_SIZE,
                    Options::default(),
                );
                let reason = format!(
                    "its store cannot be read: {reason}; run the release that wrote it, or delete the disk"
                );
                Ok(Storage::placeholder(id, config, reason)?)
            }
        };
        self.0.recover()?.into_iter().map(open).collect()
    }

    /// Frees a disk's memory, or removes the files of a placeholder.
    pub fn erase(&self, disk: &Disk) -> Result<()> {
        let is_placeholder = !disk.is_on_file();
        disk.erase()?;
        if is_placeholder {
            self.0.remove_unreadable(&disk.id)?;
        }
        Ok(())
    }
}
