//! From a client's request to the code that serves it.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use anyhow::{Context, Result, ensure};
use nix::sys::socket::{getsockopt, sockopt};
use serde_json::{Value, to_value};

use super::Daemon;
use crate::config::parse_name;
use crate::control::{Connection, Hangup, Request, Status};
use crate::disk::Disk;
use crate::fault::{COUNTERS, Rule};
use crate::frontend::tcmu::timeout_of;
use crate::host::Process;

fn client_of(connection: &Connection) -> Result<Process> {
    let credentials = getsockopt(connection.socket(), sockopt::PeerCredentials)?;
    Process::with_pid(credentials.pid())
        .context("the daemon cannot see this process; run both in one pid namespace")
}

impl Daemon {
    /// Returns whether the client asked anything.
    pub(super) fn answer(&self, connection: &mut Connection) -> bool {
        let outcome = match connection.receive() {
            Err(error) if error.is::<Hangup>() => return false,
            request => request.and_then(|request| self.serve_request(connection, request)),
        };
        if outcome.is_err() {
            let _ = connection.reply(&outcome);
        }
        self.join_bus();
        true
    }

    fn disk(&self, name: &str) -> Result<Arc<Disk>> {
        self.supervisor().disk(name)
    }

    fn serve_request(&self, connection: &mut Connection, request: Request) -> Result<()> {
        ensure!(
            getsockopt(connection.socket(), sockopt::PeerCredentials)?.uid() == 0,
            "this needs root; run it with sudo"
        );
        let done = |()| Value::Null;
        let reply = match request {
            Request::Create(new) => return self.create(connection, &new, client_of(connection)?),
            Request::Save(what) => return self.save(connection, &what),
            Request::Trace { name, duration } => return self.trace(connection, &name, duration),
            Request::Status => to_value(self.status())?,
            Request::List => to_value(self.supervisor().list())?,
            Request::Stats { name } => to_value(self.supervisor().stats(name.as_deref())?)?,
            Request::Attach { name, way } => to_value(self.attach(&self.disk(&name)?, &way, 1)?)?,
            Request::Detach { name, device } => self.detach(&name, device.as_deref()).map(done)?,
            Request::Resize { name, size } => self.resize(&name, size).map(done)?,
            Request::Delete { what, force } => self.supervisor().delete(&what, force).map(done)?,
            Request::DeleteOwned => self
                .supervisor()
                .remove_owned(client_of(connection)?)
                .map(done)?,
            Request::Snapshot { name, tag } => {
                self.disk(&name)?.snapshot(&parse_name(&tag)?).map(done)?
            }
            Request::Rollback { name, tag } => self.rollback(&name, &tag).map(done)?,
            Request::FaultAdd { name, rule } => self.add_fault(&name, rule)?.into(),
            Request::FaultList { name } => {
                let disk = self.disk(&name)?;
                let state = disk.state();
                to_value(state.record.faults.report(state.volume.counters()))?
            }
            Request::FaultClear { name, id } => self.clear_faults(&name, id).map(done)?,
            Request::PowerCut { name, cut } => self.disk(&name)?.power_cut(cut).map(done)?,
            Request::PowerOn { name, force } => self.power_on(&name, force).map(done)?,
        };
        connection.reply(&Ok(reply))
    }

    pub(super) fn add_fault(&self, name: &str, rule: Rule) -> Result<u64> {
        let supervisor = self.supervisor();
        let entry = supervisor.entry(name)?;
        // targetcli may have changed it since the disk was made.
        if let Some(timeout) = entry.backstore.as_ref().map(timeout_of) {
            entry
                .disk
                .change(|state| state.record.timeout_seconds = timeout.as_secs() as u32);
        }
        // The paths hear first: changing a device's timeout waits for whatever the rule would hold by then.
        let mut future = entry.disk.state().record.clone();
        if future
            .faults
            .add(rule.clone(), &[const { AtomicU64::new(0) }; COUNTERS])
            .is_ok()
        {
            entry
                .direct_paths()
                .for_each(|path| path.follow_faults(&future));
        }
        entry
            .disk
            .add_fault(rule)
            .inspect_err(|_| entry.follow_faults())
    }

    fn clear_faults(&self, name: &str, id: Option<u64>) -> Result<()> {
        let supervisor = self.supervisor();
        let entry = supervisor.entry(name)?;
        entry.disk.clear_faults(id).map(|()| entry.follow_faults())
    }

    fn status(&self) -> Status {
        let supervisor = self.supervisor();
        Status {
            pid: std::process::id(),
            version: env!("CARGO_PKG_VERSION").to_owned(),
            disks: supervisor.entries.len(),
            used: supervisor.store.budget.used_bytes(),
            limit: supervisor.store.budget.limit_bytes(),
            bus_problem: self.bus_problem.lock().expect("no panic").clone(),
        }
    }
}
