//! The guest's first process.

use std::fs::{self, File};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use memmap2::MmapOptions;
use nix::sys::reboot::{RebootMode, reboot};
use nix::time::{ClockId, clock_settime};
use nix::unistd::getpid;

use super::{command, modprobe, root};
use crate::host::{entries, file_name, system_tool, write_attribute};
use crate::vm::channel::{Message, Sender, receive};
use crate::vm::job::{BOOT_MODULES, JOB_FILE, Job};

const UDEV: [&str; 3] = [
    "/usr/lib/systemd/systemd-udevd",
    "/lib/systemd/systemd-udevd",
    "/sbin/udevd",
];
const PORT_TIMEOUT: Duration = Duration::from_secs(60);

/// The port appears a moment after its driver has loaded.
fn open_port() -> Result<File> {
    let began = Instant::now();
    while began.elapsed() < PORT_TIMEOUT {
        if let Some(port) = entries("/sys/class/virtio-ports").first()
            && let Ok(port) = (File::options().read(true).write(true))
                .open(Path::new("/dev").join(file_name(port)))
        {
            return Ok(port);
        }
        std::thread::sleep(Duration::from_millis(5));
    }
    bail!("there is no virtio serial port")
}

/// Disks work without it, so it may fail.
fn start_udev() {
    if let Some(program) = UDEV.iter().find(|program| Path::new(program).exists()) {
        let mut udev = system_tool(program);
        let _ = udev.env_remove("LD_LIBRARY_PATH").arg("--daemon").status();
    }
}

/// A read from 9p may wait for memory for ever, since a filesystem's allocation cannot call the OOM killer. If nothing
/// else allocates, the machine then hangs. A page that we ask for can, and only when the kernel finds none.
fn keep_allocating() {
    loop {
        std::thread::sleep(Duration::from_secs(1));
        let _ = MmapOptions::new().len(1).populate().map_anon();
    }
}

fn boot_and_run() -> Result<()> {
    let job: Job = serde_json::from_slice(&fs::read(JOB_FILE)?)?;
    // It has the caller's environment, which other users have no business reading.
    fs::remove_file(JOB_FILE)?;
    for module in entries(BOOT_MODULES) {
        modprobe::insert(&module, "")?;
    }
    root::assemble(&job)?;
    write_attribute("/proc/sys/kernel/hostname", &job.hostname)?;
    // IFF_UP and IFF_LOOPBACK.
    write_attribute("/sys/class/net/lo/flags", "9")?;
    start_udev();
    std::thread::spawn(keep_allocating);

    let mut port = open_port()?;
    let host = Sender::new(port.try_clone()?);
    host.send(Message::Ready);
    let Message::Start { since_epoch } = receive(&mut port)? else {
        bail!("the host has not started the command");
    };
    clock_settime(ClockId::CLOCK_REALTIME, since_epoch.into()).context("cannot set the clock")?;
    let ending = command::run(&job, port, &host);
    host.send(ending.unwrap_or_else(|error| Message::Failed(format!("{error:#}"))));
    // The host ends the machine once it has read that.
    loop {
        std::thread::park();
    }
}

pub fn init() -> Result<()> {
    ensure!(
        getpid().as_raw() == 1 && Path::new(JOB_FILE).exists(),
        "this is only for the first process of a virtual machine"
    );
    if let Err(error) = boot_and_run() {
        eprintln!("{error:#}");
        let _ = nix::sys::termios::tcdrain(std::io::stderr());
    }
    // To exit would bury that line under a panic.
    match reboot(RebootMode::RB_AUTOBOOT)? {}
}
