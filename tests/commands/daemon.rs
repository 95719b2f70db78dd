//! The daemon under test, and strace to slow it or kill it at a system call.
#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use tcmu_mem::Client;
use tcmu_mem::api::{Request, Status};

/// Ends its process when it is dropped.
pub struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub fn eventually(mut holds: impl FnMut() -> bool) -> bool {
    let began = Instant::now();
    while !holds() {
        if began.elapsed() > Duration::from_secs(30) {
            return false;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    true
}

fn entries(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    let all = fs::read_dir(folder).into_iter().flatten().flatten();
    all.map(|entry| entry.path()).collect()
}

/// `tampering` is system calls and what happens at them, as strace's `inject` takes them.
fn strace(tampering: &str) -> Command {
    let calls = tampering.split(':').next().unwrap();
    let mut strace = Command::new("strace");
    strace.args([
        "-f",
        "-qq",
        "-o",
        "/dev/null",
        &format!("-etrace={calls}"),
        &format!("-einject={tampering}"),
    ]);
    strace
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Resources {
    pub threads: usize,
    pub descriptors: usize,
    pub pools: usize,
    pub manifests: usize,
    /// What the pools take of their tmpfs.
    pub bytes: u64,
}

pub struct Daemon {
    pub client: Client,
    program: PathBuf,
    process: Option<Running>,
}

impl Daemon {
    pub fn start(program: &Path, folder: &Path) -> Daemon {
        // Only this test starts a daemon.
        let client = Client::in_folder(folder)
            .unwrap()
            .with_program("/nonexistent");
        let mut daemon = Daemon {
            client,
            program: program.to_owned(),
            process: None,
        };
        daemon.restart(None);
        daemon
    }

    /// With `tampering`, a first try at the recovery suffers it.
    pub fn restart(&mut self, tampering: Option<&str>) {
        self.process = None;
        let mut command = tampering.map_or(Command::new(&self.program), |tampering| {
            let mut strace = strace(tampering);
            strace.arg("-D").arg(&self.program);
            strace
        });
        let log = File::options()
            .append(true)
            .create(true)
            .open("daemon.log")
            .unwrap();
        command
            .arg("serve")
            .env("TCMU_MEM_DIR", self.client.instance.folder())
            .stderr(log);
        let allow_strace = || {
            // SAFETY: the option takes only integers. Without Yama it fails, and is not needed.
            unsafe {
                libc::prctl(
                    libc::PR_SET_PTRACER,
                    libc::PR_SET_PTRACER_ANY,
                    0usize,
                    0usize,
                    0usize,
                )
            };
            Ok(())
        };
        // SAFETY: the closure makes only a system call, which is allowed between fork and exec.
        let child = unsafe { command.pre_exec(allow_strace) }.spawn();
        self.process = Some(Running(child.expect("the program, and strace")));
        assert!(eventually(|| self.status().is_some() || self.has_died()));
        match tampering {
            Some(_) => self.restart(None),
            None => assert!(!self.has_died(), "the daemon does not start"),
        }
    }

    pub fn status(&self) -> Option<Status> {
        self.client.ask(&Request::Status).ok()
    }

    fn has_died(&mut self) -> bool {
        self.process
            .as_mut()
            .unwrap()
            .0
            .try_wait()
            .unwrap()
            .is_some()
    }

    fn pid(&self) -> u32 {
        self.process.as_ref().unwrap().0.id()
    }

    fn threads(&self) -> Vec<PathBuf> {
        entries(format!("/proc/{}/task", self.pid()))
    }

    /// Until the result is dropped.
    pub fn tamper(&self, tampering: &str) -> Running {
        let strace = strace(tampering).arg(format!("-p{}", self.pid())).spawn();
        let strace = Running(strace.expect("strace"));
        let is_traced = |thread: &PathBuf| {
            !fs::read_to_string(thread.join("status"))
                .unwrap_or_default()
                .contains("TracerPid:\t0\n")
        };
        assert!(
            eventually(|| self.threads().iter().all(is_traced)),
            "strace cannot attach"
        );
        strace
    }

    pub fn resources(&self) -> Resources {
        let pools = entries(self.client.instance.store());
        let files: Vec<_> = pools.iter().flat_map(entries).collect();
        let blocks = pools
            .iter()
            .filter_map(|pool| pool.join("pool").metadata().ok())
            .map(|pool| pool.blocks());
        Resources {
            threads: self.threads().len(),
            descriptors: entries(format!("/proc/{}/fd", self.pid())).len(),
            pools: pools.len(),
            manifests: files.iter().filter(|file| !file.ends_with("pool")).count(),
            bytes: 512 * blocks.sum::<u64>(),
        }
    }
}

impl Drop for Daemon {
    /// The store may lie outside the test's folder.
    fn drop(&mut self) {
        self.process = None;
        let _ = self
            .client
            .instance
            .store()
            .canonicalize()
            .and_then(fs::remove_dir_all);
    }
}
