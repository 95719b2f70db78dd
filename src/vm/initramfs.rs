//! The guest's first files: this program with its libraries, a few modules, and the job.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::console::inherited_file;
use super::job::{BOOT_MODULES, JOB_FILE, Job, PROGRAM};
use super::kernel::{Kernel, read_module};

/// Where the guest's loader is told to look.
pub const LIBRARIES: &str = "/run/vm/lib";
const OWN_FILE: &str = "/proc/self/exe";

struct Archive {
    output: BufWriter<File>,
    folders: BTreeSet<String>,
}

impl Archive {
    fn entry(&mut self, path: &str, mode: u32, bytes: &[u8]) -> io::Result<()> {
        let header = cpio::NewcBuilder::new(path.trim_start_matches('/')).mode(mode);
        let mut entry = header.write(&mut self.output, bytes.len() as u32);
        entry.write_all(bytes)?;
        entry.finish().map(drop)
    }

    fn add(&mut self, path: &str, bytes: &[u8]) -> io::Result<()> {
        for (end, _) in path.match_indices('/').skip(1) {
            if self.folders.insert(path[..end].to_owned()) {
                self.entry(&path[..end], libc::S_IFDIR | 0o755, &[])?;
            }
        }
        self.entry(path, libc::S_IFREG | 0o755, bytes)
    }
}

/// Each shared library's place in the guest and its file here, as the loader lists them.
fn libraries() -> Result<Vec<(String, String)>> {
    if cfg!(target_feature = "crt-static") {
        return Ok(Vec::new());
    }
    let listing = Command::new(OWN_FILE)
        .env("LD_TRACE_LOADED_OBJECTS", "1")
        .env_remove("LD_PRELOAD")
        .output()
        .context("cannot list this program's libraries")?;
    let library = |line: &str| {
        let line = line.trim().rsplit_once(" (")?.0;
        let (name, file) = line.split_once(" => ").unwrap_or((line, line));
        // The loader itself is named by its path, and the vDSO has no file.
        let place = Path::new(LIBRARIES).join(name).display().to_string();
        file.contains('/').then(|| (place, file.to_owned()))
    };
    let listing = String::from_utf8_lossy(&listing.stdout);
    Ok(listing.lines().filter_map(library).collect())
}

pub fn build(kernel: &Kernel, job: &Job) -> Result<File> {
    let mut archive = Archive {
        output: BufWriter::new(inherited_file("initramfs")?),
        folders: BTreeSet::new(),
    };
    let program = (PROGRAM.to_owned(), OWN_FILE.to_owned());
    for (place, source) in libraries()?.into_iter().chain([program]) {
        let bytes = fs::read(&source).with_context(|| format!("cannot read {source}"))?;
        archive.add(&place, &bytes)?;
    }
    for (order, module) in kernel.boot_modules()?.iter().enumerate() {
        archive.add(&format!("{BOOT_MODULES}/{order:03}"), &read_module(module)?)?;
    }
    archive.add(JOB_FILE, &serde_json::to_vec(job)?)?;
    Ok(cpio::newc::trailer(archive.output)?.into_inner()?)
}
