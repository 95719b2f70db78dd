//! One connection's thread. It never touches the socket while it holds the disk's lock, so a stalled client
//! holds up no other.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, ppoll};

use super::transmission::{BATCH_BYTES, Pause, Terms, Transmission};
use crate::engine::Disk;
use crate::transport::alarm::Alarm;
use crate::transport::thread::contain_panic;

/// A TCP connection is held as one too: only the calls that all stream sockets share are used.
pub type Socket = UnixStream;

const INPUT_BYTES: usize = 256 << 10;
/// Buffers that one large request has grown are cut back to this.
const KEPT_BYTES: usize = 4 * BATCH_BYTES;
const BATCH_REQUESTS: usize = 256;

/// Bytes that have come and are not yet used.
#[derive(Default)]
struct Input {
    buffer: Vec<u8>,
    start: usize,
    end: usize,
}

impl Input {
    /// Reads once, with room for a request of `needed` bytes. Returns false at the end of the stream.
    fn fill(&mut self, mut socket: &Socket, needed: usize) -> io::Result<bool> {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.start, self.end) = (0, self.end - self.start);
        }
        let len = needed.max(INPUT_BYTES);
        if self.buffer.len() < len || self.buffer.len() > len.max(KEPT_BYTES) {
            self.buffer.resize(len, 0);
            self.buffer.shrink_to_fit();
        }
        match socket.read(&mut self.buffer[self.end..]) {
            Ok(read) => {
                self.end += read;
                Ok(read > 0)
            }
            Err(error) if error.kind() == io::ErrorKind::Interrupted => Ok(true),
            Err(error) => Err(error),
        }
    }
}

/// What the socket has to say within the time, of the events asked for and of a hang-up.
fn watch(
    socket: &Socket,
    events: PollFlags,
    alarm: &Alarm,
    time: Duration,
) -> io::Result<PollFlags> {
    let mut watched = [
        PollFd::new(socket.as_fd(), events),
        PollFd::new(alarm.descriptor(), PollFlags::POLLIN),
    ];
    match ppoll(&mut watched, Some(time.into()), None) {
        Ok(_) | Err(Errno::EINTR) => Ok(watched[0].revents().unwrap_or(PollFlags::POLLERR)),
        Err(errno) => Err(errno.into()),
    }
}

/// Returns true if the client has ended the connection on purpose. Requests that are held are dropped.
pub fn serve(socket: &Socket, disk: &Disk, terms: Terms, alarm: &Alarm) -> io::Result<bool> {
    contain_panic(|| serve_batches(socket, disk, terms, alarm)).unwrap_or_else(|| {
        log::error!(
            "{}: an NBD connection has panicked, and is closed",
            disk.name()
        );
        Err(io::ErrorKind::ConnectionAborted.into())
    })
}

fn serve_batches(
    mut socket: &Socket,
    disk: &Disk,
    terms: Terms,
    alarm: &Alarm,
) -> io::Result<bool> {
    let (mut transmission, mut input) = (Transmission::new(terms), Input::default());
    let (mut leaving, mut sent_ahead) = (false, terms.sent_ahead);
    loop {
        let mut session = disk.enter();
        // The kernel shuts a socket down when a request times out, and sends the request again or fails
        // it. What it had sent here must not land after that.
        if terms.kernel && !watch(socket, PollFlags::empty(), alarm, Duration::ZERO)?.is_empty() {
            return Ok(false);
        }
        let started = Instant::now();
        let (used, pause) = transmission.run_batch(
            &mut session,
            &input.buffer[input.start..input.end],
            BATCH_REQUESTS,
        );
        session.leave(started.elapsed());
        input.start += used;
        if let Some(unsent) = transmission.replies().bytes().get(sent_ahead..) {
            socket.write_all(unsent)?;
            sent_ahead = 0;
        }
        transmission.replies().clear(KEPT_BYTES);
        leaving |= pause == Pause::Close;

        let needed = if let Pause::Needs(len) = pause {
            Some(len)
        } else {
            None
        };
        let mut readable = needed.is_some();
        match transmission.time_to_next_release() {
            _ if pause == Pause::Full => continue,
            // A client that says goodbye is still owed its answers.
            None if leaving => return Ok(true),
            None => {}
            Some(time) => {
                let events = watch(
                    socket,
                    if readable {
                        PollFlags::POLLIN
                    } else {
                        PollFlags::empty()
                    },
                    alarm,
                    time,
                )?;
                alarm.silence();
                if events.intersects(PollFlags::POLLHUP | PollFlags::POLLERR) {
                    return Ok(leaving);
                }
                readable = !events.is_empty();
            }
        }
        if let Some(needed) = needed.filter(|_| readable)
            && !input.fill(socket, needed)?
        {
            return Ok(false);
        }
    }
}
