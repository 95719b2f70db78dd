//! The command line. Scripts are written against these spellings, so they only ever gain.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, Parser, Subcommand, ValueEnum, value_parser};

use crate::config::{
    Options, parse_block_size, parse_duration, parse_limit, parse_name, parse_seconds, parse_size,
    parse_timeout,
};
use crate::control::Moment;
use crate::fault::{Keep, Rule, RuleArgs};
use crate::frontend::nbd;
use crate::lio::iscsi::{parse_iqn, parse_portal};

const EXAMPLES: &str = "\
Examples:
  disk=$(tcmu-mem create scratch --size 1G)
  tcmu-mem run --size 4T -- sh -c 'mkfs.xfs \"$DISK\" && ./my-tests \"$DISK\"'
  tcmu-mem fault add scratch bad-sector --lba 100

Sizes are binary: 512M, 1g, 1.5GiB. Durations: 50us, 10ms, 2s.
Exit status: 0 on success, 1 on failure, 2 on bad usage.";

/// Real SCSI disks in RAM
#[derive(Parser)]
#[command(name = "tcmu-mem", version, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Make a disk, attach it, and print a device for each path
    #[command(group(ArgGroup::new("contents").args(["size", "from"]).multiple(true).required(true)))]
    Create {
        #[arg(value_parser = parse_name)]
        name: String,
        #[command(flatten)]
        disk: DiskArgs,
    },
    /// Run a command with throw-away disks in $DISK, $DISKS and $DISK_NAME
    #[command(group(ArgGroup::new("contents").args(["size", "from", "clone"]).multiple(true).required(true)))]
    Run(RunArgs),
    /// Show the disks and their snapshots
    List {
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Plug in one more path and print it
    Attach {
        name: String,
        #[command(flatten)]
        way: WayArgs,
    },
    /// Unplug one path or all, even in use; the data stays
    Detach {
        name: String,
        /// The device or URL to unplug [default: all]
        device: Option<String>,
    },
    /// Grow a disk online
    Resize {
        name: String,
        #[arg(value_parser = parse_size)]
        size: u64,
    },
    /// Remove a disk and its snapshots, or one snapshot; clones live on
    Delete {
        #[arg(value_name = "NAME[@TAG]", value_parser = Moment::parse)]
        what: Moment,
        /// Unmount and dismantle what uses it; works with the daemon dead too
        #[arg(long, short)]
        force: bool,
    },
    /// Freeze this moment as NAME@TAG
    Snapshot {
        name: String,
        #[arg(value_parser = parse_name)]
        tag: String,
    },
    /// Make a disk that shares another's memory until written, and print its device
    #[command(mut_arg("from", |from| from.hide(true)))]
    Clone {
        #[arg(value_name = "NAME[@TAG]", value_parser = Moment::parse, conflicts_with = "from")]
        source: Moment,
        #[arg(value_parser = parse_name)]
        new: String,
        #[command(flatten)]
        disk: DiskArgs,
    },
    /// Return a disk that is not mounted to a snapshot
    Rollback { name: String, tag: String },
    /// Write a sparse raw image of one instant, atomically
    Save {
        #[arg(value_name = "NAME[@TAG]", value_parser = Moment::parse)]
        what: Moment,
        file: PathBuf,
    },
    /// Make a disk misbehave
    #[command(subcommand)]
    Fault(FaultCommand),
    /// Drop what a disk with a volatile cache has not flushed, and leave it off
    PowerCut {
        name: String,
        /// Which unflushed blocks survive
        #[arg(long, default_value = "none")]
        keep: Keep,
        /// Decides which blocks `--keep random` keeps
        #[arg(long, value_name = "N", default_value_t = 0)]
        seed: u64,
        /// Cut in place of the Nth write or flush from now, not at once
        #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
        after: Option<u64>,
    },
    /// Bring a disk back after a power cut, or disarm a cut that has not come
    PowerOn {
        name: String,
        /// Even under a mounted filesystem, which may then write what it remembers
        #[arg(long, short)]
        force: bool,
    },
    /// Show counts, bytes, latency, errors and memory
    Stats(StatsArgs),
    /// Record each command for a while, as a table, JSON or a picture
    Trace(TraceArgs),
    /// Run the daemon in the foreground
    Serve(ServeArgs),
    /// Check the kernel, modules, bus, permissions and memory
    Doctor {
        #[arg(long, help = JSON)]
        json: bool,
        /// Print the bus policy that lets targetcli see user:mem, and check nothing
        #[arg(long, conflicts_with = "json")]
        bus_policy: bool,
    },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a folder
    #[command(hide = true)]
    Manual { folder: PathBuf },
}

const JSON: &str = "Print JSON";

#[derive(Args)]
pub struct DiskArgs {
    /// Capacity, up to 1P; memory is taken only for what is written
    #[arg(long, value_parser = parse_size)]
    pub size: Option<u64>,
    /// Logical block size: 512, 1024, 2048 or 4096 [default: 512]
    #[arg(long, value_name = "SIZE", value_parser = parse_block_size)]
    pub block_size: Option<u32>,
    #[command(flatten)]
    pub options: Options,
    /// How long commands wait for an absent daemon [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = parse_timeout)]
    pub timeout: Option<u32>,
    /// A fault rule, as in 'bad-sector --lba 100'; may be repeated
    #[arg(long = "fault", value_name = "RULE", value_parser = RuleArgs::parse_rule)]
    pub faults: Vec<Rule>,
    /// Number of paths, all with one WWID
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u8).range(0..=16))]
    pub paths: u8,
    #[command(flatten)]
    pub way: WayArgs,
}

#[derive(Debug, Clone, Copy, PartialEq, ValueEnum)]
pub enum Via {
    /// A SCSI disk of this machine, /dev/sdX
    Loop,
    /// An iSCSI target, printed as an iscsi:// URL
    Iscsi,
    /// /dev/ublkbN: the fastest, and not SCSI
    Ublk,
    /// /dev/nbdN, or with --listen a socket for qemu and nbdcopy
    Nbd,
}

#[derive(Args)]
pub struct WayArgs {
    /// The way in
    #[arg(long, value_name = "WAY", default_value = "loop")]
    pub via: Via,
    /// iSCSI: where to listen; beyond loopback it needs --allow or CHAP [default: 127.0.0.1:3260]
    #[arg(long, value_name = "ADDRESS[:PORT]", value_parser = parse_portal)]
    pub portal: Option<SocketAddr>,
    /// iSCSI: admit only this initiator; may be repeated
    #[arg(long, value_name = "IQN", value_parser = parse_iqn)]
    pub allow: Vec<String>,
    /// iSCSI: require CHAP, with the secret from --chap-secret-file or $TCMU_MEM_CHAP_SECRET
    #[arg(long, value_name = "USER")]
    pub chap_user: Option<String>,
    /// iSCSI: a file of one line that holds the CHAP secret
    #[arg(long, value_name = "FILE", requires = "chap_user")]
    pub chap_secret_file: Option<PathBuf>,
    /// NBD: sockets between /dev/nbdN and the daemon [default: 2]
    #[arg(long, value_name = "N", conflicts_with = "listen", value_parser = value_parser!(u8).range(1..=16))]
    pub sockets: Option<u8>,
    /// NBD: serve clients at a Unix socket's path, a PORT of 127.0.0.1, or ADDRESS:PORT
    #[arg(long, value_name = "WHERE", value_parser = nbd::Address::parse)]
    pub listen: Option<nbd::Address>,
    /// NBD: allow --listen beyond loopback, where anyone who reaches the port has the disk
    #[arg(long, requires = "listen")]
    pub allow_remote: bool,
}

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    pub disk: DiskArgs,
    /// Start from a clone of this disk or snapshot
    #[arg(long, value_name = "NAME[@TAG]", value_parser = Moment::parse, conflicts_with = "from")]
    pub clone: Option<Moment>,
    /// Number of disks
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=1000))]
    pub count: u16,
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(Subcommand)]
pub enum FaultCommand {
    /// Add a rule and print its id
    Add {
        name: String,
        #[command(flatten)]
        rule: Rule,
    },
    /// Show a disk's rules and their hits
    List {
        name: String,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Remove one rule or all; commands that they hold then run
    Clear { name: String, id: Option<u64> },
}

#[derive(Args)]
pub struct StatsArgs {
    /// The disk [default: all]
    pub name: Option<String>,
    #[arg(long, help = JSON)]
    pub json: bool,
    /// Print Prometheus's text format
    #[arg(long, conflicts_with_all = ["json", "watch"])]
    pub prometheus: bool,
    /// Print rates every second until interrupted; with --json, a line of totals
    #[arg(long)]
    pub watch: bool,
}

#[derive(Args)]
pub struct TraceArgs {
    pub name: String,
    /// How long to record
    #[arg(long, value_name = "N", value_parser = parse_seconds)]
    pub seconds: Duration,
    /// Draw the commands into this file
    #[arg(long, value_name = "FILE")]
    pub svg: Option<PathBuf>,
    #[arg(long, help = JSON)]
    pub json: bool,
}

const DEFAULT_POLL: &str = "1ms";
const DEFAULT_BATCH: u16 = 128;

#[derive(Args)]
#[cfg_attr(test, derive(Debug, PartialEq))]
pub struct ServeArgs {
    /// Most memory for all disks together [default: half of RAM]
    #[arg(long, value_name = "SIZE", value_parser = parse_limit)]
    pub limit: Option<u64>,
    /// The longest that a busy disk watches for its next command before it sleeps; 0 never polls
    #[arg(long, value_name = "DURATION", default_value = DEFAULT_POLL, value_parser = parse_duration)]
    pub poll: Duration,
    /// Most commands to one doorbell; 1 turns batching off
    #[arg(long, value_name = "N", default_value_t = DEFAULT_BATCH, value_parser = value_parser!(u16).range(1..=4096))]
    pub batch: u16,
    /// Start on a kernel without TCMU too
    #[arg(long)]
    pub tcmu_optional: bool,
    /// Leave when the last disk is gone, as a daemon that `create` starts does
    #[arg(long)]
    pub until_idle: bool,
}

impl ServeArgs {
    /// What `SERVE_UNTIL_IDLE` parses to. `create` need not wait for a second parser to be built.
    pub fn until_idle() -> ServeArgs {
        ServeArgs {
            limit: None,
            poll: parse_duration(DEFAULT_POLL).expect("a valid default"),
            batch: DEFAULT_BATCH,
            tcmu_optional: false,
            until_idle: true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::control::client::SERVE_UNTIL_IDLE;

    #[test]
    fn the_short_cut_agrees_with_the_parser() {
        let parsed = Cli::parse_from(["tcmu-mem"].into_iter().chain(SERVE_UNTIL_IDLE));
        let Command::Serve(arguments) = parsed.command else {
            panic!("not serve");
        };
        assert_eq!(arguments, ServeArgs::until_idle());
    }
}
