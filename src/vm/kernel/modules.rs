//! A kernel's folder of modules, and the index that says which needs which. The host need not have kmod.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::BufReader;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use object::read::elf::ElfFile64;
use object::{Endianness, Object, ObjectSection};

use super::compression::decompress_all;
use crate::host::system_tool;

/// The kernel takes `-` and `_` for the same.
fn name_of(file: &str) -> String {
    let name = file.rsplit('/').next().unwrap_or(file);
    let name = name.split_once(".ko").map_or(name, |(name, _)| name);
    name.replace('-', "_")
}

pub fn read_module(file: &Path) -> Result<Vec<u8>> {
    File::open(file)
        .and_then(|file| decompress_all(BufReader::new(file)))
        .with_context(|| format!("cannot read the module {file:?}"))
}

pub struct Modules {
    folder: PathBuf,
    /// For each name, its line of `modules.dep`.
    lines: BTreeMap<String, String>,
    built_in: BTreeSet<String>,
}

impl Modules {
    pub fn open(folder: &Path) -> Modules {
        let read = |file| fs::read_to_string(folder.join(file)).unwrap_or_default();
        let entry = |line: &str| Some((name_of(line.split_once(':')?.0), line.to_owned()));
        Modules {
            folder: folder.to_owned(),
            lines: read("modules.dep").lines().filter_map(entry).collect(),
            built_in: read("modules.builtin").lines().map(name_of).collect(),
        }
    }

    pub fn has(&self, name: &str) -> bool {
        let name = name_of(name);
        self.lines.contains_key(&name) || self.built_in.contains(&name)
    }

    /// The module of that name, or else those that have it as an alias.
    pub fn resolve(&self, name: &str) -> Vec<String> {
        let wanted = name.replace('-', "_");
        if self.has(name) {
            return vec![wanted];
        }
        let aliases = fs::read_to_string(self.folder.join("modules.alias")).unwrap_or_default();
        let module = |line: &str| {
            let (alias, module) = line.strip_prefix("alias ")?.split_once(' ')?;
            let alias = alias.replace('-', "_");
            let is_prefix = |start| wanted.starts_with(start);
            (alias == wanted || alias.strip_suffix('*').is_some_and(is_prefix))
                .then(|| module.to_owned())
        };
        aliases.lines().filter_map(module).collect()
    }

    /// Adds the names and files of a module and of those that it needs, in the order to load them in.
    pub fn add_with_dependencies(&self, name: &str, order: &mut Vec<(String, PathBuf)>) {
        let name = name_of(name);
        let Some((file, needs)) = self.lines.get(&name).and_then(|line| line.split_once(':'))
        else {
            return;
        };
        if order.iter().all(|(known, _)| *known != name) {
            for need in needs.split_whitespace() {
                self.add_with_dependencies(need, order);
            }
            order.push((name, self.folder.join(file)));
        }
    }
}

/// Indexes these modules of `root/lib/modules/RELEASE`. Only depmod writes what the host's modprobe and udev read.
pub fn write_index(root: &Path, release: &str, files: &[String]) -> Result<()> {
    let mut depmod = system_tool("depmod");
    let indexed = depmod.arg("-b").arg(root).arg(release).status();
    if indexed.is_ok_and(|status| status.success()) {
        return Ok(());
    }
    let folder = root.join("lib/modules").join(release);
    let (mut dependencies, mut aliases) = (String::new(), String::new());
    for file in files {
        let bytes = read_module(&folder.join(file))?;
        let info = ElfFile64::<Endianness>::parse(&*bytes)
            .ok()
            .and_then(|elf| elf.section_by_name(".modinfo")?.data().ok())
            .with_context(|| format!("{file} is not a kernel module"))?;
        let info = String::from_utf8_lossy(info);
        let values = |key| {
            info.split('\0')
                .filter_map(move |item| item.strip_prefix(key))
        };
        let needs = values("depends=").collect::<String>().replace(',', " ");
        dependencies += &format!("{file}: {needs}\n");
        aliases.extend(values("alias=").map(|alias| format!("alias {alias} {}\n", name_of(file))));
    }
    fs::write(folder.join("modules.dep"), dependencies)?;
    Ok(fs::write(folder.join("modules.alias"), aliases)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_module_comes_once_and_after_those_that_it_needs() {
        let folder = tempfile::tempdir().unwrap();
        let write = |file, text| fs::write(folder.path().join(file), text).unwrap();
        write(
            "modules.dep",
            "k/a-a.ko.xz: k/b.ko k/c.ko\nk/b.ko: c\nk/c.ko:\n",
        );
        write("modules.alias", "alias fs-a a_a\nalias major-7-* b\n");
        write("modules.builtin", "k/d-d.ko\n");
        let (modules, mut order) = (Modules::open(folder.path()), Vec::new());
        for name in ["fs-a", "major-7-1", "d_d"].map(|name| modules.resolve(name)) {
            modules.add_with_dependencies(&name[0], &mut order);
        }
        let names: Vec<_> = order.iter().map(|(name, _)| name).collect();
        assert_eq!(names, ["c", "b", "a_a"]);
        assert!(modules.resolve("fs-b").is_empty());
    }
}
