//! A user of this machine.

use std::path::PathBuf;
use std::process::Stdio;

use anyhow::Result;
use nix::unistd::{Gid, Uid};

use crate::api::refuse;
use crate::host::modules::system_tool;

pub struct Account {
    pub name: String,
    pub uid: Uid,
    pub gid: Gid,
    pub groups: Vec<Gid>,
    pub home: PathBuf,
}

/// A static program cannot load the C library's name services, so the machine's own tools are asked.
fn output_of(tool: &str, arguments: &[&str]) -> Option<String> {
    let mut command = system_tool(tool);
    let output = command.args(arguments).stdout(Stdio::piped()).output();
    let output = output.ok().filter(|output| output.status.success())?;
    String::from_utf8(output.stdout).ok()
}

impl Account {
    /// By name or uid. A uid needs no entry in the user database, as in a container.
    pub fn find(user: &str) -> Result<Account> {
        let entry = output_of("getent", &["passwd", "--", user]);
        if let Some(account) = entry.as_deref().and_then(Account::from_entry) {
            return Ok(account);
        }
        match user.parse() {
            Ok(id) if id != u32::MAX => Ok(Account {
                name: user.to_owned(),
                uid: Uid::from_raw(id),
                gid: Gid::from_raw(id),
                groups: Vec::new(),
                home: "/".into(),
            }),
            _ => refuse!(
                NotFound,
                "there is no user named {user:?}; give a name that 'getent passwd' knows, or a uid"
            ),
        }
    }

    fn from_entry(line: &str) -> Option<Account> {
        let [name, _, uid, gid, _, home, ..] = line.split(':').collect::<Vec<_>>()[..] else {
            return None;
        };
        let groups = output_of("id", &["-G", "--", name]).unwrap_or_default();
        Some(Account {
            name: name.to_owned(),
            uid: Uid::from_raw(uid.parse().ok()?),
            gid: Gid::from_raw(gid.parse().ok()?),
            groups: groups
                .split_whitespace()
                .filter_map(|gid| gid.parse().ok().map(Gid::from_raw))
                .collect(),
            home: home.into(),
        })
    }
}
