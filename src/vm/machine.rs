//! A machine's life, from finding its kernel to saying why it has ended.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;

use anyhow::{Result, anyhow};
use nix::sys::resource::{Resource, setrlimit};

use super::cache::Cache;
use super::channel::{Message, receive};
use super::console::Log;
use super::job::Job;
use super::kernel::Kernel;
use super::qemu::{Boot, Qemu, find_qemu, has_kvm};
use super::spec::{Observer, VmSpec};
use super::{initramfs, relay};
use crate::api::error;

const BOOT_TIMEOUT: Duration = Duration::from_secs(300);
const EXIT_POLLS: u32 = 1000;
const EMULATED: &str = "so its CPU is emulated and much slower";
const MORE_MEMORY: &str = "the machine ran out of memory; give it more with `memory`";

/// The command's status. An error means that the machine has failed, and says nothing of the command.
pub fn run(spec: &VmSpec, observer: &dyn Observer) -> Result<ExitStatus> {
    let (program, job) = (find_qemu()?, Job::new(spec, observer)?);
    let cache = Cache::open()?;
    let kernel = Kernel::find(spec.kernel.as_deref(), &cache, observer)?;
    // QEMU holds a descriptor for each file that the guest has open or mapped.
    let _ = setrlimit(Resource::RLIMIT_NOFILE, job.open_files.1, job.open_files.1);
    let boot = Boot {
        program,
        spec,
        job: &job,
        kernel: &kernel,
        initramfs: initramfs::build(&kernel, &job)?,
    };
    let mut qemu = start(&boot, &cache, observer)?;
    let Some(ending) = relay::relay(&qemu.channel, &job)? else {
        return Err(explain(&mut qemu, observer));
    };
    if ending.ran_out_of_memory {
        observer.console(&Log::end_of(&qemu.console).last_lines());
        observer.note(MORE_MEMORY);
    }
    ending.notes.iter().for_each(|note| observer.note(note));
    Ok(ExitStatus::from_raw(ending.wait_status))
}

/// Returns once the guest waits to start the command. Until then nothing has happened, so it may try again.
fn start(boot: &Boot, cache: &Cache, observer: &dyn Observer) -> Result<Qemu> {
    let (mut kvm, mut may_retry) = (has_kvm(), true);
    if !kvm && cache.is_first_to("said-emulated") {
        observer.note(&format!("the machine cannot use KVM here, {EMULATED}"));
    }
    loop {
        let mut qemu = boot.start(kvm)?;
        qemu.channel.set_read_timeout(Some(BOOT_TIMEOUT))?;
        if let Ok(Message::Ready) = receive(&mut qemu.channel) {
            qemu.channel.set_read_timeout(None)?;
            return Ok(qemu);
        }
        if kvm {
            observer.note(&format!("the machine did not start with KVM, {EMULATED}"));
            kvm = false;
            continue;
        }
        // Emulated CPUs now and then trip over code that the kernel is patching as it boots.
        let tripped = Log::end_of(&qemu.console).after("int3: 0000").is_some();
        if !(tripped && std::mem::take(&mut may_retry)) {
            return Err(explain(&mut qemu, observer));
        }
    }
}

fn explain(qemu: &mut Qemu, observer: &dyn Observer) -> anyhow::Error {
    // It closes the channel some time before it can be waited for.
    let status = (0..EXIT_POLLS).find_map(|_| {
        std::thread::sleep(Duration::from_millis(10));
        qemu.process.try_wait().ok()?
    });
    let (console, errors) = (Log::end_of(&qemu.console), Log::end_of(&qemu.errors));
    observer.console(&console.last_lines());
    let panic = console.after("Kernel panic - not syncing:");
    let lacks_memory = ["Out of memory", "deadlocked on memory"]
        .iter()
        .any(|words| console.after(words).is_some());
    match (panic, status) {
        _ if lacks_memory => error!(Limit, "{MORE_MEMORY}").into(),
        (Some(cause), _) => anyhow!("the machine's kernel panicked: {cause}"),
        (_, None) => anyhow!("the machine does not answer; try another kernel with `kernel`"),
        (_, Some(status)) if status.signal() == Some(libc::SIGKILL) => anyhow!(
            "QEMU was killed; if this machine lacked memory, give the guest less with `memory`"
        ),
        (_, Some(status)) => match errors.last_lines().join("; ") {
            said if said.is_empty() && status.success() => {
                anyhow!("the machine stopped before the command had ended")
            }
            said => anyhow!("QEMU ended ({status}): {said}"),
        },
    }
}
