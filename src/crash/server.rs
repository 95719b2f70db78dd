//! Starting the user's server, and waiting until it is ready.

use std::fs::File;
use std::process::{Command, ExitStatus};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::disks::{Disks, capture, tail};
use super::spec::Server;

const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// What starts processes and hears of their ends.
pub trait Parent {
    /// Returns its pid.
    fn start(&mut self, command: Command) -> Result<i32>;

    /// The next process to end, or None at the deadline.
    fn next_end(&mut self, deadline: Option<Instant>) -> Result<Option<(i32, ExitStatus)>>;

    fn wait_for(&mut self, pid: i32, deadline: Option<Instant>) -> Result<Option<ExitStatus>> {
        while let Some((ended, status)) = self.next_end(deadline)? {
            if ended == pid {
                return Ok(Some(status));
            }
        }
        Ok(None)
    }
}

pub struct Started {
    pub log: File,
    /// Why it is not ready, with its exit status if it has one.
    pub failure: Option<(String, Option<i32>)>,
}

/// A server that ends with 0 has gone into the background.
pub fn start(
    server: &Server,
    disks: &Disks,
    parent: &mut impl Parent,
    mut command: Command,
) -> Result<Started> {
    let log = capture(&mut command)?;
    let (pid, timeout) = (parent.start(command)?, disks.spec.check_timeout);
    let Some(ready) = &server.ready else {
        return Ok(Started { log, failure: None });
    };
    let (deadline, mut pause) = (Instant::now() + timeout, FIRST_PAUSE);
    let (mut probe, mut next_probe, mut said) = (None, Instant::now(), String::new());
    let failure = loop {
        if probe.is_none() && Instant::now() >= next_probe {
            let mut shell = disks.shell(ready);
            let output = capture(&mut shell)?;
            probe = Some((shell.spawn()?.id() as i32, output));
        }
        let until = if probe.is_some() {
            deadline
        } else {
            next_probe.min(deadline)
        };
        match (parent.next_end(Some(until))?, &probe) {
            (Some((ended, status)), _) if ended == pid && !status.success() => {
                break Some((
                    format!("{} ended with {status}", server.start.label),
                    status.code(),
                ));
            }
            (Some((ended, status)), Some((asked, output))) if ended == *asked => {
                said = tail(output)?;
                match status.code() {
                    Some(0) => break None,
                    Some(126 | 127) => {
                        break Some((format!("{} cannot run: {said}", ready.label), status.code()));
                    }
                    _ => (probe, next_probe) = (None, Instant::now() + pause),
                }
                pause = LONGEST_PAUSE.min(2 * pause);
            }
            (None, _) if Instant::now() >= deadline => {
                let time = humantime::format_duration(timeout);
                break Some((
                    format!("{} still failed after {time}: {said}", ready.label),
                    None,
                ));
            }
            _ => {}
        }
    };
    Ok(Started { log, failure })
}
