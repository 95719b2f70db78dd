//! Taking down what was left on top of disks that are about to go.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::modules::system_tool;
use super::usage::loop_devices_on;
use super::{BlockDevice, Helper, Task, Usage};

/// Unmounts and dismantles whatever rests on these devices alone. Something that also rests on another
/// disk is someone else's too: it only loses a member.
pub fn release(devices: &[BlockDevice]) {
    let doomed = resting_only_on(devices);
    let usage = Usage::now();
    let report = |what: &str, outcome: Result<()>| match outcome {
        Ok(()) => log::info!("released {what}"),
        Err(error) => log::warn!("cannot release {what}: {error:#}"),
    };
    for point in usage.mount_points(&doomed) {
        // Another filesystem may be mounted over ours by now, and that one is not ours to take.
        if Usage::now().is_on_top(point, &doomed) {
            report(
                &point.to_string_lossy(),
                Task::Unmount(point.as_os_str().as_encoded_bytes().to_vec()).run(),
            );
        }
    }
    for device in doomed.iter().rev() {
        if usage.is_swap(device) {
            report(&device.label(), Task::SwapOff(device.path()).run());
        }
        if let Some(name) = device.attribute("dm/name") {
            // Deferred, it goes when its last user does.
            let remove = |how| run("dmsetup", &["remove", how, "--", &name]);
            report(&name, remove("--retry").or_else(|_| remove("--deferred")));
        } else if device.attribute("md/array_state").is_some() {
            report(
                &device.path(),
                Task::Write(vec![(
                    device.sysfs().join("md/array_state"),
                    "clear".to_owned(),
                )])
                .run(),
            );
        } else if device.attribute("loop/backing_file").is_some() {
            report(
                &device.path(),
                run("losetup", &["--detach", &device.path()]),
            );
        }
    }
}

fn run(tool: &str, arguments: &[&str]) -> Result<()> {
    let status = system_tool(tool).args(arguments).status()?;
    ensure!(status.success(), "{tool} ended with {status}");
    Ok(())
}

/// The devices, and all that is built on nothing else. Each comes after what it is built on.
fn resting_only_on(devices: &[BlockDevice]) -> Vec<BlockDevice> {
    let mut found = devices.to_vec();
    let mut known: BTreeSet<_> = devices.iter().cloned().collect();
    let mut next = 0;
    while let Some(device) = found.get(next).cloned() {
        next += 1;
        for above in [
            device.partitions(),
            loop_devices_on(&device),
            device.holders(),
        ]
        .concat()
        {
            if above.members().iter().all(|member| known.contains(member))
                && known.insert(above.clone())
            {
                found.push(above);
            }
        }
    }
    found
}
