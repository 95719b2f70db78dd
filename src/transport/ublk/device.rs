//! A ublk device, from its creation or recovery to its removal.
//!
//! The kernel keeps the device, and its requests, while no daemon runs. A label on the device says which
//! disk it is a path to.

use std::fs::File;
use std::sync::Arc;
use std::sync::mpsc::channel;

use anyhow::{Context, Result};

use super::abi::{self, DeviceInfo};
use super::control::Control;
use super::label::Label;
use super::task::Task;
use super::worker::Worker;
use crate::api::require;
use crate::engine::Disk;
use crate::host::{BlockDevice, Helper, Labels, entries, file_name};
use crate::transport::alarm::Alarm;
use crate::transport::path::{self, Path};
use crate::transport::thread::{Queues, spawn_queue};

const SETTINGS: [(&str, &str); 3] = [
    // When a killed daemon held every tag of a queue, the kernel notices only at a request's timeout.
    // For a live daemon a timeout has no effect.
    ("io_timeout", "1000"),
    // Looking for requests to merge costs more than serving them apart.
    ("nomerges", "2"),
    // This transport is chosen for speed, and `stats` counts the same.
    ("iostats", "0"),
];

fn block_device(number: u32) -> BlockDevice {
    BlockDevice(format!("ublkb{number}"))
}

pub struct Device {
    number: u32,
    label: u64,
    queues: Queues,
}

pub struct Abandoned(DeviceInfo);

pub fn labelled() -> Vec<Abandoned> {
    let numbers: Vec<u32> = entries("/sys/class/ublk-char")
        .iter()
        .filter_map(|path| file_name(path).strip_prefix("ublkc")?.parse().ok())
        .collect();
    let Some(mut control) = numbers.first().and_then(|_| Control::open().ok()) else {
        return Vec::new();
    };
    let devices = numbers
        .into_iter()
        .filter_map(|number| control.info(number).ok());
    devices
        .filter(|info| Label(info.label).is_of_any_instance())
        .map(Abandoned)
        .collect()
}

impl path::Abandoned for Abandoned {
    fn device(&self) -> BlockDevice {
        block_device(self.0.number)
    }

    fn is_made_by(&self, labels: &Labels) -> bool {
        Label(self.0.label).is_made_by(labels)
    }

    fn is_unserved(&self) -> bool {
        // Its number may be another device's by now.
        let now = Control::open().and_then(|mut control| control.info(self.0.number));
        now.is_ok_and(|now| {
            now.label == self.0.label && matches!(now.state, abi::STATE_DEAD | abi::STATE_QUIESCED)
        })
    }

    fn leads_to(&self, disk: &Disk) -> bool {
        Label(self.0.label).leads_to(&disk.id) && self.0.state != abi::STATE_DEAD
    }

    fn resume(&self, disk: &Arc<Disk>) -> Result<Arc<dyn Path>> {
        let mut control = Control::open()?;
        control.begin_recovery(self.0.number)?;
        let device = Device::serve(disk, &self.0)?;
        control.end_recovery(device.number)?;
        Ok(Arc::new(device))
    }

    fn remove(&self) -> Result<()> {
        Device {
            number: self.0.number,
            label: self.0.label,
            queues: Queues::default(),
        }
        .remove()
    }
}

impl Device {
    pub fn create(labels: &Labels, disk: &Arc<Disk>) -> Result<Device> {
        let mut control = Control::open()?;
        let info = control.add(&disk.config(), Label::new(labels, &disk.id))?;
        let device =
            Device::serve(disk, &info).inspect_err(|_| drop(control.delete(info.number)))?;
        let started = Task::Start {
            number: info.number,
            pid: std::process::id(),
        }
        .run();
        let tuned = started.and_then(|()| {
            let block = block_device(device.number);
            // A kernel with this flag would look for partitions in the background, after we have returned.
            if info.flags & abi::F_NO_AUTO_PART_SCAN != 0 {
                block.make_nodes()?;
                // As in the kernel's own scan, an unreadable table is no failure.
                let _ = block.reread_partitions();
            }
            block.tune(&SETTINGS)
        });
        tuned
            .inspect_err(|_| drop(device.remove()))
            .map(|()| device)
    }

    /// None if someone else has removed the device, whose number may be another's by now.
    fn control(&self) -> Result<Option<Control>> {
        let mut control = Control::open()?;
        let info = control.info(self.number);
        Ok(info
            .is_ok_and(|info| info.label == self.label)
            .then_some(control))
    }

    /// No queue speaks to the kernel unless all can: it would wait for ever for the missing one.
    fn serve(disk: &Arc<Disk>, info: &DeviceInfo) -> Result<Device> {
        crate::host::nodes::provide(&format!("ublkc{}", info.number))?;
        let path = format!("/dev/ublkc{}", info.number);
        let file = Arc::new(
            File::options()
                .read(true)
                .write(true)
                .open(&path)
                .with_context(|| format!("cannot open {path}"))?,
        );
        let (queues, mut starters) = (Queues::default(), Vec::new());
        for number in 0..info.queues {
            let ((report, prepared), (starter, start)) = (channel(), channel());
            let alarm = Alarm::for_changes_of(disk)?;
            let (disk, file, own_info, own_alarm) =
                (disk.clone(), file.clone(), *info, alarm.clone());
            let thread =
                spawn_queue(
                    &format!("ublk{}/{number}", info.number),
                    move || match Worker::new(&file, number, &own_info, &own_alarm) {
                        Ok(worker) => {
                            if report.send(Ok(())).is_ok()
                                && start.recv().is_ok()
                                && let Err(error) = worker.serve(&disk, &own_alarm)
                            {
                                log::error!("{}: a ublk queue has failed: {error}", disk.name());
                            }
                        }
                        Err(error) => drop(report.send(Err(error))),
                    },
                )?;
            prepared.recv()?.context("cannot set up a ublk queue")?;
            queues.add(alarm, thread);
            starters.push(starter);
        }
        starters.iter().try_for_each(|starter| starter.send(()))?;
        Ok(Device {
            number: info.number,
            label: info.label,
            queues,
        })
    }
}

impl Path for Device {
    fn transport(&self) -> &'static str {
        "ublk"
    }

    fn address(&self) -> String {
        block_device(self.number).path()
    }

    fn device(&self) -> Option<BlockDevice> {
        Some(block_device(self.number))
    }

    fn is_gone(&self) -> bool {
        self.queues.have_ended()
    }

    fn check_can_grow(&self) -> Result<()> {
        require!(
            Control::open()?.features() & abi::F_UPDATE_SIZE != 0,
            Unsupported,
            "{} cannot grow before Linux 6.16; detach it, resize the disk, and attach it again",
            self.address()
        );
        Ok(())
    }

    fn grow(&self, size: u64) -> Result<()> {
        match self.control()? {
            Some(mut control) => control.resize(self.number, size),
            None => Ok(()),
        }
    }

    fn remove(&self) -> Result<()> {
        let Some(mut control) = self.control()? else {
            return Ok(());
        };
        self.queues.stop();
        Task::Stop {
            number: self.number,
        }
        .run()?;
        self.queues.join();
        control.delete(self.number)
    }
}
