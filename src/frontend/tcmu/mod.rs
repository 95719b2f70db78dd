//! Serving a disk through a TCMU backstore: one thread for its one ring.

mod identity;
mod queue;
#[cfg(test)]
mod tests;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use uio::{Backstore, Device, Polling, Priority, Wake, Waker};

pub use identity::{identity, timeout_of};
use queue::{Batch, Queue};

use super::{Pace, spawn_queue};
use crate::disk::{Disk, Sleeper};

/// Half of the shortest timeout that a backstore can have.
const SHORTEST_STALL: Duration = Duration::from_millis(500);

struct Signals {
    waker: Waker,
    stop: AtomicBool,
}

impl Sleeper for Signals {
    fn wake(&self) {
        self.waker.wake();
    }
}

/// The thread that serves a ring. Dropping this stops it between two batches.
pub struct Worker {
    signals: Arc<Signals>,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    /// `ended` runs when the thread ends by itself, as it does when the backstore is deleted.
    pub fn start(
        disk: Arc<Disk>,
        backstore: &Backstore,
        pace: Pace,
        ended: impl FnOnce() + Send + 'static,
    ) -> Result<Worker> {
        let optimal_transfer_blocks = backstore.geometry()?.max_transfer_blocks;
        let mut device = Device::open(backstore)?;
        let signals = Arc::new(Signals {
            waker: device.waker(),
            stop: AtomicBool::new(false),
        });
        disk.add_sleeper(Arc::downgrade(&signals) as _);
        let mut queue = Queue::new(
            &disk,
            Some(backstore.clone()),
            optimal_transfer_blocks,
            pace.batch,
        );
        let thread_signals = signals.clone();
        let thread = spawn_queue(&format!("tcmu/{}", backstore.name), move || {
            serve_despite_failures(&disk, &mut device, &mut queue, pace, &thread_signals.stop);
            drop((device, disk));
            if !thread_signals.stop.load(Relaxed) {
                ended();
            }
        })?;
        Ok(Worker {
            signals,
            thread: Some(thread),
        })
    }

    pub fn has_ended(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.signals.stop.store(true, Relaxed);
        self.signals.wake();
        if let Some(thread) = self.thread.take() {
            let _ = thread.join();
        }
    }
}

/// After a failure the disk answers NOT READY, which is better for its users than silence.
fn serve_despite_failures(
    disk: &Disk,
    device: &mut Device,
    queue: &mut Queue,
    pace: Pace,
    stop: &AtomicBool,
) {
    for _attempt in 0..2 {
        let failure =
            match catch_unwind(AssertUnwindSafe(|| serve(disk, device, queue, pace, stop))) {
                Ok(Ok(())) => return,
                Ok(Err(error)) => error.to_string(),
                Err(_) => "its thread panicked".to_owned(),
            };
        if !device.backstore().exists() {
            return;
        }
        log::error!(
            "{}: {failure}; the disk is not ready until the daemon restarts",
            disk.name()
        );
        disk.suspend(format!("{failure}; restart the daemon"));
        queue.forget_held();
        if device.reset().is_err() {
            return;
        }
    }
}

fn serve(
    disk: &Disk,
    device: &mut Device,
    queue: &mut Queue,
    pace: Pace,
    stop: &AtomicBool,
) -> Result<(), uio::Error> {
    let (mut polling, mut priority) = (Polling::new(pace.poll), Priority::default());
    // The earliest that the commands now in the ring can have been sent, unless they have just woken us.
    let mut backlog_since = Some(Instant::now());
    // When the ring last read the kernel's head. Commands beyond that head are younger.
    let mut head_read_at = Instant::now();
    while !stop.load(Relaxed) {
        let mut session = disk
            .enter_noting_wait(|| backlog_since = backlog_since.or_else(|| Some(Instant::now())));
        let started = Instant::now();
        let sent = backlog_since.unwrap_or(started);
        if backlog_since.is_some() && is_stale(device, started - sent) {
            log::warn!(
                "{}: stalled for {:.0?}; waiting commands are sent back unrun",
                session.state().record.name,
                started - sent
            );
            queue.forget_held();
            device.reset()?;
            backlog_since = Some(started);
            continue;
        }
        polling.start_work();
        let head_reads = device.ring.head_reads();
        let batch = queue.run_batch(&mut device.ring, &mut session, sent)?;
        session.leave(batch.held_since.unwrap_or(started).elapsed());
        let Batch {
            entries,
            drained,
            held_since,
        } = batch;
        priority.follow(entries);
        if entries > 0 || held_since.is_some() {
            device.ring_doorbell()?;
        }
        let head_was_read = drained || device.ring.head_reads() != head_reads;
        backlog_since = Some(match (drained, head_was_read, backlog_since) {
            (true, ..) => started,
            (false, true, Some(_)) => head_read_at.max(sent),
            (false, ..) => sent,
        });
        if head_was_read {
            head_read_at = started;
        }
        if drained && !device.ring.has_work() && !polling.poll(|| device.ring.has_work()) {
            match sleep(device, queue, stop)? {
                Wake::Ready => backlog_since = None,
                Wake::Interrupted => {}
                Wake::Removed => break,
            }
        }
    }
    Ok(())
}

/// The kernel also wakes us for commands that an earlier batch has served, and that needs no new batch.
#[inline]
fn sleep(device: &mut Device, queue: &Queue, stop: &AtomicBool) -> Result<Wake, uio::Error> {
    let timeout = queue.time_to_next_release();
    loop {
        let wake = device.wait(timeout)?;
        if wake != Wake::Ready || device.ring.has_work() || timeout.is_some() || stop.load(Relaxed)
        {
            return Ok(wake);
        }
    }
}

/// The kernel leaves a command in the ring after failing it at its timeout, and must not see it land then.
#[inline]
fn is_stale(device: &Device, waited: Duration) -> bool {
    waited > SHORTEST_STALL && device.ring.has_work() && waited > timeout_of(device.backstore()) / 2
}
