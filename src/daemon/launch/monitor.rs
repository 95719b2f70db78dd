//! The daemon's parent where systemd is not: it starts the daemon again after a crash.

use std::fs::File;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};

use super::{PAUSE, SERVE, logged_error, open_log};
use crate::api::{INSTANCE_VARIABLE, Instance};
use crate::host::{is_same_file, runtime, write_attribute};

const OWN_FILE: &str = "/proc/self/exe";
const FIRST_DELAY: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(2);
/// A daemon that has lived this long was not in a crash loop.
const STEADY: Duration = Duration::from_secs(5);
const MAX_RESTARTS: u32 = 20;

/// Returns when the daemon has left of its own accord, or does not stay up.
pub fn run(instance: &Instance, program: &Path) -> Result<()> {
    // In another mount namespace that path may be another program.
    let program = Some(program).filter(|path| is_same_file(path, OWN_FILE));
    let log = open_log(&instance.log())?;
    let offset = log.metadata()?.len();
    let mut daemon = spawn(instance, program, &log)?;
    while !runtime::daemon_greets(instance) {
        match daemon.try_wait()? {
            Some(status) if status.success() => return Ok(()),
            // It was killed, and the caller launches another.
            Some(status) if status.signal() == Some(libc::SIGKILL) => return Ok(()),
            Some(status) => match logged_error(&instance.log(), offset) {
                Some(error) => bail!("{error}"),
                None => bail!("it ended with {status}; see {}", instance.log().display()),
            },
            None => std::thread::sleep(PAUSE),
        }
    }
    nix::unistd::dup2_stderr(&log)?;
    // Only root may, and only root's disks can be what frees memory.
    let _ = write_attribute("/proc/self/oom_score_adj", "-1000");

    let mut restarts = 0;
    loop {
        let began = Instant::now();
        let status = daemon.wait()?;
        if !has_crashed(status) {
            return Ok(());
        }
        if began.elapsed() >= STEADY {
            restarts = 0;
        }
        let Some(delay) = delay_after(restarts) else {
            bail!(
                "the daemon has ended {MAX_RESTARTS} times in a row; mend the cause above, and run 'tcmu-mem serve'"
            );
        };
        restarts += 1;
        std::thread::sleep(delay);
        // Someone has removed the instance.
        if !instance.lock().exists() {
            return Ok(());
        }
        let log = open_log(&instance.log())?;
        eprintln!("the daemon ended with {status}; starting it again");
        // If another has taken the lock meanwhile, this one leaves at once, and we with it.
        daemon = spawn(instance, program, &log)?;
    }
}

fn has_crashed(status: ExitStatus) -> bool {
    !status.success() && status.signal() != Some(libc::SIGTERM)
}

fn delay_after(restarts: u32) -> Option<Duration> {
    (restarts < MAX_RESTARTS).then(|| (FIRST_DELAY * (1 << restarts)).min(LONGEST_DELAY))
}

fn spawn(instance: &Instance, program: Option<&Path>, log: &File) -> Result<Child> {
    // The job that brought the program may have removed it since.
    let mut command = match program.filter(|path| path.exists()) {
        Some(path) => Command::new(path),
        None => Command::new(OWN_FILE),
    };
    command
        .arg0("tcmu-mem")
        .args(SERVE)
        .env(INSTANCE_VARIABLE, instance.folder())
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(log.try_clone()?)
        .spawn()
        .context("cannot run this program's own file")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn restarts_slow_down_and_end() {
        let delays: Vec<_> = (0..100).map_while(delay_after).collect();
        assert_eq!(delays.len(), MAX_RESTARTS as usize);
        assert!(delays.is_sorted());
        assert_eq!((delays[0], delays[19]), (FIRST_DELAY, LONGEST_DELAY));
    }
}
