//! The disks that lose power together, as the user's commands see them: devices, mounts and an environment.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::prctl::set_child_subreaper;
use nix::unistd::geteuid;

use super::files::MountPoints;
use super::recording::Run;
use super::spec::{Attached, CrashSpec, Script};
use crate::api::{INSTANCE_VARIABLE, Point, Request, StatsReport};
use crate::host::{self, BlockDevice, Filesystem, Process, Uevents, descendants, own_namespace};

/// Set for the process that tests, and for none of the commands, which may start a test of their own.
pub const HANDOVER_VARIABLE: &str = "TCMU_MEM_CRASH";
/// Of a command's output, the end is kept.
const MOST_OUTPUT: u64 = 4096;
/// A killed program may need this long to free its memory and close its files.
const EXIT_TIMEOUT: Duration = Duration::from_secs(60);
const UDEV_TIMEOUT: Duration = Duration::from_secs(10);

pub struct Disks<'a> {
    pub spec: &'a CrashSpec,
    pub all: &'a [Attached],
    pub points: MountPoints,
    /// What serves a mount, as FUSE does.
    spared: Vec<Process>,
}

/// The filesystem is at fault, or the command that mounts it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct NotMounted(pub String);

pub fn tail(mut file: &File) -> Result<String> {
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(
        file.metadata()?.len().saturating_sub(MOST_OUTPUT),
    ))?;
    file.take(MOST_OUTPUT).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).trim_end().to_owned())
}

/// Sends both of its outputs to a file without a name.
pub fn capture(command: &mut Command) -> Result<File> {
    let output = File::from(nix::sys::memfd::memfd_create(
        "output",
        nix::sys::memfd::MFdFlags::MFD_CLOEXEC,
    )?);
    command
        .stdout(output.try_clone()?)
        .stderr(output.try_clone()?);
    Ok(output)
}

/// Gives this process mounts of its own, so that every job has the same `$MNT`, and keeps its orphans.
pub fn enter_namespace(spec: &CrashSpec) -> Result<()> {
    set_child_subreaper(true)?;
    if spec.has_folder() || spec.isolates {
        return own_namespace::enter().context("cannot make a mount namespace");
    }
    if geteuid().is_root() {
        // It then only keeps what a command mounts from the rest of the machine.
        let _ = own_namespace::enter();
    }
    Ok(())
}

pub fn mount_points(spec: &CrashSpec) -> MountPoints {
    let point = |number: usize| match number {
        1 => spec.scratch.join("mnt"),
        _ => spec.scratch.join(format!("mnt{number}")),
    };
    let count = if spec.has_folder() {
        spec.disks.len()
    } else {
        0
    };
    MountPoints((1..=count).map(point).collect())
}

impl<'a> Disks<'a> {
    pub fn new(spec: &'a CrashSpec, all: &'a [Attached]) -> Disks<'a> {
        Disks {
            spec,
            all,
            points: mount_points(spec),
            spared: Vec::new(),
        }
    }

    pub fn devices(&self) -> Vec<BlockDevice> {
        let devices = self.all.iter().map(|disk| BlockDevice::at(&disk.address));
        devices.flatten().collect()
    }

    fn shell_as_caller(&self, script: &Script) -> Command {
        // With a PATH of its own to search, it would be started by a fork, which is slower.
        static SHELL: LazyLock<PathBuf> =
            LazyLock::new(|| host::find_program("sh").unwrap_or("/bin/sh".into()));
        let mut shell = Command::new(&*SHELL);
        shell
            .arg0("sh")
            .arg("-c")
            .arg(&script.text)
            .stdin(Stdio::null());
        // For `tcmu-mem mark`.
        let mut path = std::env::var_os("PATH").unwrap_or_default();
        path.push(":");
        path.push(self.spec.client.program.parent().unwrap_or(Path::new("/")));
        shell.env("PATH", path);
        shell.env(INSTANCE_VARIABLE, self.spec.client.instance.folder());
        let lists: [(_, Vec<&OsStr>); 3] = [
            (
                "DISK",
                self.all.iter().map(|disk| disk.address.as_ref()).collect(),
            ),
            (
                "DISK_NAME",
                self.all.iter().map(|disk| disk.name.as_ref()).collect(),
            ),
            (
                "MNT",
                self.points.0.iter().map(|point| point.as_ref()).collect(),
            ),
        ];
        for (name, words) in lists {
            match words.first() {
                Some(first) => shell
                    .env(name, first)
                    .env(format!("{name}S"), words.join(" ".as_ref())),
                None => shell.env_remove(name).env_remove(format!("{name}S")),
            };
        }
        shell.env_remove(HANDOVER_VARIABLE);
        shell
    }

    pub fn shell(&self, script: &Script) -> Command {
        let mut shell = self.shell_as_caller(script);
        if let Some(user) = &self.spec.user {
            shell.env("HOME", &user.home);
            shell.env("USER", &user.name).env("LOGNAME", &user.name);
            if geteuid().is_root() {
                host::sys::run_as(&mut shell, user.uid, user.gid, user.groups.clone());
            }
        }
        shell
    }

    /// Runs a step of the user's own stack as root. The error has what it printed.
    fn build(&self, script: &Script) -> Result<()> {
        let mut shell = self.shell_as_caller(script);
        let output = capture(&mut shell)?;
        let mut child = shell.spawn().context("cannot run sh")?;
        let process = Process::with_pid(child.id() as i32);
        if !process
            .is_none_or(|process| process.ends_within(self.spec.check_timeout.max(EXIT_TIMEOUT)))
        {
            self.end_processes();
            bail!(NotMounted(format!(
                "{} hung: {}",
                script.label,
                tail(&output)?
            )));
        }
        let status = child.wait()?;
        if !status.success() {
            bail!(NotMounted(format!(
                "{} ended with {status}: {}",
                script.label,
                tail(&output)?
            )));
        }
        Ok(())
    }

    pub fn format(&mut self) -> Result<()> {
        match &self.spec.mkfs {
            Some(mkfs) => self.build(mkfs).and_then(|()| self.unmount()),
            None if self.spec.is_formatted => Ok(()),
            None => self
                .all
                .iter()
                .try_for_each(|disk| self.spec.fs.format(&disk.address)),
        }
    }

    pub fn mount(&mut self) -> Result<()> {
        let Some(mount) = &self.spec.mount else {
            let options = self.spec.mount_options.as_deref();
            for (disk, point) in self.all.iter().zip(&self.points.0) {
                match self.spec.fs.mount(&disk.address, point, options) {
                    Err(error) if error.downcast_ref() == Some(&nix::Error::ENOMEM) => {
                        return Err(error);
                    }
                    mounted => mounted.map_err(|error| NotMounted(format!("{error:#}")))?,
                }
            }
            return Ok(());
        };
        self.build(mount)?;
        self.spared = descendants::children();
        if !own_namespace::is_mount_point(&self.points.0[0]) {
            bail!(NotMounted(format!(
                "{} mounted nothing at $MNT",
                mount.label
            )));
        }
        Ok(())
    }

    /// The mount points at which something is mounted.
    pub fn mounted(&self) -> MountPoints {
        let points = self
            .points
            .0
            .iter()
            .filter(|point| own_namespace::is_mount_point(point));
        MountPoints(points.cloned().collect())
    }

    /// Kills all that the commands have left running, and waits for it.
    pub fn end_processes(&self) {
        descendants::kill_all(&self.spared, EXIT_TIMEOUT);
    }

    /// Also what a command has mounted or assembled itself, which would write what it remembers over the next state.
    pub fn unmount(&mut self) -> Result<()> {
        let devices = self.devices();
        // The search for other mounts costs a good part of a state, and there are none if ours alone had the disks.
        let is_free = self.is_plain()
            && self
                .points
                .0
                .iter()
                .all(|point| nix::mount::umount(point).is_ok())
            && devices.iter().all(|device| device.claim().is_ok());
        if !is_free {
            own_namespace::unmount(&self.points.0, &devices, EXIT_TIMEOUT)?;
        }
        // A FUSE server ends by itself, once it has written what it holds.
        for server in std::mem::take(&mut self.spared) {
            server.ends_within(Duration::from_secs(5));
        }
        self.end_processes();
        if self.spec.mount.is_some() || self.spec.mkfs.is_some() || self.spec.fs == Filesystem::None
        {
            self.await_udev(&devices);
            self.take_down(&devices);
        }
        Ok(())
    }

    /// An event that udev got to once the stack was down would assemble it again, in the way of `--mount`.
    fn await_udev(&self, devices: &[BlockDevice]) {
        if self.spec.mount.is_none() || !host::udev_runs() {
            return;
        }
        let deadline = Instant::now() + UDEV_TIMEOUT;
        let members = devices.iter().flat_map(BlockDevice::with_partitions);
        for member in members.filter(|member| !member.holders().is_empty()) {
            // A container may not write to sysfs.
            let _ = Uevents::announce_change(&member, deadline);
        }
    }

    /// Whether each disk holds a filesystem that we make and mount, with nothing in between.
    fn is_plain(&self) -> bool {
        self.spec.mount.is_none() && self.spec.mkfs.is_none() && self.spec.has_folder()
    }

    fn take_down(&self, devices: &[BlockDevice]) {
        let is_built_on =
            |device: &BlockDevice| device.stack().len() > device.with_partitions().len();
        if self.spec.mount.is_some() || devices.iter().any(is_built_on) {
            host::release(devices);
        }
    }

    /// Runs `change` with nothing of the disks in the page cache. It writes that out, with no flush.
    pub fn while_uncached<T>(&self, disk: &Attached, change: impl Fn() -> Result<T>) -> Result<T> {
        let Some(device) = BlockDevice::at(&disk.address) else {
            return change();
        };
        let began = Instant::now();
        loop {
            let partitions = if self.is_plain() {
                Vec::new()
            } else {
                device.partitions()
            };
            let flushed = partitions
                .iter()
                .try_for_each(|part| part.while_uncached(|| Ok(())));
            match flushed.and_then(|()| device.while_uncached(&change)) {
                // udev may assemble what it finds on a disk, or still be looking at it.
                Err(error)
                    if host::has_errno(&error, libc::EBUSY)
                        && began.elapsed() < Duration::from_secs(10) =>
                {
                    std::thread::sleep(Duration::from_millis(50));
                    self.take_down(&self.devices());
                }
                outcome => return outcome,
            }
        }
    }

    /// Looking for them wakes udev, which would assemble a stack before the user's command does.
    fn may_have_partitions(&self, device: &BlockDevice) -> bool {
        if self.spec.mount.is_none() {
            return self.spec.fs == Filesystem::None;
        }
        // An MBR ends so, and a GPT begins with one.
        let mut sector = [0; 512];
        let read = File::open(device.path()).and_then(|mut file| file.read_exact(&mut sector));
        read.is_err() || sector.ends_with(&[0x55, 0xAA]) || !device.partitions().is_empty()
    }

    /// Makes the disks read as a point of a run, and returns a digest of their bytes.
    pub fn load(&self, run: &Run, point: &Point) -> Result<String> {
        let mut digest = String::new();
        for (index, (disk, log)) in self.all.iter().zip(&run.logs).enumerate() {
            let request = Request::Replay {
                source: log.clone(),
                name: disk.name.clone(),
                point: run.timeline.on_disk(point, index),
            };
            digest +=
                &self.while_uncached(disk, || Ok(self.spec.client.ask::<String>(&request)?))?;
            digest.push(' ');
            if let Some(device) = BlockDevice::at(&disk.address)
                && self.may_have_partitions(&device)
            {
                // Some devices can have no partitions, and refuse to look for any.
                let _ = device.reread_partitions();
            }
        }
        Ok(digest)
    }

    /// It changes when a disk refuses a request or the kernel kills for memory, which is never the program's doing.
    pub fn shortages(&self) -> Result<u64> {
        let text = host::read_attribute("/proc/vmstat").unwrap_or_default();
        let kills = text
            .lines()
            .find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok());
        let mut sum = kills.unwrap_or(0);
        for disk in self.all {
            let name = Some(disk.name.clone());
            let reports: Vec<StatsReport> = self.spec.client.ask(&Request::Stats { name })?;
            ensure!(!reports.is_empty(), "the disk {} is gone", disk.name);
            sum += reports[0].totals.errors;
        }
        Ok(sum)
    }
}

/// Whatever the umask is, since a command may run as another user.
pub fn make_folder(path: &Path) -> Result<()> {
    let mode = std::os::unix::fs::PermissionsExt::from_mode(0o755);
    let made = std::fs::create_dir(path).and_then(|()| std::fs::set_permissions(path, mode));
    made.with_context(|| format!("cannot make {path:?}"))
}
