//! Taking down what was left on top of disks that are about to go.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::nodes;
use super::usage::loop_devices_on;
use crate::host::modules::system_tool;
use crate::host::{
    BlockDevice, Helper, Task, Usage, entries, file_name, mount::namespaces, read_attribute,
};

/// How long an md array may stay open, as it is for a moment while udev looks at it.
const ARRAY_TIMEOUT: Duration = Duration::from_secs(5);

fn report(what: &str, outcome: Result<()>) {
    match outcome {
        Ok(()) => log::info!("released {what}"),
        Err(error) => log::warn!("cannot release {what}: {error:#}"),
    }
}

/// Unmounts and dismantles whatever rests on these devices alone. Something that also rests on another
/// disk is someone else's too: it only loses a member.
pub fn release(devices: &[BlockDevice]) {
    if devices.is_empty() {
        return;
    }
    let doomed = resting_only_on(devices);
    let usage = Usage::now();
    for point in usage.mount_points(&doomed) {
        // Another filesystem may be mounted over ours by now, and that one is not ours to take.
        if Usage::now().is_on_top(point, &doomed) {
            report(
                &point.to_string_lossy(),
                Task::Unmount(point.as_os_str().as_encoded_bytes().to_vec()).run(),
            );
        }
    }
    let names: Vec<_> = doomed
        .iter()
        .filter_map(|device| Some((device.attribute("dev")?, device.path())))
        .collect();
    for namespace in namespaces::holding(&names) {
        let (what, devices) = (format!("the mounts in {namespace:?}"), names.clone());
        report(&what, Task::UnmountIn { namespace, devices }.run());
    }
    for device in doomed.iter().rev() {
        if usage.is_swap(device) {
            report(&device.known_as(), Task::SwapOff(device.path()).run());
        }
        if let Some(name) = device.attribute("dm/name") {
            // Deferred, it goes when its last user does.
            let remove = |how| run("dmsetup", &["remove", how, "--", &name]);
            report(&name, remove("--retry").or_else(|_| remove("--deferred")));
        } else if device.attribute("md/array_state").is_some() {
            report(&device.path(), stop_array(device));
        } else if device.attribute("loop/backing_file").is_some() {
            report(
                &device.path(),
                run("losetup", &["--detach", &device.path()]),
            );
        }
    }
}

/// Runs `remove`, and then stops each md array that has lost its last member with these devices. udev may assemble
/// one until the moment that they go, and it would keep its name for good.
pub fn leaving_no_array<T>(devices: &[BlockDevice], remove: impl FnOnce() -> T) -> T {
    let ours = devices.iter().flat_map(BlockDevice::with_partitions);
    let ours: Vec<_> = ours.map(|device| format!("dev-{}", device.0)).collect();
    let outcome = remove();
    for array in BlockDevice::all().filter(|device| device.0.starts_with("md")) {
        let members = member_folders(&array);
        let is_ours = |member: &PathBuf| ours.contains(&file_name(member));
        // Our NBD device stays, with no size. Another disk with no size may only lack its medium.
        let is_gone = |member: &PathBuf| {
            read_attribute(member.join("block/size"))
                .is_none_or(|size| size == "0" && is_ours(member))
        };
        if members.iter().all(is_gone) && members.iter().any(is_ours) {
            report(&array.path(), stop_array(&array));
        }
    }
    outcome
}

/// Unlike the links in `slaves`, these outlast their devices.
fn member_folders(array: &BlockDevice) -> Vec<PathBuf> {
    let mut folders = entries(array.sysfs().join("md"));
    folders.retain(|folder| file_name(folder).starts_with("dev-"));
    folders
}

fn stop_array(array: &BlockDevice) -> Result<()> {
    let (members, began) = (member_folders(array), Instant::now());
    // Once somebody else has stopped it, its name may go to another job's array.
    let is_there = || members.iter().any(|member| member.exists());
    while is_there() {
        nodes::provide(&array.0)?;
        match Task::StopArray(array.path().into()).run() {
            Err(_) if began.elapsed() < ARRAY_TIMEOUT => {
                std::thread::sleep(Duration::from_millis(50))
            }
            outcome => return outcome,
        }
    }
    Ok(())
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
