//! Running programs so that they stop at their calls on the files under test.
//!
//! ptrace does this and not seccomp's notifications, which a signal turns into an EINTR that no file would give.

mod decode;
mod filter;
mod stacks;
mod task;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, SigmaskHow, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use self::decode::{Decoded, Decoder};
pub use self::decode::{Entered, Scope};
use self::stacks::Stacks;
use self::task::Task;
use super::calls::{Call, Frame};
use super::sys::{self, Resume};
use crate::host;

/// Threads beyond these are looked into through procfs, which takes no descriptor.
const MOST_PIDFDS: usize = 200;
const CANNOT_RUN: i32 = 127;

/// A thread that an event is about stays stopped until the next is asked for.
pub enum Event {
    /// `Tracer::entering` has the call.
    Entering,
    Returned(Box<Entered>),
    /// One of the scope's outputs may have more.
    Output,
    Ended(i32, ExitStatus),
    TimedOut,
}

pub struct Tracer {
    /// Without it, programs only run.
    stops_programs: bool,
    decoder: Decoder,
    stacks: Stacks,
    tasks: BTreeMap<i32, Task>,
    under_way: BTreeMap<i32, Box<Entered>>,
    /// Threads in a write to an output, which may wait for us to read it.
    printing: BTreeSet<i32>,
    stopped: Option<(i32, Resume)>,
}

impl Tracer {
    pub fn new(scope: Scope, stops_programs: bool) -> Tracer {
        let mut decoder = Decoder::default();
        decoder.scope = scope;
        Tracer {
            stops_programs,
            decoder,
            stacks: Stacks::default(),
            tasks: BTreeMap::new(),
            under_way: BTreeMap::new(),
            printing: BTreeSet::new(),
            stopped: None,
        }
    }

    /// Says why programs cannot be stopped here.
    pub fn try_out() -> Result<()> {
        let mut tracer = Tracer::new(Scope::default(), true);
        let mut command = Command::new("sh");
        command.args(["-c", ":"]);
        let pid = tracer.start(command)?;
        loop {
            if let Event::Ended(ended, status) = tracer.next(None, None)?
                && ended == pid
            {
                ensure!(status.success(), "seccomp is refused");
                return Ok(());
            }
        }
    }

    /// Returns its pid. This process has one thread.
    pub fn start(&mut self, mut command: Command) -> Result<i32> {
        if !self.stops_programs {
            return Ok(command.spawn().context("cannot run sh")?.id() as i32);
        }
        let arch = filter::NATIVE_ARCH.context("this CPU's system calls are unknown")?;
        let (mut gate, mut opener) = std::io::pipe()?;
        let Some(child) = host::sys::fork()? else {
            drop(opener);
            let program = filter::program(arch);
            // Root needs no promise to gain no privileges, so its programs may still be setuid.
            let install = || {
                sys::install_filter(&program).or_else(|_| {
                    nix::sys::prctl::set_no_new_privs()?;
                    sys::install_filter(&program)
                })
            };
            if gate.read_exact(&mut [0]).is_ok() && install().is_ok() {
                eprintln!("cannot run sh: {}", command.exec());
            }
            std::process::exit(CANNOT_RUN);
        };
        if let Err(errno) = sys::seize(child.as_raw()) {
            drop(opener);
            let _ = nix::sys::wait::waitpid(child, None);
            return Err(errno).context("ptrace is refused");
        }
        opener.write_all(&[0])?;
        Ok(child.as_raw())
    }

    /// None when the time is up, or `pipe` has to be read for a thread to go on.
    fn wait(deadline: Option<Instant>, pipe: Option<BorrowedFd>) -> Result<Option<(i32, i32)>> {
        let wait = |blocks| loop {
            match sys::wait_for_any(blocks) {
                Err(Errno::EINTR) => {}
                Err(Errno::ECHILD) if !blocks => return Ok(None),
                outcome => return outcome,
            }
        };
        if deadline.is_none() && pipe.is_none() {
            return Ok(wait(true)?);
        }
        if let Some(found) = wait(false)? {
            return Ok(Some(found));
        }
        let children = SigSet::from(Signal::SIGCHLD);
        let signals = SignalFd::with_flags(&children, SfdFlags::SFD_CLOEXEC)?;
        let mask = children.thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
        let found = wait(false);
        if found == Ok(None) {
            let watched = [signals.as_fd()].into_iter().chain(pipe);
            let mut watched: Vec<_> = watched
                .map(|fd| PollFd::new(fd, PollFlags::POLLIN))
                .collect();
            let left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
            let left = left.and_then(|left| PollTimeout::try_from(left.as_millis() + 1).ok());
            let _ = poll(&mut watched, left.unwrap_or(PollTimeout::NONE));
        }
        mask.thread_set_mask()?;
        Ok(found?)
    }

    /// `pipe` is the reading end of an output.
    pub fn next(&mut self, deadline: Option<Instant>, pipe: Option<BorrowedFd>) -> Result<Event> {
        loop {
            if let Some((task, how)) = self.stopped.take() {
                sys::resume(task, how);
            }
            if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
                return Ok(Event::TimedOut);
            }
            // What cannot be seen may fill the pipe too.
            let may_fill = !self.printing.is_empty() || !self.decoder.unseen.is_empty();
            let pipe = pipe.filter(|_| may_fill);
            let event = match Tracer::wait(deadline, pipe)? {
                Some((task, status)) => self.follow(task, status),
                None => pipe.map(|_| Event::Output),
            };
            if let Some(event) = event {
                return Ok(event);
            }
        }
    }

    fn forget(&mut self, task: i32) {
        self.tasks.remove(&task);
        self.under_way.remove(&task);
        self.printing.remove(&task);
        self.stacks.forget(task);
    }

    fn follow(&mut self, id: i32, status: i32) -> Option<Event> {
        if !libc::WIFSTOPPED(status) {
            self.forget(id);
            return Some(Event::Ended(id, ExitStatus::from_raw(status)));
        }
        let (signal, event) = (libc::WSTOPSIG(status), status >> 16);
        self.stopped = Some((id, Resume::Run(0)));
        match event {
            libc::PTRACE_EVENT_SECCOMP => return self.enter(id),
            libc::PTRACE_EVENT_EXEC => self.forget(id),
            libc::PTRACE_EVENT_STOP if signal != libc::SIGTRAP => {
                self.stopped = Some((id, Resume::Listen))
            }
            0 if signal == sys::SYSCALL_STOP => return self.leave(id),
            0 => self.stopped = Some((id, Resume::Run(signal))),
            _ => {}
        }
        None
    }

    fn enter(&mut self, id: i32) -> Option<Event> {
        let info = match sys::syscall_info(id) {
            Err(Errno::EIO) => {
                self.decoder.unseen.insert("a kernel before 5.3");
                return None;
            }
            info => info.ok()?,
        };
        let has_room = self.tasks.len() < MOST_PIDFDS;
        let task = self
            .tasks
            .entry(id)
            .or_insert_with(|| Task::new(id, has_room));
        let decoded = self.decoder.enter(task, &info)?;
        self.stopped = Some((id, Resume::ToCallsEnd));
        let Decoded::Call(mut entered) = decoded else {
            self.printing.insert(id);
            return None;
        };
        let top = &mut [0; stacks::PIECE as usize];
        let top = entered.read_ahead(task, info.stack, top);
        entered.call.stack = self.stacks.capture(task, &info, top);
        self.under_way.insert(id, entered);
        Some(Event::Entering)
    }

    fn leave(&mut self, id: i32) -> Option<Event> {
        if self.printing.remove(&id) {
            return Some(Event::Output);
        }
        let (entered, result) = (
            self.under_way.remove(&id)?,
            sys::syscall_info(id).ok()?.number,
        );
        let returned = self.decoder.leave(self.tasks.get(&id)?, entered, result);
        returned.map(Event::Returned)
    }

    /// The call at whose start a thread is stopped.
    pub fn entering(&mut self) -> Option<&mut Call> {
        Some(&mut self.under_way.get_mut(&self.stopped?.0)?.call)
    }

    /// The interfaces that the program has used, whose I/O cannot be seen.
    pub fn unseen(&self) -> &BTreeSet<&'static str> {
        &self.decoder.unseen
    }

    /// A debugger or a leak checker cannot work while it is traced itself.
    pub fn has_seen_ptrace(&self) -> bool {
        self.decoder.has_used_ptrace
    }

    pub fn stacks(&self) -> Vec<Vec<Frame>> {
        self.stacks.symbolize()
    }
}
