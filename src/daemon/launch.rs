//! Starting a daemon for a command that has found none.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use crate::api::Instance;
use crate::host::{folder, runtime, sys};

const MAX_LOG_BYTES: u64 = 1 << 20;
/// How long systemd gets to bring its own daemon back.
const SERVICE_TIMEOUT: Duration = Duration::from_secs(15);
const PAUSE: Duration = Duration::from_millis(5);

/// Returns once a daemon listens, or ours has found that another has won.
pub fn launch() -> Result<()> {
    let instance = Instance::from_environment()?;
    let (began, listens) = (Instant::now(), || {
        UnixStream::connect(instance.socket()).is_ok()
    });
    // A daemon of ours would keep systemd's from coming back.
    while Path::new("/run/systemd/units/invocation:tcmu-mem.service").is_symlink()
        && began.elapsed() < SERVICE_TIMEOUT
    {
        if listens() {
            return Ok(());
        }
        std::thread::sleep(PAUSE);
    }
    folder::make_folder(&instance)?;
    let path = instance.log();
    let log = File::options()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(&path);
    let log = log.with_context(|| format!("cannot open {}", path.display()))?;
    if log.metadata()?.len() > MAX_LOG_BYTES {
        log.set_len(0)?;
    }
    let mut command =
        Command::new(std::env::current_exe().context("cannot find this program's own file")?);
    command
        .args(["serve", "--until-idle"])
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(log);
    let mut daemon = sys::detach(&mut command).spawn()?;
    while !runtime::daemon_greets(&instance) {
        match daemon.try_wait()? {
            Some(status) if status.success() => break,
            Some(_) => bail!("{}", last_logged(&path)),
            None => std::thread::sleep(PAUSE),
        }
    }
    Ok(())
}

fn last_logged(log: &Path) -> String {
    let text = std::fs::read_to_string(log).unwrap_or_default();
    text.lines().last().map_or_else(
        || format!("see {}", log.display()),
        |line| line.trim_start_matches("tcmu-mem: ").to_owned(),
    )
}
