//! PID 1, whose namespaces and cgroup last as long as the machine or the container does.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::sched::{CloneFlags, setns};
use nix::unistd::{chroot, fchdir};

use crate::host::files::{is_same_file, read_attribute, write_attribute};

const ROOT: &str = "/proc/1/root";

pub fn require_same_file(path: &Path) -> Result<()> {
    std::fs::metadata(ROOT).context("cannot look at PID 1's files")?;
    let theirs = Path::new(ROOT).join(path.strip_prefix("/").unwrap_or(path));
    ensure!(
        is_same_file(path, theirs),
        "PID 1 does not share {}",
        path.display()
    );
    Ok(())
}

/// In the last phase of a shutdown, when every unit has stopped.
pub fn is_shutting_down() -> bool {
    read_attribute("/proc/1/comm").as_deref() == Some("systemd-shutdow")
}

/// This process has one thread.
pub fn join() -> Result<()> {
    let root = File::open(ROOT).context("cannot look at PID 1's files")?;
    let namespaces = enter("cgroup", CloneFlags::CLONE_NEWCGROUP)
        .and(enter("net", CloneFlags::CLONE_NEWNET))
        .and(enter("mnt", CloneFlags::CLONE_NEWNS));
    if namespaces.is_ok() && !is_same_file("/", ROOT) {
        fchdir(&root)
            .and_then(|()| chroot("."))
            .context("cannot change to PID 1's root")?;
    }
    namespaces.and(join_cgroups())
}

fn enter(name: &str, kind: CloneFlags) -> Result<()> {
    let (ours, theirs) = (
        format!("/proc/self/ns/{name}"),
        format!("/proc/1/ns/{name}"),
    );
    if !Path::new(&ours).exists() || is_same_file(ours, &theirs) {
        return Ok(());
    }
    File::open(theirs)
        .and_then(|namespace| Ok(setns(namespace, kind)?))
        .with_context(|| format!("cannot enter PID 1's {name} namespace"))
}

fn join_cgroups() -> Result<()> {
    let list =
        |process: &str| read_attribute(format!("/proc/{process}/cgroup")).unwrap_or_default();
    let (ours, theirs) = (list("self"), list("1"));
    let hybrid = Path::new("/sys/fs/cgroup/unified/cgroup.procs").exists();
    theirs
        .lines()
        .filter(|line| !ours.lines().any(|own| own == *line))
        .filter_map(|line| members_file(line, hybrid))
        .map(|file| write_attribute(file, "0"))
        .fold(Ok(()), Result::and)
}

/// For a line of `/proc/PID/cgroup`.
fn members_file(line: &str, hybrid: bool) -> Option<String> {
    let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
    let mount = match controllers {
        "" if hybrid => "unified",
        _ => controllers.trim_start_matches("name="),
    };
    Some(format!("/sys/fs/cgroup/{mount}{path}/cgroup.procs"))
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    #[test]
    fn a_cgroup_is_found_in_either_version() {
        for (line, hybrid, folder) in [
            ("0::/", false, ""),
            ("0::/init.scope", true, "unified/init.scope"),
            ("4:cpu,cpuacct:/a:b", true, "cpu,cpuacct/a:b"),
            ("1:name=systemd:/", true, "systemd"),
        ] {
            assert_eq!(
                Path::new(&super::members_file(line, hybrid).unwrap()),
                Path::new("/sys/fs/cgroup")
                    .join(folder)
                    .join("cgroup.procs")
            );
        }
    }
}
