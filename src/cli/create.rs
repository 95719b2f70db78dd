//! `create` and `clone`: from flags to a request, with the image sent after it.

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow};

use super::BadUsage;
use super::args::{DiskArgs, Via, WayArgs};
use super::output::progress_bar;
use crate::config::{DEFAULT_BLOCK_SIZE, Origin, check_size};
use crate::control::{Connection, Contents, Frame, Hangup, Moment, NewDisk, Request, Way, client};
use crate::host::require_root;
use crate::image::Image;
use crate::lio::iscsi::Admission;

pub const CHAP_SECRET_VARIABLE: &str = "TCMU_MEM_CHAP_SECRET";
const DEFAULT_NBD_SOCKETS: u8 = 2;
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

impl WayArgs {
    pub fn describe(&self) -> Result<Way> {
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
            (Via::Loop, _) => return Ok(Way::Loop),
            (Via::Iscsi, _) => return self.admission().map(Way::Iscsi),
            (Via::Ublk, _) => return Ok(Way::Ublk),
            (Via::Nbd, Some(address)) => return Ok(Way::NbdListener(address.clone())),
            (Via::Nbd, None) => {
                return Ok(Way::NbdDevice {
                    sockets: self.sockets.unwrap_or(DEFAULT_NBD_SOCKETS),
                });
            }
        };
        Err(BadUsage(anyhow!(mistake)).into())
    }

    fn admission(&self) -> Result<Admission> {
        let secret = || match &self.chap_secret_file {
            Some(path) => read_secret(path),
            None => std::env::var(CHAP_SECRET_VARIABLE).map_err(|_| {
                let remedy = format!("give --chap-secret-file, or set {CHAP_SECRET_VARIABLE}");
                BadUsage(anyhow!("--chap-user needs a secret; {remedy}")).into()
            }),
        };
        let chap = self
            .chap_user
            .clone()
            .map(|user| secret().map(|secret| (user, secret)))
            .transpose()?;
        let admission = Admission {
            portal: self.portal,
            allow: self.allow.clone(),
            chap,
        };
        admission.check().map_err(BadUsage)?;
        Ok(admission)
    }
}

impl DiskArgs {
    /// Refuses what is wrong whatever the daemon holds, before one is started for it.
    pub fn describe(&self, name: String, source: Option<Moment>) -> Result<NewDisk> {
        let block_size = self.block_size.unwrap_or(DEFAULT_BLOCK_SIZE);
        self.size
            .map(|size| check_size(size, block_size))
            .transpose()
            .and_then(|_| self.options.check_against(block_size))
            .map_err(BadUsage)?;
        Ok(NewDisk {
            name,
            size: self.size,
            block_size: self.block_size,
            timeout_seconds: self.timeout,
            options: self.options.clone(),
            contents: source.map_or(Contents::Empty, Contents::Clone),
            way: self.way.describe()?,
            paths: self.paths,
            faults: self.faults.clone(),
            owned: false,
        })
    }
}

/// Opens the image, and leaves in the options what a saved targetcli configuration should do about it.
fn open_image(new: &mut NewDisk) -> Result<Option<Image>> {
    let Some(path) = new.options.from.take() else {
        return Ok(None);
    };
    let image = Image::open(&path, progress_bar("loading"))?;
    new.contents = Contents::Image(image.known_len());
    let reloadable = image.can_be_reopened && new.options.origin.is_none();
    new.options.from = std::fs::canonicalize(&path)
        .ok()
        .filter(|path| reloadable && path.to_str().is_some());
    if new.options.from.is_none() || new.options.to_cfgstring().is_err() {
        (new.options.from, new.options.origin) = (None, new.options.origin.or(Some(Origin::Image)));
    }
    Ok(Some(image))
}

/// Returns the disk's paths.
pub fn create(mut new: NewDisk) -> Result<Vec<String>> {
    require_root()?;
    let image = open_image(&mut new)?;
    let mut connection = if matches!(new.contents, Contents::Clone(_)) {
        client::connect()?
    } else {
        client::connect_or_start()?
    };
    let created = converse(&mut connection, new, image);
    // The daemon has cleaned up after a failure by the time that it hangs up.
    connection.part();
    created
}

fn converse(
    connection: &mut Connection,
    new: NewDisk,
    image: Option<Image>,
) -> Result<Vec<String>> {
    connection.send(&Request::Create(Box::new(new)))?;
    if let Some(image) = image {
        connection.receive_reply::<()>()?;
        let sent = image.read(|offset, bytes| connection.send_frame(Frame::Bytes(offset, bytes)));
        match sent.and_then(|len| connection.send_frame(Frame::End(len))) {
            // A daemon that stops reading has said why.
            Err(error) if error.is::<Hangup>() => {}
            sent => sent?,
        }
    }
    connection.receive_reply()
}
