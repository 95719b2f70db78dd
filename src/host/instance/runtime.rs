//! The daemon's standing on the machine: its lock, and its claim to go on when memory is short.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::mman::{MlockAllFlags, mlockall};
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::folder::{make_folder, release_store};
use crate::api::Instance;
use crate::host::sys;
use crate::host::write_attribute;

/// A disk takes four descriptors, and more for ublk and NBD.
const WANTED_DESCRIPTORS: u64 = 65536;

/// The right to the store and the backstores, for as long as this process lives or holds it.
pub struct Lock {
    file: File,
    instance: Instance,
}

impl Lock {
    /// None if a daemon holds it. One that is on its way out, or a command that holds it briefly, is waited for.
    pub fn take(instance: &Instance) -> Result<Option<Lock>> {
        make_folder(instance)?;
        let path = instance.lock();
        let failed = |doing: &str| format!("cannot {doing} {}", path.display());
        let mut file = File::options()
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(&path)
            .with_context(|| failed("open"))?;
        let deadline = Instant::now() + Duration::from_secs(10);
        loop {
            match file.try_lock() {
                Ok(()) => break,
                Err(TryLockError::Error(error)) => return Err(error).context(failed("lock")),
                Err(TryLockError::WouldBlock)
                    if Instant::now() > deadline || daemon_greets(instance) =>
                {
                    return Ok(None);
                }
                Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
            }
        }
        file.set_len(0)
            .and_then(|()| writeln!(file, "{}", std::process::id()))
            .with_context(|| failed("write"))?;
        Ok(Some(Lock {
            file,
            instance: instance.clone(),
        }))
    }

    /// Leaves nothing that suggests a daemon, and no mount unless it holds a disk.
    pub fn tidy_up(&self) {
        let _ = fs::remove_file(self.instance.socket());
        if crate::host::entries(self.instance.store()).is_empty() {
            release_store(&self.instance);
            crate::host::device::nodes::tidy_up();
        }
        let _ = self.file.set_len(0);
    }
}

/// A daemon that was killed a moment ago still has its socket, but no longer greets.
pub fn daemon_greets(instance: &Instance) -> bool {
    let Ok(mut socket) = UnixStream::connect(instance.socket()) else {
        return false;
    };
    socket
        .set_read_timeout(Some(Duration::from_secs(1)))
        .is_ok()
        && std::io::Read::read(&mut socket, &mut [0]).is_ok_and(|len| len == 1)
}

/// Lets the daemon go on when memory is short and is being freed by writing to its disks.
/// Call it before starting threads, which inherit it.
pub fn harden() {
    let (soft, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap_or((0, 0));
    let descriptors = setrlimit(
        Resource::RLIMIT_NOFILE,
        soft.max(WANTED_DESCRIPTORS),
        hard.max(WANTED_DESCRIPTORS),
    );
    let steps: [(&str, Result<()>); 4] = [
        (
            "raise the limit of open files",
            descriptors
                .or_else(|_| setrlimit(Resource::RLIMIT_NOFILE, hard, hard))
                .map_err(Into::into),
        ),
        (
            "become an I/O flusher",
            sys::become_io_flusher().map_err(Into::into),
        ),
        // Killing the daemon frees no disk's memory, and stops the writeback that would free some.
        (
            "shield the daemon from the OOM killer",
            write_attribute("/proc/self/oom_score_adj", "-1000"),
        ),
        (
            "lock the daemon's code in memory",
            mlockall(
                MlockAllFlags::MCL_CURRENT | MlockAllFlags::from_bits_retain(libc::MCL_ONFAULT),
            )
            .map_err(Into::into),
        ),
    ];
    for (step, outcome) in steps {
        // Another user's daemon serves no block device, so nothing is written back to it.
        if let Err(error) = outcome
            && nix::unistd::geteuid().is_root()
        {
            log::warn!("cannot {step}: {error:#}");
        }
    }
}
