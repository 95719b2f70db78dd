//! What a client and the daemon agree on: how a disk is described, the protocol, and the errors.

mod builder;
mod cfgstring;
mod client;
mod connection;
mod disk;
mod error;
mod format;
mod health;
mod instance;
pub mod limits;
mod log;
mod model;
mod options;
mod ports;
mod power;
mod protocol;
mod reports;
mod rule;
mod settings;
mod spec;
mod support;
#[cfg(test)]
mod tests;
mod trace;
mod transport;
mod values;

pub use cfgstring::{CFGSTRING_HELP, SUBTYPE};
pub use client::{CHAP_SECRET_VARIABLE, Client, ERROR_PREFIX, LAUNCH_ARGUMENT};
pub use connection::{Connection, Frame, FrameBytes};
pub use disk::Disk;
pub use error::{Error, ErrorKind, Result, error, refuse, require, usage_line};
pub use format::{Format, ImageOptions};
pub use health::{Health, HealthChange};
pub use instance::{INSTANCE_VARIABLE, Instance};
pub use log::{Difference, Log, LogEntry, LogKind, Lost, Point, parse_mark};
pub use model::{DeviceType, Discard, Model};
pub use options::{Cache, Options, Origin, parse_serial};
pub use ports::{Layout, PathState, Place};
pub use power::{Cut, Keep};
pub use protocol::{LoadStep, PROTOCOL, Request, mismatch};
pub use reports::{
    DiskReport, Latency, PathReport, RuleReport, SaveHeader, SnapshotReport, StatsReport, Status,
    Totals, TraceHeader,
};
pub use rule::{Blocks, Effect, On, Rule, longest_hold};
pub use settings::Settings;
pub use spec::{DiskOrSnapshot, DiskSpec, Source};
pub use support::MAX_DIRECT_TRANSFER;
pub use trace::{Traced, pack_trace, unpack_trace};
pub use transport::{IscsiAccess, NbdAddress, Transport, Via, parse_iqn, parse_portal};
pub use values::{
    check_block_size, human_size, one_line, parse_block_size, parse_choice, parse_name,
    parse_seconds, parse_size, parse_timeout,
};
