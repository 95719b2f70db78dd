//! Requests that move or replace a disk's bytes, or watch them. They take long, so none holds the supervisor.

use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use indicatif::ProgressBar;
use scsi::Attention;

use super::paths::DEVICE_PATIENCE;
use super::{Daemon, spawn};
use crate::control::{Connection, Frame, Moment, SaveHeader, TraceHeader, pack_trace};
use crate::disk::{Disk, Trace};
use crate::frontend::tcmu::identity;
use crate::host::{BlockDevice, Uevents, Usage};
use crate::image::{Image, PIECE};
use crate::lio::Export;

const TRACE_INTERVAL: Duration = Duration::from_millis(50);

/// Opens the image of a cfgstring. Opening a pipe could wait for ever.
pub fn open_image(path: &Path) -> Result<Image> {
    let kind = std::fs::metadata(path)
        .with_context(|| format!("cannot open the image {path:?}"))?
        .file_type();
    ensure!(
        !std::os::unix::fs::FileTypeExt::is_fifo(&kind),
        "the image {path:?} is a pipe; use 'tcmu-mem create --from'"
    );
    Image::open(path, ProgressBar::hidden())
}

/// Fills a disk from its `from=` option. It answers "becoming ready" meanwhile.
pub fn load_in_background(disk: Arc<Disk>) -> Result<()> {
    spawn("load", move || {
        let load = || {
            let path = disk
                .state()
                .record
                .options
                .from
                .clone()
                .context("it has no image")?;
            disk.discard_all()?;
            disk.finish_making(open_image(&path)?.read(|offset, bytes| disk.load(offset, bytes))?)
        };
        match load() {
            Ok(()) => log::info!("{}: its image is loaded", disk.name()),
            Err(error) => {
                log::error!("{}: not ready: {error:#}", disk.name());
                let _ = disk.condemn(format!(
                    "{error:#}; then delete the disk and create it again"
                ));
            }
        }
    })
}

/// Replaces a disk's bytes such that no page cache keeps the old ones or writes them back.
fn swap_contents(
    disk: &Disk,
    devices: &[BlockDevice],
    attention: Attention,
    swap: impl FnOnce() -> Result<()>,
) -> Result<()> {
    BlockDevice::drop_page_caches(devices.iter().flat_map(BlockDevice::stack))?;
    swap()?;
    for device in devices {
        device.revalidate()?;
        Uevents::announce_change(device, Instant::now() + DEVICE_PATIENCE)?;
    }
    // The kernel has heard the news on our account, and whoever asks next should hear it too.
    if !devices.is_empty() {
        disk.change(|state| state.announce(attention));
    }
    Ok(())
}

fn mounted(devices: &[BlockDevice]) -> Option<String> {
    let usage = Usage::now();
    devices.iter().find_map(|device| usage.mounted(device))
}

impl Daemon {
    fn disk_and_devices(&self, name: &str) -> Result<(Arc<Disk>, Vec<BlockDevice>)> {
        let supervisor = self.supervisor();
        let entry = supervisor.entry(name)?;
        Ok((entry.disk.clone(), entry.local_devices(&Export::all())))
    }

    pub(super) fn rollback(&self, name: &str, tag: &str) -> Result<()> {
        let (disk, devices) = self.disk_and_devices(name)?;
        disk.instant(Some(tag))?;
        if let Some(user) = mounted(&devices) {
            bail!("cannot roll {name:?} back: {user}; unmount it first");
        }
        swap_contents(&disk, &devices, Attention::MediumChanged, || {
            disk.rollback(tag)
        })
    }

    pub(super) fn power_on(&self, name: &str, force: bool) -> Result<()> {
        let (disk, devices) = self.disk_and_devices(name)?;
        if !disk.disarm()? {
            return Ok(());
        }
        if let Some(user) = mounted(&devices).filter(|_| !force) {
            bail!(
                "{name:?} stays off: {user}, and would write what it remembers from before the cut; unmount it first, or add --force"
            );
        }
        swap_contents(&disk, &devices, Attention::PowerOn, || disk.power_on())
    }

    pub(super) fn save(&self, connection: &mut Connection, what: &Moment) -> Result<()> {
        let disk = self.supervisor().disk(&what.name)?;
        let instant = disk.instant(what.tag.as_deref())?;
        drop(disk);
        connection.reply(&Ok(SaveHeader {
            size: instant.size,
            used: instant.used_bytes(),
        }))?;
        let mut buffer = vec![0; PIECE];
        let mut offset = 0;
        while offset < instant.size {
            let left = instant.size - offset;
            let near = instant.extent(offset, left.min(PIECE as u64));
            if near.mapped {
                let bytes = &mut buffer[..near.len as usize];
                instant.read(offset, bytes);
                connection.send_frame(Frame::Bytes(offset, bytes))?;
            }
            offset += if near.mapped {
                near.len
            } else {
                instant.extent(offset, left).len
            };
        }
        let size = instant.size;
        // The memory is back by the time that the command returns.
        drop(instant);
        connection.send_frame(Frame::End(size))
    }

    pub(super) fn trace(
        &self,
        connection: &mut Connection,
        name: &str,
        duration: Duration,
    ) -> Result<()> {
        let (disk, header) = {
            let supervisor = self.supervisor();
            let entry = supervisor.entry(name)?;
            let record = entry.disk.state().record.clone();
            let serial = identity(&record, entry.backstore.as_ref()).serial;
            (
                entry.disk.clone(),
                TraceHeader {
                    name: record.name,
                    serial,
                    size: record.size,
                    block_size: record.block_size,
                },
            )
        };
        let trace = Arc::new(Trace::begin());
        let end = Instant::now() + duration;
        let ours = disk
            .change(|state| Arc::ptr_eq(state.trace.get_or_insert_with(|| trace.clone()), &trace));
        ensure!(
            ours,
            "{name:?} is being traced already; wait for that trace to end"
        );
        let send = |connection: &mut Connection| {
            let (commands, dropped) = trace.take();
            connection
                .send_frame(Frame::Bytes(dropped, &pack_trace(&commands)))
                .map(|()| dropped)
        };
        let mut stream = || {
            connection.reply(&Ok(&header))?;
            while let Some(left) = end
                .checked_duration_since(Instant::now())
                .filter(|_| disk.state().volume.is_on_file())
            {
                std::thread::sleep(left.min(TRACE_INTERVAL));
                send(connection)?;
            }
            anyhow::Ok(())
        };
        let streamed = stream();
        disk.change(|state| state.trace = None);
        streamed?;
        let dropped = send(connection)?;
        connection.send_frame(Frame::End(dropped))
    }
}
