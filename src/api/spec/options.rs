//! The one table of disk options. Flags, cfgstrings, clones, manifests and transports all follow it.

use std::path::PathBuf;

use clap::ValueEnum;
use clap::builder::{EnumValueParser, PathBufValueParser};
use serde::{Deserialize, Serialize};

use super::device::{DeviceType, Discard};
use super::format::Format;
use super::table::ShownBy::{Any, Only};
use super::table::{Field, Row, TextParser, set_switch, table, value_of};
use super::throttle::{ByClass, Bytes, Preset, Spread, parse_bandwidth, parse_iops, parse_latency};
use super::transport::Interface::{NbdDevice, NbdServer, Scsi, Ublk};
use crate::api::values::{
    choice_name, exact_size, parse_count, parse_limit, parse_physical, parse_product,
    parse_revision, parse_serial, parse_size, parse_size_or_none, parse_vendor, parse_yes_or_no,
};

#[derive(Debug, Clone, Copy, Default, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Cache {
    /// Every write is durable at once
    #[default]
    None,
    /// Writes that were not flushed can be lost to `power-cut`
    Volatile,
}

/// Why a disk that a saved targetcli configuration brings back must not simply start empty.
#[derive(Debug, Clone, Copy, PartialEq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Origin {
    Clone,
    /// An image that cannot be named in a cfgstring, such as standard input.
    Image,
    Run,
}

fn text(value: &impl ToString) -> String {
    value.to_string()
}

fn parse_member(name: &str) -> crate::api::Result<String> {
    crate::api::require!(
        !name.is_empty(),
        Invalid,
        "give the name of a file in the archive"
    );
    Ok(name.to_owned())
}

fn size(bytes: &u64) -> String {
    exact_size(*bytes)
}

fn choice<T: ValueEnum + Clone + Send + Sync>() -> EnumValueParser<T> {
    EnumValueParser::new()
}

// A row has the help, the field, the key with its short form, and how a value is read and written.
// A row with no parser is a switch. `Row` says what the rest means.
table! {
    Options {
        /// Physical block size [default: the logical size]
        #[arg(value_name = "SIZE")]
        physical: Option<u32> = ["physical", parse_physical, text;
            inherited: true, feature: false, Any],
        /// Most memory that the disk may hold [default: the daemon's limit]
        #[arg(value_name = "SIZE")]
        limit: Option<u64> = ["limit", parse_limit, text;
            inherited: true, feature: false, Any],
        /// Serial number, which also decides the WWID [default: a unique one]
        #[arg(value_name = "TEXT")]
        serial: Option<String> = ["serial", parse_serial, text;
            inherited: false, feature: false, Any],
        /// Vendor, up to 8 characters
        #[arg(value_name = "TEXT")]
        vendor: Option<String> = ["vendor", parse_vendor, text;
            inherited: true, feature: false, Any],
        /// Product, up to 16 characters
        #[arg(value_name = "TEXT")]
        product: Option<String> = ["product", parse_product, text;
            inherited: true, feature: false, Any],
        /// Refuse writes
        read_only: bool = ["read-only";
            inherited: false, feature: false, Any],
        /// Claim to be a spinning disk
        rotational: bool = ["rotational";
            inherited: true, feature: false, Any],
        /// Accept FORMAT UNIT, SANITIZE and WRITE SAME with NDOB, which reservations do not fence
        allow_erase: bool = ["allow-erase";
            inherited: true, feature: false, Any],
        /// Image to load: raw, qcow2, VMDK, VHD and others, also compressed or in a tar or a zip; - is standard input
        #[arg(value_name = "FILE")]
        from: Option<PathBuf> = ["from", PathBufValueParser::new(), |path| text(&path.display());
            inherited: false, feature: false, Any],
        /// Write cache [default: none]
        #[arg(value_name = "MODE")]
        cache: Option<Cache> = ["cache", choice::<Cache>(), choice_name;
            inherited: true, feature: false, Any],
        /// Keep the data, unplugged, when the backstore is deleted from outside
        #[serde(skip_serializing_if = "Field::is_unset")]
        persist: bool = ["persist";
            inherited: false, feature: true, Any],
    } + {
        #[command(flatten)]
        #[serde(skip_serializing_if = "ImageOptions::is_default")]
        pub image: ImageOptions,
        #[command(flatten)]
        #[serde(rename = "model", skip_serializing_if = "DeviceOptions::is_default")]
        pub device: DeviceOptions,
        #[command(flatten)]
        #[serde(skip_serializing_if = "ThrottleOptions::is_default")]
        pub throttle: ThrottleOptions,
        /// Users do not give it, so it has no row.
        #[arg(skip)]
        pub origin: Option<Origin>,
    }

    ImageOptions in image {
        /// The file's format; raw takes its bytes as they are [default: what its content says]
        #[arg(requires = "from")]
        format: Option<Format> = ["format", choice::<Format>(), choice_name;
            inherited: false, feature: true, Any],
        /// Also read the backing files and extents that the image names
        #[arg(requires = "from")]
        allow_backing: bool = ["allow-backing"; inherited: false, feature: true, Any],
        /// The image to take from a tar, an OVA or a zip that has several
        #[arg(value_name = "NAME", requires = "from")]
        #[serde(skip_serializing_if = "Field::is_unset")]
        member: Option<String> = ["member", parse_member, text; inherited: false, feature: true, Any],
    }

    #[derive(Copy)]
    ThrottleOptions in throttle {
        /// Be as slow as this kind of disk
        #[arg(value_name = "DISK", ignore_case = true)]
        like: Option<Preset> = ["like", choice::<Preset>(), choice_name; inherited: true, feature: true, Any],
        /// Most requests a second, or none; for each class as 100@read+50@write
        #[arg(value_name = "N")]
        iops: Option<ByClass<u64>> = ["iops", parse_iops, text; inherited: true, feature: true, Any],
        /// Most bytes a second, or none
        #[arg(value_name = "SIZE")]
        bandwidth: Option<ByClass<Bytes>> = ["bandwidth" | "bw", parse_bandwidth, text; inherited: true, feature: true, Any],
        /// Median time of a request, and its 99th percentile, as 1ms:20ms
        #[arg(value_name = "DURATION[:P99]")]
        latency: Option<ByClass<Spread>> = ["latency" | "lat", parse_latency, text; inherited: true, feature: true, Any],
        /// Decides the latencies [default: 0]
        #[arg(value_name = "N")]
        latency_seed: Option<u64> = ["latency-seed" | "ls", parse_count, text; inherited: true, feature: true, Any],
    }

    /// New options go here, since a manifest stores these by key. Sizes are in bytes. The default is a plain
    /// disk, and None is whatever the transport has by default.
    DeviceOptions in device {
        /// Firmware revision, up to 4 characters
        #[arg(value_name = "TEXT")]
        revision: Option<String> = ["revision" | "rev", parse_revision, text;
            inherited: true, feature: true, Any],
        /// The first logical block that starts a physical one [default: 0]
        #[arg(value_name = "LBA")]
        lowest_aligned: Option<u64> = ["lowest-aligned" | "la", parse_count, text;
            inherited: true, feature: true, Only(&[Scsi])],
        /// Preferred least size of a transfer [default: the physical block]
        #[arg(value_name = "SIZE")]
        io_min: Option<u64> = ["io-min" | "im", parse_size, size;
            inherited: true, feature: true, Only(&[Scsi, Ublk, NbdServer])],
        /// Preferred size of a transfer, or none
        #[arg(value_name = "SIZE")]
        io_opt: Option<u64> = ["io-opt" | "io", parse_size_or_none, size;
            inherited: true, feature: true, Only(&[Scsi, Ublk])],
        /// Longest read or write that the disk accepts, or none
        #[arg(value_name = "SIZE")]
        max_transfer: Option<u64> = ["max-transfer" | "mt", parse_size_or_none, size;
            inherited: true, feature: true, Only(&[Scsi, Ublk, NbdDevice, NbdServer])],
        /// What frees blocks: unmap, write-same-16, write-same-10, several of them, or none [default: all]
        #[arg(value_name = "COMMANDS")]
        discard: Option<Discard> = ["discard" | "d", Discard::parse, text;
            inherited: true, feature: true, Only(&[Scsi, Ublk, NbdDevice, NbdServer])],
        /// The unit of a discard [default: 4K, or the physical block]
        #[arg(value_name = "SIZE")]
        discard_granularity: Option<u64> = ["discard-granularity" | "dg", parse_size, size;
            inherited: true, feature: true, Only(&[Scsi, Ublk])],
        /// Where the first such unit starts [default: 0]
        #[arg(value_name = "SIZE")]
        discard_alignment: Option<u64> = ["discard-alignment" | "da", parse_size, size;
            inherited: true, feature: true, Only(&[Scsi, Ublk])],
        /// Longest discard that the disk accepts
        #[arg(value_name = "SIZE")]
        discard_max: Option<u64> = ["discard-max" | "dm", parse_size, size;
            inherited: true, feature: true, Only(&[Scsi, Ublk])],
        /// Whether the disk promises that discarded blocks read as zeros [default: yes]
        #[arg(value_name = "yes|no")]
        discard_zeroes: Option<bool> = ["discard-zeroes" | "dz", parse_yes_or_no, |&on| text(&u8::from(on));
            inherited: true, feature: true, Any],
        /// Longest WRITE SAME, or write of zeros, that the disk accepts
        #[arg(value_name = "SIZE")]
        write_same_max: Option<u64> = ["write-same-max" | "wm", parse_size, size;
            inherited: true, feature: true, Only(&[Scsi, Ublk])],
        /// Have a medium that can be locked, ejected and changed
        removable: bool = ["removable" | "rm";
            inherited: true, feature: true, Only(&[Scsi])],
        /// Let commands to eject a fixed disk succeed and do nothing, as scsi_debug does
        ignore_eject: bool = ["ignore-eject" | "ie";
            inherited: true, feature: true, Any],
        /// The kind of SCSI device [default: disk]
        #[arg(value_name = "TYPE")]
        #[serde(rename = "type")]
        device_type: Option<DeviceType> = ["type" | "t", choice::<DeviceType>(), choice_name;
            inherited: true, feature: true, Only(&[Scsi])],
        /// Be a host-managed zoned disk, with zones of this size
        #[arg(value_name = "SIZE")]
        zoned: Option<u64> = ["zoned" | "z", parse_size, size;
            inherited: true, feature: true, Only(&[Scsi, Ublk])],
        /// The writable part of each sequential zone [default: all of it]
        #[arg(value_name = "SIZE")]
        #[serde(skip_serializing_if = "Field::is_unset")]
        zone_capacity: Option<u64> = ["zone-capacity" | "zp", parse_size, size; inherited: true, feature: true, Only(&[Scsi, Ublk])],
        /// Conventional zones at the start [default: 0]
        #[arg(value_name = "N")]
        zone_conventional: Option<u64> = ["zone-conventional" | "zc", parse_count, text;
            inherited: true, feature: true, Only(&[Scsi, Ublk])],
        /// Most zones that are open at once [default: no limit]
        #[arg(value_name = "N")]
        zone_max_open: Option<u64> = ["zone-max-open" | "zo", parse_count, text;
            inherited: true, feature: true, Only(&[Scsi, Ublk])],
        /// Give each path a state of its own; reservations then do not span paths
        alua: bool = ["alua" | "al";
            inherited: true, feature: true, Only(&[Scsi])],
        /// Make each SCSI path a logical unit with a serial of its own, as scsi_debug's LUNs are
        multi_lun: bool = ["multi-lun" | "ml";
            inherited: true, feature: true, Any],
        /// Keep a log of every write, discard, flush and mark, with its data
        record: bool = ["record" | "rc";
            inherited: false, feature: true, Any],
    }
}

impl Options {
    pub fn row(key: &str) -> Option<&'static Row<Options>> {
        ROWS.iter().find(|row| key == row.key || key == row.short)
    }

    /// The options that are given, each with its value as a cfgstring has it.
    pub fn given(&self) -> impl Iterator<Item = (&'static Row<Options>, String)> {
        ROWS.iter().filter_map(|row| Some((row, (row.get)(self)?)))
    }

    /// Takes from `other` the chosen options that are not given here.
    pub fn fill_from(&mut self, other: &Options, chosen: impl Fn(&Row<Options>) -> bool) {
        for row in ROWS.iter().filter(|row| chosen(row)) {
            (row.fill)(self, other);
        }
    }
}

impl ImageOptions {
    pub fn is_default(&self) -> bool {
        *self == ImageOptions::default()
    }
}
