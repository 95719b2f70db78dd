//! Writing some of a file's pages back, so that the next commit takes them in.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};

use fiemap::{Fiemap, FiemapExtentFlags};
use nix::sys::statfs::{BTRFS_SUPER_MAGIC, fstatfs};
use rustix::io::{Errno, ReadWriteFlags, preadv2};

use super::files::PAGE;
use super::sys;

/// A page that the program dirties again may stay pending for ever.
const EXTENT_TIMEOUT: Duration = Duration::from_millis(500);

#[repr(align(4096))]
struct Aligned([u8; PAGE as usize]);

/// Whether the page is dirty, or btrfs has yet to record its extent. A direct read that may wait does not tell: it
/// turns to the page cache.
fn is_pending(direct: &File, page: u64) -> bool {
    let mut buffer = Aligned([0; PAGE as usize]);
    let buffers = &mut [IoSliceMut::new(&mut buffer.0)];
    preadv2(direct, buffers, page * PAGE, ReadWriteFlags::NOWAIT) == Err(Errno::AGAIN)
}

/// btrfs records an extent some time after its writeback has ended.
fn await_btrfs_extents(direct: &File, pages: &Range<u64>) {
    // These are never read directly, so they always seem pending.
    let indirect = FiemapExtentFlags::DATA_INLINE | FiemapExtentFlags::ENCODED;
    let first = Fiemap::new(direct).next().and_then(Result::ok);
    // Dirty pages that follow are in the same extent, which is recorded only when they too have been written.
    if first.is_some_and(|extent| extent.fe_flags.intersects(indirect))
        || is_pending(direct, pages.end)
    {
        return;
    }
    let began = Instant::now();
    for page in [pages.start, pages.end - 1] {
        while is_pending(direct, page) && began.elapsed() < EXTENT_TIMEOUT {
            std::thread::sleep(Duration::from_millis(1));
        }
    }
}

pub fn write_pages_back(handle: &File, pages: &Range<u64>) -> io::Result<()> {
    let open = |flags| {
        let path = format!("/proc/self/fd/{}", handle.as_raw_fd());
        File::options()
            .read(true)
            .custom_flags(libc::O_NONBLOCK | flags)
            .open(path)
    };
    let file = open(0)?;
    sys::write_back(&file, pages.start * PAGE, (pages.end - pages.start) * PAGE)?;
    if fstatfs(&file)?.filesystem_type() == BTRFS_SUPER_MAGIC {
        await_btrfs_extents(&open(libc::O_DIRECT)?, pages);
    }
    Ok(())
}
