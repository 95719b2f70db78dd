//! What wakes a ublk or NBD queue that holds requests when its disk changes or its path is going.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use nix::sys::eventfd::{EfdFlags, EventFd};

use crate::engine::{Disk, Watcher};

pub struct Alarm {
    event: EventFd,
    stopping: AtomicBool,
}

impl Watcher for Alarm {
    fn wake(&self) {
        // It fails only after 2^64 wakes.
        let _ = self.event.write(1);
    }
}

impl Alarm {
    pub fn for_changes_of(disk: &Disk) -> io::Result<Arc<Alarm>> {
        let event = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
        let alarm = Arc::new(Alarm {
            event,
            stopping: AtomicBool::new(false),
        });
        disk.add_watcher(Arc::downgrade(&alarm) as _);
        Ok(alarm)
    }

    /// Readable from a wake until `silence`.
    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.event.as_fd()
    }

    pub fn silence(&self) {
        let _ = self.event.read();
    }

    pub fn stop(&self) {
        self.stopping.store(true, Relaxed);
        self.wake();
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Relaxed)
    }
}
