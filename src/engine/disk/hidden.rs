//! Plain disks that no list shows, through which qemu-img reads and writes.

use std::sync::Arc;

use super::Disk;
use crate::api::limits::DEFAULT_BLOCK_SIZE;
use crate::api::{Options, Result};
use crate::engine::config::Config;
use crate::engine::metadata::{Metadata, Phase};
use crate::engine::store::Frozen;
use crate::host::Process;

/// It is erased when it is dropped, or after a kill by the next daemon.
pub struct Hidden(pub Arc<Disk>);

impl Drop for Hidden {
    fn drop(&mut self) {
        if let Err(error) = self.0.erase() {
            log::warn!("a hidden disk stays until the daemon restarts: {error}");
        }
    }
}

impl Disk {
    fn hide(&self, id: String, source: &Frozen, size: u64, limit: Option<u64>) -> Result<Hidden> {
        let options = Options {
            limit,
            ..Options::default()
        };
        let config = Config::new(&id, size, DEFAULT_BLOCK_SIZE, options);
        let phase = if size == 0 {
            Phase::Creating
        } else {
            Phase::Ready
        };
        let metadata = Metadata {
            owner: Process::current(),
            ..Metadata::new(config, phase)
        };
        self.make_clone(source, id, metadata).map(Hidden)
    }

    /// A clone of an instant of this disk.
    pub fn hidden_clone(&self, id: String, source: &Frozen) -> Result<Hidden> {
        self.hide(id, source, source.size, None)
    }

    /// An empty disk with the pool and the limit of this one, which is empty too and awaits its image.
    /// With no size it awaits an image as well.
    pub fn hidden_sibling(&self, id: String, size: Option<u64>) -> Result<Hidden> {
        let config = self.config();
        let size = size.map_or(Ok(0), |size| {
            config.check_image_len(size)?;
            Options::default().capacity(size, DEFAULT_BLOCK_SIZE)
        })?;
        let empty = self.state().volume.empty_instant();
        self.hide(id, &empty, size, config.options.limit)
    }

    /// Takes a sibling's bytes as its image, with no copy.
    pub fn load_from(&self, sibling: &Hidden) -> Result<()> {
        let image = sibling.0.freeze(None)?;
        self.change(|state| {
            state.require_unfinished()?;
            state.volume.roll_to(&image);
            Ok(())
        })
    }
}
