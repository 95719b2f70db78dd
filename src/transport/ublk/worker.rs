//! The loop of a ublk queue's thread.

use std::fs::File;
use std::io;
use std::time::Duration;

use uio::Gathering;

use super::abi::{self, Descriptor, DeviceInfo};
use super::batch::BatchRing;
use super::queue::{Queue, Tags};
use super::uring::{QueueRing, WOKEN};
use crate::engine::Disk;
use crate::transport::alarm::Alarm;

/// One of the kernel's two ways to hand requests over.
pub trait Ring: Tags {
    fn start(&mut self);
    /// Sends the results, and counts the requests that have come without waiting for any.
    fn poll(&mut self) -> usize;
    /// Waits for requests, and puts their tags in the empty `batch`. Returns whether the waker has fired, or None once
    /// the kernel has stopped the device.
    fn exchange(
        &mut self,
        timeout: Option<Duration>,
        batch: &mut Vec<u16>,
    ) -> io::Result<Option<bool>>;
    fn watch_waker(&mut self);
}

/// A command for each tag.
pub struct TagRing {
    ring: QueueRing,
    live_tags: u16,
}

impl Tags for TagRing {
    #[inline]
    fn descriptor(&self, tag: u16) -> Descriptor {
        self.ring.read_descriptor(tag)
    }

    #[inline]
    fn commit(&mut self, tag: u16, result: i32) {
        self.ring.send(abi::COMMIT_AND_FETCH_REQ, tag, result);
    }

    fn commit_append(&mut self, tag: u16, result: i32, sector: u64) {
        self.ring
            .send_with_sector(abi::COMMIT_AND_FETCH_REQ, tag, result, sector);
    }
}

impl Ring for TagRing {
    fn start(&mut self) {
        (0..self.live_tags).for_each(|tag| self.ring.send(abi::FETCH_REQ, tag, 0));
    }

    #[inline]
    fn poll(&mut self) -> usize {
        self.ring.poll()
    }

    #[inline]
    fn exchange(
        &mut self,
        timeout: Option<Duration>,
        batch: &mut Vec<u16>,
    ) -> io::Result<Option<bool>> {
        let mut is_woken = false;
        self.ring.exchange(timeout, |completion| {
            match (completion.user_data(), completion.result()) {
                (WOKEN, _) => is_woken = true,
                (tag, 0) => batch.push(tag as u16),
                _ => self.live_tags -= 1,
            }
        })?;
        Ok((self.live_tags > 0).then_some(is_woken))
    }

    fn watch_waker(&mut self) {
        self.ring.watch_waker();
    }
}

pub enum Worker<'a> {
    ByTag(Queue<'a, TagRing>),
    ByBatch(Queue<'a, BatchRing>),
}

impl<'a> Worker<'a> {
    pub fn new(
        device: &'a File,
        number: u16,
        info: &DeviceInfo,
        alarm: &Alarm,
    ) -> io::Result<Self> {
        let (depth, ring) = (
            info.depth,
            QueueRing::new(device, number, info.depth, alarm.descriptor())?,
        );
        Ok(match info.flags & abi::F_BATCH_IO {
            0 => Worker::ByTag(Queue::new(
                TagRing {
                    ring,
                    live_tags: depth,
                },
                device,
                number,
                depth,
            )),
            _ => Worker::ByBatch(Queue::new(
                BatchRing::new(ring, depth)?,
                device,
                number,
                depth,
            )),
        })
    }

    /// Returns when the kernel has stopped the device.
    pub fn serve(self, disk: &Disk, alarm: &Alarm) -> io::Result<()> {
        match self {
            Worker::ByTag(queue) => serve(queue, disk, alarm),
            Worker::ByBatch(queue) => serve(queue, disk, alarm),
        }
    }
}

fn serve(mut queue: Queue<impl Ring>, disk: &Disk, alarm: &Alarm) -> io::Result<()> {
    queue.port.tags.start();
    let (mut batch, mut gathering) = (Vec::new(), Gathering::default());
    loop {
        let timeout = queue.time_to_next_release();
        let ring = &mut queue.port.tags;
        if gathering.is_on() && ring.poll() == 0 {
            gathering.gather(|| ring.poll());
        }
        batch.clear();
        let Some(is_woken) = ring.exchange(timeout, &mut batch)? else {
            return Ok(());
        };
        gathering.look_at(|| batch.len());
        if is_woken {
            alarm.silence();
            ring.watch_waker();
        }
        queue.serve_batch(disk, &batch, || alarm.is_stopping());
    }
}
