//! Filling a disk from an image. The daemon only stores bytes: a client or a helper process decodes them.

use std::net::Shutdown;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use indicatif::ProgressBar;
use serde::{Deserialize, Serialize};

use crate::api::{
    self, Connection, Error, ErrorKind, Frame, ImageOptions, LoadStep, PROTOCOL, mismatch, require,
};
use crate::daemon::state::events::spawn;
use crate::engine::{Disk, Hidden, Watcher, new_id};
use crate::host::{Helper, sys, write_attribute};
use crate::image::{Image, for_each_run};
use crate::transport::nbd;

/// An image may lie on one of our own disks, so only a helper process opens it.
#[derive(Serialize, Deserialize)]
pub struct ReadImage {
    pub path: PathBuf,
    pub options: ImageOptions,
    /// Otherwise it sends the image's frames to its standard output, a socket.
    pub only_check: bool,
}

impl Helper for ReadImage {
    const NAME: &str = "image";

    fn perform(self) -> Result<()> {
        let path = &self.path;
        // A decompressor may take much memory, and the daemon's exemption is not for that.
        let _ = write_attribute("/proc/self/oom_score_adj", "0");
        // Opening a pipe could wait for ever.
        require!(
            !std::fs::metadata(path).is_ok_and(|found| found.file_type().is_fifo()),
            Invalid,
            "the image {path:?} is a pipe; use 'tcmu-mem create' with `from`"
        );
        let warn = |warning: &str| eprintln!("{}", api::one_line(warning));
        let image = Image::open(path, self.options, ProgressBar::hidden(), warn)?;
        if self.only_check {
            return Ok(());
        }
        let mut daemon = Connection::new(std::io::stdout().as_fd().try_clone_to_owned()?.into());
        image.send(&mut daemon, PROTOCOL)
    }
}

/// Stores frames but for their zeros, and returns the first of another kind.
fn store_frames(sender: &mut Connection, disk: &Disk) -> api::Result<Frame<'static>> {
    loop {
        match sender.receive_frame()? {
            Frame::Bytes(offset, []) => disk.load(offset, &[])?,
            Frame::Bytes(offset, bytes) => {
                for_each_run(offset, bytes, |offset, run| disk.load(offset, run))?
            }
            Frame::End(len) => return Ok(Frame::End(len)),
            Frame::Step(step) => return Ok(Frame::Step(step)),
        }
    }
}

/// Replies, and serves the disk on the socket that the client then passes.
pub fn serve_hidden(
    client: &mut Connection,
    reply: impl Serialize,
    hidden: &Hidden,
) -> api::Result<nbd::Client> {
    client.reply(Ok(reply))?;
    let socket = sys::receive_descriptor(client.socket()).ok_or_else(Error::disconnected)?;
    Ok(nbd::Client::serve(socket.into(), &hidden.0, None)?)
}

/// Ends a wait for the sender.
struct HangUp(UnixStream);

impl Watcher for HangUp {
    fn wake(&self) {
        let _ = self.0.shutdown(Shutdown::Read);
    }
}

/// Fills an empty disk, and returns the image's length. It ends at once if the disk that it is for is deleted.
pub fn receive_image(sender: &mut Connection, disk: &Disk, meant_for: &Disk) -> api::Result<u64> {
    let hang_up = Arc::new(HangUp(sender.socket().try_clone()?));
    meant_for.add_deletion_watcher(Arc::downgrade(&hang_up) as _);
    receive_steps(sender, disk).map_err(|error| match meant_for.is_deleted() {
        true => api::error!(
            NotFound,
            "the disk was deleted while its image was being loaded"
        ),
        false => error,
    })
}

fn receive_steps(sender: &mut Connection, disk: &Disk) -> api::Result<u64> {
    let out_of_order = || mismatch("the steps of a load are out of order");
    let (mut unpacked, mut converted, mut clients) = (None, None, Vec::new());
    loop {
        clients.retain(nbd::Client::is_connected);
        let served = match store_frames(sender, disk)? {
            Frame::End(len) => {
                clients.clear();
                converted.map_or(Ok(()), |image| disk.load_from(&image))?;
                return Ok(len);
            }
            Frame::Step(LoadStep::Unpack) => {
                let hidden = unpacked.insert(disk.hidden_sibling(new_id(), None)?);
                let Frame::End(len) = store_frames(sender, &hidden.0)? else {
                    return Err(out_of_order());
                };
                hidden.0.finish_loading(len)?;
                continue;
            }
            Frame::Step(LoadStep::Zones(saved)) => {
                disk.expect_zones(saved);
                continue;
            }
            Frame::Step(LoadStep::ServeUnpacked) => unpacked.as_ref().ok_or_else(out_of_order)?,
            Frame::Step(LoadStep::ServeEmpty(size)) => {
                converted.insert(disk.hidden_sibling(new_id(), Some(size))?)
            }
            Frame::Bytes(..) => unreachable!("they have been stored"),
        };
        clients.push(serve_hidden(sender, (), served)?);
    }
}

/// As `receive_image`, from a helper process.
pub fn read_image(path: &Path, options: ImageOptions, disk: &Disk) -> Result<u64> {
    let (ours, theirs) = UnixStream::pair()?;
    let reader = ReadImage {
        path: path.to_owned(),
        options,
        only_check: false,
    }
    .start(OwnedFd::from(theirs).into())?;
    let received = receive_image(&mut Connection::new(ours), disk, disk);
    match (received, reader.wait()) {
        // A reader that stops sending has said why.
        (Err(error), Err(cause)) if error.kind == ErrorKind::Disconnected => Err(cause),
        (received, _) => Ok(received?),
    }
}

fn load(disk: &Disk) -> Result<()> {
    let options = disk.config().options;
    let path = options.from.context("it has no image")?;
    disk.discard_all()?;
    if let Some(warning) = disk.finish_loading(read_image(&path, options.image, disk)?)? {
        log::warn!("{}: {warning}", disk.name());
    }
    Ok(())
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
