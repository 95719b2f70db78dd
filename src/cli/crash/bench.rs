//! One disk as the user's commands see it: its device, its mount and their environment.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, geteuid};
use serde::Serialize;

use crate::api::{INSTANCE_VARIABLE, Instance, Point, Request};
use crate::cli::args::CrashArgs;
use crate::cli::connect::ask;
use crate::host::{BlockDevice, Filesystem, Process, own_namespace};

pub const HANDOVER_VARIABLE: &str = "TCMU_MEM_CRASH";
/// Of a check's output, the end is kept.
const MOST_OUTPUT: u64 = 4096;

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    CheckFailed,
    CheckHung,
    MountFailed,
}

#[derive(Clone)]
pub struct Finding {
    pub verdict: Verdict,
    /// The check's exit status, unless a signal has ended it.
    pub status: Option<i32>,
    pub output: String,
}

pub struct Bench<'a> {
    pub arguments: &'a CrashArgs,
    pub name: String,
    /// A device or a URL.
    pub address: String,
    pub mount_point: PathBuf,
    pub marks_file: PathBuf,
}

fn tail(mut file: File) -> Result<String> {
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(
        file.metadata()?.len().saturating_sub(MOST_OUTPUT),
    ))?;
    file.take(MOST_OUTPUT).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).trim_end().to_owned())
}

impl Bench<'_> {
    /// Gives the calling thread mounts of its own, so that every job has the same `$MNT`.
    pub fn enter(&self) -> Result<()> {
        if self.arguments.fs == Filesystem::None {
            // It then only serves to find a check's strays.
            if geteuid().is_root() {
                let _ = own_namespace::enter();
            }
            return Ok(());
        }
        own_namespace::enter().context("cannot make a mount namespace")
    }

    pub fn device(&self) -> Option<BlockDevice> {
        BlockDevice::at(&self.address)
    }

    pub fn shell(&self, script: &OsStr) -> Result<Command> {
        let mut shell = Command::new("sh");
        // For `tcmu-mem mark`.
        let mut path = std::env::var_os("PATH").unwrap_or_default();
        path.push(":");
        path.push(std::env::current_exe()?.parent().unwrap_or(Path::new("/")));
        shell
            .arg("-c")
            .arg(script)
            .stdin(Stdio::null())
            .env_remove(HANDOVER_VARIABLE)
            .env_remove("MNT");
        shell
            .env("PATH", path)
            .env("DISK", &self.address)
            .env("DISK_NAME", &self.name);
        shell.env(INSTANCE_VARIABLE, Instance::from_environment()?.folder());
        if self.arguments.fs != Filesystem::None {
            shell.env("MNT", &self.mount_point);
        }
        Ok(shell)
    }

    pub fn mount(&self) -> Result<()> {
        let options = self.arguments.mount_options.as_deref();
        self.arguments
            .fs
            .mount(&self.address, &self.mount_point, options)
    }

    /// Also what a command has mounted itself, which would write what it remembers over the next state.
    pub fn unmount(&self) -> Result<()> {
        self.device()
            .map_or(Ok(()), |device| own_namespace::unmount(&device))
    }

    /// Makes this clone read as a point in the log of `source`, and returns a digest of its bytes.
    pub fn load(&self, source: &str, point: &Point) -> Result<String> {
        let request = Request::Replay {
            source: source.to_owned(),
            name: self.name.clone(),
            point: point.clone(),
        };
        let Some(device) = self.device() else {
            return ask(&request);
        };
        let digest = device.while_uncached(|| ask(&request))?;
        if self.arguments.fs == Filesystem::None {
            // Some devices can have no partitions, and refuse to look for any.
            let _ = device.reread_partitions();
        }
        Ok(digest)
    }

    fn run_check(&self) -> Result<Option<Finding>> {
        let output = tempfile::tempfile()?;
        let mut shell = self.shell(&self.arguments.check)?;
        shell.env("MARKS", &self.marks_file).process_group(0);
        let spawned = shell
            .stdout(output.try_clone()?)
            .stderr(output.try_clone()?)
            .spawn();
        let mut check = spawned.context("cannot run sh")?;
        let pid = check.id() as i32;
        let ended = Process::with_pid(pid)
            .is_none_or(|check| check.ends_within(self.arguments.check_timeout));
        // Before it is reaped, so that the group's number is still its own.
        let _ = killpg(Pid::from_raw(pid), Signal::SIGKILL);
        let status = check.wait()?;
        if ended && status.success() {
            return Ok(None);
        }
        Ok(Some(Finding {
            verdict: if ended {
                Verdict::CheckFailed
            } else {
                Verdict::CheckHung
            },
            status: status.code(),
            output: tail(output)?,
        }))
    }

    /// Has the filesystem recover what is loaded, and checks that. None is a pass.
    pub fn check(&self, marks: &[&str]) -> Result<Option<Finding>> {
        fs::write(
            &self.marks_file,
            marks
                .iter()
                .flat_map(|mark| [mark, "\n"])
                .collect::<String>(),
        )?;
        if let Err(error) = self.mount() {
            let output = format!("{error:#}");
            return Ok(Some(Finding {
                verdict: Verdict::MountFailed,
                status: None,
                output,
            }));
        }
        let finding = self.run_check();
        // A server that the check has left behind must not see the next state, or write to it.
        own_namespace::kill_others();
        self.unmount()?;
        finding
    }
}
