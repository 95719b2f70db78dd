//! Writing some of a file's pages back, so that the next commit takes them in.
//!
//! btrfs puts the dirty pages that follow into the same extent, and a worker records that some time after the last of
//! them has been written.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use fiemap::{Fiemap, FiemapExtentFlags};
use nix::sys::statfs::{BTRFS_SUPER_MAGIC, fstatfs};
use rangemap::RangeSet;
use rustix::io::{Errno, ReadWriteFlags, preadv2};

use super::files::PAGE;
use super::sys;

/// A page that the program dirties again may stay pending for ever.
const EXTENT_TIMEOUT: Duration = Duration::from_secs(1);
/// btrfs's default `max_inline`.
const MOST_INLINE: u64 = 2048;

#[repr(align(4096))]
struct Aligned([u8; PAGE as usize]);

/// Whether the page is dirty, or btrfs has yet to record its extent. A direct read that may wait does not tell: it
/// turns to the page cache.
fn is_pending(direct: &File, page: u64) -> io::Result<bool> {
    let mut buffer = Aligned([0; PAGE as usize]);
    let buffers = &mut [IoSliceMut::new(&mut buffer.0)];
    match preadv2(direct, buffers, page * PAGE, ReadWriteFlags::NOWAIT) {
        Err(Errno::AGAIN) => Ok(true),
        read => Ok(read.map(|_| false)?),
    }
}

/// Inline and compressed data is never read directly, so it always seems pending.
fn is_indirect(file: &File, page: u64) -> io::Result<bool> {
    let mut flags = FiemapExtentFlags::ENCODED;
    if file.metadata()?.len() <= MOST_INLINE {
        flags |= FiemapExtentFlags::DATA_INLINE;
    }
    for extent in Fiemap::new(file) {
        let extent = extent?;
        if extent.fe_logical + extent.fe_length > page * PAGE {
            return Ok(extent.fe_logical <= page * PAGE && extent.fe_flags.intersects(flags));
        }
    }
    Ok(false)
}

/// Of one file, while the program is stopped at one call.
#[derive(Default)]
pub struct Writeback {
    written: RangeSet<u64>,
    /// A dirty page that an extent waits for.
    awaited: Option<u64>,
}

impl Writeback {
    pub fn write(&mut self, handle: &File, pages: &Range<u64>) -> io::Result<()> {
        let open = |flags| {
            let path = format!("/proc/self/fd/{}", handle.as_raw_fd());
            File::options()
                .read(true)
                .custom_flags(libc::O_NONBLOCK | flags)
                .open(path)
        };
        let file = open(0)?;
        sys::write_back(&file, pages.start * PAGE, (pages.end - pages.start) * PAGE)?;
        if fstatfs(&file)?.filesystem_type() != BTRFS_SUPER_MAGIC {
            return Ok(());
        }
        let direct = open(libc::O_DIRECT)?;
        if self.shares_an_extent_with_dirty_pages(&direct, pages) {
            return Ok(());
        }
        let began = Instant::now();
        for page in [pages.start, pages.end - 1] {
            while is_pending(&direct, page)? && !is_indirect(&file, page)? {
                if began.elapsed() > EXTENT_TIMEOUT {
                    return Err(io::Error::other(
                        "btrfs has not recorded its extent in time",
                    ));
                }
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        Ok(())
    }

    fn shares_an_extent_with_dirty_pages(&mut self, direct: &File, pages: &Range<u64>) -> bool {
        self.written.insert(pages.clone());
        let run = self.written.get(&pages.start).unwrap_or(pages);
        let is_dirty = |page| is_pending(direct, page).unwrap_or(false);
        if is_dirty(run.end) {
            self.awaited = Some(run.end);
            return true;
        }
        let is_awaited = |page| page < run.start && !self.written.contains(&page);
        self.awaited.is_some_and(is_awaited) && is_dirty(run.start - 1)
    }
}
