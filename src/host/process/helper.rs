//! System calls that wait for I/O on our own disks, made in a process of their own.
//!
//! Such a wait cannot be interrupted. In a thread of a killed daemon it would keep the whole process,
//! and with it the lock and every ring, from the successor that has to answer that very I/O.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result, anyhow};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::api::Error;
use crate::host::sys;

/// The first argument of a helper process. Its name and its task follow.
pub const HELPER_ARGUMENT: &str = "--helper";

/// A task for a helper process. `main` knows each by its name.
pub trait Helper: Serialize + DeserializeOwned {
    const NAME: &str;

    /// What the helper process does.
    fn perform(self) -> Result<()>;

    fn dies_with_caller(&self) -> bool {
        false
    }

    /// Has a helper process perform it, and waits for that.
    fn run(&self) -> Result<()> {
        self.start(Stdio::null())?.wait()
    }

    fn start(&self, stdout: Stdio) -> Result<Running> {
        // This path works even when an upgrade has replaced the program's file.
        let mut command = Command::new("/proc/self/exe");
        command
            .arg0("tcmu-mem")
            .args([HELPER_ARGUMENT, Self::NAME, &serde_json::to_string(self)?])
            .stdin(Stdio::null())
            .stdout(stdout);
        if self.dies_with_caller() {
            sys::tie_to_this_thread(&mut command);
        }
        command
            .stderr(Stdio::piped())
            .spawn()
            .map(Running)
            .context("cannot start a helper process")
    }

    /// The other end of `run`.
    fn main(task: &OsStr) -> Result<()> {
        serde_json::from_slice::<Self>(task.as_bytes())?.perform()
    }
}

pub struct Running(Child);

impl Running {
    pub fn wait(self) -> Result<()> {
        let output = self.0.wait_with_output()?;
        let mut complaint = None;
        for line in String::from_utf8_lossy(&output.stderr).lines() {
            match serde_json::from_str::<Error>(line) {
                Ok(error) => complaint = Some(error),
                Err(_) => log::warn!("{line}"),
            }
        }
        match complaint {
            _ if output.status.success() => Ok(()),
            Some(error) => Err(error.into()),
            None => Err(anyhow!("a helper process was killed")),
        }
    }
}
