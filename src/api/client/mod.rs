//! Reaching an instance's daemon, and starting one where a command may.

pub mod builder;
pub mod disk;

use std::io::Read;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::geteuid;
use serde::de::DeserializeOwned;

use super::error::{Error, ErrorKind, Result, error, refuse, require};
use super::instance::{INSTANCE_VARIABLE, Instance};
use super::protocol::Request;
use crate::api::protocol::connection::Connection;

/// The one argument of a process that starts a daemon. It closes its standard error once the daemon
/// listens. The lines there are warnings, or with this prefix an error.
pub const LAUNCH_ARGUMENT: &str = "--launch";
pub const ERROR_PREFIX: &str = "tcmu-mem: ";
pub const CHAP_SECRET_VARIABLE: &str = "TCMU_MEM_CHAP_SECRET";
/// Long enough for a daemon to reopen a thousand disks.
const TIMEOUT: Duration = Duration::from_secs(60);

/// Makes disks in one instance of tcmu-mem. Threads may share it.
#[derive(Debug, Clone)]
pub struct Client {
    #[doc(hidden)]
    pub instance: Instance,
    /// The `tcmu-mem` that starts a daemon.
    #[doc(hidden)]
    pub program: PathBuf,
    #[doc(hidden)]
    pub on_warning: fn(&str),
}

impl Client {
    /// For the instance that the `tcmu-mem` command would use: `$TCMU_MEM_DIR`, or this user's own.
    pub fn new() -> Result<Client> {
        Instance::from_environment().map(Client::of)
    }

    /// For the instance in this folder, which is made if need be.
    pub fn in_folder(folder: impl AsRef<Path>) -> Result<Client> {
        Instance::at(folder.as_ref()).map(Client::of)
    }

    /// Starts a daemon from this file, and not from the `tcmu-mem` on `PATH`. Give an absolute path.
    pub fn with_program(mut self, program: impl Into<PathBuf>) -> Client {
        self.program = program.into();
        self
    }

    fn of(instance: Instance) -> Client {
        Client {
            instance,
            program: "tcmu-mem".into(),
            on_warning: |warning| eprintln!("{ERROR_PREFIX}{warning}"),
        }
    }
}

#[doc(hidden)]
impl Client {
    /// None if no daemon runs.
    pub fn try_connect(&self) -> Result<Option<Connection>> {
        let stream = match UnixStream::connect(self.instance.socket()) {
            Ok(stream) => stream,
            Err(error) if error.kind() == std::io::ErrorKind::PermissionDenied => {
                return Err(self.instance.not_yours());
            }
            Err(_) => return Ok(None),
        };
        // Another user's daemon would get our images and secrets.
        if getsockopt(&stream, PeerCredentials).map(|peer| peer.uid()) != Ok(geteuid().as_raw()) {
            return Err(self.instance.not_yours());
        }
        stream.set_read_timeout(Some(TIMEOUT))?;
        let mut connection = Connection::new(stream);
        match connection.await_greeting(self.on_warning) {
            Ok(()) => {
                connection.socket().set_read_timeout(None)?;
                Ok(Some(connection))
            }
            Err(error) if error.kind == ErrorKind::Disconnected => Ok(None),
            Err(_) => refuse!(
                NoDaemon,
                "the daemon{} does not answer; if it is stopped, continue it, or else restart it",
                self.instance.pid_note()
            ),
        }
    }

    pub fn connect(&self) -> Result<Connection> {
        self.try_connect()?.ok_or_else(|| {
            error!(NoDaemon, "no daemon is running; start one with 'tcmu-mem serve', or make a disk with 'tcmu-mem create'")
        })
    }

    pub fn ask<T: DeserializeOwned>(&self, request: &Request) -> Result<T> {
        self.connect()?.ask(request)
    }

    /// Starts a daemon if none runs. Of several commands that do so at once, all use the daemon that wins.
    pub fn connect_or_start(&self) -> Result<Connection> {
        let began = Instant::now();
        loop {
            if let Some(connection) = self.try_connect()? {
                return Ok(connection);
            }
            require!(
                began.elapsed() < TIMEOUT,
                NoDaemon,
                "the daemon does not come up; see {} or its own log",
                self.instance.log().display()
            );
            self.launch()
                .map_err(|error| error.during("cannot start the daemon"))?;
        }
    }

    fn launch(&self) -> Result<()> {
        let mut launcher = Command::new(&self.program)
            .arg(LAUNCH_ARGUMENT)
            .env(INSTANCE_VARIABLE, self.instance.folder())
            .env_remove("NOTIFY_SOCKET")
            .env_remove(CHAP_SECRET_VARIABLE)
            .current_dir("/")
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()
            .map_err(|error| match Error::of_file(&error) {
                error if error.kind == ErrorKind::NotFound => error!(
                    NotFound,
                    "there is no program {:?}; install tcmu-mem, and put it on PATH", self.program
                ),
                error => error,
            })?;
        let mut said = String::new();
        launcher
            .stderr
            .take()
            .expect("it is piped")
            .read_to_string(&mut said)?;
        std::thread::Builder::new().spawn(move || launcher.wait())?;
        for line in said.lines() {
            match line.strip_prefix(ERROR_PREFIX) {
                Some(message) => {
                    return Err(Error {
                        kind: ErrorKind::NoDaemon,
                        message: message.to_owned(),
                    });
                }
                None => (self.on_warning)(line),
            }
        }
        Ok(())
    }
}
