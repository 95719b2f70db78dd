//! Installing the stand-ins for `modprobe`, `rmmod` and `lsmod`.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::api::require;

const SCRIPT: &str = include_str!("../../../dist/scsi-debug-stand-in");
const NAMES: [&str; 3] = ["modprobe", "rmmod", "lsmod"];
/// The script skips whatever has this line when it looks for the real program.
const SIGNATURE: &str = "# tcmu-mem's stand-in";

/// Returns the folder as PATH should have it. No other file is ever replaced.
pub fn install(folder: &Path) -> Result<PathBuf> {
    fs::create_dir_all(folder).with_context(|| format!("cannot make {folder:?}"))?;
    let folder = fs::canonicalize(folder)?;
    require!(
        !folder.to_string_lossy().contains(':'),
        Invalid,
        "PATH cannot hold {folder:?}; choose a folder without a colon"
    );
    let files = NAMES.map(|name| folder.join(name));
    for file in &files {
        require!(
            file.symlink_metadata().is_err()
                || fs::read_to_string(file).is_ok_and(|text| text.contains(SIGNATURE)),
            AlreadyExists,
            "{file:?} is another program; give a folder of its own to the stand-ins"
        );
    }
    for file in &files {
        let opened = File::options()
            .write(true)
            .create(true)
            .truncate(true)
            .mode(0o755)
            .open(file);
        opened
            .and_then(|mut out| out.write_all(SCRIPT.as_bytes()))
            .with_context(|| format!("cannot write {file:?}"))?;
    }
    Ok(folder)
}
