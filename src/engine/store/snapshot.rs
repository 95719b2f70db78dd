//! Snapshots and clones: more roots in the same pool.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Release;

use scsi::{Extent, StoreError};
use serde::{Deserialize, Serialize};

use super::cache::Dirty;
use super::manifest::Description;
use super::pool::Pool;
use super::tree::{ROOT_LEVEL, Tree};
use super::volume::{Root, Volume};
use super::{HOLE, PAGE_SIZE, Page, explain, manifest, step};

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Snapshot {
    pub tag: String,
    /// The disk's size when it was taken.
    pub size: u64,
    pub(super) root: Page,
    #[serde(skip)]
    pub(super) pages: u64,
}

impl Snapshot {
    /// The memory that it refers to, its tree included.
    pub fn used_bytes(&self) -> u64 {
        self.pages * PAGE_SIZE
    }
}

/// One instant of a disk, readable without the disk's lock for as long as this is held.
pub struct Frozen {
    pub(super) pool: Arc<Pool>,
    pub(super) root: Page,
    pub(super) pages: u64,
    pub size: u64,
}

impl Frozen {
    pub(super) fn share(&self) -> Frozen {
        self.pool.allocator().retain(self.root);
        Frozen {
            pool: self.pool.clone(),
            ..*self
        }
    }

    pub(super) fn tree(&self) -> Tree<'_> {
        Tree {
            map: &self.pool.map,
            root: self.root,
        }
    }

    pub fn read(&self, offset: u64, buffer: &mut [u8]) {
        self.tree().read(offset, buffer);
    }

    pub fn pool_file(&self) -> &File {
        &self.pool.file
    }

    /// The ranges of the pool's file that hold a run of data. They stay as they are while this is held.
    pub fn locate(&self, offset: u64, len: usize) -> Vec<Range<u64>> {
        let mut ranges = Vec::new();
        self.tree().runs(offset, len, |page, skipped, bytes| {
            assert_ne!(page, HOLE, "a hole is on no file");
            let start = u64::from(page) * PAGE_SIZE + skipped as u64;
            ranges.push(start..start + bytes.len() as u64);
        });
        ranges
    }

    pub fn extent(&self, offset: u64, max_len: u64) -> Extent {
        self.tree().extent(offset, max_len)
    }

    /// As `extent`, but a page of zeros counts as a hole too. `offset` is on a page boundary.
    pub fn data_extent(&self, offset: u64, max_len: u64) -> Extent {
        const PAGE: usize = PAGE_SIZE as usize;
        let whole = self.extent(offset, max_len);
        let mut page = [0; PAGE];
        // The first bytes nearly always tell, and the rest of the page then stays out of the caches.
        let mut has_data = |at| {
            [64, PAGE].into_iter().any(|len| {
                self.read(at, &mut page[..len]);
                page[..len] != [0; PAGE][..len]
            })
        };
        if !whole.mapped {
            return whole;
        }
        let mapped = has_data(offset);
        let mut starts = (PAGE_SIZE..whole.len).step_by(PAGE);
        let len = starts.find(|start| has_data(offset + start) != mapped);
        Extent {
            mapped,
            len: len.unwrap_or(whole.len),
        }
    }

    pub fn used_bytes(&self) -> u64 {
        self.pages * PAGE_SIZE
    }

    /// As dropping it, but the pages that only it has kept are free on return.
    pub fn release(self) {
        let budget = self.pool.budget.clone();
        drop(self);
        budget.collect_garbage();
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        let mut allocator = self.pool.allocator();
        allocator.release(self.root, ROOT_LEVEL);
        allocator.trim();
    }
}

impl Volume {
    pub(super) fn frozen(&self, root: Page, pages: u64, size: u64) -> Frozen {
        self.pool.allocator().retain(root);
        Frozen {
            pool: self.pool.clone(),
            root,
            pages,
            size,
        }
    }

    /// This instant. It takes `&mut self` because no overwrite may be under way.
    pub fn freeze(&mut self, size: u64) -> Frozen {
        self.frozen(self.tree(Root::Live).root, self.pages, size)
    }

    pub(super) fn snapshot(&self, tag: &str) -> Option<&Snapshot> {
        self.snapshots.iter().find(|snapshot| snapshot.tag == tag)
    }

    pub fn open_snapshot(&self, tag: &str) -> Option<Frozen> {
        let snapshot = self.snapshot(tag)?;
        Some(self.frozen(snapshot.root, snapshot.pages, snapshot.size))
    }

    pub fn snapshots(&self) -> &[Snapshot] {
        &self.snapshots
    }

    pub fn add_snapshot(
        &mut self,
        tag: &str,
        size: u64,
        disk: &impl Description,
    ) -> io::Result<()> {
        let root = self.tree(Root::Live).root;
        self.snapshots.push(Snapshot {
            tag: tag.to_owned(),
            size,
            root,
            pages: self.pages,
        });
        self.save(disk)
            .inspect_err(|_| drop(self.snapshots.pop()))?;
        self.pool.allocator().retain(root);
        Ok(())
    }

    /// Returns the snapshot's last hold on its pages, for the caller to drop where that stalls nobody.
    pub fn remove_snapshot(
        &mut self,
        tag: &str,
        disk: &impl Description,
    ) -> io::Result<Option<Frozen>> {
        let Some(index) = self
            .snapshots
            .iter()
            .position(|snapshot| snapshot.tag == tag)
        else {
            return Ok(None);
        };
        let snapshot = self.snapshots.remove(index);
        self.save(disk)
            .inspect_err(|_| self.snapshots.insert(index, snapshot.clone()))?;
        Ok(Some(Frozen {
            pool: self.pool.clone(),
            root: snapshot.root,
            pages: snapshot.pages,
            size: snapshot.size,
        }))
    }

    /// Makes the disk read as `instant`, which is of the same pool.
    pub fn roll_to(&mut self, instant: &Frozen) {
        self.dirty = Dirty::Anywhere;
        let mut editor = self.editor();
        editor.share(self.slot(Root::Live), self.root_of(instant), ROOT_LEVEL);
        editor.allocator.trim();
        drop(editor);
        self.pages = instant.pages;
    }

    /// As `roll_to` and then `flush`, but a kill leaves both done or neither.
    pub fn roll_to_durably(&mut self, instant: &Frozen) {
        const { assert!(Root::Live as usize == 0 && Root::Flushed as usize == 1) };
        let root = self.root_of(instant);
        let replaced = [Root::Live, Root::Flushed].map(|slot| self.tree(slot).root);
        let mut allocator = self.pool.allocator();
        allocator.retain(root);
        allocator.retain(root);
        self.pool.map.store_pair(self.anchor, root);
        step();
        (self.pages, self.dirty) = (instant.pages, Dirty::NOWHERE);
        for old in replaced {
            allocator.release(old, ROOT_LEVEL);
        }
        allocator.trim();
    }

    /// As `roll_to`, together with a new manifest. The roots go in a new anchor, so the manifest's rename
    /// changes both or neither. With `durably` it is as `roll_to_durably`.
    pub fn roll_to_and_save(
        &mut self,
        instant: &Frozen,
        durably: bool,
        disk: &impl Description,
    ) -> io::Result<()> {
        let (pool, old, root) = (self.pool.clone(), self.anchor, self.root_of(instant));
        let roots = &[Root::Live, Root::Flushed][..1 + usize::from(durably)];
        let replaced: Vec<_> = roots.iter().map(|&slot| self.tree(slot).root).collect();
        self.anchor = pool
            .allocator()
            .copy_of(old, 0)
            .map_err(|error| io::Error::other(explain(error)))?;
        roots
            .iter()
            .for_each(|&slot| self.slot(slot).store(root, Release));
        let saved = self.save(disk);
        let mut allocator = pool.allocator();
        if saved.is_err() {
            allocator.release(std::mem::replace(&mut self.anchor, old), 0);
            return saved;
        }
        if let Some(id) = self
            .manifest
            .as_deref()
            .and_then(|path| path.file_stem()?.to_str())
        {
            // The copy has the seal. Without its entry in the table the disk is only unsealed.
            let _ = pool.seal_anchor(id, self.anchor);
        }
        for old in replaced {
            allocator.retain(root);
            allocator.release(old, ROOT_LEVEL);
        }
        allocator.release(old, 0);
        allocator.trim();
        (self.pages, self.dirty) = (instant.pages, Dirty::Anywhere);
        Ok(())
    }

    /// An instant of this pool that holds nothing.
    pub fn empty_instant(&self) -> Frozen {
        self.frozen(HOLE, 0, 0)
    }

    fn root_of(&self, instant: &Frozen) -> Page {
        assert!(
            Arc::ptr_eq(&self.pool, &instant.pool),
            "an instant of another pool"
        );
        instant.root
    }

    /// A new volume in this one's pool that reads as `instant`. It exists on file once it is saved.
    pub fn clone_from(&self, instant: &Frozen, id: &str) -> Result<Volume, StoreError> {
        let folder = self
            .manifest
            .as_deref()
            .and_then(|path| path.parent())
            .ok_or(StoreError::Failed)?;
        let mut clone = Volume::empty(self.pool.clone(), id, Some(manifest::path(folder, id)))?;
        clone.roll_to(instant);
        Ok(clone)
    }
}
