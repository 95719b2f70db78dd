//! The host's side of a running command: its input, output and signals.

use std::fs::File;
use std::io::{self, BufReader, ErrorKind, IsTerminal, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::Signal::{
    self, SIGALRM, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH,
};
use nix::sys::signal::{SigSet, raise};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::termios::Termios;

use super::channel::{CHUNK, Message, Sender, receive};
use super::job::Job;
use super::terminal::{Terminal, is_in_background, set_modes, standard_streams, window_size};
use crate::host::read_attribute;

const ENDING: [Signal; 4] = [SIGTERM, SIGINT, SIGHUP, SIGQUIT];
const OTHERS: [Signal; 4] = [SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH];
/// A guest that takes longer to pass a signal on is taken to hang.
const SIGNAL_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Ending {
    pub wait_status: i32,
    pub ran_out_of_memory: bool,
    pub notes: Vec<String>,
}

/// Ends this process by that signal, unless it is ignored. A core dump of ours would help nobody.
pub fn end_by(signal: i32) {
    let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
    if let Ok(signal) = Signal::try_from(signal) {
        let _ = SigSet::from(signal).thread_unblock();
        let _ = raise(signal);
    }
}

/// Another process may have made a shared descriptor non-blocking.
fn when_ready<T>(
    file: &File,
    event: PollFlags,
    mut call: impl FnMut(&File) -> io::Result<T>,
) -> io::Result<T> {
    loop {
        match call(file) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {
                let _ = poll(&mut [PollFd::new(file.as_fd(), event)], PollTimeout::NONE);
            }
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}

fn write_output(file: &File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        bytes = &bytes[when_ready(file, PollFlags::POLLOUT, |mut file| file.write(bytes))?..];
    }
    Ok(())
}

fn send_input(input: &File, wanted: Receiver<()>, guest: &Sender, failure: &OnceLock<io::Error>) {
    let is_terminal = input.is_terminal();
    for () in wanted {
        while is_in_background(input) {
            thread::sleep(Duration::from_millis(200));
        }
        let mut bytes = vec![0; CHUNK];
        let read = when_ready(input, PollFlags::POLLIN, |mut file| file.read(&mut bytes));
        bytes.truncate(*read.as_ref().unwrap_or(&0));
        // A terminal that has hung up, or the input that `nohup` leaves, has simply ended.
        if let Err(error) = read
            && !is_terminal
            && error.raw_os_error() != Some(libc::EBADF)
        {
            let _ = failure.set(error);
        }
        guest.send(Message::Data(0, bytes));
    }
}

/// Not those that the caller has set to be ignored, as `nohup` does.
fn watched_signals() -> SigSet {
    let status = read_attribute("/proc/self/status").unwrap_or_default();
    let mask = |line: &str| u64::from_str_radix(line.strip_prefix("SigIgn:")?.trim(), 16).ok();
    let ignored = status.lines().find_map(mask).unwrap_or(0);
    (ENDING.into_iter().chain(OTHERS))
        .filter(|&signal| ignored & 1 << (signal as i32 - 1) == 0)
        .collect()
}

fn send_signals(signals: &SignalFd, passed: Receiver<()>, guest: &Sender, modes: Option<Termios>) {
    while let Ok(Some(signal)) = signals.read_signal() {
        let number = signal.ssi_signo as i32;
        if number == SIGWINCH as i32 {
            guest.send(Message::Resize(window_size().unwrap_or_default()));
            continue;
        }
        // A terminal signals the whole group.
        let to_group = signal.ssi_code == libc::SI_KERNEL;
        guest.send(Message::Signal { number, to_group });
        if passed.recv_timeout(SIGNAL_TIMEOUT) == Err(mpsc::RecvTimeoutError::Timeout)
            && ENDING.iter().any(|&ending| ending as i32 == number)
        {
            modes.iter().for_each(set_modes);
            end_by(number);
        }
    }
}

/// Starts the command and serves it until it ends. None if the machine ends first.
pub fn relay(channel: &UnixStream, job: &Job) -> Result<Option<Ending>> {
    let guest = Sender::new(OwnedFd::from(channel.try_clone()?).into());
    let [input, output, errors] = standard_streams()?;
    let watched = watched_signals();
    watched.thread_block()?;
    let signals = SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC)?;
    let modes = job.terminal.as_ref().and_then(Terminal::make_raw);

    let ((want, wanted), (pass, passed)) = (mpsc::channel(), mpsc::channel());
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    guest.send(Message::Start { since_epoch });
    let (for_input, for_signals, modes_before) = (guest.clone(), guest.clone(), modes.clone());
    let (terminal, input_failure) = (input.try_clone()?, Arc::new(OnceLock::new()));
    let failure = input_failure.clone();
    thread::spawn(move || send_input(&input, wanted, &for_input, &failure));
    thread::spawn(move || send_signals(&signals, passed, &for_signals, modes_before));

    let (mut channel, mut notes) = (BufReader::new(channel), Vec::new());
    let mut serve = || {
        while let Ok(message) = receive(&mut channel) {
            match message {
                Message::Data(0, bytes) => drop(write_output(&terminal, &bytes)),
                Message::Data(stream, bytes) => {
                    match write_output(if stream == 1 { &output } else { &errors }, &bytes) {
                        Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                            guest.send(Message::Close(stream))
                        }
                        // The command has been told that it was written, so its status would be false.
                        written => written.context("cannot write the command's output")?,
                    }
                }
                Message::WantInput => drop(want.send(())),
                Message::Signalled => drop(pass.send(())),
                Message::Note(note) => notes.push(note),
                Message::Failed(cause) => bail!("{cause}"),
                Message::Exit {
                    wait_status,
                    ran_out_of_memory,
                } => {
                    return Ok(Some(Ending {
                        wait_status,
                        ran_out_of_memory,
                        notes: std::mem::take(&mut notes),
                    }));
                }
                other => bail!("the machine has sent {other:?}"),
            }
        }
        Ok(None)
    };
    let ending = serve();
    modes.iter().for_each(set_modes);
    if let Some(error) = input_failure.get() {
        bail!("cannot read the command's input, so it has seen only a part: {error}");
    }
    ending
}
