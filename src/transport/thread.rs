//! The threads of queues.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::JoinHandle;

use parking_lot::Mutex;

use super::alarm::Alarm;

/// Queues keep large buffers off their stacks.
const STACK_SIZE: usize = 256 << 10;

pub fn spawn_queue(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<JoinHandle<()>> {
    std::thread::Builder::new()
        .name(name.to_owned())
        .stack_size(STACK_SIZE)
        .spawn(|| {
            // By default a wait may end 50 us late, which is longer than an SSD takes.
            let _ = nix::sys::prctl::set_timerslack(1);
            work()
        })
}

/// None if it panicked. No lock is poisoned by that, and the disk's session has undone its transaction.
pub fn contain_panic<T>(work: impl FnOnce() -> T) -> Option<T> {
    catch_unwind(AssertUnwindSafe(work)).ok()
}

/// The queues of one device, each with its alarm.
#[derive(Default)]
pub struct Queues(Mutex<Vec<(Arc<Alarm>, JoinHandle<()>)>>);

impl Queues {
    pub fn add(&self, alarm: Arc<Alarm>, thread: JoinHandle<()>) {
        self.0.lock().push((alarm, thread));
    }

    /// Or are about to.
    pub fn have_ended(&self) -> bool {
        self.0
            .lock()
            .iter()
            .all(|(alarm, thread)| alarm.is_stopping() || thread.is_finished())
    }

    pub fn stop(&self) {
        self.0.lock().iter().for_each(|(alarm, _)| alarm.stop());
    }

    pub fn join(&self) {
        let queues = std::mem::take(&mut *self.0.lock());
        queues
            .into_iter()
            .for_each(|(_, thread)| drop(thread.join()));
    }
}
