//! The guest's ends of the command's standard input, output and error.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::poll::{PollFd, PollFlags, poll};

use crate::vm::channel::{CHUNK, Message, Sender};
use crate::vm::job::Job;
use crate::vm::sys;

/// How long a process that the command has left behind may go on writing, as `tee` would.
const GRACE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Flags {
    /// For each stream, that the host's reader has gone.
    pub closed: [AtomicBool; 3],
    /// Every writer has been killed, though one may be stuck in the kernel.
    killed: AtomicBool,
}

pub struct Streams {
    pub input: mpsc::Sender<Vec<u8>>,
    pub terminal: Option<File>,
    pub flags: Arc<Flags>,
}

pub struct Outputs(Vec<JoinHandle<()>>, Arc<Flags>);

/// The end of a pipe's input closes it. A terminal gets a key for that, and may be read again.
fn feed(mut input: File, end_key: Option<u8>, chunks: Receiver<Vec<u8>>, host: &Sender) {
    loop {
        host.send(Message::WantInput);
        let chunk = match (chunks.recv().unwrap_or_default(), end_key) {
            (chunk, _) if !chunk.is_empty() => chunk,
            (_, Some(key)) => vec![key],
            (_, None) => return,
        };
        if input.write_all(&chunk).is_err() {
            return;
        }
    }
}

fn drain(mut output: File, stream: u8, flags: &Flags, host: &Sender) {
    let mut bytes = vec![0; CHUNK];
    while !flags.closed[usize::from(stream)].load(Relaxed) {
        let is_last_look = flags.killed.load(Relaxed);
        match poll(
            &mut [PollFd::new(output.as_fd(), PollFlags::POLLIN)],
            500u16,
        ) {
            Ok(0) if is_last_look => return,
            Ok(0) | Err(_) => {}
            Ok(_) => match output.read(&mut bytes) {
                Ok(0) | Err(_) => return,
                Ok(len) => host.send(Message::Data(stream, bytes[..len].to_vec())),
            },
        }
    }
}

/// Gives the command a terminal for each stream that is one on the host, and a pipe for each other.
pub fn connect(job: &Job, command: &mut Command, host: &Sender) -> io::Result<(Streams, Outputs)> {
    let terminal = job.terminal.as_ref();
    let on_terminal = terminal.map_or([false; 3], |terminal| terminal.streams);
    let pair = terminal.map(|terminal| terminal.open()).transpose()?;
    let ends = |stream: usize| -> io::Result<(File, OwnedFd)> {
        if let Some((ours, theirs)) = pair.as_ref().filter(|_| on_terminal[stream]) {
            return Ok((ours.try_clone()?, theirs.try_clone()?));
        }
        let (reader, writer) = io::pipe()?;
        Ok(match stream {
            0 => (OwnedFd::from(writer).into(), reader.into()),
            _ => (OwnedFd::from(reader).into(), writer.into()),
        })
    };
    let (flags, mut threads) = (Arc::new(Flags::default()), Vec::new());
    let mut output = |stream: u8| {
        let (ours, theirs) = ends(stream.into())?;
        let (flags, host) = (flags.clone(), host.clone());
        threads.push(thread::spawn(move || drain(ours, stream, &flags, &host)));
        io::Result::Ok(theirs)
    };
    if on_terminal == [true, false, false] {
        // For what is written to `/dev/tty`.
        output(0)?;
    }
    let stdout = output(1)?;
    let is_merged = job.merged_output || (on_terminal[1] && on_terminal[2]);
    let stderr = if is_merged {
        stdout.try_clone()?
    } else {
        output(2)?
    };

    let ((ours, stdin), (input, chunks), feeder) = (ends(0)?, mpsc::channel(), host.clone());
    let end_key = (terminal.filter(|_| on_terminal[0])).map(|terminal| terminal.end_of_input());
    thread::spawn(move || feed(ours, end_key, chunks, &feeder));
    command.stdin(stdin).stdout(stdout).stderr(stderr);
    let controlling = on_terminal.iter().position(|&is_terminal| is_terminal);
    sys::in_new_session(command, controlling.map(|stream| stream as i32));
    let streams = Streams {
        input,
        terminal: pair.map(|(ours, _)| ours),
        flags: flags.clone(),
    };
    Ok((streams, Outputs(threads, flags)))
}

impl Outputs {
    /// Returns when all that has been written is sent.
    pub fn finish(self, kill_writers: impl FnOnce()) {
        let began = Instant::now();
        while began.elapsed() < GRACE && !self.0.iter().all(JoinHandle::is_finished) {
            thread::sleep(Duration::from_millis(5));
        }
        kill_writers();
        self.1.killed.store(true, Relaxed);
        self.0.into_iter().for_each(|thread| drop(thread.join()));
    }
}
