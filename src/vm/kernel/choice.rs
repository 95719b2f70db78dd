//! Which kernel boots, and its entry in the cache.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::hash::{Hash, Hasher};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use twox_hash::XxHash3_64;

use super::modules::Modules;
use super::tree::Tree;
use super::{apt, image, package};
use crate::api::{error, refuse, require};
use crate::host::{entries, file_name, kernel_release, ublk_oopses};
use crate::vm::cache::{Cache, STOCK};
use crate::vm::spec::Observer;

const INSTALLED: &str = "/lib/modules";
const IMAGE: &str = "image";
/// With these the guest reaches the host.
const FOR_BOOT: [&str; 5] = [
    "virtio_pci",
    "virtio_console",
    "9pnet_virtio",
    "9p",
    "overlay",
];
const FOR_DISKS: [&str; 2] = ["target_core_user", "tcm_loop"];
const REMEDY: &str = "give `kernel` a kernel's package (a .deb or a tar), a build tree, or the release of an installed kernel";

pub struct Kernel {
    pub image: PathBuf,
    pub modules: PathBuf,
}

/// It changes when one of the files does.
fn entry_name(files: &[PathBuf]) -> String {
    let mut hasher = XxHash3_64::new();
    for file in files {
        let stamp = |file: fs::Metadata| (file.size(), file.ctime(), file.ctime_nsec());
        (file, file.metadata().ok().map(stamp)).hash(&mut hasher);
    }
    format!("kernel-{:016x}", hasher.finish())
}

/// The image of an installed kernel, if this user can read it.
fn installed_image(release: &str) -> Option<PathBuf> {
    [
        format!("/boot/vmlinuz-{release}"),
        format!("{INSTALLED}/{release}/vmlinuz"),
    ]
    .into_iter()
    .find(|file| File::open(file).is_ok())
    .map(PathBuf::from)
}

/// The running kernel comes first, and then the one that was installed last.
fn suitable_release() -> Option<String> {
    let mut folders = entries(INSTALLED);
    folders.sort_by_key(|folder| {
        let changed = folder.metadata().map_or(0, |folder| folder.mtime());
        (file_name(folder) == kernel_release(), changed)
    });
    let has_modules = |folder: &&PathBuf| {
        let modules = Modules::open(folder);
        (FOR_BOOT.iter().chain(&FOR_DISKS)).all(|name| modules.has(name))
    };
    (folders.iter().rev().filter(has_modules))
        .map(|folder| file_name(folder))
        .find(|release| installed_image(release).is_some() && !ublk_oopses(release))
}

impl Kernel {
    pub fn find(named: Option<&OsStr>, cache: &Cache, observer: &dyn Observer) -> Result<Kernel> {
        if let Some(named) = named {
            return Kernel::named(named.as_ref(), cache, observer);
        }
        if let Some(release) = suitable_release() {
            return Kernel::installed(&release, cache);
        }
        Kernel::cached(cache, STOCK, |root| {
            let downloads = root.join("downloads");
            let packages = apt::fetch(&downloads, observer).map_err(|cause| {
                error!(
                    NotFound,
                    "no installed kernel is readable and has TCMU and 9p, and none can be fetched ({cause:#}); {REMEDY}"
                )
            })?;
            let image = package::unpack(&packages, root, observer)?;
            fs::remove_dir_all(downloads)?;
            Ok(image)
        })
    }

    fn named(name: &Path, cache: &Cache, observer: &dyn Observer) -> Result<Kernel> {
        let Ok(path) = name.canonicalize() else {
            let release = name.to_string_lossy();
            require!(
                !release.contains('/') && Path::new(INSTALLED).join(name).join("kernel").is_dir(),
                NotFound,
                "{name:?} is no file, folder or installed kernel; {REMEDY}"
            );
            return Kernel::installed(&release, cache);
        };
        if let Some(tree) = Tree::at(&path) {
            return Kernel::cached(cache, &entry_name(&tree.files()), |root| tree.install(root));
        }
        let mut packages = entries(&path);
        packages.retain(|file| file_name(file).ends_with(".deb"));
        packages.extend(path.is_file().then_some(path));
        require!(
            !packages.is_empty(),
            Invalid,
            "{name:?} is neither a kernel's build tree nor a folder of its packages; {REMEDY}"
        );
        Kernel::cached(cache, &entry_name(&packages), |root| {
            package::unpack(&packages, root, observer)
        })
    }

    fn installed(release: &str, cache: &Cache) -> Result<Kernel> {
        let Some(image) = installed_image(release) else {
            refuse!(
                PermissionDenied,
                "cannot read /boot/vmlinuz-{release}; make it readable, or give `kernel` its package"
            );
        };
        Kernel::cached(cache, &entry_name(std::slice::from_ref(&image)), |root| {
            let link = root.join("lib/modules");
            fs::create_dir_all(&link)?;
            std::os::unix::fs::symlink(Path::new(INSTALLED).join(release), link.join(release))?;
            Ok(fs::read(&image)?)
        })
    }

    /// `install` puts the modules in `lib/modules/RELEASE` of its folder, and returns the image.
    fn cached(
        cache: &Cache,
        name: &str,
        install: impl FnOnce(&Path) -> Result<Vec<u8>>,
    ) -> Result<Kernel> {
        let root = cache.entry(name, |root| {
            let image = image::unpack(install(root)?);
            fs::write(root.join(IMAGE), image).with_context(|| format!("cannot write to {root:?}"))
        })?;
        let image = Some(root.join(IMAGE)).filter(|image| image.exists());
        let modules = entries(root.join("lib/modules")).pop();
        let modules = modules.and_then(|folder| folder.canonicalize().ok());
        let (image, modules) = (image.zip(modules))
            .with_context(|| format!("the cached kernel is not whole; remove {root:?}"))?;
        Ok(Kernel { image, modules })
    }

    /// The files to load before the guest can see any other, in order.
    pub fn boot_modules(&self) -> Result<Vec<PathBuf>> {
        let (modules, mut order) = (Modules::open(&self.modules), Vec::new());
        for name in FOR_BOOT {
            require!(
                modules.has(name),
                Unsupported,
                "the kernel in {:?} lacks {name}, and needs all of {}; give `kernel` another",
                self.modules,
                FOR_BOOT.join(", ")
            );
            modules.add_with_dependencies(name, &mut order);
        }
        Ok(order.into_iter().map(|(_, file)| file).collect())
    }
}
