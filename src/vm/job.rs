//! What the guest is told: the command, and all of the caller's that it inherits.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit};
use nix::sys::stat::{Mode, umask};
use serde::{Deserialize, Serialize};

use super::spec::{Observer, VmSpec};
use super::terminal::Terminal;
use crate::api::{Error, INSTANCE_VARIABLE, require};
use crate::host::{is_same_file, read_attribute};

/// The argument that makes this program the guest's first process.
pub const INIT_ARGUMENT: &str = "--vm-init";
/// In the initramfs, and later in the guest's root.
pub const OWN_FOLDER: &str = "/run/vm";
pub const PROGRAM: &str = "/run/vm/bin/tcmu-mem";
pub const JOB_FILE: &str = "/run/vm/job";
/// The modules that reach the host's files, in the order of their names.
pub const BOOT_MODULES: &str = "/run/vm/boot";
pub const ROOT_TAG: &str = "root";
pub const MODULES_TAG: &str = "modules";

/// Paths are `OsString`s, whose JSON need not be UTF-8.
#[derive(Serialize, Deserialize)]
pub struct Job {
    pub command: Vec<OsString>,
    pub environment: Vec<(OsString, OsString)>,
    pub folder: OsString,
    /// None lies within another.
    pub writable: Vec<OsString>,
    pub umask: u32,
    pub open_files: (u64, u64),
    pub hostname: String,
    pub terminal: Option<Terminal>,
    /// Standard output and error are one file, so their order matters.
    pub merged_output: bool,
}

pub fn writable_tag(index: usize) -> String {
    format!("writable{index}")
}

/// The guest cannot do without its own.
fn is_the_guests(folder: &Path) -> bool {
    ["/", "/dev", "/run"].map(Path::new).contains(&folder)
        || ["/proc", "/sys", OWN_FOLDER]
            .iter()
            .any(|own| folder.starts_with(own))
}

fn writable_folder(name: &Path) -> Result<PathBuf> {
    let folder = name
        .canonicalize()
        .map_err(|error| Error::of_file(&error).during(format!("cannot share {name:?}")))?;
    require!(
        folder.is_dir(),
        Invalid,
        "cannot share {name:?}, which is not a folder; name the folder that holds it"
    );
    require!(
        !is_the_guests(&folder),
        Invalid,
        "cannot share {folder:?}, since the machine needs its own; name another folder"
    );
    Ok(folder)
}

/// Root's tools are in the sbin folders, and the caller may have named this program by its path.
fn with_roots_tools(path: Option<OsString>) -> OsString {
    let mut path = path.unwrap_or("/usr/local/bin:/usr/bin:/bin".into());
    for folder in ["/usr/local/sbin", "/usr/sbin", "/sbin", "/run/vm/bin"] {
        if !std::env::split_paths(&path).any(|known| known == Path::new(folder)) {
            path.push(format!(":{folder}"));
        }
    }
    path
}

impl Job {
    pub fn new(spec: &VmSpec, observer: &dyn Observer) -> Result<Job> {
        let folder = std::env::current_dir().context("cannot find the current folder")?;
        let mut writable = (spec.writable.iter())
            .map(|name| writable_folder(name))
            .collect::<Result<Vec<_>>>()?;
        if is_the_guests(&folder) {
            observer.note(&format!(
                "the current folder is {folder:?}, so what is written there ends with the machine"
            ));
        } else {
            writable.push(folder.clone());
        }
        writable.sort();
        writable.dedup_by(|inner, outer| inner.starts_with(outer));

        // The host's instance belongs to the host's daemon.
        let mut environment: Vec<_> = std::env::vars_os()
            .filter(|(name, _)| name != INSTANCE_VARIABLE && name != "PATH")
            .collect();
        environment.push(("PATH".into(), with_roots_tools(std::env::var_os("PATH"))));
        let mask = umask(Mode::empty());
        umask(mask);
        Ok(Job {
            command: spec.command.clone(),
            environment,
            folder: folder.into(),
            writable: writable.into_iter().map(Into::into).collect(),
            umask: mask.bits(),
            open_files: getrlimit(Resource::RLIMIT_NOFILE)?,
            hostname: read_attribute("/proc/sys/kernel/hostname").unwrap_or_default(),
            terminal: Terminal::of_this_process(),
            merged_output: is_same_file("/proc/self/fd/1", "/proc/self/fd/2"),
        })
    }
}
