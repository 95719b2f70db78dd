//! Starting a daemon for a command that has found none. The daemon serves every later command too, so it
//! keeps nothing of this one's.

mod monitor;
mod systemd;

use std::fs::{self, File};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::unistd::{geteuid, setsid};

use crate::api::{ERROR_PREFIX, Instance, LAUNCH_ARGUMENT};
use crate::host::{folder, inherited, init, sys};

const MAX_LOG_BYTES: u64 = 1 << 20;
const PAUSE: Duration = Duration::from_millis(5);
const SERVE: [&str; 2] = ["serve", "--until-idle"];

/// Standard error closes once a daemon listens, or ours has found that another has won.
pub fn launch() -> Result<()> {
    let program = std::env::current_exe().context("cannot find this program's own file")?;
    // Whoever waits for one of them to close must not wait for a daemon.
    if sys::close_descriptors_on_exec() {
        return Err(Command::new(&program).arg(LAUNCH_ARGUMENT).exec())
            .context("cannot run this program's own file");
    }
    // The caller is left with no child to wait for.
    if sys::fork()?.is_some() {
        return Ok(());
    }
    setsid()?;
    let instance = Instance::from_environment()?;
    if systemd::await_packaged_unit(&instance) {
        return Ok(());
    }
    let limits = inherited::reset();
    folder::make_folder(&instance)?;
    if geteuid().is_root() {
        let shared = require_same_instance_for_init(&instance);
        if shared.is_ok() && systemd::start(&instance, &program)? {
            return Ok(());
        }
        if let Err(error) = shared.and_then(|()| init::join()) {
            eprintln!(
                "the daemon stays in this command's namespaces or cgroup, and its disks end with them: {error:#}"
            );
        }
    }
    if let Err(error) = limits {
        eprintln!("{error:#}");
    }
    inherited::use_every_cpu();
    monitor::run(&instance, &program)
}

fn require_same_instance_for_init(instance: &Instance) -> Result<()> {
    init::require_same_file(instance.folder())?;
    // The store is a mount, which an earlier daemon may have made in this namespace alone.
    if crate::host::entries(instance.store()).is_empty() {
        Ok(())
    } else {
        init::require_same_file(&instance.store())
    }
}

fn open_log(path: &Path) -> Result<File> {
    let log = File::options()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(path)
        .with_context(|| format!("cannot open {}", path.display()))?;
    if log.metadata()?.len() > MAX_LOG_BYTES {
        log.set_len(0)?;
    }
    Ok(log)
}

/// The error that a daemon has ended with, if one is logged past this offset.
fn logged_error(log: &Path, offset: u64) -> Option<String> {
    let bytes = fs::read(log).ok()?;
    String::from_utf8_lossy(bytes.get(offset as usize..)?)
        .split_inclusive('\n')
        .rev()
        .find_map(|line| Some(line.strip_prefix(ERROR_PREFIX)?.strip_suffix('\n')?.into()))
}
