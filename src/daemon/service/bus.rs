//! Making `user:mem` appear in targetcli, alone or beside tcmu-runner.
//!
//! targetcli asks one bus name for all handlers. We own it while tcmu-runner is away, hand it over as
//! soon as tcmu-runner asks for it, and are then one of the handlers that tcmu-runner lists.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use zbus::address::transport::{Transport, UnixSocket};
use zbus::blocking::fdo::{DBusProxy, MonitoringProxy};
use zbus::blocking::{Connection, MessageIterator, connection::Builder};
use zbus::fdo::{ObjectManager, RequestNameFlags};
use zbus::names::{OwnedUniqueName, WellKnownName};
use zbus::{Address, MatchRule, interface};

use crate::api::{CFGSTRING_HELP, Options, SUBTYPE};
use crate::daemon::disks::adoption;
use crate::daemon::disks::loading::ReadImage;
use crate::daemon::state::context::Daemon;
use crate::daemon::state::events::spawn;
use crate::host::Helper;

const SERVICE: WellKnownName = WellKnownName::from_static_str_unchecked("org.kernel.TCMUService1");
const SERVICE_PATH: &str = "/org/kernel/TCMUService1";
const MANAGER: &str = "org.kernel.TCMUService1.HandlerManager1";
const MANAGER_PATH: &str = "/org/kernel/TCMUService1/HandlerManager1";
const CALL_TIMEOUT: Duration = Duration::from_secs(20);
/// How often, and how far apart, a bus that has gone away is tried again.
const RECONNECTIONS: (u32, Duration) = (30, Duration::from_secs(2));

struct Handler(Arc<Daemon>);

#[interface(name = "org.kernel.TCMUService1")]
impl Handler {
    #[zbus(property)]
    fn config_desc(&self) -> &str {
        CFGSTRING_HELP
    }

    /// The text is what targetcli shows its user.
    #[zbus(out_args("is_valid", "message"))]
    fn check_config(&self, config: &str) -> (bool, String) {
        match self.check(
            config
                .strip_prefix(SUBTYPE)
                .and_then(|rest| rest.strip_prefix('/'))
                .unwrap_or(config),
        ) {
            Ok(()) => (true, "OK".to_owned()),
            Err(error) => (false, format!("{error:#}")),
        }
    }
}

impl Handler {
    fn check(&self, cfgstring: &str) -> Result<()> {
        let options = Options::from_cfgstring(cfgstring)?;
        if let Some(path) = options.from {
            ReadImage {
                path,
                options: options.image,
                only_check: true,
            }
            .run()
            .context("bad value for \"from\"")?;
        }
        self.0.registry.check_room()?;
        adoption::follow_tcmu(&self.0)?;
        // A backstore is about to be made, and tcmu-runner would veto it.
        Ok(uio::netlink::turn_replies_off()?)
    }
}

/// Joins the bus. The receiver hears once targetcli can see us, or once it is clear that it cannot.
pub fn start(daemon: Arc<Daemon>) -> Result<Receiver<()>> {
    let (settled, receiver) = channel();
    spawn("bus", move || {
        let mut attempts_left = 0;
        loop {
            let mut worked = false;
            let Err(error) = attend(&daemon, &settled, &mut worked);
            let problem = format!("{error:#}");
            if daemon.bus_problem.lock().replace(problem.clone()).is_none() {
                log::warn!(
                    "targetcli will not show user:mem, but every tcmu-mem command works: {problem}; see 'tcmu-mem doctor'"
                );
            }
            let _ = settled.send(());
            attempts_left = if worked {
                RECONNECTIONS.0
            } else {
                attempts_left
            };
            let Some(left) = attempts_left.checked_sub(1) else {
                return;
            };
            attempts_left = left;
            std::thread::sleep(RECONNECTIONS.1);
        }
    })?;
    Ok(receiver)
}

/// zbus would open the socket in a pool whose threads then wake twice a second for ever.
fn system_bus() -> Result<Builder<'static>> {
    let address = Address::system()?;
    if let Transport::Unix(unix) = address.transport()
        && let UnixSocket::File(path) = unix.path()
    {
        return Ok(Builder::async_io_unix_stream(UnixStream::connect(path)?));
    }
    Ok(Builder::address(address)?)
}

fn attend(
    daemon: &Arc<Daemon>,
    settled: &Sender<()>,
    worked: &mut bool,
) -> Result<std::convert::Infallible> {
    let requests = watch_the_name()?;
    let connection = system_bus()?
        .method_timeout(CALL_TIMEOUT)
        .serve_at(format!("{SERVICE_PATH}/{SUBTYPE}"), Handler(daemon.clone()))?
        .serve_at(SERVICE_PATH, ObjectManager)?
        .build()?;
    // The object that tcmu-runner calls lies beneath our manager, which would list it as a second handler.
    let for_runner = system_bus()?
        .serve_at(format!("{MANAGER_PATH}/{SUBTYPE}"), Handler(daemon.clone()))?
        .build()?;
    let mut seat = Seat {
        bus: DBusProxy::new(&connection)?,
        connection: &connection,
        registered_with: None,
    };
    let name = format!("{MANAGER}.{SUBTYPE}");
    match for_runner.request_name_with_flags(name, RequestNameFlags::DoNotQueue.into()) {
        Ok(_) => daemon.tcmu.lock().adopts = true,
        Err(zbus::Error::NameTaken) => {
            // The owner may leave, so it is worth trying again.
            (daemon.tcmu.lock().adopts, *worked) = (false, true);
            bail!("another instance's daemon serves user:mem");
        }
        Err(error) => return Err(error).context("the bus policy is missing"),
    }
    adoption::catch_up(daemon);
    // While we owned the name the bus would never start tcmu-runner, and targetcli would lose its handlers.
    if seat
        .bus
        .list_activatable_names()?
        .iter()
        .any(|name| *name == SERVICE.as_str())
        && let Err(error) = seat.bus.start_service_by_name(SERVICE, 0)
    {
        log::info!("tcmu-runner is installed but does not start: {error}");
    }
    let mut settle = || {
        let problem = seat.settle().err().map(|error| format!("{error:#}"));
        problem
            .iter()
            .for_each(|problem| log::warn!("targetcli may not show user:mem: {problem}"));
        *daemon.bus_problem.lock() = problem;
    };
    settle();
    *worked = true;
    let _ = settled.send(());
    requests.map_while(Result::ok).for_each(|_| settle());
    Err(anyhow!("the system bus has gone away"))
}

/// No signal tells an owner that someone has queued behind it, so a second connection watches for the request.
fn watch_the_name() -> Result<MessageIterator> {
    let monitor = system_bus()
        .and_then(|bus| Ok(bus.build()?))
        .context("there is no system bus")?;
    let about_the_name = |member| {
        anyhow::Ok(
            MatchRule::builder()
                .member(member)?
                .arg(0, SERVICE.to_string())?
                .build(),
        )
    };
    let rules = [
        about_the_name("RequestName")?,
        about_the_name("NameOwnerChanged")?,
    ];
    let messages = MessageIterator::from(&monitor);
    MonitoringProxy::new(&monitor)?.become_monitor(&rules, 0)?;
    Ok(messages)
}

struct Seat<'a> {
    connection: &'a Connection,
    bus: DBusProxy<'a>,
    registered_with: Option<OwnedUniqueName>,
}

impl Seat<'_> {
    /// Does what the name's present owner calls for. Each change that this makes brings us here again.
    fn settle(&mut self) -> Result<()> {
        let queue = self.bus.list_queued_owners(SERVICE).unwrap_or_default();
        let ours = self.connection.unique_name();
        match &queue[..] {
            [] => {
                // A tcmu-runner that has died leaves the kernel waiting for its answers.
                let _ =
                    uio::netlink::turn_replies_off().and_then(|()| uio::netlink::release_waiters());
                self.bus
                    .request_name(SERVICE, RequestNameFlags::DoNotQueue.into())
                    .context("the bus policy is missing")?;
            }
            [owner] if Some(owner) == ours => {}
            [owner, ..] if Some(owner) == ours => {
                self.bus.release_name(SERVICE).map(|_reply| ())?
            }
            [owner, ..] if Some(owner) == self.registered_with.as_ref() => {}
            [owner, ..] => {
                let _ = uio::netlink::turn_replies_off();
                let arguments = (SUBTYPE, CFGSTRING_HELP);
                let reply = self.connection.call_method(
                    Some(owner.as_str()),
                    MANAGER_PATH,
                    Some(MANAGER),
                    "RegisterHandler",
                    &arguments,
                );
                let (accepted, message): (bool, String) = reply
                    .context("tcmu-runner does not register us")?
                    .body()
                    .deserialize()?;
                anyhow::ensure!(accepted, "tcmu-runner does not register us: {message}");
                self.registered_with = Some(owner.clone());
                log::info!(
                    "registered with tcmu-runner; its own failures to open a backstore now show only in its log"
                );
            }
        }
        Ok(())
    }
}
