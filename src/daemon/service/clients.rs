//! The control socket's clients, and the daemon's leaving, which must not take one by surprise.

use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use parking_lot::Mutex;

use crate::api::{Connection, Error, ErrorKind};
use crate::daemon::commands;
use crate::daemon::disks::removal;
use crate::daemon::state::context::Daemon;
use crate::daemon::state::events::{Event, spawn};
use crate::host::runtime::{Lock, Loss};
use crate::host::{folder, is_same_file};

/// How long a daemon that a command has started waits for that command.
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(3);

struct Connections {
    connected: usize,
    /// Until when the first request is awaited.
    awaited_until: Instant,
}

pub struct Clients {
    daemon: Arc<Daemon>,
    lock: Lock,
    /// Leave when there is no disk and no client.
    until_idle: bool,
    connections: Mutex<Connections>,
}

impl Clients {
    pub fn new(daemon: Arc<Daemon>, lock: Lock, until_idle: bool) -> Result<Arc<Clients>> {
        let connections = Connections {
            connected: 0,
            awaited_until: Instant::now() + FIRST_REQUEST_TIMEOUT,
        };
        if until_idle {
            daemon
                .events
                .send_later(FIRST_REQUEST_TIMEOUT, Event::Progress)?;
        }
        Ok(Arc::new(Clients {
            daemon,
            lock,
            until_idle,
            connections: Mutex::new(connections),
        }))
    }

    pub fn accept(self: &Arc<Self>, listener: UnixListener) -> Result<()> {
        let clients = self.clone();
        spawn("control", move || clients.accept_all(&listener))
    }

    /// A daemon that no command can reach must not keep its memory, nor touch what its successor makes.
    pub fn follow_folder(self: Arc<Self>) {
        let (instance, storage) = (&self.daemon.instance, &self.daemon.storage);
        loop {
            match self.lock.await_loss() {
                Loss::Socket
                    if self
                        .lock
                        .listen()
                        .and_then(|listener| self.accept(listener))
                        .is_ok() => {}
                Loss::Socket => self.leave("with its socket gone"),
                Loss::Moved => self.leave("since its folder has been moved"),
                Loss::Lock => {
                    let is_store_reachable = is_same_file(instance.store(), storage.folder());
                    let mut lost = self.daemon.registry.all();
                    lost.retain(|entry| !is_store_reachable || !entry.disk.has_its_manifest());
                    removal::remove_by_force(&self.daemon, &lost)
                        .unwrap_or_else(|error| log::error!("{error:#}"));
                    if !is_store_reachable {
                        folder::release_orphaned_store(storage.folder());
                    }
                    self.leave("since its files have been removed");
                }
            }
        }
    }

    fn accept_all(self: Arc<Self>, listener: &UnixListener) {
        for stream in listener.incoming() {
            let clients = self.clone();
            if let Err(error) = stream
                .map_err(Into::into)
                .and_then(|stream| spawn("client", move || clients.serve(stream)))
            {
                log::warn!("cannot take a client: {error:#}");
                std::thread::sleep(Duration::from_millis(100));
            }
        }
    }

    fn serve(&self, stream: UnixStream) {
        let mut connection = Connection::new(stream);
        self.connections.lock().connected += 1;
        let request = connection.accept_request();
        // Whoever only looks whether we are here is not the client that we were started for.
        let asked = !request
            .as_ref()
            .is_err_and(|error| error.kind == ErrorKind::Disconnected);
        let serve = |request| {
            commands::serve(&self.daemon, &mut connection, request)
                .map_err(|error| Error::from_chain(&*error))
        };
        if let Err(error) = request.and_then(serve) {
            let _ = connection.reply::<()>(Err(error));
        }
        let mut connections = self.connections.lock();
        connections.connected -= 1;
        if asked {
            connections.awaited_until = Instant::now();
        }
        drop(connections);
        // Before the connection closes, so that the client knows the daemon to be gone by then.
        self.leave_if_idle();
        self.daemon.events.send(Event::Progress);
    }

    pub fn leave_if_idle(&self) {
        if !self.until_idle || self.daemon.registry.count() > 0 {
            return;
        }
        // Held to the end, so that no backstore is adopted and no client greeted by a daemon that is leaving.
        let (_tcmu, connections) = (self.daemon.tcmu.lock(), self.connections.lock());
        if connections.connected == 0
            && Instant::now() >= connections.awaited_until
            && self.daemon.registry.count() == 0
        {
            self.leave("with the last disk gone");
        }
    }

    /// The disks stay in their store, and their commands wait for the next daemon.
    pub fn leave(&self, reason: &str) -> ! {
        let entries = self.daemon.registry.all();
        log::info!("leaving {reason}; {} disks are kept", entries.len());
        for worker in entries
            .iter()
            .flat_map(|entry| entry.rings())
            .filter_map(|ring| ring.worker.ok())
        {
            worker.stop();
        }
        self.lock.tidy_up();
        std::process::exit(0)
    }
}
