//! Adding, starting, recovering and removing ublk devices.

use std::fs::File;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::abi::{self, DeviceInfo, Parameters};
use super::label::Label;
use super::uring::ControlRing;
use crate::api::{Discard, require};
use crate::engine::{Config, PAGE_SIZE};
use crate::host::load_module;

const FEATURES: u64 = abi::F_USER_RECOVERY
    | abi::F_USER_RECOVERY_REISSUE
    | abi::F_CMD_IOCTL_ENCODE
    | abi::F_USER_COPY;
const OPTIONAL_FEATURES: u64 = abi::F_UPDATE_SIZE | abi::F_NO_AUTO_PART_SCAN;
const DEPTH: u16 = 128;
const DEFAULT_TRANSFER: u64 = 1 << 20;
const MAX_DISCARD: u64 = 1 << 31;
/// The block layer counts a request's bytes in 32 bits.
const LONGEST_REQUEST: u64 = (1 << 32) - PAGE_SIZE;
const ANY_NUMBER: u32 = u32::MAX;
/// How long the kernel gets to notice that a device's server has died.
const QUIESCE_TIMEOUT: Duration = Duration::from_secs(20);

pub struct Control(ControlRing);

fn max_transfer(config: &Config) -> u64 {
    config
        .options
        .device
        .max_transfer
        .unwrap_or(DEFAULT_TRANSFER)
}

/// `Transport::check_support` has passed the options.
fn parameters(config: &Config) -> Parameters {
    let (options, model) = (&config.options, &config.options.device);
    let sectors = |bytes: u64| (bytes.min(LONGEST_REQUEST) >> abi::SECTOR_SHIFT) as u32;
    let shift = |bytes: u64| bytes.checked_ilog2().unwrap_or(0) as u8;
    let max_discard = match model.discard_commands() {
        Discard::NONE => 0,
        _ => model.discard_max.unwrap_or(MAX_DISCARD),
    };
    let granule = PAGE_SIZE.max(config.physical_block_size().into());
    let zones = model.zoned.map_or(0, |zone| config.size / zone) as u32;
    let attributes = [
        (options.read_only, abi::ATTR_READ_ONLY),
        (options.rotational, abi::ATTR_ROTATIONAL),
        (options.is_volatile(), abi::ATTR_VOLATILE_CACHE_WITH_FUA),
    ];
    let physical_shift = config.physical_block_size().ilog2() as u8;
    Parameters {
        len: size_of::<Parameters>() as u32,
        types: abi::PARAM_TYPES_BASIC_AND_DISCARD
            | model.zoned.map_or(0, |_| abi::PARAM_TYPE_ZONED),
        attributes: attributes
            .iter()
            .filter(|(on, _)| *on)
            .map(|(_, bits)| bits)
            .sum(),
        logical_shift: config.block_size.ilog2() as u8,
        physical_shift,
        optimal_shift: shift(
            model
                .io_opt
                .unwrap_or(DEFAULT_TRANSFER.min(max_transfer(config))),
        ),
        minimum_shift: model.io_min.map_or(physical_shift, shift),
        max_sectors: sectors(max_transfer(config)),
        chunk_sectors: (model.zoned.unwrap_or(0) >> abi::SECTOR_SHIFT) as u32,
        sectors: config.size >> abi::SECTOR_SHIFT,
        discard_alignment: model.discard_alignment.unwrap_or(0) as u32,
        discard_granularity: model.discard_granularity.unwrap_or(granule) as u32,
        max_discard_sectors: sectors(max_discard),
        max_zeroes_sectors: sectors(model.write_same_max.unwrap_or(MAX_DISCARD)),
        max_open_zones: model.max_open_zones().unwrap_or(0).min(zones),
        max_append_sectors: sectors(
            max_transfer(config).min(model.zone_capacity.or(model.zoned).unwrap_or(0)),
        ),
        max_discard_segments: 1,
        ..Parameters::default()
    }
}

impl Control {
    pub fn open() -> Result<Control> {
        load_module("ublk_drv", "ublk")?;
        crate::host::nodes::provide("ublk-control")?;
        let file = File::options()
            .read(true)
            .write(true)
            .open(abi::CONTROL_DEVICE)
            .with_context(|| format!("cannot open {}", abi::CONTROL_DEVICE))?;
        Ok(Control(ControlRing::new(file).context(
            "ublk needs io_uring, which is off here; see the sysctl kernel.io_uring_disabled",
        )?))
    }

    /// A kernel that cannot tell has none.
    pub fn features(&mut self) -> u64 {
        let mut features = 0;
        let asked = self.0.call(abi::GET_FEATURES, ANY_NUMBER, 0, &mut features);
        asked.map_or(0, |()| features)
    }

    /// A device with a queue for each CPU, not yet started.
    pub fn add(&mut self, config: &Config, label: Label) -> Result<DeviceInfo> {
        let features = self.features();
        require!(
            features & FEATURES == FEATURES,
            Unsupported,
            "this kernel's ublk is too old; boot 6.5 or later, or use `via=loop`"
        );
        let zoned = config.options.device.zoned.map_or(0, |_| abi::F_ZONED);
        require!(
            features & zoned == zoned,
            Unsupported,
            "this kernel's ublk cannot show zoned; boot 6.6 or later, or use `via=loop`"
        );
        // Batches here carry no sector for a zone append.
        let optional = OPTIONAL_FEATURES | if zoned == 0 { abi::F_BATCH_IO } else { 0 };
        let flags = FEATURES | zoned | features & optional;
        let label = match flags & abi::F_BATCH_IO {
            0 => label,
            _ => label.with_batches(),
        };
        let queues =
            std::thread::available_parallelism().map_or(1, |cpus| cpus.get().min(256) as u16);
        let mut info = DeviceInfo {
            queues,
            depth: DEPTH,
            // The kernel rounds it down to pages.
            max_transfer: max_transfer(config).next_multiple_of(DEFAULT_TRANSFER) as u32,
            number: ANY_NUMBER,
            flags,
            label: label.0,
            ..DeviceInfo::default()
        };
        self.0
            .call(abi::ADD_DEV, ANY_NUMBER, 0, &mut info)
            .context("cannot add a ublk device; see the parameter ublks_max of ublk_drv")?;
        let described = self
            .0
            .call(abi::SET_PARAMS, info.number, 0, &mut parameters(config));
        described
            .inspect_err(|_| drop(self.delete(info.number)))
            .context("ublk refuses the disk's geometry")
            .map(|()| info)
    }

    pub fn info(&mut self, number: u32) -> Result<DeviceInfo> {
        let mut info = DeviceInfo::default();
        self.0
            .call(abi::GET_DEV_INFO, number, 0, &mut info)
            .with_context(|| format!("cannot ask about ublk device {number}"))
            .map(|()| info)
    }

    /// Makes the block device, once every queue is waiting for requests.
    pub fn start(&mut self, number: u32, server_pid: u32) -> Result<()> {
        self.0
            .call(abi::START_DEV, number, server_pid.into(), &mut ())
            .context("cannot start the ublk device")
    }

    pub fn resize(&mut self, number: u32, size: u64) -> Result<()> {
        self.0
            .call(abi::UPDATE_SIZE, number, size >> abi::SECTOR_SHIFT, &mut ())
            .context("cannot resize the ublk device")
    }

    /// Removes the block device, which ends the queues.
    pub fn stop(&mut self, number: u32) -> Result<()> {
        self.0
            .call(abi::STOP_DEV, number, 0, &mut ())
            .context("cannot stop the ublk device")
    }

    pub fn delete(&mut self, number: u32) -> Result<()> {
        if self.0.call(abi::DEL_DEV_ASYNC, number, 0, &mut ()).is_ok() {
            return Ok(());
        }
        // Before 6.10 the only deletion waits until the last user has closed the device.
        let mut waiting = Control::open()?;
        std::thread::Builder::new()
            .spawn(move || waiting.0.call(abi::DEL_DEV, number, 0, &mut ()))?;
        Ok(())
    }

    /// Makes a device whose server has died ready for new queues.
    pub fn begin_recovery(&mut self, number: u32) -> Result<()> {
        let deadline = Instant::now() + QUIESCE_TIMEOUT;
        loop {
            if self.info(number)?.state == abi::STATE_QUIESCED {
                match self
                    .0
                    .call(abi::START_USER_RECOVERY, number, 0, &mut ())
                    .map_err(|error| (error.raw_os_error(), error))
                {
                    // EINVAL: a daemon that was killed in its turn has begun it already.
                    Ok(()) | Err((Some(libc::EINVAL), _)) => return Ok(()),
                    Err((Some(libc::EBUSY), _)) => {}
                    Err((_, error)) => return Err(error).context("cannot recover the ublk device"),
                }
            }
            ensure!(
                Instant::now() < deadline,
                "the kernel does not let go of the ublk device's last server"
            );
            std::thread::sleep(Duration::from_millis(5));
        }
    }

    pub fn end_recovery(&mut self, number: u32) -> Result<()> {
        self.0
            .call(
                abi::END_USER_RECOVERY,
                number,
                std::process::id().into(),
                &mut (),
            )
            .context("cannot resume the ublk device")
    }
}
