//! Running `--setup`, and recording `--run` up to the unmount.

use std::ffi::OsStr;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use nix::sys::prctl::set_child_subreaper;

use super::bench::Bench;
use crate::api::{Log, LogEntry, Request};
use crate::cli::connect::ask;
use crate::cli::log;
use crate::cli::run::KILL_TIMEOUT;
use crate::host::{Filesystem, descendants, files_under};

/// Standard output is for the result alone. Nothing that the command starts outlives it.
fn run_to_its_end(bench: &Bench, flag: &str, script: &OsStr) -> Result<()> {
    set_child_subreaper(true)?;
    let status = bench.shell(script)?.stdout(std::io::stderr()).status();
    descendants::kill_all(&[], KILL_TIMEOUT);
    set_child_subreaper(false)?;
    let status = status.context("cannot run sh")?;
    ensure!(status.success(), "{flag} ended with {status}");
    Ok(())
}

/// Any change to a file or a folder shows in this. The log cannot tell, since mounting writes too.
fn file_times(bench: &Bench) -> Vec<(PathBuf, u64, i64, i64)> {
    let files = files_under(&bench.mount_point).into_iter();
    files
        .map(|(path, file)| (path, file.len(), file.ctime(), file.ctime_nsec()))
        .collect()
}

/// Writes out the page cache, without the flush that the program may have forgotten.
fn release(bench: &Bench) -> Result<()> {
    bench.unmount()?;
    let devices = bench
        .device()
        .into_iter()
        .flat_map(|device| device.with_partitions());
    devices
        .into_iter()
        .try_for_each(|device| device.while_uncached(|| Ok(())))
}

pub fn record(bench: &Bench) -> Result<Log> {
    let (arguments, fs) = (bench.arguments, bench.arguments.fs);
    if arguments.disk.options.from.is_none() {
        fs.format(&bench.address)?;
    }
    bench.mount()?;
    if let Some(setup) = &arguments.setup {
        run_to_its_end(bench, "--setup", setup)?;
    }
    let before = file_times(bench);
    release(bench)?;
    ask::<()>(&Request::RestartLog {
        name: bench.name.clone(),
    })?;

    bench.mount()?;
    let ran = run_to_its_end(bench, "--run", &arguments.run);
    // An unmount alone would write the data first, and so hide a missing fsync.
    let has_changed_files = file_times(bench) != before;
    let released = fs
        .commit_journal(&bench.mount_point)
        .and_then(|()| release(bench));
    fs.forget(&bench.address);

    let log = log::fetch(&bench.name)?;
    ensure!(
        !log.was_full,
        "the log is full, so the disk has refused writes; raise --limit or 'serve --limit', or write less"
    );
    ran.and(released)?;
    match fs {
        Filesystem::None => ensure!(
            log.entries.iter().any(LogEntry::changes_data),
            "--run wrote nothing to $DISK"
        ),
        _ => ensure!(has_changed_files, "--run changed nothing under $MNT"),
    }
    Ok(log)
}
