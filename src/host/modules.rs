//! Kernel modules, and the system's programs.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Result;
use nix::unistd::{AccessFlags, access};

use crate::api::require;

/// sudo's and cron's PATH may lack the sbin folders.
pub fn system_tool(name: &str) -> Command {
    let mut command = Command::new(name);
    command.env(
        "PATH",
        format!(
            "{}:/usr/sbin:/sbin",
            std::env::var("PATH").unwrap_or_default()
        ),
    );
    command
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(Stdio::null());
    command
}

/// The first of that name in `PATH`.
pub fn find_program(name: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or("/usr/bin".into()))
        .map(|folder| folder.join(name))
        .find(|file| file.is_file() && access(file, AccessFlags::X_OK).is_ok())
}

fn is_loaded(module: &str) -> bool {
    let folder = Path::new("/sys/module").join(module);
    // A built-in module has no state, and one that another process is still loading is not ready.
    folder.exists()
        && crate::host::read_attribute(folder.join("initstate")).is_none_or(|state| state == "live")
}

fn modprobe(module: &str) -> bool {
    system_tool("modprobe")
        .arg(module)
        .status()
        .is_ok_and(|status| status.success())
}

/// `feature` is what users know the module as.
pub fn load_module(module: &str, feature: &str) -> Result<()> {
    require!(
        is_loaded(module) || modprobe(module),
        Unsupported,
        "this kernel has no {feature}: the module {module} cannot be loaded; install the kernel's extra modules or boot a kernel that has it"
    );
    Ok(())
}

pub fn can_load(module: &str) -> bool {
    // Hardened machines forbid a module with the rule `install NAME /bin/false`, which a dry run passes.
    let forbids = |step: &str| {
        step.starts_with("install ")
            && ["false", "true"]
                .iter()
                .any(|program| step.trim_end().ends_with(program))
    };
    is_loaded(module)
        || system_tool("modprobe")
            .args(["--show-depends", module])
            .stdout(Stdio::piped())
            .output()
            .is_ok_and(|steps| {
                steps.status.success()
                    && !String::from_utf8_lossy(&steps.stdout).lines().any(forbids)
            })
}
