//! Shedding the limits and settings that a process has from its parent.

use anyhow::{Result, ensure};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use nix::sys::signal::SigSet;
use nix::sys::stat::{Mode, umask};
use nix::unistd::Pid;

use crate::host::sys;

const STACK_BYTES: u64 = 8 << 20;
/// Each with its flag of `ulimit`, if a disk can run into it.
const LIMITS: [(Resource, Option<char>); 8] = [
    (Resource::RLIMIT_FSIZE, Some('f')),
    (Resource::RLIMIT_AS, Some('v')),
    (Resource::RLIMIT_DATA, Some('d')),
    (Resource::RLIMIT_CPU, Some('t')),
    (Resource::RLIMIT_NPROC, None),
    (Resource::RLIMIT_MEMLOCK, None),
    (Resource::RLIMIT_RTTIME, None),
    (Resource::RLIMIT_STACK, None),
];

/// Does all that this user may, and fails if a limit stays that matters.
pub fn reset() -> Result<()> {
    sys::reset_signals();
    SigSet::empty().thread_set_mask()?;
    umask(Mode::from_bits_truncate(0o022));
    sys::reset_priorities();
    let mut kept = Vec::new();
    for (resource, flag) in LIMITS {
        let (_, hard) = getrlimit(resource)?;
        let soft = match resource {
            Resource::RLIMIT_STACK => STACK_BYTES,
            _ => RLIM_INFINITY,
        };
        if setrlimit(resource, soft, RLIM_INFINITY).is_err() {
            setrlimit(resource, soft.min(hard), hard)?;
            kept.extend(flag.map(|flag| format!("-{flag}")));
        }
    }
    ensure!(
        kept.is_empty(),
        "the daemon cannot lift this command's 'ulimit {}', which now binds every disk; start it from a shell without that",
        kept.join(" ")
    );
    Ok(())
}

/// The kernel narrows it to those of the cgroup.
pub fn use_every_cpu() {
    let mut all = CpuSet::new();
    for cpu in 0..CpuSet::count() {
        let _ = all.set(cpu);
    }
    let _ = sched_setaffinity(Pid::from_raw(0), &all);
}
