//! Following TCMU's backstores: a new one makes a disk, and a disk goes with its backstore.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use scsi::Attention;
use uio::netlink::{self, Events};
use uio::{Backstore, Geometry};

use super::contents::load_in_background;
use super::making::new_id;
use super::supervisor::{Supervisor, stand_in};
use super::{Event, send_later, spawn};
use crate::config::{
    DEFAULT_BLOCK_SIZE, MAX_NAME_LEN, Options, Origin, SUBTYPE, check_size, human_size,
    parse_block_size,
};
use crate::disk::{Disk, Phase, Record};
use crate::frontend::tcmu::Worker;
use crate::lio;

/// How long a restored disk of `run` stays, so that its removal does not fail the restore that is under way.
const RESTORE_GRACE: Duration = Duration::from_secs(15);

fn valid_block_size(geometry: &Geometry) -> Result<u32> {
    parse_block_size(&geometry.block_size.to_string()).context("bad hw_block_size")
}

/// The record of a disk that cannot be served, with as much of the backstore's shape as makes sense.
fn placeholder(name: &str, backstore: &Backstore, geometry: &Geometry) -> Record {
    let block_size = valid_block_size(geometry).unwrap_or(DEFAULT_BLOCK_SIZE);
    let options = Options::from_cfgstring(&backstore.config)
        .ok()
        .filter(|options| options.check_against(block_size).is_ok());
    let size = geometry
        .size
        .clamp(block_size.into(), crate::store::MAX_SIZE);
    Record {
        has_backstore: true,
        ..Record::new(
            name,
            size,
            block_size,
            options.unwrap_or_default(),
            Phase::Ready,
        )
    }
}

impl Supervisor {
    /// Loads TCMU, subscribes, and only then scans, so that no backstore is missed.
    pub fn follow_tcmu(&mut self) -> Result<()> {
        if self.follows_tcmu {
            return Ok(());
        }
        lio::prepare()?;
        netlink::turn_replies_off()?;
        let (mut announcements, events) = (Events::subscribe()?, self.events.clone());
        spawn("netlink", move || {
            loop {
                let event = announcements.next_event().unwrap_or_else(|error| {
                    log::warn!("{error}");
                    std::thread::sleep(Duration::from_secs(1));
                    netlink::Event::Overrun
                });
                if events.send(Event::Kernel(event)).is_err() {
                    return;
                }
            }
        })?;
        self.follows_tcmu = true;
        self.catch_up_with_kernel();
        Ok(())
    }

    pub fn follow_kernel(&mut self, event: netlink::Event) {
        match event {
            netlink::Event::Added { minor } => {
                if let Some(backstore) =
                    Backstore::at_minor(minor).filter(|backstore| backstore.subtype == SUBTYPE)
                {
                    self.drop_deleted_backstores();
                    self.adopt(backstore);
                }
            }
            netlink::Event::Resized { minor, size } => self.follow_resize(minor, size),
            netlink::Event::Overrun => self.catch_up_with_kernel(),
            // A ring's thread tells us of its removal. This catches those that have no thread.
            _ => {
                if self.entries.values().any(|entry| {
                    entry.backstore.is_some() && entry.worker.as_ref().is_none_or(Worker::has_ended)
                }) {
                    let _ = send_later(
                        self.events.clone(),
                        Duration::from_secs(1),
                        Event::RingEnded,
                    );
                }
            }
        }
    }

    pub fn catch_up_with_kernel(&mut self) {
        if self.follows_tcmu {
            self.drop_deleted_backstores();
            uio::scan(SUBTYPE)
                .into_iter()
                .for_each(|backstore| self.adopt(backstore));
        }
    }

    fn adopt(&mut self, backstore: Backstore) {
        let same = |known: &Backstore| known.minor == backstore.minor && known.exists();
        if self
            .entries
            .values()
            .any(|entry| entry.backstore.as_ref().is_some_and(same))
        {
            return;
        }
        let adopted = self
            .disk_for(&backstore)
            .and_then(|name| self.serve_backstore(&name, backstore.clone()));
        if let Err(error) = adopted.or_else(|error| {
            if backstore.exists() {
                Err(error)
            } else {
                Ok(())
            }
        }) {
            log::error!("{}: cannot serve it: {error:#}", backstore.name);
        }
        if !backstore.exists() {
            self.drop_deleted_backstores();
        }
    }

    /// Finds or makes the disk that a backstore leads to, and returns its name.
    fn disk_for(&mut self, backstore: &Backstore) -> Result<String> {
        let geometry = backstore.geometry()?;
        let name = self.free_name(&backstore.name);
        let Some(id) = lio::backstore::mark_of(backstore)? else {
            let disk = self
                .make_for(&name, backstore, &geometry)
                .or_else(|error| {
                    stand_in(
                        new_id(),
                        placeholder(&name, backstore, &geometry),
                        format!("{error:#}"),
                    )
                })?;
            if disk.state().record.options.origin == Some(Origin::Run) {
                send_later(
                    self.events.clone(),
                    RESTORE_GRACE,
                    Event::Expired(disk.id.clone()),
                )?;
            }
            return Ok(self.insert(disk));
        };
        let Some(known) = self.name_of(&id) else {
            let reason =
                "its store is gone, and its data with it; delete the disk and create it again"
                    .to_owned();
            return Ok(self.insert(stand_in(
                id,
                placeholder(&name, backstore, &geometry),
                reason,
            )?));
        };
        ensure!(
            self.entry(&known)?.backstore.is_none(),
            "its udev_path names the store of {known:?}; clear it"
        );
        let disk = self.disk(&known)?;
        if disk.state().record.size == 0 {
            // Its manifest could not be read, so the backstore is all that we know of it.
            self.entries.remove(&known);
            let name = self.free_name(&backstore.name);
            disk.change(|state| {
                state.record = Record {
                    phase: state.record.phase.clone(),
                    ..placeholder(&name, backstore, &geometry)
                }
            });
            return Ok(self.insert(disk));
        }
        if follow_size(&disk, backstore, geometry.size) {
            disk.change(|state| state.announce(Attention::CapacityChanged));
        }
        Ok(known)
    }

    fn make_for(
        &mut self,
        name: &str,
        backstore: &Backstore,
        geometry: &Geometry,
    ) -> Result<Arc<Disk>> {
        ensure!(self.pace.is_some(), "it was made while no daemon ran");
        let options = Options::from_cfgstring(&backstore.config).context("bad cfgstring")?;
        match options.origin {
            Some(Origin::Clone) => bail!(
                "it was a clone, and a saved configuration holds no data; delete it and clone again"
            ),
            Some(Origin::Image) => bail!(
                "its image cannot be read a second time, and a saved configuration holds no data; delete it and create it again"
            ),
            Some(Origin::Run) => {
                bail!("it belonged to a 'tcmu-mem run' that has ended, and is about to be removed")
            }
            None => {}
        }
        ensure!(
            backstore.name.len() <= MAX_NAME_LEN,
            "a name has at most {MAX_NAME_LEN} characters; create it again with a shorter one"
        );
        self.check_room()?;
        let block_size = valid_block_size(geometry)?;
        options.check_against(block_size)?;
        let phase = if options.from.is_some() {
            Phase::Loading
        } else {
            Phase::Ready
        };
        let record = Record {
            has_backstore: true,
            ..Record::new(
                name,
                check_size(geometry.size, block_size)?,
                block_size,
                options,
                phase.clone(),
            )
        };
        let disk = self.make_empty(record)?;
        // A kill before the mark leaves an orphan and a new backstore, which is no harm to an empty disk.
        lio::backstore::mark(&backstore.folder(), &disk.id).inspect_err(|_| drop(disk.erase()))?;
        let size = human_size(geometry.size);
        if phase == Phase::Loading {
            log::info!("{name}: new disk of {size}, loading its image");
            load_in_background(disk.clone())?;
        } else {
            log::info!(
                "{name}: new disk of {size}, empty: a backstore that is created or restored brings no data"
            );
        }
        Ok(disk)
    }

    pub fn serve_backstore(&mut self, name: &str, backstore: Backstore) -> Result<()> {
        let (pace, events) = (self.pace, self.events.clone());
        let entry = self.entry_mut(name)?;
        entry.backstore = Some(backstore.clone());
        let Some(pace) = pace else { return Ok(()) };
        let mut serve = || -> Result<()> {
            if !entry.disk.state().record.has_backstore {
                entry.disk.edit(|record| {
                    record.has_backstore = true;
                    Ok(())
                })?;
            }
            // Its deletion then waits for no handler's answer, and aborts reach us.
            backstore.write("attrib/nl_reply_supported", "-1")?;
            backstore.write("attrib/tmr_notification", "1")?;
            let events = events.clone();
            entry.worker = Some(Worker::start(
                entry.disk.clone(),
                &backstore,
                pace,
                move || drop(events.send(Event::RingEnded)),
            )?);
            Ok(())
        };
        serve().inspect_err(|error| {
            entry.disk.suspend(format!(
                "its backstore cannot be served: {error:#}; restart the daemon"
            ))
        })?;
        if let Err(error) = lio::make_reservation_folders() {
            log::warn!("{error:#}");
        }
        Ok(())
    }

    fn follow_resize(&mut self, minor: u32, size: u64) {
        for entry in self.entries.values() {
            if let Some(backstore) = entry
                .backstore
                .as_ref()
                .filter(|backstore| backstore.minor == minor && backstore.exists())
            {
                follow_size(&entry.disk, backstore, size);
            }
        }
    }

    pub fn drop_deleted_backstores(&mut self) {
        let deleted = self.entries.iter().filter(|(_, entry)| {
            entry
                .backstore
                .as_ref()
                .is_some_and(|backstore| !backstore.exists())
        });
        for name in deleted.map(|(name, _)| name.clone()).collect::<Vec<_>>() {
            if let Err(error) = self.lose_backstore(&name) {
                log::error!("{name}: {error:#}");
            }
        }
    }
}

/// Grows a disk to what `dev_size` says, and returns whether it did. The kernel lets us refuse no size,
/// so after one that would lose data the attribute is put right.
fn follow_size(disk: &Arc<Disk>, backstore: &Backstore, size: u64) -> bool {
    let (name, current, block_size) = {
        let record = &disk.state().record;
        (record.name.clone(), record.size, record.block_size)
    };
    if size / u64::from(block_size) == current / u64::from(block_size)
        || disk.state().require_data().is_err() && size < current
    {
        return false;
    }
    let Err(error) = disk.grow(size) else {
        log::info!("{name}: grown to {}", human_size(size));
        return true;
    };
    log::warn!("{name}: dev_size={size} is ignored: {error:#}");
    let (disk, backstore) = (disk.clone(), backstore.clone());
    let _ = spawn("timer", move || {
        // The announcement comes before the attribute changes.
        std::thread::sleep(Duration::from_millis(200));
        if backstore.exists()
            && backstore
                .read_number("attrib/dev_size")
                .is_ok_and(|now: u64| now == size)
        {
            let size = disk.state().record.size;
            let _ = backstore.write("attrib/dev_size", &size.to_string());
        }
    });
    false
}
