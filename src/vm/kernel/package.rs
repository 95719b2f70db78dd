//! Taking a kernel and its modules out of Debian packages or tar archives.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};

use super::compression::decompress;
use super::modules::write_index;
use crate::api::{error, require};
use crate::vm::spec::Observer;

/// Most of a kernel's bytes drive hardware that the guest does not have.
const UNWANTED: [&str; 10] = [
    "kernel/sound/",
    "kernel/drivers/comedi/",
    "kernel/drivers/gpu/",
    "kernel/drivers/iio/",
    "kernel/drivers/infiniband/hw/",
    "kernel/drivers/media/",
    "kernel/drivers/net/ethernet/",
    "kernel/drivers/net/wireless/",
    "kernel/drivers/staging/",
    "kernel/drivers/usb/serial/",
];

#[derive(Default)]
struct Found {
    image: Option<Vec<u8>>,
    releases: Vec<String>,
    modules: Vec<String>,
}

/// Tells how many bytes have been read.
struct Counted<'a>(File, &'a mut dyn FnMut(usize));

impl Read for Counted<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&len| (self.1)(len))
    }
}

fn unpack_tar(input: impl BufRead, root: &Path, found: &mut Found) -> io::Result<()> {
    for entry in tar::Archive::new(decompress(input)?).entries()? {
        let mut entry = entry?;
        let path = entry.path()?.to_string_lossy().into_owned();
        if !entry.header().entry_type().is_file() || path.split('/').any(|part| part == "..") {
            continue;
        }
        if (path.rsplit('/').next()).is_some_and(|name| name.starts_with("vmlinuz")) {
            entry.read_to_end(found.image.insert(Vec::new()))?;
            continue;
        }
        let within = path.split_once("lib/modules/");
        let Some((release, file)) = within.and_then(|(_, rest)| rest.split_once('/')) else {
            continue;
        };
        // Modules are kept decompressed, which an emulated CPU would be slow to do.
        let file = match file.split_once(".ko") {
            _ if UNWANTED.iter().any(|folder| file.starts_with(folder)) => continue,
            Some((stem, _)) => format!("{stem}.ko"),
            None if file.starts_with("modules.") => file.to_owned(),
            None => continue,
        };
        let place = root.join(format!("lib/modules/{release}/{file}"));
        fs::create_dir_all(place.parent().unwrap_or(root))?;
        io::copy(
            &mut decompress(BufReader::new(&mut entry))?,
            &mut File::create(place)?,
        )?;
        found.releases.push(release.to_owned());
        found.modules.extend(file.ends_with(".ko").then_some(file));
    }
    Ok(())
}

fn unpack_one(mut input: impl BufRead, root: &Path, found: &mut Found) -> io::Result<()> {
    if !input.fill_buf()?.starts_with(b"!<arch>\n") {
        return unpack_tar(input, root, found);
    }
    let mut members = ar::Archive::new(input);
    while let Some(member) = members.next_entry().transpose()? {
        if member.header().identifier().starts_with(b"data.tar") {
            unpack_tar(BufReader::new(member), root, found)?;
        }
    }
    Ok(())
}

/// Puts the modules in `root/lib/modules/RELEASE`, and returns the image.
pub fn unpack(packages: &[PathBuf], root: &Path, observer: &dyn Observer) -> Result<Vec<u8>> {
    let sizes = packages.iter().flat_map(fs::metadata);
    let (total, mut done, mut found) = (sizes.map(|file| file.size()).sum(), 0, Found::default());
    let mut advance = |len| {
        done += len as u64;
        observer.progress("unpacking the kernel", done, total);
    };
    let unpacked = packages.iter().try_for_each(|package| {
        let file = File::open(package).with_context(|| format!("cannot open {package:?}"))?;
        let input = BufReader::with_capacity(1 << 20, Counted(file, &mut advance));
        // A tar's errors quote its bytes.
        unpack_one(input, root, &mut found).map_err(|cause| match cause.raw_os_error() {
            Some(_) => anyhow!("cannot unpack {package:?} into {root:?}: {cause}"),
            None => anyhow!(error!(
                Invalid,
                "{package:?} is not a whole .deb or tar archive; give `kernel` a kernel's package"
            )),
        })
    });
    observer.progress("unpacking the kernel", total, total);
    unpacked?;
    found.releases.dedup();
    require!(
        found.releases.len() == 1,
        Invalid,
        "{packages:?} must hold the modules of exactly one kernel; give `kernel` a folder with all of that kernel's packages"
    );
    write_index(root, &found.releases[0], &found.modules)?;
    found.image.context(error!(
        Invalid,
        "there is no vmlinuz in {packages:?}; give `kernel` a folder with all of that kernel's packages"
    ))
}
