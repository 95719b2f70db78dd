//! Running the command, and making sure of what it has written.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{BufReader, ErrorKind};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::sys::stat::{Mode, umask};
use nix::sys::wait::{Id, WaitPidFlag, waitid};
use nix::unistd::{Pid, syncfs};

use super::root::CHANGES;
use super::streams::{self, Streams};
use crate::host::read_attribute;
use crate::vm::channel::{Message, Sender, receive};
use crate::vm::job::Job;
use crate::vm::sys::set_window_size;

fn obey(port: File, command: Pid, streams: &Streams, host: &Sender) {
    let mut port = BufReader::new(port);
    while let Ok(message) = receive(&mut port) {
        match (message, &streams.terminal) {
            (Message::Data(_, bytes), _) => drop(streams.input.send(bytes)),
            (Message::Close(stream), _) => {
                streams.flags.closed[usize::from(stream)].store(true, Relaxed)
            }
            (Message::Resize(size), Some(terminal)) => drop(set_window_size(terminal, size)),
            (Message::Signal { number, to_group }, _) => {
                let target = Pid::from_raw(command.as_raw() * if to_group { -1 } else { 1 });
                let _ = Signal::try_from(number).and_then(|signal| kill(target, signal));
                host.send(Message::Signalled);
            }
            _ => {}
        }
    }
}

/// Reaps orphans too.
fn await_status(command: Pid) -> Result<i32> {
    loop {
        let _ = waitid(Id::All, WaitPidFlag::WEXITED | WaitPidFlag::WNOWAIT);
        if let Some((_, status)) = crate::host::sys::reap()?.filter(|(pid, _)| *pid == command) {
            return Ok(status.into_raw());
        }
    }
}

/// The files that the command line names, and that were written where they end with the machine.
fn lost_files(job: &Job) -> impl Iterator<Item = PathBuf> {
    let values = job.command[1..].iter().filter_map(|word| {
        let value = word.as_bytes().splitn(2, |&byte| byte == b'=').last()?;
        let path = Path::new(&job.folder).join(OsStr::from_bytes(value));
        path.canonicalize().ok()
    });
    values.filter(|path| {
        (path.strip_prefix("/")).is_ok_and(|path| Path::new(CHANGES).join(path).is_file())
    })
}

fn oom_killer_has_run() -> bool {
    let counters = read_attribute("/proc/vmstat").unwrap_or_default();
    (counters.lines()).any(|line| line.strip_prefix("oom_kill ").is_some_and(|n| n != "0"))
}

/// Returns the last message for the host.
pub fn run(job: &Job, port: File, host: &Sender) -> Result<Message> {
    // Opened first, so that they report each failed writeback, whatever the command mounts over them.
    let writable = (job.writable.iter().map(File::open)).collect::<Result<Vec<_>, _>>()?;
    std::env::set_current_dir(&job.folder)
        .with_context(|| format!("cannot enter {:?} in the machine", job.folder))?;
    umask(Mode::from_bits_truncate(job.umask));
    let _ = setrlimit(Resource::RLIMIT_NOFILE, job.open_files.0, job.open_files.1);
    let mut command = Command::new(&job.command[0]);
    command.args(&job.command[1..]);
    command.env_clear().envs(job.environment.iter().cloned());
    let (streams, outputs) = streams::connect(job, &mut command, host)?;
    let spawned = command.spawn();
    drop(command);
    let wait_status = match spawned {
        Ok(child) => {
            let (pid, host) = (Pid::from_raw(child.id() as i32), host.clone());
            std::thread::spawn(move || obey(port, pid, &streams, &host));
            await_status(pid)?
        }
        Err(error) => {
            let note = format!("cannot run {:?}: {error}", job.command[0]);
            host.send(Message::Note(note));
            // As a shell reports it.
            (126 + i32::from(error.kind() == ErrorKind::NotFound)) << 8
        }
    };
    for file in lost_files(job) {
        host.send(Message::Note(format!(
            "{file:?} was written only in the machine; to keep it, give vm its folder as `writable`"
        )));
    }
    outputs.finish(|| kill(Pid::from_raw(-1), Signal::SIGKILL).unwrap_or(()));
    // Not `sync`, which would wait for disks whose daemon has just been killed.
    for (folder, name) in writable.iter().zip(&job.writable) {
        syncfs(folder).with_context(|| format!("not all that was written has reached {name:?}"))?;
    }
    Ok(Message::Exit {
        wait_status,
        ran_out_of_memory: oom_killer_has_run(),
    })
}
