//! What a client and the daemon agree on: how a disk is described, the protocol, and the errors.

mod client;
mod error;
mod instance;
pub mod limits;
mod log;
mod protocol;
mod spec;
mod values;

pub use client::disk::Disk;
pub use client::{CHAP_SECRET_VARIABLE, Client, ERROR_PREFIX, LAUNCH_ARGUMENT};
pub use error::{Error, ErrorKind, Result, error, refuse, require, usage_line};
pub use instance::{INSTANCE_VARIABLE, Instance};
pub use log::{
    Difference, EntryDetail, Log, LogEntry, LogKind, LogRequest, Lost, Point, parse_mark,
};
pub use protocol::connection::{Connection, Frame, FrameBytes};
pub use protocol::reports::{
    DiskReport, Latency, PathReport, RuleReport, SaveHeader, SavedZones, SnapshotReport,
    StatsReport, Status, Totals, TraceHeader,
};
pub use protocol::trace::{Traced, pack_trace, unpack_trace};
pub use protocol::{LoadStep, PROTOCOL, Request, mismatch};
pub use spec::cfgstring::{CFGSTRING_HELP, SUBTYPE};
pub use spec::device::{DeviceType, Discard};
pub use spec::fault::{Effect, Fault, On};
pub use spec::folder::{Folder, Fs};
pub use spec::format::Format;
pub use spec::health::{Health, HealthChange};
pub use spec::inheritance::TurnedOff;
pub use spec::layout::{Layout, PathState, Place};
pub use spec::options::{Cache, DeviceOptions, ImageOptions, Options, Origin, ThrottleOptions};
pub use spec::power::{Cut, Keep, PowerCycle};
pub use spec::rule::{Blocks, Rule, RuleArgs, longest_hold};
pub use spec::settings::Settings;
pub use spec::support::MAX_DIRECT_TRANSFER;
pub use spec::throttle::{ByClass, Bytes, Figure, Preset, Spread, Throttle};
pub use spec::transport::{
    DeviceOrigin, IscsiAccess, NbdAddress, Transport, Via, parse_iqn, parse_portal,
};
pub use spec::{DiskOrSnapshot, DiskSpec, Source};
pub use values::{
    check_block_size, human_size, human_sizes, one_line, parse_block_size, parse_choice,
    parse_name, parse_seconds, parse_serial, parse_size, parse_timeout,
};
