//! Ending all that this process has started. It is a subreaper, so no orphan leaves its tree.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::Stat;
use crate::host::files::{entries, file_name};
use crate::host::sys;
use crate::host::{Process, Role};

/// Each process under its parent's pid.
fn by_parent() -> HashMap<i32, Vec<Process>> {
    let mut children = HashMap::<_, Vec<_>>::new();
    // The /proc of another pid namespace would name the wrong processes.
    if std::fs::read_link("/proc/self").ok() != Some(std::process::id().to_string().into()) {
        return children;
    }
    for folder in entries("/proc") {
        if let Some(stat) = file_name(&folder).parse().ok().and_then(Stat::of) {
            children.entry(stat.parent).or_default().push(stat.process);
        }
    }
    children
}

/// Reaps those that have ended, and says whether any child is left.
fn has_children() -> bool {
    loop {
        match sys::reap() {
            Ok(Some(_)) => {}
            outcome => return outcome.is_ok(),
        }
    }
}

pub fn children() -> Vec<Process> {
    has_children()
        .then(|| by_parent().remove(&(std::process::id() as i32)))
        .flatten()
        .unwrap_or_default()
}

/// Zombies count: one that appears during the scan may have forked a child that the scan has missed.
fn find(spared: &[Process]) -> Vec<Process> {
    if !has_children() {
        return Vec::new();
    }
    let (mut children, mut found) = (by_parent(), Vec::new());
    let mut parents = vec![std::process::id() as i32];
    while let Some(parent) = parents.pop() {
        for child in children.remove(&parent).unwrap_or_default() {
            // A daemon serves others too.
            if !spared.contains(&child) && child.role() != Some(Role::Daemon) {
                parents.push(child.pid);
                found.push(child);
            }
        }
    }
    found
}

/// Kills all but daemons, the spared and what those have started. It returns the ones that are still there
/// `timeout` after the last kill: they wait in the kernel, or are another user's.
pub fn kill_all(spared: &[Process], timeout: Duration) -> Vec<Process> {
    let (mut killed, mut deadline) = (Vec::new(), Instant::now() + timeout);
    let mut pause = Duration::from_millis(1);
    loop {
        let left = find(spared);
        for process in &left {
            // The keeper of a nested `run` ends by itself, and its disks must outlast its own tree.
            if !killed.contains(process) && process.role() != Some(Role::Keeper) && process.kill() {
                killed.push(*process);
                deadline = Instant::now() + timeout;
            }
        }
        if left.is_empty() || Instant::now() > deadline {
            return left;
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(100));
    }
}
