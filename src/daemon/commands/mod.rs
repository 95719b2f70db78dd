//! From a client's request to the code that serves it.

pub mod create;
pub mod data;
pub mod faults;
pub mod log;
pub mod media;
pub mod paths;
pub mod port_groups;
mod power_cycle;
pub mod reports;

use std::sync::Arc;

use anyhow::{Context, Result};
use nix::sys::socket::{getsockopt, sockopt};
use serde_json::{Value, to_value};

use crate::api::{Connection, Place, Request};
use crate::daemon::disks::owners;
use crate::daemon::disks::prune;
use crate::daemon::disks::removal;
use crate::daemon::state::context::Daemon;
use crate::host::Process;

fn client_of(connection: &Connection) -> Result<Process> {
    let credentials = getsockopt(connection.socket(), sockopt::PeerCredentials)?;
    Process::with_pid(credentials.pid())
        .context("the daemon cannot see this process; run both in one pid namespace")
}

/// Replies unless it fails. The request is valid.
pub fn serve(daemon: &Arc<Daemon>, connection: &mut Connection, request: Request) -> Result<()> {
    if getsockopt(connection.socket(), sockopt::PeerCredentials)?.uid()
        != nix::unistd::geteuid().as_raw()
    {
        return Err(daemon.instance.not_yours().into());
    }
    let id = connection.disk_id.take();
    let entry = |name: &str| daemon.registry.get_if(name, id.as_deref())?.finished();
    let disk = |name: &str| entry(name).map(|entry| entry.disk.clone());
    let done = |()| Value::Null;
    let reply = match request {
        Request::Create(mut spec) => {
            spec.suit_folder();
            create::create(daemon, connection, &spec, client_of(connection)?)?;
            prune::reclaim_in_background(daemon);
            return Ok(());
        }
        Request::Save(what) => {
            return data::save(connection, disk(&what.name)?, what.tag.as_deref(), false);
        }
        Request::SaveFromPool(what) => {
            return data::save(connection, disk(&what.name)?, what.tag.as_deref(), true);
        }
        Request::Export(what) => {
            return data::export(connection, disk(&what.name)?, what.tag.as_deref());
        }
        Request::Trace { name, duration } => {
            return data::trace(connection, &*entry(&name)?, duration);
        }
        Request::Status => to_value(reports::status(daemon))?,
        Request::List => to_value(reports::list(daemon))?,
        Request::Stats { name } => to_value(reports::stats(daemon, name.as_deref())?)?,
        Request::Attach { name, transport } => to_value(paths::attach(
            daemon,
            connection,
            &*entry(&name)?,
            &transport,
            &[Place::ALONE],
        )?)?,
        Request::Detach { name, device } => {
            paths::detach(&*entry(&name)?, device.as_deref()).map(done)?
        }
        Request::Path {
            name,
            device,
            state,
        } => paths::set_state(connection, &entry(&name)?, &device, state).map(done)?,
        Request::Resize { name, size } => {
            paths::resize(connection, &entry(&name)?, size).map(done)?
        }
        Request::Delete { what, force } => removal::delete(
            daemon,
            &what,
            (id.as_deref(), client_of(connection).ok()),
            force,
        )
        .map(done)?,
        Request::DeleteOwned => {
            owners::remove_disks_of(daemon, client_of(connection)?).map(done)?
        }
        Request::GrantOwned { uid } => {
            owners::grant(daemon, client_of(connection)?, uid).map(done)?
        }
        Request::KeepOwned => owners::disown(daemon, client_of(connection)?).map(done)?,
        Request::Snapshot { name, tag } => disk(&name)?.snapshot(&tag).map(done)?,
        Request::Log { name } => return Ok(connection.reply(Ok(disk(&name)?.log()?))?),
        Request::OfLog(request) => return log::serve(daemon, connection, request),
        Request::RestartLog { name } => disk(&name)?.restart_log().map(done)?,
        Request::Mark { name, text } => disk(&name)?.mark(text).map(done)?,
        Request::Replay {
            source,
            name,
            point,
        } => format!("{:x}", disk(&source)?.replay_onto(&*disk(&name)?, &point)?).into(),
        Request::Diff { one, other } => {
            return Ok(connection.reply(Ok(reports::diff(daemon, &one, &other)?))?);
        }
        Request::Rollback { name, tag } => {
            let client = client_of(connection).ok();
            data::rollback(connection, &entry(&name)?, &tag, client).map(done)?
        }
        Request::FaultAdd { name, rule } => faults::add(connection, &*entry(&name)?, rule)?.into(),
        Request::Throttle { name, change } => {
            to_value(faults::throttle(&*entry(&name)?, &change)?)?
        }
        Request::FaultList { name } => to_value(disk(&name)?.report_faults())?,
        Request::FaultClear { name, id } => faults::clear(&*entry(&name)?, id).map(done)?,
        Request::PowerCut { name, cut } => disk(&name)?.power_cut(cut).map(done)?,
        Request::PowerOn { name, force } => {
            let client = client_of(connection).ok();
            data::power_on(connection, &entry(&name)?, force, client).map(done)?
        }
        Request::PowerCycle { disks, how } => {
            let entries = disks
                .iter()
                .map(|(name, id)| daemon.registry.get_if(name, id.as_deref())?.finished());
            let (entries, client) = (entries.collect::<Result<_, _>>()?, client_of(connection)?);
            power_cycle::power_cycle(connection, entries, how, client).map(done)?
        }
        Request::Eject { name, force } => {
            media::eject(connection, &*entry(&name)?, force).map(done)?
        }
        Request::Insert { name, image } => {
            let loader = image.then(|| client_of(connection)).transpose()?;
            media::insert(daemon, connection, &*entry(&name)?, loader).map(done)?
        }
        Request::Health { name, change } => to_value(disk(&name)?.change_health(change)?)?,
    };
    Ok(connection.reply(Ok(reply))?)
}
