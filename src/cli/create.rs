//! `create` and `clone`: from flags to a request, with the image sent after it.

use std::io::Read;
use std::net::{SocketAddr, TcpListener};
use std::path::Path;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;

use super::args::{DiskArgs, FolderArgs, TransportArgs};
use super::connect::client;
use super::list;
use super::output::{progress_bar, warn};
use super::status::BadUsage;
use crate::api::{
    CHAP_SECRET_VARIABLE, Connection, DiskOrSnapshot, DiskSpec, Error, ErrorKind, Folder,
    IscsiAccess, Origin, Request, Source, Transport, Via, error, parse_serial,
};
use crate::host::BlockDevice;
use crate::image::Image;

const MAX_SECRET_FILE_BYTES: u64 = 4096;

/// Takes the file as editors save it: with a line end, and perhaps a byte order mark.
fn read_secret(path: &Path) -> Result<String> {
    let mut text = String::new();
    let read = std::fs::File::open(path)
        .and_then(|file| file.take(MAX_SECRET_FILE_BYTES).read_to_string(&mut text));
    read.with_context(|| {
        format!("cannot read the CHAP secret from {path:?} as one line of UTF-8")
    })?;
    Ok(text.trim_start_matches('\u{FEFF}').trim().to_owned())
}

impl TransportArgs {
    pub fn describe(&self) -> Result<Transport> {
        let for_iscsi = self.portal.is_some() || !self.allow.is_empty() || self.chap_user.is_some();
        let for_nbd = self.sockets.is_some() || self.listen.is_some();
        let mistake = match (self.via, &self.listen) {
            (via, _) if for_iscsi && via != Via::Iscsi => {
                "--portal, --allow and --chap-user are for iSCSI; add --via iscsi"
            }
            (via, _) if for_nbd && via != Via::Nbd => {
                "--listen and --sockets are for NBD; add --via nbd"
            }
            (_, Some(address)) if !address.is_local() && !self.allow_remote => {
                "NBD has no authentication, so anyone who can reach that address would have the disk; add --allow-remote if you mean it"
            }
            (Via::Iscsi, _) => return self.access().map(Transport::Iscsi),
            (_, Some(address)) => return Ok(Transport::NbdListener(address.clone())),
            (via, None) => {
                let device = self.sockets.map(|sockets| Transport::NbdDevice { sockets });
                return Ok(device.unwrap_or(via.into()));
            }
        };
        Err(BadUsage(error!(Invalid, "{mistake}")).into())
    }

    fn access(&self) -> Result<IscsiAccess> {
        let secret = || match &self.chap_secret_file {
            Some(path) => read_secret(path),
            None => std::env::var(CHAP_SECRET_VARIABLE).map_err(|_| {
                let remedy = format!("give --chap-secret-file, or set {CHAP_SECRET_VARIABLE}");
                BadUsage(error!(Invalid, "--chap-user needs a secret; {remedy}")).into()
            }),
        };
        let chap = self
            .chap_user
            .clone()
            .map(|user| secret().map(|secret| (user, secret)))
            .transpose()?;
        let access = IscsiAccess {
            portal: self.portal,
            allow: self.allow.clone(),
            chap,
        };
        access.validate().map_err(BadUsage)?;
        Ok(access)
    }
}

impl DiskArgs {
    /// How many disks it describes.
    pub fn disks(&self) -> u16 {
        self.scsi_debug
            .as_ref()
            .map_or(1, |scsi_debug| scsi_debug.disks)
    }

    /// Refuses what is wrong whatever the daemon holds, before one is started for it.
    pub fn describe(&self, name: String, source: Option<DiskOrSnapshot>) -> Result<DiskSpec> {
        let mut spec = DiskSpec {
            name,
            size: self.size,
            block_size: self.block_size,
            timeout_seconds: self.timeout,
            options: self.options.clone(),
            turned_off: self.turned_off.clone(),
            source: source.map_or(Source::Empty, Source::Clone),
            transport: self.transport.describe()?,
            paths: self.paths,
            layout: None,
            point: None,
            faults: self.faults.clone(),
            folder: Folder::default(),
            owned: false,
        };
        if let Some(scsi_debug) = &self.scsi_debug {
            scsi_debug.apply_to(&mut spec).map_err(BadUsage)?;
        }

        spec.validate().map_err(BadUsage)?;
        Ok(spec)
    }
}

impl FolderArgs {
    pub fn add_to(&self, mut spec: DiskSpec) -> Result<DiskSpec> {
        let at = self
            .mount_at
            .as_deref()
            .map(std::path::absolute)
            .transpose()
            .context("bad --mount-at")?;
        spec.folder = Folder {
            fs: self.fs,
            options: self.mount_options.clone(),
            at,
            owner: None,
        };
        spec.suit_folder();
        spec.validate().map_err(BadUsage)?;
        Ok(spec)
    }
}

/// Opens the image, and leaves in the options what a saved targetcli configuration should do about it.
fn open_image(spec: &mut DiskSpec) -> Result<Option<Image>> {
    let Some(path) = spec.options.from.take() else {
        return Ok(None);
    };
    let image = Image::open(
        &path,
        spec.options.image.clone(),
        progress_bar("loading"),
        warn,
    )?;
    spec.source = Source::Image(image.known_len());
    let reloadable = image.can_be_reopened && spec.options.origin.is_none();
    spec.options.from = std::fs::canonicalize(&path)
        .ok()
        .filter(|path| reloadable && path.to_str().is_some());
    if spec.options.from.is_none() || spec.options.to_cfgstring().is_err() {
        spec.options.forget_image();
        spec.options.origin.get_or_insert(Origin::Image);
    }
    Ok(Some(image))
}

#[derive(Default)]
pub struct Disks {
    pub names: Vec<String>,
    ids: Vec<Option<String>>,
    pub paths: Vec<String>,
    pub folders: Vec<String>,
}

/// With a count over 1, their names end in their numbers.
pub fn create_each(template: &DiskSpec, count: u16, disks: &mut Disks) -> Result<()> {
    if count > 1 && template.folder.at.is_some() {
        return Err(BadUsage(error!(
            Invalid,
            "several disks cannot share a folder; leave --mount-at out"
        ))
        .into());
    }
    for number in 1..=count {
        let mut spec = template.clone();
        if count > 1 {
            spec.name = format!("{}-{number}", template.name);
            // With one serial, multipath would take them for one disk.
            spec.options.serial = spec
                .options
                .serial
                .map(|serial| parse_serial(&format!("{serial}-{number}")))
                .transpose()
                .context("bad --serial")?;
        }
        // An image is read once, since a pipe allows no more, and the disks share its memory.
        if let Some(first) = disks
            .names
            .first()
            .filter(|_| template.options.from.is_some())
        {
            spec.options.forget_image();
            spec.source = Source::Clone(DiskOrSnapshot {
                name: first.clone(),
                tag: None,
            });
        }
        let name = spec.name.clone();
        let (id, paths) = create(spec)?;
        let folder = id.as_ref().and_then(|id| template.folder.point(id));
        disks
            .folders
            .extend(folder.map(|folder| folder.display().to_string()));
        disks.ids.push(id);
        disks.names.push(name);
        check_reach(&paths)?;
        disks.paths.extend(paths);
    }
    Ok(())
}

/// Makes all of the disks or none.
pub fn create_and_print(template: &DiskSpec, count: u16, json: bool) -> Result<()> {
    let mut disks = Disks::default();
    if let Err(error) = create_each(template, count, &mut disks) {
        for (name, id) in disks.names.into_iter().zip(disks.ids) {
            let (what, mut connection) = (DiskOrSnapshot { name, tag: None }, client()?.connect()?);
            connection.disk_id = id;
            (connection.ask_and_close(&Request::Delete { what, force: true }))
                .unwrap_or_else(|error| warn(&error.message));
        }
        return Err(error);
    }
    let shown = if disks.folders.is_empty() {
        disks.paths
    } else {
        disks.folders
    };
    list::paths(&disks.names, shown, json)
}

/// Returns the disk's id and its paths.
fn create(mut spec: DiskSpec) -> Result<(Option<String>, Vec<String>)> {
    let client = client()?;
    let image = open_image(&mut spec)?;
    let mut connection = if matches!(spec.source, Source::Clone(_)) {
        client.connect()?
    } else {
        client.connect_or_start()?
    };
    let created = ask_with_image(&mut connection, &Request::Create(Box::new(spec)), image);
    let id = connection.disk_id.take();
    // The daemon has cleaned up after a failure by the time that it hangs up.
    connection.close();
    Ok((id, created?))
}

/// A path that this process cannot use is unplugged again.
pub fn attach(name: String, transport: Transport, json: bool) -> Result<()> {
    let client = client()?;
    let paths: Vec<String> = client.ask(&Request::Attach {
        name: name.clone(),
        transport,
    })?;
    if let Err(error) = check_reach(&paths) {
        client.ask::<()>(&Request::Detach {
            name,
            device: paths.into_iter().next(),
        })?;
        return Err(error);
    }
    list::paths(&[name], paths, json)
}

/// A port that can be taken here is not listening here.
fn is_out_of_reach(url: &str) -> bool {
    let address = url
        .split('/')
        .nth(2)
        .and_then(|host| host.parse::<SocketAddr>().ok());
    address.is_some_and(|address| {
        !TcpListener::bind(address)
            .is_err_and(|error| error.kind() == std::io::ErrorKind::AddrInUse)
    })
}

/// This process's `/dev` and network need not be the daemon's.
pub fn check_reach(paths: &[String]) -> Result<()> {
    for device in paths.iter().filter_map(|path| BlockDevice::at(path)) {
        device.make_nodes()?;
    }
    for url in paths.iter().filter(|url| is_out_of_reach(url)) {
        warn(&format!(
            "the daemon listens at {url} in another network namespace; for one in this namespace, run 'tcmu-mem serve' here with a TCMU_MEM_DIR of its own"
        ));
    }
    Ok(())
}

/// Sends a request, and after it its image.
pub fn ask_with_image<T: DeserializeOwned>(
    connection: &mut Connection,
    request: &Request,
    image: Option<Image>,
) -> Result<T> {
    let Some(image) = image else {
        return Ok(connection.ask(request)?);
    };
    connection.ask::<()>(request)?;
    let protocol = connection.protocol();
    match image.send(connection, protocol) {
        // A daemon that stops reading has said why.
        Err(error) if Error::from_chain(&*error).kind == ErrorKind::Disconnected => {}
        sent => sent?,
    }
    Ok(connection.receive_reply()?)
}
