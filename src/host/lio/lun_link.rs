//! Making and removing the link from a LUN to its backstore, in a helper process.
//!
//! Both wait for the backstore's answers with locks of configfs held, and any thread of any daemon that looks
//! at that LUN or removes a folder then waits too, uninterruptibly. If the backstore's daemon is killed with
//! such a thread, it cannot exit, and no successor can answer. So the helper outlives it and ends the wait.

use std::path::PathBuf;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{backstore, link, remove};
use crate::host::{Helper, Process, entries, write_attribute};

/// A daemon that can exit and be replaced has done so by then.
const GRACE: Duration = Duration::from_secs(2);
const TICK: Duration = Duration::from_millis(100);

#[derive(Serialize, Deserialize)]
pub struct LunLink {
    backstore: PathBuf,
    link: PathBuf,
    makes: bool,
    /// The caller's pid and start time.
    caller: Option<(i32, u64)>,
}

impl LunLink {
    pub fn change(backstore: PathBuf, link: PathBuf, makes: bool) -> Result<()> {
        let caller = Process::with_pid(std::process::id() as i32).map(|us| (us.pid, us.started));
        LunLink {
            backstore,
            link,
            makes,
            caller,
        }
        .run()
    }

    /// Only tcm_loop has the file. None if a target of targetcli's has other LUNs, which would fail too.
    fn transport_status(&self) -> Option<PathBuf> {
        let luns = self.link.ancestors().nth(2)?;
        (self.makes || entries(luns).len() == 1).then(|| luns.with_file_name("transport_status"))
    }

    fn set_transport(&self, status: &str) {
        if let Some(file) = self.transport_status() {
            let _ = write_attribute(file, status);
        }
    }

    /// Sends all commands back as BUSY, unless someone serves the ring. This path's then fail, and the
    /// others' come again. Returns whether it did.
    fn end_wait(&self, dead: Process) -> bool {
        let mut all = backstore::enabled().into_iter();
        let Some(backstore) = all.find(|backstore| backstore.folder() == self.backstore) else {
            return false;
        };
        let exclusive = backstore::open_unserved(&backstore);
        if exclusive.is_none() && !dead.is_exiting() {
            return false;
        }
        self.set_transport("offline");
        let _ = backstore.write("action/reset_ring", "1");
        true
    }
}

impl Helper for LunLink {
    const NAME: &str = "lun";

    fn perform(self) -> Result<()> {
        let (working, done) = channel::<()>();
        let caller = self.caller.map(|(pid, started)| Process { pid, started });
        let watch = || {
            let (done, mut seen_alive, mut gave_up) = (done, Instant::now(), false);
            while done.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
                match caller.filter(|caller| !caller.is_alive()) {
                    Some(dead) => gave_up |= seen_alive.elapsed() > GRACE && self.end_wait(dead),
                    None => seen_alive = Instant::now(),
                }
            }
            gave_up
        };
        std::thread::scope(|scope| {
            let watchdog = scope.spawn(watch);
            let mut outcome = if self.makes {
                link(&self.backstore, &self.link)
            } else {
                remove(&self.link)
            };
            drop(working);
            if watchdog.join().unwrap_or(false) {
                // The scan has found no device, so the LUN would be a path in name only.
                outcome = outcome.and(remove(&self.link));
                self.set_transport("online");
            }
            outcome
        })
    }
}
