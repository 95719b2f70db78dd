//! The terminal's system calls that nix has no safe form of.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::pty::Winsize;
use nix::sys::signal::SigSet;

nix::ioctl_read_bad!(get_size, libc::TIOCGWINSZ, Winsize);
nix::ioctl_write_ptr_bad!(set_size, libc::TIOCSWINSZ, Winsize);
nix::ioctl_write_int_bad!(take_terminal, libc::TIOCSCTTY);

fn winsize([ws_row, ws_col]: [u16; 2]) -> Winsize {
    Winsize {
        ws_row,
        ws_col,
        ws_xpixel: 0,
        ws_ypixel: 0,
    }
}

pub fn window_size(terminal: &File) -> Option<[u16; 2]> {
    let mut size = winsize([0; 2]);
    // SAFETY: the kernel writes one `winsize`.
    unsafe { get_size(terminal.as_raw_fd(), &mut size) }.ok()?;
    Some([size.ws_row, size.ws_col])
}

pub fn set_window_size(terminal: &File, size: [u16; 2]) -> nix::Result<()> {
    // SAFETY: the kernel reads one `winsize`.
    unsafe { set_size(terminal.as_raw_fd(), &winsize(size)) }.map(drop)
}

/// The command leads a new session, with this one of its descriptors as the controlling terminal.
pub fn in_new_session(command: &mut Command, terminal: Option<RawFd>) {
    let prepare = move || -> io::Result<()> {
        nix::unistd::setsid()?;
        if let Some(terminal) = terminal {
            // SAFETY: the request takes an integer.
            unsafe { take_terminal(terminal, 0) }?;
        }
        Ok(SigSet::empty().thread_set_mask()?)
    };
    // SAFETY: the closure makes only system calls, which is allowed between fork and exec.
    unsafe { command.pre_exec(prepare) };
}
