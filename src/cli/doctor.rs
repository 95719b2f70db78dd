//! `doctor`: whether this machine can run disks, and what to do where it cannot. It changes nothing.

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::geteuid;
use serde::Serialize;

use super::connect::client;
use super::output::{print_json, print_lines};
use crate::api::{Error, ErrorKind, Instance, PROTOCOL, Request, Status, human_size};
use crate::host::{self, BUS_POLICY_FILE, can_load, entries, kernel_release, read_attribute};
use crate::vm;

const POLICY_FOLDERS: [&str; 2] = ["/etc/dbus-1/system.d", "/usr/share/dbus-1/system.d"];
const SYSTEM_BUS: &str = "/run/dbus/system_bus_socket";
const CAP_SYS_MODULE: u32 = 16;
const CAP_SYS_ADMIN: u32 = 21;
const CAP_MKNOD: u32 = 27;
const MORE_MODULES: &str = "install the kernel's extra modules (linux-modules-extra on Ubuntu), or boot a distribution's stock kernel";
/// Follows the remedy for a lack of root or of a module.
pub const USE_VM: &str = "; or add --vm to run or crash, or use 'tcmu-mem vm'";
/// The checks whose lack a virtual machine makes up for.
const CURED_BY_VM: [&str; 8] = [
    "permissions",
    "kernel",
    "target_core_user",
    "tcm_loop",
    "iscsi_target_mod",
    "ublk_drv",
    "nbd",
    "mounts",
];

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
    let loaded = Path::new("/sys/module").join(name).exists();
    let files = format!("/lib/modules/{}", kernel_release());
    let on_host = format!("run 'modprobe {name}' on the host");
    Check::ok(name, format!("available, for {purpose}"))
        .unless(
            loaded || !geteuid().is_root() || has(CAP_SYS_MODULE),
            lack,
            format!("not loaded, and root lacks CAP_SYS_MODULE; needed for {purpose}"),
            &on_host,
        )
        .unless(
            loaded || Path::new(&files).exists(),
            lack,
            format!("not loaded, and there is no {files}; needed for {purpose}"),
            format!("{on_host}, or mount /lib/modules in the container"),
        )
        .unless(
            can_load(name),
            lack,
            format!("missing, and needed for {purpose}"),
            MORE_MODULES,
        )
}

fn ublk() -> Check {
    // 1 leaves it to those with CAP_SYS_ADMIN, whom ublk needs anyway.
    let disabled = read_attribute("/proc/sys/kernel/io_uring_disabled").as_deref() == Some("2");
    let release = kernel_release();
    module("ublk_drv", "--via ublk", Outcome::Warning)
        .unless(
            !host::ublk_oopses(&release),
            Outcome::Warning,
            format!("--via ublk may oops {release} and hang, as it does 6.18.4, 6.18.5 and some 6.17 builds for Azure"),
            "use another transport or kernel",
        )
        .unless(
            !disabled,
            Outcome::Warning,
            "--via ublk needs io_uring, and kernel.io_uring_disabled is 2",
            "sysctl kernel.io_uring_disabled=1",
        )
        .unless(
            !geteuid().is_root() || io_uring::IoUring::new(1).is_ok(),
            Outcome::Warning,
            "--via ublk needs io_uring, which is refused here",
            "allow it in the container's seccomp profile",
        )
}

/// Takes a capability's number.
fn has(capability: u32) -> bool {
    let status = read_attribute("/proc/self/status").unwrap_or_default();
    status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok())
        .is_some_and(|capabilities| capabilities & 1 << capability != 0)
}

fn dev_is_the_kernels() -> bool {
    host::dev_is_devtmpfs().unwrap_or(false)
}

fn mounts(lack: Outcome) -> Check {
    let lacks =
        |path: &str, flags| !statvfs(path).is_ok_and(|mount| mount.flags().intersects(flags));
    let own_dev = !dev_is_the_kernels();
    let detail = if own_dev {
        "/sys is writable; /dev is not the kernel's, so 'create' makes its nodes"
    } else {
        "/sys is writable, and /dev is the kernel's"
    };
    Check::ok("mounts", detail)
        .unless(
            Path::new("/sys/class").exists() && lacks("/sys", FsFlags::ST_RDONLY),
            lack,
            "/sys is missing or read-only",
            "mount it read-write, as a privileged container has it",
        )
        .unless(
            lacks("/sys/kernel/config", FsFlags::ST_RDONLY),
            lack,
            "/sys/kernel/config is read-only",
            "mount it read-write",
        )
        .unless(
            !own_dev || lacks("/dev", FsFlags::ST_RDONLY | FsFlags::ST_NODEV),
            lack,
            "/dev is read-only or nodev, so new disks get no usable node",
            "mount the host's /dev in the container",
        )
}

fn kernel() -> Check {
    let release = kernel_release();
    let recent = host::kernel_version() >= (5, 19);
    Check::ok("kernel", &release).unless(
        recent,
        Outcome::Warning,
        format!("{release} lacks TCMU settings that 'create' uses"),
        "boot 6.1 or later",
    )
}

fn virtual_machine() -> Check {
    match vm::find_qemu() {
        Ok(_) if vm::has_kvm() => Check::ok("vm", "QEMU is there, with KVM"),
        Ok(_) => Check::ok("vm", "QEMU is there; with no KVM, its CPU is emulated"),
        Err(error) => Check::ok("vm", "").unless(
            false,
            Outcome::Warning,
            "there is no QEMU, which only 'vm' and --vm need",
            error.to_string(),
        ),
    }
}

/// Whether that is a refusal for lack of root or of a module. Root of a container gets the system's own words.
pub fn is_cured_by_vm(error: &Error) -> bool {
    let says = |words: &[&str]| words.iter().any(|word| error.message.contains(word));
    match error.kind {
        ErrorKind::PermissionDenied if says(&["run it with sudo"]) => true,
        ErrorKind::Unsupported if says(&["extra modules"]) => true,
        _ => {
            says(&[
                "cannot start the daemon",
                "/sys/",
                "configfs",
                "cannot mount",
            ]) && permissions().status == Outcome::Failed
        }
    }
}

fn permissions() -> Check {
    let whole_machine = read_attribute("/proc/self/uid_map")
        .is_none_or(|map| map.split_whitespace().eq(["0", "0", "4294967295"]));
    Check::ok("permissions", "root")
        .unless(
            geteuid().is_root(),
            Outcome::Warning,
            "not root, so only '--via nbd --listen' works",
            "for a block device, run it with sudo",
        )
        .unless(
            whole_machine,
            Outcome::Failed,
            "root of a user namespace only, which gets no block device",
            "start the container as the host's root",
        )
        .unless(
            has(CAP_SYS_ADMIN),
            Outcome::Failed,
            "root without CAP_SYS_ADMIN",
            "run the container privileged",
        )
        .unless(
            has(CAP_MKNOD) || dev_is_the_kernels(),
            Outcome::Failed,
            "root without CAP_MKNOD, and /dev is not the kernel's",
            "add that capability, or mount the host's /dev in the container",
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
    // What only a block device needs is no loss to a user who cannot have one.
    let lack = if geteuid().is_root() {
        Outcome::Failed
    } else {
        Outcome::Warning
    };
    let mut checks = [
        permissions(),
        kernel(),
        module("target_core_user", "every SCSI disk (TCMU)", lack),
        module("tcm_loop", "/dev/sdX", lack),
        module("iscsi_target_mod", "--via iscsi", Outcome::Warning),
        ublk(),
        module("nbd", "/dev/nbdN", Outcome::Warning),
        Check::ok("udev", "running").unless(
            host::udev_runs(),
            Outcome::Warning,
            "not running in this network namespace, so there are no wwn- links and no multipath",
            "start udev",
        ),
        bus(running),
        memory(running)?,
        daemon(&status),
        mounts(lack),
        virtual_machine(),
    ];
    for Check { check, remedy, .. } in &mut checks {
        if let Some(remedy) = remedy
            && CURED_BY_VM.contains(&check.as_str())
        {
            *remedy += USE_VM;
        }
    }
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
