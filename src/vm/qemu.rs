//! QEMU's command line and its process.

use std::env::consts::ARCH;
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, FdFlag, fcntl};

use super::console::inherited_file;
use super::initramfs::LIBRARIES;
use super::job::{INIT_ARGUMENT, Job, MODULES_TAG, PROGRAM, ROOT_TAG, writable_tag};
use super::kernel::Kernel;
use super::spec::VmSpec;
use crate::api::{error, refuse};
use crate::host::{read_attribute, sys};

const IS_X86: bool = cfg!(target_arch = "x86_64");
const DEFAULT_MEMORY: u64 = 2 << 30;
const MOST_DEFAULT_CPUS: usize = 4;
/// An oops must end the machine, or the command could go on to pass. The rest shortens the boot.
const KERNEL_OPTIONS: &str = "quiet panic=-1 oops=panic mitigations=off nokaslr cryptomgr.notests \
    init_on_alloc=0 audit=0 selinux=0 apparmor=0 nowatchdog rcupdate.rcu_expedited=1";

/// Each saves an emulated x86 a tenth of a second or more: interpreting ACPI's interrupt links, patching out locks,
/// searching for writable code, and testing the CPU's jitter.
const EMULATED_X86_OPTIONS: &str =
    "acpi=noirq noreplace-smp rodata=off initcall_blacklist=jent_mod_init";

pub fn find_qemu() -> Result<PathBuf> {
    let package = match ARCH {
        "x86_64" => "qemu-system-x86",
        "aarch64" => "qemu-system-arm",
        _ => refuse!(
            Unsupported,
            "a virtual machine needs an x86-64 or arm64 host, and this one is {ARCH}"
        ),
    };
    let name = format!("qemu-system-{ARCH}");
    crate::host::find_program(&name).context(error!(
        NotFound,
        "{name} is not on PATH; install QEMU ({package} on Debian and Ubuntu)"
    ))
}

fn cpu_info(key: &str) -> Option<String> {
    let text = read_attribute("/proc/cpuinfo")?;
    let line = text.lines().find(|line| line.starts_with(key))?;
    Some(line.split_once(':')?.1.trim().to_owned())
}

/// On x86 a `/dev/kvm` without hardware virtualisation cannot run a stock kernel.
pub fn has_kvm() -> bool {
    let is_virtualisation = |flag: &str| flag == "vmx" || flag == "svm";
    (!IS_X86 || cpu_info("flags").is_some_and(|flags| flags.split(' ').any(is_virtualisation)))
        && (File::options().read(true).write(true).open("/dev/kvm")).is_ok()
}

fn kernel_command_line(kvm: bool) -> String {
    let mut line = format!("{KERNEL_OPTIONS} rdinit={PROGRAM} LD_LIBRARY_PATH={LIBRARIES}");
    line += if IS_X86 {
        " console=ttyS0 no_timer_check"
    } else {
        " console=ttyAMA0"
    };
    if IS_X86 && !kvm {
        line += &format!(" {EMULATED_X86_OPTIONS}");
        // An emulated CPU has the host's TSC, whose rate a guest on a busy host would measure badly.
        if let Some(bogomips) = cpu_info("bogomips").and_then(|text| text.parse::<f64>().ok()) {
            line += &format!(" tsc=reliable tsc_early_khz={:.0}", bogomips * 500.0);
        }
    }
    format!("{line} -- {INIT_ARGUMENT}")
}

fn processor(kvm: bool) -> [&'static str; 6] {
    let (machine, emulated) = if IS_X86 {
        // String instructions run a byte at a time under emulation, and SMAP is patched into every copy from a user.
        ("pc", "max,la57=off,erms=off,fsrm=off,smap=off")
    } else {
        // It has every page size, and no pointer authentication, which is slow to emulate.
        ("virt,gic-version=max", "neoverse-n1")
    };
    let (accelerator, cpu) = if kvm {
        ("kvm", "host")
    } else {
        ("tcg,thread=multi", emulated)
    };
    ["-machine", machine, "-accel", accelerator, "-cpu", cpu]
}

/// In QEMU's options a comma is written twice.
fn share(tag: &str, folder: &OsStr, read_only: bool) -> [OsString; 2] {
    let mode = if read_only { ",readonly=on" } else { "" };
    let mut option =
        format!("local,mount_tag={tag},security_model=none,multidevs=remap{mode},path=")
            .into_bytes();
    for &byte in folder.as_bytes() {
        option.extend(std::iter::repeat_n(byte, 1 + usize::from(byte == b',')));
    }
    ["-virtfs".into(), OsString::from_vec(option)]
}

fn path_of(file: &File) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

pub struct Boot<'a> {
    pub program: PathBuf,
    pub spec: &'a VmSpec,
    pub job: &'a Job,
    pub kernel: &'a Kernel,
    pub initramfs: File,
}

/// It ends when this is dropped, or when the thread that has started it ends.
pub struct Qemu {
    pub process: Child,
    pub channel: UnixStream,
    pub console: File,
    pub errors: File,
}

impl Boot<'_> {
    pub fn start(&self, kvm: bool) -> Result<Qemu> {
        let (console, errors) = (inherited_file("console")?, inherited_file("errors")?);
        let (channel, theirs) = UnixStream::pair()?;
        fcntl(&theirs, FcntlArg::F_SETFD(FdFlag::empty()))?;
        // Emulated CPUs spend much of their time on each other.
        let cpus = match std::thread::available_parallelism() {
            Ok(cpus) if kvm => cpus.get().min(MOST_DEFAULT_CPUS) as u16,
            _ => 1,
        };
        let mebibytes = self.spec.memory.unwrap_or(DEFAULT_MEMORY) >> 20;
        let mut command = Command::new(&self.program);
        command
            .args(["-nodefaults", "-no-user-config", "-no-reboot"])
            .args(["-display", "none", "-nic", "none"])
            .args(processor(kvm))
            .args(["-smp", &self.spec.cpus.unwrap_or(cpus).to_string()])
            .args(["-m", &format!("{mebibytes}M")])
            .arg("-kernel")
            .arg(&self.kernel.image)
            .args(["-initrd", &path_of(&self.initramfs)])
            .args(["-append", &kernel_command_line(kvm)])
            .args(["-serial", &format!("file:{}", path_of(&console))])
            .arg("-chardev")
            .arg(format!("socket,id=channel,fd={}", theirs.as_raw_fd()))
            .args(["-device", "virtio-serial-pci,max_ports=2"])
            .args(["-device", "virtserialport,chardev=channel"])
            .args(share(ROOT_TAG, "/".as_ref(), true))
            .args(share(MODULES_TAG, self.kernel.modules.as_ref(), true));
        for (index, folder) in self.job.writable.iter().enumerate() {
            command.args(share(&writable_tag(index), folder, false));
        }
        // A terminal's signals are for the command, and must not end QEMU under it.
        command
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(errors.try_clone()?);
        let process = sys::tie_to_this_thread(&mut command)
            .spawn()
            .with_context(|| format!("cannot run {:?}", self.program))?;
        Ok(Qemu {
            process,
            channel,
            console,
            errors,
        })
    }
}

impl Drop for Qemu {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
