//! An instance is a folder with one daemon's socket, lock, log and store.

use std::path::{Path, PathBuf};

use super::error::{Error, Result};

const ROOTS_FOLDER: &str = "/run/tcmu-mem";

#[derive(Debug, Clone, PartialEq)]
pub struct Instance {
    folder: PathBuf,
}

impl Instance {
    /// The one that this process is meant to use.
    pub fn from_environment() -> Result<Instance> {
        if !nix::unistd::geteuid().is_root() {
            return Err(Error::needs_root());
        }
        Ok(Instance {
            folder: ROOTS_FOLDER.into(),
        })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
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

    /// For a message about the daemon.
    pub fn pid_note(&self) -> String {
        let pid = std::fs::read_to_string(self.lock())
            .ok()
            .and_then(|text| text.trim().parse::<u32>().ok());
        pid.map(|pid| format!(" (pid {pid})")).unwrap_or_default()
    }
}
