//! `save`: the daemon sends one instant, and this process writes the file.

use std::net::Shutdown;
use std::path::Path;

use anyhow::Result;

use super::connect::client;
use super::output::progress_bar;
use crate::api::{DiskOrSnapshot, Frame, Request, SaveHeader};
use crate::image::Draft;

pub fn save(what: DiskOrSnapshot, path: &Path) -> Result<()> {
    let mut connection = client()?.connect()?;
    let draft = Draft::new(path)?;
    let header: SaveHeader = connection.ask(&Request::Save(what))?;
    draft.set_len(header.size)?;
    let progress = progress_bar("saving");
    progress.set_length(header.used);
    while let Frame::Bytes(offset, bytes) = connection.receive_frame()? {
        draft.write(offset, bytes)?;
        progress.inc(bytes.len() as u64);
        // The daemon keeps the instant until it hears that all of it has been read.
        if offset == header.size {
            connection.socket().shutdown(Shutdown::Write)?;
        }
    }
    draft.commit()
}
