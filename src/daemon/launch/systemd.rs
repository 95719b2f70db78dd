//! Having systemd run the daemon, in a transient unit for each instance.

use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};

use super::{PAUSE, SERVE, logged_error, open_log};
use crate::api::{INSTANCE_VARIABLE, Instance};
use crate::host::{init, runtime, system_tool};

/// How long systemd gets to bring a daemon up.
const TIMEOUT: Duration = Duration::from_secs(15);
/// `dist/tcmu-mem.service` gives the reasons.
const PROPERTIES: [&str; 8] = [
    "Type=exec",
    "DefaultDependencies=no",
    "IgnoreOnIsolate=yes",
    "Restart=on-failure",
    "StartLimitIntervalSec=60",
    "StartLimitBurst=30",
    "KillMode=process",
    "StandardOutput=null",
];
const PASSED_ON: [&str; 3] = ["PATH", "RUST_LOG", "DBUS_SYSTEM_BUS_ADDRESS"];

/// True if the package's unit was restarting, and is back. A daemon of ours would have kept it out.
pub fn await_packaged_unit(instance: &Instance) -> bool {
    let began = Instant::now();
    while instance.is_roots_default()
        && Path::new("/run/systemd/units/invocation:tcmu-mem.service").is_symlink()
        && began.elapsed() < TIMEOUT
    {
        if UnixStream::connect(instance.socket()).is_ok() {
            return true;
        }
        std::thread::sleep(PAUSE);
    }
    false
}

fn assignment(name: &str, value: impl Into<OsString>) -> OsString {
    OsString::from_iter([name.into(), "=".into(), value.into()])
}

/// False if there is no systemd, or it cannot run this program.
pub fn start(instance: &Instance, program: &Path) -> Result<bool> {
    if !Path::new("/run/systemd/system").is_dir() || init::require_same_file(program).is_err() {
        return Ok(false);
    }
    let folder = instance.folder().metadata()?;
    let unit = format!("tcmu-mem-{}-{}.service", folder.dev(), folder.ino());
    let stop = || drop(system_tool("systemctl").args(["stop", &unit]).status());
    let log = instance.log();
    let offset = open_log(&log)?.metadata()?.len();

    let mut command = system_tool("systemd-run");
    command
        .env("LC_ALL", "C")
        .args(["--quiet", "--collect", "--unit", &unit])
        .arg(format!(
            "--description=SCSI disks in RAM ({:?})",
            instance.folder()
        ))
        .args(PROPERTIES.map(|property| format!("--property={property}")))
        .arg(OsString::from_iter([
            "--property=StandardError=append:".as_ref(),
            log.as_os_str(),
        ]));
    let passed_on = PASSED_ON
        .iter()
        .filter_map(|name| Some(assignment(name, std::env::var_os(name)?)));
    for variable in passed_on.chain([assignment(INSTANCE_VARIABLE, instance.folder())]) {
        command.arg("--setenv").arg(variable);
    }
    command.arg(program).args(SERVE).stderr(Stdio::piped());
    let Ok(output) = command.output() else {
        return Ok(false);
    };
    // A unit that already exists is another command's, or is restarting.
    if !output.status.success() && !String::from_utf8_lossy(&output.stderr).contains("already") {
        stop();
        return Ok(false);
    }

    let (began, file) = (
        Instant::now(),
        Path::new("/run/systemd/transient").join(&unit),
    );
    while !runtime::daemon_greets(instance) {
        if let Some(error) = logged_error(&log, offset) {
            stop();
            bail!("{error}");
        }
        // The caller tries again.
        if !file.exists() || began.elapsed() > TIMEOUT {
            break;
        }
        std::thread::sleep(PAUSE);
    }
    Ok(true)
}
