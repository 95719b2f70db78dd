//! The caller's terminal, and the pseudo-terminal that stands for it in the guest.

use std::fs::File;
use std::io::{self, IsTerminal};
use std::os::fd::{AsFd, OwnedFd};

use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::termios::{
    InputFlags, LocalFlags, OutputFlags, SetArg, SpecialCharacterIndices, Termios, cfmakeraw,
    tcgetattr, tcsetattr,
};
use nix::unistd::{getpgrp, tcgetpgrp};
use serde::{Deserialize, Serialize};

use super::sys;

/// Standard input, output and error, with no buffer.
pub fn standard_streams() -> io::Result<[File; 3]> {
    let [input, output, errors] = [
        io::stdin().as_fd(),
        io::stdout().as_fd(),
        io::stderr().as_fd(),
    ]
    .map(|stream| stream.try_clone_to_owned());
    Ok([input?, output?, errors?].map(File::from))
}

/// A job that reads its terminal from the background is stopped.
pub fn is_in_background(terminal: &File) -> bool {
    tcgetpgrp(terminal).is_ok_and(|group| group != getpgrp())
}

/// Rows and columns.
pub fn window_size() -> Option<[u16; 2]> {
    standard_streams().ok()?.iter().find_map(sys::window_size)
}

#[derive(Serialize, Deserialize)]
pub struct Terminal {
    /// Which of standard input, output and error it is.
    pub streams: [bool; 3],
    /// The guest edits lines and turns keys into signals. Otherwise the host goes on doing so, since another
    /// program of the pipeline may use the terminal.
    interactive: bool,
    size: [u16; 2],
    flags: [u32; 3],
    keys: Vec<u8>,
}

impl Terminal {
    pub fn of_this_process() -> Option<Terminal> {
        let files = standard_streams().ok()?;
        let modes = files.iter().find_map(|file| tcgetattr(file).ok())?;
        let streams = files.each_ref().map(File::is_terminal);
        Some(Terminal {
            streams,
            interactive: streams[0] && streams[1] && !is_in_background(&files[0]),
            size: window_size().unwrap_or_default(),
            flags: [
                modes.input_flags.bits(),
                modes.output_flags.bits(),
                modes.local_flags.bits(),
            ],
            keys: modes.control_chars.to_vec(),
        })
    }

    /// On the host. Returns the modes to go back to.
    pub fn make_raw(&self) -> Option<Termios> {
        let before = tcgetattr(io::stdin()).ok().filter(|_| self.interactive)?;
        let mut raw = before.clone();
        cfmakeraw(&mut raw);
        set_modes(&raw);
        Some(before)
    }

    pub fn end_of_input(&self) -> u8 {
        self.keys[SpecialCharacterIndices::VEOF as usize]
    }

    /// In the guest. Returns our side and the command's.
    pub fn open(&self) -> io::Result<(File, OwnedFd)> {
        let pair = nix::pty::openpty(None, None)?;
        let mut modes = tcgetattr(&pair.slave)?;
        modes.input_flags = InputFlags::from_bits_retain(self.flags[0]);
        modes.output_flags = OutputFlags::from_bits_retain(self.flags[1]);
        modes.local_flags = LocalFlags::from_bits_retain(self.flags[2]);
        modes.control_chars.copy_from_slice(&self.keys);
        if !self.interactive {
            modes.output_flags.remove(OutputFlags::OPOST);
            modes.local_flags.remove(LocalFlags::ECHO);
        }
        tcsetattr(&pair.slave, SetArg::TCSANOW, &modes)?;
        for side in [&pair.master, &pair.slave] {
            fcntl(side, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC))?;
        }
        let master = File::from(pair.master);
        sys::set_window_size(&master, self.size)?;
        Ok((master, pair.slave))
    }
}

pub fn set_modes(modes: &Termios) {
    let _ = tcsetattr(io::stdin(), SetArg::TCSANOW, modes);
}
