//! The processes that mount and check states, each on disks of its own.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use anyhow::{Context, Result, anyhow};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::Signal;
use nix::unistd::Pid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::check::{Checker, Finding};
use super::disks::{self, Disks};
use super::recording::{Recording, State};
use super::spec::CrashSpec;
use crate::api::Error;
use crate::host::sys;

#[derive(Serialize, Deserialize)]
pub enum Order {
    /// What has been loaded onto its disks.
    Mount,
    /// And then unmount.
    Check(State),
    Unmount,
}

#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// With the fingerprint of the files.
    Mounted(Option<u64>),
    NotMounted(Finding),
    Checked(Option<Finding>),
    Unmounted,
}

struct Channel(BufReader<UnixStream>);

impl Channel {
    fn send(&self, message: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(message)? + "\n";
        Ok(self.0.get_ref().write_all(line.as_bytes())?)
    }

    /// None once the other end has gone.
    fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        let mut line = String::new();
        self.0.read_line(&mut line).ok()?;
        serde_json::from_str(&line).ok()
    }
}

/// Dropping them waits until each has carried out its order.
pub struct Jobs(Vec<(Pid, Channel)>);

fn serve(mut checker: Checker, channel: &mut Channel) -> Result<()> {
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?;
    disks::enter_namespace(checker.disks.spec)?;
    while let Some(order) = channel.receive() {
        let answer = match order {
            Order::Mount => match checker.mount()? {
                Some(finding) => Answer::NotMounted(finding),
                None => Answer::Mounted(checker.fingerprint()),
            },
            Order::Check(state) => {
                Answer::Checked(checker.check(&state, &checker.recording.marks(&state))?)
            }
            Order::Unmount => checker.disks.unmount().map(|()| Answer::Unmounted)?,
        };
        channel.send(&Ok::<_, Error>(answer))?;
    }
    checker.disks.unmount()
}

impl Jobs {
    /// This process has one thread.
    pub fn start(spec: &CrashSpec, recording: &Recording) -> Result<Jobs> {
        let mut jobs = Jobs(Vec::new());
        for disks in &spec.jobs {
            let (ours, theirs) = UnixStream::pair()?;
            let Some(pid) = sys::fork()? else {
                drop(ours);
                jobs.0.clear();
                let (disks, mut channel) =
                    (Disks::new(spec, disks), Channel(BufReader::new(theirs)));
                if let Err(error) = serve(Checker { disks, recording }, &mut channel) {
                    let _ = channel.send(&Err::<(), _>(Error::from_chain(&*error)));
                }
                std::process::exit(0);
            };
            jobs.0.push((pid, Channel(BufReader::new(ours))));
        }
        Ok(jobs)
    }

    pub fn order(&self, job: usize, order: &Order) -> Result<()> {
        self.0[job].1.send(order).context("a job was killed")
    }

    /// The next job to have carried out its order.
    pub fn next_answer(&mut self) -> Result<(usize, Answer)> {
        let job = loop {
            let sockets = self
                .0
                .iter()
                .map(|(_, channel)| channel.0.get_ref().as_fd());
            let mut watched: Vec<_> = sockets
                .map(|socket| PollFd::new(socket, PollFlags::POLLIN))
                .collect();
            match poll(&mut watched, PollTimeout::NONE) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
            if let Some(job) = watched
                .iter()
                .position(|socket| socket.any() != Some(false))
            {
                break job;
            }
        };
        let answer: Option<Result<Answer, Error>> = self.0[job].1.receive();
        Ok((job, answer.ok_or_else(|| anyhow!("a job was killed"))??))
    }
}

impl Drop for Jobs {
    fn drop(&mut self) {
        let pids: Vec<_> = self.0.drain(..).map(|(pid, _)| pid).collect();
        for pid in pids {
            let _ = nix::sys::wait::waitpid(pid, None);
        }
    }
}
