//! The daemon's start and its main loop, which leaves to other threads whatever may wait for a disk's I/O.

pub mod bus;
pub mod clients;
pub mod recovery;
pub mod sleep;

use std::io::Write;

use std::sync::Arc;
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use anyhow::Result;
use nix::sys::signal::{SigSet, Signal};

use self::clients::Clients;
use crate::api::{Instance, Settings, human_size, human_sizes, one_line, refuse, require};
use crate::daemon::disks::adoption;
use crate::daemon::disks::links;
use crate::daemon::disks::owners;
use crate::daemon::disks::prune;
use crate::daemon::disks::removal;
use crate::daemon::state::context::{Daemon, is_root};
use crate::daemon::state::events::{Event, Events, spawn};
use crate::host::runtime::{self, Lock};
use crate::host::{self, lio};
use crate::transport::tcmu::Pace;

/// How long a silent bus may put off the daemon's readiness.
const BUS_TIMEOUT: Duration = Duration::from_secs(10);

fn start_logging() {
    // The journal adds its own time.
    let journal =
        std::env::var_os("JOURNAL_STREAM").is_some() && std::env::var_os("NOTIFY_SOCKET").is_some();
    env_logger::Builder::from_env(env_logger::Env::default().default_filter_or("tcmu_mem=info"))
        .format(move |out, metadata| {
            let time = if journal {
                String::new()
            } else {
                format!("{} ", out.timestamp_millis())
            };
            writeln!(
                out,
                "{time}{} {}",
                metadata.level(),
                one_line(&metadata.args().to_string())
            )
        })
        .init();
}

fn memory_limit(asked: Option<u64>) -> Result<u64> {
    let memory = host::total_memory()?;
    let limit = asked.unwrap_or(memory / 2);
    let (asked, most) = human_sizes(limit, memory);
    require!(
        limit <= memory,
        Invalid,
        "a limit of {asked} is more than this machine's {most} of memory; lower `limit`"
    );
    Ok(limit)
}

pub fn serve(settings: &Settings) -> Result<()> {
    start_logging();
    let instance = Instance::from_environment()?;
    let limit = memory_limit(settings.limit)?;
    // Disks that never needed TCMU must come back without it.
    if is_root()
        && !settings.tcmu_optional
        && !settings.until_idle
        && host::entries(instance.store()).is_empty()
    {
        lio::prepare()?;
    }
    let signals = SigSet::from_iter([Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    signals.thread_block()?;
    // Past `ulimit -f` one request then fails, and not the daemon.
    SigSet::from(Signal::SIGXFSZ).thread_block()?;
    let _namespace = host::hold_mount_namespace();
    let lock = match Lock::take(&instance)? {
        Some(lock) => lock,
        None if settings.until_idle => return Ok(()),
        None => refuse!(
            AlreadyExists,
            "a daemon is already running{}; use that one, or stop it first",
            instance.pid_note()
        ),
    };
    // Clients wait in its backlog until the disks are back.
    let listener = lock.listen()?;
    runtime::harden();

    let (sender, events) = channel();
    let pace = Pace {
        poll: settings.poll,
        batch: settings.batch.into(),
    };
    let daemon = Arc::new(recovery::resume(
        &instance,
        limit,
        Some(pace),
        Events(sender),
    )?);
    let clients = Clients::new(daemon.clone(), lock, settings.until_idle)?;
    let (leaving, served) = (clients.clone(), daemon.clone());
    spawn("signals", move || {
        if let Ok(signal) = signals.wait() {
            // No daemon follows, and the kernel's last flush of each disk would wait for one.
            if host::init::is_shutting_down() {
                removal::remove_by_force(&served, &served.registry.all())
                    .unwrap_or_else(|error| log::error!("{error:#}"));
            }
            leaving.leave(&format!("on {signal}"));
        }
    })?;
    if is_root() {
        links::follow_devices(daemon.clone())?;
        sleep::follow(daemon.clone())?;
    }
    // targetcli's disks belong to the instance that root gets without asking.
    let wants_the_bus = is_root() && instance.is_roots_default();
    if !settings.until_idle {
        prune::reclaim_in_background(&daemon);
    }
    if wants_the_bus && !settings.until_idle {
        let _ = bus::start(daemon.clone())?.recv_timeout(BUS_TIMEOUT);
    }
    clients.accept(listener)?;
    let watching = clients.clone();
    spawn("folder", move || watching.follow_folder())?;
    log::info!(
        "ready, with {} disks and a limit of {}",
        daemon.registry.count(),
        human_size(limit)
    );
    let _ = sd_notify::notify(false, &[sd_notify::NotifyState::Ready]);
    follow_events(
        &daemon,
        &clients,
        &events,
        wants_the_bus && settings.until_idle,
    );
    Ok(())
}

fn follow_events(
    daemon: &Arc<Daemon>,
    clients: &Clients,
    events: &Receiver<Event>,
    mut has_to_join_bus: bool,
) {
    for event in events {
        let handled = match event {
            Event::Kernel(event) => {
                adoption::follow_kernel(daemon, event);
                Ok(())
            }
            Event::BackstoreGone => {
                adoption::with_deleted_backstores(daemon).try_for_each(|entry| {
                    in_background(daemon, move |daemon| {
                        adoption::lose_deleted_backstore(daemon, &entry)
                    })
                })
            }
            Event::OwnerGone(owner) => {
                in_background(daemon, move |daemon| owners::remove_disks_of(daemon, owner))
            }
            Event::Expired(id) => in_background(daemon, move |daemon| {
                removal::remove_by_force(daemon, daemon.registry.with_id(&id).as_slice())
            }),
            Event::Progress => {
                clients.leave_if_idle();
                // A daemon that a command has started leaves the bus until the command waits for udev anyway.
                if !std::mem::take(&mut has_to_join_bus) {
                    Ok(())
                } else {
                    bus::start(daemon.clone()).map(drop)
                }
            }
        };
        handled.unwrap_or_else(|error| log::error!("{error:#}"));
    }
}

/// For work that takes a disk's lock.
fn in_background(
    daemon: &Arc<Daemon>,
    work: impl FnOnce(&Daemon) -> Result<()> + Send + 'static,
) -> Result<()> {
    let daemon = daemon.clone();
    spawn("removal", move || {
        work(&daemon).unwrap_or_else(|error| log::error!("{error:#}"));
        daemon.events.send(Event::Progress);
    })
}
