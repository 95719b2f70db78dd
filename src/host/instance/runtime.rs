//! The daemon's standing on the machine: its lock, and its claim to go on when memory is short.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use nix::sys::mman::{MlockAllFlags, mlockall};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use parking_lot::Mutex;

use super::folder::{make_folder, release_store};
use crate::api::Instance;
use crate::host::files::{FileId, lock_unless, write_attribute};
use crate::host::sys;

/// A disk takes four descriptors, and more for ublk and NBD.
const WANTED_DESCRIPTORS: u64 = 65536;

const PAUSE: Duration = Duration::from_secs(1);

/// The right to the store and the backstores, for as long as this process lives or holds it.
pub struct Lock {
    file: File,
    /// It is locked too, since the store may outlast the file.
    folder: File,
    socket: Mutex<Option<FileId>>,
    instance: Instance,
}

/// What someone has taken from a living daemon.
#[derive(Debug, PartialEq)]
pub enum Loss {
    Socket,
    /// The lock's file is deleted, alone or with the folder.
    Lock,
    /// The folder has another name.
    Moved,
}

fn is_at(file: &File, path: &Path) -> bool {
    let id = |file: fs::Metadata| (file.dev(), file.ino());
    file.metadata()
        .is_ok_and(|file| path.metadata().is_ok_and(|there| id(there) == id(file)))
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
        let folder = File::open(instance.folder()).with_context(|| failed("open the folder of"))?;
        for locked in [&file, &folder] {
            let gives_up = || Instant::now() > deadline || daemon_greets(instance);
            if !lock_unless(locked, File::try_lock, gives_up).with_context(|| failed("lock"))? {
                return Ok(None);
            }
        }
        file.set_len(0)
            .and_then(|()| writeln!(file, "{}", std::process::id()))
            .with_context(|| failed("write"))?;
        Ok(Some(Lock {
            file,
            folder,
            socket: FileId::of(instance.socket()).into(),
            instance: instance.clone(),
        }))
    }

    /// Replaces the control socket that a dead daemon has left.
    pub fn listen(&self) -> Result<UnixListener> {
        let (path, mut socket) = (self.instance.socket(), self.socket.lock());
        socket.inspect(|socket| socket.remove_at(&path));
        let listener = UnixListener::bind(&path)
            .with_context(|| format!("cannot listen on {}", path.display()))?;
        *socket = FileId::of(&path);
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        Ok(listener)
    }

    fn loss(&self) -> Option<Loss> {
        if self.file.metadata().is_ok_and(|file| file.nlink() == 0) {
            Some(Loss::Lock)
        } else if !is_at(&self.file, &self.instance.lock()) {
            Some(Loss::Moved)
        } else {
            (*self.socket.lock() != FileId::of(self.instance.socket())).then_some(Loss::Socket)
        }
    }

    /// Returns when no command can reach the daemon any more.
    pub fn await_loss(&self) -> Loss {
        let events =
            AddWatchFlags::IN_DELETE | AddWatchFlags::IN_MOVE | AddWatchFlags::IN_MOVE_SELF;
        let watcher = Inotify::init(InitFlags::IN_CLOEXEC).and_then(|watcher| {
            watcher
                .add_watch(self.instance.folder(), events)
                .map(|_| watcher)
        });
        loop {
            if self.loss().is_some() {
                // Whoever is removing the folder has not finished.
                std::thread::sleep(PAUSE);
                if let Some(loss) = self.loss() {
                    return loss;
                }
            }
            // A user has few inotify instances.
            if watcher
                .as_ref()
                .ok()
                .is_none_or(|watcher| watcher.read_events().is_err())
            {
                std::thread::sleep(PAUSE);
            }
        }
    }

    /// Leaves nothing that suggests a daemon, and no mount unless it holds a disk.
    pub fn tidy_up(&self) {
        self.socket
            .lock()
            .inspect(|socket| socket.remove_at(self.instance.socket()));
        // The folder of that name may be a successor's.
        if is_at(&self.folder, self.instance.folder())
            && crate::host::entries(self.instance.store()).is_empty()
        {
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
