//! Reaching the daemon, and starting one where a command may.

use std::fs::File;
use std::net::Shutdown;
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde::de::DeserializeOwned;

use super::{Connection, Greeting, Hangup, Request};
use crate::host::runtime::{self, LOG, Lock, SOCKET};
use crate::host::{require_root, sys};

/// Long enough for a daemon to reopen a thousand disks.
const PATIENCE: Duration = Duration::from_secs(60);
const MAX_LOG_BYTES: u64 = 1 << 20;
/// The arguments of a daemon that a command starts.
pub const SERVE_UNTIL_IDLE: [&str; 2] = ["serve", "--until-idle"];

/// None if no daemon runs.
pub fn try_connect() -> Result<Option<Connection>> {
    require_root()?;
    let Ok(stream) = UnixStream::connect(SOCKET) else {
        return Ok(None);
    };
    stream.set_read_timeout(Some(PATIENCE))?;
    let mut connection = Connection::new(stream);
    match connection.receive::<Greeting>() {
        Ok(_) => connection
            .socket()
            .set_read_timeout(None)
            .map(|()| Some(connection))
            .map_err(Into::into),
        Err(error) if error.is::<Hangup>() => Ok(None),
        Err(_) => bail!(
            "the daemon{} does not answer; if it is stopped, continue it, or else restart it",
            pid_note()
        ),
    }
}

pub fn pid_note() -> String {
    Lock::holder()
        .map(|holder| format!(" (pid {})", holder.pid))
        .unwrap_or_default()
}

pub fn connect() -> Result<Connection> {
    try_connect()?.context("no daemon is running; start one with 'tcmu-mem serve', or make a disk with 'tcmu-mem create'")
}

pub fn ask<T: DeserializeOwned>(request: &Request) -> Result<T> {
    connect()?.ask(request)
}

impl Connection {
    pub fn ask<T: DeserializeOwned>(&mut self, request: &Request) -> Result<T> {
        self.send(request)?;
        self.receive_reply()
    }

    /// For a request that may remove the last disk: it returns once a daemon that then leaves has left.
    pub fn ask_and_part(mut self, request: &Request) -> Result<()> {
        let outcome = self.ask(request);
        self.part();
        outcome
    }

    pub fn part(self) {
        let _ = self.socket().shutdown(Shutdown::Write);
        let _ = std::io::copy(&mut self.socket(), &mut std::io::sink());
    }
}

/// Starts a daemon if none runs. Of several commands that do so at once, all use the daemon that wins.
pub fn connect_or_start() -> Result<Connection> {
    let began = Instant::now();
    let mut started: Option<Child> = None;
    loop {
        if let Some(connection) = try_connect()? {
            return Ok(connection);
        }
        ensure!(
            began.elapsed() < PATIENCE,
            "the daemon does not come up; see {LOG} or its own log"
        );
        match started.as_mut().map(Child::try_wait).transpose()? {
            Some(None) => {}
            Some(Some(status)) if !status.success() => {
                bail!("cannot start the daemon: {}", last_logged())
            }
            // A daemon of ours would keep systemd's from coming back.
            _ if service_is_active() && began.elapsed() < PATIENCE / 4 => {}
            _ => started = Some(start()?),
        }
        std::thread::sleep(Duration::from_millis(5));
    }
}

fn service_is_active() -> bool {
    Path::new("/run/systemd/units/invocation:tcmu-mem.service").is_symlink()
}

fn start() -> Result<Child> {
    runtime::make_folder()?;
    let log = File::options()
        .append(true)
        .create(true)
        .mode(0o600)
        .open(LOG)
        .with_context(|| format!("cannot open {LOG}"))?;
    if log.metadata()?.len() > MAX_LOG_BYTES {
        log.set_len(0)?;
    }
    let mut command =
        Command::new(std::env::current_exe().context("cannot find this program's own file")?);
    command
        .args(SERVE_UNTIL_IDLE)
        .current_dir("/")
        .env_remove("NOTIFY_SOCKET")
        .env_remove(crate::cli::CHAP_SECRET_VARIABLE);
    sys::detach(
        command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(log),
    )
    .spawn()
    .context("cannot start the daemon")
}

fn last_logged() -> String {
    let log = std::fs::read_to_string(LOG).unwrap_or_default();
    log.lines().last().map_or_else(
        || format!("see {LOG}"),
        |line| line.trim_start_matches("tcmu-mem: ").to_owned(),
    )
}
