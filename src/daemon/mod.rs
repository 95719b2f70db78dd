//! The daemon. Each source of news has a thread that sleeps on it and tells the supervisor.

mod backstores;
mod bus;
mod contents;
mod entry;
mod making;
mod paths;
mod removal;
mod reports;
mod requests;
mod supervisor;

use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{SigSet, Signal};

pub use bus::{BUS_POLICY, BUS_POLICY_FILE};
pub use removal::delete_without_daemon;
use supervisor::Supervisor;

use crate::config::human_size;
use crate::control::client::pid_note;
use crate::control::{Connection, Greeting};
use crate::frontend::Pace;
use crate::host::runtime::{self, Lock, SOCKET};
use crate::host::{self, BlockDevice, Process, Uevents, file_name};

/// How long a daemon that a command has started waits for that command.
const FIRST_REQUEST_PATIENCE: Duration = Duration::from_secs(3);
/// How long a silent bus may put off the daemon's readiness.
const BUS_PATIENCE: Duration = Duration::from_secs(10);

pub struct Settings {
    pub limit: Option<u64>,
    pub pace: Pace,
    /// Leave when there is no disk and no client.
    pub until_idle: bool,
    /// Go on where the kernel has no TCMU.
    pub tcmu_optional: bool,
}

enum Event {
    Kernel(uio::netlink::Event),
    /// A ring's thread has ended by itself.
    RingEnded,
    OwnerGone(Process),
    /// The disk with this id was brought back by a saved configuration, and has outstayed its welcome.
    Expired(String),
    DeviceGone(BlockDevice),
    /// Nothing but a reason to see whether the daemon is idle.
    Tick,
    Stop(Signal),
}

struct Daemon {
    supervisor: Mutex<Supervisor>,
    clients: Mutex<usize>,
    bus_problem: Mutex<Option<String>>,
    bus_cue: Sender<()>,
    until_idle: bool,
    lock: Lock,
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    std::thread::Builder::new()
        .name(name.to_owned())
        .spawn(work)
        .map(drop)
        .context("cannot start a thread")
}

fn send_later(events: Sender<Event>, delay: Duration, event: Event) -> Result<()> {
    spawn("timer", move || {
        std::thread::sleep(delay);
        let _ = events.send(event);
    })
}

fn memory_limit(asked: Option<u64>) -> Result<u64> {
    let memory = host::total_memory()?;
    let limit = asked.unwrap_or(memory / 2);
    ensure!(
        limit <= memory,
        "a limit of {} is more than this machine's {} of memory; lower --limit",
        human_size(limit),
        human_size(memory)
    );
    Ok(limit)
}

pub fn serve(settings: Settings) -> Result<()> {
    host::require_root()?;
    let limit = memory_limit(settings.limit)?;
    // Disks that never needed TCMU must come back without it.
    if !settings.tcmu_optional && host::entries(runtime::STORE).is_empty() {
        crate::lio::prepare()?;
    }
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    signals.thread_block()?;
    let lock = match Lock::take()? {
        Some(lock) => lock,
        None if settings.until_idle => return Ok(()),
        None => bail!(
            "a daemon is already running{}; use that one, or stop it first",
            pid_note()
        ),
    };
    // Clients wait in its backlog until the disks are back.
    let _ = std::fs::remove_file(SOCKET);
    let listener =
        UnixListener::bind(SOCKET).with_context(|| format!("cannot listen on {SOCKET}"))?;
    std::fs::set_permissions(SOCKET, std::os::unix::fs::PermissionsExt::from_mode(0o600))?;
    runtime::harden();

    let (sender, events) = channel();
    let supervisor = Supervisor::resume(limit, Some(settings.pace), sender.clone())?;
    let disks = supervisor.entries.len();
    let until_idle = settings.until_idle;
    let (bus_cue, cue) = channel();
    let daemon = Arc::new(Daemon {
        supervisor: Mutex::new(supervisor),
        clients: Mutex::new(0),
        bus_problem: Mutex::new(None),
        bus_cue,
        until_idle,
        lock,
    });
    watch_signals(signals, sender.clone())?;
    watch_devices(sender.clone())?;
    let on_the_bus = bus::start(daemon.clone(), cue)?;
    if until_idle {
        send_later(sender, FIRST_REQUEST_PATIENCE, Event::Tick)?;
    } else {
        daemon.join_bus();
        let _ = on_the_bus.recv_timeout(BUS_PATIENCE);
    }
    let accepting = daemon.clone();
    spawn("control", move || accepting.accept(&listener))?;
    log::info!(
        "ready, with {disks} disks and a limit of {}",
        human_size(limit)
    );
    let _ = sd_notify::notify(false, &[sd_notify::NotifyState::Ready]);

    for event in events {
        daemon.handle(event);
    }
    Ok(())
}

fn watch_signals(signals: SigSet, events: Sender<Event>) -> Result<()> {
    spawn("signals", move || {
        if let Ok(signal) = signals.wait() {
            let _ = events.send(Event::Stop(signal));
        }
    })
}

fn watch_devices(events: Sender<Event>) -> Result<()> {
    let uevents = Uevents::from_kernel()?;
    spawn("uevents", move || {
        for event in std::iter::from_fn(|| uevents.next_event(None)).filter(|event| event.removed) {
            let _ = events.send(Event::DeviceGone(BlockDevice(file_name(&event.path))));
        }
    })
}

impl Daemon {
    /// One request's panic must not take the other disks' administration with it.
    fn supervisor(&self) -> MutexGuard<'_, Supervisor> {
        self.supervisor
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
    }

    /// A daemon that a command has started leaves this until the command has to wait for udev anyway.
    fn join_bus(&self) {
        let _ = self.bus_cue.send(());
    }

    fn handle(&self, event: Event) {
        let mut supervisor = self.supervisor();
        let disks = supervisor.entries.len();
        let tick = matches!(event, Event::Tick);
        match event {
            Event::Kernel(event) => supervisor.follow_kernel(event),
            Event::RingEnded => supervisor.drop_deleted_backstores(),
            Event::OwnerGone(owner) => drop(
                supervisor
                    .remove_owned(owner)
                    .inspect_err(|error| log::error!("{error:#}")),
            ),
            Event::Expired(id) => supervisor.remove_by_id(&id),
            Event::DeviceGone(device) => supervisor.mend_links(Some(&device)),
            Event::Tick => {}
            Event::Stop(signal) => self.leave(supervisor, &format!("on {signal}")),
        }
        if tick || disks > 0 {
            self.leave_if_idle(supervisor);
        }
    }

    fn leave_if_idle(&self, supervisor: MutexGuard<Supervisor>) {
        // Held to the end, so that no client is greeted by a daemon that is leaving.
        let clients = self.clients.lock().expect("no panic");
        if self.until_idle && *clients == 0 && supervisor.entries.is_empty() {
            self.leave(supervisor, "with the last disk gone");
        }
    }

    /// The disks stay in their store, and their commands wait for the next daemon.
    fn leave(&self, mut supervisor: MutexGuard<Supervisor>, reason: &str) -> ! {
        log::info!(
            "leaving {reason}; {} disks are kept",
            supervisor.entries.len()
        );
        supervisor.stop_queues();
        self.lock.tidy_up();
        std::process::exit(0)
    }

    fn accept(self: Arc<Self>, listener: &UnixListener) {
        for stream in listener.incoming() {
            let daemon = self.clone();
            if let Err(error) = stream
                .map_err(Into::into)
                .and_then(|stream| spawn("client", move || daemon.attend(stream)))
            {
                log::warn!("cannot take a client: {error:#}");
                std::thread::sleep(Duration::from_millis(100));
            }
        }
    }

    fn attend(&self, stream: UnixStream) {
        let mut connection = Connection::new(stream);
        *self.clients.lock().expect("no panic") += 1;
        let greeted = connection.send(&Greeting {
            version: env!("CARGO_PKG_VERSION").to_owned(),
        });
        let asked = greeted.is_ok() && self.answer(&mut connection);
        *self.clients.lock().expect("no panic") -= 1;
        if self.until_idle {
            let supervisor = self.supervisor();
            // Another daemon that only looks whether we are here is not the client that we were started for.
            if asked {
                self.leave_if_idle(supervisor);
            } else {
                let _ = send_later(
                    supervisor.events.clone(),
                    FIRST_REQUEST_PATIENCE,
                    Event::Tick,
                );
            }
        }
    }
}
