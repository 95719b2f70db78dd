//! `--scsi-debug`: from scsi_debug's module parameters to the disk that it would make.

mod parameters;
mod partitions;
pub mod stand_ins;
#[cfg(test)]
mod tests;

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::time::{ClockId, clock_getres};

use self::parameters::Parameters;
use crate::api::limits::MAX_PATHS;
use crate::api::{
    Cache, DeviceOptions, DeviceType, Discard, DiskSpec, Layout, Options, Origin, Result, Rule,
    Source, check_block_size, error, refuse, require,
};

use std::ops::RangeInclusive;

const MIB: u64 = 1 << 20;

/// They tune how the module itself works, and not what the disk is.
const WITHOUT_MEANING: [&str; 8] = [
    "cdb_len",
    "clustering",
    "host_lock",
    "no_rwlock",
    "random",
    "statistics",
    "strict",
    "atomic_wr",
];
/// Likewise, with the values that the module takes.
const BOUNDED: [(&str, RangeInclusive<u64>); 5] = [
    ("ato", 0..=1),
    ("guard", 0..=1),
    ("host_max_queue", 0..=192),
    ("max_queue", 1..=192),
    ("submit_queues", 1..=i32::MAX as u64),
];

/// Each with the one value that we can honour, and why not another.
const FIXED: [(&str, u64, &str); 13] = [
    ("dif", 0, "protection information cannot cross TCMU's ring"),
    ("dix", 0, "protection information cannot cross TCMU's ring"),
    (
        "dsense",
        0,
        "set D_SENSE on the device instead, with sdparm",
    ),
    ("no_uld", 0, "tcm_loop always has a driver attached"),
    ("poll_queues", 0, "tcm_loop has no polled queues"),
    ("lun_format", 0, "LIO chooses the format of its LUNs"),
    ("uuid_ctl", 0, "the disk has an NAA identifier and no UUID"),
    (
        "tur_ms_to_ready",
        0,
        "the disk is ready at once; see the fault 'offline'",
    ),
    ("atomic_wr_max_length", 8192, ATOMIC_LIMITS),
    ("atomic_wr_align", 2, ATOMIC_LIMITS),
    ("atomic_wr_gran", 2, ATOMIC_LIMITS),
    ("atomic_wr_max_length_bndry", 8192, ATOMIC_LIMITS),
    ("atomic_wr_max_bndry", 128, ATOMIC_LIMITS),
];
const ATOMIC_LIMITS: &str = "WRITE ATOMIC has limits of its own";

/// Bits of `opts`.
const MEDIUM_ERROR: u64 = 0x2;
const NO_WRITE_CACHE: u64 = 0x1000;
const LOGGING: u64 = 0x1 | 0x200 | 0x2000 | 0x4000;
/// The module has no use for it either.
const ALL_QUEUE_FULL: u64 = 0x400;
/// Those that act with `every_nth`, and their rules.
const INJECTED: [(u64, &str); 5] = [
    (0x4 | 0x80, "hang"),
    (0x8, "error --sense 01/5d/00"),
    (0x10, "error --sense 0b/4b/03"),
    (0x100, "short"),
    (0x8000, "busy"),
];

#[derive(Clone)]
pub struct ScsiDebug {
    text: String,
    size: u64,
    block_size: u32,
    options: Options,
    faults: Vec<Rule>,
    /// None leaves it to `--paths`.
    hosts: Option<u8>,
    layout: Layout,
    /// Each has its hosts.
    pub disks: u16,
    /// The image that holds the partition table.
    table: Option<Arc<File>>,
}

fn cannot(name: &str, value: impl std::fmt::Display, why: &str) -> crate::api::Error {
    error!(
        Unsupported,
        "{name}={value} cannot be honoured: {why}; leave it out"
    )
}

fn refuse_the_rest(given: &mut Parameters) -> Result<()> {
    WITHOUT_MEANING.iter().for_each(|name| given.ignore(name));
    for (name, range) in BOUNDED {
        let (least, most) = (*range.start(), *range.end());
        require!(
            range.contains(&given.number(name, least)?),
            Invalid,
            "{name} is from {least} to {most}"
        );
    }
    for (name, honoured, why) in FIXED {
        let value = given.number(name, honoured)?;
        if value != honoured {
            return Err(cannot(name, value, why));
        }
    }
    if given.switch("allow_restart")? {
        return Err(cannot(
            "allow_restart",
            1,
            "write it to the device's file in /sys/class/scsi_disk",
        ));
    }
    match (given.number("scsi_level", 7)?, given.unread()) {
        (_, Some(name)) => refuse!(
            Invalid,
            "scsi_debug has no parameter {name:?}; see 'modinfo scsi_debug'"
        ),
        (6 | 7, None) => Ok(()),
        (level, None) => Err(cannot("scsi_level", level, "the disk follows SPC-4")),
    }
}

/// Returns whether the disk is zoned, and whether it is a CD-ROM.
fn read_type(given: &mut Parameters) -> Result<(bool, bool)> {
    const ZONED_TYPE: u64 = 0x14;
    match (given.number("ptype", 0)?, given.text("zbc")?.as_deref()) {
        (ZONED_TYPE, _) | (_, Some("host-managed" | "managed" | "2")) => Ok((true, false)),
        (_, Some(model @ ("host-aware" | "aware" | "1"))) => {
            Err(cannot("zbc", model, "only host-managed zones exist here"))
        }
        (_, Some("none" | "no" | "0")) | (0, None | Some("")) => Ok((false, false)),
        (5, None | Some("")) => Ok((false, true)),
        (other, None | Some("")) => Err(cannot("ptype", other, "the types are 0, 5 and 0x14")),
        (_, Some(other)) => refuse!(Invalid, "zbc takes none or managed, not {other:?}"),
    }
}

/// Transfer sizes and provisioning. `stored` is the size that `dev_size_mb` gives.
fn read_limits(
    given: &mut Parameters,
    block: u64,
    physical_exponent: u64,
    stored: u64,
    (zoned, cdrom): (bool, bool),
) -> Result<DeviceOptions> {
    let most_unmapped = given.number("unmap_max_blocks", u32::MAX.into())?;
    let most_ranges = given.number("unmap_max_desc", 256)?;
    let most_alike = given.number("write_same_length", 0xffff)?;
    if most_alike == 0 {
        return Err(cannot(
            "write_same_length",
            0,
            "the disk always has WRITE SAME",
        ));
    }
    let commands = Discard {
        unmap: given.number("lbpu", 0)? != 0,
        write_same_16: given.number("lbpws", 0)? != 0,
        write_same_10: given.number("lbpws10", 0)? != 0,
    };
    let thin = given.number("fake_rw", 0)? == 0 && !cdrom && commands != Discard::NONE;
    require!(
        !thin || !zoned,
        Unsupported,
        "lbpu, lbpws and lbpws10 cannot be honoured with zbc: a zoned disk cannot discard; leave them out"
    );
    for (name, most) in [
        ("unmap_max_blocks", most_unmapped),
        ("unmap_max_desc", most_ranges),
    ] {
        if thin && commands.unmap && most == 0 {
            return Err(cannot(
                name,
                0,
                "a disk that offers UNMAP takes one; lbpu=0 turns it off",
            ));
        }
    }
    let granule = given.number("unmap_granularity", 1)?.max(1);
    let alignment = given.number("unmap_alignment", 0)?;
    let zeroes = match given.number("lbprz", 1)? {
        pattern @ 2.. if thin => {
            return Err(cannot("lbprz", pattern, "discarded blocks read as zeros"));
        }
        zeroes => zeroes != 0,
    };
    let least_exponent = given.number("opt_xferlen_exp", 0)?.min(16);
    let bytes = |blocks: u64| (blocks > 0).then_some(blocks * block);
    Ok(DeviceOptions {
        lowest_aligned: Some(given.number("lowest_aligned", 0)?).filter(|&lba| lba > 0),
        io_min: (least_exponent > physical_exponent).then_some(block << least_exponent),
        io_opt: Some(given.number("opt_blks", 1024)? * block),
        max_transfer: Some(stored.clamp(1024 * block, u64::from(u32::MAX) * block)),
        write_same_max: bytes(most_alike),
        discard: Some(if thin { commands } else { Discard::NONE }),
        discard_granularity: bytes(granule).filter(|_| thin),
        discard_alignment: bytes(alignment).filter(|_| thin),
        discard_max: bytes(most_unmapped)
            .filter(|_| thin && commands.unmap && most_unmapped < u32::MAX.into()),
        discard_zeroes: (thin && !zeroes).then_some(false),
        ..DeviceOptions::default()
    })
}

fn read_zones(given: &mut Parameters, size: u64) -> Result<DeviceOptions> {
    let zone = match given.number("zone_size_mb", 0)? {
        // At least four zones.
        0 => (1 << (size / 4).ilog2()).min(128 * MIB),
        mebibytes => mebibytes * MIB,
    };
    let (conventional, capacity) = (
        given.number("zone_nr_conv", 1)?,
        given.number("zone_cap_mb", 0)? * MIB,
    );
    // The module counts the gap after each zone as one more.
    let gaps = if (1..zone).contains(&capacity) {
        size.div_ceil(zone).saturating_sub(conventional)
    } else {
        0
    };
    let last = size.div_ceil(zone) + gaps - 1;
    let most_open = given.number("zone_max_open", 8)?;
    Ok(DeviceOptions {
        zoned: Some(zone),
        zone_capacity: Some(capacity).filter(|&capacity| capacity > 0),
        zone_conventional: Some(conventional),
        zone_max_open: Some(if most_open < last {
            most_open
        } else {
            last / 2
        })
        .filter(|&count| count > 0),
        ..DeviceOptions::default()
    })
}

fn read_faults(given: &mut Parameters, opts: u64) -> Result<Vec<Rule>> {
    let every = given.signed("every_nth", 0)?;
    let mut rules = Vec::new();
    if every != 0 {
        let known = INJECTED.iter().fold(
            LOGGING | MEDIUM_ERROR | NO_WRITE_CACHE | ALL_QUEUE_FULL,
            |all, (bits, _)| all | bits,
        );
        if opts & !known != 0 {
            return Err(cannot(
                "every_nth",
                every,
                &format!("no fault rule does what opts={:#x} does", opts & !known),
            ));
        }
        // Below 0 it means that command and all after it.
        let scope = if every > 0 {
            format!("--every {every}")
        } else {
            format!("--after {}", -every - 1)
        };
        let chosen = INJECTED.iter().filter(|(bits, _)| opts & bits != 0);
        rules.extend(chosen.map(|(_, rule)| format!("{rule} {scope}")));
    }
    let (first, count) = (
        given.number("medium_error_start", 0x1234)?,
        given.number("medium_error_count", 10)?,
    );
    if opts & MEDIUM_ERROR != 0 && count > 0 {
        rules.push(format!(
            "error --on read --sense 03/11/00 --lba {first}-{}",
            first + count - 1
        ));
    }
    // The default of one jiffy only makes the module answer from a timer.
    let delay = match (given.signed("ndelay", 0)?, given.signed("delay", 1)?) {
        (nanoseconds @ 1..1_000_000_000, _) => Duration::from_nanos(nanoseconds as u64),
        (_, jiffies @ 2..) => {
            let jiffy =
                clock_getres(ClockId::CLOCK_MONOTONIC_COARSE).map_err(std::io::Error::from)?;
            Duration::from(jiffy) * jiffies as u32
        }
        _ => Duration::ZERO,
    };
    if !delay.is_zero() {
        rules.push(format!(
            "delay --delay {}us",
            delay.as_nanos().div_ceil(1000)
        ));
    }
    rules.iter().map(|rule| Rule::parse(rule)).collect()
}

fn in_memory(bytes: &[u8]) -> std::io::Result<Arc<File>> {
    let mut file = File::from(memfd_create("partitions", MFdFlags::MFD_CLOEXEC)?);
    file.write_all(bytes).map(|()| Arc::new(file))
}

impl ScsiDebug {
    pub fn parse(text: &str) -> Result<ScsiDebug> {
        let given = &mut Parameters::parse(text)?;
        let (zoned, cdrom) = read_type(given)?;
        let block_size = check_block_size(given.number("sector_size", 512)?)
            .map_err(|error| error.during("bad sector_size"))?;
        let block = u64::from(block_size);
        let mebibytes = match given.signed("dev_size_mb", 0)? {
            0 if zoned => 128,
            0 => 8,
            mebibytes => mebibytes.max(1) as u64,
        };
        let size = match given.number("virtual_gb", 0)? {
            0 => mebibytes * MIB,
            gibibytes => gibibytes << 30,
        };
        let (exponent, opts) = (given.number("physblk_exp", 0)?, given.number("opts", 0)?);
        require!(exponent <= 15, Invalid, "physblk_exp is at most 15");

        let (hosts, per_host_store) = (
            given.number("add_host", 1)?,
            given.switch("per_host_store")?,
        );
        require!(
            hosts <= MAX_PATHS.into(),
            Limit,
            "add_host is at most {MAX_PATHS}"
        );
        let disks = if per_host_store { hosts.max(1) } else { 1 };
        let hosts = hosts / disks;
        let count = |number: u64| u16::try_from(number).unwrap_or(u16::MAX);
        let first_lun = u16::from(given.number("no_lun_0", 0)? != 0);
        let layout = Layout {
            targets: count(given.number("num_tgts", 1)?),
            luns: count(given.number("max_luns", 1)?).saturating_sub(first_lun),
            first_lun,
            same_serials: given.number("vpd_use_hostno", 1)? == 0,
        };
        layout
            .validate(hosts as u8)
            .map_err(|error| error.during("add_host, num_tgts and max_luns"))?;
        if layout.same_serials && disks > 1 {
            return Err(cannot(
                "vpd_use_hostno",
                0,
                "with per_host_store, multipath would join different disks",
            ));
        }

        let limits = read_limits(given, block, exponent, mebibytes * MIB, (zoned, cdrom))?;
        let zones = read_zones(given, size)?;
        require!(
            !zoned || zones.zoned < Some(size),
            Invalid,
            "zone_size_mb must be less than the disk's size"
        );
        let device = DeviceOptions {
            revision: given.text("inq_rev")?.or(Some("0191".into())),
            removable: given.switch("removable")?,
            ignore_eject: true,
            device_type: cdrom.then_some(DeviceType::Cdrom),
            multi_lun: hosts * u64::from(layout.targets * layout.luns) > 1,
            zoned: zones.zoned.filter(|_| zoned),
            zone_capacity: zones.zone_capacity.filter(|_| zoned),
            zone_conventional: zones.zone_conventional.filter(|_| zoned),
            zone_max_open: zones.zone_max_open.filter(|_| zoned),
            ..limits
        };
        let options = Options {
            physical: (exponent > 0).then_some(block_size << exponent),
            vendor: given.text("inq_vendor")?.or(Some("Linux".into())),
            product: given.text("inq_product")?.or(Some("scsi_debug".into())),
            read_only: given.switch("wp")?,
            cache: (opts & NO_WRITE_CACHE == 0 && !cdrom).then_some(Cache::Volatile),
            device,
            ..Options::default()
        };
        let table = match given.number("num_parts", 0)? {
            0 => None,
            count => {
                let sector = partitions::boot_sector(count, mebibytes, size / block);
                let sector = sector.ok_or_else(|| {
                    cannot(
                        "num_parts",
                        count,
                        "a DOS table does not fit a disk of that size",
                    )
                })?;
                Some(in_memory(&sector)?)
            }
        };
        let faults = read_faults(given, opts)?;
        refuse_the_rest(given)?;
        Ok(ScsiDebug {
            text: text.to_owned(),
            size,
            block_size,
            options,
            faults,
            hosts: (hosts != 1).then_some(hosts as u8),
            layout,
            disks: disks as u16,
            table,
        })
    }

    /// Fills in what the other flags have left open. The result needs `self` until the disk is made.
    pub fn apply_to(&self, spec: &mut DiskSpec) -> Result<()> {
        let given = spec.clone();
        self.complete(spec)?;
        // The refusal names an option of ours. The parameter behind it is the last without which there is none.
        spec.validate().map_err(|error| {
            let words = shlex::split(&self.text).unwrap_or_default();
            let is_to_blame = |word: &&String| {
                let rest = shlex::try_join(
                    words
                        .iter()
                        .filter(|other| other != word)
                        .map(String::as_str),
                );
                let (mut spec, rest) = (given.clone(), ScsiDebug::parse(&rest.unwrap_or_default()));
                rest.and_then(|rest| rest.complete(&mut spec))
                    .and_then(|()| spec.validate())
                    .is_ok()
            };
            match words.iter().rfind(is_to_blame) {
                Some(word) => error.during(format!("{word} cannot be honoured")),
                None => error,
            }
        })
    }

    fn complete(&self, spec: &mut DiskSpec) -> Result<()> {
        let own = &mut spec.options;
        own.fill_from(&self.options, |row| !spec.turned_off.has(row.key));
        if let Some(table) = &self.table {
            require!(
                own.from.is_none() && spec.source == Source::Empty,
                Invalid,
                "num_parts would overwrite the disk's contents; leave it out"
            );
            own.from = Some(format!("/proc/self/fd/{}", table.as_raw_fd()).into());
            own.origin = Some(Origin::Image);
        }
        spec.size = spec.size.or(Some(self.size));
        spec.block_size = spec.block_size.or(Some(self.block_size));
        spec.faults.extend(self.faults.iter().cloned());
        require!(
            self.hosts.is_none() || spec.paths == 1,
            Invalid,
            "add_host and --paths both say how many hosts there are; leave one out"
        );
        spec.paths = self.hosts.unwrap_or(spec.paths);
        if spec.transport.abilities().has_layouts || self.options.device.multi_lun {
            spec.layout = Some(self.layout);
        }
        Ok(())
    }
}
