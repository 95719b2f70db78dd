//! Whether the kernel reads each socket of a new device.
//!
//! A socket's receiver is a work item that blocks for as long as the socket lives. If the kernel needs over 10 ms to
//! make a worker, the workqueue's rescuer takes all that are pending, and never gets past the first. A request on
//! another socket then waits for its timeout. After a restart that is short, and the old receivers' workers are idle,
//! so reconnections are not checked.

use std::io::{self, Write};
use std::time::{Duration, Instant};

use rustix::io::ioctl_fionread;

use super::connection::Socket;
use super::wire::SIMPLE_MAGIC;

const START_TIMEOUT: Duration = Duration::from_secs(1);

/// Every reply to the kernel begins with this, so it can be sent before the first request has come.
pub const SENT_AHEAD: &[u8] = &[SIMPLE_MAGIC.to_be_bytes()[0]];

/// Sends `SENT_AHEAD` on each of our ends, and waits until it has gone from the kernel's.
pub fn have_started(ours: &[Socket], theirs: &[Socket]) -> io::Result<bool> {
    for mut socket in ours {
        socket.write_all(SENT_AHEAD)?;
    }
    let began = Instant::now();
    for socket in theirs {
        while ioctl_fionread(socket)? > 0 {
            if began.elapsed() > START_TIMEOUT {
                return Ok(false);
            }
            std::thread::sleep(Duration::from_micros(200));
        }
    }
    Ok(true)
}
