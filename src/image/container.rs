//! Loading a hypervisor's image: qemu-img converts it into a hidden disk of the daemon's.

use indicatif::ProgressBar;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::decode::damaged;
use super::qemu_img::{Location, QemuImg, complaint, unless_gone};
use crate::api::{Connection, Error, Format, Frame, LoadStep, Result, error, refuse, require};

/// What `qemu-img check` exits with for an image whose tables are wrong.
const CORRUPT: i32 = 2;
const SELF_CONTAINED_VMDKS: [&str; 2] = ["monolithicSparse", "streamOptimized"];

#[derive(Deserialize)]
#[serde(rename_all = "kebab-case")]
struct Info {
    virtual_size: u64,
    backing_filename: Option<String>,
    #[serde(default)]
    encrypted: bool,
    /// Its writer was killed. Its refcounts may then be stale, which does no harm to a reader.
    #[serde(default)]
    dirty_flag: bool,
    #[serde(default)]
    format_specific: Value,
}

impl Info {
    /// A file that holds its clusters in its place.
    fn data_file(&self) -> Option<&str> {
        let data = &self.format_specific["data"];
        let kind = data["create-type"].as_str();
        let has_extents = kind.is_some_and(|kind| !SELF_CONTAINED_VMDKS.contains(&kind))
            || !data["extents"][1].is_null();
        let extent = data["extents"][0]["filename"].as_str();
        data["data-file"]
            .as_str()
            .or(extent.filter(|_| has_extents))
    }
}

/// One of `qemu-img map`.
#[derive(Deserialize)]
struct Extent {
    length: u64,
    /// Its file's place in the chain of backing files.
    depth: u32,
    data: bool,
    offset: Option<u64>,
}

pub struct Container {
    name: String,
    format: Format,
    /// Of the disk that it holds.
    pub size: u64,
}

/// Has the daemon serve one of its hidden disks.
pub fn serve(daemon: &mut Connection, step: LoadStep) -> Result<Location> {
    daemon.send_frame(Frame::Step(step))?;
    daemon.receive_reply::<()>()?;
    Location::served_by(daemon)
}

impl Container {
    /// Refuses an image that would not give the disk that it was made of. `locate` gives its `len` bytes to
    /// one run of qemu-img.
    pub fn inspect(
        name: &str,
        format: Format,
        len: u64,
        allow_backing: bool,
        mut locate: impl FnMut() -> Result<Location>,
    ) -> Result<Container> {
        let mut container = Container {
            name: name.to_owned(),
            format,
            size: 0,
        };
        let info: Info = container.report("info", &locate()?)?;
        require!(
            !info.encrypted,
            Unsupported,
            "{name} is encrypted; decrypt it with qemu-img convert, and load that"
        );
        if let Some(other) = info.data_file().or(info.backing_filename.as_deref()) {
            require!(
                allow_backing,
                Invalid,
                "{name} takes data from another file, {other:?}; add `allow-backing` if you trust it"
            );
        }
        // qemu-img reads what lies past the end of a file as zeros, be it data or tables.
        if info.data_file().is_none() {
            let extents: Vec<Extent> = container.report("map", &locate()?)?;
            let own = extents
                .iter()
                .filter(|extent| extent.depth == 0 && extent.data);
            let end = own
                .filter_map(|extent| Some(extent.offset? + extent.length))
                .max();
            if let Some(end) = end.filter(|&end| end > len) {
                return Err(damaged(
                    name,
                    format!("it has {len} bytes, and data up to byte {end}"),
                ));
            }
        }
        if matches!(format, Format::Qcow2 | Format::Qed) {
            let checked = QemuImg::new(&["check"], &locate()?, format).output()?;
            let said = String::from_utf8_lossy(&checked.stderr);
            let is_stale_count = |line: &&str| {
                info.dirty_flag && format == Format::Qcow2 && line.contains("refcount=")
            };
            let mut complaints = said.lines().filter(|line| !is_stale_count(line));
            if checked.status.code() == Some(CORRUPT)
                && let Some(first) = complaints.next()
            {
                return Err(damaged(name, format!("qemu-img check: {}", first.trim())));
            }
        }
        container.size = info.virtual_size;
        Ok(container)
    }

    fn unreadable(&self, complaint: &str) -> Error {
        let (name, format) = (&self.name, self.format);
        if complaint.contains("Failed to get") && complaint.contains("lock") {
            return error!(
                InUse,
                "{name} is open for writing, as by a virtual machine that runs; stop that first"
            );
        }
        if complaint.contains("base directory") {
            return error!(
                Invalid,
                "{name} names a file beside itself, and is not a file in a folder; unpack it, and give its path"
            );
        }
        error!(
            Invalid,
            "cannot read {name} as {format} ({complaint}); if it is cut short or damaged, fetch it again"
        )
    }

    fn report<T: DeserializeOwned>(&self, command: &str, source: &Location) -> Result<T> {
        let output = QemuImg::new(&[command, "--output=json"], source, self.format).output()?;
        if !output.status.success() {
            return Err(self.unreadable(&complaint(&output.stderr)));
        }
        // A file's name in it need not be UTF-8.
        serde_json::from_str(&String::from_utf8_lossy(&output.stdout))
            .map_err(|error| error!(System, "cannot understand 'qemu-img {command}': {error}"))
    }

    /// Returns the disk's length.
    pub fn convert(
        &self,
        source: &Location,
        daemon: &mut Connection,
        progress: &ProgressBar,
    ) -> Result<u64> {
        if self.size == 0 {
            return Ok(0);
        }
        let target = serve(daemon, LoadStep::ServeEmpty(self.size))?;
        let words = [
            "convert",
            "-p",
            "-n",
            "-S",
            "4k",
            "--target-is-zero",
            "--target-image-opts",
        ];
        let mut qemu_img = QemuImg::new(&words, source, self.format);
        qemu_img.add_image(&target, Format::Raw);
        progress.reset();
        progress.set_length(self.size);
        match qemu_img.follow(progress, || ())? {
            None => Ok(self.size),
            Some(said) if said.contains("No space left") => refuse!(
                Limit,
                "the image does not fit the memory limit; raise the `limit` of the disk or of 'tcmu-mem serve'"
            ),
            Some(said) => Err(unless_gone(daemon, self.unreadable(&said))),
        }
    }
}
