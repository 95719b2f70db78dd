//! Filling a disk from the `from=` image of its cfgstring.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use serde::{Deserialize, Serialize};

use super::events::spawn;
use crate::api::{Connection, ErrorKind, Frame, require};
use crate::engine::Disk;
use crate::host::{Helper, write_attribute};
use crate::image::{Image, for_each_run};

/// An image may lie on one of our own disks, so only a helper process opens it.
#[derive(Serialize, Deserialize)]
pub struct ReadImage {
    pub path: PathBuf,
    /// Otherwise it sends the image's frames to its standard output, a socket.
    pub only_check: bool,
}

impl Helper for ReadImage {
    const NAME: &str = "image";

    fn perform(self) -> Result<()> {
        let path = &self.path;
        // An archive may ask for any amount of memory, and the daemon's exemption is not for that.
        let _ = write_attribute("/proc/self/oom_score_adj", "0");
        let found =
            std::fs::metadata(path).with_context(|| format!("cannot open the image {path:?}"))?;
        // Opening a pipe could wait for ever.
        require!(
            !found.file_type().is_fifo(),
            Invalid,
            "the image {path:?} is a pipe; use 'tcmu-mem create --from'"
        );
        let image = Image::open(path, ProgressBar::hidden())?;
        if self.only_check {
            return Ok(());
        }
        let mut daemon = Connection::new(std::io::stdout().as_fd().try_clone_to_owned()?.into());
        image.send(&mut daemon, true)
    }
}

/// Stores an image's frames but for their zeros, and makes the disk ready after the last.
pub fn receive_image(sender: &mut Connection, disk: &Disk) -> crate::api::Result<()> {
    loop {
        match sender.receive_frame()? {
            Frame::Bytes(offset, []) => disk.load(offset, &[])?,
            Frame::Bytes(offset, bytes) => {
                for_each_run(offset, bytes, |offset, run| disk.load(offset, run))?
            }
            Frame::End(len) => return disk.finish_loading(len),
        }
    }
}

fn load(disk: &Disk) -> Result<()> {
    let path = disk.config().options.from.context("it has no image")?;
    disk.discard_all()?;
    let (ours, theirs) = UnixStream::pair()?;
    let reader = ReadImage {
        path,
        only_check: false,
    }
    .start(OwnedFd::from(theirs).into())?;
    let received = receive_image(&mut Connection::new(ours), disk);
    match (received, reader.wait()) {
        // A reader that stops sending has said why.
        (Err(error), Err(cause)) if error.kind == ErrorKind::Disconnected => Err(cause),
        (received, _) => Ok(received?),
    }
}

/// The disk answers "becoming ready" meanwhile.
pub fn load_in_background(disk: Arc<Disk>) -> Result<()> {
    spawn("load", move || match load(&disk) {
        Ok(()) => log::info!("{}: its image is loaded", disk.name()),
        Err(error) => {
            log::error!("{}: not ready: {error:#}", disk.name());
            let _ = disk.fail(format!(
                "{error:#}; then delete the disk and create it again"
            ));
        }
    })
}
