//! The loop of a ublk queue's thread.

use std::fs::File;
use std::io;

use uio::Gathering;

use super::abi::{self, Descriptor};
use super::queue::{Queue, Tags};
use super::uring::{QueueRing, WOKEN};
use crate::engine::Disk;
use crate::transport::alarm::Alarm;

impl Tags for QueueRing {
    #[inline]
    fn descriptor(&self, tag: u16) -> Descriptor {
        self.read_descriptor(tag)
    }

    #[inline]
    fn commit(&mut self, tag: u16, result: i32) {
        self.send(abi::COMMIT_AND_FETCH_REQ, tag, result);
    }

    fn commit_append(&mut self, tag: u16, result: i32, sector: u64) {
        self.send_with_sector(abi::COMMIT_AND_FETCH_REQ, tag, result, sector);
    }
}

pub struct Worker<'a> {
    queue: Queue<'a, QueueRing>,
    depth: u16,
    alarm: &'a Alarm,
}

impl<'a> Worker<'a> {
    pub fn new(device: &'a File, number: u16, depth: u16, alarm: &'a Alarm) -> io::Result<Self> {
        let ring = QueueRing::new(device, number, depth, alarm.descriptor())?;
        Ok(Worker {
            queue: Queue::new(ring, device, number, depth),
            depth,
            alarm,
        })
    }

    /// Returns when the kernel has stopped the device.
    pub fn serve(self, disk: &Disk) -> io::Result<()> {
        let Worker {
            mut queue,
            depth,
            alarm,
        } = self;
        (0..depth).for_each(|tag| queue.port.tags.send(abi::FETCH_REQ, tag, 0));
        let mut batch = Vec::with_capacity(depth.into());
        let (mut live_tags, mut gathering) = (depth, Gathering::default());
        while live_tags > 0 {
            let (timeout, mut woken) = (queue.time_to_next_release(), false);
            let ring = &mut queue.port.tags;
            if gathering.is_on() && ring.poll() == 0 {
                gathering.gather(|| ring.poll());
            }
            batch.clear();
            queue
                .port
                .tags
                .exchange(timeout, |tag, result| match (tag, result) {
                    (WOKEN, _) => woken = true,
                    (tag, 0) => batch.push(tag as u16),
                    _ => live_tags -= 1,
                })?;
            gathering.look_at(|| batch.len());
            if woken {
                alarm.silence();
                queue.port.tags.watch_waker();
            }
            queue.serve_batch(disk, &batch, || alarm.is_stopping());
        }
        Ok(())
    }
}
