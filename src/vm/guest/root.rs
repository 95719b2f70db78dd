//! The guest's files: the host's, read-only, under a layer in memory that takes whatever is written.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;

use anyhow::{Context, Result};
use nix::mount::{MsFlags, mount};
use nix::sys::stat::{Mode, SFlag, makedev, mknod};
use nix::unistd::{chdir, chroot};

use super::modprobe::MODULES;
use crate::host::{kernel_release, write_attribute};
use crate::vm::job::{Job, MODULES_TAG, OWN_FOLDER, PROGRAM, ROOT_TAG, writable_tag};

/// Holds each file that has been written outside the writable folders, under its own path.
pub const CHANGES: &str = "/run/vm/layer/upper";
const NINE_P: &str = "trans=virtio,version=9p2000.L,msize=512000";
/// Opening one of these loads its driver. Their major number is 10.
const STATIC_NODES: [(&str, u64); 4] = [
    ("/dev/fuse", 229),
    ("/dev/btrfs-control", 234),
    ("/dev/mapper/control", 236),
    ("/dev/loop-control", 237),
];

fn mount_at(point: impl AsRef<Path>, kind: &str, source: &str, options: &str) -> Result<()> {
    let point = point.as_ref();
    let flags = match kind {
        "bind" => MsFlags::MS_BIND | MsFlags::MS_REC,
        // Seen from a user namespace, a program such as mount would take root's rights away.
        "overlay" | "9p" => MsFlags::MS_NOSUID,
        _ => MsFlags::empty(),
    };
    fs::create_dir_all(point)
        .and_then(|()| {
            Ok(mount(
                Some(source),
                point,
                Some(kind),
                flags,
                Some(options),
            )?)
        })
        .with_context(|| format!("cannot mount {source} on {point:?}"))
}

fn switch_root() -> Result<()> {
    let cached = format!("{NINE_P},cache=loose,noxattr,ro");
    mount_at("/host", "9p", ROOT_TAG, &cached)?;
    mount_at(MODULES, "9p", MODULES_TAG, &cached)?;
    mount_at("/run/vm/layer", "tmpfs", "tmpfs", "mode=755")?;
    fs::create_dir(CHANGES)?;
    fs::create_dir("/run/vm/layer/work")?;
    let layers =
        format!("lowerdir=/host,upperdir={CHANGES},workdir=/run/vm/layer/work,redirect_dir=on");
    mount_at("/new", "overlay", "overlay", &layers)?;
    mount_at("/new/run", "tmpfs", "tmpfs", "mode=755")?;
    mount_at(format!("/new{OWN_FOLDER}"), "bind", OWN_FOLDER, "")?;
    chdir("/new")?;
    mount(Some("."), "/", None::<&str>, MsFlags::MS_MOVE, None::<&str>)?;
    Ok(chroot(".")?)
}

fn mount_the_kernels() -> Result<()> {
    for (point, kind, options) in [
        ("/proc", "proc", ""),
        ("/sys", "sysfs", ""),
        ("/sys/fs/cgroup", "cgroup2", ""),
        ("/dev", "devtmpfs", ""),
        ("/dev/pts", "devpts", "ptmxmode=666"),
        ("/dev/shm", "tmpfs", ""),
        ("/run/lock", "tmpfs", ""),
    ] {
        mount_at(point, kind, kind, options)?;
    }
    // A kernel need not have it.
    let _ = mount_at("/sys/kernel/debug", "debugfs", "debugfs", "");
    symlink("/proc/self/fd", "/dev/fd")?;
    for (number, name) in ["stdin", "stdout", "stderr"].iter().enumerate() {
        symlink(format!("fd/{number}"), format!("/dev/{name}"))?;
    }
    fs::create_dir_all("/dev/mapper")?;
    for (node, minor) in STATIC_NODES {
        // A driver that is built in has made its own.
        let mode = Mode::S_IRUSR | Mode::S_IWUSR;
        let _ = mknod(node, SFlag::S_IFCHR, mode, makedev(10, minor));
    }
    Ok(())
}

fn install_modules() -> Result<()> {
    let own = "/run/vm/bin/modprobe";
    symlink(PROGRAM, own)?;
    write_attribute("/proc/sys/kernel/modprobe", own)?;
    fs::create_dir_all("/lib/modules")?;
    let place = Path::new("/lib/modules").join(kernel_release());
    symlink(MODULES, &place).or_else(|_| mount_at(&place, "bind", MODULES, ""))?;
    // What the host forbids its own kernel does not bind this one.
    if Path::new("/etc/modprobe.d").exists() {
        mount_at("/etc/modprobe.d", "tmpfs", "tmpfs", "mode=755")?;
    }
    // The host's modprobe is of no use without depmod's index.
    if !place.join("modules.dep.bin").exists() {
        for file in ["/usr/sbin/modprobe", "/sbin/modprobe"] {
            let _ = fs::remove_file(file);
        }
    }
    if !Path::new("/sbin/modprobe").exists() {
        fs::create_dir_all("/sbin")?;
        symlink(own, "/sbin/modprobe")?;
    }
    Ok(())
}

pub fn assemble(job: &Job) -> Result<()> {
    switch_root()?;
    mount_the_kernels()?;
    install_modules().context("cannot set up the modules")?;
    // The host may change these meanwhile, so no more is cached than a shared mapping needs.
    let options = format!("{NINE_P},cache=mmap");
    for (index, folder) in job.writable.iter().enumerate() {
        mount_at(folder, "9p", &writable_tag(index), &options)?;
    }
    Ok(())
}
