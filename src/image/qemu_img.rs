//! Running qemu-img, with this process's rights, on files and on the daemon's hidden disks.

use std::ffi::OsString;
use std::io::{self, BufRead, BufReader};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};

use indicatif::ProgressBar;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};
use nix::sys::socket::{MsgFlags, recv};

use crate::api::{Connection, Error, Format, Result, error};
use crate::host::sys;

/// Where an image's bytes are.
pub enum Location {
    /// An absolute path, which qemu-img cannot take for a URL.
    File(PathBuf),
    Nbd(UnixStream),
}

pub fn driver(format: Format) -> String {
    match format {
        Format::Vhd => "vpc".to_owned(),
        _ => format.to_string(),
    }
}

impl Location {
    /// The daemon has just replied that it awaits a socket.
    pub fn served_by(daemon: &Connection) -> Result<Location> {
        let (ours, theirs) = UnixStream::pair()?;
        sys::send_descriptor(daemon.socket(), theirs.as_fd()).map_err(|_| Error::disconnected())?;
        Ok(Location::Nbd(ours))
    }

    /// As `--image-opts` takes it.
    fn options(&self, format: Format) -> OsString {
        // Otherwise it cuts some VHDs down to whole cylinders.
        let size = match format {
            Format::Vhd => ",force_size_calc=current_size",
            _ => "",
        };
        let mut text = format!("driver={}{size},", driver(format)).into_bytes();
        match self {
            Location::File(path) => {
                let pieces: Vec<_> = path
                    .as_os_str()
                    .as_bytes()
                    .split(|&byte| byte == b',')
                    .collect();
                text.extend(b"file.filename=");
                text.extend(pieces.join(&b",,"[..]));
            }
            Location::Nbd(socket) => {
                let number = socket.as_raw_fd();
                text.extend(
                    format!("file.driver=nbd,file.server.type=fd,file.server.str={number}").bytes(),
                );
            }
        }
        OsString::from_vec(text)
    }
}

/// A hidden disk that fails may mean that the daemon has ended.
pub fn unless_gone(daemon: &Connection, error: Error) -> Error {
    let flags = MsgFlags::MSG_PEEK | MsgFlags::MSG_DONTWAIT;
    match recv(daemon.socket().as_raw_fd(), &mut [0], flags) {
        Err(nix::Error::EAGAIN) | Ok(1..) => error,
        _ => Error::disconnected(),
    }
}

pub struct QemuImg<'a> {
    pub command: Command,
    inherited: Vec<BorrowedFd<'a>>,
}

impl<'a> QemuImg<'a> {
    /// With the image that it reads.
    pub fn new(words: &[&str], source: &'a Location, format: Format) -> QemuImg<'a> {
        let mut command = Command::new("qemu-img");
        sys::tie_to_this_thread(&mut command)
            .args(words)
            .arg("--image-opts");
        let mut qemu_img = QemuImg {
            command,
            inherited: Vec::new(),
        };
        qemu_img.add_image(source, format);
        qemu_img
    }

    pub fn add_image(&mut self, location: &'a Location, format: Format) {
        self.command.arg(location.options(format));
        if let Location::Nbd(socket) = location {
            self.pass(socket.as_fd());
        }
    }

    pub fn pass(&mut self, descriptor: BorrowedFd<'a>) {
        self.inherited.push(descriptor);
    }

    fn spawn(mut self, stdout: Stdio, stderr: Stdio) -> Result<Child> {
        for descriptor in self.inherited {
            fcntl(descriptor, FcntlArg::F_SETFD(FdFlag::empty())).map_err(io::Error::from)?;
        }
        let command = self.command.env("LC_ALL", "C");
        let spawned = command.stdout(stdout).stderr(stderr).spawn();
        spawned.map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => error!(
                NotFound,
                "this format needs qemu-img, which is not on PATH; install qemu-utils (Debian, Ubuntu), qemu-tools (openSUSE) or qemu-img (Fedora, Arch)"
            ),
            _ => Error::of_file(&error).during("cannot run qemu-img"),
        })
    }

    pub fn output(self) -> Result<Output> {
        Ok(self
            .spawn(Stdio::piped(), Stdio::piped())?
            .wait_with_output()?)
    }

    /// For `convert -p`. The bar has its length, and `begun` hears when both images are open. Returns the
    /// complaint of a qemu-img that has failed.
    pub fn follow(self, progress: &ProgressBar, mut begun: impl FnMut()) -> Result<Option<String>> {
        let (said, writer) = io::pipe()?;
        let mut child = self.spawn(writer.try_clone()?.into(), writer.into())?;
        let mut words = Vec::new();
        for line in BufReader::new(said).split(b'\r') {
            let line = line?;
            let percent = String::from_utf8_lossy(&line)
                .trim()
                .strip_prefix('(')
                .and_then(|rest| rest.strip_suffix("/100%)")?.parse::<f64>().ok());
            match percent {
                Some(percent) if percent > 0.0 => {
                    begun();
                    progress.set_position(
                        (progress.length().unwrap_or(0) as f64 * percent / 100.0) as u64,
                    );
                }
                Some(_) => {}
                None => words.extend(line),
            }
        }
        Ok((!child.wait()?.success()).then(|| complaint(&words)))
    }
}

/// The first thing that it has said, without the options that we gave it.
pub fn complaint(said: &[u8]) -> String {
    let said = String::from_utf8_lossy(said);
    let line = said.lines().map(str::trim).find(|line| !line.is_empty());
    let line = line.unwrap_or("qemu-img was killed");
    let cause = line
        .strip_prefix("qemu-img: Could not open 'driver=")
        .and_then(|rest| rest.split_once("': "));
    cause.map_or(line.to_owned(), |(_, cause)| format!("qemu-img: {cause}"))
}
