//! `doctor`: whether this machine can run disks, and what to do where it cannot. It changes nothing.

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use serde::Serialize;

use super::connect::client;
use super::output::{print_json, print_lines};
use crate::api::{Instance, PROTOCOL, Request, Status, human_size};
use crate::host::{self, BUS_POLICY_FILE, can_load, entries, read_attribute};

const POLICY_FOLDERS: [&str; 2] = ["/etc/dbus-1/system.d", "/usr/share/dbus-1/system.d"];
const SYSTEM_BUS: &str = "/run/dbus/system_bus_socket";
const MORE_MODULES: &str = "install the kernel's extra modules (linux-modules-extra on Ubuntu), or boot a distribution's stock kernel";

#[derive(Debug, Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Outcome {
    Ok,
    /// Something optional will not work.
    Warning,
    Failed,
}

#[derive(Serialize)]
struct Check {
    check: String,
    status: Outcome,
    detail: String,
    remedy: Option<String>,
}

impl Check {
    fn ok(check: &str, detail: impl Into<String>) -> Check {
        Check {
            check: check.to_owned(),
            status: Outcome::Ok,
            detail: detail.into(),
            remedy: None,
        }
    }

    /// Turns it into a complaint unless `holds`.
    fn unless(
        self,
        holds: bool,
        status: Outcome,
        detail: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Check {
        if holds || self.status != Outcome::Ok {
            self
        } else {
            Check {
                status,
                detail: detail.into(),
                remedy: Some(remedy.into()),
                ..self
            }
        }
    }
}

fn module(name: &str, purpose: &str, lack: Outcome) -> Check {
    Check::ok(name, format!("available, for {purpose}")).unless(
        can_load(name),
        lack,
        format!("missing, and needed for {purpose}"),
        MORE_MODULES,
    )
}

fn kernel() -> Check {
    let release = read_attribute("/proc/sys/kernel/osrelease").unwrap_or_default();
    let recent = host::kernel_version() >= (5, 19);
    Check::ok("kernel", &release).unless(
        recent,
        Outcome::Warning,
        format!("{release} lacks TCMU settings that 'create' uses"),
        "boot 6.1 or later",
    )
}

fn permissions() -> Check {
    const CAP_SYS_ADMIN: u64 = 1 << 21;
    let status = read_attribute("/proc/self/status").unwrap_or_default();
    let capabilities = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok())
        .unwrap_or(0);
    Check::ok("permissions", "root")
        .unless(
            nix::unistd::geteuid().is_root(),
            Outcome::Failed,
            "not root",
            "run it with sudo",
        )
        .unless(
            capabilities & CAP_SYS_ADMIN != 0,
            Outcome::Failed,
            "root without CAP_SYS_ADMIN",
            "run the container privileged",
        )
}

fn bus(daemon: Option<&Status>) -> Check {
    let allows_us = |path: &Path| {
        read_attribute(path).is_some_and(|policy| policy.contains("\"org.kernel.TCMUService1\""))
    };
    let has_policy = POLICY_FOLDERS
        .iter()
        .flat_map(entries)
        .any(|path| allows_us(&path));
    let hidden = "so targetcli cannot show user:mem; tcmu-mem's own commands are not affected";
    let install = format!(
        "tcmu-mem doctor --bus-policy | sudo tee {}/{BUS_POLICY_FILE}, then restart the daemon",
        POLICY_FOLDERS[0]
    );
    let problem = daemon.and_then(|daemon| daemon.bus_problem.as_deref());
    Check::ok("bus", "targetcli can show user:mem while a daemon runs")
        .unless(
            Path::new(SYSTEM_BUS).exists(),
            Outcome::Warning,
            format!("there is no system bus, {hidden}"),
            "install and start dbus",
        )
        .unless(
            has_policy,
            Outcome::Warning,
            format!("the bus policy is missing, {hidden}"),
            install,
        )
        .unless(
            problem.is_none(),
            Outcome::Warning,
            format!("{}, {hidden}", problem.unwrap_or("")),
            "restart the daemon; its disks only pause",
        )
}

fn memory(daemon: Option<&Status>) -> Result<Check> {
    let meminfo = read_attribute("/proc/meminfo").unwrap_or_default();
    let kibibytes = meminfo.lines().find_map(|line| {
        line.strip_prefix("MemAvailable:")?
            .split_whitespace()
            .next()?
            .parse::<u64>()
            .ok()
    });
    let available = kibibytes.unwrap_or(0) * 1024;
    let (used, limit) = daemon.map_or((0, host::total_memory()? / 2), |daemon| {
        (daemon.used, daemon.limit)
    });
    let detail = format!(
        "disks hold {} of a limit of {}; the machine has {} available",
        human_size(used),
        human_size(limit),
        human_size(available)
    );
    Ok(Check::ok("memory", &detail)
        .unless(
            used < limit - limit / 20,
            Outcome::Warning,
            &detail,
            "discard or delete something, or restart the daemon with a higher --limit",
        )
        .unless(
            limit.saturating_sub(used) <= available,
            Outcome::Warning,
            &detail,
            "free some memory, or start the daemon with a lower --limit",
        ))
}

fn daemon(status: &Result<Option<(Status, u32)>>) -> Check {
    let waiting =
        Instance::from_environment().is_ok_and(|instance| !entries(instance.store()).is_empty());
    match status {
        Ok(Some((daemon, protocol))) => Check::ok(
            "daemon",
            format!("pid {}, with {} disks", daemon.pid, daemon.disks),
        )
        .unless(
            daemon.version == env!("CARGO_PKG_VERSION") && *protocol == PROTOCOL,
            Outcome::Warning,
            format!(
                "it is of another release: {}, protocol {protocol}",
                daemon.version
            ),
            "restart it; its disks only pause",
        ),
        Ok(None) => Check::ok("daemon", "not running; 'create' and 'run' start one").unless(
            !waiting,
            Outcome::Failed,
            "not running, and disks wait for it",
            "start it with 'tcmu-mem serve'",
        ),
        Err(error) => Check::ok("daemon", "").unless(
            false,
            Outcome::Failed,
            format!("{error:#}"),
            "deal with that, and run doctor again",
        ),
    }
}

pub fn examine(json: bool) -> Result<ExitCode> {
    let status = client().and_then(|client| {
        let ask = |mut daemon: crate::api::Connection| {
            Ok((daemon.ask::<Status>(&Request::Status)?, daemon.protocol()))
        };
        client.try_connect()?.map(ask).transpose()
    });
    let running = status
        .as_ref()
        .ok()
        .and_then(Option::as_ref)
        .map(|(status, _)| status);
    let checks = [
        permissions(),
        kernel(),
        module(
            "target_core_user",
            "every SCSI disk (TCMU)",
            Outcome::Failed,
        ),
        module("tcm_loop", "/dev/sdX", Outcome::Failed),
        module("iscsi_target_mod", "--via iscsi", Outcome::Warning),
        module("ublk_drv", "--via ublk", Outcome::Warning),
        module("nbd", "/dev/nbdN", Outcome::Warning),
        Check::ok("udev", "running").unless(
            host::udev_runs(),
            Outcome::Warning,
            "not running, so there are no wwn- links and no multipath",
            "start udev",
        ),
        bus(running),
        memory(running)?,
        daemon(&status),
    ];
    if json {
        print_json(&checks)?;
    } else {
        print_lines(checks.iter().map(
            |Check {
                 check,
                 status,
                 detail,
                 remedy,
             }| {
                let remedy = remedy
                    .as_ref()
                    .map(|remedy| format!("\n{:9}remedy: {remedy}", ""))
                    .unwrap_or_default();
                format!(
                    "{:8} {check}: {detail}{remedy}",
                    format!("{status:?}").to_lowercase()
                )
            },
        ))?;
    }
    Ok(
        if checks.iter().any(|check| check.status == Outcome::Failed) {
            ExitCode::FAILURE
        } else {
            ExitCode::SUCCESS
        },
    )
}
