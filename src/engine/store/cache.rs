//! The volatile write cache: a second root that holds the disk as it was last flushed.

use scsi::StoreError;

use super::PAGE_SIZE;
use super::budget::Terms;
use super::tree::{ROOT_LEVEL, touched};
use super::volume::{Root, Volume, split_at_pages};

impl Volume {
    /// Whether `flush` would change nothing.
    pub fn is_flushed(&self) -> bool {
        self.tree(Root::Flushed).root == self.tree(Root::Live).root
    }

    pub fn flush(&mut self) {
        self.editor().share(
            self.slot(Root::Flushed),
            self.tree(Root::Live).root,
            ROOT_LEVEL,
        );
    }

    /// Flushes one range and leaves the rest in the cache.
    pub fn flush_range(&mut self, offset: u64, len: u64) -> Result<(), StoreError> {
        let (whole, ends) = split_at_pages(offset, len);
        if !whole.is_empty() {
            let hold = self
                .pool
                .budget
                .hold(2 * u64::from(ROOT_LEVEL), Terms::Overdraft)?;
            self.editor().graft(
                self.slot(Root::Flushed),
                ROOT_LEVEL,
                whole,
                self.tree(Root::Live).root,
            )?;
            drop(hold);
        }
        for bytes in ends {
            let (mut live, mut flushed) = ([0; PAGE_SIZE as usize], [0; PAGE_SIZE as usize]);
            let len = (bytes.end - bytes.start) as usize;
            self.tree(Root::Live).read(bytes.start, &mut live[..len]);
            self.tree(Root::Flushed)
                .read(bytes.start, &mut flushed[..len]);
            if live != flushed {
                self.own(
                    Root::Flushed,
                    touched(bytes.start, 1),
                    Terms::Overdraft,
                    u64::MAX,
                )
                .0?;
                self.tree(Root::Flushed)
                    .overwrite(bytes.start, &live[..len])
                    .then_some(())
                    .ok_or(StoreError::Failed)?;
            }
        }
        Ok(())
    }

    /// Flushes the blocks that `chosen` picks, by their offset, from those that may be in the cache.
    /// Where memory is short a block stays in the cache, which a power cut may do to any of them.
    pub fn flush_some(&mut self, block_size: u64, chosen: impl Fn(u64) -> bool) {
        for page in self
            .tree(Root::Live)
            .differences(self.tree(Root::Flushed).root)
        {
            let blocks = (page * PAGE_SIZE..(page + 1) * PAGE_SIZE).step_by(block_size as usize);
            for offset in blocks.filter(|&offset| chosen(offset)) {
                let _ = self.flush_range(offset, block_size);
            }
        }
    }

    /// Forgets whatever was not flushed.
    pub fn drop_cache(&mut self) {
        let mut editor = self.editor();
        editor.share(
            self.slot(Root::Live),
            self.tree(Root::Flushed).root,
            ROOT_LEVEL,
        );
        editor.allocator.trim();
        drop(editor);
        self.pages = self.tree(Root::Live).pages();
    }
}
