//! Giving a user the nodes of block devices, and taking them back.

use std::fs;
use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::block::BlockDevice;
use super::uevent::udev_runs;
use crate::host::modules::system_tool;

const RULES: &str = "/run/udev/rules.d";

fn rule_file(device: &BlockDevice) -> PathBuf {
    Path::new(RULES).join(format!("99-tcmu-mem-{}.rules", device.0))
}

/// It covers later partitions, and no later disk of this name: an NBD device keeps its sequence number, but
/// not its backend.
fn rule(device: &BlockDevice, uid: u32) -> String {
    let identity: String = ["diskseq", "backend"]
        .iter()
        .filter_map(|file| {
            Some(format!(
                "ATTRS{{{file}}}==\"{}\", ",
                device.attribute(file)?
            ))
        })
        .collect();
    let name = &device.0;
    format!("SUBSYSTEM==\"block\", KERNELS==\"{name}\", {identity}OWNER=\"{uid}\"\n")
}

/// Left to itself, udev notices within seconds.
fn reload_rules() {
    let _ = system_tool("udevadm")
        .args(["control", "--reload"])
        .status();
}

/// Of the device and its partitions, in this process's `/dev`.
pub fn set_owner(device: &BlockDevice, uid: u32) -> Result<()> {
    for path in device.with_partitions().iter().map(BlockDevice::path) {
        if fs::metadata(&path).is_ok_and(|node| node.uid() != uid) {
            chown(&path, Some(uid), None)
                .with_context(|| format!("cannot change the owner of {path}"))?;
        }
    }
    Ok(())
}

pub fn grant(devices: &[BlockDevice], uid: u32) -> Result<()> {
    // udev sets the owner again after each write to a device.
    if !devices.is_empty() && udev_runs() {
        for device in devices {
            fs::create_dir_all(RULES)
                .and_then(|()| fs::write(rule_file(device), rule(device, uid)))
                .with_context(|| format!("cannot write a rule in {RULES}"))?;
        }
        reload_rules();
    }
    devices.iter().try_for_each(|device| set_owner(device, uid))
}

/// An NBD node outlives its disk, and must not give that user the next one.
pub fn revoke(devices: &[BlockDevice]) {
    let removed = |device: &&BlockDevice| fs::remove_file(rule_file(device)).is_ok();
    if devices.iter().filter(removed).count() > 0 {
        reload_rules();
        // An event that udev has begun still has the old rules.
        let _ = system_tool("udevadm")
            .args(["settle", "--timeout=2"])
            .status();
    }
    for device in devices {
        set_owner(device, 0).unwrap_or_else(|error| log::warn!("{error:#}"));
    }
}
