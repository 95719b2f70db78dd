//! An open backstore: its ring, its doorbell, and waiting for work.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags, EpollTimeout};
use nix::sys::eventfd::{EfdFlags, EventFd};

use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

use crate::abi::{CDB_LEN, SENSE_LEN};
use crate::buffer::Buffer;
use crate::configfs::{Backstore, retry_while};
use crate::error::Error;
use crate::gathering::Gathering;
use crate::region::Region;
use crate::ring::{Command, Completion, Entry, Ring};

const RING_TOKEN: u64 = 0;
const WAKER_TOKEN: u64 = 1;

/// Why [`Device::wait`] returned.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Wake {
    /// There may be work, a [`Waker`] was used, or the time is up.
    Ready,
    /// The process was stopped or frozen, so commands in the ring may have timed out.
    Interrupted,
    /// The backstore was deleted.
    Removed,
}

/// Ends another thread's [`Device::wait`], or its next one.
#[derive(Debug, Clone)]
pub struct Waker(Arc<EventFd>);

impl Waker {
    /// Wakes the device's thread.
    pub fn wake(&self) {
        // It fails only after 2^64 wakes.
        let _ = self.0.write(1);
    }
}

/// A backstore that this process serves.
pub struct Device {
    /// The command ring.
    pub ring: Ring,
    backstore: Backstore,
    path: PathBuf,
    file: File,
    epoll: Epoll,
    waker: Waker,
    timer: Option<TimerFd>,
    command: Command,
    gathering: Gathering,
}

impl Device {
    /// Takes a backstore over. Whatever an earlier handler left in the ring is never run: it ends BUSY,
    /// and the initiator sends it again.
    pub fn open(backstore: &Backstore) -> Result<Device, Error> {
        backstore.await_enabled()?;
        let path = PathBuf::from(format!("/dev/uio{}", backstore.minor));
        // A handler that has just been killed holds the device until the kernel has cleaned up after it.
        let file = retry_while(Errno::EBUSY, || {
            File::options()
                .read(true)
                .write(true)
                .open(&path)
                .map_err(Error::at(&path))
        })?;
        if !backstore.exists() {
            return Err(Error::at(&path)(Errno::ENODEV));
        }
        let region = Region::map(&file, backstore.region_len()?).map_err(Error::at(&path))?;
        let (epoll, waker) = watch(&file).map_err(Error::at(&path))?;
        let ring = Ring::new(region)?;
        let mut device = Device {
            ring,
            backstore: backstore.clone(),
            path,
            file,
            epoll,
            waker,
            timer: None,
            command: Command::default(),
            gathering: Gathering::default(),
        };
        device.reset()?;
        Ok(device)
    }

    /// The backstore that was opened.
    pub fn backstore(&self) -> &Backstore {
        &self.backstore
    }

    /// A handle that ends [`Device::wait`] from another thread.
    pub fn waker(&self) -> Waker {
        self.waker.clone()
    }

    /// Empties the ring. Every command that is not complete ends BUSY and must be forgotten.
    pub fn reset(&mut self) -> Result<(), Error> {
        self.backstore.write("action/block_dev", "1")?;
        let emptied = self.backstore.write("action/reset_ring", "1");
        self.ring.rewind();
        self.backstore.write("action/block_dev", "0").and(emptied)
    }

    /// Makes the kernel reap every completion so far. This is the costly step, so do it once a batch.
    #[inline]
    pub fn ring_doorbell(&mut self) -> Result<(), Error> {
        self.file
            .write(&[0; 4])
            .map(drop)
            .map_err(Error::at(&self.path))
    }

    /// Sleeps until something happens, unless the ring has work already.
    #[inline]
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<Wake, Error> {
        if self.ring.has_work() || self.gathering.gather(|| self.ring.waiting()) {
            return Ok(Wake::Ready);
        }
        let timeout = match timeout {
            None => EpollTimeout::NONE,
            Some(Duration::ZERO) => EpollTimeout::ZERO,
            Some(time) => self
                .wake_after(time)
                .map(|()| EpollTimeout::NONE)
                .map_err(Error::at(&self.path))?,
        };
        let mut events = [EpollEvent::empty(); 3];
        match self.epoll.wait(&mut events, timeout) {
            Ok(count)
                if events[..count]
                    .iter()
                    .any(|event| event.events().contains(EpollFlags::EPOLLERR)) =>
            {
                Ok(Wake::Removed)
            }
            Ok(_) => {
                self.gathering.look_at(|| self.ring.waiting());
                Ok(Wake::Ready)
            }
            Err(Errno::EINTR) => Ok(Wake::Interrupted),
            Err(errno) => Err(Error::at(&self.path)(errno)),
        }
    }

    /// epoll's own timeout counts milliseconds.
    #[cold]
    fn wake_after(&mut self, time: Duration) -> nix::Result<()> {
        let timer = match &mut self.timer {
            Some(timer) => timer,
            None => {
                let timer = TimerFd::new(ClockId::CLOCK_MONOTONIC, TimerFlags::TFD_CLOEXEC)?;
                self.epoll.add(
                    &timer,
                    EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, WAKER_TOKEN),
                )?;
                self.timer.insert(timer)
            }
        };
        let time = time.min(Duration::from_secs(i32::MAX as u64));
        timer.set(Expiration::OneShot(time.into()), TimerSetTimeFlags::empty())
    }

    /// Runs up to `limit` waiting commands in order and rings once; returns how many there were.
    /// `handle` gets a CDB, its data, and a place for sense data.
    #[inline]
    pub fn serve_batch(
        &mut self,
        limit: usize,
        mut handle: impl FnMut(&[u8; CDB_LEN], Buffer<'_>, &mut [u8; SENSE_LEN]) -> Completion,
    ) -> Result<usize, Error> {
        let mut sense = [0; SENSE_LEN];
        let (mut served, mut reap) = (0, false);
        while served < limit {
            let Some(entry) = self.ring.next_entry(&mut self.command)? else {
                break;
            };
            reap = true;
            if entry == Entry::Command {
                let completion = handle(
                    self.command.cdb(),
                    self.ring.buffer(&self.command),
                    &mut sense,
                );
                self.ring.complete(&self.command, completion, &sense)?;
                served += 1;
            }
        }
        if reap {
            self.ring_doorbell()?;
        }
        Ok(served)
    }
}

/// Edge-triggered, so that neither descriptor ever needs a `read`.
fn watch(file: &File) -> nix::Result<(Epoll, Waker)> {
    let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
    let waker = EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK)?;
    let edges = EpollFlags::EPOLLIN | EpollFlags::EPOLLET;
    epoll.add(file, EpollEvent::new(edges, RING_TOKEN))?;
    epoll.add(&waker, EpollEvent::new(edges, WAKER_TOKEN))?;
    Ok((epoll, Waker(Arc::new(waker))))
}
