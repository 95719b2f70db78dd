//! An instance is a folder with one daemon's socket, lock, log and store.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use super::error::{Result, error, require};
use super::limits::MAX_SOCKET_PATH_LEN;

pub const INSTANCE_VARIABLE: &str = "TCMU_MEM_DIR";
const ROOTS_FOLDER: &str = "/run/tcmu-mem";

#[derive(Debug, Clone, PartialEq)]
pub struct Instance {
    folder: PathBuf,
}

fn variable(name: &str) -> Option<OsString> {
    std::env::var_os(name).filter(|value| !value.is_empty())
}

impl Instance {
    /// The one that this process is meant to use.
    pub fn from_environment() -> Result<Instance> {
        let default = || match nix::unistd::geteuid().is_root() {
            true => Some(ROOTS_FOLDER.into()),
            false => Some(Path::new(&variable("XDG_RUNTIME_DIR")?).join("tcmu-mem")),
        };
        let folder = variable(INSTANCE_VARIABLE).map(PathBuf::from).or_else(default).ok_or_else(|| {
            error!(
                PermissionDenied,
                "you are not root, and have no XDG_RUNTIME_DIR; run it with sudo, or set {INSTANCE_VARIABLE} to a new folder for an instance of your own"
            )
        })?;
        Instance::at(&folder)
    }

    pub fn at(folder: &Path) -> Result<Instance> {
        let instance = Instance {
            folder: std::path::absolute(folder)?.components().collect(),
        };
        require!(
            instance.socket().as_os_str().len() <= MAX_SOCKET_PATH_LEN,
            Invalid,
            "{:?} is too long for a socket's path, which has at most {MAX_SOCKET_PATH_LEN} bytes; set {INSTANCE_VARIABLE} to a shorter one",
            instance.socket()
        );
        Ok(instance)
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Whether root gets it without asking.
    pub fn is_roots_default(&self) -> bool {
        self.folder == Path::new(ROOTS_FOLDER)
    }

    pub fn socket(&self) -> PathBuf {
        self.folder.join("control.sock")
    }

    /// It holds the daemon's pid.
    pub fn lock(&self) -> PathBuf {
        self.folder.join("lock")
    }

    /// Of a daemon that a command has started.
    pub fn log(&self) -> PathBuf {
        self.folder.join("log")
    }

    pub fn store(&self) -> PathBuf {
        self.folder.join("store")
    }

    /// It holds what tells this instance's kernel objects from another's.
    pub fn tag(&self) -> PathBuf {
        self.folder.join("tag")
    }

    /// For a message about the daemon.
    pub fn pid_note(&self) -> String {
        let pid = std::fs::read_to_string(self.lock())
            .ok()
            .and_then(|text| text.trim().parse::<u32>().ok());
        pid.map(|pid| format!(" (pid {pid})")).unwrap_or_default()
    }

    pub fn not_yours(&self) -> super::error::Error {
        error!(
            PermissionDenied,
            "the instance {:?} is another user's, and takes commands from that user alone; run it as that user (root's with sudo), or set {INSTANCE_VARIABLE} to a new folder",
            self.folder
        )
    }
}
