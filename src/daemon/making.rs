//! Making a disk for `create`, `clone` and `run`.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};

use super::Daemon;
use super::supervisor::Supervisor;
use crate::config::{
    DEFAULT_BLOCK_SIZE, DEFAULT_TIMEOUT_SECONDS, MAX_DISKS, Options, Origin, check_size,
    human_size, parse_name,
};
use crate::control::{Connection, Contents, Frame, Moment, NewDisk};
use crate::disk::{Disk, Phase, Record};
use crate::host::{Process, random_hex};
use crate::lio;

pub fn new_id() -> String {
    random_hex(32)
}

/// A clone looks like its parent, but has its own serial and may be written.
fn inherit(own: Options, parent: &Options) -> Options {
    Options {
        physical: own.physical.or(parent.physical),
        limit: own.limit.or(parent.limit),
        vendor: own.vendor.or_else(|| parent.vendor.clone()),
        product: own.product.or_else(|| parent.product.clone()),
        rotational: own.rotational || parent.rotational,
        allow_erase: own.allow_erase || parent.allow_erase,
        cache: own.cache.or(parent.cache),
        origin: own.origin.or(Some(Origin::Clone)),
        ..own
    }
}

impl NewDisk {
    /// Until it is complete it goes with the client, so that no failure leaves half a disk.
    fn record(
        &self,
        size: u64,
        block_size: u32,
        options: Options,
        client: Process,
    ) -> Result<Record> {
        options.check_against(block_size)?;
        options.to_cfgstring()?;
        let timeout_seconds = self.timeout_seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS);
        Ok(Record {
            timeout_seconds,
            owner: Some(client),
            ..Record::new(&self.name, size, block_size, options, Phase::Making)
        })
    }
}

impl Supervisor {
    pub fn check_room(&self) -> Result<()> {
        ensure!(
            self.entries.len() < MAX_DISKS,
            "there are {MAX_DISKS} disks, which is the most; delete one first"
        );
        Ok(())
    }

    pub fn make_empty(&self, record: Record) -> Result<Arc<Disk>> {
        let id = new_id();
        let volume = self
            .store
            .create(&id)
            .context("cannot make the disk's store")?;
        put_on_file(Disk::new(id, volume, record))
    }

    fn make_clone(&self, new: &NewDisk, source: &Moment, client: Process) -> Result<Arc<Disk>> {
        let parent = self.disk(&source.name)?;
        let instant = parent.instant(source.tag.as_deref())?;
        let model = parent.state().record.clone();
        let block_size = new.block_size.unwrap_or(model.block_size);
        let size = check_size(
            new.size
                .unwrap_or(instant.size.next_multiple_of(block_size.into())),
            block_size,
        )?;
        ensure!(
            size >= instant.size,
            "a clone cannot be smaller than {source}, which has {}; leave --size out",
            human_size(instant.size)
        );
        let mut record = new.record(
            size,
            block_size,
            inherit(new.options.clone(), &model.options),
            client,
        )?;
        record.timeout_seconds = new.timeout_seconds.unwrap_or(model.timeout_seconds);
        put_on_file(parent.clone_at(&instant, new_id(), record)?)
    }

    fn begin_making(&mut self, new: &NewDisk, client: Process) -> Result<Arc<Disk>> {
        let name = parse_name(&new.name)?;
        self.drop_deleted_backstores_named(&name);
        ensure!(
            !self.entries.contains_key(&name),
            "a disk named {name:?} already exists; delete it or choose another name"
        );
        ensure!(
            !lio::backstore::is_taken(&name),
            "a backstore named {name:?} already exists; delete it with targetcli or choose another name"
        );
        self.check_room()?;
        let block_size = new.block_size.unwrap_or(DEFAULT_BLOCK_SIZE);
        let size = new
            .size
            .map(|size| check_size(size, block_size))
            .transpose()?;
        let empty =
            |size| self.make_empty(new.record(size, block_size, new.options.clone(), client)?);
        let disk = match (&new.contents, size) {
            (Contents::Clone(source), _) => self.make_clone(new, source, client)?,
            (Contents::Image(Some(len)), Some(size)) if *len > size => {
                bail!(
                    "the image has {len} bytes, which is larger than the disk's {size}; give a larger size, or none"
                )
            }
            (Contents::Image(_), None) => empty(0)?,
            (_, Some(size)) => empty(size)?,
            (Contents::Empty, None) => bail!("a disk needs --size or --from"),
        };
        self.insert(disk.clone());
        Ok(disk)
    }

    /// targetcli may have deleted it a moment ago, with the news still on its way.
    fn drop_deleted_backstores_named(&mut self, name: &str) {
        if self.entries.contains_key(name) {
            self.drop_deleted_backstores();
        }
    }
}

fn put_on_file(disk: Arc<Disk>) -> Result<Arc<Disk>> {
    disk.edit(|_| Ok(()))
        .inspect_err(|_| drop(disk.erase()))
        .map(|()| disk)
}

fn receive_image(connection: &mut Connection, disk: &Disk) -> Result<u64> {
    connection.reply(&Ok(()))?;
    loop {
        match connection.receive_frame()? {
            Frame::Bytes(offset, bytes) => disk.load(offset, bytes)?,
            Frame::End(len) => return Ok(len),
        }
    }
}

impl Daemon {
    /// Replies with the disk's paths. The supervisor is not held while an image loads or udev works.
    pub(super) fn create(
        &self,
        connection: &mut Connection,
        new: &NewDisk,
        client: Process,
    ) -> Result<()> {
        let disk = self.supervisor().begin_making(new, client)?;
        let created = self
            .complete(connection, &disk, new, client)
            .and_then(|paths| connection.reply(&Ok(paths)));
        match &created {
            Ok(()) => log::info!(
                "{}: new disk of {}",
                new.name,
                human_size(disk.state().record.size)
            ),
            Err(_) => self.supervisor().remove_by_id(&disk.id),
        }
        created
    }

    fn complete(
        &self,
        connection: &mut Connection,
        disk: &Arc<Disk>,
        new: &NewDisk,
        client: Process,
    ) -> Result<Vec<String>> {
        let image_len = if matches!(new.contents, Contents::Image(_)) {
            receive_image(connection, disk)?
        } else {
            0
        };
        disk.finish_making(image_len)?;
        let paths = self.attach(disk, &new.way, new.paths)?;
        // The rules come last, or the kernel's and udev's first look at the disk would meet them.
        for rule in &new.faults {
            self.add_fault(&new.name, rule.clone())?;
        }
        if new.owned {
            self.supervisor().watch_owner(client)?;
        } else {
            disk.edit(|record| {
                record.owner = None;
                Ok(())
            })?;
        }
        Ok(paths)
    }
}
