//! Fetching the distribution's kernel with apt, which checks its signatures. Its lists are our own, so this
//! needs no root and changes nothing on the machine.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use crate::host::{entries, sys};
use crate::vm::spec::Observer;

const ARCH: &str = if cfg!(target_arch = "x86_64") {
    "amd64"
} else {
    "arm64"
};
/// The machine's hooks look after the machine's lists. Root of a user namespace cannot become `_apt`.
const SETTINGS: &str = r#"
#clear APT::Update::Pre-Invoke;
#clear APT::Update::Post-Invoke;
#clear APT::Update::Post-Invoke-Success;
APT::Sandbox::User "root";
Acquire::Languages "none";
Acquire::IndexTargets::deb::DEP-11::DefaultEnabled "false";
Acquire::IndexTargets::deb::Contents-deb::DefaultEnabled "false";
Acquire::IndexTargets::deb-src::Sources::DefaultEnabled "false";
Dir::State::Lists "./lists";
Dir::Cache "./cache";
Dir::Cache::pkgcache "pkgcache.bin";
"#;

/// Runs in a folder that has the settings, the lists and, in the end, the packages.
fn apt(folder: &Path, program: &str, arguments: &[&str]) -> Result<String> {
    let mut command = Command::new(program);
    command.args(["-c", "apt.conf", "-q"]).args(arguments);
    command.current_dir(folder).stdin(Stdio::null());
    command.env("LC_ALL", "C").env("TMPDIR", folder);
    let output = sys::tie_to_this_thread(&mut command)
        .output()
        .with_context(|| format!("cannot run {program}"))?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(
        output.status.success(),
        "{program} failed: {}",
        said.lines().next().unwrap_or_default()
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// The package that follows the stock kernel. A Debian release may offer a newer series beside its own.
fn metapackage(names: &str) -> Option<&str> {
    let series = |name: &str| match name.strip_prefix("linux-image-")? {
        "generic" | ARCH => Some((0, 0)),
        rest => {
            let (major, minor) = rest
                .strip_suffix(ARCH)?
                .strip_suffix('-')?
                .split_once('.')?;
            Some((major.parse::<u32>().ok()?, minor.parse::<u32>().ok()?))
        }
    };
    // Debian has `linux-image-generic` too, but only as another name.
    let ranked = names
        .lines()
        .filter_map(|name| Some((series(name)?, name.ends_with(ARCH), name)));
    ranked.max().map(|(_, _, name)| name)
}

/// The dependencies that are parts of a kernel. Of alternatives it takes the first.
fn parts(depends: &str) -> Vec<String> {
    let (mut found, mut is_alternative) = (Vec::new(), false);
    for (relation, name) in depends.lines().filter_map(|line| line.split_once(": ")) {
        let is_part = ["image", "binary", "base", "modules", "modules-extra"]
            .iter()
            .filter_map(|kind| name.strip_prefix(&format!("linux-{kind}-")))
            .any(|rest| rest.starts_with(|first: char| first.is_ascii_digit()));
        if is_part && !is_alternative {
            found.push(name.to_owned());
        }
        is_alternative = relation.contains('|');
    }
    found
}

fn packages_in(folder: &Path) -> Vec<PathBuf> {
    let mut files = entries(folder);
    files.retain(|file| file.extension().is_some_and(|end| end == "deb"));
    files
}

/// Downloads into a new folder, and returns the packages.
pub fn fetch(folder: &Path, observer: &dyn Observer) -> Result<Vec<PathBuf>> {
    for name in ["lists/partial", "cache"] {
        fs::create_dir_all(folder.join(name))?;
    }
    fs::write(folder.join("apt.conf"), SETTINGS)?;
    let search = || apt(folder, "apt-cache", &["pkgnames", "linux-image-"]);
    search()?;
    observer.note("fetching the distribution's kernel, which is needed only once");
    // One broken source of a third party must not stop it.
    let updated = apt(folder, "apt-get", &["update", "--error-on=any"]);
    let names = search()?;
    let Some(metapackage) = metapackage(&names) else {
        updated?;
        anyhow::bail!("apt knows of no stock kernel");
    };
    let (mut packages, mut known) = (vec![metapackage.to_owned()], 0);
    while let Some(package) = packages.get(known) {
        let depends = apt(folder, "apt-cache", &["depends", "--important", package])?;
        for part in parts(&depends) {
            if !packages.contains(&part) {
                packages.push(part);
            }
        }
        known += 1;
    }

    let download = |option| {
        let names = packages.iter().map(String::as_str);
        let arguments: Vec<_> = ["download", option].into_iter().chain(names).collect();
        apt(folder, "apt-get", &arguments)
    };
    let size = |line: &str| line.split(' ').nth(2)?.parse::<u64>().ok();
    let total = download("--print-uris")?.lines().filter_map(size).sum();
    std::thread::scope(|scope| {
        let fetching = scope.spawn(|| download("--quiet"));
        while !fetching.is_finished() {
            let files = packages_in(folder).into_iter().flat_map(fs::metadata);
            let done = files.map(|file| file.len()).sum();
            observer.progress("fetching the kernel", done, total);
            std::thread::sleep(Duration::from_millis(100));
        }
        observer.progress("fetching the kernel", total, total);
        fetching.join().expect("it does not panic")
    })?;
    Ok(packages_in(folder))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_stock_series_is_chosen() {
        let names = |list: &str| {
            let names = list.split(' ').map(|end| format!("linux-image-{end}\n"));
            names.collect::<String>().replace("ARCH", ARCH)
        };
        for (list, chosen) in [
            (
                "ARCH 6.9-ARCH 6.12-ARCH 7.0-rt-ARCH 7.1.2-3-ARCH",
                "6.12-ARCH",
            ),
            ("generic ARCH cloud-ARCH", "ARCH"),
            ("6.8.0-31-generic generic azure", "generic"),
        ] {
            assert_eq!(metapackage(&names(list)), Some(names(chosen).trim()));
        }
    }

    #[test]
    fn firmware_and_second_choices_are_not_fetched() {
        let depends = "linux-image-generic\n |Depends: linux-image-6.8-g\n  Depends: linux-image-6.8-u\n  \
            Depends: linux-modules-extra-6.8-g\n  Depends: linux-firmware\n  Depends: linux-base\n";
        assert_eq!(
            parts(depends),
            ["linux-image-6.8-g", "linux-modules-extra-6.8-g"]
        );
    }
}
