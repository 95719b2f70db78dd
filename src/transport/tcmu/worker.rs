//! The thread that serves a ring.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;
use uio::{Device, Polling, Priority, Wake, Waker};

use super::identity::timeout_of;
use super::queue::{Batch, Queue};
use crate::engine::{Disk, Watcher};
use crate::transport::thread::{contain_panic, spawn_queue};

/// How a ring trades latency for throughput.
#[derive(Debug, Clone, Copy)]
pub struct Pace {
    /// How long it watches for the next command before it sleeps.
    pub poll: Duration,
    /// Most commands to one doorbell.
    pub batch: usize,
}

/// Half of the shortest timeout that a backstore can have.
const SHORTEST_STALL: Duration = Duration::from_millis(500);

struct Signals {
    waker: Waker,
    stop: AtomicBool,
    return_held: AtomicBool,
    failure: OnceLock<String>,
}

impl Watcher for Signals {
    fn wake(&self) {
        self.waker.wake();
    }
}

pub struct Worker {
    signals: Arc<Signals>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Worker {
    /// `ended` runs when the thread ends by itself, as it does when the backstore is deleted.
    pub fn start(
        disk: Arc<Disk>,
        mut device: Device,
        pace: Pace,
        ended: impl FnOnce() + Send + 'static,
    ) -> Result<Worker> {
        let backstore = &device.backstore().clone();
        let optimal_transfer_blocks = backstore.geometry()?.max_transfer_blocks;
        let signals = Arc::new(Signals {
            waker: device.waker(),
            stop: AtomicBool::new(false),
            return_held: AtomicBool::new(false),
            failure: OnceLock::new(),
        });
        disk.add_watcher(Arc::downgrade(&signals) as _);
        let mut queue = Queue::new(
            &disk,
            Some(backstore.clone()),
            optimal_transfer_blocks,
            pace.batch,
        );
        let thread_signals = signals.clone();
        let thread = spawn_queue(&format!("tcmu/{}", backstore.name), move || {
            serve_despite_failures(&disk, &mut device, &mut queue, pace, &thread_signals);
            drop((device, disk));
            if !thread_signals.stop.load(Relaxed) {
                ended();
            }
        })?;
        Ok(Worker {
            signals,
            thread: Mutex::new(Some(thread)),
        })
    }

    pub fn has_ended(&self) -> bool {
        self.thread
            .lock()
            .as_ref()
            .is_none_or(JoinHandle::is_finished)
    }

    /// Why the ring answers NOT READY, if it does so on its own account.
    pub fn failure(&self) -> Option<String> {
        self.signals.failure.get().cloned()
    }

    /// The ring does not name a command's path, and a path cannot go while a command of its own is held.
    /// So while `unplug` runs, all held commands go back as BUSY. Those of the other paths come again.
    pub fn while_returning_held<T>(&self, unplug: impl FnOnce() -> T) -> T {
        self.signals.return_held.store(true, Relaxed);
        self.signals.wake();
        let outcome = unplug();
        self.signals.return_held.store(false, Relaxed);
        outcome
    }

    /// Returns when the thread has ended, which it does between two batches.
    pub fn stop(&self) {
        self.signals.stop.store(true, Relaxed);
        self.signals.wake();
        let thread = self.thread.lock().take();
        thread.map(JoinHandle::join);
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.stop();
    }
}

/// After a failure the ring answers NOT READY, which is better for its users than silence.
fn serve_despite_failures(
    disk: &Disk,
    device: &mut Device,
    queue: &mut Queue,
    pace: Pace,
    signals: &Signals,
) {
    for _attempt in 0..2 {
        let failure = match contain_panic(|| serve(disk, device, queue, pace, signals)) {
            Some(Ok(())) => return,
            Some(Err(error)) => error.to_string(),
            None => "its thread panicked".to_owned(),
        };
        if !device.backstore().exists() {
            return;
        }
        log::error!(
            "{}: {failure}; its SCSI paths are not ready until the daemon restarts",
            disk.name()
        );
        let _ = signals.failure.set(failure);
        queue.fail();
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
    signals: &Signals,
) -> Result<(), uio::Error> {
    let stop = &signals.stop;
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
                session.state().config().name,
                started - sent
            );
            queue.forget_held();
            device.reset()?;
            backlog_since = Some(started);
            continue;
        }
        let head_reads = device.ring.head_reads();
        let batch = queue.run_batch(&mut device.ring, &mut session, sent, || {
            signals.return_held.load(Relaxed)
        })?;
        session.leave(started.elapsed());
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
        if drained
            && !device.ring.has_work()
            && !polling.poll_after(started, || device.ring.has_work())
        {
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
