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
use rangemap::{RangeMap, RangeSet};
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
    /// The extents that reach past the piece that has begun them, each with its first page so that none merge.
    extents: RangeMap<u64, u64>,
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
        // Before the writeback, the clean pages of a dirty large folio would seem pending too.
        let awaited = self.pages_to_await(pages, |page| {
            is_pending(&direct, page).unwrap_or(false)
                // One look is enough to keep out of a compressed file, and it is slow.
                && !(page == pages.end && is_indirect(&file, page).unwrap_or(false))
        });
        let began = Instant::now();
        for page in awaited {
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

    /// Notes that `pages` have been written, and gives a page of each extent at their ends that is whole.
    fn pages_to_await(&mut self, pages: &Range<u64>, is_pending: impl Fn(u64) -> bool) -> Vec<u64> {
        let has_no_extent = |page: &u64| {
            !self.extents.contains_key(page) && !self.written.contains(page) && is_pending(*page)
        };
        if has_no_extent(&pages.end)
            && let Some(first) = pages.clone().rev().take_while(has_no_extent).last()
        {
            let following = (pages.end + 1..).take_while(has_no_extent);
            let last = following.last().unwrap_or(pages.end);
            self.extents.insert(first..last + 1, first);
        }
        self.written.insert(pages.clone());
        let mut ends = vec![pages.start, pages.end - 1];
        ends.dedup();
        ends.retain(|page| {
            let extent = self.extents.get_key_value(page);
            extent.is_none_or(|(extent, _)| self.written.gaps(extent).next().is_none())
        });
        ends
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The pages that are waited for after each piece.
    fn awaited(dirty: &[u64], pieces: &[Range<u64>]) -> Vec<Vec<u64>> {
        let mut writeback = Writeback::default();
        let write = |pages| writeback.pages_to_await(pages, |page| dirty.contains(&page));
        pieces.iter().map(write).collect()
    }

    #[test]
    fn an_extent_is_awaited_while_an_earlier_one_is_not_whole() {
        assert_eq!(
            awaited(&[0, 1, 10, 11], &[0..1, 11..12, 10..11, 1..2]),
            [vec![], vec![11], vec![10], vec![1]]
        );
    }

    #[test]
    fn an_extent_is_awaited_only_after_its_last_piece() {
        assert_eq!(
            awaited(&[0, 1, 2, 3], &[0..1, 2..3, 3..4, 1..2]),
            [vec![], vec![], vec![], vec![1]]
        );
    }

    #[test]
    fn an_extent_ends_where_another_has_begun() {
        assert_eq!(
            awaited(&[0, 1, 2, 3], &[2..3, 0..2, 3..4]),
            [vec![], vec![0, 1], vec![3]]
        );
    }

    #[test]
    fn an_extent_does_not_reach_over_a_clean_page_of_a_mapping() {
        assert_eq!(
            awaited(&[0, 2, 3, 4], &[0..2, 2..4, 4..6]),
            [vec![0, 1], vec![], vec![4, 5]]
        );
        assert_eq!(awaited(&[0, 2, 3], &[0..3, 3..4]), [vec![0], vec![3]]);
    }
}
