//! Finding the ublk and NBD devices that an earlier daemon has left.

use super::path::Abandoned;
use super::{nbd, ublk};

pub fn abandoned() -> Vec<Box<dyn Abandoned>> {
    let nbd = nbd::abandoned()
        .into_iter()
        .map(|device| Box::new(device) as _);
    let ublk = ublk::abandoned()
        .into_iter()
        .map(|device| Box::new(device) as _);
    nbd.chain(ublk).collect()
}
