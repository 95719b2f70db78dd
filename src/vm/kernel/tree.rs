//! A kernel's build tree, whose modules are linked into the layout of an installed one.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::modules::write_index;
use crate::host::read_attribute;

const IMAGE: &str = if cfg!(target_arch = "x86_64") {
    "arch/x86/boot/bzImage"
} else {
    "arch/arm64/boot/Image"
};

pub struct Tree {
    folder: PathBuf,
    release: String,
    modules: Vec<String>,
}

impl Tree {
    pub fn at(folder: &Path) -> Option<Tree> {
        let order = read_attribute(folder.join("modules.order")).unwrap_or_default();
        // Newer kernels list the objects, and older ones the modules.
        let module = |line: &str| Some(format!("{}.ko", line.rsplit_once('.')?.0));
        Some(Tree {
            folder: folder.to_owned(),
            release: read_attribute(folder.join("include/config/kernel.release"))?,
            modules: order.lines().filter_map(module).collect(),
        })
    }

    /// A build changes one of these.
    pub fn files(&self) -> Vec<PathBuf> {
        let names = self.modules.iter().map(String::as_str).chain([IMAGE]);
        names.map(|name| self.folder.join(name)).collect()
    }

    /// Puts the modules in `root/lib/modules/RELEASE`, and returns the image.
    pub fn install(&self, root: &Path) -> Result<Vec<u8>> {
        let image = self.folder.join(IMAGE);
        let image = fs::read(&image)
            .with_context(|| format!("cannot read {image:?}; build the kernel and its modules"))?;
        let folder = root.join("lib/modules").join(&self.release);
        let lists = [
            "modules.order",
            "modules.builtin",
            "modules.builtin.modinfo",
        ];
        for name in self.modules.iter().map(String::as_str).chain(lists) {
            let link = folder.join(name);
            fs::create_dir_all(link.parent().unwrap_or(root))?;
            std::os::unix::fs::symlink(self.folder.join(name), link)?;
        }
        write_index(root, &self.release, &self.modules)?;
        Ok(image)
    }
}
