//! What an administrator does to a disk's contents: loading, growing, snapshots, clones and erasure.

use std::sync::Arc;

use scsi::{Attention, StoreError};

use super::{Disk, State};
use crate::api::limits::{MAX_SIZE, MAX_SNAPSHOTS};
use crate::api::{
    Error, Result, SavedZones, SnapshotReport, error, human_size, human_sizes, require,
};
use crate::engine::metadata::{Metadata, Phase};
use crate::engine::store::{Contents, Frozen, Shortage, Survey, explain};
use crate::engine::zones::Zones;

impl State {
    fn open_snapshot(&self, tag: &str) -> Result<Frozen> {
        let name = &self.config().name;
        self.volume.open_snapshot(tag).ok_or_else(|| {
            error!(
                NotFound,
                "{name:?} has no snapshot {tag:?}; 'tcmu-mem list' shows those that it has"
            )
        })
    }

    /// On a disk with a volatile cache it is durable at once.
    pub(super) fn roll_to(&mut self, instant: &Frozen) {
        let before = self.zone_pointers();
        if self.config().options.is_volatile() {
            self.volume.roll_to_durably(instant);
        } else {
            self.volume.roll_to(instant);
        }
        self.reload_zones(before);
    }

    pub(super) fn require_unfinished(&self) -> Result<()> {
        let unfinished = matches!(self.metadata().phase, Phase::Creating | Phase::Loading);
        require!(
            unfinished && !self.runtime.deleted,
            NotFound,
            "the disk was deleted while it was being made"
        );
        Ok(())
    }
}

impl Disk {
    /// Stores part of an image. A disk without a size yet takes any offset.
    pub fn load(&self, offset: u64, data: &[u8]) -> Result<()> {
        let mut state = self.state.write();
        state.require_unfinished()?;
        state
            .config()
            .check_image_len(offset.saturating_add(data.len() as u64))?;
        let Err(error) = state.volume.write(offset, data) else {
            return Ok(());
        };
        let is_at_limit = matches!(
            Shortage::last(),
            Shortage::DiskLimit | Shortage::DaemonLimit
        );
        require!(
            !(error == StoreError::NoSpace && is_at_limit),
            Limit,
            "the image does not fit the memory limit, which was reached after {}; raise the `limit` of the disk or of 'tcmu-mem serve'",
            human_size(state.volume.used_bytes())
        );
        Err(explain(error))
    }

    /// Gives a new disk the block size of its image's GPT.
    pub fn take_block_size_of_gpt(&self) -> Result<()> {
        let mut state = self.state.write();
        state.require_unfinished()?;
        let mut config = state.config().clone();
        let found = [512, 1024, 2048, 4096]
            .into_iter()
            .find(|&size| state.volume.has_gpt(size));
        let Some(block_size) = found.filter(|&size| size != config.block_size) else {
            return Ok(());
        };
        config.block_size = block_size;
        let mut fit = || {
            config.options.validate(block_size)?;
            if config.size > 0 {
                config.size = config.options.capacity(config.size, block_size)?;
            }
            Result::Ok(())
        };
        fit().map_err(|error: Error| {
            error.during(format!(
                "the image's GPT is for {block_size}-byte blocks, which the disk gets unless `block-size` says otherwise"
            ))
        })?;
        state.edit(|metadata| metadata.config = config)
    }

    /// Makes a new disk ready, once it holds its image of `image_len` bytes. Returns a warning.
    pub fn finish_loading(&self, image_len: u64) -> Result<Option<String>> {
        self.change(|state| {
            state.require_unfinished()?;
            let mut config = state.config().clone();
            config.check_image_len(image_len)?;
            require!(
                config.size > 0 || image_len > 0,
                Invalid,
                "the image is empty; give `size` as well"
            );
            if config.size == 0 {
                let size = image_len.next_multiple_of(config.block_size.into());
                config.size = config.options.capacity(size, config.block_size)?;
            }
            let saved = state.runtime.saved_zones.take();
            let zoneless = |saved: SavedZones| {
                let options = saved.options();
                format!("the image is of a zoned disk, but this disk has no zones; give {options}")
            };
            let warning = match Zones::of(&config, &state.volume) {
                Some(zones) => {
                    let block = config.block_size.into();
                    zones.load(&mut state.volume, image_len, saved.as_ref(), block)?
                }
                None => saved.map(zoneless),
            };
            if config.options.is_volatile() {
                state.volume.flush();
            }
            if config.options.device.record {
                state.volume.restart_log();
            }
            state.edit(|metadata| (metadata.config, metadata.phase) = (config, Phase::Ready))?;
            state.reload_zones(None);
            Ok(warning)
        })
    }

    /// Stops serving the disk for good, and frees its memory.
    pub fn fail(&self, reason: String) -> Result<()> {
        self.edit(|metadata| metadata.phase = Phase::Failed(reason))?;
        self.discard_all()
    }

    pub fn discard_all(&self) -> Result<()> {
        // Write pointers lie above the data.
        self.change_and_collect(|state| state.volume.discard(0, 2 * MAX_SIZE))
            .map_err(explain)
    }

    pub(in crate::engine) fn erase(&self) -> Result<()> {
        self.change_and_collect(|state| {
            let erased = state.volume.erase();
            erased.map_err(|error| Error::from(error).during("cannot remove the disk's store"))?;
            state.runtime.deleted = true;
            state.fail_held();
            Ok::<_, Error>(())
        })?;
        self.deletion_watchers.wake();
        Ok(())
    }

    /// Returns the size in whole blocks.
    pub fn grow(&self, size: u64) -> Result<u64> {
        self.change(|state| {
            let config = state.config();
            let size = config.options.capacity(size, config.block_size)?;
            require!(
                size == config.size || config.options.device.zoned.is_none(),
                Unsupported,
                "{:?} is zoned, and its zones are fixed; create a larger disk",
                config.name
            );
            require!(
                size == config.size || !config.options.device.is_cdrom(),
                Unsupported,
                "{:?} is a CD-ROM, which has its disc's size; use 'tcmu-mem insert' with `from`",
                config.name
            );
            require!(
                size >= config.size,
                Invalid,
                "a disk can only grow, and {:?} has {} already",
                config.name,
                human_sizes(config.size, size).0
            );
            state
                .edit(|metadata| metadata.config.size = size)
                .map(|()| size)
        })
    }

    /// A snapshot, or the disk as it is now.
    pub fn freeze(&self, tag: Option<&str>) -> Result<Frozen> {
        let mut state = self.state.write();
        state.require_data()?;
        let size = state.config().size;
        match tag {
            Some(tag) => state.open_snapshot(tag),
            None => Ok(state.volume.freeze(size)),
        }
    }

    pub fn snapshot(&self, tag: &str) -> Result<()> {
        let mut state = self.state.write();
        state.require_data()?;
        let (name, snapshots) = (&state.config().name, state.volume.snapshots());
        require!(
            snapshots.iter().all(|taken| taken.tag != tag),
            AlreadyExists,
            "the snapshot {name}@{tag} already exists; delete it or choose another tag"
        );
        require!(
            snapshots.len() < MAX_SNAPSHOTS,
            Limit,
            "a disk has at most {MAX_SNAPSHOTS} snapshots; delete some"
        );
        let (size, manifest) = (state.config().size, state.manifest());
        let added = state.volume.add_snapshot(tag, size, &manifest);
        added.map_err(|error| Error::from(error).during("cannot record the snapshot"))
    }

    pub fn delete_snapshot(&self, tag: &str) -> Result<()> {
        let mut state = self.state.write();
        state.open_snapshot(tag)?;
        let manifest = state.manifest();
        let pages = state.volume.remove_snapshot(tag, &manifest);
        drop(state);
        let removed = pages.map(drop);
        self.collect_garbage();
        removed.map_err(|error| Error::from(error).during("cannot remove the snapshot"))
    }

    /// The snapshot, if the disk can return to it.
    pub fn check_rollback(&self, tag: &str) -> Result<Frozen> {
        let state = self.state();
        state.require_data()?;
        let snapshot = state.open_snapshot(tag)?;
        state.require_no_log()?;
        require!(
            snapshot.size <= state.config().size,
            Invalid,
            "that snapshot is of a larger medium than {:?} has now; clone it instead",
            state.config().name
        );
        Ok(snapshot)
    }

    /// The disk keeps its size: what it has gained since the snapshot reads as zeros.
    pub fn rollback(&self, snapshot: Frozen) -> Result<()> {
        self.change_and_collect(move |state| {
            state.require_data()?;
            state.roll_to(&snapshot);
            state.fail_held();
            state.runtime.draining = false;
            state.raise(Attention::MediumChanged);
            Ok(())
        })
    }

    /// A new disk that shares the pages of `source`, which is of this disk.
    pub fn make_clone(&self, source: &Frozen, id: String, metadata: Metadata) -> Result<Arc<Disk>> {
        let limit = metadata.config.options.limit.unwrap_or(u64::MAX);
        let (used, most) = human_sizes(source.used_bytes(), limit);
        require!(
            limit >= metadata.config.size.min(source.used_bytes()),
            Limit,
            "the clone would start with {used}, which is past its limit of {most}; raise `limit`"
        );
        let state = self.state();
        if state.runtime.deleted {
            return Err(Error::deleted(&state.config().name));
        }
        let volume = state.volume.clone_from(source, &id).map_err(explain)?;
        drop(state);
        Disk::create(id, volume, metadata)
    }

    /// The memory that only the disk, or only this snapshot, refers to. It holds the lock for one short
    /// step of the walk at a time.
    pub fn own_bytes(&self, tag: Option<&str>) -> u64 {
        // Until garbage is collected, what it refers to looks shared.
        self.collect_garbage();
        let mut survey = Survey::default();
        loop {
            if let Some(bytes) = self.state().volume.survey(tag, &mut survey) {
                return bytes;
            }
        }
    }

    pub fn report_snapshots(&self) -> Vec<SnapshotReport> {
        let (name, snapshots) = (self.name(), self.state().volume.snapshots().to_vec());
        let report = snapshots.into_iter().map(|snapshot| SnapshotReport {
            name: format!("{name}@{}", snapshot.tag),
            size: snapshot.size,
            used: snapshot.used_bytes(),
            own: self
                .own_bytes(Some(&snapshot.tag))
                .min(snapshot.used_bytes()),
            tag: snapshot.tag,
        });
        report.collect()
    }
}
