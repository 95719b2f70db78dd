//! The command line. Scripts are written against these spellings, so they only ever gain.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use clap::{ArgGroup, Args, Parser, Subcommand, value_parser};

use super::scsi_debug::ScsiDebug;
use crate::api::limits::{MAX_NBD_SOCKETS, MAX_PATHS};
use crate::api::{
    DiskOrSnapshot, Format, Fs, HealthChange, ImageOptions, Keep, Lost, NbdAddress, Options,
    PathState, Rule, RuleArgs, Settings, Throttle, TurnedOff, Via, parse_block_size, parse_iqn,
    parse_mark, parse_name, parse_portal, parse_seconds, parse_size, parse_timeout,
};
use crate::crash::{Fault, Schedule, Shard};
use crate::host::Filesystem;

const EXAMPLES: &str = "\
Examples:
  disk=$(tcmu-mem create scratch --size 1G)
  tcmu-mem run --size 4T -- sh -c 'mkfs.xfs \"$DISK\" && ./my-tests \"$DISK\"'
  tcmu-mem fault add scratch bad-sector --lba 100

Values:
  Sizes are binary: 512M, 1g, 1.5GiB. Durations: 50us, 10ms, 2s.

Environment:
  TCMU_MEM_DIR=FOLDER chooses an instance of your own, which needs no root.

Exit status:
  0 on success, 1 on failure, 2 on bad usage. run and vm pass on that of their command, and crash has its own.";

const CRASH_EXAMPLE: &str = "\
Examples:
  tcmu-mem crash --setup 'echo old >$MNT/file' --run 'echo new >$MNT/file' --check 'test -s $MNT/file'
  tcmu-mem crash --setup 'cp big.log $MNT' --run 'gzip $MNT/big.log'

Environment:
  Commands go to sh -c, with $DISK and $MNT. The disk has 512M and 4096-byte blocks unless its options say otherwise.

Exit status:
  0 if every state passed, 1 if one failed, 2 on bad usage, 3 if nothing was tested.";

/// Real SCSI disks in RAM
#[derive(Parser)]
#[command(name = "tcmu-mem", version, after_help = EXAMPLES)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Make a disk, attach it, and print a device for each path, or with --fs its folder
    #[command(group(ArgGroup::new("contents").args(["size", "from", "scsi_debug"]).multiple(true).required(true)))]
    Create {
        #[arg(value_parser = parse_name)]
        name: String,
        #[command(flatten)]
        disk: DiskArgs,
        #[command(flatten)]
        folder: FolderArgs,
        #[arg(long, help = DISK_AS_JSON)]
        json: bool,
    },
    /// Run a command with throw-away disks in $DISK, $DISKS and $DISK_NAME, and with --fs in $MNT and $MNTS
    #[command(group(ArgGroup::new("contents").args(["size", "from", "clone", "scsi_debug"]).multiple(true).required(true)))]
    Run(RunArgs),
    /// Run a command as root in a throw-away virtual machine that sees this machine's files
    #[command(after_help = super::vm::HELP)]
    Vm(super::vm::VmArgs),
    /// Show the disks and their snapshots
    List {
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Plug in one more path and print it
    Attach {
        name: String,
        #[command(flatten)]
        transport: TransportArgs,
        #[arg(long, help = DISK_AS_JSON)]
        json: bool,
    },
    /// Unplug one path or all, even in use; the data stays
    Detach {
        name: String,
        /// The device or URL to unplug [default: all]
        device: Option<String>,
    },
    /// Set a path's ALUA state, or take its cable out and put it back
    Path {
        name: String,
        /// The path's device or URL
        device: String,
        state: PathState,
    },
    /// Grow a disk online
    Resize {
        name: String,
        #[arg(value_parser = parse_size)]
        size: u64,
    },
    /// Remove a disk and its snapshots, or one snapshot; clones live on
    Delete {
        #[arg(value_name = "NAME[@TAG]", value_parser = DiskOrSnapshot::parse)]
        what: DiskOrSnapshot,
        /// Unmount and dismantle what uses it; works with the daemon dead too
        #[arg(long, short)]
        force: bool,
    },
    /// Freeze this moment as NAME@TAG
    Snapshot(TagArgs),
    /// Make a disk that shares another's memory until written, and print its device
    #[command(after_help = INHERITANCE, mut_args(|arg| {
        let is_for_images = ["from", "format", "allow_backing", "member"].contains(&arg.get_id().as_str());
        arg.hide(is_for_images)
    }))]
    Clone {
        #[arg(value_name = "NAME[@TAG]", value_parser = DiskOrSnapshot::parse, conflicts_with = "from")]
        source: DiskOrSnapshot,
        #[arg(value_parser = parse_name)]
        new: String,
        #[command(flatten)]
        point: PointArgs,
        #[command(flatten)]
        disk: DiskArgs,
        #[command(flatten)]
        folder: FolderArgs,
        #[arg(long, help = DISK_AS_JSON)]
        json: bool,
    },
    /// Record a program, and check the states that a power cut could have left
    #[command(after_help = CRASH_EXAMPLE)]
    Crash(Box<CrashArgs>),
    /// Note in a recording disk's log that this much was promised
    Mark {
        #[arg(value_parser = parse_mark, allow_hyphen_values = true)]
        text: String,
        /// The disk [default: $DISK_NAME]
        #[arg(long, value_name = "NAME")]
        disk: Option<String>,
    },
    /// List a recording disk's writes, discards, flushes and marks
    Log {
        name: String,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Show the ranges in which two disks or snapshots differ
    Diff {
        #[arg(value_name = "NAME[@TAG]", value_parser = DiskOrSnapshot::parse)]
        one: DiskOrSnapshot,
        #[arg(value_name = "NAME[@TAG]", value_parser = DiskOrSnapshot::parse)]
        other: DiskOrSnapshot,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Return a disk to a snapshot; nothing but its own folder may be mounted
    Rollback(TagArgs),
    /// Write an image of one instant, atomically
    Save {
        #[arg(value_name = "NAME[@TAG]", value_parser = DiskOrSnapshot::parse)]
        what: DiskOrSnapshot,
        /// Its name tells the format, as .qcow2, .vmdk, .zst, .gz or .xz, or else it is raw; - is standard output
        file: PathBuf,
        /// The format, whatever the name says
        #[arg(long)]
        format: Option<Format>,
    },
    /// Take a removable medium out; its data stays
    Eject {
        name: String,
        /// Even if it is locked or mounted
        #[arg(long, short)]
        force: bool,
    },
    /// Put an ejected medium back, or another in its place
    Insert {
        name: String,
        /// The new medium's image, whose size the disk takes; the old medium's data goes
        #[arg(long, value_name = "FILE")]
        from: Option<PathBuf>,
        #[command(flatten)]
        image: ImageOptions,
    },
    /// Set what smartctl and smartd are told; with no option, show it
    Health {
        name: String,
        #[command(flatten)]
        change: HealthChange,
        #[arg(long, help = JSON)]
        json: bool,
    },
    /// Make a disk slow, or with no flag say how slow it is
    Throttle {
        name: String,
        #[command(flatten)]
        change: Throttle,
        #[arg(long, help = JSON)]
        json: bool,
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
        /// Decides which blocks `--keep random` keeps [default: 0]
        #[arg(long, value_name = "N")]
        seed: Option<u64>,
        /// Cut in place of the Nth write or flush from now, not at once
        #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
        after: Option<u64>,
    },
    /// Cut the power, unmount, power on and mount again; several disks lose power at one instant
    PowerCycle {
        #[arg(required = true)]
        name: Vec<String>,
        /// Which unflushed blocks survive
        #[arg(long, default_value = "none")]
        keep: Keep,
        /// Decides which blocks `--keep random` keeps [default: 0]
        #[arg(long, value_name = "N")]
        seed: Option<u64>,
        /// Kill the processes that use the folder, after the cut
        #[arg(long)]
        kill: bool,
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
    Serve(Settings),
    /// Remove the kernel objects that no daemon serves, of any instance, and name each
    Prune {
        /// Only name them
        #[arg(long)]
        dry_run: bool,
    },
    /// Check the kernel, modules, bus, permissions and memory
    Doctor {
        #[arg(long, help = JSON)]
        json: bool,
        /// Print the bus policy that lets targetcli see user:mem, and check nothing
        #[arg(long, conflicts_with = "json")]
        bus_policy: bool,
    },
    /// Write a modprobe, rmmod and lsmod that load scsi_debug as one of our disks, and print their folder
    StandIns { folder: PathBuf },
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Write the manual pages into a folder
    #[command(hide = true)]
    Manual { folder: PathBuf },
}

const INHERITANCE: &str = "\
Inheritance:
  A clone has its parent's options, but for --serial, --read-only, --persist and --record.
  --no-OPTION, as in --no-rotational or --no-limit, leaves one more out.";
const JSON: &str = "Print JSON";
const DISK_AS_JSON: &str = "Print the disk as `list --json` gives it";

#[derive(Args)]
pub struct TagArgs {
    #[arg(value_name = "NAME[@TAG]")]
    pub name: String,
    #[arg(value_parser = parse_name)]
    pub tag: Option<String>,
}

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
    #[command(flatten)]
    pub turned_off: TurnedOff,
    /// Be the device that `modprobe scsi_debug PARAMETERS` gives; other flags win. `stand-ins --help` lists them
    #[arg(long, value_name = "PARAMETERS", value_parser = ScsiDebug::parse)]
    pub scsi_debug: Option<ScsiDebug>,
    /// How long commands wait for an absent daemon [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = parse_timeout)]
    pub timeout: Option<u32>,
    /// A fault rule, as in 'bad-sector --lba 100'; may be repeated
    #[arg(long = "fault", value_name = "RULE", value_parser = Rule::parse)]
    pub faults: Vec<Rule>,
    /// Number of paths, all with one WWID
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u8).range(0..=i64::from(MAX_PATHS)))]
    pub paths: u8,
    #[command(flatten)]
    pub transport: TransportArgs,
}

#[derive(Args)]
pub struct FolderArgs {
    /// Make this filesystem and mount it; a clone's or an image's is only mounted. The cache is then volatile
    #[arg(long)]
    pub fs: Option<Fs>,
    /// Options for each mount, as mount(8) takes them
    #[arg(long, value_name = "OPTIONS", requires = "fs")]
    pub mount_options: Option<String>,
    /// An empty or missing folder to mount it at [default: a new one under /run]
    #[arg(long, value_name = "FOLDER", requires = "fs")]
    pub mount_at: Option<PathBuf>,
}

#[derive(Args)]
pub struct TransportArgs {
    /// The transport
    #[arg(long, value_name = "TRANSPORT", default_value = "loop")]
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
    #[arg(long, value_name = "N", conflicts_with = "listen", value_parser = value_parser!(u8).range(1..=i64::from(MAX_NBD_SOCKETS)))]
    pub sockets: Option<u8>,
    /// NBD: serve clients at a Unix socket's path, a PORT of 127.0.0.1, or ADDRESS:PORT
    #[arg(long, value_name = "WHERE", value_parser = NbdAddress::parse)]
    pub listen: Option<NbdAddress>,
    /// NBD: allow --listen beyond loopback, where anyone who reaches the port has the disk
    #[arg(long, requires = "listen")]
    pub allow_remote: bool,
}

#[derive(Args)]
pub struct RunArgs {
    #[command(flatten)]
    pub disk: DiskArgs,
    #[command(flatten)]
    pub folder: FolderArgs,
    /// Start from a clone of this disk or snapshot
    #[arg(long, value_name = "NAME[@TAG]", value_parser = DiskOrSnapshot::parse, conflicts_with = "from")]
    pub clone: Option<DiskOrSnapshot>,
    /// Number of disks
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=1000))]
    pub count: u16,
    /// Run the command as this user or uid, who owns the device nodes for that time
    #[arg(long, value_name = "USER")]
    pub user: Option<String>,
    /// Keep the disks if the command fails, and print their names
    #[arg(long)]
    pub keep_on_failure: bool,
    #[arg(required = true, trailing_var_arg = true)]
    pub command: Vec<OsString>,
}

#[derive(Subcommand)]
pub enum FaultCommand {
    /// Add a rule and print its id
    Add {
        name: String,
        #[command(flatten)]
        rule: RuleArgs,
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

#[derive(Args)]
pub struct PointArgs {
    /// The state as of this entry of the log, or of this mark
    #[arg(long, value_name = "N|MARK")]
    pub at: Option<String>,
    /// Without these writes; N:OFFSET+LENGTH is some bytes of one
    #[arg(long = "drop", value_name = "N,…", value_delimiter = ',', requires = "at", value_parser = Lost::parse)]
    pub lost: Vec<Lost>,
}

#[derive(Args)]
pub struct CrashArgs {
    /// Prepares the disk; all that it writes is durable before --run
    #[arg(long, value_name = "COMMAND")]
    pub setup: Option<OsString>,
    /// The program under test; `tcmu-mem mark TEXT` in it says that this much was promised
    #[arg(long, value_name = "COMMAND", required_unless_present = "recording")]
    pub run: Option<OsString>,
    /// Judges a state by its exit status; the file $MARKS has the marks made before that crash [default: one version of the folder is whole]
    #[arg(long, value_name = "COMMAND")]
    pub check: Option<OsString>,
    /// How long a check, or a server's start, may take before it counts as hung
    #[arg(long, value_name = "DURATION", default_value = "60s", value_parser = parse_seconds)]
    pub check_timeout: Duration,
    /// Each line that --run prints is a mark
    #[arg(long, value_name = "SOURCE", value_parser = ["stdout"])]
    pub marks: Option<String>,
    /// Run the commands as this user, who owns $MNT; --mkfs and --mount stay root's
    #[arg(long)]
    pub user: Option<String>,
    /// A server that is started before --run, and on each state before --check; implies --isolate
    #[arg(long, value_name = "COMMAND")]
    pub server: Option<OsString>,
    /// Is run until it succeeds, to learn that the server is up
    #[arg(long, value_name = "COMMAND", requires = "server")]
    pub ready: Option<OsString>,
    /// Give each check its own loopback network, IPC, /tmp and /run
    #[arg(long)]
    pub isolate: bool,
    /// The filesystem that is made and mounted at $MNT
    #[arg(long, default_value = "ext4", conflicts_with = "recording")]
    pub fs: Filesystem,
    /// Options for each mount
    #[arg(long, value_name = "OPTIONS", conflicts_with = "mount")]
    pub mount_options: Option<String>,
    /// Makes your own filesystem or stack on $DISK
    #[arg(long, value_name = "COMMAND")]
    pub mkfs: Option<OsString>,
    /// Assembles it and mounts it at $MNT; it is taken down for you
    #[arg(long, value_name = "COMMAND")]
    pub mount: Option<OsString>,
    /// Disks that lose power together, in $DISKS and $MNTS
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..=16))]
    pub count: u16,
    /// When the filesystem commits and writes back; --run runs once for each [default: all, or lazy with --at]
    #[arg(
        long,
        value_name = "NAME,…",
        value_delimiter = ',',
        conflicts_with = "fail"
    )]
    pub schedules: Vec<Schedule>,
    /// Run once for each point at which a write or a flush can fail, or space run out; write:3 is one point
    #[arg(long, value_name = "write,flush,space", value_delimiter = ',', value_parser = Fault::parse)]
    pub fail: Vec<Fault>,
    /// With 2, also crash during the mount, the server's start and the check
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u8).range(1..=2))]
    pub depth: u8,
    /// The most states to check
    #[arg(long, value_name = "N", default_value_t = 200, value_parser = value_parser!(u64).range(1..))]
    pub states: u64,
    /// Decides which subsets of the writes are tried, and where a long run's schedules act
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub seed: u64,
    /// States to check at once [default: one for each CPU, at most 4; 1 with --mount]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=64))]
    pub jobs: Option<u16>,
    /// Keep the disks' bytes, the logs and the calls in this file
    #[arg(long, value_name = "FILE")]
    pub save_recording: Option<PathBuf>,
    /// Check such a file, in place of --setup and --run
    #[arg(long, value_name = "FILE", conflicts_with_all = ["setup", "run", "mkfs", "marks", "count", "from", "size", "block_size", "physical"])]
    pub recording: Option<PathBuf>,
    /// Check the Ith of N disjoint parts of the recording's states
    #[arg(long, value_name = "I/N", value_parser = Shard::parse, conflicts_with = "at")]
    pub shard: Option<Shard>,
    /// Write the smallest failing state as an image
    #[arg(long, value_name = "FILE")]
    pub save: Option<PathBuf>,
    /// Leave the smallest failing state as a disk
    #[arg(long)]
    pub keep: bool,
    /// Print JSON
    #[arg(long)]
    pub json: bool,
    /// Write a JUnit report
    #[arg(long, value_name = "FILE")]
    pub junit: Option<PathBuf>,
    /// Write the report as one page that needs no network
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    #[command(flatten)]
    pub point: PointArgs,
    /// With --at: in the recording's recovery with this number
    #[arg(long, value_name = "N", requires_all = ["at", "recording"])]
    pub recovery: Option<usize>,
    #[command(flatten, next_help_heading = "Disk options")]
    pub disk: DiskArgs,
}
